"""torch.autograd.Function under every nesting, against the same function written in plain ops."""

import gc
import itertools
import threading
import weakref

import batchlift
import numpy
import pytest
import torch
from batchlift import grad, jvp, vjp, vmap
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.testing import assert_close


def plain(x, w):
    return (x * w).exp()


def misleading(x, w):
    """`plain`, but with no derivative: whatever differentiates a forward pass gets it wrong."""
    return plain(x, w).detach() + (x - x.detach())


class Old(Function):
    @staticmethod
    def forward(ctx, x, w):
        y = misleading(x, w)
        ctx.save_for_backward(x, y)
        ctx.save_for_forward(x, y)
        ctx.others = {"w": w}
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y * ctx.others["w"], g * y * x

    @staticmethod
    def jvp(ctx, dx, dw):
        x, y = ctx.saved_tensors
        return y * (dx * ctx.others["w"] + x * dw)


class New(Old):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return misleading(x, w)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)
        ctx.others = {"w": inputs[1]}


class InNumpy(New):
    generate_vmap_rule = False

    @staticmethod
    def forward(x, w):
        return torch.from_numpy(numpy.exp(x.numpy() * w.numpy()))

    @staticmethod
    def vmap(info, in_dims, x, w):
        rank = max(t.dim() - (d is not None) for t, d in zip((x, w), in_dims, strict=True))

        def batch_last(t, dim):
            t = t[..., None] if dim is None else t.movedim(dim, -1)
            return t.reshape((1,) * (rank + 1 - t.dim()) + t.shape)

        return InNumpy.apply(*map(batch_last, (x, w), in_dims)), -1


class InPlace(Old):
    @staticmethod
    def forward(ctx, x, w):
        ctx.mark_dirty(x)
        x.exp_()
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None

    @staticmethod
    def jvp(ctx, dx, dw):
        return dx.mul_(ctx.saved_tensors[0])


def in_place(x, w):
    product = x * w
    assert InPlace.apply(product, None) is product
    return product


def host_grad(f):
    def gradient(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]

    return gradient


# Each maps a function from [2] to [2] to another.
WRAPPERS = {
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, x / 2, -x])).mean(0),
    "unrelated vmap": lambda f: lambda x: vmap(lambda s: f(x) * s)(x).sum(0),
    "grad": lambda f: grad(lambda x: f(x).sin().sum()),
    "vjp": lambda f: lambda x: vjp(f, x)[1](x)[0],
    "jvp": lambda f: lambda x: sum(jvp(f, (x,), (x.cos(),))),
}
# These are bound before any transform runs, as programs do.
STYLES = {"old": Old.apply, "new": New.apply, "numpy": InNumpy.apply, "in place": in_place}


def nest(names, function):
    def innermost(x):
        return function(x, x.cos().sum() / 4)

    for name in reversed(names):
        innermost = (WRAPPERS | {"host": host_grad})[name](innermost)
    return innermost


@pytest.mark.parametrize("function", STYLES.values(), ids=STYLES)
def test_every_nesting_of_three_uses_the_rules(function):
    x = torch.tensor([0.3, -0.7], dtype=torch.float64)
    nestings = [*itertools.product([*WRAPPERS, "host"], WRAPPERS, WRAPPERS)]
    for names in [*nestings, *[("host", "host", name) for name in WRAPPERS]]:
        expected = nest(names, plain)(x)
        assert_close(nest(names, function)(x), expected, msg=lambda m, n=names: f"{n}: {m}")


class Top(Function):
    @staticmethod
    def forward(x, scale=2.0):
        values, indices = x.max(0)
        return values * scale, indices, x + 1, "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(output[1])
        ctx.size, ctx.scale = len(inputs[0]), inputs[1]

    @staticmethod
    def backward(ctx, g, index_zeros, zeros, nothing):
        assert ctx.needs_input_grad == (True, False)
        assert (index_zeros.shape, zeros.shape, nothing) == ((), (ctx.size,), None)
        return (torch.arange(ctx.size) == ctx.saved_tensors[0]) * g * ctx.scale, None


def test_defaults_keywords_and_results_without_derivatives():
    def f(x, **options):
        value, _, constant, label = Top.apply(x, **options)
        assert label == "label"
        return value + constant.sum()

    x = torch.tensor([[1.0, 5.0], [7.0, 2.0]])
    assert_close(vmap(grad(f))(x), torch.tensor([[0.0, 2.0], [2.0, 0.0]]))
    try:
        f(x[0], scale=3.0)
    except TypeError:  # this torch's own apply takes none
        with pytest.raises(TypeError, match="takes no keyword arguments"):
            vmap(grad(f))(x, scale=3.0)
    else:
        assert_close(vmap(grad(f))(x, scale=3.0), torch.tensor([[0.0, 3.0], [3.0, 0.0]]))
    with pytest.raises(NotImplementedError, match="implement the jvp"):
        jvp(f, (x[0],), (x[0],))


class Frugal(Function):
    @staticmethod
    def forward(ctx, x, w):
        assert (x.requires_grad, w.requires_grad) == ctx.needs_input_grad == (True, False)
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        assert (x.requires_grad, w.requires_grad) == (True, False)
        return g * w, None


def test_inputs_say_whether_they_are_tracked():
    x, w = torch.randn(2, 3)
    assert_close(vmap(grad(Frugal.apply))(x, w), w)
    assert_close(grad(lambda x: vmap(Frugal.apply)(x, w).sum())(x), w)


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.noise


def test_forward_runs_once_and_backward_sees_its_intermediates():
    each = vmap(batchlift.grad_and_value(Noisy.apply), randomness="different")
    gradients, values = each(torch.ones(8))
    assert_close(gradients, values)
    assert len(values.unique()) == 8


def test_once_differentiable_refuses_a_second_derivative():
    first = vmap(grad(lambda x: Noisy.apply(x) ** 2), randomness="same")
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad(lambda x: first(x).sum())(torch.ones(2))


def test_the_vmap_rule_is_told_the_randomness():
    class Told(New):
        @staticmethod
        def vmap(info, in_dims, x, w):
            seen.append((*info, in_dims))
            return w, None

    seen = []
    found = vmap(Told.apply, (0, None), randomness="same")(torch.ones(3), torch.tensor(2.0))
    assert seen == [(3, "same", (0, None))]
    assert_close(found, torch.full((3,), 2.0))


def test_later_writes_do_not_spoil_what_was_saved():
    def writes_to_input(x):
        copy = x.clone()
        y = New.apply(copy, x)
        copy.add_(1)
        return y

    x = torch.randn(3)
    found = vmap(grad(lambda x: New.apply(x, x).mul_(2)))(x)
    assert_close(found, 4 * x * plain(x, x))
    with pytest.raises(RuntimeError, match="modified by an in-place"):
        vmap(grad(writes_to_input))(x)
    with pytest.raises(RuntimeError, match="modified by an in-place"):
        grad(lambda x: vmap(writes_to_input)(x).sum())(x)


def test_an_exception_in_backward_arrives_unchanged():
    class Broken(Old):
        @staticmethod
        def backward(ctx, g):
            raise LookupError("in backward")

    with pytest.raises(LookupError, match="in backward"):
        vmap(grad(Broken.apply))(torch.ones(2), torch.ones(2))


def test_the_graph_is_freed():
    class Holding(Old):
        @staticmethod
        def forward(ctx, x, w):
            ctx.token = torch.nn.Identity()
            watched.append(weakref.ref(ctx.token))
            return Old.forward(ctx, x, w)

    watched, x = [], torch.ones(2, requires_grad=True)
    for names in itertools.product(WRAPPERS, repeat=2):
        nest(names, Holding.apply)(x)
    gc.collect()
    assert watched
    assert all(ref() is None for ref in watched)


def test_other_threads_and_later_calls_get_the_host_s_own_apply():
    def node_name():
        node = Old.apply(torch.ones(1, requires_grad=True), torch.ones(1)).grad_fn
        names.append(type(node).__name__)

    def start_thread(x):
        thread = threading.Thread(target=node_name)
        thread.start()
        thread.join()
        return x

    names = []
    vmap(start_thread)(torch.ones(1))
    node_name()
    assert names == ["OldBackward"] * 2
    x = torch.randn(3)
    assert_close(torch.func.vmap(torch.func.grad(New.apply))(x, x), x * plain(x, x))


@torch.library.custom_op("batchlift_tests::product_exp", mutates_args=())
def library_op(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return plain(x, w)


library_op.register_autograd(
    Old.backward,
    setup_context=New.setup_context,
)


def test_a_library_op_has_no_forward_mode():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="no forward-mode"):
        jvp(library_op, (x, x), (x, x))


@pytest.mark.filterwarnings("ignore:.*runs in a loop")
def test_a_library_op_s_own_autograd_nests():
    x = torch.tensor([0.3, -0.7], dtype=torch.float64)
    reverse = ["vmap", "grad", "vjp"]
    for names in itertools.product([*reverse, "host"], reverse, reverse):
        expected = nest(names, plain)(x)
        assert_close(nest(names, library_op)(x), expected, msg=lambda m, n=names: f"{n}: {m}")
