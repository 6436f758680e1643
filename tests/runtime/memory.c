/* Each feature when memory runs out, and its use of memory over many calls. */
#include "tests/coverage/support.h"
#include "tests/fuzz/fuzz.h"

#include "coverage/command/files.h"
#include "dispatch/probe.h"

#include <malloc.h>

/* Unless they say otherwise, these are functions of (w, xs): float64[3, 3] and float64[2, 3]. */
FUNCTION(loss) {
    return bl_sum(bl_sin(bl_matmul(ARG(1), ARG(0))));
}

static bl_value per_example(bl_value f) {
    return bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0), .axis_name = "i");
}

FUNCTION(values) {
    bl_value tree = BL_DICT("a key that is too long to be stored in place", args, "b",
                            BL_TUPLE(1.5, 2, 3, 4, 5, "six", bl_complex_number(1, 2)));
    bl_value doubled = bl_tree_map(bl_op("add"), BL_TUPLE(args, args));
    return BL_TUPLE(bl_repr(tree), bl_tree_leaves(tree), bl_len(tree), bl_key_at(tree, 0), doubled,
                    bl_stack_trees(BL_TUPLE(args, doubled)), bl_same(args, doubled));
}

FUNCTION(tensors) {
    double elements[6] = {0};
    bl_read(ARG(1), BL_FLOAT64, elements, 6);
    bl_value copy = bl_tensor(BL_FLOAT64, BL_TUPLE(3, 2), elements);
    return BL_TUPLE(bl_apply_keywords(bl_op("sum"), BL_TUPLE(copy), BL_DICT("dim", 1)),
                    bl_shape(copy), bl_device_of(copy), bl_as_float(bl_sum(copy)));
}

FUNCTION(files) {
    bl_save_safetensors(context, BL_DICT("both", args, "__metadata__", BL_DICT("k", "v")));
    return BL_TUPLE(bl_load_safetensors(context), bl_load_safetensors_metadata(context),
                    bl_load_safetensors_like(context, BL_DICT("both", args)));
}

FUNCTION(export_bytes) {
    char *bytes = NULL;
    size_t size = 0;
    TRY(bl_export_onnx(context, per_example(bl_grad(FN(loss))), args));
    TRY(file_read(context, &bytes, &size));
    return bl_tensor(BL_UINT8, BL_TUPLE(size), bytes);
}

FUNCTION(elementwise) {
    return BL_TUPLE(bl_cbrt(ARG(0)), bl_reduce_precision(ARG(0), 5, 10),
                    bl_count_leading_zeros(bl_argmax(ARG(0))));
}

FUNCTION(write_through_view) {
    bl_value z = bl_zeros(3, BL_FLOAT64);
    bl_add_(bl_narrow(z, 0, 1, 2), bl_narrow(ARG(1), 0, 0, 2));
    return bl_sum(bl_mul(bl_t_(bl_mul(z, ARG(0))), z));
}

FUNCTION(index_and_sort) {
    bl_value order = bl_argsort(ARG(1));
    return bl_cat(BL_TUPLE(bl_index(ARG(0), BL_TUPLE(order)), bl_embedding(ARG(0), order)));
}

FUNCTION(layers) {
    bl_value h = bl_conv1d(bl_view(ARG(1), BL_TUPLE(1, 3)), bl_view(ARG(0), BL_TUPLE(3, 1, 3)));
    return bl_cross_entropy_loss(bl_layer_norm(bl_flatten(h), 3), bl_argmax(ARG(1)));
}

FUNCTION(needs_the_loop) {
    return bl_masked_select(ARG(1), bl_eq(ARG(1), ARG(1)));
}

FUNCTION(draw) {
    bl_seed(1);
    return bl_apply(bl_vmap(bl_op("dropout"), .in_dims = BL_TUPLE(0, BL_NONE, BL_NONE),
                            .randomness = BL_RANDOMNESS_DIFFERENT),
                    BL_TUPLE(ARG(1), 0.5, bl_bool(true)));
}

FUNCTION(pull_back) {
    bl_value both = bl_apply(bl_vjp(FN(loss)), args);
    return BL_CALL(bl_at(both, 1), bl_at(both, 0));
}

/* `context` points to a transform that takes (args, tangent). */
FUNCTION(along_w) {
    bl_value (*const *transform)(bl_value, const bl_grad_options *) = context;
    return BL_CALL((*transform)(FN(loss), NULL), args, ARG(0));
}

FUNCTION(captures_w) {
    return BL_CALL(FN(loss), *(bl_value *)context, bl_stop_gradient(ARG(0)));
}

FUNCTION(substitute_w) {
    bl_value w = ARG(0);
    return BL_CALL(bl_grad(bl_substitute(bl_fn(captures_w, &w), w)), bl_neg(w), ARG(1));
}

FUNCTION(sine_vjp) {
    return BL_TUPLE(bl_mul(bl_cos(bl_at(ARG(0), 0)), ARG(2)));
}

FUNCTION(sine_rule) {
    return bl_sin(bl_at(ARG(0), 0));
}

FUNCTION(custom_loss) {
    bl_value sine = bl_custom(bl_op("sin"), .vjp = FN(sine_vjp), .vmap = FN(sine_rule));
    return bl_sum(BL_CALL(sine, bl_mul(ARG(0), ARG(1))));
}

FUNCTION(registered_rule) {
    bl_value registered = bl_register_batching_rule("sin", FN(sine_rule));
    bl_value result = BL_CALL(bl_vmap(bl_op("sin")), ARG(1));
    size_t left = memory_fail_at(0);
    bl_register_batching_rule("sin", BL_NONE);
    memory_fail_at(left);
    return BL_TUPLE(registered, result);
}

FUNCTION(reported_calls) {
    bl_value both = BL_CALL(bl_report(bl_vmap(bl_op("sin"))), ARG(1));
    return BL_TUPLE(bl_at(both, 0), bl_get(bl_at(bl_at(both, 1), 0), "calls"));
}

FUNCTION(check) {
    return bl_check(bl_op("sin"), BL_TUPLE(bl_select(ARG(1), 1, 0)));
}

FUNCTION(collectives) {
    bl_value mean = bl_axis_mean(ARG(1), "i");
    return BL_TUPLE(bl_all_gather(mean, "i"), bl_axis_index("i"),
                    bl_axis_permute(ARG(1), "i", BL_TUPLE(BL_TUPLE(0, 1))));
}

FUNCTION(branch) {
    bl_value first = bl_eq(bl_axis_index("i"), 0);
    return bl_sum(bl_cond(first, bl_op("mul"), bl_op("sub"), args));
}

FUNCTION(is_positive) {
    return bl_gt(ARG(0), 0);
}

FUNCTION(count_down) {
    return bl_sub(ARG(0), 1);
}

FUNCTION(accumulate) {
    return BL_TUPLE(bl_add(ARG(0), ARG(1)), ARG(0));
}

FUNCTION(loops) {
    return BL_TUPLE(bl_while_loop(FN(is_positive), FN(count_down), bl_axis_index("i")),
                    bl_scan(FN(accumulate), ARG(1), bl_narrow(ARG(0), 0, 0, 2)));
}

FUNCTION(squares_by_group) {
    return BL_CALL(bl_grad_squares(FN(loss), .by_group = true), ARG(0), bl_arange(2), ARG(1));
}

/* The second call replays what the first recorded. */
static bl_value call_twice(bl_value f, bl_value args) {
    return BL_TUPLE(bl_apply(f, args), bl_apply(f, args));
}

static bl_value twice(bl_value f) {
    return function_with_state(call_twice, f);
}

enum { FEATURES = 32 };

/* Only the one that is asked for is made, since making it may fail. */
static bl_value feature(int number, const char *path) {
    static bl_value (*forward[])(bl_value, const bl_grad_options *) = {bl_jvp_with, bl_hvp_with};
    int next = 0;
#define FEATURE(f)                                                                                 \
    if (number == next++)                                                                          \
    return (f)
    FEATURE(FN(values));
    FEATURE(FN(tensors));
    FEATURE(bl_fn(files, (void *)path));
    FEATURE(per_example(bl_grad_and_value(FN(loss))));
    FEATURE(per_example(bl_grad(FN(write_through_view))));
    FEATURE(per_example(FN(index_and_sort)));
    FEATURE(per_example(bl_grad(FN(layers))));
    FEATURE(bl_vmap(FN(needs_the_loop), .in_dims = BL_TUPLE(BL_NONE, 0), .chunk_size = 1,
                    .fallback = BL_FALLBACK_ALLOW));
    FEATURE(FN(draw));
    FEATURE(FN(pull_back));
    FEATURE(bl_fn(along_w, (void *)&forward[0]));
    FEATURE(bl_fn(along_w, (void *)&forward[1]));
    FEATURE(bl_jacrev(bl_op("linear"), .chunk_size = 4));
    FEATURE(bl_hessian(FN(loss)));
    FEATURE(FN(substitute_w));
    FEATURE(per_example(bl_grad(FN(custom_loss))));
    FEATURE(per_example(bl_jacfwd(FN(custom_loss), .argnums = bl_int(1))));
    FEATURE(FN(registered_rule));
    FEATURE(FN(reported_calls));
    FEATURE(FN(check));
    FEATURE(per_example(FN(collectives)));
    FEATURE(per_example(bl_grad(FN(branch))));
    FEATURE(per_example(FN(loops)));
    FEATURE(twice(bl_compile(per_example(bl_grad(FN(loss))))));
    FEATURE(twice(bl_clipped_grad(FN(loss), 0.5)));
    FEATURE(bl_grad_norms(FN(layers), .chunk_size = 1));
    FEATURE(bl_grad_gram(bl_op("linear"), .chunk_size = 1));
    FEATURE(bl_grad_projections(FN(loss), 4, 0));
    FEATURE(FN(squares_by_group));
    FEATURE(twice(bl_compile(per_example(bl_grad(FN(layers))))));
    FEATURE(bl_fn(export_bytes, (void *)path));
    FEATURE(FN(elementwise));
#undef FEATURE
    ck_abort_msg("there are only %d features", next);
    return BL_NONE;
}

/* Makes a feature's function and calls it, with the `nth` allocation failing. Returns how many
 * allocations were still to go. */
static size_t attempt(int number, bl_value args, bl_value expected, size_t nth) {
    probe_forget();
    size_t values_before = value_live_count();
    bl_scope outer = bl_enter();
    const char *path = temporary_path("file");
    bl_scope scope = bl_enter();
    memory_fail_at(nth);
    bl_value f = bl_keep(feature(number, path)), result = bl_apply(f, args);
    size_t left = memory_fail_at(0);
    result = bl_leave(scope, result);
    const char *wrong = difference(result, expected, 1e-9);
    ck_assert_msg(!wrong || (left == 0 && strstr(bl_message(result), "out of memory")),
                  "when allocation %zu fails: %.1000s", nth, wrong);
    /* The failure must not be remembered, in a plan or anywhere else. */
    wrong = bl_failed(f) ? NULL : difference(bl_apply(f, args), expected, 1e-9);
    ck_assert_msg(!wrong, "after allocation %zu failed: %.1000s", nth, wrong);
    bl_drop(f);
    bl_leave(outer, BL_NONE);
    probe_forget();
    ck_assert_msg(value_live_count() == values_before, "a leak when allocation %zu fails", nth);
    return left;
}

TEST_ROUNDS(a_failed_allocation_gives_an_error_or_the_right_result, FEATURES) {
    enum { QUICK_ATTEMPTS = 60 };
    bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3));
    bl_value expected = bl_apply(feature(_i, temporary_path("file")), args);
    assert_ok(expected);
    size_t allocations = SIZE_MAX - attempt(_i, args, expected, SIZE_MAX);
    size_t stride = fuzzing_at_length() ? 1 : allocations / QUICK_ATTEMPTS + 1;
    if (fuzzing_at_length())
        fprintf(stderr, "feature %d: %zu allocations\n", _i, allocations);
    for (size_t nth = stride; nth <= allocations; nth += stride)
        attempt(_i, args, expected, nth);
}

/* AddressSanitizer has a heap of its own, and its own search for leaks. */
#ifndef __SANITIZE_ADDRESS__
static size_t heap_bytes(void) {
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
#else
    struct mallinfo heap = mallinfo();
#endif
    return (size_t)heap.uordblks + (size_t)heap.hblkhd;
}

/* Of each 200 calls, one is a feature's. The rest are cheaper, and two in five of those fail. */
static void make_calls(size_t count, bl_value args) {
    bl_value w = bl_at(args, 0), xs = bl_at(args, 1), gradients = per_example(bl_grad(FN(loss)));
    bl_value compiled = bl_compile(gradients), too_short = bl_zeros(BL_TUPLE(2, 2), BL_FLOAT64);
    const struct {
        bl_value f, args;
        bool fails;
    } calls[] = {{compiled, args},
                 {bl_vmap(bl_op("sin")), BL_TUPLE(xs)},
                 {bl_grad(bl_op("sum")), BL_TUPLE(w)},
                 {gradients, BL_TUPLE(w, too_short), true},
                 {bl_grad(bl_op("sin")), BL_TUPLE(w), true}};
    for (size_t i = 0; i < count; i++) {
        bl_scope scope = bl_enter();
        size_t which = i % COUNT_OF(calls);
        bool whole = i % 200 == 0;
        bl_value result = whole ? bl_apply(feature(i / 200 % FEATURES, temporary_path("f")), args)
                                : bl_apply(calls[which].f, calls[which].args);
        if (bl_failed(result) != (!whole && calls[which].fails))
            ck_abort_msg("call %zu gave %.1000s", i, describe(result));
        bl_leave(scope, BL_NONE);
    }
}

TEST(memory_stays_flat_over_100000_calls) {
    enum { CALLS = 100000 };
    bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3));
    size_t heap[2];
    for (int round = 0; round < 2; round++) {
        bl_scope scope = bl_enter();
        make_calls(round ? CALLS : 2 * 200 * FEATURES, args);
        assert_ok(bl_leave(scope, BL_NONE));
        heap[round] = heap_bytes();
    }
    if (fuzzing_at_length())
        fprintf(stderr, "heap: %zu bytes, then %zu\n", heap[0], heap[1]);
    ck_assert_uint_lt(heap[1], heap[0] + CALLS); /* less than a byte a call */
}
#endif
