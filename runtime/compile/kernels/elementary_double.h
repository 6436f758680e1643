/* Elementary functions of vectors of doubles, good to a few units in the last place. */
#ifndef COMPILE_KERNELS_ELEMENTARY_DOUBLE_H
#define COMPILE_KERNELS_ELEMENTARY_DOUBLE_H

#include "compile/kernels/vector.h"

#include <float.h>
#include <math.h>

enum { DOUBLE_LANES = LANES / 2 };

typedef double dvec __attribute__((vector_size(4 * LANES)));
typedef uint64_t bits __attribute__((vector_size(4 * LANES)));

/* Adding this rounds a number to an integer, which is then in the low bits. */
#define ROUNDER 0x1.8p52
#define SIGN_BIT 0x8000000000000000U

/* ln 2 in two parts. The first has few bits, so its products with exponents are exact. */
#define DOUBLE_LN2_HIGH 0x1.62e42feep-1
#define DOUBLE_LN2_LOW 0x1.a39ef35793c76p-33

#define IF(condition, yes, no) dchoose((bits)(condition), yes, no)

INLINE dvec dsplat(double x) {
    return x - (dvec){0};
}

INLINE dvec dchoose(bits mask, dvec yes, dvec no) {
    return (dvec)(((bits)yes & mask) | ((bits)no & ~mask));
}

INLINE dvec dvec_abs(dvec x) {
    return (dvec)((bits)x & ~SIGN_BIT);
}

/* The coefficients come highest first. */
INLINE dvec horner(dvec x, const double *coefficients, int count) {
    dvec sum = dsplat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}
#define POLYNOMIAL(x, ...)                                                                         \
    horner(x, (const double[]){__VA_ARGS__}, sizeof (const double[]){__VA_ARGS__} / sizeof(double))

/* `n` is a whole number. */
INLINE dvec two_to_the(dvec n) {
    return (dvec)((bits)(n + (ROUNDER + 1023)) << 52);
}

/* For x = n ln 2 + r with |r| <= ln 2 / 2, gives e^r - 1 by its series. */
INLINE dvec dreduced_expm1(dvec x, dvec *n) {
    *n = (x * M_LOG2E + ROUNDER) - ROUNDER;
    dvec r = x - *n * DOUBLE_LN2_HIGH - *n * DOUBLE_LN2_LOW, square = r * r;
    dvec even =
        POLYNOMIAL(square, 1. / 479001600, 1. / 3628800, 1. / 40320, 1. / 720, 1. / 24, 0.5);
    dvec odd = POLYNOMIAL(square, 1. / 6227020800, 1. / 39916800, 1. / 362880, 1. / 5040, 1. / 120,
                          1. / 6);
    return (odd * r + even) * square + r;
}

INLINE dvec dvec_exp(dvec x) {
    dvec n, near_one = dreduced_expm1(IF(x < -746, dsplat(0), IF(x > 710, dsplat(710), x)), &n) + 1;
    dvec half = (n * 0.5 + ROUNDER) - ROUNDER; /* 2^n itself may be out of range */
    return IF(x < -746, dsplat(0), near_one * two_to_the(half) * two_to_the(n - half));
}

/* For |x| of at most 700. */
INLINE dvec moderate_expm1(dvec x) {
    dvec n, small = dreduced_expm1(x, &n), scale = two_to_the(n);
    return small * scale + (scale - 1);
}

INLINE dvec dvec_expm1(dvec x) {
    return IF(dvec_abs(x) < 40, IF(x == 0, x, moderate_expm1(x)), dvec_exp(x) - 1);
}

/* tanh x = t / (t + 2) with t = e^2x - 1, which loses nothing near 0. */
INLINE dvec dvec_tanh(dvec x) {
    dvec twice = 2 * dvec_abs(x), t = moderate_expm1(IF(twice > 40, dsplat(40), twice));
    return (dvec)((bits)(t / (t + 2)) | ((bits)x & SIGN_BIT));
}

/* With x = m 2^e and m within a factor of sqrt 2 of 1, ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE dvec dvec_log(dvec x) {
    const bits root_half = (bits)dsplat(M_SQRT1_2);
    bits shifted = (bits)dvec_abs(IF(x < DBL_MIN, x * 0x1p54, x)) + ((bits)dsplat(1) - root_half);
    dvec e = (dvec)(shifted >> 52 | (bits)dsplat(0x1p52)) -
             IF(x < DBL_MIN, dsplat(0x1p52 + 1077), dsplat(0x1p52 + 1023));
    dvec m = (dvec)((shifted & 0xfffffffffffffU) + root_half), s = (m - 1) / (m + 1), z = s * s;
    dvec tail = z * POLYNOMIAL(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9,
                               2. / 7, 2. / 5, 2. / 3);
    dvec result =
        IF(x < INFINITY, e * DOUBLE_LN2_HIGH + (2 * s + (s * tail + e * DOUBLE_LN2_LOW)), x);
    return IF(x < 0, dsplat(NAN), IF(x == 0, dsplat(-INFINITY), result));
}

/* sin(x + quarter_turns * pi / 2). Pi / 2 is taken off in parts whose multiples are exact, as they
 * are up to 2^20; a lane past that goes to the C library. */
INLINE dvec turned_sine(dvec x, unsigned quarter_turns) {
    dvec shifted = x * M_2_PI + ROUNDER, n = shifted - ROUNDER;
    dvec r = x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2ep-69 -
             n * 0x1.b839a252049c1p-104;
    dvec z = r * r;
    dvec sine = r + r * z *
                        POLYNOMIAL(z, -1. / 1307674368000, 1. / 6227020800, -1. / 39916800,
                                   1. / 362880, -1. / 5040, 1. / 120, -1. / 6);
    dvec cosine = 1 + z * POLYNOMIAL(z, 1. / 20922789888000, -1. / 87178291200, 1. / 479001600,
                                     -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -0.5);
    bits quadrant = (bits)shifted + quarter_turns, is_far = (bits)(dvec_abs(x) > 0x1p20);
    dvec result = (dvec)((bits)dchoose(-(quadrant & 1), cosine, sine) ^ (quadrant & 2) << 62);
    uint64_t any_far = 0;
    UNROLLED for (int i = 0; i < DOUBLE_LANES; i++) any_far |= is_far[i];
    if (__builtin_expect(any_far != 0, 0)) {
        double all[DOUBLE_LANES];
        for (int i = 0; i < DOUBLE_LANES; i++)
            all[i] = !is_far[i] ? result[i] : quarter_turns ? cos(x[i]) : sin(x[i]);
        __builtin_memcpy(&result, all, sizeof result);
    }
    return quarter_turns ? result : IF(x == 0, x, result);
}

INLINE dvec dvec_sin(dvec x) {
    return turned_sine(x, 0);
}

INLINE dvec dvec_cos(dvec x) {
    return turned_sine(x, 1);
}

#endif
