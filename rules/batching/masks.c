/* Ops on masks and counts. Where the values decide the result's shape, all examples must agree. */
#include "indices.h"

static bl_value masked_fill(batch_call *c) {
    int64_t rank = (int64_t)item_count(expected_shape(c, 0));
    bl_value self = pad_rank(batched(c, "self"), rank), mask = broadcastable(c, "mask", rank);
    if (is_mapped(c, "value")) {
        bl_value value = cast(pad_rank(arg(c, "value"), rank), bl_dtype_of(self));
        bl_value result = bl_where(mask, value, self);
        return is_in_place(c) ? bl_copy_(self, result) : result;
    }
    set_arg(c, "self", self);
    set_arg(c, "mask", mask);
    return forward(c);
}

/* For each element of a flat mask, how many before it are set; or `otherwise` if it is not set. */
static bl_value ranks_in_mask(bl_value mask, int64_t otherwise) {
    return bl_masked_fill(bl_sub(bl_cumsum(mask, 0), 1), bl_logical_not(mask), otherwise);
}

/* For each element of a flat mask, its place in a source of `room` elements that has a spare one in
 * front, which all those that are not set share. */
static bl_value places_in_source(bl_value mask, int64_t room) {
    if (!leaves_check_to_kernel(mask))
        TRY(require_all(bl_le(bl_sum(mask), room),
                        "the mask selects more elements than the source has"));
    return bl_mul(bl_cumsum(mask, 0), mask);
}

static bl_value masked_scatter(batch_call *c) {
    bl_value both = bl_broadcast_tensors(BL_TUPLE(arg(c, "self"), arg(c, "mask")));
    bl_value self = bl_at(both, 0), source = bl_flatten(arg(c, "source"));
    bl_value places = places_in_source(bl_flatten(bl_at(both, 1)), bl_numel(source));
    bl_value spread = bl_gather(bl_constant_pad_nd(source, BL_TUPLE(1, 0)), 0, places);
    return bl_where(bl_at(both, 1), bl_reshape(spread, bl_shape(self)), self);
}

static bl_value masked_scatter_backward(batch_call *c) {
    bl_value both = bl_broadcast_tensors(BL_TUPLE(arg(c, "grad_output"), arg(c, "mask")));
    bl_value grad = bl_flatten(bl_at(both, 0));
    dims sizes = dims_of(arg(c, "sizes"));
    int64_t room = dims_product(&sizes, 0, sizes.count);
    bl_value places = places_in_source(bl_flatten(bl_at(both, 1)), room);
    bl_value packed = bl_scatter_add(bl_new_zeros(grad, BL_TUPLE(room + 1)), 0, places, grad);
    return bl_reshape(bl_slice(packed, 0, 1), arg(c, "sizes"));
}

static bl_value masked_select(batch_call *c) {
    bl_value both = bl_broadcast_tensors(BL_TUPLE(arg(c, "self"), arg(c, "mask")));
    bl_value mask = bl_flatten(bl_at(both, 1));
    return bl_index(bl_flatten(bl_at(both, 0)), BL_TUPLE(mask));
}

static bl_value nonzero(batch_call *c) {
    return nonzero_of_each(c, arg(c, "self"));
}

static bl_value nonzero_static(batch_call *c) {
    bl_value self = arg(c, "self"), device = bl_device_of(self);
    int64_t size = arg_int(c, "size");
    bl_value rows = bl_clamp_max(ranks_in_mask(bl_ne(bl_flatten(self), 0), size), size);
    bl_value coordinates = bl_nonzero(bl_ones(bl_shape(self), BL_BOOL, BL_DEFAULT, device));
    bl_value result = bl_new_full(rows, BL_TUPLE(size + 1, bl_rank(self)), arg(c, "fill_value"));
    return bl_slice(bl_index_copy(result, 0, rows, coordinates), 0, 0, size);
}

static bl_value repeat_interleave(batch_call *c) {
    bl_value repeats = arg(c, "repeats"), totals = bl_sum(repeats, BL_TUPLE(1));
    bl_value total = has_arg(c, "output_size") ? arg(c, "output_size") : bl_select(totals, 0, 0);
    if (bl_size(repeats, 1) == 0)
        return bl_clone(repeats);
    TRY(require_all(
        bl_eq(totals, total),
        "the repeats must have the same sum in all examples, and output_size if given"));
    set_arg(c, "repeats", bl_flatten(repeats));
    if (has_arg(c, "output_size"))
        set_arg(c, "output_size", bl_int(arg_int(c, "output_size") * c->size));
    return split_batch(c, bl_remainder(forward(c), bl_size(repeats, 1)), 0);
}

static bl_value one_hot(batch_call *c) {
    bl_value labels = arg(c, "self");
    int64_t classes = arg_int(c, "num_classes");
    if (classes != -1 && leaves_check_to_kernel(labels))
        return bl_scatter_value(bl_new_zeros(labels, with_batch(c, expected_shape(c, 0))), -1,
                                bl_unsqueeze(labels, -1), 1);
    if (classes != -1) {
        TRY(require_in_range(labels, classes, "a class label"));
        return cast(bl_eq(bl_unsqueeze(labels, -1), multiples(classes, 1, labels)), BL_INT64);
    }
    bl_value largest = bl_amax(bl_reshape(labels, BL_TUPLE(c->size, -1)), BL_TUPLE(1));
    TRY(require_all(bl_eq(largest, bl_select(largest, 0, 0)),
                    "the examples' largest labels differ, so their results cannot be stacked; give "
                    "num_classes"));
    return forward(c);
}

static const batching_entry table[] = {
    {"masked_fill.Scalar", CUSTOM_OR_IN_PLACE(masked_fill)},
    {"masked_fill.Tensor", CUSTOM_OR_IN_PLACE(masked_fill)},
    {"masked_scatter", DEFINED_AS(masked_scatter)},
    {"masked_scatter_backward", DEFINED_AS(masked_scatter_backward)},
    {"masked_select", DEFINED_AS(masked_select)},
    {"nonzero", CUSTOM(nonzero)},
    {"nonzero_static", DEFINED_AS(nonzero_static)},
    {"repeat_interleave.Tensor", CUSTOM(repeat_interleave)},
    {"one_hot", CUSTOM(one_hot)},
};
BATCHING_RULES(table);
