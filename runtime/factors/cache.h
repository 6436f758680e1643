/* What is known about each kind of example, whatever the size of the batch. */
#ifndef FACTORS_CACHE_H
#define FACTORS_CACHE_H

#include "value/value.h"

/* An object that owns an empty cache, which any thread may use. */
bl_value cache_new(void);

/* The value for `args`, which are (params, a batch's arguments...), or none. */
bl_value cache_find(bl_value cache, bl_value args);

/* Sets that value, if there is memory for it. The entry unused for longest may have to go. */
void cache_add(bl_value cache, bl_value args, bl_value value);

/* The in_dims of such arguments. */
bl_value mapped_after_first(bl_value args);

/* Whether `tensor`, without its first `skipped` dims, has the shape, dtype and device of `like`. */
bool same_outline(bl_value tensor, int skipped, bl_value like);

#endif
