/* Helpers for rules whose indices or masks differ between examples. */
#ifndef RULES_BATCHING_INDICES_H
#define RULES_BATCHING_INDICES_H

#include "geometry.h"

/* multiples() for the examples, as [B, 1, ...] with `rank` ones. */
bl_value example_starts(const batch_call *c, int64_t step, int64_t rank, bl_value like);

/* [B, ...] -> [B, count, rank]: the coordinates of each example's nonzero elements. Fails unless
 * all examples have equally many. */
bl_value nonzero_of_each(const batch_call *c, bl_value x);

#endif
