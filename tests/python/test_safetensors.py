"""Files travel both ways between Batchlift and the reference safetensors package."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DTYPES = [
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float4_e2m1fn_x2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float8_e8m0fnu", "float16", "bfloat16", "float32", "float64", "complex64",
]  # fmt: skip
SHAPES = {"matrix": (3, 5), "empty": (0, 4), "scalar": ()}
METADATA = {"format": "pt", 'naïve "key"': "two\nlines"}


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


def random_bits(name, shape, generator):
    dtype, size = getattr(torch, name), torch.Size(shape)
    count = size.numel() * dtype.itemsize
    bits = torch.randint(2 if name == "bool" else 256, (count,), generator=generator)
    return (
        bits.to(torch.uint8).view(dtype).reshape(size) if count else torch.empty(size, dtype=dtype)
    )


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """The reference writes a file, which Batchlift reads, describes and writes again."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.{kind}": random_bits(name, shape, generator)
        for name in DTYPES
        for kind, shape in SHAPES.items()
        if (name, kind) != ("float4_e2m1fn_x2", "scalar")
    }
    folder: Path = tmp_path_factory.mktemp("safetensors")
    save_file(tensors, folder / "theirs", METADATA)
    command = ["copy-safetensors", folder / "theirs", folder / "ours"]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return tensors, listing.splitlines(), folder / "ours"


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_arrive_and_return_unchanged(exchange, dtype):
    sent, listing, path = exchange
    returned = load_file(path)
    assert returned.keys() == sent.keys()
    for name in (name for name in sent if name.startswith(f"{dtype}.")):
        assert " ".join([name, dtype, *map(str, sent[name].shape)]) in listing
        assert (returned[name].dtype, returned[name].shape) == (sent[name].dtype, sent[name].shape)
        assert sent[name].numel() == 0 or bytes_of(returned[name]) == bytes_of(sent[name])


def test_metadata_returns_unchanged(exchange):
    with safe_open(exchange[2], "pt") as file:
        assert file.metadata() == METADATA


def test_a_nul_in_a_string_becomes_the_replacement_character(tmp_path):
    metadata = {"value": "a\0b\0", "k\0ey": "\\\0", "spelt": "\\u0000"}
    save_file({"w\0": torch.arange(3)}, tmp_path / "theirs", metadata)
    subprocess.run(["copy-safetensors", tmp_path / "theirs", tmp_path / "ours"], check=True)
    with safe_open(tmp_path / "ours", "pt") as file:
        assert file.get_tensor("w\ufffd").tolist() == [0, 1, 2]
        assert file.metadata() == {
            "value": "a\ufffdb\ufffd",
            "k\ufffdey": "\\\ufffd",
            "spelt": "\\u0000",
        }


def test_a_sharded_checkpoint_loads_from_a_download_cache(tmp_path):
    """The layout of Hugging Face's cache: the index and the shards are links to blobs."""
    tensors = {f"layers.{i}.weight": torch.arange(i + 1.0) for i in range(7)}
    places = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(tensors)}
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for blob, shard in enumerate(set(places.values())):
        part = {name: tensors[name] for name in tensors if places[name] == shard}
        save_file(part, tmp_path / str(blob), {"format": "pt"})
        (snapshot / shard).symlink_to(f"../{blob}")
    index = {"metadata": {"total_size": 112}, "weight_map": places}
    (tmp_path / "index").write_text(json.dumps(index, indent=2))
    (snapshot / "model.safetensors.index.json").symlink_to("../index")
    command = ["copy-safetensors", snapshot / "model.safetensors.index.json", tmp_path / "ours"]
    subprocess.run(command, check=True)
    torch.testing.assert_close(load_file(tmp_path / "ours"), tensors, rtol=0, atol=0)
    with safe_open(tmp_path / "ours", "pt") as file:
        assert file.metadata() == {"total_size": "112"}
