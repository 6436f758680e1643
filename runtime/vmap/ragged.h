/* Batches whose examples differ in shape. */
#ifndef VMAP_RAGGED_H
#define VMAP_RAGGED_H

#include "value/value.h"

/* Whether there is one anywhere in the tree, or among the arguments that are mapped. */
bool has_ragged(bl_value tree);
bool maps_ragged(bl_value args, bl_value in_dims);

/* A key for each example, equal for those that can be stacked. In scratch memory, or NULL. */
const int64_t *keys_by_shape(bl_value args, bl_value in_dims, int64_t size);

#endif
