"""Seeded random programs on small examples give the same results in lanes as eagerly."""

import random
import re

import batchlift as bl
import pytest
import torch
from batchlift import grad, jacfwd, vmap
from torch import linalg
from torch.nn import functional
from torch.testing import assert_close

EYE = torch.eye(3)


def definite(x):
    return x @ x.T + EYE.to(x.dtype)


def pivoting(x):
    return 0.2 * x.tanh() + EYE.to(x.dtype).roll(1, 0)


def writing(x, w):
    y = x.clone()
    y[0] = x[1] * w[2]
    y[:, 1].mul_(x[2])
    y.diagonal().add_(1)
    return y.T.reshape(9)[None].view(3, 3) + y[1]


def scanning(x, w):
    return bl.scan(lambda h, row: ((w @ h + row).tanh(), h), x[0], x)[1]


def halving(x, w):
    return bl.while_loop(lambda y: y.abs().amax() > 0.7, lambda y: y / 2, x)


# Each takes a 3 x 3 matrix of the example's and one that all share, and gives such a matrix.
STEPS = [
    lambda x, w: x.sin() * w.cos() - x.T,
    lambda x, w: (w @ x).tanh() + x @ w.T / 3,
    lambda x, w: (x @ x).sigmoid() - x.square().log1p(),
    lambda x, w: torch.stack([x[2], w[0], x[:, 0] * x[1]], 1),
    lambda x, w: torch.cat([x[1:], (w @ x[0])[None]]).triu(-1),
    lambda x, w: x - x.mean(0) + x.sum(1, keepdim=True) / 4 + x.amin(),
    lambda x, w: torch.where(x > w, x.expm1(), -x).clamp(-2, 2),
    lambda x, w: x / (1 + linalg.vector_norm(x, dim=1)) + (x > 0).sum(0),
    lambda x, w: x * (x.argmax(1) == 1) + (x > 1).any(0),
    lambda x, w: torch.outer(x[0], linalg.cross(x[1], w[0])).atan() + x[0] @ x[1],
    lambda x, w: torch.addmm(w[0], x, w, beta=0.5, alpha=-0.3) + torch.diag(x[0]),
    lambda x, w: functional.softplus(x) + x.sin().asin() / 4,
    lambda x, w: linalg.solve(pivoting(x), w) + linalg.solve(pivoting(w), x[0]),
    lambda x, w: linalg.solve(pivoting(x), x, left=False),
    lambda x, w: linalg.inv(pivoting(x)) * linalg.det(pivoting(x.T)),
    lambda x, w: x * linalg.slogdet(pivoting(x))[1] + linalg.slogdet(pivoting(w)[[1, 0, 2]])[0],
    lambda x, w: linalg.cholesky(definite(x)) - linalg.cholesky(definite(x.T), upper=True),
    lambda x, w: linalg.solve_triangular(definite(x), w, upper=True),
    lambda x, w: linalg.solve_triangular(x, w, upper=True, left=False, unitriangular=True).tanh(),
    lambda x, w: bl.cond(x.sum() > 0, torch.cos, torch.neg, (x,)),
    lambda x, w: vmap(lambda row: row.cumsum(0) * row.dot(w[0]).cos())(x),
    lambda x, w: x.expand(2, 3, 3).flatten(0, 1)[1:6:2] * w[:, :1],
    writing,
    scanning,
    halving,
]


def random_function(choose):
    steps = choose.choices(STEPS, k=3)

    def f(w, x):
        for step in steps:
            x = step(x, w) + x.sin() / 4
        return x

    def loss(w, x):
        return f(w, x).sin().sum()

    derivatives = [grad(loss), grad(loss, 1), jacfwd(loss, 1)]
    return choose.choice([f, f, choose.choice(derivatives), lambda w, x: (f(w, x), f(w, x)[1])])


def has_lanes(compiled, *args):
    return "call lanes" in compiled.plan(*args)


def check_random_program(seed):
    choose, dtype = random.Random(seed), [torch.float64, torch.float32][seed % 2]
    torch.manual_seed(seed)
    f, batch = random_function(choose), choose.choice([(36,), (97,), (300,), (18, 18), (3, 40)])
    for _ in batch:
        f = vmap(f, (None, 0))
    compiled, batch_is_last = bl.compile(f), choose.random() < 0.3
    for _ in range(3):
        w = torch.randn(3, 3, dtype=dtype) / 2
        xs = torch.randn(3, 3, *batch, dtype=dtype).movedim((0, 1), (-2, -1)) / 2
        xs = xs if batch_is_last else xs.contiguous()
        tolerance = 1e-8 if dtype is torch.float64 else 3e-3
        assert_close(
            compiled(w, xs), f(w, xs), rtol=tolerance, atol=tolerance, msg=lambda m: f"{seed}: {m}"
        )
    return has_lanes(compiled, w, xs)


@pytest.mark.parametrize("part", range(4))
def test_random_programs_agree_compiled_and_eager(part):
    assert sum(check_random_program(seed) for seed in range(40 * part, 40 * part + 40)) >= 30


@pytest.mark.parametrize("step", STEPS)
def test_an_example_that_is_not_finite_leaves_its_neighbours_alone(step):
    f = vmap(lambda w, x: step(x.sin(), w).sin() * x, (None, 0))
    w, xs = torch.randn(3, 3).double(), torch.randn(70, 3, 3).double()
    compiled, expected = bl.compile(f), f(w, xs)
    compiled(w, xs)
    xs[5, 1], xs[64, 0, 2] = torch.nan, torch.inf
    others = xs.isfinite().flatten(1).all(1)
    try:
        f(w, xs)
    except torch.linalg.LinAlgError:
        with pytest.raises(torch.linalg.LinAlgError):
            compiled(w, xs)
    else:
        assert_close(compiled(w, xs)[others], expected[others])


def test_a_singular_example_is_an_error_or_is_marked():
    xs = torch.randn(64, 3, 3).double()
    checked = bl.compile(vmap(lambda x: linalg.solve(x * 2, x[0]) + 1))
    marked = vmap(
        lambda x: (*linalg.solve_ex(x * 2, x[0]), *linalg.slogdet(x * 2), linalg.det(x * 2))
    )
    compiled = bl.compile(marked)
    assert has_lanes(checked, xs)
    assert has_lanes(compiled, xs)
    xs[33, :, 1] = xs[33, 1] = 0  # libtorch may number the pivots of the transpose
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        checked(xs)
    found, expected = compiled(xs), marked(xs)
    assert_close(found[1:], expected[1:])
    assert_close(found[0][found[1] == 0], expected[0][found[1] == 0])
    assert found[1].count_nonzero() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_solver_s_gradient_is_one_step(dtype):
    def loss(rates, y):
        def step(y, _):
            return y + 0.1 * torch.stack([rates[0] * y[1], -rates[1] * y[0].sin()]), y[0]

        return bl.scan(step, y, length=30)[1].square().mean()

    args = torch.rand(2, 128, 2, dtype=dtype)
    assert re.match("1 steps.*\n.* = call lanes", bl.compile(vmap(grad(loss))).plan(*args))


def test_results_that_are_views_of_one_another_stay_so():
    def f(x):
        y = x.sin() * x.cos()
        return y, y[1]

    compiled, xs = bl.compile(vmap(f)), torch.randn(64, 3).double()
    assert has_lanes(compiled, xs)
    whole, part = compiled(xs)
    whole.zero_()
    assert not part.any()
