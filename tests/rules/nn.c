/* Convolutions, pooling and norms: what the samples cannot show. */
#include "tests/support/support.h"

#define MAPPED_IF(bit) ((bit) ? bl_int(0) : BL_NONE)

static int64_t draw(int64_t least, int64_t most) {
    return bl_as_int(bl_randint(least, most + 1, BL_EMPTY));
}

/* Normal draws of a shape, with a batch of 3 in front if `mapped`. */
static bl_value draw_tensor(dims shape, bool mapped, bl_value dtype) {
    if (mapped)
        dims_insert(&shape, 0, 3);
    return bl_randn(dims_value(&shape), dtype);
}

/* (x, weight, bias, (stride, padding, dilation, transposed, output padding, groups)) */
FUNCTION(convolve) {
    bl_value g = ARG(3);
    return bl_convolution(ARG(0), ARG(1), ARG(2), bl_at(g, 0), bl_at(g, 1), bl_at(g, 2),
                          bl_at(g, 3), bl_at(g, 4), bl_at(g, 5));
}

FUNCTION(convolution_loss) {
    return bl_mean(bl_sin(bl_mul(convolve(args, NULL), 0.25)));
}

TEST(convolutions_and_their_gradients_match_the_loop) {
    for (int round = 0; round < 105; round++) {
        bl_scope scope = bl_enter();
        int mapped = round % 3 ? round % 7 + 1 : 1;
        bool transposed = draw(0, 1);
        int64_t groups = draw(1, 2), inputs = draw(0, 3) ? draw(1, 3) : 8,
                outputs = draw(0, 2) ? draw(1, 5) : 8;
        dims x = {2, {draw(1, 2), groups * inputs}};
        dims weight = {2,
                       {groups * (transposed ? inputs : outputs), transposed ? outputs : inputs}};
        dims stride = {0}, padding = {0}, dilation = {0}, extra = {0};
        for (int64_t i = 0, spatial = draw(1, 3); i < spatial; i++) {
            dims_append(&stride, draw(1, 3));
            dims_append(&padding, draw(0, 1));
            dims_append(&dilation, draw(1, 2));
            dims_append(&extra, transposed
                                    ? draw(0, draw(0, 1) ? stride.at[i] - 1 : dilation.at[i] - 1)
                                    : 0);
            dims_append(&weight, draw(1, 3));
            dims_append(&x, draw(5, 6));
        }
        bl_value dtype = draw(0, 1) ? BL_FLOAT32 : BL_FLOAT64;
        bl_value args =
            BL_TUPLE(draw_tensor(x, mapped & 1, dtype), draw_tensor(weight, mapped & 2, dtype),
                     draw_tensor((dims){1, {groups * outputs}}, mapped & 4, dtype),
                     BL_TUPLE(dims_value(&stride), dims_value(&padding), dims_value(&dilation),
                              bl_bool(transposed), dims_value(&extra), groups));
        bl_value in_dims =
            BL_TUPLE(MAPPED_IF(mapped & 1), MAPPED_IF(mapped & 2), MAPPED_IF(mapped & 4), BL_NONE);
        assert_matches_loop(FN(convolve), in_dims, args);
        assert_matches_loop(bl_grad(FN(convolution_loss), .argnums = BL_TUPLE(0, 1, 2)), in_dims,
                            args);
        assert_ok(bl_leave(scope, BL_NONE));
    }
}

FUNCTION(conv2d_sum) {
    return bl_sum(bl_conv2d(ARG(1), ARG(0)));
}

TEST_ROUNDS(an_empty_batch_has_no_convolution_gradients, 2) {
    bl_value f =
        bl_vmap(bl_grad(FN(conv2d_sum)), .in_dims = BL_TUPLE(BL_NONE, 0), .chunk_size = _i ? 2 : 0);
    bl_value gradients = bl_apply(f, BL_TUPLE(RANDOM(1, 1, 2, 2), RANDOM(0, 1, 1, 3, 3)));
    assert_close(gradients, RANDOM(0, 1, 1, 2, 2));
}

FUNCTION(conv2d) {
    return bl_conv2d(ARG(0), ARG(1));
}

TEST(a_nan_stays_in_its_example) {
    bl_value x = bl_randn(BL_TUPLE(3, 1, 2, 4, 4)), weight = bl_randn(BL_TUPLE(3, 2, 2, 2, 2));
    bl_fill_(bl_select(x, 0, 1), bl_div(f32("0"), 0));
    bl_value y = bl_apply(bl_vmap(FN(conv2d)), BL_TUPLE(x, weight));
    assert_close(bl_any(bl_flatten(bl_isnan(y), 1), 1), bools("[false, true, false]"));
}

FUNCTION(pool_and_view) {
    bl_value pooled = bl_max_pool2d_with_indices(ARG(0), BL_TUPLE(2, 2), BL_TUPLE(1, 1));
    return BL_TUPLE(bl_view(bl_at(pooled, 0), BL_TUPLE(-1)),
                    bl_view(bl_at(pooled, 1), BL_TUPLE(-1)));
}

TEST(pooling_many_channels_keeps_the_layout_and_the_first_of_equal_maxima) {
    assert_matches_loop(FN(pool_and_view), bl_int(0), BL_TUPLE(bl_relu(RANDOM(4, 19, 12, 12))));
}

FUNCTION(unpool) {
    return bl_max_unpool2d(ARG(0), ARG(1), BL_TUPLE(2, 2));
}

TEST(an_unpooling_index_cannot_reach_a_neighbour) {
    bl_value args = BL_TUPLE(RANDOM(3, 1, 1, 1), i64("[[[[0]]], [[[4]]], [[[0]]]]"));
    assert_fails(bl_apply(bl_vmap(FN(unpool)), args), "invalid max index");
}

FUNCTION(train_batch_norm) {
    return bl_batch_norm(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), bl_bool(true), 0.1, 1e-5,
                         bl_bool(false));
}

FUNCTION(train_instance_norm) {
    return bl_instance_norm(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), bl_bool(true), 0.1, 1e-5,
                            bl_bool(false));
}

FUNCTION(batch_norm_loss) {
    return bl_sum(bl_sin(train_batch_norm(args, NULL)));
}

FUNCTION(train_legit) {
    return bl__native_batch_norm_legit(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), bl_bool(true), 0.1,
                                       1e-5);
}

FUNCTION(evaluate_legit) {
    return bl__native_batch_norm_legit(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), bl_bool(false),
                                       0.1, 1e-5);
}

FUNCTION(train_with_update) {
    return bl__batch_norm_with_update(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), 0.1, 1e-5);
}

static bl_value updating_function(int index) {
    bl_value functions[] = {FN(train_batch_norm), FN(train_instance_norm),
                            bl_grad(FN(batch_norm_loss)), FN(train_legit), FN(train_with_update)};
    return functions[index];
}

TEST(eval_mode_takes_shared_statistics_although_the_schema_writes_them) {
    bl_value args = BL_TUPLE(RANDOM(3, 2, 4, 5), RANDOM(4), bl_exp(RANDOM(4)));
    bl_value f = FN(evaluate_legit), in_dims = BL_TUPLE(0, BL_NONE, BL_NONE);
    assert_close(bl_apply(bl_vmap(f, .in_dims = in_dims), args), loop(f, in_dims, args));
}

TEST_ROUNDS(shared_running_statistics_are_refused_and_left_alone, 5) {
    bl_value f = updating_function(_i);
    bl_value x = RANDOM(2, 2, 2, 3), means = f64("[[0, 0], [0, 0]]"), variance = f64("[1, 1]");
    bl_value one_shared = bl_vmap(f, .in_dims = BL_TUPLE(0, 0, BL_NONE));
    assert_fails(bl_apply(one_shared, BL_TUPLE(x, means, variance)), "running_var");
    bl_value both_shared = bl_vmap(f, .in_dims = BL_TUPLE(0, BL_NONE, BL_NONE));
    bl_value args = BL_TUPLE(x, bl_select(means, 0, 0), variance);
    assert_fails(bl_apply(both_shared, args), "running_mean");
    assert_fails(bl_apply(both_shared, args), "eval mode");
    assert_close(BL_TUPLE(means, variance), BL_TUPLE(f64("[[0, 0], [0, 0]]"), f64("[1, 1]")));
}

TEST_ROUNDS(mapped_running_statistics_are_updated_per_example, 5) {
    bl_value f = updating_function(_i);
    bl_value x = RANDOM(3, 2, 4, 5), mean = RANDOM(3, 4), variance = bl_t(bl_exp(RANDOM(4, 3)));
    bl_value looped = BL_TUPLE(x, bl_clone(mean), bl_clone(variance));
    bl_value args = BL_TUPLE(x, mean, variance);
    assert_close(bl_apply(bl_vmap(f), args), loop(f, bl_int(0), looped));
    assert_close(args, looped);
}

TEST(running_statistics_are_updated_under_two_vmaps) {
    bl_value x = RANDOM(2, 3, 2, 4, 5), mean = RANDOM(2, 3, 4), variance = bl_exp(RANDOM(2, 3, 4));
    bl_value looped = BL_TUPLE(x, bl_clone(mean), bl_clone(variance));
    bl_value args = BL_TUPLE(x, mean, variance), f = bl_vmap(FN(train_batch_norm));
    assert_close(bl_apply(bl_vmap(f), args), loop(f, bl_int(0), looped));
    assert_close(args, looped);
}

FUNCTION(layer_norm_loss) {
    return bl_sum(bl_sin(bl_layer_norm(ARG(1), BL_TUPLE(4), ARG(0))));
}

FUNCTION(group_norm_loss) {
    return bl_sum(bl_sin(bl_group_norm(ARG(1), 2, ARG(0))));
}

FUNCTION(conv1d_loss) {
    return bl_sum(bl_sin(bl_conv1d(ARG(1), bl_view(ARG(0), BL_TUPLE(2, 2, 1)), BL_NONE, BL_TUPLE(2),
                                   BL_TUPLE(1), BL_TUPLE(1), 2)));
}

/* A number that depends on all per-example gradients, in the weight and the input, of *context. */
FUNCTION(through_gradients) {
    bl_value gradient = bl_grad(*(bl_value *)context, .argnums = BL_TUPLE(0, 1));
    bl_value gradients = bl_apply(bl_vmap(gradient, .in_dims = BL_TUPLE(BL_NONE, 0)), args);
    return bl_add(bl_sum(bl_cos(bl_at(gradients, 0))), bl_sum(bl_cos(bl_at(gradients, 1))));
}

TEST_ROUNDS(per_example_gradients_can_be_differentiated_again, 3) {
    bl_value loss = _i == 0 ? FN(layer_norm_loss) : _i == 1 ? FN(group_norm_loss) : FN(conv1d_loss);
    bl_value f = bl_fn(through_gradients, &loss);
    bl_value args = BL_TUPLE(RANDOM(4), RANDOM(3, 2, 4, 4));
    bl_value tangents = BL_TUPLE(RANDOM(4), RANDOM(3, 2, 4, 4));
    bl_value gradients = bl_apply(bl_grad(f, .argnums = BL_TUPLE(0, 1)), args);
    bl_value along = bl_add(bl_sum(bl_mul(bl_at(gradients, 0), bl_at(tangents, 0))),
                            bl_sum(bl_mul(bl_at(gradients, 1), bl_at(tangents, 1))));
    assert_close(along, finite_difference(f, args, tangents));
    bl_value jvp = bl_jvp(f, .argnums = BL_TUPLE(0, 1));
    assert_close(bl_at(bl_apply(jvp, BL_TUPLE(args, tangents)), 1), along);
}

/* (x, weight, bias, which layer), for x of [N, 4, 6, 4] and parameters of [4]. */
FUNCTION(layer) {
    bl_value x = ARG(0), weight = ARG(1), bias = ARG(2);
    switch (bl_as_int(ARG(3))) {
    case 0:
        return bl_layer_norm(x, BL_TUPLE(4), weight, bias);
    case 1:
        return bl_group_norm(x, 2, weight, bias);
    case 2:
        return bl_batch_norm(x, weight, bias, BL_NONE, BL_NONE, bl_bool(true), 0.1, 1e-5,
                             bl_bool(false));
    case 3:
        return bl_batch_norm(x, weight, bias, bl_zeros(BL_TUPLE(4), bl_dtype_of(bias)),
                             bl_ones(BL_TUPLE(4), bl_dtype_of(bias)), bl_bool(false), 0.1, 1e-5,
                             bl_bool(false));
    default:
        weight = bl_view(cast(weight, bl_dtype_of(x)), BL_TUPLE(4, 1, 1, 1));
        return bl_conv2d(x, weight, cast(bias, bl_dtype_of(x)), 1, 0, 1, 4);
    }
}

FUNCTION(layer_loss) {
    return bl_div(bl_sum(bl_sin(cast(layer(args, NULL), BL_FLOAT64))), 8);
}

enum { LAYERS = 5 };

/* Checks a layer and its gradients with the input, the parameters and both mapped. */
static void check_layer(int which, bl_value x, bl_value dtype, double tolerance) {
    bl_value functions[] = {FN(layer), bl_grad(FN(layer_loss), .argnums = BL_TUPLE(0, 1, 2))};
    for (int mapped = 1; mapped < 4; mapped++) {
        bl_value weight = cast(mapped & 2 ? RANDOM(bl_size(x, 0), 4) : RANDOM(4), dtype);
        bl_value args =
            BL_TUPLE(mapped & 1 ? x : bl_select(x, 0, 0), weight, bl_cos(weight), which);
        bl_value in_dims =
            BL_TUPLE(MAPPED_IF(mapped & 1), MAPPED_IF(mapped & 2), MAPPED_IF(mapped & 2), BL_NONE);
        for (size_t i = 0; i < COUNT_OF(functions); i++)
            assert_close_within(bl_apply(bl_vmap(functions[i], .in_dims = in_dims), args),
                                loop(functions[i], in_dims, args), tolerance);
    }
}

TEST_ROUNDS(layers_take_half_precision_and_mixed_dtypes, LAYERS) {
    bl_value x = cast(RANDOM(3, 2, 4, 6, 4), BL_BFLOAT16);
    check_layer(_i, x, BL_BFLOAT16, 0.06);
    check_layer(_i, x, BL_FLOAT32, 0.06);
}

TEST_ROUNDS(layers_take_channels_last_examples, LAYERS) {
    check_layer(_i, bl_movedim(RANDOM(3, 2, 6, 4, 4), -1, 2), BL_FLOAT64, 1e-9);
}

TEST_ROUNDS(layers_take_one_example_and_examples_without_images, LAYERS) {
    check_layer(_i, RANDOM(1, 2, 4, 6, 4), BL_FLOAT64, 1e-9);
    check_layer(_i, RANDOM(3, 0, 4, 6, 4), BL_FLOAT64, 1e-9);
}

TEST_ROUNDS(an_ensemble_has_per_example_gradients, LAYERS) {
    bl_value gradient = bl_grad(FN(layer_loss), .argnums = BL_TUPLE(0, 1, 2));
    bl_value over_data = BL_TUPLE(0, BL_NONE, BL_NONE, BL_NONE);
    bl_value over_models = BL_TUPLE(BL_NONE, 0, 0, BL_NONE);
    bl_value args = BL_TUPLE(RANDOM(3, 2, 4, 6, 4), RANDOM(2, 4), RANDOM(2, 4), _i);
    assert_matches_loop(bl_vmap(gradient, .in_dims = over_data), over_models, args);
    assert_matches_loop(bl_vmap(gradient, .in_dims = over_models), over_data, args);
}

FUNCTION(pool_both_ways) {
    return BL_TUPLE(bl_avg_pool2d(ARG(0), 3, 2, 1, bl_bool(true), bl_bool(false)),
                    bl_max_pool2d_with_indices(ARG(0), 3, 2, 1, 2));
}

TEST(pooling_across_examples_takes_integers_nans_and_one_channel) {
    assert_matches_loop(FN(pool_both_ways), bl_int(0),
                        BL_TUPLE(bl_randint(-99, 99, BL_TUPLE(9, 3, 14, 13))));
    bl_value x = bl_randn(BL_TUPLE(32, 1, 14, 13));
    x = bl_masked_fill(x, bl_gt(x, 2), bl_div(f32("0"), 0));
    assert_matches_loop(FN(pool_both_ways), bl_int(0),
                        BL_TUPLE(bl_masked_fill(x, bl_lt(x, 1), bl_log(f32("0")))));
}

FUNCTION(dilated_conv2d) {
    return bl_slow_conv_dilated2d(ARG(0), ARG(1), BL_TUPLE(2, 2), ARG(2));
}

TEST_ROUNDS(the_batch_does_not_stand_in_for_a_missing_dim, 7) {
    int mapped = _i + 1;
    bl_value args = BL_TUPLE(draw_tensor((dims){3, {2, 4, 4}}, mapped & 1, BL_FLOAT64),
                             draw_tensor((dims){4, {3, 2, 2, 2}}, mapped & 2, BL_FLOAT64),
                             draw_tensor((dims){1, {3}}, mapped & 4, BL_FLOAT64));
    bl_value in_dims =
        BL_TUPLE(MAPPED_IF(mapped & 1), MAPPED_IF(mapped & 2), MAPPED_IF(mapped & 4));
    assert_matches_loop(FN(dilated_conv2d), in_dims, args);
    assert_fails(bl_apply(bl_vmap(FN(conv2d)), BL_TUPLE(RANDOM(2, 4, 4), RANDOM(2, 1, 2, 2, 2))),
                 "Expected 3D");
}
