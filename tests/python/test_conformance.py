"""Runs the conformance suite's slice, and checks that the suite notices what it should."""

import json
import os
import pathlib
import re
import signal
import subprocess
import sys

import batchlift
import pytest
import torch

FOLDER = pathlib.Path(__file__).parents[1] / "conformance"
sys.path.append(str(FOLDER))

from case import Case  # noqa: E402
from checks import Batchlift  # noqa: E402
from isolation import run_entries  # noqa: E402
from known import is_known, known_errors  # noqa: E402
from sweep import earlier_records  # noqa: E402


def test_the_slice_is_right_and_vectorised():
    command = [sys.executable, FOLDER / "sweep.py", "--slice"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    checks, share = re.search(r"(\d+) checks.*\n *vectorised +\d+ +([\d.]+)%", done.stdout).groups()
    assert int(checks) > 5000
    assert float(share) >= 97


def test_an_error_is_known_only_for_its_entries_and_message():
    known = known_errors()
    assert all(row["entries"] and row["message"] and row["reason"] for row in known)
    assert is_known(known, "nn.BatchNorm2d", "item: this value cannot be read on the host")
    assert not is_known(known, "nn.BatchNorm2d", "reach outside the example")
    assert not is_known(known, "nn.Linear", "item: this value cannot be read on the host")


@torch.library.custom_op("batchlift_tests::reversed", mutates_args=())
def reversed_op(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


def refuse(*_):
    raise RuntimeError("refused")


RULES = {
    "vectorised": lambda args, *_: args[0].flip(1),
    "looped": None,
    "error": refuse,
    "wrong": lambda args, *_: args[0].flip(0),
    "crash": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_each_outcome_is_told_apart():
    def entry(rule):
        def cases():
            batchlift.register_batching_rule("batchlift_tests::reversed", rule)
            draws = [[x] for x in torch.randn(4, 3)]
            return [Case("sample", lambda x: [reversed_op(x)], draws, [[0]], [])]

        return cases

    entries = {outcome: entry(rule) for outcome, rule in RULES.items()}
    counts = {r["entry"]: r["counts"] for r in run_entries(Batchlift(), entries, jobs=2)}
    assert counts == {outcome: {outcome: 3} for outcome in RULES}


def test_resuming_drops_a_half_written_line_and_refuses_other_files(tmp_path):
    path, record = tmp_path / "results.jsonl", {"entry": "abs", "settings": {"samples": 1}}
    line = json.dumps(record) + "\n"
    for text in ("notes\n", "notes", line):
        path.write_text(text)
        with pytest.raises(SystemExit, match="does not hold results"):
            earlier_records(path, {"samples": 2})
        assert path.read_text() == text
    path.write_text(line + line[:9])
    assert earlier_records(path, {"samples": 1}) == [record]
    assert path.read_text() == line
