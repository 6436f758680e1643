/* The level of a vmap, and the steps by which it runs an op. */
#ifndef VMAP_BATCH_LEVEL_H
#define VMAP_BATCH_LEVEL_H

#include "dispatch/dispatch.h"
#include "dispatch/journal.h"
#include "vmap/batching.h"
#include "vmap/draws.h"
#include "vmap/split.h"

typedef struct batch_level {
    level base;
    int64_t size;
    bl_randomness randomness;
    bl_fallback fallback;
    /* If set, a retained tuple that gains a mark (random.h) before each draw. */
    bl_value *marks;
    bl_value axis;  /* borrowed: see vmap/axis.h */
    bool is_single; /* see single.c */
    batch_split split;
    draw_log draws;
    size_t op_count;
    const op_record *failed_op; /* one that failed, maybe on some examples only */
} batch_level;

/* These open a level, to be filled in and then closed with level_close. They return none or an
 * error. */
bl_value batch_open(batch_level **opened);
bl_value single_open(batch_level **opened);

/* `any` as the level of a vmap that has wrappers, that has a single example, or either; else NULL.
 */
batch_level *as_batch(level *any);
batch_level *as_single(level *any);
batch_level *as_vmap(level *any);

/* Notes that the function of a single example made this tensor, and gives it. */
bl_value single_adopt(batch_level *batch, bl_value tensor);

/* Comes before an op that draws and is no composite. Returns none or an error. */
bl_value batch_permit_draw(batch_level *self, const op_record *op, const bl_value *args);

/* Tell the thread's observer, if any, that a run which began at the first's time was split. */
double batch_report_time(void);
void batch_report_split(bl_value read, size_t group_count, double started);

/* A tree like `values`, with 0 for each tensor that is mapped at this level and none for all else.
 */
bl_value batch_in_dims(batch_level *self, bl_value values);

/* Sets c->args and c->mapped from c->given. Returns none or an error. */
bl_value batch_read_arguments(batch_call *c);

/* The steps. Each is entered at the vmap's level, and gives results at that level. */
bl_value batch_by_rule(batch_call *c);
bl_value batch_by_base(batch_call *c);
bl_value batch_by_loop(batch_call *c);
bl_value batch_of_nothing(batch_call *c);

/* The loop whatever the fallback, for comparing a rule with it. Views come as copies. */
bl_value batch_each_example(batch_call *c);

/* What the op gives one level down, on one example. */
bl_value batch_one_example(const batch_call *c, int64_t index);

/* Runs an op that has no mapped argument, once for all examples. */
bl_value batch_shared(batch_level *self, const op_record *op, const bl_value *args);

/* Wraps a new tensor that is, so far, the same for all examples. */
bl_value wrap_local(batch_level *self, bl_value inner);

/* Gives each example its own copy of a tensor made inside the function, or of each in a list, so
 * that per-example data can be written to it. For any other tensor, it is an error that names the
 * argument `name`. */
bl_value batch_separate(batch_level *self, bl_value tensor, const char *name);

/* Does that for all of a call's written arguments. */
bl_value batch_separate_written(batch_call *c);

#endif
