/* Embeddings. `padding_idx` and `scale_grad_by_freq` scale the derivative of each looked-up row,
 * and do so in every mode and order, as they do in libtorch's first backward. */
#include "kinds.h"

#include "aten/abilities.h"

enum { BAG_SUM, BAG_MEAN, BAG_MAX };

/* For each index, [..., 1]: how many times it occurs in `indices`. */
static bl_value frequencies(bl_value indices, int64_t rows) {
    bl_value flat = bl_reshape(indices, BL_TUPLE(-1));
    bl_value counts = bl_index_add(bl_new_zeros(flat, BL_TUPLE(rows)), 0, flat, bl_ones_like(flat));
    return bl_embedding(bl_unsqueeze(counts, -1), indices);
}

static bl_value without_padding(const op_call *c, bl_value rows) {
    bl_value padding = bl_eq(arg(c, "indices"), arg(c, "padding_idx"));
    return bl_masked_fill(rows, bl_unsqueeze(padding, -1), 0);
}

static bool scales_tangent(const op_call *c) {
    return in_forward_mode(c) &&
           (arg_int(c, "padding_idx") >= 0 || arg_int(c, "scale_grad_by_freq"));
}

static bl_value embedding_tangent(op_call *c) {
    bl_value rows = without_padding(c, bl_embedding(tangent(c, "weight"), arg(c, "indices")));
    if (!arg_int(c, "scale_grad_by_freq")) {
        return rows;
    }
    return bl_div(rows, frequencies(arg(c, "indices"), bl_size(arg(c, "weight"), 0)));
}

static bool scales_by_frequency(const op_call *c) {
    return arg_int(c, "scale_grad_by_freq");
}

/* libtorch's derivative of this op forgets the frequencies. */
static bl_value embedding_backward(op_call *c) {
    bl_value counts = frequencies(arg(c, "indices"), arg_int(c, "num_weights"));
    set_arg(c, "grad_output", bl_div(arg(c, "grad_output"), counts));
    set_arg(c, "scale_grad_by_freq", bl_bool(false));
    return forward(c);
}

/* The bag of each index. */
static bl_value bags_of(const op_call *c) {
    bl_value positions = bl_cumsum(bl_ones_like(arg(c, "indices")), 0);
    return bl_sub(bl_searchsorted(bl_contiguous(cast(arg(c, "offsets"), BL_INT64)), positions), 1);
}

/* Sums rows by bag. Indices past the last bag's end fall in one more, which is dropped. */
static bl_value sum_by_bag(bl_value rows, bl_value bags, int64_t count) {
    bl_value zeros = bl_new_zeros(rows, BL_TUPLE(count + 1, bl_size(rows, 1)));
    return bl_slice(bl_index_add(zeros, 0, bags, rows), 0, 0, count);
}

static bool beyond_the_bag_kernel(const op_call *c) {
    return beyond_plain_reverse(c) || (scales_by_frequency(c) && is_tracked(c, "weight") &&
                                       !shim_is_able(SHIM_BAG_FREQUENCIES));
}

static bl_value embedding_bag(op_call *c) {
    int64_t count = bl_size(plain_result(c, 0), 0);
    bl_value bags = bags_of(c);
    bl_value ones = bl_unsqueeze(bl_ones_like(bags), -1);
    bl_value sizes = sum_by_bag(without_padding(c, ones), bags, count);
    if (arg_int(c, "mode") == BAG_MAX) {
        bl_value winners = bl_clamp_min(cast(plain_result(c, 3), BL_INT64), 0);
        return bl_masked_fill(bl_gather(arg(c, "weight"), 0, winners), bl_eq(sizes, 0), 0);
    }
    bl_value rows =
        bl_embedding(arg(c, "weight"), arg(c, "indices"), -1, arg(c, "scale_grad_by_freq"));
    if (has_arg(c, "per_sample_weights")) {
        rows = bl_mul(rows, bl_unsqueeze(arg(c, "per_sample_weights"), -1));
    }
    bl_value sums = sum_by_bag(without_padding(c, rows), bags, count);
    return arg_int(c, "mode") == BAG_MEAN ? bl_div(sums, bl_clamp_min(sizes, 1)) : sums;
}

/* Each index's row of `by_bag`. */
static bl_value spread_over_bags(const op_call *c, bl_value by_bag) {
    bl_value bags = takes(c, "offsets") ? bags_of(c) : arg(c, "offset2bag");
    return bl_index_select(bl_constant_pad_nd(by_bag, BL_TUPLE(0, 0, 0, 1)), 0, bags);
}

static bl_value embedding_bag_backward(op_call *c) {
    bl_value grad = arg(c, "grad");
    bl_value sizes = bl_unsqueeze(bl_slice(arg(c, "bag_size"), 0, 0, bl_size(grad, 0)), -1);
    if (arg_int(c, "mode") == BAG_MAX) {
        bl_value winners = bl_clamp_min(cast(arg(c, "maximum_indices"), BL_INT64), 0);
        return bl_scatter_add(bl_zeros_like(plain_result(c, 0)), 0, winners,
                              bl_masked_fill(grad, bl_eq(sizes, 0), 0));
    }
    if (arg_int(c, "mode") == BAG_MEAN) {
        grad = bl_div(grad, bl_clamp_min(sizes, 1));
    }
    bl_value rows = spread_over_bags(c, grad);
    if (has_arg(c, "per_sample_weights")) {
        rows = bl_mul(rows, bl_unsqueeze(arg(c, "per_sample_weights"), -1));
    }
    return bl_embedding_dense_backward(rows, arg(c, "indices"), arg(c, "num_weights"),
                                       arg(c, "padding_idx"), arg(c, "scale_grad_by_freq"));
}

static bool is_dense(const op_call *c) {
    return !arg_int(c, "sparse");
}

static bl_value sample_weights_backward(op_call *c) {
    bl_value rows = without_padding(c, bl_embedding(arg(c, "weight"), arg(c, "indices")));
    return bl_sum(bl_mul(rows, spread_over_bags(c, arg(c, "grad"))), BL_TUPLE(1));
}

/* libtorch picks this kernel for inputs that show no gradient, as those inside a vmap do. */
static bl_value with_backward(op_call *c) {
    return bl_at(forward_to(c, "_embedding_bag"), 0);
}

static const derivative_entry table[] = {
    {"embedding", TANGENT(scales_tangent, embedding_tangent)},
    {"embedding_dense_backward", DEFINED(scales_by_frequency, embedding_backward)},
    {"_embedding_bag", DEFINED(beyond_the_bag_kernel, embedding_bag)},
    {"_embedding_bag_forward_only", DEFINED(always, with_backward)},
    {"_embedding_bag_backward", DEFINED(is_dense, embedding_bag_backward)},
    {"_embedding_bag_dense_backward", DEFINED(always, embedding_bag_backward)},
    {"_embedding_bag_per_sample_weights_backward", DEFINED(always, sample_weights_backward)},
};
DERIVATIVE_RULES(table);
