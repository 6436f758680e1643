/* The lanes kernel in float64. */
#include "compile/kernels/elementary_double.h"

typedef double real;
typedef dvec rvec;
#define ELEMENTARY(name, x) dvec_##name(x)
#define ELEMENTARY_IN_DOUBLE(name, x) dvec_##name(x)
#define LIBM(name) name
#define RUN_LANES VARIANT(run_lanes_double)

#include "compile/kernels/lanes_kernel.h"
