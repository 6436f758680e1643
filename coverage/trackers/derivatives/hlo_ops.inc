/* The rows of the derivative tracker. hlo_ops.h explains the operands and the options. */
#define NO_TOKENS "Batchlift has no tokens: effects happen in the order of the calls"
#define HOST_IO "input and output are the host program's, and have no derivative"
#define SAME_SIZES .note = "sizes are run-time values, the same for all examples"
#define OTHER_LAYOUTS .note = "other dimension numbers need a permute or a reshape"
#define WHOLE_ORDER .note = "from digamma and zeta; the order is an integer"
#define PER_TENSOR .note = "a quantised tensor is an int8 tensor, a scale and a zero point"

GROUP("StableHLO", NULL)
OP("AbsOp", "r3 c3", BL_TUPLE(bl_abs(x), bl_abs(y)))
OP("AddOp", "r3 r3", bl_add(x, y))
ABSENT("AfterAllOp", NO_TOKENS)
COLLECTIVE("AllGatherOp", "r2", bl_all_gather(x, "i"), bl_expand(x, BL_TUPLE(3, 3, 2)))
COLLECTIVE("AllReduceOp", "r2", BL_TUPLE(bl_axis_sum(x, "i"), bl_axis_max(x, "i")),
           BL_TUPLE(bl_expand_as(bl_sum(x, 0), x), bl_expand_as(bl_amax(x, 0), x)))
COLLECTIVE("AllToAllOp", "r3,2", bl_all_to_all(x, "i"), bl_transpose(x, 0, 1))
OP("AndOp", "i3 i3", bl_bitwise_and(x, y))
OP("Atan2Op", "r3 r3", bl_atan2(x, y))
OP_WITH("BatchNormGradOp", "r4,2 r2 r2 p2 r4,2", batch_norm_grad(x, y, z, u, v),
        .note = "from sub, mul, rsqrt, mean and sum")
OP_WITH("BatchNormInferenceOp", "r4,2 r2 r2 r2 p2", bl_addcmul(z, normalize(x, u, v), y),
        .note = "batch_norm itself holds the mean and the variance constant")
OP("BatchNormTrainingOp", "r4,2 r2 r2",
   BL_TUPLE(bl_batch_norm(x, y, z, BL_NONE, BL_NONE, true, 0.0, EPSILON, false), bl_mean(x, 0),
     bl_var(x, 0, bl_bool(false))))
OP_WITH("BitcastConvertOp", "r3", bl_view(x, BL_INT64),
        .no_derivative = "a number's bits are no differentiable function of it")
OP("BroadcastInDimOp", "r2,1", bl_expand(bl_unsqueeze(bl_t(x), 1), BL_TUPLE(4, 3, 2)))
OP("CaseOp", "n r3",
   bl_switch(bl_where(bl_lt(x, 0), 1, bl_clamp_max(x, 1)), BL_TUPLE(bl_op("sin"), bl_op("exp")), BL_TUPLE(y)))
OP("CbrtOp", "r3", bl_cbrt(x))
OP("CeilOp", "r3", bl_ceil(x))
OP("CholeskyOp", "s3,3", bl_linalg_cholesky(x))
OP("ClampOp", "r8 f8 f8", bl_clamp(x, y, z))
COLLECTIVE("CollectiveBroadcastOp", "r2", bl_axis_broadcast(x, "i", 1),
           bl_expand_as(bl_select(x, 0, 1), x))
COLLECTIVE("CollectivePermuteOp", "r2", bl_axis_permute(x, "i", BL_TUPLE(BL_TUPLE(0, 1), BL_TUPLE(1, 2))),
           bl_constant_pad_nd(x, BL_TUPLE(0, 0, 1, -1)))
OP("CompareOp", "r3 r3", BL_TUPLE(bl_eq(x, y), bl_ne(x, y), bl_lt(x, y), bl_le(x, y), bl_gt(x, y), bl_ge(x, y)))
OP("ComplexOp", "r3 r3", bl_complex(x, y))
OP_WITH("CompositeOp", "r3", BL_CALL(bl_fn(grow, NULL), x), .note = "a call of its decomposition")
OP("ConcatenateOp", "r2,3 r2,1", bl_cat(BL_TUPLE(x, y), 1))
OP("ConstantOp", "r", bl_full(BL_TUPLE(2), 1.5))
OP_WITH("ConvertOp", "r3", BL_TUPLE(bl_to(x, BL_FLOAT32), bl_to(x, BL_COMPLEX128)), .rounds = true)
OP_WITH("ConvolutionOp", "r1,4,7 r4,2,2",
        BL_TUPLE(bl_conv1d(x, y, BL_NONE, 2, 1, 2, 2), bl_conv_transpose1d(x, y, BL_NONE, 2)),
        .note = "a transposed convolution dilates its input; other layouts need a permute")
OP("CosineOp", "r3", bl_cos(x))
OP("ClzOp", "i3", bl_count_leading_zeros(x))
OP_WITH("CustomCallOp", "r3", BL_CALL(bl_custom(bl_op("sin"), .vjp = bl_fn(sine_vjp, NULL)), x),
        .note = "the caller gives a rule for one mode")
OP_WITH("DivOp", "r3 p3", bl_div(x, y), .note = "integers need the rounding mode trunc")
OP_WITH("DotGeneralOp", "r2,3,4 r2,4,2", bl_einsum("bik,bkj->bij", BL_TUPLE(x, y)),
        .note = "the equation spells the dimension numbers")
OP_WITH("DynamicBroadcastInDimOp", "r3 r2,3", bl_expand(x, bl_shape(y)), SAME_SIZES)
OP_WITH("DynamicConvOp", "r1,2,5 r3,2,2", bl_conv1d(bl_pad(x, BL_TUPLE(2, -1)), y), SAME_SIZES)
OP_WITH("DynamicGatherOp", "r4,2 n3", bl_index(bl_unfold(x, 0, 2, 1), BL_TUPLE(bl_clamp(y, 0, 2))), SAME_SIZES)
OP_WITH("DynamicIotaOp", "r2,3", bl_expand(bl_arange(bl_size(x, 1)), bl_shape(x)), SAME_SIZES)
OP_WITH("DynamicPadOp", "r3 r", bl_slice_scatter(bl_repeat(y, 8), x, 0, 1, 6, 2), SAME_SIZES)
OP_WITH("DynamicReshapeOp", "r2,3 r3,2", bl_reshape(x, bl_shape(y)), SAME_SIZES)
OP("DynamicSliceOp", "r4,2 n", bl_narrow(x, 0, bl_clamp(y, 0, 2), 2))
OP("DynamicUpdateSliceOp", "r4,2 r2,2 n", bl_index_copy(x, 0, bl_add(placed(bl_arange(2)), bl_clamp(z, 0, 2)), y))
OP("ExpOp", "r3", bl_exp(x))
OP("Expm1Op", "r3", bl_expm1(x))
OP("FftOp", "c2,3 r2,4", BL_TUPLE(bl_fft_fftn(x), bl_fft_ifftn(x), bl_fft_rfftn(y), bl_fft_irfftn(x)))
OP("FloorOp", "r3", bl_floor(x))
OP_WITH("GatherOp", "r4,2 n3", bl_index(bl_unfold(x, 0, 2, 1), BL_TUPLE(bl_clamp(y, 0, 2))), OTHER_LAYOUTS)
OP("GetDimensionSizeOp", "r2,3", bl_scalar_tensor(bl_size(x, 1), BL_INT32))
OP("GetTupleElementOp", "r2 r3", bl_at(BL_TUPLE(x, y), 1))
OP("IfOp", "b r3", bl_cond(x, bl_op("sin"), bl_op("exp"), BL_TUPLE(y)))
OP("ImagOp", "c3", bl_imag(x))
ABSENT("InfeedOp", HOST_IO)
OP("IotaOp", "r", bl_expand(bl_arange(3), BL_TUPLE(2, 3)))
OP("IsFiniteOp", "r3", bl_isfinite(x))
OP("LogOp", "p3", bl_log(x))
OP("Logp1Op", "f3", bl_log1p(x))
OP("LogisticOp", "r3", bl_sigmoid(x))
OP("MapOp", "r2,3 r2,3", BL_CALL(bl_vmap(bl_vmap(bl_op("hypot"))), x, y))
OP("MaxOp", "r3 r3", bl_maximum(x, y))
OP("MinOp", "r3 r3", bl_minimum(x, y))
OP("MulOp", "r3 r3", bl_mul(x, y))
OP("NegateOp", "r3", bl_neg(x))
OP("NotOp", "i3", bl_bitwise_not(x))
OP_WITH("OptimizationBarrierOp", "r3", bl_alias(x),
        .note = "the identity; compile may still optimise across it")
OP("OrOp", "i3 i3", bl_bitwise_or(x, y))
ABSENT("OutfeedOp", HOST_IO)
OP("PadOp", "r3 r", bl_slice_scatter(bl_repeat(y, 8), x, 0, 1, 6, 2))
COLLECTIVE("PartitionIdOp", "r", bl_axis_index("i"), bl_arange(3))
OP("PopcntOp", "i3", bl_popcount(x))
OP("PowOp", "p3 r3", bl_pow(x, y))
OP("RealOp", "c3", bl_real(x))
ABSENT("RecvOp", "examples exchange data through collectives; axis_permute is a send with its receive")
OP("ReduceOp", "r3,2 r2",
   BL_TUPLE(bl_sum(x, 0), bl_prod(x, 0), bl_amax(x, 0), bl_at(bl_scan(bl_fn(fold, NULL), y, x), 0)))
OP_WITH("ReducePrecisionOp", "r3", bl_reduce_precision(x, 6, 22), .rounds = true,
        .note = "as for a cast, the derivative is 1")
COLLECTIVE("ReduceScatterOp", "r3,2", bl_reduce_scatter(x, "i"), bl_sum(x, 0))
OP_WITH("ReduceWindowOp", "r2,7", BL_TUPLE(bl_max_pool1d(x, 2, 2, 1, 2), bl_sum(bl_unfold(x, 1, 3, 2), -1)),
        .note = "any reduction can follow the unfold")
OP("RemainderOp", "r6 p6", bl_fmod(x, y))
COLLECTIVE("ReplicaIdOp", "r", bl_axis_index("i"), bl_arange(3))
OP("ReshapeOp", "r2,3", bl_reshape(x, BL_TUPLE(3, 2)))
OP("ReverseOp", "r2,3", bl_flip(x, BL_TUPLE(0, 1)))
OP_WITH("RngOp", "f g",
        BL_TUPLE(bl_lerp(x, y, placed(bl_rand(3, BL_FLOAT64))), bl_addcmul(x, y, placed(bl_randn(3, BL_FLOAT64)))),
        .note = "differentiated with the draws held fixed")
ABSENT("RngBitGeneratorOp", "a generator's state is no tensor in Batchlift, and random bits have no derivative")
OP("RoundOp", "r6", bl_add(bl_trunc(x), bl_trunc(bl_mul(bl_nan_to_num(bl_frac(x)), 2))))
OP("RoundNearestEvenOp", "r3", bl_round(x))
OP("RsqrtOp", "p3", bl_rsqrt(x))
OP_WITH("ScatterOp", "r4 n5 r5",
        BL_TUPLE(bl_index_put(x, BL_TUPLE(y), z, true), bl_scatter_reduce(x, 0, y, z, "amax"),
          bl_scatter_reduce(x, 0, y, z, "prod")),
        .note = "updates by sum, product, minimum, maximum or replacement; a bad index is an error")
OP("SelectOp", "b3 r3 r3", bl_where(x, y, z))
OP_WITH("SelectAndScatterOp", "r2,7 r2,3",
        bl_scatter_add(bl_zeros_like(x), 1, bl_at(bl_max_pool1d_with_indices(x, 3, 2), 1), y),
        .note = "selects the maximum and adds")
ABSENT("SendOp", "examples exchange data through collectives; axis_permute is a send with its receive")
OP("ShiftLeftOp", "i3 n3", bl_bitwise_left_shift(x, y))
OP("ShiftRightArithmeticOp", "i3 n3", bl_bitwise_right_shift(x, y))
OP_WITH("ShiftRightLogicalOp", "i3 n3", shift_right_logical(x, y), .note = "from three shifts and xor")
OP_WITH("SignOp", "r3", bl_where(bl_isnan(x), x, bl_copysign(bl_sign(x), x)),
        .note = "complex numbers need sgn")
OP("SineOp", "r3", bl_sin(x))
OP("SliceOp", "r2,6", bl_slice(x, 1, 1, 6, 2))
OP_WITH("SortOp", "r2,4 r2,4", BL_TUPLE(bl_at(bl_sort(x), 0), bl_gather(y, 1, bl_argsort(x))),
        .note = "by a key, not by any comparator")
OP("SqrtOp", "p3", bl_sqrt(x))
OP("SubtractOp", "r3 r3", bl_sub(x, y))
OP("TanhOp", "r3", bl_tanh(x))
OP("TransposeOp", "r2,3,2", bl_permute(x, BL_TUPLE(2, 0, 1)))
OP("TriangularSolveOp", "s3,3 r3,2", bl_linalg_solve_triangular(x, y, false))
OP("TupleOp", "r2 r3", BL_TUPLE(x, y))
OP_WITH("UniformDequantizeOp", "i3", bl_mul(bl_sub(bl_to(x, BL_FLOAT64), 3), 0.1), PER_TENSOR)
OP_WITH("UniformQuantizeOp", "r3", bl_to(bl_clamp(bl_round(bl_add(bl_div(x, 0.1), 3)), -128, 127), BL_INT8),
        PER_TENSOR)
OP("WhileOp", "p", bl_while_loop(bl_fn(is_small, NULL), bl_fn(grow, NULL), x))
OP("XorOp", "i3 i3", bl_bitwise_xor(x, y))

GROUP("StableHLO", "Deprecated operations in StableHLO")
OP("BroadcastOp", "r3", bl_expand(x, BL_TUPLE(2, 3)))
ABSENT("CreateTokenOp", NO_TOKENS)
COLLECTIVE("CrossReplicaSumOp", "r2", bl_axis_sum(x, "i"), bl_expand_as(bl_sum(x, 0), x))
OP("DotOp", "r2,3 r3,2", bl_matmul(x, y))
OP("EinsumOp", "r2,3 r3,4", bl_einsum("ij,jk->ki", BL_TUPLE(x, y)))
OP("TorchIndexSelectOp", "r2,4 n3", bl_index_select(x, 1, y))
OP("UnaryEinsumOp", "r2,3,3", bl_einsum("ijj->i", BL_TUPLE(x)))

GROUP("CHLO", "Binary Element-wise Operations")
OP("BroadcastAddOp", "r2,1 r3", bl_add(x, y))
OP("BroadcastAtan2Op", "r2,1 r3", bl_atan2(x, y))
OP("BroadcastDivOp", "r2,1 p3", bl_div(x, y))
OP("BroadcastMaxOp", "r2,1 r3", bl_maximum(x, y))
OP("BroadcastMinOp", "r2,1 r3", bl_minimum(x, y))
OP("BroadcastMulOp", "r2,1 r3", bl_mul(x, y))
OP("BroadcastNextAfterOp", "r2,1 r3", bl_nextafter(x, y))
OP_WITH("BroadcastPolygammaOp", "n2,1 p3", polygamma(x, y), WHOLE_ORDER)
OP("BroadcastPowOp", "p2,1 r3", bl_pow(x, y))
OP("BroadcastRemOp", "r2,1 p3", bl_fmod(x, y))
OP("BroadcastShiftLeftOp", "i2,1 n3", bl_bitwise_left_shift(x, y))
OP("BroadcastShiftRightArithmeticOp", "i2,1 n3", bl_bitwise_right_shift(x, y))
OP_WITH("BroadcastShiftRightLogicalOp", "i2,1 n3", shift_right_logical(x, y),
        .note = "from three shifts and xor")
OP("BroadcastSubOp", "r2,1 r3", bl_sub(x, y))
OP("BroadcastZetaOp", "g2,1 p3", bl_special_zeta(x, y))

GROUP("CHLO", "Binary Logical Element-wise Operations")
OP("BroadcastAndOp", "b2,1 b3", bl_bitwise_and(x, y))
OP("BroadcastOrOp", "b2,1 b3", bl_bitwise_or(x, y))
OP("BroadcastXorOp", "b2,1 b3", bl_bitwise_xor(x, y))

GROUP("CHLO", "Non-broadcasting Binary Operations")
OP("NextAfterOp", "r3 r3", bl_nextafter(x, y))
OP_WITH("PolygammaOp", "n4 p4", polygamma(x, y), WHOLE_ORDER)
OP("ZetaOp", "g3 p3", bl_special_zeta(x, y))

GROUP("CHLO", NULL)
OP("ComplexOp", "r2,1 r3", bl_complex(x, y))

GROUP("CHLO", "Unary Element-wise Operations")
OP("AcosOp", "f3", bl_acos(x))
OP("AcoshOp", "g3", bl_acosh(x))
OP("AsinOp", "f3", bl_asin(x))
OP("AsinhOp", "r3", bl_asinh(x))
OP("AtanOp", "r3", bl_atan(x))
OP("AtanhOp", "f3", bl_atanh(x))
OP("BesselI1eOp", "r3", bl_special_i1e(x))
OP("ConjOp", "c3", bl_conj(x))
OP("CoshOp", "r3", bl_cosh(x))
OP("SinhOp", "r3", bl_sinh(x))
OP("TanOp", "f3", bl_tan(x))
OP("ConstantOp", "r", bl_full(BL_TUPLE(2), 1.5))
OP("ConstantLikeOp", "r3", bl_full_like(x, 1.5))
OP("DigammaOp", "p3", bl_digamma(x))
OP("ErfOp", "r3", bl_erf(x))
OP("ErfInvOp", "f3", bl_erfinv(x))
OP("ErfcOp", "r3", bl_erfc(x))
OP("IsInfOp", "r3", bl_isinf(x))
OP("IsNegInfOp", "r3", bl_isneginf(x))
OP("IsPosInfOp", "r3", bl_isposinf(x))
OP("LgammaOp", "p3", bl_lgamma(x))

GROUP("CHLO", NULL)
OP("BroadcastCompareOp", "r2,1 r3", BL_TUPLE(bl_eq(x, y), bl_lt(x, y), bl_ge(x, y)))
OP("BroadcastSelectOp", "b2,1 r3 r", bl_where(x, y, z))
OP("TopKOp", "r2,5", bl_topk(x, 2))
