#include "onnx/protobuf.h"

#include <string.h>

enum { VARINT = 0, LENGTH_DELIMITED = 2, FIXED_32 = 5, LONGEST_VARINT = 10 };

static void append_varint(text *out, uint64_t value) {
    unsigned char bytes[LONGEST_VARINT];
    size_t count = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[count++] = (unsigned char)(value | 0x80);
    bytes[count++] = (unsigned char)value;
    text_add_bytes(out, bytes, count);
}

void protobuf_int(text *out, int field, int64_t value) {
    append_varint(out, (uint64_t)field << 3 | VARINT);
    append_varint(out, (uint64_t)value);
}

void protobuf_float(text *out, int field, float value) {
    append_varint(out, (uint64_t)field << 3 | FIXED_32);
    text_add_bytes(out, &value, sizeof value);
}

void protobuf_header(text *out, int field, uint64_t length) {
    append_varint(out, (uint64_t)field << 3 | LENGTH_DELIMITED);
    append_varint(out, length);
}

void protobuf_text(text *out, int field, const char *string) {
    protobuf_header(out, field, strlen(string));
    text_add_bytes(out, string, strlen(string));
}

void protobuf_enclose(text *out, int field, size_t start, uint64_t pending) {
    size_t end = out->length;
    protobuf_header(out, field, end - start + pending);
    if (out->failed)
        return;
    unsigned char header[2 * LONGEST_VARINT];
    size_t size = out->length - end;
    memcpy(header, out->chars + end, size);
    memmove(out->chars + start + size, out->chars + start, end - start);
    memcpy(out->chars + start, header, size);
}
