/* Convolution backends, shuffles and grid sampling. */
#include "kinds.h"

static bl_value channel_shuffle(op_call *c) {
    return forward_to(c, "channel_shuffle");
}

/* [N, C, positions..., coordinates]: the slope of each sample along each of its coordinates. The
 * backward op sums these over the channels, so each channel goes in as an image of its own. */
static bl_value sample_slopes(const op_call *c) {
    bl_value input = arg(c, "input"), grid = arg(c, "grid");
    int64_t channels = bl_size(input, 1);
    bl_value images = bl_unsqueeze(bl_flatten(input, 0, 1), 1);
    bl_value grids = bl_repeat_interleave_self_int(grid, channels, 0);
    bl_value ones = bl_ones_like(bl_unsqueeze(bl_select(grids, -1, 0), 1));
    bl_value backward =
        bl_op(bl_rank(input) == 4 ? "grid_sampler_2d_backward" : "grid_sampler_3d_backward");
    bl_value gradients =
        BL_CALL(backward, ones, images, grids, arg(c, "interpolation_mode"), arg(c, "padding_mode"),
                arg(c, "align_corners"), BL_TUPLE(bl_bool(false), bl_bool(true)));
    return bl_unflatten(bl_at(gradients, 1), 0, BL_TUPLE(bl_size(input, 0), channels));
}

/* Not by transposing: older versions of libtorch cannot differentiate the backward op. */
static bl_value sample_tangent(op_call *c) {
    bl_value by_grid = tangent(c, "grid");
    if (!is_none(by_grid)) {
        by_grid = bl_sum(bl_mul(sample_slopes(c), bl_unsqueeze(by_grid, 1)), BL_TUPLE(-1));
    }
    if (is_none(tangent(c, "input"))) {
        return by_grid;
    }
    set_arg(c, "input", tangent(c, "input"));
    return is_none(by_grid) ? forward(c) : bl_add(forward(c), by_grid);
}

static const derivative_entry table[] = {
    {"native_channel_shuffle", DEFINED(always, channel_shuffle)},
    {"conv_tbc", TRANSPOSED},
    {"mkldnn_convolution", TRANSPOSED},
    {"_nnpack_spatial_convolution", TRANSPOSED},
    {"_slow_conv2d_forward", TRANSPOSED},
    {"_slow_conv2d_backward.output_mask", TRANSPOSED},
    {"slow_conv3d_forward", TRANSPOSED},
    {"slow_conv_dilated2d", TRANSPOSED},
    {"slow_conv_dilated3d", TRANSPOSED},
    {"slow_conv_transpose2d", TRANSPOSED},
    {"slow_conv_transpose3d", TRANSPOSED},
    {"grid_sampler_2d", TANGENT(in_forward_mode, sample_tangent)},
    {"grid_sampler_2d_backward", TRANSPOSED},
    {"grid_sampler_3d", TANGENT(in_forward_mode, sample_tangent)},
    {"grid_sampler_3d_backward", TRANSPOSED},
    {"_grid_sampler_2d_cpu_fallback", TRANSPOSED},
    {"_grid_sampler_2d_cpu_fallback_backward", TRANSPOSED},
};
DERIVATIVE_RULES(table);
