/* Losses and distances. */
#include "kinds.h"

#include <float.h>
#include <math.h>

enum { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM };

/* Linear in `grad_output`, and constant in `self`, which gives only its shape. */
static bl_value nll_backward(op_call *c) {
    bl_value grad = arg(c, "grad_output");
    set_arg(c, "grad_output", bl_ones_like(grad));
    return bl_mul(without_derivative(c), bl_rank(grad) > 0 ? bl_unsqueeze(grad, 1) : grad);
}

static bool broadcasts(const op_call *c) {
    return !bl_same(bl_shape(arg(c, "self")), bl_shape(arg(c, "target")));
}

/* libtorch's formulas take a mean over each argument's own number of elements. */
static bl_value on_equal_shapes(op_call *c) {
    bl_value pair = bl_broadcast_tensors(BL_TUPLE(arg(c, "self"), arg(c, "target")));
    set_arg(c, "self", bl_at(pair, 0));
    set_arg(c, "target", bl_at(pair, 1));
    return forward(c);
}

static bl_value tangent_or_zeros(const op_call *c, const char *name) {
    return is_tracked(c, name) ? tangent(c, name) : bl_zeros_like(arg(c, name));
}

/* It is linear in the gap and in `grad_output`. libtorch's formula writes into a missing tangent.
 */
static bl_value mse_backward_tangent(op_call *c) {
    bl_value grad = arg(c, "grad_output"), reduction = arg(c, "reduction");
    bl_value by_gap = bl_mse_loss_backward(grad, tangent_or_zeros(c, "self"),
                                           tangent_or_zeros(c, "target"), reduction);
    if (!is_tracked(c, "grad_output")) {
        return by_gap;
    }
    set_arg(c, "grad_output", tangent(c, "grad_output"));
    return bl_add(by_gap, forward(c));
}

static bl_value reduced(bl_value losses, int64_t reduction) {
    return reduction == REDUCE_NONE   ? losses
           : reduction == REDUCE_MEAN ? bl_mean(losses)
                                      : bl_sum(losses);
}

/* libtorch divides by at least 1e-12, which flattens the slope at any smaller probability. Here
 * that holds only at 0 and 1, and where the true slope would overflow or the log is clamped. */
static bl_value cross_entropy_slopes(op_call *c) {
    bl_value x = arg(c, "self"), target = arg(c, "target");
    bl_value inside = bl_logical_and(bl_ge(x, FLT_MIN), bl_lt(x, 1)), p = bl_where(inside, x, 0.5);
    bl_value slope = bl_sub(bl_div(bl_rsub(target, 1), bl_rsub(p, 1)), bl_div(target, p));
    return BL_TUPLE(bl_where(inside, slope, bl_mul(bl_sub(x, target), 1e12)),
                    is_tracked(c, "target") ? bl_neg(bl_logit(x)) : BL_NONE);
}

static bool has_equal_shapes(const op_call *c) {
    return !broadcasts(c) && !is_tracked(c, "weight");
}

static bl_value binary_cross_entropy(op_call *c) {
    bl_value weight = arg(c, "weight");
    int64_t reduction = arg_int(c, "reduction");
    set_arg(c, "weight", BL_NONE);
    set_arg(c, "reduction", bl_int(REDUCE_NONE));
    bl_value losses = derive_by_slope(c);
    if (!is_none(weight)) {
        losses = cast(bl_mul(losses, bl_expand_as(weight, losses)), losses);
    }
    return reduced(losses, reduction);
}

static bool by_stirling_term(const op_call *c) {
    return arg_int(c, "full") && is_tracked(c, "target");
}

/* The term counts for targets above 1, and libtorch also takes the log of the others. */
static bl_value poisson_loss(op_call *c) {
    bl_value counts = bl_gt(arg(c, "target"), 1), n = bl_where(counts, arg(c, "target"), 1);
    bl_value term = bl_add(bl_sub(bl_xlogy(n, n), n), bl_log(bl_mul(n, 2 * PI)), 0.5);
    int64_t reduction = arg_int(c, "reduction");
    set_arg(c, "full", bl_bool(false));
    set_arg(c, "reduction", bl_int(REDUCE_NONE));
    return reduced(bl_add(forward(c), bl_where(counts, term, 0)), reduction);
}

/* `grad_output`, ready to scale a gradient whose last dim is the classes. */
static bl_value for_each_row(const op_call *c) {
    return bl_reshape(arg(c, "grad_output"), BL_TUPLE(-1, 1));
}

static bl_value multilabel_margin_backward(op_call *c) {
    bl_value unit = bl_multilabel_margin_loss_backward(
        bl_ones_like(arg(c, "grad_output")), constant(c, "self"), arg(c, "target"),
        arg(c, "reduction"), constant(c, "is_target"));
    return bl_mul(unit, for_each_row(c));
}

static bl_value multi_margin_backward(op_call *c) {
    bl_value x = bl_atleast_2d(arg(c, "self"));
    bl_value target = bl_reshape(arg(c, "target"), BL_TUPLE(-1, 1));
    bl_value excess = bl_add(bl_sub(x, bl_gather(x, 1, target)), arg(c, "margin"));
    bl_value slope =
        arg_float(c, "p") == 1 ? cast(bl_gt(excess, 0), x) : bl_mul(bl_relu(excess), 2);
    slope = bl_scatter(slope, 1, target, 0);
    slope = bl_scatter(slope, 1, target, bl_neg(bl_sum(slope, BL_TUPLE(1), bl_bool(true))));
    if (has_arg(c, "weight")) {
        slope = bl_mul(slope, bl_take(arg(c, "weight"), target));
    }
    int64_t terms = arg_int(c, "reduction") == REDUCE_MEAN ? bl_numel(x) : bl_size(x, 1);
    return bl_mul(slope, bl_div(for_each_row(c), terms));
}

/* The slope of the p-norm `norms` in each element of `gaps`; zero where either is zero. */
static bl_value norm_slopes(bl_value gaps, bl_value norms, double p) {
    bl_value flat = bl_eq(norms, 0);
    bl_value ratios = bl_div(gaps, bl_masked_fill(norms, flat, 1));
    if (p == 2) {
        return bl_masked_fill(ratios, flat, 0);
    }
    if (p == 0 || isinf(p)) {
        return p == 0 ? bl_zeros_like(gaps) : bl_mul(bl_sign(gaps), bl_eq(bl_abs(gaps), norms));
    }
    flat = bl_logical_or(flat, bl_eq(gaps, 0));
    bl_value sizes = bl_pow(bl_masked_fill(bl_abs(ratios), flat, 1), p - 1);
    return bl_masked_fill(bl_mul(bl_sign(gaps), sizes), flat, 0);
}

/* libtorch's derivative of this op also pairs each row with itself, which gives NaN. */
static bl_value distance_gradient(const op_call *c) {
    return arg(c, takes(c, "grad") ? "grad" : "grad_output");
}

static bl_value cdist_backward(op_call *c) {
    bl_value gaps = bl_sub(bl_unsqueeze(arg(c, "x1"), -2), bl_unsqueeze(arg(c, "x2"), -3));
    bl_value slopes = norm_slopes(gaps, bl_unsqueeze(arg(c, "cdist"), -1), arg_float(c, "p"));
    bl_value pulls = bl_mul(slopes, bl_unsqueeze(distance_gradient(c), -1));
    return bl_sum_to_size(bl_sum(pulls, BL_TUPLE(-2)), bl_shape(plain_result(c, 0)));
}

static bl_value pdist_backward(op_call *c) {
    bl_value x = arg(c, "self");
    int64_t rows = bl_size(x, 0);
    bl_value pairs = bl_triu_indices(rows, rows, 1, BL_INT64, BL_DEFAULT, bl_device_of(x));
    bl_value first = bl_select(pairs, 0, 0);
    bl_value second = bl_select(pairs, 0, 1);
    bl_value gaps = bl_sub(bl_index_select(x, 0, first), bl_index_select(x, 0, second));
    bl_value pulls = bl_mul(norm_slopes(gaps, bl_unsqueeze(arg(c, "pdist"), 1), arg_float(c, "p")),
                            bl_unsqueeze(distance_gradient(c), 1));
    return bl_index_add(bl_index_add(bl_zeros_like(x), 0, first, pulls), 0, second, pulls, -1);
}

static bool has_floored_norms(const op_call *c) {
    return is_floating(arg(c, "x1")) && dtype_code(arg(c, "x1")) == dtype_code(arg(c, "x2")) &&
           arg_float(c, "eps") > 0;
}

static bl_value direction_of(const op_call *c, bl_value x) {
    bl_value norms = bl_linalg_vector_norm(x, 2, BL_TUPLE(arg(c, "dim")), bl_bool(true));
    return bl_div(x, bl_clamp_min(norms, arg(c, "eps")));
}

/* libtorch hides the floor under the norms from reverse mode. */
static bl_value cosine_similarity(op_call *c) {
    bl_value pair = bl_broadcast_tensors(BL_TUPLE(arg(c, "x1"), arg(c, "x2")));
    return bl_sum(bl_mul(direction_of(c, bl_at(pair, 0)), direction_of(c, bl_at(pair, 1))),
                  BL_TUPLE(arg(c, "dim")));
}

/* (x - y) . (dx - dy) / distance, by products like the op itself; zero where the distance is. */
static bl_value euclidean_tangent(op_call *c) {
    bl_value x = arg(c, "x1"), y = arg(c, "x2"), last = BL_TUPLE(-1);
    bl_value dx = tangent_or_zeros(c, "x1"), dy = tangent_or_zeros(c, "x2");
    bl_value own = bl_add(bl_sum(bl_mul(x, dx), last, bl_bool(true)),
                          bl_unsqueeze(bl_sum(bl_mul(y, dy), last), -2));
    bl_value mixed = bl_add(bl_matmul(dx, bl_mT(y)), bl_matmul(x, bl_mT(dy)));
    return norm_slopes(bl_sub(own, mixed), forward(c), 2);
}

/* CTC ---------------------------------------------------------------------------------------- */

/* The log of zero, kept finite so that its derivatives are zero rather than NaN. */
static const double IMPOSSIBLE = -1e30;

/* A list or tensor of lengths as [N, 1]. */
static bl_value lengths_of(const op_call *c, const char *name) {
    bl_value lengths = arg(c, name);
    if (is_tuple(lengths)) {
        size_t count = item_count(lengths);
        int64_t *numbers = scratch(count + 1, sizeof *numbers);
        if (!numbers) {
            return OUT_OF_MEMORY;
        }
        for (size_t i = 0; i < count; i++) {
            numbers[i] = bl_as_int(items_of(lengths)[i]);
        }
        lengths = bl_tensor(BL_INT64, BL_TUPLE(count), numbers);
    }
    lengths = bl_to_device(lengths, bl_device_of(arg(c, "log_probs")), BL_INT64);
    return bl_reshape(lengths, BL_TUPLE(-1, 1));
}

static bl_value counting(int64_t end, bl_value like) {
    return bl_arange_default(end, BL_INT64, BL_DEFAULT, bl_device_of(like));
}

/* [N, 2 * longest + 1]: the labels, with a blank around each and in place of padding. */
static bl_value states_of(const op_call *c, bl_value lengths, int64_t longest) {
    bl_value targets = cast(arg(c, "targets"), BL_INT64);
    bl_value positions = counting(longest, targets);
    bl_value padding = bl_ge(positions, lengths);
    if (bl_rank(targets) == 1) {
        bl_value starts = bl_sub(bl_cumsum(lengths, 0), lengths);
        targets = bl_take(targets, bl_masked_fill(bl_add(starts, positions), padding, 0));
    }
    bl_value labels = bl_masked_fill(bl_slice(targets, 1, 0, longest), padding, arg(c, "blank"));
    bl_value pairs = bl_constant_pad_nd(bl_unsqueeze(labels, -1), BL_TUPLE(1, 0), arg(c, "blank"));
    return bl_constant_pad_nd(bl_flatten(pairs, 1), BL_TUPLE(0, 1), arg(c, "blank"));
}

static bl_value shifted(bl_value x, int64_t steps, double fill) {
    return bl_slice(bl_constant_pad_nd(x, BL_TUPLE(steps, 0), fill), -1, 0, -steps);
}

/* The forward recursion. libtorch's gradient is that of this loss plus the sum of all
 * probabilities, which is constant after a log_softmax; the same term here keeps the modes equal.
 */
static bl_value ctc_loss(op_call *c) {
    bl_value log_probs = bl_clamp_min(arg(c, "log_probs"), IMPOSSIBLE); /* [T, N, classes] */
    bl_value target_lengths = lengths_of(c, "target_lengths");
    /* The op's own table is as wide as the first example's longest target. */
    int64_t longest = varies_by_example(target_lengths) ? bl_size(arg(c, "targets"), -1)
                                                        : bl_size(plain_result(c, 1), -1) / 2;
    bl_value states = states_of(c, target_lengths, longest);
    bl_value cannot_skip = bl_eq(states, shifted(states, 2, -1));
    int64_t steps = bl_size(log_probs, 0);
    bl_value over = bl_ge(bl_reshape(counting(steps, log_probs), BL_TUPLE(steps, 1, 1)),
                          lengths_of(c, "input_lengths"));
    log_probs = bl_masked_fill(log_probs, over, 0);
    bl_value emitted =
        bl_unbind(bl_gather(log_probs, 2, bl_expand(states, BL_TUPLE(steps, -1, -1))));
    bl_value alpha = shifted(bl_full_like(states, IMPOSSIBLE, bl_dtype_of(log_probs)), 1, 0);
    for (int64_t t = 0; t < steps; t++) {
        bl_value skipped = bl_masked_fill(shifted(alpha, 2, IMPOSSIBLE), cannot_skip, IMPOSSIBLE);
        bl_value ways = bl_stack(BL_TUPLE(alpha, shifted(alpha, 1, IMPOSSIBLE), skipped));
        bl_value next = bl_add(bl_logsumexp(ways, BL_TUPLE(0)), bl_at(emitted, (size_t)t));
        alpha = bl_where(bl_select(over, 0, t), alpha, next);
    }
    bl_value ends = bl_stack(BL_TUPLE(alpha, shifted(alpha, 1, IMPOSSIBLE)));
    bl_value loss =
        bl_neg(bl_gather(bl_logsumexp(ends, BL_TUPLE(0)), 1, bl_mul(target_lengths, 2)));
    bl_value mass = bl_sum(bl_exp(log_probs), BL_TUPLE(0, 2));
    loss = bl_add(bl_squeeze(loss, 1), variation(mass));
    return bl_where(bl_isfinite(plain_result(c, 0)), loss, plain_result(c, 0));
}

static bool by_grad_alone(const op_call *c) {
    return !is_tracked(c, "log_probs") && !is_tracked(c, "neg_log_likelihood");
}

static bl_value ctc_loss_backward(op_call *c) {
    bl_value grad = arg(c, "grad");
    set_arg(c, "grad", bl_ones_like(grad));
    set_arg(c, "log_alpha", constant(c, "log_alpha"));
    return bl_mul(forward(c), bl_unsqueeze(grad, -1));
}

static const derivative_entry table[] = {
    {"nll_loss_backward", DEFINED(always, nll_backward)},
    {"nll_loss2d_backward", DEFINED(always, nll_backward)},
    {"mse_loss", DEFINED(broadcasts, on_equal_shapes)},
    {"smooth_l1_loss", DEFINED(broadcasts, on_equal_shapes)},
    {"huber_loss", DEFINED(broadcasts, on_equal_shapes)},
    {"binary_cross_entropy", {has_equal_shapes, binary_cross_entropy, cross_entropy_slopes, NULL}},
    {"poisson_nll_loss", DEFINED(by_stirling_term, poisson_loss)},
    {"mse_loss_backward", TANGENT(in_forward_mode, mse_backward_tangent)},
    {"huber_loss_backward", TRANSPOSED},
    {"soft_margin_loss_backward", TRANSPOSED},
    {"multi_margin_loss", TRANSPOSED},
    {"multi_margin_loss_backward", DEFINED(always, multi_margin_backward)},
    {"multilabel_margin_loss_forward", TRANSPOSED},
    {"multilabel_margin_loss_backward", DEFINED(always, multilabel_margin_backward)},
    {"_ctc_loss", DEFINED(beyond_plain_reverse, ctc_loss)},
    {"_ctc_loss.Tensor", DEFINED(beyond_plain_reverse, ctc_loss)},
    {"_ctc_loss_backward", DEFINED(by_grad_alone, ctc_loss_backward)},
    {"_ctc_loss_backward.Tensor", DEFINED(by_grad_alone, ctc_loss_backward)},
    {"cosine_similarity", REPLACED(has_floored_norms, cosine_similarity)},
    {"_cdist_forward", TRANSPOSED},
    {"_cdist_backward", DEFINED(always, cdist_backward)},
    {"_pdist_forward", TRANSPOSED},
    {"_pdist_backward", DEFINED(always, pdist_backward)},
    {"_euclidean_dist", TANGENT(in_forward_mode, euclidean_tangent)},
};
DERIVATIVE_RULES(table);
