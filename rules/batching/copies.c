/* Ops that copy, join and rearrange elements, and those that write through a view's geometry. */
#include "indices.h"

/* copy and fill, whose second argument is the source. */
static bl_value overwrite(batch_call *c) {
    bl_value self = batched(c, "self");
    bl_value source = broadcastable(c, c->op->params[1].name, example_rank(c, "self"));
    if (is_in_place(c))
        return bl_copy_(self, source,
                        takes(c, "non_blocking") ? arg(c, "non_blocking") : BL_DEFAULT);
    return bl__to_copy(bl_expand(source, bl_shape(self)), bl_dtype_of(self), BL_DEFAULT,
                       bl_device_of(self), BL_DEFAULT, BL_DEFAULT, "contiguous_format");
}

static bl_value lazy_clone(batch_call *c) {
    return bl_clone(arg(c, "self"));
}

static bl_value cat(batch_call *c) {
    dims empty = dims_of(with_batch(c, expected_shape(c, 0)));
    if (dims_product(&empty, 0, empty.count) == 0 && empty.count == 2)
        return bl_cat(batched(c, "tensors"), 1);
    int64_t dim = wrap_dim(arg_int(c, "dim"), empty.count - 1) + 1;
    empty.at[dim] = 0;

    /* A tensor of shape [0] may be joined to any other, and still takes part in type promotion. */
    bl_value tensors = batched(c, "tensors");
    size_t count = item_count(tensors);
    bl_value *parts = scratch(count, sizeof *parts);
    if (!parts)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        bl_value part = items_of(tensors)[i];
        parts[i] = bl_rank(part) == empty.count ? part : bl_reshape(part, dims_value(&empty));
    }
    return bl_cat(bl_tuple(count, parts), dim);
}

static bl_value repeat(batch_call *c) {
    dims repeats = dims_of(arg(c, "repeats"));
    bl_value self = pad_rank(arg(c, "self"), repeats.count);
    dims_insert(&repeats, 0, 1);
    return bl_repeat(self, dims_value(&repeats));
}

static bl_value roll(batch_call *c) {
    int64_t count = bl_numel(example(c, "self"));
    if (item_count(arg(c, "dims")) > 0 && count > 0)
        return batch_shifted(c);
    if (count == 0)
        return bl_clone(arg(c, "self"));
    bl_value flat = bl_reshape(arg(c, "self"), BL_TUPLE(c->size, count));
    return fit(c, bl_roll(flat, arg(c, "shifts"), BL_TUPLE(1)));
}

/* numbers[0] is the rank of the view less that of its base. The gradient may broadcast to it. */
static bl_value view_backward(batch_call *c) {
    bl_value sizes = arg(c, "input_sizes");
    c->args[0] = pad_rank(c->args[0], (int64_t)item_count(sizes) + c->rule->numbers[0]);
    set_arg(c, "input_sizes", with_batch(c, sizes));
    return batch_shifted(c);
}

static bl_value unfold_backward(batch_call *c) {
    if (item_count(arg(c, "input_sizes")) == 0)
        return fit(c, bl_sum(pad_rank(arg(c, "grad_in"), 1), BL_TUPLE(1)));
    return view_backward(c);
}

/* libtorch copies `self` with its strides, under which examples may share memory. */
static bl_value view_scatter(batch_call *c) {
    if (is_mapped(c, "self"))
        set_arg(c, "self", bl_contiguous(arg(c, "self")));
    return batch_shifted(c);
}

/* Where the elements of a view lie in `memory`, which holds 0, 1, 2, ... */
static bl_value addresses(bl_value memory, const dims *sizes, const dims *strides, int64_t offset) {
    return bl_flatten(bl_as_strided(memory, dims_value(sizes), dims_value(strides), offset));
}

static bl_value as_strided_scatter(batch_call *c) {
    bl_value self = arg(c, "self");
    if (bl_as_int(bl__debug_has_internal_overlap(self)) == 1)
        self = bl_clone(self);
    dims own_sizes = sizes_of(self), own_strides = strides_of(self);
    dims sizes = dims_of(arg(c, "size")), strides = dims_of(arg(c, "stride"));
    int64_t own_offset = meta_of(self).offset;
    int64_t offset = has_arg(c, "storage_offset") ? arg_int(c, "storage_offset") : own_offset;
    int64_t own_end = own_offset + extent_of(&own_sizes, &own_strides);
    int64_t end = offset + extent_of(&sizes, &strides);

    bl_value all = multiples(end > own_end ? end : own_end, 1, self);
    bl_value own = addresses(all, &own_sizes, &own_strides, own_offset);
    bl_value memory = bl_index_copy(bl_new_zeros(self, bl_shape(all)), 0, own, bl_flatten(self));
    bl_value source = cast(bl_flatten(arg(c, "src")), bl_dtype_of(self));
    memory = bl_index_copy(memory, 0, addresses(all, &sizes, &strides, offset), source);
    return bl_reshape(bl_index_select(memory, 0, own), bl_shape(self));
}

/* The elements keep their order in memory, and new ones are zero. */
static bl_value resize(batch_call *c) {
    bl_value self = batched(c, "self"), format = arg(c, "memory_format");
    bl_value shape = with_batch(c, expected_shape(c, 0));
    if (is_none(format) && bl_same(shape, bl_shape(self)))
        return self;
    dims sizes = dims_of(shape), order = stored_order(example(c, "self"), BL_NONE);
    int64_t had = bl_numel(example(c, "self")), count = dims_product(&sizes, 1, sizes.count);
    bl_value flat = bl_reshape(bl_permute(self, dims_value(&order)), BL_TUPLE(c->size, had));
    flat = count > had ? bl_constant_pad_nd(flat, BL_TUPLE(0, count - had))
                       : bl_slice(flat, 1, 0, count);
    bl_value resized = bl_reshape(flat, shape);
    if (is_none(format) || bl_same(format, bl_string("preserve_format")))
        return resized;
    order = stored_order(bl_select(resized, 0, 0), format);
    dims stored = sizes;
    for (int i = 0; i < order.count; i++)
        stored.at[i] = sizes.at[order.at[i]];
    return unpermute(bl_reshape(flat, dims_value(&stored)), &order);
}

static bl_value set_to_tensor(batch_call *c) {
    return bl_alias(batched(c, "source"));
}

static bl_value set_to_nothing(batch_call *c) {
    return bl_new_empty(arg(c, "self"), BL_TUPLE(c->size, 0));
}

/* clang-format off */
#define VIEW_BACKWARD(added_dims, ...) {.run = view_backward, .numbers = {added_dims}, .names = {__VA_ARGS__}}
#define VIEW_SCATTER(...) {.run = view_scatter, .names = {__VA_ARGS__}}
#define OVER_LEADING_OR_IN_PLACE CUSTOM_OR_IN_PLACE(batch_over_leading)
/* clang-format on */

static const batching_entry table[] = {
    {"clone", LIKE},
    {"_to_copy", LIKE},
    {"_lazy_clone", DEFINED_AS(lazy_clone)},
    {"_pin_memory", OVER_LEADING},
    {"_reshape_copy", SIZED("size")},
    {"narrow_copy", SHIFTED("dim")},
    {"copy", CUSTOM(overwrite)},
    {"copy_", CUSTOM(overwrite)},
    {"fill.Tensor", CUSTOM_OR_IN_PLACE(overwrite)},
    {"fill.Scalar", OVER_LEADING_OR_IN_PLACE},
    {"zero", OVER_LEADING_OR_IN_PLACE},
    {"cat", CUSTOM(cat)},
    {"stack", SHIFTED("dim")},
    {"_stack", SHIFTED("dim")},
    {"_chunk_cat", SHIFTED("dim")},
    {"block_diag", DECOMPOSED},
    {"repeat", CUSTOM(repeat)},
    {"flip", ALONG_DIM("dims")},
    {"roll", {.run = roll, .names = {"dims"}}},
    {"rot90", SHIFTED("dims")},
    {"tril", OVER_LEADING_OR_IN_PLACE},
    {"triu", OVER_LEADING_OR_IN_PLACE},
    {"diag_embed", SHIFTED("dim1", "dim2")},
    {"select_backward", VIEW_BACKWARD(-1, "dim")},
    {"slice_backward", VIEW_BACKWARD(0, "dim")},
    {"diagonal_backward", VIEW_BACKWARD(-1, "dim1", "dim2")},
    {"unfold_backward", {.run = unfold_backward, .names = {"dim"}}},
    {"select_scatter", VIEW_SCATTER("dim")},
    {"slice_scatter", VIEW_SCATTER("dim")},
    {"diagonal_scatter", VIEW_SCATTER("dim1", "dim2")},
    {"as_strided_scatter", DEFINED_AS(as_strided_scatter)},
    {"resize", CUSTOM(resize)},
    {"resize_as", CUSTOM(resize)},
    {"set.source_Tensor", CUSTOM(set_to_tensor)},
    {"set", CUSTOM(set_to_nothing)},
};
BATCHING_RULES(table);
