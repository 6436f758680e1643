/* Reductions. */
#include "kinds.h"

#include <string.h>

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
    return bl_sum(bl_pow(bl_abs(x), arg(c, "ord")), arg(c, "dim"), arg(c, "keepdim"));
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
    {"_logcumsumexp", DEFINED(always, logcumsumexp)},
    {"aminmax", DEFINED(always, extremes)},
    {"_aminmax", DEFINED(always, extremes)},
    {"_aminmax.dim", DEFINED(always, extremes)},
    {"linalg__powsum", DEFINED(always, power_sum)},
    {"var.correction", REPLACED(names_no_dim, over_all_dims)},
    {"std.correction", REPLACED(names_no_dim, over_all_dims)},
    {"var_mean.correction", REPLACED(names_no_dim, over_all_dims)},
    {"std_mean.correction", REPLACED(names_no_dim, over_all_dims)},
    {"norm.Scalar", TRANSPOSED},
    {"norm.ScalarOpt_dtype", TRANSPOSED},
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
