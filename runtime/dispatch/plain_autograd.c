/* What the host's own autograd may do with wrappers.
 *
 * Only at a reverse level do they carry a graph. At any other, a wrapper looks like a leaf whatever
 * made it, so a backward pass from it would find no gradients and a hook on it would never run. The
 * function then runs again: with a graph (restart.h), or for a hook's sake on each example alone.
 */
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "dispatch/restart.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/transforms.h>

static const cell *open_cell(bl_value value) {
    const cell *wrapped = cell_of(value);
    return wrapped && wrapped->owner->open ? wrapped : NULL;
}

/* An outer grad has a graph of its own, which a hook on the wrapper is no part of. */
static bl_value check_hook(const char *what, const cell *wrapped) {
    bool is_missed = wrapped->owner->type->serves_host && requires_grad_anywhere(wrapped->inner);
    for (bl_value layer = wrapped->inner; cell_of(layer); layer = cell_of(layer)->inner)
        is_missed |=
            cell_of(layer)->owner->type->keeps_graph && shim_requires_grad(tensor_of(layer));
    return is_missed
               ? fail("%s would not act on the outer of two grads that track the tensor. Use a "
                      "function with custom rules, or forward mode outside",
                      what)
               : BL_NONE;
}

static bl_value check_use(const char *what, const cell *wrapped, bool adds_hook) {
    level *owner = wrapped->owner;
    if (owner->type->keeps_graph)
        return adds_hook ? check_hook(what, wrapped) : BL_NONE;
    bl_value refusal =
        fail("%s does not work on a tensor of %s, which autograd does not follow. Use "
             "Batchlift's grad, vjp or custom rules, or do it outside the transform",
             what, owner->type->name);
    if (adds_hook && owner->type->take_singly && requires_grad_anywhere(wrapped->inner))
        return owner->type->take_singly(owner, "a tensor's hook", refusal);
    TRY(restart_request());
    return refusal;
}

static bl_value check_output(const char *what, bl_value output, bl_value inputs) {
    const cell *wrapped = open_cell(output);
    if (!wrapped)
        return BL_NONE;
    const level *owner = wrapped->owner;
    bool adds_hook = !is_none(inputs) && item_count(inputs) == 0;
    TRY(check_use(what, wrapped, adds_hook));
    bool reaches_outside = item_count(inputs) == 0 && requires_grad_anywhere(wrapped->inner) &&
                           (is_none(inputs) || !shim_requires_grad(tensor_of(output)));
    for (size_t i = 0; i < item_count(inputs); i++)
        reaches_outside |= !cell_at(owner, items_of(inputs)[i]);
    if (!reaches_outside || !owner->type->keeps_graph)
        return BL_NONE;
    if (!adds_hook)
        TRY(restart_request());
    return fail(
        "inside a transform, %s cannot follow a tensor from outside it. Use torch.autograd.grad, "
        "or Batchlift's grad, vjp or custom rules",
        what);
}

bl_value bl_host_check_autograd_(const char *what, bl_value outputs, bl_value inputs) {
    TRY(outputs = bl_tree_leaves(outputs));
    TRY(inputs = is_none(inputs) ? inputs : bl_tree_leaves(inputs));
    for (size_t i = 0; i < item_count(outputs); i++)
        TRY(check_output(what, items_of(outputs)[i], inputs));
    return BL_NONE;
}

bool plain_autograd_hook(const char *what, const void *payload, bool adds_hook) {
    const cell *wrapped = payload;
    bl_scope outer = bl_enter(), scope = bl_enter();
    bl_value outcome =
        bl_leave(scope, wrapped->owner->open ? check_use(what, wrapped, adds_hook) : BL_NONE);
    bool allowed = !bl_failed(outcome) || raise_in_shim(outcome);
    bl_leave(outer, BL_NONE);
    return allowed;
}

void note_requires_grad(bl_value wrapper, const cell *wrapped) {
    if (!wrapped->owner->type->keeps_graph && shim_requires_grad(tensor_of(wrapper)) &&
        !requires_grad_anywhere(wrapped->inner))
        wrapped->owner->asked_to_track = true;
}

/* Code that has set requires_grad may take a result without it for a constant, and its gradient for
 * zero. Told that the result has it, that code goes on to autograd, and is run again. */
bool bl_tracks_gradient(bl_value tensor) {
    for (const cell *wrapped = open_cell(tensor); wrapped && !wrapped->owner->type->serves_host;
         wrapped = open_cell(wrapped->inner))
        if (wrapped->owner->asked_to_track && (is_floating(tensor) || is_complex(tensor)))
            return true;
    return requires_grad_anywhere(tensor);
}

bl_value bl_host_autograd_inputs_(bl_value inputs) {
    level *at = level_current();
    return at && at->type->find_inputs ? at->type->find_inputs(at, inputs) : inputs;
}

shim_tensor *outside_tensor_hook(size_t index) {
    const level *at = level_current();
    return at && at->type->source_at ? tensor_of(at->type->source_at(at, index)) : NULL;
}

shim_tensor *stand_in_hook(shim_tensor *outside, bool is_input) {
    bl_scope outer = bl_enter(), scope = bl_enter();
    bl_value given = BL_TUPLE(tensor_adopt(shim_retain(outside)));
    bl_value found =
        bl_leave(scope, bl_at(is_input ? bl_host_autograd_inputs_(given) : admit(given), 0));
    shim_tensor *held_by_level = tensor_of(found);
    if (!held_by_level)
        raise_in_shim(found);
    bl_leave(outer, BL_NONE);
    return held_by_level;
}
