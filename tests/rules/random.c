/* Rules for random ops. The tracker compares each with the loop; these tests check distributions,
 * nesting and errors. */
#include "tests/support/support.h"

enum { MANY = 4000 };

static bl_value different(bl_value f) {
    return bl_vmap(f, .randomness = BL_RANDOMNESS_DIFFERENT);
}

static bl_value same(bl_value f) {
    return bl_vmap(f, .randomness = BL_RANDOMNESS_SAME);
}

static bool varies_along(bl_value x, int dim) {
    return bl_as_int(bl_any(bl_ne(x, bl_slice(x, dim, 0, 1))));
}

FUNCTION(drop_shared) {
    return bl_dropout(ARG(1), 0.5, bl_bool(true));
}

TEST(a_shared_input_gets_a_mask_for_each_example) {
    bl_value f = bl_vmap(FN(drop_shared), .in_dims = BL_TUPLE(0, BL_NONE),
                         .randomness = BL_RANDOMNESS_DIFFERENT);
    bl_value dropped = bl_apply(f, BL_TUPLE(RANDOM(3), bl_ones(BL_TUPLE(1, 4))));
    assert_close(bl_shape(dropped), BL_TUPLE(3, 1, 4));
    assert_close(bl_mul(dropped, dropped), bl_mul(dropped, 2));
    ck_assert(varies_along(dropped, 0));
}

enum { SAMPLERS = 10 };

/* Draws of shape [4] from the parameters [0.1, 0.2, 0.3, 0.4]. */
static bl_value sample(bl_value args, void *which) {
    bl_value p = ARG(0);
    switch (*(const int *)which) {
    case 0:
        return bl_randn(BL_TUPLE(4));
    case 1:
        return bl_rand_like(p);
    case 2:
        return bl_exponential_(bl_empty(BL_TUPLE(4)), 2);
    case 3:
        return bl_randperm(4);
    case 4:
        return bl_bernoulli(p);
    case 5:
        return bl_normal_Tensor_Tensor(p, p);
    case 6:
        return bl_multinomial(p, 4, bl_bool(true));
    case 7:
        return bl_at(bl_native_dropout(p, 0.25, bl_bool(true)), 0);
    case 8:
        return bl_rrelu(bl_neg(p), 1, 3, bl_bool(true));
    default:
        return bl_bernoulli_(bl_empty(BL_TUPLE(4)), p);
    }
}

static const char *const means[SAMPLERS] = {
    "[0, 0, 0, 0]",         "[0.5, 0.5, 0.5, 0.5]", "[0.5, 0.5, 0.5, 0.5]",
    "[1.5, 1.5, 1.5, 1.5]", "[0.1, 0.2, 0.3, 0.4]", "[0.1, 0.2, 0.3, 0.4]",
    "[2, 2, 2, 2]",         "[0.1, 0.2, 0.3, 0.4]", "[-0.2, -0.4, -0.6, -0.8]",
    "[0.1, 0.2, 0.3, 0.4]"};

static bl_value parameters(bl_value shape) {
    return BL_TUPLE(bl_expand(f32("[0.1, 0.2, 0.3, 0.4]"), shape));
}

TEST_ROUNDS(different_draws_have_the_right_mean, SAMPLERS) {
    bl_value draws = bl_apply(different(bl_fn(sample, &_i)), parameters(BL_TUPLE(MANY, 4)));
    assert_close_within(bl_mean(cast(draws, BL_FLOAT32), BL_TUPLE(0)), f32(means[_i]), 0.05);
}

TEST_ROUNDS(each_vmap_keeps_its_own_randomness, SAMPLERS) {
    bl_value f = bl_fn(sample, &_i), args = parameters(BL_TUPLE(9, 9, 4));
    bl_value outer = bl_apply(different(same(f)), args), inner = bl_apply(same(different(f)), args);
    assert_ok(BL_TUPLE(outer, inner));
    ck_assert(varies_along(outer, 0) && !varies_along(outer, 1));
    ck_assert(!varies_along(inner, 0) && varies_along(inner, 1));
}

TEST_ROUNDS(an_empty_batch_draws_nothing, SAMPLERS) {
    bl_value f = bl_fn(sample, &_i), args = parameters(BL_TUPLE(0, 4));
    assert_close(bl_shape(bl_apply(different(f), args)), BL_TUPLE(0, 4));
    assert_close(bl_shape(bl_apply(same(f), args)), BL_TUPLE(0, 4));
}

TEST_ROUNDS(bad_parameters_in_a_later_example_are_errors, 3) {
    int which = 4 + _i;
    bl_value f = bl_fn(sample, &which), args = BL_TUPLE(f32("[[0.5, 0.5], [0.5, -0.1]]"));
    assert_fails(bl_apply(different(f), args), "vmap");
    assert_fails(bl_apply(same(f), args), "vmap");
}

FUNCTION(channels_last_noise) {
    return bl_rand_like(ARG(0), BL_DEFAULT, BL_DEFAULT, BL_DEFAULT, BL_DEFAULT, "channels_last");
}

TEST(the_batch_never_stands_in_for_a_missing_dim) {
    bl_value f = bl_vmap(bl_op("multinomial"), .in_dims = BL_TUPLE(0, BL_NONE),
                         .randomness = BL_RANDOMNESS_DIFFERENT);
    assert_fails(bl_apply(f, BL_TUPLE(f32("[1, 2]"), 1)), "1 or 2 dims");
    assert_fails(bl_apply(different(FN(channels_last_noise)), BL_TUPLE(RANDOM(2, 2, 2, 2))),
                 "3 dims");
}

TEST(rejection_samplers_cannot_share_draws) {
    assert_fails(bl_apply(same(bl_op("poisson")), BL_TUPLE(f32("[1, 2]"))), "same draws");
}
