/* Reductions and scans. */
#include "kinds.h"

#include <math.h>
#include <string.h>

/* Unlike libtorch, runtimes add one term after another, so a longer sum drifts in float32. */
enum { LONGEST_FLOAT32_SUM = 4096 };

static bl_value input(const op_call *c) {
    bl_value x = arg(c, "self");
    return is_given(c, "dtype") ? cast(x, arg(c, "dtype")) : x;
}

static bl_value widened(const op_call *c) {
    return onnx_cast(c, arg(c, "self"), working_dtype(arg(c, "self")));
}

/* `self` in the result's dtype, reduced in `dtype` by the rule's operator. */
static bl_value reduced_in(const op_call *c, bl_value dtype) {
    bl_value x = onnx_cast(c, arg(c, "self"), result_like(c, 0));
    if (bl_rank(arg(c, "self")) == 0)
        return x;
    return emit_reduced(c, onnx_rule_of(c)->name, onnx_cast(c, x, dtype), dtype);
}

/* Runtimes add and multiply integers as doubles, which is exact only for a sum of narrow ones. */
static bl_value sum(op_call *c) {
    bl_value like = result_like(c, 0);
    if (is_floating(like))
        return reduced_in(c, reduced_count(c) > LONGEST_FLOAT32_SUM ? BL_FLOAT64
                                                                    : working_dtype(like));
    bool narrow = dtype_size(arg(c, "self")) <= 2 && !is_floating(arg(c, "self"));
    return narrow && dtype_size(like) == 8 ? reduced_in(c, BL_INT64) : DECLINE;
}

static bl_value product(op_call *c) {
    bl_value like = result_like(c, 0);
    return is_floating(like) ? reduced_in(c, working_dtype(like)) : DECLINE;
}

/* Along each dim, the first half combined with the second until one element is left. */
static bl_value in_halves(const op_call *c, const char *combine, int64_t neutral) {
    bl_value x = cast(arg(c, "self"), result_like(c, 0));
    dims over = dims_of(reduced_dims(c));
    for (int i = 0; i < over.count; i++) {
        int64_t dim = over.at[i];
        for (int64_t size = bl_size(x, dim); size > 1; size = (size + 1) / 2) {
            if (size % 2)
                x = bl_cat(BL_TUPLE(x, bl_full_like(bl_narrow(x, dim, 0, 1), neutral)), dim);
            x = bl_apply(bl_op(combine), bl_chunk(x, 2, dim));
        }
    }
    return x;
}

static bl_value integer_sum(op_call *c) {
    return in_halves(c, "add.Tensor", 0);
}

static bl_value integer_product(op_call *c) {
    return in_halves(c, "mul.Tensor", 1);
}

static bl_value unless_nan(const op_call *c, bl_value plain, bl_value with_nan) {
    bl_value found = emit_reduced(c, "ReduceMax", nan_flags(c, widened(c), BL_INT32), BL_INT32);
    return EMIT(c, "Where", onnx_cast(c, found, BL_BOOL), with_nan, plain);
}

static bl_value extreme(op_call *c) {
    bl_value x = arg(c, "self"), plain = reduced_in(c, working_dtype(x));
    return is_floating(x) && bl_rank(x) > 0 ? unless_nan(c, plain, bl_float(NAN)) : plain;
}

static bl_value position_of_extreme(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value attributes = BL_DICT("axis", bl_at(axis_of(c), 0), "keepdims", arg(c, "keepdim"));
    bl_value plain = emit_operation(c, onnx_rule_of(c)->name, BL_TUPLE(widened(c)), attributes);
    if (!is_floating(arg(c, "self")))
        return plain;
    bl_value flags = nan_flags(c, widened(c), BL_INT32);
    return unless_nan(c, plain, emit_operation(c, "ArgMax", BL_TUPLE(flags), attributes));
}

/* libtorch keeps the running result of float32 in a double. */
static bl_value scan(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value like = result_like(c, 0), axis = onnx_cast(c, bl_at(axis_of(c), 0), BL_INT64);
    bl_value dtype = bl_same(bl_dtype_of(like), BL_FLOAT32) ? BL_FLOAT64 : working_dtype(like);
    bl_value x = onnx_cast(c, onnx_cast(c, arg(c, "self"), like), dtype);
    return emit_typed(c, onnx_rule_of(c)->name, BL_TUPLE(x, axis), BL_NONE, dtype);
}

static bl_value extreme_with_position(op_call *c) {
    bool largest = strcmp(c->op->stem, "max") == 0;
    bl_value x = cast(input(c), working_dtype(input(c))), dim = arg(c, "dim");
    return largest ? BL_TUPLE(bl_amax(x, dim), bl_argmax(x, dim))
                   : BL_TUPLE(bl_amin(x, dim), bl_argmin(x, dim));
}

static bl_value both_extremes(op_call *c) {
    return BL_TUPLE(bl_amin(input(c), reduced_dims(c)), bl_amax(input(c), reduced_dims(c)));
}

static bl_value total(const op_call *c, bl_value x) {
    return bl_sum_dim_IntList(x, reduced_dims(c), bl_bool(true));
}

static bl_value count_nonzero(op_call *c) {
    return total(c, bl_ne(input(c), 0));
}

/* Unlike other reductions, these reduce over nothing when given no dims. */
static bl_value any_or_all(op_call *c) {
    bl_value truths = cast(input(c), BL_BOOL);
    if (takes(c, "dim") && is_tuple(arg(c, "dim")) && item_count(arg(c, "dim")) == 0)
        return truths;
    return strstr(c->op->stem, "any") ? bl_amax(truths, reduced_dims(c))
                                      : bl_amin(truths, reduced_dims(c));
}

static bl_value sum_without_nan(op_call *c) {
    return total(c, bl_masked_fill(input(c), bl_isnan(arg(c, "self")), 0));
}

/* In double precision, as in libtorch: a deviation may be a float32 where its square is not. */
static bl_value variance_and_mean(op_call *c) {
    bl_value x = cast(input(c), BL_FLOAT64);
    bl_value mean = bl_mean_dim(x, reduced_dims(c), bl_bool(true)), centred = bl_sub(x, mean);
    double freedom =
        (double)reduced_count(c) - (has_arg(c, "correction") ? arg_float(c, "correction") : 1);
    return BL_TUPLE(bl_div(total(c, bl_mul(centred, centred)), fmax(freedom, 0)), mean);
}

static bl_value deviation_and_mean(op_call *c) {
    bl_value both = variance_and_mean(c);
    return BL_TUPLE(bl_sqrt(bl_at(both, 0)), bl_at(both, 1));
}

static bl_value log_of_summed_exps(op_call *c) {
    bl_value x = cast(input(c), working_dtype(result_like(c, 0)));
    bl_value peak = bl_amax(x, reduced_dims(c), bl_bool(true));
    peak = bl_masked_fill(peak, bl_isinf(peak), 0);
    return bl_add(bl_log(total(c, bl_exp(bl_sub(x, peak)))), peak);
}

static bl_value norm(op_call *c) {
    double p = takes(c, "ord") ? arg_float(c, "ord") : has_arg(c, "p") ? arg_float(c, "p") : 2;
    bl_value x = cast(input(c), working_dtype(input(c)));
    if (p == 0)
        return count_nonzero(c);
    if (reduced_count(c) == 1)
        return bl_abs(x);
    if (p == 2)
        return bl_sqrt(total(c, bl_mul(x, x)));
    if (isinf(p))
        return p > 0 ? bl_amax(bl_abs(x), reduced_dims(c)) : bl_amin(bl_abs(x), reduced_dims(c));
    return p == 1 ? total(c, bl_abs(x)) : bl_pow(total(c, bl_pow(bl_abs(x), p)), 1 / p);
}

static bl_value trace(op_call *c) {
    return bl_sum_default(bl_diagonal(input(c)));
}

static const onnx_entry table[] = {
    {"sum", {sum, integer_sum, "ReduceSum"}},
    {"sum.dim_IntList", {sum, integer_sum, "ReduceSum"}},
    {"mean", EMITTED_WITH(sum, "ReduceMean")},
    {"mean.dim", EMITTED_WITH(sum, "ReduceMean")},
    {"prod", {product, integer_product, "ReduceProd"}},
    {"prod.dim_int", {product, integer_product, "ReduceProd"}},
    {"max", EMITTED_WITH(extreme, "ReduceMax")},
    {"amax", EMITTED_WITH(extreme, "ReduceMax")},
    {"min", EMITTED_WITH(extreme, "ReduceMin")},
    {"amin", EMITTED_WITH(extreme, "ReduceMin")},
    {"argmax", {position_of_extreme, flattened, "ArgMax"}},
    {"argmin", {position_of_extreme, flattened, "ArgMin"}},
    {"max.dim", COMPOSED(extreme_with_position)},
    {"min.dim", COMPOSED(extreme_with_position)},
    {"aminmax", COMPOSED(both_extremes)},
    {"any", COMPOSED(any_or_all)},
    {"any.dim", COMPOSED(any_or_all)},
    {"any.dims", COMPOSED(any_or_all)},
    {"_is_any_true", COMPOSED(any_or_all)},
    {"all", COMPOSED(any_or_all)},
    {"all.dim", COMPOSED(any_or_all)},
    {"all.dims", COMPOSED(any_or_all)},
    {"_is_all_true", COMPOSED(any_or_all)},
    {"count_nonzero", COMPOSED(count_nonzero)},
    {"count_nonzero.dim_IntList", COMPOSED(count_nonzero)},
    {"nansum", COMPOSED(sum_without_nan)},
    {"var.correction", COMPOSED(variance_and_mean)},
    {"var_mean.correction", COMPOSED(variance_and_mean)},
    {"std.correction", COMPOSED(deviation_and_mean)},
    {"std_mean.correction", COMPOSED(deviation_and_mean)},
    {"logsumexp", COMPOSED(log_of_summed_exps)},
    {"linalg_vector_norm", COMPOSED(norm)},
    {"norm.Scalar", COMPOSED(norm)},
    {"norm.ScalarOpt_dtype", COMPOSED(norm)},
    {"norm.ScalarOpt_dim", COMPOSED(norm)},
    {"norm.ScalarOpt_dim_dtype", COMPOSED(norm)},
    {"dist", AS_IN_LIBTORCH},
    {"trace", COMPOSED(trace)},

    {"cumsum", {scan, flattened, "CumSum"}},
    {"cumprod", {scan, flattened, "CumProd", .opset = 26}},
};
ONNX_RULES(table);
