"""Under compile, loops and branches are nodes, whose plans serve any predicates and trip counts."""

import random

import batchlift as bl
import pytest
import torch
from torch.testing import assert_close

STEPS = 70  # more than are unrolled


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Counted:
    def __init__(self, f):
        self.f, self.calls = f, 0

    def __call__(self, *args):
        self.calls += 1
        return self.f(*args)


def check_replays(f, make_args, rounds=4, recordings=1):
    counted = Counted(f)
    compiled = bl.compile(counted)
    for _ in range(rounds):
        args = make_args()
        assert_close(compiled(*args), f(*args), equal_nan=True, rtol=1e-9, atol=1e-9)
    assert "unrolled" not in compiled.plan(*args)
    assert counted.calls <= recordings
    return compiled.plan(*args)


def recurrent(w, x):
    def step(carry, u):
        state = torch.tanh(w @ carry["state"] + u * x[0])
        return {"state": state, "time": carry["time"] + 1}, (state.sum() * x[1], None)

    start = {"state": torch.zeros_like(x), "time": 0}
    last, (ys, _) = bl.scan(step, start, torch.arange(STEPS, dtype=x.dtype).sin()[:, None] * x)
    return last["state"].sum() + ys.square().mean()


def backwards(w, x):
    last, ys = bl.scan(lambda c, u: ((c * u).sin() + x, c * w[0]), x, w.repeat(30, 1), reverse=True)
    return (ys * torch.arange(90)[:, None]).mean() + last[0]


def ragged_scan(w, x):
    steps = (x[0].abs() * 3).long().clamp(max=6)
    last, ys = bl.scan(lambda c, u: ((c * u).cos(), c.sum()), x, w.repeat(2, 1), steps=steps)
    return last.sum() + ys.sum()


def halving(w, x):
    return bl.while_loop(lambda c: c.abs().sum() > 0.7, lambda c: c * 0.5 * w[0].cos(), x).sum()


def bounded(w, x):
    last, cut = bl.while_loop(
        lambda c: c[0].norm() > 0.4,
        lambda c: (c[0] * 0.7, c[1] + w[1] * c[0]),
        (x, x),
        max_iterations=4,
    )
    return last[1].sum() + cut


def root_or_square(w, x):
    return bl.cond(
        x[0] > 0, lambda y: (y[0].sqrt() * w).sum(), lambda y: (w @ y).square().sum(), (x,)
    )


def three_ways(w, x):
    branches = [lambda: (x * w[0]).sum(), lambda: x[0] * x[1], lambda: w.trace()]
    return bl.switch((x > 0).sum() % 3, branches)


def nested(w, x):
    def step(carry, _):
        inner = halving(w, carry * 3)
        return bl.cond(inner > 0, lambda: carry.sin() + inner, lambda: carry * w[2].cos() + x), None

    return bl.scan(step, x, length=66)[0].sum()


FUNCTIONS = [
    recurrent,
    backwards,
    ragged_scan,
    halving,
    bounded,
    root_or_square,
    three_ways,
    nested,
]


def mapped(f):
    return bl.vmap(f, (None, 0))


TRANSFORMS = {
    "vmap": mapped,
    "vmap(grad)": lambda f: mapped(bl.grad(f, (0, 1))),
    "grad(vmap)": lambda f: bl.grad(lambda w, xs: mapped(f)(w, xs).square().sum(), (0, 1)),
    "vmap(jacfwd)": lambda f: mapped(bl.jacfwd(f, 1)),
    "vmap(vmap)": lambda f: lambda w, xs: bl.vmap(mapped(f), (0, None))(torch.stack([w, -w]), xs),
    "one example": lambda f: lambda w, xs: bl.grad_and_value(f)(w, xs[0]),
    "vmap(hessian)": lambda f: mapped(bl.hessian(f, 1)),
    "vmap(jacrev(grad))": lambda f: mapped(bl.jacrev(bl.grad(f, 1), 1)),
}


@pytest.mark.parametrize(
    ("f", "name"),
    [(f, name) for f in FUNCTIONS for name in list(TRANSFORMS)[: 3 if f is nested else None]],
)
def test_one_plan_serves_all_elements(f, name):
    torch.manual_seed(0)
    check_replays(TRANSFORMS[name](f), lambda: (randn(3, 3) / 3, randn(5, 3)), rounds=3)


def test_the_body_is_called_as_often_for_any_length():
    def calls(length):
        body = Counted(lambda c, _: (c.sin() + 1, c))
        bl.compile(bl.vmap(bl.grad(lambda x: bl.scan(body, x, length=length)[1].sum())))(randn(4))
        return body.calls

    assert calls(100) == calls(5003) == 2


def test_reverse_mode_makes_room_for_longer_loops():
    f = bl.vmap(bl.grad(lambda x: bl.while_loop(lambda c: c < 10, lambda c: c * 1.1 + x / 99, x)))
    counted = Counted(f)
    compiled = bl.compile(counted)
    for least in 9.0, 0.01, 9.0, 0.02, 5.0:
        xs = torch.linspace(least, 12, 7, dtype=torch.float64)
        assert_close(compiled(xs), f(xs))
    assert counted.calls == 4  # with room for 8 steps, and then for 8, 32 and 128
    assert "unrolled" not in compiled.plan(xs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bound", [None, 2, 7, 300])
@pytest.mark.parametrize("shape", [(5000,), (70, 90)])
def test_tiles_stop_by_themselves(dtype, bound, shape):
    def escape(c, rate):
        def step(z):
            return torch.stack([z[0][1], z[0][0]]) * (1 + rate) + c, z[1] + 1

        start = torch.stack([c, c / 2]), torch.zeros_like(c)
        return bl.while_loop(lambda z: z[0][0] < 4, step, start, max_iterations=bound)

    f = bl.vmap(escape, (0, None))
    f = bl.vmap(f, (0, None)) if len(shape) == 2 else f
    counted = Counted(f)
    compiled = bl.compile(counted)
    for seed in range(3):
        torch.manual_seed(seed)
        cs = torch.randint(1, 80, shape).to(dtype) / 16  # so that no rounding decides a trip count
        cs.view(-1)[seed::97] = torch.nan
        rate = torch.tensor(seed // 2, dtype=dtype)
        assert_close(compiled(cs, rate), f(cs, rate), equal_nan=True, rtol=0, atol=0)
    assert counted.calls == 1
    assert "that cannot fail" in compiled.plan(cs, rate)


def test_a_branch_that_nobody_takes_cannot_fail():
    table = randn(4)

    def f(i, matrix):
        looked_up = bl.cond(i < 4, lambda: table[i], lambda: table.sum())
        root = bl.cond(matrix[0, 0] > 0, torch.linalg.cholesky, torch.zeros_like, (matrix,))
        return looked_up + root[0, 0]

    cases = iter([([7, 9], [-1, 2]), ([1, 9], [-1, 4]), ([0, 3], [9, 4]), ([4, 4], [0, 0])])

    def make_args():
        indices, diagonal = next(cases)
        return torch.tensor(indices), torch.tensor(diagonal).double().view(2, 1, 1)

    check_replays(bl.vmap(f), make_args)


def test_errors_are_those_of_the_function():
    f = bl.vmap(lambda i: bl.switch(i, [lambda: i + 1, lambda: torch.arange(2)[i * 2 - 1]]))
    compiled = bl.compile(f)
    assert compiled(torch.tensor([0, 1])).tolist() == [1, 1]
    with pytest.raises(bl.Error, match="index is out of range: it must be from 0 to 1"):
        compiled(torch.tensor([0, 2]))
    assert compiled(torch.tensor([1, 0])).tolist() == [1, 1]


@pytest.mark.parametrize("transform", [bl.grad, bl.jacfwd])
def test_derivatives_that_are_absent_make_no_nan(transform):
    def f(x):
        def step(carry, _):
            return (carry[0].sqrt() + x, (carry[0] * 0).sqrt()), (x * 0).sqrt()

        return bl.scan(step, (torch.zeros_like(x), x), length=STEPS)[0][0]

    xs = torch.rand(3, dtype=torch.float64) + 1
    assert bl.vmap(transform(f))(xs).isfinite().all()
    check_replays(bl.vmap(transform(f)), lambda: (xs,))


def test_detach_and_writes_inside_a_body():
    def f(x):
        def step(carry, _):
            carry[0] = carry[1].detach().clone() * x[0]
            carry[1:] += carry[0].clone().cos() * torch.tensor([0.5, 0.25], dtype=x.dtype)
            return carry.mul_(0.9), None

        return bl.scan(step, x, length=STEPS)[0].sum()

    check_replays(bl.vmap(bl.grad(f)), lambda: (randn(4, 3),), recordings=2)


def test_captures_are_read_on_each_call():
    weight = randn(3)

    def make_args():
        weight.mul_(-0.9)
        return (randn(3),)

    check_replays(lambda x: bl.scan(lambda c, _: (c * weight + x, c), x, length=STEPS), make_args)


def counting(x):
    numbers = iter(range(1000))
    return bl.scan(lambda c, _: (c * 0.5 + next(numbers), None), x, length=STEPS)[0]


def collecting(x):
    seen = []
    bl.scan(lambda c, _: (seen.append(c) or c.cos(), None), x, length=STEPS)
    return torch.stack(seen).sum(0)


def drawing(x):
    return bl.scan(lambda c, _: (c + torch.rand_like(c), None), x, length=STEPS)[0]


def writing(x):
    total = torch.zeros_like(x)
    bl.scan(lambda c, _: (c.cos(), total.add_(c)), x, length=STEPS)
    return total


def recursive(x):
    return bl.cond(x.abs() < 0.1, lambda: x, lambda: recursive(x / 2) + recursive(x / 4))


def without_grad(x):
    def step(carry, _):
        with torch.no_grad():
            constant = carry.cos()
        return constant * x, None

    return bl.scan(step, x, length=STEPS)[0]


def catching(x):
    def step(carry, _):
        try:
            return bl.cond(carry > 0, lambda: carry + carry.item(), lambda: carry), None
        except RuntimeError:
            return carry, None

    return bl.scan(step, x.abs() / 2.0**70, length=STEPS)[0]


@pytest.mark.parametrize(
    "f", [counting, collecting, drawing, writing, recursive, without_grad, catching]
)
def test_other_bodies_are_unrolled(f):
    f, x = bl.grad_and_value(f), torch.tensor(0.3, dtype=torch.float64)
    compiled = bl.compile(f)
    for seed in range(2):
        torch.manual_seed(seed)
        expected = f(x)
        torch.manual_seed(seed)
        assert_close(compiled(x), expected)
    assert "control flow is unrolled: " in compiled.plan(x)


def random_program(rng, depth):
    """A function from (w, vector) to a vector."""
    first, second = (random_program(rng, depth - 1) for _ in range(2)) if depth else (None, None)
    leaves = [
        lambda w, x: (w @ x).tanh(),
        lambda w, x: x.sin() * w[0],
        lambda w, x: x.roll(1) / (1 + x * x),
        lambda w, x: w[1].expand_as(x) + 0,
    ]
    inner = [
        lambda w, x: second(w, first(w, x)) + x / 2,
        lambda w, x: bl.cond(x[1] > w[0, 0], first, second, (w, x)),
        lambda w, x: bl.scan(lambda c, _: (first(w, c) / 2 + x, c), x, length=65)[1].mean(0),
        lambda w, x: bl.while_loop(
            lambda c: c[1] < x[2].abs(), lambda c: (first(w, c[0]), c[1] + 0.7), (x, x[0] * 0)
        )[0],
    ]
    return rng.choice(inner if depth else leaves)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    program = random_program(rng, 2)
    transform = TRANSFORMS[rng.choice(list(TRANSFORMS)[:4])]
    check_replays(
        transform(lambda w, x: program(w, x).sum()),
        lambda: (randn(3, 3) / 3, randn(4, 3)),
        rounds=2,
    )
