/* Views. Each result is a real alias of its argument. */
#include "indices.h"

#include "dispatch/level.h"

static bl_value expand(batch_call *c) {
    bl_value size = arg(c, "size");
    set_arg(c, "self", pad_rank(arg(c, "self"), (int64_t)item_count(size)));
    set_arg(c, "size", with_batch(c, size));
    return forward(c);
}

static bl_value permute(batch_call *c) {
    dims order = dims_of(arg(c, "dims"));
    for (int i = 0; i < order.count; i++)
        order.at[i] = wrap_dim(order.at[i], order.count) + 1;
    dims_insert(&order, 0, 0);
    return bl_permute(arg(c, "self"), dims_value(&order));
}

static bl_value t(batch_call *c) {
    bl_value self = arg(c, "self");
    return example_rank(c, "self") < 2 ? bl_alias(self) : bl_transpose(self, 1, 2);
}

static bl_value squeeze(batch_call *c) {
    dims sizes = sizes_of(example(c, "self")), ones = {0};
    for (int i = 0; i < sizes.count; i++)
        if (sizes.at[i] == 1)
            dims_append(&ones, i + 1);
    return bl_squeeze_dims(arg(c, "self"), dims_value(&ones));
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

/* Whether a view that starts `start` elements into an example stays in that example's memory.
 * Where the batch is not outermost, examples take turns: each has one `run` of every `period`. */
static bool stays_in_example(bl_value x, const dims *sizes, const dims *strides, int64_t start) {
    dims own_sizes = sizes_of(x), own_strides = strides_of(x);
    int64_t gap = own_sizes.at[0] > 1 ? own_strides.at[0] : 0;
    dims_remove(&own_sizes, 0);
    dims_remove(&own_strides, 0);
    if (extent_of(sizes, strides) == 0)
        return true;
    if (start < 0 || start + extent_of(sizes, strides) > extent_of(&own_sizes, &own_strides))
        return false;

    int64_t period = 0, run = 1;
    for (int i = 0; i < own_sizes.count; i++) {
        if (own_sizes.at[i] > 1 && own_strides.at[i] > gap)
            period = common_divisor(own_strides.at[i], period);
        else
            run += (own_sizes.at[i] - 1) * own_strides.at[i];
    }
    if (gap == 0 || period <= run)
        return true;
    int64_t last = start % period;
    for (int i = 0; i < sizes->count; i++)
        last += (sizes->at[i] - 1) * (strides->at[i] % period);
    return last < run;
}

static bl_value as_strided(batch_call *c) {
    bl_value self = arg(c, "self");
    dims sizes = dims_of(arg(c, "size")), strides = dims_of(arg(c, "stride"));
    int64_t own_offset = meta_of(self).offset;
    int64_t offset = is_given(c, "storage_offset") ? arg_int(c, "storage_offset") : own_offset;
    if (sizes.count != strides.count)
        return fail("the sizes and strides of a view must be equally many");
    if (!stays_in_example(self, &sizes, &strides, offset - own_offset))
        return fail("these strides and offset reach outside the example, into memory that may "
                    "belong to another; take the view of a contiguous copy instead");
    return restride(self, sizes, strides, offset);
}

/* No view has another offset for each example, so with such a start the result is a copy. */
static bl_value narrow_from_tensor(batch_call *c) {
    bl_value self = arg(c, "self"), start = arg(c, "start");
    if (cell_readable(cell_of(start)))
        return DECLINE;
    if (bl_rank(start) != 0 || is_floating(start) || is_complex(start))
        return fail("the start must be a 0-dim integer tensor, not %s", describe(start));
    int64_t size = bl_size(self, arg_int(c, "dim")), length = arg_int(c, "length");
    start = wrap_indices(cast(start, BL_INT64), size);
    TRY(require_in_range(start, size - length + 1, "the start"));
    bl_value copy = bl_index_select(self, arg(c, "dim"), bl_add(multiples(length, 1, self), start));
    /* A derivative runs this definition too, above the vmap that must refuse a write. */
    for (cell *layer = cell_of(copy); layer; layer = cell_of(layer->inner))
        layer->stands_for_view |= layer->batched;
    return copy;
}

/* A tangent is laid out like its primal, so each example needs a primal of its own. */
static bl_value make_dual(batch_call *c) {
    bl_value primal = batched(c, "primal");
    set_arg(c, "primal", is_mapped(c, "primal") ? primal : bl_clone(primal));
    set_arg(c, "tangent", batched(c, "tangent"));
    return forward(c);
}

static const batching_entry table[] = {
    {"alias", OVER_LEADING},
    {"detach", OVER_LEADING},
    {"lift", OVER_LEADING},
    {"lift_fresh", OVER_LEADING},
    {"_conj", OVER_LEADING},
    {"_neg_view", OVER_LEADING},
    {"_fw_primal", OVER_LEADING},
    {"_make_dual", CUSTOM(make_dual)},
    {"view.dtype", OVER_LEADING},
    {"view_as_real", OVER_LEADING},
    {"view_as_complex", OVER_LEADING},
    {"view", SIZED("size")},
    {"_unsafe_view", SIZED("size")},
    {"expand", CUSTOM(expand)},
    {"permute", CUSTOM(permute)},
    {"t", CUSTOM(t)},
    {"transpose.int", ALONG_DIM("dim0", "dim1")},
    {"squeeze", CUSTOM(squeeze)},
    {"squeeze.dim", ALONG_DIM("dim")},
    {"squeeze.dims", ALONG_DIM("dim")},
    {"unsqueeze", SHIFTED("dim")},
    {"select.int", SHIFTED("dim")},
    {"slice.Tensor", SHIFTED("dim")},
    {"slice_inverse", DECOMPOSED},
    {"narrow.Tensor", DEFINED_AS(narrow_from_tensor)},
    {"split.Tensor", SHIFTED("dim")},
    {"split_with_sizes", SHIFTED("dim")},
    {"unsafe_split.Tensor", SHIFTED("dim")},
    {"unsafe_split_with_sizes", SHIFTED("dim")},
    {"unbind.int", SHIFTED("dim")},
    {"diagonal", SHIFTED("dim1", "dim2")},
    {"unfold", ALONG_DIM("dimension")},
    {"as_strided", CUSTOM(as_strided)},
    {"_reshape_alias", CUSTOM(as_strided)},
};
BATCHING_RULES(table);
