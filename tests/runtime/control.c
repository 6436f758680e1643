/* cond, switch, while_loop and scan. */
#include "tests/support/programs.h"

#include <math.h>

#define BOTH BL_TUPLE(0, 1)

FUNCTION(twice) {
    return bl_mul(ARG(0), 2);
}

FUNCTION(zero) {
    return bl_zeros_like(ARG(0));
}

FUNCTION(twice_or_negated) {
    return bl_cond(bl_gt(bl_sum(ARG(0)), 0), FN(twice), bl_op("neg"), args);
}

FUNCTION(reads_on_the_host) {
    return bl_item(bl_gt(bl_sum(ARG(0)), 0));
}

FUNCTION(root_or_zero) {
    return bl_cond(bl_ge(ARG(0), 0), bl_op("sqrt"), FN(zero), args);
}

static bl_value run_summed(bl_value f, bl_value args) {
    return bl_sum(bl_apply(f, args));
}

static bl_value summed(bl_value f) {
    return function_with_state(run_summed, f);
}

TEST(each_example_takes_its_own_branch) {
    bl_value xs = f32("[[1, 2], [-3, 1]]"), f = bl_vmap(FN(twice_or_negated));
    assert_close(BL_CALL(f, xs), f32("[[2, 4], [3, -1]]"));
    assert_close(BL_CALL(f, bl_abs(xs)), f32("[[2, 4], [6, 2]]"));
    assert_close(BL_CALL(f, bl_narrow(xs, 0, 0, 0)), bl_empty(BL_TUPLE(0, 2)));
    assert_close(BL_CALL(bl_vmap(FN(twice_or_negated), .chunk_size = 1), xs), BL_CALL(f, xs));
    assert_fails(BL_CALL(bl_vmap(FN(reads_on_the_host)), xs), "cond");
}

TEST(the_branch_not_taken_leaves_no_nan) {
    bl_value f = FN(root_or_zero), xs = f32("[4, -1]");
    assert_close(BL_CALL(bl_vmap(bl_grad(f)), xs), f32("[0.25, 0]"));
    assert_close(BL_CALL(bl_grad(summed(bl_vmap(f))), xs), f32("[0.25, 0]"));
    assert_close(BL_CALL(bl_vmap(bl_jacfwd(f)), xs), f32("[0.25, 0]"));
    assert_close(BL_CALL(bl_vmap(bl_hessian(f)), xs), f32("[-0.03125, 0]"));
    assert_close(BL_CALL(bl_vmap(bl_grad(bl_grad(f))), xs), f32("[-0.03125, 0]"));
}

/* Test functions take (w, x), and their branches capture both through their state. */
static bl_value root_of_product(bl_value captured, bl_value args) {
    (void)args;
    return bl_sqrt(bl_mul(bl_at(captured, 0), bl_at(captured, 1)));
}

static bl_value plain_product(bl_value captured, bl_value args) {
    (void)args;
    return bl_mul(bl_at(captured, 0), bl_at(captured, 1));
}

FUNCTION(root_or_product) {
    return bl_cond(bl_ge(ARG(1), 0), function_with_state(root_of_product, args),
                   function_with_state(plain_product, args), BL_EMPTY);
}

TEST(an_infinite_slope_stays_with_its_example) {
    bl_value f = FN(root_or_product), shared_w = BL_TUPLE(BL_NONE, 0), w = f64("1");
    bl_value each =
        BL_CALL(bl_vmap(bl_grad(f, .argnums = BOTH), .in_dims = shared_w), w, f64("[0, -3, 4]"));
    assert_close(bl_narrow(bl_at(each, 0), 0, 1, 2), f64("[-3, 1]"));
    assert_close(bl_narrow(bl_at(each, 1), 0, 1, 2), f64("[1, 0.25]"));
    ck_assert(isinf(bl_as_float(bl_select(bl_at(each, 1), 0, 0))));

    bl_value by_group =
        bl_vmap(bl_grad(summed(bl_vmap(f, .in_dims = shared_w))), .in_dims = shared_w);
    bl_value groups = BL_CALL(by_group, w, f64("[[0, 1], [-1, -2], [-3, 4]]"));
    assert_close(bl_narrow(groups, 0, 1, 2), f64("[-3, -2]"));
}

/* Each of these is smooth near its inputs, has NaN where it must not run, and gives a scalar. */

static bl_value logarithm(bl_value captured, bl_value args) {
    return bl_mul(bl_log(bl_sum(bl_at(captured, 1))),
                  bl_sum(bl_sin(bl_matmul(ARG(0), bl_at(captured, 0)))));
}

static bl_value program(bl_value captured, bl_value args) {
    (void)args;
    return bl_mul(bl_sqrt(bl_neg(bl_sum(bl_at(captured, 1)))), bl_apply(random_loss(3), captured));
}

FUNCTION(branching) {
    return bl_cond(bl_gt(bl_sum(ARG(1)), 0), function_with_state(logarithm, args),
                   function_with_state(program, args), BL_TUPLE(ARG(1)));
}

FUNCTION(above_one) {
    return bl_gt(bl_get(ARG(0), "size"), 1);
}

static bl_value shrink(bl_value captured, bl_value args) {
    bl_value size = bl_get(ARG(0), "size"), h = bl_get(ARG(0), "h");
    h = bl_tanh(bl_add(bl_matmul(h, bl_at(captured, 0)), bl_sqrt(bl_sub(size, 1))));
    return BL_DICT("h", bl_add(h, branching(captured, NULL)), "size", bl_mul(size, 0.4));
}

FUNCTION(looping) {
    bl_value init = BL_DICT("size", bl_square(bl_sum(ARG(1))), "h", ARG(1));
    return bl_sum(
        bl_get(bl_while_loop(FN(above_one), function_with_state(shrink, args), init), "h"));
}

static bl_value recur(bl_value w, bl_value args) {
    bl_value h = bl_tanh(bl_add(bl_matmul(w, ARG(0)), ARG(1)));
    return BL_TUPLE(h, bl_sum(bl_square(h)));
}

FUNCTION(scanning) {
    bl_value steps = bl_sum(bl_gt(bl_select(ARG(1), 1, 0), 0));
    bl_value used = bl_unsqueeze(bl_lt(bl_arange(2), steps), 1);
    bl_value both = bl_scan(function_with_state(recur, ARG(0)), bl_select(ARG(0), 0, 0),
                            bl_where(used, ARG(1), (double)NAN), .steps = steps);
    return bl_add(bl_sum(bl_at(both, 0)), bl_sum(bl_cumsum(bl_at(both, 1), 0)));
}

FUNCTION(switching) {
    bl_value branches = BL_TUPLE(FN(scanning), random_loss(5), FN(looping));
    return bl_switch(bl_argmax(bl_select(ARG(1), 0, 1)), branches, args);
}

static const bl_callback programs[] = {branching, looping, scanning, switching};

static bl_value run_looped(bl_value state, bl_value args) {
    return loop(bl_at(state, 0), bl_at(state, 1), args);
}

static bl_value looped(bl_value f, bl_value in_dims) {
    return function_with_state(run_looped, BL_TUPLE(f, in_dims));
}

static bl_value run_slope(bl_value state, bl_value args) {
    return bl_at(BL_CALL(bl_jvp(bl_at(state, 0), .argnums = BOTH), args, bl_at(state, 1)), 1);
}

static bl_value slope(bl_value f, bl_value along) {
    return function_with_state(run_slope, BL_TUPLE(f, along));
}

static bl_value gradient(bl_value f) {
    return bl_grad(f, .argnums = BOTH);
}

TEST_ROUNDS(derivatives_inside_and_outside_vmap_match_the_loop, COUNT_OF(programs)) {
    bl_value f = bl_fn(programs[_i], NULL), in_dims = BL_TUPLE(BL_NONE, 0);
    bl_value args = BL_TUPLE(bl_mul(RANDOM(3, 3), 0.5), RANDOM(5, 2, 3));
    bl_value one_way = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3));
    assert_matches_loop(f, in_dims, args);
    assert_matches_loop(gradient(f), in_dims, args);
    assert_matches_loop(slope(f, one_way), in_dims, args);
    assert_matches_loop(slope(gradient(f), one_way), in_dims, args);
    assert_matches_loop(gradient(slope(f, one_way)), in_dims, args);

    bl_value along = BL_TUPLE(RANDOM(3, 3), RANDOM(5, 2, 3));
    bl_value total = summed(bl_vmap(f, .in_dims = in_dims)), plain = summed(looped(f, in_dims));
    assert_close(bl_apply(gradient(total), args), bl_apply(gradient(plain), args));
    assert_close(bl_apply(slope(total, along), args), bl_apply(slope(plain, along), args));
    assert_close(bl_apply(slope(total, along), args), finite_difference(plain, args, along));
    bl_value curvature = finite_difference(gradient(plain), args, along);
    assert_close(bl_apply(slope(gradient(total), along), args), curvature);
    assert_close(bl_apply(gradient(slope(total, along)), args), curvature);
}

static bl_value run_norm_of_gradient(bl_value f, bl_value args) {
    return bl_sum(bl_square(bl_apply(bl_grad(f), args)));
}

TEST_ROUNDS(nested_vmaps_match_nested_loops, COUNT_OF(programs) * 3) {
    const bl_value outer[] = {BL_TUPLE(BL_NONE, 0), BL_TUPLE(0, 0), BL_TUPLE(0, BL_NONE)};
    bl_value f = bl_fn(programs[_i / 3], NULL), inner = BL_TUPLE(BL_NONE, 0), dims = outer[_i % 3];
    bl_value xs = RANDOM(2, 3, 2, 3);
    assert_ok(bl_abs_(bl_select(xs, 0, 0))); /* a group in which nobody takes some branches */
    bl_value args = BL_TUPLE(bl_mul(_i % 3 == 0 ? RANDOM(3, 3) : RANDOM(2, 3, 3), 0.5),
                             _i % 3 == 2 ? bl_select(xs, 0, 1) : xs);
    bl_value g = function_with_state(run_norm_of_gradient, summed(bl_vmap(f, .in_dims = inner)));
    bl_value plain = function_with_state(run_norm_of_gradient, summed(looped(f, inner)));
    assert_close(bl_apply(bl_vmap(bl_vmap(gradient(f), .in_dims = inner), .in_dims = dims), args),
                 loop(looped(gradient(f), inner), dims, args));
    assert_close(bl_apply(gradient(summed(bl_vmap(g, .in_dims = dims))), args),
                 bl_apply(gradient(summed(looped(plain, dims))), args));
}

TEST_ROUNDS(compile_bakes_in_no_choice, COUNT_OF(programs)) {
    bl_value f = gradient(bl_fn(programs[_i], NULL));
    bl_value batched = bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0));
    bl_value one = bl_compile(f), many = bl_compile(batched), w = bl_mul(RANDOM(3, 3), 0.5);
    for (int round = 0; round < 4; round++) {
        bl_value xs = round == 0 ? bl_abs(RANDOM(3, 2, 3)) : RANDOM(3, 2, 3);
        bl_value x = bl_clone(bl_select(xs, 0, 0));
        assert_close(BL_CALL(one, w, x), BL_CALL(f, w, x));
        assert_close(BL_CALL(many, w, xs), BL_CALL(batched, w, xs));
    }
}

TEST_ROUNDS(gradient_norms_follow_each_examples_path, COUNT_OF(programs)) {
    bl_value f = bl_fn(programs[_i], NULL), norms = bl_grad_norms(f), w = bl_mul(RANDOM(3, 3), 0.5);
    for (int round = 0; round < 3; round++) {
        bl_value xs = round == 0 ? bl_abs(RANDOM(4, 2, 3)) : RANDOM(4, 2, 3);
        bl_value each = loop(bl_grad(f), BL_TUPLE(BL_NONE, 0), BL_TUPLE(w, xs));
        assert_close(BL_CALL(norms, w, xs), bl_linalg_vector_norm(each, 2, BL_TUPLE(1, 2)));
    }
}

FUNCTION(counted_root) {
    ++*(int *)context;
    return root_or_zero(args, NULL);
}

TEST(a_compiled_cond_replays_when_other_examples_take_the_branches) {
    int calls = 0;
    bl_value f = bl_compile(bl_vmap(bl_grad(bl_fn(counted_root, &calls))));
    assert_close(BL_CALL(f, f32("[4, -1, -1]")), f32("[0.25, 0, 0]"));
    assert_close(BL_CALL(f, f32("[-4, 1, 4]")), f32("[0, 0.5, 0.25]"));
    ck_assert_int_eq(calls, 1);
}

static bl_value look_up(bl_value table, bl_value args) {
    return bl_take(table, ARG(0));
}

FUNCTION(lookup_if_in_range) {
    return bl_cond(bl_lt(ARG(1), 2), function_with_state(look_up, ARG(0)), FN(zero),
                   BL_TUPLE(ARG(1)));
}

FUNCTION(cholesky_if_positive) {
    return bl_cond(bl_gt(bl_trace(ARG(0)), 0), bl_op("linalg_cholesky"), FN(zero), args);
}

TEST(only_an_example_that_takes_a_branch_can_fail_in_it) {
    bl_value lookup = bl_vmap(FN(lookup_if_in_range), .in_dims = BL_TUPLE(BL_NONE, 0));
    assert_close(BL_CALL(lookup, i64("[7, 8]"), i64("[99, 1, 0]")), i64("[0, 8, 7]"));
    assert_fails(BL_CALL(lookup, i64("[7, 8]"), i64("[99, -9, 0]")), "take");
    bl_value matrices = f64("[[[-1, 0], [0, -1]], [[4, 2], [2, 5]]]");
    assert_matches_loop(bl_grad(summed(FN(cholesky_if_positive))), bl_int(0), BL_TUPLE(matrices));
}

static bl_value in_branch(bl_value f, bl_value args) {
    return bl_cond(bl_gt(bl_sum(ARG(0)), 0), f, FN(twice), args);
}

static bl_value if_positive(bl_value f) {
    return function_with_state(in_branch, f);
}

FUNCTION(steep_vjp) {
    return BL_TUPLE(bl_div(bl_mul(ARG(2), 5), ARG(1)));
}

static bl_value call_on_state(bl_value state, bl_value args) {
    (void)args;
    return BL_CALL(bl_at(state, 0), bl_at(state, 1));
}

FUNCTION(pullback_from_outside) {
    bl_value pullback = bl_at(BL_CALL(bl_vjp(bl_op("sqrt")), ARG(0)), 1);
    return in_branch(function_with_state(call_on_state, BL_TUPLE(pullback, ARG(0))), args);
}

TEST(transforms_and_custom_rules_work_inside_a_branch) {
    bl_value xs = f64("[[4, 1], [-1, -9], [1, 16]]"), root = bl_op("sqrt");
    const bl_value inner[] = {bl_vmap(FN(root_or_zero)), bl_grad(summed(root)),
                              bl_custom(root, .vjp = FN(steep_vjp))};
    for (size_t i = 0; i < COUNT_OF(inner); i++) {
        bl_value f = summed(if_positive(inner[i]));
        assert_matches_loop(bl_grad(f), bl_int(0), BL_TUPLE(xs));
        assert_close(BL_CALL(bl_grad(summed(bl_vmap(f))), xs), BL_CALL(bl_vmap(bl_grad(f)), xs));
    }
    assert_matches_loop(FN(pullback_from_outside), bl_int(0), BL_TUPLE(xs));
}

static bl_value holds_its_weight(bl_value w, bl_value args) {
    return root_or_product(BL_TUPLE(w, ARG(0)), NULL);
}

TEST(a_branch_sees_substituted_tensors) {
    bl_value w = f64("1"), f = bl_substitute(function_with_state(holds_its_weight, w), w);
    assert_close(BL_CALL(bl_vmap(bl_grad(f)), f64("[-2, 4]"), f64("[-3, 1]")), f64("[-3, 0.25]"));
}

FUNCTION(writes_through_a_view) {
    return bl_zero_(bl_view(ARG(0), -1));
}

FUNCTION(writes_to_a_copy) {
    return bl_add_(bl_clone(ARG(0)), 1);
}

static bl_value writes_to_state(bl_value tensor, bl_value args) {
    (void)args;
    return bl_add_(tensor, 1);
}

FUNCTION(writes_to_a_local) {
    return in_branch(function_with_state(writes_to_state, bl_zeros(1)), args);
}

TEST(a_branch_writes_only_to_its_own_tensors) {
    bl_value xs = f32("[[1], [-1]]"), shared = f32("[0]");
    assert_close(BL_CALL(bl_vmap(if_positive(FN(writes_to_a_copy))), xs), f32("[[2], [-2]]"));
    const bl_value writers[] = {if_positive(FN(writes_through_a_view)), FN(writes_to_a_local),
                                if_positive(function_with_state(writes_to_state, shared))};
    for (size_t i = 0; i < COUNT_OF(writers); i++) {
        assert_fails(BL_CALL(bl_vmap(writers[i]), xs), "made outside a branch");
        assert_fails(BL_CALL(bl_vmap(writers[i]), bl_abs(xs)), "made outside a branch");
    }
    assert_close(BL_TUPLE(xs, shared), BL_TUPLE(f32("[[1], [-1]]"), f32("[0]")));
}

TEST(a_branch_draws_as_the_vmap_says) {
    bl_value f = if_positive(bl_op("rand_like")), xs = f32("[1, -1, 1]");
    bl_value same = BL_CALL(bl_vmap(f, .randomness = BL_RANDOMNESS_SAME), xs);
    bl_value different = BL_CALL(bl_vmap(f, .randomness = BL_RANDOMNESS_DIFFERENT), xs);
    assert_close(bl_select(same, 0, 0), bl_select(same, 0, 2));
    ck_assert(difference(bl_select(different, 0, 0), bl_select(different, 0, 2), 0));
    assert_close(bl_select(different, 0, 1), f32("-2"));
    assert_fails(BL_CALL(bl_vmap(f), xs), "randomness");
}

FUNCTION(sum_over_rows) {
    return bl_axis_sum(ARG(0), "row");
}

FUNCTION(if_any_positive) {
    return bl_cond(bl_gt(bl_axis_max(ARG(0), "row"), 0), FN(sum_over_rows), FN(twice), args);
}

FUNCTION(by_position) {
    return bl_take(f32("[7]"), bl_axis_index("row"));
}

TEST(a_collective_needs_all_of_its_axis_in_the_branch) {
    bl_value xs = f32("[[1, -3], [-1, -2]]"), x = f32("[1, -3]");
    assert_close(BL_CALL(bl_vmap(bl_vmap(FN(if_any_positive), .axis_name = "row")), xs),
                 f32("[[-2, -2], [-2, -4]]"));
    assert_close(BL_CALL(bl_vmap(if_positive(FN(by_position)), .axis_name = "row"), x),
                 f32("[7, -6]"));
    assert_fails(BL_CALL(bl_vmap(if_positive(FN(sum_over_rows)), .axis_name = "row"), x),
                 "only some of its examples");
}

FUNCTION(below_ten) {
    return bl_lt(ARG(0), 10);
}

FUNCTION(double_in_place) {
    return bl_mul_(ARG(0), 2);
}

FUNCTION(doubled_up_to_ten) {
    return bl_while_loop_bounded(FN(below_ten), FN(double_in_place), ARG(0), bl_as_int(ARG(1)));
}

TEST(a_bounded_loop_says_whom_it_cut_short) {
    bl_value f = bl_vmap(FN(doubled_up_to_ten), .in_dims = BL_TUPLE(0, BL_NONE));
    bl_value xs = i64("[0, 1, 2, 6, 11]");
    assert_close(BL_CALL(f, xs, 3),
                 BL_TUPLE(i64("[0, 8, 16, 12, 11]"), bools("[true, true, false, false, false]")));
    assert_close(BL_CALL(f, xs, 0),
                 BL_TUPLE(i64("[0, 1, 2, 6, 11]"), bools("[true, true, true, true, false]")));
    assert_close(BL_CALL(FN(doubled_up_to_ten), i64("3"), 9), BL_TUPLE(i64("12"), bools("false")));
    assert_close(bl_at(BL_CALL(f, bl_narrow(xs, 0, 0, 0), 3), 0), bl_empty(0, BL_INT64));
}

FUNCTION(accumulate) {
    bl_value total = bl_add_(ARG(0), is_none(ARG(1)) ? bl_int(1) : ARG(1));
    return BL_TUPLE(total, total);
}

FUNCTION(suffix_sums) {
    return bl_scan(FN(accumulate), f32("0"), ARG(0), .steps = ARG(1), .reverse = true);
}

TEST(scan_stacks_what_each_step_gives) {
    bl_value xs = f32("[1, 2, 4]"), start = f32("0"), body = FN(accumulate);
    assert_close(bl_scan(body, start, xs), BL_TUPLE(f32("7"), f32("[1, 3, 7]")));
    assert_close(bl_scan(body, start, BL_NONE, .length = bl_int(2)),
                 BL_TUPLE(f32("2"), f32("[1, 2]")));
    assert_close(bl_scan(body, start, bl_empty(0)), BL_TUPLE(f32("0"), bl_empty(0)));
    bl_value f = bl_vmap(FN(suffix_sums), .in_dims = BL_TUPLE(BL_NONE, 0));
    assert_close(BL_CALL(f, xs, i64("[2, 0, 1]")),
                 BL_TUPLE(f32("[3, 0, 1]"), f32("[[3, 2, 0], [0, 0, 0], [1, 0, 0]]")));
    assert_close(BL_CALL(f, xs, i64("[0, 0]")), BL_TUPLE(f32("[0, 0]"), bl_zeros(BL_TUPLE(2, 3))));
    assert_fails(BL_CALL(f, xs, i64("[0, 4]")), "from 0 to 3");
}

TEST(running_out_of_memory_is_an_error) {
    bl_value f = bl_vmap(bl_grad(FN(root_or_zero))), xs = f32("[4, -1]");
    assert_ok(BL_CALL(f, xs));
    for (size_t nth = 1, unused = 0; unused == 0; nth++) {
        bl_scope outer = bl_enter(), scope = bl_enter();
        memory_fail_at(nth);
        bl_value result = bl_leave(scope, BL_CALL(f, xs));
        unused = memory_fail_at(0);
        if (bl_failed(result))
            ck_assert_msg(strstr(bl_message(result), "memory"), "%s", bl_message(result));
        else
            assert_close(result, f32("[0.25, 0]"));
        bl_leave(outer, BL_NONE);
    }
}

FUNCTION(choose_by_index) {
    return bl_switch(ARG(0), BL_TUPLE(FN(twice), FN(zero)), args);
}

TEST(bad_arguments_are_named) {
    bl_value x = f32("[1, 2]"), one = BL_TUPLE(x), f = FN(twice), yes = bl_bool(true);
    assert_close(bl_cond(yes, f, bl_op("rand"), one), f32("[2, 4]"));
    assert_fails(bl_cond(bl_gt(x, 0), f, f, one), "one element, not bool[2]");
    assert_fails(bl_cond(f32("1"), f, f, one), "the predicate must be a bool");
    assert_fails(bl_cond(yes, f, x, one), "must be a function");
    assert_fails(bl_cond(yes, f, f, x), "must be a tuple");
    assert_fails(bl_cond(bl_error("earlier"), f, f, one), "earlier");
    assert_fails(BL_CALL(bl_vmap(if_positive(bl_op("sum"))), f32("[[1], [-1]]")),
                 "must match the earlier float32[1]");
    assert_fails(BL_CALL(bl_vmap(FN(choose_by_index)), i64("[0, 2]")), "from 0 to 1");
    assert_fails(bl_switch(bl_int(-1), BL_TUPLE(f), one), "out of range");
    assert_fails(bl_switch(bl_int(0), BL_EMPTY, one), "one or more functions");
    assert_close(bl_while_loop(FN(below_ten), f, bl_int(1)), i64("16"));
    assert_fails(bl_while_loop(FN(below_ten), f, bl_string("1")), "must be a tensor or none");
    assert_fails(bl_while_loop(f, f, x), "the condition's result");
    assert_fails(bl_while_loop(FN(below_ten), bl_op("sqrt"), i64("1")), "the earlier int64[]");
    assert_fails(bl_while_loop_bounded(FN(below_ten), f, x, -1), "max_iterations");
    assert_fails(bl_scan(f, x, x), "a tuple (carry, y)");
    assert_fails(bl_scan(f, x, BL_NONE), "give a length");
    assert_fails(bl_scan(f, x, BL_TUPLE(x, f32("[1]"))), "the length is 2");
    assert_fails(bl_scan(f, x, BL_NONE, .length = bl_int(INT64_MAX)), "at most");
}

static bl_value update_statistics(bl_value args, void *mean) {
    return bl_at(bl_batch_norm_update_stats(bl_at(args, 0), *(bl_value *)mean, bl_ones(2), 0.5), 0);
}

FUNCTION(updates_in_a_branch) {
    bl_value mean = bl_at(args, 2), branch = bl_fn(update_statistics, &mean);
    return bl_cond(bl_at(args, 0), branch, branch, BL_TUPLE(bl_at(args, 1)));
}

TEST(a_write_that_the_schema_hides_is_refused_in_a_branch) {
    bl_value taken = bl_gt(f32("[1, -1]"), 0);
    assert_fails(BL_CALL(bl_vmap(FN(updates_in_a_branch)), taken, RANDOM(2, 4, 2), RANDOM(2, 2)),
                 "cannot write into `running_mean`");
}
