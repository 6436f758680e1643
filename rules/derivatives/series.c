/* sinc, the scaled error functions and the Bessel functions, most of which libtorch takes for
 * constants. Their slopes have closed forms that cancel near zero or far from it. There a power
 * series or an asymptotic one takes over. */
#include "kinds.h"

#include <math.h>

enum { MAX_TERMS = 16 };

static bl_value argument(const op_call *c) {
    return c->args[0];
}

static bool is_double(bl_value x) {
    return dtype_size(x) == 8;
}

/* 1 + r(1) z + r(1) r(2) z^2 + ..., by Horner's rule. */
static bl_value series(bl_value z, double (*r)(double k)) {
    double coefficients[MAX_TERMS] = {1};
    int count = is_double(z) ? MAX_TERMS : 10;
    for (int k = 1; k < count; k++) {
        coefficients[k] = coefficients[k - 1] * r(k);
    }
    bl_value sum = bl_float(coefficients[count - 1]);
    for (int k = count - 2; k >= 0; k--) {
        sum = bl_add(bl_mul(z, sum), coefficients[k]);
    }
    return sum;
}

/* Each branch gets x where it is taken, and a harmless number elsewhere. */
typedef struct split {
    bl_value is_far, near, far;
} split;

static split split_at(bl_value x, bl_value is_far, double harmless) {
    return (split){is_far, bl_where(is_far, 0.5, x), bl_where(is_far, x, harmless)};
}

/* Near zero ----------------------------------------------------------------------------------- */

static double sinc_ratio(double k) {
    return -PI * PI / (2 * k * (2 * k + 3));
}

static bl_value sinc_slope(op_call *c) {
    split x = split_at(argument(c), bl_gt(bl_abs(argument(c)), 0.5), 1);
    bl_value near = bl_mul(bl_mul(x.near, -PI * PI / 3), series(bl_square(x.near), sinc_ratio));
    bl_value far = bl_div(bl_sub(bl_cos(bl_mul(x.far, PI)), bl_sinc(x.far)), x.far);
    return bl_where(x.is_far, far, near);
}

static bl_value spherical_j0(op_call *c) {
    return bl_sinc(bl_div(argument(c), PI));
}

static double order_one_ratio(double k) {
    return 1 / (4 * k * (k + 1));
}

typedef enum bessel_kind { ORDINARY, MODIFIED, SCALED } bessel_kind;

/* f / x, where f is the value at x of J1, I1 or exp(-|x|) I1. */
static bl_value over_x(bl_value f, bl_value at, bessel_kind kind) {
    split x = split_at(at, bl_gt(bl_abs(at), 1), 1);
    bl_value z = bl_mul(bl_square(x.near), kind == ORDINARY ? -1 : 1);
    bl_value near = bl_mul(series(z, order_one_ratio), 0.5);
    near = kind == SCALED ? bl_mul(near, bl_exp(bl_neg(bl_abs(x.near)))) : near;
    return bl_where(x.is_far, bl_div(f, x.far), near);
}

static bl_value j0_slope(op_call *c) {
    return bl_neg(bl_special_bessel_j1(argument(c)));
}

static bl_value j1_slope(op_call *c) {
    return bl_sub(bl_special_bessel_j0(argument(c)), over_x(forward(c), argument(c), ORDINARY));
}

static bl_value y0_slope(op_call *c) {
    return bl_neg(bl_special_bessel_y1(argument(c)));
}

static bl_value y1_slope(op_call *c) {
    return bl_sub(bl_special_bessel_y0(argument(c)), bl_div(forward(c), argument(c)));
}

static bl_value i0_slope(op_call *c) {
    return bl_special_modified_bessel_i1(argument(c));
}

static bl_value i1_slope(op_call *c) {
    return bl_sub(bl_i0(argument(c)), over_x(forward(c), argument(c), MODIFIED));
}

static bl_value k0_slope(op_call *c) {
    return bl_neg(bl_special_modified_bessel_k1(argument(c)));
}

static bl_value k1_slope(op_call *c) {
    return bl_neg(bl_addcdiv(bl_special_modified_bessel_k0(argument(c)), forward(c), argument(c)));
}

/* Far from zero ------------------------------------------------------------------------------- */

/* Hankel's expansion of the order n, differentiated term by term. */
static double hankel_ratio(double n, double k) {
    return (4 * n * n - (2 * k - 1) * (2 * k - 1)) / (8 * k) * (2 * k + 1) / (2 * k - 1);
}

static double hankel_0(double k) {
    return hankel_ratio(0, k);
}

static double hankel_1(double k) {
    return hankel_ratio(1, k);
}

static split hankel_split(bl_value x, bl_value size) {
    return split_at(x, bl_gt(size, is_double(x) ? 25 : 10), 25);
}

/* The slope of exp(x) K(x) for x > 0, and with the sign -1, of pi exp(-x) I(x). */
static bl_value hankel_slope(bl_value x, double (*ratio)(double k), double sign) {
    bl_value inverse = bl_reciprocal(x);
    bl_value leading = bl_mul(bl_mul(inverse, bl_rsqrt(x)), -sqrt(PI / 8));
    return bl_mul(leading, series(bl_mul(inverse, sign), ratio));
}

static bl_value scaled_i0_slope(op_call *c) {
    split x = hankel_split(argument(c), bl_abs(argument(c)));
    bl_value near = bl_sub(bl_special_i1e(x.near), bl_mul(bl_sign(x.near), bl_special_i0e(x.near)));
    bl_value far = bl_mul(hankel_slope(bl_abs(x.far), hankel_0, -1), bl_div(bl_sign(x.far), PI));
    return bl_where(x.is_far, far, near);
}

static bl_value scaled_i1_slope(op_call *c) {
    split x = hankel_split(argument(c), bl_abs(argument(c)));
    bl_value i1 = bl_special_i1e(x.near);
    bl_value near = bl_sub(bl_sub(bl_special_i0e(x.near), over_x(i1, x.near, SCALED)), bl_abs(i1));
    return bl_where(x.is_far, bl_div(hankel_slope(bl_abs(x.far), hankel_1, -1), PI), near);
}

static bl_value scaled_k0_slope(op_call *c) {
    split x = hankel_split(argument(c), argument(c));
    bl_value near = bl_sub(bl_special_scaled_modified_bessel_k0(x.near),
                           bl_special_scaled_modified_bessel_k1(x.near));
    return bl_where(x.is_far, hankel_slope(x.far, hankel_0, 1), near);
}

static bl_value scaled_k1_slope(op_call *c) {
    split x = hankel_split(argument(c), argument(c));
    bl_value k1 = bl_special_scaled_modified_bessel_k1(x.near);
    bl_value near =
        bl_sub(k1, bl_addcdiv(bl_special_scaled_modified_bessel_k0(x.near), k1, x.near));
    return bl_where(x.is_far, hankel_slope(x.far, hankel_1, 1), near);
}

static double erfcx_ratio(double k) {
    return -(2 * k + 1) / 2;
}

static bl_value erfcx_slope(op_call *c) {
    split x = split_at(argument(c), bl_gt(argument(c), is_double(argument(c)) ? 10 : 5), 10);
    bl_value near = bl_sub(bl_mul(bl_mul(x.near, 2), bl_special_erfcx(x.near)), 2 / sqrt(PI));
    bl_value z = bl_square(bl_reciprocal(x.far));
    return bl_where(x.is_far, bl_mul(bl_div(z, -sqrt(PI)), series(z, erfcx_ratio)), near);
}

static double mills_ratio(double k) {
    return 1 - 2 * k;
}

/* The normal density over its integral. Past 40 it is zero in any precision. */
static bl_value log_ndtr_slope(op_call *c) {
    split x = split_at(argument(c), bl_lt(argument(c), is_double(argument(c)) ? -14 : -7), -14);
    x.near = bl_clamp_max(x.near, 40);
    bl_value exponent = bl_sub(bl_mul(bl_square(x.near), -0.5), bl_special_log_ndtr(x.near));
    bl_value far = bl_div(bl_neg(x.far), series(bl_square(bl_reciprocal(x.far)), mills_ratio));
    return bl_where(x.is_far, far, bl_div(bl_exp(exponent), sqrt(2 * PI)));
}

static const derivative_entry table[] = {
    {"sinc", SLOPE(sinc_slope)},
    {"special_spherical_bessel_j0", DEFINED(always, spherical_j0)},
    {"special_bessel_j0", SLOPE(j0_slope)},
    {"special_bessel_j1", SLOPE(j1_slope)},
    {"special_bessel_y0", SLOPE(y0_slope)},
    {"special_bessel_y1", SLOPE(y1_slope)},
    {"special_modified_bessel_i0", SLOPE(i0_slope)},
    {"special_modified_bessel_i1", SLOPE(i1_slope)},
    {"special_i1", SLOPE(i1_slope)},
    {"special_modified_bessel_k0", SLOPE(k0_slope)},
    {"special_modified_bessel_k1", SLOPE(k1_slope)},
    {"special_i0e", SLOPE(scaled_i0_slope)},
    {"special_i1e", SLOPE(scaled_i1_slope)},
    {"special_scaled_modified_bessel_k0", SLOPE(scaled_k0_slope)},
    {"special_scaled_modified_bessel_k1", SLOPE(scaled_k1_slope)},
    {"special_erfcx", SLOPE(erfcx_slope)},
    {"special_log_ndtr", SLOPE(log_ndtr_slope)},
    {"special_airy_ai", NOT_DIFFERENTIABLE("no op computes the slope of the Airy function")},
};
DERIVATIVE_RULES(table);
