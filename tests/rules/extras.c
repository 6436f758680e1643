/* The elementwise functions that libtorch lacks. */
#include "tests/support/support.h"

#include <math.h>

#define DOUBLES(...)                                                                               \
    bl_tensor(BL_FLOAT64, BL_TUPLE(COUNT_OF(((double[]){__VA_ARGS__}))), (double[]){__VA_ARGS__})

FUNCTION(cube_root) {
    return bl_cbrt(ARG(0));
}

FUNCTION(to_half_precision) {
    return bl_reduce_precision(ARG(0), 5, 10);
}

TEST(cbrt_is_exact_on_cubes_and_keeps_the_sign) {
    assert_close_within(bl_cbrt(DOUBLES(64, -125, 0x1p900, 0, -INFINITY, NAN)),
                        DOUBLES(4, -5, 0x1p300, 0, -INFINITY, NAN), 0);
    assert_close(bl_signbit(bl_cbrt(DOUBLES(0.0, -0.0))), bools("[false, true]"));
    assert_close(BL_CALL(bl_vmap(bl_grad(FN(cube_root))), DOUBLES(-8, 0)),
                 DOUBLES(1.0 / 12, INFINITY));
    assert_close(BL_CALL(bl_hessian(FN(cube_root)), f64("-1")), f64("0.22222"));
    assert_close_within(bl_cbrt(bl_complex(DOUBLES(-8, 2, 0), DOUBLES(0, -11, 0))),
                        bl_complex(DOUBLES(1, 2, 0), DOUBLES(sqrt(3), -1, 0)), 1e-14);
    assert_fails(bl_cbrt(i64("8")), "a floating tensor");
}

TEST(reduce_precision_rounds_overflows_and_flushes) {
    bl_value xs = DOUBLES(1 + 0x1p-11, 1 + 0x3p-11, 65519, -65520, 0x1p-14, -0x1p-15, NAN);
    bl_value rounded = DOUBLES(1, 1 + 0x1p-9, 65504, -INFINITY, 0x1p-14, 0, NAN);
    assert_close_within(BL_CALL(bl_vmap(FN(to_half_precision)), xs), rounded, 0);
    assert_close_within(bl_reduce_precision(cast(xs, BL_FLOAT32), 5, 10), cast(rounded, BL_FLOAT32),
                        0);
    assert_close_within(bl_reduce_precision(xs, 99, 99), xs, 0);
    assert_close(bl_reduce_precision(cast(f32("[1.3, 300]"), BL_BFLOAT16), 4, 1),
                 cast(DOUBLES(1.5, INFINITY), BL_BFLOAT16));
    assert_close(BL_CALL(bl_grad(FN(to_half_precision)), f32("0.1")), f32("1"));
    assert_fails(bl_reduce_precision(xs, 0, 3), "at least 1 exponent bit");
    assert_fails(bl_reduce_precision(i64("1"), 5, 3), "float64 tensor");
}

TEST_ROUNDS(bits_are_counted_within_the_dtype, 6) {
    const char *const names[] = {"int8", "uint8", "int16", "uint32", "int64", "uint64"};
    bl_value dtype = bl_dtype(names[_i]), xs = cast(i64("[0, 1, 88, -1, -2]"), dtype);
    double bits = 8 * (double)dtype_size(dtype);
    ck_assert(bl_same(bl_dtype_of(bl_popcount(xs)), dtype));
    assert_close(cast(bl_popcount(xs), BL_FLOAT64), DOUBLES(0, 1, 3, bits, bits - 1));
    assert_close(cast(bl_count_leading_zeros(xs), BL_FLOAT64),
                 DOUBLES(bits, bits - 1, bits - 7, 0, 0));
    assert_fails(bl_popcount(f32("1")), "an integer tensor");
    assert_fails(bl_count_leading_zeros(bools("true")), "an integer tensor");
}

TEST(zeta_has_derivatives_in_both_arguments) {
    bl_value zeta = bl_op("special_zeta"), both = BL_TUPLE(0, 1);
    assert_close_within(BL_CALL(bl_grad(zeta), f64("2"), 1), f64("-0.9375482543158438"), 1e-12);
    bl_value at = BL_TUPLE(f64("1.7"), f64("0.4")), along = BL_TUPLE(f64("0.5"), f64("-1"));
    assert_close(BL_CALL(bl_hvp(zeta, .argnums = both), at, along),
                 finite_difference(bl_grad(zeta, .argnums = both), at, along));
    at = BL_TUPLE(f64("[0.5, 1, 3]"), f64("[1, 1, -0.5]"));
    assert_close(bl_at(bl_apply(bl_vjp(zeta), at), 0), bl_apply(zeta, at));
}
