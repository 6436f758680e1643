#include "compile/ladder.h"

#include "compile/cache.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <stdatomic.h>

/* The first sizes get plans of their own, as does one that comes several times in a row. */
enum { EXACT_SIZES = 2, STEADY_CALLS = 3, MOST_FAMILIES = 64 };

typedef struct ladder {
    bl_value in_dims, out_dims, families;
    /* Owns an _Atomic int64_t: 0, or the size that has kept coming, which needs no family. */
    bl_value steady_size;
} ladder;

/* The calls that differ in their batch size alone. Threads may race for it, which costs a recording
 * at most. */
typedef struct family {
    _Atomic int64_t exact[EXACT_SIZES], latest;
    atomic_int streak;
    atomic_bool is_pure, has_failed;
} family;

bl_value ladder_new(bl_value in_dims, bl_value out_dims) {
    _Atomic int64_t *steady = memory_new(1, sizeof *steady);
    return PACK(ladder, in_dims, out_dims, cache_new(MOST_FAMILIES),
                steady ? object_new((void *)steady, memory_free) : OUT_OF_MEMORY);
}

/* That of the first mapped tensor, or 0. */
static int64_t first_size(bl_value tree, bl_value in_dims) {
    if (is_tensor(tree) && bl_kind_of(in_dims) == BL_KIND_INT) {
        int64_t at = wrap_dim(bl_as_int(in_dims), bl_rank(tree));
        return at >= 0 && at < bl_rank(tree) ? bl_size(tree, at) : 0;
    }
    int64_t size = 0;
    for (size_t i = 0; !size && !is_none(in_dims) && i < item_count(tree); i++)
        size =
            first_size(items_of(tree)[i], i < item_count(in_dims) ? items_of(in_dims)[i] : in_dims);
    return size;
}

static int64_t rung_for(int64_t size) {
    int64_t power = 1;
    while (2 * power < size)
        power *= 2;
    return size <= 2 ? size : size <= power + power / 2 ? power + power / 2 : 2 * power;
}

typedef struct batch {
    int64_t size, padded;
} batch;

/* Gives a leaf's outline without the batch. */
static bl_value example_of(bl_value leaf, bl_value dim, const tree_path *path, void *context) {
    (void)path;
    batch *found = context;
    if (is_none(dim) || is_none(leaf))
        return leaf;
    int64_t at = wrap_dim(bl_as_int(dim), is_tensor(leaf) ? bl_rank(leaf) : 0);
    if (!is_tensor(leaf) || at < 0 || at >= bl_rank(leaf) || bl_size(leaf, at) == 0 ||
        (found->size && found->size != bl_size(leaf, at)))
        return fail("the arguments are no plain batch");
    dims sizes = sizes_of(leaf);
    found->size = sizes.at[at];
    dims_remove(&sizes, (int)at);
    return BL_TUPLE(dims_value(&sizes), bl_dtype_of(leaf), bl_device_of(leaf));
}

static bl_value pad(bl_value leaf, bl_value dim, const tree_path *path, void *context) {
    (void)path;
    const batch *sizes = context;
    if (is_none(dim) || is_none(leaf))
        return leaf;
    dims extra = sizes_of(leaf);
    extra.at[wrap_dim(bl_as_int(dim), extra.count)] = sizes->padded - sizes->size;
    return bl_cat(BL_TUPLE(leaf, bl_expand(bl_narrow(leaf, dim, 0, 1), dims_value(&extra))), dim);
}

static bl_value unpad(bl_value leaf, bl_value dim, const tree_path *path, void *context) {
    (void)path;
    return is_none(dim) || is_none(leaf) ? leaf : bl_narrow(leaf, dim, 0, ((batch *)context)->size);
}

static void add_family(signature *key, bl_value examples) {
    signature_add_word(key, shim_get_modes().grad);
    signature_add_tree(key, examples, OUTLINE);
}

static bl_value family_for(ladder self, bl_value args, batch *sizes) {
    signature key = {0};
    bl_value examples = map_examples(args, self.in_dims, "in_dims", example_of, sizes);
    TRY(examples);
    TRY(signature_read(&key, add_family, examples));
    bl_value found = cache_find(self.families, &key);
    family *fresh = is_none(found) ? memory_new(1, sizeof *fresh) : NULL;
    if (fresh && !bl_failed(found = object_new(fresh, memory_free)))
        cache_add(self.families, &key, found);
    return found;
}

static bool is_exact(family *self, int64_t size) {
    self->streak = self->latest == size ? self->streak + (self->streak < STEADY_CALLS) : 1;
    self->latest = size;
    for (int i = 0; i < EXACT_SIZES; i++) {
        if (self->exact[i] == 0)
            self->exact[i] = size;
        if (self->exact[i] == size)
            return true;
    }
    return !self->is_pure || self->has_failed || self->streak == STEADY_CALLS;
}

bl_value ladder_call(bl_value packed, bl_value (*run)(bl_value state, bl_value args, bool *is_pure),
                     bl_value state, bl_value args) {
    ladder self = UNPACK(ladder, packed);
    _Atomic int64_t *steady = object_payload(self.steady_size, memory_free);
    if (*steady && *steady == first_size(args, self.in_dims))
        return run(state, args, NULL);
    while (is_tuple(self.in_dims) && item_count(self.in_dims) < item_count(args))
        TRY(self.in_dims = tuple_append(self.in_dims, BL_NONE));
    batch sizes = {0};
    bl_scope scope = bl_enter();
    family *known = object_payload(bl_leave(scope, family_for(self, args, &sizes)), memory_free);
    bool is_pure = false;
    sizes.padded = rung_for(sizes.size);
    bool pads = known && !is_exact(known, sizes.size) && sizes.padded != sizes.size;
    *steady = known && known->streak == STEADY_CALLS ? sizes.size : 0;
    if (pads) {
        scope = bl_enter();
        bl_value result =
            run(state, map_examples(args, self.in_dims, "in_dims", pad, &sizes), &is_pure);
        result = bl_leave(scope, map_examples(result, self.out_dims, "out_dims", unpad, &sizes));
        if (!bl_failed(result))
            return result;
    }
    bl_value result = run(state, args, &is_pure);
    if (known && !bl_failed(result)) {
        known->is_pure = is_pure;
        known->has_failed |= pads;
    }
    return result;
}
