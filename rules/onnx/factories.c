/* Tensors from no elements: constants and random draws. The runtime makes the draws anew each time.
 */
#include "kinds.h"

#include "dispatch/dispatch.h"
#include "onnx/model.h"

typedef struct interval {
    double from, to;
    bl_value dtype;
} interval;

/* The last number before its end. A draw must not be rounded up to the end itself. */
static bl_value last_within(void *context) {
    const interval *range = context;
    return bl_float(bl_as_float(bl_nextafter(bl_scalar_tensor(range->to, range->dtype),
                                             bl_scalar_tensor(range->from, range->dtype))));
}

static bl_value draw(const op_call *c, const char *type) {
    bl_value like = result_like(c, 0), dtype = working_dtype(like);
    /* An attribute cannot be an empty list. */
    bl_value attributes =
        BL_DICT("shape", BL_TUPLE(bl_numel(like)), "dtype", onnx_dtype_code(dtype));
    return EMIT(c, "Reshape", emit_operation(c, type, BL_EMPTY, attributes), bl_shape(like));
}

static bl_value standard_uniform(op_call *c) {
    interval range = {0, 1, bl_dtype_of(result_like(c, 0))};
    return EMIT(c, "Min", draw(c, "RandomUniform"), last_within(&range));
}

static bl_value standard_normal(op_call *c) {
    return draw(c, "RandomNormal");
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
    bl_value x = arg(c, "self");
    interval range = {arg_float(c, "from"), arg_float(c, "to"), bl_dtype_of(x)};
    bl_value drawn = bl_rand_like(x, working_dtype(x));
    drawn = bl_add(bl_mul(drawn, range.to - range.from), range.from);
    return bl_copy_(x, bl_clamp_max(drawn, run_unseen(last_within, &range)));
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

    {"rand", EMITTED(standard_uniform)},
    {"rand_like", EMITTED(standard_uniform)},
    {"randn", EMITTED(standard_normal)},
    {"randn_like", EMITTED(standard_normal)},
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
