/* A writer of protobuf's wire format. */
#ifndef ONNX_PROTOBUF_H
#define ONNX_PROTOBUF_H

#include "value/text.h"

void protobuf_int(text *out, int field, int64_t value);
void protobuf_float(text *out, int field, float value);
void protobuf_text(text *out, int field, const char *string);

/* The start of a field whose `length` bytes the caller supplies. */
void protobuf_header(text *out, int field, uint64_t length);

/* Makes a field of all from `start` on, and of `pending` more bytes that the caller supplies. */
void protobuf_enclose(text *out, int field, size_t start, uint64_t pending);

#endif
