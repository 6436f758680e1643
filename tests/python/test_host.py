"""Living in a Python process: exceptions, warnings, printing, threads and torch.func."""

import re
import resource
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import batchlift
import pytest
import torch
from batchlift import grad, jvp, vjp, vmap
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode


def op_without_rule(name):
    @torch.library.custom_op(f"batchlift_tests::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    return op


@pytest.mark.parametrize("error", [KeyError("lost"), KeyboardInterrupt(), ValueError("\0\ud800")])
def test_an_exception_arrives_unchanged(error):
    def culprit(x):
        raise error

    with pytest.raises(type(error)) as caught:
        vmap(grad(lambda x: jvp(culprit, (x,), (x,))))(torch.ones(2))
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "culprit"
    assert_close(vmap(torch.neg)(torch.ones(2)), -torch.ones(2))


def test_a_caught_exception_is_forgotten():
    def f(x):
        with pytest.raises(ZeroDivisionError):
            grad(lambda x: 1 / 0)(x)
        return "text"

    with pytest.raises(batchlift.Error, match="cannot be stacked"):
        vmap(f)(torch.ones(2))


def test_an_op_fails_with_the_class_it_has_in_the_loop():
    with pytest.raises(IndexError, match="out of range"):
        vmap(lambda x: x.sum(1))(torch.ones(2, 3))


def test_the_loop_warns_once_or_fails_as_chosen():
    op, x = op_without_rule("warned"), torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="fallback is set to error"):
        vmap(vmap(op), fallback="error")(x[None])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_close(vmap(op, fallback="allow")(x), x.flip(1))
        assert not seen
        vmap(op)(x)
        vmap(op)(x)
    assert [w.category for w in seen] == [UserWarning]
    assert "batchlift_tests::warned" in str(seen[0].message)


@pytest.mark.filterwarnings("error")
def test_a_warning_filter_can_make_it_an_exception():
    with pytest.raises(UserWarning, match="runs in a loop"):
        vmap(op_without_rule("fatal"))(torch.ones(2, 3))


def test_printing_inside_shows_all_examples(capsys):
    def f(x):
        print(x, torch.ones(1))
        return x.sum()

    vmap(grad(f))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    text = capsys.readouterr().out
    assert "float32[2] per example" in text
    assert "[3, 4]" in text
    assert "tensor([1.])" in text
    grad(f)(torch.tensor([1.5]))
    assert "tensor([1.5000], requires_grad=True)" in capsys.readouterr().out


def test_printing_is_right_for_every_kind_of_tensor():
    def f(x):
        kinds = x.long(), x > 0, x * 1j, x[0], x.expand(2000, 2), x.half()
        assert all("per example" in str(tensor) for tensor in kinds)
        return torch.func.vmap(lambda y: texts.append(str(y)) or y)(outside)

    texts, outside = [], torch.ones(2)
    vmap(f, fallback="error")(torch.ones(3, 2))
    assert texts[0].startswith("BatchedTensor")


@pytest.mark.parametrize("read", [float, int, torch.Tensor.tolist, torch.Tensor.numpy])
def test_reading_a_per_example_value_is_an_error_without_the_fallback(read):
    with pytest.raises(RuntimeError, match="cannot be read on the host"):
        vmap(read, fallback="error")(torch.ones(2))


def test_requires_grad_is_what_the_loop_would_see():
    def f(x, y):
        seen.append(((x * 2).requires_grad, (y * 2).requires_grad, x.detach().requires_grad))
        return x * y

    seen, x = [], torch.ones(2)
    vmap(f)(x, x.clone().requires_grad_())
    grad(lambda tracked: vmap(f)(tracked, x).sum())(x)
    assert seen == [(False, True, False), (True, False, False)]


def test_an_escaped_tensor_is_an_error():
    escaped = []
    vmap(lambda x: escaped.append(x) or x)(torch.ones(2))
    with pytest.raises(RuntimeError, match="escaped from vmap"):
        escaped[0] + 1


def test_the_host_is_left_as_found():
    def state():
        keys = torch._C._dispatch_tls_local_include_set()
        return torch._tensor_str._str, str(keys), torch.is_grad_enabled()

    before, x = state(), torch.randn(3)
    with pytest.raises(ZeroDivisionError):
        vmap(grad(lambda x: 1 / 0))(x)
    assert state() == before
    assert_close(torch.func.vmap(torch.func.grad(torch.sin))(x), vmap(grad(torch.sin))(x))
    assert_close(torch.func.jvp(torch.sin, (x,), (x,)), jvp(torch.sin, (x,), (x,)))


def test_four_threads_run_different_transforms():
    x, barrier = torch.randn(5), threading.Barrier(4)

    def sine(x):
        barrier.wait(timeout=60)  # all four are inside a transform at once
        return x.sin()

    jobs = [
        lambda: vmap(grad(sine))(x),
        lambda: jvp(vmap(sine), (x,), (torch.ones(5),))[1],
        lambda: vjp(sine, x)[1](torch.ones(5))[0],
        lambda: vmap(lambda x: jvp(sine, (x,), (torch.ones(()),))[1])(x),
    ]
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda job: [job() for _ in range(20)], jobs):
            assert_close(results, [x.cos()] * 20)


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0), (1, 1)])
def test_pytorchs_dual_tensors_can_be_made_for_each_example(in_dims):
    args = [torch.randn(3) if dim is None else torch.randn(3, 3) for dim in in_dims]
    expected = [x.expand(3, 3).movedim(dim or 0, 0) for x, dim in zip(args, in_dims, strict=True)]
    with forward_ad.dual_level():
        duals = vmap(forward_ad.make_dual, in_dims=in_dims)(*args)
        assert_close(list(forward_ad.unpack_dual(duals)), expected)


def test_an_exception_from_code_that_libtorch_calls_arrives_too():
    def fail(*_):
        raise KeyError

    def hooked(x):
        y = x * 2
        y.register_hook(fail)
        return y.sum()

    class FailingSine(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (fail if func is torch.ops.aten.sin.default else func)(*args, **kwargs or {})

    x = torch.ones(2, 3)
    with pytest.raises(KeyError):
        grad(hooked)(x)
    with pytest.raises(KeyError), FailingSine():
        vmap(torch.sin)(x)
    assert_close(vmap(torch.sin)(x), x.sin())


@pytest.mark.parametrize("bad", [2**70, 1.5, b"\xff", "a\0", object()])
@pytest.mark.parametrize(
    ("option", "call"),
    [
        ("cache_size", lambda bad: batchlift.compile(torch.sin, cache_size=bad)),
        ("opset", lambda bad: batchlift.export_onnx("none/m.onnx", torch.sin, (), opset=bad)),
        ("op's name", lambda bad: batchlift.register_batching_rule(bad, None)),
        ("max_iterations", lambda bad: batchlift.while_loop(id, id, (), max_iterations=bad)),
        ("mantissa_bits", lambda bad: batchlift.reduce_precision(torch.ones(1), 5, bad)),
        ("source", lambda bad: batchlift.axis_broadcast((), "i", bad)),
        ("axis_name", lambda bad: batchlift.axis_sum((), bad)),
        ("axis_name", lambda bad: vmap(torch.sin, axis_name=bad)),
    ],
)
def test_a_bad_option_is_called_by_its_own_name(option, call, bad):
    with pytest.raises(batchlift.Error, match=f"{option} (must be|is out of range)"):
        call(bad)


@pytest.mark.parametrize("double", [lambda t: (t, t), lambda t: [t, t], lambda t: {"a": t, 1: t}])
def test_a_vast_tree_of_shared_containers_is_refused(double):
    tree = None
    for _ in range(40):
        tree = double(tree)
    with pytest.raises(batchlift.Error, match="a tree holds at most"):
        batchlift.stop_gradient(tree)


def test_idle_buffers_are_given_back_before_an_allocation_fails():
    size = 160 << 20
    vmap(lambda x: torch.empty(size, dtype=torch.uint8).numel() * x)(torch.ones(1))
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + size // 2, limits[1]))
    try:
        assert torch.empty(size - (8 << 20), dtype=torch.uint8).data_ptr()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_messages_show_containers_as_they_were_given():
    x = torch.ones(2)
    pullback = vjp(lambda x: [x, x], x)[1]
    with pytest.raises(batchlift.Error, match=re.escape("match list(float32[2], float32[2])")):
        pullback({1: x, 2: x})
    with pytest.raises(batchlift.Error, match=re.escape("args[0][1] is 3")):
        vmap(lambda xs: xs)([x, 3])
