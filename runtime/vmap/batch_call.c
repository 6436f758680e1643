/* The helpers that batching rules share. */
#include "dispatch/deferred.h"
#include "dispatch/probe.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <string.h>

bool is_mapped(const batch_call *c, const char *name) {
    int index = op_required_param(c->op, name);
    return index >= 0 && c->mapped >> index & 1;
}

static bool is_batched(const batch_call *c, bl_value given) {
    const cell *wrapped = cell_at(&c->level->base, given);
    return wrapped && wrapped->batched;
}

bool item_is_mapped(const batch_call *c, const char *name, size_t index) {
    bl_value list = example(c, name);
    return index < item_count(list) && is_batched(c, items_of(list)[index]);
}

bl_value example(const batch_call *c, const char *name) {
    int index = op_required_param(c->op, name);
    return index < 0 ? BL_NONE : c->given[index];
}

int64_t example_rank(const batch_call *c, const char *name) {
    return is_none(example(c, name)) ? 0 : bl_rank(example(c, name));
}

bl_value scalar_to_device(const batch_call *c, bl_value given, bl_value x) {
    const outline *result = outline_at(c->expected, 0);
    if (result && strcmp(result->device, "cpu") == 0)
        return x;
    shim_meta meta = meta_of(given);
    if (!is_tensor(given) || meta.rank > 0 || meta.device_type != SHIM_CPU)
        return x;
    for (tensor_walk walk = walk_tensors(c->op, c->given); next_tensor(&walk);)
        if (meta_of(walk.tensor).device_type != SHIM_CPU)
            return on_device_of(x, walk.tensor);
    return x;
}

static bl_value expand_shared(const batch_call *c, bl_value x) {
    return expand_batch(c, scalar_to_device(c, x, x));
}

bl_value batched(const batch_call *c, const char *name) {
    bl_value value = arg(c, name);
    if (!is_tuple(value))
        return is_none(value) || is_mapped(c, name) ? value : expand_shared(c, value);
    bl_value *items = scratch(item_count(value), sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(value); i++) {
        bl_value item = items_of(value)[i];
        items[i] = is_none(item) || item_is_mapped(c, name, i) ? item : expand_shared(c, item);
    }
    return with_items(value, items);
}

bl_value writable(batch_call *c, const char *name) {
    int index = op_required_param(c->op, name);
    if (index < 0 || is_none(c->given[index]))
        return BL_NONE;
    TRY(batch_separate(c->level, c->given[index], name));
    c->mapped |= (uint64_t)1 << index;
    if (!c->rule->per_example)
        c->args[index] = unwrap(&c->level->base, c->given[index]);
    return c->args[index];
}

bl_value expected_shape(const batch_call *c, size_t index) {
    const outline *expected = outline_at(c->expected, index);
    if (!expected)
        return BL_NONE;
    dims sizes = outline_sizes(expected);
    return dims_value(&sizes);
}

bl_value expected_dtype(const batch_call *c, size_t index) {
    const outline *expected = outline_at(c->expected, index);
    return expected ? expected->dtype : BL_NONE;
}

typedef struct fitting {
    const batch_call *call;
    size_t index;
} fitting;

static bl_value fit_leaf(bl_value leaf, void *context) {
    fitting *state = context;
    const batch_call *c = state->call;
    size_t index = state->index++;
    const outline *expected = outline_at(c->expected, index);
    if (!expected)
        return is_tensor(leaf) ? BL_NONE : leaf;
    dims sizes = outline_sizes(expected);
    if (!c->rule->per_example && !(index < 64 && c->shared_results >> index & 1))
        dims_insert(&sizes, 0, c->size);
    shim_meta meta = meta_of(leaf);
    bool same = is_tensor(leaf) && meta.rank == sizes.count;
    for (int i = 0; same && i < sizes.count; i++)
        same = meta.sizes[i] == sizes.at[i];
    if (same)
        return cast(leaf, expected->dtype);
    if (dims_product(&sizes, 0, sizes.count) > 0)
        return cast(bl_reshape(leaf, dims_value(&sizes)), expected->dtype);
    return bl_zeros(dims_value(&sizes), expected->dtype, BL_NONE, expected->device);
}

bl_value fit(const batch_call *c, bl_value results) {
    return is_none(c->expected) ? results : tree_map(results, fit_leaf, &(fitting){c, 0});
}

void share_result(batch_call *c, size_t index) {
    c->shared_results |= index < 64 ? (uint64_t)1 << index : 0;
}

bl_value with_batch(const batch_call *c, bl_value shape) {
    TRY(shape);
    dims sizes = dims_of(shape);
    dims_insert(&sizes, 0, c->size);
    return dims_value(&sizes);
}

bl_value expand_batch(const batch_call *c, bl_value x) {
    return bl_expand(x, with_batch(c, bl_shape(x)));
}

bl_value pad_rank(bl_value x, int64_t rank) {
    TRY(x);
    int64_t missing = rank + 1 - bl_rank(x);
    if (missing <= 1)
        return missing == 1 ? bl_unsqueeze(x, 1) : x;
    dims sizes = sizes_of(x);
    while (missing-- > 0)
        dims_insert(&sizes, 1, 1);
    return bl_view_default(x, dims_value(&sizes));
}

bl_value fold_batch(bl_value x, int64_t dim) {
    TRY(x);
    dim = wrap_dim(dim, bl_rank(x) - 1);
    return bl_flatten(dim == 0 ? x : bl_movedim(x, 0, dim), dim, dim + 1);
}

bl_value split_batch(const batch_call *c, bl_value x, int64_t dim) {
    TRY(x);
    dim = wrap_dim(dim, bl_rank(x));
    x = bl_unflatten(x, dim, BL_TUPLE(c->size, c->size ? bl_size(x, dim) / c->size : 0));
    return dim == 0 ? x : bl_movedim(x, dim, 0);
}

bl_value batch_product(const batch_call *c, const char *op, bl_value left, bl_value right,
                       bl_value sizes) {
    return deferred_call(&c->level->base, op, left, right, sizes);
}
