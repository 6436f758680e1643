/* Sorting, and searching what is sorted. */
#include "kinds.h"

#include <float.h>
#include <math.h>

/* The positions of the first `count` keys. Of equal ones TopK puts the first first, as a stable
 * sort does. */
static bl_value leading(const op_call *c, bl_value keys, bl_value dtype, int64_t count) {
    int64_t largest = arg_int(c, takes(c, "largest") ? "largest" : "descending");
    bl_value attributes = BL_DICT("axis", bl_at(axis_of(c), 0), "largest", largest);
    return bl_at(onnx_apply(c, "TopK", BL_TUPLE(keys, BL_TUPLE(count)), attributes,
                            BL_TUPLE(dtype, BL_INT64)),
                 1);
}

static bl_value at_positions(const op_call *c, bl_value x, bl_value positions, bl_value dtype) {
    return emit_typed(c, "GatherElements", BL_TUPLE(x, positions), axis_of(c), dtype);
}

/* In libtorch NaN comes after infinity, while TopK has no place for it. */
static bl_value leading_floats(const op_call *c, bl_value x, int64_t count) {
    bl_value self = arg(c, "self"), keys = onnx_cast(c, x, BL_FLOAT64);
    bool has_room = dtype_size(self) < sizeof(double);
    if (has_room)
        keys = emit_typed(c, "Min", BL_TUPLE(keys, DBL_MAX), BL_NONE, BL_FLOAT64);
    keys = emit_typed(c, "Where", BL_TUPLE(EMIT_BOOL(c, "IsNaN", x), INFINITY, keys), BL_NONE,
                      BL_FLOAT64);
    if (has_room)
        return leading(c, keys, BL_FLOAT64, count);
    /* A second sort parts the two. */
    bl_value order = leading(c, keys, BL_FLOAT64, bl_size(self, arg_int(c, "dim")));
    bl_value flags = at_positions(c, nan_flags(c, x, BL_INT32), order, BL_INT32);
    return at_positions(c, order, leading(c, flags, BL_INT32, count), BL_INT64);
}

static bl_value top(op_call *c) {
    if (!has_axis(c))
        return DECLINE;
    bl_value x = operand(c, "self"), dtype = working_dtype(arg(c, "self"));
    int64_t count = bl_size(result_like(c, 0), arg_int(c, "dim"));
    bl_value positions =
        is_floating(dtype) ? leading_floats(c, x, count) : leading(c, x, dtype, count);
    return BL_TUPLE(at_positions(c, x, positions, dtype), positions);
}

static bl_value kth_smallest(op_call *c) {
    bl_value x = bl_atleast_1d(arg(c, "self")), dim = arg(c, "dim");
    bl_value smallest = bl_topk(x, arg(c, "k"), dim, bl_bool(false));
    return BL_TUPLE(bl_select(bl_at(smallest, 0), dim, -1), bl_select(bl_at(smallest, 1), dim, -1));
}

/* By bisection, as in libtorch: where a boundary is NaN, the answer depends on which are looked at.
 * Each value's place is from `start` to `end`. */
static bl_value search_sorted(op_call *c) {
    bl_value boundaries = arg(c, takes(c, "boundaries") ? "boundaries" : "sorted_sequence");
    bl_value values = arg(c, "self"), dtype = bl_result_type(boundaries, values);
    bool right =
        arg_int(c, "right") || (takes(c, "side") && bl_same(arg(c, "side"), bl_string("right")));
    int64_t count = bl_size(boundaries, -1);
    if (is_given(c, "sorter"))
        boundaries = bl_gather(boundaries, -1, arg(c, "sorter"));
    values = cast(bl_rank(boundaries) == 1 ? bl_flatten(values) : values, dtype);
    bl_value start = bl_zeros_like(values, BL_INT64), end = bl_full_like(start, count);
    for (int64_t left = count; left > 0; left /= 2) {
        bl_value middle = bl_div_Scalar_mode(bl_add(start, end), 2, "trunc");
        bl_value found = cast(bl_gather(boundaries, -1, bl_clamp_max(middle, count - 1)), dtype);
        bl_value is_later = right ? bl_gt(found, values) : bl_ge(found, values);
        start = bl_where(is_later, start, bl_minimum(bl_add(middle, 1), end));
        end = bl_where(is_later, middle, end);
    }
    return start;
}

static const onnx_entry table[] = {
    {"topk", {top, flattened}},
    {"sort", {top, flattened}},
    {"sort.stable", {top, flattened}},
    {"kthvalue", COMPOSED(kth_smallest)},
    {"searchsorted.Tensor", COMPOSED(search_sorted)},
    {"bucketize.Tensor", COMPOSED(search_sorted)},
};
ONNX_RULES(table);
