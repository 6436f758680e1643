#include "tests/support/support.h"

FUNCTION(summed_rows) {
    return bl_sum(bl_embedding(ARG(0), ARG(1), 0, ARG(2)));
}

/* The derivative of f(weight, indices, scale) along each row of a [3, 1] weight, by jvp. */
FUNCTION(along_row) {
    bl_value at = BL_TUPLE(bl_ones(BL_TUPLE(3, 1)), ARG(1), ARG(2));
    return bl_at(BL_CALL(bl_jvp(FN(summed_rows)), at, ARG(0)), 1);
}

TEST(embedding_options_hold_in_forward_mode) {
    bl_value rows = bl_unsqueeze(bl_eye(3), -1);
    bl_value f = bl_vmap(FN(along_row), .in_dims = BL_TUPLE(0, BL_NONE, BL_NONE));
    assert_close(BL_CALL(f, rows, i64("[0, 1]"), bl_bool(false)), f32("[0, 1, 0]"));
    assert_close(BL_CALL(f, rows, i64("[0, 1, 1, 2]"), bl_bool(true)), f32("[0, 1, 1]"));
}

static bl_value slope_by_jvp(bl_value f, bl_value args) {
    return bl_at(BL_CALL(bl_jvp(f), args, bl_ones_like(ARG(0))), 1);
}

/* The `order`th derivative of a function of one number. Each bit of `modes` picks forward mode. */
static bl_value derivative(bl_value f, int order, int modes) {
    for (int i = 0; i < order; i++) {
        f = modes >> i & 1 ? function_with_state(slope_by_jvp, f) : bl_grad(f);
    }
    return f;
}

FUNCTION(first_normalized) {
    bl_value x = bl_mul(ARG(0), f64("[1, 0]"));
    return bl_select(bl_layer_norm(x, BL_TUPLE(2), BL_NONE, BL_NONE, 0.25), 0, 0);
}

TEST_ROUNDS(layer_norm_in_every_order_of_modes, 4) {
    assert_close(BL_CALL(derivative(FN(first_normalized), 2, _i), f64("1")), f64("-0.5303"));
}

/* A [2, 2, 2] tensor that moves with the argument, and has zeros where that is 1. */
static bl_value moving(bl_value args) {
    bl_value start = f64("[[[-1, 2], [0.5, -0.5]], [[3, -2], [1, 0.25]]]");
    return bl_addcmul(start, f64("[[[1, -1], [0.3, 0.5]], [[-0.7, 2], [0.4, 1]]]"), ARG(0));
}

static bl_value loss_of(bl_value y) {
    return bl_sum(bl_sin(bl_cumsum(bl_flatten(y), 0)));
}

FUNCTION(through_norms) {
    bl_value x = bl_layer_norm(moving(args), BL_TUPLE(2), BL_NONE, BL_NONE, 0.5);
    x = bl_batch_norm(x, BL_NONE, BL_NONE, BL_NONE, BL_NONE, bl_bool(true), 0.1, 0.5,
                      bl_bool(false));
    return loss_of(bl_group_norm(x, 1, BL_NONE, BL_NONE, 0.5));
}

FUNCTION(through_attention) {
    bl_value x = bl_unsqueeze(moving(args), 0);
    return loss_of(bl_scaled_dot_product_attention(x, x, x, BL_NONE, 0.0, bl_bool(true)));
}

FUNCTION(through_solvers) {
    bl_value x = bl_add(moving(args), bl_mul(bl_eye(2), 3));
    bl_value scalars = bl_add(bl_div(bl_linalg_det(x), 9), bl_at(bl_linalg_slogdet(x), 1));
    return loss_of(bl_linalg_solve(x, scalars));
}

FUNCTION(through_a_write) {
    bl_value x = bl_mul(bl_mul(ARG(0), f64("[1, 2]")), f64("[0.5, 0.25]"));
    return loss_of(bl_add_(x, f64("[1, 2]")));
}

/* Rounds: the eight orders of three modes. */
TEST_ROUNDS(third_derivatives_match_finite_differences, 8) {
    bl_callback functions[] = {through_norms, through_attention, through_solvers, through_a_write};
    bl_value at = BL_TUPLE(f64("0.8"));
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        bl_value f = bl_fn(functions[i], NULL);
        for (int order = 1; order <= 3; order++) {
            assert_close(bl_apply(derivative(f, order, _i), at),
                         finite_difference(derivative(f, order - 1, _i), at, BL_TUPLE(f64("1"))));
        }
    }
}

FUNCTION(through_products_of_zeros) {
    bl_value factors = bl_flatten(moving(args)); /* zero at 0, 3, 5 and, below, 8 */
    bl_value index = i64("[0, 0, 1, 1, 2, 2, 2, 2, 1]");
    factors = bl_cat(BL_TUPLE(factors, bl_slice(factors, 0, 0, 1)));
    return loss_of(bl_scatter_reduce(f64("[1, 2, 3, 4]"), 0, index, factors, "prod"));
}

FUNCTION(through_a_singular_determinant) {
    return loss_of(
        bl_linalg_det(bl_addcmul(f64("[[0, 2], [2, 1]]"), f64("[[1, 0], [0, 3]]"), ARG(0))));
}

TEST_ROUNDS(derivatives_hold_where_a_factor_is_zero, 4) {
    bl_callback functions[] = {through_products_of_zeros, through_a_singular_determinant};
    bl_value at = BL_TUPLE(f64("1"));
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        bl_value f = bl_fn(functions[i], NULL);
        for (int order = 1; order <= 2; order++) {
            assert_close(bl_apply(derivative(f, order, _i), at),
                         finite_difference(derivative(f, order - 1, _i), at, BL_TUPLE(f64("1"))));
        }
    }
}

FUNCTION(bagged) {
    bl_value bags = bl_embedding_bag_padding_idx(ARG(0), i64("[0, 1, 1, 2, 3, 2]"),
                                                 i64("[0, 3, 3]"), bl_bool(false), ARG(1),
                                                 bl_bool(false), BL_NONE, bl_bool(false), 2);
    return loss_of(bl_at(bags, 0));
}

FUNCTION(aligned) {
    return bl_ctc_loss(ARG(0), i64("[1, 1, 2]"), BL_TUPLE(4, 2, 3), BL_TUPLE(2, 0, 1));
}

/* Where libtorch's gradient is a convention rather than the slope, forward mode follows it. */
TEST_ROUNDS(forward_mode_agrees_with_reverse, 4) {
    bl_value f = _i < 3 ? FN(bagged) : FN(aligned);
    bl_value args = BL_TUPLE(_i < 3 ? RANDOM(4, 3) : RANDOM(4, 3, 3), _i);
    bl_value direction = bl_randn_like(ARG(0));
    assert_close(bl_at(BL_CALL(bl_jvp(f), args, direction), 1),
                 bl_sum(bl_mul(bl_apply(bl_grad(f), args), direction)));
}

FUNCTION(norm_with_statistics) {
    bl_value means = bl_zeros(BL_TUPLE(1), BL_FLOAT64);
    bl_value y = bl_batch_norm(ARG(0), BL_NONE, BL_NONE, means, bl_ones_like(means), bl_bool(true),
                               0.5, 1e-5, bl_bool(false));
    return BL_TUPLE(y, means);
}

TEST(a_defined_op_writes_once) {
    bl_value x = f64("[[1], [3]]");
    bl_value pair = BL_CALL(bl_jvp(FN(norm_with_statistics), .has_aux = true), BL_TUPLE(x), x);
    assert_close(bl_at(pair, 2), f64("[1]"));
}

FUNCTION(summed_unique) {
    return bl_sum(bl_at(bl__unique2(ARG(0)), 0));
}

FUNCTION(scaled_by_unique_count) {
    return bl_mul(bl_sum(ARG(0)), bl_numel(bl_at(bl__unique2(ARG(0)), 0)));
}

TEST(an_op_without_derivative_says_so_when_one_is_needed) {
    bl_value x = f64("[1, 1, 2]");
    assert_fails(BL_CALL(bl_grad(FN(summed_unique)), x), "not differentiable");
    assert_fails(BL_CALL(bl_jvp(FN(summed_unique)), BL_TUPLE(x), x), "not differentiable");
    assert_close(BL_CALL(bl_grad(FN(scaled_by_unique_count)), x), f64("[2, 2, 2]"));
}

FUNCTION(legendre) {
    return bl_special_legendre_polynomial_p(ARG(0), ARG(1));
}

TEST(polynomials_have_slopes_at_the_ends_of_their_range) {
    bl_value slopes = bl_vmap(bl_grad(FN(legendre)));
    assert_close(BL_CALL(slopes, f64("[1, -1, 1, 1]"), i64("[4, 2, 0, -1]")),
                 f64("[10, -3, 0, 0]"));
    assert_fails(BL_CALL(slopes, f64("[1]"), i64("[10001]")), "up to degree 10000");
}
