"""For interpreter.py: each row as StableHLO ops, with operands in each dtype that they take.

The interpreter ignores the total order of floats, so spec_values.py tests it for Compare and TopK.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np

BOOL, SIGNED, UNSIGNED = ["bool"], ["int8", "int32", "int64"], ["uint8", "uint32"]
FLOAT, COMPLEX = ["float32", "float64"], ["complex64", "complex128"]
INTEGER, INEXACT = SIGNED + UNSIGNED, FLOAT + COMPLEX
NUMBER = INTEGER + INEXACT
ANY = BOOL + NUMBER


class Step(NamedTuple):
    op: str
    attributes: str = ""
    regions: str = ""  # SCALAR stands for the first operand's type, with no dims
    results: int = 1
    uses: tuple = ()  # the positions of its operands; by default all


class Program(NamedTuple):
    row: str
    dtype: np.dtype
    operands: list
    steps: list
    exact: bool


def special(dtype):
    """Complex numbers stay finite and off the branch cuts, where the spec says nothing."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, -1, -2, -7, limits.bits - 1, limits.bits, limits.bits + 1]
        return np.array([*small, limits.min, limits.max]).astype(dtype)
    if dtype.kind == "c":
        return np.array([1 + 2j, 1 - 0.5j, -3 + 0.25j, -0.5 - 0.5j, 0.001 + 0.002j], dtype)
    sizes = np.array([0, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 7.25, 30, inf, nan], dtype)
    return np.concatenate([sizes, -sizes])


def region(op, arguments=2, attributes=""):
    result = "tensor<i1>" if op == "compare" else "SCALAR"
    parameters = ", ".join(f"%a{i}: SCALAR" for i in range(arguments))
    return (
        f'{{^bb0({parameters}): %r = "stablehlo.{op}"(%a0, %a1) {{{attributes}}}'
        f" : (SCALAR, SCALAR) -> {result}\n stablehlo.return %r : {result}}}"
    )


def direction(name, dialect="stablehlo"):
    return f"comparison_direction = #{dialect}<comparison_direction {name}>"


def lists(**values):
    return ", ".join(f"{name} = array<i64: {str(items)[1:-1]}>" for name, items in values.items())


# Row: (op, dtypes). The ops of EXACT round at most once, so their results must be equal.
EXACT = {
    "ceil",
    "floor",
    "negate",
    "sign",
    "round_nearest_afz",
    "round_nearest_even",
    "imag",
    "real",
    "add",
    "subtract",
    "multiply",
    "divide",
    "remainder",
    "maximum",
    "minimum",
    "next_after",
}
UNARY = {
    "CeilOp": ("ceil", FLOAT),
    "FloorOp": ("floor", FLOAT),
    "ClzOp": ("count_leading_zeros", INTEGER),
    "CosineOp": ("cosine", INEXACT),
    "SineOp": ("sine", INEXACT),
    "TanhOp": ("tanh", INEXACT),
    "ExpOp": ("exponential", INEXACT),
    "Expm1Op": ("exponential_minus_one", INEXACT),
    "LogOp": ("log", INEXACT),
    "Logp1Op": ("log_plus_one", INEXACT),
    "LogisticOp": ("logistic", INEXACT),
    "ImagOp": ("imag", INEXACT),
    "RealOp": ("real", INEXACT),
    "IsFiniteOp": ("is_finite", FLOAT),
    "NegateOp": ("negate", NUMBER),
    "NotOp": ("not", BOOL + INTEGER),
    "PopcntOp": ("popcnt", INTEGER),
    "RoundOp": ("round_nearest_afz", FLOAT),
    "RoundNearestEvenOp": ("round_nearest_even", FLOAT),
    "RsqrtOp": ("rsqrt", INEXACT),
    "SqrtOp": ("sqrt", INEXACT),
    "SignOp": ("sign", SIGNED + INEXACT),
}
CHLO_UNARY = {
    **{
        f"{op.title()}Op": (op, INEXACT)
        for op in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "conj", "cosh", "sinh", "tan")
    },
    **{
        f"{op.title().replace('_', '')}Op": (op, FLOAT)
        for op in (
            "digamma",
            "erf",
            "erf_inv",
            "erfc",
            "is_inf",
            "is_neg_inf",
            "is_pos_inf",
            "lgamma",
        )
    },
    "BesselI1eOp": ("bessel_i1e", FLOAT),
}
BINARY = {
    "AddOp": ("add", ANY),
    "MulOp": ("multiply", ANY),
    "SubtractOp": ("subtract", NUMBER),
    "DivOp": ("divide", NUMBER),
    "RemainderOp": ("remainder", NUMBER),
    "PowOp": ("power", NUMBER),
    "MaxOp": ("maximum", ANY),
    "MinOp": ("minimum", ANY),
    "Atan2Op": ("atan2", INEXACT),
    "AndOp": ("and", BOOL + INTEGER),
    "OrOp": ("or", BOOL + INTEGER),
    "XorOp": ("xor", BOOL + INTEGER),
    "ShiftLeftOp": ("shift_left", INTEGER),
    "ShiftRightLogicalOp": ("shift_right_logical", INTEGER),
    "ShiftRightArithmeticOp": ("shift_right_arithmetic", INTEGER),
}
CHLO_BINARY = {"NextAfterOp": "next_after", "PolygammaOp": "polygamma", "ZetaOp": "zeta"}


def off_poles(x):
    return x[(x > 0) | (x != np.floor(x))]


def pairs(dtype, op=""):
    x, y = special(dtype), special(dtype)
    if op in ("divide", "remainder") and dtype.kind in "iu":  # the rest is implementation-defined
        x, y = x[x != np.iinfo(dtype).min], y[y != 0]
    if op in ("polygamma", "zeta"):
        x, y = x[np.isfinite(x)], y[y != 0]
        y = y[~(y < 0)]  # CHLO's expansion has only seven digits there, so mpmath is the judge
    return np.meshgrid(x, y)


def elementwise(dtype):
    x, exact = special(dtype), EXACT if dtype.kind != "c" else ()
    for dialect, table in (("StableHLO", UNARY), ("CHLO", CHLO_UNARY)):
        for row, (op, dtypes) in table.items():
            if dtype in dtypes:
                operand = off_poles(x) if op == "digamma" else x
                yield f"{dialect}.{row}", [operand], [Step(f"{dialect.lower()}.{op}")], op in exact
    for row, (op, dtypes) in BINARY.items():
        if dtype in dtypes:
            yield f"StableHLO.{row}", pairs(dtype, op), [Step(f"stablehlo.{op}")], op in exact
            short = {"RemainderOp": "RemOp", "SubtractOp": "SubOp"}.get(row, row)
            yield (
                f"CHLO.Broadcast{short}",
                pairs(dtype, op),
                [Step(f"chlo.broadcast_{op}")],
                op in exact,
            )
    for row, op in CHLO_BINARY.items() if dtype in FLOAT else ():
        yield f"CHLO.{row}", pairs(dtype, op), [Step(f"chlo.{op}")], op in exact
        yield f"CHLO.Broadcast{row}", pairs(dtype, op), [Step(f"chlo.broadcast_{op}")], op in exact
    for row, op, dtypes in (("AbsOp", "abs", SIGNED + INEXACT), ("CbrtOp", "cbrt", INEXACT)):
        if dtype in dtypes:
            yield f"StableHLO.{row}", [x, x], [Step(f"stablehlo.{op}", uses=(0,))], False
    for row, op in (
        ("StableHLO.CompareOp", "stablehlo.compare"),
        ("CHLO.BroadcastCompareOp", "chlo.broadcast_compare"),
    ):
        dialect = op.partition(".")[0]
        steps = [
            Step(op, direction(name, dialect)) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
        ]
        yield row, pairs(dtype), steps, True
    yield "StableHLO.ClampOp", np.meshgrid(*[x[::2]] * 3), [Step("stablehlo.clamp")], True
    yield "StableHLO.ConvertOp", [x], [Step("stablehlo.convert")] * 2, True
    if dtype in FLOAT:
        yield "StableHLO.ComplexOp", pairs(dtype), [Step("stablehlo.complex")], True
        yield "CHLO.ComplexOp", pairs(dtype), [Step("chlo.broadcast_complex")], True
        bits = "exponent_bits = 6 : i32, mantissa_bits = 22 : i32"
        yield "StableHLO.ReducePrecisionOp", [x], [Step("stablehlo.reduce_precision", bits)], True


GATHER = (
    "dimension_numbers = #stablehlo.gather<offset_dims = [2, 3], collapsed_slice_dims = [0],"
    " start_index_map = [1, 0], index_vector_dim = 2>"
)
SCATTER = (
    "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [2, 3],"
    " inserted_window_dims = [0], scatter_dims_to_operand_dims = [1, 0], index_vector_dim = 2>"
)
CONVOLUTION = (
    lists(window_strides=[4, 4], lhs_dilation=[2, 2])
    + ", dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>,"
    " batch_group_count = 1 : i64, feature_group_count = 1 : i64"
)
DOT = (
    "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [0],"
    " rhs_batching_dimensions = [0],"
    " lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [1]>"
)


def structured(dtype, random):
    """Small whole numbers, so that there are ties and no rounding."""

    def draw(*shape):
        values = random.integers(-3, 4, (2, *shape))
        return np.array(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(
            dtype
        )

    def starts(*shape):
        return np.array(random.integers(-2, 6, shape), "int32")

    def step(op, attributes="", *bodies, results=1):
        return Step(
            f"stablehlo.{op}", attributes, f"({', '.join(bodies)})" if bodies else "", results
        )

    # How often an initial value is folded into a window is implementation-defined, so it is zero.
    zero, bodies = np.zeros((), dtype), [region(op) for op in ("add", "multiply", "maximum")]
    sizes, spread = np.array, lists(broadcast_dimensions=[2, 1])
    table = {
        "BroadcastInDimOp": ([draw(1, 3)], step("broadcast_in_dim", spread)),
        "ConcatenateOp": ([draw(3, 2), draw(1, 2)], step("concatenate", "dimension = 0 : i64")),
        "ConvolutionOp": ([draw(2, 5, 6, 2), draw(3, 2, 2, 3)], step("convolution", CONVOLUTION)),
        "DotGeneralOp": ([draw(2, 3, 4), draw(2, 4, 2)], step("dot_general", DOT)),
        "DynamicBroadcastInDimOp": (
            [draw(1, 3), sizes([4, 3, 5])],
            step("dynamic_broadcast_in_dim", spread),
        ),
        "DynamicConvOp": (
            [draw(1, 5, 6, 2), draw(3, 2, 2, 3), sizes([[3, -1], [-2, 2]])],
            step("dynamic_conv", CONVOLUTION),
        ),
        "DynamicGatherOp": (
            [draw(3, 4, 2), starts(4, 5, 2), sizes([1, 3, 1])],
            step("dynamic_gather", GATHER),
        ),
        "DynamicPadOp": (
            [draw(3, 4), draw(), sizes([-1, 2]), sizes([3, -2]), sizes([2, 0])],
            step("dynamic_pad"),
        ),
        "DynamicReshapeOp": ([draw(3, 4), sizes([2, 2, 3])], step("dynamic_reshape")),
        "DynamicSliceOp": (
            [draw(4, 5), starts(), starts()],
            step("dynamic_slice", lists(slice_sizes=[2, 2])),
        ),
        "DynamicUpdateSliceOp": (
            [draw(4, 5), draw(2, 3), starts(), starts()],
            step("dynamic_update_slice"),
        ),
        "GatherOp": (
            [draw(3, 4, 2), starts(4, 5, 2)],
            step("gather", f"{GATHER}, {lists(slice_sizes=[1, 2, 2])}"),
        ),
        "GetDimensionSizeOp": ([draw(2, 5)], step("get_dimension_size", "dimension = 1 : i64")),
        "MapOp": ([draw(2, 3), draw(2, 3)], step("map", lists(dimensions=[0, 1]), bodies[1])),
        "PadOp": (
            [draw(3, 2), draw()],
            step(
                "pad",
                lists(edge_padding_low=[0, 1], edge_padding_high=[2, 1], interior_padding=[1, 2]),
            ),
        ),
        "ReduceOp": (
            [draw(4, 3), draw()],
            *(step("reduce", lists(dimensions=[1]), body) for body in bodies),
        ),
        "ReduceWindowOp": (
            [draw(7, 2), zero],
            step(
                "reduce_window",
                lists(
                    window_dimensions=[2, 1],
                    window_strides=[4, 1],
                    base_dilations=[2, 1],
                    window_dilations=[3, 1],
                )
                + ", padding = dense<[[2, 1], [0, 0]]> : tensor<2x2xi64>",
                bodies[0],
            ),
        ),
        "ReshapeOp": ([draw(2, 3)], step("reshape")),
        "ReverseOp": ([draw(2, 3)], step("reverse", lists(dimensions=[1]))),
        "ScatterOp": (
            [draw(3, 4, 2), starts(4, 5, 2), draw(4, 5, 2, 2)],
            *(step("scatter", SCATTER, body) for body in bodies),
        ),
        "SelectOp": ([starts(6) > 1, draw(6), draw(6)], step("select")),
        "SelectAndScatterOp": (
            [draw(8, 3), draw(4, 3), zero],
            step(
                "select_and_scatter",
                lists(window_dimensions=[3, 1], window_strides=[2, 1])
                + ", padding = dense<[[0, 1], [0, 0]]> : tensor<2x2xi64>",
                region("compare", attributes=direction("GE")),
                bodies[0],
            ),
        ),
        "SliceOp": (
            [draw(4, 5)],
            step("slice", lists(start_indices=[1, 2], limit_indices=[3, 4], strides=[1, 1])),
        ),
        "SortOp": (
            [draw(40, 2), draw(40, 2)],
            step(
                "sort",
                "dimension = 0 : i64, is_stable = true",
                region("compare", 4, direction("GT")),
                results=2,
            ),
        ),
        "TransposeOp": ([draw(2, 3, 4)], step("transpose", lists(permutation=[2, 1, 0]))),
    }
    for row, (operands, *steps) in table.items():
        yield f"StableHLO.{row}", operands, steps, False
    yield "CHLO.TopKOp", [draw(3, 40)], [Step("chlo.top_k", "k = 2 : i64", results=2)], True


def programs():
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, ANY):
        for row, operands, steps, exact in (*elementwise(dtype), *structured(dtype, random)):
            yield Program(row, dtype, operands, steps, exact)
