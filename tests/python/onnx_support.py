"""Runs exported models in ONNX Runtime."""

import math

import numpy
import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from safetensors import safe_open

TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def checked(path):
    """The model, once the checker and strict shape inference have passed it."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return model


def session_for(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(path, inputs):
    """The outputs by name. `inputs` may hold more than the model takes."""
    session = session_for(path)
    feed = {given.name: to_runtime(inputs[given.name]) for given in session.get_inputs()}
    outputs = session.run_with_ort_values(None, feed)
    return {
        output.name: to_torch(value)
        for output, value in zip(session.get_outputs(), outputs, strict=True)
    }


class Erf(OpRun):
    """The evaluator's own is in single precision."""

    def _run(self, x):
        return (numpy.vectorize(math.erf, otypes=[x.dtype])(x),)


def run_each(path, stacks, count):
    """The stacked outputs by name, for `count` inputs stacked along a first dim.

    Where ONNX Runtime has no kernel for a dtype, onnx's own evaluator runs the model.
    """
    try:
        session = session_for(path)
        names = [output.name for output in session.get_outputs()]
    except NoKernel:
        session = ReferenceEvaluator(str(path), new_ops=[Erf])
        names = session.output_names
    arrays = {name: stack.contiguous().numpy() for name, stack in stacks.items()}
    with numpy.errstate(all="ignore"):
        rows = [session.run(names, {n: x[i, ...] for n, x in arrays.items()}) for i in range(count)]
    return {n: torch.from_numpy(numpy.stack([row[k] for row in rows])) for k, n in enumerate(names)}


def run_anywhere(path, inputs):
    try:
        return run(path, inputs)
    except NoKernel:
        stacks = run_each(path, {name: x[None] for name, x in inputs.items()}, 1)
        return {name: stack[0] for name, stack in stacks.items()}


def to_runtime(tensor):
    tensor = tensor.detach().contiguous()
    if tensor.dtype != torch.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())
    bits = tensor.view(torch.uint16).numpy()
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def to_torch(value):
    if value.data_type() == "tensor(bfloat16)":
        return torch.from_dlpack(value._ortvalue.to_dlpack()).clone()
    return torch.from_numpy(value.numpy().copy())


def compare_with_saved(path):
    """Runs a model on the tensors saved beside it, which also hold what it should give."""
    with safe_open(path.with_suffix(".safetensors"), "pt") as file:
        saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        shapes_only = (file.metadata() or {}).get("compare") == "shapes"
    outputs = run(path, saved)
    assert {name for name in saved if name.startswith(("output", "grads"))} <= outputs.keys()
    tolerance = max(TOLERANCES.get(tensor.dtype, 5e-5) for tensor in saved.values())
    for name, got in outputs.items():
        expected = saved[name]
        if expected.dtype == torch.float64 and expected.ndim == 0:  # a number, of any kind
            got = got.double()
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
        if not shapes_only:
            limit = tolerance if got.is_floating_point() else 0
            torch.testing.assert_close(got, expected, rtol=limit, atol=limit, equal_nan=True)
    for name in saved.keys() - outputs.keys():
        if name.startswith("updated."):  # so the function has left it alone
            before = saved[name.removeprefix("updated.")]
            torch.testing.assert_close(saved[name], before, rtol=0, atol=0, equal_nan=True)


# In units of the dtype's epsilon. Half-precision results are rounded once.
ROUNDING = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 200, torch.float64: 200}


def mismatches(got, expected, precise, scale=0.0):
    """Where `got` is neither libtorch's result nor the one that it gives in double precision.

    A float may be as far off as libtorch's is, and by some roundings of itself or of `scale`.
    """
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if not got.is_floating_point():
        return got != expected
    info, rounded = torch.finfo(got.dtype), precise.to(got.dtype).double()
    rounding = ROUNDING[got.dtype] * info.eps
    got, expected, precise = got.double(), expected.double(), precise.double()
    slack = 2 * (expected - precise).abs().nan_to_num(0, 0) + rounding * scale + 4 * info.tiny
    right = torch.zeros_like(got, dtype=torch.bool)
    for wanted in expected, rounded:
        right |= (got == wanted) | (got.isnan() & wanted.isnan())
        right |= wanted.isfinite() & ((got - wanted).abs() <= rounding * wanted.abs() + slack)
    return ~right
