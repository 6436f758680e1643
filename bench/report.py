"""The benchmark's figures as JSON, Markdown tables and an SVG chart."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from html import escape

from systems import OURS, ROWS, SYSTEMS


@dataclass
class Cell:
    workload: str
    task: str
    system: str
    form: str = ""
    version: str = ""
    median_ms: float = 0
    first_ms: float = 0
    peak_mib: float = 0
    runs: int = 0
    difference: float = 0  # from the loop's result
    failure: str = ""


@dataclass
class Results:
    machine: str
    batch_scale: float
    cells: list[Cell]
    device: str = "cpu"

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @staticmethod
    def from_json(text: str) -> "Results":
        fields = json.loads(text)
        return Results(**{**fields, "cells": [Cell(**cell) for cell in fields["cells"]]})

    def rows(self) -> dict[tuple[str, str], dict[str, Cell]]:
        """The cells by (workload, task), then by system, each in the usual order."""
        found = {(cell.workload, cell.task, cell.system): cell for cell in self.cells}
        rows = {row: {s: found[(*row, s)] for s in SYSTEMS if (*row, s) in found} for row in ROWS}
        return {row: cells for row, cells in rows.items() if cells}

    def caption(self) -> str:
        versions = sorted({cell.version for cell in self.cells} - {""})
        scale = [f"batch sizes times {self.batch_scale:g}"] if self.batch_scale != 1 else []
        return ", ".join([self.machine, *versions, *scale])


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def progress_line(cell: Cell) -> str:
    name = f"{cell.workload} {cell.task} {cell.system}" + (f" ({cell.form})" if cell.form else "")
    return f"{name}: {cell.failure or number(cell.median_ms) + ' ms'}"


def our_best(cells: dict[str, Cell]) -> Cell | None:
    ours = [cell for system, cell in cells.items() if system in OURS and not cell.failure]
    return min(ours, key=lambda cell: cell.median_ms, default=None)


def table(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the header, and all but the first two columns are numbers."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * (width - 1) + (":" if i >= 2 else "-") for i, width in enumerate(widths)]
    padded = (
        [text.rjust(widths[i]) if i >= 2 else text.ljust(widths[i]) for i, text in enumerate(line)]
        for line in (lines[0], rule, *lines[1:])
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in padded)


def system_table(results: Results, show: Callable[[Cell], str], among: Sequence[str]) -> str:
    systems = [s for s in among if any(cell.system == s for cell in results.cells)]
    lines = [["Workload", "Task", *systems]]
    for row, cells in results.rows().items():
        texts = {s: "failed" if cell.failure else show(cell) for s, cell in cells.items()}
        lines.append([*row, *(texts.get(system, "") for system in systems)])
    return table(lines) if systems else ""


def yardstick_table(results: Results) -> str:
    lines, rows = [["Workload", "System", "Time", "Memory"]], results.rows()
    on_cpu = results.device == "cpu"
    for (workload, task), cells in rows.items():
        ours, plain = our_best(cells), rows.get((workload, "batch-grad"), {}).get("torch")
        if task == "clipped-sum" and ours and plain and not plain.failure:
            memory = f"{ours.peak_mib / plain.peak_mib:.2f}x" if plain.peak_mib and on_cpu else ""
            lines.append(
                [workload, ours.system, f"{ours.median_ms / plain.median_ms:.2f}x", memory]
            )
    return table(lines) if lines[1:] else ""


def markdown(results: Results) -> str:
    rows = results.rows()

    def speed_up(cell: Cell) -> str:
        ours = our_best(rows[cell.workload, cell.task])
        return f"{number(cell.median_ms / ours.median_ms)}x" if ours else ""

    sections = {
        "Median time of a warm call, in ms": system_table(
            results, lambda cell: number(cell.median_ms), SYSTEMS
        ),
        "Each peer's time over Batchlift's best": system_table(
            results, speed_up, SYSTEMS[len(OURS) :]
        ),
        "Batchlift's clipped sum over torch's ordinary gradient": yardstick_table(results),
    }
    # On a GPU the first calls run side by side, and the host's memory says little.
    sections |= (
        {}
        if results.device != "cpu"
        else {
            "Time of the first call, in ms": system_table(
                results, lambda cell: number(cell.first_ms), SYSTEMS
            ),
            "Peak memory of warm calls above that before the first, in MiB": system_table(
                results, lambda cell: f"{cell.peak_mib:.1f}", SYSTEMS
            ),
        }
    )
    tables = [f"{title}:\n\n{text}" for title, text in sections.items() if text]
    worst = max((cell.difference for cell in results.cells if not cell.failure), default=math.nan)
    summary = f"{results.caption()}.\nLargest relative difference from the loop: {worst:.1e}.\n"
    return "\n".join([summary, *tables])


PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 310, 125, 135, 16


def svg_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def panel(title: str, cells: list[Cell]) -> list[str]:
    """Bars on a linear scale of the panel's own."""
    parts = [svg_text(0, 0, title, ' font-weight="bold"')]
    longest = max(cell.median_ms for cell in cells)
    for i, cell in enumerate(cells, 1):
        ours = cell.system in OURS
        width = max(1, BAR_WIDTH * cell.median_ms / longest)
        label = f"Batchlift {cell.system}" if ours else cell.system
        parts += [
            svg_text(LABEL_WIDTH - 6, i * LINE + 2, label, ' text-anchor="end"'),
            f'<rect x="{LABEL_WIDTH}" y="{i * LINE - 8}" width="{width:.1f}" height="12"'
            f' fill="{"#1f6feb" if ours else "#adb5bd"}"/>',
            svg_text(LABEL_WIDTH + width + 4, i * LINE + 2, number(cell.median_ms)),
        ]
    return parts


def chart(results: Results) -> str:
    """A row of panels for each workload. The yardstick is left to the tables."""
    bands: dict[str, list[tuple[str, list[Cell]]]] = {}
    for (workload, task), cells in results.rows().items():
        passed = [cell for cell in cells.values() if not cell.failure]
        if passed and task != "batch-grad":
            bands.setdefault(workload, []).append((f"{workload}, {task}", passed))
    parts = [
        svg_text(12, 22, "Milliseconds per call (shorter is faster)", ' font-size="15"'),
        svg_text(12, 40, results.caption(), ' fill="#57606a"'),
    ]
    top = 68
    for panels in bands.values():
        for i, (title, passed) in enumerate(panels):
            parts += [f'<g transform="translate({12 + i * PANEL_WIDTH} {top})">']
            parts += [*panel(title, passed), "</g>"]
        top += (max(len(passed) for _, passed in panels) + 2) * LINE
    width = 24 + PANEL_WIDTH * max([2, *map(len, bands.values())])
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}"'
        f' viewBox="0 0 {width} {top}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n",
    ])  # fmt: skip
