/* Rules for views, copies and factories. */
#include "tests/support/support.h"

static bl_value mapped(bl_value f, bl_value args) {
    return bl_apply(bl_vmap(f), args);
}

FUNCTION(roll_and_flip) {
    return BL_TUPLE(bl_roll(ARG(0), BL_TUPLE(1)), bl_flip(ARG(0), BL_TUPLE(0)));
}

TEST(no_op_reaches_across_scalar_examples) {
    bl_value x = f32("[10, 20, 30]");
    assert_close(mapped(FN(roll_and_flip), BL_TUPLE(x)), BL_TUPLE(x, x));
}

FUNCTION(channels_last) {
    bl_value y = bl_contiguous(ARG(0), "channels_last");
    bl_value kept = bl_zeros_like(bl_clone(y)), plain = bl_contiguous(y);
    ck_assert(meta_of(bl_permute(y, BL_TUPLE(0, 2, 3, 1))).contiguous);
    ck_assert(meta_of(bl_permute(kept, BL_TUPLE(0, 2, 3, 1))).contiguous);
    ck_assert(meta_of(plain).contiguous);
    return y;
}

TEST(memory_formats_hold_per_example) {
    bl_value x = RANDOM(3, 1, 2, 2, 2);
    assert_close(mapped(FN(channels_last), BL_TUPLE(x)), x);
}

FUNCTION(narrow_two) {
    return bl_narrow_Tensor(ARG(0), 0, ARG(1), 2);
}

TEST(narrow_takes_an_offset_per_example) {
    bl_value x = f32("[[0, 1, 2, 3], [4, 5, 6, 7]]");
    assert_close(mapped(FN(narrow_two), BL_TUPLE(x, i64("[0, 2]"))), f32("[[0, 1], [6, 7]]"));
    assert_fails(mapped(FN(narrow_two), BL_TUPLE(x, i64("[0, 3]"))), "out of range");
    assert_fails(mapped(FN(narrow_two), BL_TUPLE(x, i64("[0, -5]"))), "out of range");
}

FUNCTION(window_product) {
    return bl_sum(
        bl_mul(narrow_two(args, NULL), narrow_two(BL_TUPLE(bl_detach(ARG(0)), ARG(1)), NULL)));
}

TEST(narrow_takes_an_offset_per_example_under_grad) {
    assert_close(
        mapped(bl_grad(FN(window_product)), BL_TUPLE(f32("[[1, 2, 3], [4, 5, 6]]"), i64("[0, 1]"))),
        f32("[[1, 2, 0], [0, 5, 6]]"));
}

FUNCTION(write_through_views) {
    bl_value y = bl_clone(ARG(0));
    bl_mul_(bl_diagonal(bl_t(y)), ARG(1));
    bl_add_(bl_select(y, -1, 1), bl_select(ARG(0), 1, 0));
    bl_zero_(bl_slice(bl_squeeze(bl_unsqueeze(bl_select(y, 0, 2), 0)), 0, 0, 1));
    bl_fill_diagonal_(bl_slice(y, 1, 2), 7);
    return y;
}

FUNCTION(sum_after_writes) {
    return bl_sum(bl_sin(write_through_views(args, NULL)));
}

TEST_ROUNDS(writes_reach_the_base_of_a_view, 3) {
    bl_value in_dims = BL_TUPLE(_i, 0), args = BL_TUPLE(RANDOM(3, 3, 3), RANDOM(3));
    bl_value f = FN(sum_after_writes);
    assert_matches_loop(FN(write_through_views), in_dims, args);
    assert_matches_loop(bl_grad(f, .argnums = BL_TUPLE(0, 1)), in_dims, args);
    assert_matches_loop(bl_jvp(f, .argnums = BL_TUPLE(0, 1)), BL_TUPLE(in_dims, 0),
                        BL_TUPLE(args, BL_TUPLE(RANDOM(3, 3, 3), RANDOM(3))));
    assert_matches_loop(bl_jvp(f, .argnums = BL_TUPLE(0, 1)), BL_TUPLE(BL_NONE, 0),
                        BL_TUPLE(BL_TUPLE(RANDOM(3, 3), bl_select(RANDOM(1), 0, 0)),
                                 BL_TUPLE(RANDOM(3, 3, 3), RANDOM(3))));
}

static bl_value strided(bl_value x, int dim, bl_value sizes, bl_value strides, bl_value offset) {
    return bl_apply(
        bl_vmap(bl_op("as_strided"), .in_dims = BL_TUPLE(dim, BL_NONE, BL_NONE, BL_NONE)),
        BL_TUPLE(x, sizes, strides, offset));
}

TEST(as_strided_stays_inside_its_example) {
    bl_value x = f32("[[0, 1, 2], [3, 4, 5]]"), two = BL_TUPLE(2);
    assert_close(strided(x, 0, two, BL_TUPLE(1), bl_int(1)), f32("[[1, 2], [4, 5]]"));
    assert_close(strided(x, 1, two, BL_TUPLE(3), BL_NONE), bl_t(x));
    assert_fails(strided(x, 0, two, BL_TUPLE(3), BL_NONE), "outside the example");
    assert_fails(strided(x, 0, two, BL_TUPLE(1), bl_int(2)), "outside the example");
    assert_fails(strided(x, 1, two, BL_TUPLE(1), BL_NONE), "outside the example");
}

FUNCTION(scatter_into_window) {
    return bl_select_scatter(ARG(0), ARG(1), 0, 0);
}

TEST(examples_that_overlap_in_memory_stay_apart) {
    bl_value windows = bl_unfold(f32("[1, 2, 3, 4]"), 0, 2, 1);
    assert_close(mapped(FN(scatter_into_window), BL_TUPLE(windows, f32("[7, 8, 9]"))),
                 f32("[[7, 2], [8, 3], [9, 4]]"));
}

FUNCTION(with_given_strides) {
    bl_value made = bl_new_empty_strided(ARG(0), BL_TUPLE(2, 3), BL_TUPLE(1, 5));
    dims strides = strides_of(made);
    assert_close(dims_value(&strides), BL_TUPLE(1, 5));
    return bl_copy_(made, ARG(0));
}

TEST(new_empty_strided_gives_each_example_the_strides) {
    bl_value x = RANDOM(4, 2, 3);
    assert_close(mapped(FN(with_given_strides), BL_TUPLE(x)), x);
}

FUNCTION(reshape_in_place) {
    bl_value y = bl_clone(ARG(0));
    bl_transpose_(bl_unsqueeze_(y, 0), 0, 2);
    bl_value whole = bl_clone(ARG(0)), shrunk = bl_alias(whole);
    bl_neg_(bl_resize_(shrunk, BL_TUPLE(4)));
    return BL_TUPLE(bl_resize_(bl_squeeze_(y), BL_TUPLE(2, 2)), whole);
}

TEST(in_place_views_change_the_example) {
    assert_matches_loop(FN(reshape_in_place), bl_int(0), BL_TUPLE(RANDOM(4, 2, 3)));
}

FUNCTION(replace_data) {
    return bl__has_compatible_shallow_copy_type(ARG(0), ARG(1));
}

FUNCTION(sparsify) {
    return bl_to_sparse(ARG(0));
}

TEST(refusals_give_their_reason) {
    assert_fails(bl_apply(bl_vmap(FN(replace_data), .in_dims = BL_TUPLE(BL_NONE, 0)),
                          BL_TUPLE(RANDOM(2), RANDOM(3, 2))),
                 "use copy_");
    assert_fails(mapped(FN(sparsify), BL_TUPLE(RANDOM(3, 2))), "sparse tensor cannot be mapped");
}
