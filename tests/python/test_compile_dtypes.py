"""Plans store bfloat16, and multiply float64 matrices, by kernels of their own."""

import random

import batchlift as bl
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

# These round once, so a plan must give the same bits.
EXACT = [
    lambda x, y: x + y,
    lambda x, y: x * y[0] - x,
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.where(x > y, x, -y).relu(),
    lambda x, y: (x.T * 2).T.clamp(-1.3, 2.7),
    lambda x, y: x * (y == 0.1) + (x >= 0.3),
    lambda x, y: (x.float() * 1.001).bfloat16() - y,
    lambda x, y: torch.cat([x[:, 3:], y[:, :3]], 1).maximum(y.amax(0)),
    lambda x, y: functional.hardtanh(x, -0.3, 0.3) + functional.threshold(y, 0.1, 5),
]


def bfloat16s(*shape):
    x = torch.randn(*shape).bfloat16()
    for special in torch.nan, torch.inf, -0.0, 0.1, 0.3, torch.finfo(x.dtype).max:
        x.view(-1)[torch.randint(x.numel(), (3,))] = special
    return x


@pytest.mark.parametrize("seed", range(25))
def test_bfloat16_is_rounded_after_each_op(seed):
    choose = random.Random(seed)
    steps, shape = choose.choices(EXACT, k=4), choose.choice([(7, 9), (33, 64), (300, 41)])

    def f(x, y):
        for step in steps:
            x = step(x, y)
        return x

    compiled = bl.compile(f)
    for _ in range(3):
        args = bfloat16s(*shape), bfloat16s(*shape)
        assert_close(compiled(*args), f(*args), rtol=0, atol=0, equal_nan=True)
    assert "round" in compiled.plan(*args)


def test_per_example_gradients_in_bfloat16():
    def loss(w, kernel, image):
        features = functional.conv2d(image, kernel).tanh().flatten(1)
        hidden = functional.layer_norm(functional.gelu(features @ w), (16,))
        return hidden.log_softmax(1)[:, 0].mean()

    f = bl.vmap(bl.grad(loss, (0, 1)), (None, None, 0))
    args = [
        x.bfloat16()
        for x in (torch.randn(36, 16) / 6, torch.randn(4, 2, 3, 3) / 4, torch.randn(9, 2, 8, 8))
    ]
    compiled = bl.compile(f)
    assert "product(" in compiled.plan(*args)
    for found, eager, exact in zip(
        compiled(*args), f(*args), f(*(x.double() for x in args)), strict=True
    ):
        assert found.dtype == torch.bfloat16
        assert (found - exact).norm() < 2 * (eager - exact).norm()


@pytest.mark.parametrize("seed", range(30))
def test_products_in_float64(seed):
    choose = random.Random(seed)
    batch = choose.choice([(), (3,)])
    rows, terms, columns = (choose.choice([9, 10, 31, 64, 77, 401]) for _ in range(3))

    def matrix(height, width):
        x = torch.randn(*batch, 2 * height, width + 3, dtype=torch.float64)
        return [x[..., ::2, 3:], x[..., :height, :width].mT.contiguous().mT][seed % 2]

    def f(a, b):
        return (a @ b).mT.contiguous() if seed % 3 else a @ b

    compiled = bl.compile(f)
    for _ in range(2):
        args = matrix(rows, terms), matrix(terms, columns)
        assert_close(compiled(*args), f(*args), rtol=1e-12, atol=1e-12)
    assert "product(" in compiled.plan(*args)
