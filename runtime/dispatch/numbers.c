#include "dispatch/numbers.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

static int64_t writes_to(bl_value tensor) {
    return shim_version(tensor_of(unwrap_fully(tensor)));
}

/* A tensor stops standing for its number once it is written to, replaced or differentiated by. */
static bool has_unrounded(bl_value tensor) {
    const unrounded *known = unrounded_of(tensor);
    return known && known->is_known && known->version >= 0 && known->version == writes_to(tensor) &&
           !varies_by_example(tensor) && !requires_grad_anywhere(tensor) &&
           admit(tensor).bits == tensor.bits;
}

static bool is_double(bl_value tensor) {
    int code = dtype_code(tensor);
    return code == dtype_code(BL_FLOAT64) || code == dtype_code(BL_COMPLEX128);
}

static bl_value double_tensor(void *number) {
    return bl_scalar_tensor(*(double *)number, BL_FLOAT64);
}

static bl_value unrounded_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return has_unrounded(leaf) ? run_unseen(double_tensor, &unrounded_of(leaf)->number) : leaf;
}

static bl_value double_leaf(bl_value leaf, void *unused) {
    (void)unused;
    if (!is_tensor(leaf) || is_complex(leaf))
        return leaf;
    const unrounded *known = unrounded_of(leaf);
    return bl_scalar_tensor(known->is_known ? bl_float(known->number) : bl_item(leaf), BL_FLOAT64);
}

static bl_value compute_in_double(void *context) {
    op_call *c = context;
    for (int i = 0; i < c->op->param_count; i++)
        TRY(c->args[i] = tree_map(c->args[i], double_leaf, NULL));
    bl_value result = dispatch(c->op, c->args);
    return is_double(result) && !is_complex(result) ? bl_item(result) : result;
}

static bl_value with_unrounded(const op_record *op, const bl_value *bound, bl_value result) {
    if (dtype_code(result) != dtype_code(BL_FLOAT32) || meta_of(result).rank != 0 ||
        op->written_params || op_draws(op, bound) || op_is(op, UNINITIALISED | IGNORES_VALUES) ||
        unrounded_of(result)->is_known)
        return result;
    op_call again;
    op_call_init(&again, op, bound);
    bl_value number = run_unseen(compute_in_double, &again);
    if (bl_kind_of(number) == BL_KIND_FLOAT)
        *unrounded_of(result) = (unrounded){true, bl_as_float(number), writes_to(result)};
    return failure_class(number) == SHIM_OUT_OF_MEMORY ? number : result;
}

bl_value dispatch_with_numbers(const op_record *op, bl_value *bound) {
    bool has_rounded = false, has_number = false, has_other = false, has_double = false;
    for (tensor_walk walk = walk_tensors(op, bound); next_tensor(&walk);)
        has_rounded |= unrounded_of(walk.tensor)->is_known;
    for (tensor_walk walk = walk_tensors(op, bound);
         (has_rounded || !has_other) && next_tensor(&walk);) {
        bool is_plain_number = meta_of(walk.tensor).wrapped_number || has_unrounded(walk.tensor);
        has_number |= is_plain_number;
        has_other |= !is_plain_number;
        has_double |= !is_plain_number && is_double(walk.tensor);
    }
    for (int i = 0; has_rounded && has_double && i < op->param_count; i++)
        if (!op->params[i].aliased)
            TRY(bound[i] = tree_map(bound[i], unrounded_leaf, NULL));
    bl_value result = dispatch(op, bound);
    return has_number && !has_other && is_tensor(result) ? with_unrounded(op, bound, result)
                                                         : result;
}
