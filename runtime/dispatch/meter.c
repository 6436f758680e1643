#include "dispatch/meter.h"

#include "dispatch/level.h"
#include "value/tree.h"

typedef struct metered {
    shim_watch *memory;
    int64_t bytes;
} metered;

static _Thread_local meter *innermost;

void meter_begin(meter *self) {
    *self = (meter){innermost};
    innermost = self;
}

int64_t meter_end(meter *self) {
    for (size_t i = 0; i < self->count; i++)
        shim_watch_free(self->tensors[i].memory);
    memory_free(self->tensors);
    innermost = self->outer;
    return self->peak;
}

static void forget_freed(meter *self) {
    size_t alive = 0;
    for (size_t i = 0; i < self->count; i++) {
        if (!shim_watch_has_ended(self->tensors[i].memory)) {
            self->tensors[alive++] = self->tensors[i];
            continue;
        }
        self->bytes -= self->tensors[i].bytes;
        shim_watch_free(self->tensors[i].memory);
    }
    self->count = alive;
}

static bool add_tensor(meter *self, bl_value tensor) {
    metered added = {0};
    if (!grow_array(&self->tensors, self->count, sizeof *self->tensors) ||
        !(added.memory = shim_watch_memory(tensor_of(tensor), &added.bytes)))
        return false;
    self->tensors[self->count++] = added;
    self->bytes += added.bytes;
    /* Looking for freed tensors takes a while, so the peak may be a sixty-fourth too high. */
    if (self->bytes > self->peak) {
        forget_freed(self);
        self->peak = self->bytes > self->peak ? self->bytes + self->bytes / 64 : self->peak;
    }
    return true;
}

typedef struct kernel_call {
    const op_record *op;
    const bl_value *args;
} kernel_call;

static bl_value note_result(bl_value leaf, void *context) {
    const kernel_call *call = context;
    if (!memory_identity(leaf) || aliases_argument(call->op, call->args, leaf))
        return leaf;
    for (meter *at = innermost; at; at = at->outer)
        if (!add_tensor(at, leaf))
            return OUT_OF_MEMORY;
    return leaf;
}

bl_value meter_note(const op_record *op, const bl_value *args, bl_value results) {
    return innermost ? tree_map(results, note_result, &(kernel_call){op, args}) : results;
}
