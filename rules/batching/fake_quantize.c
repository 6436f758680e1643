/* Fake quantisation. An example's own scale and zero point make it a channel of the batch. */
#include "kinds.h"

static bool has_own_parameters(const batch_call *c) {
    return is_mapped(c, "scale") || is_mapped(c, "zero_point");
}

/* Each example's `count` values of a parameter, end to end. */
static bl_value channel_values(const batch_call *c, const char *name, int64_t count) {
    return bl_flatten_using_ints(bl_narrow_default(batched_flat(c, name), 1, 0, count));
}

static bl_value per_channel(batch_call *c) {
    if (!has_own_parameters(c) && !takes(c, "grad")) {
        set_arg(c, "axis", bl_int(arg_int(c, "axis") + (arg_int(c, "axis") >= 0)));
        return forward(c);
    }
    int64_t axis = wrap_dim(arg_int(c, "axis"), example_rank(c, "self"));
    int64_t channels = bl_size(example(c, "self"), axis);
    set_arg(c, "self", fold_batch(batched(c, "self"), axis));
    if (takes(c, "grad"))
        set_arg(c, "grad", fold_batch(batched(c, "grad"), axis));
    set_arg(c, "scale", channel_values(c, "scale", channels));
    set_arg(c, "zero_point", channel_values(c, "zero_point", channels));
    bl_value results = forward(c);
    if (!is_tuple(results))
        return split_batch(c, results, axis);
    /* The mask is shaped like the input; the parameters' gradients have one dim. */
    bl_value first = split_batch(c, bl_at(results, 0), axis);
    if (!takes(c, "grad"))
        return BL_TUPLE(first, split_batch(c, bl_at(results, 1), axis));
    return fit(c, BL_TUPLE(first, bl_at(results, 1), bl_at(results, 2)));
}

static bl_value learnable_per_tensor(batch_call *c) {
    if (!has_own_parameters(c) && !takes(c, "grad"))
        return forward(c);
    /* The per-tensor kernels work at single precision on any smaller dtype. */
    bl_value dtype = bl_promote_types(bl_dtype_of(arg(c, "self")), BL_FLOAT32);
    bl_value x = cast(batched_flat(c, "self"), dtype), factor = arg(c, "grad_factor");
    bl_value scale = cast(channel_values(c, "scale", 1), BL_FLOAT32);
    bl_value zero = cast(channel_values(c, "zero_point", 1), BL_FLOAT32);
    bl_value low = arg(c, "quant_min"), high = arg(c, "quant_max");
    if (!takes(c, "grad"))
        return fit(c, bl__fake_quantize_learnable_per_channel_affine(x, scale, zero, 0, low, high,
                                                                     factor));
    return fit(c, bl__fake_quantize_learnable_per_channel_affine_backward(
                      cast(batched_flat(c, "grad"), dtype), x, scale, zero, 0, low, high, factor));
}

/* Where `enabled` is 0 the input passes unchanged, and so does its gradient. */
static bl_value unless_disabled(bl_value results, bl_value x, bl_value enabled) {
    bl_value disabled = bl_eq_Scalar(enabled, 0);
    return BL_TUPLE(bl_where_self(disabled, x, bl_at(results, 0)),
                    bl_logical_or(disabled, bl_at(results, 1)));
}

static bl_value per_tensor_with_tensors(batch_call *c) {
    if (!has_own_parameters(c) && !is_mapped(c, "fake_quant_enabled"))
        return forward(c);
    bl_value x = batched_flat(c, "self");
    bl_value results = bl_fake_quantize_per_channel_affine_cachemask(
        x, cast(channel_values(c, "scale", 1), BL_FLOAT32),
        cast(channel_values(c, "zero_point", 1), BL_INT32), 0, arg(c, "quant_min"),
        arg(c, "quant_max"));
    return fit(c, unless_disabled(results, x, batched_flat(c, "fake_quant_enabled")));
}

/* The observer keeps a range for the tensor, or for each row. The rows of all examples are observed
 * side by side, on a dense copy of their state. */
static bl_value observe_and_quantize(batch_call *c) {
    static const char *const names[] = {"running_min", "running_max", "scale", "zero_point"};
    bool per_row = arg_int(c, "per_row_fake_quant");
    if (is_mapped(c, "observer_on") || is_mapped(c, "fake_quant_on") ||
        bl_numel(example(c, "self")) == 0 || (per_row && arg_int(c, "ch_axis") != 0))
        return DECLINE;
    int64_t rows = per_row ? bl_size(example(c, "self"), 0) : 1;
    bl_value state[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (bl_numel(example(c, names[i])) != rows)
            return DECLINE;
        state[i] = arg(c, names[i]);
        set_arg(c, names[i], bl_clone(bl_flatten_using_ints(state[i]), "contiguous_format"));
    }
    set_arg(c, "self", bl_reshape(batched(c, "self"), BL_TUPLE(c->size * rows, -1)));
    set_arg(c, "per_row_fake_quant", bl_bool(true));
    set_arg(c, "ch_axis", bl_int(0));
    bl_value results = forward(c);
    TRY(results);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        TRY(bl_copy_(state[i], bl_view_as(arg(c, names[i]), state[i])));
    return fit(c, results);
}

static const batching_entry table[] = {
    {"fake_quantize_per_tensor_affine_cachemask", POINTWISE},
    {"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", CUSTOM(per_tensor_with_tensors)},
    {"_fake_quantize_learnable_per_tensor_affine", CUSTOM(learnable_per_tensor)},
    {"_fake_quantize_learnable_per_tensor_affine_backward", CUSTOM(learnable_per_tensor)},
    {"fake_quantize_per_channel_affine_cachemask", CUSTOM(per_channel)},
    {"_fake_quantize_learnable_per_channel_affine", CUSTOM(per_channel)},
    {"_fake_quantize_learnable_per_channel_affine_backward", CUSTOM(per_channel)},
    {"_fused_moving_avg_obs_fq_helper", CUSTOM(observe_and_quantize)},
    {"_fused_moving_avg_obs_fq_helper_functional", DECOMPOSED},
    {"_choose_qparams_per_tensor",
     REFUSED("it gives plain numbers, which cannot differ by example")},
    {"fbgemm_linear_quantize_weight",
     REFUSED("it gives plain numbers, which cannot differ by example")},
    {"choose_qparams_optimized", REFUSED("it searches by reading the elements on the host")},
    {"_saturate_weight_to_fp16", REFUSED("it rewrites the elements on the host; use clamp")},
};
BATCHING_RULES(table);
