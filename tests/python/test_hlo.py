"""Each row of the derivative tracker gives the values that the StableHLO and CHLO specs give."""

import pathlib
import sys

import batchlift
import pytest
import torch

sys.path.append(str(pathlib.Path(__file__).parents[1] / "hlo"))

from rows import all_rows, mismatches, run_rows
from spec_values import EXAMPLES


@pytest.fixture(scope="module", params=["plain", "vmap"])
def results(request):
    cases = [(example.row, example.operands) for example in EXAMPLES]
    return run_rows(cases, vmap=request.param == "vmap")


def test_every_row_has_an_example():
    assert {example.row for example in EXAMPLES} == all_rows().keys()


@pytest.mark.parametrize("index", range(len(EXAMPLES)), ids=lambda index: EXAMPLES[index].row)
def test_a_row_gives_the_specified_values(results, index):
    example, found = EXAMPLES[index], results[index]
    assert isinstance(found, list), found
    assert len(found) >= len(example.results)
    for got, expected in zip(found, example.results, strict=False):
        assert expected is None or not mismatches(got, expected, example.tolerance).any(), got


def test_reduce_precision_on_the_specs_example():
    """Its row keeps more bits, which finite differences need."""
    x = torch.tensor([torch.inf, torch.nan, 5e-324, 0, 65519, 65520], dtype=torch.float64)
    expected = torch.tensor([torch.inf, torch.nan, 0, 0, 65504, torch.inf], dtype=torch.float64)
    torch.testing.assert_close(batchlift.reduce_precision(x, 5, 10), expected, equal_nan=True)
