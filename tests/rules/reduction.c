/* Reductions, sorting, searching, and the ops whose results depend on the values. */
#include "tests/support/support.h"

#include <batchlift/ops.h>

static bl_value over_first(const char *op, bl_value args) {
    bl_value in_dims[8] = {bl_int(0)};
    for (size_t i = 1; i < bl_len(args); i++)
        in_dims[i] = BL_NONE;
    return bl_apply(bl_vmap(bl_op(op), .in_dims = bl_tuple(bl_len(args), in_dims)), args);
}

TEST(sort_takes_a_negative_dim_under_any_mapped_axis) {
    bl_value f = bl_vmap(bl_op("sort"), .in_dims = BL_TUPLE(-1, BL_NONE));
    assert_close(bl_at(BL_CALL(f, f32("[[5, 2], [1, 7], [3, 0]]"), -1), 0),
                 f32("[[1, 3, 5], [0, 2, 7]]"));
}

TEST(the_batch_never_stands_in_for_a_missing_dim) {
    bl_value x = f32("[10, 20, 30]");
    assert_close(over_first("cumsum", BL_TUPLE(x, 0)), x);
    assert_close(over_first("sum.dim_IntList", BL_TUPLE(x, -1)), x);
    assert_fails(over_first("cumsum", BL_TUPLE(f32("[[1], [2]]"), -2)), "out of range");
}

FUNCTION(summed_medians) {
    return bl_sum(over_first("median.default", args));
}

TEST(equal_medians_share_the_gradient) {
    assert_close(
        BL_CALL(bl_grad(FN(summed_medians), .has_aux = false), f32("[[2, 2, 5], [1, 3, 4]]")),
        f32("[[0.5, 0.5, 0], [0, 1, 0]]"));
}

TEST(unique_needs_one_count_for_all_examples) {
    assert_close(bl_at(over_first("_unique", BL_TUPLE(i64("[[3, 1, 3], [2, 2, 7]]"))), 0),
                 i64("[[1, 3], [2, 7]]"));
    assert_fails(over_first("_unique", BL_TUPLE(i64("[[3, 1, 3], [2, 4, 7]]"))),
                 "different numbers");
}

TEST(bincount_checks_every_example) {
    assert_fails(over_first("bincount", BL_TUPLE(i64("[[0, 2], [2, -1]]"))), "negative");
    assert_fails(over_first("bincount", BL_TUPLE(i64("[[0, 2], [0, 3]]"))), "minlength");
    assert_fails(over_first("bincount", BL_TUPLE(i64("[[0, 2], [0, 1]]"))), "minlength");
}

TEST(a_histogram_needs_a_finite_range_in_every_example) {
    bl_value x = bl_reciprocal(f32("[[1, 2], [1, 0]]"));
    assert_fails(over_first("histc", BL_TUPLE(x, 2)), "not finite");
}

FUNCTION(sum_between_offsets) {
    return bl_segment_reduce(ARG(0), "sum", BL_NONE, BL_NONE, ARG(1));
}

TEST(a_segment_cannot_reach_the_next_example) {
    bl_value f = bl_vmap(FN(sum_between_offsets), .in_dims = bl_int(0));
    assert_fails(BL_CALL(f, RANDOM(3, 2), i64("[[0, 2], [0, 3], [0, 2]]")), "outside the data");
}

FUNCTION(negate_if_ones) {
    bl_value same = bl_equal(ARG(0), bl_ones_like(ARG(0)));
    return bl_failed(same) ? same : bl_as_int(same) ? bl_neg(ARG(0)) : ARG(0);
}

TEST(a_bool_for_the_host_needs_all_examples_to_agree) {
    bl_value f = bl_vmap(FN(negate_if_ones), .in_dims = bl_int(0));
    assert_close(BL_CALL(f, f32("[[1, 1], [1, 1]]")), f32("[[-1, -1], [-1, -1]]"));
    assert_close(BL_CALL(f, f32("[[1, 2], [3, 1]]")), f32("[[1, 2], [3, 1]]"));
    assert_fails(BL_CALL(f, f32("[[1, 1], [3, 1]]")), "cond");
}

TEST(an_assertion_holds_for_every_example) {
    assert_fails(over_first("_assert_async.msg", BL_TUPLE(bools("[true, false]"), "too small")),
                 "too small");
}
