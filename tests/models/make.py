"""Writes this folder's models, for the C tests. Each version of torch writes its own archive.

python tests/models/make.py [--script]
"""

import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch.export import Dim

FOLDER = Path(__file__).parent


class Tied(nn.Module):
    """tests/runtime/model.c has the same formula."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return self.second(self.first(x).tanh()) * self.scale


class Features(Tied):
    def forward(self, x, more, count):
        y = super().forward(x)
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        _, y = while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * x), (torch.tensor(0), y))
        with torch.no_grad():
            total = more["rows"].sum()
        with torch.autocast("cpu", enabled=False):
            y = y * count + total
        return {"y": y, "sizes": (x.shape[0] * 2, None)}


def without_sources(name, content):
    """The paths and lines that a model was traced from say nothing about it."""
    if name.endswith("models/model.json"):
        return json.dumps(
            json.loads(content, object_hook=lambda o: o | {"metadata": {}} if "target" in o else o)
        )
    return content


def write(save, name):
    with tempfile.TemporaryDirectory() as folder:
        save(f"{folder}/{name}")
        with (
            zipfile.ZipFile(f"{folder}/{name}") as source,
            zipfile.ZipFile(FOLDER / name, "w", zipfile.ZIP_DEFLATED) as copy,
        ):
            for entry in source.namelist():
                if not re.search(r"\.debug_pkl$|sample_inputs", entry):
                    copy.writestr(entry, without_sources(entry, source.read(entry)))


torch.manual_seed(0)
if sys.argv[1:] == ["--script"]:
    write(torch.jit.script(Tied()).save, "script.pt")
else:
    batch = Dim("batch", max=100)
    args = torch.ones(2, 3), {"rows": torch.ones(5)}, 2
    shapes = {0: batch}, {"rows": {0: 2 * batch + 1}}, None
    program = torch.export.export(Features(), args, dynamic_shapes=shapes)
    version = ".".join(torch.__version__.split(".")[:2])
    write(lambda path: torch.export.save(program, path), f"torch-{version}.pt2")
