"""Runs the derivative tracker's rows on NumPy arrays, and compares their results."""

import itertools
import json
import pathlib
import subprocess
import tempfile

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

BASELINE = pathlib.Path(__file__).parents[2] / "coverage/baseline/derivatives.json"


def all_rows():
    """The rows that have an expression, by "<dialect>.<name>"."""
    rows = json.loads(BASELINE.read_text())["ops"]
    return {f"{row['dialect']}.{row['name']}": row for row in rows if "expression" in row}


def parts(array):
    found = (array.real, array.imag) if np.iscomplexobj(array) else (array,)
    return [np.array(part, order="C") for part in found]


def joined(real, imag):
    array = real.astype(np.result_type(real, np.complex64))
    array.imag = imag
    return array


def run_rows(cases, vmap):
    """For each (row, operands), the list of its results or the text of its error."""
    tensors = {
        f"{case}.{position}{suffix}": part
        for case, (_, operands) in enumerate(cases)
        for position, operand in enumerate(operands)
        for suffix, part in zip(("", ".imag"), parts(operand), strict=False)
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/operands", f"{folder}/results"]
        save_file(tensors, paths[0], {str(case): row for case, (row, _) in enumerate(cases)})
        subprocess.run(["run-hlo-rows", *paths, *["--vmap"] * vmap], check=True)
        with safe_open(paths[1], "np") as file:
            found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            errors = file.metadata() or {}

    def results(case):
        names = itertools.takewhile(found.__contains__, (f"{case}.{i}" for i in itertools.count()))
        return [
            joined(found[n], found[f"{n}.imag"]) if f"{n}.imag" in found else found[n]
            for n in names
        ]

    return [errors.get(str(case)) or results(case) for case in range(len(cases))]


def mismatches(got, expected, tolerance):
    """A mask of the elements that differ. With no tolerance, a zero's sign counts."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = np.isclose(got, expected, tolerance, tolerance, equal_nan=True)
    if got.dtype.kind == "f" and tolerance == 0:
        return ~same | ((np.signbit(got) != np.signbit(expected)) & ~np.isnan(expected))
    return ~same if got.dtype.kind in "fc" else got != expected
