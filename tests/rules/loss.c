/* Losses: labels, weights and lengths hold per example. */
#include "tests/support/support.h"

#include <batchlift/ops.h>

static bl_value mapped(bl_value f, bl_value args) {
    return bl_apply(bl_vmap(f, .in_dims = bl_int(0)), args);
}

static bl_value gradient(bl_value f) {
    return bl_grad(f, .has_aux = false);
}

FUNCTION(cross_entropy) {
    return bl_cross_entropy_loss(ARG(0), ARG(1), bl_len(args) > 2 ? ARG(2) : BL_NONE);
}

FUNCTION(summed_cross_entropy) {
    return bl_sum(mapped(FN(cross_entropy), args));
}

TEST(an_ignored_label_has_no_gradient) {
    bl_value args = BL_TUPLE(f32("[[1, 2, 3], [0, 0, 1]]"), i64("[2, -100]"));
    bl_value expected = f32("[[0.0900, 0.2447, -0.3347], [0, 0, 0]]");
    assert_close(mapped(gradient(FN(cross_entropy)), args), expected);
    assert_close(bl_apply(gradient(FN(summed_cross_entropy)), args), expected);
}

TEST(each_example_is_averaged_by_its_own_weights) {
    bl_value weights = f64("[[1, 2, 3], [5, 0.5, 1]]");
    bl_value args = BL_TUPLE(RANDOM(2, 3, 3), i64("[[0, 2, 2], [-100, 1, 0]]"), weights);
    assert_matches_loop(FN(cross_entropy), bl_int(0), args);
    assert_matches_loop(gradient(FN(cross_entropy)), bl_int(0), args);
    assert_close(bl_apply(gradient(FN(summed_cross_entropy)), args),
                 mapped(gradient(FN(cross_entropy)), args));
}

static bl_value smoothed_cross_entropy(bl_value args, void *weight) {
    return bl_cross_entropy_loss(ARG(0), ARG(1), *(bl_value *)weight, BL_DEFAULT, BL_DEFAULT, 0.1);
}

TEST(label_smoothing_takes_captured_weights_and_ignored_labels) {
    bl_value weight = f64("[1, 2, 3]"), f = bl_fn(smoothed_cross_entropy, &weight);
    bl_value args = BL_TUPLE(RANDOM(2, 3, 3), i64("[[0, 2, 2], [-100, 1, 0]]"));
    assert_matches_loop(f, bl_int(0), args);
    assert_matches_loop(gradient(f), bl_int(0), args);
}

TEST(a_label_out_of_range_stays_an_error) {
    assert_fails(mapped(FN(cross_entropy), BL_TUPLE(RANDOM(3, 3), i64("[0, 3, 1]"))), "bounds");
    assert_fails(mapped(FN(cross_entropy), BL_TUPLE(RANDOM(2, 3), i64("[0, -1]"), RANDOM(2, 3))),
                 "bounds");
    assert_fails(mapped(bl_op("multi_margin_loss"), BL_TUPLE(RANDOM(2, 3), i64("[0, 3]"))),
                 "range");
}

FUNCTION(nll_gradient) {
    return bl_nll_loss_backward(f64("1"), ARG(0), ARG(1), BL_NONE, 1, -100, f64("1"));
}

TEST(a_label_out_of_range_never_writes_to_the_next_example) {
    assert_fails(mapped(FN(nll_gradient), BL_TUPLE(RANDOM(3, 3), i64("[0, 3, 1]"))), "bounds");
}

TEST(a_probability_out_of_range_stays_an_error) {
    bl_value args = BL_TUPLE(f32("[0.5, 1.5]"), f32("[1, 0]"));
    assert_fails(mapped(bl_op("binary_cross_entropy"), args), "between 0 and 1");
}

FUNCTION(ctc) {
    return bl_ctc_loss_Tensor(bl_log_softmax(ARG(0), 2), ARG(1), ARG(2), ARG(3));
}

TEST(ctc_gradients_take_each_examples_lengths) {
    bl_value args = BL_TUPLE(RANDOM(3, 6, 1, 4), i64("[[[1, 2, 3]], [[3, 1, 2]], [[2, 2, 1]]]"),
                             i64("[[6], [5], [4]]"), i64("[[1], [3], [2]]"));
    assert_matches_loop(gradient(FN(ctc)), bl_int(0), args);
}

TEST(concatenated_ctc_targets_stay_in_their_example) {
    bl_value args = BL_TUPLE(RANDOM(3, 6, 1, 4), i64("[[1, 2], [3, 1], [2, 1]]"),
                             i64("[[6], [6], [6]]"), i64("[[2], [1], [3]]"));
    assert_fails(mapped(FN(ctc), args), "add up");
}
