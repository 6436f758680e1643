"""The report, the checker and rules for custom ops."""

import gc

import batchlift
import pytest
import torch
from batchlift import check, register_batching_rule, report, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

NAME = "batchlift_tests::shifted"


@torch.library.custom_op(NAME, mutates_args=())
def shifted(x: torch.Tensor, by: int) -> list[torch.Tensor]:
    return [x.roll(by, 0)]


@pytest.fixture(autouse=True)
def without_a_rule():
    yield
    register_batching_rule(NAME, None)


def ways(xs):
    (found,), rows = report(vmap(lambda x: shifted(x, 1), fallback="allow"))(xs)
    assert_close(found, xs.roll(1, 1))
    return [(row["op"], row["way"], row["calls"]) for row in rows]


def test_a_registered_rule_replaces_the_loop():
    def rule(args, in_dims, randomness):
        assert (in_dims, randomness) == ((0, None), "error")
        return [args[0].roll(args[1], 1)]

    xs = torch.randn(2, 3)
    assert ways(xs) == [(NAME, "loop", 1)]
    register_batching_rule(NAME, rule)
    assert ways(xs) == [(NAME, "rule", 1)]


def test_check_names_the_op_that_differs():
    xs = torch.randn(2, 3)
    check(lambda x, w: (x * w).sin(), xs, xs[0], in_dims=(0, None))
    register_batching_rule(NAME, lambda args, *_: [args[0].roll(args[1], 0)])
    with pytest.raises(batchlift.Error, match=NAME):
        check(lambda x: shifted(x.sin(), 1)[0].cos(), xs, argnums=None)


def test_check_finds_a_wrong_derivative():
    with pytest.raises(batchlift.Error, match="finite differences"):
        check(lambda x: x * x.detach(), torch.randn(2, 3))


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def test_a_custom_op_can_be_defined_again_after_a_derivative():
    x = torch.ones(2)
    for factor in (2.0, 3.0, 4.0):

        @torch.library.custom_op("batchlift_tests::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x * factor  # noqa: B023

        scaled.register_autograd(lambda ctx, cotangent, factor=factor: cotangent * factor)
        gradient = batchlift.grad(lambda x, op=scaled: op(x).sum())(x)
        gc.collect()
        with PassingOn():
            assert torch.equal(scaled(x), gradient)


def test_composites_still_take_onednn_tensors():
    x = torch.ones(2, 2)
    batchlift.grad(lambda x: torch.nn.functional.linear(x, x).sum())(x)
    assert torch.equal(torch.nn.functional.linear(x.to_mkldnn(), x.to_mkldnn()).to_dense(), x @ x)
