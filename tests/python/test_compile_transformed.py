"""A compiled function keeps its plans under transforms and autograd, and for varying batches."""

import random

import batchlift as bl
import pytest
import torch
from test_loop_nodes import Counted, randn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:compile runs")


def network(w, x):
    hidden = (w @ x).tanh()
    scale = bl.cond(x[0] > 0, lambda: x[0].sqrt(), lambda: x[1].detach() * 2)
    return {"out": (w.T @ hidden * scale).softmax(0), "best": hidden.argmax(), "size": 3}


def loss_of(f):
    return lambda w, x: (f(w, x * 2)["out"] * x).sum()


def mapped(f):
    return bl.vmap(f, (None, 0))


def by_autograd(f, w, xs):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(mapped(f)(w, xs).sum(), w)


def by_autograd_twice(f, w, xs):
    w = w.clone().requires_grad_()
    (slope,) = torch.autograd.grad(f(w, xs[0]), w, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), w)


USES = {
    "vmap": lambda f, w, xs: mapped(f)(w, xs),
    "vmap(vmap)": lambda f, w, xs: bl.vmap(mapped(f), (0, None))(torch.stack([w, -w]), xs),
    "grad": lambda f, w, xs: bl.grad(f, (0, 1))(w, xs[0]),
    "vmap(grad)": lambda f, w, xs: mapped(bl.grad(f))(w, xs),
    "grad(vmap)": lambda f, w, xs: bl.grad(lambda w: mapped(f)(w, xs).sum())(w),
    "jacfwd": lambda f, w, xs: bl.jacfwd(f)(w, xs[0]),
    "vmap(hessian)": lambda f, w, xs: mapped(bl.hessian(f, 1))(w, xs),
    "jacrev(grad)": lambda f, w, xs: bl.jacrev(bl.grad(f, 1))(w, xs[0]),
    "autograd": by_autograd,
    "create_graph": by_autograd_twice,
}


@pytest.mark.parametrize("use", USES)
def test_the_function_is_not_called_again(use):
    counted = Counted(network)
    compiled = bl.compile(counted)
    calls = []
    for _ in range(4):
        w, xs = randn(4, 3), randn(5, 3)
        assert_close(USES[use](loss_of(compiled), w, xs), USES[use](loss_of(network), w, xs))
        calls.append(counted.calls)
    assert calls == calls[:1] * 4


def make_model():
    torch.manual_seed(1)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(9, 8), layer, torch.nn.Linear(8, 2)).double()


def test_training_a_model_with_dropout():
    def train(wrap):
        model = make_model()
        forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for step in range(6):
            model.train(step != 3)
            forward(torch.randint(9, (3, 5))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        return list(model.parameters())

    assert_close(train(bl.compile), train(lambda model: model))


@pytest.mark.filterwarnings("ignore:compile runs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_training_an_lstm(dtype):
    model = torch.nn.LSTM(4, 3, dtype=dtype)
    compiled = bl.compile(model)
    for _ in range(3):
        x = torch.randn(5, 2, 4, dtype=dtype)
        found, expected = (
            torch.autograd.grad(f(x)[0].sum(), list(model.parameters())) for f in (compiled, model)
        )
        assert_close(found, expected)


def test_what_is_read_on_the_host_is_guarded():
    def f(x, mask):
        dropped = torch.nn.functional.dropout(x, 0.5)
        return dropped.sin().sum() if mask.all() else (dropped * mask).prod()

    def slope(f, mask):
        torch.manual_seed(3)
        x = randn(4).requires_grad_()
        return torch.autograd.grad(f(x, mask), x), torch.rand(1)

    counted, mask = Counted(f), torch.ones(4, dtype=torch.bool)
    compiled = bl.compile(counted)
    for _ in range(4):
        assert_close(slope(compiled, mask), slope(f, mask))
    assert counted.calls == 1
    mask[1] = False
    with pytest.warns(UserWarning, match="recorded with"):
        assert_close(slope(compiled, mask), slope(f, mask))


def test_create_graph_draws_the_same_numbers_again():
    def slopes(f):
        torch.manual_seed(2)
        x = randn(9).requires_grad_()
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x), torch.rand(1)

    def f(x):
        return torch.nn.functional.dropout(x, 0.5) ** 3

    assert_close(slopes(bl.compile(f)), slopes(f))


def test_a_result_that_is_not_used_has_no_say():
    compiled = bl.compile(lambda x, y: (x.sqrt(), x * y, y.exp()))
    for used, expected in (1, [2.0, 0.0]), (2, [None, torch.e**2]), (1, [2.0, 0.0]):
        x, y = torch.tensor(0.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        compiled(x, y)[used].backward()
        assert [t.grad if t.grad is None else t.grad.item() for t in (x, y)] == pytest.approx(
            expected
        )


def test_gradients_do_not_share_memory_and_writes_are_noticed():
    x, y = (randn(3).requires_grad_() for _ in range(2))
    compiled = bl.compile(lambda x, y, z: ((x + y) * z).exp())
    z = randn(3)
    result = compiled(x, y, z)
    expected = result.detach() * z
    result.zero_().add_(compiled(x, y, z)).sum().backward()
    x.grad.zero_()
    assert_close(y.grad, expected)
    result = compiled(x, y, z)
    z += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_captures_are_read_on_each_call():
    weight = randn(3)
    f = bl.vmap(bl.compile(lambda x: (weight * x).sum()))
    for _ in range(2):
        xs = randn(4, 3)
        assert_close(f(xs), xs @ weight)
        weight += 1


def test_an_error_is_that_of_the_function():
    table = randn(4)
    f = bl.vmap(bl.compile(lambda i: table[i] * 2))
    assert_close(f(torch.tensor([0, 3])), table[[0, 3]] * 2)
    with pytest.raises(IndexError):
        f(torch.tensor([0, 4]))
    assert_close(f(torch.tensor([2, 1])), table[[2, 1]] * 2)


def capturing(x):
    return bl.compile(lambda y: x * y)(x + 1)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (capturing, "captures a tensor of the transform"),
        (bl.compile(lambda x: x * 2 if x.sum() > 0 else -x), "recorded with"),
        (bl.compile(lambda x: x.mul_(2) + 1), "writes to a tensor from outside"),
        (bl.compile(lambda x: x[1:]), "gives views"),
        (bl.compile(lambda x: x * torch.tensor([random.random()]).ceil()), "random numbers"),
    ],
)
def test_other_functions_run_themselves_and_say_so(f, reason):
    xs = randn(6, 3)
    with pytest.warns(UserWarning, match=f"compile runs the function eagerly: .*{reason}"):
        found = bl.vmap(f)(xs.clone())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bl, "compile", lambda f: f)
        assert_close(found, torch.stack([getattr(f, "__wrapped__", f)(x) for x in xs.clone()]))


def test_varying_batches_share_a_few_plans():
    counted = Counted(lambda w, example: {"y": (w @ example["x"]).sin(), "w": w.sum()})
    f = bl.vmap(counted, (None, {"x": 1}), {"y": -1, "w": None})
    compiled, w = bl.compile(f), randn(4, 3)
    sizes = random.Random(0).sample(range(33, 96), 40)
    for size in sizes:
        xs = randn(3, size)
        assert_close(compiled(w, {"x": xs}), {"y": (w @ xs).sin(), "w": w.sum()})
    assert counted.calls == 5  # the first two sizes, and 48, 64 and 96


@pytest.mark.parametrize(
    "f",
    [
        bl.vmap(lambda x: x + torch.rand_like(x), randomness="different"),
        bl.vmap(lambda x: x.mul_(2) + 1),
        bl.vmap(lambda x: x - bl.axis_mean(x, "batch"), axis_name="batch"),
        lambda xs: bl.vmap(lambda x: x / len(xs))(xs),
    ],
)
def test_other_batches_are_not_padded(f):
    compiled = bl.compile(f)
    for size in 5, 7, 9, 11, 13:
        xs = randn(size, 2)
        outcomes = []
        for function in f, compiled:
            torch.manual_seed(size)
            own = xs.clone()
            outcomes.append((function(own), own, torch.rand(1)))
        assert_close(*outcomes)
