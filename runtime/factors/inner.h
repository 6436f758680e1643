/* The inner products of the gradients of two sets of examples. */
#ifndef FACTORS_INNER_H
#define FACTORS_INNER_H

#include "factors/pieces.h"

/* Some gradients: a batch of `count` pieces for each parameter. */
typedef struct gradients {
    bl_value pieces, count;
} gradients;

cost inner_product_cost(factor_sizes sizes, double width);

/* `these` and `those` are tuples of packed `gradients`, and may be the same one. Gives the matrix
 * with a row for each of these and a column for each of those. */
bl_value inner_products(bl_value these, bl_value those, bl_value params);

#endif
