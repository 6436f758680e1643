/* Finds the instruction sets that the processor has. */
#include "compile/kernels/kernels.h"

extern const kernels kernels_baseline, kernels_avx2, kernels_avx512;

const kernels *kernels_at(int index) {
    const kernels *usable[3];
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        usable[count++] = &kernels_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[count++] = &kernels_avx2;
#endif
    usable[count++] = &kernels_baseline;
    return index >= 0 && index < count ? usable[index] : NULL;
}
