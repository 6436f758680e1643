/* Reading a transform's options. */
#ifndef DISPATCH_OPTIONS_H
#define DISPATCH_OPTIONS_H

#include "value/value.h"

#include <batchlift/transforms.h>

/* Checks that `f` is a function, and copies the caller's options, which may be NULL or from another
 * release, to the `size` bytes at `options`. Returns none or an error. */
bl_value read_options(const char *transform, bl_value f, const void *given, void *options,
                      size_t size);

/* Returns none or an error. */
bl_value check_batching_options(const char *transform, int64_t chunk_size,
                                bl_randomness randomness);
bl_value check_memory_budget(const char *transform, int64_t chunk_size, int64_t memory_budget);

#endif
