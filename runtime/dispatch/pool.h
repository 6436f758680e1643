/* The pool of large CPU buffers. A fresh buffer costs a page fault for every 4 KiB, which for
 * per-example gradients takes longer than computing them. */
#ifndef DISPATCH_POOL_H
#define DISPATCH_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Between these, which nest, this thread's large allocations come from the pool. */
void pool_begin(void);
void pool_end(void);

/* The allocator hooks: NULL and false leave a buffer to libtorch. */
void *pool_allocate(size_t bytes);
bool pool_free(void *buffer);

#endif
