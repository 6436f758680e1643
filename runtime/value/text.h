/* Listings, written piece by piece. */
#ifndef VALUE_TEXT_H
#define VALUE_TEXT_H

#include "value/value.h"

typedef struct text {
    char *chars;
    size_t length, room;
    bool failed;
} text;

void text_add(text *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Gives the string, or an error if memory ran out, and frees the rest. */
bl_value text_finish(text *out);

#endif
