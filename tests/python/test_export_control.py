"""Loops and branches export as ONNX's own, which ONNX Runtime runs on other elements."""

import batchlift as bl
import onnx
import onnxruntime
import pytest
import torch
from test_loop_nodes import FUNCTIONS, TRANSFORMS, bounded, halving, nested, recurrent
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def arguments():
    return torch.randn(3, 3) / 3, torch.randn(5, 3)


def exported(f, args, path, **options):
    bl.export_onnx(path, f, args, **options)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def run(*args):
        feed = {f"input{i}": tensor.numpy() for i, tensor in enumerate(args)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run, [node.op_type for node in model.graph.node]


CASES = [
    (f, name)
    for f in FUNCTIONS
    for name in ("vmap", "vmap(jacfwd)", "vmap(grad)", "one example")
    if f not in (halving, nested) or name in ("vmap", "vmap(jacfwd)")
]


@pytest.mark.parametrize(("f", "name"), CASES)
def test_a_model_follows_its_inputs(f, name, tmp_path):
    f = TRANSFORMS[name](f)
    run, _ = exported(f, arguments(), tmp_path / "model.onnx")
    for _ in range(4):
        args = arguments()
        assert_close(run(*args), tree_leaves(f(*args)), rtol=1e-3, atol=1e-4)


def test_the_operators_are_those_for_control_flow(tmp_path):
    path = tmp_path / "model.onnx"
    for f in recurrent, bounded:
        _, operators = exported(TRANSFORMS["vmap"](f), arguments(), path, opset=18)
        assert operators.count("Loop") == 1
        assert len(operators) < 50
    run, operators = exported(
        lambda x: bl.cond(x > 0, torch.log, torch.neg, (x,)), (torch.tensor(1.0),), path, opset=13
    )
    assert "If" in operators
    assert run(torch.tensor(-2.0))[0] == 2


def test_an_index_out_of_range_fails_in_the_model(tmp_path):
    def f(i, x):
        return bl.switch(i, [torch.sin, torch.cos], (x,))

    run, _ = exported(f, (torch.tensor(0), torch.zeros(2)), tmp_path / "model.onnx")
    assert run(torch.tensor(1), torch.zeros(2))[0].tolist() == [1, 1]
    with pytest.raises(Exception, match="the index is out of range"):
        run(torch.tensor(2), torch.zeros(2))


def test_what_cannot_be_exported_is_named(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(bl.Error, match="reverse mode through a while_loop needs max_iterations"):
        bl.export_onnx(path, TRANSFORMS["vmap(grad)"](halving), arguments())
    with pytest.raises(bl.Error, match=r"loop has a body that cannot be exported .*digamma"):
        bl.export_onnx(
            path, lambda x: bl.scan(lambda c, _: (c.digamma(), c), x, length=2), (torch.ones(1),)
        )
    assert not path.exists()
