/* The StableHLO and CHLO ops, each with the Batchlift expression that has its meaning. */
#ifndef COVERAGE_TRACKERS_DERIVATIVES_HLO_OPS_H
#define COVERAGE_TRACKERS_DERIVATIVES_HLO_OPS_H

#include "value/value.h"

/* The name of the vmap that the expressions run under. */
#define HLO_AXIS "i"

enum { HLO_MAX_OPERANDS = 5 };

typedef struct hlo_op {
    /* An entry without a name heads the ops after it: a dialect, and a group in it or NULL. */
    const char *name, *dialect, *group;

    /* The operands x, y, z, u and v: for each a letter and its sizes, as in "r2,3 p3".
     *   r real          p positive       g greater than 1     f a fraction, between -1 and 1
     *   c complex       b bool           i integer            n integer from 0 to 3
     *   s a symmetric positive definite matrix
     *   = a list of these very integers, which all examples share */
    const char *operands;
    const char *expression; /* the source text of `run` */
    bl_callback run;
    bl_callback on_batch; /* for a collective: what it gives on the stacked operands */

    const char *note;          /* where the expression is narrower than the op, or differs */
    const char *no_derivative; /* why it deliberately has none */
    bool rounds;               /* it is linear, but rounds to about single precision */
} hlo_op;

extern const hlo_op hlo_ops[];
extern const size_t hlo_op_count;

/* NULL if there is none. */
const hlo_op *hlo_op_named(const char *dialect, const char *name);

#endif
