/* Plans against eager calls: each rule of the lowering, on each instruction set. */
#include "compile/lower.h"
#include "compile/plan.h"
#include "tests/support/programs.h"

#include <math.h>

#define DRAW(...) bl_randn(BL_TUPLE(__VA_ARGS__))

static bl_value redrawn(bl_value args, void *context) {
    (void)context;
    bl_value x = ARG(0);
    if (!is_tensor(x) || !is_floating(x))
        return x;
    return bl_copy_(bl_empty_like(x), bl_mul(x, bl_add(bl_mul(bl_rand_like(x), 0.2), 0.9)));
}

/* Records `f`, and compares a replay on other elements with `f` itself. Gives the plan's text. */
static bl_value check_within(bl_value f, bl_value args, double tolerance, const char *name) {
    bl_value listing = BL_NONE;
    args = bl_tree_map(FN(redrawn), BL_TUPLE(args));
    for (int i = 0; kernels_at(i); i++) {
        plan_choose_kernels(kernels_at(i));
        bl_value compiled = bl_compile(f);
        listing = bl_plan_of(compiled, args);
        plan_choose_kernels(NULL);
        ck_assert_msg(strstr(bl_as_string(listing), " steps,"), "%s: %.900s", name,
                      bl_as_string(bl_repr(listing)));
        bl_value others = bl_tree_map(FN(redrawn), BL_TUPLE(args));
        const char *found = difference(bl_apply(compiled, others), bl_apply(f, others), tolerance);
        ck_assert_msg(!found, "%s: %.500s\n%.1000s", name, found, bl_as_string(listing));
    }
    return listing;
}

/* The same for a function that must need none of libtorch's kernels. */
static void check_native(bl_value f, bl_value args, double tolerance, const char *name) {
    const char *listing = bl_as_string(check_within(f, args, tolerance, name));
    ck_assert_msg(!strstr(listing, "call"), "%s: %.900s", name, listing);
}

/* Ordinary numbers of all sizes, and the special ones, in an order that depends on `shift`. */
static bl_value awkward_numbers(int shift) {
    static const float special[] = {0,   -0.F,  1,      -1,     0.5F,  INFINITY, -INFINITY,
                                    NAN, 1e-4F, 1e-30F, 1e-40F, -30.F, 70.F};
    bl_value listed = bl_tensor(BL_FLOAT32, BL_TUPLE(COUNT_OF(special)), special);
    return bl_cat(BL_TUPLE(shift % 2 ? bl_repeat(listed, COUNT_OF(special))
                                     : bl_repeat_interleave_self_int(listed, COUNT_OF(special)),
                           bl_mul(DRAW(500), 3)));
}

/* Something of the right type for each parameter, going by its name. */
static bl_value argument_for(const op_record *op, int index) {
    const op_param *param = &op->params[index];
    bool flags = strstr(op->name, "bitwise") || strcmp(param->name, "mask") == 0 ||
                 strcmp(param->name, "condition") == 0;
    if (strcmp(param->name, "value") == 0 && param->type == SHIM_TENSOR)
        return bl_randn(BL_EMPTY);
    if (param->type == SHIM_TENSOR)
        return flags ? bl_gt(awkward_numbers(index), 0) : awkward_numbers(index);
    if (strcmp(param->name, "reduction") == 0 || strcmp(param->name, "dim") == 0)
        return bl_int(0);
    if (param->type == SHIM_SCALAR || param->type == SHIM_FLOAT)
        return bl_float(strcmp(param->name, "ord") == 0 ? 2 : index * 0.5);
    return param->type == SHIM_BOOL ? bl_bool(false) : BL_DEFAULT;
}

TEST(each_formula_matches_its_op_on_special_numbers) {
    const rule_family *family = registry_families();
    while (!strstr(family->file, "lowering/pointwise.c"))
        family = family->next;
    const lowering_entry *entries = family->entries;
    for (const lowering_entry *entry = entries; entry < entries + family->count; entry++) {
        const op_record *op = op_named(entry->op);
        ck_assert_msg(op, "%s", entry->op);
        bl_value args[OP_MAX_ARGS];
        for (int i = 0; i < op->param_count; i++) {
            args[i] = argument_for(op, i);
            /* libtorch's own kernels disagree on the GELU of infinity. */
            if (strstr(op->name, "gelu") && is_tensor(args[i]))
                args[i] = bl_nan_to_num(args[i], NAN, 9, -9);
        }
        check_native(op_function(op), bl_tuple((size_t)op->param_count, args), 1e-5, op->name);
    }
    bl_value x = bl_mul(DRAW(99), 3);
    check_native(bl_op("gelu"), BL_TUPLE(x, "tanh"), 1e-5, "gelu");
    check_native(bl_op("gelu_backward"), BL_TUPLE(DRAW(99), x, "tanh"), 1e-5, "gelu_backward");
    check_native(bl_op("clamp"), BL_TUPLE(x, BL_NONE, 1), 0, "clamp");
    check_native(bl_op("clamp"), BL_TUPLE(x, 1), 0, "clamp");
    const double exponents[] = {0, 1, 2, 3, -0.5, -1, -2};
    for (size_t i = 0; i < COUNT_OF(exponents); i++)
        check_native(bl_op("pow"), BL_TUPLE(awkward_numbers(0), exponents[i]), 1e-5, "pow");
}

TEST(elementary_functions_have_small_relative_errors) {
    bl_value wide = bl_exp(bl_linspace(-87, 88, 5000)), narrow = bl_linspace(-87, 88, 5001);
    const struct {
        const char *name;
        bl_value x;
    } cases[] = {
        {"exp", narrow}, {"log", wide}, {"log", bl_linspace(0.5, 2, 5000)}, {"tanh", wide}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        bl_value f = bl_op(cases[i].name), compiled = bl_compile(f);
        BL_CALL(compiled, cases[i].x);
        bl_value exact = BL_CALL(f, cast(cases[i].x, BL_FLOAT64));
        bl_value error = bl_div(bl_sub(BL_CALL(compiled, cases[i].x), exact), exact);
        ck_assert_double_lt(bl_as_float(bl_max(bl_abs(bl_nan_to_num(error)))), 4e-7);
    }
}

static int64_t pick(uint64_t *state, int64_t low, int64_t high) {
    return low + random_below(state, (unsigned)(high - low + 1));
}

/* Normal draws, lying in memory in any order of the dims. */
static bl_value scrambled(uint64_t *state, bl_value shape) {
    bl_value x = bl_randn(shape);
    int64_t a = pick(state, 0, bl_rank(x) - 1), b = pick(state, 0, bl_rank(x) - 1);
    return bl_transpose(bl_contiguous(bl_transpose(x, a, b)), a, b);
}

TEST_ROUNDS(products_of_any_size_and_layout, 30) {
    uint64_t state = (uint64_t)_i;
    int64_t sizes[3], batch = pick(&state, 1, 3);
    for (int i = 0; i < 3; i++)
        sizes[i] = _i % 6 == i ? pick(&state, 250, 800) : _i % 11 == i ? 1 : pick(&state, 2, 80);
    bl_value a = scrambled(&state, BL_TUPLE(batch, sizes[0], sizes[1]));
    bl_value b = scrambled(&state, BL_TUPLE(batch, sizes[1], sizes[2]));
    check_native(bl_op("baddbmm"), BL_TUPLE(DRAW(sizes[2]), a, b, _i % 3, 0.5), 2e-4, "baddbmm");
    check_native(bl_op("matmul"), BL_TUPLE(a, bl_select(b, 0, 0)), 2e-4, "mm");
    check_native(bl_op("matmul"), BL_TUPLE(a, DRAW(sizes[1])), 2e-4, "mv");
}

TEST_ROUNDS(long_products_with_small_results_are_sliced, 6) {
    uint64_t state = (uint64_t)_i;
    int64_t depth = pick(&state, 2048, 3000) << _i;
    bl_value a = scrambled(&state, BL_TUPLE(pick(&state, 2, 20), depth));
    bl_value b = scrambled(&state, BL_TUPLE(depth, pick(&state, 2, 20)));
    bl_value listing = check_within(bl_op("mm"), BL_TUPLE(bl_abs(a), bl_abs(b)), 2e-4, "mm");
    ck_assert_int_eq(strstr(bl_as_string(listing), "reduced by +") != NULL, _i > 0);
}

/* A function's result, and its gradient in its first argument. */
static bl_value result_and_gradients(bl_value args, void *f) {
    bl_value both = bl_apply(bl_vjp(*(bl_value *)f), args), result = bl_at(both, 0);
    return BL_TUPLE(result, BL_CALL(bl_at(both, 1), bl_tanh(bl_mul(result, 0.1))));
}

/* ((input, weight, bias), stride, padding, dilation, transposed, output padding, groups) */
FUNCTION(convolve) {
    return bl_convolution(bl_at(ARG(0), 0), bl_at(ARG(0), 1), bl_at(ARG(0), 2), ARG(1), ARG(2),
                          ARG(3), ARG(4), ARG(5), ARG(6));
}

TEST_ROUNDS(convolutions_of_any_geometry, 36) {
    uint64_t state = (uint64_t)_i;
    int axes = _i % 3 + 1;
    bool back = _i % 4 == 3;
    int64_t groups = pick(&state, 1, 3), in = pick(&state, back ? 2 : 1, 5);
    int64_t out = pick(&state, 2, _i % 5 ? 6 : 20);
    dims input = {2, {pick(&state, 1, 3), groups * in}};
    dims weight = {2, {groups * (back ? in : out), back ? out : in}};
    dims stride = {0}, padding = {0}, dilation = {0}, extra = {0};
    for (int axis = 0; axis < axes; axis++) {
        dims_append(&input, pick(&state, 5, 8));
        dims_append(&weight, pick(&state, 1, 3));
        dims_append(&stride, pick(&state, 1, 3));
        dims_append(&padding, pick(&state, 0, 2));
        dims_append(&dilation, pick(&state, 1, 2));
        dims_append(&extra, back ? pick(&state, 0, stride.at[axis] - 1) : 0);
    }
    bl_value f = FN(convolve), x = scrambled(&state, dims_value(&input));
    bl_value tensors = BL_TUPLE(x, bl_randn(dims_value(&weight)), DRAW(groups * out));
    check_native(bl_fn(result_and_gradients, &f),
                 BL_TUPLE(tensors, dims_value(&stride), dims_value(&padding), dims_value(&dilation),
                          back, dims_value(&extra), groups),
                 3e-4, "convolution");
}

FUNCTION(pool) {
    return bl_max_pool2d(bl_relu(ARG(0)), ARG(1), ARG(2), ARG(3), ARG(4), ARG(5));
}

TEST_ROUNDS(max_pooling_of_any_geometry, 16) {
    uint64_t state = (uint64_t)_i;
    bl_value x = scrambled(&state, BL_TUPLE(2, _i % 2 ? 3 : 36, 7, 6)), f = FN(pool);
    x = _i % 4 < 2 ? bl_contiguous(x, "channels_last") : _i % 8 == 7 ? bl_select(x, 0, 0) : x;
    bl_value args = BL_TUPLE(x, BL_TUPLE(pick(&state, 2, 3), 2), pick(&state, 1, 3),
                             pick(&state, 0, 1), pick(&state, 1, 2), (bool)(_i % 3 == 0));
    check_native(bl_fn(result_and_gradients, &f), args, 1e-5, "pool");
    check_native(bl_op("max_pool2d_with_indices"), args, 0, "pool");
}

FUNCTION(attend) {
    return bl_scaled_dot_product_attention(bl_at(ARG(0), 0), bl_at(ARG(0), 1), bl_at(ARG(0), 2),
                                           BL_NONE, 0.0, ARG(1));
}

TEST_ROUNDS(attention_over_short_sequences, 4) {
    int64_t keys = _i < 2 ? 9 : 20;
    bl_value f = FN(attend),
             tensors = BL_TUPLE(DRAW(2, 3, 17, 8), DRAW(2, 3, keys, 8), DRAW(2, 3, keys, 8));
    check_native(bl_fn(result_and_gradients, &f), BL_TUPLE(tensors, (bool)(_i % 2)), 1e-4,
                 "attention");
}

static bl_value random_view(uint64_t *state, bl_value x) {
    int64_t rank = bl_rank(x);
    if (rank == 0)
        return bl_unsqueeze(x, 0);
    int64_t dim = pick(state, -rank, rank - 1), other = pick(state, 0, rank - 1);
    int64_t size = bl_size(x, dim), start = pick(state, 0, size / 2);
    switch (random_below(state, 7)) {
    case 0:
        return bl_slice(x, dim, start, size, pick(state, 1, 2));
    case 1:
        return rank > 2 ? bl_select(x, dim, start) : bl_unsqueeze(x, other);
    case 2:
        return wrap_dim(dim, rank) == other
                   ? x
                   : bl_diagonal(x, start / 2 % bl_size(x, other), dim, other);
    case 3:
        return size % 2 || rank > 4
                   ? x
                   : bl_unflatten(x, dim, start % 2 ? BL_TUPLE(2, -1) : BL_TUPLE(-1, 2));
    default:
        return bl_transpose(x, dim, other);
    }
}

/* Any op on `x`, of whatever shape. */
static bl_value random_step(uint64_t *state, bl_value x) {
    x = bl_rank(x) ? x : bl_unsqueeze(x, 0);
    int64_t rank = bl_rank(x), dim = pick(state, 0, rank - 1);
    bool small = bl_numel(x) < 3000 && rank < 5;
    switch (random_below(state, 16)) {
    case 0:
        return bl_flatten(x, pick(state, 0, dim), dim);
    case 1:
        return bl_sub(x, bl_mean_dim(x, dim, true));
    case 2:
        return bl_numel(x) > 200 ? bl_amax(x, dim) : bl_clone(x);
    case 3:
        return small ? bl_cat(BL_TUPLE(x, bl_tanh(x), x), dim) : bl_mean_dim(x, dim);
    case 4:
        return small ? bl_mul(bl_unsqueeze(x, dim), bl_unsqueeze(bl_tanh(x), dim + 1)) : x;
    case 5:
        return rank > 1 && bl_size(x, -2) < 80
                   ? bl_tanh(bl_div(bl_matmul(x, bl_transpose(x, -1, -2)), bl_size(x, -1)))
                   : bl_softmax(x, dim);
    case 6:
        return bl_where(bl_gt(x, 0), x, bl_mul(x, 0.5));
    case 7:
        return small && bl_size(x, dim) > 3 ? bl_unfold(x, dim, 3, 2) : bl_contiguous(x);
    case 8: {
        bl_value copy = bl_clone(x), part = random_view(state, random_view(state, copy));
        bl_add_(part, bl_sigmoid(part));
        return dim % 2 ? copy : part;
    }
    case 9:
        return bl_cumsum(bl_div(x, bl_size(x, dim)), dim);
    case 10:
        return small ? bl_stack(BL_TUPLE(bl_neg(x), bl_ones_like(x)), dim) : x;
    case 11:
        return bl_add(x, bl_amin(x, dim, true), 0.5);
    default:
        return random_view(state, x);
    }
}

static bl_value random_layouts(bl_value args, void *seed) {
    uint64_t state = *(uint64_t *)seed;
    bl_value values[15] = {ARG(0)};
    for (unsigned i = 1; i < COUNT_OF(values); i++)
        values[i] = random_step(&state, values[i - 1 - (i > 2 && random_below(&state, 5) == 0)]);
    return BL_TUPLE(values[COUNT_OF(values) - 1], values[random_below(&state, COUNT_OF(values))]);
}

TEST_ROUNDS(random_programs_over_layouts, 300) {
    uint64_t seed = (uint64_t)_i, state = seed;
    bl_value shape = BL_TUPLE(pick(&state, 1, 6), pick(&state, 2, 36), 2 * pick(&state, 1, 20));
    bl_value x = cast(scrambled(&state, shape), _i % 10 ? BL_FLOAT32 : BL_FLOAT64);
    check_within(bl_fn(random_layouts, &seed), BL_TUPLE(x), 2e-4, "layouts");
}

TEST_ROUNDS(random_programs_under_transforms, 60) {
    bl_value loss = random_loss((uint64_t)_i), dims = BL_TUPLE(BL_NONE, 0);
    bl_value f = _i % 3 == 0   ? random_program((uint64_t)_i)
                 : _i % 3 == 1 ? bl_grad(loss)
                               : bl_jacfwd(loss, .argnums = bl_int(1));
    check_within(
        bl_vmap(f, .in_dims = dims),
        BL_TUPLE(bl_mul(DRAW(3, 3), 0.5), bl_mul(DRAW(_i % 3 == 2 ? 4 : _i % 7, 2, 3), 0.5)), 2e-3,
        "program");
}

FUNCTION(large_results) {
    bl_value outer = bl_mul(bl_unsqueeze(ARG(0), 2), bl_unsqueeze(ARG(1), 1));
    return BL_TUPLE(outer, bl_matmul(ARG(0), bl_t(bl_repeat(ARG(0), BL_TUPLE(64, 1)))),
                    bl_add(bl_repeat(ARG(1), BL_TUPLE(9, 1)), 1));
}

TEST(results_too_large_for_the_cache_are_streamed) {
    bl_value f = FN(large_results), args = BL_TUPLE(DRAW(80, 100), DRAW(80, 512));
    bl_value compiled = bl_compile(f);
    ck_assert(strstr(bl_as_string(bl_plan_of(compiled, args)), "streamed"));
    bl_value found = bl_apply(compiled, args), expected = bl_apply(f, args);
    for (size_t i = 0; i < bl_len(found); i++)
        ck_assert(bl_as_int(bl_allclose(bl_at(found, i), bl_at(expected, i), 1e-4, 1e-4)));
}

/* Dense layers and a convolution, with work enough for each example to be worth dividing. */
FUNCTION(wide_loss) {
    bl_value planes = bl_max_pool2d(bl_conv2d(ARG(1), bl_at(ARG(0), 0), BL_NONE, 1, 1), 2);
    return bl_mean(bl_tanh(bl_linear(bl_flatten(planes, 1), bl_at(ARG(0), 1))));
}

TEST_ROUNDS(blocks_of_any_batch_go_through_a_stage, 2) {
    bl_value f = bl_vmap(bl_grad(FN(wide_loss)), .in_dims = BL_TUPLE(BL_NONE, 0));
    bl_value weights = BL_TUPLE(DRAW(16, 2, 3, 3), bl_mul(DRAW(3, 144), 0.02));
    bl_value args = BL_TUPLE(weights, DRAW(_i ? 101 : 96, 2, 24, 24));
    ck_assert(strstr(bl_as_string(check_within(f, args, 1e-3, "stages")), " blocks:"));
}
