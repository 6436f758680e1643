#include "coverage/trackers/compare.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <inttypes.h>
#include <math.h>

bl_value tensors_of(bl_value tree) {
    bl_value leaves = bl_tree_leaves(tree);
    TRY(leaves);
    bl_value *tensors = scratch(item_count(leaves) + 1, sizeof *tensors);
    if (!tensors)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < item_count(leaves); i++) {
        if (is_tensor(items_of(leaves)[i]))
            tensors[count++] = items_of(leaves)[i];
    }
    return bl_tuple(count, tensors);
}

typedef struct supply {
    bl_value tensors;
    size_t used;
} supply;

static bl_value take_next(bl_value leaf, void *context) {
    supply *from = context;
    return is_tensor(leaf) ? bl_at(from->tensors, from->used++) : leaf;
}

bl_value with_tensors(bl_value tree, bl_value tensors) {
    TRY(tensors);
    return tree_map(tree, take_next, &(supply){tensors, 0});
}

bl_value copy_of(bl_value value) {
    if (!is_tensor(value))
        return value;
    return meta_of(value).conjugate ? bl_conj(bl_clone(bl_conj(value))) : bl_clone(value);
}

bl_value stacked(bl_value examples, bool last) {
    if (last)
        return bl_stack(examples, -1);
    bl_value first = bl_at(examples, 0), dense = bl_empty_like(first);
    TRY(dense);
    dims sizes = sizes_of(dense), strides = strides_of(dense);
    dims_insert(&sizes, 0, (int64_t)item_count(examples));
    dims_insert(&strides, 0, bl_numel(dense));
    bl_value all = bl_new_empty_strided(dense, dims_value(&sizes), dims_value(&strides));
    return bl_copy_(meta_of(first).conjugate ? bl_conj(all) : all, bl_stack(examples));
}

static bl_value copy_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return copy_of(leaf);
}

bl_value with_written_copied(const op_record *op, bl_value args) {
    if (bl_failed(args) || !op->written_params)
        return args;
    bl_value copies[OP_MAX_ARGS];
    for (int i = 0; i < op->param_count; i++) {
        bl_value arg = items_of(args)[i];
        copies[i] = op->params[i].written ? tree_map(arg, copy_leaf, NULL) : arg;
    }
    return with_items(args, copies);
}

bl_value densified(bl_value value) {
    if (!is_tensor(value) || meta_of(value).dense)
        return value;
    return dtype_name(value)[0] == 'q' ? bl_dequantize(value) : bl_to_dense(value);
}

static double tolerance_of(bl_value tensor) {
    size_t bytes = dtype_size(tensor) / (is_complex(tensor) ? 2 : 1);
    if (bytes >= 4)
        return bytes == 8 ? 1e-9 : 2e-5;
    return bl_same(bl_dtype_of(tensor), BL_BFLOAT16) ? 3e-2 : 4e-3;
}

typedef union element {
    int64_t integer;
    double real;
} element;

static bl_value compare_elements(bl_value got, bl_value expected, double tolerance) {
    size_t count = (size_t)bl_numel(expected), parts = is_complex(expected) ? 2 : 1;
    bool exact = parts == 1 && !is_floating(expected);
    bl_value wide = exact ? BL_INT64 : parts == 2 ? BL_COMPLEX128 : BL_FLOAT64;
    element *a = scratch(2 * count * parts + 1, sizeof *a);
    if (!a)
        return OUT_OF_MEMORY;
    element *b = a + count * parts;
    TRY(bl_read(got, wide, a, count));
    TRY(bl_read(expected, wide, b, count));
    if (!exact && tolerance == DEFAULT_TOLERANCE)
        tolerance = tolerance_of(expected);
    for (size_t i = 0; i < count * parts; i++) {
        if (a[i].integer == b[i].integer)
            continue;
        if (exact)
            return fail("element %zu is %" PRId64 ", not %" PRId64, i, a[i].integer, b[i].integer);
        double x = a[i].real, y = b[i].real;
        bool close = isfinite(y) ? fabs(x - y) <= tolerance * (1 + fabs(y)) : isnan(x) && isnan(y);
        if (!close)
            return fail("element %zu is %.9g, not %.9g", i / parts, x, y);
    }
    return BL_NONE;
}

bl_value compare(bl_value got, bl_value expected, double tolerance) {
    TRY(got);
    TRY(expected);
    bool tensors = is_tensor(got) && is_tensor(expected);
    bool alike = tensors ? dtype_code(got) == dtype_code(expected) &&
                               bl_same(bl_shape(got), bl_shape(expected))
                         : bl_same(got, expected);
    if (!alike)
        return fail("it is %s, not %s", describe(got), describe(expected));
    if (!tensors || tolerance == ANY_VALUES || bl_numel(expected) == 0)
        return BL_NONE;
    return compare_elements(densified(got), densified(expected), tolerance);
}
