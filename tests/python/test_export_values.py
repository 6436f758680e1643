"""Exported models give libtorch's values at tails, NaN, infinities and large integers, in every
precision, and where an index is computed in floating point."""

import itertools
from functools import partial

import batchlift as bl
import pytest
import torch
from onnx_support import mismatches, run_anywhere
from torch import inf, nan
from torch.nn import functional as F
from torch.utils import _pytree as pytree

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]


@pytest.fixture
def exported(tmp_path):
    """Records a function on ones, and gives the model's flat results for the arguments."""

    def run(func, *args):
        path = tmp_path / "model.onnx"
        bl.export_onnx(path, func, tuple(map(torch.ones_like, args)))
        return [*run_anywhere(path, {f"input{i}": x for i, x in enumerate(args)}).values()]

    return run


@pytest.fixture
def assert_same(exported):
    def compare(func, *args, rtol=0.0, atol=0.0):
        expected = pytree.tree_leaves(func(*args))
        torch.testing.assert_close(
            exported(func, *args), expected, rtol=rtol, atol=atol, equal_nan=True
        )

    return compare


def widened(x):
    return x.double() if x.is_floating_point() else x


@pytest.fixture
def faults(exported):
    """For named elementwise functions, the first place where each is wrong."""

    def find(functions, *args, cancelling=()):
        """Those that are `cancelling` are differences from 1, and as precise as that."""
        found = {}
        for name, func in functions.items():
            try:
                expected = func(*args)
            except (RuntimeError, NotImplementedError):  # libtorch lacks it for this dtype
                continue
            (got,), precise = exported(func, *args), func(*map(widened, args))
            wrong = mismatches(got, expected, precise, scale=name in cancelling)
            if wrong.any():
                found[name] = [x[wrong][:4].tolist() for x in (*args, got, expected)]
        return found

    return find


def special(dtype):
    """Zeros, ties, thresholds, tails and limits, of both signs."""
    if not dtype.is_floating_point:
        top, low = torch.iinfo(dtype).max, torch.iinfo(dtype).min
        sizes = [0, 1, 2, 3, 7, 39, 64, top // 3, top - 1, top]
        return torch.tensor([*sizes, *(-size for size in sizes), low + 1]).to(dtype)
    info = torch.finfo(dtype)
    least, most = max(info.tiny * 64, 1e-150), min(info.max / 64, 1e150)
    sizes = [0, least, 1e-20, 1e-7, 1e-3, 0.1, 0.3, 0.5, 1 - info.eps, 1, 1 + info.eps, 1.5]
    sizes += [2, 2.5, 3, 6, 7, 8.5, 12, 16, 20, 25, 50, 80, 100, 300, 1000, 1e4, 1e12, 1e25]
    sizes = torch.tensor([*sizes, most, inf], dtype=torch.float64)
    return torch.cat([sizes, -sizes, torch.tensor([nan])]).to(dtype)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def slope(func):
    return bl.grad(lambda x: func(x).sum())


ACTIVATIONS = {
    **named(F, "relu relu6 elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh"),
    **named(F, "leaky_relu hardsigmoid hardswish hardshrink softshrink sigmoid tanh"),
    "gelu tanh": partial(F.gelu, approximate="tanh"),
    "softplus 3": partial(F.softplus, beta=3, threshold=5),
    "threshold 0.3": partial(F.threshold, threshold=0.3, value=-2),
    "hardtanh 0.3": partial(F.hardtanh, min_val=-0.1, max_val=0.3),
    "hardshrink 0.3": partial(F.hardshrink, lambd=0.3),
    "softshrink 0.3": partial(F.softshrink, lambd=0.3),
    "logit": torch.logit,
    "logit 0.1": partial(torch.logit, eps=0.1),
}
UNARY = {
    **named(torch, "abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf"),
    **named(torch, "sin cos tan asin acos atan sinh cosh asinh acosh atanh deg2rad rad2deg sinc"),
    **named(torch, "floor ceil round trunc frac nan_to_num isnan isinf isfinite signbit"),
    **named(torch, "logical_not bitwise_not square"),
    **ACTIVATIONS,
}
BINARY = {
    **named(torch, "add sub mul div floor_divide fmod remainder pow maximum minimum fmax fmin"),
    **named(torch, "hypot atan2 copysign heaviside logaddexp xlogy clamp_min clamp_max"),
    **named(torch, "eq ne lt le gt ge logical_and logical_xor bitwise_and bitwise_or"),
    "div trunc": partial(torch.div, rounding_mode="trunc"),
    "xlog1py": torch.special.xlog1py,
    "lerp": partial(torch.lerp, weight=0.7),
    "mse": partial(F.mse_loss, reduction="none"),
    "huber": partial(F.huber_loss, reduction="none"),
    "smooth l1": partial(F.smooth_l1_loss, reduction="none"),
    "soft margin": partial(F.soft_margin_loss, reduction="none"),
}
WITH_NUMBER = named(
    torch, "add sub mul div floor_divide fmod remainder pow eq lt ge clamp_min clamp_max"
)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_functions_of_one_element(faults, dtype):
    assert faults(UNARY, special(dtype), cancelling=["gelu", "sinc"]) == {}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_slopes_of_activations(faults, dtype):
    slopes = {name: slope(func) for name, func in ACTIVATIONS.items()}
    if dtype == torch.float64:
        del slopes["hardsigmoid"]  # libtorch's 1/6 is a float32
    x = special(dtype).flip(0)  # so that NaN is in one of the kernels' full vectors
    assert faults(slopes, x, cancelling=["gelu", "gelu tanh", "tanh"]) == {}


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_functions_of_two_elements(faults, dtype):
    x, y = torch.cartesian_prod(special(dtype), special(dtype)).T
    divides = (y != 0) | dtype.is_floating_point
    assert faults(BINARY, x[divides], y[divides]) == {}


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_functions_of_an_element_and_a_number(faults, dtype):
    numbers = [0.1, 0.5, -0.5, 3, -7, 1e5] if dtype.is_floating_point else [39, -7, 300, 2**53 + 1]
    functions = {
        (name, number): lambda x, name=name, number=number: WITH_NUMBER[name](x, number)
        for name, number in itertools.product(WITH_NUMBER, numbers)
    }
    assert faults(functions, special(dtype)) == {}


def test_tails_survive_what_follows(assert_same):
    x = torch.tensor([-5.0, -7, -8.5, -16, -20, -25, -60])

    def loss(x):
        return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x), reduction="none")

    assert_same(loss, x, rtol=1e-5)
    assert_same(slope(loss), x, rtol=1e-5)
    assert_same(slope(lambda x: F.softplus(x).log()), x, rtol=1e-5)
    assert_same(lambda x: (1 - x.tanh() ** 2).log(), x, rtol=1e-3)
    assert_same(lambda x: x.tanh().abs() <= 1, torch.linspace(-12, 12, 10000))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once_for_each_op(assert_same, dtype):
    large, eps = torch.full((2, 2), 300.0, dtype=dtype), torch.finfo(dtype).eps
    assert_same(lambda x: torch.addmm(x[0], x, x, alpha=1e-3), large, rtol=eps)
    assert_same(
        lambda x: F.mse_loss(F.pad(x, (0, 9)), torch.zeros(2, 11, dtype=dtype)), large / 2, rtol=eps
    )
    x = torch.randn(1000).to(dtype)
    assert_same(lambda x: ((x + 512) - 512, (x.float() / 3).to(dtype).float(), x % 0.1), x)
    assert_same(lambda x, y: torch.div(x * 40, y, rounding_mode="trunc"), x, x.flip(0))
    tenth = torch.tensor([0.1, 0.3], dtype=dtype)
    assert_same(lambda x: (x.clone().eq_(0.1), F.hardshrink(x, 0.3)), tenth)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_uniform_draw_stays_below_its_end(exported, dtype):
    low = 1 / torch.finfo(dtype).eps / 4  # four numbers lie from there to low + 1

    def draw(x):
        return torch.rand_like(x), torch.empty_like(x).uniform_(low, low + 1)

    unit, shifted = exported(draw, torch.ones(100000, dtype=dtype))
    assert 0 <= unit.min() < 0.01 < 0.99 < unit.max() < 1
    assert (shifted.unique() - low).tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_summed_exactly(assert_same, dtype):
    x = special(dtype).view(3, 7)
    assert_same(lambda x: (x.sum(), x.sum(0), x.sum(1, dtype=dtype), x.cumsum(1), x.trace()), x)
    assert_same(lambda x: (x.prod(0), (x | 1).prod(), x.prod(1, True, dtype=dtype), x @ x.T), x)
    if dtype == torch.int64:
        assert_same(lambda x: torch.addmm(x[:, :3], x, x.T, alpha=2**53 + 1), x)


def test_floats_wrap_around_as_bytes(assert_same):
    assert_same(lambda x: x.to(torch.uint8), torch.tensor([-1.0, 255.9, 300, 2.0**31 + 768]))


def test_long_sums_do_not_drift(assert_same):
    x = torch.full((500000, 2), 0.1)
    assert_same(
        lambda x: (x.sum(), x.mean(0), x.cumsum(0), (x * 1e21).cumsum(0).std()), x, rtol=1e-5
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_of_rows_that_are_not_finite(assert_same, dtype):
    rows = torch.tensor([*itertools.product([0, -200, nan, inf, -inf], repeat=3)], dtype=dtype)
    functions = itertools.product([torch.softmax, torch.log_softmax], [0, 1])
    for func, dim in functions:
        x = rows if dim else rows.T.contiguous()
        assert_same(partial(func, dim=dim), x, rtol=4 * torch.finfo(dtype).eps)


def test_normalisation_far_from_zero(assert_same):
    x = torch.randn(4, 8).round() + 10000
    assert_same(
        lambda x: (F.layer_norm(x, [8], torch.ones(8), torch.ones(8)), x.var(1)), x, atol=2e-3
    )


def sprinkled(*shape, dtype=torch.float32):
    """Many ties, and all that is not finite."""
    choices = torch.tensor([nan, inf, -inf, -inf, 0, 1, 1, 2, 3, -1], dtype=dtype)
    return choices[torch.randint(len(choices), shape)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_is_the_largest_in_a_sort(assert_same, dtype):
    x = sprinkled(9, 20, dtype=dtype)
    assert_same(lambda x: (*x.sort(stable=True), *x.sort(stable=True, dim=0, descending=True)), x)
    distinct = torch.tensor([1, inf, nan, -inf, torch.finfo(dtype).max], dtype=dtype)
    assert_same(lambda x: (*x.topk(3), *x.topk(4, largest=False), *x.kthvalue(5)), distinct)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_wins_a_window_or_a_scatter(assert_same, dtype):
    image = sprinkled(2, 2, 9, 8, dtype=dtype)
    image[0, 0] = -inf
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    assert_same(partial(pool, return_indices=True), image)
    assert_same(partial(F.max_pool3d, kernel_size=2, return_indices=True), image)
    index, x, source = (
        torch.randint(40, (60,)),
        sprinkled(40, dtype=dtype),
        sprinkled(60, dtype=dtype),
    )
    for how, keeps in itertools.product(["amax", "amin"], [True, False]):
        assert_same(
            partial(
                torch.scatter_reduce, dim=0, index=index, src=source, reduce=how, include_self=keeps
            ),
            x,
        )


@pytest.mark.parametrize("count", [1, 2, 7, 8])
def test_searching_among_ties_and_nan(assert_same, count):
    boundaries, values = sprinkled(12, count), sprinkled(12, 10)
    ordered, sorter = boundaries.sort()
    for right in False, True:
        assert_same(partial(torch.searchsorted, right=right), ordered, values)
        assert_same(partial(torch.searchsorted, right=right, sorter=sorter), boundaries, values)
        assert_same(partial(torch.bucketize, right=right, out_int32=True), values, ordered[0])
    assert_same(torch.bucketize, torch.arange(5) + 2**60, torch.arange(count) + 2**60)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logarithms_count_digits(assert_same, dtype):
    powers = torch.arange(-120, 120, dtype=dtype)
    assert_same(lambda x: x.log2().floor(), 2**powers)
    assert_same(lambda x: x.log10().floor(), 10 ** powers[120:143])


def test_ranges_have_libtorch_s_steps(assert_same):
    def ranges(x):
        steps = torch.linspace(0, 7, 23, dtype=torch.int64), torch.arange(0, 1, 0.1) * 10
        return [(x * each).long() for each in (*steps, torch.linspace(0, 29, 30))]

    assert_same(ranges, torch.ones(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_pixel_is_libtorch_s(assert_same, mode, dtype):
    def resized(x):
        sizes = [F.interpolate(x, size, mode=mode) for size in (9, 41, 46, 74, 82, 94, 141)]
        return sizes + [F.interpolate(x, scale_factor=s, mode=mode) for s in (0.7, 1.1, 1.7, 3.3)]

    for size in 2, 14, 26, 30:
        assert_same(resized, torch.arange(size, dtype=dtype).view(1, 1, -1))
    assert_same(resized, torch.arange(14 * 26, dtype=dtype).view(1, 1, 14, 26))
    assert_same(slope(lambda x: torch.cat(resized(x), 2)), torch.ones(1, 1, 26, dtype=dtype))


def test_interpolation_far_along_a_line(assert_same):
    x = torch.randn(1, 1, 1001)
    assert_same(partial(F.interpolate, size=1777, mode="linear"), x, atol=1e-6)


def test_the_average_of_equal_integers_is_exact(assert_same):
    def averages(x):
        return [F.avg_pool2d(x, size, 1) for size in (3, 5, 6, 7, 11)]

    assert_same(averages, torch.arange(1.0, 9).view(8, 1, 1).expand(8, 12, 12))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("bilinear", (4, 7)),
        ("nearest", (1, 6)),
        ("bicubic", (4, 7)),
        ("bilinear", (4, 7, 5)),
        ("nearest", (4, 7, 5)),
    ],
)
def test_a_grid_between_pixels_and_far_away(assert_same, mode, sizes, padding):
    points = torch.randint(-36, 36, (600, len(sizes))) / 12
    if padding != "reflection":  # which leaves nothing of such a coordinate
        points[::7, 0], points[::11, 1] = 1e20, -1e20
        points[::13, 0], points[::17, 1], points[::19, 0] = inf, -inf, nan
    grid = points.view(2, *[1] * (len(sizes) - 1), -1, len(sizes))
    for corners in False, True:
        sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
        assert_same(sample, torch.randn(2, 3, *sizes), grid, atol=2e-5)
