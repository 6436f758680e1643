/* Sorting, searching and removing duplicates. */
#include "kinds.h"

#include <math.h>

/* The dtype in which an example's elements of two arguments are compared. */
static bl_value compared_dtype(const batch_call *c, const char *first, const char *second) {
    if (!is_tensor(arg(c, second)))
        return bl_result_type_Scalar(arg(c, first), arg(c, second));
    return promoted_dtype(2, (bl_value[]){example(c, first), example(c, second)});
}

static bl_value searchsorted(batch_call *c) {
    bl_value dtype = compared_dtype(c, "sorted_sequence", "self");
    bl_value sequence = arg(c, "sorted_sequence"), values = arg(c, "self");
    if (is_mapped(c, "sorted_sequence") || is_mapped(c, "sorter") || bl_rank(sequence) > 1) {
        sequence = batched(c, "sorted_sequence");
        if (!is_tensor(values))
            values = bl_new_full(sequence, BL_TUPLE(c->size, 1), values, dtype);
        else
            values = bl_rank(sequence) == 2 ? batched_flat(c, "self") : batched(c, "self");
        if (has_arg(c, "sorter"))
            set_arg(c, "sorter", bl_contiguous(batched(c, "sorter")));
    }
    set_arg(c, "sorted_sequence", bl_contiguous(cast(sequence, dtype)));
    set_arg(c, "self", bl_contiguous(cast(values, dtype)));
    return fit(c, forward_to(c, "searchsorted.Tensor"));
}

static bl_value bucketize(batch_call *c) {
    return bl_searchsorted(arg(c, "boundaries"), arg(c, "self"), arg(c, "out_int32"),
                           arg(c, "right"));
}

/* Whether each of [B, n] `elements` is among its example's [B, m] `tests`. */
static bl_value find_in_rows(bl_value elements, bl_value tests) {
    int64_t count = bl_size(tests, 1);
    if (count == 0)
        return bl_zeros_like(elements, BL_BOOL);
    bl_value sorted = bl_contiguous(bl_at(bl_sort_default(tests, 1), 0));
    /* NaNs sort last, but would lead a binary search astray. */
    bl_value keys =
        is_floating(sorted) ? bl_masked_fill(sorted, bl_isnan(sorted), INFINITY) : sorted;
    bl_value places = bl_searchsorted_Tensor(keys, bl_contiguous(elements));
    return bl_eq_Tensor(bl_gather(sorted, 1, bl_clamp_max(places, count - 1)), elements);
}

static bl_value isin(batch_call *c) {
    bl_value dtype = compared_dtype(c, "elements", "test_elements");
    bl_value elements = cast(batched_flat(c, "elements"), dtype);
    if (!is_mapped(c, "test_elements")) {
        /* Examples may repeat one another's elements, so these are no longer unique. */
        return fit(c, bl_isin_Tensor_Tensor(elements, cast(arg(c, "test_elements"), dtype),
                                            bl_bool(false), arg(c, "invert")));
    }
    bl_value found = find_in_rows(elements, cast(batched_flat(c, "test_elements"), dtype));
    return fit(c, arg_int(c, "invert") ? bl_logical_not(found) : found);
}

static bl_value number_isin(batch_call *c) {
    bl_value found = bl_any_default(bl_eq_Scalar(arg(c, "test_elements"), arg(c, "element")));
    return arg_int(c, "invert") ? bl_logical_not(found) : found;
}

/* [B, n, m] -> [B, n]: the order that sorts each example's rows as words, last letter first. */
static bl_value order_of_rows(bl_value rows) {
    bl_value order = BL_NONE;
    for (int64_t column = bl_size(rows, 2) - 1; column >= 0; column--) {
        bl_scope scope = bl_enter();
        bl_value keys = bl_select_int(rows, 2, column);
        keys = is_none(order) ? keys : bl_gather(keys, 1, order);
        bl_value step = bl_at(bl_sort_stable(keys, bl_bool(true), 1), 1);
        order = bl_leave(scope, is_none(order) ? step : bl_gather(order, 1, step));
    }
    return order;
}

static bl_value pick_rows(bl_value rows, bl_value places) {
    return bl_gather(rows, 1,
                     bl_expand(bl_unsqueeze(places, 2), BL_TUPLE(-1, -1, bl_size(rows, 2))));
}

/* [B, n, m] -> [B, n]: for each row, the number of its run of equal rows. */
static bl_value number_runs(bl_value rows) {
    bl_value changes = bl_ne_Tensor(bl_slice(rows, 1, 1), bl_slice(rows, 1, 0, -1));
    return bl_constant_pad_nd(bl_cumsum(bl_any_dim(changes, 2), 1), BL_TUPLE(1, 0));
}

/* The values, the inverse and the counts. All examples must have as many values as the first. */
static bl_value unique(batch_call *c) {
    if (bl_numel(example(c, "self")) == 0)
        return batch_without_elements(c);
    bool has_dim = is_given(c, "dim"), sorts = c->rule->numbers[0];
    int64_t dim = has_dim ? wrap_dim(arg_int(c, "dim"), example_rank(c, "self")) : 0;
    int64_t count = bl_as_int(bl_at(expected_shape(c, 0), (size_t)dim));
    bl_value slices =
        has_dim ? bl_movedim_int(arg(c, "self"), dim + 1, 1) : batched_flat(c, "self");
    int64_t n = bl_size(slices, 1);
    bl_value rows = bl_reshape(slices, BL_TUPLE(c->size, n, -1));
    bl_value order = sorts ? order_of_rows(rows) : BL_NONE;
    rows = sorts ? pick_rows(rows, order) : rows;

    bl_value runs = number_runs(rows);
    TRY(require_as_recorded(bl_eq_Scalar(bl_select_int(runs, 1, -1), count - 1),
                            "unique: the examples have different numbers of unique elements"));
    bl_value numbers = bl_arange_default(count + 1, BL_INT64, BL_NONE, bl_device_of(runs));
    bl_value starts = bl_searchsorted_Tensor(runs, bl_contiguous(expand_batch(c, numbers)));
    dims shape = sizes_of(slices);
    shape.at[1] = count;
    bl_value values = reshaped(pick_rows(rows, bl_slice(starts, 1, 0, -1)), &shape);
    bl_value results[] = {bl_movedim_int(values, 1, dim + 1),
                          sorts ? bl_scatter_src(runs, 1, order, runs) : runs, bl_diff(starts)};
    return fit(c, bl_tuple((size_t)c->op->result_count, results));
}

/* clang-format off */
#define UNIQUE(sorts) {.run = unique, .numbers = {sorts}}
/* clang-format on */

static const batching_entry table[] = {
    {"sort", ALONG_DIM("dim")},
    {"sort.stable", ALONG_DIM("dim")},
    {"topk", ALONG_DIM("dim")},

    {"searchsorted.Tensor", CUSTOM(searchsorted)},
    {"searchsorted.Scalar", CUSTOM(searchsorted)},
    {"bucketize.Tensor", DEFINED_AS(bucketize)},
    {"bucketize.Scalar", DEFINED_AS(bucketize)},
    {"isin.Tensor_Tensor", CUSTOM(isin)},
    {"isin.Tensor_Scalar", POINTWISE},
    {"isin.Scalar_Tensor", DEFINED_AS(number_isin)},

    {"_unique", UNIQUE(true)},
    {"_unique2", UNIQUE(true)},
    {"unique_dim", UNIQUE(true)},
    {"unique_consecutive", UNIQUE(false)},
    {"unique_dim_consecutive", UNIQUE(false)},
};
BATCHING_RULES(table);
