#include "indices.h"

#include "dispatch/level.h"

bool leaves_check_to_kernel(bl_value index) {
    return meta_of(index).device_type != SHIM_CPU && is_being_recorded();
}

bl_value require_in_range(bl_value index, int64_t size, const char *what) {
    bl_value message = format_string("%s is out of range for size %lld", what, (long long)size);
    return require_all(bl_logical_and(bl_ge(index, 0), bl_lt(index, size)), bl_as_string(message));
}

bl_value wrap_indices(bl_value index, int64_t size) {
    return bl_add(index, bl_lt(index, 0), size);
}

bl_value multiples(int64_t count, int64_t step, bl_value like) {
    bl_value device = bl_device_of(like);
    if (step == 0)
        return bl_zeros(BL_TUPLE(count), BL_INT64, BL_DEFAULT, device);
    return bl_arange_start_step(0, count * step, step, BL_INT64, BL_DEFAULT, device);
}

bl_value example_starts(const batch_call *c, int64_t step, int64_t rank, bl_value like) {
    return pad_rank(multiples(c->size, step, like), rank);
}

bl_value segments_of(bl_value offsets, int64_t count) {
    dims sizes = sizes_of(offsets);
    sizes.at[sizes.count > 0 ? sizes.count - 1 : 0] = count;
    bl_value positions = bl_contiguous(bl_expand(multiples(count, 1, offsets), dims_value(&sizes)));
    bl_value next =
        bl_searchsorted(bl_contiguous(offsets), positions, bl_bool(false), bl_bool(true));
    return bl_sub(next, 1);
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
