/* Products, quotients, remainders and powers. Those of integers never pass through a float. */
#include "kinds.h"

#include <math.h>

static bool gives_floats(const op_call *c) {
    return is_floating(result_like(c, 0));
}

static bl_value zero(const op_call *c) {
    return onnx_cast(c, bl_int(0), working_dtype(result_like(c, 0)));
}

/* In half precision, libtorch does not round a single factor or divisor. */
static bool scales(const op_call *c) {
    bl_value other = arg(c, "other");
    return gives_floats(c) && (!is_tensor(other) || bl_numel(other) == 1);
}

static bl_value factor(const op_call *c) {
    return scales(c) ? onnx_cast(c, arg(c, "other"), working_dtype(result_like(c, 0)))
                     : operand(c, "other");
}

static bl_value multiply(op_call *c) {
    return EMIT(c, "Mul", operand(c, "self"), factor(c));
}

static bl_value divide(op_call *c) {
    return EMIT(c, "Div", operand(c, "self"), factor(c));
}

/* Remainders --------------------------------------------------------------------------------- */

/* With the sign of the dividend. For integers this is exact, where runtimes use a double. */
static bl_value rest_of(const op_call *c, bl_value x, bl_value y) {
    if (!gives_floats(c))
        return EMIT(c, "Sub", x, EMIT(c, "Mul", EMIT(c, "Div", x, y), y));
    return emit_operation(c, "Mod", BL_TUPLE(x, y), BL_DICT("fmod", 1));
}

static bl_value is_opposed(const op_call *c, bl_value rest, bl_value y) {
    return EMIT_BOOL(c, "Less", EMIT(c, "Mul", rest, EMIT(c, "Sign", y)), zero(c));
}

static bl_value truncated_remainder(op_call *c) {
    return rest_of(c, operand(c, "self"), operand(c, "other"));
}

/* With the sign of the divisor. */
static bl_value floored_remainder(op_call *c) {
    bl_value x = operand(c, "self"), y = operand(c, "other");
    if (!gives_floats(c))
        return EMIT(c, "Mod", x, y);
    bl_value rest = rest_of(c, x, y);
    return EMIT(c, "Where", is_opposed(c, rest, y), EMIT(c, "Add", rest, y), rest);
}

/* Rounded quotients -------------------------------------------------------------------------- */

static bl_value floor_divide(op_call *c) {
    bl_value x = operand(c, "self"), y = factor(c), rest = rest_of(c, x, y);
    bl_value borrow = onnx_cast(c, is_opposed(c, rest, y), working_dtype(result_like(c, 0)));
    bl_value plain = EMIT(c, "Div", x, y);
    if (!gives_floats(c))
        return EMIT(c, "Sub", plain, borrow);
    /* A whole number but for rounding. By zero, there is no remainder. */
    bl_value near = EMIT(c, "Sub", EMIT(c, "Div", EMIT(c, "Sub", x, rest), y), borrow);
    bl_value below = EMIT(c, "Floor", near), excess = EMIT(c, "Sub", near, below);
    bl_value rises = EMIT_BOOL(c, "Greater", EMIT(c, "Sub", excess, 0.5), zero(c));
    return EMIT(c, "Where", EMIT_BOOL(c, "Equal", y, zero(c)), plain,
                EMIT(c, "Where", rises, EMIT(c, "Ceil", near), below));
}

static bl_value toward_zero(const op_call *c, bl_value x) {
    if (!gives_floats(c))
        return x;
    return EMIT(c, "Where", EMIT_BOOL(c, "Greater", x, zero(c)), EMIT(c, "Floor", x),
                EMIT(c, "Ceil", x));
}

static bl_value integer_part(op_call *c) {
    return toward_zero(c, operand(c, "self"));
}

static bl_value divide_with_mode(op_call *c) {
    bl_value mode = arg(c, "rounding_mode"), like = result_like(c, 0);
    if (bl_same(mode, bl_string("floor")))
        return floor_divide(c);
    bl_value quotient = divide(c);
    if (is_none(mode))
        return quotient;
    if (!scales(c))
        quotient = onnx_cast(c, onnx_cast(c, quotient, like), working_dtype(like));
    return toward_zero(c, quotient);
}

/* Powers ------------------------------------------------------------------------------------- */

/* Given as a number, 0.5 means the square root, which differs at -inf; but not for float16. */
static bool is_root(const op_call *c) {
    return !is_tensor(arg(c, "exponent")) && fabs(arg_float(c, "exponent")) == 0.5 &&
           !bl_same(bl_dtype_of(result_like(c, 0)), BL_FLOAT16);
}

static bl_value power(op_call *c) {
    return gives_floats(c) && !is_root(c) ? emit_elementwise(c) : DECLINE;
}

/* By squaring, for each bit that the exponent can have. A negative one leaves only 1 and -1. */
static bl_value power_by_tensor(bl_value base, bl_value exponent) {
    bl_value result = bl_ones_like(base), square = base, left = exponent;
    for (size_t bit = 0; bit < 8 * dtype_size(exponent); bit++) {
        result = bl_where(bl_eq(bl_remainder(left, 2), 1), bl_mul(result, square), result);
        square = bl_mul(square, square);
        left = bl_div_Scalar_mode(left, 2, "trunc");
    }
    return bl_where(bl_logical_and(bl_lt(exponent, 0), bl_ne(bl_abs(base), 1)), 0, result);
}

static bl_value exact_power(op_call *c) {
    bl_value base = promoted(c, "self");
    if (is_root(c))
        return arg_float(c, "exponent") > 0 ? bl_sqrt(base) : bl_rsqrt(base);
    if (is_tensor(arg(c, "exponent")))
        return power_by_tensor(base, promoted(c, "exponent"));
    bl_value result = bl_ones_like(base);
    for (int64_t left = arg_int(c, "exponent"); left > 0; left /= 2, base = bl_mul(base, base))
        result = left % 2 ? bl_mul(result, base) : result;
    return result;
}

static const onnx_entry table[] = {
    {"mul.Tensor", EMITTED(multiply)},
    {"mul.Scalar", EMITTED(multiply)},
    {"div.Tensor", EMITTED(divide)},
    {"div.Scalar", EMITTED(divide)},
    {"div.Tensor_mode", EMITTED(divide_with_mode)},
    {"div.Scalar_mode", EMITTED(divide_with_mode)},
    {"floor_divide", EMITTED(floor_divide)},
    {"floor_divide.Scalar", EMITTED(floor_divide)},
    {"fmod.Tensor", EMITTED(truncated_remainder)},
    {"fmod.Scalar", EMITTED(truncated_remainder)},
    {"remainder.Tensor", EMITTED(floored_remainder)},
    {"remainder.Scalar", EMITTED(floored_remainder)},
    {"remainder.Scalar_Tensor", EMITTED(floored_remainder)},
    {"pow.Tensor_Tensor", {power, exact_power, "Pow"}},
    {"pow.Tensor_Scalar", {power, exact_power, "Pow"}},
    {"pow.Scalar", {power, exact_power, "Pow"}},
    {"trunc", EMITTED(integer_part)},
};
ONNX_RULES(table);
