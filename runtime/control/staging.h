/* Turns the user's control flow into loops (loop.h), where a recording keeps them as nodes.
 *
 * After any failure here, the recording starts again with all of it unrolled. So an error is always
 * the one that the plain statement gives. */
#ifndef CONTROL_STAGING_H
#define CONTROL_STAGING_H

#include "value/value.h"

bool keeps_loops(void);

/* `steps` is an integer or a tensor. */
bool keeps_scan(int64_t length, bl_value steps);

/* Fails, now or in a replay, where `is_outside` holds. */
bl_value stage_check(bl_value is_outside, const char *name);

/* Gives, in a tuple of one, `f()` where the mask holds, and elsewhere the item of `otherwise`, or
 * zeros if that is none. */
bl_value stage_branch(bl_value mask, bl_value f, bl_value otherwise);

/* `step` takes the carry, and it and the result give (carry, mask). */
bl_value stage_while(bl_value step, bl_value carry, bl_value mask, int64_t most);

typedef struct scan_extent {
    bl_value xs, steps;
    int64_t length;
    bool reverse;
} scan_extent;

/* `step` takes (carry, x) and gives (carry, y). Gives (carry, ys). */
bl_value stage_scan(bl_value step, bl_value carry, const scan_extent *extent);

#endif
