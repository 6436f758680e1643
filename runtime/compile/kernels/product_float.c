/* The product kernel in float32. */
#include "compile/kernels/vector.h"

typedef float real;
typedef vec rvec;
#define copy_reals VARIANT(copy_block)
#define RUN_PRODUCT VARIANT(run_product)

#include "compile/kernels/product_kernel.h"
