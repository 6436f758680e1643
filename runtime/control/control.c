/* cond, switch, while_loop and scan: each branch or iteration runs for the examples that take it,
 * and `where` merges the results. */
#include "control/branch.h"
#include "control/precision.h"
#include "control/staging.h"
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "dispatch/options.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/control.h>
#include <batchlift/ops.h>
#include <inttypes.h>

/* Arguments and results ------------------------------------------------------------------------ */

static bl_value checked_function(bl_value f, const char *name) {
    return bl_kind_of(f) == BL_KIND_FUNCTION ? f : fail_kind(f, name, "a function");
}

/* A bool, or a 0-dim tensor that a later write to `predicate` leaves alone. */
static bl_value as_mask(bl_value predicate, const char *name) {
    TRY(predicate);
    if (bl_kind_of(predicate) == BL_KIND_BOOL)
        return predicate;
    if (!is_tensor(predicate) || !bl_same(bl_dtype_of(predicate), BL_BOOL) ||
        bl_numel(predicate) != 1)
        return fail("%s must be a bool, or a bool tensor of one element, not %s", name,
                    describe(predicate));
    return bl_clone(bl_reshape(predicate, BL_EMPTY));
}

/* An integer or a 0-dim tensor from 0 to `most`. */
static bl_value as_position(bl_value given, int64_t most, const char *name) {
    TRY(given);
    takers outside = {0};
    if (bl_kind_of(given) == BL_KIND_INT) {
        outside.any = bl_as_int(given) < 0 || bl_as_int(given) > most;
    } else if (is_tensor(given) && bl_numel(given) == 1 && !is_floating(given) &&
               !is_complex(given)) {
        given = bl_sum(cast(given, BL_INT64));
        bl_value is_outside = bl_logical_or(bl_lt(given, 0), bl_gt(given, most));
        TRY(keeps_loops() ? stage_check(is_outside, name) : takers_of(is_outside, &outside));
    } else {
        return fail("%s must be an integer, or an integer tensor of one element, not %s", name,
                    describe(given));
    }
    return outside.any ? fail("%s is out of range: it must be from 0 to %" PRId64, name, most)
                       : given;
}

static bl_value check_leaf(bl_value leaf, bl_value like, const tree_path *path, void *name) {
    if (!is_tensor(leaf) && !is_none(leaf))
        return fail("%s%s must be a tensor or none, not %s", (const char *)name, path_text(path),
                    describe(leaf));
    if (is_none(like)
            ? is_none(leaf)
            : dtype_code(leaf) == dtype_code(like) && bl_same(bl_shape(leaf), bl_shape(like)))
        return leaf;
    return fail("%s%s is %s, but must match the earlier %s", (const char *)name, path_text(path),
                describe(leaf), describe(like));
}

/* `tree`, in the order of `like`, whose structure, shapes and dtypes it must have. */
static bl_value conforming(bl_value tree, bl_value like, const char *name) {
    TRY(tree);
    TRY(tree = tree_unflatten(like, tree_leaves_like(like, tree, name)));
    return tree_map_prefix(tree, like, name, check_leaf, (void *)name);
}

static bl_value choose_leaf(bl_value taken, bl_value other, const tree_path *path, void *mask) {
    (void)path;
    return is_none(taken) ? taken : bl_where(on_device_of(*(bl_value *)mask, taken), taken, other);
}

/* `taken` for the takers, and `other` for the rest. */
static bl_value merge(const takers *who, bl_value taken, bl_value other) {
    TRY(taken);
    return who->all ? taken
                    : tree_map_prefix(taken, other, "a result", choose_leaf, (void *)&who->mask);
}

static bl_value zero_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) ? bl_zeros_like(leaf) : leaf;
}

/* cond and switch ------------------------------------------------------------------------------ */

typedef struct staged_branch {
    bl_value f, operands, like; /* the last is the earlier result, in a tuple, or none */
    const char *name;
} staged_branch;

static bl_value run_staged_branch(bl_value unused, void *context) {
    (void)unused;
    const staged_branch *branch = context;
    bl_value result = bl_apply(branch->f, branch->operands);
    return conforming(result, is_none(branch->like) ? result : bl_at(branch->like, 0),
                      branch->name);
}

static bl_value stage_switch(bl_value index, bl_value branches, staged_branch branch) {
    for (size_t i = 0; i < item_count(branches); i++) {
        branch.f = items_of(branches)[i];
        bl_value mask = dtype_code(index) != dtype_code(BL_BOOL) ? bl_eq(index, i)
                        : i                                      ? index
                                                                 : bl_logical_not(index);
        TRY(branch.like = stage_branch(mask, bl_fn(run_staged_branch, &branch), branch.like));
    }
    return bl_at(branch.like, 0);
}

static bl_value run_switch(bl_value index, bl_value branches, bl_value operands, const char *name) {
    TRY(index);
    TRY(branches);
    if (!is_tuple(operands))
        return fail_kind(operands, "the operands of a branch", "a tuple");
    if (is_tensor(index) && keeps_loops())
        return stage_switch(index, branches, (staged_branch){.operands = operands, .name = name});
    bl_value merged = BL_NONE;
    takers who = {0};
    for (size_t i = 0, taken = 0; i < item_count(branches) && !who.all; i++) {
        bool fixed = !is_tensor(index);
        TRY(takers_of(fixed ? bl_bool(bl_as_int(index) == (int64_t)i) : bl_eq(index, i), &who));
        if (!who.any && !who.all)
            continue;
        bl_value result = branch_call(&who, items_of(branches)[i], operands);
        TRY(merged = taken++ == 0 ? conforming(result, result, name)
                                  : merge(&who, conforming(result, merged, name), merged));
    }
    return merged;
}

bl_value bl_cond(bl_value predicate, bl_value if_true, bl_value if_false, bl_value operands) {
    bl_scope scope = bl_enter();
    bl_value index = as_mask(predicate, "cond: the predicate");
    bl_value branches = BL_TUPLE(checked_function(if_false, "cond: a branch"),
                                 checked_function(if_true, "cond: a branch"));
    return bl_leave(scope, run_switch(index, branches, operands, "cond: a branch's result"));
}

bl_value bl_switch(bl_value index, bl_value branches, bl_value operands) {
    TRY(index);
    if (!is_tuple(branches) || item_count(branches) == 0)
        return fail_kind(branches, "switch: the branches", "a tuple of one or more functions");
    for (size_t i = 0; i < item_count(branches); i++)
        TRY(checked_function(items_of(branches)[i], "switch: a branch"));
    bl_scope scope = bl_enter();
    index = as_position(index, (int64_t)item_count(branches) - 1, "switch: the index");
    return bl_leave(scope, run_switch(index, branches, operands, "switch: a branch's result"));
}

/* Loops ---------------------------------------------------------------------------------------- */

static bl_value own_tensor(bl_value leaf, void *unused) {
    (void)unused;
    return is_number(leaf) ? bl_full(BL_EMPTY, leaf) : copy_tensors(leaf, "preserve_format");
}

static bl_value first_carry(bl_value init, const char *name) {
    bl_value carry = tree_map(init, own_tensor, NULL);
    return conforming(carry, carry, name);
}

typedef struct while_loop {
    bl_value condition, body;
    int64_t iterations_left; /* negative for no bound */
    bool in_branch, done;
} while_loop;

static bl_value goes_on(const while_loop *loop, bl_value carry) {
    return as_mask(BL_CALL(loop->condition, carry), "while_loop: the condition's result");
}

typedef struct while_state {
    bl_value carry, mask; /* of the examples that go on */
} while_state;

/* In a branch the body gets a copy to write to, since finished examples still need the carry. */
static bl_value run_iteration(bl_value args, void *context) {
    const while_loop *loop = context;
    bl_value carry = loop->in_branch ? copy_tensors(args, "preserve_format") : args;
    carry = conforming(bl_apply(loop->body, carry), items_of(args)[0], "while_loop: the carry");
    return PACK(while_state, carry, goes_on(loop, carry));
}

static bl_value while_step(void *context, bl_value state) {
    TRY(check_interrupt());
    while_loop *loop = context;
    bl_value carry = UNPACK(while_state, state).carry;
    takers who;
    TRY(takers_of(UNPACK(while_state, state).mask, &who));
    loop->done = !who.any || loop->iterations_left == 0;
    if (loop->done)
        return state;
    loop->iterations_left -= loop->iterations_left > 0;
    loop->in_branch = who.floor != NULL;
    return merge(&who, branch_call(&who, bl_fn(run_iteration, loop), BL_TUPLE(carry)),
                 PACK(while_state, carry, bl_bool(false)));
}

static bl_value run_while(while_loop *loop, bl_value init) {
    TRY(checked_function(loop->condition, "while_loop: the condition"));
    TRY(checked_function(loop->body, "while_loop: the body"));
    bl_value carry = first_carry(init, "while_loop: the carry");
    bl_value mask = goes_on(loop, carry);
    if (!is_tensor(mask) || loop->iterations_left == 0 || !keeps_loops())
        return iterate(while_step, loop, &loop->done, PACK(while_state, carry, mask));
    loop->in_branch = true;
    return stage_while(bl_fn(run_iteration, loop), carry, mask, loop->iterations_left);
}

bl_value bl_while_loop(bl_value condition, bl_value body, bl_value init) {
    bl_scope scope = bl_enter();
    keep_double_precision(&body, &init, BL_NONE, false);
    return bl_leave(scope, bl_at(run_while(&(while_loop){condition, body, -1}, init), 0));
}

bl_value bl_while_loop_bounded(bl_value condition, bl_value body, bl_value init,
                               int64_t max_iterations) {
    if (max_iterations < 0)
        return fail("while_loop: max_iterations cannot be %" PRId64, max_iterations);
    bl_scope scope = bl_enter();
    keep_double_precision(&body, &init, BL_NONE, false);
    bl_value last = run_while(&(while_loop){condition, body, max_iterations}, init);
    bl_value mask = bl_at(last, 1);
    mask = bl_kind_of(mask) == BL_KIND_BOOL ? bl_scalar_tensor(mask, BL_BOOL) : mask;
    return bl_leave(scope, BL_TUPLE(bl_at(last, 0), mask));
}

typedef struct scan_loop {
    bl_value body, xs, steps;
    bl_value slices; /* for each leaf of xs, the tuple of its slices */
    int64_t length, count;
    bool reverse, in_branch, done;
    bl_value *ys;    /* each in a retained tuple; none for a step that nobody took */
    bl_value y_like; /* the latest of them */
} scan_loop;

static bl_value check_length(bl_value leaf, void *context) {
    scan_loop *loop = context;
    if (is_none(leaf))
        return leaf;
    if (!is_tensor(leaf) || bl_rank(leaf) == 0)
        return fail("scan: xs must hold tensors with a dim 0, not %s", describe(leaf));
    if (loop->length >= 0 && bl_size(leaf, 0) != loop->length)
        return fail("scan: the length is %" PRId64 ", but xs has %s", loop->length, describe(leaf));
    loop->length = bl_size(leaf, 0);
    return leaf;
}

static bl_value slice_up(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_unbind(leaf);
}

static bl_value slice_at(const scan_loop *loop, int64_t position) {
    size_t count = item_count(loop->slices);
    bl_value *leaves = scratch(count, sizeof *leaves);
    for (size_t i = 0; leaves && i < count; i++) {
        bl_value all = items_of(loop->slices)[i];
        leaves[i] = is_none(all) ? all : items_of(all)[position];
    }
    return leaves ? tree_unflatten(loop->xs, bl_tuple(count, leaves)) : OUT_OF_MEMORY;
}

/* Takes (carry, x, ...) and gives (carry, y). */
static bl_value run_scan_body(bl_value args, void *context) {
    const scan_loop *loop = context;
    bl_value carry = items_of(args)[0];
    bl_value pair =
        BL_CALL(loop->body, loop->in_branch ? copy_tensors(carry, "preserve_format") : carry,
                items_of(args)[1]);
    if (!is_tuple(pair) || item_count(pair) != 2)
        return fail_kind(pair, "scan: the body's result", "a tuple (carry, y)");
    bl_value y = items_of(pair)[1];
    return BL_TUPLE(
        conforming(items_of(pair)[0], carry, "scan: the carry"),
        conforming(y, is_none(loop->y_like) ? y : items_of(loop->y_like)[0], "scan: y"));
}

/* A later step may write to the carry, which must not change the ys so far. */
static bl_value apart_from_carry(bl_value leaf, void *carry) {
    bl_value leaves = bl_tree_leaves(*(bl_value *)carry);
    for (size_t i = 0; i < item_count(leaves); i++)
        if (share_memory(leaf, items_of(leaves)[i]))
            return bl_clone(leaf);
    return leaf;
}

static bl_value scan_step(void *context, bl_value carry) {
    TRY(check_interrupt());
    scan_loop *loop = context;
    int64_t position = loop->reverse ? loop->length - 1 - loop->count : loop->count;
    loop->done = ++loop->count == loop->length;
    takers who;
    TRY(takers_of(is_tensor(loop->steps) ? bl_gt(loop->steps, position)
                                         : bl_bool(bl_as_int(loop->steps) > position),
                  &who));
    if (!who.any && !who.all)
        return carry;
    loop->in_branch = who.floor != NULL;
    bl_value pair =
        branch_call(&who, bl_fn(run_scan_body, loop), BL_TUPLE(carry, slice_at(loop, position)));
    if (!who.all)
        pair = merge(&who, pair, BL_TUPLE(carry, tree_map(bl_at(pair, 1), zero_leaf, NULL)));
    carry = bl_at(pair, 0);
    bl_value y = BL_TUPLE(tree_map(bl_at(pair, 1), apart_from_carry, &carry));
    TRY(y);
    loop->y_like = loop->ys[position] = value_retain(y);
    return carry;
}

static bl_value no_slices(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_narrow(leaf, 0, 0, 0);
}

static bl_value no_examples(bl_value leaf, void *unused) {
    return is_none(leaf) ? leaf : no_slices(bl_unsqueeze(leaf, 0), unused);
}

static bl_value zero_rows(bl_value leaf, void *length) {
    if (is_none(leaf))
        return leaf;
    dims sizes = sizes_of(leaf);
    sizes.at[0] = *(int64_t *)length;
    return bl_new_zeros(leaf, dims_value(&sizes));
}

/* If no step ran, a vmap over no examples tells the shapes of the ys. */
static bl_value stack_ys(scan_loop *loop, bl_value carry) {
    TRY(carry);
    if (is_none(loop->y_like)) {
        loop->in_branch = true;
        bl_value body = bl_vmap(bl_fn(run_scan_body, loop), .randomness = BL_RANDOMNESS_DIFFERENT);
        bl_value pair = BL_CALL(body, tree_map(carry, no_examples, NULL),
                                tree_map(loop->xs, no_slices, NULL), bl_empty(0));
        return tree_map(bl_at(pair, 1), zero_rows, &loop->length);
    }
    bl_value zeros = BL_NONE;
    for (int64_t i = 0; i < loop->length; i++) {
        if (is_none(loop->ys[i])) {
            zeros = is_none(zeros) ? tree_map(loop->y_like, zero_leaf, NULL) : zeros;
            loop->ys[i] = value_retain(zeros);
        }
    }
    return bl_at(bl_stack_trees(bl_tuple((size_t)loop->length, loop->ys)), 0);
}

static bl_value run_scan(bl_value body, bl_value init, bl_value xs, const bl_scan_options *given) {
    bl_scan_options options;
    TRY(read_options("scan", body, given, &options, sizeof options));
    scan_loop loop = {body, xs, .length = -1, .reverse = options.reverse};
    if (!is_none(options.length)) {
        if (bl_kind_of(options.length) != BL_KIND_INT || bl_as_int(options.length) < 0)
            return fail_kind(options.length, "scan: the length", "an integer of 0 or more");
        loop.length = bl_as_int(options.length);
    }
    TRY(tree_map(xs, check_length, &loop));
    if (loop.length < 0)
        return fail("scan: xs holds no tensor, so give a length");
    if (loop.length > BL_MAX_SCAN_LENGTH)
        return fail("scan: the length is at most %d, not %" PRId64, BL_MAX_SCAN_LENGTH,
                    loop.length);
    TRY(loop.steps = is_none(options.steps)
                         ? bl_int(loop.length)
                         : as_position(options.steps, loop.length, "scan: the number of steps"));
    loop.in_branch = keeps_scan(loop.length, loop.steps);
    if (loop.in_branch)
        return stage_scan(bl_fn(run_scan_body, &loop), first_carry(init, "scan: the carry"),
                          &(scan_extent){xs, loop.steps, loop.length, loop.reverse});
    TRY(loop.slices = tree_map(bl_tree_leaves(xs), slice_up, NULL));
    loop.ys = scratch((size_t)loop.length, sizeof *loop.ys);
    if (!loop.ys)
        return OUT_OF_MEMORY;
    loop.done = loop.length == 0;
    bl_value carry = iterate(scan_step, &loop, &loop.done, first_carry(init, "scan: the carry"));
    bl_value result = BL_TUPLE(carry, stack_ys(&loop, carry));
    for (int64_t i = 0; i < loop.length; i++)
        value_release(loop.ys[i]);
    return result;
}

bl_value bl_scan_with(bl_value body, bl_value init, bl_value xs, const bl_scan_options *options) {
    bl_scope scope = bl_enter();
    keep_double_precision(&body, &init, xs, true);
    return bl_leave(scope, run_scan(body, init, xs, options));
}
