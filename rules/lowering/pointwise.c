/* Pointwise ops and reductions become maps. In a formula, a is the op's first argument, and so on.
 */
#include "../lanes/kinds.h"
#include "compile/expression.h"
#include "compile/lower.h"

#include <math.h>
#include <string.h>

static bool has_dtype(bl_value ref, bl_value dtype) {
    return dtype_code(ref) == dtype_code(dtype);
}

/* False for an argument that is neither a real number nor a float32 or bool tensor. */
static bool read_term(const lowering *l, bl_value arg, strided *term) {
    if (is_number(arg) || meta_of(arg).wrapped_number) {
        if (bl_kind_of(arg) == BL_KIND_COMPLEX || is_complex(arg))
            return false;
        *term = number(bl_as_float(arg));
        return true;
    }
    if (!is_tensor(arg))
        return false;
    *term = tensor_for(l, arg);
    return has_dtype(arg, BL_FLOAT32) || has_dtype(arg, BL_BOOL);
}

static bool apply_formula(lowering *l, bl_value dtype, const char *text) {
    strided terms[STEP_OPERANDS - 1] = {{0}}, shape = strided_shape(result_ref(l, 0));
    int count = l->node->op->param_count;
    if (!has_dtype(result_ref(l, 0), dtype))
        return false;
    for (int i = 0; i < count; i++)
        if (expression_has_term(text, i) && !read_term(l, l->node->args[i], &terms[i]))
            return false;
    return set_result(l, 0, view_expanded(add_formula(l->plan, dtype, text, count, terms), &shape));
}

static bool arithmetic(lowering *l) {
    return apply_formula(l, BL_FLOAT32, l->rule->text);
}

static bool logic(lowering *l) {
    return apply_formula(l, BL_BOOL, l->rule->text);
}

/* With no float32 tensor, libtorch compares in another type. */
static bool comparison(lowering *l) {
    return (has_dtype(l->node->args[0], BL_FLOAT32) || has_dtype(l->node->args[1], BL_FLOAT32)) &&
           logic(l);
}

static bool power(lowering *l) {
    static const struct {
        double exponent;
        const char *text;
    } powers[] = {{0, "1"},         {1, "a"},      {2, "a * a"},        {3, "a * a * a"},
                  {0.5, "sqrt(a)"}, {-1, "1 / a"}, {-2, "1 / (a * a)"}, {-0.5, "1 / sqrt(a)"}};
    bl_kind kind = bl_kind_of(l->node->args[1]);
    for (size_t i = 0; (kind == BL_KIND_INT || kind == BL_KIND_FLOAT) && i < COUNT_OF(powers); i++)
        if (bl_as_float(l->node->args[1]) == powers[i].exponent)
            return apply_formula(l, BL_FLOAT32, powers[i].text);
    return false;
}

static bool clamp(lowering *l) {
    return apply_formula(l, BL_FLOAT32,
                         is_none(l->node->args[1])   ? "min(a, c)"
                         : is_none(l->node->args[2]) ? "max(a, b)"
                                                     : "min(max(a, b), c)");
}

#define GELU_TANH(x) "tanh(0.7978845608 * (" x " + 0.044715 * (" x " * " x ") * " x "))"

static bool is_exact_gelu(const lowering *l) {
    return strcmp(bl_as_string(arg(l->node, "approximate")), "none") == 0;
}

static bool gelu(lowering *l) {
    return apply_formula(l, BL_FLOAT32,
                         is_exact_gelu(l) ? "0.5 * a * (1 + erf(a * 0.7071067812))"
                                          : "0.5 * a * (1 + " GELU_TANH("a") ")");
}

static bool gelu_backward(lowering *l) {
    static const char exact[] =
        "a * (0.5 + 0.5 * erf(b * 0.7071067812) + b * 0.3989422804 * exp(b * b * -0.5))";
    static const char approximate[] = "a * 0.5 * (1 + " GELU_TANH("b") " + b * (1 - " GELU_TANH(
        "b") " * " GELU_TANH("b") ") * "
                                  "(0.7978845608 + 0.1070322244 * (b * b)))";
    return apply_formula(l, BL_FLOAT32, is_exact_gelu(l) ? exact : approximate);
}

enum { REDUCTION_NONE, REDUCTION_MEAN };

static bool squared_error(lowering *l) {
    return arg_int(l->node, "reduction") == REDUCTION_NONE && arithmetic(l);
}

static bool squared_error_backward(lowering *l) {
    strided self = tensor_argument(l, 1), shape = strided_shape(result_ref(l, 0));
    double count = arg_int(l->node, "reduction") == REDUCTION_MEAN ? (double)count_of(&self) : 1;
    if (!takes_floats(l) || count_of(&self) != count_of(&shape))
        return false;
    return set_result(l, 0,
                      FORMULA(l->plan, "d * (b - c) * a", tensor_argument(l, 0), self,
                              tensor_argument(l, 2), number(2 / count)));
}

/* The bits of the dims that the node reduces; with none listed, all of them. */
static unsigned reduced_dims(const lowering *l, int rank) {
    dims listed = dims_of(takes(l->node, "dim") ? arg(l->node, "dim") : BL_NONE);
    unsigned over = listed.count ? 0 : ~0U;
    for (int i = 0; i < listed.count; i++)
        over |= 1U << wrap_dim(listed.at[i], rank);
    return over;
}

/* `before` and `after` are formulas; in the second, b is the number of elements combined. */
static bool reduce(lowering *l, const char *before, opcode combine, const char *after) {
    strided x = tensor_argument(l, 0);
    unsigned over = reduced_dims(l, x.rank);
    if (!takes_floats(l) || !has_dtype(result_ref(l, 0), BL_FLOAT32) ||
        (combine == OP_ADD && !sums_accurately(l->plan, &x, over)))
        return false;
    strided total = add_reduction(l->plan, combine, before ? FORMULA(l->plan, before, x) : x, over);
    strided count = number((double)count_of(&x) / (double)count_of(&total));
    return set_result(l, 0, after ? FORMULA(l->plan, after, total, count) : total);
}

/* A sum starts from +0, which shows even where its only term is -0. */
static bool sum(lowering *l) {
    bool one_term = bl_numel(l->node->args[0]) == bl_numel(result_ref(l, 0));
    return reduce(l, one_term ? "a + 0" : NULL, OP_ADD, l->rule->text);
}

static bool maximum(lowering *l) {
    return reduce(l, NULL, OP_MAX, NULL);
}

static bool minimum(lowering *l) {
    return reduce(l, NULL, OP_MIN, NULL);
}

static bool norm(lowering *l) {
    double order = bl_as_float(arg(l->node, "ord"));
    strided x = tensor_argument(l, 0);
    if (count_of(&x) == bl_numel(result_ref(l, 0))) /* libtorch does not square a lone element */
        return false;
    return order == 2   ? reduce(l, "a * a", OP_ADD, "sqrt(a)")
           : order == 1 ? reduce(l, "abs(a)", OP_ADD, NULL)
                        : order == INFINITY && reduce(l, "abs(a)", OP_MAX, NULL);
}

#define SIGMOID(x) "(1 / (1 + exp(-" x ")))"

/* clang-format off */
#define ARITHMETIC(formula) {arithmetic, formula, .in_lanes = &arithmetic_in_lanes}
#define COMPARISON(formula) {comparison, formula, .in_lanes = &logic_in_lanes}
#define LOGIC(formula)      {logic, formula, .in_lanes = &logic_in_lanes}

static const lowering_entry table[] = {
    {"add.Tensor",          ARITHMETIC("a + c * b")},
    {"add.Scalar",          ARITHMETIC("a + c * b")},
    {"sub.Tensor",          ARITHMETIC("a - c * b")},
    {"sub.Scalar",          ARITHMETIC("a - c * b")},
    {"rsub.Tensor",         ARITHMETIC("b - c * a")},
    {"rsub.Scalar",         ARITHMETIC("b - c * a")},
    {"mul.Tensor",          ARITHMETIC("a * b")},
    {"mul.Scalar",          ARITHMETIC("a * b")},
    {"div.Tensor",          ARITHMETIC("a / b")},
    {"div.Scalar",          ARITHMETIC("a / b")},
    {"addcmul",             ARITHMETIC("a + d * b * c")},
    {"addcdiv",             ARITHMETIC("a + d * b / c")},
    {"neg",                 ARITHMETIC("-a")},
    {"abs",                 ARITHMETIC("abs(a)")},
    {"sign",                ARITHMETIC("(0 < a) - (a < 0)")},
    {"sgn",                 ARITHMETIC("(0 < a) - (a < 0)")},
    {"reciprocal",          ARITHMETIC("1 / a")},
    {"sqrt",                ARITHMETIC("sqrt(a)")},
    {"rsqrt",               ARITHMETIC("1 / sqrt(a)")},
    {"exp",                 ARITHMETIC("exp(a)")},
    {"log",                 ARITHMETIC("log(a)")},
    {"maximum",             ARITHMETIC("max(a, b)")},
    {"minimum",             ARITHMETIC("min(a, b)")},
    {"clamp_min",           ARITHMETIC("max(a, b)")},
    {"clamp_max",           ARITHMETIC("min(a, b)")},
    {"where.self",          ARITHMETIC("where(a, b, c)")},
    {"masked_fill.Scalar",  ARITHMETIC("where(b, c, a)")},
    {"masked_fill.Tensor",  ARITHMETIC("where(b, c, a)")},
    {"relu",                ARITHMETIC("max(a, 0)")},
    {"threshold_backward",  ARITHMETIC("where(b <= c, 0, a)")},
    {"leaky_relu",          ARITHMETIC("where(0 < a, a, a * b)")},
    {"leaky_relu_backward", ARITHMETIC("where(0 < b, a, a * c)")},
    {"hardtanh",            ARITHMETIC("min(max(a, b), c)")},
    {"hardtanh_backward",   ARITHMETIC("where((c < b) * (b < d), a, 0)")},
    {"tanh",                ARITHMETIC("tanh(a)")},
    {"tanh_backward",       ARITHMETIC("a * (1 - b * b)")},
    {"sigmoid",             ARITHMETIC(SIGMOID("a"))},
    {"sigmoid_backward",    ARITHMETIC("a * (1 - b) * b")},
    {"silu",                ARITHMETIC("a / (1 + exp(-a))")},
    {"silu_backward",       ARITHMETIC("a * " SIGMOID("b") " * (1 + b * (1 - " SIGMOID("b") "))")},
    {"native_dropout_backward", ARITHMETIC("a * b * c")},
    {"pow.Tensor_Scalar",   {power}},
    {"clamp",               {clamp}},
    {"clamp.Tensor",        {clamp}},
    {"gelu",                {gelu}},
    {"gelu_backward",       {gelu_backward}},
    {"mse_loss",            {squared_error, "(a - b) * (a - b)"}},
    {"mse_loss_backward",   {squared_error_backward}},

    {"eq.Tensor",           COMPARISON("a == b")},
    {"eq.Scalar",           COMPARISON("a == b")},
    {"ne.Tensor",           COMPARISON("a != b")},
    {"ne.Scalar",           COMPARISON("a != b")},
    {"lt.Tensor",           COMPARISON("a < b")},
    {"lt.Scalar",           COMPARISON("a < b")},
    {"le.Tensor",           COMPARISON("a <= b")},
    {"le.Scalar",           COMPARISON("a <= b")},
    {"gt.Tensor",           COMPARISON("b < a")},
    {"gt.Scalar",           COMPARISON("b < a")},
    {"ge.Tensor",           COMPARISON("b <= a")},
    {"ge.Scalar",           COMPARISON("b <= a")},
    {"isnan",               LOGIC("a != a")},
    {"logical_not",         LOGIC("a == 0")},
    {"logical_and",         LOGIC("(a != 0) * (b != 0)")},
    {"logical_or",          LOGIC("max(a != 0, b != 0)")},
    {"bitwise_not",         LOGIC("a == 0")},
    {"bitwise_and.Tensor",  LOGIC("a * b")},
    {"bitwise_or.Tensor",   LOGIC("max(a, b)")},

    {"sum",                 {sum}},
    {"sum.dim_IntList",     {sum}},
    {"mean",                {sum, "a / b"}},
    {"mean.dim",            {sum, "a / b"}},
    {"amax",                {maximum}},
    {"amin",                {minimum}},
    {"linalg_vector_norm",  {norm}},
};
/* clang-format on */
LOWERING_RULES(table);
