/* Composites whose kernels go wrong, or choose badly, when their tensors are wrappers. */
#include "batching/recurrence.h"

#include "autodiff/derivative.h"
#include "dispatch/probe.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <math.h>

static bl_value by_kernel(const op_record *op, const bl_value *bound) {
    return call_libtorch(op, bound, SHIM_ENTER_COMPOSITE);
}

/* Label smoothing selects the labels by a mask, which has no fixed shape, unless the class weights
 * are a wrapper. A copy made at this level is one. */
static bl_value cross_entropy(const op_record *op, const bl_value *bound) {
    op_call c;
    op_call_init(&c, op, bound);
    bl_value weight = arg(&c, "weight");
    if (is_tensor(weight) && !cell_of(weight) && arg_float(&c, "label_smoothing") > 0) {
        TRY(weight = bl_clone(weight));
        set_arg(&c, "weight", weight);
    }
    return by_kernel(op, c.args);
}

/* Attention ------------------------------------------------------------------------------------ */

/* A fused kernel never shows its dropout mask. Only its own backward kernel can draw that again,
 * and the mask depends on an example's place in the batch. */
static bool needs_dropout_mask(void) {
    int derivatives = 0;
    for (level *at = level_current(); at; at = at->parent) {
        const batch_level *batch = as_batch(at);
        const derivative_level *derivative = as_derivative(at);
        if (batch && (batch->randomness != BL_RANDOMNESS_DIFFERENT || batch->size == 0))
            return true;
        if (derivative && (derivative->forward || ++derivatives > 1))
            return true;
    }
    return false;
}

/* It saves what its backward needs only if the query, the key or the value that it sees requires
 * grad, which a wrapper says for its own level alone. */
static bool hides_derivative(const op_call *c) {
    static const char *const names[] = {"query", "key", "value"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (shim_requires_grad(tensor_of(arg(c, names[i]))))
            return false;
    return records_gradients(c->op, c->args);
}

static bl_value attention(const op_record *op, const bl_value *bound) {
    if (meta_of(bound[0]).device_type != SHIM_CUDA)
        return by_kernel(op, bound);
    op_call c;
    op_call_init(&c, op, bound);
    if (!hides_derivative(&c) && (arg_float(&c, "dropout_p") == 0 || !needs_dropout_mask()))
        return by_kernel(op, bound);
    bl_value mask = arg(&c, "attn_mask"), dropout = arg(&c, "dropout_p");
    set_arg(&c, "dropout_p", bl_float(0));
    TRY(probe(op, c.args, false));
    set_arg(&c, "dropout_p", dropout);
    if (dtype_code(mask) == dtype_code(BL_BOOL))
        set_arg(&c, "attn_mask",
                bl_masked_fill(bl_zeros_like(mask, bl_dtype_of(arg(&c, "query"))),
                               bl_logical_not(mask), -INFINITY));
    return bl_at(forward_to(&c, "_scaled_dot_product_attention_math"), 0);
}

/* Recurrent layers ----------------------------------------------------------------------------- */

/* On CUDA libtorch goes to cuDNN, looking at the weights' addresses. That has a first derivative
 * for the whole batch, in training, and nothing else. */
static bool suits_cudnn(const op_call *c) {
    const derivative_level *only = as_derivative(level_current());
    return only && !only->forward && !only->base.parent && arg_int(c, "train") &&
           arg_float(c, "dropout") == 0;
}

static bl_value recurrent_layers(const op_record *op, const bl_value *bound) {
    op_call c;
    op_call_init(&c, op, bound);
    if (meta_of(bound[0]).device_type != SHIM_CUDA || suits_cudnn(&c))
        return by_kernel(op, bound);
    recurrence layers = recurrence_of_layers(&c);
    set_arg(&c, "dropout", bl_float(0));
    bl_value probed = probe(op, c.args, false);
    TRY(probed);
    bl_value found = run_recurrence(&layers), results[3];
    for (int i = 0; i < op->result_count; i++) /* autocast has a say in the dtypes */
        results[i] = cast(bl_at(found, (size_t)i), outline_at(probed, (size_t)i)->dtype);
    return bl_tuple((size_t)op->result_count, results);
}

static const composite_entry table[] = {
    {"cross_entropy_loss", cross_entropy}, {"scaled_dot_product_attention", attention},
    {"rnn_tanh.input", recurrent_layers},  {"rnn_tanh.data", recurrent_layers},
    {"rnn_relu.input", recurrent_layers},  {"rnn_relu.data", recurrent_layers},
    {"gru.input", recurrent_layers},       {"gru.data", recurrent_layers},
    {"lstm.input", recurrent_layers},      {"lstm.data", recurrent_layers},
};
REGISTER_RULES(RULES_COMPOSITE, table);
