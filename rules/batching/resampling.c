/* Ops that resize or rearrange each image alone: padding, upsampling, grid sampling, shuffles. */
#include "kinds.h"

/* For an op that is also told its N, as the first of the sizes in the named argument. */
static bl_value folded_with_sizes(batch_call *c) {
    const char *name = c->rule->names[0];
    const char *tensor = c->op->params[0].name;
    dims sizes = dims_of(arg(c, name));
    sizes.at[0] *= c->size;
    set_arg(c, name, dims_value(&sizes));
    set_arg(c, tensor, fold_batch(arg(c, tensor), 0));
    return fit(c, forward(c));
}

/* clang-format off */
#define FOLDED_WITH(sizes) {.run = folded_with_sizes, .names = {sizes}}
/* clang-format on */

static const batching_entry table[] = {
    {"constant_pad_nd", OVER_LEADING},
    {"reflection_pad1d", FOLDED(3)},
    {"reflection_pad2d", FOLDED(4)},
    {"reflection_pad3d", FOLDED(5)},
    {"reflection_pad1d_backward", FOLDED(3)},
    {"reflection_pad2d_backward", FOLDED(4)},
    {"reflection_pad3d_backward", FOLDED(5)},
    {"replication_pad1d", FOLDED(3)},
    {"replication_pad2d", FOLDED(4)},
    {"replication_pad3d", FOLDED(5)},
    {"replication_pad1d_backward", FOLDED(3)},
    {"replication_pad2d_backward", FOLDED(4)},
    {"replication_pad3d_backward", FOLDED(5)},

    {"upsample_nearest1d", FOLDED(3)},
    {"upsample_nearest2d", FOLDED(4)},
    {"upsample_nearest3d", FOLDED(5)},
    {"_upsample_nearest_exact1d", FOLDED(3)},
    {"_upsample_nearest_exact2d", FOLDED(4)},
    {"_upsample_nearest_exact3d", FOLDED(5)},
    {"upsample_linear1d", FOLDED(3)},
    {"upsample_bilinear2d", FOLDED(4)},
    {"upsample_trilinear3d", FOLDED(5)},
    {"upsample_bicubic2d", FOLDED(4)},
    {"_upsample_bilinear2d_aa", FOLDED(4)},
    {"_upsample_bicubic2d_aa", FOLDED(4)},
    {"_upsample_lanczos2d_aa", FOLDED(4)},
    {"_upsample_inter_area2d", FOLDED(4)},
    {"upsample_nearest1d_backward", FOLDED_WITH("input_size")},
    {"upsample_nearest2d_backward", FOLDED_WITH("input_size")},
    {"upsample_nearest3d_backward", FOLDED_WITH("input_size")},
    {"_upsample_nearest_exact1d_backward", FOLDED_WITH("input_size")},
    {"_upsample_nearest_exact2d_backward", FOLDED_WITH("input_size")},
    {"_upsample_nearest_exact3d_backward", FOLDED_WITH("input_size")},
    {"upsample_linear1d_backward", FOLDED_WITH("input_size")},
    {"upsample_bilinear2d_backward", FOLDED_WITH("input_size")},
    {"upsample_trilinear3d_backward", FOLDED_WITH("input_size")},
    {"upsample_bicubic2d_backward", FOLDED_WITH("input_size")},
    {"_upsample_bilinear2d_aa_backward", FOLDED_WITH("input_size")},
    {"_upsample_bicubic2d_aa_backward", FOLDED_WITH("input_size")},
    {"_upsample_lanczos2d_aa_backward", FOLDED_WITH("input_size")},

    {"affine_grid_generator", FOLDED_WITH("size")},
    {"grid_sampler_2d", FOLDED(4)},
    {"grid_sampler_3d", FOLDED(5)},
    {"_grid_sampler_2d_cpu_fallback", FOLDED(4)},
    {"grid_sampler_2d_backward", FOLDED(4)},
    {"grid_sampler_3d_backward", FOLDED(5)},
    {"_grid_sampler_2d_cpu_fallback_backward", FOLDED(4)},

    {"pixel_shuffle", OVER_LEADING},
    {"pixel_unshuffle", OVER_LEADING},
    {"channel_shuffle", FOLDED(3)},
    {"native_channel_shuffle", FOLDED(3)},
};
BATCHING_RULES(table);
