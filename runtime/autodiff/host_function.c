/* A torch::autograd::Function attaches its node to the wrappers of one reverse level, and computes
 * without gradients. So the derivatives outside would take its result for a constant. Here that
 * result gets a custom rule one level down, which runs the node. */
#include "autodiff/derivative.h"
#include "autodiff/tape.h"
#include "value/tree.h"

#include <batchlift/custom.h>
#include <batchlift/ops.h>
#include <batchlift/transforms.h>

void derivative_note_hidden(derivative_level *self, bl_value tensor) {
    for (size_t i = 0; i < MOST_HIDDEN; i++)
        if (tensor_of(self->hidden[i]) == tensor_of(tensor))
            return;
    bl_value *oldest = &self->hidden[self->hidden_count++ % MOST_HIDDEN];
    value_release(*oldest);
    *oldest = value_retain(tensor);
}

/* The tuple of the node's inputs, or none if not all that matter are known and independent. */
static bl_value inputs_of(derivative_level *self, bl_value result) {
    shim_tensor *seen[MOST_HIDDEN] = {0}, *chosen[MOST_HIDDEN];
    bool is_input[MOST_HIDDEN], has_untracked = false, all_found, has_constant, stems = false;
    for (size_t i = 0; i < MOST_HIDDEN; i++) {
        seen[i] = cell_at(&self->base, self->hidden[i]) ? tensor_of(self->hidden[i]) : NULL;
        has_untracked |= seen[i] && !shim_requires_grad(seen[i]);
    }
    if (!shim_find_inputs(tensor_of(result), MOST_HIDDEN, seen, is_input, &all_found,
                          &has_constant))
        return fail_from_shim();
    bl_value inputs[MOST_HIDDEN];
    size_t count = 0;
    for (size_t i = 0; i < MOST_HIDDEN; i++) {
        if (is_input[i]) {
            chosen[count] = seen[i];
            inputs[count++] = self->hidden[i];
        }
    }
    /* A backward pass to both would count the way from one to the other twice. */
    for (size_t i = 0; count > 1 && i < count && !stems; i++)
        if (!shim_stems_from(chosen[i], count, chosen, &stems))
            return fail_from_shim();
    bool is_sure = !has_constant || (!has_untracked && self->hidden_count <= MOST_HIDDEN);
    return all_found && is_sure && !stems ? bl_tuple(count, inputs) : BL_NONE;
}

/* The vmap between this level and a derivative of the tensor, or NULL. The node's saved tensors
 * would have left that vmap by the time that it runs. */
static level *vmap_between(bl_value tensor) {
    for (const cell *layer = cell_of(tensor); layer; layer = cell_of(layer->inner))
        if (layer->owner->type->take_singly && requires_grad_anywhere(layer->inner))
            return layer->owner;
    return NULL;
}

static bl_value give_result(bl_value unused, bl_value args) {
    (void)unused;
    return bl_at(args, 1);
}

/* The derivative levels around the node's. Its saved tensors are wrapped at them, and each that has
 * closed by the time that the node runs must stand for what it holds. */
typedef struct outer_levels {
    level *items[BL_MAX_NESTING]; /* retained */
    size_t count;
} outer_levels;

static void free_levels(void *payload) {
    outer_levels *self = payload;
    for (size_t i = 0; i < self->count; i++)
        level_release(self->items[i]);
    memory_free(self);
}

static bl_value levels_around(const level *inner) {
    outer_levels *self = memory_new(1, sizeof *self);
    for (level *at = inner->parent; self && at; at = at->parent)
        if (as_derivative(at))
            level_retain(self->items[self->count++] = at);
    return self ? object_new(self, free_levels) : OUT_OF_MEMORY;
}

typedef struct saved_node {
    bl_value tape, levels;
} saved_node;

static bl_value run_node(bl_value state, bl_value call) {
    saved_node node = UNPACK(saved_node, state);
    const outer_levels *around = object_payload(node.levels, free_levels);
    for (size_t i = 0; i < around->count; i++)
        around->items[i]->transparent++;
    bl_value gradients = tape_pull(node.tape, BL_TUPLE(bl_at(call, 2)), true);
    for (size_t i = 0; i < around->count; i++)
        around->items[i]->transparent--;
    return BL_TUPLE(gradients, BL_NONE);
}

typedef struct node_call {
    bl_value saved, inputs, result;
} node_call;

static bl_value attach_below(void *context) {
    const node_call *call = context;
    bl_value identity = bl_custom(function_with_state(give_result, BL_NONE),
                                  .vjp = function_with_state(run_node, call->saved));
    return BL_CALL(identity, call->inputs, bl_detach(call->result));
}

bl_value derivative_follow_function(level *base, bl_value result, bl_value refusal) {
    derivative_level *self = (derivative_level *)base;
    bl_value inputs = inputs_of(self, result);
    if (bl_failed(inputs) || is_none(inputs))
        return is_none(inputs) ? refusal : inputs;
    for (size_t i = 0; i < item_count(inputs); i++) {
        level *between = vmap_between(items_of(inputs)[i]);
        if (between)
            return between->type->take_singly(between, "a torch::autograd::Function", refusal);
    }
    node_call call = {PACK(saved_node, tape_new(base, inputs, result), levels_around(base)),
                      unwrap(base, inputs), unwrap(base, result)};
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = true; /* as it was for the Function */
    shim_set_modes(&modes);
    bl_value attached = derivative_below(self, attach_below, &call);
    shim_set_modes(&saved);
    TRY(attached);
    cell *wrapped = cell_of(result);
    value_release(wrapped->inner);
    wrapped->inner = value_retain(attached);
    wrapped->is_followed = self->keeps_saved = true;
    wrapped->may_leave = false;
    return rewrap(result, wrapped);
}
