/* A value for each of the signatures that were used last. Any thread may use a cache. */
#ifndef COMPILE_CACHE_H
#define COMPILE_CACHE_H

#include "graph/signature.h"

/* An object that owns an empty cache for up to `limit` values. */
bl_value cache_new(size_t limit);

/* The value for `key`, or none. */
bl_value cache_find(bl_value cache, const signature *key);

/* Sets that value, if there is memory for it. The one unused for longest may have to go. */
void cache_add(bl_value cache, const signature *key, bl_value value);

void cache_clear(bl_value cache);

#endif
