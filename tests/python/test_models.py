"""bl_load_model on what torch.export and torch.jit write, against the modules themselves."""

import collections
import copy
import dataclasses
import json
import math
import random
import subprocess
import zipfile

import batchlift
import onnxruntime
import pytest
import torch
from archives import WRITES_PICKLES, edited, entries_of, save, write_entries
from c_api import CError, load_model
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:The tensor attributes", "ignore:No complete tensor"
)

PROGRAM = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"


class Forward(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, y=None, z=None):
        return self.function(self, *(arg for arg in (x, y, z) if arg is not None))


def export(folder, module, *args, decompose=False, **options):
    program = torch.export.export(module, args, **options)
    return save(program.run_decompositions() if decompose else program, folder / "model.pt2")


def refusal(path, *args):
    with pytest.raises(CError) as caught:
        f, parameters = load_model(path)
        f(parameters, *args)
    return str(caught.value)


def assert_gradients_match(module, f, parameters, xs, run=lambda module, x: module(x)):
    def loss(parameters, x):
        return f(parameters, x).square().sum()

    found = batchlift.vmap(batchlift.grad(loss), (None, 0))(parameters, xs)
    named = dict(module.named_parameters())
    assert sorted(found) == sorted(named)
    for i, x in enumerate(xs):
        expected = torch.autograd.grad(
            run(module, x).square().sum(), list(named.values()), materialize_grads=True
        )
        assert_close([found[name][i] for name in named], list(expected))


@pytest.fixture(scope="module")
def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


@pytest.fixture(scope="module")
def mlp_path(mlp, tmp_path_factory):
    shapes = ({0: Dim("batch", max=50)},)
    return export(tmp_path_factory.mktemp("mlp"), mlp, torch.ones(4, 3), dynamic_shapes=shapes)


@pytest.mark.filterwarnings("error:clipped_grad")
@pytest.mark.parametrize("is_script", [False, True])
def test_every_transform_applies(is_script, mlp, mlp_path, tmp_path):
    if is_script:
        trace(mlp, torch.ones(3)).save(mlp_path := tmp_path / "traced.pt")
    f, parameters = load_model(mlp_path)
    assert_close(parameters, {name: p.detach() for name, p in mlp.named_parameters()})
    assert not any(p.requires_grad for p in parameters.values())
    xs = torch.randn(7, 3)
    assert_close(f(parameters, xs), mlp(xs))
    assert_gradients_match(mlp, f, parameters, xs)
    for name in ("jacfwd", "jacrev", "hessian"):
        each = batchlift.vmap(getattr(batchlift, name)(f, 1), (None, 0))
        expected = torch.func.vmap(getattr(torch.func, name)(mlp))(xs)
        compiled = batchlift.compile(each)
        for _ in range(2):
            assert_close(compiled(parameters, xs), expected)
        assert "eagerly" not in compiled.plan(parameters, xs)

    def loss(parameters, x):
        return f(parameters, x).sum()

    gradients = batchlift.vmap(batchlift.grad(loss), (None, 0))(parameters, xs)
    norms = sum(g.flatten(1).square().sum(1) for g in gradients.values()).sqrt()
    assert_close(batchlift.clipped_grad(loss, 1.0)(parameters, xs)[1], norms)

    path = tmp_path / "jacobian.onnx"
    batchlift.export_onnx(path, batchlift.jacrev(lambda x: f(parameters, x)), (xs[0],))
    (found,) = onnxruntime.InferenceSession(path).run(None, {"input0": xs[0].numpy()})
    assert_close(torch.tensor(found), torch.func.jacrev(mlp)(xs[0]))


def test_a_wrong_input_names_what_was_expected(mlp_path):
    f, parameters = load_model(mlp_path)
    x = torch.ones(2, 3)
    for args, message in [
        ((parameters, x.double()), r"`input` is float64\[2, 3\], but .* float32\[s\d+, 3\]"),
        ((parameters, torch.ones(4)), r"is float32\[4\], but the model takes float32\[s\d+, 3\]"),
        ((parameters, torch.ones(2, 2, 3)), r"is float32\[2, 2, 3\], but"),
        ((parameters, torch.ones(51, 3)), r"where s\d+ is at most 50"),
        ((parameters, "x"), "but the model takes float32"),
        ((parameters, (x,)), r"the model's inputs\[0\]"),
        ((x,), "takes its parameters and 1 input, not"),
        (({}, x), "the parameters is"),
        ((parameters | {"2.bias": x}, x), r"`2.bias` is float32\[2, 3\], but .* float32\[2\]"),
    ]:
        with pytest.raises(CError, match=message):
            f(*args)


@pytest.mark.parametrize("batch", [1, 3])
def test_one_example_needs_no_batch_dim(batch, tmp_path):
    def run(self, x, state, scale):
        y, (h, _) = self.lstm(x, (state, state))
        return y * scale, h, scale * 2

    module = Forward(run, lstm=nn.LSTM(2, 4, 2, batch_first=True))
    if batch > 1:  # torch 2.8 records a wrong shape for the state of a dynamic batch
        module.function = lambda _, x, state, scale: (x * scale, state + x[:, 0, :1], scale * 2)
    size = Dim("batch")
    shapes = ({0: size}, {1: size}, None) if batch > 1 else None
    x, state, scale = torch.randn(batch, 5, 2), torch.randn(2, batch, 4), torch.tensor(0.5)
    f, parameters = load_model(export(tmp_path, module, x, state, scale, dynamic_shapes=shapes))
    y, h, doubled = module(x[:1], state[:, :1], scale)
    assert_close(f(parameters, x[:1], state[:, :1], scale), (y, h, doubled))
    if batch > 1:
        assert_close(f(parameters, x[0], state[:, 0], 0.5), (y[0], h[:, 0], doubled))
    else:  # only a dim 0 of size 1 is known to be the batch
        assert_close(f(parameters, x[0], state, 0.5), (y[0], h, doubled))


def test_each_input_may_have_a_batch_size_of_its_own(tmp_path):
    module = Forward(lambda _, x, y: (x * 2, y.sum(1), x.sum(0)))
    x, y, shapes = torch.randn(4, 3), torch.randn(5, 2), ({0: Dim.AUTO}, {0: Dim.AUTO})
    f, parameters = load_model(export(tmp_path, module, x, y, dynamic_shapes=shapes))
    assert_close(f(parameters, x[0], y[0]), (x[0] * 2, y[0].sum(), x[0]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        both = torch.randn(2, 3, 4)
        self.left, self.right = nn.Parameter(both[0, :, ::2].T), nn.Parameter(both[1, :, 1])
        self.nothing, self.nothing_else = nn.Parameter(torch.ones(0)), nn.Parameter(torch.ones(0))
        self.norm = nn.BatchNorm1d(3).eval()
        self.norm.running_mean.normal_()
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)
        self.constant = torch.randn(3).half()

    def forward(self, x):
        x = self.norm(self.second(self.first(x).tanh())) * self.constant + self.right
        x = x.masked_fill(self.mask, -math.inf).exp() * torch.tensor([1.0, 2.0, 3.0])
        return x @ self.left.T + self.nothing.sum() + self.nothing_else.sum()


# In strict mode, torch 2.8 forgets a tied weight's first name.
@pytest.mark.parametrize("options", [{}, {"decompose": True}, {"strict": not WRITES_PICKLES}])
def test_parameters_buffers_constants_and_ties(options, tmp_path):
    module, xs = Tied(), torch.randn(3, 3)
    f, parameters = load_model(export(tmp_path, module, xs[:1], **options))
    assert_close(f(parameters, xs[0]), module(xs[:1])[0])
    assert_gradients_match(module, f, parameters, xs, lambda module, x: module(x[None]))


Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_models.Pair")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    rest: tuple
    absent: None = None


torch.export.register_dataclass(Result, serialized_type_name="test_models.Result")


def test_trees_constants_and_keywords(tmp_path):
    class Trees(nn.Module):
        def forward(self, table, pair, mode, *more, factor, **others):
            total = table["a"][1] + table[7] + pair.right.sum() + more[0] + others["last"].sum()
            if pair.right.shape[0] > 2 * others["last"].shape[0] and mode == "on":
                total = total * factor
            return Result(total, ([pair.left], None, pair.right.shape[0] * 2, "text"))

    x = torch.randn(2)
    args = ({"a": [x, x + 1], 7: x + 2}, Pair(x + 3, torch.randn(7)), "on", x + 4)
    keywords = {"factor": 2.0, "last": torch.randn(3)}
    shapes = torch.export.ShapesCollection()
    shapes[args[1].right] = shapes[keywords["last"]] = {0: Dim.AUTO}
    shapes = None if WRITES_PICKLES else shapes  # torch 2.8 has no guards, and fails on *more
    path = export(tmp_path, Trees(), *args, kwargs=keywords, dynamic_shapes=shapes)
    f, parameters = load_model(path)
    found = f(parameters, {7: x + 2, "a": [x, x + 1]}, *args[1:], 2, keywords["last"])
    assert list(found) == ["total", "rest"]
    assert_close(found["total"], Trees()(*args, **keywords).total)
    assert_close(found["rest"][0], (x + 3,))
    assert found["rest"][1:] == (None, 14, "text")
    assert 'takes "on", which it was exported with' in refusal(path, *args[:2], "off", x, 2.0, x)
    if not WRITES_PICKLES:
        assert "exported for inputs with L[" in refusal(path, *args, 2.0, torch.ones(4))


def test_sizes_that_follow_from_others(tmp_path):
    def run(_, x, y, z):
        n = y.shape[0]
        return x[1::2] + y[::2] + z.new_ones(n // 2) * (n % 3) / z.shape[0] ** 0.5

    half = Dim("half", min=3, max=9)
    shapes = ({0: 2 * half + 1}, {0: 2 * half}, {0: Dim("other")})
    args = torch.ones(9), torch.ones(8), torch.ones(5)
    path = export(tmp_path, Forward(run), *args, dynamic_shapes=shapes)
    f, parameters = load_model(path)
    for n in 3, 9:
        args = torch.randn(2 * n + 1), torch.randn(2 * n), torch.randn(n + 4)
        assert_close(f(parameters, *args), run(None, *args))
    for sizes, message in [
        ((5, 4, 2), "is at least 3"),
        ((21, 20, 2), "is at most 9"),
        ((8, 8, 2), "`x` is float32[8], but the model takes float32[2*s"),
        ((9, 10, 2), ", which is 8 here"),
    ]:
        assert message in refusal(path, *map(torch.ones, sizes))


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(["L['input'].size()[0]", "L['input'].size()[1]", "2", "7", "-5", "0.5"])
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    sign = rng.choice(["+", "-", "*", "//", "%", "/"])
    forms = [f"{a} {sign} {b}", f"({a}) {sign} ({b})", f"-{a}", f"({a})**2", f"abs({a})"]
    forms += [f"max({a}, {b})", f"min({a}, {b}, {c})", f"math.floor({a})", f"math.ceil({a})"]
    forms += [f"round({a})", f"({a} if {b} < {c} else {b})", f"(int({a}) >> 1 | 8 & int({b}) << 2)"]
    forms += [f"({a} > 0 and {b} <= {c} or not {a} != {b})"]
    return rng.choice(forms)


def test_guards_are_computed_as_python_does(mlp_path):
    rng, x, guards = random.Random(0), torch.ones(11, 3), []
    while len(guards) < 400:
        source = random_expression(rng, 4)
        try:
            guards.append(f"({source}) == {eval(source, {'L': {'input': x}, 'math': math})}")
        except ZeroDivisionError:
            continue

    def with_guards(guards):
        return edited(mlp_path, PROGRAM, lambda program: program.update(guards_code=guards))

    f, parameters = load_model(with_guards([*guards, "1 < 2 or 1 // 0"]))
    f(parameters, x)
    assert "exported for inputs with 1 == 2" in refusal(with_guards([*guards, "1 == 2"]), x)
    assert "does not fit in 64 bits" in refusal(with_guards(["3**50 > 0"]), x)
    assert "divides by zero" in refusal(with_guards(["1 % 0 > 0"]), x)
    assert "nests more than 64 deep" in refusal(with_guards(["(" * 5000]), x)


def test_control_flow_differs_between_examples(tmp_path):
    def run(self, x):
        x = torch.cond(x.sum() > 0, lambda x: (x.sum() * self.w).sqrt(), lambda x: x * self.w, (x,))
        step = lambda i, x: (i + 1, x * self.w + 0.5)  # noqa: E731
        count, x = while_loop(lambda _, x: x.sum() < 9, step, (torch.tensor(0), x.abs()))
        with torch.no_grad():
            scale = x.norm()
        return x / scale * count

    module = Forward(run, w=nn.Parameter(torch.rand(3) + 1))

    def in_python(self, x):
        x, count = ((x.sum() * self.w).sqrt() if x.sum() > 0 else x * self.w).abs(), 0
        while x.sum() < 9:
            x, count = x * self.w + 0.5, count + 1
        return x / x.norm().detach() * count * x.new_tensor([1, 2, 3])

    xs = torch.randn(6, 3)
    f, parameters = load_model(export(tmp_path, module, xs[0]))

    def weighted(parameters, x):
        return f(parameters, x) * x.new_tensor([1, 2, 3])

    assert_close(weighted(parameters, xs[1]), in_python(module, xs[1]))
    assert_gradients_match(module, weighted, parameters, xs, in_python)


def test_scan_map_and_a_branch_on_a_size(tmp_path):
    def run(_, xs, w, z):
        last, ys = scan(lambda carry, x: (carry * w + x, carry.sin()), torch.zeros(3), xs)
        ys = map_over(lambda y, w: y * w, ys, w)
        return torch.cond(z.shape[0] > 4, torch.cos, torch.exp, (last,)) + ys.sum(0)

    def in_python(xs, w, z):
        carry = total = torch.zeros(3)
        for x in xs:
            carry, total = carry * w + x, total + carry.sin() * w
        return (carry.cos() if len(z) > 4 else carry.exp()) + total

    xs, w, shapes = torch.randn(4, 3), torch.rand(3), (None, None, {0: Dim("length")})
    path = export(tmp_path, Forward(run), xs, w, torch.ones(7), dynamic_shapes=shapes)
    f, parameters = load_model(path)
    for z in torch.ones(3), torch.ones(6):
        assert_close(f(parameters, xs, w, z), in_python(xs, w, z))
        expected = torch.func.jacrev(in_python, 1)(xs, w, z)
        assert_close(batchlift.jacrev(f, 2)(parameters, xs, w, z), expected)


def test_autocast_holds_in_its_region_only(tmp_path):
    def run(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            low = self.layer(x)
        return self.layer(x) - low

    module, xs = Forward(run, layer=nn.Linear(3, 3)), torch.randn(4, 3)
    f, parameters = load_model(export(tmp_path, module, xs[0]))
    assert module(xs[0]).abs().max() > 0
    assert_close(f(parameters, xs[0]), module(xs[0]), rtol=0, atol=0)
    assert not torch.is_autocast_enabled("cpu")
    compiled = batchlift.compile(batchlift.vmap(f, (None, 0)))
    for _ in range(2):
        assert_close(compiled(parameters, xs), module(xs), rtol=0, atol=1e-6)


def test_shapes_that_depend_on_values(tmp_path):
    def run(_, x):
        count = (x > 0).sum().item()
        torch._check(count >= 1)
        return x[x > 0].square().sum() + torch.ones(count).sum()

    xs = torch.randn(6, 4)
    xs[:, 0] = 1
    path = export(tmp_path, Forward(run), xs[0])
    f, parameters = load_model(path)
    found = batchlift.vmap(f, (None, 0), fallback="allow")(parameters, xs)
    assert_close(found, torch.stack([run(None, x) for x in xs]))
    assert "Runtime assertion failed" in refusal(path, -torch.ones(4))


@pytest.mark.parametrize("decompose", [False, True])
def test_writes_reach_buffers_and_inputs_of_any_layout(decompose, tmp_path):
    def run(self, x):
        x.mul_(2)
        return self.norm(x).view(-1) + x.view(-1) + self.norm.running_mean.sum()

    module = Forward(run, norm=nn.BatchNorm1d(3))
    path = export(tmp_path, copy.deepcopy(module), torch.ones(4, 3), decompose=decompose)
    f, parameters = load_model(path)
    for call in f, f, (compiled := batchlift.compile(f)), compiled, compiled:
        given = torch.randn(3, 4).T
        own = given.contiguous()
        assert_close(call(parameters, given), module(own))
        assert_close(given, own)
    assert "eagerly" not in compiled.plan(parameters, given)


def test_a_decomposed_model_keeps_its_checks_and_derivatives(tmp_path):
    def run(self, x):
        y = torch.zeros(3, 3)
        y[:2] = torch.linalg.inv(x * self.w)[1:]
        return y

    module, xs = Forward(run, w=nn.Parameter(torch.rand(3) + 1)), torch.rand(4, 3, 3) + torch.eye(3)
    path = export(tmp_path, module, xs[0], decompose=True)
    f, parameters = load_model(path)
    assert_gradients_match(module, f, parameters, xs)
    assert_close(batchlift.jacfwd(f, 1)(parameters, xs[0]), torch.func.jacrev(module)(xs[0]))
    if b"_linalg_check_errors" in entries_of(path)[PROGRAM]:  # older versions leave it out
        assert "singular" in refusal(path, torch.zeros(3, 3))


def test_an_input_gets_the_layout_that_was_traced(tmp_path):
    module = Forward(lambda _, x: x.permute(0, 2, 3, 1).view(-1))
    x = torch.randn(2, 3, 4, 5)
    path = export(tmp_path, module, x.to(memory_format=torch.channels_last))
    f, parameters = load_model(path)
    assert_close(f(parameters, x), x.permute(0, 2, 3, 1).flatten())


def test_a_constant_may_be_complex(tmp_path):
    def edit(program):
        number = {"as_complex": {"real": 1.0, "imag": -2.0}}
        program["graph_module"]["graph"]["nodes"][0]["inputs"][1]["arg"] = number

    x = torch.randn(3, dtype=torch.complex64)
    path = export(tmp_path, Forward(lambda _, x: x * 2), x)
    f, parameters = load_model(edited(path, PROGRAM, edit))
    assert_close(f(parameters, x), x * (1 - 2j))


def test_a_model_from_a_gpu_loads_on_the_cpu(tmp_path):
    module = Forward(lambda self, x: self.w * x + torch.ones(3), w=nn.Parameter(torch.randn(3)))
    entries = entries_of(export(tmp_path, module, torch.ones(3)))
    on_cpu, on_gpu = b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0'
    assert on_cpu in entries[PROGRAM]
    moved = {name: content.replace(on_cpu, on_gpu) for name, content in entries.items()}
    path = write_entries(tmp_path / "gpu.pt2", moved, compression=zipfile.ZIP_DEFLATED)
    f, parameters = load_model(path)
    assert_close(f(parameters, torch.ones(3)), module(torch.ones(3)))


def test_one_error_lists_all_that_is_lacking(mlp_path):
    def edit(program):
        nodes = program["graph_module"]["graph"]["nodes"]
        for target in (
            "torch.ops.mylib.fused.default",
            "torch.ops.aten.from_the_future.Tensor",
            "torch.ops.aten.from_the_future.Tensor",
            "torch.ops.aten.from_file.default",
            "torch.ops.higher_order.flex_attention",
            "os.system",
        ):
            nodes.append({"target": target, "inputs": [], "outputs": []})
        nodes[0]["inputs"].append({"name": "novel", "arg": {"as_int": 1}})
        nodes[1]["inputs"][0]["arg"] = {"as_hologram": 1}
        program["guards_code"] = ["open('x')"]

    lines = refusal(edited(mlp_path, PROGRAM, edit)).splitlines()
    assert [line.strip() for line in lines[1:]] == [
        "the argument `novel` of linear",
        "arguments of the kind as_hologram",
        "the op mylib::fused.default",
        "the op from_the_future.Tensor",
        "the op from_file, which is refused since it touches files",
        "torch.ops.higher_order.flex_attention",
        "os.system",
        "the guard open('x') (there is no function open)",
    ]


def test_damage_and_other_versions_are_refused(mlp_path, tmp_path):
    def weight(**changes):
        return lambda index: index["config"]["0.weight"].update(changes)

    def meta(**changes):
        return lambda index: index["config"]["0.weight"]["tensor_meta"].update(changes)

    def nest(program):
        graph = program["graph_module"]["graph"]
        for _ in range(40):
            inputs = [{"name": "", "arg": {"as_graph": {"graph": graph}}}]
            node = {"target": "torch.ops.higher_order.cond", "inputs": inputs, "outputs": []}
            graph = {"inputs": [], "outputs": [], "nodes": [node]}
        program["graph_module"]["graph"] = graph

    for entry, edit, message in [
        (PROGRAM, lambda p: p.update(schema_version={"major": 9, "minor": 1}), "version 9.1"),
        (PROGRAM, nest, "nest more than 32 deep"),
        (WEIGHTS, weight(use_pickle=True), "the pickled tensor 0.weight"),
        (WEIGHTS, weight(path_name="../../../etc/passwd"), "has no entry"),
        (WEIGHTS, meta(storage_offset={"as_int": 1}), "reaches past its 60 bytes"),
        (WEIGHTS, meta(strides=[{"as_int": 2**62}] * 2), "reaches past"),
        (WEIGHTS, meta(strides=[{"as_int": -1}] * 2), "bad sizes, strides or offset"),
        (WEIGHTS, meta(dtype=12), "neither 0 nor 1"),
        (WEIGHTS, meta(dtype=4), "not what the graph takes"),
        (WEIGHTS, meta(layout=1), "not dense"),
    ]:
        assert message in refusal(edited(mlp_path, entry, edit))

    path, whole, entries = tmp_path / "other.pt2", mlp_path.read_bytes(), entries_of(mlp_path)
    weights = load_model(mlp_path)[1]["0.weight"].numpy().tobytes()
    for content, message in [
        (whole.replace(weights, weights[::-1]), "is damaged: CRC error"),
        (whole[: len(whole) // 2], "truncated"),
        (b"", "no zip file"),
    ]:
        path.write_bytes(content)
        assert message in refusal(path)
    write_entries(path, entries | {"byteorder": "big"})
    assert 'its byteorder is "big"' in refusal(path)
    write_entries(path, {"archive_format": "pt2", "data/aotinductor/model/a.so": ""})
    assert "AOTInductor" in refusal(path)
    torch.save({"w": torch.ones(1)}, path)
    assert "torch.save wrote it" in refusal(path)
    assert "not a regular file" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "missing")


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(
        self,
        x: torch.Tensor,
        more: list[torch.Tensor] | None = None,
        table: dict[str, tuple[float, int]] | None = None,
    ):
        y = self.first(x)
        y = self.second(y.tanh()) if y.sum() > 0 else y
        if more is not None and table is not None:
            return {"y": [y + more[1] * table["a"][0] + table["a"][1]]}
        return {"y": [y]}


def test_torchscript_is_told_by_its_contents(tmp_path):
    module, path, xs = Scripted(), tmp_path / "script.pt2", torch.randn(8, 3)
    script(module).save(path)
    f, parameters = load_model(path)
    found = f(parameters, xs[0], [xs[1], xs[2]], {"a": (2, 3)})
    assert_close(found["y"][0], module(xs[0], [xs[1], xs[2]], {"a": (2.0, 3)})["y"][0])
    assert not found["y"][0].requires_grad

    def first(parameters, x):
        return f(parameters, x)["y"][0]

    assert_gradients_match(module, first, parameters, xs, lambda module, x: module(x)["y"][0])
    expected = torch.stack([torch.func.jacfwd(lambda x: module(x)["y"][0])(x) for x in xs])
    for _ in range(3):
        assert_close(
            batchlift.vmap(batchlift.jacfwd(first, 1), (None, 0))(parameters, xs), expected
        )
    assert "expected Tensor, not int" in refusal(path, xs[0], [1, 2])
    assert "missing value for argument 'x'" in refusal(path)
    with pytest.raises(CError, match="it is TorchScript, which is code"):
        load_model(path, "load_exported_model")

    frozen = freeze(trace(module.first.eval(), xs))
    frozen.save(path)
    f, parameters = load_model(path)
    assert parameters == {}
    assert_close(batchlift.jacrev(f, 1)({}, xs[0]), module.first.weight)


def test_the_coverage_tool_reports_on_a_model_s_ops(mlp_path):
    def add_nested(program):
        node = {"target": "torch.ops.aten.cumsum.default", "inputs": [], "outputs": []}
        inputs = [{"name": "", "arg": {"as_graph": {"graph": {"nodes": [node]}}}}]
        nodes = program["graph_module"]["graph"]["nodes"]
        nodes.append({"target": "torch.ops.higher_order.cond", "inputs": inputs})
        nodes.append({"target": "torch.ops.mylib.fused.default"})

    path = edited(mlp_path, PROGRAM, add_nested)
    command = ["batchlift-coverage", "--ops", path, "--format", "json", "--no-derivatives"]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ops"]
    assert [row["name"] for row in rows] == ["linear", "tanh", "cumsum", "mylib::fused.default"]
