"""Whatever an example holds, it moves the clipped sum by at most max_norm."""

import math
import random

import batchlift as bl
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*clipped_grad")

WIDTH = 24
# Far below the worst case that the docs allow, for batches as small as these.
ROUNDING = {torch.float32: 1e-4, torch.float64: 1e-12}


def linear(w, x, c, rows):
    return (F.linear(x, w) * c).sum()


def lookup(w, x, c, rows):
    return (F.embedding(rows, w) * c).sum()


def tied(w, x, c, rows):
    return linear(w, x, c, rows) + lookup(w, x, c, rows)


def convolution(w, x, c, rows):
    return (F.conv1d(x.view(-1, WIDTH // 2, 2), w.view(WIDTH, -1, 2))[..., 0] * c).sum()


def elementwise(w, x, c, rows):
    return (w * (x.flip(1) * c).sum(0)).sum()


def length(x):
    """math.hypot neither overflows nor underflows."""
    return math.hypot(*x.flatten().tolist())


def gradient(loss, example):
    w = torch.zeros(WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)
    x, c, rows = example
    return torch.autograd.grad(loss(w, x.double(), c.double(), rows), w)[0]


def draw(rng, positions, dtype, kind, decades):
    x, c = torch.randn(2, positions, WIDTH, dtype=torch.float64)
    rows = torch.randint(3, (positions,))
    for factor in x, c:
        factor *= 10 ** rng.uniform(-decades, decades)
    if kind == "uneven":
        for factor in x, c:
            factor *= 10 ** (16 * torch.rand(positions, 1, dtype=torch.float64) - 8)
    elif kind == "cancelling" and positions > 2:
        x[1], rows[1] = x[0], rows[0]
        c[0] *= 10 ** rng.uniform(0, 12)
        c[1] = -c[0] * rng.choice([1, 1 + 1e-6])
    elif kind == "opposite":
        x /= x.abs().max() * c.abs().max()
    elif kind == "broken":
        rng.choice([x, c])[-1, rng.randrange(WIDTH)] = rng.choice([math.nan, math.inf, -math.inf])
    return x.to(dtype), c.to(dtype), rows


def batch_of(examples):
    return [torch.stack(parts) for parts in zip(*examples, strict=True)]


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(
    ("loss", "positions"),
    [
        (linear, 1),
        (linear, 3),
        (linear, 40),
        (lookup, 4),
        (tied, 3),
        (convolution, 3),
        (elementwise, 3),
    ],
)
def test_one_example_moves_the_sum_by_at_most_max_norm(loss, positions, dtype):
    rng = random.Random(positions)
    torch.manual_seed(positions)
    w = torch.zeros(WIDTH, WIDTH, dtype=dtype)
    limits = torch.finfo(dtype)
    for max_norm in 1.0, 10 ** rng.uniform(-30, -15), 10 ** rng.uniform(15, 30):
        clipped = bl.clipped_grad(loss, max_norm)
        blind = bl.compile(clipped)  # which cannot look at the examples, as on a GPU
        others = [draw(rng, positions, dtype, "plain", 0) for _ in range(3)]
        others = [(x, c * max_norm / WIDTH, rows) for x, c, rows in others]
        before = [f(w, *batch_of(others))[0].double() for f in (clipped, blind)]
        for kind in ["plain", "uneven", "cancelling", "opposite", "broken"] * 4:
            decades = rng.choice([30, 30, 200]) if dtype == torch.float64 else 30
            example, place = draw(rng, positions, dtype, kind, decades), rng.randrange(4)
            batch = batch_of([*others[:place], example, *others[place:]])
            results = [f(w, *batch) for f in (clipped, blind)]
            moves = [total - old for (total, _), old in zip(results, before, strict=True)]
            for move in moves:
                assert length(move) <= max_norm * (1 + ROUNDING[dtype]), (kind, max_norm)

            # Adding nothing would pass so far.
            expected = gradient(loss, example)
            norm = length(expected)
            if kind != "cancelling" and limits.tiny * 1e6 < norm < limits.max / 1e6:
                expected = expected / norm * min(norm, max_norm)
                assert length(moves[0] - expected) <= max_norm * ROUNDING[dtype], kind
                ignored = 2**30 * math.sqrt(limits.tiny)
                exact, raised = (norms[place].item() for _, norms in results)
                assert exact == pytest.approx(norm, rel=ROUNDING[dtype], abs=ignored)
                assert not raised < norm * (1 - ROUNDING[dtype]) - ignored


@pytest.mark.parametrize("loss", [linear, lookup, tied])
def test_large_terms_that_cancel_leave_the_other_examples_alone(loss):
    x, c = torch.zeros(2, 2, 3, WIDTH)
    c[0, 0], x[0, 0] = 0.01, 0.5
    c[1, :, 0], x[1, :, 0] = torch.tensor([2.0**40, -(2.0**40), 0]), 1
    rows = torch.zeros(2, 3, dtype=torch.long)
    total, _ = bl.clipped_grad(loss, 1)(torch.zeros(WIDTH, WIDTH), x, c, rows)
    assert_close(total, gradient(loss, (x[0], c[0], rows[0])).float())


@pytest.mark.parametrize("size", [1025, 3_000_001])
def test_the_norm_of_many_elements(size):
    xs = torch.tensor([[0.1]])
    for options in {}, {"record_each_call": True}:
        clipped = bl.clipped_grad(lambda w, x: (w * x).sum(), 1, **options)
        total, norms = clipped(torch.zeros(size), xs)
        assert norms.item() == pytest.approx(0.1 * math.sqrt(size), rel=1e-5)
        assert total.double().norm().item() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(("size", "chunk_size"), [(1_000_000, None), (5_000, 1)])
def test_the_sum_of_many_examples(size, chunk_size):
    xs = torch.tensor([0.3, 0.1]).expand(size, 2)
    total, _ = bl.clipped_grad(torch.dot, 1, chunk_size=chunk_size)(torch.zeros(2), xs)
    assert_close(total, xs[0] * size, rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:.*clipped_grad")
def test_autocast_does_not_round_the_sum():
    xs = torch.tensor([[3.0, 4.0]])
    with torch.autocast("cpu", torch.bfloat16):
        total, _ = bl.clipped_grad(lambda w, x: (w * x).sum(), 1)(torch.zeros(2), xs)
    assert_close(total, xs[0] / 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_sum_tells_neighbouring_batches_apart(dtype):
    clipped = bl.clipped_grad(lambda w, x: w[0] * x + w[1] * x, 2, float32_sum=True)
    params = torch.zeros((), dtype=dtype), torch.zeros((), dtype=torch.float64)
    for size in 0, 4100, 4101:
        expected = torch.tensor(float(size))
        assert_close(
            clipped(params, torch.ones(size, dtype=dtype))[0], (expected, expected.double())
        )
