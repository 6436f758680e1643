/* Loops as nodes and compiled functions under transforms, from C. */
#include "tests/support/programs.h"

FUNCTION(cell) {
    bl_value next = bl_tanh(bl_add(bl_mv(*(bl_value *)context, ARG(0)), 0.1));
    return BL_TUPLE(next, bl_sum(next));
}

FUNCTION(is_large) {
    return bl_gt(bl_sum(bl_abs(ARG(0))), 0.5);
}

FUNCTION(halve) {
    return bl_mul(ARG(0), 0.5);
}

FUNCTION(bend) {
    return bl_sin(ARG(0));
}

/* The context of its body is gone by the time of the backward pass. */
FUNCTION(with_loops) {
    bl_value w = ARG(0), x = bl_while_loop(FN(is_large), FN(halve), ARG(1));
    x = bl_cond(bl_gt(bl_sum(x), 0), FN(bend), FN(halve), BL_TUPLE(x));
    return bl_mean(bl_at(bl_scan(bl_fn(cell, &w), x, BL_NONE, .length = bl_int(65)), 1));
}

static bl_value mapped(bl_value f) {
    return bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0));
}

static bl_value transformed(bl_value f, int how) {
    return how == 0 ? mapped(f) : how == 1 ? mapped(bl_grad(f)) : mapped(bl_jacfwd(f));
}

TEST_ROUNDS(loops_are_nodes_under_each_transform, 3) {
    bl_value f = transformed(FN(with_loops), _i), compiled = bl_compile(f), args = BL_NONE;
    for (int round = 0; round < 2; round++) {
        args = BL_TUPLE(bl_mul(RANDOM(3, 3), 0.4), RANDOM(4, 3));
        assert_close(bl_apply(compiled, args), bl_apply(f, args));
    }
    const char *plan = bl_as_string(bl_plan_of(compiled, args));
    ck_assert_msg(strstr(plan, "scan of") && !strstr(plan, "unrolled"), "%.1500s", plan);
}

FUNCTION(until_small) {
    return bl_while_loop(FN(is_large), FN(halve), ARG(0));
}

TEST(a_while_loop_runs_on_tiles_for_any_batch_size) {
    bl_value f = bl_vmap(FN(until_small)), compiled = bl_compile(f);
    for (int size = 3001; size < 3400; size += 97) {
        bl_value xs = bl_mul(RANDOM(size, 2), 100);
        assert_close_within(BL_CALL(compiled, xs), BL_CALL(f, xs), 0);
    }
}

TEST_ROUNDS(a_compiled_function_has_the_derivatives_of_the_function, 12) {
    bl_value f = random_loss((uint64_t)_i), compiled = bl_compile(f);
    for (int round = 0; round < 2; round++) {
        bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(4, 2, 3));
        assert_close(bl_apply(transformed(compiled, _i % 3), args),
                     bl_apply(transformed(f, _i % 3), args));
    }
}

FUNCTION(weighted) {
    return bl_sum(bl_mul(*(bl_value *)context, ARG(0)));
}

TEST(substitution_reaches_what_a_compiled_function_captures) {
    bl_value weight = RANDOM(3), compiled = bl_compile(bl_fn(weighted, &weight));
    for (int round = 0; round < 2; round++) {
        bl_value others = RANDOM(4, 3), xs = RANDOM(4, 3);
        assert_close(BL_CALL(bl_vmap(compiled), xs), bl_mv(xs, weight));
        assert_close(BL_CALL(bl_vmap(bl_grad(bl_substitute(compiled, weight))), others, xs), xs);
    }
}

FUNCTION(with_branch) {
    return bl_cond(bl_gt(ARG(0), 0), FN(bend), FN(halve), args);
}

/* A failure may only make the function run another way. */
TEST_ROUNDS(any_allocation_may_fail, 2) {
    bl_value xs = f64("[1, -2]"), f = FN(with_branch), expected = BL_CALL(bl_vmap(bl_grad(f)), xs);
    for (size_t nth = 1, left = 0; left == 0; nth += 1 + nth / 64) {
        bl_scope outer = bl_enter();
        bl_value tried = _i ? bl_compile(bl_vmap(bl_grad(f))) : bl_vmap(bl_grad(bl_compile(f)));
        bl_scope scope = bl_enter();
        memory_fail_at(nth);
        bl_value found = bl_leave(scope, BL_CALL(tried, xs));
        left = memory_fail_at(0);
        if (!bl_failed(found))
            assert_close(found, expected);
        assert_close(BL_CALL(tried, xs), expected);
        bl_leave(outer, BL_NONE);
    }
}
