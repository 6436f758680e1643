"""What the C headers' macros accept, and what they cost."""

import os
import subprocess

import pytest
from folders import BUILD, ROOT

PRELUDE = "#include <batchlift/batchlift.h>\nint (max)(int);"  # a test makes max a macro too
INCLUDES = [f"-I{ROOT}/runtime/include", f"-I{BUILD}/runtime/include"]


def compiled(expression, *flags):
    source = f"{PRELUDE}\nbl_value f(bl_value x) {{ return {expression}; }}"
    command = [os.environ.get("CC", "cc"), "-std=c11", *INCLUDES, *flags, "-xc", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


def nested(depth):
    calls = ["bl_relu({})", "bl_add(x, {}, 2)", "BL_CALL(x, 1, BL_TUPLE({}))"]
    expression = "x"
    for level in range(depth):
        expression = calls[level % 3].format(expression)
    return expression


def test_nested_calls_expand_to_text_of_linear_size():
    short, longer, longest = (len(compiled(nested(n), "-E", "-P").stdout) for n in (6, 12, 18))
    assert 0 < longest - longer < 1.1 * (longer - short)
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]
    assert compiled(nested(60), *flags).stderr == ""


def test_an_argument_may_be_any_expression():
    flags = "-Dmax(a,b)=a", "-fsyntax-only", "-Wall", "-Wpedantic"
    for argument in [
        "bl_relu(x).bits",
        "bl_relu(x).bits ? 1.0 : 2.0",
        "(bl_relu(x))",
        "((void)0, (void)0, 2.0)",
        "((double[]){1, 2, 3}[1])",
        "(double)1 + (2)",
        "(max)(max(1, 2))",
        "((struct { int max; }){1}).max",
    ]:
        assert compiled(f"bl_mul(x, {argument})", *flags).stderr == "", argument


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("bl_relu(x, 1)", "bl_relu_out(x, x)"),
        ('bl_add(x, "1")', "bl_add(x, 1)"),
        ("bl_scan(x, x, x, .steps = 8)", "bl_scan(x, x, x, .steps = bl_int(8))"),
        ("bl_scan(x, x, x, .reverse = 1, .steps = x, .length = 0)", "bl_scan(x, x, x)"),
    ],
)
def test_a_call_that_cannot_be_meant_does_not_compile(wrong, right):
    assert compiled(wrong, "-fsyntax-only").returncode != 0
    assert compiled(right, "-fsyntax-only").stderr == ""


def test_the_tool_shows_a_signature():
    command = ["batchlift-coverage", "--signature", "torch.linalg.det"]
    assert subprocess.check_output(command, text=True).startswith(
        "linalg_det(Tensor A) -> Tensor\n"
    )
