/* Which of many tensors share memory, in linear time. */
#ifndef GRAPH_SHARING_H
#define GRAPH_SHARING_H

#include "value/value.h"

/* A set of tensors' memories. It lasts until the scope closes. */
typedef struct memory_set {
    struct memory_entry *entries; /* NULL if memory ran out, which the scope has noted */
    size_t room, count;
} memory_set;

memory_set memory_set_new(size_t most_values);

/* Adds a value. Gives 1 + the position, among those added, of the first that has its memory, if
 * that is an earlier one; else 0. */
size_t memory_set_add(memory_set *set, bl_value value);

#endif
