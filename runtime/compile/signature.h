/* Signatures: all that something kept for a call depends on, as words. */
#ifndef COMPILE_SIGNATURE_H
#define COMPILE_SIGNATURE_H

#include "value/value.h"

/* Starts zeroed, or with room of the caller's. The counts go on past the room. */
typedef struct signature {
    uint64_t *words, hash;
    bl_value *leaves; /* of the trees in it, borrowed */
    size_t word_count, leaf_count, word_room, leaf_room;
    bool is_special; /* it has a tensor or an object that no recording can stand for */
} signature;

/* How much of a tensor counts. */
typedef enum tensor_detail {
    WITH_LAYOUT,    /* its outline, its strides and whether it requires grad */
    OUTLINE,        /* its dtype, device and shape */
    EXAMPLE_OUTLINE /* the same without dim 0 */
} tensor_detail;

void signature_add_word(signature *key, uint64_t word);
void signature_add_text(signature *key, const char *text);
void signature_add_tree(signature *key, bl_value tree, tensor_detail detail);

/* Fills `key` by `add`, and again in the scope's memory if its room was too small. Returns none or
 * an error. */
bl_value signature_read(signature *key, void (*add)(signature *key, bl_value args), bl_value args);

#endif
