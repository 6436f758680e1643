/* Reductions. */
#include "kinds.h"

#include <math.h>
#include <string.h>

/* Scans by doubling: after the round with the step k, each element covers the 2k that end in it. */

/* The scanned dim last; a 0-dim tensor gets one. */
static bl_value in_rows(const op_call *c, bl_value x) {
    return bl_transpose(bl_atleast_1d(x), arg(c, "dim"), -1);
}

static bl_value from_rows(const op_call *c, bl_value rows) {
    return bl_reshape_as(bl_transpose(rows, arg(c, "dim"), -1), arg(c, "self"));
}

static bl_value earlier(bl_value rows, int64_t step, double fill) {
    return bl_constant_pad_nd(bl_slice(rows, -1, 0, -step), BL_TUPLE(step, 0), fill);
}

/* libtorch's formulas scale a whole row alike, or take logs of the cotangent. Here each sum is
 * scaled by its own result, so it is near 1. */
static bl_value running_log_sum(op_call *c) {
    bl_value result = in_rows(c, plain_result(c, 0)), logs = widened(result);
    bl_value finite = bl_logical_not(bl_isinf(logs)); /* a NaN passes on to the slopes */
    bl_value sums = bl_exp(bl_where(finite, bl_sub(in_rows(c, arg(c, "self")), logs), -INFINITY));
    for (int64_t step = 1; step < bl_size(logs, -1); step *= 2) {
        bl_value decay = bl_where(finite, bl_exp(bl_sub(earlier(logs, step, -INFINITY), logs)), 0);
        sums = bl_addcmul(sums, earlier(sums, step, 0), decay);
    }
    return from_rows(c, bl_add(result, variation(bl_log(bl_where(finite, sums, 1)))));
}

/* The product rule, where libtorch divides by each factor. */
static bl_value cumprod_tangent(op_call *c) {
    bl_value dtype = has_arg(c, "dtype") ? arg(c, "dtype") : arg(c, "self");
    bl_value products = in_rows(c, widened(cast(arg(c, "self"), dtype)));
    bl_value tangents = in_rows(c, cast(tangent(c, "self"), products));
    for (int64_t step = 1; step < bl_size(products, -1); step *= 2) {
        bl_value before = earlier(products, step, 1);
        tangents = bl_addcmul(bl_mul(tangents, before), earlier(tangents, step, 0), products);
        products = bl_mul(products, before);
    }
    return bl_clone(from_rows(c, tangents));
}

static bool pulls_back_real_dims(const op_call *c) {
    return !in_forward_mode(c) && is_real(c) && bl_rank(arg(c, "self")) > 0 &&
           item_count(arg(c, "dim")) > 0;
}

typedef struct saved_log_sum {
    bl_value x, result, over;
} saved_log_sum;

static bl_value log_sum_and_saved(void *call) {
    const op_call *c = call;
    bl_value result = forward(c);
    return BL_TUPLE(BL_TUPLE(result), PACK(saved_log_sum, arg(c, "self"), result, arg(c, "dim")));
}

/* A large result has lost the log of the sum to rounding, so the shares are made to add up to 1. */
static bl_value log_sum_pullback(bl_value state, bl_value args) {
    saved_log_sum saved = UNPACK(saved_log_sum, state);
    bl_value cotangent = bl_at(bl_at(args, 0), 0);
    if (is_none(cotangent)) {
        return BL_TUPLE(BL_NONE);
    }
    dims kept = sizes_of(saved.x), reduced = dims_of(saved.over);
    for (int i = 0; i < reduced.count; i++) {
        kept.at[wrap_dim(reduced.at[i], kept.count)] = 1;
    }
    bl_value shares = bl_exp(bl_sub(saved.x, bl_reshape(saved.result, dims_value(&kept))));
    bl_value total = bl_sum(shares, saved.over, bl_bool(true));
    return BL_TUPLE(bl_mul(shares, bl_div(bl_reshape_as(cotangent, total), total)));
}

static bl_value logsumexp(op_call *c) {
    return with_pullback(c, 1, log_sum_and_saved, log_sum_pullback);
}

/* A slice that is left alone must not meet the norm's kink at zero. */
static bl_value renorm(op_call *c) {
    bl_value x = widened(arg(c, "self"));
    dims others = {0};
    for (int64_t dim = 0; dim < bl_rank(x); dim++) {
        if (dim != wrap_dim(arg_int(c, "dim"), bl_rank(x))) {
            dims_append(&others, dim);
        }
    }
    bl_value over = dims_value(&others), p = arg(c, "p"), limit = arg(c, "maxnorm");
    bl_value exceeds = bl_gt(bl_linalg_vector_norm(bl_detach(x), p, over, bl_bool(true)), limit);
    bl_value norms = bl_linalg_vector_norm(bl_where(exceeds, x, 1), p, over, bl_bool(true));
    return bl_where(exceeds, bl_div(bl_mul(x, limit), bl_add(norms, 1e-7)), x);
}

static bl_value logcumsumexp(op_call *c) {
    return forward_to(c, "logcumsumexp");
}

static bl_value extremes(op_call *c) {
    bl_value over = is_given(c, "dim") ? BL_TUPLE(arg(c, "dim")) : BL_EMPTY;
    bl_value keep = takes(c, "keepdim") ? arg(c, "keepdim") : BL_DEFAULT;
    return BL_TUPLE(bl_amin(arg(c, "self"), over, keep), bl_amax(arg(c, "self"), over, keep));
}

static bl_value power_sum(op_call *c) {
    bl_value x = has_arg(c, "dtype") ? cast(arg(c, "self"), arg(c, "dtype")) : arg(c, "self");
    /* An even power is smooth at zero, which it would not be after abs. */
    x = is_real(c) && fmod(arg_float(c, "ord"), 2) == 0 ? x : bl_abs(x);
    return bl_sum(bl_pow(x, arg(c, "ord")), arg(c, "dim"), arg(c, "keepdim"));
}

static bl_value given_or(const op_call *c, const char *name, bl_value otherwise) {
    return is_given(c, name) ? arg(c, name) : otherwise;
}

static bl_value vector_norm(op_call *c) {
    return bl_linalg_vector_norm(arg(c, "self"), given_or(c, "p", bl_int(2)),
                                 given_or(c, "dim", BL_NONE), given_or(c, "keepdim", BL_DEFAULT),
                                 given_or(c, "dtype", BL_NONE));
}

static bool is_nested_high_norm(const op_call *c) {
    double p = bl_as_float(given_or(c, takes(c, "ord") ? "ord" : "p", bl_int(2)));
    return when_nested(c) && is_real(c) && p > 2 && isfinite(p) && bl_numel(arg(c, "self")) > 0;
}

/* libtorch's x |x|^(p - 2) has no slope at a zero element, and its powers overflow early. Here
 * they are of x over its largest element. */
static bl_value high_norm(op_call *c) {
    bl_value result = plain_result(c, 0), over = given_or(c, "dim", BL_EMPTY);
    bl_value x = widened(cast(arg(c, "self"), result));
    bl_value scale = bl_amax(bl_abs(bl_detach(x)), over, bl_bool(true));
    bl_value regular = bl_logical_and(bl_ne(scale, 0), bl_ne(scale, INFINITY));
    scale = bl_where(regular, scale, 1);
    double p = arg_float(c, "ord");
    bl_value powers = bl_pow(bl_abs(bl_where(regular, bl_div(x, scale), 1)), p);
    bl_value ratio = bl_pow(bl_sum(powers, over, bl_bool(true)), 1 / p);
    return bl_add(result, bl_reshape_as(bl_mul(variation(ratio), scale), result));
}

static bool needs_vector_norm(const op_call *c) {
    return (in_forward_mode(c) && !takes(c, "dim")) || is_nested_high_norm(c);
}

static bool names_no_dim(const op_call *c) {
    return has_arg(c, "dim") && item_count(arg(c, "dim")) == 0;
}

/* The kernels reduce all dims for an empty list, and the formulas none. */
static bl_value over_all_dims(op_call *c) {
    set_arg(c, "dim", BL_NONE);
    return forward(c);
}

static bl_value weighted_bincount(op_call *c) {
    bl_value counts = plain_result(c, 0);
    return bl_index_add(bl_zeros_like(counts), 0, cast(arg(c, "self"), BL_INT64),
                        cast(arg(c, "weights"), counts));
}

/* Except in a product, each element's share of its segment's gradient is piecewise constant. */
static bool has_constant_shares(const op_call *c) {
    return strcmp(bl_as_string(arg(c, "reduce")), "prod") != 0 ||
           (!is_tracked(c, "data") && !is_tracked(c, "output") && !when_nested(c));
}

static bl_value segment_reduce_backward(op_call *c) {
    bl_value grad = arg(c, "grad");
    bl_value data = constant(c, "data");
    bl_value ends = has_arg(c, "offsets") ? bl_slice(arg(c, "offsets"), -1, 1)
                                          : bl_cumsum(arg(c, "lengths"), -1);
    int64_t axis = bl_rank(ends) - 1;
    dims shape = sizes_of(data);
    shape.count = (int)axis + 1;
    bl_value positions = bl_cumsum(bl_new_ones(ends, dims_value(&shape)), -1);
    bl_value segments = bl_searchsorted(bl_contiguous(cast(ends, BL_INT64)), positions);
    segments = bl_clamp_max(segments, bl_size(ends, -1) - 1);
    while (shape.count < bl_rank(data)) {
        dims_append(&shape, 1);
    }
    segments = bl_expand_as(bl_reshape(segments, dims_value(&shape)), data);
    set_arg(c, "grad", bl_ones_like(grad));
    set_arg(c, "data", data);
    set_arg(c, "output", constant(c, "output"));
    return bl_mul(forward(c), bl_gather(grad, axis, segments));
}

#define COUNTS_VALUES NOT_DIFFERENTIABLE("it jumps whenever a value crosses the edge of a bin")
#define MERGES_VALUES NOT_DIFFERENTIABLE("the least change to equal values changes its shape")

static const derivative_entry table[] = {
    {"logsumexp", REPLACED(pulls_back_real_dims, logsumexp)},
    {"logcumsumexp", DEFINED(is_real, running_log_sum)},
    {"cumprod", TANGENT(in_forward_mode, cumprod_tangent)},
    {"renorm", DEFINED(when_nested, renorm)},
    {"_logcumsumexp", DEFINED(always, logcumsumexp)},
    {"aminmax", DEFINED(always, extremes)},
    {"_aminmax", DEFINED(always, extremes)},
    {"_aminmax.dim", DEFINED(always, extremes)},
    {"linalg__powsum", DEFINED(always, power_sum)},
    {"var.correction", REPLACED(names_no_dim, over_all_dims)},
    {"std.correction", REPLACED(names_no_dim, over_all_dims)},
    {"var_mean.correction", REPLACED(names_no_dim, over_all_dims)},
    {"std_mean.correction", REPLACED(names_no_dim, over_all_dims)},
    {"linalg_vector_norm", DEFINED(is_nested_high_norm, high_norm)},
    {"norm.Scalar", DEFINED(needs_vector_norm, vector_norm)},
    {"norm.ScalarOpt_dtype", DEFINED(needs_vector_norm, vector_norm)},
    {"norm.ScalarOpt_dim", DEFINED(needs_vector_norm, vector_norm)},
    {"norm.ScalarOpt_dim_dtype", DEFINED(needs_vector_norm, vector_norm)},
    {"bincount", DEFINED(always, weighted_bincount)},
    {"segment_reduce", TRANSPOSED},
    {"_segment_reduce_backward", DEFINED(has_constant_shares, segment_reduce_backward)},
    {"histogram.bin_ct", COUNTS_VALUES},
    {"histogram.bins_tensor", COUNTS_VALUES},
    {"_histogramdd_from_bin_cts", COUNTS_VALUES},
    {"_histogramdd_from_bin_tensors", COUNTS_VALUES},
    {"_unique", MERGES_VALUES},
    {"_unique2", MERGES_VALUES},
    {"unique_dim", MERGES_VALUES},
    {"unique_consecutive", MERGES_VALUES},
    {"unique_dim_consecutive", MERGES_VALUES},
};
DERIVATIVE_RULES(table);
