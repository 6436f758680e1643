/* Pointwise ops in lanes, besides those that have a formula in rules/lowering. */
#include "kinds.h"

#include "compile/expression.h"

enum { MOST_TERMS = 6 };

bool is_all_real(const region *r) {
    for (tensor_walk walk = walk_tensors(r->node->op, r->node->args); next_tensor(&walk);)
        if (!lane_has_real(r, walk.tensor))
            return false;
    return lane_has_real(r, lane_result_ref(r, 0));
}

static bool is_real_number(bl_value value) {
    return is_number(value) && bl_kind_of(value) != BL_KIND_COMPLEX;
}

static bool apply_formula(region *r, const char *text) {
    const bl_value *args = r->node->args;
    strided result = lane_result(r, 0), operands[MOST_TERMS];
    int term_count = r->node->op->param_count < MOST_TERMS ? r->node->op->param_count : MOST_TERMS,
        count = 0;
    for (int i = 0; i < term_count; i++)
        if (expression_has_term(text, i) && is_tensor(args[i]))
            operands[count++] = lane_argument(r, i);
    lane_space space;
    if (!lane_space_over(r, &space, &result, 0, count, operands))
        return false;
    const scalar *read[MOST_TERMS] = {0};
    scalar terms[MOST_TERMS] = {0}, *results = new_scalars(space.count);
    for (int i = 0; i < term_count; i++) {
        if (!expression_has_term(text, i))
            continue;
        if (is_real_number(args[i]))
            terms[i] = lane_number(r, bl_as_float(args[i]));
        else if (!is_tensor(args[i]) || !(read[i] = lane_read(r, &space, lane_argument(r, i))))
            return false;
    }
    for (int64_t k = 0; results && k < space.count; k++) {
        for (int i = 0; i < term_count; i++)
            terms[i] = read[i] ? read[i][k] : terms[i];
        results[k] = lane_formula(r, text, terms);
    }
    return lane_write(r, &space, result, results);
}

static bool real_formula(region *r, const char *text) {
    return lane_has_real(r, lane_result_ref(r, 0)) && apply_formula(r, text);
}

static bool arithmetic(region *r) {
    return real_formula(r, r->rule->text ? r->rule->text : lowering_rule_of(r->node->op)->text);
}

/* Without a real tensor, libtorch would compare with a fraction in another type. */
static bool logic(region *r) {
    bool has_real = false, has_fraction = false;
    for (int i = 0; i < r->node->op->param_count; i++) {
        bl_value given = r->node->args[i];
        bool is_plain = is_tensor(given) && !meta_of(given).wrapped_number;
        has_real |= is_plain && is_floating(given);
        has_fraction |= !is_plain && (bl_kind_of(given) == BL_KIND_FLOAT ||
                                      (is_tensor(given) && is_floating(given)));
    }
    return is_bool(lane_result_ref(r, 0)) && (has_real || !has_fraction) &&
           apply_formula(r, r->rule->text ? r->rule->text : lowering_rule_of(r->node->op)->text);
}

const lane_rule arithmetic_in_lanes = {arithmetic}, logic_in_lanes = {logic};

static bool power(region *r) {
    static const struct {
        double exponent;
        const char *text;
    } powers[] = {{0, "1"},
                  {1, "a"},
                  {2, "a * a"},
                  {3, "a * a * a"},
                  {4, "a * a * (a * a)"},
                  {5, "a * a * (a * a) * a"},
                  {6, "a * a * a * (a * a * a)"},
                  {0.5, "sqrt(a)"},
                  {-1, "1 / a"},
                  {-2, "1 / (a * a)"},
                  {-0.5, "1 / sqrt(a)"}};
    for (size_t i = 0; is_real_number(r->node->args[1]) && i < COUNT_OF(powers); i++)
        if (bl_as_float(r->node->args[1]) == powers[i].exponent)
            return real_formula(r, powers[i].text);
    return bl_numel(lane_result_ref(r, 0)) <= MOST_LIBRARY_CALLS && real_formula(r, "pow(a, b)");
}

static bool clamp(region *r) {
    return real_formula(r, is_none(r->node->args[1])   ? "min(a, c)"
                           : is_none(r->node->args[2]) ? "max(a, b)"
                                                       : "min(max(a, b), c)");
}

/* Of reals or bools alike. */
static bool selection(region *r) {
    return is_bool(lane_result_ref(r, 0)) ? apply_formula(r, "where(a, b, c)")
                                          : real_formula(r, "where(a, b, c)");
}

static bool squared_error(region *r) {
    return arg_int(r->node, "reduction") == 0 && is_all_real(r) && arithmetic(r);
}

/* The rule's text is the formula that gives the source. Integers in a region are small. */
static bool conversion(region *r) {
    bl_value result = lane_result_ref(r, 0), source = r->node->args[r->rule->text[0] - 'a'];
    bool pinned =
        takes(r->node, "pin_memory") && bl_same(arg(r->node, "pin_memory"), bl_bool(true));
    if (pinned || bl_rank(source) > bl_rank(result))
        return false;
    if (is_bool(result) && !is_bool(source))
        return !meta_of(source).wrapped_number &&
               apply_formula(r, r->rule->text[0] == 'a' ? "a != 0" : "b != 0");
    bool holds = lane_has_real(r, result) || is_bool(result) ||
                 (dtype_code(result) == dtype_code(BL_INT64) && !is_floating(source) &&
                  !meta_of(source).wrapped_number);
    return holds && apply_formula(r, r->rule->text);
}

/* log(u) for u = 1 + x, corrected for the rounding of u. */
#define LOG1P(x)                                                                                   \
    "where(1 + " x " == 1, " x ", where(1 + " x " == " x ", log(" x "), log(1 + " x ") * (" x      \
    " / (1 + " x " - 1))))"

/* clang-format off */
#define FROM_LIBRARY(formula) {arithmetic, formula, .calls_library = true}

static const lane_entry table[] = {
    {"sin",               {arithmetic, "sin(a)"}},
    {"cos",               {arithmetic, "cos(a)"}},
    {"tan",               {arithmetic, "sin(a) / cos(a)"}},
    {"expm1",             {arithmetic, "expm1(a)"}},
    {"log1p",             {arithmetic, LOG1P("a")}},
    {"log2",              {arithmetic, "log(a) / log(2)"}},
    {"log10",             {arithmetic, "log(a) / log(10)"}},
    {"floor",             {arithmetic, "floor(a)"}},
    {"ceil",              {arithmetic, "-floor(-a)"}},
    {"lerp.Scalar",       {arithmetic, "where(abs(c) < 0.5, a + c * (b - a), b - (b - a) * (1 - c))"}},
    {"lerp.Tensor",       {arithmetic, "where(abs(c) < 0.5, a + c * (b - a), b - (b - a) * (1 - c))"}},
    {"softplus",          {arithmetic, "where(c < a * b, a, " LOG1P("exp(a * b)") " / b)"}},
    {"softplus_backward", {arithmetic, "where(d < b * c, a, a * exp(b * c) / (exp(b * c) + 1))"}},
    {"erf",               FROM_LIBRARY("erf(a)")},
    {"asin",              FROM_LIBRARY("asin(a)")},
    {"acos",              FROM_LIBRARY("acos(a)")},
    {"atan",              FROM_LIBRARY("atan2(a, 1)")},
    {"atan2",             FROM_LIBRARY("atan2(a, b)")},
    {"pow.Tensor_Tensor", FROM_LIBRARY("pow(a, b)")},
    {"pow.Scalar",        FROM_LIBRARY("pow(a, b)")},
    {"pow.Tensor_Scalar", {power}},
    {"where.self",        {selection}},
    {"clamp",             {clamp}},
    {"clamp.Tensor",      {clamp}},
    {"mse_loss",          {squared_error, "(a - b) * (a - b)"}},
    {"logical_xor",       {logic, "(a != 0) != (b != 0)"}},
    {"_to_copy",          {conversion, "a"}},
    {"copy",              {conversion, "b"}},
    {"fill.Tensor",       {conversion, "b"}},
};
/* clang-format on */
LANE_RULES(table);
