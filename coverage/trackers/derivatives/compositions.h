/* StableHLO's meanings that no one ATen op has, for the rows of hlo_ops.inc. */
#ifndef COVERAGE_TRACKERS_DERIVATIVES_COMPOSITIONS_H
#define COVERAGE_TRACKERS_DERIVATIVES_COMPOSITIONS_H

#include "value/value.h"

#define EPSILON 1e-5

/* Elementwise ---------------------------------------------------------------------------------- */

bl_value divide(bl_value x, bl_value y); /* integers round towards zero */

/* IEEE 754's: NaN wins, and -0 is less than +0. */
bl_value maximum(bl_value x, bl_value y);
bl_value minimum(bl_value x, bl_value y);

/* For floats, integers that compare as IEEE 754's total order does. Others stay as they are. */
bl_value total_order(bl_value x);

/* The op says what comes in at the top, whether the dtype is signed or not. */
bl_value shift_right_arithmetic(bl_value x, bl_value count);
bl_value shift_right_logical(bl_value x, bl_value count);

bl_value zeta(bl_value x, bl_value q);      /* 0 for an infinite q, where libtorch has NaN */
bl_value polygamma(bl_value n, bl_value x); /* NaN unless n is whole and not negative */

/* Batch norm, with the features in dim 1 of [N, C] --------------------------------------------- */

bl_value normalize(bl_value x, bl_value mean, bl_value variance);
bl_value batch_norm_grad(bl_value x, bl_value scale, bl_value mean, bl_value variance,
                         bl_value cotangent);

/* Moving elements ------------------------------------------------------------------------------ */

/* An integer tensor's elements as a tuple, read on the host. */
bl_value integers(bl_value tensor);

/* [R, N * C] -> [N, R, C], a part for each of the N replicas. */
bl_value split_columns(bl_value x);

/* Puts `value` before, after and between the elements. The tuples have a count for each dim, and a
 * negative one at an edge removes elements. */
bl_value pad(bl_value x, bl_value value, bl_value low, bl_value high, bl_value interior);

/* [N, H, W, I] with [H, W, I, O], dilating the input by 2 and with strides of 4. `padding` is
 * (top, bottom, left, right). */
bl_value convolve(bl_value x, bl_value kernel, bl_value padding);

/* [...] -> [..., length]: the positions in a dim of `x` from each start, which moves as far as it
 * must for all of them to be inside. */
bl_value window(bl_value x, int dim, bl_value starts, int64_t length);

/* For x [A, B, C] and starts [..., 2], each (b, a): slices [..., sizes[1], sizes[2]]. Gather moves
 * a slice inside. Scatter drops the updates that fall outside; `how` is as for scatter_reduce. */
bl_value gather(bl_value x, bl_value starts, bl_value sizes);
bl_value scatter(bl_value x, bl_value starts, bl_value updates, const char *how);

/* Windows of 3 rows, at every other row, with one row of padding at the end. */
bl_value select_and_scatter(bl_value x, bl_value source, bl_value initial);

/* `x` in the order that sorts `keys` downwards along a dim, with ties in their first order. */
bl_value sorted_by(bl_value x, bl_value keys, int dim);
bl_value top_k(bl_value x, int k);

#endif
