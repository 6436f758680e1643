/* A buffer that grows as text or other bytes are added. */
#ifndef VALUE_TEXT_H
#define VALUE_TEXT_H

#include "value/value.h"

/* Starts zeroed. Once memory has run out it is `failed`, and takes no more. */
typedef struct text {
    char *chars; /* with a zero after the last one */
    size_t length, room;
    bool failed;
} text;

void text_add(text *out, const char *format, ...) __attribute__((format(printf, 2, 3)));
void text_add_bytes(text *out, const void *bytes, size_t count);

/* Gives the string, or an error if memory ran out, and frees the buffer. */
bl_value text_finish(text *out);
void text_free(text *out);

#endif
