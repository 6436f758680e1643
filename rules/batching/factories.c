/* Ops that make a tensor from another's shape, dtype or values. The results are mapped, so that
 * each example can write to its own. */
#include "indices.h"

static bl_value new_empty_strided(batch_call *c) {
    dims sizes = dims_of(arg(c, "size")), strides = dims_of(arg(c, "stride"));
    int64_t extent = extent_of(&sizes, &strides);
    dims_insert(&strides, 0, extent > 0 ? extent : 1);
    set_arg(c, "size", with_batch(c, arg(c, "size")));
    set_arg(c, "stride", dims_value(&strides));
    return forward(c);
}

/* Forward mode's tangent for `other`, which must show the same sizes, strides and offset. */
static bl_value new_tangent(batch_call *c) {
    if (arg_int(c, "self_num_batch_dims") != 0)
        return DECLINE;
    if (is_mapped(c, "other") && strides_of(arg(c, "other")).at[0] != 0)
        return forward(c);
    bl_value other = example(c, "other");
    dims sizes = sizes_of(other), strides = strides_of(other);
    int64_t offset = meta_of(other).offset, end = offset + extent_of(&sizes, &strides);
    return restride(bl_new_zeros(arg(c, "other"), BL_TUPLE(c->size, end)), sizes, strides, offset);
}

/* An end of a range, rounded to the result's dtype and then widened to `wide`. */
static bl_value range_end(batch_call *c, const char *name, bl_value wide, bl_value device) {
    bl_value end = arg(c, name);
    if (!is_tensor(end))
        end = bl_scalar_tensor(end, wide, BL_DEFAULT, device);
    end = cast(bl_detach(end), expected_dtype(c, 0));
    return bl_unsqueeze(bl_to_device(end, device, wide), -1);
}

/* As in libtorch, each half is counted from its own end, which keeps both ends exact. */
static bl_value evenly_spaced(batch_call *c) {
    bl_value dtype = expected_dtype(c, 0), wide = is_complex(dtype) ? BL_COMPLEX128 : BL_FLOAT64;
    bl_value device = arg(c, "device");
    if (is_none(device))
        device = bl_device_of(arg(c, is_mapped(c, "start") ? "start" : "end"));
    bl_value start = range_end(c, "start", wide, device), end = range_end(c, "end", wide, device);
    int64_t steps = arg_int(c, "steps");
    bl_value points = start;
    if (steps != 1) {
        bl_value step = bl_div(bl_sub(end, start), steps - 1), at = multiples(steps, 1, start);
        bl_value forwards = bl_add(start, bl_mul(step, at));
        bl_value backwards = bl_add(end, bl_mul(step, bl_sub(at, steps - 1)));
        points = bl_where(bl_lt(at, steps / 2), forwards, backwards);
    }
    if (takes(c, "base"))
        points = bl_pow(arg(c, "base"), points);
    return bl_expand(cast(points, dtype), BL_TUPLE(c->size, steps));
}

static const batching_entry table[] = {
    {"empty_like", LIKE},
    {"zeros_like", LIKE},
    {"ones_like", LIKE},
    {"full_like", LIKE},
    {"new_empty", SIZED("size")},
    {"new_zeros", SIZED("size")},
    {"new_ones", SIZED("size")},
    {"new_full", SIZED("size")},
    {"new_empty_strided", {.run = new_empty_strided, .lays_out = true}},
    {"_new_zeros_with_same_feature_meta", {.run = new_tangent, .lays_out = true}},
    {"linspace.Tensor_Tensor", CUSTOM(evenly_spaced)},
    {"linspace.Tensor_Scalar", CUSTOM(evenly_spaced)},
    {"linspace.Scalar_Tensor", CUSTOM(evenly_spaced)},
    {"logspace.Tensor_Tensor", CUSTOM(evenly_spaced)},
    {"logspace.Tensor_Scalar", CUSTOM(evenly_spaced)},
    {"logspace.Scalar_Tensor", CUSTOM(evenly_spaced)},
};
BATCHING_RULES(table);
