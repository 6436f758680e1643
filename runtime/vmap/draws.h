/* What each example drew under BL_RANDOMNESS_DIFFERENT before its batch was split.
 *
 * The split may follow from those draws. If a group drew anew until its examples agreed, the
 * likelier outcome would come up too often. So a group is handed its examples' draws again.
 */
#ifndef VMAP_DRAWS_H
#define VMAP_DRAWS_H

#include "dispatch/dispatch.h"

typedef struct draw_log {
    bool keeps;     /* whether this run's draws are kept */
    bool in_draw;   /* an op's inner draws belong to it */
    bl_value *kept; /* retained: a tree for each op, with the batch in front of its tensors */
    size_t count;
    bl_value given; /* borrowed: none, or a tuple of such trees for the first draws of this run */
} draw_log;

struct batch_level;

/* Runs an op that draws and is no composite: by `run`, or else from what was given. */
bl_value draw_logged(struct batch_level *self, const op_record *op, const bl_value *args,
                     bl_value (*run)(level *base, const op_record *op, const bl_value *args));

void draw_log_free(draw_log *log);

#endif
