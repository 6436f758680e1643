#include "onnx/protobuf.h"

#include "value/value.h"

#include <string.h>

enum { VARINT = 0, LENGTH_DELIMITED = 2, FIXED_32 = 5, LONGEST_VARINT = 10 };

static void append(protobuf *out, const void *bytes, size_t count) {
    if (!out->failed && count > out->room - out->length) {
        size_t room = 2 * (out->length + count);
        unsigned char *larger = memory_resize(out->bytes, room, 1);
        out->failed = !larger;
        if (larger) {
            out->bytes = larger;
            out->room = room;
        }
    }
    if (!out->failed && count > 0) {
        memcpy(out->bytes + out->length, bytes, count);
        out->length += count;
    }
}

static void append_varint(protobuf *out, uint64_t value) {
    unsigned char bytes[LONGEST_VARINT];
    size_t count = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[count++] = (unsigned char)(value | 0x80);
    bytes[count++] = (unsigned char)value;
    append(out, bytes, count);
}

void protobuf_int(protobuf *out, int field, int64_t value) {
    append_varint(out, (uint64_t)field << 3 | VARINT);
    append_varint(out, (uint64_t)value);
}

void protobuf_float(protobuf *out, int field, float value) {
    append_varint(out, (uint64_t)field << 3 | FIXED_32);
    append(out, &value, sizeof value);
}

void protobuf_header(protobuf *out, int field, uint64_t length) {
    append_varint(out, (uint64_t)field << 3 | LENGTH_DELIMITED);
    append_varint(out, length);
}

void protobuf_text(protobuf *out, int field, const char *text) {
    protobuf_header(out, field, strlen(text));
    append(out, text, strlen(text));
}

void protobuf_enclose(protobuf *out, int field, size_t start, uint64_t pending) {
    size_t end = out->length;
    protobuf_header(out, field, end - start + pending);
    if (out->failed)
        return;
    unsigned char header[2 * LONGEST_VARINT];
    size_t size = out->length - end;
    memcpy(header, out->bytes + end, size);
    memmove(out->bytes + start + size, out->bytes + start, end - start);
    memcpy(out->bytes + start, header, size);
}
