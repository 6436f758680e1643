/* Gathering and scattering, and the checks that batching rules make on indices.
 *
 * All sums go through ScatterElements: ScatterND is not safe with repeated indices in every
 * runtime.
 */
#include "kinds.h"

#include "../common.h"

#include <string.h>

static bl_value assertion(op_call *c) {
    const char *message = takes(c, "assert_msg") ? bl_as_string(arg(c, "assert_msg")) : "assert";
    return onnx_assert(c, arg(c, "self"), message);
}

/* It held for these shapes and numbers when the function was recorded. */
static bl_value settled(op_call *c) {
    (void)c;
    return BL_EMPTY;
}

static bool has_dims(const op_call *c) {
    return bl_rank(arg(c, "self")) > 0 && bl_rank(arg(c, "index")) > 0 &&
           (!takes(c, "src") || bl_rank(arg(c, "src")) > 0);
}

static bl_value take_along(op_call *c) {
    if (!has_dims(c))
        return DECLINE;
    return emit_typed(c, onnx_rule_of(c)->name, BL_TUPLE(arg(c, "self"), arg(c, "index")),
                      axis_of(c), arg(c, "self"));
}

/* The call again with a dim for each 0-dim tensor, and no more of `src` than it reads. */
static bl_value regularised(op_call *c) {
    bl_value index = bl_atleast_1d(arg(c, "index"));
    if (bl_numel(index) == 0)
        return arg(c, "self");
    set_arg(c, "self", bl_atleast_1d(arg(c, "self")));
    set_arg(c, "index", index);
    if (takes(c, "src")) {
        bl_value source = bl_atleast_1d(arg(c, "src"));
        for (int64_t d = 0; d < bl_rank(index); d++)
            source = bl_narrow(source, d, 0, bl_size(index, d));
        set_arg(c, "src", source);
    }
    return forward(c);
}

static bl_value scatter(op_call *c) {
    static const struct {
        const char *ours, *theirs;
        int opset;
    } reductions[] = {{"add", "add", 16},  {"sum", "add", 16},  {"multiply", "mul", 16},
                      {"prod", "mul", 16}, {"amax", "max", 18}, {"amin", "min", 18}};
    bl_value index = arg(c, "index"), attributes = axis_of(c);
    if (!has_dims(c) || !bl_same(bl_shape(index), bl_shape(arg(c, "src"))) || bl_numel(index) == 0)
        return DECLINE;
    const char *how = takes(c, "reduce") ? bl_as_string(arg(c, "reduce")) : onnx_rule_of(c)->name;
    for (size_t i = 0; how && i < COUNT_OF(reductions); i++) {
        if (strcmp(how, reductions[i].ours) == 0) {
            onnx_require(c, reductions[i].opset);
            attributes = BL_DICT("axis", bl_at(attributes, 0), "reduction", reductions[i].theirs);
        }
    }
    return emit_operation(c, "ScatterElements",
                          BL_TUPLE(operand(c, "self"), index, operand(c, "src")), attributes);
}

static bool is_mean(const op_call *c) {
    return bl_same(arg(c, "reduce"), bl_string("mean"));
}

static bl_value scatter_reduce(op_call *c) {
    return is_mean(c) || !arg_int(c, "include_self") ? DECLINE : scatter(c);
}

static bl_value scatter_reduce_in_steps(op_call *c) {
    bl_value x = arg(c, "self"), dim = arg(c, "dim"), index = arg(c, "index"), src = arg(c, "src");
    const char *how = bl_as_string(arg(c, "reduce"));
    if (!arg_int(c, "include_self")) { /* start from an element that changes nothing */
        x = how[0] == 'a' ? bl_scatter(x, dim, index, src)
                          : bl_scatter(x, dim, index, strcmp(how, "prod") == 0 ? 1 : 0);
    } else if (!is_mean(c)) {
        return regularised(c);
    }
    if (!is_mean(c))
        return bl_scatter_reduce(x, dim, index, src, how);
    bl_value counts = bl_scatter(bl_ones_like(x), dim, index, arg_int(c, "include_self"));
    counts = bl_scatter_add(counts, dim, index, bl_ones_like(src));
    bl_value sums = bl_scatter_add(x, dim, index, src);
    return is_floating(x) ? bl_div(sums, counts) : bl_floor_divide(sums, counts);
}

static bl_value scatter_number(op_call *c) {
    bl_value x = arg(c, "self"), index = arg(c, "index");
    bl_value source = bl_new_full(x, bl_shape(index), arg(c, "value"));
    return takes(c, "reduce")
               ? bl_scatter_reduce(x, arg(c, "dim"), index, source,
                                   *bl_as_string(arg(c, "reduce")) == 'a' ? "sum" : "prod")
               : bl_scatter_src(x, arg(c, "dim"), index, source);
}

/* index_add, index_copy and index_fill, as scatters of whole slices. */
static bl_value scatter_slices(op_call *c) {
    bl_value x = bl_atleast_1d(arg(c, "self")), index = cast(arg(c, "index"), BL_INT64);
    int64_t dim = wrap_dim(arg_int(c, "dim"), bl_rank(x));
    dims sizes = sizes_of(x), line = sizes;
    for (int d = 0; d < line.count; d++)
        line.at[d] = 1;
    sizes.at[dim] = line.at[dim] = bl_numel(index);
    index = bl_expand(bl_reshape(index, dims_value(&line)), dims_value(&sizes));
    bl_value value = takes(c, "value") ? arg(c, "value") : BL_NONE;
    if (!is_none(value))
        return bl_scatter(x, dim, index,
                          is_tensor(value) ? bl_expand_as(cast(value, x), index) : value);
    bl_value source = bl_reshape(arg(c, "source"), dims_value(&sizes));
    if (!takes(c, "alpha"))
        return bl_scatter(x, dim, index, source);
    source = arg_float(c, "alpha") == 1 ? source : cast(bl_mul(source, arg(c, "alpha")), x);
    return bl_scatter_add(x, dim, index, source);
}

static bl_value embedding(op_call *c) {
    return emit_typed(c, "Gather", BL_TUPLE(arg(c, "weight"), arg(c, "indices")), BL_NONE,
                      arg(c, "weight"));
}

static bl_value embedding_backward(op_call *c) {
    bl_value indices = bl_flatten(arg(c, "indices")), count = arg(c, "num_weights");
    bl_value grad = bl_reshape(arg(c, "grad_output"), BL_TUPLE(bl_numel(indices), -1));
    if (arg_int(c, "scale_grad_by_freq")) {
        bl_value ones = bl_new_ones(grad, BL_TUPLE(bl_numel(indices), 1));
        bl_value uses = bl_index_add(bl_new_zeros(grad, BL_TUPLE(count, 1)), 0, indices, ones);
        grad = bl_div(grad, bl_index_select(uses, 0, indices));
    }
    if (arg_int(c, "padding_idx") >= 0)
        grad = bl_masked_fill(grad, bl_unsqueeze(bl_eq(indices, arg(c, "padding_idx")), 1), 0);
    return bl_index_add(bl_zeros_like(result_like(c, 0)), 0, indices, grad);
}

static bl_value one_hot(op_call *c) {
    bl_value labels = arg(c, "self");
    int64_t count = arg_int(c, "num_classes");
    if (count < 0)
        return fail("the number of classes depends on the values");
    TRY(require_in_range(labels, count, "a class of one_hot"));
    return bl_eq(bl_unsqueeze(labels, -1), counting_to(count, labels));
}

/* Advanced indexing -------------------------------------------------------------------------- */

typedef struct indexing {
    dims order;       /* the indexed dims, then the others */
    int count;        /* of indexed dims */
    int place;        /* where the dims of `rows` stand in the result */
    bl_value table;   /* self as [all indexed dims, the others...] */
    bl_value rows;    /* in that table, with the shape to which the indices broadcast */
    dims taken_sizes; /* [that shape..., the others...] */
} indexing;

static bool is_mask(bl_value index) {
    return is_tensor(index) && dtype_size(index) == 1;
}

static bl_value find_rows(const op_call *c, indexing *found) {
    bl_value x = arg(c, "self"), indices = arg(c, "indices"), rows = BL_NONE;
    int given = 0, rank = (int)bl_rank(x);
    for (size_t d = 0; d < item_count(indices); d++)
        given += is_tensor(items_of(indices)[d]);
    for (int d = 0; d < rank; d++) {
        bl_value index = (size_t)d < item_count(indices) ? items_of(indices)[d] : BL_NONE;
        if (is_mask(index))
            return fail("a mask selects a number of elements that depends on its values");
        dims_insert(&found->order, is_none(index) ? d : found->count++, d);
        if (is_none(index))
            continue;
        index = wrap_indices(cast(index, BL_INT64), bl_size(x, d));
        TRY(given > 1 ? require_in_range(index, bl_size(x, d), "an index") : BL_NONE);
        rows = is_none(rows) ? index : bl_add(index, rows, bl_size(x, d));
    }
    if (found->count == 0)
        return fail("no dim is indexed");
    const int64_t *order = found->order.at;
    found->place = order[found->count - 1] - order[0] == found->count - 1 ? (int)order[0] : 0;
    TRY(found->table = bl_flatten(bl_permute(x, dims_value(&found->order)), 0, found->count - 1));
    TRY(found->rows = rows);
    found->taken_sizes = sizes_of(rows);
    for (int64_t d = 1; d < bl_rank(found->table); d++)
        dims_append(&found->taken_sizes, bl_size(found->table, d));
    return BL_NONE;
}

/* The dims of `taken_sizes` in the result's order. */
static dims result_order(const indexing *found) {
    dims order = {0};
    int index_rank = (int)bl_rank(found->rows);
    for (int d = index_rank; d < found->taken_sizes.count; d++)
        dims_append(&order, d);
    for (int d = 0; d < index_rank; d++)
        dims_insert(&order, found->place + d, d);
    return order;
}

static bl_value inverse_of(const dims *order) {
    dims inverse = *order;
    for (int d = 0; d < order->count; d++)
        inverse.at[order->at[d]] = d;
    return dims_value(&inverse);
}

static bl_value read_indexed(op_call *c) {
    indexing found = {0};
    TRY(find_rows(c, &found));
    bl_value taken = bl_index_select(found.table, 0, bl_flatten(found.rows));
    dims order = result_order(&found);
    return bl_permute(bl_reshape(taken, dims_value(&found.taken_sizes)), dims_value(&order));
}

/* x[mask] = value keeps its shape if all selected elements get the same. */
static bl_value write_masked(const op_call *c, bl_value mask, bl_value value) {
    bl_value x = arg(c, "self");
    for (int64_t d = bl_rank(mask); d < bl_rank(x); d++)
        mask = bl_unsqueeze(mask, -1);
    value = bl_reshape(value, BL_EMPTY);
    return bl_where(cast(mask, BL_BOOL), arg_int(c, "accumulate") ? bl_add(x, value) : value, x);
}

static bl_value write_indexed(op_call *c) {
    bl_value x = arg(c, "self"), indices = arg(c, "indices"), values = cast(arg(c, "values"), x);
    if (item_count(indices) == 1 && is_mask(bl_at(indices, 0)) && bl_numel(values) == 1)
        return write_masked(c, bl_at(indices, 0), values);
    indexing found = {0};
    TRY(find_rows(c, &found));
    dims order = result_order(&found), sizes = order;
    for (int d = 0; d < order.count; d++)
        sizes.at[d] = found.taken_sizes.at[order.at[d]];
    while (bl_rank(values) > order.count)
        TRY(values = bl_select(values, 0, 0));
    values = bl_permute(bl_expand(values, dims_value(&sizes)), inverse_of(&order));
    sizes = sizes_of(found.table);
    sizes.at[0] = bl_numel(found.rows);
    values = bl_reshape(values, dims_value(&sizes));
    bl_value rows = bl_flatten(found.rows);
    bl_value table = arg_int(c, "accumulate") ? bl_index_add(found.table, 0, rows, values)
                                              : bl_index_copy(found.table, 0, rows, values);
    table = bl_reshape_as(table, bl_permute(x, dims_value(&found.order)));
    return bl_permute(table, inverse_of(&found.order));
}

static const onnx_entry table[] = {
    {"_assert_async", EMITTED(assertion)},
    {"_assert_async.msg", EMITTED(assertion)},
    {"_assert_scalar", EMITTED(settled)},
    {"_assert_tensor_metadata", EMITTED(settled)},

    {"index_select", {take_along, regularised, "Gather"}},
    {"gather", {take_along, regularised, "GatherElements"}},
    {"take", AS_BATCHED},
    {"embedding", EMITTED(embedding)},
    {"embedding_dense_backward", COMPOSED(embedding_backward)},
    {"one_hot", COMPOSED(one_hot)},
    {"index.Tensor", COMPOSED(read_indexed)},
    {"_unsafe_index.Tensor", COMPOSED(read_indexed)},

    {"scatter.src", {scatter, regularised}},
    {"scatter.reduce", {scatter, regularised}},
    {"scatter_add", {scatter, regularised, "add"}},
    {"scatter_reduce.two", {scatter_reduce, scatter_reduce_in_steps}},
    {"scatter.value", COMPOSED(scatter_number)},
    {"scatter.value_reduce", COMPOSED(scatter_number)},
    {"index_add", COMPOSED(scatter_slices)},
    {"index_copy", COMPOSED(scatter_slices)},
    {"index_fill.int_Scalar", COMPOSED(scatter_slices)},
    {"index_fill.int_Tensor", COMPOSED(scatter_slices)},
    {"index_put", COMPOSED(write_indexed)},
    {"_index_put_impl", COMPOSED(write_indexed)},
    {"_unsafe_index_put", COMPOSED(write_indexed)},
    {"put", AS_BATCHED},
    {"masked_scatter", AS_BATCHED},
    {"masked_scatter_backward", AS_BATCHED},
    {"_unsafe_masked_index", AS_IN_LIBTORCH},
    {"_unsafe_masked_index_put_accumulate", AS_IN_LIBTORCH},
};
ONNX_RULES(table);
