/* The thread's stack of levels. */
#include "dispatch/dispatch.h"

#include <batchlift/transforms.h>

static _Thread_local level *current;
static _Thread_local const char *axis_across;

const char *spanning_axis(void) {
    return axis_across;
}

void set_spanning_axis(const char *name) {
    axis_across = name;
}

level *level_current(void) {
    return current;
}

recording_level *current_recording(void) {
    level *at = current;
    while (at && !at->type->records)
        at = at->parent;
    return (recording_level *)at;
}

void note_batch_size(int64_t size) {
    recording_level *recording = current_recording();
    for (int i = 0; recording && i < MOST_BATCH_SIZES && recording->batch_sizes[i] != size; i++) {
        if (recording->batch_sizes[i] == 0) {
            recording->batch_sizes[i] = size;
            return;
        }
    }
}

bool level_is_visible(const level *owner, const level *from) {
    while (from && from != owner)
        from = from->parent;
    return from != NULL;
}

level *level_switch(level *target) {
    level *previous = current;
    current = target;
    return previous;
}

bl_value level_open(const level_type *type, size_t size, level **opened) {
    if (current && current->depth >= BL_MAX_NESTING)
        return fail("%s: transforms run inside one another at most %d deep", type->name,
                    BL_MAX_NESTING);
    level *self = memory_new(1, size);
    if (!self)
        return OUT_OF_MEMORY;
    self->type = type;
    self->parent = current;
    self->depth = current ? current->depth + 1 : 1;
    self->references = 1;
    self->open = true;
    self->substituting = type->substitute || (current && current->substituting);
    shim_modes modes = self->outer_modes = shim_get_modes();
    shim_modes_intercept(&modes);
    shim_set_modes(&modes);
    *opened = current = self;
    return BL_NONE;
}

void level_close(level *self) {
    self->open = false;
    self->journal = NULL;
    current = self->parent;
    shim_set_modes(&self->outer_modes);
    level_release(self);
}

void level_retain(level *self) {
    atomic_fetch_add_explicit(&self->references, 1, memory_order_relaxed);
}

void level_release(level *self) {
    if (atomic_fetch_sub_explicit(&self->references, 1, memory_order_acq_rel) > 1)
        return;
    if (self->type->destroy)
        self->type->destroy(self);
    memory_free(self);
}

bl_value run_unseen(bl_value (*work)(void *context), void *context) {
    level *previous = level_switch(NULL);
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = modes.forward_grad = false;
    shim_set_modes(&modes);
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, work(context));
    shim_set_modes(&saved);
    level_switch(previous);
    return result;
}
