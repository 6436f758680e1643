#include "dispatch/host.h"

#include "dispatch/dispatch.h"
#include "dispatch/reading.h"

#include <batchlift/ops.h>

static const host_hooks *_Atomic host;

void bl_host_set_hooks_(const host_hooks *hooks) {
    host = hooks;
}

bl_value check_interrupt(void) {
    const host_hooks *hooks = host;
    return hooks ? hooks->check_interrupt() : BL_NONE;
}

bool collect_garbage(int effort) {
    const host_hooks *hooks = host;
    return hooks && hooks->collect_garbage(effort);
}

bool bl_host_is_transforming_(void) {
    return level_current() != NULL;
}

bool bl_host_is_recording_(void) {
    return current_recording() != NULL;
}

bool bl_host_is_tracing_(void) {
    return current_recording() && current_recording()->is_tracing;
}

bool host_has_exceptions(void) {
    const host_hooks *hooks = host;
    return hooks && hooks->is_in_callback();
}

void bl_host_note_unseen_(const char *reason) {
    note_unseen(reason);
}

void bl_host_warn_(const char *message) {
    if (default_fallback() == BL_FALLBACK_WARN)
        give_warning(message);
}

bool bl_host_varies_(bl_value tensor) {
    return varies_by_example(tensor);
}

bool bl_host_is_ragged_(bl_value value) {
    return is_ragged(value);
}

void bl_host_name_object_(bl_value closure, const char *class_name) {
    function_set_class_name(closure, class_name);
}

static bl_value without_history(void *tensor) {
    return bl_detach(*(bl_value *)tensor);
}

bl_value bl_host_read_(bl_value tensor, const char *read, bool in_place) {
    if (current_recording())
        current_recording()->was_read = true;
    TRY(tensor = read_agreed(admit(tensor), read, in_place));
    return run_unseen(without_history, &tensor);
}

bool bl_host_sees_ops_(void) {
    shim_modes modes = shim_get_modes(), intercepting = modes;
    shim_modes_intercept(&intercepting);
    return modes.excluded == intercepting.excluded;
}

bl_value bl_host_unwrapped_(bl_value tensor) {
    return value_hold(unwrap_fully(tensor));
}

typedef struct failing_level {
    level base;
    bl_value error;
} failing_level;

static bl_value fail_op(level *self, const op_record *op, const bl_value *args) {
    (void)op, (void)args;
    return value_hold(((failing_level *)self)->error);
}

bl_value bl_host_rethrow_(bl_value outcome, bl_callback run_any_op) {
    static const level_type failing_type = {.name = "a call", .run = fail_op};
    if (!bl_failed(outcome) || failure_class(outcome) != SHIM_HOST_EXCEPTION)
        return outcome;
    level *base;
    TRY(level_open(&failing_type, sizeof(failing_level), &base));
    ((failing_level *)base)->error = outcome;
    bl_value thrown = run_any_op(BL_EMPTY, NULL);
    level_close(base);
    return bl_failed(thrown) ? thrown : outcome;
}
