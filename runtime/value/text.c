#include "value/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool make_room(text *out, size_t added) {
    if (!out->failed && added >= out->room - out->length) {
        size_t room = 2 * (out->length + added + 1);
        char *larger = memory_resize(out->chars, room, 1);
        out->failed = !larger;
        out->chars = larger ? larger : out->chars;
        out->room = larger ? room : out->room;
    }
    return !out->failed;
}

void text_add(text *out, const char *format, ...) {
    va_list args, again;
    va_start(args, format);
    va_copy(again, args);
    size_t added = (size_t)vsnprintf(NULL, 0, format, args);
    if (make_room(out, added))
        out->length += (size_t)vsnprintf(out->chars + out->length, added + 1, format, again);
    va_end(again);
    va_end(args);
}

void text_add_bytes(text *out, const void *bytes, size_t count) {
    if (!make_room(out, count))
        return;
    memcpy(out->chars + out->length, bytes, count);
    out->chars[out->length += count] = '\0';
}

bl_value text_finish(text *out) {
    bl_value string = out->failed ? OUT_OF_MEMORY : bl_string(out->chars ? out->chars : "");
    text_free(out);
    return string;
}

void text_free(text *out) {
    memory_free(out->chars);
    *out = (text){0};
}
