/* What some versions of libtorch do right and others do not, where no schema shows it. */
#ifndef ATEN_ABILITIES_H
#define ATEN_ABILITIES_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum shim_ability {
    /* The CPU's fused attention takes keys with fewer heads than the queries. Without this it reads
     * past their end. */
    SHIM_GROUPED_ATTENTION,
    /* The CPU's backward of embedding_bag, with scale_grad_by_freq, divides each row by its own
     * count. Without this it takes another row's. */
    SHIM_BAG_FREQUENCIES,
    /* clamp ignores a bound that lies beyond every integer of the dtype. Without this it refuses
     * the bound, or wraps it around. */
    SHIM_WIDE_BOUNDS
} shim_ability;

bool shim_is_able(shim_ability ability);

#ifdef __cplusplus
}
#endif

#endif
