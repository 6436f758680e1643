/* The level of a vmap, and the steps by which it runs an op. */
#ifndef VMAP_BATCH_LEVEL_H
#define VMAP_BATCH_LEVEL_H

#include "dispatch/dispatch.h"
#include "vmap/batching.h"

typedef struct batch_level {
    level base;
    int64_t size;
    bl_randomness randomness;
    bl_fallback fallback;
    /* If set, a retained tuple that gains a mark (random.h) before each draw. */
    bl_value *marks;
    bl_value axis; /* borrowed: see vmap/axis.h */
} batch_level;

/* Opens a level, to be closed with level_close. Returns none or an error. */
bl_value batch_open(int64_t size, bl_randomness randomness, bl_fallback fallback,
                    batch_level **opened);

/* `any` as a vmap's level, or NULL if it is of another type. */
batch_level *as_batch(level *any);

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
