"""What code written for torch.func, or for no transform at all, takes for granted."""

import collections
import copy
import inspect
import pickle
import subprocess
import sys
import types

import batchlift as bl
import numpy as np
import pytest
import torch
from batchlift import grad, jacfwd, vmap
from torch import nn
from torch.testing import assert_close

XS = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def plain_grad(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)[0]


def writing_through_data(x):
    y = x * 2
    z = y * x
    y.data.clamp_(max=1)
    return z + y * y


def assigning_data(x):
    y = x * 2
    y.data = y.data.sign()
    return y * y * x


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x.new_tensor([1, 2]) + x.new([3.0, 4.0]),
        lambda x: x * (2 if isinstance(x, torch.FloatTensor) else 3),
        writing_through_data,
        assigning_data,
    ],
)
def test_older_idioms_are_the_loop_s(f):
    expected = torch.stack([plain_grad(f, x) for x in XS])
    per_example = vmap(grad(lambda x: f(x).sum()), fallback="error")
    compiled = bl.compile(per_example)
    for call in per_example, compiled, compiled, compiled:
        assert_close(call(XS), expected)
    assert_close(grad(lambda xs: vmap(f)(xs).sum())(XS), expected)
    assert_close(plain_grad(vmap(f), XS), expected)


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_works_inside_and_around():
    def f(x):
        return (x * x).sin().sum()

    expected = plain_grad(f, XS)
    inside = torch.compile(f, backend="eager")
    assert_close(vmap(grad(inside))(XS), expected)
    assert_close(jacfwd(inside)(XS), expected)
    for transformed in vmap(grad(f)), bl.compile(grad(f)), lambda x: bl.vjp(f, x)[1](x[0, 0])[0]:
        around = torch.compile(lambda x, g=transformed: 2 * g(x), backend="eager")
        assert_close(around(XS), 2 * expected)


class Encoding(collections.UserDict):
    scale = 1


class Unbuildable(dict):
    def __init__(self, first, second):
        super().__init__(first=first, second=second)


@pytest.mark.parametrize("cls", [Encoding, types.MappingProxyType])
def test_a_mapping_is_a_tree(cls):
    def f(example):
        assert type(example) is cls
        return cls({"y": example["x"].sin()})

    found = vmap(f)(cls({"x": XS}))
    assert type(found) is cls
    assert_close(found["y"], XS.sin())
    norms = bl.grad_norms(lambda w, example: w @ example["x"])(XS[0], cls({"x": XS}))
    assert_close(norms, XS.norm(dim=1))


def test_a_mapping_keeps_its_attributes():
    batch, mapped = Encoding(x=XS), vmap(lambda example: example["x"] * example.scale)
    compiled = bl.compile(mapped)
    for batch.scale in 2, 2, 3, torch.tensor(4.0), torch.tensor(5.0):
        assert_close(compiled(batch), XS * batch.scale)
    shared = Unbuildable(XS[0], 2)
    assert_close(vmap(lambda x, s: x * s["first"], (0, None))(XS, shared), XS * XS[0])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.slopes = vmap(grad(self.loss, 1), (None, 0))
        self.clipped = bl.clipped_grad(self.loss, 100.0)
        self.bounded = bl.clipped_grad(self.loss, torch.tensor(100.0))

    def loss(self, w, x):
        return self.scale * w @ x

    @vmap
    def doubled(x):
        return 2 * x


@vmap
def decorated(x):
    return x + 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_transformed_functions_go_with_a_copy_of_their_model(duplicate):
    model, w = Model(), torch.ones(2)
    model.clipped(w, XS)
    other = duplicate(model)
    other.scale.fill_(3)
    for own, scale in (model, 1), (other, 3):
        assert_close(own.slopes(w, XS), torch.full((2, 2), float(scale)))
        assert_close(own.clipped(w, XS)[0], scale * XS.sum(0))
        assert_close(own.bounded(w, XS)[0], scale * XS.sum(0))
    assert duplicate(decorated) is decorated
    assert duplicate(Model.doubled) is Model.doubled
    assert type(duplicate(bl.ragged(XS))) is bl.Ragged


def test_a_transformed_function_keeps_its_signature(tmp_path):
    assert inspect.signature(Model().slopes) == inspect.signature(Model().loss)
    (tmp_path / "user.py").write_text(
        "import batchlift\n"
        "def f(x: int) -> int: return x\n"
        "batchlift.compile(batchlift.vmap(batchlift.grad(f)))('text')\n"
    )
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = ["mypy", "--python-executable", sys.executable, "--follow-imports=silent", "user.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'user.py:3: error: Argument 1 to "__call__"' in said


def test_messages_name_the_user_s_types():
    with pytest.raises(bl.Error, match=r"args\[0\] is an object of the class numpy.ndarray"):
        vmap(torch.sin)(np.ones(2))
