/* Batches whose examples disagree on what the function reads, and ragged ones. */
#include "tests/support/programs.h"

/* Of (w, x): runs one of two random programs, as often as x says. */
static bl_value run_branching(bl_value programs, bl_value args) {
    bl_value w = ARG(0), x = ARG(1);
    int64_t rounds = bl_as_int(bl_argmax(bl_select(x, 0, 0)));
    for (int64_t i = 0; i <= rounds; i++)
        x = bl_tanh(BL_CALL(bl_at(programs, bl_as_float(bl_sum(x)) > 0), w, x));
    while (bl_as_int(bl_gt(bl_max(bl_abs(x)), 0.3)))
        x = bl_mul(x, 0.5);
    return bl_add(bl_sum(bl_masked_select(x, bl_gt(x, 0))), bl_sum(bl_mv(w, bl_select(x, 0, 1))));
}

TEST_ROUNDS(random_programs_with_host_branches_match_the_loop, 8) {
    bl_set_fallback(BL_FALLBACK_ALLOW);
    bl_value loss = function_with_state(
        run_branching, BL_TUPLE(random_program((uint64_t)_i), random_program((uint64_t)_i + 100)));
    bl_value in_dims = BL_TUPLE(BL_NONE, 0), args = BL_TUPLE(RANDOM(3, 3), RANDOM(9, 2, 3));
    bl_value expected = loop(bl_grad(loss), in_dims, args),
             per_example = bl_vmap(bl_grad(loss), .in_dims = in_dims);
    assert_matches_loop(loss, in_dims, args);
    assert_close(bl_apply(per_example, args), expected);
    assert_close(bl_apply(bl_compile(per_example), args), expected);
    assert_close(bl_apply(bl_grad_norms(loss), args),
                 bl_sqrt(bl_sum(bl_square(expected), BL_TUPLE(1, 2))));
    assert_matches_loop(per_example, in_dims, BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3, 2, 3)));
}

FUNCTION(double_until_large) {
    bl_mul_(ARG(0), 2);
    while (bl_as_int(bl_lt(ARG(0), 10)))
        bl_mul_(ARG(0), 2);
    return bl_neg(ARG(0));
}

TEST(a_run_that_is_given_up_leaves_no_write) {
    bl_set_fallback(BL_FALLBACK_ALLOW);
    bl_value xs = f32("[1, 3, 4, 20, 3]");
    assert_close(BL_CALL(bl_vmap(FN(double_until_large)), xs), f32("[-16, -12, -16, -40, -12]"));
    assert_close(xs, f32("[16, 12, 16, 40, 12]"));
}

FUNCTION(add_through_pointer) {
    float *first = bl_data_ptr(ARG(0));
    if (first)
        *first += 1;
    return bl_sum(ARG(0));
}

TEST(each_example_gets_its_own_memory) {
    bl_set_fallback(BL_FALLBACK_ALLOW);
    bl_value xs = f32("[[1, 2], [1, 2], [5, 6]]");
    assert_close(BL_CALL(bl_vmap(FN(add_through_pointer)), xs), f32("[4, 4, 12]"));
    assert_close(xs, f32("[[2, 2], [2, 2], [6, 6]]"));
}

FUNCTION(scaled_sum) {
    return bl_mul(ARG(0), bl_sum(ARG(1)));
}

TEST(a_ragged_batch_maps_and_clips) {
    bl_value xs = bl_ragged(BL_TUPLE(f32("[1, 2]"), f32("[5]"), f32("[-1, 0.5]")));
    assert_close(BL_CALL(bl_vmap(bl_op("sum")), xs), f32("[3, 5, -0.5]"));
    assert_close(BL_CALL(bl_vmap(bl_op("neg")), xs),
                 BL_TUPLE(f32("[-1, -2]"), f32("[-5]"), f32("[1, -0.5]")));
    assert_close(BL_CALL(bl_clipped_grad(FN(scaled_sum), 1), f32("2"), xs),
                 BL_TUPLE(f32("1.5"), f32("[3, 5, 0.5]")));
    assert_fails(bl_ragged(BL_TUPLE(1, 2)), "example 0 must be a tensor");
    assert_fails(BL_CALL(bl_vmap(bl_op("sum")), bl_ragged(BL_EMPTY)), "no examples");
}

TEST(a_memory_budget_gives_the_same_results) {
    bl_value f = bl_grad(random_loss(3)), in_dims = BL_TUPLE(BL_NONE, 0);
    bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(40, 2, 3));
    assert_close(bl_apply(bl_vmap(f, .in_dims = in_dims, .memory_budget = 8000), args),
                 loop(f, in_dims, args));
    assert_fails(bl_vmap(f, .chunk_size = 1, .memory_budget = 1), "not both");
    assert_fails(bl_jacrev(f, .memory_budget = -1), "must be positive");
}
