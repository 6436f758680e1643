/* Vectors of floats, as wide as the instruction set that this file is compiled for. */
#ifndef COMPILE_KERNELS_VECTOR_H
#define COMPILE_KERNELS_VECTOR_H

#include "compile/kernels/kernels.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

/* clang-format off */
#if defined(__AVX512F__)
#define VARIANT(name) name##_avx512
#define VARIANT_NAME "AVX-512"
enum { LANES = 16, PANEL_VECTORS = 4 };
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#define VARIANT(name) name##_avx2
#define VARIANT_NAME "AVX2"
enum { LANES = 8, PANEL_VECTORS = 2 };
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else /* SSE2 or NEON */
#define VARIANT(name) name##_baseline
#define VARIANT_NAME "128-bit"
enum { LANES = 4, PANEL_VECTORS = 2 };
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif
/* clang-format on */

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float aliasing_float __attribute__((may_alias));      /* it may be half of a double */
typedef int32_t ivec __attribute__((vector_size(4 * LANES))); /* a comparison gives 0 or -1 */

void VARIANT(run_map)(int64_t begin, int64_t end, void *run);
void VARIANT(run_product)(int64_t begin, int64_t end, void *run);
void VARIANT(run_product_double)(int64_t begin, int64_t end, void *run);
void VARIANT(run_max_pool)(int64_t begin, int64_t end, void *run);
void VARIANT(run_lanes_float)(int64_t worker, int64_t end, void *context);
void VARIANT(run_lanes_double)(int64_t worker, int64_t end, void *context);
void VARIANT(run_unpool)(int64_t begin, int64_t end, void *run);

/* to[r * pitch + c] = from[r * row_stride + c * column_stride] */
void VARIANT(copy_block)(float *to, int64_t pitch, const float *from, int64_t row_stride,
                         int64_t column_stride, int64_t rows, int64_t columns);

INLINE int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE vec splat(float x) {
    return x - (vec){0};
}

INLINE vec load(const float *from) {
    return *(const unaligned_vec *)from;
}

INLINE void store(float *to, vec x) {
    *(unaligned_vec *)to = x;
}

INLINE ivec first_lanes(int64_t count) {
    ivec index;
    UNROLLED for (int i = 0; i < LANES; i++) index[i] = i;
    return index < (int32_t)count;
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask));
}

/* These two touch `count` elements only, from 1 to LANES. The other lanes load as zeros. */
INLINE vec load_some(const float *from, int64_t count) {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#elif defined(__AVX2__)
    if (count == LANES)
        return load(from);
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
    if (count == LANES)
        return load(from);
    const aliasing_float *x = from;
    return (vec){x[0], count > 1 ? x[1] : 0, count > 2 ? x[2] : 0};
#endif
}

INLINE void store_some(float *to, vec x, int64_t count) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), x);
#else
    if (count == LANES) {
        store(to, x);
        return;
    }
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count)((aliasing_float *)to)[i] = x[i];
#endif
}

INLINE bool is_aligned(const float *address) {
    return (uintptr_t)address % sizeof(vec) == 0;
}

/* Stores at an aligned address without reading its cache line first. end_streams must follow. */
INLINE void stream(float *to, vec x) {
#if defined(__AVX512F__)
    _mm512_stream_ps(to, x);
#elif defined(__AVX2__)
    _mm256_stream_ps(to, x);
#elif defined(__SSE2__)
    _mm_stream_ps(to, x);
#else
    store(to, x);
#endif
}

INLINE void end_streams(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Adds each operand's share of position `index` in the loops [first, end) to `offsets`. */
INLINE void locate(const step *s, int first, int end, int64_t index, int64_t *offsets) {
    for (int d = end; d-- > first && index > 0;) {
        int64_t at = index % s->sizes[d];
        index /= s->sizes[d];
        for (int i = 0; i < s->operand_count; i++)
            offsets[i] += at * s->operands[i].strides[d];
    }
}

#endif
