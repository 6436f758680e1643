"""compile, as a Python host meets it."""

import gc
import weakref

import batchlift as bl
import pytest
import torch
from torch import nn
from torch.testing import assert_close


def test_per_example_gradients_of_a_module_follow_its_updates():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params, x, y):
        return nn.functional.cross_entropy(bl.functional_call(model, params, x[None]), y[None])

    eager = bl.vmap(bl.grad(loss), in_dims=(None, 0, 0))
    compiled = bl.compile(eager)
    for size in (5, 6, 5, 6):
        batch = torch.randn(size, 1, 4, 4), torch.randint(3, (size,))
        assert_close(compiled(params, *batch), eager(params, *batch))
        params["4.weight"].mul_(0.9)
    assert " steps," in compiled.plan(params, *batch)


def test_keywords_lists_and_literals_are_replayed():
    calls = []

    def f(xs, *, scale):
        calls.append(scale)
        return [torch.tensor([1.0, 2.0]).mul_(xs[0]) * scale]

    compiled = bl.compile(f)
    for x, scale in [(1.0, 2), (3.0, 2), (4.0, 2), (3.0, 5)]:
        expected = [torch.tensor([1.0, 2.0]) * x * scale]
        assert_close(compiled([torch.tensor(x)], scale=scale), expected)
    assert calls == [2, 2, 5]  # a second recording shows that the literal is a constant


@pytest.mark.parametrize("read", [float, lambda t: t.tolist(), lambda t: float(t.numpy())])
def test_values_read_on_the_host_are_current(read):
    captured = torch.tensor(1.0)
    compiled = bl.compile(lambda x: x * read(captured) + read(x))
    for i in range(3):
        captured.add_(1)
        assert_close(compiled(torch.tensor(3.0 + i)), (3.0 + i) * (captured + 1))


def test_autograd_works_through_it_and_inside_it():
    layer, x = nn.Linear(2, 1), torch.ones(2)
    compiled = bl.compile(layer)
    with torch.no_grad():
        assert " steps," in compiled.plan(x)
    for _ in range(2):
        assert_close(torch.autograd.grad(compiled(x).sum(), layer.weight)[0], x[None])

    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad((x * x).sum(), x)[0]

    compiled = bl.compile(slope)
    for scale in (1, 2):
        assert_close(compiled(scale * x), 2 * scale * x)


def test_the_hosts_modes_and_transforms_still_apply():
    compiled, x = bl.compile(lambda x: x @ x), torch.randn(3, 2, 2)
    assert_close(compiled(x[0]), x[0] @ x[0])
    assert_close(torch.func.vmap(compiled)(x), x @ x)
    with torch.autocast("cpu"):
        assert compiled(x[0]).dtype == torch.bfloat16
    with torch.inference_mode():
        for i in range(2):
            assert_close(compiled(x[i] * 2), 4 * x[i] @ x[i])


def test_objects_among_the_arguments_are_looked_at_each_time():
    layer, x = nn.Dropout(1.0), torch.ones(2)
    compiled = bl.compile(lambda layer, x: layer(x))
    assert_close(compiled(layer, x), 0 * x)
    assert_close(compiled(layer.eval(), x), x)


def test_an_exception_passes_through():
    def f(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bl.compile(f)(torch.ones(1))


def test_a_model_that_holds_its_compiled_method_is_freed():
    model = nn.Tanh()
    model.fast = bl.compile(model.forward)
    model.fast(torch.ones(1))
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (3, 2)])
@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
@pytest.mark.parametrize("dims", [(), (-1,)])
def test_a_sum_of_negative_zeros_has_the_loops_sign(shape, reduce, dims):
    def f(x):
        return 1 / reduce(x, *dims)

    xs = torch.full((2, *shape), -0.0)
    expected = torch.stack([f(x) for x in xs])
    alone, batched = bl.compile(f), bl.compile(bl.vmap(f))
    for _ in range(2):
        assert_close((alone(xs[0]), batched(xs)), (expected[0], expected))


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("gives views", lambda f: f(torch.ones(2, requires_grad=True))),
        ("gives views", lambda f: bl.vmap(f)(torch.ones(2))),
        ("of the class object", lambda f: f(torch.ones(2), object())),
    ],
)
def test_it_says_once_when_it_runs_eagerly(reason, call):
    compiled = bl.compile(lambda x, *_: x[None])
    with pytest.warns(UserWarning, match=reason) as seen:
        for _ in range(3):
            call(compiled)
    assert [warning.filename for warning in seen] == [__file__]


def test_new_plans_can_leave_products_to_the_blas():
    args = torch.randn(2, 40, 40)
    assert bl.set_use_blas(True) is False
    try:
        assert "call mm" in bl.compile(torch.mm).plan(*args)
    finally:
        bl.set_use_blas(False)
    assert "= product" in bl.compile(torch.mm).plan(*args)
