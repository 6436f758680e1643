/* Gathering and scattering along one dim. The batch stays a dim of its own, so libtorch checks
 * each index against the example's size. */
#include "indices.h"

/* An argument as [B, ...], where a 0-dim example counts as one of size 1. */
static bl_value at_least_1d(const batch_call *c, const char *name) {
    return pad_rank(batched(c, name), example_rank(c, name) > 0 ? example_rank(c, name) : 1);
}

static int64_t batched_dim(const batch_call *c) {
    return wrap_dim(arg_int(c, "dim"), example_rank(c, "self")) + 1;
}

/* [B, n] -> [B, ..., n, ...] with n at `dim`, and `rank` dims after B. */
static bl_value lay_along(bl_value x, int64_t dim, int64_t rank) {
    return dim == rank ? pad_rank(x, rank) : bl_transpose(pad_rank(x, rank), dim, -1);
}

/* The 1-d `index` of an index_* op in the form that gather and scatter take for `like`. */
static bl_value spread_index(const batch_call *c, bl_value like) {
    bl_value index = cast(at_least_1d(c, "index"), BL_INT64);
    int64_t dim = batched_dim(c);
    dims sizes = sizes_of(like);
    sizes.at[dim] = bl_size(index, 1);
    return bl_expand(lay_along(index, dim, sizes.count - 1), dims_value(&sizes));
}

/* gather and scatter. They accept an empty index of any rank. */
static bl_value by_element(batch_call *c) {
    bl_value self = at_least_1d(c, "self");
    set_arg(c, "dim", bl_int(batched_dim(c)));
    set_arg(c, "self", self);
    set_arg(c, "index", at_least_1d(c, "index"));
    if (takes(c, "src"))
        set_arg(c, "src", at_least_1d(c, "src"));
    if (takes(c, "sparse_grad"))
        set_arg(c, "sparse_grad", bl_bool(false));
    return example_rank(c, "self") > 0 && example_rank(c, "index") > 0 ? forward(c)
                                                                       : fit(c, forward(c));
}

/* An index_* op whose index all examples share. */
static bl_value with_shared_index(batch_call *c) {
    set_arg(c, "dim", bl_int(batched_dim(c)));
    set_arg(c, "self", at_least_1d(c, "self"));
    if (takes(c, "source"))
        set_arg(c, "source", at_least_1d(c, "source"));
    return fit(c, forward(c));
}

static bl_value index_select(batch_call *c) {
    if (!is_mapped(c, "index"))
        return with_shared_index(c);
    int64_t dim = batched_dim(c);
    if (!is_mapped(c, "self") && example_rank(c, "self") > 0) {
        bl_value rows = bl_index_select(arg(c, "self"), dim - 1, bl_flatten(arg(c, "index")));
        return split_batch(c, rows, dim - 1);
    }
    bl_value self = at_least_1d(c, "self");
    return fit(c, bl_gather(self, dim, spread_index(c, self)));
}

/* index_add, index_reduce and index_copy. */
static bl_value index_update(batch_call *c) {
    if (!is_mapped(c, "index"))
        return with_shared_index(c);
    bl_value self = at_least_1d(c, "self"), source = at_least_1d(c, "source");
    bl_value index = spread_index(c, self);
    int64_t dim = batched_dim(c);
    if (takes(c, "reduce"))
        return fit(c, bl_scatter_reduce_two(self, dim, index, source, arg(c, "reduce"),
                                            arg(c, "include_self")));
    if (!takes(c, "alpha"))
        return fit(c, bl_scatter_src(self, dim, index, source));
    bl_value alpha = arg(c, "alpha");
    if (!bl_same(alpha, bl_int(1)))
        source = bl_mul(source, bl_new_full(source, BL_EMPTY, alpha));
    return fit(c, bl_scatter_add(self, dim, index, source));
}

/* By a mask, so that the value's gradient counts a repeated index once. */
static bl_value index_fill(batch_call *c) {
    if (!is_mapped(c, "index") && !is_mapped(c, "value"))
        return with_shared_index(c);
    bl_value self = at_least_1d(c, "self");
    int64_t dim = batched_dim(c), rank = bl_rank(self) - 1, size = bl_size(self, dim);
    bl_value index = wrap_indices(at_least_1d(c, "index"), size);
    bl_value mask = bl_new_zeros(index, BL_TUPLE(c->size, size), BL_BOOL);
    mask = lay_along(bl_scatter_value(mask, 1, index, 1), dim, rank);
    if (!is_mapped(c, "value"))
        return fit(c, bl_masked_fill(self, mask, arg(c, "value")));
    bl_value value = cast(pad_rank(arg(c, "value"), rank), bl_dtype_of(self));
    return fit(c, bl_where(mask, value, self));
}

static const batching_entry table[] = {
    {"gather", CUSTOM(by_element)},
    {"scatter.src", CUSTOM_OR_IN_PLACE(by_element)},
    {"scatter.value", CUSTOM_OR_IN_PLACE(by_element)},
    {"scatter.reduce", CUSTOM_OR_IN_PLACE(by_element)},
    {"scatter.value_reduce", CUSTOM_OR_IN_PLACE(by_element)},
    {"scatter_add", CUSTOM_OR_IN_PLACE(by_element)},
    {"scatter_reduce.two", CUSTOM_OR_IN_PLACE(by_element)},
    {"index_select", CUSTOM(index_select)},
    {"index_add", CUSTOM(index_update)},
    {"index_copy", CUSTOM(index_update)},
    {"index_reduce", CUSTOM(index_update)},
    {"index_fill.int_Scalar", CUSTOM(index_fill)},
    {"index_fill.int_Tensor", CUSTOM(index_fill)},
};
BATCHING_RULES(table);
