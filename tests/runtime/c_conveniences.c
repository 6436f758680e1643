/* Plain C numbers, options and loops mean what they look like. */
#include "tests/support/support.h"

#include <math.h>

FUNCTION(product) {
    return bl_sum(bl_mul(ARG(0), bl_square(ARG(1))));
}

FUNCTION(doubled) {
    return bl_mul(ARG(0), 2);
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
TEST(an_option_may_be_a_c_integer) {
    bl_value a = RANDOM(3), b = RANDOM(3), x = RANDOM(1, 2, 3, 1, 2, 3, 4, 5);
    assert_close(BL_CALL(bl_grad(FN(product), .argnums = 1), a, b), bl_mul(bl_mul(a, b), 2));
    assert_close(BL_CALL(bl_jacfwd(FN(product), .argnums = 1), a, b), bl_mul(bl_mul(a, b), 2));
    assert_close(BL_CALL(bl_grad(FN(product), .argnums = 0), a, b), bl_square(b));
    for (int dim = -8; dim < 8; dim++) {
        assert_close(BL_CALL(bl_vmap(FN(doubled), .in_dims = dim), x),
                     bl_mul(bl_movedim(x, dim, 0), 2));
        assert_close(BL_CALL(bl_vmap(FN(doubled), .out_dims = dim), x),
                     bl_mul(bl_movedim(x, 0, dim), 2));
    }
    assert_ok(
        bl_check(FN(product), BL_TUPLE(RANDOM(2, 3), RANDOM(1, 3)), .in_dims = 1, .argnums = 1));
    assert_fails(BL_CALL(bl_grad(FN(product), .argnums = 9), a, b), "argnums has 9");
    assert_fails(bl_grad(FN(product), .argnums = 8), "argnums must be");
}
#pragma GCC diagnostic pop

TEST(integers_keep_their_value) {
    for (int bit = 0; bit < 63; bit++)
        for (int64_t near = -1; near <= 1; near++)
            for (int64_t sign = -1; sign <= 1; sign += 2) {
                int64_t number = sign * ((INT64_C(1) << bit) + near);
                ck_assert_int_eq(bl_kind_of(bl_int(number)), BL_KIND_INT);
                ck_assert_int_eq(bl_as_int(bl_int(number)), number);
                ck_assert(bl_same(bl_int(number), bl_int(number)));
            }
}

FUNCTION(times_root) {
    return bl_mul(ARG(0), bl_div(1.0, bl_sqrt(2.0)));
}

TEST(an_op_on_numbers_is_exact_beside_float64) {
    bl_value v = RANDOM(3), root = bl_sqrt(2.0);
    assert_close_within(bl_mul(v, root), bl_mul(v, sqrt(2.0)), 1e-15);
    assert_close_within(bl_add(bl_log(3), bl_sum(v)), bl_add(bl_sum(v), log(3.0)), 1e-15);
    assert_close_within(bl_mul_(bl_clone(v), root), bl_mul(v, sqrt(2.0)), 1e-15);
    assert_close_within(bl_at(bl_unbind(bl_stack(BL_TUPLE(root, bl_sum(v)))), 0),
                        bl_scalar_tensor(sqrt(2.0), BL_FLOAT64), 1e-15);
    bl_value compiled = bl_compile(bl_vmap(bl_grad(FN(times_root))));
    for (int call = 0; call < 3; call++)
        assert_close_within(BL_CALL(compiled, v), bl_full_like(v, 1 / sqrt(2.0)), 1e-15);
}

TEST(such_a_result_is_a_float32_tensor_all_the_same) {
    bl_value root = bl_sqrt(2.0);
    assert_close_within(root, bl_scalar_tensor(sqrt(2.0)), 1e-7);
    assert_close(bl_mul(f32("1"), root), root);
    bl_add_(bl_view(root, 1), 1);
    assert_close(bl_mul(f64("[1]"), root), f64("[2.41421]"));
}

static bl_value times_captured(bl_value captured, bl_value args) {
    return bl_mul(ARG(0), captured);
}

TEST(such_a_result_can_be_replaced_and_differentiated_by) {
    bl_value root = bl_sqrt(2.0),
             f = bl_substitute(function_with_state(times_captured, root), root);
    assert_close(BL_CALL(f, f32("5"), f64("2")), f64("10"));
    assert_close(BL_CALL(bl_grad(FN(product)), root, f64("3")), f32("9"));
}

/* The carry is (time, state, the last step in float32). */
FUNCTION(is_early) {
    return bl_lt(bl_at(ARG(0), 0), 0.45);
}

FUNCTION(advance) {
    bl_value time = bl_add(bl_at(ARG(0), 0), 0.1);
    return BL_TUPLE(time, bl_add(bl_at(ARG(0), 1), time), f32("0.5"));
}

FUNCTION(accumulate) {
    return BL_TUPLE(bl_add(ARG(0), ARG(1)), f32("1"));
}

TEST(a_number_in_a_carry_has_the_loop_s_precision) {
    bl_value last = bl_while_loop(FN(is_early), FN(advance), BL_TUPLE(0.1, f64("[0]"), 0.0));
    assert_close_within(last, BL_TUPLE(f64("0.5"), f64("[1.4]"), f64("0.5")), 1e-15);
    last = bl_while_loop_bounded(FN(is_early), FN(advance), BL_TUPLE(0.1, f64("[0]"), 0.0), 0);
    assert_close_within(bl_at(bl_at(last, 0), 0), f64("0.1"), 0);
    last = bl_while_loop(FN(is_early), FN(advance), BL_TUPLE(0.1, f32("[0]"), 0.0));
    assert_close(last, BL_TUPLE(f32("0.5"), f32("[1.4]"), f32("0.5")));
    assert_close_within(bl_scan(FN(accumulate), bl_float(0.1), f64("[0.2, 0.3]")),
                        BL_TUPLE(f64("0.6"), f32("[1, 1]")), 1e-15);
}

TEST(a_loop_keeps_only_what_it_carries) {
    bl_value x = bl_zeros(2);
    size_t before = value_live_count();
    bl_scope scope = bl_enter();
    for (int step = 0; step < 10000; step++)
        x = bl_carry(scope, bl_add(x, bl_ones(2)));
    ck_assert_uint_eq(value_live_count(), before + 1);
    x = bl_leave(scope, x);
    assert_close(x, f32("[10000, 10000]"));
    assert_fails(bl_carry(scope, x), "bl_carry: the scope is already closed");
}

static bl_value fail_in_a_step(void) {
    bl_scope scope = bl_enter();
    bl_add_(bl_zeros(2), bl_zeros(3));
    ck_assert(bl_failed(bl_carry(scope, bl_zeros(2))));
    return bl_leave(scope, BL_NONE);
}

TEST(a_loop_does_not_lose_a_failure) {
    assert_fails(fail_in_a_step(), "add_");
}

FUNCTION(scaled) {
    return bl_mul(ARG(0), *(double *)context);
}

/* The sanitizers would see it if a macro ended their life early. */
TEST(compound_literals_in_a_macro_last_as_long_as_the_block) {
    bl_value branches = BL_TUPLE(bl_fn(scaled, &(double){2}), bl_fn(scaled, &(double){3}));
    assert_close(bl_switch(bl_int(1), branches, BL_TUPLE(f32("5"))), f32("15"));
}

TEST(a_subscript_takes_c_numbers) {
    bl_value x = i64("[[0, 1, 2], [3, 4, 5]]");
    assert_close(BL_SUBSCRIPT(x, "-1, ::-1"), i64("[5, 4, 3]"));
    assert_close(BL_SUBSCRIPT(x, "?, ?:?", BL_TUPLE(1, 0), 1, BL_NONE), i64("[[4, 5], [1, 2]]"));
    assert_close(BL_SUBSCRIPT(x, "..., ?:?:?", INT64_MAX, INT64_MIN, INT64_MIN), i64("[[2], [5]]"));
    assert_fails(BL_SUBSCRIPT(x, "0, 0, 0"), "more dims than int64[2, 3] has");
    assert_fails(BL_SUBSCRIPT(x, "?", bl_error("earlier")), "earlier");
    assert_fails(BL_SUBSCRIPT(x, NULL), "NULL");
}

TEST(an_op_tells_its_signature) {
    ck_assert_str_eq(bl_as_string(bl_op_signature("relu")),
                     "relu(Tensor self) -> Tensor\n"
                     "relu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)");
    ck_assert_str_eq(bl_as_string(bl_op_signature("relu.default")), "relu(Tensor self) -> Tensor");
    assert_fails(bl_op_signature("sofmax"), "the nearest name is \"softmax\"");
}
