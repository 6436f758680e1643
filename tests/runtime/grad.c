/* grad, vjp, jvp and the Jacobians. */
#include "tests/support/programs.h"

FUNCTION(sum_of_cubes) {
    return bl_sum(bl_pow(ARG(0), 3));
}

TEST(grad_of_a_polynomial) {
    assert_close(BL_CALL(bl_grad(FN(sum_of_cubes)), f32("[1, 2, -3]")), f32("[3, 12, 27]"));
}

TEST(grad_nests) {
    bl_value second = bl_grad(bl_grad(FN(sum_of_cubes)));
    assert_close(BL_CALL(second, f64("2")), f64("12"));
    assert_close(BL_CALL(bl_grad(second), f64("2")), f64("6"));
}

TEST(jvp_of_a_polynomial) {
    assert_close(BL_CALL(bl_jvp(FN(sum_of_cubes)), BL_TUPLE(f32("[1, 2]")), f32("[1, 10]")),
                 BL_TUPLE(f32("9"), f32("123")));
}

FUNCTION(product_with_aux) {
    bl_value product = bl_mul(bl_get(ARG(0), "a"), ARG(2));
    return BL_TUPLE(bl_sum(product), BL_DICT("product", product, "label", ARG(1)));
}

TEST(argnums_and_aux) {
    bl_value args = BL_TUPLE(BL_DICT("a", f32("[1, 2]"), "unused", f32("5")), "cat", f32("[3, 4]"));
    bl_value gradients = BL_TUPLE(f32("[1, 2]"), BL_DICT("a", f32("[3, 4]"), "unused", f32("0")));
    bl_value aux = BL_DICT("product", f32("[3, 8]"), "label", "cat"), f = FN(product_with_aux);
    bl_grad_options options = {sizeof options, BL_TUPLE(-1, 0), true};
    assert_close(bl_apply(bl_grad_with(f, &options), args), BL_TUPLE(gradients, aux));
    assert_close(bl_apply(bl_grad_and_value_with(f, &options), args),
                 BL_TUPLE(gradients, BL_TUPLE(f32("11"), aux)));
    assert_close(BL_CALL(bl_jvp_with(f, &options), args, gradients),
                 BL_TUPLE(f32("11"), f32("30"), aux));
    bl_jacobian_options same = {sizeof same, options.argnums, true, 3};
    assert_close(bl_apply(bl_jacrev_with(f, &same), args), BL_TUPLE(gradients, aux));
    assert_close(bl_apply(bl_jacfwd_with(f, &same), args), BL_TUPLE(gradients, aux));
}

TEST(bad_derivatives_name_their_cause) {
    bl_value x = f32("[1, 2]"), f = FN(sum_of_cubes);
    assert_fails(BL_CALL(bl_grad(bl_op("neg")), x),
                 "must return a scalar, a real 0-dim tensor, not float32[2]");
    assert_fails(BL_CALL(bl_grad(f), i64("[1]")), "args[0] is int64[1]");
    assert_fails(BL_CALL(bl_grad(f, .argnums = bl_int(1)), x), "was given 1 arguments");
    assert_fails(BL_CALL(bl_grad(f, .argnums = BL_TUPLE(0, -1)), x), "twice");
    assert_fails(bl_grad(f, .argnums = bl_float(0)), "argnums must be");
    assert_fails(BL_CALL(bl_grad(f, .has_aux = true), x), "(result, aux)");
    assert_fails(BL_CALL(bl_jvp(f), BL_TUPLE(x), f32("[1]")),
                 "float32[1] where float32[2] is needed");
    assert_fails(BL_CALL(bl_at(BL_CALL(bl_vjp(f), x), 1), x), "cotangent");
    assert_fails(BL_CALL(bl_jacrev(f), cast(x, BL_COMPLEX64)), "view_as_real");
}

FUNCTION(sum_of_both) {
    return bl_sum(bl_add(ARG(0), ARG(1)));
}

TEST(each_gradient_has_its_own_memory) {
    bl_value both =
        BL_CALL(bl_grad(FN(sum_of_both), .argnums = BL_TUPLE(0, 1)), f32("[1, 2]"), f32("[3, 4]"));
    bl_mul_(bl_at(both, 0), 5);
    assert_close(both, BL_TUPLE(f32("[5, 5]"), f32("[1, 1]")));
}

TEST(a_pullback_can_be_called_again) {
    bl_value pullback = bl_at(BL_CALL(bl_vjp(bl_op("square")), f32("[1, 2]")), 1);
    assert_close(BL_CALL(pullback, f32("[1, 1]")), f32("[2, 4]"));
    assert_close(BL_CALL(bl_vmap(pullback), f32("[[1, 0], [0, 3]]")), f32("[[2, 0], [0, 12]]"));
}

FUNCTION(times_itself_stopped) {
    return bl_mul(bl_square(ARG(0)), bl_stop_gradient(ARG(0)));
}

FUNCTION(times_itself_detached) {
    return bl_mul(bl_square(ARG(0)), bl_detach_(bl_clone(ARG(0))));
}

TEST_ROUNDS(stop_gradient_holds_at_every_level, 2) {
    bl_value f = _i ? FN(times_itself_detached) : FN(times_itself_stopped);
    assert_close(BL_CALL(bl_grad(f), f32("3")), f32("18"));
    assert_close(BL_CALL(bl_grad(bl_grad(f)), f32("3")), f32("6"));
    assert_close(BL_CALL(bl_jacfwd(bl_jacfwd(f)), f32("3")), f32("6"));
}

FUNCTION(plus_captured) {
    return bl_add(ARG(0), *(bl_value *)context);
}

FUNCTION(times_inner_slope) {
    bl_value x = ARG(0);
    return bl_mul(x, BL_CALL(bl_jacfwd(bl_fn(plus_captured, &x)), x));
}

TEST(nested_derivatives_do_not_confuse_their_variables) {
    assert_close(BL_CALL(bl_jacfwd(FN(times_inner_slope)), f32("3")), f32("1"));
    assert_close(BL_CALL(bl_grad(FN(times_inner_slope)), f32("3")), f32("1"));
}

FUNCTION(squared_modulus) {
    return bl_sum(bl_real(bl_mul(ARG(0), bl_conj(ARG(0)))));
}

TEST(complex_gradients_follow_libtorch) {
    bl_value z = bl_complex(RANDOM(4, 2), RANDOM(4, 2));
    assert_close(BL_CALL(bl_vmap(bl_grad(FN(squared_modulus))), z), bl_mul(z, 2));
}

FUNCTION(two_results) {
    return BL_DICT("outer", bl_outer(ARG(0), ARG(0)), "scaled", bl_mul(bl_sum(ARG(0)), ARG(1)));
}

TEST_ROUNDS(a_jacobian_has_a_block_for_each_result_and_argument, 8) {
    bl_jacobian_options options = {sizeof options, BL_TUPLE(0, 1), .chunk_size = _i / 2};
    bl_value f = (_i % 2 ? bl_jacfwd_with : bl_jacrev_with)(FN(two_results), &options);
    assert_close(
        BL_CALL(f, f32("[1, 2]"), f32("5")),
        BL_DICT("outer",
                BL_TUPLE(f32("[[[2, 0], [2, 1]], [[2, 1], [0, 4]]]"), f32("[[0, 0], [0, 0]]")),
                "scaled", BL_TUPLE(f32("[5, 5]"), f32("3"))));
    assert_close(bl_at(bl_get(BL_CALL(f, f32("[]"), f32("5")), "outer"), 0),
                 bl_zeros(BL_TUPLE(0, 0, 0)));
}

TEST(hvp_is_the_hessian_times_the_vector) {
    bl_value f = random_loss(5), args = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3)), v = RANDOM(3, 3);
    bl_value hessian = bl_apply(bl_hessian(f, .chunk_size = 4), args);
    assert_close(BL_CALL(bl_hvp(f), args, v), bl_sum(bl_mul(hessian, v), BL_TUPLE(2, 3)));
}

FUNCTION(copy_into_float32) {
    return bl_copy_(bl_zeros(2), ARG(0));
}

TEST(a_tangent_has_its_result_s_dtype) {
    assert_close(BL_CALL(bl_jvp(FN(copy_into_float32)), BL_TUPLE(f64("[1, 2]")), f64("[3, 4]")),
                 BL_TUPLE(f32("[1, 2]"), f32("[3, 4]")));
}
