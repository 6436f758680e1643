/* What the checker's two halves share. */
#ifndef CHECK_CHECK_H
#define CHECK_CHECK_H

#include "value/value.h"

/* None if two trees of plain tensors agree, else a string that says how `actual` differs. A
 * `tolerance` of 0 is the one that suits each dtype. */
bl_value compare_trees(bl_value actual, bl_value expected, double tolerance);

/* `tree` with a copy of each tensor. */
bl_value detached_copies(bl_value tree);

/* Checks f's derivatives at `args`, by the differentiable tensors that `argnums` selects (all, if
 * it is the default). Returns none or an error. */
bl_value check_derivatives(bl_value f, bl_value args, bl_value argnums, double tolerance);

#endif
