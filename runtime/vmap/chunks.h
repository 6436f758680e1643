/* Taking a batch a chunk at a time. */
#ifndef VMAP_CHUNKS_H
#define VMAP_CHUNKS_H

#include "value/value.h"

typedef struct chunking {
    bl_value args, in_dims; /* what is mapped has the batch as dim 0 */
    int64_t size;
    int64_t most; /* examples in a chunk; a step may change it for those that follow */
    bool even;    /* the chunks differ by at most one example; otherwise only the last is short */
    /* Takes the chunk's arguments and what the last call gave, at first none. */
    bl_value (*step)(struct chunking *job, bl_value args, bl_value so_far);
    void *context;
    /* The rest is run_chunks's: the chunk at hand, and whether it is the last. */
    int64_t start, length;
    bool is_last;
} chunking;

/* Gives what the last step gave. Each step's other values are freed before the next. */
bl_value run_chunks(chunking job);

#endif
