"""bl_subscript against NumPy."""

import random

import batchlift
import numpy
import pytest
import torch
from c_api import CError, subscript

X = torch.arange(120.0).view(2, 3, 4, 5)


def random_index(rng):
    """Its text, and the values for each ? in that."""

    def bound():
        return rng.choice(["", "", "None", *map(str, range(-7, 7))])

    size = rng.choice([2, 3, 4])
    return rng.choice(
        [
            (str(rng.randrange(-3, 3)), []),
            (f"{bound()}:{bound()}", []),
            (f"{bound()} : {bound()}:{rng.choice(['', -1, 2, -2, -3, 9])}", []),
            (":", []),
            ("...", []),
            ("None", []),
            (rng.choice(["[0, -1]", "[1]", "[]"]), []),
            ("?:?", [rng.choice([None, 1]), rng.randrange(5)]),
            ("?", [torch.tensor([[rng.randrange(2)], [-1]], dtype=torch.int32)]),
            ("?", [torch.tensor(rng.randrange(-2, 2))]),
            ("?", [torch.rand(size) < 0.5]),
            ("?", [torch.rand(size, size + 1) < 0.2]),
        ]
    )


def test_random_subscripts_give_what_numpy_does():
    rng, valid = random.Random(0), 0
    for _ in range(3000):
        indices = [random_index(rng) for _ in range(rng.randint(1, 5))]
        text = ", ".join(text for text, _ in indices)
        values = [value for _, values in indices for value in values]
        arrays = [value.numpy() if torch.is_tensor(value) else value for value in values]
        try:
            names = {"x": X.numpy(), "values": iter(arrays)}
            expected = numpy.asarray(eval(f"x[{text.replace('?', 'next(values)')}]", names))
        except IndexError:
            # libtorch does not look at the indices of a result that has no elements.
            try:
                assert subscript(X, text, *values).numel() == 0, text
            except CError as error:
                assert str(error).startswith(f"the subscript [{text}]: ")
            continue
        found = subscript(X, text, *values)
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), text
        valid += 1
    assert valid > 1000


def test_a_basic_subscript_is_a_view():
    assert subscript(X, "1, ..., None, 1::2,").data_ptr() == X[1, ..., None, 1::2].data_ptr()


def test_an_index_may_differ_between_examples():
    def picked(x, i):
        return subscript(x, "::-1, ?", i).square().sum()

    i = torch.tensor([3, -4])
    found = batchlift.vmap(batchlift.grad(picked), fallback="error")(X, i)
    expected = 2 * X * (torch.arange(4)[:, None] == i.view(2, 1, 1, 1) % 4)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("", [], "ends too soon"),
        ("0, x", [], 'from "x" on'),
        ("1:2:3:4", [], 'from ":4" on'),
        ("[0 1]", [], r'from "1\]" on'),
        ("0.5", [], 'from ".5" on'),
        ("::0", [], "step cannot be 0"),
        ("9" * 30, [], "too large"),
        ("?", [], r"more \? than"),
        ("0", [1], r"fewer \? than"),
        ("?", [0.5], "an index must be"),
        ("?", [X], "a tensor index must be"),
        ("?:", [X], "a slice's bound must be"),
        ("None," * 200, [], "more than 128 indices"),
    ],
)
def test_a_bad_subscript_says_what_is_wrong(text, values, message):
    with pytest.raises(CError, match=message):
        subscript(X, text, *values)
