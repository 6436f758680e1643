/* Takes examples of one shape in chunks, by one way. */
#ifndef FACTORS_CHUNKS_H
#define FACTORS_CHUNKS_H

#include "factors/statistic.h"

/* A way to run chunks. The functions take (operands, a chunk's arguments) and give a
 * chunk_result. */
typedef struct chunk_way {
    bl_value recipe;  /* or, where the loss itself is called, a string that says why */
    bl_value careful; /* copes with outliers, and best where it can look at the examples */
    /* None, or compiled: the same, and one that is right only if there is no outlier. */
    bl_value planned, quick;
} chunk_way;

/* Examples that have a way, and have not run. */
typedef struct deferred {
    bl_value way; /* none for an empty batch, whose `args` are then its by_products */
    bl_value args, in_dims, size, chunk_size;
} deferred;

bl_value way_with(bl_value asked, bl_value in_dims, bl_value recipe_or_reason);

/* NULL for a way without one. */
const recipe *recipe_of_way(bl_value way);

/* Gives a chunk_result. */
bl_value run_way(bl_value way, bl_value operands, bl_value args);

bl_value tally_chunks(const batch *b, bl_value way);

/* The tally of an empty batch. */
bl_value tally_nothing(const batch *b);

/* Whether a call may depend on a tensor's elements: not under a transform, and not where that means
 * waiting for a device. */
bool can_look_at(bl_value tensor);

#endif
