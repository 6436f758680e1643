/* Runs the loss and its gradient on each example of a chunk, as far as the pieces. */
#ifndef FACTORS_EXAMPLES_H
#define FACTORS_EXAMPLES_H

#include "factors/statistic.h"

/* What a loss gives besides its gradient. */
typedef struct by_products {
    bl_value aux;
    bl_value outputs; /* for a pairwise statistic, as one tensor; otherwise none */
} by_products;

/* The recipe for one example's `args`, as recipe_new gives it. */
bl_value record_recipe(bl_value asked, bl_value args, bl_value in_dims, const graph_trust *trust);

/* The batch as a recipe takes it: a pairwise statistic's has one more argument, the number of the
 * output whose gradient is wanted. */
batch with_output_number(const batch *b);

/* Gives (pieces, by_products), each with the examples along dim 0. A pairwise statistic's pieces
 * have the outputs along dim 1. Without a recipe, the loss itself is called. */
bl_value run_examples(bl_value asked, bl_value recipe_or_none, bl_value args, bl_value in_dims);

/* How many outputs have a gradient of their own. */
int64_t output_count_of(const recipe *how);

/* The by_products of an empty batch, as far as they are wanted. */
bl_value by_products_of_none(const batch *b);

#endif
