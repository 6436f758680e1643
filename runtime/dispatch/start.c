/* Start-up: connects the dispatcher to libtorch, once per process. */
#include "dispatch/allocations.h"
#include "dispatch/checkpoint.h"
#include "dispatch/dispatch.h"
#include "dispatch/pool.h"
#include "ops/registry.h"
#include "value/lock.h"
#include "value/print.h"

#include <batchlift/settings.h>

static void retain_payload(void *payload) {
    cell_retain(payload);
}

static void release_payload(void *payload) {
    cell_release(payload);
}

static shim_tensor *payload_inner(const void *payload) {
    return tensor_of(((const cell *)payload)->inner);
}

static bool payload_readable(const void *payload) {
    checkpoint_give_up("the function reads a tensor's memory on the host");
    const cell *layer = payload;
    while (layer && !layer->batched)
        layer = cell_of(layer->inner);
    if (layer)
        layer->owner->refused_memory = true;
    return cell_readable(payload);
}

static const shim_hooks hooks = {
    .front = dispatch_front_hook,
    .back = dispatch_back_hook,
    .op_removed = op_forget,
    .plain_autograd = plain_autograd_hook,
    .outside_tensor = outside_tensor_hook,
    .stand_in = stand_in_hook,
    .retain = retain_payload,
    .release = release_payload,
    .inner = payload_inner,
    .readable = payload_readable,
    .unreadable_message = HOST_READ_MESSAGE,
    .allocate = pool_allocate,
    .allocated = note_allocation,
    .free = pool_free,
    .free_idle = bl_empty_pool,
};

static const char *op_name(bl_value f) {
    bool exact;
    const op_record *op = op_of_function(f, &exact);
    return !op ? NULL : exact ? op->name : op->stem;
}

static const print_hooks for_printing = {op_name, unwrap_fully, run_unseen};

static bl_value start(void) {
    print_set_hooks(&for_printing);
    if (!shim_check_version())
        return fail_from_shim();
    TRY(catalog_load());
    registry_link();
    return shim_install(&hooks) ? BL_NONE : fail_from_shim();
}

bl_value runtime_start(void) {
    static atomic_bool started;
    if (atomic_load_explicit(&started, memory_order_acquire))
        return BL_NONE;
    lock(LOCK_START);
    bl_scope scope = bl_enter();
    bl_value outcome = started ? BL_NONE : start();
    started = !bl_failed(outcome);
    bl_value left = bl_leave(scope, outcome);
    unlock(LOCK_START);
    return started ? BL_NONE : left;
}
