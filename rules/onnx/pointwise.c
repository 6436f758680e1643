/* Sums, comparisons and other elementwise ops. */
#include "kinds.h"

#include "aten/abilities.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Emitted ------------------------------------------------------------------------------------ */

static bl_value scaled_by_alpha(const op_call *c, const char *name) {
    bl_value x = operand(c, name);
    return arg_float(c, "alpha") == 1 ? x : EMIT(c, "Mul", x, operand(c, "alpha"));
}

static bl_value add(op_call *c) {
    return EMIT(c, "Add", operand(c, "self"), scaled_by_alpha(c, "other"));
}

static bl_value subtract(op_call *c) {
    return EMIT(c, "Sub", operand(c, "self"), scaled_by_alpha(c, "other"));
}

static bl_value subtract_from(op_call *c) {
    return EMIT(c, "Sub", operand(c, "other"), scaled_by_alpha(c, "self"));
}

static bl_value not_equal(op_call *c) {
    return EMIT_BOOL(c, "Not", emit_comparison(c));
}

static bl_value where(op_call *c) {
    bl_value condition = onnx_cast(c, arg(c, "condition"), BL_BOOL);
    return EMIT(c, "Where", condition, operand(c, "self"), operand(c, "other"));
}

static bl_value masked_fill(op_call *c) {
    return EMIT(c, "Where", arg(c, "mask"), operand(c, "value"), operand(c, "self"));
}

static bool has_bound(const op_call *c, const char *name) {
    if (!is_given(c, name))
        return false;
    bl_value like = result_like(c, 0);
    if (is_tensor(arg(c, name)) || is_floating(like) || dtype_size(like) == sizeof(int64_t) ||
        !shim_is_able(SHIM_WIDE_BOUNDS))
        return true;
    return arg_float(c, name) == rounded_like(arg_float(c, name), like);
}

static bl_value clamp(op_call *c) {
    bl_value x = operand(c, "self");
    x = has_bound(c, "min") ? EMIT(c, "Max", x, operand(c, "min")) : x;
    return has_bound(c, "max") ? EMIT(c, "Min", x, operand(c, "max")) : x;
}

static bl_value rounding(op_call *c) {
    return is_floating(arg(c, "self")) ? emit_elementwise(c) : arg(c, "self");
}

static bl_value bitwise(op_call *c) {
    if (bl_same(bl_dtype_of(result_like(c, 0)), BL_BOOL)) {
        bl_value x = onnx_cast(c, c->args[0], BL_BOOL);
        bl_value operands =
            c->op->param_count == 1 ? BL_TUPLE(x) : BL_TUPLE(x, onnx_cast(c, c->args[1], BL_BOOL));
        return emit_typed(c, onnx_rule_of(c)->name + strlen("Bitwise"), operands, BL_NONE, BL_BOOL);
    }
    onnx_require(c, 18);
    return emit_elementwise(c);
}

/* In libtorch, that of NaN is 0. */
static bl_value sign(op_call *c) {
    bl_value x = operand(c, "self"), sign = EMIT(c, "Sign", x);
    return is_floating(arg(c, "self")) ? EMIT(c, "Where", EMIT_BOOL(c, "IsNaN", x), 0, sign) : sign;
}

/* Runtimes approximate Tanh to a few units of 1's last place, and overshoot 1. Near there that is
 * all of 1 - tanh(x)^2, so the tails are computed from their distance to 1. */
static bl_value hyperbolic_tangent(op_call *c) {
    bl_value x = operand(c, "self"), size = EMIT(c, "Abs", x);
    bl_value gap = EMIT(c, "Div", 2, EMIT(c, "Add", EMIT(c, "Exp", EMIT(c, "Add", size, size)), 1));
    bl_value tail = EMIT(c, "Mul", EMIT(c, "Sign", x), EMIT(c, "Sub", 1, gap));
    bl_value one = onnx_cast(c, bl_int(1), working_dtype(result_like(c, 0)));
    return EMIT(c, "Where", EMIT_BOOL(c, "Greater", size, one), tail, EMIT(c, "Tanh", x));
}

/* Defined ------------------------------------------------------------------------------------ */

static bl_value reciprocal_root(op_call *c) {
    return bl_reciprocal(bl_sqrt(promoted(c, "self")));
}

static bl_value fraction(op_call *c) {
    return bl_sub(arg(c, "self"), bl_trunc(arg(c, "self")));
}

static bl_value power_of_two(op_call *c) {
    return bl_pow_Scalar(2, promoted(c, "self"));
}

/* Exact at the powers of the base, so that its floor counts digits. */
static bl_value logarithm(op_call *c) {
    double base = onnx_rule_of(c)->number;
    bl_value x = cast(promoted(c, "self"), BL_FLOAT64), plain = bl_div(bl_log(x), log(base));
    if (dtype_size(result_like(c, 0)) < dtype_size(x))
        return plain;
    bl_value whole = bl_round(plain);
    return bl_where(bl_eq(bl_pow_Scalar(base, whole), x), whole, plain);
}

/* Near 0, the quotient cancels the error of rounding 1 + x. */
static bl_value log_of_one_plus(op_call *c) {
    bl_value x = promoted(c, "self"), sum = bl_add(x, 1), plain = bl_log(sum);
    bl_value corrected = bl_where(bl_eq(sum, 1), x, bl_mul(plain, bl_div(x, bl_sub(sum, 1))));
    return bl_where(bl_lt(bl_abs(x), 0.5), corrected, plain);
}

/* Near 0, likewise. */
static bl_value exp_minus_one(op_call *c) {
    bl_value x = promoted(c, "self"), power = bl_exp(x), plain = bl_sub(power, 1);
    bl_value corrected = bl_where(bl_eq(power, 1), x, bl_mul(plain, bl_div(x, bl_log(power))));
    return bl_where(bl_lt(bl_abs(x), 0.5), corrected, plain);
}

static bl_value to_radians(op_call *c) {
    return bl_mul(promoted(c, "self"), M_PI / 180);
}

static bl_value to_degrees(op_call *c) {
    return bl_mul(promoted(c, "self"), 180 / M_PI);
}

static bl_value sinc(op_call *c) {
    bl_value angle = bl_mul(promoted(c, "self"), M_PI);
    return bl_where(bl_eq(angle, 0), 1, bl_div(bl_sin(angle), angle));
}

static bl_value logit(op_call *c) {
    bl_value x = promoted(c, "self");
    if (has_arg(c, "eps") && arg_float(c, "eps") >= 0)
        x = bl_clamp(x, arg(c, "eps"), 1 - arg_float(c, "eps"));
    return bl_log(bl_div(x, bl_rsub(x, 1)));
}

static bl_value is_nan(op_call *c) {
    return bl_ne(arg(c, "self"), arg(c, "self"));
}

static bl_value is_positive_infinity(op_call *c) {
    return bl_eq(arg(c, "self"), INFINITY);
}

static bl_value is_negative_infinity(op_call *c) {
    return bl_eq(arg(c, "self"), -INFINITY);
}

static bl_value is_infinite(op_call *c) {
    return bl_logical_or(is_positive_infinity(c), is_negative_infinity(c));
}

/* Only the reciprocal tells -0 from 0. */
static bl_value sign_bit(op_call *c) {
    bl_value x = arg(c, "self"), negative = bl_lt(x, 0);
    return is_floating(x) ? bl_logical_or(negative, bl_lt(bl_reciprocal(x), 0)) : negative;
}

static bl_value copy_sign(op_call *c) {
    bl_value flips = cast(bl_signbit(promoted(c, "other")), working_dtype(result_like(c, 0)));
    return bl_mul(bl_abs(promoted(c, "self")), bl_rsub(flips, 1, 2));
}

static bl_value nan_to_number(op_call *c) {
    bl_value x = arg(c, "self");
    if (!is_floating(x))
        return x;
    bl_value largest = bl_float(dtype_size(x) == 8                    ? DBL_MAX
                                : dtype_size(x) == 4                  ? FLT_MAX
                                : bl_same(bl_dtype_of(x), BL_FLOAT16) ? 0x1.ffcp15
                                                                      : 0x1.fep127);
    bl_value y = bl_masked_fill(x, bl_isnan(x), arg_float(c, "nan"));
    y = bl_masked_fill(y, bl_isposinf(x), has_arg(c, "posinf") ? arg(c, "posinf") : largest);
    return bl_masked_fill(y, bl_isneginf(x),
                          has_arg(c, "neginf") ? arg_float(c, "neginf") : -bl_as_float(largest));
}

static bl_value add_product(op_call *c) {
    bl_value product = bl_mul(promoted(c, "tensor1"), promoted(c, "tensor2"));
    return bl_add(promoted(c, "self"), product, arg(c, "value"));
}

static bl_value add_quotient(op_call *c) {
    bl_value quotient = bl_div(promoted(c, "tensor1"), promoted(c, "tensor2"));
    return bl_add(promoted(c, "self"), quotient, arg(c, "value"));
}

/* From the nearer end, which it then reaches exactly. */
static bl_value interpolate(op_call *c) {
    bl_value start = promoted(c, "self"), end = promoted(c, "end"), weight = promoted(c, "weight");
    bl_value span = bl_sub(end, start);
    return bl_where(bl_lt(bl_abs(weight), 0.5), bl_addcmul(start, weight, span),
                    bl_addcmul(end, bl_sub(weight, 1), span));
}

static bl_value ignoring_nan(op_call *c) {
    bl_value x = promoted(c, "self"), y = promoted(c, "other");
    bl_value chosen = strcmp(c->op->stem, "fmax") == 0 ? bl_maximum(x, y) : bl_minimum(x, y);
    return bl_where(bl_isnan(x), y, bl_where(bl_isnan(y), x, chosen));
}

static bl_value hypotenuse(op_call *c) {
    bl_value x = bl_abs(promoted(c, "self")), y = bl_abs(promoted(c, "other"));
    bl_value longer = bl_maximum(x, y);
    bl_value ratio = bl_where(bl_eq(x, y), 1, bl_div(bl_minimum(x, y), longer));
    bl_value length = bl_mul(longer, bl_sqrt(bl_add(bl_mul(ratio, ratio), 1)));
    return bl_where(bl_logical_or(bl_isposinf(x), bl_isposinf(y)), INFINITY, length);
}

static bl_value log_of_added_exps(op_call *c) {
    bl_value x = promoted(c, "self"), y = promoted(c, "other");
    bl_value gap = bl_where(bl_eq(x, y), 0, bl_abs(bl_sub(x, y)));
    return bl_add(bl_maximum(x, y), bl_log1p(bl_exp(bl_neg(gap))));
}

static bl_value times_log(op_call *c) {
    bl_value x = promoted(c, "self"), y = promoted(c, "other");
    bl_value logarithm = strcmp(c->op->stem, "xlogy") == 0 ? bl_log(y) : bl_log1p(y);
    return bl_where(bl_logical_and(bl_eq(x, 0), bl_eq(y, y)), 0, bl_mul(x, logarithm));
}

static bl_value angle_of_point(op_call *c) {
    bl_value y = promoted(c, "self"), x = promoted(c, "other");
    bl_value slope =
        bl_where(bl_eq(bl_abs(y), bl_abs(x)), bl_sign(bl_abs(y)), bl_abs(bl_div(y, x)));
    bl_value angle = bl_atan(slope);
    return bl_copysign(bl_where(bl_signbit(x), bl_rsub(angle, M_PI), angle), y);
}

static bl_value unit_step(op_call *c) {
    bl_value x = arg(c, "self");
    return bl_where(bl_eq(x, 0), arg(c, "values"), cast(bl_gt(x, 0), x));
}

static const onnx_entry table[] = {
    {"add.Tensor", EMITTED(add)},
    {"add.Scalar", EMITTED(add)},
    {"sub.Tensor", EMITTED(subtract)},
    {"sub.Scalar", EMITTED(subtract)},
    {"rsub.Tensor", EMITTED(subtract_from)},
    {"rsub.Scalar", EMITTED(subtract_from)},
    {"maximum", OPERATOR("Max")},
    {"minimum", OPERATOR("Min")},
    {"fmax", COMPOSED(ignoring_nan)},
    {"fmin", COMPOSED(ignoring_nan)},
    {"clamp", EMITTED(clamp)},
    {"clamp.Tensor", EMITTED(clamp)},
    {"clamp_min", EMITTED(clamp)},
    {"clamp_min.Tensor", EMITTED(clamp)},
    {"clamp_max", EMITTED(clamp)},
    {"clamp_max.Tensor", EMITTED(clamp)},
    {"addcmul", COMPOSED(add_product)},
    {"addcdiv", COMPOSED(add_quotient)},
    {"lerp.Scalar", COMPOSED(interpolate)},
    {"lerp.Tensor", COMPOSED(interpolate)},
    {"hypot", COMPOSED(hypotenuse)},
    {"atan2", COMPOSED(angle_of_point)},
    {"copysign.Tensor", COMPOSED(copy_sign)},
    {"copysign.Scalar", COMPOSED(copy_sign)},
    {"heaviside", COMPOSED(unit_step)},
    {"logaddexp", COMPOSED(log_of_added_exps)},
    {"xlogy.Tensor", COMPOSED(times_log)},
    {"xlogy.Scalar_Self", COMPOSED(times_log)},
    {"xlogy.Scalar_Other", COMPOSED(times_log)},
    {"special_xlog1py", COMPOSED(times_log)},
    {"special_xlog1py.self_scalar", COMPOSED(times_log)},
    {"special_xlog1py.other_scalar", COMPOSED(times_log)},

    {"abs", OPERATOR("Abs")},
    {"neg", OPERATOR("Neg")},
    {"sign", EMITTED(sign)},
    {"sgn", EMITTED(sign)},
    {"reciprocal", OPERATOR("Reciprocal")},
    {"sqrt", OPERATOR("Sqrt")},
    {"rsqrt", COMPOSED(reciprocal_root)},
    {"exp", OPERATOR("Exp")},
    {"exp2", COMPOSED(power_of_two)},
    {"expm1", COMPOSED(exp_minus_one)},
    {"log", OPERATOR("Log")},
    {"log2", {.define = logarithm, .number = 2}},
    {"log10", {.define = logarithm, .number = 10}},
    {"log1p", COMPOSED(log_of_one_plus)},
    {"logit", COMPOSED(logit)},
    {"erf", OPERATOR("Erf")},
    {"sin", OPERATOR("Sin")},
    {"cos", OPERATOR("Cos")},
    {"tan", OPERATOR("Tan")},
    {"asin", OPERATOR("Asin")},
    {"acos", OPERATOR("Acos")},
    {"atan", OPERATOR("Atan")},
    {"sinh", OPERATOR("Sinh")},
    {"cosh", OPERATOR("Cosh")},
    {"tanh", EMITTED(hyperbolic_tangent)},
    {"asinh", OPERATOR("Asinh")},
    {"acosh", OPERATOR("Acosh")},
    {"atanh", OPERATOR("Atanh")},
    {"sinc", COMPOSED(sinc)},
    {"deg2rad", COMPOSED(to_radians)},
    {"rad2deg", COMPOSED(to_degrees)},
    {"floor", EMITTED_WITH(rounding, "Floor")},
    {"ceil", EMITTED_WITH(rounding, "Ceil")},
    {"round", EMITTED_WITH(rounding, "Round")},
    {"frac", COMPOSED(fraction)},
    {"nan_to_num", COMPOSED(nan_to_number)},

    {"eq.Tensor", COMPARISON("Equal")},
    {"eq.Scalar", COMPARISON("Equal")},
    {"ne.Tensor", EMITTED_WITH(not_equal, "Equal")},
    {"ne.Scalar", EMITTED_WITH(not_equal, "Equal")},
    {"lt.Tensor", COMPARISON("Less")},
    {"lt.Scalar", COMPARISON("Less")},
    {"le.Tensor", COMPARISON("LessOrEqual")},
    {"le.Scalar", COMPARISON("LessOrEqual")},
    {"gt.Tensor", COMPARISON("Greater")},
    {"gt.Scalar", COMPARISON("Greater")},
    {"ge.Tensor", COMPARISON("GreaterOrEqual")},
    {"ge.Scalar", COMPARISON("GreaterOrEqual")},
    {"isnan", COMPOSED(is_nan)},
    {"isinf", COMPOSED(is_infinite)},
    {"isposinf", COMPOSED(is_positive_infinity)},
    {"isneginf", COMPOSED(is_negative_infinity)},
    {"signbit", COMPOSED(sign_bit)},
    {"logical_and", LOGICAL("And")},
    {"logical_or", LOGICAL("Or")},
    {"logical_xor", LOGICAL("Xor")},
    {"logical_not", LOGICAL("Not")},
    {"bitwise_and.Tensor", EMITTED_WITH(bitwise, "BitwiseAnd")},
    {"bitwise_and.Scalar", EMITTED_WITH(bitwise, "BitwiseAnd")},
    {"bitwise_and.Scalar_Tensor", EMITTED_WITH(bitwise, "BitwiseAnd")},
    {"bitwise_or.Tensor", EMITTED_WITH(bitwise, "BitwiseOr")},
    {"bitwise_or.Scalar", EMITTED_WITH(bitwise, "BitwiseOr")},
    {"bitwise_or.Scalar_Tensor", EMITTED_WITH(bitwise, "BitwiseOr")},
    {"bitwise_xor.Tensor", EMITTED_WITH(bitwise, "BitwiseXor")},
    {"bitwise_xor.Scalar", EMITTED_WITH(bitwise, "BitwiseXor")},
    {"bitwise_xor.Scalar_Tensor", EMITTED_WITH(bitwise, "BitwiseXor")},
    {"bitwise_not", EMITTED_WITH(bitwise, "BitwiseNot")},
    {"where.self", EMITTED(where)},
    {"masked_fill.Scalar", EMITTED(masked_fill)},
    {"masked_fill.Tensor", EMITTED(masked_fill)},
};
ONNX_RULES(table);
