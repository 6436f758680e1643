/* Norms of gradients, and the weights that clip them.
 *
 * A weight must bound what its example adds to the sum as that is computed, whatever the example
 * holds. So beside a norm we measure how far it can be off, and how much its factors cancel. An
 * example for which neither matters is *ordinary*. The weight of any other, an *outlier*, is safe,
 * but may be smaller than it need be; outliers.h can do better. docs/clipping.md has the bound.
 */
#ifndef FACTORS_NORMS_H
#define FACTORS_NORMS_H

#include "factors/pieces.h"

/* The 2-norm of all elements, with a rounding error that barely grows with their number. */
bl_value norm_of(bl_value x);

typedef struct measures {
    bl_value norm;
    bl_value slack;       /* the most by which underflow can have lowered it */
    bl_value uncancelled; /* what it would be if no terms cancelled; none if none can */
} measures;

/* One example's measures, packed, from its tuple of pieces. */
bl_value measure_pieces(bl_value pieces, bl_value params);

/* Each has an element for each example. */
typedef struct weighing {
    bl_value norms;    /* an outlier's may be too large */
    bl_value weights;  /* which mean nothing where `usable` is false */
    bl_value usable;   /* false for an example that must be left out of the sum */
    bl_value ordinary; /* which implies `usable` */
} weighing;

/* From a batch of measures. `max_norm` is a 0-dim tensor of their dtype, and may be infinite. */
weighing weigh(measures found, bl_value params, bl_value max_norm);

#endif
