/* Elementwise functions that libtorch lacks. They are made of its ops, so they work on any device
 * and under every transform. Each gives a new tensor of its argument's shape and dtype.
 * Ownership and errors: see value.h. */
#ifndef BATCHLIFT_ELEMENTWISE_H
#define BATCHLIFT_ELEMENTWISE_H

#include <batchlift/value.h>

/* The real cube root of a floating tensor, negative for a negative element; or the principal one
 * of a complex tensor. */
BL_API bl_value bl_cbrt(bl_value x);

/* Rounds a float16, bfloat16, float32 or float64 tensor to a format with that many bits, at least 1
 * and 0, with ties to even. What is too large for it becomes infinite, and what is below its
 * smallest normal number zero, unless the dtype has no more exponent bits than that itself. As for
 * a cast, the derivative is 1. */
BL_API bl_value bl_reduce_precision(bl_value x, int64_t exponent_bits, int64_t mantissa_bits);

/* For an integer tensor: the number of bits that are set, and of zeros above the highest one. */
BL_API bl_value bl_popcount(bl_value x);
BL_API bl_value bl_count_leading_zeros(bl_value x);

#endif
