/* vmap, jvp and vjp for functions of ours, on trees in which none marks the leaves that take no
 * part. Unlike the public transforms, they make no zeros and no copies for those. */
#ifndef AUTODIFF_PARTIAL_H
#define AUTODIFF_PARTIAL_H

#include "autodiff/derivative.h"
#include "vmap/batch_level.h"

/* Two trees of one structure, as the level below a vmap sees them. Each leaf is in one of them. */
typedef struct split_tree {
    bl_value mapped, common;
} split_tree;

bl_value split_at_batch(batch_level *batch, bl_value tree);

/* The inverse, for results. */
bl_value join_at_batch(batch_level *batch, bl_value split);

/* `split`, with the leaves repeated along a batch that the tree `wanted` has. */
bl_value map_more(bl_value split, bl_value wanted, int64_t size);

/* Runs `f` under a vmap like `like`. It takes and gives a tuple, whose items are split here. */
bl_value partial_vmap(const batch_level *like, bl_value f, bl_value splits);

/* A tree like `tree`, with true where a derivative level tracks it, and none elsewhere. */
bl_value tracked_at(derivative_level *at, bl_value tree);

/* New tensors from the level below, as a level that has no part in them sees them. */
bl_value wrap_results(level *at, bl_value tree);

/* A tree like `tree` of its tangents at a forward level. */
bl_value tangents_at(derivative_level *forward, bl_value tree);

/* The inverse: wraps a tree that was computed one level down. */
bl_value with_tangents(derivative_level *forward, bl_value tree, bl_value tangents);

/* Gives (result, tangents). */
bl_value partial_jvp(bl_value f, bl_value args, bl_value tangents);

typedef struct partial_pass {
    bl_value result;
    bl_value tracked; /* like it: true for what depends on the wanted arguments, else none */
    bl_value wanted, tape;
} partial_pass;

/* Gives such a pass, for the arguments where the tree `wanted` is not none. */
bl_value partial_vjp(bl_value f, bl_value args, bl_value wanted);

/* From a tree like the pass's result to one like its arguments. */
bl_value partial_pull(bl_value pass, bl_value cotangents);

/* `tree`, with none wherever `pattern`, of its structure, has none or false. */
bl_value tree_only(bl_value tree, bl_value pattern);

/* `tree`, with zeros like the tensors of `like` in place of none. */
bl_value tree_filled(bl_value tree, bl_value like);

/* How many leaves are not none. */
size_t count_present(bl_value tree);

#endif
