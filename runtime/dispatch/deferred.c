#include "dispatch/deferred.h"

#include "aten/direct.h"
#include "dispatch/checkpoint.h"
#include "dispatch/dispatch.h"
#include "value/tensor.h"

#include <batchlift/ops.h>

/* A smaller product is copied sooner than its factors are merged. */
enum { LEAST_BYTES = 65536 };

static _Thread_local deferred_products *current;

bool deferred_begin(deferred_products *self) {
    level *below = level_current();
    if (current || (below && (!below->type->records || below->parent)))
        return false;
    self->below = below;
    current = self;
    return true;
}

static bl_value compute(void *context) {
    const deferred_product *product = context;
    bl_value out = bl_op(bl_as_string(format_string("%s.out", product->op)));
    shim_modes saved = stop_autocast();
    bl_value result = BL_CALL(out, product->left, product->right, product->result);
    shim_set_modes(&saved);
    return result;
}

/* Takes a product off the list, and computes it if that is owed. */
static bl_value settle(deferred_products *self, size_t index) {
    deferred_product product = self->items[index];
    self->items[index] = self->items[--self->count];
    deferred_products *saved = current;
    current = NULL;
    bl_value outcome = product.is_owed ? run_unseen(compute, &product) : BL_NONE;
    current = saved;
    value_release(product.left);
    value_release(product.right);
    value_release(product.result);
    return bl_failed(outcome) ? outcome : BL_NONE;
}

static bl_value settle_all(deferred_products *self) {
    bl_value outcome = BL_NONE;
    while (self->count > 0) {
        bl_value own = settle(self, self->count - 1);
        outcome = bl_failed(own) ? own : outcome;
    }
    return outcome;
}

bl_value deferred_end(deferred_products *self) {
    current = current == self ? NULL : current;
    bl_value outcome = settle_all(self);
    memory_free(self->items);
    return outcome;
}

bl_value deferred_before_function(void) {
    bool is_exposed =
        current && current->group && !level_is_visible(current->group, level_current());
    return is_exposed ? settle_all(current) : BL_NONE;
}

deferred_product *deferred_find(deferred_products *self, bl_value tensor) {
    const void *memory = memory_identity(tensor);
    for (size_t i = 0; i < self->count; i++)
        if (self->items[i].memory == memory)
            return &self->items[i];
    return NULL;
}

static bool is_plain_factor(bl_value factor) {
    return shim_is_ordinary(tensor_of(unwrap_fully(factor))) && is_floating(factor) &&
           !requires_grad_anywhere(factor);
}

static bool is_worth_deferring(bl_value left, bl_value right, bl_value sizes) {
    if (!is_tensor(left) || !is_tensor(right) || !is_plain_factor(left) || !is_plain_factor(right))
        return false;
    int64_t elements = 1;
    for (size_t i = 0; i < item_count(sizes); i++)
        elements *= bl_as_int(items_of(sizes)[i]);
    return dtype_code(left) == dtype_code(right) &&
           elements * (int64_t)dtype_size(left) >= LEAST_BYTES &&
           elements > bl_numel(left) + bl_numel(right) && shim_thread_is_ordinary() &&
           !checkpoint_is_open();
}

bl_value deferred_call(const level *group, const char *op, bl_value left, bl_value right,
                       bl_value sizes) {
    deferred_products *self = current;
    if (!self || self->group != group || !is_worth_deferring(left, right, sizes) ||
        deferred_find(self, left) || deferred_find(self, right))
        return BL_CALL(bl_op(op), left, right);
    bl_value result = self->below ? BL_CALL(bl_op(op), left, right) : bl_new_empty(left, sizes);
    TRY(result);
    if (!meta_of(result).contiguous)
        return result;
    if (!grow_array(&self->items, self->count, sizeof *self->items))
        return OUT_OF_MEMORY;
    self->items[self->count++] = (deferred_product){
        op,           value_retain(left),     value_retain(right), value_retain(result),
        !self->below, memory_identity(result)};
    return result;
}

static bl_value settle_for(deferred_products *self, const op_record *op, const bl_value *args) {
    uint64_t written = op_writes(op, args);
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) {
        const void *memory = memory_identity(walk.tensor);
        for (size_t i = self->count; i-- > 0;) {
            const deferred_product *product = &self->items[i];
            if (memory == product->memory ||
                (written >> walk.param & 1 && (share_memory(walk.tensor, product->left) ||
                                               share_memory(walk.tensor, product->right))))
                TRY(settle(self, i));
        }
    }
    return BL_NONE;
}

/* An op is met at the group's level too, where the probe may try it before any rule runs. */
bl_value deferred_around(level *at, const op_record *op, const bl_value *args,
                         bl_value (*run)(level *at, const op_record *op, const bl_value *args)) {
    deferred_products *self = current;
    if (!self || self->count == 0 || (at != self->below && (at != self->group || op->is_view)))
        return run(at, op, args);
    /* Some views copy where the layout demands it, and must then be made again. */
    if (op->is_view && !op->written_params && deferred_find(self, args[0])) {
        bl_value view = run(at, op, args);
        if (share_memory(view, args[0]))
            return view;
    }
    TRY(settle_for(self, op, args));
    return run(at, op, args);
}
