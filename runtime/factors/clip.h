/* What the files of clipped_grad and grad_norms share. */
#ifndef FACTORS_CLIP_H
#define FACTORS_CLIP_H

#include "factors/recipe.h"

typedef struct clip_settings {
    bl_value name, loss, max_norm; /* which is none for grad_norms */
    bl_value chunk_size, randomness, axis_name, float32_sum, record_each_call;
} clip_settings;

/* A way to run chunks. The functions take (params, a chunk's arguments...) and give a
 * chunk_result. */
typedef struct clip_way {
    bl_value recipe;  /* none where the loss itself is called */
    bl_value careful; /* copes with outliers, and best where it can look at the examples */
    /* None, or compiled: the same, and one that is right only if there is no outlier. */
    bl_value planned, quick;
} clip_way;

typedef struct batch {
    bl_value settings;
    bl_value args, params; /* `params` is flat */
    int64_t size;
} batch;

/* For some examples: the flat tuple of their sums, in at least the summing dtype, and their norms.
 */
typedef struct clipped {
    bl_value sums, norms;
} clipped;

/* chunks.c */
bl_value mapped_after_first(bl_value args);
bl_value way_with(bl_value settings, bl_value recipe_or_none);
bl_value sum_chunks(const batch *b, bl_value way); /* gives a `clipped` */

/* Adds two tuples of sums, either of which may be none. It may write to the first. */
bl_value added(bl_value sums, bl_value more);

/* ways.c: the same as sum_chunks, each example by a way that suits it. */
bl_value sum_batch(const batch *b, bl_value cache);

#endif
