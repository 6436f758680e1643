#include "graph/sharing.h"

#include "dispatch/level.h"

struct memory_entry {
    const void *memory;
    size_t number; /* from 1 */
};

memory_set memory_set_new(size_t most_values) {
    size_t room = 2 * most_values + 1;
    return (memory_set){scratch(room, sizeof(struct memory_entry)), room};
}

size_t memory_set_add(memory_set *set, bl_value value) {
    const void *memory = set->entries ? memory_identity(value) : NULL;
    set->count++;
    for (size_t hash = (uintptr_t)memory * 0x9e3779b97f4a7c15U >> 32; memory; hash++) {
        struct memory_entry *entry = &set->entries[hash % set->room];
        if (entry->memory == memory)
            return entry->number;
        if (!entry->memory) {
            *entry = (struct memory_entry){memory, set->count};
            break;
        }
    }
    return 0;
}
