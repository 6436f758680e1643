"""Times small scientific functions, compiled, beside jax.jit. Each system runs in a process of its
own, and the results must agree."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measure import measure
from small_functions import WORKLOADS, Library

Runner = tuple[Callable[[], Any], Callable[[Any], list[Any]]]  # a call, and its result's leaves
ENVIRONMENTS = {"batchlift": "main", "jax": "jax"}


def with_batchlift(name: str, batch: int, steps: int) -> Runner:
    import batchlift as bl
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    library = Library(torch, bl.vmap, bl.grad, bl.hessian, bl.scan, bl.while_loop)
    function, arguments = WORKLOADS[name](library, batch, steps)
    compiled, tensors = bl.compile(function), tree_map(torch.from_numpy, arguments)
    import torch._dynamo  # libtorch's forward mode would import it during the first call

    return lambda: compiled(*tensors), tree_leaves


def with_jax(name: str, batch: int, steps: int) -> Runner:
    import jax

    jax.config.update("jax_enable_x64", True)
    lax = jax.lax
    library = Library(jax.numpy, jax.vmap, jax.grad, jax.hessian, lax.scan, lax.while_loop)
    function, arguments = WORKLOADS[name](library, batch, steps)
    compiled, arrays = jax.jit(function), jax.block_until_ready(jax.device_put(arguments))
    return lambda: jax.block_until_ready(compiled(*arrays)), jax.tree.leaves


def run_here(options: argparse.Namespace) -> None:
    make = with_jax if options.system == "jax" else with_batchlift
    call, leaves_of = make(options.workload[0], options.batch_scale, options.step_scale)
    figures = measure(call, options.seconds, wait=False)
    np.save(options.result, np.concatenate([np.ravel(np.asarray(x)) for x in leaves_of(call())]))
    print(json.dumps(figures))


def run_apart(options: argparse.Namespace, system: str, name: str) -> tuple[Any, np.ndarray]:
    python = options.environments / ENVIRONMENTS[system] / "bin/python"
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "system": system,
            "workload": name,
            "result": f"{folder}/result.npy",
            "seconds": options.seconds,
            "batch-scale": options.batch_scale,
            "step-scale": options.step_scale,
        }
        command = [python, __file__, *(f"--{key}={value}" for key, value in settings.items())]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(printed), np.load(settings["result"])


def compare(options: argparse.Namespace) -> None:
    print(
        "| Workload | dtype | compiled, ms | jax.jit, ms | Ratio | First calls, ms | Peaks, MiB |"
    )
    for name in options.workload or WORKLOADS:
        (ours, found), (theirs, expected) = (run_apart(options, s, name) for s in ENVIRONMENTS)
        tolerance = np.sqrt(np.finfo(expected.dtype).eps) * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, strict=True)
        cells = [
            name,
            found.dtype.name,
            f"{ours['median_ms']:.2f}",
            f"{theirs['median_ms']:.2f}",
            f"{theirs['median_ms'] / ours['median_ms']:.1f}",
            *(f"{ours[key]:.0f} and {theirs[key]:.0f}" for key in ("first_ms", "peak_mib")),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench small", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS)
    parser.add_argument("--batch-scale", type=int, default=1)
    parser.add_argument("--step-scale", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each system and workload")
    for name in "--environments", "--result":
        parser.add_argument(name, type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--system", choices=ENVIRONMENTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (run_here if options.system else compare)(options)


if __name__ == "__main__":
    main()
