#include "vmap/split.h"

#include "dispatch/host.h"
#include "dispatch/reading.h"
#include "value/op_id.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <string.h>

static bl_value leave_run(const batch_level *self) {
    return self->split.unwinds ? fail("vmap runs the function again, on groups of examples that "
                                      "agree on %s",
                                      bl_as_string(self->split.read))
                               : BL_NONE;
}

bl_value batch_split_by(batch_level *self, int64_t *keys, const char *read) {
    bl_value text = is_none(self->split.read) ? bl_string(read) : BL_NONE;
    if (is_none(text) || bl_failed(text)) {
        memory_free(keys);
        TRY(text);
    } else {
        self->split = (batch_split){value_retain(text), keys, BL_NONE, host_has_exceptions()};
    }
    return leave_run(self);
}

void batch_split_free(batch_split *split) {
    value_release(split->read);
    value_release(split->key_tensor);
    memory_free(split->keys);
    *split = (batch_split){0};
}

/* Keys ----------------------------------------------------------------------------------------- */

static uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t length) {
    for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done,
               length - done < sizeof word ? length - done : sizeof word);
        hash = hash_word(hash, word);
    }
    return hash;
}

int64_t outline_key(bl_value tree) {
    shim_meta meta = meta_of(tree);
    uint64_t hash = hash_word(item_count(tree), (uint64_t)meta.dtype);
    hash = mix_bytes(hash, meta.sizes, (size_t)meta.rank * sizeof *meta.sizes);
    if (is_number(tree))
        hash = hash_text(hash, describe(tree));
    for (size_t i = 0; i < item_count(tree); i++)
        hash = hash_word(hash, (uint64_t)outline_key(items_of(tree)[i]));
    return (int64_t)hash;
}

static bool is_one_integer_each(bl_value all) {
    return bl_numel(all) == bl_size(all, 0) && !is_floating(all) && !is_complex(all);
}

typedef struct comparison {
    bl_value all;
    int64_t *keys; /* an integer is its own key, and anything else is hashed */
} comparison;

/* Gives whether all examples have the same bits. */
static bl_value compare_examples(void *context) {
    const comparison *job = context;
    bl_value dtype = is_one_integer_each(job->all) ? BL_INT64 : bl_dtype_of(job->all);
    size_t count = (size_t)bl_numel(job->all), size = (size_t)bl_size(job->all, 0);
    size_t length = count / size * dtype_size(dtype);
    char *rows = scratch(size, length);
    if (!rows)
        return OUT_OF_MEMORY;
    TRY(bl_read(job->all, dtype, rows, count));
    bool equal = true;
    for (size_t i = 0; i < size; i++) {
        equal = equal && memcmp(rows, rows + i * length, length) == 0;
        if (length == sizeof *job->keys)
            memcpy(&job->keys[i], rows + i * length, length);
        else
            job->keys[i] = (int64_t)mix_bytes(0, rows + i * length, length);
    }
    return bl_bool(equal);
}

/* Reads ---------------------------------------------------------------------------------------- */

static bl_value split_unless_equal(batch_level *self, bl_value all, const char *read) {
    if (self->size < 2 || bl_numel(all) == 0 || !is_none(self->split.read))
        return leave_run(self);
    comparison job = {all, memory_new((size_t)self->size, sizeof *job.keys)};
    bl_value equal = job.keys ? run_unseen(compare_examples, &job) : OUT_OF_MEMORY;
    bool splits = !bl_failed(equal) && !bl_as_int(equal);
    if (splits && self->fallback != BL_FALLBACK_ERROR)
        return batch_split_by(self, job.keys, read);
    memory_free(job.keys);
    TRY(equal);
    return splits ? fail("%s is true for some examples and false for others, and the fallback is "
                         "set to error. To branch on each example's value, use cond or where",
                         read)
                  : BL_NONE;
}

bl_value batch_level_agree(level *base, bl_value all, const char *read) {
    batch_level *self = (batch_level *)base;
    if (self->fallback == BL_FALLBACK_ERROR)
        return fail("%s", HOST_READ_MESSAGE);
    return is_none(all) ? batch_split_by(self, NULL, read) : split_unless_equal(self, all, read);
}

bl_value batch_agree(batch_call *c, bl_value values) {
    TRY(values);
    batch_level *self = c->level;
    const char *read = c->op->stem;
    /* A recording keeps this as a guard, and a vmap outside is asked no more than it must be. */
    if (current_recording() || varies_by_example(values)) {
        bl_value equal = bl_equal(values, bl_expand_as(bl_select_int(values, 0, 0), values));
        TRY(equal);
        if (bl_as_int(equal))
            return bl_select_int(values, 0, 0);
    }
    bl_value outcome = read_agreed(values, read, false);
    if (!bl_failed(outcome))
        outcome = split_unless_equal(self, outcome, read);
    if (is_none(self->split.read))
        note_unseen("the function reads a NaN on the host");
    else if (current_recording() && is_none(self->split.key_tensor) &&
             is_one_integer_each(values) && !varies_by_example(values))
        self->split.key_tensor = value_retain(bl_clone(bl_reshape(values, BL_TUPLE(c->size))));
    TRY(outcome);
    return bl_select_int(values, 0, 0);
}

/* Failures ------------------------------------------------------------------------------------- */

bl_value batch_take_singly(level *base, const char *reason, bl_value refusal) {
    batch_level *self = (batch_level *)base;
    return self->fallback == BL_FALLBACK_ERROR || self->size == 0
               ? refusal
               : batch_split_by(self, NULL, reason);
}

/* What a rule has refused on the host, a GPU's kernel may refuse by an assertion, which ends the
 * process's use of the device. So there an op runs again only if the examples' shapes may differ.
 */
static bool may_run_singly(const batch_call *c) {
    for (tensor_walk walk = walk_tensors(c->op, c->given); next_tensor(&walk);)
        if (meta_of(walk.tensor).device_type != SHIM_CPU)
            return op_shape_varies(c->op, c->given);
    return true;
}

bl_value batch_after_failure(batch_call *c, bl_value error) {
    batch_level *self = c->level;
    shim_failure failure = failure_class(error);
    if (self->fallback == BL_FALLBACK_ERROR || self->size == 0 || !is_none(self->split.read) ||
        failure == SHIM_OUT_OF_MEMORY || failure == SHIM_GUARD_FAILED ||
        failure == SHIM_HOST_EXCEPTION || !may_run_singly(c))
        return error;
    self->failed_op = c->op;
    if (op_writes(c->op, c->given) || op_draws(c->op, c->given) ||
        bl_failed(batch_one_example(c, 0)))
        return error;
    TRY(batch_split_by(self, NULL, c->op->stem));
    return batch_after_split(self, c->op, c->given);
}

/* The rest of a run that is given up -------------------------------------------------------------
 */

static bl_value keep_first_example(batch_level *self, bl_value tensor) {
    cell *wrapped = cell_at(&self->base, tensor);
    if (!wrapped || !wrapped->batched)
        return BL_NONE;
    level_switch(self->base.parent);
    bl_value first = bl_select_int(wrapped->inner, 0, 0);
    level_switch(&self->base);
    TRY(first);
    value_release(wrapped->inner);
    wrapped->inner = value_retain(first);
    wrapped->batched = false;
    return rewrap(tensor, wrapped);
}

bl_value batch_after_split(batch_level *self, const op_record *op, const bl_value *args) {
    TRY(leave_run(self));
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        TRY(keep_first_example(self, walk.tensor));
    return op_is_composite(op) ? call_composite(op, args) : batch_shared(self, op, args);
}
