#include "vmap/chunks.h"

#include "dispatch/host.h"
#include "value/tree.h"

#include <batchlift/ops.h>

static bl_value take_chunk(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)path;
    const chunking *job = context;
    if (is_none(entry) || is_none(leaf))
        return leaf;
    return is_ragged(leaf) ? ragged_new((size_t)job->length, items_of(leaf) + job->start)
                           : bl_narrow(leaf, 0, job->start, job->length);
}

static bl_value next_chunk(void *context, bl_value so_far) {
    chunking *job = context;
    TRY(check_interrupt());
    job->start += job->length;
    int64_t left = job->size - job->start, chunks_left = (left - 1) / job->most + 1;
    job->is_last = chunks_left == 1;
    job->length = job->even ? (left - 1) / chunks_left + 1 : job->is_last ? left : job->most;
    bl_value args = job->length == job->size
                        ? job->args
                        : map_examples(job->args, job->in_dims, "in_dims", take_chunk, job);
    return bl_failed(args) ? args : job->step(job, args, so_far);
}

bl_value run_chunks(chunking job) {
    return iterate(next_chunk, &job, &job.is_last, BL_NONE);
}
