"""torch.autograd inside a transform gives what it gives in the loop."""

import batchlift as bl
import pytest
import torch
from batchlift import grad, jacfwd, jacrev, vmap
from torch import nn
from torch.autograd import functional
from torch.testing import assert_close

XS = torch.tensor([[1.0, -2.0], [0.5, 3.0], [0.25, 0.5]], dtype=torch.float64)
W = torch.tensor([[0.5, -1.0], [0.25, 0.75]], dtype=torch.float64)


def each(f, xs):
    return torch.stack([f(x) for x in xs])


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def energy(w, x):
    return nn.functional.linear(x, w).tanh().logsumexp(0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class Adjoint(torch.autograd.Function):
    """Its backward pass calls autograd, as those of adjoint solvers do."""

    @staticmethod
    def forward(ctx, w, x):
        ctx.save_for_backward(w, x)
        return energy(w, x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            return torch.autograd.grad(energy(*inputs), inputs, cotangent)


def forces(w, x):
    x = x.detach().requires_grad_()
    return slope(energy(w, x), x)


def second_derivative(w, x):
    x = x.clone().requires_grad_()
    return slope(slope(Cube.apply(energy(w, x)), x).square(), x)


def inner_step(w, x):
    w = w if w.requires_grad else w.clone().requires_grad_()
    return energy(w - 0.1 * slope(energy(w, x), w), x)


def guarded(w, x):
    x = x.detach().requires_grad_()
    y = energy(w, x)
    return slope(y, x) if y.requires_grad else torch.zeros_like(x)


def branching(w, x):
    return forces(w, x) if x[1] > 0 else -forces(w * w, x)


def accumulated(w, x):
    x = x.detach().requires_grad_()
    (x * x).sum().backward()
    return w @ x.grad


FUNCTIONS = [
    forces,
    second_derivative,
    inner_step,
    guarded,
    branching,
    accumulated,
    Adjoint.apply,
    lambda w, x: functional.jacobian(lambda x: energy(w, x), x, create_graph=True),
    lambda w, x: functional.hessian(lambda x: energy(w, x), x, create_graph=True),
    lambda w, x: functional.hessian(lambda x: energy(w, x), x, create_graph=True, vectorize=True),
    lambda w, x: functional.jvp(lambda x: energy(w, x), x, x, create_graph=True)[1],
]


@pytest.mark.parametrize("f", FUNCTIONS)
def test_it_matches_the_loop_under_each_transform(f):
    def loss(w, x):
        return f(w, x).sin().sum()

    def plain_gradient(x):
        w = W.clone().requires_grad_()
        return torch.autograd.grad(loss(w, x), w)[0]

    assert_close(vmap(f, (None, 0))(W, XS), each(lambda x: f(W, x), XS))
    expected = each(plain_gradient, XS)
    per_example = vmap(grad(loss), (None, 0))
    compiled = bl.compile(per_example)
    for call in per_example, compiled, compiled, vmap(jacrev(loss), (None, 0)):
        assert_close(call(W, XS), expected)
    assert_close(grad(loss)(W, XS[0]), expected[0])
    assert_close(bl.grad_norms(loss)(W, XS), expected.flatten(1).norm(dim=1))
    assert_close(grad(lambda w: vmap(loss, (None, 0))(w, XS).sum())(W), expected.sum(0))
    w = W.clone().requires_grad_()
    vmap(lambda x: loss(w, x))(XS).sum().backward()
    assert_close(w.grad, expected.sum(0))
    assert not W.requires_grad


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_a_derivative_outside_sees_through_it(outer):
    def f(x):
        return functional.jacobian(lambda x: energy(W, x), x, create_graph=True)

    assert_close(vmap(outer(f))(XS), each(lambda x: functional.jacobian(f, x), XS))


def test_running_again_repeats_no_write_and_no_draw():
    def f(x):
        return (forces(W, XS[0] * count.add_(1) * torch.rand(())) * x).sum()

    for transform in grad, jacfwd, lambda f: vmap(grad(f), randomness="same"):
        count = torch.zeros(())
        torch.manual_seed(1)
        expected = forces(W, XS[0] * torch.rand(()))
        torch.manual_seed(1)
        transformed = jacfwd(f, randomness="same") if transform is jacfwd else transform(f)
        assert_close(transformed(XS), expected.detach().expand(3, 2))
        assert count == 1


@pytest.mark.parametrize("transform", [vmap, jacfwd, grad])
def test_backward_into_shared_weights_is_refused(transform):
    w = W.clone().requires_grad_()
    with pytest.raises(bl.Error, match=r"backward\(\) cannot follow a tensor from outside"):
        transform(lambda x: (w * x).sum().backward() or x.sum())(XS[0])
    assert w.grad is None


def test_history_from_outside_is_not_lost_silently():
    w = W.clone().requires_grad_()
    doubled = 2 * w
    with pytest.raises(bl.Error, match="computed from that outside the transform"):
        vmap(lambda x: slope(energy(w + doubled, x), w))(XS)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.parametrize(
    "product", [torch.mm, torch.sparse.mm, lambda a, h: torch.addmm(h * h, a, h, alpha=2)]
)
def test_a_constant_sparse_matrix_has_second_derivatives(layout, product):
    sparse = layout(W.triu())
    expected = functional.hessian(lambda h: product(W.triu(), h).tanh().sum(), XS.T)
    for outer in jacfwd, jacrev:
        assert_close(outer(jacrev(lambda h: product(sparse, h).tanh().sum()))(XS.T), expected)
