/* What the tests share. Each file is a suite, named after it.
 *
 * A test runs in a scope of its own, after bl_seed(0), with the fallback set to error. It fails if
 * a failure is noted in that scope, or if it leaves a value alive.
 */
#ifndef TESTS_SUPPORT_SUPPORT_H
#define TESTS_SUPPORT_SUPPORT_H

#include "value/tensor.h"

#include <batchlift/batchlift.h>
#include <check.h>

#undef fail /* Check's old name for ck_abort_msg */

void add_test(const char *file, const TTest *const *test, int rounds);

/* TEST(name) { ... } defines and registers a test. TEST_ROUNDS runs it with `_i` from 0. */
#define TEST(name) TEST_ROUNDS(name, 1)
#define TEST_ROUNDS(name, rounds)                                                                  \
    static void name##_body(int _i);                                                               \
    START_TEST(name) {                                                                             \
        name##_body(_i);                                                                           \
    }                                                                                              \
    END_TEST                                                                                       \
    __attribute__((constructor)) static void name##_add(void) {                                    \
        add_test(__FILE__, &name, rounds);                                                         \
    }                                                                                              \
    static void name##_body(int _i __attribute__((unused)))

/* FUNCTION(f) { return bl_add(ARG(0), ARG(1)); } defines a callback, and FN(f) is its value. */
#define FUNCTION(name)                                                                             \
    static bl_value name(bl_value args __attribute__((unused)),                                    \
                         void *context __attribute__((unused)))
#define ARG(index) bl_at(args, index)
#define FN(name) bl_fn(name, NULL)

/* A tensor from JSON text, such as f32("[[1, 2], [3, 4]]") or bools("[true, false]"). */
bl_value tensor_from_text(bl_value dtype, const char *text);
#define f32(text) tensor_from_text(BL_FLOAT32, text)
#define f64(text) tensor_from_text(BL_FLOAT64, text)
#define i64(text) tensor_from_text(BL_INT64, text)
#define bools(text) tensor_from_text(BL_BOOL, text)

/* Normal draws in float64: RANDOM(2, 3). */
#define RANDOM(...) bl_randn(BL_TUPLE(__VA_ARGS__), BL_FLOAT64)

/* `f` on each example of `args`, stacked along dim 0. `in_dims` is as for vmap. */
bl_value loop(bl_value f, bl_value in_dims, bl_value args);

/* The derivative of `f` at the tuple `args` along the tuple `tangents`, by central differences. */
bl_value finite_difference(bl_value f, bl_value args, bl_value tangents);

/* NULL if two trees agree in structure, shapes, dtypes and, within `tolerance` (absolute plus
 * relative), values. Otherwise, how they differ. */
const char *difference(bl_value actual, bl_value expected, double tolerance);

#define assert_close_within(actual, expected, tolerance)                                           \
    do {                                                                                           \
        const char *difference_ = difference(actual, expected, tolerance);                         \
        ck_assert_msg(!difference_, "%.1500s", difference_);                                       \
    } while (0)
#define assert_close(actual, expected) assert_close_within(actual, expected, 1e-4)

#define assert_ok(value)                                                                           \
    do {                                                                                           \
        bl_value value_ = (value);                                                                 \
        ck_assert_msg(!bl_failed(value_), "%.1500s", bl_message(value_));                          \
    } while (0)

/* Evaluates `expression` in a scope, which must end in an error whose text contains `text`. */
#define assert_fails(expression, text)                                                             \
    do {                                                                                           \
        bl_scope scope_ = bl_enter();                                                              \
        bl_value value_ = bl_leave(scope_, expression);                                            \
        ck_assert_msg(bl_failed(value_) && strstr(bl_message(value_), text),                       \
                      "expected an error with \"%s\", got %.1500s", text, describe(value_));       \
    } while (0)

#define assert_matches_loop(f, dims, args)                                                         \
    do {                                                                                           \
        bl_value f_ = (f), dims_ = (dims), args_ = (args);                                         \
        assert_close(bl_apply(bl_vmap(f_, .in_dims = dims_), args_), loop(f_, dims_, args_));      \
    } while (0)

#endif
