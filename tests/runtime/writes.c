/* In-place writes inside vmap and the derivatives. */
#include "tests/support/support.h"

FUNCTION(pad_with_zero) {
    bl_value z = bl_zeros(3);
    bl_copy_(bl_slice(z, 0, 0, 2), ARG(0));
    return z;
}

TEST(a_tensor_made_inside_takes_per_example_data) {
    assert_close(BL_CALL(bl_vmap(FN(pad_with_zero)), f32("[[0, 1], [2, 3]]")),
                 f32("[[0, 1, 0], [2, 3, 0]]"));
    assert_close(BL_CALL(bl_vmap(bl_vmap(FN(pad_with_zero))), f32("[[[0, 1]], [[2, 3]]]")),
                 f32("[[[0, 1, 0]], [[2, 3, 0]]]"));
}

FUNCTION(write_with_views_around) {
    bl_value z = bl_t(bl_mul(ARG(0), 2)), rows = bl_unbind(z), copy = bl_clone(z);
    bl_value corner = bl_select(bl_unsqueeze_(bl_at(rows, 1), 0), 1, 0);
    bl_add_(bl_select(z, 1, 0), ARG(1));
    bl_value later = bl_diagonal(z);
    bl_mul_(corner, 3);
    return BL_TUPLE(z, rows, corner, later, copy);
}

TEST(old_and_new_views_see_the_write) {
    assert_matches_loop(FN(write_with_views_around), BL_TUPLE(BL_NONE, 0),
                        BL_TUPLE(RANDOM(2, 3), RANDOM(4, 3)));
}

FUNCTION(write_complex_parts) {
    bl_value z = bl_zeros(2, BL_COMPLEX128), conjugate = bl_conj(z);
    bl_copy_(bl_imag(z), ARG(0));
    return bl_mul(conjugate, bl_exp(z));
}

TEST(complex_views_see_the_write) {
    assert_matches_loop(FN(write_complex_parts), BL_DEFAULT, BL_TUPLE(RANDOM(3, 2)));
}

FUNCTION(add_into_view) {
    return bl_sum(bl_add_(bl_narrow(ARG(0), 0, 0, 1), ARG(1)));
}

TEST(a_mapped_argument_is_written_in_place) {
    bl_value x = f32("[[1, 2], [3, 4]]");
    assert_ok(BL_CALL(bl_vmap(FN(add_into_view), .in_dims = BL_TUPLE(1, 0)), x, f32("[10, 20]")));
    assert_close(x, f32("[[11, 22], [3, 4]]"));
}

TEST(a_shared_tensor_refuses_per_example_data) {
    bl_value shared = f32("[1, 2]"), x = f32("[10, 20]"), in_dims = BL_TUPLE(BL_NONE, 0);
    assert_fails(BL_CALL(bl_vmap(FN(add_into_view), .in_dims = in_dims), shared, x),
                 "all examples share");
    assert_fails(BL_CALL(bl_vmap(bl_op("neg.out"), .in_dims = BL_TUPLE(0, BL_NONE)),
                         f32("[[1, 2]]"), shared),
                 "`out` (float32[2]), which all examples share");
    assert_fails(BL_CALL(bl_grad(FN(add_into_view), .argnums = bl_int(1)), shared, f32("1")),
                 "made outside");
    assert_close(shared, f32("[1, 2]"));
}

FUNCTION(sort_into) {
    bl_value values = bl_empty(0, BL_FLOAT64), order = bl_zeros(4, BL_INT64),
             tail = bl_narrow(order, 0, 2, 2);
    bl_sort_values(ARG(0), -1, false, values, order);
    return BL_TUPLE(values, order, tail);
}

TEST(out_arguments_are_filled_and_resized) {
    assert_matches_loop(FN(sort_into), BL_DEFAULT, BL_TUPLE(RANDOM(3, 4)));
}

FUNCTION(transpose_in_place) {
    bl_value z = bl_neg(ARG(0)), before = bl_select(z, 0, 0);
    bl_squeeze_(bl_transpose_(bl_unsqueeze_(z, 0), 1, 2));
    bl_zero_(bl_select(z, 0, 1));
    return BL_TUPLE(z, before);
}

TEST(in_place_views_change_one_tensor_only) {
    assert_matches_loop(FN(transpose_in_place), BL_DEFAULT, BL_TUPLE(RANDOM(1, 2, 3)));
}

FUNCTION(spoil_saved_tensor) {
    bl_value y = bl_sum(bl_mul(ARG(0), ARG(1)));
    bl_add_(ARG(1), 1);
    return y;
}

TEST(overwriting_what_the_backward_pass_needs_is_an_error) {
    assert_fails(BL_CALL(bl_vmap(bl_grad(FN(spoil_saved_tensor))), RANDOM(2, 3), RANDOM(2, 3)),
                 "modified by an inplace operation");
}

FUNCTION(flatten_result) {
    return bl_view(bl_exp(ARG(0)), BL_TUPLE(-1));
}

TEST(a_result_can_be_viewed_as_the_loop_s_can) {
    assert_matches_loop(FN(flatten_result), bl_int(1), BL_TUPLE(RANDOM(2, 3, 4)));
}

FUNCTION(zero_from_offset) {
    return bl_zero_(bl_select(bl_narrow(ARG(0), 0, ARG(1), 2), 0, 0));
}

TEST(a_write_at_a_per_example_offset_is_refused_rather_than_lost) {
    assert_fails(BL_CALL(bl_vmap(FN(zero_from_offset)), RANDOM(2, 4), i64("[0, 2]")),
                 "per-example offset");
}
