/* Strings and error values, and errors' passage through libtorch's C++ frames. */
#include "value/slot.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Marks where the cause starts while an error travels as an exception's text. */
static _Thread_local struct {
    uint64_t text_hash;
    size_t cause;
} thrown;

slot *text_new(bl_kind kind, size_t length, bl_value *handle) {
    slot *fresh = slot_new(kind, handle);
    if (!fresh)
        return NULL;
    fresh->text.chars = length < INLINE_TEXT ? fresh->text.room : memory_new(length + 1, 1);
    if (fresh->text.chars)
        return fresh;
    *handle = OUT_OF_MEMORY;
    return NULL;
}

__attribute__((format(printf, 2, 0))) static bl_value formatted(bl_kind kind, const char *format,
                                                                va_list args) {
    va_list again;
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, format, args);
    bl_value value = OUT_OF_MEMORY;
    slot *fresh = length < 0 ? NULL : text_new(kind, (size_t)length, &value);
    if (fresh)
        vsnprintf(fresh->text.chars, (size_t)length + 1, format, again);
    va_end(again);
    return value;
}

bl_value format_string(const char *format, ...) {
    va_list args;
    va_start(args, format);
    bl_value text = formatted(BL_KIND_STRING, format, args);
    va_end(args);
    return text;
}

bl_value fail(const char *format, ...) {
    va_list args;
    va_start(args, format);
    bl_value error = formatted(BL_KIND_ERROR, format, args);
    va_end(args);
    return error;
}

bl_value bl_error(const char *message) {
    return fail("%s", message && *message ? message : "an error without a message");
}

const char *bl_message(bl_value value) {
    const slot *error = slot_if(value, BL_KIND_ERROR);
    if (error)
        return error->text.chars;
    if (value.bits == OUT_OF_MEMORY.bits)
        return "out of memory";
    return bl_failed(value) ? "stale or invalid handle: its value was released when its scope "
                              "closed; return it through bl_leave, or hold it with bl_keep"
                            : "";
}

shim_failure failure_class(bl_value error) {
    const slot *held = slot_if(error, BL_KIND_ERROR);
    if (held)
        return held->text.failure;
    return error.bits == OUT_OF_MEMORY.bits ? SHIM_OUT_OF_MEMORY : SHIM_RUNTIME_ERROR;
}

static size_t cause_of(bl_value error) {
    const slot *held = slot_if(error, BL_KIND_ERROR);
    return held ? held->text.cause : 0;
}

static bl_value classified(bl_value error, shim_failure failure, size_t cause) {
    slot *held = slot_of(error);
    if (held) {
        held->text.failure = failure;
        held->text.cause = cause;
    }
    return error;
}

bl_value fail_within(bl_value error, const char *format, ...) {
    va_list args;
    va_start(args, format);
    bl_value context = formatted(BL_KIND_STRING, format, args);
    va_end(args);
    TRY(context);
    return classified(fail("%s: %s", bl_as_string(context), bl_message(error)),
                      failure_class(error), 0);
}

bl_value fail_at(bl_value error, const char *place) {
    return classified(fail("%s: %s", place, bl_message(error) + cause_of(error)),
                      failure_class(error), strlen(place) + 2);
}

bl_value fail_kind(bl_value value, const char *what, const char *expected) {
    TRY(value);
    return classified(fail("%s must be %s, not %s", what, expected, describe(value)),
                      SHIM_TYPE_ERROR, 0);
}

bool raise_in_shim(bl_value error) {
    thrown.text_hash = hash_text(1, bl_message(error));
    thrown.cause = cause_of(error);
    shim_set_error(bl_message(error), failure_class(error));
    return false;
}

bl_value fail_from_shim(void) {
    shim_failure failure;
    const char *message = shim_last_error(&failure);
    bool ours = hash_text(1, message) == thrown.text_hash && thrown.cause <= strlen(message);
    return classified(bl_error(message), failure, ours ? thrown.cause : 0);
}
