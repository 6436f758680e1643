/* Tuples and dicts. */
#include "value/slot.h"

#include <stdlib.h>
#include <string.h>

static slot *container_of(bl_value value) {
    slot *held = slot_of(value);
    return held && (held->kind == BL_KIND_TUPLE || held->kind == BL_KIND_DICT) ? held : NULL;
}

/* A tuple, or with `keys` a dict. */
static bl_value container_new(size_t count, const bl_value *items, const bl_value *keys) {
    int depth = 0;
    size_t descendants = count;
    for (size_t i = 0; i < count && descendants <= BL_MAX_TREE_SIZE; i++) {
        const slot *item = slot_of(items[i]);
        if (item ? item->kind == BL_KIND_ERROR : bl_failed(items[i]))
            return value_hold(items[i]);
        depth = item && item->depth > depth ? item->depth : depth;
        descendants += item ? item->descendants : 0;
    }
    if (descendants > BL_MAX_TREE_SIZE)
        return fail("a tree holds at most %d values", BL_MAX_TREE_SIZE);
    if (depth >= BL_MAX_TREE_DEPTH)
        return fail("tuples and dicts nest at most %d deep", BL_MAX_TREE_DEPTH);
    bl_value handle;
    slot *fresh = slot_new(keys ? BL_KIND_DICT : BL_KIND_TUPLE, &handle);
    if (!fresh)
        return handle;
    size_t stored = keys ? 2 * count : count;
    bl_value *own =
        stored <= INLINE_ITEMS ? fresh->container.room : memory_new(stored, sizeof *own);
    if (!own)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < stored; i++)
        own[i] = value_retain(i < count ? items[i] : keys[i - count]);
    fresh->container.count = count;
    fresh->container.items = own;
    fresh->ragged = false;
    fresh->depth = (uint8_t)(depth + 1);
    fresh->descendants = (uint32_t)descendants;
    return handle;
}

bl_value bl_tuple(size_t count, const bl_value *items) {
    return count && !items ? fail("bl_tuple: the items are NULL")
                           : container_new(count, items, NULL);
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bl_value dict_new(size_t count, const char *const *keys, const bl_value *values) {
    if (count && (!keys || !values))
        return fail("bl_dict: the keys or the values are NULL");
    bl_value *strings = scratch(count, sizeof *strings);
    const char **sorted = (const char **)scratch(count, sizeof *sorted);
    if (!strings || !sorted)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        if (!keys[i])
            return fail("bl_dict: key %zu is NULL", i);
        TRY(strings[i] = bl_string(keys[i]));
        sorted[i] = keys[i];
    }
    qsort((void *)sorted, count, sizeof *sorted, by_text);
    for (size_t i = 1; i < count; i++)
        if (strcmp(sorted[i - 1], sorted[i]) == 0)
            return fail("bl_dict: the key \"%s\" is repeated", sorted[i]);
    return container_new(count, values, strings);
}

bl_value bl_dict(size_t count, const char *const *keys, const bl_value *values) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, dict_new(count, keys, values));
}

bl_value bl_dict_of_pairs_(size_t count, const bl_value *keys_and_values) {
    const char *keys[16];
    bl_value values[COUNT_OF(keys)];
    if (count % 2 || count / 2 > COUNT_OF(keys) || !keys_and_values)
        return fail("BL_DICT takes up to %zu pairs of a key and a value", COUNT_OF(keys));
    for (size_t i = 0; i < count / 2; i++) {
        if (bl_kind_of(keys_and_values[2 * i]) != BL_KIND_STRING)
            return fail_kind(keys_and_values[2 * i], "a key in BL_DICT", "a string");
        keys[i] = bl_as_string(keys_and_values[2 * i]);
        values[i] = keys_and_values[2 * i + 1];
    }
    return bl_dict(count / 2, keys, values);
}

size_t item_count(bl_value container) {
    const slot *held = container_of(container);
    return held ? held->container.count : 0;
}

const bl_value *items_of(bl_value container) {
    static const bl_value nothing[1];
    const slot *held = container_of(container);
    return held ? held->container.items : nothing;
}

static const bl_value *keys_of(bl_value dict) {
    const slot *held = slot_if(dict, BL_KIND_DICT);
    return held ? held->container.items + held->container.count : NULL;
}

bl_value with_items(bl_value container, const bl_value *items) {
    TRY(container);
    return is_ragged(container) ? ragged_new(item_count(container), items)
                                : container_new(item_count(container), items, keys_of(container));
}

bool is_ragged(bl_value value) {
    const slot *held = slot_if(value, BL_KIND_TUPLE);
    return held && held->ragged;
}

bl_value ragged_new(size_t count, const bl_value *items) {
    bl_value tuple = container_new(count, items, NULL);
    if (is_tuple(tuple))
        slot_of(tuple)->ragged = true;
    return tuple;
}

bl_value pack_(const void *members, size_t size) {
    return bl_tuple(size / sizeof(bl_value), members);
}

void *unpack_(bl_value tuple, void *members, size_t size) {
    if (item_count(tuple) * sizeof tuple == size)
        return memcpy(members, items_of(tuple), size);
    for (size_t i = 0; i < size / sizeof tuple; i++)
        ((bl_value *)members)[i] = bl_failed(tuple) ? tuple : BL_NONE;
    return members;
}

static bl_value tuple_with(bl_value tuple, bl_value item, bool at_end) {
    TRY(tuple);
    size_t count = item_count(tuple);
    bl_value *items = memory_new(count + 1, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    memcpy(items + !at_end, items_of(tuple), count * sizeof *items);
    items[at_end ? count : 0] = item;
    bl_value longer = bl_tuple(count + 1, items);
    memory_free(items);
    return longer;
}

bl_value tuple_append(bl_value tuple, bl_value item) {
    return tuple_with(tuple, item, true);
}

bl_value tuple_prepend(bl_value item, bl_value tuple) {
    return tuple_with(tuple, item, false);
}

bl_value tuple_without(bl_value tuple, size_t index) {
    TRY(tuple);
    size_t count = item_count(tuple) - 1;
    bl_value *items = scratch(count, sizeof *items);
    for (size_t i = 0; items && i < count; i++)
        items[i] = items_of(tuple)[i + (i >= index)];
    return items ? bl_tuple(count, items) : OUT_OF_MEMORY;
}

ptrdiff_t key_index(bl_value dict, const char *key) {
    const bl_value *keys = keys_of(dict);
    for (size_t i = 0, count = keys ? item_count(dict) : 0; i < count; i++)
        if (strcmp(bl_as_string(keys[i]), key) == 0)
            return (ptrdiff_t)i;
    return -1;
}

size_t bl_len(bl_value container) {
    if (!container_of(container))
        note_failure(fail_kind(container, "the argument of bl_len", "a tuple or a dict"));
    return item_count(container);
}

static bl_value item_at(bl_value container, const bl_value *items, size_t index) {
    if (index >= item_count(container))
        return fail("there is no item %zu in %s", index, describe(container));
    return value_hold(items[index]);
}

bl_value bl_at(bl_value container, size_t index) {
    if (!container_of(container))
        return fail_kind(container, "the first argument of bl_at", "a tuple or a dict");
    return item_at(container, items_of(container), index);
}

bl_value bl_key_at(bl_value dict, size_t index) {
    const bl_value *keys = keys_of(dict);
    return keys ? item_at(dict, keys, index)
                : fail_kind(dict, "the first argument of bl_key_at", "a dict");
}

bl_value bl_get(bl_value dict, const char *key) {
    if (!keys_of(dict))
        return fail_kind(dict, "the first argument of bl_get", "a dict");
    if (!key)
        return fail("bl_get: the key is NULL");
    ptrdiff_t index = key_index(dict, key);
    return index < 0 ? fail("there is no key \"%s\" in %s", key, describe(dict))
                     : value_hold(items_of(dict)[index]);
}

static bool same_items(size_t count, const bl_value *a, const bl_value *b) {
    for (size_t i = 0; i < count; i++)
        if (!bl_same(a[i], b[i]))
            return false;
    return true;
}

bool bl_same(bl_value a, bl_value b) {
    if (a.bits == b.bits || (is_none(a) && is_none(b)))
        return true;
    const slot *left = slot_of(a), *right = slot_of(b);
    if (!left || !right || left->kind != right->kind)
        return false;
    switch (left->kind) {
    case BL_KIND_INT:
        return left->integer == right->integer;
    case BL_KIND_FLOAT:
    case BL_KIND_COMPLEX: /* by bits: NaN is itself, and -0 is not 0 */
        return memcmp((const void *)left->number, (const void *)right->number,
                      sizeof left->number) == 0;
    case BL_KIND_STRING:
        return strcmp(left->text.chars, right->text.chars) == 0;
    case BL_KIND_TENSOR:
        return left->tensor == right->tensor;
    case BL_KIND_TUPLE:
    case BL_KIND_DICT:
        return left->container.count == right->container.count &&
               same_items(left->container.count * (left->kind == BL_KIND_DICT ? 2 : 1),
                          left->container.items, right->container.items);
    default:
        return false;
    }
}
