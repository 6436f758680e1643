"""Reads the workbooks of batchlift-coverage with openpyxl, and compares them with its JSON."""

import io
import json
import re
import resource
import signal
import subprocess

import numpy as np
import openpyxl
import pytest
import torch
from openpyxl.utils.escape import unescape

SHEETS = {
    "batching": "Batching rules",
    "derivatives": "HLO derivatives",
    "export": "ONNX export",
    "export-reference": "ONNX export, Camel's operators",
}
# The JSON key of each column whose title does not spell it.
KEYS = {
    "Op Name": "name",
    "Op Category": "category",
    "CompositeAD": "composite_ad",
    "Has Batching Rule": "implemented",
    "Runs As": "batching",
    "Ticked": "implemented",
    "In Batchlift": "expression",
    "Reason or Note": "reason",
    "operator": "name",
    "forward_lowering_min_opset": "forward",
    "gradient_lowering_min_opset": "gradient",
}
SWITCH = "Ignore Composites"
# Composite ops and others, in categories that the first total counts and in those that it does not.
SOME_OPS = ["--only", "^(abs|absolute|cumsum|max_pool1d)_?($|[.])"]
LIKE_FORMULAS = ['=HYPERLINK("x","y")', "+1+1", "-A1*2", "@SUM(A1:A2)"]
ODD_NAMES = [*LIKE_FORMULAS, "<b>&amp;</t>]]>", "TRUE", "a_x0041_b", "naïve🙂"]


def tool(*arguments, **options):
    done = subprocess.run(["batchlift-coverage", *arguments], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def workbook(*arguments, **options):
    """The workbook with its formulas, and with the results that are stored for them."""
    content = tool(*arguments, "--format", "xlsx", **options)
    return [openpyxl.load_workbook(io.BytesIO(content), data_only=flag) for flag in (False, True)]


def report(*arguments, **options):
    return json.loads(tool(*arguments, "--format", "json", **options))


def cell_beside(book, label):
    return next(row[1] for row in book["Summary"].iter_rows() if row[0].value == label)


def calculated(book, cell):
    """A cell's value. The summary's formulas are few enough in kind to be NumPy expressions."""
    if cell.data_type != "f":
        return cell.value

    def values(sheet, area):
        sheet = book[sheet.replace("''", "'") or "Summary"]
        if ":" not in area:
            return calculated(book, sheet[area])
        return np.array([calculated(book, row[0]) for row in sheet[area]], dtype=object)

    reference = r"(?:'((?:[^']|'')+)'!)?\b([A-Z]\d+(?::[A-Z]\d+)?)"
    text = cell.value[1:].replace("$", "").replace("=", "==")
    text = re.sub(reference, lambda match: f"values{match.groups('')}", text)
    return eval(text, {"values": values, "TRUE": True, "SUM": np.sum, "SUMPRODUCT": np.sum})


def summary_counts(book):
    rows = book["Summary"].iter_rows()
    counts = [[calculated(book, cell) for cell in row] for row in rows]
    return [row for row in counts if row[2] not in (None, "total")]


def lists_in(found):
    """A JSON report's rows, groups and totals."""
    return [value for value in found.values() if isinstance(value, list)]


def report_counts(found):
    _, groups, totals = lists_in(found)
    return [[line["name"], line["implemented"], line["total"]] for line in groups + totals]


def assert_lists(sheet, rows):
    titles, *lines = sheet.iter_rows(values_only=True)
    assert sheet.auto_filter.ref.startswith("A1:")
    assert sheet[sheet.auto_filter.ref][-1][-1].row == max(len(rows), 1) + 1
    assert sheet[sheet.auto_filter.ref][-1][-1].column == len(titles)
    keys = [
        KEYS.get(title, title.lower().replace(" of ", "_").replace(" ", "_")) for title in titles
    ]
    assert lines == [tuple(row.get(key) for key in keys) for row in rows]


@pytest.mark.parametrize(
    "arguments",
    [
        ["batching", *SOME_OPS],
        ["batching", *SOME_OPS, "--ignore-composites", "--no-derivatives"],
        ["batching", "--only", "^tanh$", "--derivatives", "--verbose"],
        ["batching", "--only", "^tanh$", "--derivatives", "--no-special-points"],
        ["derivatives", "--only", "^(A|Send)"],
        ["export", *SOME_OPS],
        ["export-reference", "--only", "^[a-e]"],
    ],
    ids=" ".join,
)
def test_a_workbook_says_what_the_json_says(arguments):
    (book, stored), found = workbook(*arguments), report(*arguments)
    assert book.sheetnames == ["Summary", SHEETS[arguments[0]]]
    assert_lists(book.worksheets[1], lists_in(found)[0])
    assert summary_counts(book) == summary_counts(stored) == report_counts(found)


def test_the_switch_leaves_composites_out():
    book, _ = workbook(*SOME_OPS)
    counted, ignored = summary_counts(book), report_counts(report(*SOME_OPS, "--ignore-composites"))
    assert counted != ignored
    for setting, expected in [(True, ignored), ("TRUE", ignored), ("FALSE", counted)]:
        cell_beside(book, SWITCH).value = setting
        assert summary_counts(book) == expected
    (choices,) = book["Summary"].data_validations.dataValidation
    assert cell_beside(book, SWITCH).coordinate in choices


def test_one_workbook_holds_every_tracker_even_without_rows(tmp_path):
    """With no samples, the export tracker has no rows."""
    book, stored = workbook("--samples", tmp_path)
    assert book.sheetnames == ["Summary", *SHEETS.values()]
    assert book["Summary"].auto_filter.ref is None
    reports = [report(name, "--samples", tmp_path) for name in SHEETS]
    assert not lists_in(reports[2])[0]
    for sheet, found in zip(book.worksheets[1:], reports, strict=True):
        assert_lists(sheet, lists_in(found)[0])
    expected = [line for found in reports for line in report_counts(found)]
    assert summary_counts(book) == summary_counts(stored) == expected


@pytest.mark.parametrize("tracker", SHEETS)
def test_odd_names_stay_text(tracker):
    listed = "\n".join(ODD_NAMES).encode() + b"\nbell\x07\nlatin\xe9\nnone\xef\xbf\xbf\n"
    book, _ = workbook(tracker, "--ops", "-", input=listed)
    cells = book[SHEETS[tracker]]["A"][1:]
    assert [unescape(cell.value) for cell in cells] == [*ODD_NAMES, "bell?", "latin?", "none?"]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells if cell.quotePrefix] == LIKE_FORMULAS
    assert summary_counts(book)[-1] == ["Total", 0, len(cells)]


def test_reports_say_what_they_describe():
    arguments = ["--only", "^tanh$"]
    version = tool("--version").split()[1].decode()
    expected = [version, re.match(r"\d+\.\d+\.\d+", torch.__version__)[0], "cpu"]
    book, _ = workbook(*arguments)
    labels = ("Batchlift", "libtorch", "Device")
    assert [cell_beside(book, label).value for label in labels] == expected
    page = tool(*arguments, "--format", "html").decode()
    in_page = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    for found in (report(*arguments), in_page):
        assert [found[key] for key in ("version", "libtorch", "device")] == expected


def test_a_workbook_that_cannot_be_finished_leaves_the_old_file(tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    path = tmp_path / "coverage.xlsx"
    tool("--only", "^tanh$", "-o", path)
    old = path.read_bytes()
    command = ["batchlift-coverage", "--only", "^cos$", "-o", path]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert done.returncode == 2
    assert f"cannot write {path}" in done.stderr
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == old
    assert openpyxl.load_workbook(path)[SHEETS["batching"]]["A2"].value == "tanh"
