"""Derivatives where formulas overflow, cancel or divide by zero, against mpmath."""

import itertools
import math

import batchlift as bl
import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from torch import special

MODES = [bl.jacfwd, bl.jacrev]
ORDERS = list(itertools.product(MODES, MODES))
DTYPES = {torch.float32: 1e-3, torch.float64: 1e-9}

NEAR = [1e-12, 1e-4, 0.02, 0.4, 0.6, 0.97, 1.1, 3.3]
FAR = [4.9, 5.1, 6.9, 7.1, 9.9, 10.1, 13.9, 14.1, 24.9, 25.1, 120, 3e4, 1e10]


def both_signs(points):
    return [sign * x for x in points for sign in (1, -1)]


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def gelu(x):
    return x * mp.ncdf(x)


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def scaled_i(n):
    return lambda x: mp.besseli(n, x) * mp.exp(-abs(x))


def scaled_k(n):
    """By Kummer's function, which mpmath evaluates much faster than K of an integer order."""
    return lambda x: mp.sqrt(mp.pi) * (2 * x) ** n * mp.hyperu(n + 0.5, 2 * n + 1, 2 * x)


def bce(p, t):
    return -t * mp.log(p) - (1 - t) * mp.log1p(-p)


def with_target(loss, t):
    return lambda x: loss(x, torch.full_like(x, t))


# name: (ours, mpmath's, points)
POINTWISE = {
    "sinc": (torch.sinc, mp.sincpi, [0, *both_signs(NEAR)]),
    "spherical_j0": (special.spherical_bessel_j0, mp.sinc, [0, *both_signs(NEAR)]),
    "j1": (special.bessel_j1, lambda x: mp.besselj(1, x), [0, *both_signs(NEAR)]),
    "i1": (special.i1, lambda x: mp.besseli(1, x), [0, *both_signs(NEAR), 30]),
    "modified_i1": (special.modified_bessel_i1, lambda x: mp.besseli(1, x), [0, *NEAR, 30]),
    "i0e": (special.i0e, scaled_i(0), both_signs(NEAR + FAR)),
    "i1e": (special.i1e, scaled_i(1), both_signs(NEAR + FAR)),
    "k0e": (special.scaled_modified_bessel_k0, scaled_k(0), [0.6, 9.9, 10.1, 25.1, 3e4, 1e10]),
    "k1e": (special.scaled_modified_bessel_k1, scaled_k(1), [0.6, 9.9, 10.1, 25.1, 3e4, 1e10]),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), [0, -3, *NEAR, *FAR]),
    "log_ndtr": (special.log_ndtr, log_ndtr, [0, *both_signs(NEAR + FAR)]),
    "expm1": (torch.expm1, mp.expm1, [0, 1e-12, -20, -70, 70]),
    "asinh": (torch.asinh, mp.asinh, [0, *both_signs([1e-4, 1e10, 1e25])]),
    "acosh": (torch.acosh, mp.acosh, [1.000001, 1.5, 1e10, 1e25]),
    "logsigmoid": (F.logsigmoid, lambda x: -softplus(-x), both_signs([0.4, 17, 60, 1e25])),
    "mish": (F.mish, lambda x: x * mp.tanh(softplus(x)), both_signs([0.4, 120, 1e25])),
    "gelu": (F.gelu, gelu, [0, *both_signs([0.4, 120, 1e25])]),
    "bce of 1": (with_target(F.binary_cross_entropy, 1), lambda p: bce(p, 1), [1e-15, 0.999999]),
    "bce of 0": (with_target(F.binary_cross_entropy, 0), lambda p: bce(p, 0), [1e-30, 0.999999]),
}


def exact(f, x, orders):
    with mp.workdps(70):
        at = [mp.mpf(v) for v in x]
        return float(mp.diff(f, at, orders, h=mp.mpf(10) ** -42))


def assert_relatively_close(got, expected, tolerance):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=1e-36)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_op_keeps_its_relative_accuracy(name, dtype):
    ours, theirs, points = POINTWISE[name]
    xs = torch.tensor(points, dtype=dtype)
    first, second = ([exact(theirs, [x], [n]) for x in xs.tolist()] for n in (1, 2))
    for inner in MODES:
        assert_relatively_close(bl.vmap(inner(ours))(xs), first, DTYPES[dtype])
        for outer in MODES:
            assert_relatively_close(bl.vmap(outer(inner(ours)))(xs), second, DTYPES[dtype])


def log_sum(*xs):
    return mp.log(sum(mp.exp(x) for x in xs))


def weighted(values):
    return sum((k + 1) * value for k, value in enumerate(values))


def running_log_sums(*xs):
    return weighted(log_sum(*xs[: k + 1]) for k in range(len(xs)))


def products(*xs):
    return weighted(mp.fprod(xs[: k + 1]) for k in range(len(xs)))


def leibniz(*xs):
    n = math.isqrt(len(xs))
    return sum(
        (-1) ** sum(a > b for a, b in itertools.combinations(order, 2))
        * mp.fprod(xs[n * row + column] for row, column in enumerate(order))
        for order in itertools.permutations(range(n))
    )


SPREAD = [[0, 40, -40], [200, 0, 200], [-1e8, -1e8, -1e8], [3e4, 3e4 + 1, 3e4 - 1]]
ZEROS = [[0, 0, 0], [0, 2, 3], [2, 0, 0], [1e-25, 1e-25, 2], [1e-10, 3, 1e10]]

SEVERAL = {
    "logaddexp": (lambda x: torch.logaddexp(*x), log_sum, [[0, 750], [20, 0], [-1e8, -1e8]]),
    "logaddexp2": (
        lambda x: torch.logaddexp2(*x),
        lambda a, b: mp.log(2**a + 2**b, 2),
        [[0, 2000], [30, 0], [5, 5]],
    ),
    "logsumexp": (lambda x: x.logsumexp(0), log_sum, SPREAD),
    "logcumsumexp": (lambda x: weighted(x.logcumsumexp(0)), running_log_sums, SPREAD),
    "cumprod": (lambda x: weighted(x.cumprod(0)), products, ZEROS),
    "prod": (torch.prod, lambda *xs: mp.fprod(xs), ZEROS),
    "atan2": (lambda x: torch.atan2(*x), mp.atan2, [[0, 2], [3e25, 1e25], [1e-15, -3e-15]]),
    "pow": (lambda x: torch.pow(*x), mp.power, [[2, 0], [1e-10, 0], [3, 1], [1, 2]]),
    "polar": (lambda x: torch.polar(*x).imag, lambda r, a: r * mp.sin(a), [[0, 1], [-2, 1]]),
    "renorm": (
        lambda x: x[None].renorm(2, 0, 1).square().sum(),
        lambda a, b: a * a + b * b,
        [[0, 0]],
    ),
    "norm": (
        lambda x: torch.linalg.vector_norm(x, 2.5),
        lambda *xs: sum(abs(x) ** 2.5 for x in xs) ** (1 / mp.mpf(2.5)),
        [[0, 2, -3], [1e-12, 2e-12, 0]],
    ),
    "det 2": (lambda x: x.view(2, 2).det(), leibniz, [[0] * 4, [1] * 4]),
    "det 3": (lambda x: x.view(3, 3).det(), leibniz, [[0] * 9, [1] * 9]),
    "det 4": (lambda x: x.view(4, 4).det(), leibniz, [list(range(16))]),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_gradients_and_hessians_in_every_order_of_modes(name):
    ours, theirs, points = SEVERAL[name]
    for x in torch.tensor(points, dtype=torch.float32):
        units = torch.eye(len(x), dtype=torch.int64)
        gradient = torch.tensor([exact(theirs, x.tolist(), u.tolist()) for u in units])
        hessian = torch.tensor(
            [[exact(theirs, x.tolist(), (u + v).tolist()) for u in units] for v in units]
        )
        slope = gradient.abs().max().item()
        floor = 1e-5 * max(hessian.abs().max().item(), min(slope, 1)) + 1e-36
        for inner in MODES:
            torch.testing.assert_close(inner(ours)(x), gradient, rtol=1e-4, atol=floor)
            for outer in MODES:
                torch.testing.assert_close(outer(inner(ours))(x), hessian, rtol=1e-4, atol=floor)


@pytest.mark.parametrize("outer, inner", ORDERS)
def test_integer_powers_are_polynomials_at_zero(outer, inner):
    def polynomial(x):
        return (x ** torch.arange(4)).sum()

    xs = torch.tensor([0, 1e-25, -1])
    assert bl.vmap(outer(inner(polynomial)))(xs).tolist() == [2, 2, -4]


@pytest.mark.parametrize("outer, inner", ORDERS)
def test_masked_terms_of_a_running_log_sum_have_no_slope(outer, inner):
    def last(x):
        return x.logcumsumexp(0)[-1]

    x = torch.tensor([-math.inf, -math.inf, 1, -math.inf, 1])
    shares = torch.tensor([0, 0, 0.5, 0, 0.5])
    torch.testing.assert_close(inner(last)(x), shares)
    torch.testing.assert_close(outer(inner(last))(x), shares.diag() - shares.outer(shares))


def test_the_hessian_of_a_squared_error_takes_a_weight_for_each_example():
    hessian = bl.hessian(lambda x, weight: weight * F.mse_loss(x, torch.ones(2)))
    got = bl.vmap(hessian)(torch.zeros(3, 2), torch.arange(3.0))
    torch.testing.assert_close(got, torch.arange(3.0)[:, None, None] * torch.eye(2))


# The table in docs/special-points.md: (function, point, gradient).
KINKS = {
    "abs": (lambda x: x.abs().sum(), [0], [0]),
    "relu": (lambda x: x.relu().sum(), [0], [0]),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.25).sum(), [0], [0.25]),
    "hardtanh": (lambda x: F.hardtanh(x).sum(), [-1, 1], [0, 0]),
    "floor": (lambda x: x.floor().sum(), [1], [0]),
    "maximum": (lambda x: torch.maximum(*x), [1, 1], [0.5, 0.5]),
    "max": (torch.max, [1, 1], [0.5, 0.5]),
    "amax": (torch.amax, [1, 1], [0.5, 0.5]),
    "max along a dim": (lambda x: x.max(0).values, [1, 1], [1, 0]),
    "norm": (torch.linalg.vector_norm, [0, 0], [0, 0]),
    "3-norm": (lambda x: torch.ops.aten.norm.Scalar(x, 3), [0, 0], [0, 0]),
    "std": (torch.std, [1, 1], [0, 0]),
    "cdist": (lambda x: torch.cdist(x[None], x[None]).sum(), [1, 2], [0, 0]),
    "cdist of many": (lambda x: torch.cdist(x.expand(30, 2), x[None]).sum(), [1, 2], [0, 0]),
    "atan2": (lambda x: torch.atan2(*x), [0, 0], [0, 0]),
    "sqrt": (lambda x: x.sqrt().sum(), [0], [math.inf]),
    "bce": (with_target(F.binary_cross_entropy, 1), [0], [-1e12]),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", KINKS)
def test_the_conventions_at_kinks(name, mode):
    f, point, gradient = KINKS[name]
    x = torch.tensor(point, dtype=torch.float32)
    torch.testing.assert_close(mode(f)(x), torch.tensor(gradient, dtype=torch.float32))


def test_no_grad_stops_reverse_mode_only():
    square = torch.no_grad()(torch.square)
    x = torch.tensor(3.0)
    assert [mode(lambda x: square(x) + x)(x).item() for mode in MODES] == [7, 1]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("grid", [(2, 3), (2, 3, 2)])
def test_batch_norm_of_one_image_that_was_cut_from_tokens(training, grid):
    def f(tokens):
        image = tokens[:, 1:].mT.unflatten(2, grid)
        mean, variance = torch.zeros(5).double(), torch.ones(5).double()
        normal = F.batch_norm(image, mean, variance, training=training)
        return (normal.flatten(2).mT @ torch.arange(5).double()).sin().sum()

    tokens, direction = torch.randn(2, 1, 1 + math.prod(grid), 5, dtype=torch.float64)
    difference = (f(tokens + 1e-6 * direction) - f(tokens - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close((bl.grad(f)(tokens) * direction).sum(), difference)
