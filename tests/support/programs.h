/* Seeded random programs, for property tests. */
#ifndef TESTS_SUPPORT_PROGRAMS_H
#define TESTS_SUPPORT_PROGRAMS_H

#include "tests/support/support.h"

/* A smooth function of (w, x), for w of shape [3, 3] and x of shape [2, 3], that gives [2, 3] in
 * their dtype. It mixes arithmetic, products, reductions, views and in-place writes, and may use w
 * several times. It does not write to its arguments. */
bl_value random_program(uint64_t seed);

/* The same, reduced to a scalar. */
bl_value random_loss(uint64_t seed);

/* The next of a sequence of numbers below `bound`. */
unsigned random_below(uint64_t *state, unsigned bound);

#endif
