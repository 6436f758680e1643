/* Transforms inside one another, on random programs.
 *
 * Each transform here turns a function of (w, x) into another. The outermost one is compared with
 * the loop or with finite differences over the function inside it, which is checked the same way.
 */
#include "tests/support/programs.h"

enum { VMAP, GRAD, VJP, JVP, JACREV, JACFWD, HESSIAN, TRANSFORMS };
enum { PAIRS = TRANSFORMS * TRANSFORMS };

/* A layer's state is a tuple of these. BY is the argument that it maps or differentiates by. */
enum { INNER, KIND, BY, REFERENCE };

static bl_value replaced(bl_value args, int64_t by, bl_value value) {
    return by == 0 ? BL_TUPLE(value, ARG(1)) : BL_TUPLE(ARG(0), value);
}

static bl_value run_scalar(bl_value f, bl_value args) {
    return bl_mean(bl_sin(bl_apply(f, args)));
}

static bl_value slope_along(bl_value f, bl_value args, int64_t by, bl_value tangent) {
    return finite_difference(f, args, replaced(BL_TUPLE(BL_NONE, BL_NONE), by, tangent));
}

static bl_value numeric_jacobian(bl_value f, bl_value args, int64_t by) {
    bl_value input = ARG((size_t)by), basis = bl_eye(bl_numel(input), BL_FLOAT64),
             columns = BL_EMPTY;
    for (int64_t i = 0; i < bl_numel(input); i++)
        columns = tuple_append(columns,
                               slope_along(f, args, by, bl_view_as(bl_select(basis, 0, i), input)));
    return bl_unflatten(bl_stack(columns, -1), -1, bl_shape(input));
}

static bl_value run_layer(bl_value state, bl_value args) {
    bl_value f = bl_at(state, INNER), by_value = bl_at(state, BY);
    int64_t by = bl_as_int(by_value), kind = bl_as_int(bl_at(state, KIND));
    bool reference = bl_as_int(bl_at(state, REFERENCE));
    bl_value input = ARG((size_t)by), scalar = function_with_state(run_scalar, f);
    if (kind == VMAP) {
        bl_value batch = replaced(args, by, bl_stack(BL_TUPLE(input, bl_cos(input)), 1));
        bl_value in_dims = replaced(BL_TUPLE(BL_NONE, BL_NONE), by, bl_int(1));
        return reference ? loop(f, in_dims, batch)
                         : bl_apply(bl_vmap(f, .in_dims = in_dims), batch);
    }
    if (kind == GRAD)
        return reference ? numeric_jacobian(scalar, args, by)
                         : bl_apply(bl_grad(scalar, .argnums = by_value), args);
    if (kind == VJP && reference) {
        bl_value cotangent = bl_flatten(bl_cos(bl_apply(f, args)));
        bl_value rows = bl_view(numeric_jacobian(f, args, by), BL_TUPLE(-1, bl_numel(input)));
        return bl_view_as(bl_matmul(cotangent, rows), input);
    }
    if (kind == VJP) {
        bl_value pair = bl_apply(bl_vjp(f, .argnums = by_value), args);
        return BL_CALL(bl_at(pair, 1), bl_cos(bl_at(pair, 0)));
    }
    if (kind == JVP)
        return reference ? slope_along(f, args, by, bl_cos(input))
                         : bl_at(BL_CALL(bl_jvp(f, .argnums = by_value), args, bl_cos(input)), 1);
    if (kind == HESSIAN)
        return reference ? numeric_jacobian(bl_grad(scalar, .argnums = by_value), args, by)
                         : bl_apply(bl_hessian(scalar, .argnums = by_value), args);
    if (reference)
        return numeric_jacobian(f, args, by);
    return bl_apply(kind == JACREV ? bl_jacrev(f, .argnums = by_value)
                                   : bl_jacfwd(f, .argnums = by_value),
                    args);
}

/* `kinds` go from the innermost transform to the outermost. */
static void check_composition(uint64_t seed, size_t count, const unsigned *kinds) {
    bl_value f = random_program(seed), args = BL_TUPLE(bl_mul(RANDOM(3, 3), 0.5), RANDOM(2, 3));
    for (size_t i = 0; i < count; i++) {
        unsigned by = random_below(&seed, 3) > 0;
        bl_value reference = function_with_state(run_layer, BL_TUPLE(f, kinds[i], by, true));
        f = function_with_state(run_layer, BL_TUPLE(f, kinds[i], by, false));
        assert_close_within(bl_apply(f, args), bl_apply(reference, args), 1e-5);
    }
}

TEST_ROUNDS(every_pair_matches_the_loop_and_finite_differences, PAIRS) {
    for (uint64_t program = 0; program < 2; program++)
        check_composition(2 * (uint64_t)_i + program, 2,
                          (unsigned[]){(unsigned)_i % TRANSFORMS, (unsigned)_i / TRANSFORMS});
}

TEST_ROUNDS(sampled_triples_match_the_loop_and_finite_differences, 40) {
    uint64_t state = 1000 + (uint64_t)_i;
    unsigned kinds[3];
    for (int i = 0; i < 3; i++)
        kinds[i] = random_below(&state, HESSIAN);
    check_composition(1000 + (uint64_t)_i, 3, kinds);
}
