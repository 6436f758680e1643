/* The table of slots, and reference counting. */
#include "value/slot.h"
#include "value/lock.h"

#include <string.h>

/* Free slots move between a thread and the shared list this many at a time. */
enum { BUNDLE = 256 };

slot *_Atomic slot_chunks[MOST_CHUNKS];

static struct {
    slot *free;
    uint32_t chunk_count;
} shared;

static _Thread_local struct {
    slot *free, *dying;
    size_t free_count;
    bool destroying;
} local;

static size_t move_slots(slot **from, slot **to, size_t most) {
    size_t moved = 0;
    for (; *from && moved < most; moved++) {
        slot *first = *from;
        *from = first->next;
        first->next = *to;
        *to = first;
    }
    return moved;
}

static void add_chunk(void) {
    slot *chunk = shared.chunk_count < MOST_CHUNKS ? memory_new(CHUNK_SLOTS, sizeof(slot)) : NULL;
    if (!chunk)
        return;
    for (uint32_t i = 0; i < CHUNK_SLOTS; i++) {
        chunk[i].index = shared.chunk_count * CHUNK_SLOTS + i;
        chunk[i].next = i + 1 < CHUNK_SLOTS ? &chunk[i + 1] : NULL;
    }
    shared.free = chunk;
    slot_chunks[shared.chunk_count++] = chunk;
}

static bool refill(void) {
    lock(LOCK_SLOTS);
    if (!shared.free)
        add_chunk();
    local.free_count += move_slots(&shared.free, &local.free, BUNDLE);
    unlock(LOCK_SLOTS);
    return local.free != NULL;
}

static void give_back(size_t count) {
    lock(LOCK_SLOTS);
    local.free_count -= move_slots(&local.free, &shared.free, count);
    unlock(LOCK_SLOTS);
}

void slot_end_thread(void) {
    give_back(SIZE_MAX);
}

slot *slot_new(bl_kind kind, bl_value *handle) {
    *handle = OUT_OF_MEMORY;
    if (!scope_reserve() || (!local.free && !refill()))
        return NULL;
    slot *fresh = local.free;
    local.free = fresh->next;
    local.free_count--;
    uint32_t generation = atomic_load_explicit(&fresh->generation, memory_order_relaxed) + 1;
    atomic_store_explicit(&fresh->generation, generation, memory_order_relaxed);
    atomic_store_explicit(&fresh->references, 1, memory_order_relaxed);
    atomic_store_explicit(&fresh->keeps, 0, memory_order_relaxed);
    fresh->kind = (uint8_t)kind;
    fresh->depth = 0;
    fresh->descendants = 0;
    memset(&fresh->owner, 0, sizeof fresh->owner);
    handle->bits = (uint64_t)generation << 32 | (uint64_t)fresh->index << 3 | TAG_SLOT;
    scope_add(*handle);
    return fresh;
}

static void release_payload(slot *dead) {
    switch (dead->kind) {
    case BL_KIND_TENSOR:
        shim_release(dead->tensor);
        break;
    case BL_KIND_ERROR:
    case BL_KIND_STRING:
        if (dead->text.chars != dead->text.room)
            memory_free(dead->text.chars);
        break;
    case BL_KIND_TUPLE:
    case BL_KIND_DICT:
        for (size_t i = 0; i < dead->container.count * (dead->kind == BL_KIND_DICT ? 2 : 1); i++)
            value_release(dead->container.items[i]);
        if (dead->container.items != dead->container.room)
            memory_free(dead->container.items);
        break;
    case BL_KIND_FUNCTION:
    case BL_KIND_OPAQUE:
        value_release(dead->owner.state);
        if (dead->owner.release)
            dead->owner.release(dead->owner.payload);
        break;
    default:
        break;
    }
}

/* Works through a queue, so that a long chain of values cannot overflow the stack. */
static void destroy(slot *dead) {
    uint32_t generation = atomic_load_explicit(&dead->generation, memory_order_relaxed) + 1;
    atomic_store_explicit(&dead->generation, generation, memory_order_relaxed);
    dead->next = local.dying;
    local.dying = dead;
    if (local.destroying)
        return;
    local.destroying = true;
    while ((dead = local.dying)) {
        local.dying = dead->next;
        release_payload(dead);
        /* A slot whose generations have run out is retired, or old handles would come alive. */
        if (atomic_load_explicit(&dead->generation, memory_order_relaxed) == 0)
            continue;
        dead->next = local.free;
        local.free = dead;
        if (local.free_count++ == 0)
            scope_watch_thread();
    }
    local.destroying = false;
    if (local.free_count > (size_t)4 * BUNDLE)
        give_back(local.free_count - BUNDLE);
}

bl_value value_retain(bl_value value) {
    slot *held = slot_of(value);
    if (held)
        atomic_fetch_add_explicit(&held->references, 1, memory_order_relaxed);
    return value;
}

void value_release(bl_value value) {
    slot *held = slot_of(value);
    if (held && (atomic_load_explicit(&held->references, memory_order_acquire) == 1 ||
                 atomic_fetch_sub_explicit(&held->references, 1, memory_order_acq_rel) == 1))
        destroy(held);
}

bl_value bl_keep(bl_value value) {
    slot *held = slot_of(value_retain(value));
    if (held)
        atomic_fetch_add(&held->keeps, 1);
    return value;
}

void bl_drop(bl_value value) {
    slot *held = slot_of(value);
    int keeps = held ? atomic_load(&held->keeps) : 0;
    while (keeps > 0 && !atomic_compare_exchange_weak(&held->keeps, &keeps, keeps - 1))
        continue;
    if (keeps > 0)
        value_release(value);
}

size_t value_live_count(void) {
    size_t count = 0;
    for (size_t chunk = 0; chunk < MOST_CHUNKS && slot_chunks[chunk]; chunk++)
        for (size_t i = 0; i < CHUNK_SLOTS; i++)
            count += slot_chunks[chunk][i].generation % 2;
    return count;
}

bl_kind bl_kind_of(bl_value value) {
    const slot *held = slot_of(value);
    if (held)
        return (bl_kind)held->kind;
    switch (value.bits & TAG_MASK) {
    case TAG_CONSTANT:
        if (value.bits == BITS_FALSE || value.bits == BITS_TRUE)
            return BL_KIND_BOOL;
        return is_none(value) ? BL_KIND_NONE : BL_KIND_ERROR;
    case TAG_INT:
        return value.bits >> 32 && (int64_t)value.bits > 0 ? BL_KIND_INT : BL_KIND_ERROR;
    case TAG_OP:
        return BL_KIND_FUNCTION;
    case TAG_DTYPE:
        return value.bits < 1024 && shim_dtype_size((int)(value.bits >> 3)) ? BL_KIND_DTYPE
                                                                            : BL_KIND_ERROR;
    default:
        return BL_KIND_ERROR;
    }
}

bool bl_failed(bl_value value) {
    return bl_kind_of(value) == BL_KIND_ERROR;
}

bl_value object_new(void *payload, void (*release)(void *payload)) {
    bl_value object;
    slot *fresh = slot_new(BL_KIND_OPAQUE, &object);
    if (!fresh) {
        release(payload);
        return object;
    }
    fresh->owner.payload = payload;
    fresh->owner.release = release;
    return object;
}

void *object_payload(bl_value object, void (*release)(void *payload)) {
    const slot *held = slot_if(object, BL_KIND_OPAQUE);
    return held && held->owner.release == release ? held->owner.payload : NULL;
}

shim_tensor *tensor_of(bl_value value) {
    const slot *held = slot_if(value, BL_KIND_TENSOR);
    return held ? held->tensor : NULL;
}

unrounded *unrounded_of(bl_value tensor) {
    slot *held = slot_if(tensor, BL_KIND_TENSOR);
    return held ? &held->unrounded : NULL;
}

bl_value tensor_adopt(shim_tensor *tensor) {
    if (!tensor)
        return fail_from_shim();
    bl_value value;
    slot *fresh = slot_new(BL_KIND_TENSOR, &value);
    if (fresh)
        fresh->tensor = tensor;
    else
        shim_release(tensor);
    return value;
}
