/* Fused attention. Its kernels take [N, heads, length, features], and N takes the batch. */
#include "kinds.h"

#include "dispatch/probe.h"
#include "vmap/batch_level.h"

#include <math.h>
#include <string.h>

/* [B, ...] -> [B*N, heads, length, features], for an example of up to four dims. */
static bl_value fold_heads(bl_value x) {
    x = bl_rank(x) == 5 ? fold_batch(x, 0) : pad_rank(x, 3);
    dims strides = strides_of(x);
    return strides.count == 4 && strides.at[3] == 1 ? x : bl_contiguous(x);
}

/* Folds the query, key, value and mask. A shared mask that broadcasts over N stays one mask. */
static void fold_inputs(batch_call *c) {
    static const char *const names[] = {"query", "key", "value"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        set_arg(c, names[i], fold_heads(batched(c, names[i])));
    }
    if (!is_given(c, "attn_mask")) {
        return;
    }
    bool spans_n = example_rank(c, "attn_mask") == 4 && bl_size(example(c, "attn_mask"), 0) != 1;
    if (is_mapped(c, "attn_mask") || spans_n) {
        int64_t n = example_rank(c, "query") == 4 ? bl_size(example(c, "query"), 0) : 1;
        bl_value mask = pad_rank(batched(c, "attn_mask"), 4);
        set_arg(c, "attn_mask", fold_batch(bl_expand(mask, BL_TUPLE(-1, n, -1, -1, -1)), 0));
    } else if (example_rank(c, "attn_mask") == 3) {
        set_arg(c, "attn_mask", bl_unsqueeze(arg(c, "attn_mask"), 0));
    }
}

/* Whether query, key and value have the same N, or all have none. */
static bool aligned(const batch_call *c) {
    int64_t rank = example_rank(c, "query");
    if (rank > 4 || example_rank(c, "key") != rank || example_rank(c, "value") != rank ||
        (is_given(c, "attn_mask") && example_rank(c, "attn_mask") > rank)) {
        return false;
    }
    int64_t n = bl_size(example(c, "query"), 0);
    return rank < 4 || (bl_size(example(c, "key"), 0) == n && bl_size(example(c, "value"), 0) == n);
}

/* With dropout, only CUDA has fused kernels, and their masks differ along N. */
static bool draws_along_n(const batch_call *c) {
    return c->randomness == BL_RANDOMNESS_DIFFERENT && c->size > 0 &&
           meta_of(arg(c, "query")).device_type == SHIM_CUDA;
}

/* With the batch as N, examples that have no N of their own reach a fused kernel too. */
static bl_value attention(batch_call *c) {
    bool draws = arg_float(c, "dropout_p") != 0;
    if ((draws && !draws_along_n(c)) || !aligned(c)) {
        return DECLINE;
    }
    if (draws) { /* the dispatcher tries no call that draws */
        bl_value args[OP_MAX_ARGS];
        memcpy(args, c->given, (size_t)c->op->param_count * sizeof *args);
        args[op_param_index(c->op, "dropout_p")] = bl_float(0);
        TRY(c->expected = probe(c->op, args, false));
    }
    fold_inputs(c);
    return fit(c, forward(c));
}

/* [B, N, heads, queries, keys] -> [B*N, ...], with rows as aligned as CUDA's kernels need them. */
static bl_value fold_bias(const batch_call *c) {
    enum { ALIGNMENT = 16 };
    bl_value bias = pad_rank(batched(c, "attn_bias"), 4);
    bias =
        fold_batch(bl_expand(bias, BL_TUPLE(-1, bl_size(example(c, "query"), 0), -1, -1, -1)), 0);
    TRY(bias);
    dims strides = strides_of(bias);
    int64_t keys = bl_size(bias, 3), size = (int64_t)dtype_size(bias);
    int64_t steps = meta_of(bias).offset | strides.at[0] | strides.at[1] | strides.at[2];
    if (strides.at[3] == 1 && steps * size % ALIGNMENT == 0) {
        return bias;
    }
    bl_value padded = bl_constant_pad_nd(bias, BL_TUPLE(0, ALIGNMENT - keys % ALIGNMENT));
    return bl_narrow(bl_contiguous(padded), 3, 0, keys);
}

/* CUDA's backward kernels take the logsumexp and the output to lie as the forward kernel left them,
 * the output with its heads inside its positions. */
static bl_value fold_saved(const batch_call *c, const char *name) {
    bl_value x = fold_batch(batched(c, name), 0);
    if (meta_of(x).device_type != SHIM_CUDA) {
        return x;
    }
    return strcmp(name, "logsumexp") == 0
               ? bl_contiguous(x)
               : bl_transpose(bl_contiguous(bl_transpose(x, 1, 2)), 1, 2);
}

/* A backward kernel draws the masks of a folded forward call again if it is folded too. Such a call
 * has left one seed, made inside this vmap, and a logsumexp for each example. */
static bool follows_folded_call(const batch_call *c) {
    return is_mapped(c, "logsumexp") && !is_mapped(c, "philox_seed") &&
           cell_at(&c->level->base, example(c, "philox_seed"));
}

static bool can_fold(const batch_call *c) {
    if (!aligned(c) || (takes(c, "return_debug_mask") && arg_int(c, "return_debug_mask"))) {
        return false;
    }
    return arg_float(c, "dropout_p") == 0 ||
           (draws_along_n(c) && (!takes(c, "philox_seed") || follows_folded_call(c)));
}

/* A fused kernel or its backward. The entry says how many leading results have an N; the others
 * are generator states and lengths. */
static bl_value fused(batch_call *c) {
    static const char *const saved[] = {"grad_out", "grad_out_", "out", "logsumexp"};
    static const char *const unread[] = {"philox_seed", "philox_offset"}; /* without dropout */
    if (!can_fold(c)) {
        return DECLINE;
    }
    fold_inputs(c);
    if (is_given(c, "attn_bias")) {
        set_arg(c, "attn_bias", fold_bias(c));
    }
    for (size_t i = 0; i < COUNT_OF(unread); i++) {
        if (takes(c, unread[i]) && is_mapped(c, unread[i])) {
            set_arg(c, unread[i], bl_select(arg(c, unread[i]), 0, 0));
        }
    }
    for (size_t i = 0; i < COUNT_OF(saved); i++) {
        if (is_given(c, saved[i])) {
            set_arg(c, saved[i], fold_saved(c, saved[i]));
        }
    }
    bl_value results = forward(c);
    TRY(results);
    bl_value items[OP_MAX_ARGS];
    for (size_t i = 0; i < item_count(results); i++) {
        items[i] = items_of(results)[i];
        if (i < (size_t)c->rule->numbers[0] && is_tensor(items[i])) {
            items[i] = split_batch(c, items[i], 0);
        } else {
            share_result(c, i);
        }
    }
    return with_items(results, items);
}

/* The choice depends on shapes and strides alone, which all examples share. */
static bl_value kernel_choice(batch_call *c) {
    for (int i = 0; i < c->op->param_count; i++) {
        if (c->mapped >> i & 1) {
            c->args[i] = bl_select(c->args[i], 0, 0);
        }
    }
    return forward(c);
}

/* [N, T, D] -> [N, heads, T, D / heads] */
static bl_value split_heads(bl_value x, int64_t heads) {
    return bl_transpose(bl_unflatten(x, -1, BL_TUPLE(heads, -1)), 1, 2);
}

static bl_value rescale_query(bl_value query) {
    return bl_mul(query, 1 / sqrt((double)bl_size(query, -1)));
}

static bl_value transform_qkv(batch_call *c) {
    bl_value parts = bl_chunk(bl_add(arg(c, "qkv"), arg(c, "qkv_bias")), 3, -1);
    bl_value items[3];
    for (size_t i = 0; i < COUNT_OF(items); i++) {
        items[i] = bl_contiguous(split_heads(bl_at(parts, i), arg_int(c, "num_heads")));
    }
    return BL_TUPLE(rescale_query(items[0]), items[1], items[2]);
}

/* Gives (output, weights of each head). In the mask, true hides a position; one of type 1 is
 * [N, T] and hides keys. */
static bl_value multi_head(const batch_call *c, bl_value inputs, int64_t heads) {
    bl_value weights = bl_chunk(arg(c, "qkv_weight"), 3);
    bl_value biases = bl_chunk(arg(c, "qkv_bias"), 3);
    bl_value qkv[3];
    for (size_t i = 0; i < COUNT_OF(qkv); i++) {
        bl_value projected = bl_linear(bl_at(inputs, i), bl_at(weights, i), bl_at(biases, i));
        qkv[i] = split_heads(projected, heads);
    }
    bl_value scores = bl_matmul(rescale_query(qkv[0]), bl_mT(qkv[1]));
    if (has_arg(c, "mask")) {
        bl_value hidden = cast(arg(c, "mask"), BL_BOOL);
        if (bl_rank(hidden) == 2 && has_arg(c, "mask_type") && arg_int(c, "mask_type") == 1) {
            hidden = bl_unsqueeze(bl_unsqueeze(hidden, 1), 1);
        }
        scores = bl_masked_fill(scores, hidden, -INFINITY);
    }
    bl_value attended = bl_softmax(scores, -1);
    bl_value merged = bl_flatten(bl_transpose(bl_matmul(attended, qkv[2]), 1, 2), 2);
    return BL_TUPLE(bl_linear(merged, arg(c, "proj_weight"), arg(c, "proj_bias")), attended);
}

static bl_value multi_head_attention(batch_call *c) {
    bl_value inputs = BL_TUPLE(arg(c, "query"), arg(c, "key"), arg(c, "value"));
    bl_value results = multi_head(c, inputs, arg_int(c, "num_head"));
    if (!arg_int(c, "need_weights")) {
        return BL_TUPLE(bl_at(results, 0), BL_NONE);
    }
    if (arg_int(c, "average_attn_weights")) {
        return BL_TUPLE(bl_at(results, 0), bl_mean(bl_at(results, 1), BL_TUPLE(1)));
    }
    return results;
}

static bl_value self_attention(const batch_call *c, bl_value x) {
    return bl_at(multi_head(c, BL_TUPLE(x, x, x), arg_int(c, "num_heads")), 0);
}

static bl_value feed_forward(const batch_call *c, bl_value x) {
    bl_value hidden = bl_linear(x, arg(c, "ffn_weight_1"), arg(c, "ffn_bias_1"));
    hidden = arg_int(c, "use_gelu") ? bl_gelu(hidden) : bl_relu(hidden);
    return bl_linear(hidden, arg(c, "ffn_weight_2"), arg(c, "ffn_bias_2"));
}

/* x + block(x), with a layer norm before the block or after the sum. */
static bl_value residual(const batch_call *c, bl_value (*block)(const batch_call *c, bl_value x),
                         bl_value x, const char *weight, const char *bias) {
    bool norm_first = arg_int(c, "norm_first");
    bl_value normalized =
        bl_layer_norm(norm_first ? x : bl_add(x, block(c, x)), BL_TUPLE(arg(c, "embed_dim")),
                      arg(c, weight), arg(c, bias), arg(c, "eps"));
    return norm_first ? bl_add(x, block(c, normalized)) : normalized;
}

static bl_value encoder_layer(batch_call *c) {
    bl_value x = residual(c, self_attention, arg(c, "src"), "norm_weight_1", "norm_bias_1");
    return residual(c, feed_forward, x, "norm_weight_2", "norm_bias_2");
}

/* clang-format off */
#define FUSED(results_with_n) {.run = fused, .numbers = {results_with_n}}
/* clang-format on */

static const batching_entry table[] = {
    {"scaled_dot_product_attention", CUSTOM(attention)},
    {"_scaled_dot_product_flash_attention_for_cpu", FUSED(2)},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", FUSED(3)},
    {"_scaled_dot_product_flash_attention", FUSED(2)},
    {"_scaled_dot_product_flash_attention_backward", FUSED(3)},
    {"_scaled_dot_product_efficient_attention", FUSED(2)},
    {"_scaled_dot_product_efficient_attention_backward", FUSED(4)},
    {"_scaled_dot_product_cudnn_attention", FUSED(2)},
    {"_scaled_dot_product_cudnn_attention_backward", FUSED(3)},
    {"_fused_sdp_choice", CUSTOM(kernel_choice)},
    {"_transform_bias_rescale_qkv", DEFINED_AS(transform_qkv)},
    {"_native_multi_head_attention", DEFINED_AS(multi_head_attention)},
    {"_transformer_encoder_layer_fwd", DEFINED_AS(encoder_layer)},
};
BATCHING_RULES(table);
