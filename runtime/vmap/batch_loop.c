/* The last resort: the op on each example, stacked. */
#include "dispatch/host.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>

typedef struct example_pick {
    const level *owner;
    int64_t index;
} example_pick;

static bl_value pick_example(bl_value leaf, void *context) {
    const example_pick *pick = context;
    const cell *wrapped = cell_at(pick->owner, leaf);
    if (wrapped && wrapped->batched)
        return bl_select_int(wrapped->inner, 0, pick->index);
    return unwrap(pick->owner, leaf);
}

static bl_value run_example(const batch_call *c, int64_t index) {
    TRY(check_interrupt());
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < c->op->param_count; i++)
        TRY(args[i] = tree_map(c->given[i], pick_example, &(example_pick){&c->level->base, index}));
    return dispatch(c->op, args);
}

static bool can_be_stacked(bl_value a, bl_value b) {
    bool agree = item_count(a) == item_count(b);
    for (size_t k = 0; agree && k < item_count(a); k++) {
        bl_value left = items_of(a)[k], right = items_of(b)[k];
        agree = is_tensor(left) && is_tensor(right) ? bl_same(bl_shape(left), bl_shape(right))
                                                    : bl_same(left, right);
    }
    return agree;
}

bl_value batch_one_example(const batch_call *c, int64_t index) {
    level *previous = level_switch(c->level->base.parent);
    bl_value result = run_example(c, index);
    level_switch(previous);
    return result;
}

/* `leaves` has each example's flat results. */
static bl_value split_by_outline(batch_call *c, const bl_value *leaves) {
    int64_t *keys = memory_new((size_t)c->size, sizeof *keys);
    if (!keys)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < c->size; i++)
        keys[i] = outline_key(leaves[i]);
    return batch_split_by(c->level, keys, c->op->stem);
}

static bl_value wrap_first(bl_value leaf, void *self) {
    return is_tensor(leaf) ? wrap_local(self, leaf) : leaf;
}

/* `column` has one result of each example. */
static bl_value stack_column(batch_call *c, const bl_value *column) {
    if (!is_tensor(column[0]))
        return column[0];
    return wrap(&c->level->base, bl_stack(bl_tuple((size_t)c->size, column), 0), true);
}

static bl_value run_examples(batch_call *c) {
    size_t size = (size_t)c->size;
    bl_value *leaves = scratch(size, sizeof *leaves), *column = scratch(size, sizeof *column);
    if (!leaves || !column)
        return OUT_OF_MEMORY;
    bool same_draws = c->randomness == BL_RANDOMNESS_SAME && op_draws(c->op, c->given);
    bl_value first = BL_NONE, mark = same_draws ? random_mark(c->op, c->given) : BL_NONE;
    bool agree = true;
    for (size_t i = 0; i < size; i++) {
        TRY(same_draws ? random_rewind(mark) : BL_NONE);
        bl_scope scope = bl_enter();
        bl_value result = bl_leave(scope, run_example(c, (int64_t)i));
        TRY(leaves[i] = bl_tree_leaves(result));
        first = i == 0 ? result : first;
        agree = agree && can_be_stacked(leaves[0], leaves[i]);
    }
    if (!agree) {
        TRY(split_by_outline(c, leaves));
        return tree_map(first, wrap_first, c->level);
    }
    size_t count = item_count(leaves[0]);
    bl_value *stacked = scratch(count, sizeof *stacked);
    if (!stacked)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < count; k++) {
        for (size_t i = 0; i < size; i++)
            column[i] = items_of(leaves[i])[k];
        TRY(stacked[k] = stack_column(c, column));
    }
    return tree_unflatten(first, bl_tuple(count, stacked));
}

static bl_value permit_loop(const batch_call *c) {
    const op_record *op = c->op;
    if (op->is_view || op->traits & SHIM_IN_PLACE_VIEW)
        return fail("the op makes a view and has no batching rule; a loop would give a copy");
    if (c->level->fallback == BL_FALLBACK_ERROR)
        return fail("%s has no batching rule for this call, and the fallback is set to error. "
                    "Allow the fallback to run it in a loop, or register a rule",
                    op->name);
    if (c->level->fallback == BL_FALLBACK_WARN &&
        !atomic_exchange(&((op_record *)op)->warned_of_loop, true))
        give_warning(bl_as_string(format_string(
            "vmap: %s has no batching rule for this call, so it runs in a loop, which is slow",
            op->name)));
    return BL_NONE;
}

bl_value batch_each_example(batch_call *c) {
    level *own = level_switch(c->level->base.parent);
    bl_value results = run_examples(c);
    level_switch(own);
    return with_written_results(c->op, c->given, results);
}

bl_value batch_by_loop(batch_call *c) {
    TRY(permit_loop(c));
    return batch_each_example(c);
}
