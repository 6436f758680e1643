/* Losses and their backward ops. */
#include "kinds.h"

enum { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM };

static bl_value reduced(const op_call *c, bl_value terms) {
    int64_t reduction = arg_int(c, "reduction");
    terms = is_given(c, "weight") ? bl_mul(terms, arg(c, "weight")) : terms;
    return reduction == REDUCE_NONE   ? terms
           : reduction == REDUCE_MEAN ? bl_mean_default(terms)
                                      : bl_sum_default(terms);
}

static bl_value gradient(const op_call *c, bl_value slope) {
    bl_value grad = arg(c, "grad_output");
    if (!is_floating(result_like(c, 0)))
        return fail("it rounds integers");
    if (arg_int(c, "reduction") == REDUCE_MEAN)
        grad = bl_div(grad, bl_numel(arg(c, "self")));
    return bl_mul(is_given(c, "weight") ? bl_mul(slope, arg(c, "weight")) : slope, grad);
}

static bl_value error_of(const op_call *c) {
    return bl_sub(arg(c, "self"), arg(c, "target"));
}

static bl_value mse(op_call *c) {
    bl_value error = error_of(c);
    return reduced(c, bl_mul(error, error));
}

static bl_value mse_backward(op_call *c) {
    return gradient(c, bl_mul(error_of(c), 2));
}

/* The slope of Huber's loss, and that of smooth L1, which is the same divided by the width. */
static bl_value robust_slope(const op_call *c, bl_value error) {
    double width = arg_float(c, takes(c, "delta") ? "delta" : "beta");
    if (width == 0)
        return bl_sign(error);
    bl_value clipped = bl_clamp(error, -width, width);
    return takes(c, "delta") ? clipped : bl_div(clipped, width);
}

static bl_value robust(op_call *c) {
    bl_value size = bl_abs(error_of(c));
    bl_value inner = bl_clamp_max(size, arg(c, takes(c, "delta") ? "delta" : "beta"));
    return reduced(c, bl_mul(robust_slope(c, size), bl_sub(size, inner, 0.5)));
}

static bl_value robust_backward(op_call *c) {
    return gradient(c, robust_slope(c, error_of(c)));
}

static bl_value negated_margin(const op_call *c) {
    return bl_neg(bl_mul(arg(c, "self"), arg(c, "target")));
}

static bl_value soft_margin(op_call *c) {
    return reduced(c, bl_log1p(bl_exp(negated_margin(c))));
}

static bl_value soft_margin_backward(op_call *c) {
    return gradient(c, bl_mul(bl_neg(arg(c, "target")), bl_sigmoid(negated_margin(c))));
}

/* libtorch bounds the logarithms and the denominator, so that a certain guess stays finite. */
static bl_value binary_cross_entropy(op_call *c) {
    bl_value p = arg(c, "self"), target = bl_reshape_as(arg(c, "target"), p);
    bl_value miss = bl_mul(bl_sub(target, 1), bl_clamp_min(bl_log1p(bl_neg(p)), -100));
    return reduced(c, bl_addcmul(miss, target, bl_clamp_min(bl_log(p), -100), -1));
}

static bl_value binary_cross_entropy_backward(op_call *c) {
    bl_value p = arg(c, "self"), error = bl_sub(p, bl_reshape_as(arg(c, "target"), p));
    return gradient(c, bl_div(error, bl_clamp_min(bl_mul(p, bl_rsub(p, 1)), (double)1e-12F)));
}

/* Negative log likelihood: self is [N, C, ...] or [C] ---------------------------------------- */

/* Each has the shape of self, with 1 for the classes. */
typedef struct labels {
    int64_t dim;
    bl_value ignored, classes, weights;
} labels;

static labels labels_of(const op_call *c) {
    bl_value x = arg(c, "self");
    labels l = {.dim = bl_rank(x) > 1};
    dims sizes = sizes_of(x);
    sizes.at[l.dim] = 1;
    bl_value target = bl_reshape(cast(arg(c, "target"), BL_INT64), dims_value(&sizes));
    l.ignored = bl_eq(target, arg(c, "ignore_index"));
    l.classes = bl_masked_fill(target, l.ignored, 0);
    /* Any other negative label is to fail, where ONNX would count it from the end. */
    l.classes = bl_masked_fill(l.classes, bl_lt(l.classes, 0), bl_size(x, l.dim));
    l.weights = has_arg(c, "weight") ? bl_take(arg(c, "weight"), l.classes)
                                     : bl_ones_like(target, bl_dtype_of(x));
    return l;
}

static bl_value nll(op_call *c) {
    labels l = labels_of(c);
    bl_value terms = bl_neg(bl_mul(bl_gather(arg(c, "self"), l.dim, l.classes), l.weights));
    terms = bl_masked_fill(terms, l.ignored, 0);
    bl_value total = bl_sum_default(bl_masked_fill(l.weights, l.ignored, 0));
    int64_t reduction = arg_int(c, "reduction");
    if (reduction == REDUCE_NONE)
        return BL_TUPLE(terms, l.dim ? bl_zeros_like(total) : total);
    bl_value sum = bl_sum_default(terms);
    return BL_TUPLE(reduction == REDUCE_MEAN ? bl_div(sum, total) : sum, total);
}

static bl_value nll_backward(op_call *c) {
    labels l = labels_of(c);
    bl_value grad = arg(c, "grad_output");
    grad = bl_reshape(grad, bl_numel(grad) == 1 ? BL_EMPTY : bl_shape(l.classes));
    if (arg_int(c, "reduction") == REDUCE_MEAN)
        grad = bl_div(grad, arg(c, "total_weight"));
    grad = bl_masked_fill(bl_neg(bl_mul(l.weights, grad)), l.ignored, 0);
    return bl_scatter(bl_zeros_like(arg(c, "self")), l.dim, l.classes, grad);
}

static const onnx_entry table[] = {
    {"mse_loss", COMPOSED(mse)},
    {"mse_loss_backward", COMPOSED(mse_backward)},
    {"smooth_l1_loss", COMPOSED(robust)},
    {"smooth_l1_loss_backward", COMPOSED(robust_backward)},
    {"huber_loss", COMPOSED(robust)},
    {"huber_loss_backward", COMPOSED(robust_backward)},
    {"soft_margin_loss", COMPOSED(soft_margin)},
    {"soft_margin_loss_backward", COMPOSED(soft_margin_backward)},
    {"binary_cross_entropy", COMPOSED(binary_cross_entropy)},
    {"binary_cross_entropy_backward", COMPOSED(binary_cross_entropy_backward)},
    {"binary_cross_entropy_with_logits", AS_IN_LIBTORCH},

    {"nll_loss_forward", COMPOSED(nll)},
    {"nll_loss_backward", COMPOSED(nll_backward)},
    {"nll_loss2d_forward", COMPOSED(nll)},
    {"nll_loss2d_backward", COMPOSED(nll_backward)},
};
ONNX_RULES(table);
