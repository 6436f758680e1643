/* What is known of some of a batch's examples, and how that is put together. */
#ifndef FACTORS_TALLY_H
#define FACTORS_TALLY_H

#include "value/value.h"

typedef struct portion {
    bl_value rows;      /* a tree with a row for each of its examples */
    bl_value positions; /* theirs in the batch, on the CPU; none if they are all of it */
} portion;

typedef struct tally {
    bl_value sums;      /* a tuple, or none */
    bl_value each, aux; /* tuples of portions */
} tally;

/* The tally of a whole batch. */
bl_value tally_new(bl_value sums, bl_value each, bl_value aux);

/* Adds the tally of the examples at `positions` to that of others, at first none. It may write to
 * the latter's sums. */
bl_value tally_joined(bl_value so_far, bl_value more, bl_value positions);

/* The same for two tuples of sums, either of which may be none. */
bl_value added(bl_value sums, bl_value more);

/* The rows of a tuple of trees, one tree's after another's. Rows that differ in shape make a ragged
 * batch. */
bl_value rows_in_turn(bl_value trees);

/* The same for portions, in the order of their batch. */
bl_value rows_in_order(bl_value portions);

/* Where each example's row is, when those of the portions come in turn; none if it is in place. */
bl_value places_of(bl_value portions);

#endif
