"""Times Batchlift beside its peers, each in a process of its own, on the same weights and data,
and checks every result against the per-example loop's.

A torch.compile run starts from an empty cache, unless TORCHINDUCTOR_CACHE_DIR names one. On a GPU
the peers of one workload start and compile side by side, and are then timed one at a time.
"""

import argparse
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import report
from report import Cell
from safetensors import safe_open
from systems import ON_A_GPU, OURS, PEERS, ROWS, SYSTEMS, TASKS, WORKLOADS

HERE = Path(__file__).resolve().parent
DRIVER = "batchlift-bench"
# Rounding alone gives about 1e-6, but it can also tip a ReLU or a max-pool in some example.
TOLERANCE = 5e-3


class RunError(Exception):
    pass


class Process:
    def __init__(self, command: list[str | Path], variables: dict[str, str] | None = None) -> None:
        self.ours = command[0] == DRIVER
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.child = subprocess.Popen(
            command,
            env={**(variables or {}), **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )

    def wait_until_ready(self) -> None:
        for line in self.child.stdout or ():
            if line == "ready\n":
                return

    def finish(self) -> str:
        output = self.child.communicate()[0]
        with self.errors:
            self.errors.seek(0)
            errors = self.errors.read()
        if self.child.returncode != 0:
            raise RunError(errors.strip()[-2000:] or f"exit status {self.child.returncode}")
        if self.ours:  # such as a warning that vmap had to loop
            sys.stderr.write(errors)
        return output


def run(command: list[str | Path]) -> str:
    return Process(command).finish()


def difference(result: Path, reference: Path) -> float:
    """The largest relative error of any one tensor, in the Euclidean norm."""
    errors = []
    with safe_open(result, "numpy") as actual, safe_open(reference, "numpy") as expected:
        names = expected.keys()
        if set(actual.keys()) != set(names):
            return np.inf
        for name in names:
            got, wanted = actual.get_tensor(name), expected.get_tensor(name)
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return np.inf
            errors.append(np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-30))
    return float(np.max(errors))


class Row:
    """One task on one workload, with its files in `folder`."""

    def __init__(self, workload: str, task: str, folder: Path, options: argparse.Namespace) -> None:
        self.workload, self.task, self.folder, self.options = workload, task, folder, options
        folder.mkdir()
        self.inputs, self.reference = folder / "inputs", folder / "reference"
        files: list[str | Path] = ["--save-inputs", self.inputs, "--save-result", self.reference]
        run([*self.driver("loop"), "--seconds=0", *files])

    def driver(self, system: str) -> list[str | Path]:
        scale = f"--batch-scale={self.options.batch_scale}"
        return [DRIVER, self.workload, self.task, system, scale]

    def scratch(self, cell: Cell) -> Path:
        return self.folder / f"{cell.system} {cell.form}".replace(" ", "-")

    def start(self, cell: Cell) -> Process:
        device, folder = self.options.device, self.scratch(cell)
        folder.mkdir()
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        variables |= {} if device == "cpu" else ON_A_GPU
        if cell.system in OURS:
            command = self.driver(cell.system)
        else:
            peer, environments = PEERS[cell.system], self.options.environments
            variables |= peer.variables
            python = (
                environments / peer.environment / "bin/python" if environments else sys.executable
            )
            command = [python, HERE / peer.script, self.workload, self.task, cell.form]
            command += ["--inputs", self.inputs, *([] if device == "cpu" else ["--wait"])]
        command += [f"--device={device}", f"--seconds={self.options.seconds}"]
        return Process([*command, "--save-result", folder / "result"], variables)

    def finish(self, cell: Cell, process: Process) -> None:
        try:
            vars(cell).update(json.loads(process.finish().splitlines()[-1]))
            cell.difference = difference(self.scratch(cell) / "result", self.reference)
            if not cell.difference <= TOLERANCE:
                cell.failure = f"differs from the loop by {cell.difference:.1e}"
        except RunError as error:
            cell.failure = str(error)
        shutil.rmtree(self.scratch(cell))
        print(report.progress_line(cell), file=sys.stderr)


def measure_workload(cells: list[Cell], folder: Path, options: argparse.Namespace) -> None:
    tasks = {cell.task: cell.workload for cell in cells}
    rows = {task: Row(workload, task, folder / task, options) for task, workload in tasks.items()}
    early = [cell for cell in cells if options.device != "cpu" and cell.system in PEERS]
    started = {id(cell): rows[cell.task].start(cell) for cell in early}
    for process in started.values():
        process.wait_until_ready()
    for cell in cells:
        rows[cell.task].finish(cell, started.get(id(cell)) or rows[cell.task].start(cell))


def measure_all(options: argparse.Namespace) -> list[Cell]:
    """For each row and system, the fastest of its forms."""
    offered = {tuple(line.split()) for line in run([DRIVER, "--list"]).splitlines()}

    def forms(workload: str, task: str, system: str) -> tuple[str, ...]:
        if system in PEERS:
            return PEERS[system].forms_on(options.device, task)
        return ("",) if (workload, task, system) in offered else ()

    cells = [
        Cell(workload, task, system, form)
        for workload, task in ROWS
        if workload in options.workload and task in options.task
        for system in options.system
        for form in forms(workload, task, system)
    ]
    for _, group in itertools.groupby(cells, lambda cell: cell.workload):
        with tempfile.TemporaryDirectory(prefix="batchlift-bench-") as folder:
            measure_workload(list(group), Path(folder), options)
    rivals = itertools.groupby(cells, lambda cell: (cell.workload, cell.task, cell.system))
    return [
        min(group, key=lambda cell: (bool(cell.failure), cell.median_ms)) for _, group in rivals
    ]


def describe_machine(device: str) -> str:
    if device != "cpu":
        return run(["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]).strip()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{cores} cores of {models[0] if models else platform.machine()}"


def positive(text: str) -> float:
    if not 0 < float(text) <= 1000:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1000")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    filters = {"workload": WORKLOADS, "task": TASKS, "system": SYSTEMS}
    for name, choices in filters.items():
        parser.add_argument(
            f"--{name}", nargs="+", action="extend", choices=choices, metavar=name.upper(),
            help=f"any of {', '.join(choices)} (default: all)",
        )  # fmt: skip
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch-scale", type=positive, default=1, help="multiplies batch sizes")
    parser.add_argument("--seconds", type=positive, default=2, help="of warm calls in each process")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument("--markdown", type=Path, help="write the tables to this file")
    parser.add_argument("--svg", type=Path, help="write a chart to this file")
    parser.add_argument("--load", type=Path, help="report on a --json file instead of measuring")
    # For scripts/bench, which installs the environments that a run needs. Without any, all peers
    # run in this Python.
    parser.add_argument("--environments", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--list-environments", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name, choices in filters.items():
        chosen = getattr(options, name) or choices
        setattr(options, name, [choice for choice in choices if choice in chosen])
    return options


def main() -> int:
    options = parse_arguments()
    if options.list_environments:
        needed = {PEERS[system].environment for system in options.system if system in PEERS}
        print(*([] if options.load else sorted(needed - {"main"})))
        return 0
    if options.load:
        results = report.Results.from_json(options.load.read_text())
    else:
        results = report.Results(
            describe_machine(options.device),
            options.batch_scale,
            measure_all(options),
            options.device,
        )
    if not results.cells:
        raise RunError("none of these systems does these tasks on these workloads")
    print(report.markdown(results))
    outputs = {"json": report.Results.to_json, "markdown": report.markdown, "svg": report.chart}
    for name, render in outputs.items():
        if path := getattr(options, name):
            path.write_text(render(results))
    return int(any(cell.failure for cell in results.cells))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunError, OSError) as error:
        sys.exit(f"scripts/bench: {error}")
