/* Matrix products and attention. */
#include "kinds.h"

#include "../derivatives/sequences.h"

/* As matrices: with a vector for an operand, ONNX Runtime fuses a transpose wrongly. */
static bl_value times_vector(op_call *c) {
    return bl_mm(bl_atleast_2d(c->args[0]), bl_unsqueeze(c->args[1], 1));
}

/* For integers, libtorch drops a factor's fraction. */
static bl_value times(const op_call *c, bl_value x, const char *name) {
    bl_value factor = arg(c, name);
    if (bl_as_float(factor) == 1)
        return x;
    if (!is_floating(result_like(c, 0)) && bl_kind_of(factor) == BL_KIND_FLOAT)
        factor = bl_int((int64_t)bl_as_float(factor));
    return bl_mul(x, factor);
}

/* beta * self + alpha * product, where a beta of 0 also hides NaN. */
static bl_value accumulated(const op_call *c, bl_value product) {
    product = times(c, product, "alpha");
    return arg_float(c, "beta") == 0 ? product : bl_add(product, times(c, arg(c, "self"), "beta"));
}

static bl_value add_product(op_call *c) {
    return accumulated(c, bl_matmul(c->args[1], c->args[2]));
}

static bl_value add_summed_products(op_call *c) {
    return accumulated(c, bl_sum_dim_IntList(bl_bmm(c->args[1], c->args[2]), 0));
}

static bl_value add_outer_product(op_call *c) {
    return accumulated(c, bl_outer(c->args[1], c->args[2]));
}

static bl_value cross_product(op_call *c) {
    bl_value x = arg(c, "self"), y = arg(c, "other"), dim = BL_TUPLE(arg(c, "dim"));
    return bl_roll(bl_sub(bl_mul(x, bl_roll(y, -1, dim)), bl_mul(bl_roll(x, -1, dim), y)), -1, dim);
}

/* [..., P, M] and [..., R, M] -> [..., P, R] */
static bl_value distances(op_call *c) {
    bl_value gaps = bl_sub(bl_unsqueeze(arg(c, "x1"), -2), bl_unsqueeze(arg(c, "x2"), -3));
    return bl_linalg_vector_norm(gaps, arg(c, "p"), BL_TUPLE(-1));
}

/* The second result is 0 for a query that sees no key. A CUDA kernel may pad it, or leave it out;
 * its other results serve its backward alone. */
static bl_value attention(op_call *c) {
    bl_value total = bl_logsumexp(attention_scores(c), -1), like = result_like(c, 1);
    total = bl_masked_fill(total, bl_isneginf(total), 0);
    if (is_tensor(like) && bl_size(like, 2) > bl_size(total, 2))
        total = bl_constant_pad_nd(total, BL_TUPLE(0, bl_size(like, 2) - bl_size(total, 2)));
    bl_value results[OP_MAX_ARGS] = {define_as_differentiated(c), total};
    for (size_t i = 2; i < (size_t)c->op->result_count; i++)
        results[i] = is_tensor(result_like(c, i)) ? bl_zeros_like(result_like(c, i)) : BL_NONE;
    return bl_tuple((size_t)c->op->result_count, results);
}

static const onnx_entry table[] = {
    {"mm", OPERATOR("MatMul")},
    {"bmm", OPERATOR("MatMul")},
    {"_int_mm", OPERATOR("MatMul")},
    {"mv", COMPOSED(times_vector)},
    {"dot", COMPOSED(times_vector)},
    {"vdot", COMPOSED(times_vector)},
    {"addmm", COMPOSED(add_product)},
    {"addmv", COMPOSED(add_product)},
    {"baddbmm", COMPOSED(add_product)},
    {"addbmm", COMPOSED(add_summed_products)},
    {"addr", COMPOSED(add_outer_product)},
    {"_addmm_activation", AS_DIFFERENTIATED},
    {"_trilinear", AS_BATCHED},
    {"linalg_cross", COMPOSED(cross_product)},
    {"_cdist_forward", COMPOSED(distances)},
    {"_euclidean_dist", AS_IN_LIBTORCH},

    {"_scaled_dot_product_flash_attention_for_cpu", COMPOSED(attention)},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", AS_DIFFERENTIATED},
    {"_scaled_dot_product_flash_attention", COMPOSED(attention)},
    {"_scaled_dot_product_flash_attention_backward", AS_DIFFERENTIATED},
    {"_scaled_dot_product_efficient_attention", COMPOSED(attention)},
    {"_scaled_dot_product_efficient_attention_backward", AS_DIFFERENTIATED},
    {"_scaled_dot_product_cudnn_attention", COMPOSED(attention)},
    {"_scaled_dot_product_cudnn_attention_backward", AS_DIFFERENTIATED},
    {"_transform_bias_rescale_qkv", AS_BATCHED},
    {"_native_multi_head_attention", AS_BATCHED},
    {"_transformer_encoder_layer_fwd", AS_BATCHED},
    {"mkldnn_rnn_layer", AS_BATCHED},
    {"mkldnn_rnn_layer_backward", AS_BATCHED},
};
ONNX_RULES(table);
