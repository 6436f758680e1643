#include "value/text.h"

#include <stdarg.h>
#include <stdio.h>

void text_add(text *out, const char *format, ...) {
    while (!out->failed) {
        va_list args;
        va_start(args, format);
        size_t left = out->room - out->length;
        size_t added =
            (size_t)vsnprintf(left ? out->chars + out->length : NULL, left, format, args);
        va_end(args);
        if (added < left) {
            out->length += added;
            return;
        }
        out->room = 2 * (out->length + added + 1);
        char *larger = memory_resize(out->chars, out->room, 1);
        out->chars = larger ? larger : out->chars;
        out->failed = !larger;
    }
}

bl_value text_finish(text *out) {
    bl_value string = out->failed ? OUT_OF_MEMORY : bl_string(out->chars ? out->chars : "");
    memory_free(out->chars);
    return string;
}
