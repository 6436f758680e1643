/* Reductions, scans and sorting. */
#include "kinds.h"

#include <math.h>
#include <string.h>

static bl_value input(const op_call *c) {
    bl_value x = arg(c, "self");
    return is_given(c, "dtype") ? cast(x, arg(c, "dtype")) : x;
}

static bl_value widened(const op_call *c) {
    return onnx_cast(c, arg(c, "self"), working_dtype(arg(c, "self")));
}

/* For the operators that need a dim: the call again on `self` as a vector. */
static bl_value flattened(op_call *c) {
    set_arg(c, "self", bl_reshape(arg(c, "self"), BL_TUPLE(-1)));
    set_arg(c, "dim", bl_int(0));
    return forward(c);
}

static bool has_axis(const op_call *c) {
    return has_arg(c, "dim") && bl_rank(arg(c, "self")) > 0;
}

/* ONNX leaves open what a NaN does to an extreme, while in libtorch it wins. */
static bl_value nan_flags(const op_call *c) {
    return onnx_cast(c, emit_typed(c, "IsNaN", BL_TUPLE(widened(c)), BL_NONE, BL_BOOL), BL_INT32);
}

static bl_value unless_nan(const op_call *c, bl_value plain, bl_value with_nan) {
    bl_value found = emit_reduced(c, "ReduceMax", nan_flags(c), BL_INT32);
    return EMIT(c, "Where", onnx_cast(c, found, BL_BOOL), with_nan, plain);
}

static bl_value extreme(op_call *c) {
    bool plain = !is_floating(arg(c, "self")) || bl_rank(arg(c, "self")) == 0;
    return plain ? emit_reduction(c) : unless_nan(c, emit_reduction(c), bl_float(NAN));
}

static bl_value position_of_extreme(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value attributes = BL_DICT("axis", bl_at(axis_of(c), 0), "keepdims", arg(c, "keepdim"));
    bl_value plain = emit_operation(c, onnx_rule_of(c)->name, BL_TUPLE(widened(c)), attributes);
    if (!is_floating(arg(c, "self")))
        return plain;
    return unless_nan(c, plain, emit_operation(c, "ArgMax", BL_TUPLE(nan_flags(c)), attributes));
}

static bl_value scan(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value axis = onnx_cast(c, bl_at(axis_of(c), 0), BL_INT64);
    bl_value x = onnx_cast(c, arg(c, "self"), result_like(c, 0));
    return EMIT(c, onnx_rule_of(c)->name, onnx_cast(c, x, working_dtype(result_like(c, 0))), axis);
}

/* TopK puts the first of equal elements first, as a stable sort does. */
static bl_value top(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value count = BL_TUPLE(bl_size(result_like(c, 0), arg_int(c, "dim")));
    int64_t largest = arg_int(c, takes(c, "largest") ? "largest" : "descending");
    return onnx_apply(c, "TopK", BL_TUPLE(widened(c), count),
                      BL_DICT("axis", bl_at(axis_of(c), 0), "largest", largest),
                      BL_TUPLE(working_dtype(arg(c, "self")), BL_INT64));
}

static bl_value kth_smallest(op_call *c) {
    bl_value x = bl_atleast_1d(arg(c, "self")), dim = arg(c, "dim");
    bl_value smallest = bl_topk(x, arg(c, "k"), dim, bl_bool(false));
    return BL_TUPLE(bl_select(bl_at(smallest, 0), dim, -1), bl_select(bl_at(smallest, 1), dim, -1));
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

static bl_value variance_and_mean(op_call *c) {
    bl_value x = cast(input(c), working_dtype(input(c)));
    bl_value mean = bl_mean_dim(x, reduced_dims(c), bl_bool(true)), centred = bl_sub(x, mean);
    TRY(mean);
    int64_t count = bl_numel(x) / bl_numel(mean);
    double freedom = (double)count - (has_arg(c, "correction") ? arg_float(c, "correction") : 1);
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
    if (p == 2)
        return bl_sqrt(total(c, bl_mul(x, x)));
    if (isinf(p))
        return p > 0 ? bl_amax(bl_abs(x), reduced_dims(c)) : bl_amin(bl_abs(x), reduced_dims(c));
    return p == 1 ? total(c, bl_abs(x)) : bl_pow(total(c, bl_pow(bl_abs(x), p)), 1 / p);
}

/* The number of boundaries before each value. */
static bl_value search_sorted(op_call *c) {
    bl_value boundaries = arg(c, takes(c, "boundaries") ? "boundaries" : "sorted_sequence");
    bl_value values = bl_unsqueeze(arg(c, "self"), -1);
    boundaries = bl_rank(boundaries) > 1 ? bl_unsqueeze(boundaries, -2) : boundaries;
    bool right =
        arg_int(c, "right") || (takes(c, "side") && bl_same(arg(c, "side"), bl_string("right")));
    /* A NaN, as the value, comes after them all. */
    bl_value later = right ? bl_gt(boundaries, values) : bl_ge(boundaries, values);
    return bl_sum_dim_IntList(bl_logical_not(later), -1);
}

static bl_value trace(op_call *c) {
    return bl_sum_default(bl_diagonal(input(c)));
}

static const onnx_entry table[] = {
    {"sum", REDUCES("ReduceSum")},
    {"sum.dim_IntList", REDUCES("ReduceSum")},
    {"mean", REDUCES("ReduceMean")},
    {"mean.dim", REDUCES("ReduceMean")},
    {"prod", REDUCES("ReduceProd")},
    {"prod.dim_int", REDUCES("ReduceProd")},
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
    {"topk", {top, flattened}},
    {"sort", {top, flattened}},
    {"sort.stable", {top, flattened}},
    {"searchsorted.Tensor", COMPOSED(search_sorted)},
    {"bucketize.Tensor", COMPOSED(search_sorted)},
    {"kthvalue", COMPOSED(kth_smallest)},
};
ONNX_RULES(table);
