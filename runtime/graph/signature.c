#include "graph/signature.h"

#include "aten/direct.h"
#include "dispatch/dispatch.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <string.h>

void signature_add_word(signature *key, uint64_t word) {
    if (key->word_count < key->word_room)
        key->words[key->word_count] = word;
    key->word_count++;
    key->hash = (key->hash ^ word ^ key->hash >> 31) * 0x9e3779b97f4a7c15U + 1;
}

static void add_tensor(signature *key, bl_value tensor, tensor_detail detail) {
    shim_meta meta = meta_of(tensor);
    key->is_special |= !meta.dense || !shim_is_ordinary(tensor_of(tensor));
    uint64_t flags = (uint64_t)meta.conjugate | (uint64_t)meta.negative << 1 |
                     (uint64_t)meta.wrapped_number << 2 |
                     (uint64_t)shim_requires_grad(tensor_of(tensor)) << 3;
    signature_add_word(key,
                       (uint64_t)meta.dtype | (uint64_t)meta.device_type << 8 |
                           (uint64_t)(uint8_t)meta.device_index << 16 | (uint64_t)meta.dense << 24 |
                           (detail == WITH_LAYOUT ? flags << 25 : 0) | (uint64_t)meta.rank << 32);
    for (int i = detail == EXAMPLE_OUTLINE; meta.dense && i < meta.rank; i++) {
        signature_add_word(key, (uint64_t)meta.sizes[i]);
        if (detail == WITH_LAYOUT)
            signature_add_word(key, (uint64_t)meta.strides[i]);
    }
}

static void add_bytes(signature *key, const void *bytes, size_t length) {
    signature_add_word(key, length);
    for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done,
               length - done < sizeof word ? length - done : sizeof word);
        signature_add_word(key, word);
    }
}

void signature_add_text(signature *key, const char *text) {
    add_bytes(key, text, strlen(text));
}

void signature_add_tree(signature *key, bl_value tree, tensor_detail detail) {
    bl_kind kind = bl_kind_of(tree);
    size_t count = item_count(tree);
    signature_add_word(key, count << 8 | (uint64_t)is_ragged(tree) << 7 | kind);
    if (kind == BL_KIND_TUPLE || kind == BL_KIND_DICT) {
        for (size_t i = 0; i < count; i++) {
            const char *name = kind == BL_KIND_DICT ? bl_as_string(bl_key_at(tree, i)) : NULL;
            if (name)
                signature_add_text(key, name);
            signature_add_tree(key, items_of(tree)[i], detail);
        }
        return;
    }
    if (key->leaf_count < key->leaf_room)
        key->leaves[key->leaf_count] = tree;
    key->leaf_count++;
    key->is_special |= kind == BL_KIND_OPAQUE; /* it may change, and nothing here would show that */
    if (kind == BL_KIND_TENSOR) {
        add_tensor(key, tree, detail);
    } else if (kind == BL_KIND_STRING) {
        signature_add_text(key, bl_as_string(tree));
    } else if (kind == BL_KIND_FLOAT || kind == BL_KIND_COMPLEX) {
        shim_value number = number_for_shim(tree);
        add_bytes(key, number.number, (kind == BL_KIND_FLOAT ? 1 : 2) * sizeof(double));
    } else {
        signature_add_word(key, kind == BL_KIND_INT ? (uint64_t)bl_as_int(tree) : tree.bits);
    }
}

static bl_value in_host_memory(void *tensor) {
    bl_value x = *(bl_value *)tensor;
    return bl_contiguous(bl_resolve_neg(bl_resolve_conj(bl_to(x, "cpu", bl_dtype_of(x)))));
}

bl_value signature_add_contents(signature *key, bl_value tensor) {
    add_tensor(key, tensor, OUTLINE);
    if (!shim_storage_identity(tensor_of(tensor)) || meta_of(tensor).device_type == SHIM_META)
        return BL_NONE;
    TRY(tensor = run_unseen(in_host_memory, &tensor));
    const void *data;
    if (!shim_const_data(tensor_of(tensor), &data))
        return fail_from_shim();
    add_bytes(key, data, (size_t)bl_numel(tensor) * (size_t)dtype_size(tensor));
    return BL_NONE;
}

bl_value signature_read(signature *key, void (*add)(signature *key, bl_value args), bl_value args) {
    key->word_count = key->leaf_count = key->hash = 0;
    add(key, args);
    if (key->word_count <= key->word_room && key->leaf_count <= key->leaf_room)
        return BL_NONE;
    key->words = scratch(key->word_room = key->word_count, sizeof *key->words);
    key->leaves = scratch(key->leaf_room = key->leaf_count, sizeof *key->leaves);
    return key->words && key->leaves ? signature_read(key, add, args) : OUT_OF_MEMORY;
}
