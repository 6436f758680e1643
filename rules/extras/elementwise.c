/* Elementwise functions that libtorch lacks, from its ops and with derivative rules of their own.
 */
#include "value/tensor.h"

#include <batchlift/custom.h>
#include <batchlift/elementwise.h>
#include <batchlift/ops.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* A third is not exact in binary; one Newton step removes the error that this causes. */
static bl_value real_cube_root(bl_value x) {
    bl_value root = bl_copysign(bl_pow(bl_abs(x), 1.0 / 3), x);
    bl_value excess = bl_sub(root, bl_div(x, bl_square(root)));
    return bl_where(bl_isfinite(excess), bl_sub(root, bl_div(excess, 3)), root);
}

static bl_value cube_root(bl_value args, void *unused) {
    (void)unused;
    bl_value x = bl_at(args, 0);
    return is_complex(x) ? bl_polar(real_cube_root(bl_abs(x)), bl_div(bl_angle(x), 3))
                         : real_cube_root(x);
}

static bl_value cube_root_jvp(bl_value args, void *unused) {
    (void)unused;
    return bl_div(bl_at(bl_at(args, 2), 0), bl_mul(bl_square(bl_at(args, 1)), 3));
}

bl_value bl_cbrt(bl_value x) {
    if (!is_tensor(x) || !(is_floating(x) || is_complex(x)))
        return fail_kind(x, "the argument of cbrt", "a floating tensor, real or complex");
    bl_scope scope = bl_enter();
    bl_value f = bl_custom(bl_fn(cube_root, NULL), .jvp = bl_fn(cube_root_jvp, NULL));
    return bl_leave(scope, BL_CALL(f, x));
}

typedef struct float_format {
    const char *name, *same_size_integer;
    int exponent_bits, mantissa_bits;
} float_format;

static const float_format *format_of(bl_value x) {
    static const float_format formats[] = {{"float16", "int16", 5, 10},
                                           {"bfloat16", "int16", 8, 7},
                                           {"float32", "int32", 8, 23},
                                           {"float64", "int64", 11, 52}};
    for (size_t i = 0; is_tensor(x) && i < COUNT_OF(formats); i++)
        if (strcmp(dtype_name(x), formats[i].name) == 0)
            return &formats[i];
    return NULL;
}

/* Adds just under half of the last place that is kept, or half if that place is odd. A carry runs
 * into the exponent, as it should. */
static bl_value round_mantissa(bl_value x, int64_t dropped) {
    bl_value bits = bl_view(x, bl_dtype(format_of(x)->same_size_integer));
    bl_value odd = bl_bitwise_and(bl_bitwise_right_shift(bits, dropped), 1);
    int64_t last_place = (int64_t)1 << dropped;
    bits = bl_bitwise_and(bl_add(bits, bl_add(odd, last_place / 2 - 1)), -last_place);
    return bl_where(bl_isnan(x), x, bl_view(bits, bl_dtype_of(x)));
}

/* The state is (exponent bits, mantissa bits). */
static bl_value narrowed(bl_value state, bl_value args) {
    bl_value x = bl_at(args, 0);
    TRY(x);
    const float_format *own = format_of(x);
    int64_t exponent_bits = bl_as_int(items_of(state)[0]);
    int64_t dropped = own->mantissa_bits - bl_as_int(items_of(state)[1]);
    x = dropped > 0 ? round_mantissa(x, dropped) : bl_clone(x);
    if (exponent_bits >= own->exponent_bits)
        return x;
    int bias = (1 << (exponent_bits - 1)) - 1;
    bl_value size = bl_abs(x);
    return bl_where(bl_ge(size, ldexp(1, bias + 1)), bl_mul(x, (double)INFINITY),
                    bl_where(bl_lt(size, ldexp(1, 1 - bias)), bl_mul(x, 0), x));
}

static bl_value same_tangent(bl_value args, void *unused) {
    (void)unused;
    return bl_clone(bl_at(bl_at(args, 2), 0));
}

bl_value bl_reduce_precision(bl_value x, int64_t exponent_bits, int64_t mantissa_bits) {
    if (!format_of(x))
        return fail_kind(x, "the argument of reduce_precision",
                         "a float16, bfloat16, float32 or float64 tensor");
    if (exponent_bits < 1 || mantissa_bits < 0)
        return fail("reduce_precision needs at least 1 exponent bit and 0 mantissa bits, not "
                    "%" PRId64 " and %" PRId64,
                    exponent_bits, mantissa_bits);
    bl_scope scope = bl_enter();
    bl_value f = function_with_state(narrowed, BL_TUPLE(exponent_bits, mantissa_bits));
    return bl_leave(scope, BL_CALL(bl_custom(f, .jvp = bl_fn(same_tangent, NULL)), x));
}

/* An integer tensor's bits, in the low end of an int64. */
static bl_value widened_bits(bl_value x, const char *what) {
    if (!is_tensor(x) ||
        (strncmp(dtype_name(x), "int", 3) != 0 && strncmp(dtype_name(x), "uint", 4) != 0))
        return fail_kind(x, what, "an integer tensor");
    return bl_bitwise_and(cast(x, BL_INT64), (int64_t)(UINT64_MAX >> (64 - 8 * dtype_size(x))));
}

/* Sums neighbouring fields of 1, 2, 4, ... bits. */
static bl_value count_ones(bl_value bits) {
    for (int width = 1; width < 64; width *= 2) {
        int64_t low_fields = (int64_t)(UINT64_MAX / (((uint64_t)1 << width) + 1));
        bits = bl_add(bl_bitwise_and(bits, low_fields),
                      bl_bitwise_and(bl_bitwise_right_shift(bits, width), low_fields));
    }
    return bits;
}

bl_value bl_popcount(bl_value x) {
    bl_scope scope = bl_enter();
    bl_value count = count_ones(widened_bits(x, "the argument of popcount"));
    return bl_leave(scope, bl_failed(count) ? count : cast(count, x));
}

bl_value bl_count_leading_zeros(bl_value x) {
    bl_scope scope = bl_enter();
    bl_value bits = widened_bits(x, "the argument of count_leading_zeros");
    for (int shift = 1; shift < 64; shift *= 2) /* sets all bits below the highest */
        bits = bl_bitwise_or(bits, bl_bitwise_right_shift(bits, shift));
    return bl_leave(scope,
                    bl_failed(bits) ? bits : cast(bl_rsub(count_ones(bits), 8 * dtype_size(x)), x));
}
