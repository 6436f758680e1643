#include "vmap/chunks.h"

#include "value/tree.h"

#include <batchlift/ops.h>

typedef struct progress {
    chunking job;
    int64_t chunks_left;
} progress;

static bl_value take_chunk(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)path;
    const chunking *job = context;
    return is_none(entry) || is_none(leaf) ? leaf : bl_narrow(leaf, 0, job->start, job->length);
}

static bl_value next_chunk(void *context, bl_value so_far) {
    progress *run = context;
    chunking *job = &run->job;
    job->start += job->length;
    int64_t left = job->size - job->start;
    job->is_last = run->chunks_left == 1;
    job->length = job->even ? (left - 1) / run->chunks_left + 1 : job->is_last ? left : job->most;
    run->chunks_left--;
    bl_value args = job->length == job->size
                        ? job->args
                        : tree_map_prefix(job->args, job->in_dims, "in_dims", take_chunk, job);
    return bl_failed(args) ? args : job->step(job, args, so_far);
}

bl_value run_chunks(chunking job) {
    progress run = {job, (job.size - 1) / job.most + 1};
    return iterate(next_chunk, &run, &run.job.is_last, BL_NONE);
}
