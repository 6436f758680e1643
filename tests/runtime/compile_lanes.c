/* Lanes against libtorch: each pointwise rule, in both types, on each instruction set. */
#include "compile/lanes/region.h"
#include "compile/plan.h"
#include "tests/support/programs.h"

#include <math.h>

static bl_value awkward_numbers(bl_value dtype, int shift) {
    static const double special[] = {
        0,     -0.0,   1,   -1, 0.5, INFINITY, -INFINITY,         NAN, 1e-9, 1e-30,
        1e-40, 1e-310, -30, 70, 709, -740,     3.141592653589793, 2e6, 1e22};
    bl_value listed = bl_tensor(BL_FLOAT64, BL_TUPLE(COUNT_OF(special)), special);
    return cast(
        bl_cat(BL_TUPLE(shift % 2 ? bl_repeat(listed, COUNT_OF(special))
                                  : bl_repeat_interleave_self_int(listed, COUNT_OF(special)),
                        bl_mul(RANDOM(500), 3), bl_mul(RANDOM(100), 1000))),
        dtype);
}

/* Ops around the one under test make a region that is worth having. */
static bl_value run_among_others(bl_value op, bl_value args) {
    bl_value first = ARG(0);
    for (int i = 0; i < 12; i++)
        first = bl_neg(first);
    return item_count(args) == 1 ? BL_CALL(op, first) : BL_CALL(op, first, ARG(1));
}

static const struct {
    const char *op;
    int arity;
} functions[] = {{"exp", 1},        {"expm1", 1},
                 {"log", 1},        {"log1p", 1},
                 {"log2", 1},       {"log10", 1},
                 {"sqrt", 1},       {"tanh", 1},
                 {"erf", 1},        {"sin", 1},
                 {"cos", 1},        {"tan", 1},
                 {"asin", 1},       {"acos", 1},
                 {"atan", 1},       {"floor", 1},
                 {"ceil", 1},       {"abs", 1},
                 {"sign", 1},       {"isnan", 1},
                 {"atan2", 2},      {"pow.Tensor_Tensor", 2},
                 {"maximum", 2},    {"minimum", 2},
                 {"div.Tensor", 2}, {"le.Tensor", 2},
                 {"logical_xor", 2}};

TEST_ROUNDS(functions_are_good_to_a_few_units_in_the_last_place, 2 * COUNT_OF(functions)) {
    bl_value dtype = _i % 2 ? BL_FLOAT32 : BL_FLOAT64;
    const char *name = functions[_i / 2].op;
    bl_value f = function_with_state(run_among_others, bl_op(name)), x = awkward_numbers(dtype, 0);
    bl_value args =
        functions[_i / 2].arity == 1 ? BL_TUPLE(x) : BL_TUPLE(x, awkward_numbers(dtype, 1));
    bl_value expected = bl_apply(f, args);
    for (int i = 0; kernels_at(i); i++) {
        plan_choose_kernels(kernels_at(i));
        bl_value compiled = bl_compile(f), listing = bl_plan_of(compiled, args);
        plan_choose_kernels(NULL);
        ck_assert_msg(strstr(bl_as_string(listing), "call lanes") ||
                          (_i % 2 && !strstr(bl_as_string(listing), "call")),
                      "%s: %s", name, bl_as_string(listing));
        bl_value found = bl_apply(compiled, args);
        bl_value differs = bl_logical_not(
            bl_isclose(found, expected, _i % 2 ? 6e-7 : 1e-15, _i % 2 ? 1e-44 : 1e-322, true));
        ck_assert_msg(!bl_as_int(bl_any(differs)), "%s with %s kernels gives %.300s for %.300s",
                      name, kernels_at(i)->name,
                      bl_as_string(bl_repr(bl_masked_select(found, differs))),
                      bl_as_string(bl_repr(bl_masked_select(x, differs))));
    }
}

TEST_ROUNDS(random_gradients_agree_on_each_instruction_set, 12) {
    bl_value f = bl_vmap(bl_grad(random_loss((uint64_t)_i)), .in_dims = BL_TUPLE(BL_NONE, 0));
    for (int i = 0; kernels_at(i); i++) {
        plan_choose_kernels(kernels_at(i));
        bl_value compiled = bl_compile(f),
                 listing = bl_plan_of(compiled, BL_TUPLE(RANDOM(3, 3), RANDOM(75, 2, 3)));
        plan_choose_kernels(NULL);
        ck_assert_msg(strstr(bl_as_string(listing), "call lanes"), "%.1500s",
                      bl_as_string(listing));
        bl_value args = BL_TUPLE(RANDOM(3, 3), RANDOM(75, 2, 3));
        assert_close_within(bl_apply(compiled, args), bl_apply(f, args), 1e-9);
    }
}
