/* Backups are made and restored by ordinary ops one level down, so that the transforms outside, a
 * recording and the host's autograd all follow. */
#include "dispatch/journal.h"

#include "dispatch/dispatch.h"
#include "dispatch/random.h"
#include "value/tensor.h"

#include <batchlift/ops.h>

/* A tensor that is written to again needs no second backup. It is looked for this far back. */
enum { RECENT = 64 };

static bool holds_memory(bl_value tree, const void *memory) {
    for (size_t i = 0; i < item_count(tree); i++)
        if (holds_memory(items_of(tree)[i], memory))
            return true;
    return memory_identity(tree) == memory;
}

bool shares_memory_with_any(bl_value tensor, bl_value tree) {
    const void *memory = memory_identity(tensor);
    return memory && holds_memory(tree, memory);
}

static bool is_from_outside(const level *at, bl_value tensor) {
    if (at->type->made_here)
        return !at->type->made_here(at, tensor);
    return !cell_at(at, tensor) || shares_memory_with_any(tensor, at->journal->args);
}

static bool is_backed_up(const journal *self, bl_value target) {
    for (size_t i = self->count; i-- > 0 && self->count - i <= RECENT;)
        if (same_elements(self->entries[i].target, target))
            return true;
    return false;
}

static bl_value back_up(level *at, bl_value target) {
    journal *self = at->journal;
    if (is_backed_up(self, target))
        return BL_NONE;
    if (!grow_array(&self->entries, self->count, sizeof *self->entries))
        return OUT_OF_MEMORY;
    level_switch(at->parent);
    bl_value backup = bl_clone(target);
    level_switch(at);
    TRY(backup);
    self->entries[self->count++] =
        (journal_entry){value_retain(target), value_retain(backup), shim_get_modes().grad};
    return BL_NONE;
}

bl_value journal_note(level *at, const op_record *op, const bl_value *args) {
    journal *self = at->journal;
    if (op->traits & SHIM_RANDOM && op_draws(op, args)) {
        self->draw_count++;
        TRY(random_mark_first(&self->marks, op, args));
    }
    uint64_t written = op_writes(op, args);
    if (!written)
        return BL_NONE;
    bool reshapes = op->traits & SHIM_IN_PLACE_VIEW || op_is(op, REBINDS);
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) {
        if (!(written >> walk.param & 1) || !is_from_outside(at, walk.tensor))
            continue;
        /* A wrapper's own shape ends with the run. */
        if (reshapes && (!cell_at(at, walk.tensor) || op_is(op, REBINDS)) && !at->type->made_here)
            self->irreversible = op;
        if (!reshapes && bl_numel(walk.tensor) > 0)
            TRY(back_up(at, unwrap(at, walk.tensor)));
    }
    return BL_NONE;
}

bl_value journal_write(const journal_entry *entry, bl_value contents) {
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad &= entry->grad;
    shim_set_modes(&modes);
    bl_value written = bl_copy_(entry->target, contents);
    shim_set_modes(&saved);
    return written;
}

bl_value journal_undo_writes(const journal *self) {
    if (self->irreversible)
        return fail("the function must run again, but %s has changed the shape or the memory of a "
                    "tensor from outside it. Apply that op to a clone",
                    self->irreversible->name);
    for (size_t i = self->count; i-- > 0;)
        TRY(journal_write(&self->entries[i], self->entries[i].backup));
    return BL_NONE;
}

bl_value journal_undo_draws(const journal *self) {
    return random_rewind_all(self->marks);
}

void journal_free(journal *self) {
    for (size_t i = 0; i < self->count; i++) {
        value_release(self->entries[i].target);
        value_release(self->entries[i].backup);
    }
    memory_free(self->entries);
    value_release(self->marks);
    *self = (journal){0};
}
