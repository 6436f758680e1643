#include "tests/support/programs.h"

enum { STEPS = 6 };

typedef bl_value (*program_step)(bl_value w, bl_value a, bl_value b);

#define STEP(name)                                                                                 \
    static bl_value name(bl_value w __attribute__((unused)), bl_value a,                           \
                         bl_value b __attribute__((unused)))

STEP(arithmetic) {
    return bl_sub(bl_mul(bl_sin(a), b), bl_div(a, bl_add(bl_mul(b, b), 2)));
}

STEP(dense_layer) {
    return bl_tanh(bl_linear(a, w, bl_select(w, 0, 1)));
}

STEP(product) {
    return bl_mul(bl_matmul(bl_matmul(a, bl_t(b)), bl_matmul(b, w)), 0.1);
}

STEP(reductions) {
    return bl_add(bl_softmax(a, -1), bl_mul(bl_mean(b, 0, true), bl_sigmoid(bl_sum(a))));
}

STEP(scan_and_flip) {
    return bl_mul(bl_flip(bl_cumsum(a, 1), 0), 0.5);
}

STEP(views) {
    return bl_add(bl_reshape(bl_t(a), BL_TUPLE(2, 3)), bl_expand(bl_diagonal(w), BL_TUPLE(2, 3)));
}

STEP(split_and_join) {
    bl_value parts = bl_split_with_sizes(a, BL_TUPLE(1, 2), 1);
    return bl_cat(BL_TUPLE(bl_at(parts, 1), bl_mul(bl_at(parts, 0), bl_narrow(b, 1, 2, 1))), 1);
}

STEP(pick_columns) {
    bl_value columns = bl_remainder(bl_mul(bl_arange(3), 2), 4);
    return bl_where(bl_gt(columns, 0), bl_index_select(a, 1, columns), b);
}

STEP(write_through_view) {
    bl_value z = bl_clone(a);
    bl_mul_(bl_narrow(z, 1, 1, 2), bl_cos(bl_narrow(b, 1, 0, 2)));
    return z;
}

STEP(write_into_zeros) {
    bl_value z = bl_zeros(BL_TUPLE(3, 3), bl_dtype_of(a));
    bl_value earlier_view = bl_narrow(bl_t(z), 0, 1, 2);
    bl_copy_(bl_narrow(z, 0, 0, 2), a);
    bl_add_(bl_select(z, 1, 2), bl_select(b, 0, 0));
    return bl_mul(earlier_view, 1.5);
}

STEP(write_into_weights) {
    bl_value z = bl_mul(w, 0.5);
    bl_addcmul_(bl_narrow(z, 0, 1, 2), bl_sin(a), bl_cos(b));
    return bl_tanh_(bl_add(bl_narrow(z, 0, 0, 2), bl_select(z, 0, 2)));
}

STEP(reshape_in_place) {
    bl_value z = bl_add(a, b);
    bl_unsqueeze_(bl_t_(z), 0);
    bl_mul_(z, bl_cos(bl_t(b)));
    return bl_t(bl_squeeze_(z, 0));
}

unsigned random_below(uint64_t *state, unsigned bound) {
    *state = (*state + 0x9e3779b97f4a7c15U) * 0xbf58476d1ce4e5b9U;
    *state ^= *state >> 31;
    return (unsigned)(*state >> 16 & 0xffff) % bound;
}

static bl_value run_program(bl_value seed, bl_value args) {
    static const program_step steps[] = {arithmetic,       dense_layer,        product,
                                         reductions,       scan_and_flip,      views,
                                         split_and_join,   pick_columns,       write_through_view,
                                         write_into_zeros, write_into_weights, reshape_in_place};
    uint64_t state = (uint64_t)bl_as_int(seed);
    bl_value values[STEPS + 1] = {ARG(1)};
    for (unsigned i = 0; i < STEPS; i++) {
        program_step step = steps[random_below(&state, COUNT_OF(steps))];
        values[i + 1] = step(ARG(0), values[i], values[random_below(&state, i + 1)]);
    }
    return values[STEPS];
}

static bl_value run_loss(bl_value seed, bl_value args) {
    return bl_sum(bl_sin(run_program(seed, args)));
}

bl_value random_program(uint64_t seed) {
    return function_with_state(run_program, bl_int((int64_t)seed));
}

bl_value random_loss(uint64_t seed) {
    return function_with_state(run_loss, bl_int((int64_t)seed));
}
