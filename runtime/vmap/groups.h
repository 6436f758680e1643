/* Runs a function on a batch: in one piece if its examples agree, or else in groups that do. */
#ifndef VMAP_GROUPS_H
#define VMAP_GROUPS_H

#include "dispatch/deferred.h"
#include "vmap/batch_level.h"

typedef struct batch_job {
    bl_value f, args, in_dims, out_dims; /* what is mapped has the batch as dim 0, or is ragged */
    int64_t size;
    bl_randomness randomness;
    bl_fallback fallback;
    bl_value axis;   /* see vmap/axis.h */
    bl_value *marks; /* see batch_level */
    atomic_bool *has_warned;
    deferred_products *products; /* NULL, or the list for its groups */
} batch_job;

/* Gives the results with the batch as dim 0, or ragged. Those with none in out_dims are as they
 * are. */
bl_value run_in_groups(const batch_job *job);

/* What follows is shared by the files that do this ----------------------------------------------
 */

typedef struct group {
    const int64_t *members; /* positions in the batch, ascending */
    int64_t count;          /* 0 where there is no group */
    /* For a recording, which must compute who belongs: none, or a retained tensor of the members,
     * padded with repeats so that one plan serves groups of about this size. */
    bl_value index;
    bl_value draws; /* none, or retained: see draw_log.given */
    bl_value
        result;     /* retained, once the group has run: as run_in_groups gives it, or a single's */
    bool is_single; /* whether it runs on its example's own tensors, and not under wrappers */
} group;

/* How many examples the group runs on, repeats included. */
int64_t group_size(const group *g);

/* A tensor of `count` integers, on the device of `like`. */
bl_value index_tensor(const int64_t *numbers, int64_t count, bl_value like);

/* attempt.c: one run of the function on one group. */
typedef struct attempt {
    bl_value args; /* the group's */
    journal record;
    batch_split split; /* set if the run was given up */
    draw_log draws;
    size_t op_count;
} attempt;

/* `g` is NULL for the whole batch. Fills in the zeroed `*run`, which attempt_free releases. Gives
 * the result, or none for a run that was given up and whose writes have been undone, or an error.
 */
bl_value attempt_run(const batch_job *job, const group *g, attempt *run);
void attempt_free(attempt *run);

/* writes.c: what the groups that have run wrote outside themselves. */
typedef struct shared_writes {
    bool is_known;
    journal_entry *entries; /* with the final contents in place of backups */
    size_t count;
} shared_writes;

/* Whether the run wrote to its copy of an argument that shares memory with another. */
bool wrote_to_alias(const batch_job *job, const attempt *run);

/* After a group has run: copies what it wrote to its arguments back to the batch, and undoes what
 * it wrote to shared tensors, which every group must do alike. After the last: makes those writes.
 */
bl_value settle_writes(const batch_job *job, const group *g, const attempt *run,
                       shared_writes *shared);
bl_value commit_writes(const shared_writes *shared);
void shared_writes_free(shared_writes *shared);

/* merge.c: the results of `groups`, which has an entry for each example, in the batch's order. */
bl_value merge_results(const batch_job *job, const group *groups);

#endif
