/* A while_loop whose step is one lane program runs tile by tile. Each tile stays in the cache, and
 * stops when its own examples have finished. */
#ifndef COMPILE_LANES_REPEAT_H
#define COMPILE_LANES_REPEAT_H

#include "value/value.h"

/* `step` gives new contiguous tensors in place of the first leaves of `args`, the *state*. The
 * first is a mask with an element for each example. It must keep the examples apart, and leave
 * those alone whose mask is false. Gives an object, which `cache` keeps, or none if it is no such
 * program.
 */
bl_value repeater_for(bl_value cache, bl_value step, bl_value args);

/* Overwrites the state with that after `*count` steps, or fewer, which it then leaves in `*count`.
 * Gives whether any example has yet to finish. */
bl_value repeater_run(bl_value repeater, bl_value args, int64_t *count);

#endif
