/* A sample as a function of one number t, which moves its sources along a direction. */
#ifndef COVERAGE_TRACKERS_BATCHING_CURVE_H
#define COVERAGE_TRACKERS_BATCHING_CURVE_H

#include "coverage/trackers/checks.h"

enum { MAX_RESULTS = 64 };

typedef struct curve {
    const sample *sample;
    size_t count;
    bl_value sources[EXAMPLES], directions[EXAMPLES]; /* a tuple for each example */
    uint64_t varied;  /* a bit for each source that has a derivative */
    uint64_t tracked; /* and for each resulting tensor */
    uint64_t mapped;
} curve;

bool is_continuous(bl_value tensor);

/* Draws the sources and directions of c->sample. Returns the first example's results. */
bl_value curve_draw(curve *c, uint64_t *constant);

/* Sets c->varied and c->tracked. Returns none or an error. */
bl_value curve_find_dependence(curve *c, uint64_t constant);

/* The tracked results at (t, sources, directions), as a tuple of real tensors. With `single`, the
 * op runs in single precision. */
bl_value curve_results(const curve *c, bl_value args, bool single);

/* The derivative of a function by its first argument, a 0-dim float64 tensor. */
bl_value derivative_in(derivative_mode mode, bl_value f);

/* Checks the modes whose verdict is a pass at special points, for verdicts[SPECIAL_POINTS]. */
void check_special_points(const curve *c, verdict *verdicts);

#endif
