/* clipped_grad and grad_norms, against the loop. */
#include "tests/support/programs.h"
#include "value/tree.h"
#include "workloads.h"

#include <math.h>
#include <string.h>

/* (sum, norms), one example at a time. */
static bl_value by_loop(bl_value loss, double max_norm, bl_value args) {
    bl_value in_dims = item_count(args) == 2 ? BL_TUPLE(BL_NONE, 0) : BL_TUPLE(BL_NONE, 0, 0);
    bl_value leaves = bl_tree_leaves(loop(bl_grad(loss), in_dims, args)), squares = bl_int(0);
    TRY(leaves);
    bl_value sums[8];
    for (size_t i = 0; i < bl_len(leaves); i++) {
        bl_value rows = bl_flatten(bl_unsqueeze(bl_at(leaves, i), -1), 1);
        squares = bl_add(bl_sum(bl_square(bl_abs(rows)), 1), squares);
    }
    bl_value norms = bl_sqrt(squares);
    bl_value weights = bl_clamp_max(bl_mul(bl_reciprocal(norms), max_norm), 1);
    for (size_t i = 0; i < bl_len(leaves); i++)
        sums[i] = bl_sum(bl_mul(bl_movedim(bl_at(leaves, i), 0, -1), weights), -1);
    return BL_TUPLE(tree_unflatten(bl_at(args, 0), bl_tuple(bl_len(leaves), sums)), norms);
}

/* Clips about half of the examples. */
static void assert_matches(bl_value loss, bl_value args) {
    bl_value norms = bl_at(by_loop(loss, 1, args), 1);
    double tolerance = dtype_size(norms) == sizeof(float) ? 1e-3 : 1e-9;
    double max_norm = bl_as_float(bl_median(norms)) + 1e-3;
    bl_value expected = by_loop(loss, max_norm, args), f = bl_clipped_grad(loss, max_norm);
    for (int call = 0; call < 2; call++)
        assert_close_within(bl_apply(f, args), expected, tolerance);
    assert_close_within(bl_apply(bl_clipped_grad(loss, max_norm, .chunk_size = 2), args), expected,
                        tolerance);
    assert_close_within(bl_apply(bl_grad_norms(loss), args), norms, tolerance);
}

/* Whether the plan has these words about the first parameter. */
static bool first_is(const char *words, bl_value loss, bl_value args) {
    bl_value plan = bl_plan_of(bl_grad_norms(loss), args);
    assert_ok(plan);
    const char *way = strstr(bl_as_string(plan), "]: ");
    return way && strncmp(way + 3, words, strlen(words)) == 0;
}

enum { WIDE = 24, USES = 18 };

/* Ways to use a square `w` on `x`, [T, WIDE], giving the same shape. */
static bl_value use(unsigned way, bl_value w, bl_value x) {
    bl_value row = bl_select(x, 0, 0), rows = bl_argmax(bl_narrow(x, 1, 0, 2), 1);
    bl_value stacked = bl_unsqueeze(x, 1), kernel = bl_view(w, BL_TUPLE(WIDE, WIDE / 4, 2, 2));
    bl_value images = bl_view(bl_contiguous(x), BL_TUPLE(-1, WIDE / 4, 2, 2));
    switch (way) {
    case 0:
        return bl_linear(x, w);
    case 1:
        return bl_matmul(x, w);
    case 2:
        return bl_add(x, bl_mv(w, row));
    case 3:
        return bl_mul(x, bl_mv(bl_t(w), row));
    case 4:
        return bl_einsum("oi,ti->to", BL_TUPLE(w, x));
    case 5:
        return bl_linear(x, bl_neg(bl_div(bl_mul(w, 3), 2)));
    case 6:
        return bl_squeeze(bl_bmm(stacked, bl_expand(w, BL_TUPLE(bl_size(x, 0), -1, -1))), 1);
    case 7:
        return bl_add(x, bl_embedding(w, rows));
    case 8:
        return bl_mul(x, bl_embedding(w, rows, 1));
    case 9:
        return bl_add(x, bl_index(w, BL_TUPLE(bl_sub(rows, 1))));
    case 10:
        return bl_mul(x, bl_index_select(w, 0, rows));
    case 11:
        return bl_flatten(bl_conv2d(images, kernel), 1);
    case 12:
        return bl_flatten(bl_conv_transpose2d(bl_unsqueeze(bl_unsqueeze(x, 2), 2), kernel), 1);
    case 13:
        return bl_t(bl_mm(w, bl_t(x)));
    /* From here on, the gradient has no factors. */
    case 14:
        return bl_linear(x, bl_tanh(w));
    case 15:
        return bl_add(x, bl_embedding(w, rows, -1, true));
    case 16:
        return bl_add(x, bl_embedding(bl_t(w), rows));
    default:
        return bl_linear(x, bl_reshape(bl_transpose(kernel, 1, 2), BL_TUPLE(WIDE, WIDE)));
    }
}

FUNCTION(one_use) {
    return bl_sum(bl_sin(use(*(unsigned *)context, ARG(0), ARG(1))));
}

TEST_ROUNDS(each_use_of_a_weight, USES) {
    bl_value loss = bl_fn(one_use, &(unsigned){(unsigned)_i}), w = RANDOM(WIDE, WIDE);
    static const int positions[] = {1, 3, 40};
    for (size_t i = 0; i < COUNT_OF(positions); i++)
        assert_matches(loss, BL_TUPLE(w, RANDOM(5, positions[i], WIDE)));
    ck_assert(first_is(_i < 14 ? "factors" : "formed", loss, BL_TUPLE(w, RANDOM(1, 3, WIDE))));
}

static bl_value to_float32(bl_value leaf, void *unused) {
    (void)unused;
    return cast(leaf, BL_FLOAT32);
}

FUNCTION(tied_layers) {
    uint64_t state = *(uint64_t *)context;
    bl_value h = ARG(1);
    for (int i = 0; i < 5; i++) {
        bl_value w = bl_get(ARG(0), random_below(&state, 2) ? "u" : "v");
        h = bl_tanh(bl_add(use(random_below(&state, 15), w, h), bl_get(ARG(0), "bias")));
    }
    return bl_sum(bl_mul(h, ARG(2)));
}

TEST_ROUNDS(random_programs_that_reuse_their_weights, 30) {
    bl_value params =
        BL_DICT("u", bl_mul(RANDOM(WIDE, WIDE), 0.2), "v", bl_mul(RANDOM(WIDE, WIDE), 0.2), "bias",
                RANDOM(WIDE), "unused", RANDOM(2), "empty", RANDOM(0, 2));
    int positions = _i % 5 == 4 ? 12 : 1 + _i % 2;
    bl_value loss = bl_fn(tied_layers, &(uint64_t){(uint64_t)_i});
    bl_value args = BL_TUPLE(params, RANDOM(4, positions, WIDE), RANDOM(4, WIDE));
    assert_matches(loss, _i % 3 ? args : tree_map(args, to_float32, NULL));
    assert_matches(random_loss((uint64_t)_i), BL_TUPLE(RANDOM(3, 3), RANDOM(4, 2, 3)));
}

FUNCTION(convolved) {
    int round = *(int *)context;
    int transposed = round & 1;
    bl_value y = bl_convolution(bl_sin(bl_add(ARG(1), bl_at(ARG(0), 2))), bl_at(ARG(0), 0),
                                bl_at(ARG(0), 1), 2, 1, 1 + (round >> 1 & 1), bl_bool(transposed),
                                transposed, round < 12 ? 1 : 2);
    return bl_sum(bl_sin(y));
}

TEST_ROUNDS(convolutions_of_every_geometry, 14) {
    int spatial = _i < 12 ? 1 + _i / 4 : 2;
    dims weight = {2, {32, _i < 12 ? 32 : 16}}, images = {3, {3, spatial == 1 ? 2 : 1, 32}};
    for (int i = 0; i < spatial; i++) {
        dims_append(&weight, 3 - i % 2);
        dims_append(&images, _i & 1 ? 2 : 3 + (i == 0));
    }
    bl_value params =
        BL_TUPLE(bl_mul(bl_randn(dims_value(&weight), BL_FLOAT64), 0.1), RANDOM(32), RANDOM(1));
    bl_value args = BL_TUPLE(params, bl_randn(dims_value(&images), BL_FLOAT64));
    assert_matches(bl_fn(convolved, &_i), args);
    ck_assert(first_is(_i < 12 ? "factors" : "formed", bl_fn(convolved, &_i), args));
}

/* The gradient is the outer product of ones with the difference of the two rows. */
FUNCTION(difference_of_rows) {
    bl_value y = bl_linear(ARG(1), ARG(0));
    return bl_sum(bl_sub(bl_select(y, 0, 0), bl_select(y, 0, 1)));
}

TEST_ROUNDS(cancellation_does_not_shrink_a_norm, 2) {
    bl_value dtype = _i ? BL_FLOAT64 : BL_FLOAT32;
    bl_value large = bl_mul(RANDOM(50, 1, 64), _i ? 1e9 : 1e4);
    bl_value xs = cast(bl_add(large, RANDOM(50, 2, 64)), dtype),
             args = BL_TUPLE(bl_ones(BL_TUPLE(64, 64), dtype), xs);
    ck_assert(first_is("factors", FN(difference_of_rows), args));
    bl_value truth = bl_mul(bl_linalg_vector_norm(bl_diff(xs, 1, 1), 2, BL_TUPLE(1, 2)), 8);
    bl_value ratios = bl_div(bl_apply(bl_grad_norms(FN(difference_of_rows)), args), truth);
    ck_assert_double_ge(bl_as_float(bl_min(ratios)), 1 - 1e-6);
    if (_i == 0)
        ck_assert_double_le(bl_as_float(bl_max(ratios)), 1 + 1e-4);
}

TEST_ROUNDS(examples_that_are_not_finite_add_nothing, 15) {
    bl_value loss = bl_fn(one_use, &(unsigned){(unsigned)_i}), w = RANDOM(WIDE, WIDE);
    bl_value good = RANDOM(3, 1 + _i % 2, WIDE), bad = bl_narrow(good, 0, 0, 1);
    if (_i % 4 < 2) { /* which compile's own kernels take */
        w = cast(bl_mul(w, 0.2), BL_FLOAT32);
        good = cast(good, w);
        bad = cast(bad, w);
    }
    bl_value xs = bl_cat(BL_TUPLE(bl_mul(bad, NAN), good, bl_div(bad, 0)));
    bl_value expected = by_loop(loss, 1, BL_TUPLE(w, good));
    bl_value ways[] = {bl_clipped_grad(loss, 1), bl_clipped_grad(loss, 1, .chunk_size = 2),
                       bl_compile(bl_clipped_grad(loss, 1))};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        bl_value result = BL_CALL(ways[i], w, xs);
        assert_close(bl_at(result, 0), bl_at(expected, 0));
        assert_close(bl_isfinite(bl_at(result, 1)),
                     bl_isfinite(bl_at(by_loop(loss, 1, BL_TUPLE(w, xs)), 1)));
        assert_close(bl_narrow(bl_at(result, 1), 0, 1, 3), bl_at(expected, 1));
    }
}

FUNCTION(counted) {
    ++*(int *)context;
    return bl_sum(bl_sin(bl_linear(ARG(1), ARG(0))));
}

TEST(one_recording_serves_every_batch_size) {
    int calls = 0, unused = 0;
    bl_value f = bl_clipped_grad(bl_fn(counted, &calls), 2), w = RANDOM(6, 5);
    assert_close(BL_CALL(f, w, RANDOM(0, 5)), BL_TUPLE(bl_zeros_like(w), RANDOM(0)));
    for (int size = 1; size < 9; size++) {
        bl_value args = BL_TUPLE(w, RANDOM(1 + size * 5 % 7, 5));
        assert_close(bl_apply(f, args), by_loop(bl_fn(counted, &unused), 2, args));
        assert_ok(bl_mul_(w, 1.1));
    }
    ck_assert_int_eq(calls, 1);
    for (int length = 1; length < 70; length++) /* more kinds of example than are kept */
        assert_ok(BL_CALL(f, w, RANDOM(1, length, 5)));
    ck_assert_int_eq(calls, 70);
}

FUNCTION(scaled_by_a_double) {
    return bl_mul(bl_sum(bl_sin(bl_linear(ARG(1), ARG(0)))), *(double *)context);
}

TEST(recording_on_each_call_follows_the_host) {
    double scale = 1;
    bl_value loss = bl_fn(scaled_by_a_double, &scale), args = BL_TUPLE(RANDOM(6, 5), RANDOM(70, 5));
    bl_value f = bl_clipped_grad(loss, 3, .chunk_size = 2, .record_each_call = true);
    for (int call = 0; call < 3; call++) {
        assert_close(bl_apply(f, args), by_loop(loss, 3, args));
        scale /= -2;
    }
}

FUNCTION(scaled_by_host_value) {
    return bl_mul(bl_sum(bl_sin(bl_linear(ARG(1), ARG(0)))), bl_as_float(*(bl_value *)context));
}

FUNCTION(scaled_by_raw_memory) {
    const double *scale = bl_data_ptr(bl_clone(*(bl_value *)context));
    return bl_mul(bl_sum(bl_sin(bl_linear(ARG(1), ARG(0)))), *scale);
}

FUNCTION(scaled_by_tensor) {
    return bl_mul(bl_sum(bl_sin(bl_linear(ARG(1), ARG(0)))), *(bl_value *)context);
}

TEST_ROUNDS(captured_tensors_may_change, 3) {
    bl_callback losses[] = {scaled_by_host_value, scaled_by_raw_memory, scaled_by_tensor};
    bl_value scale = f64("2"), loss = bl_fn(losses[_i], &scale),
             f = bl_clipped_grad(loss, 3, .chunk_size = 2);
    bl_value args = BL_TUPLE(RANDOM(6, 5), RANDOM(5, 5));
    for (int call = 0; call < 3; call++) {
        assert_close(bl_apply(f, args), by_loop(loss, 3, args));
        assert_ok(bl_mul_(scale, 0.5));
    }
}

FUNCTION(branching) {
    bl_value y = bl_linear(ARG(1), ARG(0));
    return bl_sum(bl_cond(bl_gt(bl_sum(ARG(1)), 0), bl_op("sin"), bl_op("tanh"), BL_TUPLE(y)));
}

static void count_warning(const char *message, void *count) {
    *(int *)count += strstr(message, "forms every example's gradient") != NULL;
}

FUNCTION(scaled_by_reading) {
    return bl_mul(bl_sum(bl_linear(ARG(1), ARG(0))), bl_item(bl_sum(ARG(1))));
}

TEST(a_loss_that_branches_on_its_example_warns_once_its_paths_are_too_many) {
    int warnings = 0;
    bl_set_warning_handler(count_warning, &warnings);
    bl_set_fallback(BL_FALLBACK_WARN);
    bl_value f = bl_clipped_grad(FN(branching), 1), w = RANDOM(6, 2);
    bl_value batches[] = {f64("[[1, 2]]"), f64("[[-1, -2]]"), f64("[[1, 2], [-3, 1]]")};
    for (size_t i = 0; i < COUNT_OF(batches); i++)
        assert_close(BL_CALL(f, w, batches[i]), by_loop(FN(branching), 1, BL_TUPLE(w, batches[i])));
    ck_assert_int_eq(warnings, 0);
    bl_value args = BL_TUPLE(w, RANDOM(20, 2));
    f = bl_clipped_grad(FN(scaled_by_reading), 1);
    for (int i = 0; i < 2; i++)
        assert_close(bl_apply(f, args), by_loop(FN(scaled_by_reading), 1, args));
    bl_set_warning_handler(NULL, NULL);
    ck_assert_int_eq(warnings, 1);
}

/* Of (w, xs, scale). */
FUNCTION(step_with_a_closure) {
    bl_value scale = bl_exp(ARG(2));
    return BL_CALL(bl_clipped_grad(bl_fn(scaled_by_tensor, &scale), 3), ARG(0), ARG(1));
}

static bl_value run_size_of_sum(bl_value f, bl_value args) {
    return bl_sum(bl_square(bl_at(bl_apply(f, args), 0)));
}

TEST(inside_other_transforms) {
    bl_value w = RANDOM(6, 5), xs = RANDOM(4, 5), step = bl_compile(FN(step_with_a_closure));
    for (int call = 0; call < 3; call++) {
        bl_value args = BL_TUPLE(w, xs, bl_select(RANDOM(1), 0, 0));
        assert_close(bl_apply(step, args), step_with_a_closure(args, NULL));
    }
    bl_value f = bl_clipped_grad(bl_fn(counted, &(int){0}), 3),
             size = function_with_state(run_size_of_sum, f);
    assert_matches_loop(f, BL_TUPLE(0, BL_NONE), BL_TUPLE(RANDOM(3, 6, 5), xs));
    bl_value tangent = RANDOM(6, 5);
    assert_close(bl_sum(bl_mul(BL_CALL(bl_grad(size), w, xs), tangent)),
                 finite_difference(size, BL_TUPLE(w, xs), BL_TUPLE(tangent, bl_zeros_like(xs))));
    ck_assert_ptr_null(strstr(bl_as_string(bl_plan_of(bl_compile(f), BL_TUPLE(w, xs))), "eagerly"));
    bl_value expected = BL_CALL(f, w, xs), tracked = BL_CALL(f, bl_requires_grad_(w), xs);
    assert_close(tracked, expected);
    ck_assert(!shim_requires_grad(tensor_of(bl_at(tracked, 0))));
}

FUNCTION(with_dropout) {
    return bl_sum(bl_linear(bl_dropout(ARG(1), 0.5, true), ARG(0)));
}

TEST(random_losses_follow_the_seed) {
    bl_value args = BL_TUPLE(RANDOM(8, 64), bl_ones(BL_TUPLE(9, 64), BL_FLOAT64));
    bl_value f = bl_clipped_grad(FN(with_dropout), 1, .randomness = BL_RANDOMNESS_DIFFERENT);
    bl_seed(1);
    bl_value first = bl_apply(f, args);
    ck_assert_ptr_nonnull(difference(bl_apply(f, args), first, 1e-4));
    bl_seed(1);
    assert_close(bl_apply(f, args), first);
    ck_assert_double_gt(bl_as_float(bl_std(bl_at(first, 1))), 0.1);
    bl_value same =
        bl_grad_norms(FN(with_dropout), .chunk_size = 2, .randomness = BL_RANDOMNESS_SAME);
    ck_assert_double_lt(bl_as_float(bl_std(bl_apply(same, args))), 1e-9);
    assert_fails(bl_apply(bl_grad_norms(FN(with_dropout)), args), "randomness");
}

FUNCTION(magnitude) {
    return bl_sum(bl_abs(bl_linear(ARG(1), ARG(0))));
}

TEST(half_precision_and_complex_parameters) {
    bl_value w = RANDOM(8, 8), xs = RANDOM(3, 8), f = bl_clipped_grad(FN(magnitude), 1);
    assert_matches(FN(magnitude), BL_TUPLE(bl_complex(w, bl_t(w)), bl_complex(xs, bl_sin(xs))));
    /* The squares of these overflow in float16. */
    bl_value ones = bl_ones(BL_TUPLE(4, 4), BL_FLOAT16);
    assert_close(BL_CALL(f, ones, bl_mul(ones, 1000)),
                 BL_TUPLE(ones, f32("[4000, 4000, 4000, 4000]")));
}

TEST(a_sum_may_stay_in_float32) {
    bl_value w = bl_ones(BL_TUPLE(1, 1), BL_BFLOAT16), xs = bl_expand(w, BL_TUPLE(1029, 1));
    bl_value f = bl_clipped_grad(FN(magnitude), 1, .float32_sum = true);
    assert_close(bl_at(BL_CALL(f, w, xs), 0), f32("[[1029]]"));
}

TEST_ROUNDS(an_outlier_is_clipped_like_any_other, 2) {
    bl_value w = bl_ones(BL_TUPLE(4, 4), _i ? BL_COMPLEX64 : BL_FLOAT32);
    bl_value xs = bl_mul(bl_narrow(w, 0, 0, 2), f32("[[1e30], [1]]"));
    bl_value result = BL_CALL(bl_clipped_grad(FN(magnitude), 2), w, xs);
    assert_close(bl_at(result, 0), w);
    assert_close(bl_div(bl_at(result, 1), f32("[1e30, 1]")), f32("[4, 4]"));
}

FUNCTION(of_a_label) {
    return bl_sum(bl_mul(bl_linear(ARG(1), ARG(0)), bl_one_hot(ARG(2), 3)));
}

FUNCTION(classified) {
    return bl_cross_entropy_loss(bl_linear(ARG(1), ARG(0)), ARG(2));
}

TEST(a_replay_checks_its_labels) {
    bl_value w = RANDOM(3, 2), xs = RANDOM(2, 2), gradient = bl_grad(FN(classified));
    bl_value ways[] = {bl_clipped_grad(FN(classified), 1),
                       bl_compile(bl_vmap(gradient, .in_dims = BL_TUPLE(BL_NONE, 0, 0)))};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        assert_ok(BL_CALL(ways[i], w, xs, i64("[0, 2]")));
        assert_fails(BL_CALL(ways[i], w, xs, i64("[0, 3]")), "out of bounds");
    }
}

TEST(misuse_is_named) {
    bl_value f = bl_clipped_grad(FN(magnitude), 1), w = RANDOM(3, 2), xs = RANDOM(2, 2);
    assert_fails(bl_clipped_grad(FN(magnitude), 0), "max_norm must be positive");
    assert_fails(bl_clipped_grad(FN(magnitude), NAN), "max_norm must be positive");
    assert_fails(bl_grad_norms(w), "takes a function");
    assert_fails(bl_grad_norms(FN(magnitude), .chunk_size = -1), "chunk_size");
    assert_fails(BL_CALL(f, w), "the parameters and then a batch");
    assert_fails(BL_CALL(f, w, 3), "args[1] is 3");
    assert_fails(BL_CALL(f, w, xs, RANDOM(3)), "the batch sizes differ");
    assert_fails(BL_CALL(f, i64("[1]"), xs), "only floating and complex tensors");
    assert_fails(BL_CALL(f, BL_EMPTY, xs), "hold no tensor");
    assert_fails(BL_CALL(f, w, RANDOM(2, 5)), "linear");
    assert_fails(BL_CALL(bl_grad_norms(bl_op("linear")), w, xs), "must return a scalar");
    assert_matches(FN(of_a_label), BL_TUPLE(w, xs, i64("[2, 0]")));
    assert_fails(BL_CALL(bl_grad_norms(FN(of_a_label)), w, xs, i64("[0, 5]")), "one_hot");
}

TEST_ROUNDS(the_benchmark_models_have_recipes, WORKLOAD_COUNT) {
    bl_value plan = bl_plan_of(bl_grad_norms(FN(workloads[_i].loss)), workloads[_i].draw(1));
    assert_ok(plan);
    ck_assert_ptr_nonnull(strstr(bl_as_string(plan), "from products at 1 position"));
}

FUNCTION(weighted_elements) {
    return bl_sum(bl_mul(ARG(0), ARG(1)));
}

TEST_ROUNDS(statistics_of_each_use_of_a_weight, USES) {
    bl_value loss = bl_fn(one_use, &(unsigned){(unsigned)_i}), w = RANDOM(WIDE, WIDE);
    bl_value xs = RANDOM(5, 1 + _i % 3, WIDE), directions = RANDOM(2, WIDE, WIDE);
    bl_value each = loop(bl_grad(loss), BL_TUPLE(BL_NONE, 0), BL_TUPLE(w, xs));
    bl_value rows = bl_flatten(each, 1);
    assert_close(BL_CALL(bl_grad_gram(loss, .chunk_size = 3), w, xs), bl_mm(rows, bl_t(rows)));
    assert_close(BL_CALL(bl_grad_squares(loss), w, xs), bl_sum(bl_square(each), 0));
    assert_close(BL_CALL(bl_grad_dots(loss), w, directions, xs),
                 bl_mm(rows, bl_t(bl_flatten(directions, 1))));
    assert_close(BL_CALL(bl_grad_projections(loss, 3, _i), w, xs),
                 BL_CALL(bl_grad_projections(FN(weighted_elements), 3, _i), w, each));
}

TEST(options_from_the_first_release_leave_the_later_ones_out) {
    bl_clip_options options;
    memset(&options, 0xff, sizeof options);
    options.size = offsetof(bl_clip_options, in_dims);
    options.chunk_size = 0, options.randomness = BL_RANDOMNESS_ERROR, options.axis_name = NULL;
    options.float32_sum = options.record_each_call = false;
    assert_close(BL_CALL(bl_grad_norms_with(bl_op("dot"), &options), f64("[0]"), f64("[[-2]]")),
                 f64("[2]"));
}

TEST(max_norm_is_a_number_or_a_value) {
    bl_value args = BL_TUPLE(f64("[0]"), f64("[[5]]")), bound = f64("3");
    bl_value clipped = bl_clipped_grad(bl_op("dot"), bound);
    assert_close(bl_at(bl_apply(clipped, args), 0), f64("[3]"));
    bl_fill_(bound, 2);
    assert_close(bl_at(bl_apply(clipped, args), 0), f64("[2]"));
    assert_close(bl_at(bl_apply(bl_clipped_grad(bl_op("dot"), 1.0L), args), 0), f64("[1]"));
    assert_fails(bl_grad_dots(bl_op("dot"), .two_batches = true), "grad_gram does");
}
