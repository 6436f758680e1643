/* What compile promises: a replay never changes what a function means. */
#include "tests/support/support.h"

#include <pthread.h>

static int calls;

static bool lists(bl_value compiled, bl_value args, const char *part) {
    return strstr(bl_as_string(bl_plan_of(compiled, args)), part) != NULL;
}

static bl_value scale_by_capture(bl_value args, void *captured) {
    calls++;
    return bl_mul(ARG(0), bl_add(*(bl_value *)captured, 1));
}

TEST(a_replay_sees_captures_and_leaves_results_alone) {
    bl_value weights = f32("[1, 2]"), f = bl_compile(bl_fn(scale_by_capture, &weights));
    calls = 0;
    bl_value first = BL_CALL(f, f32("[1, 1]")), second = BL_CALL(f, f32("[2, 2]"));
    bl_mul_(weights, 10);
    assert_close(BL_CALL(f, f32("[1, 1]")), f32("[11, 21]"));
    assert_close(BL_TUPLE(first, second), BL_TUPLE(f32("[2, 3]"), f32("[4, 6]")));
    ck_assert_int_eq(calls, 1);
    bl_unsqueeze_(weights, 1);
    assert_close(BL_CALL(f, f32("[1, 2]")), f32("[[11, 22], [21, 42]]"));
}

TEST(plans_follow_shapes_strides_dtypes_and_values) {
    bl_value f = bl_op("sum"), compiled = bl_compile(f), x = bl_randn(BL_TUPLE(3, 3));
    bl_value cases = BL_TUPLE(BL_TUPLE(x, 0), BL_TUPLE(x, 1), BL_TUPLE(bl_t(x), 0),
                              BL_TUPLE(RANDOM(3, 3), 0), BL_TUPLE(bl_slice(x, 0, 0, 2), 0),
                              BL_TUPLE(bl_slice(x, 0, 1, 3), 0), BL_TUPLE(bl_slice(x, 0, 0, 0), 0));
    for (size_t i = 0; i < 2 * bl_len(cases); i++) {
        bl_value args = bl_at(cases, i % bl_len(cases));
        assert_close(bl_apply(compiled, args), bl_apply(f, args));
    }
}

TEST(the_cache_keeps_the_plans_used_last) {
    bl_value one = f32("1"), f = bl_compile(bl_fn(scale_by_capture, &one), .cache_size = 2);
    const int sizes[] = {1, 2, 1, 3, 1, 2}, expected[] = {1, 2, 2, 3, 3, 4};
    calls = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_ok(BL_CALL(f, RANDOM(sizes[i])));
        ck_assert_int_eq(calls, expected[i]);
    }
    assert_fails(bl_compile(f, .cache_size = -1), "cache_size");
    assert_fails(bl_compile(one), "function");
    assert_fails(bl_plan_of(bl_op("sin"), BL_TUPLE(one)), "a compiled function");
}

FUNCTION(draws) {
    bl_randn(BL_TUPLE(2));
    return bl_add(bl_dropout(bl_t(ARG(0)), 0.5, true), bl_sub(bl_rand(3), bl_rand(3)));
}

TEST(a_replay_draws_what_the_function_would) {
    bl_value f = bl_compile(FN(draws)), args = BL_TUPLE(bl_randn(BL_TUPLE(3, 20)));
    ck_assert(lists(f, args, " steps,"));
    for (uint64_t seed = 1; seed < 3; seed++) {
        bl_seed(seed);
        bl_value expected = bl_apply(FN(draws), args);
        bl_seed(seed);
        assert_close(bl_apply(f, args), expected);
    }
}

FUNCTION(adds_noise) {
    return bl_add(ARG(0), bl_rand(BL_EMPTY));
}

TEST(chunks_that_share_their_draws_go_on_sharing_them) {
    bl_value f = bl_vmap(FN(adds_noise), .chunk_size = 1, .randomness = BL_RANDOMNESS_SAME);
    f = bl_compile(f);
    for (int i = 0; i < 2; i++) {
        bl_value noise = BL_CALL(f, bl_zeros(2));
        assert_close(bl_select(noise, 0, 0), bl_select(noise, 0, 1));
    }
}

FUNCTION(branches) {
    calls++;
    return bl_as_int(bl_is_nonzero(bl_gt(bl_sum(ARG(0)), 0))) ? bl_mul_(ARG(0), 2) : bl_neg(ARG(0));
}

TEST(a_value_that_an_op_reads_is_guarded) {
    bl_value f = bl_compile(FN(branches));
    calls = 0;
    assert_close(BL_CALL(f, f32("[1]")), f32("[2]"));
    assert_close(BL_CALL(f, f32("[3]")), f32("[6]"));
    ck_assert_int_eq(calls, 1);
    for (int i = 0; i < 10; i++) {
        assert_close(BL_CALL(f, f32("[-3]")), f32("[3]"));
        assert_close(BL_CALL(f, f32("[4]")), f32("[8]"));
    }
    ck_assert_int_eq(calls, 2);
}

FUNCTION(scales_by_itself) {
    return bl_mul(ARG(0), bl_item(ARG(0)));
}

TEST(guards_that_keep_failing_make_a_function_eager) {
    bl_value f = bl_compile(FN(scales_by_itself));
    for (int i = 0; i < 10; i++)
        assert_close(BL_CALL(f, bl_mul(f32("[1]"), i)), bl_mul(f32("[1]"), i * i));
    ck_assert(lists(f, BL_TUPLE(f32("[1]")), "keeps changing"));
}

FUNCTION(counts_positives) {
    return bl_int(bl_numel(bl_masked_select(ARG(0), bl_gt(ARG(0), 0))));
}

TEST(a_shape_that_depends_on_values_is_guarded) {
    bl_value f = bl_compile(FN(counts_positives));
    ck_assert_int_eq(bl_as_int(BL_CALL(f, f32("[1, -1]"))), 1);
    ck_assert_int_eq(bl_as_int(BL_CALL(f, f32("[1, 1]"))), 2);
}

static bl_value reads_capture(bl_value args, void *captured) {
    bl_value tensor = *(bl_value *)captured;
    return bl_mul(ARG(0), bl_as_int(ARG(1)) ? *(float *)bl_data_ptr(tensor) : bl_as_float(tensor));
}

TEST_ROUNDS(a_read_of_memory_is_never_baked_in, 2) {
    bl_value factor = f32("[2]"), f = bl_compile(bl_fn(reads_capture, &factor));
    assert_close(BL_CALL(f, f32("1"), _i), f32("2"));
    bl_add_(factor, 1);
    assert_close(BL_CALL(f, f32("1"), _i), f32("3"));
}

FUNCTION(makes_literals) {
    float listed[] = {1, 2};
    bl_value made = bl_as_int(ARG(1))
                        ? bl_tensor_over(BL_FLOAT32, BL_TUPLE(2), BL_NONE, listed, NULL, NULL)
                        : bl_tensor(BL_FLOAT32, BL_TUPLE(2), listed);
    return bl_clone(bl_add_(made, ARG(0)));
}

TEST_ROUNDS(an_array_on_the_stack_is_not_read_later, 2) {
    bl_value f = bl_compile(FN(makes_literals));
    for (int i = 0; i < 3; i++)
        assert_close(BL_CALL(f, f32("1"), _i), f32("[2, 3]"));
    ck_assert(lists(f, BL_TUPLE(f32("1"), _i), _i ? "eagerly" : " steps,"));
}

FUNCTION(swaps) {
    bl_value old = bl_clone(ARG(0));
    bl_copy_(ARG(0), ARG(1));
    bl_add_(bl_copy_(ARG(1), old), 1);
    return BL_TUPLE(old, ARG(0), bl_select(ARG(1), 0, 1));
}

TEST(writes_to_arguments_are_repeated) {
    bl_value f = bl_compile(FN(swaps));
    for (int i = 0; i < 2; i++) {
        bl_value a = f32("[1, 2]"), b = f32("[3, 4]"), result = BL_CALL(f, a, b);
        assert_close(BL_TUPLE(a, b, result),
                     BL_TUPLE(f32("[3, 4]"), f32("[2, 3]"), BL_TUPLE(f32("[1, 2]"), a, f32("3"))));
        bl_zero_(bl_at(result, 2));
        assert_close(b, f32("[2, 0]"));
        ck_assert(bl_same(bl_at(result, 1), a));
    }
    bl_value both = f32("[1, 2]");
    assert_ok(BL_CALL(f, both, both));
    assert_close(both, f32("[2, 3]"));
}

FUNCTION(counts_then_fails) {
    bl_as_float(ARG(0));
    bl_add_(ARG(0), 1);
    return bl_error("no good");
}

TEST(a_call_that_fails_writes_once) {
    bl_value count = f32("0");
    assert_fails(BL_CALL(bl_compile(FN(counts_then_fails)), count), "no good");
    assert_close(count, f32("1"));
}

FUNCTION(normalises) {
    return bl_batch_norm(ARG(0), BL_NONE, BL_NONE, ARG(1), ARG(2), true, 0.5, 1e-5, false);
}

TEST(running_statistics_are_updated) {
    bl_value f = bl_compile(FN(normalises)), x = RANDOM(4, 2);
    bl_value ours = BL_TUPLE(x, f64("[0, 0]"), f64("[1, 1]"));
    bl_value theirs = BL_TUPLE(x, f64("[0, 0]"), f64("[1, 1]"));
    for (int i = 0; i < 3; i++)
        assert_close(bl_apply(f, ours), bl_apply(FN(normalises), theirs));
    assert_close(ours, theirs);
    ck_assert(lists(f, ours, "overwrites 2"));
}

FUNCTION(twins) {
    bl_value x = bl_exp(ARG(0));
    return BL_TUPLE(x, bl_exp(ARG(0)), bl_t(x), bl_clone(ARG(0)), bl_zeros(2), bl_arange(2));
}

TEST(results_share_memory_as_they_would) {
    bl_value f = bl_compile(FN(twins)), x = bl_zeros(BL_TUPLE(2, 2));
    for (int round = 0; round < 3; round++) {
        bl_value found = BL_CALL(f, x), expected = BL_CALL(FN(twins), bl_clone(x));
        for (size_t i = 0; i < bl_len(found); i++) {
            bl_add_(bl_at(found, i), (int)i + 1);
            bl_add_(bl_at(expected, i), (int)i + 1);
        }
        assert_close(found, expected);
        assert_close(x, bl_zeros_like(x));
    }
}

FUNCTION(looks_up) {
    bl_value found = bl_index_select(ARG(0), 0, ARG(1));
    return bl_failed(found) ? found : bl_neg(ARG(0));
}

TEST(a_bad_index_is_the_error_that_it_always_is) {
    bl_value f = bl_compile(FN(looks_up)), x = f32("[1, 2]");
    assert_fails(BL_CALL(f, x, i64("[5]")), "index_select(");
    assert_ok(BL_CALL(f, x, i64("[1]")));
    assert_fails(BL_CALL(f, x, i64("[5]")), "out of range");
    ck_assert(lists(f, BL_TUPLE(x, i64("[0]")), "call index_select"));
}

FUNCTION(cubes) {
    return bl_sum(bl_pow(ARG(0), 3));
}

TEST(a_compiled_function_can_be_transformed) {
    bl_value f = bl_compile(FN(cubes)), x = f32("[1, 2]");
    assert_close(BL_CALL(f, x), f32("9"));
    assert_close(BL_CALL(bl_grad(f), x), f32("[3, 12]"));
    assert_close(BL_CALL(bl_vmap(f), x), f32("[1, 8]"));
    bl_value twice = bl_compile(bl_grad(f));
    for (int i = 0; i < 2; i++)
        assert_close(BL_CALL(twice, x), f32("[3, 12]"));
}

TEST(the_hosts_autograd_keeps_tracking) {
    bl_value weights = f32("[1, 2]"), f = bl_compile(bl_fn(scale_by_capture, &weights));
    bl_value x = f32("[1, 1]"), tracked = f32("[1, 1]");
    assert_ok(BL_CALL(f, x));
    shim_set_requires_grad(tensor_of(tracked));
    ck_assert(shim_requires_grad(tensor_of(BL_CALL(f, tracked))));
    shim_set_requires_grad(tensor_of(weights));
    for (int i = 0; i < 2; i++)
        ck_assert(shim_requires_grad(tensor_of(BL_CALL(f, x))));
}

FUNCTION(conjugates) {
    return bl_view_as_real(bl_mul(bl_conj(ARG(0)), ARG(0)));
}

TEST(what_steps_cannot_express_is_replayed_op_by_op) {
    bl_value f = bl_compile(FN(conjugates)), x = bl_randn(BL_TUPLE(3), BL_COMPLEX64);
    ck_assert(lists(f, BL_TUPLE(x), "op by op"));
    x = bl_mul(x, 2);
    assert_close(BL_CALL(f, x), BL_CALL(FN(conjugates), x));
}

FUNCTION(updates_complex) {
    return bl_add_(ARG(0), bl_conj(ARG(1)));
}

TEST(that_replay_too_returns_the_tensor_that_it_wrote_to) {
    bl_value f = bl_compile(FN(updates_complex)), x = bl_ones(2, BL_COMPLEX64);
    for (int i = 0; i < 2; i++)
        ck_assert(bl_same(BL_CALL(f, x, bl_ones_like(x)), x));
    assert_close(x, bl_full_like(x, 3));
}

FUNCTION(long_way_round) {
    bl_value x = bl_t(bl_contiguous(bl_t(ARG(0))));
    bl_value scale = bl_exp(bl_arange(4, BL_FLOAT32));
    return bl_sum(bl_mul(bl_mul(bl_tanh(x), bl_tanh(x)), scale), 1);
}

TEST(a_chain_of_ops_becomes_one_step) {
    bl_value f = bl_compile(FN(long_way_round));
    ck_assert(lists(f, BL_TUPLE(bl_randn(BL_TUPLE(3, 4))), "1 steps, 0 bytes"));
}

static void *call_on_many_sizes(void *context) {
    bool right = true;
    for (int i = 0; i < 60; i++) {
        bl_scope scope = bl_enter();
        right &=
            bl_as_float(BL_CALL(*(bl_value *)context, bl_full(i % 3 + 1, 2.0))) == 8 * (i % 3 + 1);
        bl_leave(scope, BL_NONE);
    }
    return right ? context : NULL;
}

TEST(threads_share_a_compiled_function) {
    bl_value f = bl_compile(FN(cubes), .cache_size = 2);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_create(&threads[i], NULL, call_on_many_sizes, &f);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *outcome;
        pthread_join(threads[i], &outcome);
        ck_assert_ptr_nonnull(outcome);
    }
}

FUNCTION(a_bit_of_everything) {
    bl_value x = bl_cumsum(bl_mm(ARG(0), bl_t(ARG(0))), 0);
    bl_add_(bl_select(x, 0, 0), bl_arange(3, BL_FLOAT32));
    return BL_TUPLE(bl_t(x), bl_mul_(ARG(1), bl_sum(x)));
}

TEST(running_out_of_memory_is_an_error_or_harmless) {
    bl_value x = bl_randn(BL_TUPLE(3, 2)), expected = BL_CALL(FN(a_bit_of_everything), x, f32("1"));
    for (size_t nth = 1, left = 0; left == 0; nth++) {
        bl_scope outer = bl_enter();
        bl_value f = bl_compile(FN(a_bit_of_everything)), first = f32("1"), second = f32("1");
        bl_scope scope = bl_enter();
        memory_fail_at(nth);
        bl_value results = BL_TUPLE(BL_CALL(f, x, first), BL_CALL(f, x, second));
        left = memory_fail_at(0);
        results = bl_leave(scope, results);
        if (!bl_failed(results))
            assert_close(results, BL_TUPLE(expected, expected));
        assert_close(BL_CALL(f, x, f32("1")), expected);
        bl_leave(outer, BL_NONE);
    }
}
