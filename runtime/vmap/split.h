/* How a vmap finds that its examples disagree, and gives up the run so that groups.c can split
 * them.
 *
 * A host with exceptions leaves the function by one. C code would take an error for a number, and
 * might loop on it for ever. So there the run goes on to its end as the first example alone.
 */
#ifndef VMAP_SPLIT_H
#define VMAP_SPLIT_H

#include "vmap/batching.h"

typedef struct batch_split {
    bl_value read; /* none, or once the run is given up, a retained string: what was read */
    /* Examples with equal keys go together. NULL puts each on its own. */
    int64_t *keys;
    /* For a recording: none, or the retained tensor that holds the keys, one level down. */
    bl_value key_tensor;
    bool unwinds; /* whether the ops that follow fail */
} batch_split;

/* Gives the run up, and takes over `keys`. Returns the error to leave by, or none to go on. */
bl_value batch_split_by(struct batch_level *self, int64_t *keys, const char *read);

/* A key that is equal for trees whose tensors have equal shapes and dtypes, and whose other leaves
 * are equal. */
int64_t outline_key(bl_value tree);

/* The `agree` of a vmap's level. */
bl_value batch_level_agree(level *base, bl_value all, const char *read);

/* An op has failed on the batch, as it may not on each example. Gives `error`, or else splits. */
bl_value batch_after_failure(batch_call *c, bl_value error);

/* Gives the run up so that each example has one of its own, or gives `refusal` if the fallback
 * forbids that. */
bl_value batch_take_singly(level *base, const char *reason, bl_value refusal);

/* Runs an op at a level whose run is given up. */
bl_value batch_after_split(struct batch_level *self, const op_record *op, const bl_value *args);

void batch_split_free(batch_split *split);

#endif
