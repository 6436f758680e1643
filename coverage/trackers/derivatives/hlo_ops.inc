/* The rows of the derivative tracker. hlo_ops.h explains the operands and the options.
 * An op's attributes are, where they can be, those of its example in the StableHLO spec, whose
 * values tests/hlo holds each row to. */
#define NO_TOKENS "Batchlift has no tokens: effects happen in the order of the calls"
#define HOST_IO "input and output are the host program's, and have no derivative"
#define SAME_SIZES .note = "sizes are read on the host, so they are the same for all examples"
#define OTHER_LAYOUTS .note = "other dimension numbers need a permute or a reshape"
#define QUANTISED .note = "a quantised tensor is three: its int8 elements, scales and zero points"
#define ONE_GROUP .note = "all replicas are one group"
#define NOT_COMPLEX .note = "not for complex numbers"
#define NOT_BOOL .note = "not for bools"
#define SERIES .note = "at a pole it has libtorch's infinity or NaN; for a negative y, its terms can cancel"
#define COMPARISONS .note = "the last is by the total order; complex numbers have only eq and ne"

GROUP("StableHLO", NULL)
OP("AbsOp", "r3 c3", BL_TUPLE(bl_abs(x), bl_abs(y)))
OP("AddOp", "r3 r3", bl_add(x, y))
ABSENT("AfterAllOp", NO_TOKENS)
COLLECTIVE("AllGatherOp", "r2,2", bl_cat(bl_unbind(bl_all_gather(x, "i")), 1),
           bl_expand(bl_cat(bl_unbind(x), 1), BL_TUPLE(3, 2, 6)), ONE_GROUP)
COLLECTIVE("AllReduceOp", "r2", BL_TUPLE(cast(bl_axis_sum(x, "i"), x), bl_axis_max(x, "i")),
           BL_TUPLE(bl_expand_as(bl_sum(x, 0), x), bl_expand_as(bl_amax(x, 0), x)),
           .note = "all replicas are one group; the maximum of -0 and +0 is either, and complex numbers have none; "
                   "other reductions follow an all_gather")
COLLECTIVE("AllToAllOp", "r2,6", bl_flatten(bl_all_to_all(split_columns(x), "i"), 0, 1),
           bl_flatten(bl_stack(bl_chunk(x, 3, 2)), 1, 2), ONE_GROUP)
OP("AndOp", "i3 i3", bl_bitwise_and(x, y))
OP_WITH("Atan2Op", "r3 r3", bl_atan2(x, y), NOT_COMPLEX)
OP_WITH("BatchNormGradOp", "r4,2 r2 r2 p2 r4,2", batch_norm_grad(x, y, z, u, v), OTHER_LAYOUTS)
OP_WITH("BatchNormInferenceOp", "r4,2 r2 r2 r2 p2", bl_addcmul(z, normalize(x, u, v), y), OTHER_LAYOUTS)
OP_WITH("BatchNormTrainingOp", "r4,2 r2 r2",
        BL_TUPLE(bl_batch_norm(x, y, z, BL_NONE, BL_NONE, true, 0.0, EPSILON, false), bl_mean(x, 0),
          bl_var(x, 0, bl_bool(false))),
        OTHER_LAYOUTS)
OP_WITH("BitcastConvertOp", "r3", bl_view(bl_unsqueeze(x, -1), BL_FLOAT16),
        .no_derivative = "a number's bits are no differentiable function of it")
OP("BroadcastInDimOp", "r1,3", bl_expand(bl_t(x), BL_TUPLE(2, 3, 2)))
OP("CaseOp", "n r3",
   bl_switch(bl_where(bl_lt(x, 0), 1, bl_clamp_max(x, 1)), BL_TUPLE(bl_op("sin"), bl_op("exp")), BL_TUPLE(y)))
OP("CbrtOp", "r3 c3", BL_TUPLE(bl_cbrt(x), bl_cbrt(y)))
OP("CeilOp", "r3", bl_ceil(x))
OP("CholeskyOp", "s3,3", bl_linalg_cholesky(x))
OP_WITH("ClampOp", "f8 r8 f8", minimum(maximum(y, x), z), NOT_COMPLEX)
COLLECTIVE("CollectiveBroadcastOp", "r2",
           bl_where(bl_eq(bl_clamp(bl_axis_index("i"), 1, 2), bl_axis_index("i")), bl_axis_broadcast(x, "i", 2), 0),
           bl_constant_pad_nd(bl_expand(bl_select(x, 0, 2), BL_TUPLE(2, 2)), BL_TUPLE(0, 0, 1, 0)),
           .note = "one group, here of replicas 2 and 1")
COLLECTIVE("CollectivePermuteOp", "r2", bl_axis_permute(x, "i", BL_TUPLE(BL_TUPLE(0, 1), BL_TUPLE(1, 2))),
           bl_constant_pad_nd(x, BL_TUPLE(0, 0, 1, -1)), .note = NULL)
OP_WITH("CompareOp", "r3 r3",
        BL_TUPLE(bl_eq(x, y), bl_ne(x, y), bl_lt(x, y), bl_le(x, y), bl_gt(x, y), bl_ge(x, y),
          bl_lt(total_order(x), total_order(y))),
        COMPARISONS)
OP("ComplexOp", "r3 r3", bl_complex(x, y))
OP_WITH("CompositeOp", "r3", BL_CALL(bl_fn(grow, NULL), x), .note = "a call of its decomposition")
OP("ConcatenateOp", "r3,2 r1,2", bl_cat(BL_TUPLE(x, y)))
OP("ConstantOp", "r", bl_tensor(BL_FLOAT32, BL_TUPLE(2, 2), (float[]){0, 1, 2, 3}))
OP_WITH("ConvertOp", "r3", BL_TUPLE(bl_to(x, BL_FLOAT32), bl_to(x, BL_COMPLEX128)), .rounds = true)
OP_WITH("ConvolutionOp", "r1,4,4,2 r3,3,2,2", convolve(x, y, BL_TUPLE(0, 0, 0, 0)),
        .note = "not for bools; batch groups need a reshape, and window reversal a flip")
OP("CosineOp", "r3", bl_cos(x))
OP("ClzOp", "i3", bl_count_leading_zeros(x))
OP_WITH("CustomCallOp", "r3", BL_CALL(bl_custom(bl_op("sin"), .vjp = bl_fn(sine_vjp, NULL)), x),
        .note = "the caller gives a rule for one mode")
OP("DivOp", "r3 p3", divide(x, y))
OP_WITH("DotGeneralOp", "r2,3,4 r2,4,2", bl_einsum("bik,bkj->bij", BL_TUPLE(x, y)),
        .note = "the equation spells the dimension numbers; the result has the operands' type, which is not bool")
OP_WITH("DynamicBroadcastInDimOp", "r1,3 =2,3,2", bl_expand(bl_t(x), integers(y)), SAME_SIZES)
OP_WITH("DynamicConvOp", "r1,3,3,2 r3,3,2,2 =2,0,1,1", convolve(x, y, integers(z)),
        .note = "not for bools; the padding is the same for all examples")
OP_WITH("DynamicGatherOp", "r3,4,2 n2,3,2 =1,3,1", gather(x, y, integers(z)), SAME_SIZES)
OP_WITH("DynamicIotaOp", "=4,5", bl_expand(bl_unsqueeze(bl_arange(bl_at(integers(x), 0)), 1), integers(x)),
        SAME_SIZES)
OP_WITH("DynamicPadOp", "r2,3 r =1,0 =0,2 =2,1", pad(x, y, integers(z), integers(u), integers(v)), SAME_SIZES)
OP_WITH("DynamicReshapeOp", "r2,3 =3,2", bl_reshape(x, integers(y)), SAME_SIZES)
OP("DynamicSliceOp", "r4,4 n n", bl_index_select(bl_index_select(x, 0, window(x, 0, y, 2)), 1, window(x, 1, z, 2)))
OP("DynamicUpdateSliceOp", "r4,4 r2,2 n n",
   bl_index_put(x, BL_TUPLE(bl_unsqueeze(window(x, 0, z, bl_size(y, 0)), 1), window(x, 1, u, bl_size(y, 1))), y))
OP("ExpOp", "r3", bl_exp(x))
OP("Expm1Op", "r3", bl_expm1(x))
OP("FftOp", "c2,3 r2,4", BL_TUPLE(bl_fft_fftn(x), bl_fft_ifftn(x), bl_fft_rfftn(y), bl_fft_irfftn(x)))
OP("FloorOp", "r3", bl_floor(x))
OP_WITH("GatherOp", "r3,4,2 n2,3,2", gather(x, y, BL_TUPLE(1, 2, 2)), OTHER_LAYOUTS)
OP("GetDimensionSizeOp", "r2,3", bl_scalar_tensor(bl_size(x, 1), BL_INT32))
OP("GetTupleElementOp", "r2 r3", bl_at(BL_TUPLE(x, y), 1))
OP("IfOp", "b r3", bl_cond(x, bl_op("sin"), bl_op("exp"), BL_TUPLE(y)))
OP("ImagOp", "c3", is_complex(x) ? bl_imag(x) : bl_zeros_like(x))
ABSENT("InfeedOp", HOST_IO)
OP("IotaOp", "r", bl_expand(bl_arange(5, BL_INT32), BL_TUPLE(4, 5)))
OP("IsFiniteOp", "r3", bl_isfinite(x))
OP("LogOp", "p3", bl_log(x))
OP("Logp1Op", "f3", bl_log1p(x))
OP("LogisticOp", "r3", bl_sigmoid(x))
OP("MapOp", "r2,3 r2,3", BL_CALL(bl_vmap(bl_vmap(bl_op("mul"))), x, y))
OP_WITH("MaxOp", "r3 r3", maximum(x, y), NOT_COMPLEX)
OP_WITH("MinOp", "r3 r3", minimum(x, y), NOT_COMPLEX)
OP("MulOp", "r3 r3", bl_mul(x, y))
OP("NegateOp", "r3", bl_neg(x))
OP("NotOp", "i3", bl_bitwise_not(x))
OP_WITH("OptimizationBarrierOp", "r3", bl_alias(x),
        .note = "the identity; compile may still optimise across it")
OP("OrOp", "i3 i3", bl_bitwise_or(x, y))
ABSENT("OutfeedOp", HOST_IO)
OP("PadOp", "r2,3 r", pad(x, y, BL_TUPLE(0, 1), BL_TUPLE(2, 1), BL_TUPLE(1, 2)))
COLLECTIVE("PartitionIdOp", "r", cast(bl_axis_index("i"), bl_dtype("uint32")), cast(bl_arange(3), bl_dtype("uint32")),
           .note = "partitions are the examples of a named vmap, as replicas are")
OP("PopcntOp", "i3", bl_popcount(x))
OP("PowOp", "p3 r3", bl_pow(x, y))
OP("RealOp", "c3", bl_real(x))
ABSENT("RecvOp", "examples exchange data through collectives; axis_permute is a send with its receive")
OP_WITH("ReduceOp", "r2,3 r",
        BL_TUPLE(bl_add(cast(bl_sum(x, 1), x), y), bl_mul(cast(bl_prod(x, 1), x), y),
          bl_at(bl_scan(bl_fn(fold, NULL), bl_repeat(y, bl_size(x, 0)), bl_t(x)), 0)),
        .note = "a sum, a product, and any other body by scan, here the maximum, which complex numbers lack")
OP_WITH("ReducePrecisionOp", "r3", bl_reduce_precision(x, 6, 22), .rounds = true,
        .note = "as for a cast, the derivative is 1")
COLLECTIVE("ReduceScatterOp", "r2,6", cast(bl_reduce_scatter(split_columns(x), "i"), x),
           bl_stack(bl_chunk(bl_sum(x, 0), 3, 1)),
           .note = "all replicas are one group; other reductions than the sum follow an all_gather")
OP_WITH("ReduceWindowOp", "r5,2 r",
        bl_add(y, cast(bl_sum(bl_slice(bl_unfold(pad(x, y, BL_TUPLE(2, 0), BL_TUPLE(1, 0), BL_TUPLE(1, 0)), 0, 4, 4),
          -1, 0, 4, 3), -1), x)),
        .note = "any reduction can follow the unfold")
OP_WITH("RemainderOp", "r6 p6", bl_fmod(x, y), NOT_COMPLEX)
COLLECTIVE("ReplicaIdOp", "r", cast(bl_axis_index("i"), bl_dtype("uint32")), cast(bl_arange(3), bl_dtype("uint32")),
           .note = NULL)
OP("ReshapeOp", "r2,3", bl_reshape(x, BL_TUPLE(3, 2)))
OP("ReverseOp", "r3,2", bl_flip(x, 1))
OP_WITH("RngOp", "f g",
        BL_TUPLE(bl_lerp(x, y, placed(bl_rand(3, bl_dtype_of(x)))), bl_addcmul(x, y, placed(bl_randn(3, bl_dtype_of(x))))),
        .note = "floats only, differentiated with the draws held fixed")
ABSENT("RngBitGeneratorOp", "a generator's state is no tensor in Batchlift, and random bits have no derivative")
OP("RoundOp", "r6", bl_copysign(bl_add(bl_trunc(x), bl_trunc(bl_mul(bl_nan_to_num(bl_frac(x)), 2))), x))
OP("RoundNearestEvenOp", "r3", bl_round(x))
OP("RsqrtOp", "p3", bl_rsqrt(x))
OP_WITH("ScatterOp", "r3,4,2 n2,3,2 r2,3,2,2",
        BL_TUPLE(scatter(x, y, z, "sum"), scatter(x, y, z, "prod"), scatter(x, y, z, "amax")),
        .note = "by sum or product or, unless complex, minimum or maximum, which take -0 and +0 as equal; "
                "a window spans the last dim")
OP("SelectOp", "b3 r3 r3", bl_where(x, y, z))
OP_WITH("SelectAndScatterOp", "r4,2 r2,2 r", select_and_scatter(x, y, z),
        .note = "selects the first maximum, or the first NaN, and adds; not for bools or complex numbers")
ABSENT("SendOp", "examples exchange data through collectives; axis_permute is a send with its receive")
OP("ShiftLeftOp", "i3 n3", bl_bitwise_left_shift(x, y))
OP("ShiftRightArithmeticOp", "i3 n3", shift_right_arithmetic(x, y))
OP("ShiftRightLogicalOp", "i3 n3", shift_right_logical(x, y))
OP("SignOp", "r3", is_floating(x) ? bl_where(bl_isnan(x), x, bl_copysign(bl_sign(x), x)) : bl_sgn(x))
OP("SineOp", "r3", bl_sin(x))
OP("SliceOp", "r3,4", bl_slice(bl_slice(x, 0, 1, 3), 1, 2, 4))
OP_WITH("SortOp", "r4,2 r4,2", BL_TUPLE(sorted_by(x, x, 0), sorted_by(y, x, 0)),
        .note = "stable, by a key that is not complex, and not by any comparator")
OP_WITH("SqrtOp", "p3", bl_sqrt(x), .note = "libtorch's can be off in the last place")
OP("SubtractOp", "r3 r3", bl_sub(x, y))
OP("TanhOp", "r3", bl_tanh(x))
OP("TransposeOp", "r2,3,2", bl_permute(x, BL_TUPLE(2, 1, 0)))
OP("TriangularSolveOp", "s3,3 r3,2", bl_linalg_solve_triangular(x, y, false))
OP("TupleOp", "r2 r3", BL_TUPLE(x, y))
OP_WITH("UniformDequantizeOp", "i2 p2 i2", bl_mul(bl_sub(cast(x, y), cast(z, y)), y), QUANTISED)
OP_WITH("UniformQuantizeOp", "r2 p2 i2", cast(bl_round(bl_clamp(bl_add(bl_div(x, y), z), -128, 127)), BL_INT8),
        QUANTISED)
OP("WhileOp", "p", bl_while_loop(bl_fn(is_small, NULL), bl_fn(grow, NULL), x))
OP("XorOp", "i3 i3", bl_bitwise_xor(x, y))

GROUP("StableHLO", "Deprecated operations in StableHLO")
OP("BroadcastOp", "r3", bl_expand(x, BL_TUPLE(2, 3)))
ABSENT("CreateTokenOp", NO_TOKENS)
COLLECTIVE("CrossReplicaSumOp", "r2", cast(bl_axis_sum(x, "i"), x), bl_expand_as(bl_sum(x, 0), x), ONE_GROUP)
OP_WITH("DotOp", "r2,3 r3,2", bl_matmul(x, y), NOT_BOOL)
OP_WITH("EinsumOp", "r2,3 r3,4", bl_einsum("ij,jk->ki", BL_TUPLE(x, y)), NOT_BOOL)
OP_WITH("TorchIndexSelectOp", "r2,3 n2,2", bl_index(x, BL_TUPLE(BL_NONE, bl_squeeze(window(x, 1, y, 1), -1))),
        .note = "batch dimensions need a vmap")
OP("UnaryEinsumOp", "r2,3,3", cast(bl_einsum("ijj->i", BL_TUPLE(x)), x))

GROUP("CHLO", "Binary Element-wise Operations")
OP("BroadcastAddOp", "r2,1 r3", bl_add(x, y))
OP_WITH("BroadcastAtan2Op", "r2,1 r3", bl_atan2(x, y), NOT_COMPLEX)
OP("BroadcastDivOp", "r2,1 p3", divide(x, y))
OP_WITH("BroadcastMaxOp", "r2,1 r3", maximum(x, y), NOT_COMPLEX)
OP_WITH("BroadcastMinOp", "r2,1 r3", minimum(x, y), NOT_COMPLEX)
OP("BroadcastMulOp", "r2,1 r3", bl_mul(x, y))
OP("BroadcastNextAfterOp", "r2,1 r3", bl_nextafter(x, y))
OP_WITH("BroadcastPolygammaOp", "n2,1 p3", polygamma(x, y), SERIES)
OP("BroadcastPowOp", "p2,1 r3", bl_pow(x, y))
OP_WITH("BroadcastRemOp", "r2,1 p3", bl_fmod(x, y), NOT_COMPLEX)
OP("BroadcastShiftLeftOp", "i2,1 n3", bl_bitwise_left_shift(x, y))
OP("BroadcastShiftRightArithmeticOp", "i2,1 n3", shift_right_arithmetic(x, y))
OP("BroadcastShiftRightLogicalOp", "i2,1 n3", shift_right_logical(x, y))
OP("BroadcastSubOp", "r2,1 r3", bl_sub(x, y))
OP_WITH("BroadcastZetaOp", "g2,1 p3", zeta(x, y), SERIES)

GROUP("CHLO", "Binary Logical Element-wise Operations")
OP("BroadcastAndOp", "b2,1 b3", bl_bitwise_and(x, y))
OP("BroadcastOrOp", "b2,1 b3", bl_bitwise_or(x, y))
OP("BroadcastXorOp", "b2,1 b3", bl_bitwise_xor(x, y))

GROUP("CHLO", "Non-broadcasting Binary Operations")
OP("NextAfterOp", "r3 r3", bl_nextafter(x, y))
OP_WITH("PolygammaOp", "n4 p4", polygamma(x, y), SERIES)
OP_WITH("ZetaOp", "g3 p3", zeta(x, y), SERIES)

GROUP("CHLO", NULL)
OP("ComplexOp", "r2,1 r3", bl_complex(x, y))

GROUP("CHLO", "Unary Element-wise Operations")
OP("AcosOp", "f3", bl_acos(x))
OP("AcoshOp", "g3", bl_acosh(x))
OP("AsinOp", "f3", bl_asin(x))
OP("AsinhOp", "r3", bl_asinh(x))
OP("AtanOp", "r3", bl_atan(x))
OP("AtanhOp", "f3", bl_atanh(x))
OP_WITH("BesselI1eOp", "r3", bl_special_i1e(x), NOT_COMPLEX)
OP("ConjOp", "c3", bl_conj(x))
OP("CoshOp", "r3", bl_cosh(x))
OP("SinhOp", "r3", bl_sinh(x))
OP("TanOp", "f3", bl_tan(x))
OP("ConstantOp", "r", bl_tensor(BL_FLOAT32, BL_TUPLE(2, 2), (float[]){0, 1, 2, 3}))
OP("ConstantLikeOp", "r3", bl_full_like(x, 1.5, BL_FLOAT32))
OP_WITH("DigammaOp", "p3", bl_digamma(x), .note = "at a pole it has libtorch's infinity or NaN")
OP("ErfOp", "r3", bl_erf(x))
OP("ErfInvOp", "f3", bl_erfinv(x))
OP("ErfcOp", "r3", bl_erfc(x))
OP("IsInfOp", "r3", bl_isinf(x))
OP("IsNegInfOp", "r3", bl_isneginf(x))
OP("IsPosInfOp", "r3", bl_isposinf(x))
OP("LgammaOp", "p3", bl_lgamma(x))

GROUP("CHLO", NULL)
OP_WITH("BroadcastCompareOp", "r2,1 r3",
        BL_TUPLE(bl_eq(x, y), bl_ne(x, y), bl_lt(x, y), bl_le(x, y), bl_gt(x, y), bl_ge(x, y),
          bl_lt(total_order(x), total_order(y))),
        COMPARISONS)
OP("BroadcastSelectOp", "b2,1 r3 r", bl_where(x, y, z))
OP_WITH("TopKOp", "r2,5", top_k(x, 2), NOT_COMPLEX)
