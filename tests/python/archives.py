"""Writes torch.export archives for the tests, and rewrites them."""

import json
import zipfile

import torch

TORCH_SAVE = torch.export.save  # a test puts `save` in its place
WRITES_PICKLES = torch.__version__ < "2.9"


def entries_of(path):
    """Without the folder that holds them."""
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_entries(path, entries, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in entries.items():
            archive.writestr(f"model/{name}", content)
    return path


def edited(path, entry, edit):
    """A copy in which `edit` has changed the JSON of one entry."""
    entries = entries_of(path)
    content = json.loads(entries[entry])
    edit(content)
    return write_entries(path.with_name("edited.pt2"), entries | {entry: json.dumps(content)})


def unpickle_weights(path, program):
    """Stores the weights as later versions do, so that the tests see torch 2.8's graphs too."""
    from torch._export.serde import serialize

    entries = entries_of(path)
    for folder, tensors in ("weights", program.state_dict), ("constants", program.constants):
        config = {}
        for name, tensor in tensors.items():
            memory = tensor.untyped_storage()
            entries[f"data/{folder}/{memory.data_ptr()}"] = bytes(memory.tolist())
            meta = serialize._dataclass_to_dict(serialize.serialize_tensor_meta(tensor))
            meta["storage_offset"] = {"as_int": tensor.storage_offset()}
            config[name] = {"path_name": str(memory.data_ptr()), "tensor_meta": meta}
        entries[f"data/{folder}/model_{folder}_config.json"] = json.dumps({"config": config})
    write_entries(path, entries)


def save(program, path):
    TORCH_SAVE(program, path)
    if WRITES_PICKLES:
        unpickle_weights(path, program)
    return path
