/* The library's heap memory.
 *
 * Each failure is noted in the innermost scope. So a result that was worked out from what a failed
 * call gave, such as a size of 0 or two shapes that did not match, never leaves that scope. */
#include "value/slot.h"

#include <stdlib.h>
#include <string.h>

_Thread_local size_t memory_countdown;

static bool must_fail(size_t count, size_t size) {
    return memory_failure_due() || (size && count > PTRDIFF_MAX / size);
}

size_t memory_fail_at(size_t nth) {
    size_t left = memory_countdown;
    memory_countdown = nth;
    return left;
}

static void *noted(void *memory) {
    if (!memory)
        note_failure(OUT_OF_MEMORY);
    return memory;
}

void *memory_new(size_t count, size_t size) {
    return noted(must_fail(count, size) ? NULL : calloc(count ? count : 1, size ? size : 1));
}

void *memory_resize(void *memory, size_t count, size_t size) {
    return noted(must_fail(count, size) ? NULL : realloc(memory, count && size ? count * size : 1));
}

void memory_free(void *memory) {
    free(memory);
}

bool grow_array(void *array_pointer, size_t count, size_t item_size) {
    enum { FIRST_ROOM = 8 };
    if (count > 0 && (count < FIRST_ROOM || (count & (count - 1))))
        return true;
    void *array;
    memcpy((void *)&array, array_pointer, sizeof array);
    array = memory_resize(array, count ? 2 * count : FIRST_ROOM, item_size);
    if (array)
        memcpy(array_pointer, (void *)&array, sizeof array);
    return array != NULL;
}

void *scratch(size_t count, size_t size) {
    void *memory = memory_new(count, size);
    return memory && !bl_failed(object_new(memory, memory_free)) ? memory : NULL;
}
