"""What PyTorch does outside its dispatcher: TorchScript, hooks and its own backward passes."""

import contextlib

import batchlift
import pytest
import torch
from batchlift import grad, hessian, jacfwd, jacrev, vmap
from torch import nn
from torch.autograd import forward_ad, functional
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

XS = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def backward_of(f, x):
    x = x.clone().requires_grad_()
    f(x).sum().backward()
    return x.grad


def each(f, xs):
    return torch.stack([f(x) for x in xs])


def cubes(x):
    return (x.sin() * x**3).sum()


@pytest.mark.parametrize("warm", [False, True])
def test_a_script_is_right_and_keeps_its_optimiser(warm):
    unit = torch.jit.CompilationUnit("def f(w, x):\n    return torch.tanh(w @ x) * 2 + x\n")
    w = (XS / 4).requires_grad_()

    def script(x):
        return unit.f(w, x)

    def plain(x):
        return torch.tanh(w @ x) * 2 + x

    def train():
        for _ in range(3):
            assert_close(*(torch.autograd.grad(f(XS[0]).sum(), w) for f in (script, plain)))
        assert "DifferentiableGraph" in script(XS[0]).grad_fn.name()

    if warm:
        train()
    for _ in range(3):
        for jacobian in jacfwd, jacrev:
            expected = each(lambda x: functional.jacobian(plain, x), XS)
            assert_close(vmap(jacobian(script))(XS), expected)
        expected = functional.hessian(lambda x: plain(x).sum(), XS[0])
        assert_close(hessian(lambda x: script(x).sum())(XS[0]), expected)
    train()


def test_a_script_s_forks_are_transformed():
    script = torch.jit.CompilationUnit("""
def square(x):
    return x * x

def forks(x):
    futures = [torch.jit._fork(square, x * i) for i in range(3)]
    return torch.stack([torch.jit._wait(future) for future in futures]).sum()
""").forks
    compiled = batchlift.compile(lambda x: script(x))
    for x in *XS, *XS:
        assert_close(compiled(x), 5 * x.dot(x))
        assert_close(vmap(grad(script))(XS), 10 * XS)
        assert_close(jacfwd(script)(x), 10 * x)


def copying():
    return saved_tensors_hooks(torch.clone, lambda x: x)


def host_jvp(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones(2)))).tangent


@pytest.mark.parametrize("hooks", [save_on_cpu, copying])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "row_sums",
    [
        lambda f, x: jacfwd(f)(x).sum(0),
        lambda f, x: jacrev(f)(x).sum(0),
        lambda f, x: grad(lambda xs: vmap(f)(xs).sum())(x[None])[0],
        backward_of,
        host_jvp,
    ],
)
def test_saved_tensor_hooks_keep_second_derivatives(hooks, inside, row_sums):
    def f(x):
        with hooks() if inside else contextlib.nullcontext():
            return cubes(x)

    expected = functional.hessian(cubes, XS[0]).sum(0)
    with contextlib.nullcontext() if inside else hooks():
        assert_close(row_sums(grad(f), XS[0]), expected)


def test_saved_tensor_hooks_run_for_a_first_derivative():
    with saved_tensors_hooks(torch.round, lambda x: x):
        expected = each(lambda x: backward_of(cubes, x), XS)
        hessian(cubes)(XS[0])  # this must leave them on
        assert_close(vmap(grad(cubes))(XS), expected)
        assert_close(backward_of(vmap(cubes), XS), expected)
    assert not torch.allclose(expected, vmap(grad(cubes))(XS))


def reversing(x):
    y = x * 2
    y.register_hook(torch.neg)
    return cubes(y)


def test_a_tensor_hook_runs_under_grad():
    assert_close(jacfwd(grad(reversing))(XS[0]), -hessian(lambda x: cubes(2 * x))(XS[0]))
    assert_close(vmap(grad(reversing))(XS), each(lambda x: backward_of(reversing, x), XS))


@pytest.mark.filterwarnings("ignore:vmap")
def test_a_tensor_hook_runs_for_a_derivative_outside_vmap():
    expected = each(lambda x: backward_of(reversing, x), XS)
    assert_close(backward_of(vmap(reversing), XS), expected)
    assert_close(jacrev(vmap(reversing))(XS).sum(0), expected)


@pytest.mark.parametrize(
    "run",
    [
        lambda: backward_of(vmap(reversing, fallback="error"), XS),
        lambda: jacrev(jacfwd(reversing))(XS[0]),
        lambda: jacrev(grad(reversing))(XS[0]),
        lambda: jacrev(lambda x: grad(lambda y: y * reversing(x * y.detach()))(x[0]))(XS[0]),
    ],
)
def test_a_tensor_hook_that_would_not_run_is_refused(run):
    with pytest.raises(batchlift.Error, match="register_hook"):
        run()


@pytest.mark.parametrize(
    "gradients",
    [
        lambda f: vmap(grad(f))(XS),
        lambda f: vmap(jacrev(f))(XS),
        lambda f: grad(lambda xs: vmap(f)(xs).sum())(XS),
        lambda f: backward_of(vmap(f), XS),
    ],
)
def test_a_module_s_backward_hooks_see_one_example(gradients):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    net[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] / inputs[0].norm(),))
    net[2].register_full_backward_pre_hook(lambda _, outputs: (-outputs[0],))

    def f(x):
        return net(x).sum()

    assert_close(gradients(f), each(lambda x: backward_of(f, x), XS))


W = torch.ones(2, requires_grad=True)


def test_cotangents_of_an_outer_graph_can_be_mapped():
    y = W.sin()
    rows = vmap(lambda v: torch.autograd.grad(y, W, v, retain_graph=True)[0])(torch.eye(2))
    assert_close(rows, W.cos().diag())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outer", [torch.enable_grad, torch.no_grad])
def test_a_checkpoint_gives_the_function_s_derivatives(reentrant, outer):
    w = torch.tensor([2.0, 3.0], requires_grad=True)

    def plain(x):
        return cubes(w * x)

    def f(x):
        return checkpoint(plain, x, use_reentrant=reentrant)

    expected = each(lambda x: functional.jacobian(plain, x), XS), functional.hessian(plain, XS[0])
    with outer():
        assert_close((vmap(grad(f))(XS), hessian(f)(XS[0])), expected)
    assert_close(*(torch.autograd.grad(y.sum(), w) for y in (vmap(f)(XS), each(plain, XS))))


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            return torch.sin(args[0].as_subclass(torch.Tensor) * args[0].scale)
        return super().__torch_function__(func, types, args, kwargs)


def test_an_argument_keeps_its_subclass():
    xs = XS[0].as_subclass(Scaled)
    xs.scale = 3
    slopes = 3 * (3 * XS[0]).cos()
    assert_close(vmap(lambda a: torch.sin(a["x"]), chunk_size=1)({"x": xs}), (3 * XS[0]).sin())
    assert_close(vmap(grad(torch.sin))(xs), slopes)
    assert_close(batchlift.jvp(torch.sin, (xs,), (torch.ones(2),))[1], slopes)
    assert_close(jacrev(torch.sin)(xs), slopes.diag())
