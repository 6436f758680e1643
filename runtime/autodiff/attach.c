/* Derivatives of our own, attached to results that were computed one level down. */
#include "autodiff/derivative.h"
#include "dispatch/restart.h"
#include "value/tensor.h"
#include "value/tree.h"

bool is_differentiable(bl_value value) {
    return is_tensor(value) && (is_floating(value) || is_complex(value));
}

static bl_value wrap_tensor(bl_value leaf, void *owner) {
    return is_tensor(leaf) ? wrap(owner, leaf, false) : leaf;
}

bl_value derivative_attach_tangents(derivative_level *self, bl_value outputs, bl_value tangents) {
    TRY(outputs = tree_map(outputs, wrap_tensor, &self->base));
    TRY(tangents = tree_map(tangents, wrap_tensor, &self->base));
    if (item_count(tangents) != item_count(outputs))
        return fail("got %zu tangents for %zu results", item_count(tangents), item_count(outputs));
    for (size_t i = 0; i < item_count(outputs); i++) {
        bl_value output = items_of(outputs)[i], tangent = items_of(tangents)[i];
        if (!is_differentiable(output) || is_none(tangent))
            continue;
        if (!is_tensor(tangent) || !bl_same(bl_shape(tangent), bl_shape(output)))
            return fail("the tangent of %s cannot be %s", describe(output), describe(tangent));
        TRY(tangent = cast(tangent, output));
        if (!shim_set_tangent(tensor_of(output), tensor_of(tangent)))
            return fail_from_shim();
    }
    return outputs;
}

typedef struct attached {
    bl_value pullback;
    size_t input_count, output_count;
    level *owner; /* retained, or NULL for the host */
} attached;

static void free_attached(void *context) {
    attached *node = context;
    value_release(node->pullback);
    if (node->owner)
        level_release(node->owner);
    memory_free(node);
}

static bl_value call_pullback(const attached *node, shim_tensor *const *cotangents,
                              const bool *needed) {
    /* What the pullback saved has no history at its own level. */
    if (node->owner && node->owner->open && !node->owner->type->serves_host &&
        shim_get_modes().grad) {
        TRY(restart_request());
        return fail("create_graph does not work here, on tensors of an enclosing grad");
    }
    bl_value *given = scratch(node->output_count + node->input_count, sizeof *given);
    if (!given)
        return OUT_OF_MEMORY;
    bl_value *flags = given + node->output_count;
    for (size_t i = 0; i < node->output_count; i++)
        given[i] = cotangents[i] ? admit(tensor_adopt(shim_retain(cotangents[i]))) : BL_NONE;
    for (size_t i = 0; i < node->input_count; i++)
        flags[i] = bl_bool(needed[i]);
    bl_value gradients = admit(BL_CALL(node->pullback, bl_tuple(node->output_count, given),
                                       bl_tuple(node->input_count, flags)));
    TRY(gradients);
    bool fits = is_tuple(gradients) && item_count(gradients) == node->input_count;
    for (size_t i = 0; fits && i < node->input_count; i++)
        fits = is_tensor(items_of(gradients)[i]) || is_none(items_of(gradients)[i]);
    return fits ? gradients
                : fail("a pullback must give a tuple of %zu tensors or nones, not %s",
                       node->input_count, describe(gradients));
}

static bool pull(void *context, shim_tensor *const *cotangents, const bool *needed,
                 shim_tensor **gradients) {
    bl_scope outer = bl_enter(), scope = bl_enter();
    bl_value found = bl_leave(scope, call_pullback(context, cotangents, needed));
    bool pulled = !bl_failed(found) || raise_in_shim(found);
    for (size_t i = 0; i < item_count(found); i++)
        gradients[i] = needed[i] ? shim_retain(tensor_of(items_of(found)[i])) : NULL;
    bl_leave(outer, BL_NONE);
    return pulled;
}

bl_value derivative_attach_pullback(derivative_level *self, bl_value inputs, bl_value outputs,
                                    bl_value pullback) {
    TRY(inputs);
    TRY(pullback);
    TRY(outputs = self ? tree_map(outputs, wrap_tensor, &self->base) : outputs);
    size_t input_count = item_count(inputs), output_count = item_count(outputs);
    shim_tensor **from = (shim_tensor **)scratch(input_count + output_count, sizeof *from);
    if (!from)
        return OUT_OF_MEMORY;
    shim_tensor **to = from + input_count;
    bool tracked = false;
    for (size_t i = 0; i < input_count; i++) {
        bl_value input = items_of(inputs)[i];
        bool wanted = self ? derivative_tracks(self, input) : requires_grad_anywhere(input);
        from[i] = wanted ? tensor_of(input) : NULL;
        tracked |= from[i] != NULL;
    }
    if (!tracked)
        return outputs;
    for (size_t i = 0; i < output_count; i++)
        to[i] = is_differentiable(items_of(outputs)[i]) ? tensor_of(items_of(outputs)[i]) : NULL;
    attached *node = memory_new(1, sizeof *node);
    if (!node)
        return OUT_OF_MEMORY;
    *node =
        (attached){value_retain(pullback), input_count, output_count, self ? &self->base : NULL};
    if (self)
        level_retain(&self->base);
    return shim_attach_pullback(input_count, from, output_count, to, pull, node, free_attached)
               ? outputs
               : fail_from_shim();
}
