/* Elementwise rules: broadcasting, and type promotion of 0-dim examples. */
#include "tests/support/support.h"

#include <batchlift/ops.h>

static bl_value mapped(const char *op, bl_value args) {
    return bl_apply(bl_vmap(bl_op(op), .in_dims = bl_int(0)), args);
}

FUNCTION(pick_where_positive) {
    return bl_where(bl_gt(ARG(1), 0), ARG(0), ARG(1));
}

FUNCTION(clamp_from_below) {
    return bl_clamp_Tensor(ARG(1), ARG(0));
}

TEST(a_0_dim_example_keeps_its_low_rank) {
    bl_value args = BL_TUPLE(f64("[0.1, 0.2]"), f32("[[0.1], [0.2]]"));
    assert_close(mapped("eq", args), bools("[[true], [true]]"));
    assert_close(bl_apply(bl_vmap(FN(pick_where_positive), .in_dims = bl_int(0)), args),
                 f32("[[0.1], [0.2]]"));
    assert_close(bl_apply(bl_vmap(FN(clamp_from_below), .in_dims = bl_int(0)), args),
                 f32("[[0.1], [0.2]]"));
}

TEST(an_integer_divisor_is_not_narrowed) {
    bl_value small = cast(i64("[[3], [6]]"), BL_INT8);
    assert_close(mapped("div", BL_TUPLE(small, i64("[300, 600]"))), f32("[[0.01], [0.01]]"));
}

static bl_value on_a_copy(bl_value args, void *op) {
    return BL_CALL(bl_op(op), bl_clone(ARG(0)), ARG(1));
}

/* Tries examples of rank 0 and 1 on each side, with each side shared in turn. */
static void check_promotion(char *op, bl_value left, bl_value right) {
    const bl_value choices[] = {BL_TUPLE(0, 0), BL_TUPLE(0, BL_NONE), BL_TUPLE(BL_NONE, 0)};
    for (size_t variant = 0; variant < 4 * COUNT_OF(choices); variant++) {
        bl_value args[2], in_dims = choices[variant / 4];
        for (size_t k = 0; k < 2; k++) {
            bl_value x = variant >> k & 1 ? f64("[[1, 3], [2, 1]]") : f64("[1, 2]");
            x = cast(x, k ? right : left);
            args[k] = is_none(bl_at(in_dims, k)) ? bl_select(x, 0, 1) : x;
        }
        bool outgrows_self = variant % 4 == 2;
        if (!(outgrows_self && strcmp(op, "mul_") == 0))
            assert_matches_loop(bl_fn(on_a_copy, op), in_dims, bl_tuple(2, args));
    }
}

TEST(promotion_matches_the_loop) {
    const bl_value dtypes[] = {BL_BOOL, BL_UINT8, BL_INT64, BL_FLOAT32, BL_FLOAT64, BL_COMPLEX64};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        for (size_t j = 0; j < COUNT_OF(dtypes); j++) {
            check_promotion("add", dtypes[i], dtypes[j]);
            check_promotion("div", dtypes[i], dtypes[j]);
            check_promotion("eq", dtypes[i], dtypes[j]);
            if (bl_as_int(bl_can_cast(dtypes[j], dtypes[i])))
                check_promotion("mul_", dtypes[i], dtypes[j]);
        }
    }
}

TEST(an_in_place_op_computes_in_the_wider_dtype) {
    bl_value f = bl_vmap(bl_fn(on_a_copy, "eq_"), .in_dims = BL_TUPLE(0, BL_NONE));
    assert_close(BL_CALL(f, f32("[0.1, 0.5]"), f64("0.1")), f32("[0, 0]"));
}

TEST(the_batch_is_not_broadcast_against_a_shared_dim) {
    bl_value f = bl_vmap(bl_op("add"), .in_dims = BL_TUPLE(0, BL_NONE));
    assert_close(BL_CALL(f, f32("[10, 20]"), f32("[1, 2]")), f32("[[11, 12], [21, 22]]"));
}

TEST(an_integer_division_by_zero_stays_an_error) {
    assert_fails(mapped("remainder", BL_TUPLE(i64("[4, 4]"), i64("[3, 0]"))), "ZeroDivision");
}
