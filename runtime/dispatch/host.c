#include "dispatch/host.h"

#include "dispatch/level.h"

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

void bl_host_note_unseen_(const char *reason) {
    recording_level *recording = current_recording();
    if (recording && is_none(recording->unseen))
        recording->unseen = value_retain(bl_string(reason));
}

void bl_host_note_read_(void) {
    shim_modes modes = shim_get_modes(), intercepting = modes;
    shim_modes_intercept(&intercepting);
    if (modes.excluded != intercepting.excluded)
        bl_host_note_unseen_("the function reads a tensor's elements on the host");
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
