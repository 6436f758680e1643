/* The product kernel in float64. */
#include "compile/kernels/elementary_double.h"

typedef double real;
typedef dvec rvec;
#define RUN_PRODUCT VARIANT(run_product_double)

static void copy_reals(double *to, int64_t pitch, const double *from, int64_t row_stride,
                       int64_t column_stride, int64_t rows, int64_t columns) {
    if (column_stride == 1) {
        VARIANT(copy_block)((float *)to, 2 * pitch, (const float *)from, 2 * row_stride, 1, rows,
                            2 * columns);
        return;
    }
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = 0; r < rows; r++)
            to[r * pitch + c] = from[r * row_stride + c * column_stride];
}

#include "compile/kernels/product_kernel.h"
