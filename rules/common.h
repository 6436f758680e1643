/* Checks and index arithmetic that rules of all kinds use. */
#ifndef RULES_COMMON_H
#define RULES_COMMON_H

#include "value/tensor.h"

/* Fails unless all of `condition` is true. On a GPU it waits for the answer. */
bl_value require_all(bl_value condition, const char *message);

/* The same for a condition on a number that the rule took from the elements at hand, such as a
 * result's size. Other elements need another recording. */
bl_value require_as_recorded(bl_value condition, const char *message);

/* Fails unless all of `index` lies in 0..size-1. `what` names one index. */
bl_value require_in_range(bl_value index, int64_t size, const char *what);

/* A replay must not wait for a GPU to check an index that the loop leaves to the op's kernel. When
 * this is true, a rule hands a bad index to a kernel that refuses it, as the loop does. */
bool leaves_check_to_kernel(bl_value index);

/* Negative indices counted from the end. One that is out of range stays so. */
bl_value wrap_indices(bl_value index, int64_t size);

/* 0, step, 2 * step, ...: `count` int64 values on the device of `like`. */
bl_value multiples(int64_t count, int64_t step, bl_value like);

/* For each of `count` positions, the segment that holds it. `offsets` has their ascending starts
 * along its last dim. */
bl_value segments_of(bl_value offsets, int64_t count);

#endif
