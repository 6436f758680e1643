/* The lanes kernel in float32. */
#include "compile/kernels/elementary.h"
#include "compile/kernels/elementary_double.h"

typedef float half_vec __attribute__((vector_size(2 * LANES)));

INLINE vec by_halves(dvec (*f)(dvec), vec x) {
    union {
        vec whole;
        half_vec halves[2];
    } both = {x};
    UNROLLED for (int i = 0; i < 2; i++) both.halves[i] =
        __builtin_convertvector(f(__builtin_convertvector(both.halves[i], dvec)), half_vec);
    return both.whole;
}

typedef float real;
typedef vec rvec;
#define ELEMENTARY(name, x) vec_##name(x)
#define ELEMENTARY_IN_DOUBLE(name, x) by_halves(dvec_##name, x)
#define LIBM(name) name##f
#define RUN_LANES VARIANT(run_lanes_float)

#include "compile/kernels/lanes_kernel.h"
