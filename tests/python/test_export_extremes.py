"""Each op's samples, exported, give libtorch's results for extreme inputs too."""

import json
import re
import subprocess

import pytest
import torch
from folders import ROOT
from onnx_support import mismatches, run_each
from safetensors import safe_open

# The regimes of export_extremes.c in which libtorch's own result is an accident of its CPU kernel.
ACCIDENTS = {
    "_add_relu": {"nan"},  # NaN gives 0, but only in the elements after the last full vector
    "_euclidean_dist|_cdist_forward": {"shifted"},  # a difference of squares
    "_fused_adamw?_": {"nan", "infinite"},  # of the count of steps
    "grid_sampler": {"large"},  # reflected, nothing is left of the coordinate
    "_scaled_dot_product": {"nan", "infinite"},  # some rows with NaN give zeros
    "_scaled_dot_product.*backward": {"tails", "shifted", "large"},  # what is left where p is 1
    "soft_margin_loss_backward": {"infinite"},  # inf / inf, where the slope has a limit
}
if torch.__version__ < "2.16":  # the elements after the last full vector get another slope
    ACCIDENTS["(hardshrink|softshrink|hardtanh)_backward"] = {"nan"}
UNORDERED_TIES = {"topk", "kthvalue"}


def largest_finite(stack):
    """For each item of a stack, in a shape that broadcasts to it."""
    sizes = stack.double().abs().nan_to_num(0, 0).reshape(len(stack), -1)
    return torch.nn.functional.pad(sizes, (0, 1)).amax(1).view(-1, *[1] * (stack.ndim - 1))


def fault_of(op, model):
    """How a model differs on the trials saved beside it, or None."""
    with safe_open(model.with_suffix(".safetensors"), "pt") as file:
        saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        regimes = file.metadata()["regimes"].split()
    if not regimes:
        return None
    excused = {name for ops, names in ACCIDENTS.items() if re.match(ops, op) for name in names}
    inputs = {name: stack for name, stack in saved.items() if name.startswith("input")}
    outputs = run_each(model, inputs, len(regimes))
    for name in ["output.0"] if op in UNORDERED_TIES else outputs:
        got, expected = outputs[name], saved[name]
        precise = saved[name.replace("output", "precise")]
        wrong = mismatches(got, expected, precise, largest_finite(precise))
        wrong &= got.isfinite() | expected.isfinite()  # inf or NaN is up to the order of a sum
        for i in wrong.nonzero()[:, 0].unique():
            overflows = any(stack[i].isinf().any() for stack in inputs.values())
            if ("infinite" if overflows else regimes[i]) not in excused:
                return f"{name}, {regimes[i]}: {got[i][wrong[i]]} for {expected[i][wrong[i]]}"
    return None


def baseline(tracker):
    return json.loads((ROOT / f"coverage/baseline/{tracker}.json").read_text())["ops"]


@pytest.mark.parametrize(
    ("dtype", "count", "share"), [("float32", 99, 0.9), ("float16", 1, 0.8), ("int64", 1, 0.5)]
)
def test_samples_on_extreme_inputs(tmp_path, dtype, count, share):
    """Composite ops are left out: they are recorded as the others."""
    composites = {row["name"] for row in baseline("batching") if row["composite_ad"]}
    ops = {row["name"] for row in baseline("export") if row["exports"]} - composites
    if dtype == "int64":  # libtorch 2.16 truncates beta to 0, and dies dividing by it
        ops.remove("smooth_l1_loss_backward")
    subprocess.run(
        ["export-extremes", ROOT / "coverage/samples", tmp_path, dtype, str(count), *ops],
        check=True,
    )
    faults, reached = {}, set()
    for model in sorted(tmp_path.glob("*.onnx")):
        op = model.stem.split("-")[0]
        reached.add(op)
        if fault := fault_of(op, model):
            faults[model.stem] = fault
    assert faults == {}
    assert len(reached) >= share * len(ops)  # the rest draw, or libtorch lacks them in this dtype
