/* The checker: vmap against the loop. */
#include "check/check.h"

#include "dispatch/options.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/diagnose.h>
#include <batchlift/ops.h>

static double tolerance_for(bl_value tensor) {
    size_t bytes = dtype_size(tensor) / (is_complex(tensor) ? 2 : 1);
    if (!is_floating(tensor) && !is_complex(tensor))
        return 0;
    return bytes >= 8 ? 1e-9 : bytes == 4 ? 1e-4 : 3e-2;
}

static bl_value compare_leaves(bl_value actual, bl_value expected, double tolerance) {
    if (!is_tensor(actual) || !is_tensor(expected))
        return bl_same(actual, expected)
                   ? BL_NONE
                   : format_string("is %s instead of %s", describe(actual), describe(expected));
    if (dtype_code(actual) != dtype_code(expected) ||
        !bl_same(bl_shape(actual), bl_shape(expected)))
        return format_string("is %s instead of %s", describe(actual), describe(expected));
    if (bl_numel(actual) == 0)
        return BL_NONE;
    tolerance = tolerance > 0 ? tolerance : tolerance_for(expected);
    actual = cast(actual, BL_COMPLEX128);
    expected = cast(expected, BL_COMPLEX128);
    double scale = bl_as_float(bl_max(bl_nan_to_num(bl_abs(expected), 0.0, 0.0)));
    bl_value close = bl_isclose(actual, expected, 0.0, tolerance * (scale + tolerance), true);
    if (bl_as_int(bl_all(close)))
        return BL_NONE;
    bl_value gaps = bl_masked_fill(bl_abs(bl_sub(actual, expected)), close, 0);
    return format_string("is off by up to %.3g, in values up to %.3g", bl_as_float(bl_max(gaps)),
                         scale);
}

bl_value compare_trees(bl_value actual, bl_value expected, double tolerance) {
    bl_value leaves = tree_leaves_like(expected, actual, "the result");
    bl_value wanted = bl_tree_leaves(expected);
    TRY(leaves);
    for (size_t i = 0; i < item_count(wanted); i++) {
        bl_value how = compare_leaves(items_of(leaves)[i], items_of(wanted)[i], tolerance);
        if (!is_none(how))
            return bl_failed(how) ? how : format_string("result %zu %s", i, bl_as_string(how));
    }
    return BL_NONE;
}

bl_value detached_copies(bl_value tree) {
    return copy_tensors(bl_stop_gradient(tree), "preserve_format");
}

typedef struct example_choice {
    int64_t index, size;
} example_choice;

static bl_value choose_leaf(bl_value leaf, bl_value dim, const tree_path *path, void *context) {
    (void)path;
    example_choice *choice = context;
    if (is_none(dim) || is_none(leaf))
        return leaf;
    choice->size = bl_size(leaf, bl_as_int(dim));
    return choice->size ? bl_select(leaf, dim, choice->index) : fail("check: the batch is empty");
}

static bl_value example_at(bl_value args, bl_value in_dims, example_choice *choice) {
    return detached_copies(tree_map_prefix(args, in_dims, "check: in_dims", choose_leaf, choice));
}

static bl_value run_loop(bl_value f, bl_value args, bl_value in_dims) {
    example_choice choice = {0, 1};
    bl_value results = BL_EMPTY;
    for (; choice.index < choice.size && !bl_failed(results); choice.index++) {
        bl_scope scope = bl_enter();
        results =
            tuple_append(results, bl_leave(scope, bl_apply(f, example_at(args, in_dims, &choice))));
    }
    return bl_stack_trees(results);
}

/* Compares each call that a rule serves with the loop, until one differs. */
typedef struct op_finder {
    batch_observer base;
    double tolerance;
    bl_value culprit; /* a retained string */
    bl_value actual, expected;
} op_finder;

static bl_value broadcast_leaf(bl_value args, void *unused) {
    (void)unused;
    bl_value result = items_of(args)[0], like = items_of(args)[1];
    bool shared = is_tensor(result) && is_tensor(like) && bl_rank(result) < bl_rank(like);
    return shared ? bl_expand_as(result, like) : result;
}

static bl_value compare_call(void *context) {
    const op_finder *self = context;
    bl_value expected = plain_tensors(self->expected);
    bl_value actual = plain_tensors(self->actual);
    return compare_trees(bl_tree_map(bl_fn(broadcast_leaf, NULL), BL_TUPLE(actual, expected)),
                         expected, self->tolerance);
}

static bl_value watch_op(batch_observer *base, batch_call *c,
                         bl_value (*proceed)(batch_call *c, batch_way *way)) {
    op_finder *self = (op_finder *)base;
    batch_way way;
    bl_value result = proceed(c, &way);
    if (way != WAY_RULE || !is_none(self->culprit) || bl_failed(result) || c->op->written_params ||
        op_is(c->op, UNINITIALISED))
        return result;
    batch_observe(NULL);
    bl_scope scope = bl_enter();
    self->actual = result;
    self->expected = batch_each_example(c);
    bl_value how = bl_leave(scope, run_unseen(compare_call, self));
    batch_observe(base);
    if (!is_none(how))
        self->culprit =
            value_retain(format_string("%s, whose %s", describe_call(c->op, c->given),
                                       bl_failed(how) ? bl_message(how) : bl_as_string(how)));
    return result;
}

static bl_value check_vmap(bl_value f, bl_value args, const bl_check_options *options) {
    bl_value mapped = bl_vmap(f, .in_dims = options->in_dims);
    bl_value actual = bl_apply(mapped, detached_copies(args));
    TRY(actual);
    bl_value expected = run_loop(f, args, options->in_dims);
    if (bl_failed(expected))
        return fail_within(expected, "check: vmap gives a result, but the loop fails");
    bl_value how = compare_trees(actual, expected, options->tolerance);
    if (is_none(how) || bl_failed(how))
        return how;
    op_finder finder = {{watch_op}, options->tolerance, BL_NONE};
    batch_observer *previous = batch_observe(&finder.base);
    bl_apply(mapped, detached_copies(args));
    batch_observe(previous);
    bl_value error =
        is_none(finder.culprit)
            ? fail("check: vmap differs from the loop: %s. No single op differs, so look at custom "
                   "rules, and at state that the function keeps between calls",
                   bl_as_string(how))
            : fail("check: vmap differs from the loop: %s. The first op that differs is %s",
                   bl_as_string(how), bl_as_string(finder.culprit));
    value_release(finder.culprit);
    return error;
}

static bl_value check(bl_value f, bl_value args, const bl_check_options *given) {
    bl_check_options options;
    TRY(read_options("check", f, given, &options, sizeof options));
    if (!is_tuple(args))
        return fail_kind(args, "the second argument of bl_check", "a tuple of arguments");
    if (level_current())
        return fail("check reads values, so it cannot run inside a transform");
    if (!(options.tolerance >= 0))
        return fail("check: the tolerance must be positive");
    options.in_dims = is_default(options.in_dims) ? bl_int(0) : integer_option(options.in_dims);
    TRY(check_vmap(f, args, &options));
    if (is_none(options.argnums) && !is_default(options.argnums))
        return BL_NONE;
    return check_derivatives(f, example_at(args, options.in_dims, &(example_choice){0}),
                             integer_option(options.argnums), options.tolerance);
}

bl_value bl_check_with(bl_value f, bl_value args, const bl_check_options *options) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, check(f, args, options));
}
