#include "dispatch/options.h"

#include <inttypes.h>
#include <string.h>

enum { LARGEST_OPTIONS = 4096 };

bl_value read_options(const char *transform, bl_value f, const void *given, void *options,
                      size_t size) {
    TRY(f);
    if (bl_kind_of(f) != BL_KIND_FUNCTION)
        return fail("%s takes a function, not %s", transform, describe(f));
    memset(options, 0, size);
    if (!given)
        return BL_NONE;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof(size_t) || given_size > LARGEST_OPTIONS)
        return fail("%s: the options' `size` is %zu; set it to the size of the struct", transform,
                    given_size);
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return fail("%s: an option is set that this release does not have", transform);
    memcpy(options, given, given_size < size ? given_size : size);
    return BL_NONE;
}

bl_value check_batching_options(const char *transform, int64_t chunk_size,
                                bl_randomness randomness) {
    if (chunk_size < 0)
        return fail("%s: chunk_size must be positive, not %" PRId64, transform, chunk_size);
    if (randomness > BL_RANDOMNESS_DIFFERENT)
        return fail("%s: %d is not a bl_randomness", transform, (int)randomness);
    return BL_NONE;
}

bl_value check_memory_budget(const char *transform, int64_t chunk_size, int64_t memory_budget) {
    if (memory_budget < 0)
        return fail("%s: memory_budget must be positive, not %" PRId64, transform, memory_budget);
    if (memory_budget && chunk_size)
        return fail("%s takes a chunk_size or a memory_budget, not both", transform);
    return BL_NONE;
}
