/* Values, scopes, trees and tensors, without any transform. */
#include "tests/support/support.h"

#include <math.h>

TEST(numbers_and_strings_round_trip) {
    const int64_t integers[] = {0, -1, INT64_MAX, INT64_MIN, (int64_t)1 << 60, -((int64_t)1 << 60)};
    for (size_t i = 0; i < COUNT_OF(integers); i++)
        ck_assert_int_eq(bl_as_int(bl_int(integers[i])), integers[i]);
    ck_assert_double_eq(bl_as_float(bl_float(0.1)), 0.1);
    ck_assert_double_eq(bl_as_float(f32("[2.5]")), 2.5);
    const char *text = "a string that is too long to be stored inline";
    ck_assert_str_eq(bl_as_string(bl_string(text)), text);
    ck_assert_int_eq(bl_kind_of(bl_bool(true)), BL_KIND_BOOL);
    ck_assert_int_eq(bl_kind_of(bl_none()), BL_KIND_NONE);
}

TEST(containers_give_back_their_items) {
    bl_value dict = BL_DICT("b", 1, "a", BL_TUPLE(2.5, "x"));
    ck_assert_uint_eq(bl_len(dict), 2);
    ck_assert_str_eq(bl_as_string(bl_key_at(dict, 0)), "b");
    ck_assert(bl_same(bl_get(dict, "a"), BL_TUPLE(2.5, "x")));
    ck_assert(bl_same(bl_tree_leaves(dict), BL_TUPLE(1, 2.5, "x")));
    assert_fails(bl_get(dict, "c"), "no key \"c\"");
    assert_fails(bl_at(dict, 2), "no item 2");
    assert_fails(BL_DICT("a", 1, "a", 2), "repeated");
}

TEST(trees_are_limited_in_depth_and_size) {
    bl_value deep = BL_NONE, wide = BL_NONE;
    for (int i = 0; i < BL_MAX_TREE_DEPTH; i++) {
        deep = BL_TUPLE(deep);
        wide = BL_TUPLE(wide, wide);
    }
    assert_ok(deep);
    assert_fails(BL_TUPLE(deep), "at most 64 deep");
    assert_fails(wide, "at most 16777216 values");
}

TEST(tree_map_matches_dicts_by_key) {
    bl_value a = BL_DICT("x", f32("1"), "y", f32("2")), b = BL_DICT("y", f32("20"), "x", f32("10"));
    assert_close(bl_tree_map(bl_op("add"), BL_TUPLE(a, b)),
                 BL_DICT("x", f32("11"), "y", f32("22")));
    assert_fails(bl_tree_map(bl_op("add"), BL_TUPLE(a, BL_DICT("x", 1, "z", 2))),
                 "[\"y\"] is missing");
}

TEST(a_stale_handle_is_an_error) {
    bl_scope scope = bl_enter();
    bl_value lost = f32("[1]"), kept = bl_keep(f32("[2]"));
    bl_value returned = bl_leave(scope, f32("[3]"));
    assert_close(bl_add(kept, returned), f32("[5]"));
    assert_fails(bl_neg(lost), "stale");
    assert_fails(BL_TUPLE(lost), "stale");
    assert_fails(bl_neg((bl_value){0x123456789abcdef2}), "stale");
    bl_drop(kept);
    bl_drop(kept);
    bl_drop(returned); /* never kept, so this does nothing */
    assert_fails(bl_neg(kept), "stale");
    assert_close(returned, f32("[3]"));
    assert_fails(bl_leave(scope, BL_NONE), "already closed");
}

FUNCTION(close_outer_scope) {
    bl_leave(*(bl_scope *)context, BL_NONE);
    return ARG(0);
}

TEST(a_callback_cannot_close_its_callers_scope) {
    bl_scope scope = bl_enter();
    bl_value xs = f32("[1, 2]");
    assert_fails(BL_CALL(bl_vmap(bl_fn(close_outer_scope, &scope)), xs), "cannot close a scope");
    assert_ok(bl_leave(scope, xs));
}

TEST(the_first_error_passes_through_later_ops) {
    bl_value x = f32("[[1, 2]]");
    assert_fails(bl_sum(bl_relu(bl_linear(x, x, bl_error("no bias today")))), "no bias today");
    assert_fails(bl_add(bl_error("first"), bl_error("second")), "first");
}

FUNCTION(ignore_a_failed_write) {
    bl_add_(ARG(0), f32("[1, 2, 3]"));
    return ARG(0);
}

FUNCTION(ignore_a_failed_read) {
    return bl_bool(isnan(bl_as_float(ARG(0))));
}

TEST(a_failure_that_is_easy_to_miss_fails_the_scope) {
    assert_fails(BL_CALL(FN(ignore_a_failed_write), f32("[1, 2]")), "add_.Tensor");
    assert_fails(BL_CALL(FN(ignore_a_failed_read), f32("[1, 2]")), "cannot read 1 element");
    assert_fails(bl_int(bl_size(f32("[1]"), 1)), "no dim 1");
}

static void count_release(void *count) {
    ++*(int *)count;
}

TEST(a_tensor_over_an_array_shares_it) {
    float data[] = {1, 2, 3, 4, 5, 6};
    int releases = 0;
    bl_scope scope = bl_enter();
    bl_value x =
        bl_tensor_over(BL_FLOAT32, BL_TUPLE(3, 2), BL_TUPLE(1, 3), data, count_release, &releases);
    bl_value copy = bl_tensor(BL_FLOAT32, BL_TUPLE(6), data);
    assert_close(x, f32("[[1, 4], [2, 5], [3, 6]]"));
    bl_mul_(x, 2);
    ck_assert_float_eq(data[5], 12);
    ck_assert_ptr_eq(bl_data_ptr(bl_t(x)), data);
    assert_close(copy, f32("[1, 2, 3, 4, 5, 6]"));
    int64_t read[6];
    assert_ok(bl_read(x, BL_INT64, read, 6));
    ck_assert_int_eq(read[1], 8);
    ck_assert_int_eq(releases, 0);
    assert_ok(bl_leave(scope, BL_NONE));
    ck_assert_int_eq(releases, 1);
    assert_fails(bl_tensor_over(BL_FLOAT32, BL_TUPLE(-1), BL_NONE, data, count_release, &releases),
                 "not negative");
    ck_assert_int_eq(releases, 2);
    assert_fails(bl_tensor(BL_FLOAT32, BL_TUPLE(INT64_MAX, 4), data), "too large");
    assert_fails(bl_tensor(BL_FLOAT32, BL_TUPLE(2), NULL), "NULL");
}

int32_t aoti_torch_delete_tensor_object(struct AtenTensorOpaque *handle);
int32_t aoti_torch_get_numel(struct AtenTensorOpaque *handle, int64_t *numel);

TEST(tensors_pass_to_and_from_libtorch_handles) {
    bl_value x = f32("[1, 2, 3]");
    struct AtenTensorOpaque *handle = bl_to_aten(x);
    int64_t numel = 0;
    ck_assert_int_eq(aoti_torch_get_numel(handle, &numel), 0);
    ck_assert_int_eq(numel, 3);
    ck_assert(bl_same(bl_from_aten(handle), x));
    ck_assert_int_eq(aoti_torch_delete_tensor_object(handle), 0);
}

TEST(values_print) {
    ck_assert_str_eq(
        bl_as_string(bl_repr(BL_DICT("a", BL_TUPLE(1, 2.0, BL_NONE), "x", f32("[1.5, 2]")))),
        "{\"a\": (1, 2.0, none), \"x\": float32[2] [1.5, 2]}");
    ck_assert_str_eq(bl_as_string(bl_repr(i64("[[1, 2], [3, 4]]"))),
                     "int64[2, 2]\n[[1, 2],\n [3, 4]]");
    ck_assert_str_eq(bl_as_string(bl_repr(bl_arange(1000))),
                     "int64[1000] [0, 1, 2, ..., 997, 998, 999]");
    ck_assert(bl_same(bl_dtype("bfloat16"), BL_BFLOAT16));
    assert_fails(bl_dtype("float33"), "no dtype");
}
