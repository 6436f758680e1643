/* A writer of protobuf's wire format. */
#ifndef ONNX_PROTOBUF_H
#define ONNX_PROTOBUF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Starts zeroed. Once memory has run out it is `failed`, and takes no more. */
typedef struct protobuf {
    unsigned char *bytes; /* for memory_free */
    size_t length, room;
    bool failed;
} protobuf;

void protobuf_int(protobuf *out, int field, int64_t value);
void protobuf_float(protobuf *out, int field, float value);
void protobuf_text(protobuf *out, int field, const char *text);

/* The start of a field whose `length` bytes the caller supplies. */
void protobuf_header(protobuf *out, int field, uint64_t length);

/* Makes a field of all from `start` on, and of `pending` more bytes that the caller supplies. */
void protobuf_enclose(protobuf *out, int field, size_t start, uint64_t pending);

#endif
