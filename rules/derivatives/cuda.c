/* Ops that only CUDA has. Their kernels have a first backward at most, and the formulas for cuDNN's
 * batch norm take its saved statistics for constants. */
#include "kinds.h"

#include "dispatch/level.h"

/* cuDNN's backward runs only in training, and reads dropout masks that no rule can. */
static bool beyond_cudnn_layers(const op_call *c) {
    return beyond_plain_reverse(c) || !arg_int(c, "train") || arg_float(c, "dropout") != 0;
}

/* RMS norm ------------------------------------------------------------------------------------- */

static bl_value row_mean(const op_call *c, bl_value x) {
    dims last = {0};
    for (size_t i = item_count(arg(c, "normalized_shape")); i > 0; i--)
        dims_append(&last, -(int64_t)i);
    return bl_mean(x, dims_value(&last), bl_bool(true));
}

/* The op is also a composite, whose kernel is made of ops that have every derivative. */
static bl_value rms_norm(op_call *c) {
    return call_composite(c->op, c->args);
}

static bl_value rms_norm_backward(op_call *c) {
    bl_value x = widened(arg(c, "input")), grad = widened(arg(c, "grad_out")),
             rstd = arg(c, "rstd");
    bl_value square = row_mean(c, bl_square(x));
    rstd = bl_reshape_as(rstd, square);
    if (is_tracked(c, "input") && !is_tracked(c, "rstd")) /* it was saved as a constant */
        rstd = bl_rsqrt(bl_add(bl_pow(rstd, -2), bl_sub(square, bl_detach(square))));
    bl_value normalized = bl_mul(x, rstd);
    bl_value scaled = has_arg(c, "weight") ? bl_mul(grad, arg(c, "weight")) : grad;
    bl_value along = bl_mul(normalized, row_mean(c, bl_mul(scaled, normalized)));
    return BL_TUPLE(bl_mul(bl_sub(scaled, along), rstd),
                    bl_sum_to_size(bl_mul(grad, normalized), arg(c, "normalized_shape")));
}

static const derivative_entry table[] = {
    /* native_batch_norm updates the running statistics, so the op itself must not run too. */
    {"cudnn_batch_norm", REPLACED(beyond_plain_reverse, batching_definition)},
    {"cudnn_batch_norm_backward", DEFINED_AS_BATCHED(always)},
    {"_fused_rms_norm", REPLACED(beyond_plain_reverse, rms_norm)},
    {"_fused_rms_norm_backward", DEFINED(always, rms_norm_backward)},

    {"cudnn_convolution", DEFINED_AS_BATCHED(in_forward_mode)},
    {"cudnn_convolution_transpose", DEFINED_AS_BATCHED(in_forward_mode)},
    {"cudnn_convolution_relu", DEFINED_AS_BATCHED(always)},
    {"cudnn_convolution_add_relu", DEFINED_AS_BATCHED(always)},
    /* libtorch's formulas for these two take them for convolutions of one group. */
    {"_conv_depthwise2d", DEFINED_AS_BATCHED(always)},
    {"conv_depthwise3d", DEFINED_AS_BATCHED(always)},
    {"cudnn_grid_sampler", DEFINED_AS_BATCHED(beyond_plain_reverse)},
    {"cudnn_grid_sampler_backward", DEFINED_AS_BATCHED(always)},

    {"_thnn_fused_lstm_cell", DEFINED_AS_BATCHED(beyond_plain_reverse)},
    {"_thnn_fused_lstm_cell_backward_impl", DEFINED_AS_BATCHED(always)},
    {"_thnn_fused_gru_cell", DEFINED_AS_BATCHED(beyond_plain_reverse)},
    {"_thnn_fused_gru_cell_backward", DEFINED_AS_BATCHED(always)},
    {"_cudnn_rnn", REPLACED(beyond_cudnn_layers, batching_definition)},
    {"_cudnn_rnn_backward", REPLACED(always, batching_definition)},

    {"_fused_dropout", TRANSPOSED},
    {"_masked_scale", DEFINED_AS_BATCHED(always)},
    {"_use_cudnn_ctc_loss", REPLACED(beyond_plain_reverse, batching_definition)},
    {"_use_cudnn_ctc_loss.Tensor", REPLACED(beyond_plain_reverse, batching_definition)},
};
DERIVATIVE_RULES(table);
