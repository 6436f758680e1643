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

/* The dtype of a complex one's parts; any other stays. */
bl_value real_dtype(bl_value dtype);

/* The dtype of norms and inner products over the tuple `params`. */
bl_value norm_dtype(bl_value params);

/* Integers stay as they are. */
bl_value in_double_precision(bl_value x);

/* The sum of a batch of pieces for `param`, scaled by `weights`, in the summing dtype. Unless
 * `kept` is none, the examples for which it is false are left out, whatever they hold. */
bl_value weighted_sum(bl_value pieces, bl_value param, bl_value weights, bl_value kept);

/* Whether a statistic should work on the factors of a batch of pieces, which are not none. */
bool suits_factors(const factor_costs *costs, bl_value pieces, bl_value param, double width);

/* A batch of pieces that are not none, formed: [B, elements] in the summing dtype, where the real
 * and the imaginary part each count as an element. */
bl_value formed_rows(bl_value pieces, bl_value param);

/* The same for a tensor with a leading dim before the shape of `param`. */
bl_value real_rows(bl_value tensors, bl_value param);

/* A batch's factors at one position, scaled so that the right one's elements are at most 1. Their
 * squares then leave the range only where the gradient's do. */
factored balanced(factored f);

/* The gradient of one of a batch of pieces, in double precision and the shape of `param`. */
bl_value formed_gradient(bl_value pieces, int64_t example, bl_value param);

/* Of the matrix that a batch of factors stands for. */
int64_t columns_of(factored f);

/* [A, B, ...] -> [A*B, ...] for each tensor of a tree, which may also hold nones. */
bl_value as_one_batch(bl_value tree);

#endif
