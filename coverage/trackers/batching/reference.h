/* First and second derivatives of a curve from its float64 values alone, with their errors. */
#ifndef COVERAGE_TRACKERS_BATCHING_REFERENCE_H
#define COVERAGE_TRACKERS_BATCHING_REFERENCE_H

#include "coverage/trackers/batching/curve.h"

/* Of the weighted sum of the curve's results. Index 0 is the first order, and 1 the second. An
 * error is large where the function has a kink at that order, and infinite where it has no value.
 */
typedef struct reference {
    double slope[2], error[2];
    double size[2]; /* the sum of the magnitudes of the slope's terms */
} reference;

/* The magnitudes of the elements that move. */
typedef struct extent {
    double least_nonzero, least, most;
} extent;

/* The tracked results as one float64 vector, at (t, sources, directions). */
bl_value curve_vector(const curve *c, bl_value args, bool single);

/* The weight of each element of that vector in the sum. */
double weight_at(size_t index);

/* The directions must have few binary digits, so that steps along them are exact. */
reference reference_at(const curve *c, bl_value sources, bl_value directions, extent moved);

#endif
