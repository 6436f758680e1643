#include "dispatch/allocations.h"

#include <stdatomic.h>

enum { RING_SIZE = 65536 };

static const void *_Atomic ring[RING_SIZE];
static atomic_size_t noted, watches;
static _Thread_local size_t own_watches;

size_t allocations_watch(void) {
    own_watches++;
    watches++;
    return noted;
}

void allocations_unwatch(void) {
    own_watches--;
    watches--;
}

void note_allocation(const void *buffer) {
    if (atomic_load_explicit(&watches, memory_order_relaxed) > 0 && own_watches == 0 && buffer)
        ring[noted++ % RING_SIZE] = buffer;
}

bool allocated_elsewhere(size_t mark, const void *buffer) {
    size_t end = noted;
    for (size_t i = end - mark > RING_SIZE ? end - RING_SIZE : mark; i < end; i++)
        if (ring[i % RING_SIZE] == buffer)
            return true;
    return false;
}
