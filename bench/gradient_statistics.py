"""Times statistics of per-example gradients beside the libraries that are made for them. Each
system runs in a process of its own, and its result must agree with Batchlift's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import measure
from published import KEEPING_MEMORY, TOLERANCE
from published_models import Workload, cnn, llama, mlp, vit
from torch import Tensor

WORKLOADS = {make.__name__: make for make in (mlp, cnn, vit, llama)}
# "torch.func" forms the gradients, "torch.func.jvp" is forward mode on the batch, and "ordinary" is
# torch's gradient of the batch, as a yardstick.
SYSTEMS = {
    "gram": ("batchlift", "torch.func", "torchjd"),
    "squares": ("batchlift", "torch.func", "backpack"),
    "dots": ("batchlift", "torch.func", "torch.func.jvp", "ordinary"),
    "projections": ("batchlift", "torch.func"),
}
BINS, SEED = 4096, 0

Call = Callable[[], Any]
Tree = dict[str, Tensor]


class Problem:
    def __init__(self, workload: Workload, batch_scale: int) -> None:
        self.model = workload.model
        self.inputs, self.targets = (torch.cat([x] * batch_scale) for x in workload[1:])
        self.params = {name: p.detach() for name, p in self.model.named_parameters()}
        self.directions = {name: torch.randn_like(p)[None] for name, p in self.params.items()}

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = getattr(outputs, "logits", outputs).flatten(0, -2)
        each = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
        return each.view(len(targets), -1).mean(1)

    def loss(self, params: Tree, x: Tensor, target: Tensor) -> Tensor:
        return self.losses(torch.func.functional_call(self.model, params, x[None]), target[None])[0]


def by_batchlift(task: str, p: Problem) -> Call:
    import batchlift as bl

    settings = (BINS, SEED) if task == "projections" else ()
    function = getattr(bl, f"grad_{task}")(p.loss, *settings)
    directions = [p.directions] if task == "dots" else []
    return lambda: function(p.params, *directions, p.inputs, p.targets)


def bins_and_signs(number: int, param: Tensor) -> tuple[Tensor, Tensor]:
    """For each element, as docs/statistics.md defines them."""

    def mixed(state: Any) -> Any:
        state = np.atleast_1d(state).astype(np.uint64) + 0x9E3779B97F4A7C15
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
        state = (state ^ state >> 27) * 0x94D049BB133111EB
        return state ^ state >> 31

    count = len(param) + param[0].numel()
    words = mixed(mixed(mixed(SEED) + number) + np.arange(count, dtype=np.uint64))
    bins, odd = (torch.tensor(x.astype(np.int64)) for x in ((words >> 1) % BINS, words & 1))
    bins, odd = ((x[: len(param), None] + x[len(param) :]).flatten() for x in (bins, odd))
    return bins % BINS, 1.0 - 2 * (odd % 2)


def by_forming(task: str, p: Problem) -> Call:
    per_example = torch.func.vmap(torch.func.grad(p.loss), (None, 0, 0))
    sketch = [*map(bins_and_signs, range(len(p.params)), p.params.values())]

    def call() -> Any:
        gradients = per_example(p.params, p.inputs, p.targets)
        if task == "squares":
            return {name: torch.linalg.vecdot(g, g, dim=0) for name, g in gradients.items()}
        rows = [g.flatten(1) for g in gradients.values()]
        if task == "gram":
            return sum(g @ g.T for g in rows)
        if task == "dots":
            return sum(g @ d.flatten(1).T for g, d in zip(rows, p.directions.values(), strict=True))
        total = torch.zeros(len(p.inputs), BINS)
        for g, (bins, signs) in zip(rows, sketch, strict=True):
            total.scatter_add_(1, bins.expand_as(g), g * signs)
        return total

    return call


def by_jvp(task: str, p: Problem) -> Call:
    def losses(params: Tree) -> Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # it has a jvp
            return p.losses(torch.func.functional_call(p.model, params, p.inputs), p.targets)

    tangents = {name: direction[0] for name, direction in p.directions.items()}
    return lambda: torch.func.jvp(losses, (p.params,), (tangents,))[1][:, None]


def by_torchjd(task: str, p: Problem) -> Call:
    from torchjd.autogram import Engine

    engine = Engine(p.model, batch_dim=0)
    return lambda: engine.compute_gramian(p.losses(p.model(p.inputs), p.targets))


def by_backpack(task: str, p: Problem) -> Call:
    from backpack import backpack, extend, extensions

    model: Any = extend(p.model)

    def call() -> Tree:
        model.zero_grad()
        with backpack(extensions.SumGradSquared()):
            torch.autograd.backward(p.losses(model(p.inputs), p.targets).sum())
        return {name: param.sum_grad_squared for name, param in model.named_parameters()}

    return call


def ordinary(task: str, p: Problem) -> Call:
    params = [*p.model.parameters()]
    return lambda: torch.autograd.grad(p.losses(p.model(p.inputs), p.targets).sum(), params)


WAYS = {
    "batchlift": by_batchlift,
    "torch.func": by_forming,
    "torch.func.jvp": by_jvp,
    "torchjd": by_torchjd,
    "backpack": by_backpack,
    "ordinary": ordinary,
}


def run_here(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    problem = Problem(WORKLOADS[options.workload[0]](), options.batch_scale)
    call = WAYS[options.system[0]](options.task[0], problem)
    figures = measure(call, options.seconds, wait=False)
    result = call()
    parts = result.values() if isinstance(result, dict) else result
    torch.save(torch.cat([part.flatten() for part in parts]), options.result)
    print(json.dumps(figures))


def run_apart(system: str, task: str, name: str, options: argparse.Namespace) -> Any:
    """(The figures, the result), or None for a peer that fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.pt")
        given = {"system": system, "task": task, "workload": name, "result": path}
        given |= {"seconds": options.seconds, "batch-scale": options.batch_scale}
        is_ours = system == "batchlift"
        done = subprocess.run(
            [sys.executable, __file__, *(f"--{key}={value}" for key, value in given.items())],
            env=os.environ | ({} if is_ours else KEEPING_MEMORY),
            stdout=subprocess.PIPE,
            stderr=None if is_ours else subprocess.DEVNULL,
            check=is_ours,
        )
        return None if done.returncode else (json.loads(done.stdout), torch.load(path))


def compare(options: argparse.Namespace) -> None:
    print("| Task | Model | Batchlift, ms | MiB | The others' times over that |")
    for task in options.task:
        for name in options.workload:
            ours, expected = run_apart("batchlift", task, name, options)
            cells = []
            for system in filter(options.system.__contains__, SYSTEMS[task][1:]):
                found = run_apart(system, task, name, options)
                if found is None:
                    cells.append(f"{system} fails")
                    continue
                cells.append(f"{system} {found[0]['median_ms'] / ours['median_ms']:.2f}")
                if (
                    system == "ordinary"
                    or (found[1] - expected).norm() < TOLERANCE * expected.norm()
                ):
                    continue
                if system.startswith("torch.func"):
                    sys.exit(f"{task} on {name} differs from {system}")
                cells[-1] += " (another result)"
            figures = f"{ours['median_ms']:.3g} | {ours['peak_mib']:.0f}"
            print(f"| {task} | {name} | {figures} | {', '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench statistics", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--task", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--system", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=1.5, help="for each system and workload")
    parser.add_argument("--batch-scale", type=int, default=1)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (run_here if options.result else compare)(options)


if __name__ == "__main__":
    main()
