#include "compile/cache.h"

#include "value/lock.h"

#include <string.h>

typedef struct entry {
    uint64_t *words, hash, last_use;
    size_t word_count;
    bl_value value; /* retained */
} entry;

typedef struct lru_cache {
    entry *entries;
    size_t count, limit;
    uint64_t clock;
} lru_cache;

static void free_entry(entry old) {
    value_release(old.value);
    memory_free(old.words);
}

static void free_entries(const lru_cache *self) {
    for (size_t i = 0; i < self->count; i++)
        free_entry(self->entries[i]);
    memory_free(self->entries);
}

static void free_cache(void *payload) {
    free_entries(payload);
    memory_free(payload);
}

bl_value cache_new(size_t limit) {
    lru_cache *self = memory_new(1, sizeof *self);
    if (!self)
        return OUT_OF_MEMORY;
    self->limit = limit;
    return object_new(self, free_cache);
}

/* With the lock held. */
static entry *find_entry(lru_cache *self, const signature *key) {
    for (entry *at = self->entries; at && at < self->entries + self->count; at++)
        if (at->hash == key->hash && at->word_count == key->word_count &&
            memcmp(at->words, key->words, key->word_count * sizeof *key->words) == 0)
            return at;
    return NULL;
}

bl_value cache_find(bl_value cache, const signature *key) {
    lru_cache *self = object_payload(cache, free_cache);
    lock(LOCK_PLANS);
    entry *known = find_entry(self, key);
    if (known)
        known->last_use = ++self->clock;
    bl_value found = known ? value_hold(known->value) : BL_NONE;
    unlock(LOCK_PLANS);
    return found;
}

/* With the lock held. NULL when memory has run out. */
static entry *make_room(lru_cache *self) {
    if (self->count < self->limit)
        return grow_array(&self->entries, self->count, sizeof *self->entries)
                   ? memset(&self->entries[self->count++], 0, sizeof *self->entries)
                   : NULL;
    entry *oldest = self->entries;
    for (size_t i = 1; i < self->count; i++)
        oldest = self->entries[i].last_use < oldest->last_use ? &self->entries[i] : oldest;
    return oldest;
}

void cache_add(bl_value cache, const signature *key, bl_value value) {
    lru_cache *self = object_payload(cache, free_cache);
    uint64_t *words = memory_new(key->word_count, sizeof *words);
    if (!words)
        return;
    memcpy(words, key->words, key->word_count * sizeof *words);
    entry fresh = {words, key->hash, .word_count = key->word_count, value_retain(value)},
          old = fresh;
    lock(LOCK_PLANS);
    entry *place = find_entry(self, key);
    place = place ? place : make_room(self);
    if (place) {
        old = *place;
        *place = fresh;
        place->last_use = ++self->clock;
    }
    unlock(LOCK_PLANS);
    free_entry(old);
}

void cache_clear(bl_value cache) {
    lru_cache *self = object_payload(cache, free_cache);
    lock(LOCK_PLANS);
    lru_cache old = *self;
    *self = (lru_cache){.limit = old.limit};
    unlock(LOCK_PLANS);
    free_entries(&old);
}
