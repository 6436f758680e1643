/* An op's function value is a hash of its name. So the generated wrappers hold it as a constant,
 * which stays valid when libtorch gains or loses other ops. */
#ifndef VALUE_OP_ID_H
#define VALUE_OP_ID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { OP_ID_TAG = 3 };

static inline bool is_op_id(uint64_t bits) {
    return (bits & 7) == OP_ID_TAG;
}

static inline uint64_t hash_text(uint64_t hash, const char *text) {
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3U; /* FNV-1a */
    return hash;
}

/* `overload` is "" for the default one, and NULL for all of them. */
static inline uint64_t op_id(const char *stem, const char *overload) {
    uint64_t hash = hash_text(0xcbf29ce484222325U, stem);
    if (overload)
        hash = hash_text(hash_text(hash, "."), overload);
    return hash << 3 | OP_ID_TAG;
}

static inline uint64_t hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93U;
    return (hash ^ hash >> 29) + 1;
}

#endif
