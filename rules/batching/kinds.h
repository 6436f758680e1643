/* The generic kinds of batching rule. Arguments are named as in the op's schema. */
#ifndef RULES_BATCHING_KINDS_H
#define RULES_BATCHING_KINDS_H

#include "../common.h"
#include "vmap/batching.h"

#include <batchlift/ops.h>

bl_value batch_pointwise(batch_call *c);
bl_value batch_same_shape(batch_call *c);
bl_value batch_reduction(batch_call *c);
bl_value batch_full_reduction(batch_call *c);
bl_value batch_along_dim(batch_call *c);
bl_value batch_over_leading(batch_call *c);
bl_value batch_folded(batch_call *c);

/* clang-format off */

/* Elementwise over all tensor arguments, with broadcasting and type promotion. */
#define POINTWISE {.run = batch_pointwise, .in_place = true}

/* Elementwise, for a kernel that does not broadcast: every tensor argument gets the full shape. */
#define SAME_SHAPE {.run = batch_same_shape}

/* Reduces its tensor arguments over `dim`: one dim or a list, where none or () means all. */
#define REDUCTION(dim) {.run = batch_reduction, .names = {dim}}

/* Reduces all of `self`, as `overload` reduces the dims in its argument `dim`. */
#define FULL_REDUCTION(overload) {.run = batch_full_reduction, .names = {overload}}

/* Works along the dims, or lists of dims, in the named arguments, and treats all other dims alike.
 * Every tensor argument gets the batch in front; a 0-dim example is taken as one of size 1.
 * The rule declines if a dim is none, whose meaning depends on the op. */
#define ALONG_DIM(...) {.run = batch_along_dim, .names = {__VA_ARGS__}}

/* Takes any number of leading dims. Every tensor argument gets the batch in front. */
#define OVER_LEADING {.run = batch_over_leading}

/* Has a batch dim of its own, which takes ours: [B, N, ...] -> [B*N, ...] in every tensor argument.
 * `rank` is that of the first tensor argument with its N; if it has one less, B serves as N. The
 * named arguments, if any, are weights and the like: they stay as they are, and the rule declines
 * if one is mapped. */
#define FOLDED(rank) {.run = batch_folded, .numbers = {rank}}
#define FOLDED_EXCEPT(rank, ...) {.run = batch_folded, .numbers = {rank}, .names = {__VA_ARGS__}}

/* clang-format on */

/* The dtype in which libtorch would combine these tensors, 0-dim ones counting for less. */
bl_value promoted_dtype(size_t count, const bl_value *tensors);

/* Pads each mapped argument to the largest rank of an example, so that broadcasting lines up. */
void align_ranks(batch_call *c);

/* Expands every tensor argument to [B, the shape to which the examples broadcast]. Gives that. */
dims broadcast_arguments(batch_call *c);

/* A dim or a list of them, moved past the batch. Those counted from the end stay. */
bl_value shift_dims(bl_value dim);

/* `x` with these sizes: itself, if it has them. */
bl_value reshaped(bl_value x, const dims *sizes);

/* A tensor argument as [B, the elements of one example]. None stays none. */
bl_value batched_flat(const batch_call *c, const char *name);

/* The answer to a call whose mapped arguments have no elements, so that all examples are alike. */
bl_value batch_without_elements(batch_call *c);

/* In a definition: zeros in place of the `index`th result, which only the op's own backward kernel
 * reads. They are empty where the result's shape is not known. */
bl_value unused_result(const batch_call *c, size_t index, bl_value dtype);

#endif
