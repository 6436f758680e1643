/* Elementary functions of vectors, good to a few units in the last place. NaN stays NaN. */
#ifndef COMPILE_KERNELS_ELEMENTARY_H
#define COMPILE_KERNELS_ELEMENTARY_H

#include "compile/kernels/vector.h"

#include <float.h>
#include <math.h>

/* ln 2 in two parts. The first has few bits, so its products with exponents are exact. */
#define LN2_HIGH 0.693359375F
#define LN2_LOW (-2.12194440e-4F)

INLINE vec vec_abs(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

INLINE vec with_sign_of(vec magnitude, vec x) {
    return (vec)((ivec)magnitude | ((ivec)x & INT32_MIN));
}

INLINE ivec is_nan(vec x) {
    return x != x; // NOLINT(misc-redundant-expression)
}

INLINE vec vec_max(vec a, vec b) {
    return choose(a >= b, a, choose(is_nan(a), a, b));
}

INLINE vec vec_min(vec a, vec b) {
    return choose(a <= b, a, choose(is_nan(a), a, b));
}

INLINE vec vec_sqrt(vec x) {
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

INLINE vec power_of_two(ivec n) {
    return (vec)((n + 127) << 23);
}

/* For x = n ln 2 + r with |r| <= ln 2 / 2, gives e^r - 1 by its series. |x| is at most 200. */
INLINE vec reduced_expm1(vec x, ivec *n) {
    const vec rounder = splat(0x1.8p23F);
    vec shifted = x * 1.44269504F + rounder, whole = shifted - rounder;
    *n = ((ivec)choose(is_nan(x), rounder, shifted)) - (ivec)rounder;
    vec r = x - whole * LN2_HIGH - whole * LN2_LOW;
    vec tail = ((r * (1.F / 5040) + 1.F / 720) * r + 1.F / 120) * r + 1.F / 24;
    return ((tail * r + 1.F / 6) * r + 0.5F) * (r * r) + r;
}

INLINE vec vec_exp(vec x) {
    ivec vanishes = x < -104.F, n;
    x = choose(vanishes, splat(0), choose(x > 89.F, splat(89), x));
    vec near_one = reduced_expm1(x, &n) + 1;
    /* In two halves, since 2^n itself may be out of range. */
    return choose(vanishes, splat(0), near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

/* tanh x = t / (t + 2) with t = e^2x - 1, which loses nothing near 0. */
INLINE vec vec_tanh(vec x) {
    vec twice = 2 * vec_abs(x);
    ivec n;
    vec small = reduced_expm1(choose(twice > 20.F, splat(20), twice), &n);
    vec t = small * power_of_two(n) + (power_of_two(n) - 1);
    return with_sign_of(t / (t + 2), x);
}

/* With x = m 2^e and m within a factor of sqrt 2 of 1, ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec vec_log(vec x) {
    ivec tiny = x < FLT_MIN;
    ivec bits = (ivec)vec_abs(choose(tiny, x * 0x1p24F, x)) - (ivec)splat(0.70710678F);
    vec e = __builtin_convertvector((bits >> 23) - (tiny & 24), vec);
    vec m = (vec)((bits & 0x7fffff) + (ivec)splat(0.70710678F));
    vec s = (m - 1) / (m + 1), z = s * s;
    vec tail = (((z * (2.F / 9) + 2.F / 7) * z + 2.F / 5) * z + 2.F / 3) * z;
    vec result = e * LN2_HIGH + (2 * s + (s * tail + e * LN2_LOW));
    result = choose(x < INFINITY, result, x);
    return choose(x < 0, splat(NAN), choose(x == 0, splat(-INFINITY), result));
}

/* Abramowitz and Stegun's 7.1.26. Its error is small beside 1, not beside the result. */
INLINE vec vec_erf(vec x) {
    vec t = 1 / (1 + 0.3275911F * vec_abs(x));
    vec series = ((1.061405429F * t - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F;
    vec square = x * x;
    ivec n;
    vec bell = reduced_expm1(choose(square > 20.F, splat(-20), -square), &n) + 1;
    return with_sign_of(vec_abs(1 - (series * t + 0.254829592F) * t * bell * power_of_two(n)), x);
}

#endif
