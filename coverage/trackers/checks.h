/* The checks behind the batching tracker. Each runs all of an op's samples. */
#ifndef COVERAGE_TRACKERS_CHECKS_H
#define COVERAGE_TRACKERS_CHECKS_H

#include "coverage/trackers/samples.h"

#include "vmap/batching.h"

enum { EXAMPLES = 3, CAUSE_SIZE = 400 };

/* From best to worst: an op's outcome is the worst of those of its samples. */
typedef enum outcome {
    OUTCOME_UNTRIED,     /* no sample applies */
    OUTCOME_UNAVAILABLE, /* libtorch cannot run the op; or, for derivatives, gives it none */
    OUTCOME_PASSED,
    OUTCOME_LOOPED,  /* right, but through the loop fallback */
    OUTCOME_ERROR,   /* an error where the plain op works */
    OUTCOME_DIFFERS, /* a derivative that is not the finite difference, with or without vmap */
    OUTCOME_BAD_SAMPLE,
    OUTCOME_WRONG
} outcome;

typedef struct verdict {
    outcome outcome;
    char cause[CAUSE_SIZE];
} verdict;

/* Keeps the first of the worst outcomes, with "<where>: <the first line of cause>". */
void verdict_add(verdict *v, outcome found, const char *where, const char *cause);

/* Calls vmap(f) on `args` with the loop fallback allowed. `*looped` is the first op that took it,
 * and is left alone if none did. */
bl_value vmap_watched(bl_value f, bl_value in_dims, bl_randomness randomness, bl_value args,
                      const op_record **looped);

/* Adds a pass, or if `looped` is not NULL, that it ran in the loop. */
void verdict_add_pass(verdict *v, const char *where, const op_record *looped);

/* Compares vmap of the op with the loop. */
void check_op_batching(const op_record *op, verdict *v);

/* A mode's name gives the outer derivative first. */
typedef enum derivative_mode {
    MODE_FORWARD,
    MODE_REVERSE,
    MODE_FORWARD_FORWARD,
    MODE_FORWARD_REVERSE,
    MODE_REVERSE_FORWARD,
    MODE_REVERSE_REVERSE,
    MODES,
    FIRST_ORDER_MODES = MODE_FORWARD_FORWARD,
    SPECIAL_POINTS = MODES /* where the verdict on them all at special points goes */
} derivative_mode;

/* The modes' names, and then that of SPECIAL_POINTS. */
extern const char *const mode_keys[MODES + 1];

/* Compares the first `count` modes, under vmap, with finite differences; a verdict for each.
 * With `special`, all the modes are also checked at special points, for one more verdict. */
void check_op_derivatives(const op_record *op, int count, bool special, verdict *verdicts);

#endif
