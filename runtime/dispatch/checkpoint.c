#include "dispatch/checkpoint.h"

#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "dispatch/kernel_list.h"
#include "ops/boxed.h"
#include "value/tensor.h"

#include <batchlift/ops.h>

/* A saved tensor. Autograd owns it, and it owns the region. */
typedef struct saved_tensor {
    bl_value region;
    size_t index;
    bl_value plain; /* retained: none while it is let go */
    bl_value place; /* retained: none if it is kept */
    int64_t version;
    int depth; /* of the wrappers around it, which follow from the outermost in */
    struct layer {
        level *owner; /* retained */
        bool batched;
    } layers[];
} saved_tensor;

typedef struct region {
    kernel_list kernels;
    saved_tensor **saved; /* NULL for those that autograd has freed */
    size_t count;
} region;

static _Thread_local region *open_region;

static void free_region(void *payload) {
    region *self = payload;
    open_region = open_region == self ? NULL : open_region;
    kernel_list_free(&self->kernels);
    memory_free((void *)self->saved);
    memory_free(self);
}

static region *region_of(bl_value object) {
    return object_payload(object, free_region);
}

static void free_saved(void *payload) {
    saved_tensor *self = payload;
    region_of(self->region)->saved[self->index] = NULL;
    for (int i = 0; i < self->depth; i++)
        level_release(self->layers[i].owner);
    value_release(self->plain);
    value_release(self->place);
    value_release(self->region);
    memory_free(self);
}

bl_value checkpoint_run(const op_record *op, const bl_value *args) {
    region *self = open_region;
    if (!self || self->kernels.obstacle)
        return call_libtorch(op, args, SHIM_ENTER_PLAIN);
    open_region = NULL; /* what the kernel or the list calls is part of this call */
    bl_value results = kernel_list_add(&self->kernels, op, args);
    open_region = self;
    return results;
}

bool checkpoint_is_open(void) {
    return open_region != NULL;
}

void checkpoint_give_up(const char *reason) {
    if (open_region)
        open_region->kernels.obstacle = reason;
}

bl_value bl_host_checkpoint_begin_(void) {
    /* Without wrappers, the host could write to a tensor's memory unseen. */
    const level *current = level_current();
    if (open_region || current_recording() || !current || current->type->made_here)
        return BL_NONE;
    region *self = memory_new(1, sizeof *self);
    bl_value object = self ? object_new(self, free_region) : OUT_OF_MEMORY;
    open_region = region_of(object);
    return object;
}

bl_value bl_host_checkpoint_pack_(bl_value object, bl_value tensor) {
    region *owner = region_of(object);
    int depth = 0;
    for (bl_value layer = tensor; cell_of(layer); layer = cell_of(layer)->inner)
        depth++;
    saved_tensor *self = grow_array((void *)&owner->saved, owner->count, sizeof *owner->saved)
                             ? memory_new(1, sizeof *self + (size_t)depth * sizeof *self->layers)
                             : NULL;
    if (!self)
        return OUT_OF_MEMORY;
    bl_value plain = unwrap_fully(tensor);
    *self =
        (saved_tensor){value_retain(object),           owner->count, value_retain(plain), BL_NONE,
                       shim_version(tensor_of(plain)), depth};
    for (int i = 0; i < depth; i++, tensor = cell_of(tensor)->inner) {
        self->layers[i] = (struct layer){cell_of(tensor)->owner, cell_of(tensor)->batched};
        level_retain(cell_of(tensor)->owner);
    }
    owner->saved[owner->count++] = self;
    return object_new(self, free_saved);
}

static bool is_unchanged(const saved_tensor *self) {
    return shim_version(tensor_of(self->plain)) == self->version;
}

/* A result that the host's autograd saves would hold its own history, and so never be freed. */
static bl_value without_history(void *tensor) {
    return bl_detach(*(bl_value *)tensor);
}

static bl_value let_go(region *owner, saved_tensor *self) {
    bl_value place = owner->kernels.obstacle || !is_unchanged(self)
                         ? BL_NONE
                         : kernel_list_place(&owner->kernels, self->plain);
    bl_value kept = is_none(place) ? run_unseen(without_history, &self->plain) : BL_NONE;
    TRY(place);
    TRY(kept);
    value_release(self->plain);
    self->plain = value_retain(kept);
    self->place = value_retain(place);
    return BL_NONE;
}

bl_value bl_host_checkpoint_end_(bl_value object) {
    region *self = region_of(object);
    open_region = NULL;
    for (size_t i = 0; i < self->count; i++)
        if (self->saved[i])
            TRY(let_go(self, self->saved[i]));
    const char *obstacle = self->kernels.obstacle;
    if (obstacle)
        kernel_list_free(&self->kernels);
    return obstacle ? bl_string(obstacle) : BL_NONE;
}

static bl_value recompute(void *context) {
    region *self = context;
    bl_value *places = scratch(self->count, sizeof *places);
    if (!places)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < self->count; i++)
        if (self->saved[i] && is_none(self->saved[i]->plain))
            places[count++] = self->saved[i]->place;
    shim_modes saved = stop_autocast();
    bl_value tensors = kernel_list_run(&self->kernels, bl_tuple(count, places));
    shim_set_modes(&saved);
    TRY(tensors);
    for (size_t i = 0, next = 0; i < self->count; i++)
        if (self->saved[i] && is_none(self->saved[i]->plain))
            self->saved[i]->plain = value_retain(bl_at(tensors, next++));
    kernel_list_free(&self->kernels);
    return BL_NONE;
}

bl_value bl_host_checkpoint_unpack_(bl_value packed) {
    saved_tensor *self = object_payload(packed, free_saved);
    if (is_none(self->plain))
        TRY(run_unseen(recompute, region_of(self->region)));
    if (is_none(self->place) && !is_unchanged(self))
        return fail("a derivative needs %s, which has since been modified by an inplace operation; "
                    "write to a clone instead",
                    describe(self->plain));
    bl_value tensor = value_hold(self->plain);
    for (int i = self->depth; i-- > 0;)
        tensor = wrap(self->layers[i].owner, tensor, self->layers[i].batched);
    return tensor;
}
