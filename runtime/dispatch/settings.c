/* The fallback setting, warnings and the seed. */
#include "dispatch/dispatch.h"
#include "value/lock.h"

#include <stdio.h>

static _Atomic bl_fallback process_fallback = BL_FALLBACK_WARN;

static struct warning_handler {
    void (*handle)(const char *message, void *context);
    void *context;
} warning_handler;

const char *bl_version(void) {
    return BATCHLIFT_VERSION;
}

bl_fallback default_fallback(void) {
    return process_fallback;
}

bl_fallback bl_set_fallback(bl_fallback fallback) {
    if (fallback > BL_FALLBACK_ERROR)
        note_failure(fail("bl_set_fallback: %d is not a bl_fallback", (int)fallback));
    else if (fallback != BL_FALLBACK_INHERIT)
        return atomic_exchange(&process_fallback, fallback);
    return process_fallback;
}

void bl_set_warning_handler(void (*handler)(const char *message, void *context), void *context) {
    lock(LOCK_WARNING_HANDLER);
    warning_handler = (struct warning_handler){handler, context};
    unlock(LOCK_WARNING_HANDLER);
}

void give_warning(const char *message) {
    lock(LOCK_WARNING_HANDLER);
    struct warning_handler current = warning_handler;
    unlock(LOCK_WARNING_HANDLER);
    if (current.handle)
        current.handle(message, current.context);
    else
        fprintf(stderr, "batchlift: %s\n", message);
}

bl_value bl_seed(uint64_t seed) {
    TRY(runtime_start());
    return shim_seed(seed) ? BL_NONE : fail_from_shim();
}
