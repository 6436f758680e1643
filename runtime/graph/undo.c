/* Keeps what a recorded function overwrites, so that its writes can be taken back. */
#include "graph/recorder.h"

#include <batchlift/ops.h>

static bl_value copy_of(void *tensor) {
    return bl_clone(*(bl_value *)tensor);
}

bl_value unseen_copy(bl_value tensor) {
    return run_unseen(copy_of, &tensor);
}

bl_value back_up(track *root) {
    bl_value backup = unseen_copy(root->outside);
    TRY(backup);
    root->backup = value_retain(backup);
    return BL_NONE;
}

bl_value back_up_written(recorder *self, const op_record *op, const bl_value *args) {
    enum { RECENT = 64 };
    uint64_t written = op_writes(op, args);
    for (tensor_walk walk = walk_tensors(op, args); written && next_tensor(&walk);) {
        const track *known = track_of(self, walk.tensor), *earlier = self->tracks;
        bl_value plain = unwrap(&self->base, walk.tensor);
        bool needed = written >> walk.param & 1 && !(known && is_none(known->root->outside));
        for (int i = 0; needed && earlier && i < RECENT; i++, earlier = earlier->next)
            needed = is_none(earlier->backup) || !bl_same(earlier->outside, plain);
        track *undo = needed ? memory_new(1, sizeof *undo) : NULL;
        if (needed && !undo)
            return OUT_OF_MEMORY;
        if (undo) {
            *undo = (track){.outside = value_retain(plain), .next = self->tracks};
            self->tracks = undo;
            TRY(back_up(undo));
        }
    }
    return BL_NONE;
}

static bl_value restore(void *context) {
    const track *root = context;
    return bl_copy_(root->outside, root->backup);
}

void undo_writes(track *root) {
    run_unseen(restore, root);
}
