/* Sizes and strides. */
#include "value/tensor.h"

#include <inttypes.h>
#include <string.h>

enum { ROOM = COUNT_OF(((dims *)0)->at) };

shim_meta meta_of(bl_value tensor) {
    shim_meta meta = {0};
    const shim_tensor *held = tensor_of(tensor);
    if (held)
        shim_describe(held, &meta);
    return meta;
}

static shim_meta checked_meta(bl_value tensor, const char *what) {
    if (!tensor_of(tensor))
        note_failure(fail_kind(tensor, what, "a tensor"));
    return meta_of(tensor);
}

static bool has_room(size_t count) {
    if (count > ROOM)
        note_failure(fail("a tensor has at most %d dims", BL_MAX_RANK));
    return count <= ROOM;
}

static void copy_dims(dims *d, int count, const int64_t *values) {
    d->count = values && has_room((size_t)count) ? count : 0;
    for (int i = 0; i < d->count; i++)
        d->at[i] = values[i];
}

dims sizes_of(bl_value tensor) {
    shim_meta meta = checked_meta(tensor, "a value whose shape is needed");
    dims d = {0};
    copy_dims(&d, meta.rank, meta.sizes);
    return d;
}

dims strides_of(bl_value tensor) {
    shim_meta meta = checked_meta(tensor, "a value whose strides are needed");
    dims d = {0};
    copy_dims(&d, meta.rank, meta.strides);
    return d;
}

dims dims_of(bl_value integers) {
    dims d = {0};
    if (is_tuple(integers)) {
        d.count = has_room(item_count(integers)) ? (int)item_count(integers) : 0;
        for (int i = 0; i < d.count; i++)
            d.at[i] = bl_as_int(items_of(integers)[i]);
    } else if (!is_none(integers)) {
        d.at[d.count++] = bl_as_int(integers);
    }
    return d;
}

bl_value dims_value(const dims *d) {
    bl_value items[ROOM];
    for (int i = 0; i < d->count; i++)
        items[i] = bl_int(d->at[i]);
    return bl_tuple((size_t)d->count, d->count ? items : NULL);
}

static bool in_range(int position, int end) {
    if (position < 0 || position >= end)
        note_failure(fail("dim %d is out of range", position));
    return position >= 0 && position < end;
}

void dims_insert(dims *d, int position, int64_t value) {
    if (!has_room((size_t)d->count + 1) || !in_range(position, d->count + 1))
        return;
    memmove(d->at + position + 1, d->at + position, (size_t)(d->count - position) * sizeof value);
    d->at[position] = value;
    d->count++;
}

void dims_append(dims *d, int64_t value) {
    dims_insert(d, d->count, value);
}

void dims_remove(dims *d, int position) {
    if (!in_range(position, d->count))
        return;
    d->count--;
    memmove(d->at + position, d->at + position + 1, (size_t)(d->count - position) * sizeof *d->at);
}

int64_t dims_product(const dims *d, int begin, int end) {
    int64_t product = 1;
    for (int i = begin < 0 ? 0 : begin; i < end && i < d->count; i++) {
        if (__builtin_mul_overflow(product, d->at[i], &product)) {
            note_failure(fail("the number of elements does not fit in 64 bits"));
            return 1;
        }
    }
    return product;
}

bl_value bl_shape(bl_value tensor) {
    if (!is_tensor(tensor))
        return fail_kind(tensor, "the argument of bl_shape", "a tensor");
    if (meta_of(tensor).rank > ROOM)
        return fail("a tensor has at most %d dims", BL_MAX_RANK);
    dims sizes = sizes_of(tensor);
    return dims_value(&sizes);
}

int64_t bl_rank(bl_value tensor) {
    return checked_meta(tensor, "the argument of bl_rank").rank;
}

int64_t bl_numel(bl_value tensor) {
    return checked_meta(tensor, "the argument of bl_numel").numel;
}

int64_t bl_size(bl_value tensor, int64_t dim) {
    shim_meta meta = checked_meta(tensor, "the first argument of bl_size");
    if (dim >= -meta.rank && dim < meta.rank)
        return meta.sizes[dim < 0 ? dim + meta.rank : dim];
    note_failure(fail("bl_size: %s has no dim %" PRId64, describe(tensor), dim));
    return 0;
}
