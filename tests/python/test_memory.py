"""Checkpoints and memory budgets, by the bytes of the tensors that are alive at a time."""

import batchlift as bl
import pytest
import torch
from batchlift import grad, vmap
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.stateless import _reparametrize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

STYLES = pytest.mark.parametrize("reentrant", [False, True])


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        given = {
            StorageWeakRef(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)
        }
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            if StorageWeakRef(tensor.untyped_storage()) not in given:
                self.alive[StorageWeakRef(tensor.untyped_storage())] = (
                    tensor.untyped_storage().nbytes()
                )
        self.alive = {memory: size for memory, size in self.alive.items() if not memory.expired()}
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return results


def with_peak(f, *args):
    with Peak() as peak:
        return f(*args), peak.bytes


def block(w, x):
    for _ in range(6):
        x = (x * w).sin()
    return x


def deep(run):
    def loss(w, x):
        for _ in range(8):
            x = run(block, w, x)
        return x.sum()

    return loss


def by_backward(loss, w, xs):
    w = w.clone().requires_grad_()
    vmap(loss, (None, 0))(w, xs).sum().backward()
    return w.grad


@STYLES
@pytest.mark.parametrize(
    "derivative",
    [
        lambda loss, w, xs: vmap(grad(loss), (None, 0))(w, xs),
        lambda loss, w, xs: grad(lambda w: vmap(loss, (None, 0))(w, xs).sum())(w),
        lambda loss, w, xs: grad(loss)(w, xs),
        by_backward,
    ],
)
def test_a_checkpoint_inside_saves_memory(derivative, reentrant):
    w, xs = torch.tensor(1.5), torch.randn(4, 500)
    expected, whole = with_peak(derivative, deep(lambda f, *args: f(*args)), w, xs)
    saving = deep(lambda f, *args: checkpoint(f, *args, use_reentrant=reentrant))
    found, peak = with_peak(derivative, saving, w, xs)
    assert_close(found, expected)
    assert peak < whole / 3


@STYLES
def test_a_checkpoint_around_saves_memory(reentrant):
    def gradient(run):
        w = torch.tensor(1.5, requires_grad=True)
        deep(lambda f, *args: run(vmap(f, (None, 0)), *args))(w, xs).backward()
        return w.grad

    xs = torch.randn(4, 500)
    expected, whole = with_peak(gradient, lambda f, *args: f(*args))
    found, peak = with_peak(gradient, lambda *args: checkpoint(*args, use_reentrant=reentrant))
    assert_close(found, expected)
    assert peak < whole / 3


@STYLES
@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_keeps_draws_writes_and_the_given_parameters(reentrant, autocast):
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.ReLU(True), nn.Linear(8, 4), nn.Tanh())
    parameters = {name: torch.randn_like(x) for name, x in net.named_parameters()}

    def gradients(run):
        def region(x):
            y = net(x * count.add_(1)).float()
            return torch.view_as_complex(y.view(2, 2)).square().abs()

        def loss(parameters, x):
            with _reparametrize_module(net, parameters), torch.autocast("cpu", enabled=autocast):
                return run(region, x).sum()

        count = torch.zeros(())
        torch.manual_seed(1)
        found = vmap(grad(loss), (None, 0), randomness="different")(parameters, torch.randn(5, 3))
        return found, count, torch.rand(())

    expected = gradients(lambda f, x: f(x))
    assert_close(gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), expected)


def test_a_checkpoint_notices_a_write_to_its_input():
    def loss(w, x):
        y = x * 2
        result = checkpoint(lambda y: (w * (y + 1)).sin(), y, use_reentrant=False)
        y.zero_()
        return result.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        vmap(grad(loss), (None, 0))(torch.ones(2), torch.ones(3, 2))


def test_a_checkpoint_says_when_it_cannot_save():
    def region(x):
        scale = torch.ones(2)
        scale.numpy()[:] = 3
        return (x * scale).sin().sum()

    with pytest.warns(UserWarning, match="saves no memory") as seen:
        found = grad(lambda x: checkpoint(region, x, use_reentrant=False))(torch.ones(2))
    assert_close(found, 3 * torch.full((2,), 3.0).cos())
    assert seen[0].filename == __file__


def wide(x):
    return x.repeat(100, 1).cumsum(0).sin().sum(0)


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (lambda **options: vmap(wide, **options), (400, 5)),
        (lambda **options: bl.jacrev(wide, **options), (60,)),
        (lambda **options: bl.jacfwd(wide, **options), (60,)),
        (lambda **options: bl.hessian(lambda x: wide(x).sum(), **options), (60,)),
    ],
)
def test_a_memory_budget_bounds_the_peak(transform, shape):
    x = torch.randn(shape, dtype=torch.float64)
    expected, whole = with_peak(transform(), x)
    found, peak = with_peak(transform(memory_budget=whole // 5), x)
    assert_close(found, expected)
    assert whole / 12 < peak < whole / 4
    assert_close(transform(memory_budget=1)(x), expected)
    with pytest.raises(bl.Error, match="not both"):
        transform(memory_budget=1, chunk_size=1)
