/* Taking the tensors out of trees, copying them, and comparing them. */
#ifndef COVERAGE_TRACKERS_COMPARE_H
#define COVERAGE_TRACKERS_COMPARE_H

#include "ops/catalog.h"
#include "value/tree.h"

/* The tensors in a tree, as a tuple; and the tree with others in their places. */
bl_value tensors_of(bl_value tree);
bl_value with_tensors(bl_value tree, bl_value tensors);

/* A tensor in memory of its own, with the same order of dims in memory and the same lazy
 * conjugation. Anything else comes back as it is. */
bl_value copy_of(bl_value value);

/* A tuple of examples stacked along a new first dim, in which each keeps its layout, or along a new
 * last dim, which interleaves them. */
bl_value stacked(bl_value examples, bool last);

/* An op's tuple of arguments, with copies of those that it writes to. */
bl_value with_written_copied(const op_record *op, bl_value args);

/* A sparse or quantised tensor's elements as an ordinary tensor; anything else as it is. */
bl_value densified(bl_value value);

#define DEFAULT_TOLERANCE (-1.0)
#define ANY_VALUES (-2.0)

/* Returns none if two values agree, or an error that says how `got` differs. Elements may differ by
 * tolerance * (1 + |expected|), which for DEFAULT_TOLERANCE depends on the dtype. */
bl_value compare(bl_value got, bl_value expected, double tolerance);

#endif
