/* Which CPU buffers other threads allocate while one watches. That is how a recording knows a
 * tensor that was computed out of its sight from one that was there before. */
#ifndef DISPATCH_ALLOCATIONS_H
#define DISPATCH_ALLOCATIONS_H

#include <stdbool.h>
#include <stddef.h>

/* Gives the mark for allocated_elsewhere. Watches may nest. */
size_t allocations_watch(void);
void allocations_unwatch(void);

/* Whether `buffer` is among the last 65,536 that threads which do not watch got since `mark`. */
bool allocated_elsewhere(size_t mark, const void *buffer);

/* The hook that libtorch's allocator calls. */
void note_allocation(const void *buffer);

#endif
