/* Examples that are too large, too small or cancel too much for their measures to be trusted. */
#ifndef FACTORS_OUTLIERS_H
#define FACTORS_OUTLIERS_H

#include "factors/norms.h"

/* For each example for which `ordinary` is false, forms the gradient from `pieces`, sets its
 * element of `norms`, and adds it, clipped, to `sums` in place. `pieces` and `sums` are tuples like
 * `params`; `sums` is empty if only norms are wanted. All tensors must be plain and on the CPU.
 * Gives none or an error. */
bl_value add_outliers(bl_value pieces, bl_value params, bl_value ordinary, double max_norm,
                      bl_value norms, bl_value sums);

#endif
