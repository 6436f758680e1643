/* vmap's arguments, results, chunks and errors. */
#include "tests/support/programs.h"

FUNCTION(affine) {
    bl_value p = ARG(0);
    return BL_DICT("y", bl_add(bl_mv(bl_get(p, "w"), ARG(1)), bl_get(p, "b")), "b", bl_get(p, "b"));
}

TEST(trees_are_mapped_on_any_axis) {
    bl_value params = BL_DICT("w", RANDOM(2, 5, 3), "b", RANDOM(2));
    bl_value in_dims = BL_TUPLE(BL_DICT("b", BL_NONE, "w", 1), -1),
             args = BL_TUPLE(params, RANDOM(3, 5));
    assert_matches_loop(FN(affine), in_dims, args);
    bl_value placed = bl_apply(
        bl_vmap(FN(affine), .in_dims = in_dims, .out_dims = BL_DICT("y", -1, "b", BL_NONE)), args);
    assert_close(placed, BL_DICT("y", bl_t(bl_get(loop(FN(affine), in_dims, args), "y")), "b",
                                 bl_get(params, "b")));
}

FUNCTION(times_captured) {
    return bl_mul(ARG(0), *(bl_value *)context);
}

FUNCTION(outer_row) {
    bl_value x = ARG(0);
    return BL_CALL(bl_vmap(bl_fn(times_captured, &x)), ARG(1));
}

TEST(vmaps_nest_and_capture) {
    assert_close(BL_CALL(bl_vmap(FN(outer_row), .in_dims = BL_TUPLE(0, BL_NONE)), f32("[1, 2]"),
                         f32("[3, 4, 5]")),
                 f32("[[3, 4, 5], [6, 8, 10]]"));
}

TEST(bad_arguments_name_their_cause) {
    bl_value add = bl_op("add"), x = f32("[1, 2]"), y = f32("[1, 2, 3]");
    assert_fails(BL_CALL(bl_vmap(add), x, y), "args[1] has 3 examples, but those before it have 2");
    assert_fails(BL_CALL(bl_vmap(add, .in_dims = bl_int(1)), x, x), "float32[2] has no such dim");
    assert_fails(BL_CALL(bl_vmap(add, .in_dims = BL_TUPLE(0)), x, x),
                 "in_dims is (0,), which does not match");
    assert_fails(bl_vmap(add, .in_dims = BL_TUPLE(0, "x")), "integers and nones");
    assert_fails(BL_CALL(bl_vmap(add, .in_dims = BL_NONE), x, x), "no argument is mapped");
    assert_fails(BL_CALL(bl_vmap(add), x, 1), "args[1] is 1, which cannot be mapped");
    assert_fails(BL_CALL(bl_vmap(add, .out_dims = bl_int(1)), x, x), "out_dims has 1");
    assert_fails(BL_CALL(bl_vmap(add, .out_dims = BL_NONE), x, x), "differs between examples");
    assert_fails(bl_vmap(x), "takes a function");
    assert_fails(bl_vmap(add, .chunk_size = -1), "chunk_size");
    assert_fails(bl_vmap_with(add, &(bl_vmap_options){0}), "`size`");
    assert_fails(BL_CALL(bl_vmap(bl_op("dot")), f32("[[1, 2]]"), f32("[[1, 2, 3]]")),
                 "vmap: dot(self: float32[2] per example, tensor: float32[3] per example)");
    assert_close(BL_CALL(bl_vmap_with(add, NULL), x, x), f32("[2, 4]"));
}

TEST(options_from_other_releases_work) {
    struct {
        bl_vmap_options known;
        int64_t newer;
    } later = {{.size = sizeof later}};
    assert_ok(bl_vmap_with(bl_op("neg"), &later.known));
    later.newer = 1;
    assert_fails(bl_vmap_with(bl_op("neg"), &later.known), "this release does not have");
    bl_vmap_options earlier = {.size = offsetof(bl_vmap_options, chunk_size), .chunk_size = -1};
    assert_ok(bl_vmap_with(bl_op("neg"), &earlier));
}

FUNCTION(leak) {
    bl_value *leaked = context;
    leaked[0] = bl_keep(bl_neg(ARG(0)));
    leaked[1] = bl_keep(bl_mul(bl_ones(2), 2));
    return bl_sum(ARG(0));
}

TEST_ROUNDS(an_escaped_tensor_is_an_error_unless_it_is_a_constant, 2) {
    bl_value leaked[2], f = bl_fn(leak, leaked);
    assert_ok(BL_CALL(_i ? bl_grad(f) : bl_vmap(f), f32("[1, 2]")));
    assert_fails(bl_neg(leaked[0]), _i ? "escaped from grad" : "escaped from vmap");
    assert_fails(BL_CALL(bl_grad(bl_op("sum")), leaked[0]), "escaped");
    assert_close(bl_neg(leaked[1]), f32("[-2, -2]"));
    bl_drop(leaked[0]);
    bl_drop(leaked[1]);
}

FUNCTION(give_up) {
    bl_enter(); /* and never left */
    return bl_error("the callback gave up");
}

TEST(a_failing_callback_leaves_the_library_usable) {
    assert_fails(BL_CALL(bl_vmap(bl_grad(FN(give_up))), f32("[1, 2]")), "the callback gave up");
    assert_close(BL_CALL(bl_vmap(bl_grad(bl_op("square"))), f32("[1, 2]")), f32("[2, 4]"));
}

FUNCTION(branch_on_value) {
    return bl_as_float(ARG(0)) > 0 ? ARG(0) : bl_neg(ARG(0));
}

FUNCTION(take_pointer) {
    return bl_data_ptr(ARG(0)) ? ARG(0) : bl_neg(ARG(0));
}

TEST(reading_a_per_example_value_says_what_to_use) {
    assert_fails(BL_CALL(bl_vmap(bl_op("item")), f32("[1, 1]")), "Use cond");
    assert_fails(BL_CALL(bl_vmap(FN(branch_on_value)), f32("[1, -2]")), "Use cond");
    assert_fails(BL_CALL(bl_vmap(bl_grad(FN(take_pointer))), f32("[1, -2]")), "Use cond");
    assert_close(BL_CALL(bl_grad(FN(branch_on_value)), f32("-2")), f32("-1"));
}

TEST_ROUNDS(chunks_give_the_same_results, 4) {
    bl_value f = bl_grad_and_value(random_loss((uint64_t)_i)), in_dims = BL_TUPLE(BL_NONE, -1);
    bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3, 7)), out_dims = BL_TUPLE(-2, 0);
    bl_value chunked =
        bl_vmap(f, .in_dims = in_dims, .out_dims = out_dims, .chunk_size = 1 + 2 * _i);
    bl_value whole = bl_vmap(f, .in_dims = in_dims, .out_dims = out_dims);
    assert_close(bl_apply(chunked, args), bl_apply(whole, args));
    assert_close(bl_apply(bl_jacrev(chunked), args), bl_apply(bl_jacfwd(whole), args));
}

FUNCTION(add_noise) {
    return bl_add(bl_dropout(ARG(0), 0.5, true), bl_rand(64));
}

static bl_value noisy(bl_randomness randomness, int64_t chunk_size) {
    bl_seed(7);
    return BL_CALL(bl_vmap(FN(add_noise), .randomness = randomness, .chunk_size = chunk_size),
                   bl_ones(BL_TUPLE(5, 64)));
}

TEST(chunks_keep_the_randomness) {
    bl_value same = noisy(BL_RANDOMNESS_SAME, 2), next_draw = bl_rand(1);
    assert_close(same, noisy(BL_RANDOMNESS_SAME, 0));
    assert_close(bl_rand(1), next_draw);
    assert_close(bl_select(same, 0, 4), bl_select(same, 0, 0));
    bl_value different = noisy(BL_RANDOMNESS_DIFFERENT, 2);
    ck_assert(difference(bl_select(different, 0, 2), bl_select(different, 0, 0), 0.1));
    assert_fails(noisy(BL_RANDOMNESS_ERROR, 2), "randomness");
}

FUNCTION(convolve) {
    return bl_sum(bl_conv2d(ARG(1), ARG(0)));
}

TEST_ROUNDS(an_empty_batch_gives_empty_gradients, 2) {
    bl_value f = bl_vmap(bl_grad(FN(convolve)), .in_dims = BL_TUPLE(BL_NONE, 0),
                         .chunk_size = 2 * (int64_t)_i);
    assert_close(BL_CALL(f, RANDOM(1, 1, 2, 2), RANDOM(0, 1, 1, 3, 3)), RANDOM(0, 1, 1, 2, 2));
    assert_fails(BL_CALL(f, RANDOM(1, 2, 2, 2), RANDOM(0, 1, 1, 3, 3)), "channels");
}

TEST(an_ensemble_is_a_vmap_over_stacked_parameters) {
    bl_value first = BL_DICT("w", f32("[[1, 0]]"), "b", f32("[1]"));
    bl_value stacked =
        bl_stack_trees(BL_TUPLE(first, BL_DICT("b", f32("[2]"), "w", f32("[[0, 3]]"))));
    bl_value all =
        BL_CALL(bl_vmap(FN(affine), .in_dims = BL_TUPLE(0, BL_NONE)), stacked, f32("[5, 7]"));
    assert_close(bl_get(all, "y"), f32("[[6], [23]]"));
    assert_fails(bl_stack_trees(BL_TUPLE(first, BL_DICT("w", f32("[[1, 0]]")))), "does not match");
}

TEST_ROUNDS(an_empty_batch_passes_through_second_derivatives, 6) {
    static const uint64_t seeds[] = {14, 35, 56, 3, 8, 21};
    bl_value loss = random_loss(seeds[_i]), by_x = bl_int(1), in_dims = BL_TUPLE(BL_NONE, 0);
    bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(0, 2, 3));
    const bl_value seconds[] = {bl_hessian(loss, .argnums = by_x),
                                bl_jacrev(bl_grad(loss, .argnums = by_x), .argnums = by_x)};
    for (size_t i = 0; i < COUNT_OF(seconds); i++)
        assert_close(bl_apply(bl_vmap(seconds[i], .in_dims = in_dims), args),
                     RANDOM(0, 2, 3, 2, 3));
}

FUNCTION(squared_error) {
    return bl_mse_loss(bl_tanh(ARG(0)), ARG(1));
}

FUNCTION(curvature) {
    return BL_CALL(bl_hvp(FN(squared_error)), args, bl_cos(ARG(0)));
}

TEST(forward_over_reverse_runs_under_two_vmaps) {
    bl_value args = BL_TUPLE(RANDOM(2, 3, 4), RANDOM(2, 3, 4));
    assert_matches_loop(bl_vmap(FN(curvature)), BL_DEFAULT, args);
    assert_matches_loop(bl_vmap(FN(curvature), .in_dims = BL_TUPLE(BL_NONE, 0)), BL_DEFAULT,
                        BL_TUPLE(RANDOM(2, 4), bl_at(args, 1)));
}
