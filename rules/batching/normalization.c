/* Layer, RMS, group, batch and weight normalization. */
#include "kinds.h"

#include "dispatch/level.h"

/* Layer norm ----------------------------------------------------------------------------------- */

/* A weight or bias, ready to broadcast against the input. */
static bl_value affine(const batch_call *c, const char *name) {
    return is_mapped(c, name) ? pad_rank(arg(c, name), example_rank(c, "input")) : arg(c, name);
}

static bl_value layer_norm(batch_call *c) {
    if (!is_mapped(c, "weight") && !is_mapped(c, "bias"))
        return fit(c, forward(c));
    /* The statistics may be of a wider dtype than the input, along with the parameters. */
    bl_value x = cast(batched(c, "input"), expected_dtype(c, 1));
    bl_value results =
        bl_native_layer_norm(x, arg(c, "normalized_shape"), BL_NONE, BL_NONE, arg(c, "eps"));
    bl_value y = bl_at(results, 0);
    if (has_arg(c, "weight") && has_arg(c, "bias")) {
        y = bl_addcmul(affine(c, "bias"), y, affine(c, "weight"));
    } else {
        y = has_arg(c, "weight") ? bl_mul(y, affine(c, "weight")) : bl_add(y, affine(c, "bias"));
    }
    return fit(c, BL_TUPLE(y, bl_at(results, 1), bl_at(results, 2)));
}

/* Whether a transform further out, or the host's autograd, may take derivatives in `x`. */
static bool is_differentiated(bl_value x) {
    for (; is_tensor(x); x = cell_of(x) ? cell_of(x)->inner : BL_NONE) {
        shim_tensor *tangent = NULL;
        if (shim_requires_grad(tensor_of(x)) || !shim_tangent(tensor_of(x), &tangent))
            return true;
        if (tangent) {
            shim_release(tangent);
            return true;
        }
    }
    return false;
}

/* Zero, with the derivatives of `x`. */
static bl_value variation(bl_value x) {
    return bl_sub(x, bl_detach(x));
}

/* (x - mean) * rstd for [B, rows, width]. Autograd takes the saved statistics for constants, so
 * their dependence on x is put back when it matters. */
static bl_value normalized(bl_value x, bl_value mean, bl_value rstd) {
    if (is_differentiated(x)) {
        bl_value last = BL_TUPLE(-1);
        bl_value centered =
            bl_sub(bl_sub(x, bl_detach(mean)), variation(bl_mean(x, last, bl_bool(true))));
        bl_value variance = bl_mean(bl_square(centered), last, bl_bool(true));
        return bl_mul(centered, bl_rsqrt(bl_add(bl_pow(bl_detach(rstd), -2), variation(variance))));
    }
    return bl_mul(bl_sub(x, mean), rstd);
}

static bl_value layer_norm_backward(batch_call *c) {
    dims sizes = sizes_of(example(c, "input"));
    int first_normalized = sizes.count - dims_of(arg(c, "normalized_shape")).count;
    int64_t rows = dims_product(&sizes, 0, first_normalized);
    int64_t width = dims_product(&sizes, first_normalized, sizes.count);
    bl_value shape = BL_TUPLE(c->size, rows, width);
    bl_value x = bl_reshape(batched(c, "input"), shape);
    bl_value grad = bl_reshape(batched(c, "grad_out"), shape);
    bl_value mean = bl_contiguous(bl_reshape(batched(c, "mean"), BL_TUPLE(c->size, rows, 1)));
    bl_value rstd = bl_contiguous(bl_reshape(batched(c, "rstd"), BL_TUPLE(c->size, rows, 1)));
    bl_value dtype = bl_dtype_of(mean);
    x = cast(x, dtype);
    grad = cast(grad, dtype);

    bl_value results[] = {BL_NONE, BL_NONE, BL_NONE};
    if (!is_none(expected_shape(c, 0))) {
        bl_value weight = cast(arg(c, "weight"), dtype);
        bl_value scaled = grad;
        if (is_mapped(c, "weight")) {
            scaled = bl_mul(grad, bl_reshape(weight, BL_TUPLE(c->size, 1, width)));
            weight = BL_NONE;
        } else if (has_arg(c, "weight")) {
            weight = bl_flatten(weight);
        }
        bl_value mask = BL_TUPLE(bl_bool(true), bl_bool(false), bl_bool(false));
        results[0] = bl_at(bl_native_layer_norm_backward(scaled, x, BL_TUPLE(width), mean, rstd,
                                                         weight, BL_NONE, mask),
                           0);
    }
    if (!is_none(expected_shape(c, 1)))
        results[1] = bl_sum(bl_mul(normalized(x, mean, rstd), grad), BL_TUPLE(1));
    if (!is_none(expected_shape(c, 2)))
        results[2] = bl_sum(grad, BL_TUPLE(1));
    return fit(c, bl_tuple(COUNT_OF(results), results));
}

/* RMS norm ------------------------------------------------------------------------------------- */

static bl_value rms_norm(batch_call *c) {
    if (!is_mapped(c, "weight"))
        return fit(c, forward(c));
    bl_value weight = affine(c, "weight");
    set_arg(c, "input", batched(c, "input"));
    set_arg(c, "weight", BL_NONE);
    bl_value results = forward(c);
    return fit(c, BL_TUPLE(bl_mul(bl_at(results, 0), weight), bl_at(results, 1)));
}

/* The kernel gives the input's gradient. It would add up the weight's over the batch. */
static bl_value rms_norm_backward(batch_call *c) {
    bl_value x = batched(c, "input"), grad = batched(c, "grad_out");
    bl_value rstd = bl_contiguous(batched(c, "rstd")), results[] = {BL_NONE, BL_NONE};
    dims width = dims_of(arg(c, "normalized_shape"));
    bl_value rows =
        BL_TUPLE(c->size, bl_numel(example(c, "rstd")), dims_product(&width, 0, width.count));
    if (!is_none(expected_shape(c, 1))) {
        bl_value wide = cast(bl_reshape(x, rows), rstd);
        bl_value scale = bl_reshape(rstd, BL_TUPLE(c->size, bl_at(rows, 1), 1));
        if (is_differentiated(wide))
            scale =
                bl_rsqrt(bl_add(bl_pow(bl_detach(scale), -2),
                                variation(bl_mean(bl_square(wide), BL_TUPLE(-1), bl_bool(true)))));
        results[1] = bl_sum(bl_mul(bl_mul(wide, scale), bl_reshape(grad, rows)), BL_TUPLE(1));
    }
    if (!is_none(expected_shape(c, 0))) {
        set_arg(c, "grad_out", is_mapped(c, "weight") ? bl_mul(grad, affine(c, "weight")) : grad);
        set_arg(c, "weight", is_mapped(c, "weight") ? BL_NONE : arg(c, "weight"));
        set_arg(c, "input", x);
        set_arg(c, "rstd", rstd);
        set_arg(c, "output_mask", BL_TUPLE(bl_bool(true), bl_bool(false)));
        results[0] = bl_at(forward(c), 0);
    }
    return fit(c, bl_tuple(COUNT_OF(results), results));
}

/* Batch and group norm: each example gets channels of its own ---------------------------------- */

/* Channels are dim 0 of a vector, and dim 1 of anything larger. */
static int64_t channel_dim(int64_t rank) {
    return rank > 1 ? 1 : 0;
}

static void fold_into_channels(batch_call *c) {
    for (int i = 0; i < c->op->param_count; i++) {
        const char *name = c->op->params[i].name;
        if (is_tensor(c->args[i])) {
            bl_value folded = fold_batch(batched(c, name), channel_dim(example_rank(c, name)));
            c->args[i] = bl_contiguous(folded);
        }
    }
}

static bl_value split_from_channels(const batch_call *c, bl_value results) {
    enum { MOST_RESULTS = 6 };
    TRY(results);
    bl_value split[MOST_RESULTS];
    size_t count = item_count(results);
    for (size_t i = 0; i < count && i < MOST_RESULTS; i++) {
        bl_value result = items_of(results)[i];
        bool empty = is_none(result) || bl_numel(result) == 0;
        split[i] = empty ? BL_NONE : split_batch(c, result, channel_dim(bl_rank(result)));
    }
    return fit(c, bl_tuple(count, split));
}

static bl_value channelwise(batch_call *c) {
    fold_into_channels(c);
    return split_from_channels(c, forward(c));
}

/* Whether the input alone is mapped, so that the parameters can stay as they are. */
static bool maps_only_input(const batch_call *c) {
    return c->mapped == UINT64_C(1) << op_param_index(c->op, "input");
}

static bl_value group_norm(batch_call *c) {
    bl_value input = example(c, "input");
    if (bl_rank(input) < 2 || bl_size(input, 0) != arg_int(c, "N") ||
        bl_size(input, 1) != arg_int(c, "C"))
        return DECLINE;
    if (maps_only_input(c) && !takes(c, "grad_out")) {
        set_arg(c, "input", bl_contiguous(fold_batch(arg(c, "input"), 0)));
        set_arg(c, "N", bl_int(c->size * arg_int(c, "N")));
        return fit(c, forward(c));
    }
    set_arg(c, "C", bl_int(c->size * arg_int(c, "C")));
    set_arg(c, "group", bl_int(c->size * arg_int(c, "group")));
    return channelwise(c);
}

/* With fixed statistics, the images of a batch do not affect one another. */
static bl_value batch_norm_inference(batch_call *c) {
    if (!maps_only_input(c))
        return channelwise(c);
    set_arg(c, "input", fold_batch(arg(c, "input"), 0));
    bl_value results = forward(c);
    TRY(results);
    /* A device that saves statistics here saves one set for all examples. */
    bl_value fitted[] = {bl_at(results, 0), expand_batch(c, bl_at(results, 1)),
                         expand_batch(c, bl_at(results, 2)), BL_NONE};
    return fit(c, bl_tuple(item_count(results), fitted));
}

static const char *const running_statistics[] = {"running_mean", "running_var"};

/* Makes sure that each example has running statistics of its own, before any is written. */
static bl_value claim_statistics(batch_call *c) {
    for (size_t i = 0; i < COUNT_OF(running_statistics); i++) {
        const char *name = running_statistics[i];
        if (has_arg(c, name) && bl_failed(writable(c, name)))
            return fail("every example would update %s (%s), which they all share. Use eval mode, "
                        "pass no running statistics, map over them, or use group norm instead",
                        name, describe(example(c, name)));
    }
    return BL_NONE;
}

/* Writes as the kernel does, unseen by autograd, which saved the statistics for the backward pass.
 */
static bl_value update_statistic(bl_value statistic, bl_value updated) {
    bl_value alias = bl_detach(statistic);
    bl_value unsaved = bl_empty(BL_TUPLE(0));
    TRY(alias);
    TRY(unsaved);
    for (bl_value layer = alias; is_tensor(layer);) {
        shim_share_version(tensor_of(layer), tensor_of(unsaved));
        layer = cell_of(layer) ? cell_of(layer)->inner : BL_NONE;
    }
    return bl_copy_(alias, bl_detach(updated));
}

static bl_value batch_norm_updating(batch_call *c) {
    TRY(claim_statistics(c));
    bl_value statistics[] = {arg(c, running_statistics[0]), arg(c, running_statistics[1])};
    bl_value results = channelwise(c);
    TRY(results);
    /* Folding gave a view of contiguous statistics, and a copy of any others. */
    for (size_t i = 0; i < COUNT_OF(statistics); i++) {
        bl_value updated = arg(c, running_statistics[i]);
        if (!is_none(updated) && !share_memory(updated, statistics[i]))
            TRY(update_statistic(statistics[i], split_batch(c, updated, 0)));
    }
    return results;
}

static bl_value batch_norm(batch_call *c) {
    return arg_int(c, "training") ? batch_norm_updating(c) : batch_norm_inference(c);
}

/* The composite would fail on shared statistics only in a copy_, which could not say why. */
static bl_value instance_norm(batch_call *c) {
    if (arg_int(c, "use_input_stats"))
        TRY(claim_statistics(c));
    return DECLINE;
}

/* Weight norm ---------------------------------------------------------------------------------- */

/* Each slice of v along `dim` has a norm of its own, and g holds one factor for each. */
static bl_value weight_norm(batch_call *c) {
    bool backward = takes(c, "saved_v");
    const char *v = backward ? "saved_v" : "v";
    int64_t dim = arg_int(c, "dim");
    dims factors = sizes_of(example(c, v));
    for (int i = 0; i < factors.count; i++)
        factors.at[i] = i == dim ? factors.at[i] * c->size : 1;
    for (int i = 0; i < c->op->param_count; i++) {
        const char *name = c->op->params[i].name;
        if (is_tensor(c->args[i])) {
            bool like_v = i <= op_param_index(c->op, v);
            bl_value x = batched(c, name);
            x = like_v ? fold_batch(x, dim) : bl_reshape(x, dims_value(&factors));
            c->args[i] = bl_contiguous(x);
        }
    }
    bl_value results = forward(c);
    return fit(c, BL_TUPLE(split_batch(c, bl_at(results, 0), dim), bl_at(results, 1)));
}

static const batching_entry table[] = {
    {"native_layer_norm", CUSTOM(layer_norm)},
    {"native_layer_norm_backward", CUSTOM(layer_norm_backward)},
    {"_fused_rms_norm", CUSTOM(rms_norm)},
    {"_fused_rms_norm_backward", CUSTOM(rms_norm_backward)},
    {"native_group_norm", CUSTOM(group_norm)},
    {"native_group_norm_backward", CUSTOM(group_norm)},
    {"native_batch_norm", CUSTOM(batch_norm)},
    {"_native_batch_norm_legit", {.run = batch_norm, .claims_written = true}},
    {"_native_batch_norm_legit.no_stats", CUSTOM(channelwise)},
    {"_native_batch_norm_legit_no_training", CUSTOM(batch_norm_inference)},
    {"_native_batch_norm_legit_functional", CUSTOM(channelwise)},
    {"_batch_norm_no_update", CUSTOM(batch_norm_inference)},
    {"_batch_norm_with_update", {.run = batch_norm_updating, .claims_written = true}},
    {"_batch_norm_with_update_functional", CUSTOM(channelwise)},
    {"batch_norm_update_stats", CUSTOM(batch_norm_updating)},
    {"native_batch_norm_backward", CUSTOM(channelwise)},
    {"batch_norm_backward", CUSTOM(channelwise)},
    {"instance_norm", CUSTOM(instance_norm)},
    {"_weight_norm_interface", CUSTOM(weight_norm)},
    {"_weight_norm_interface_backward", CUSTOM(weight_norm)},
};
BATCHING_RULES(table);
