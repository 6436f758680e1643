/* A loop under vmap: the loop of the vmapped body. What the examples share stays shared, in the
 * carry too, unless a step makes it differ. */
#include "control/branch.h"
#include "control/loop.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* A branch with no more work for each example than this costs less than a node would. */
enum { MOST_INLINED_ELEMENTS = 4096 };

typedef struct mapping {
    const batch_level *batch;
    const loop *loop;
    bool maps_mask, mask_grows;
    bool needs_donors; /* see branch.c */
} mapping;

static bl_value choose(bl_value taken, bl_value other, const tree_path *path, void *mask) {
    (void)path;
    return is_none(taken) ? taken : bl_where(on_device_of(*(bl_value *)mask, taken), taken, other);
}

/* At a vmap over which the mask varies: one step, for the examples that go on. */
static bl_value step_where_masked(const mapping *self, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    if (self->loop->is_merged && !self->needs_donors)
        return trace_run(self->loop->body, state);
    takers who = {bl_rank(s.mask) ? bl_any(s.mask) : s.mask,
                  self->needs_donors ? level_current() : NULL, .any = true};
    loop_result taken =
        UNPACK(loop_result, branch_call(&who, trace_as_function(self->loop->body), state));
    bl_value merged = tree_map_prefix(BL_TUPLE(taken.mask, taken.carry), BL_TUPLE(s.mask, s.carry),
                                      "the carry", choose, &who.mask);
    return PACK(loop_result, bl_at(merged, 0), bl_at(merged, 1), taken.ys);
}

static bl_value run_step(bl_value state, void *context) {
    const mapping *self = context;
    return self->maps_mask ? step_where_masked(self, state) : trace_run(self->loop->body, state);
}

static bl_value split_mask(const mapping *self, bl_value mask) {
    return PACK(split_tree, self->maps_mask ? mask : BL_NONE, self->maps_mask ? BL_NONE : mask);
}

/* The body of the new loop, in whose state each tree is split. */
static bl_value run_mapped_body(bl_value state, void *context) {
    mapping *self = context;
    loop_state s = UNPACK(loop_state, state);
    bl_value splits = PACK(loop_state, split_mask(self, s.mask), s.carry, s.xs, s.shared);
    loop_result r = UNPACK(loop_result, partial_vmap(self->batch, bl_fn(run_step, self), splits));
    split_tree mask = UNPACK(split_tree, r.mask);
    self->mask_grows = !self->maps_mask && !is_none(mask.mapped);
    return PACK(loop_result, is_none(mask.mapped) ? mask.common : mask.mapped,
                map_more(r.carry, UNPACK(split_tree, s.carry).mapped, self->batch->size), r.ys);
}

static bl_value swap_leading(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_transpose(leaf, 0, 1);
}

/* [B, steps, ...] <-> [steps, B, ...] */
static bl_value swapped(bl_value split) {
    split_tree parts = UNPACK(split_tree, split);
    return PACK(split_tree, tree_map(parts.mapped, swap_leading, NULL), parts.common);
}

static bl_value run_below(mapping *self, loop_state s) {
    int64_t size = self->batch->size;
    loop mapped = *self->loop;
    s.xs = swapped(s.xs);
    bl_value mask = s.mask, wanted = BL_NONE, state;
    for (bool grows = true; grows;) {
        self->maps_mask = self->mask_grows || !is_none(UNPACK(split_tree, mask).mapped);
        bl_value all = self->maps_mask ? bl_bool(true) : BL_NONE;
        split_tree parts = UNPACK(split_tree, mask = map_more(mask, all, size));
        s.carry = map_more(s.carry, self->maps_mask ? all : wanted, size);
        state = PACK(loop_state, self->maps_mask ? parts.mapped : parts.common, s.carry, s.xs,
                     s.shared);
        TRY(mapped.body = trace_closed(bl_fn(run_mapped_body, self), first_step(state)));
        wanted =
            UNPACK(split_tree, UNPACK(loop_result, graph_of(mapped.body)->outputs).carry).mapped;
        grows = self->mask_grows ||
                count_present(wanted) > count_present(UNPACK(split_tree, s.carry).mapped);
    }
    mapped.is_merged = self->maps_mask ? !self->needs_donors : mapped.is_merged;
    loop_result r = UNPACK(loop_result, loop_call(&mapped, state));
    return PACK(loop_result, split_mask(self, r.mask), r.carry, swapped(r.ys));
}

static bool is_small(bl_value body) {
    const graph *g = graph_of(body);
    int64_t elements = 0;
    for (size_t i = 0; i < g->node_count; i++)
        for (tensor_walk walk = walk_tensors(g->nodes[i]->op, g->nodes[i]->args);
             !g->nodes[i]->is_view && next_tensor(&walk);)
            elements += bl_numel(walk.tensor);
    return elements <= MOST_INLINED_ELEMENTS;
}

bl_value loop_at_vmap(batch_level *batch, const loop *self, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    mapping map = {batch, self,
                   .needs_donors = may_be_differentiated() || body_may_fail(self->body)};
    const cell *mask = cell_at(&batch->base, s.mask);
    if (mask && mask->batched && self->length == 1 && !self->is_merged && !map.needs_donors &&
        is_small(self->body))
        return step_where_masked(&map, state);
    loop_state splits = {split_at_batch(batch, s.mask), split_at_batch(batch, s.carry),
                         split_at_batch(batch, s.xs), split_at_batch(batch, s.shared)};
    level_switch(batch->base.parent);
    loop_result r = UNPACK(loop_result, run_below(&map, splits));
    level_switch(&batch->base);
    return PACK(loop_result, join_at_batch(batch, r.mask), join_at_batch(batch, r.carry),
                join_at_batch(batch, r.ys));
}
