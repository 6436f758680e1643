#include "control/precision.h"

#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

static bool has_double_tensor(bl_value tree) {
    bool found = is_tensor(tree) && (dtype_code(tree) == dtype_code(BL_FLOAT64) ||
                                     dtype_code(tree) == dtype_code(BL_COMPLEX128));
    for (size_t i = 0; !found && i < item_count(tree); i++)
        found = has_double_tensor(items_of(tree)[i]);
    return found;
}

/* None for any value but a real or a complex number. */
static bl_value double_dtype(bl_value leaf, void *unused) {
    (void)unused;
    bl_kind kind = bl_kind_of(leaf);
    return kind == BL_KIND_FLOAT ? BL_FLOAT64 : kind == BL_KIND_COMPLEX ? BL_COMPLEX128 : BL_NONE;
}

static bl_value double_tensor(bl_value leaf, void *unused) {
    bl_value dtype = double_dtype(leaf, unused);
    return is_none(dtype) ? leaf : bl_full(BL_EMPTY, leaf, dtype);
}

/* In a loop of mixed dtypes, a body may replace the number by a tensor of single precision. */
static bl_value widened(bl_value leaf, bl_value dtype, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    bool is_single = bl_same(dtype, BL_FLOAT64)
                         ? dtype_code(leaf) == dtype_code(BL_FLOAT32)
                         : !is_none(dtype) && dtype_code(leaf) == dtype_code(BL_COMPLEX64);
    return is_single && is_tensor(leaf) ? cast(leaf, dtype) : leaf;
}

typedef struct widening_body {
    bl_value body, dtypes; /* the latter is a prefix of the body's result */
} widening_body;

static bl_value run_widening(bl_value state, bl_value args) {
    widening_body own = UNPACK(widening_body, state);
    bl_value result = bl_apply(own.body, args);
    return tree_map_prefix(result, own.dtypes, "the structure that a loop's body must give",
                           widened, NULL);
}

void keep_double_precision(bl_value *body, bl_value *init, bl_value xs, bool gives_pair) {
    if (bl_kind_of(*body) != BL_KIND_FUNCTION ||
        !(has_double_tensor(*init) || has_double_tensor(xs)))
        return;
    bl_value given = *init;
    *init = tree_map(given, double_tensor, NULL);
    if (init->bits == given.bits)
        return;
    bl_value dtypes = tree_map(given, double_dtype, NULL);
    *body = function_with_state(
        run_widening, PACK(widening_body, *body, gives_pair ? BL_TUPLE(dtypes, BL_NONE) : dtypes));
}
