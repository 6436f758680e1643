/* Moves strided blocks of floats, and lists this instruction set's kernels. */
#include "compile/kernels/vector.h"

const kernels VARIANT(kernels) = {
    VARIANT_NAME,
    LANES,
    LANES * PANEL_VECTORS,
    {[STEP_MAP] = VARIANT(run_map),
     [STEP_PRODUCT] = VARIANT(run_product),
     [STEP_MAX_POOL] = VARIANT(run_max_pool),
     [STEP_UNPOOL] = VARIANT(run_unpool)},
    {VARIANT(run_lanes_float), VARIANT(run_lanes_double)},
    VARIANT(run_product_double),
};

/* Interleaving a square's two halves, once for each bit of its size, transposes it. */
INLINE void transpose_square(float *to, int64_t pitch, const float *from, int64_t column_stride,
                             int64_t rows, int64_t columns) {
    vec lines[LANES], mixed[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        lines[i] = i < columns ? load_some(from + i * column_stride, rows) : splat(0);
    }
    UNROLLED for (int bit = 0; bit < __builtin_ctz(LANES); bit++) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = __builtin_shufflevector(lines[i], lines[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = __builtin_shufflevector(lines[i], lines[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) lines[i] = mixed[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < rows)
            store_some(to + i * pitch, lines[i], columns);
    }
}

INLINE void copy_rows(float *to, int64_t pitch, const float *from, int64_t row_stride, bool repeats,
                      int64_t rows, int64_t columns) {
    int64_t rest = columns % LANES, whole = columns - rest;
    for (; rows > 0; rows--, to += pitch, from += row_stride) {
        vec same = splat(*from);
        for (int64_t c = 0; c < whole; c += LANES)
            store(to + c, repeats ? same : load(from + c));
        if (rest)
            store_some(to + whole, repeats ? same : load_some(from + whole, rest), rest);
    }
}

void VARIANT(copy_block)(float *to, int64_t pitch, const float *from, int64_t row_stride,
                         int64_t column_stride, int64_t rows, int64_t columns) {
    if (column_stride == 1) {
        copy_rows(to, pitch, from, row_stride, false, rows, columns);
    } else if (column_stride == 0) {
        copy_rows(to, pitch, from, row_stride, true, rows, columns);
    } else if (row_stride == 1 && least(rows, LANES) * least(columns, LANES) > 2 * LANES) {
        for (int64_t c = 0; c < columns; c += LANES)
            for (int64_t r = 0; r < rows; r += LANES)
                transpose_square(to + r * pitch + c, pitch, from + r + c * column_stride,
                                 column_stride, least(rows - r, LANES), least(columns - c, LANES));
    } else {
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < columns; c++)
                to[r * pitch + c] = from[r * row_stride + c * column_stride];
    }
}
