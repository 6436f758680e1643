#include "dispatch/probe.h"

#include "dispatch/dispatch.h"
#include "value/lock.h"
#include "value/op_id.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <stdio.h>
#include <string.h>

enum { ROWS = 2048, WAYS = 4 };

static struct answer {
    uint64_t signature;
    bl_value probed;
} answers[ROWS][WAYS]; /* newest first */

static uint64_t mix_value(uint64_t hash, bl_value value) {
    bl_kind kind = bl_kind_of(value);
    if (kind == BL_KIND_TENSOR) {
        shim_meta meta = meta_of(value);
        hash =
            hash_word(hash, (uint64_t)meta.dtype << 8 | (uint64_t)meta.device_type << 16 |
                                (uint64_t)meta.wrapped_number << 24 | (uint64_t)meta.dense << 25 |
                                (uint64_t)meta.conjugate << 26 | (uint64_t)meta.rank << 32 |
                                (uint64_t)(uint8_t)meta.device_index << 48 | kind);
        for (int i = 0; i < meta.rank; i++)
            hash = hash_word(hash_word(hash, (uint64_t)meta.sizes[i]),
                             meta.strides && meta.sizes[i] > 1 ? (uint64_t)meta.strides[i] : 0);
        return hash;
    }
    hash = hash_word(hash, item_count(value) << 8 | kind);
    if (kind == BL_KIND_TUPLE) {
        for (size_t i = 0; i < item_count(value); i++)
            hash = mix_value(hash, items_of(value)[i]);
        return hash;
    }
    if (kind == BL_KIND_FLOAT || kind == BL_KIND_COMPLEX) {
        uint64_t words[2];
        memcpy(words, number_for_shim(value).number, sizeof words);
        return hash_word(hash_word(hash, words[0]), words[1]);
    }
    if (kind == BL_KIND_STRING)
        return hash_word(hash, hash_text(1, bl_as_string(value)));
    return hash_word(hash, kind == BL_KIND_INT ? (uint64_t)bl_as_int(value) : value.bits);
}

static uint64_t signature_of(const op_record *op, const bl_value *args) {
    /* The default dtype and autocast, one of the excluded keys, change the dtypes of results. */
    uint64_t hash = hash_word(hash_word((uintptr_t)op, (uint64_t)shim_default_dtype()),
                              shim_get_modes().excluded);
    for (int i = 0; i < op->param_count; i++)
        hash = mix_value(hash, args[i]);
    return hash;
}

static bl_value recall(uint64_t signature) {
    bl_value found = BL_NONE;
    lock(LOCK_PROBES);
    const struct answer *row = answers[signature % ROWS];
    for (int way = 0; way < WAYS && is_none(found); way++)
        if (row[way].signature == signature)
            found = value_hold(row[way].probed);
    unlock(LOCK_PROBES);
    return found;
}

static void remember(uint64_t signature, bl_value probed) {
    lock(LOCK_PROBES);
    struct answer *row = answers[signature % ROWS];
    bl_value evicted = row[WAYS - 1].probed;
    memmove(row + 1, row, (WAYS - 1) * sizeof *row);
    row[0] = (struct answer){signature, value_retain(probed)};
    unlock(LOCK_PROBES);
    value_release(evicted);
}

void probe_forget(void) {
    lock(LOCK_PROBES);
    for (int row = 0; row < ROWS; row++)
        for (int way = 0; way < WAYS; way++)
            value_release(answers[row][way].probed);
    memset(answers, 0, sizeof answers);
    unlock(LOCK_PROBES);
}

static void free_outline(void *payload) {
    memory_free(payload);
}

const outline *outline_of(bl_value leaf) {
    return object_payload(leaf, free_outline);
}

const outline *outline_at(bl_value probed, size_t index) {
    bl_value leaves = UNPACK(probe_answer, probed).leaves;
    return index < item_count(leaves) ? outline_of(items_of(leaves)[index]) : NULL;
}

dims outline_sizes(const outline *tensor) {
    dims sizes = {0};
    for (int i = 0; i < tensor->rank; i++)
        dims_append(&sizes, tensor->sizes[i]);
    return sizes;
}

typedef struct trial {
    const op_record *op;
    const bl_value *given;
    bl_value args[OP_MAX_ARGS];
    int filler;    /* what an empty batch's stand-in is filled with */
    bool stood_in; /* whether one was needed */
    bool copying;  /* whether the op may write to the argument at hand */
} trial;

/* For an empty batch. It has the example's strides, which some kernels check. */
static bl_value made_up_example(const trial *t, bl_value like) {
    dims sizes = sizes_of(like), strides = strides_of(like);
    int64_t span = 1;
    for (int i = 0; i < sizes.count && bl_numel(like) > 0; i++)
        span += (sizes.at[i] - 1) * strides.at[i];
    bl_value memory = bl_full(span, t->filler, bl_dtype_of(like), BL_NONE, bl_device_of(like));
    return bl_as_strided(memory, dims_value(&sizes), dims_value(&strides));
}

static bl_value first_example(bl_value leaf, void *context) {
    trial *t = context;
    if (!is_tensor(leaf))
        return leaf;
    bl_value plain = unwrap_fully(leaf);
    for (int64_t batches = bl_rank(plain) - bl_rank(leaf); batches > 0; batches--) {
        if (bl_size(plain, 0) == 0) {
            t->stood_in = true;
            TRY(plain = made_up_example(t, leaf));
            break;
        }
        TRY(plain = bl_select_int(plain, 0, 0));
    }
    return t->copying ? bl_clone(plain) : plain;
}

static bl_value to_outline(bl_value leaf, void *context) {
    const trial *t = context;
    if (!is_tensor(leaf))
        return leaf;
    shim_meta meta = meta_of(leaf);
    outline *made = memory_new(1, sizeof *made + (size_t)meta.rank * sizeof made->sizes[0]);
    if (!made)
        return OUT_OF_MEMORY;
    made->dtype = bl_dtype_of(leaf);
    snprintf(made->device, sizeof made->device, "%s", bl_as_string(bl_device_of(leaf)));
    made->aliases_argument = aliases_argument(t->op, t->args, leaf);
    made->contiguous = meta.contiguous;
    made->rank = meta.rank;
    for (int i = 0; i < meta.rank; i++)
        made->sizes[i] = meta.sizes[i];
    return object_new(made, free_outline);
}

static bl_value try_once(void *context) {
    trial *t = context;
    uint64_t written = op_writes(t->op, t->given);
    for (int i = 0; i < t->op->param_count; i++) {
        t->copying = written >> i & 1 || t->op->params[i].written;
        TRY(t->args[i] = tree_map(t->given[i], first_example, t));
    }
    bl_value results = tree_map(call_libtorch(t->op, t->args, SHIM_ENTER_PLAIN), to_outline, t);
    return PACK(probe_answer, results, bl_tree_leaves(results));
}

bl_value probe(const op_record *op, const bl_value *args, bool afresh) {
    bool repeatable = !op_shape_varies(op, args);
    uint64_t signature = signature_of(op, args);
    bl_value probed = repeatable && !afresh ? recall(signature) : BL_NONE;
    if (!is_none(probed))
        return probed;
    trial t = {.op = op, .given = args};
    probed = run_unseen(try_once, &t);
    if (bl_failed(probed) && t.stood_in) { /* zeros suit an index, but not a divisor */
        t.filler = 1;
        probed = run_unseen(try_once, &t);
    }
    if (repeatable && !bl_failed(probed))
        remember(signature, probed);
    return probed;
}
