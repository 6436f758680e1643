#include "vmap/chunked.h"

#include "dispatch/meter.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/chunks.h"

#include <batchlift/ops.h>

/* Under a budget, a chunk has at most this many times the examples of the last. A small chunk's
 * tensors may lie otherwise than a large one's, so what it measures holds only so far. */
enum { LARGEST_GROWTH = 16 };

typedef struct chunked_call {
    const batch_job *whole;
    int64_t memory_budget;
    int64_t last_length, last_peak; /* of the chunk before */
    bl_value marks;                 /* where the random generators stood before the first chunk */
} chunked_call;

/* Part of a chunk's memory is there whatever its length, and two chunks tell how much. */
static int64_t length_within_budget(const chunked_call *call, int64_t length, int64_t peak) {
    double each = (double)peak / (double)length;
    if (length > call->last_length && peak > call->last_peak && call->last_length > 0)
        each = (double)(peak - call->last_peak) / (double)(length - call->last_length);
    double most = (double)length + (double)(call->memory_budget - peak) / (each + 1e-9);
    if (most > (double)(LARGEST_GROWTH * length))
        return LARGEST_GROWTH * length;
    return most < 1 ? 1 : (int64_t)most;
}

static bl_value run_chunk(chunking *chunks, bl_value args) {
    chunked_call *call = chunks->context;
    batch_job job = *call->whole;
    job.args = args;
    job.size = chunks->length;
    job.marks = job.randomness == BL_RANDOMNESS_SAME ? &call->marks : NULL;
    TRY(random_rewind_all(call->marks));
    if (!call->memory_budget)
        return run_in_groups(&job);
    meter usage;
    meter_begin(&usage);
    bl_value result = run_in_groups(&job);
    int64_t peak = meter_end(&usage);
    chunks->most = length_within_budget(call, job.size, peak);
    call->last_length = job.size;
    call->last_peak = peak;
    return result;
}

/* The examples of a tensor, of a ragged batch, or of each in a tuple of those. */
static bl_value list_examples(bl_value parts, bl_value *examples, size_t *count) {
    if (is_tensor(parts))
        TRY(parts = bl_unbind(parts, 0));
    else if (!is_ragged(parts)) {
        for (size_t i = 0; i < item_count(parts); i++)
            TRY(list_examples(items_of(parts)[i], examples, count));
        return BL_NONE;
    }
    for (size_t i = 0; i < item_count(parts); i++)
        examples[(*count)++] = items_of(parts)[i];
    return BL_NONE;
}

static bool fits(bl_value part, bl_value others) {
    bool same = is_tensor(part) && is_tensor(others) && bl_rank(part) == bl_rank(others);
    for (int64_t i = 1; same && i < bl_rank(part); i++)
        same = bl_size(part, i) == bl_size(others, i);
    return same;
}

static bl_value joined(const chunking *chunks, bl_value parts) {
    TRY(parts);
    bool are_alike = true;
    for (size_t i = 0; i < item_count(parts); i++)
        are_alike &= fits(items_of(parts)[i], items_of(parts)[0]);
    if (are_alike)
        return bl_cat(parts);
    size_t count = 0;
    bl_value *examples = scratch((size_t)chunks->size, sizeof *examples);
    TRY(examples ? list_examples(parts, examples, &count) : OUT_OF_MEMORY);
    return ragged_new(count, examples);
}

/* Adds a chunk's part of one result to what has been gathered: the whole result, written as the
 * chunks come so that it is never held twice, or else the tuple of the parts. That is for parts
 * that differ in shape or dtype, and is cheaper to differentiate. */
static bl_value gather(const chunking *chunks, bl_value gathered, bl_value part) {
    if (!is_tensor(part) && !is_ragged(part))
        return fail_kind(part, "vmap: a result of each chunk", "a tensor");
    if (chunks->start == 0) {
        if (level_current() || is_ragged(part) || requires_grad_anywhere(part))
            return BL_TUPLE(part);
        dims sizes = sizes_of(part);
        sizes.at[0] = chunks->size;
        TRY(gathered = bl_new_empty(part, dims_value(&sizes)));
    }
    if (is_tuple(gathered))
        return tuple_append(gathered, part);
    if (!fits(part, gathered) || dtype_code(gathered) != dtype_code(part))
        return BL_TUPLE(bl_narrow(gathered, 0, 0, chunks->start), part);
    TRY(bl_copy_(bl_narrow(gathered, 0, chunks->start, chunks->length), part));
    return gathered;
}

typedef struct gathering {
    bl_value like;   /* the result's structure, with its out_dims for leaves */
    bl_value leaves; /* flat: what has been gathered of each result */
} gathering;

static bl_value out_dim_of(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(leaf) ? BL_NONE : entry;
}

static bl_value add_chunk(chunking *chunks, bl_value args, bl_value so_far) {
    const chunked_call *call = chunks->context;
    bl_value result = run_chunk(chunks, args);
    if (bl_failed(result) || chunks->length == chunks->size)
        return result;
    gathering before = UNPACK(gathering, so_far);
    if (is_none(so_far))
        before.like = map_examples(result, call->whole->out_dims, "", out_dim_of, NULL);
    bl_value out_dims = bl_tree_leaves(before.like);
    bl_value parts = examples_like(before.like, result, "vmap: a chunk's result");
    TRY(out_dims);
    TRY(parts);
    bl_value *after = scratch(item_count(parts), sizeof *after);
    if (!after)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(parts); i++) {
        after[i] = items_of(is_none(so_far) ? parts : before.leaves)[i];
        if (is_none(items_of(out_dims)[i]))
            continue;
        TRY(after[i] = gather(chunks, after[i], items_of(parts)[i]));
        if (is_tuple(after[i]) && chunks->is_last)
            after[i] = joined(chunks, after[i]);
    }
    bl_value leaves = bl_tuple(item_count(parts), after);
    return chunks->is_last ? tree_unflatten(before.like, leaves)
                           : PACK(gathering, before.like, leaves);
}

bl_value run_in_chunks(const batch_job *job, int64_t chunk_size, int64_t memory_budget) {
    int64_t most = memory_budget ? 1 : chunk_size;
    if (most == 0 || most >= job->size)
        return run_in_groups(job);
    chunked_call call = {job, memory_budget, .marks = BL_NONE};
    bl_value result = run_chunks(
        (chunking){job->args, job->in_dims, job->size, most, .step = add_chunk, .context = &call});
    value_release(call.marks);
    return result;
}
