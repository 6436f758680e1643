"""Runs one peer in this process, by the same protocol as driver.c, and prints a line of JSON."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from models import LOSSES, Loss
from safetensors.numpy import load_file, save_file

WARM_UPS = 2
FEWEST_RUNS = 5


@dataclass
class Problem:
    loss: Loss
    task: str
    form: str
    device: str
    params: dict[str, np.ndarray]
    inputs: np.ndarray
    targets: np.ndarray


@dataclass
class Solution:
    """`call` is timed, and waits for the device. `export` turns its result into named arrays in
    PyTorch's layout."""

    call: Callable[[], Any]
    export: Callable[[Any], dict[str, np.ndarray]]


def memory_mib(field: str) -> float:
    """A figure of Linux's about this process; 0 elsewhere."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) / 1024
    return 0


def timed_call(call: Callable[[], Any]) -> float:
    """Milliseconds, including the release of the result."""
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def measure(call: Callable[[], Any], seconds: float, wait: bool) -> dict[str, float]:
    baseline = memory_mib("RssAnon:")
    first_ms = timed_call(call)
    if wait:
        print("ready", flush=True)
        sys.stdin.read()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for _ in range(WARM_UPS):
        call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_RUNS or time.perf_counter() < end:
        times.append(timed_call(call))
    return {
        "median_ms": sorted(times)[len(times) // 2],
        "first_ms": first_ms,
        "peak_mib": max(memory_mib("VmHWM:") - memory_mib("RssFile:") - baseline, 0),
        "runs": len(times),
    }


def main(solve: Callable[[Problem], Solution], version: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=LOSSES)
    parser.add_argument("task")
    parser.add_argument("form")
    parser.add_argument("--inputs", required=True)
    parser.add_argument("--save-result", required=True)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--wait", action="store_true", help="after the first call, for stdin's end")
    options = parser.parse_args()

    arrays = load_file(options.inputs)
    inputs, targets = arrays.pop("inputs"), arrays.pop("targets")
    params = {name.removeprefix("params."): array for name, array in arrays.items()}
    loss = LOSSES[options.workload]
    solution = solve(
        Problem(loss, options.task, options.form, options.device, params, inputs, targets)
    )
    figures = measure(solution.call, options.seconds, options.wait)
    result = solution.export(solution.call())
    save_file({name: np.ascontiguousarray(a) for name, a in result.items()}, options.save_result)
    print(json.dumps({**figures, "version": version}))
