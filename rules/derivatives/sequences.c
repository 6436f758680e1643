/* Fused attention and recurrent layers, whose kernels have a first backward at most. */
#include "sequences.h"

#include "kinds.h"

#include <math.h>
#include <string.h>

/* Keys or values, with each head repeated for the query heads that share it. */
static bl_value for_each_head(const op_call *c, const char *name) {
    int64_t heads = bl_size(arg(c, name), 1);
    int64_t query_heads = bl_size(arg(c, "query"), 1);
    if (heads == query_heads || heads == 0) {
        return widened(arg(c, name));
    }
    return bl_repeat_interleave(widened(arg(c, name)), query_heads / heads, 1);
}

static double scale_of(const op_call *c) {
    return has_arg(c, "scale") ? arg_float(c, "scale")
                               : 1 / sqrt((double)bl_size(arg(c, "query"), -1));
}

static const char *mask_name(const op_call *c) {
    return takes(c, "attn_bias") ? "attn_bias" : "attn_mask";
}

/* CUDA's flash attention, the one kernel that takes no mask, lets the last query see all keys. The
 * others let the first see one. */
static int64_t causal_shift(const op_call *c) {
    return takes(c, mask_name(c)) ? 0 : bl_size(arg(c, "key"), -2) - bl_size(arg(c, "query"), -2);
}

bl_value attention_scores(const op_call *c) {
    bl_value scores =
        bl_matmul(bl_mul(widened(arg(c, "query")), scale_of(c)), bl_mT(for_each_head(c, "key")));
    if (is_given(c, mask_name(c))) {
        scores = bl_add(scores, arg(c, mask_name(c)));
    }
    if (arg_int(c, "is_causal")) {
        bl_value all = bl_ones(BL_TUPLE(bl_size(scores, -2), bl_size(scores, -1)), BL_BOOL,
                               BL_DEFAULT, bl_device_of(scores));
        scores = bl_masked_fill(scores, bl_triu(all, 1 + causal_shift(c)), -INFINITY);
    }
    return scores;
}

static bl_value attention(op_call *c) {
    bl_value weights = bl__safe_softmax(attention_scores(c), -1);
    return bl_matmul(bl_dropout(weights, arg(c, "dropout_p"), bl_bool(true)),
                     for_each_head(c, "value"));
}

static bool without_dropout(const op_call *c) {
    return arg_float(c, "dropout_p") == 0;
}

/* A backward kernel needs the logsumexp, and only the efficient one has a gradient for its mask. */
static bool beyond_the_kernel(const op_call *c) {
    bool by_mask = takes(c, mask_name(c)) && is_tracked(c, mask_name(c));
    bool forgets = takes(c, "compute_log_sumexp") && !arg_int(c, "compute_log_sumexp");
    return without_dropout(c) &&
           (beyond_plain_reverse(c) || forgets || (by_mask && !strstr(c->op->name, "efficient")));
}

/* A gradient for each query head, summed over those that share a head of `name`. */
static bl_value for_shared_heads(const op_call *c, bl_value gradient, const char *name) {
    bl_value groups = bl_unflatten(gradient, 1, BL_TUPLE(bl_size(arg(c, name), 1), -1));
    return bl_sum(groups, BL_TUPLE(2));
}

/* [N, heads, queries, 1]. CUDA's kernels pad it, or give it that last dim already. */
static bl_value saved_logsumexp(const op_call *c) {
    bl_value rows = bl_flatten(arg(c, "logsumexp"), 2);
    return bl_unsqueeze(bl_narrow(rows, 2, 0, bl_size(arg(c, "query"), 2)), -1);
}

static bl_value attention_backward(op_call *c) {
    if (!without_dropout(c)) {
        return fail("a fused kernel's dropout masks are hidden in its seed");
    }
    bl_value weights = is_tracked(c, "logsumexp")
                           ? bl_exp(bl_sub(attention_scores(c), saved_logsumexp(c)))
                           : bl__safe_softmax(attention_scores(c), -1);
    bl_value grad = widened(arg(c, c->op->params[0].name));
    bl_value d_weights = bl_matmul(grad, bl_mT(for_each_head(c, "value")));
    bl_value common = bl_sum(bl_mul(grad, arg(c, "out")), BL_TUPLE(-1), bl_bool(true));
    bl_value d_mask = bl_mul(weights, bl_sub(d_weights, common));
    bl_value d_scores = bl_mul(d_mask, scale_of(c));
    bl_value gradients[] = {
        bl_matmul(d_scores, for_each_head(c, "key")),
        for_shared_heads(c, bl_matmul(bl_mT(d_scores), widened(arg(c, "query"))), "key"),
        for_shared_heads(c, bl_matmul(bl_mT(weights), grad), "value"), d_mask};
    return bl_tuple((size_t)c->op->result_count, gradients);
}

/* oneDNN's layer takes its tensors first, in the order in which its backward gives gradients. */
enum { LSTM_TENSORS = 7 };

typedef struct saved_layer {
    bl_value tensors, output, reverse, has_biases;
} saved_layer;

static bl_value lstm_pullback(bl_value state, bl_value args) {
    saved_layer saved = UNPACK(saved_layer, state);
    static const char *const cotangents[] = {"grad_output", "grad_hy", "grad_cy"};
    op_call backward = {.op = op_named("mkldnn_rnn_layer_backward")};
    for (size_t i = 0; i < LSTM_TENSORS; i++) {
        backward.args[i] = bl_at(saved.tensors, i);
    }
    for (size_t i = 0; i < COUNT_OF(cotangents); i++) {
        set_arg(&backward, cotangents[i], bl_at(bl_at(args, 0), i));
    }
    set_arg(&backward, "output", saved.output);
    set_arg(&backward, "reverse", saved.reverse);
    set_arg(&backward, "has_biases", saved.has_biases);
    return batching_definition(&backward);
}

/* Gives (results, saved). What is saved is copied, since nothing here would notice a write. */
static bl_value lstm_forward(void *call) {
    op_call *c = call;
    bl_value results = forward(c);
    bl_value tensors = bl_tree_map(bl_op("clone"), BL_TUPLE(bl_tuple(LSTM_TENSORS, c->args)));
    return BL_TUPLE(results, PACK(saved_layer, tensors, bl_clone(bl_at(results, 0)),
                                  arg(c, "reverse"), arg(c, "has_biases")));
}

/* libtorch's backward forms the weights' gradients step by step, which for every example costs far
 * more than one product over all steps; or it needs a workspace, which vmap does not make. */
static bl_value lstm_layer(op_call *c) {
    if (beyond_plain_reverse(c)) {
        return derive_by_definition(c);
    }
    return with_pullback(c, LSTM_TENSORS, lstm_forward, lstm_pullback);
}

static const derivative_entry table[] = {
    {"_scaled_dot_product_flash_attention_for_cpu", DEFINED(beyond_the_kernel, attention)},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", DEFINED(always, attention_backward)},
    {"_scaled_dot_product_flash_attention", DEFINED(beyond_the_kernel, attention)},
    {"_scaled_dot_product_flash_attention_backward", DEFINED(always, attention_backward)},
    {"_scaled_dot_product_efficient_attention", DEFINED(beyond_the_kernel, attention)},
    {"_scaled_dot_product_efficient_attention_backward", DEFINED(always, attention_backward)},
    {"_scaled_dot_product_cudnn_attention", DEFINED(beyond_the_kernel, attention)},
    {"_scaled_dot_product_cudnn_attention_backward", DEFINED(always, attention_backward)},
    {"_transform_bias_rescale_qkv", DEFINED_AS_BATCHED(always)},
    {"_native_multi_head_attention", DEFINED_AS_BATCHED(always)},
    {"_transformer_encoder_layer_fwd", DEFINED_AS_BATCHED(always)},
    {"_pack_padded_sequence", TRANSPOSED},
    {"mkldnn_rnn_layer", {always, lstm_layer, batching_definition, NULL}},
    {"mkldnn_rnn_layer_backward", DEFINED_AS_BATCHED(always)},
};
DERIVATIVE_RULES(table);
