#include "indices.h"

bl_value example_starts(const batch_call *c, int64_t step, int64_t rank, bl_value like) {
    return pad_rank(multiples(c->size, step, like), rank);
}

bl_value nonzero_of_each(const batch_call *c, bl_value x) {
    static const char uneven[] =
        "the examples select different numbers of elements, so their results cannot be stacked; "
        "keep the shape fixed with where, masked_fill or nonzero_static";
    bl_value all = bl_nonzero(x); /* [total, 1 + rank], sorted by example */
    TRY(all);
    int64_t total = bl_size(all, 0);
    if (total % c->size != 0)
        return fail("%s", uneven);
    all = bl_reshape(all, BL_TUPLE(c->size, total / c->size, bl_size(all, 1)));
    bl_value owners = bl_select(all, 2, 0);
    TRY(require_all(bl_eq(owners, example_starts(c, 1, 1, x)), uneven));
    return bl_slice(all, 2, 1);
}
