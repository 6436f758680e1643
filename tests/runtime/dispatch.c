/* Calling ops, the dispatcher's four steps, and the buffer pool. */
#include "tests/support/support.h"

#include "vmap/batching.h"

TEST(a_short_name_picks_the_overload) {
    bl_value x = f32("[[1, 2], [3, 4]]");
    assert_close(bl_sum(x), f32("10"));
    assert_close(bl_sum(x, 0), f32("[4, 6]"));
    assert_close(bl_sum(x, BL_FLOAT64), f64("10"));
    assert_close(bl_add(x, x, 2), f32("[[3, 6], [9, 12]]"));
    assert_close(bl_add_Tensor(x, 0.5), f32("[[1.5, 2.5], [3.5, 4.5]]"));
    assert_close(bl_max(x, 1), BL_TUPLE(f32("[2, 4]"), i64("[1, 1]")));
}

TEST(ops_are_called_by_name_with_keywords) {
    bl_value x = f32("[[1, 2], [3, 4]]");
    assert_close(
        bl_apply_keywords(bl_op("aten::sum"), BL_TUPLE(x), BL_DICT("keepdim", true, "dim", -1)),
        f32("[[3], [7]]"));
    assert_close(BL_CALL(bl_op("sum.default"), x), f32("10"));
    bl_value out = f32("[]");
    bl_apply_keywords(bl_op("neg"), BL_TUPLE(x), BL_DICT("out", out));
    assert_close(out, bl_neg(x));
    assert_fails(bl_apply_keywords(bl_op("relu.default"), BL_TUPLE(x), BL_DICT("slope", 1)),
                 "`slope`");
}

TEST(bad_calls_name_their_cause) {
    bl_value x = f32("[1, 2]");
    assert_fails(bl_op("sofmax"), "unknown op \"sofmax\"; the nearest name is \"softmax\"");
    assert_fails(bl_op("add.Tensr"), "\"add.Tensor\"");
    assert_fails(BL_CALL(bl_op("softmax.int"), x, "last"),
                 "`dim` must be an integer, not \"last\"");
    assert_fails(BL_CALL(bl_op("softmax.int"), x), "`dim` is missing");
    assert_fails(BL_CALL(bl_op("relu.default"), x, x), "at most 1 arguments");
    assert_fails(BL_CALL(bl_op("relu"), x, x), "no overload takes");
    assert_fails(BL_CALL(bl_op("add"), x, "one"), "no overload takes");
    assert_fails(bl_add(x, f32("[1, 2, 3]")), "add.Tensor(self: float32[2], other: float32[3])");
    assert_fails(BL_CALL(x, x), "must be a function");
    assert_close(bl_neg(x), f32("[-1, -2]"));
}

FUNCTION(call_itself) {
    return bl_apply(FN(call_itself), args);
}

FUNCTION(nest_itself) {
    return BL_CALL(bl_grad(FN(nest_itself)), ARG(0));
}

TEST(depth_is_limited) {
    assert_fails(BL_CALL(FN(call_itself), 1), "at most 200 deep");
    assert_fails(BL_CALL(FN(nest_itself), f32("1")), "at most 32 deep");
}

static bool reports(bl_value report, const char *op, const char *way) {
    for (size_t i = 0; i < bl_len(report); i++) {
        bl_value row = bl_at(report, i);
        if (bl_same(bl_get(row, "op"), bl_string(op)) &&
            bl_same(bl_get(row, "way"), bl_string(way)))
            return bl_as_int(bl_get(row, "calls")) == 1 && bl_as_float(bl_get(row, "seconds")) >= 0;
    }
    return false;
}

FUNCTION(take_every_step) {
    return bl_cumsum_(bl_arctan(bl_erf(ARG(0))), 0);
}

static void count_warning(const char *message, void *count) {
    *(int *)count += strstr(message, "erf has no batching rule") != NULL;
}

TEST(an_op_runs_by_rule_derivation_composite_or_loop) {
    const op_record *erf = op_named("erf");
    const void *entry = registry_set(RULES_BATCHING, erf, NULL);
    bl_value f = FN(take_every_step), args = BL_TUPLE(RANDOM(3, 4));
    assert_fails(bl_apply(bl_vmap(f), args), "erf has no batching rule");

    int warnings = 0;
    bl_set_warning_handler(count_warning, &warnings);
    bl_value both = bl_apply(bl_report(bl_vmap(f, .fallback = BL_FALLBACK_ALLOW)), args);
    ck_assert_int_eq(warnings, 0);
    assert_close(bl_at(both, 0), loop(f, BL_DEFAULT, args));
    ck_assert(reports(bl_at(both, 1), "erf", "loop"));
    ck_assert(reports(bl_at(both, 1), "arctan", "composite"));
    ck_assert(reports(bl_at(both, 1), "atan", "rule"));
    ck_assert(reports(bl_at(both, 1), "cumsum_", "derived"));

    ck_assert_int_eq(bl_set_fallback(BL_FALLBACK_WARN), BL_FALLBACK_ERROR);
    assert_matches_loop(f, BL_DEFAULT, args);
    assert_matches_loop(f, BL_DEFAULT, args);
    ck_assert_int_eq(warnings, 1);
    assert_fails(bl_apply(bl_vmap(bl_vmap(bl_op("erf")), .fallback = BL_FALLBACK_ERROR), args),
                 "fallback");
    bl_set_warning_handler(NULL, NULL);
    registry_set(RULES_BATCHING, erf, entry);
}

FUNCTION(make_a_megabyte) {
    return bl_mul(bl_ones(1 << 17), ARG(0));
}

static void *address_of_result(bl_value f) {
    bl_scope scope = bl_enter();
    void *address = bl_data_ptr(BL_CALL(f, f32("[1, 2]")));
    assert_ok(bl_leave(scope, BL_NONE));
    return address;
}

TEST(the_pool_reuses_buffers_within_its_limit) {
    bl_value f = bl_vmap(FN(make_a_megabyte));
    bl_empty_pool();
    bl_scope scope = bl_enter();
    assert_ok(bl_ones(1 << 20)); /* the host's own allocation */
    bl_leave(scope, BL_NONE);
    ck_assert_uint_eq(bl_empty_pool(), 0);

    void *first = address_of_result(f);
    ck_assert_ptr_eq(address_of_result(f), first);
    ck_assert_uint_ge(bl_empty_pool(), 1 << 20);
    ck_assert_uint_eq(bl_empty_pool(), 0);

    size_t limit = bl_set_pool_limit(600000);
    address_of_result(f);
    ck_assert_uint_le(bl_empty_pool(), 600000);
    ck_assert_uint_eq(bl_set_pool_limit(limit), 600000);
}
