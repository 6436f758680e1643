/* A *piece* holds one example's gradient for one parameter: as a flat tensor, as none if it is
 * zero, or as factors. */
#ifndef FACTORS_PIECES_H
#define FACTORS_PIECES_H

#include "factors/recipe.h"

/* The factors, which are packed. Each pair is none if the gradient has no such terms. */
typedef struct factored {
    bl_value left, right;  /* of the products */
    bl_value rows, values; /* of the lookups; where a row is repeated, its later values are zero */
} factored;

/* The piece for `param`, from what the graph has output for it on one example. Without `how`, that
 * is the gradient. */
bl_value piece_of(const gradient_recipe *how, bl_value output, bl_value param);

/* The dtype of a tensor's sums: its own, but at least of single precision. */
bl_value summing_dtype(bl_value tensor);

/* Integers stay as they are. */
bl_value in_double_precision(bl_value x);

/* The sum of a batch of pieces for `param`, scaled by `weights`, in the summing dtype. Unless
 * `kept` is none, the examples for which it is false are left out, whatever they hold. */
bl_value weighted_sum(bl_value pieces, bl_value param, bl_value weights, bl_value kept);

/* The gradient of one of a batch of pieces, in double precision and the shape of `param`. */
bl_value formed_gradient(bl_value pieces, int64_t example, bl_value param);

#endif
