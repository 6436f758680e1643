#include "factors/cache.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <pthread.h>
#include <string.h>

enum { CACHE_SIZE = 64 };

/* An entry is a tuple of these. LIKE has a tensor of one element for each of one example's. */
enum { LIKE, DEFAULT_DTYPE, VALUE };

typedef struct cache {
    pthread_mutex_t lock;
    size_t count;
    bl_value entries[CACHE_SIZE]; /* retained; the last one used comes first */
} cache;

static void free_cache(void *payload) {
    cache *self = payload;
    for (size_t i = 0; i < self->count; i++)
        value_release(self->entries[i]);
    pthread_mutex_destroy(&self->lock);
    memory_free(self);
}

bl_value cache_new(void) {
    cache *self = memory_new(1, sizeof *self);
    if (!self)
        return OUT_OF_MEMORY;
    pthread_mutex_init(&self->lock, NULL);
    return object_new(self, free_cache);
}

bool same_outline(bl_value tensor, int skipped, bl_value like) {
    shim_meta a = meta_of(tensor), b = meta_of(like);
    bool same = a.dense && b.dense && a.dtype == b.dtype && a.device_type == b.device_type &&
                a.device_index == b.device_index && a.rank - skipped == b.rank;
    for (int i = 0; same && i < b.rank; i++)
        same = a.sizes[i + skipped] == b.sizes[i];
    return same;
}

static bool same_trees(bl_value tree, int skipped, bl_value like) {
    bl_kind kind = bl_kind_of(tree);
    if (kind == BL_KIND_TENSOR)
        return same_outline(tree, skipped, like);
    bool same = kind == bl_kind_of(like) && item_count(tree) == item_count(like);
    for (size_t i = 0; same && i < item_count(tree); i++)
        same = (kind != BL_KIND_DICT || bl_same(bl_key_at(tree, i), bl_key_at(like, i))) &&
               same_trees(items_of(tree)[i], skipped, items_of(like)[i]);
    return same;
}

static bool fits(bl_value entry, bl_value args) {
    bl_value like = items_of(entry)[LIKE];
    bool same = item_count(args) == item_count(like) &&
                bl_as_int(items_of(entry)[DEFAULT_DTYPE]) == shim_default_dtype();
    for (size_t i = 0; same && i < item_count(args); i++)
        same = same_trees(items_of(args)[i], i > 0, items_of(like)[i]);
    return same;
}

/* With the lock held. Gives `count` if there is no such entry. */
static size_t position_of(const cache *self, bl_value args) {
    size_t i = 0;
    while (i < self->count && !fits(self->entries[i], args))
        i++;
    return i;
}

static void put_first(cache *self, size_t vacant, bl_value entry) {
    memmove(self->entries + 1, self->entries, vacant * sizeof entry);
    self->entries[0] = entry;
}

bl_value cache_find(bl_value object, bl_value args) {
    cache *self = object_payload(object, free_cache);
    bl_value found = BL_NONE;
    pthread_mutex_lock(&self->lock);
    size_t i = position_of(self, args);
    if (i < self->count) {
        put_first(self, i, self->entries[i]);
        found = value_hold(items_of(self->entries[0])[VALUE]);
    }
    pthread_mutex_unlock(&self->lock);
    return found;
}

static bl_value stand_in(bl_value leaf, bl_value in_dim, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    if (!is_tensor(leaf))
        return leaf;
    dims sizes = sizes_of(leaf);
    if (!is_none(in_dim))
        dims_remove(&sizes, 0);
    return bl_expand(bl_empty(BL_EMPTY, bl_dtype_of(leaf), BL_NONE, bl_device_of(leaf)),
                     dims_value(&sizes));
}

bl_value mapped_after_first(bl_value args) {
    bl_value *in_dims = scratch(item_count(args), sizeof *in_dims);
    for (size_t i = 0; in_dims && i < item_count(args); i++)
        in_dims[i] = i == 0 ? BL_NONE : bl_int(0);
    return in_dims ? with_items(args, in_dims) : OUT_OF_MEMORY;
}

static bl_value stand_ins(void *context) {
    bl_value args = *(bl_value *)context;
    return tree_map_prefix(args, mapped_after_first(args), "in_dims", stand_in, NULL);
}

void cache_add(bl_value object, bl_value args, bl_value value) {
    cache *self = object_payload(object, free_cache);
    bl_value entry = BL_TUPLE(run_unseen(stand_ins, &args), shim_default_dtype(), value);
    if (bl_failed(entry))
        return;
    pthread_mutex_lock(&self->lock);
    size_t i = position_of(self, args);
    i -= i == CACHE_SIZE;
    bl_value old = i < self->count ? self->entries[i] : BL_NONE;
    self->count += i == self->count;
    put_first(self, i, value_retain(entry));
    pthread_mutex_unlock(&self->lock);
    value_release(old);
}
