#include "autodiff/saved.h"

#include "dispatch/dispatch.h"
#include "value/tree.h"

typedef struct guard_level {
    level base;
    bl_value overwritten; /* a tuple */
} guard_level;

static bl_value fail_overwritten(bl_value tensor) {
    return fail("a derivative needs %s, which has since been modified by an inplace operation; "
                "write to a clone instead",
                describe(tensor));
}

static bl_value run_op(level *base, const op_record *op, const bl_value *args) {
    bl_value overwritten = ((guard_level *)base)->overwritten;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        for (size_t i = 0; i < item_count(overwritten); i++)
            if (bl_same(walk.tensor, items_of(overwritten)[i]))
                return fail_overwritten(walk.tensor);
    return dispatch_below(base, op, args);
}

static const level_type guard_type = {.name = "pullback", .run = run_op};

static bl_value write_count(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) ? bl_int(shim_version(tensor_of(unwrap_fully(leaf)))) : BL_NONE;
}

typedef struct guarded {
    bl_value f, saved, counts; /* the saved leaves, and their write counts then */
    bl_value needs_all;
} guarded;

static bl_value run_guarded(bl_value state, bl_value args) {
    guarded g = UNPACK(guarded, state);
    bl_value overwritten = BL_NONE;
    for (size_t i = 0; i < item_count(g.saved); i++)
        if (!bl_same(write_count(items_of(g.saved)[i], NULL), items_of(g.counts)[i]))
            TRY(overwritten = tuple_append(overwritten, items_of(g.saved)[i]));
    if (is_none(overwritten))
        return bl_apply(g.f, args);
    if (!is_none(g.needs_all))
        return fail_overwritten(items_of(overwritten)[0]);
    level *base;
    TRY(level_open(&guard_type, sizeof(guard_level), &base));
    ((guard_level *)base)->overwritten = overwritten;
    bl_value result = bl_apply(g.f, args);
    level_close(base);
    return result;
}

static bl_value guard(bl_value f, bl_value saved, bl_value needs_all) {
    bl_value leaves = bl_tree_leaves(saved);
    return function_with_state(
        run_guarded, PACK(guarded, f, leaves, tree_map(leaves, write_count, NULL), needs_all));
}

bl_value guard_saved(bl_value f, bl_value saved) {
    return guard(f, saved, BL_NONE);
}

bl_value guard_all_saved(bl_value f, bl_value saved) {
    return guard(f, saved, bl_bool(true));
}
