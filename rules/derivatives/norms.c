/* Normalisations. libtorch's formulas take the saved mean and deviation for constants, which is
 * wrong once a formula is itself differentiated, and the backward ops lack forward mode. */
#include "kinds.h"

/* How a norm sees its input: reshaped to `shape`, with statistics over `over`. */
typedef struct norm_view {
    bl_value shape, over;
    bl_value statistics_shape, parameter_shape; /* both broadcast against `shape` */
} norm_view;

static norm_view layer_view(const op_call *c) {
    dims sizes = sizes_of(arg(c, "input"));
    int split = sizes.count - (int)item_count(arg(c, "normalized_shape"));
    int64_t rows = dims_product(&sizes, 0, split);
    int64_t width = dims_product(&sizes, split, sizes.count);
    return (norm_view){BL_TUPLE(rows, width), BL_TUPLE(1), BL_TUPLE(rows, 1), BL_TUPLE(width)};
}

static norm_view group_view(const op_call *c) {
    int64_t groups = arg_int(c, "group");
    int64_t width = groups > 0 ? arg_int(c, "C") / groups : 0;
    return (norm_view){BL_TUPLE(arg(c, "N"), groups, width, arg(c, "HxW")), BL_TUPLE(2, 3),
                       BL_TUPLE(arg(c, "N"), groups, 1, 1), BL_TUPLE(groups, width, 1)};
}

static norm_view channel_view(const op_call *c) {
    dims sizes = sizes_of(arg(c, "input"));
    bl_value channels = BL_TUPLE(sizes.at[1], 1);
    return (norm_view){BL_TUPLE(sizes.at[0], sizes.at[1], dims_product(&sizes, 2, sizes.count)),
                       BL_TUPLE(0, 2), channels, channels};
}

static bl_value shaped(const op_call *c, const char *name, bl_value shape) {
    return widened(bl_reshape(arg(c, name), shape));
}

static bl_value average(bl_value x, norm_view view) {
    return bl_mean(x, view.over, bl_bool(true));
}

static bl_value weighted(const op_call *c, bl_value x, norm_view view) {
    return has_arg(c, "weight") ? bl_mul(x, shaped(c, "weight", view.parameter_shape)) : x;
}

typedef struct norm_results {
    bl_value result, mean, rstd;
} norm_results;

static bl_value scale_and_shift(const op_call *c, bl_value x, norm_view view) {
    bl_value y = weighted(c, x, view);
    return has_arg(c, "bias") ? bl_add(y, shaped(c, "bias", view.parameter_shape)) : y;
}

static norm_results normalize(const op_call *c, norm_view view) {
    bl_value x = shaped(c, "input", view.shape), mean = average(x, view);
    bl_value centred = bl_sub(x, mean);
    bl_value rstd = bl_rsqrt(bl_add(average(bl_mul(centred, centred), view), arg(c, "eps")));
    return (norm_results){scale_and_shift(c, bl_mul(centred, rstd), view), mean, rstd};
}

static bl_value layer_norm(op_call *c) {
    return normalize(c, layer_view(c)).result;
}

/* libtorch's formulas expand the square of x - mean, which cancels where the mean is large. */
static bl_value group_norm(op_call *c) {
    norm_results all = normalize(c, group_view(c));
    return BL_TUPLE(all.result, all.mean, all.rstd);
}

static bool in_training(const op_call *c) {
    return takes(c, "training") ? arg_int(c, "training")
           : takes(c, "train")  ? arg_int(c, "train")
                                : !takes(c, "update") || arg_int(c, "update");
}

static bl_value batch_norm(op_call *c) {
    norm_view view = channel_view(c);
    if (in_training(c)) {
        return normalize(c, view).result;
    }
    bl_value centred =
        bl_sub(shaped(c, "input", view.shape), shaped(c, "running_mean", view.statistics_shape));
    bl_value variance = shaped(c, "running_var", view.statistics_shape);
    return scale_and_shift(c, bl_mul(centred, bl_rsqrt(bl_add(variance, arg(c, "eps")))), view);
}

/* libtorch's backward kernel goes by the stride of a dim of size 1, and may take channels that lie
 * last for first. Under vmap it gets another tensor. */
static bool has_ambiguous_layout(bl_value input) {
    shim_meta meta = meta_of(input);
    bool has_single = false;
    for (int d = 0; d < meta.rank; d++)
        has_single |= meta.sizes[d] == 1;
    return has_single && meta.rank >= 4 && !meta.contiguous && !varies_by_example(input);
}

/* Outside training the statistics are constants indeed. */
static bool beyond_batch_norms_formula(const op_call *c) {
    return (beyond_plain_reverse(c) && in_training(c)) || has_ambiguous_layout(c->args[0]);
}

/* The gradients of (input, weight, bias), from the statistics that were saved as `mean_name` and
 * `rstd_name`. Where those came without a derivative, they get the one that the input gives them.
 */
static bl_value norm_backward(const op_call *c, norm_view view, const char *mean_name,
                              const char *rstd_name) {
    bl_value x = shaped(c, "input", view.shape);
    bl_value mean = shaped(c, mean_name, view.statistics_shape);
    bl_value rstd = shaped(c, rstd_name, view.statistics_shape);
    if (is_tracked(c, "input") && !is_tracked(c, mean_name) && !is_tracked(c, rstd_name)) {
        bl_value own_mean = average(x, view);
        bl_value ratio = average(bl_square(bl_mul(bl_sub(x, own_mean), rstd)), view);
        mean = bl_add(mean, variation(own_mean));
        rstd = bl_mul(rstd, bl_rsqrt(bl_add(variation(ratio), 1)));
    }
    bl_value normalized = bl_mul(bl_sub(x, mean), rstd);
    bl_value grad = shaped(c, "grad_out", view.shape);
    bl_value scaled = weighted(c, grad, view);
    bl_value along = bl_mul(normalized, average(bl_mul(scaled, normalized), view));
    return BL_TUPLE(bl_mul(bl_sub(bl_sub(scaled, average(scaled, view)), along), rstd),
                    bl_sum_to_size(bl_mul(grad, normalized), view.parameter_shape),
                    bl_sum_to_size(grad, view.parameter_shape));
}

static bl_value layer_norm_backward(op_call *c) {
    return norm_backward(c, layer_view(c), "mean", "rstd");
}

static bl_value group_norm_backward(op_call *c) {
    return norm_backward(c, group_view(c), "mean", "rstd");
}

static bl_value batch_norm_backward(op_call *c) {
    norm_view view = channel_view(c);
    if (in_training(c)) {
        return norm_backward(c, view, "save_mean",
                             takes(c, "save_var") ? "save_var" : "save_invstd");
    }
    bl_value grad = shaped(c, "grad_out", view.shape);
    bl_value variance = shaped(c, "running_var", view.statistics_shape);
    bl_value scaled = bl_mul(grad, bl_rsqrt(bl_add(variance, arg(c, "eps"))));
    bl_value centred =
        bl_sub(shaped(c, "input", view.shape), shaped(c, "running_mean", view.statistics_shape));
    return BL_TUPLE(weighted(c, scaled, view), bl_sum(bl_mul(scaled, centred), view.over),
                    bl_sum(grad, view.over));
}

static bl_value weight_norm(op_call *c) {
    bl_value v = arg(c, "v");
    bl_value norms = bl_norm_except_dim(v, 2, arg(c, "dim"));
    return bl_mul(v, bl_div(bl_reshape_as(arg(c, "g"), norms), norms));
}

static bl_value weight_norm_backward(op_call *c) {
    bl_value v = arg(c, "saved_v");
    bl_value grad = arg(c, "grad_w");
    bl_value own_norms = bl_norm_except_dim(v, 2, arg(c, "dim"));
    bl_value norms = bl_reshape_as(arg(c, "saved_norms"), own_norms);
    if (!is_tracked(c, "saved_norms")) {
        norms = bl_add(norms, variation(own_norms));
    }
    bl_value d_g = bl_div(bl_sum_to_size(bl_mul(grad, v), bl_shape(norms)), norms);
    bl_value across = bl_sub(grad, bl_mul(v, bl_div(d_g, norms)));
    return BL_TUPLE(bl_mul(across, bl_div(bl_reshape_as(arg(c, "saved_g"), norms), norms)), d_g);
}

static const derivative_entry table[] = {
    {"native_layer_norm", DEFINED(beyond_plain_reverse, layer_norm)},
    {"native_group_norm", DEFINED(beyond_plain_reverse, group_norm)},
    {"native_batch_norm", DEFINED(beyond_batch_norms_formula, batch_norm)},
    {"_native_batch_norm_legit", DEFINED(beyond_batch_norms_formula, batch_norm)},
    {"_native_batch_norm_legit.no_stats", DEFINED(beyond_batch_norms_formula, batch_norm)},
    {"_batch_norm_with_update", DEFINED(beyond_plain_reverse, batch_norm)},
    {"_weight_norm_interface", DEFINED(beyond_plain_reverse, weight_norm)},
    {"native_layer_norm_backward", DEFINED(always, layer_norm_backward)},
    {"native_group_norm_backward", DEFINED(always, group_norm_backward)},
    {"native_batch_norm_backward", DEFINED(always, batch_norm_backward)},
    {"batch_norm_backward", DEFINED(always, batch_norm_backward)},
    {"_weight_norm_interface_backward", DEFINED(always, weight_norm_backward)},
};
DERIVATIVE_RULES(table);
