#include "autodiff/substitute.h"

#include "autodiff/arguments.h"
#include "dispatch/dispatch.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <stdlib.h>

typedef struct substitution_level {
    level base;
    bl_value captured;     /* a flat tuple, sorted by address */
    bl_value replacements; /* in the same order */
} substitution_level;

static int by_address(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)tensor_of(*(const bl_value *)a);
    uintptr_t right = (uintptr_t)tensor_of(*(const bl_value *)b);
    return (left > right) - (left < right);
}

static const bl_value *find(bl_value sorted, bl_value tensor) {
    return bsearch(&tensor, items_of(sorted), item_count(sorted), sizeof tensor, by_address);
}

static bl_value replace(level *base, bl_value tensor) {
    const substitution_level *self = (substitution_level *)base;
    const bl_value *found = find(self->captured, tensor);
    return found ? value_hold(items_of(self->replacements)[found - items_of(self->captured)])
                 : tensor;
}

static const level_type substitution_type = {
    .name = "substitute", .run = dispatch_below, .substitute = replace};

static bl_value call_substituting(bl_value f, bl_value captured, bl_value replacements,
                                  bl_value args) {
    TRY(replacements);
    TRY(args);
    level *base;
    TRY(level_open(&substitution_type, sizeof(substitution_level), &base));
    ((substitution_level *)base)->captured = captured;
    ((substitution_level *)base)->replacements = replacements;
    bl_value result = admit(bl_apply(f, args));
    level_close(base);
    return result;
}

/* A tensor that is passed in must not be taken for a captured one, although it may be the same. */
static bl_value distinct(bl_value leaf, void *sorted) {
    return is_tensor(leaf) && find(*(bl_value *)sorted, leaf) ? bl_alias(leaf) : leaf;
}

typedef struct substituter {
    bl_value f, captured, leaves, sorted; /* the captured tree, flat, and in order of address */
} substituter;

static bl_value run_substitute(bl_value state, bl_value args) {
    substituter own = UNPACK(substituter, state);
    bl_value sorted = own.sorted;
    if (item_count(args) == 0)
        return fail("substitute: the first argument must be the replacements, but there is none");
    bl_value leaves =
        matching_leaves(own.captured, items_of(args)[0], "substitute: the replacements");
    TRY(leaves);
    bl_value *ordered = scratch(item_count(leaves), sizeof *ordered);
    if (!ordered)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(leaves); i++)
        ordered[find(sorted, items_of(own.leaves)[i]) - items_of(sorted)] =
            distinct(items_of(leaves)[i], &sorted);
    return call_substituting(own.f, sorted, with_items(sorted, ordered),
                             bl_tuple(item_count(args) - 1, items_of(args) + 1));
}

typedef struct kept_substitution {
    bl_value f, captured, replacements; /* as a level has them */
} kept_substitution;

static bl_value run_kept(bl_value state, bl_value args) {
    kept_substitution kept = UNPACK(kept_substitution, state);
    return call_substituting(kept.f, kept.captured, kept.replacements,
                             tree_map(args, distinct, &kept.captured));
}

bl_value keep_substituting(level *any, bl_value f) {
    if (any->type != &substitution_type || is_none(f))
        return f;
    const substitution_level *self = (substitution_level *)any;
    return function_with_state(run_kept,
                               PACK(kept_substitution, f, self->captured, self->replacements));
}

bl_value bl_substitute(bl_value f, bl_value captured) {
    if (bl_kind_of(f) != BL_KIND_FUNCTION)
        return fail_kind(f, "the first argument of bl_substitute", "a function");
    bl_value leaves = bl_tree_leaves(captured);
    TRY(leaves);
    size_t count = item_count(leaves);
    bl_value *sorted = scratch(count, sizeof *sorted);
    if (!sorted)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        if (!is_tensor(sorted[i] = items_of(leaves)[i]))
            return fail_kind(sorted[i], "substitute: what is captured", "a tensor");
    qsort(sorted, count, sizeof *sorted, by_address);
    for (size_t i = 1; i < count; i++)
        if (bl_same(sorted[i - 1], sorted[i]))
            return fail("substitute: one %s is listed twice; list a tied tensor once",
                        describe(sorted[i]));
    return function_with_state(run_substitute,
                               PACK(substituter, f, captured, leaves, bl_tuple(count, sorted)));
}
