/* Products that wait to be computed until the groups of a batch are merged.
 *
 * A per-example gradient is mostly one product of two much smaller factors, and copying it to its
 * place in the batch would take longer than computing it. So a group's product gets its memory at
 * once, but its elements only when an op needs them. If none does, the factors are merged in its
 * stead. Under a recording the product is computed all the same, and the graph then drops it as
 * unused.
 */
#ifndef DISPATCH_DEFERRED_H
#define DISPATCH_DEFERRED_H

#include "dispatch/level.h"

typedef struct deferred_product {
    const char *op;               /* with an overload "out" */
    bl_value left, right, result; /* retained; each has the examples as dim 0 */
    bool is_owed;                 /* whether the result still lacks elements that may be needed */
    const void *memory;           /* of the result */
} deferred_product;

typedef struct deferred_products {
    level *below;       /* the level at which they are computed */
    const level *group; /* the level of the group that is running under wrappers, or NULL */
    deferred_product *items;
    size_t count;
} deferred_products;

/* Makes the zeroed `self` this thread's list, if it has none and no transform is open but a
 * recording, and says whether it did. * deferred_end computes what is still owed, and gives none or
 * an error. */
bool deferred_begin(deferred_products *self);
bl_value deferred_end(deferred_products *self);

/* `op` on two tensors, which gives `sizes`, for a rule at the level `group`. */
bl_value deferred_call(const level *group, const char *op, bl_value left, bl_value right,
                       bl_value sizes);

/* The product whose memory a tensor shows, if nothing has read that or written to its factors. */
deferred_product *deferred_find(deferred_products *self, bl_value tensor);

/* Runs an op at `at` by `run`, once the products that it bears on are computed. */
bl_value deferred_around(level *at, const op_record *op, const bl_value *args,
                         bl_value (*run)(level *at, const op_record *op, const bl_value *args));

/* Comes before a user's function, which might see such memory unwrapped. Gives none or an error. */
bl_value deferred_before_function(void);

#endif
