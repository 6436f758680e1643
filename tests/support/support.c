#include "tests/support/support.h"

#include "value/tree.h"

#include <jansson.h>

static bl_value tensor_from_json(const json_t *json) {
    if (!json_is_array(json)) {
        double element = json_is_true(json) ? 1 : json_number_value(json);
        return bl_tensor(BL_FLOAT64, BL_EMPTY, &element);
    }
    size_t count = json_array_size(json);
    bl_value *rows = scratch(count, sizeof *rows);
    if (!rows || count == 0)
        return bl_zeros(0, BL_FLOAT64);
    for (size_t i = 0; i < count; i++)
        rows[i] = tensor_from_json(json_array_get(json, i));
    return bl_stack(bl_tuple(count, rows));
}

bl_value tensor_from_text(bl_value dtype, const char *text) {
    json_t *json = json_loads(text, JSON_DECODE_ANY, NULL);
    bl_value tensor = json ? cast(tensor_from_json(json), dtype) : fail("bad JSON: %s", text);
    json_decref(json);
    return tensor;
}

typedef struct pick {
    int64_t index, size;
} pick;

static bl_value pick_example(bl_value leaf, bl_value dim, const tree_path *path, void *context) {
    (void)path;
    pick *example = context;
    if (is_none(dim) || is_none(leaf))
        return leaf;
    example->size = bl_size(leaf, bl_as_int(dim));
    return bl_select(leaf, dim, example->index);
}

FUNCTION(stack_leaves) {
    return is_none(ARG(0)) ? BL_NONE : bl_stack(args);
}

bl_value loop(bl_value f, bl_value in_dims, bl_value args) {
    in_dims = is_default(in_dims) ? bl_int(0) : in_dims;
    pick example = {0};
    TRY(tree_map_prefix(args, in_dims, "in_dims", pick_example, &example));
    bl_value *results = scratch((size_t)example.size, sizeof *results);
    if (!results)
        return OUT_OF_MEMORY;
    for (; example.index < example.size; example.index++)
        results[example.index] =
            bl_apply(f, tree_map_prefix(args, in_dims, "in_dims", pick_example, &example));
    return bl_tree_map(FN(stack_leaves), bl_tuple((size_t)example.size, results));
}

static const double step = 1e-5;

FUNCTION(step_along) {
    return is_none(ARG(1)) ? ARG(0) : bl_add(ARG(0), ARG(1), *(const double *)context);
}

FUNCTION(slope) {
    return bl_div(bl_sub(ARG(0), ARG(1)), 2 * step);
}

bl_value finite_difference(bl_value f, bl_value args, bl_value tangents) {
    bl_value sides[2];
    for (int i = 0; i < 2; i++) {
        double signed_step = i ? -step : step;
        sides[i] =
            bl_apply(f, bl_tree_map(bl_fn(step_along, &signed_step), BL_TUPLE(args, tangents)));
    }
    return bl_tree_map(FN(slope), bl_tuple(2, sides));
}

static bool leaves_agree(bl_value actual, bl_value expected, double tolerance) {
    if (!is_tensor(actual) || !is_tensor(expected))
        return bl_same(actual, expected);
    return bl_same(bl_shape(actual), bl_shape(expected)) &&
           dtype_code(actual) == dtype_code(expected) &&
           bl_same(bl_allclose(actual, expected, tolerance, tolerance, true), bl_bool(true));
}

const char *difference(bl_value actual, bl_value expected, double tolerance) {
    bl_value leaves = tree_leaves_like(expected, actual, "the result");
    if (bl_failed(leaves))
        return bl_message(leaves);
    bl_value wanted = bl_tree_leaves(expected);
    for (size_t i = 0; i < item_count(leaves); i++)
        if (!leaves_agree(items_of(leaves)[i], items_of(wanted)[i], tolerance))
            return bl_as_string(format_string("leaf %zu is %.700s\nbut should be %.700s", i,
                                              bl_as_string(bl_repr(items_of(leaves)[i])),
                                              bl_as_string(bl_repr(items_of(wanted)[i]))));
    return NULL;
}
