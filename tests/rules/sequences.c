#include "tests/support/support.h"

static const char *const layers[] = {"gru.input", "lstm.input", "rnn_tanh.input"};
static const int64_t gate_counts[] = {3, 4, 1};

/* The summed output of the layer at `*which`, on (weights, input), from a zero state. */
static bl_value summed_output(bl_value args, void *which) {
    int layer = *(int *)which;
    bl_value weights = ARG(0);
    int64_t count = bl_size(ARG(1), 1);
    bool biased = bl_len(weights) > 2;
    bool both_ways = bl_len(weights) > 4;
    bl_value zeros = bl_zeros(BL_TUPLE(1 + both_ways, count, 2));
    bl_value results = BL_CALL(bl_op(layers[layer]), ARG(1),
                               gate_counts[layer] == 4 ? BL_TUPLE(zeros, zeros) : zeros, weights,
                               biased, 1, 0.0, bl_bool(false), both_ways, bl_bool(false));
    return bl_sum(bl_at(results, 0));
}

TEST_ROUNDS(recurrent_layers, 3) {
    const char *const sums[] = {"[0.1808, 0.6647]", "[0.1004, 0.4328]", "[0.3240, 1.1326]"};
    bl_value x = bl_reshape(bl_div(bl_arange(12), 10), BL_TUPLE(2, 3, 1, 2));
    bl_value weight = bl_full(BL_TUPLE(2 * gate_counts[_i], 2), 0.1);
    bl_value f = bl_vmap(bl_fn(summed_output, &_i), .in_dims = BL_TUPLE(BL_NONE, 0));
    assert_close(BL_CALL(f, BL_TUPLE(weight, weight), x), f32(sums[_i]));
}

/* In float32, where an LSTM runs in oneDNN. Rounds: each layer with shared, then mapped, weights.
 */
TEST_ROUNDS(per_example_gradients_of_recurrent_layers, 6) {
    int layer = _i % 3;
    bool mapped = _i >= 3;
    bl_value weights[8];
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        int64_t rows = 2 * gate_counts[layer];
        bl_value stack = bl_randn(i % 4 < 2 ? BL_TUPLE(3, rows, 2) : BL_TUPLE(3, rows));
        weights[i] = mapped ? stack : bl_select(stack, 0, 0);
    }
    bl_value f = bl_grad(bl_fn(summed_output, &layer), .argnums = BL_TUPLE(0, 1));
    assert_matches_loop(f, BL_TUPLE(mapped ? bl_int(0) : BL_NONE, 0),
                        BL_TUPLE(bl_tuple(8, weights), bl_randn(BL_TUPLE(3, 4, 2, 2))));
}

TEST(an_lstm_without_biases_has_both_modes) {
    int layer = 1;
    bl_value f = bl_fn(summed_output, &layer);
    bl_value weights = BL_TUPLE(bl_randn(BL_TUPLE(8, 3)), bl_randn(BL_TUPLE(8, 2)));
    bl_value x = bl_randn(BL_TUPLE(4, 2, 3));
    bl_value pair = BL_CALL(bl_jvp(f, .argnums = bl_int(1)), BL_TUPLE(weights, x), bl_ones_like(x));
    assert_close(bl_at(pair, 1), bl_sum(BL_CALL(bl_grad(f, .argnums = bl_int(1)), weights, x)));
    assert_matches_loop(bl_grad(f), BL_TUPLE(BL_NONE, 0),
                        BL_TUPLE(weights, bl_randn(BL_TUPLE(3, 4, 2, 3))));
}

FUNCTION(lstm_loss) {
    bl_value results = bl_lstm_input(ARG(0), ARG(1), ARG(2), bl_bool(true), 1, 0.0, bl_bool(false),
                                     bl_bool(true), bl_bool(false));
    bl_value states = bl_mul(bl_at(results, 1), bl_at(results, 2));
    return bl_add(bl_sum(bl_sin(bl_at(results, 0))), bl_sum(states));
}

FUNCTION(widen) {
    return cast(ARG(0), BL_FLOAT64);
}

/* In float64 libtorch runs the steps as ordinary ops. */
TEST(the_onednn_lstm_has_the_gradients_of_the_plain_one) {
    bl_value weights[8];
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        weights[i] = bl_randn(i % 4 < 2 ? BL_TUPLE(8, 2) : BL_TUPLE(8));
    }
    bl_value states = BL_TUPLE(bl_randn(BL_TUPLE(2, 3, 2)), bl_randn(BL_TUPLE(2, 3, 2)));
    bl_value args = BL_TUPLE(bl_randn(BL_TUPLE(4, 3, 2)), states, bl_tuple(8, weights));
    bl_value f = bl_grad(FN(lstm_loss), .argnums = BL_TUPLE(0, 1, 2));
    assert_close(bl_tree_map(FN(widen), BL_TUPLE(bl_apply(f, args))),
                 bl_apply(f, bl_tree_map(FN(widen), BL_TUPLE(args))));
}

FUNCTION(first_attended_row) {
    bl_value x = bl_mul(f32("[[[[0, 1], [1, 0]]]]"), ARG(0));
    return bl_select(bl_flatten(bl_scaled_dot_product_attention(x, x, x), 0, 2), 0, 0);
}

TEST(attention_in_both_modes) {
    assert_close(BL_CALL(bl_vmap(FN(first_attended_row)), f32("[1, 2]")),
                 f32("[[0.3302, 0.6697], [0.1116, 1.8883]]"));
    bl_value pair = BL_CALL(bl_jvp(FN(first_attended_row)), BL_TUPLE(f32("1")), f32("1"));
    assert_close(bl_at(pair, 1), f32("[0.0174, 0.9825]"));
}

FUNCTION(attended_with_bias) {
    return bl_sum(bl_square(bl_scaled_dot_product_attention(ARG(1), ARG(1), ARG(1), ARG(0))));
}

FUNCTION(batch_attended_with_bias) {
    return bl_sum(bl_apply(bl_vmap(FN(attended_with_bias)), args));
}

TEST(a_mapped_attention_bias_has_a_gradient) {
    bl_value args = BL_TUPLE(RANDOM(3, 4, 4), RANDOM(3, 1, 2, 4, 5));
    assert_close(bl_apply(bl_grad(FN(batch_attended_with_bias)), args),
                 loop(bl_grad(FN(attended_with_bias)), bl_int(0), args));
}

FUNCTION(attended_with_dropout) {
    return bl_scaled_dot_product_attention(ARG(0), ARG(0), ARG(0), BL_NONE, 0.5);
}

TEST(attention_dropout_follows_the_randomness) {
    bl_value copies = bl_repeat(RANDOM(1, 1, 2, 8, 4), BL_TUPLE(2, 1, 1, 1, 1));
    bl_value f = FN(attended_with_dropout);
    bl_value same = BL_CALL(bl_vmap(f, .randomness = BL_RANDOMNESS_SAME), copies);
    assert_close(bl_select(same, 0, 0), bl_select(same, 0, 1));
    bl_value different = BL_CALL(bl_vmap(f, .randomness = BL_RANDOMNESS_DIFFERENT), copies);
    assert_ok(different);
    ck_assert(difference(bl_select(different, 0, 0), bl_select(different, 0, 1), 1e-4));
    assert_fails(BL_CALL(bl_vmap(f), copies), "randomness");
}
