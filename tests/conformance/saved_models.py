"""Exports published architectures at their full size, and compares C's results with Python's."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from architectures import torchvision, transformers
from torch import nn
from torch.export import Dim

EXAMPLES, TOLERANCE = 2, 1e-3


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 64), nn.Linear(128, 5)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, words):
        states, last = self.lstm(self.embedding(words))
        return self.head(states), last


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def forward(self, ids, mask):
        return self.gpt2(input_ids=ids, attention_mask=mask)


def sentences(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return torch.randint(50257, (batch, length)), mask.long()


# A model, its inputs for a batch and a length, and the dims that may be dynamic.
MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)),
        lambda batch, _: (torch.randn(batch, 784),),
        [0],
    ),
    "resnet18": (
        torchvision.models.resnet18,
        lambda batch, length: (torch.randn(batch, 3, 16 * length, 14 * length),),
        [0, 2, 3],
    ),
    "lstm": (Recurrent, lambda batch, _: (torch.randint(1000, (batch, 20)),), [0]),
    "vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig()),
        lambda batch, _: (torch.randn(batch, 3, 224, 224),),
        [0],
    ),
    "gpt2": (Language, sentences, [0, 1]),
}


def gap(found, expected):
    """Relative to the whole, for lists of tensors."""
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in expected]
    size = float(
        torch.stack([(a - b).norm() for a, b in zip(found, expected, strict=True)]).norm()
        / torch.stack([tensor.norm() for tensor in expected]).norm()
    )
    assert math.isfinite(size)
    return size


def check(name, shapes, folder):
    """The largest gaps in the outputs, and in the eager and the compiled gradients."""
    make, draw, dims = MODELS[name]
    model, is_dynamic = make().eval(), shapes == "dynamic"
    traced = draw(3 if is_dynamic else 1, 16)
    dynamic = [dict.fromkeys(dims, Dim.DYNAMIC) for _ in traced] if is_dynamic else None
    path, given, results = (folder / entry for entry in ("model.pt2", "inputs", "results"))
    torch.export.save(torch.export.export(model, traced, dynamic_shapes=dynamic), path)
    inputs = draw(EXAMPLES, 11 if is_dynamic else 16)
    safetensors.torch.save_file({str(i): tensor for i, tensor in enumerate(inputs)}, given)
    subprocess.run(["run-saved-model", path, shapes, given, results], check=True)

    gaps, named = {"outputs": 0.0, "eager": 0.0, "compiled": 0.0}, dict(model.named_parameters())
    with safetensors.safe_open(results, "pt") as found:
        assert len(found.keys()) == 2 * len(named) + 1 + is_dynamic
        for i in range(EXAMPLES):
            output = torch.utils._pytree.tree_leaves(model(*(x[i : i + 1] for x in inputs)))[0][0]
            gradients = torch.autograd.grad(output.square().mean(), list(named.values()))
            for key in ["examples", "batch"][: 1 + is_dynamic]:
                size = gap([found.get_tensor(key)[i]], [output.detach()])
                gaps["outputs"] = max(size, gaps["outputs"])
            for way in "eager", "compiled":
                size = gap([found.get_slice(f"{way}.{key}")[i] for key in named], gradients)
                gaps[way] = max(size, gaps[way])
        plan = found.metadata()["plan"]
    return list(gaps.values()), plan if plan.startswith("runs eagerly") else "replayed"


def main():
    parser = argparse.ArgumentParser("scripts/check-saved-models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(MODELS)} (default: all)")
    names = parser.parse_args().names or MODELS
    if not set(names) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    print(
        "| Model | Shapes | Outputs | Gradients | Compiled | Plan |\n|---|---|---:|---:|---:|---|"
    )
    all_close = True
    for name in names:
        for shapes in "static", "dynamic":
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as folder:
                gaps, plan = check(name, shapes, Path(folder))
            cells = [name, shapes, *(f"{size:.0e}" for size in gaps), plan]
            print(f"| {' | '.join(cells)} |", flush=True)
            all_close &= all(size <= TOLERANCE for size in gaps)
    return 0 if all_close else 1


sys.exit(main())
