/* Tensors from no elements: constants and random draws. The runtime makes the draws anew each time.
 */
#include "kinds.h"

#include "onnx/model.h"

/* Uniform in [0, 1), or standard normal. */
static bl_value draw(op_call *c) {
    bl_value like = result_like(c, 0), dtype = working_dtype(like);
    /* An attribute cannot be an empty list. */
    bl_value attributes =
        BL_DICT("shape", BL_TUPLE(bl_numel(like)), "dtype", onnx_dtype_code(dtype));
    bl_value flat = emit_operation(c, onnx_rule_of(c)->name, BL_EMPTY, attributes);
    return EMIT(c, "Reshape", flat, bl_shape(like));
}

static bl_value heads(bl_value like, bl_value chance) {
    return bl_lt(bl_rand_like(like, BL_FLOAT32), chance);
}

static bl_value bernoulli(op_call *c) {
    return heads(arg(c, "self"), arg(c, takes(c, "p") ? "p" : "self"));
}

static bl_value fill_bernoulli(op_call *c) {
    return bl_copy_(arg(c, "self"), bernoulli(c));
}

static bl_value fill_uniform(op_call *c) {
    double from = arg_float(c, "from"), span = arg_float(c, "to") - from;
    return bl_copy_(arg(c, "self"), bl_add(bl_mul(bl_rand_like(arg(c, "self")), span), from));
}

static bl_value normal(op_call *c) {
    return bl_add(bl_mul(bl_randn_like(result_like(c, 0)), arg(c, "std")), arg(c, "mean"));
}

static bl_value fill_normal(op_call *c) {
    return bl_copy_(arg(c, "self"), normal(c));
}

static bl_value dropout(op_call *c) {
    bl_value x = arg(c, "input");
    double keep = 1 - arg_float(c, "p");
    if (has_arg(c, "train") && !arg_int(c, "train"))
        return BL_TUPLE(x, bl_ones_like(x, BL_BOOL));
    bl_value mask = heads(x, bl_float(keep));
    return BL_TUPLE(bl_native_dropout_backward(x, mask, keep == 0 ? 0 : 1 / keep), mask);
}

/* Its `p` is the share that it keeps. */
static bl_value fused_dropout(op_call *c) {
    return bl_native_dropout(arg(c, "self"), 1 - arg_float(c, "p"), bl_bool(true));
}

static bl_value dropout_backward(op_call *c) {
    return bl_mul(bl_mul(arg(c, "grad_output"), arg(c, "mask")), arg(c, "scale"));
}

static const onnx_entry table[] = {
    {"arange", STORED},
    {"arange.start", STORED},
    {"arange.start_step", STORED},
    {"linspace", STORED},
    {"logspace", STORED},
    {"eye", STORED},
    {"eye.m", STORED},
    {"tril_indices", STORED},
    {"triu_indices", STORED},
    {"hann_window", STORED},
    {"hann_window.periodic", STORED},
    {"hamming_window", STORED},
    {"hamming_window.periodic", STORED},
    {"hamming_window.periodic_alpha", STORED},
    {"hamming_window.periodic_alpha_beta", STORED},
    {"bartlett_window", STORED},
    {"bartlett_window.periodic", STORED},
    {"blackman_window", STORED},
    {"blackman_window.periodic", STORED},
    {"kaiser_window", STORED},
    {"kaiser_window.periodic", STORED},
    {"kaiser_window.beta", STORED},
    {"fft_fftfreq", STORED},
    {"fft_rfftfreq", STORED},

    {"rand", EMITTED_WITH(draw, "RandomUniform")},
    {"rand_like", EMITTED_WITH(draw, "RandomUniform")},
    {"randn", EMITTED_WITH(draw, "RandomNormal")},
    {"randn_like", EMITTED_WITH(draw, "RandomNormal")},
    {"bernoulli", COMPOSED(bernoulli)},
    {"bernoulli.p", COMPOSED(bernoulli)},
    {"bernoulli_.float", COMPOSED(fill_bernoulli)},
    {"bernoulli_.Tensor", COMPOSED(fill_bernoulli)},
    {"uniform_", COMPOSED(fill_uniform)},
    {"normal_", COMPOSED(fill_normal)},
    {"normal.float_float", COMPOSED(normal)},
    {"normal.float_Tensor", COMPOSED(normal)},
    {"normal.Tensor_float", COMPOSED(normal)},
    {"normal.Tensor_Tensor", COMPOSED(normal)},
    {"native_dropout", COMPOSED(dropout)},
    {"_fused_dropout", COMPOSED(fused_dropout)},
    {"native_dropout_backward", COMPOSED(dropout_backward)},
};
ONNX_RULES(table);
