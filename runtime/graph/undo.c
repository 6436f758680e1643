/* Keeps what a recorded function overwrites, so that its writes can be taken back. */
#include "graph/recorder.h"

#include <batchlift/ops.h>
#include <string.h>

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

/* The norms update their running statistics, although their schemas do not say so. */
uint64_t written_params(const op_record *op, const bl_value *args) {
    uint64_t written = op->written_params;
    int training = op_param_index(op, "training");
    bool updates = strstr(op->stem, "batch_norm") && !strstr(op->stem, "backward") &&
                   !strstr(op->stem, "_no_") && !strstr(op->stem, "functional") &&
                   (training < 0 || bl_as_int(args[training]));
    for (tensor_walk walk = walk_tensors(op, args); updates && next_tensor(&walk);)
        if (is_among(op->params[walk.param].name, " running_mean running_var "))
            written |= (uint64_t)1 << walk.param;
    return written;
}

bl_value back_up_written(recorder *self, const op_record *op, const bl_value *args) {
    enum { RECENT = 64 };
    uint64_t written = written_params(op, args);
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
