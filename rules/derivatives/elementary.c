/* Elementary functions whose formulas in libtorch overflow, cancel, or mask a term that a higher
 * order needs. */
#include "kinds.h"

#include <float.h>
#include <math.h>

/* sigmoid(z), whose own derivative y (1 - y) is accurate only for small y. */
static bl_value logistic(bl_value z) {
    return bl_where(bl_gt(z, 0), bl_rsub(bl_sigmoid(bl_neg(z)), 1), bl_sigmoid(z));
}

static bl_value shares_of_sum(const op_call *c, double log_of_base) {
    bl_value lead = bl_mul(bl_sub(arg(c, "self"), arg(c, "other")), log_of_base);
    return BL_TUPLE(logistic(lead), logistic(bl_neg(lead)));
}

static bl_value logaddexp_slopes(op_call *c) {
    return shares_of_sum(c, 1);
}

static bl_value logaddexp2_slopes(op_call *c) {
    return shares_of_sum(c, log(2));
}

static bl_value expm1_slope(op_call *c) {
    return bl_exp(arg(c, "self"));
}

static bl_value asinh_slope(op_call *c) {
    return bl_reciprocal(bl_hypot(arg(c, "self"), bl_ones_like(arg(c, "self"))));
}

static bl_value acosh_slope(op_call *c) {
    return bl_mul(bl_rsqrt(bl_sub(arg(c, "self"), 1)), bl_rsqrt(bl_add(arg(c, "self"), 1)));
}

/* Both are zero at the origin. */
static bl_value atan2_slopes(op_call *c) {
    bl_value y = arg(c, "self"), x = arg(c, "other");
    bl_value origin = bl_logical_and(bl_eq(x, 0), bl_eq(y, 0));
    bl_value radius = bl_where(origin, INFINITY, bl_hypot(bl_where(origin, 1, x), y));
    return BL_TUPLE(bl_div(bl_div(x, radius), radius), bl_div(bl_div(bl_neg(y), radius), radius));
}

static bool of_complex(const op_call *c) {
    return !is_real(c);
}

static bl_value angle(op_call *c) {
    return bl_atan2(bl_imag(arg(c, "self")), bl_real(arg(c, "self")));
}

/* libtorch's gradient reads the angle off the result, so it needs a positive `abs`. */
static bl_value polar(op_call *c) {
    bl_value radius = arg(c, "abs"), turn = arg(c, "angle");
    return bl_complex(bl_mul(radius, bl_cos(turn)), bl_mul(radius, bl_sin(turn)));
}

static bool is_real_and_nested(const op_call *c) {
    return is_real(c) && when_nested(c);
}

/* y x^(y - 1) is zero for y = 0, but still has the derivative 1 / x by y. There a base whose
 * negative powers would overflow is held constant, and one without a reciprocal is replaced. */
static bl_value slope_by_base(bl_value x, bl_value y) {
    double least = dtype_size(x) == 8 ? DBL_MIN : FLT_MIN;
    bl_value fixed = bl_detach(x), size = bl_abs(fixed);
    bl_value is_safe = bl_logical_or(bl_ne(y, 0), bl_ge(size, sqrt(least)));
    bl_value power = bl_pow(bl_where(is_safe, x, 1), bl_sub(y, 1));
    return bl_mul(y,
                  bl_where(is_safe, power, bl_reciprocal(bl_where(bl_ge(size, least), fixed, 1))));
}

static bl_value slope_by_exponent(bl_value x, bl_value y) {
    bl_value vanishes = bl_logical_and(bl_eq(x, 0), bl_ge(y, 0));
    return bl_mul(bl_pow(x, y), bl_log(bl_where(vanishes, 1, x)));
}

static bl_value pow_slopes(op_call *c) {
    bl_value x = arg(c, "self"), y = arg(c, "exponent");
    return BL_TUPLE(is_tracked(c, "self") ? slope_by_base(x, y) : BL_NONE,
                    is_tracked(c, "exponent") ? slope_by_exponent(x, y) : BL_NONE);
}

static bl_value log_sigmoid_slope(op_call *c) {
    return logistic(bl_neg(arg(c, "self")));
}

static const derivative_entry table[] = {
    {"logaddexp", SLOPE(logaddexp_slopes)},
    {"logaddexp2", SLOPE(logaddexp2_slopes)},
    {"log_sigmoid", SLOPE_IF(when_nested, log_sigmoid_slope)},
    {"expm1", SLOPE(expm1_slope)},
    {"asinh", SLOPE(asinh_slope)},
    {"acosh", SLOPE(acosh_slope)},
    {"atan2", SLOPE(atan2_slopes)},
    {"angle", DEFINED(of_complex, angle)},
    {"polar", DEFINED(always, polar)},
    {"pow.Tensor_Tensor", SLOPE_IF(is_real_and_nested, pow_slopes)},
};
DERIVATIVE_RULES(table);
