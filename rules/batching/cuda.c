/* Ops that only CUDA has, each by the op of all devices that means the same. */
#include "kinds.h"

/* Both save the mean and the inverse deviation. cuDNN's last result serves fused activations. */
static bl_value batch_norm(batch_call *c) {
    bl_value found =
        bl_native_batch_norm(arg(c, "input"), arg(c, "weight"), arg(c, "bias"),
                             arg(c, "running_mean"), arg(c, "running_var"), arg(c, "training"),
                             arg(c, "exponential_average_factor"), arg(c, "epsilon"));
    return fit(c, tuple_append(found, unused_result(c, 3, BL_UINT8)));
}

static bl_value batch_norm_backward(batch_call *c) {
    bl_value yes = bl_bool(true);
    return bl_native_batch_norm_backward(arg(c, "grad_output"), arg(c, "input"), arg(c, "weight"),
                                         BL_NONE, BL_NONE, arg(c, "save_mean"), arg(c, "save_var"),
                                         yes, arg(c, "epsilon"), BL_TUPLE(yes, yes, yes));
}

/* A depthwise op has a group for each channel. */
static bl_value convolution(batch_call *c) {
    bool transposed = takes(c, "output_padding");
    return bl_convolution(arg(c, "self"), arg(c, "weight"),
                          takes(c, "bias") ? arg(c, "bias") : BL_NONE, arg(c, "stride"),
                          arg(c, "padding"), arg(c, "dilation"), bl_bool(transposed),
                          transposed ? arg(c, "output_padding") : BL_TUPLE(0),
                          takes(c, "groups") ? arg_int(c, "groups") : bl_size(arg(c, "self"), 1));
}

static bl_value convolution_relu(batch_call *c) {
    return bl_relu(convolution(c));
}

static bl_value convolution_add_relu(batch_call *c) {
    return bl_relu(
        bl_add(convolution(c), arg(c, "z"), has_arg(c, "alpha") ? arg(c, "alpha") : bl_int(1)));
}

/* cuDNN's sampler is bilinear, pads with zeros and aligns the corners. */
static bl_value sample_grid(batch_call *c) {
    return bl_grid_sampler_2d(arg(c, "self"), arg(c, "grid"), 0, 0, bl_bool(true));
}

static bl_value sample_grid_backward(batch_call *c) {
    bl_value yes = bl_bool(true);
    return bl_grid_sampler_2d_backward(arg(c, "grad_output"), arg(c, "self"), arg(c, "grid"), 0, 0,
                                       yes, BL_TUPLE(yes, yes));
}

static bl_value masked_scale(batch_call *c) {
    return bl_mul(bl_mul(arg(c, "self"), arg(c, "mask")), arg(c, "scale"));
}

/* libtorch asks before it sends ctc_loss to a vendor's library. A batch takes libtorch's own
 * kernel, which has rules.
 */
static bl_value never(batch_call *c) {
    (void)c;
    return bl_bool(false);
}

static const batching_entry table[] = {
    {"cudnn_batch_norm", DEFINED_AS(batch_norm)},
    {"cudnn_batch_norm_backward", DEFINED_AS(batch_norm_backward)},
    {"cudnn_convolution", DEFINED_AS(convolution)},
    {"cudnn_convolution_transpose", DEFINED_AS(convolution)},
    {"cudnn_convolution_relu", DEFINED_AS(convolution_relu)},
    {"cudnn_convolution_add_relu", DEFINED_AS(convolution_add_relu)},
    {"_conv_depthwise2d", DEFINED_AS(convolution)},
    {"conv_depthwise3d", DEFINED_AS(convolution)},
    {"cudnn_grid_sampler", DEFINED_AS(sample_grid)},
    {"cudnn_grid_sampler_backward", DEFINED_AS(sample_grid_backward)},
    {"_masked_scale", DEFINED_AS(masked_scale)},
    {"_use_cudnn_ctc_loss", DEFINED_AS(never)},
    {"_use_cudnn_ctc_loss.Tensor", DEFINED_AS(never)},
    {"_use_miopen_ctc_loss", DEFINED_AS(never)},
    {"_use_miopen_ctc_loss.Tensor", DEFINED_AS(never)},
};
BATCHING_RULES(table);
