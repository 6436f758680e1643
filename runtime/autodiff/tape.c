#include "autodiff/tape.h"

#include "autodiff/derivative.h"
#include "value/tree.h"

typedef struct tape {
    shim_graph *graph;
    level *owner;
    size_t input_count;
} tape;

static void free_tape(void *context) {
    tape *self = context;
    shim_graph_free(self->graph);
    level_release(self->owner);
    memory_free(self);
}

/* With `owner`, tensors of other levels are left out. */
static shim_tensor **tensor_array(bl_value leaves, const level *owner) {
    shim_tensor **tensors = (shim_tensor **)scratch(item_count(leaves), sizeof *tensors);
    for (size_t i = 0; tensors && i < item_count(leaves); i++)
        if (!owner || cell_at(owner, items_of(leaves)[i]))
            tensors[i] = tensor_of(items_of(leaves)[i]);
    return tensors;
}

bl_value tape_new(level *owner, bl_value inputs, bl_value outputs) {
    TRY(inputs = bl_tree_leaves(inputs));
    TRY(outputs = bl_tree_leaves(outputs));
    shim_tensor **from = tensor_array(inputs, owner), **to = tensor_array(outputs, owner);
    tape *self = from && to ? memory_new(1, sizeof *self) : NULL;
    if (!self)
        return OUT_OF_MEMORY;
    level_retain(owner);
    self->owner = owner;
    self->input_count = item_count(inputs);
    bl_value object = object_new(self, free_tape);
    TRY(object);
    self->graph = shim_graph_new(item_count(inputs), from, item_count(outputs), to);
    return self->graph ? object : fail_from_shim();
}

bl_value tape_pull(bl_value object, bl_value cotangents, bool keep) {
    TRY(cotangents);
    const tape *self = object_payload(object, free_tape);
    size_t count = self->input_count;
    shim_tensor **seeds = tensor_array(cotangents, NULL);
    shim_tensor **found = (shim_tensor **)scratch(count, sizeof *found);
    bl_value *gradients = scratch(count, sizeof *gradients);
    if (!seeds || !found || !gradients)
        return OUT_OF_MEMORY;
    self->owner->transparent++;
    bool pulled =
        shim_graph_pull(self->graph, seeds, keep || as_derivative(self->owner)->keeps_saved, found);
    for (size_t i = 0; pulled && i < count; i++)
        gradients[i] = found[i] ? admit(tensor_adopt(found[i])) : BL_NONE;
    self->owner->transparent--;
    return pulled ? bl_tuple(count, gradients) : fail_from_shim();
}
