"""Operands for each row of the derivative tracker, with the results that its op must give.

A result of None is not compared, and neither are results past the last one given.
"""

from math import inf, nan, pi
from typing import NamedTuple

import mpmath
import numpy as np


class Example(NamedTuple):
    row: str
    operands: list
    results: list
    tolerance: float


def arrays(dtype):
    return lambda *values: [np.array(value, dtype) for value in values]


f32, f64, c64, c128 = map(arrays, ("float32", "float64", "complex64", "complex128"))
i8, u8, i32, u32, i64 = map(arrays, ("int8", "uint8", "int32", "uint32", "int64"))
bools = arrays("bool")
EXAMPLES = []


def stable(name, operands, results, tolerance=0.0):
    EXAMPLES.append(Example(f"StableHLO.{name}", operands, results, tolerance))


def chlo(name, operands, results, tolerance=0.0):
    EXAMPLES.append(Example(f"CHLO.{name}", operands, results, tolerance))


def both(name, operands, results, tolerance=0.0):
    """CHLO's broadcasting op gives the same, here with one more dim on the first operand."""
    stable(name, operands, results, tolerance)
    short = {"RemainderOp": "RemOp", "SubtractOp": "SubOp"}.get(name, name)
    doubled = [np.stack([result, result]) for result in results]
    chlo(f"Broadcast{short}", [np.stack([operands[0]] * 2), *operands[1:]], doubled, tolerance)


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


# The examples of the StableHLO spec, whose rounded results have about seven digits ----------------

NEAR = 1e-6
A, B, C = [[1, 2], [3, 4]], [[5, 6], [7, 8]], [[9, 10], [11, 12]]
stable("AbsOp", i32([-2, 0, 2]) + c64(3 - 4j), i32([2, 0, 2]) + f32(5))
both("AddOp", i32(A, B), i32([[6, 8], [10, 12]]))
stable("AllGatherOp", i64([A, B]), i64([[[1, 2, 5, 6], [3, 4, 7, 8]]] * 2))
stable("AllReduceOp", i64(counting(2, 4)), i64([[6, 8, 10, 12]] * 2, [[5, 6, 7, 8]] * 2))
stable(
    "AllToAllOp",
    i64(counting(2, 2, 4)),
    i64([[[1, 2], [5, 6], [9, 10], [13, 14]], [[3, 4], [7, 8], [11, 12], [15, 16]]]),
)
both("AndOp", i32(A, B), i32([[1, 2], [3, 0]]))
both("Atan2Op", f64([0, 1, -1], [0, 0, 0]), f64([0, pi / 2, -pi / 2]), NEAR)

# The spec's operand is [2, 2, 2], and its epsilon 0.
FEATURES, NORMALISED = [[1, 2], [3, 4], [3, 4], [1, 2]], [[0, 0], [2, 2], [2, 2], [0, 0]]
ONES, MEAN = [1, 1], [2, 3]
stable(
    "BatchNormGradOp",
    f64(FEATURES, ONES, MEAN, ONES, np.full((4, 2), 0.1)),
    f64(np.zeros((4, 2)), [0, 0], [0.4, 0.4]),
    1e-5,
)
stable("BatchNormInferenceOp", f64(FEATURES, ONES, ONES, MEAN, ONES), f64(NORMALISED), 1e-5)
stable("BatchNormTrainingOp", f64(FEATURES, ONES, ONES), f64(NORMALISED, MEAN, ONES), 1e-5)

stable(
    "BitcastConvertOp",
    [np.array(0x0123456789ABCDEF).view("float64")],
    [np.array([0xCDEF, 0x89AB, 0x4567, 0x0123], "uint16").view("float16")],
)
BROADCAST = [[[1, 1], [2, 2], [3, 3]]] * 2
stable("BroadcastInDimOp", i32([[1, 2, 3]]), i32(BROADCAST))
stable(
    "CbrtOp",
    f64([0, 1, 8, 27]) + c128([-8, 2 + 11j]),
    f64([0, 1, 2, 3]) + c128([1 + 3**0.5 * 1j, 2 + 1j]),
    NEAR,
)
FRACTIONS = [-0.8166, -0.2530, 0.2530, 0.8166, 2.0]
stable("CeilOp", f32(FRACTIONS), f32([-0.0, -0.0, 1, 1, 2]))
LOWER = np.array([[1, 0, 0], [2, 4, 0], [3, 5, 6]])
stable("CholeskyOp", f32([[1, 2, 3], [2, 20, 26], [3, 26, 70]]), f32(LOWER), NEAR)
stable("ClampOp", i32([5, 10, 15], [3, 13, 23], [10, 15, 20]), i32([5, 13, 20]))
stable(
    "CollectiveBroadcastOp", i64(counting(4, 1, 2)), i64([[[0, 0]], [[5, 6]], [[5, 6]], [[0, 0]]])
)
stable("CollectivePermuteOp", i64([A, B, C]), i64([np.zeros((2, 2)), A, B]))
both(
    "CompareOp",
    f32([1, 3], [1.1, 2.9]),
    bools([0, 0], [1, 1], [1, 0], [1, 0], [0, 1], [0, 1], [1, 0]),
)
stable("ComplexOp", f64([1, 3], [2, 4]), c128([1 + 2j, 3 + 4j]))
stable("ConcatenateOp", i64(counting(3, 2), [[7, 8]]), i64(counting(4, 2)))
stable("ConstantOp", [], f32([[0, 1], [2, 3]]))
stable("ConvertOp", i64([-1, 0, 1]), f32([-1, 0, 1]) + c128([-1, 0, 1]))
IMAGE = np.reshape([[1, 2, 5, 6], [3, 4, 7, 8], [10, 11, 14, 15], [12, 13, 16, 17]], (1, 4, 4, 1))
KERNEL = np.ones((3, 3, 1, 1))
stable("ConvolutionOp", i64(IMAGE, KERNEL), i64([[[[10], [26]], [[46], [62]]]]))
ANGLES = [[0, 1.57079632], [3.14159265, 4.71238898]]
stable("CosineOp", f32(ANGLES), f32([[1, 0], [-1, 0]]), NEAR)
stable("ClzOp", i64([[0, 1], [128, -1]]), i64([[64, 63], [56, 0]]))
both("DivOp", f32([17.1, -17.1, 17.1, -17.1], [3, 3, -3, -3]), f32([5.7, -5.7, -5.7, 5.7]), NEAR)
stable("DotGeneralOp", i64([A, B], [np.eye(2)] * 2), i64([A, B]))
stable("DynamicBroadcastInDimOp", i64([[1, 2, 3]], [2, 3, 2]), i64(BROADCAST))
stable("DynamicIotaOp", i64([4, 5]), i64([[row] * 5 for row in range(4)]))
PADDED = np.zeros((5, 9))
PADDED[0], PADDED[2] = [0, 1, 0, 0, 2, 0, 0, 3, 0], [0, 4, 0, 0, 5, 0, 0, 6, 0]
stable("DynamicPadOp", i32(counting(2, 3), 0, [0, 1], [2, 1], [1, 2]), i32(PADDED))
stable("DynamicReshapeOp", i64(counting(2, 3), [3, 2]), i64(counting(3, 2)))
CORNER = np.array([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]])
stable("DynamicSliceOp", i32(CORNER) + i64(-1, 3), i32(np.ones((2, 2))))
stable("DynamicUpdateSliceOp", i32(1 - CORNER, np.ones((2, 2))) + i64(-1, 3), i32(np.ones((4, 4))))
stable("ExpOp", f64([[0, 1], [2, 3]]), f64([[1, 2.7182818], [7.3890561, 20.0855369]]), NEAR)
stable("Expm1Op", f64([0, 1]), f64([0, 1.71828187]), NEAR)
stable(
    "FftOp",
    c64([1, 0, 0, 0]) + f32([1, 0, 0, 0]),
    c64([1] * 4, [0.25] * 4, [1] * 3) + f32([1 / 6] * 6),
    NEAR,
)
stable("FloorOp", f32(FRACTIONS), f32([-1, -1, 0, 0, 2]))
STARTS = [[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 2]]]
GATHERED = np.add.outer([[0, 2, 12], [8, 10, 16]], A)
stable("GatherOp", i32(counting(3, 4, 2)) + i64(STARTS), i32(GATHERED))
stable("DynamicGatherOp", i64(counting(3, 4, 2), STARTS, [1, 2, 2]), i64(GATHERED))
stable("GetDimensionSizeOp", i64(counting(2, 3)), i32(3))
stable("ImagOp", c64([1 + 2j, 3 + 4j]), f32([2, 4]))
stable("IotaOp", [], i32([range(5)] * 4))
stable("IsFiniteOp", f64([-inf, inf, nan, -10, -0.0, 0, 10]), bools([0, 0, 0, 1, 1, 1, 1]))
stable("LogOp", f64(A), f64([[0, 0.6931472], [1.0986123, 1.3862944]]), NEAR)
stable(
    "Logp1Op",
    f64([0, -0.999, 7, 6.38905621, 15]),
    f64([0, -6.90776825, 2.07944155, 2, 2.77258873]),
    2e-6,
)
stable(
    "LogisticOp", f64([[0, 1], [2, 3]]), f64([[0.5, 0.73105858], [0.88079708, 0.95257413]]), NEAR
)
stable("MapOp", i64([[0, 1], [2, 3]], [[4, 5], [6, 7]]), i64([[0, 5], [12, 21]]))
both("MaxOp", i32([[1, 2], [7, 8]], [[5, 6], [3, 4]]), i32(B))
both("MinOp", i32([[1, 2], [7, 8]], [[5, 6], [3, 4]]), i32(A))
both("MulOp", i32(A, B), i32([[5, 12], [21, 32]]))
stable("NegateOp", i32([0, -2]), i32([0, 2]))
stable("NotOp", i32(A), i32([[-2, -3], [-4, -5]]))
stable("NotOp", bools([1, 0]), bools([0, 1]))
stable("OptimizationBarrierOp", f32(1), f32(1))
both("OrOp", i32(A, B), i32([[5, 6], [7, 12]]))
stable("PadOp", i32(counting(2, 3), 0), i32(PADDED))
stable("PopcntOp", i64([0, 1, 2, 127]), i64([0, 1, 1, 7]))
both(
    "PowOp",
    f32([-2, -0.0, -36, 5, 3, 10000], [2, 2, 1.1, 2, -1, 10]),
    f32([4, 0, nan, 25, 1 / 3, inf]),
    NEAR,
)
stable("RealOp", c64([1 + 2j, 3 + 4j]), f32([1, 3]))
stable("ReduceOp", i64([range(6)], 0), i64([15], [0], [5]))
stable("ReduceScatterOp", i64(counting(2, 2, 4)), i64([[[10, 12], [18, 20]], [[14, 16], [22, 24]]]))
stable("ReduceWindowOp", i64(counting(3, 2), 0), i64([[0, 0], [3, 4]]))
both("RemainderOp", i64([17, -17, 17, -17], [3, 3, -3, -3]), i64([2, -2, 2, -2]))
stable("ReshapeOp", i32(counting(2, 3)), i32(counting(3, 2)))
stable("ReverseOp", i32(counting(3, 2)), i32([[2, 1], [4, 3], [6, 5]]))
stable("RoundOp", f64([-2.5, 0.4, 0.5, 0.6, 2.5]), f64([-3, 0, 1, 1, 3]))
stable("RoundNearestEvenOp", f64([-2.5, 0.4, 0.5, 0.6, 2.5]), f64([-2, 0, 0, 1, 2]))
stable("RsqrtOp", f32([[1, 4], [9, 25]]), f32([[1, 0.5], [0.33333343, 0.2]]), NEAR)
stable(
    "ScatterOp",
    i64(
        counting(3, 4, 2),
        [[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]],
        np.ones((2, 3, 2, 2)),
    ),
    i64(
        [
            [[1, 2], [5, 6], [7, 8], [7, 8]],
            [[10, 11], [12, 13], [14, 15], [16, 17]],
            [[18, 19], [20, 21], [21, 22], [23, 24]],
        ]
    ),
)
both("SelectOp", bools([[0, 1], [1, 0]]) + i32(A, B), i32([[5, 2], [3, 8]]))
stable(
    "SelectAndScatterOp",
    i64([[1, 5], [2, 5], [3, 6], [4, 4]], B, 0),
    i64([[0, 0], [0, 0], [5, 14], [7, 0]]),
)
both("ShiftLeftOp", i64([-1, 0, 1], [1, 2, 3]), i64([-2, 0, 8]))
both("ShiftRightArithmeticOp", i64([-1, 0, 8], [1, 2, 3]), i64([-1, 0, 1]))
both("ShiftRightLogicalOp", i64([-1, 0, 8], [1, 2, 3]), i64([2**63 - 1, 0, 1]))
stable("SignOp", f64([nan, -1, -0.0, 0, 1]), f64([nan, -1, -0.0, 0, 1]))
stable("SineOp", f32(ANGLES), f32([[0, 1], [0, -1]]), NEAR)
stable("SliceOp", i64([[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]), i64(np.ones((2, 2))))
stable(
    "SortOp",
    i64([[1, 2, 3], [3, 2, 1]], [[3, 2, 1], [1, 2, 3]]),
    i64([[3, 2, 3], [1, 2, 1]], [[1, 2, 1], [3, 2, 3]]),
)
stable("SqrtOp", f32([[0, 1], [4, 9]]), f32([[0, 1], [2, 3]]))
both("SubtractOp", f32([[6, 8], [10, 12]], B), f32(A))
stable("TanhOp", f32([-1, 0, 1]), f32([-0.76159416, 0, 0.76159416]), NEAR)
stable(
    "TransposeOp",
    i32(counting(2, 3, 2)),
    i32([[[1, 7], [3, 9], [5, 11]], [[2, 8], [4, 10], [6, 12]]]),
)
stable("TriangularSolveOp", f32(LOWER, 2 * LOWER), f32(2 * np.eye(3)), NEAR)
QUANTISATION = f32([0.1, 0.5]) + i8([-30, -20])
stable("UniformDequantizeOp", i8([10, 10]) + QUANTISATION, f32([4, 15]), NEAR)
stable("UniformQuantizeOp", f32([4, 15]) + QUANTISATION, i8([10, 10]))
both("XorOp", i32(A, B), i32([[4, 4], [4, 12]]))

# Rows whose functions or attributes are not the example's, and ops that have no example -----------

stable("CaseOp", i32(-1) + f64(0), f64(1))
stable("CaseOp", i32(0) + f64(0), f64(0))
stable("CaseOp", i32(7) + f64(0), f64(1))
stable("CompositeOp", f64(3), f64(12))
stable("CustomCallOp", f64(pi / 2), f64(1), NEAR)
stable(
    "DynamicConvOp",
    i64(IMAGE, KERNEL, [[2, 2], [2, 2]]),
    i64(np.reshape([[1, 7, 6], [13, 36, 23], [12, 29, 17]], (1, 3, 3, 1))),
)
stable("GetTupleElementOp", f32([1, 2]) + i32(3), i32(3))
stable("IfOp", bools(1) + f64(0), f64(0))
stable("IfOp", bools(0) + f64(0), f64(1))
stable("PartitionIdOp", f32([0, 0]), u32([0, 1]))
stable(
    "ReducePrecisionOp",
    f64([inf, nan, 5e-324, 0, 2**32 - 513, 2**32 - 256]),
    f64([inf, nan, 0, 0, 2**32 - 512, inf]),
)
stable("ReplicaIdOp", f32([0, 0]), u32([0, 1]))
stable("RngOp", f32(5, 5 + 1e-6), f32([5] * 3), NEAR)
stable("RngOp", f32(5, 0), [None, *f32([5] * 3)])
stable("TupleOp", f32([1, 2]) + i32(3), f32([1, 2]) + i32(3))
stable("WhileOp", i64(1), i64(42))
stable("BroadcastOp", i32([1, 2, 3]), i32([[1, 2, 3]] * 2))
stable("CrossReplicaSumOp", i32(A), i32([[4, 6]] * 2))
stable("DotOp", i32(A, B), i32([[19, 22], [43, 50]]))
stable("EinsumOp", i32(A, B), i32([[19, 43], [22, 50]]))
stable("TorchIndexSelectOp", i32(B, [[1], [0]]), i32([[[6], [5]], [[8], [7]]]))
stable("UnaryEinsumOp", i32([A, B]), i32([5, 13]))

# Where the example would also pass with another meaning -------------------------------------------

RANDOM = np.random.default_rng(0)
WAVE, SIGNAL = RANDOM.normal(size=(3, 4, 2)) @ [1, 1j], RANDOM.normal(size=(3, 5))
stable(
    "FftOp",
    [WAVE, SIGNAL],
    [np.fft.fftn(WAVE), np.fft.ifftn(WAVE), np.fft.rfftn(SIGNAL), np.fft.irfftn(WAVE)],
    1e-12,
)
ROOT = np.array([[2, 0], [1 - 1j, 3]])
stable("CholeskyOp", [ROOT @ ROOT.conj().T], [ROOT], 1e-12)
stable("TriangularSolveOp", [ROOT + np.triu(A, 1), ROOT @ B], c128(B), 1e-12)
stable("UniformQuantizeOp", f32([-999, 999, 1.4, 1.6], 1) + i8(3), i8([-128, 127, 4, 5]))
stable("UniformDequantizeOp", i8([-128, 127]) + f32(0.5) + i8(100), f32([-114, 13.5]))

# Where ATen's op of the same name means something else -------------------------------------------

both("DivOp", i32([7, -7], [2, 2]), i32([3, -3]))
both("ShiftRightLogicalOp", i32([-1, -1, -1, -1], [1, 0, 32, -1]), i32([2**31 - 1, -1, 0, 0]))
both("ShiftRightLogicalOp", i64([-1, -1, -1, -1, 12], [0, 60, 64, 70, 2]), i64([-1, 15, 0, 0, 3]))
both("RemainderOp", f64([-7, 7], [4, -4]), f64([-3, 3]))
both("ShiftRightArithmeticOp", u8([128, 64], [1, 1]), u8([192, 32]))
ZEROS = f32([-0.0, 0, -0.0, nan, 1], [0, -0.0, -0.0, 1, nan])
both("MaxOp", ZEROS, f32([0, 0, -0.0, nan, nan]))
both("MinOp", ZEROS, f32([-0.0, -0.0, -0.0, nan, nan]))
ORDERED = np.array([-nan, -inf, -2, -1, -0.0, 0, 1, inf, nan])
stable("CompareOp", f32(*np.meshgrid(ORDERED, ORDERED)), [None] * 6 + bools(np.tri(9, k=-1)))
stable("ImagOp", f32([1, nan]), f32([0, 0]))
stable("RoundOp", f64([-0.0, -0.4, 0.49999999999999994, 4.5, inf]), f64([-0.0, -0.0, 0, 5, inf]))
stable("SignOp", i8([-128, 0, 5]), i8([-1, 0, 1]))
stable("SignOp", c64([3 + 4j, 0]), c64([0.6 + 0.8j, 0]), NEAR)
stable(
    "ScatterOp",
    i32([[[0], [0], [0]]], [[-1, 0], [0, -1], [2, 0]], counting(3, 2, 1)),
    i32([[[2], [0], [5]]]),
)
stable("GatherOp", i32(counting(1, 3, 2), [[-1, -1], [9, 9]]), i32([A, [[3, 4], [5, 6]]]))
stable("DynamicPadOp", i32([1, 2, 3], 9, [-1], [2], [1]), i32([9, 2, 9, 3, 9, 9]))
stable("AllReduceOp", i8([[100], [100]]), i8([[-56], [-56]]))
stable("DynamicSliceOp", i32(counting(3, 3)) + i64(7, -1), i32([[4, 5], [7, 8]]))
stable("DynamicUpdateSliceOp", i32(A, [[9]]) + i64(-1, 7), i32([[1, 9], [3, 4]]))
chlo("TopKOp", f32([[1] * 40, [0, 3, 2, 3, 3] * 8]), f32([[1, 1], [3, 3]]) + i32([[0, 1], [1, 3]]))
chlo("TopKOp", f32([-0.0, -nan, 0]), f32([0, -0.0]) + i32([2, 0]))

# The rest of CHLO, which defines its ops by formulas ----------------------------------------------

POINTS = [-2.5, -0.75, 0.125, 3.5]
FUNCTIONS = {
    "AcosOp": mpmath.acos,
    "AcoshOp": mpmath.acosh,
    "AsinOp": mpmath.asin,
    "AsinhOp": mpmath.asinh,
    "AtanOp": mpmath.atan,
    "AtanhOp": mpmath.atanh,
    "CoshOp": mpmath.cosh,
    "SinhOp": mpmath.sinh,
    "TanOp": mpmath.tan,
    "ConjOp": mpmath.conj,
    "DigammaOp": mpmath.digamma,
    "ErfOp": mpmath.erf,
    "ErfcOp": mpmath.erfc,
    "ErfInvOp": lambda x: mpmath.erfinv(x) if abs(x) < 1 else nan,
    "BesselI1eOp": lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)),
    "LgammaOp": lambda x: mpmath.loggamma(x).real,
}
for name, function in FUNCTIONS.items():
    values = np.array([complex(function(x)) for x in POINTS])
    chlo(name, f64(POINTS), [np.where(values.imag == 0, values.real, nan)], 1e-12)

for prefix in ("", "Broadcast"):
    chlo(f"{prefix}ZetaOp", f64(2, [-7.25, inf]), f64([mpmath.psi(1, -7.25), 0]), 1e-12)
    chlo(f"{prefix}PolygammaOp", f64([1, 2], [-7.25, inf]), f64([mpmath.psi(1, -7.25), 0]), 1e-12)
    chlo(f"{prefix}NextAfterOp", f64([1, 0], [2, -1]), f64([1 + 2**-52, -5e-324]))
    chlo(
        f"{prefix}PolygammaOp",
        f64([0, 1, 4, 1.5, -1], [0.7, -0.3, 2, 1, 1]),
        f64([mpmath.psi(0, 0.7), mpmath.psi(1, -0.3), mpmath.psi(4, 2), nan, nan]),
        1e-12,
    )
    chlo(
        f"{prefix}ZetaOp",
        f64([2.5, 4], [0.5, 3]),
        f64([mpmath.zeta(2.5, 0.5), mpmath.zeta(4, 3)]),
        1e-12,
    )
chlo("ComplexOp", f32([[1], [3]], [2, 4]), c64([[1 + 2j, 1 + 4j], [3 + 2j, 3 + 4j]]))
chlo("ConjOp", c64([1 + 2j]), c64([1 - 2j]))
chlo("ConstantOp", [], f32([[0, 1], [2, 3]]))
chlo("ConstantLikeOp", i32([1, 2]), f32([1.5, 1.5]))
chlo("IsInfOp", f32([-inf, inf, nan, 1]), bools([1, 1, 0, 0]))
chlo("IsNegInfOp", f32([-inf, inf, nan, 1]), bools([1, 0, 0, 0]))
chlo("IsPosInfOp", f32([-inf, inf, nan, 1]), bools([0, 1, 0, 0]))
