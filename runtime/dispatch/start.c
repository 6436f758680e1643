/* Start-up: connects the dispatcher to libtorch, once per process. */
#include "dispatch/dispatch.h"
#include "dispatch/pool.h"
#include "ops/registry.h"
#include "value/print.h"

#include <pthread.h>

static void retain_payload(void *payload) {
    cell_retain(payload);
}

static void release_payload(void *payload) {
    cell_release(payload);
}

static bool payload_readable(const void *payload) {
    return cell_readable(payload);
}

static const shim_hooks hooks = {
    .front = dispatch_front_hook,
    .back = dispatch_back_hook,
    .op_removed = op_forget,
    .retain = retain_payload,
    .release = release_payload,
    .readable = payload_readable,
    .unreadable_message = HOST_READ_MESSAGE,
    .allocate = pool_allocate,
    .free = pool_free,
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
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static atomic_bool started;
    if (atomic_load_explicit(&started, memory_order_acquire))
        return BL_NONE;
    pthread_mutex_lock(&lock);
    bl_scope scope = bl_enter();
    bl_value outcome = started ? BL_NONE : start();
    started = !bl_failed(outcome);
    bl_value left = bl_leave(scope, outcome);
    pthread_mutex_unlock(&lock);
    return started ? BL_NONE : left;
}
