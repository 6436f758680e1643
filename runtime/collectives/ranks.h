/* The processes of a running bl_apply_across, and the exchanges between them.
 *
 * Every exchange starts with all ranks saying what they are about to do. So when one has failed or
 * gone another way, all learn of it at the same point, and none exchanges anything after that.
 */
#ifndef COLLECTIVES_RANKS_H
#define COLLECTIVES_RANKS_H

#include "value/value.h"

#include <batchlift/collectives.h>

typedef struct rank_group {
    bl_transport transport;
    const char *axis;
    bl_value failure; /* retained; none until an exchange has failed */
    struct announcement *heard;
    size_t *sizes;
} rank_group;

/* This thread's group, or NULL. ranks_switch returns the previous one, for switching back. */
rank_group *ranks_current(void);
rank_group *ranks_switch(rank_group *group);

/* The tuple of every rank's `count`. */
bl_value ranks_counts(int64_t count);

/* For plain tensors: all ranks' joined along dim 0, whose sizes are the tuple `counts`; their sum.
 */
bl_value ranks_join(bl_value tensor, bl_value counts);
bl_value ranks_add(bl_value tensor);

#endif
