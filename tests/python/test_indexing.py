"""Subscripts with indices that differ between examples."""

import batchlift
import pytest
import torch

ROWS = torch.tensor([[0], [1]])
MASK = torch.tensor([[True, False, True], [False, True, True], [False, False, False]])
SUBSCRIPTS = [
    lambda i: i,
    lambda i: (slice(1, None), i),
    lambda i: (None, ..., i, 1),
    lambda i: (i, slice(None), ROWS),
    lambda i: (MASK, i),
    lambda i: (i, [0, 2], -i),
]


@pytest.mark.parametrize("subscript", SUBSCRIPTS)
def test_an_integer_for_each_example(subscript):
    def loss(x, i):
        y = x.clone()
        y[subscript(i)] = x[subscript(i)].sin()
        return (y * y).sum() + x[subscript(i)].flatten()[1]

    x, labels = torch.randn(3, 3, 3, 3), torch.tensor([2, 0, -1])
    for f in (lambda x, i: x[subscript(i)], loss, batchlift.grad(loss)):
        expected = torch.stack([f(*example) for example in zip(x, labels, strict=True)])
        torch.testing.assert_close(batchlift.vmap(f, fallback="error")(x, labels), expected)


def test_a_shared_parameter_is_read_but_not_written():
    table = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]), requires_grad=False)

    def write(i):
        table[i] = 0
        return i

    assert batchlift.vmap(lambda i: table[i])(torch.tensor([2, 0])).tolist() == [3, 1]
    with pytest.raises(RuntimeError, match="all examples share"):
        batchlift.vmap(write)(torch.tensor([2, 0]))
    assert table.tolist() == [1, 2, 3]


def test_errors_stay_errors():
    with pytest.raises(IndexError, match="out of bounds"):
        batchlift.vmap(lambda x, i: x[i])(torch.eye(3), torch.tensor([0, 3, 1]))
    with pytest.raises(RuntimeError, match="cannot be read on the host"):
        batchlift.vmap(lambda x: x[x.sum() > 0], fallback="error")(torch.eye(3))


def test_a_write_through_a_per_example_subscript_needs_the_fallback():
    def write(x, i):
        x[i][0] = 1
        return x

    with pytest.raises(RuntimeError, match="per-example offset"):
        batchlift.vmap(write, fallback="error")(torch.zeros(2, 3, 3), torch.tensor([0, 2]))
    found = batchlift.vmap(write)(torch.zeros(2, 3, 3), torch.tensor([0, 2]))
    assert found.nonzero().tolist() == [[0, 0, 0], [1, 2, 0]]
    slopes = batchlift.vmap(batchlift.grad(lambda x, i: write(x * 1, i).sum()))
    assert torch.equal(slopes(torch.zeros(2, 3, 3), torch.tensor([0, 2])), 1 - found)
