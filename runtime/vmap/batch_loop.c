/* The last resort: the op on each example, stacked. */
#include "dispatch/host.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <inttypes.h>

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

/* `column` has one result of each example. */
static bl_value stack_column(batch_call *c, const bl_value *column) {
    for (int64_t i = 1; i < c->size; i++) {
        bool agree = is_tensor(column[0]) && is_tensor(column[i])
                         ? bl_same(bl_shape(column[0]), bl_shape(column[i]))
                         : bl_same(column[0], column[i]);
        if (!agree)
            return fail("the result depends on the values: example 0 gives %s and example %" PRId64
                        " gives %s, which cannot be stacked. Use an op whose result has a fixed "
                        "shape, such as where",
                        describe(column[0]), i, describe(column[i]));
    }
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
    for (size_t i = 0; i < size; i++) {
        TRY(same_draws ? random_rewind(mark) : BL_NONE);
        bl_scope scope = bl_enter();
        bl_value result = bl_leave(scope, run_example(c, (int64_t)i));
        TRY(leaves[i] = bl_tree_leaves(result));
        first = i == 0 ? result : first;
        if (item_count(leaves[i]) != item_count(leaves[0]))
            return fail(
                "the number of results depends on the values, and differs between examples");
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
