/* Each thread's stack of scopes, and the values that they own. */
#include "value/slot.h"

#include <pthread.h>

typedef struct frame {
    uint64_t id;
    size_t first_value;
    bl_value failure;
} frame;

static _Thread_local struct {
    bl_value *values;
    size_t value_count, value_room;
    frame *frames;
    size_t frame_count, frame_room, sealed_frames;
    uint64_t last_id;
    bool watched;
} local;

static pthread_key_t exit_key;

static void release_from(size_t first) {
    while (local.value_count > first)
        value_release(local.values[--local.value_count]);
}

static void end_thread(void *unused) {
    (void)unused;
    while (local.frame_count > 0)
        value_release(local.frames[--local.frame_count].failure);
    release_from(0);
    memory_free(local.values);
    memory_free(local.frames);
    local.values = NULL;
    local.frames = NULL;
    local.value_room = local.frame_room = 0;
    local.watched = false;
    slot_end_thread();
}

static void make_exit_key(void) {
    pthread_key_create(&exit_key, end_thread);
}

void scope_watch_thread(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Atomic uint64_t thread_count;
    if (local.watched)
        return;
    local.watched = true;
    local.last_id = ++thread_count << 44; /* so that one thread cannot close another's scope */
    pthread_once(&once, make_exit_key);
    pthread_setspecific(exit_key, &local);
}

static void *grown(void *array, size_t *room, size_t item_size) {
    scope_watch_thread();
    size_t wanted = *room ? 2 * *room : 64;
    void *larger = memory_resize(array, wanted, item_size);
    if (larger)
        *room = wanted;
    return larger;
}

bool scope_reserve(void) {
    /* Any value may be the one for which this array or the table of slots has to grow. */
    if (memory_failure_due())
        return false;
    if (local.value_count < local.value_room)
        return true;
    bl_value *larger = grown(local.values, &local.value_room, sizeof *larger);
    if (larger)
        local.values = larger;
    return larger != NULL;
}

void scope_add(bl_value value) {
    local.values[local.value_count++] = value;
}

bl_value value_hold(bl_value value) {
    if (!slot_of(value))
        return value;
    if (!scope_reserve())
        return OUT_OF_MEMORY;
    scope_add(value_retain(value));
    return value;
}

bl_value note_failure(bl_value value) {
    frame *innermost = local.frame_count ? &local.frames[local.frame_count - 1] : NULL;
    if (innermost && is_default(innermost->failure) && bl_failed(value))
        innermost->failure = value_retain(value);
    return value;
}

bl_scope bl_enter(void) {
    if (memory_failure_due())
        return (bl_scope){UINT64_MAX};
    if (local.frame_count == local.frame_room) {
        frame *larger = grown(local.frames, &local.frame_room, sizeof *larger);
        if (!larger)
            return (bl_scope){UINT64_MAX};
        local.frames = larger;
    }
    local.frames[local.frame_count++] = (frame){++local.last_id, local.value_count, BL_DEFAULT};
    return (bl_scope){local.last_id};
}

size_t scope_seal(void) {
    size_t previous = local.sealed_frames;
    local.sealed_frames = local.frame_count;
    return previous;
}

void scope_unseal(size_t previous) {
    local.sealed_frames = previous;
}

static bl_value unwind(const char *caller, bl_scope scope, bl_value result, bool stays_open) {
    if (scope.id == UINT64_MAX)
        return OUT_OF_MEMORY;
    size_t end = local.frame_count;
    while (end > 0 && local.frames[end - 1].id != scope.id)
        end--;
    if (end == 0)
        return fail("%s: the scope is already closed, or belongs to another thread", caller);
    if (end <= local.sealed_frames)
        return note_failure(fail("%s: a callback cannot close a scope from outside it", caller));
    size_t first_value = local.frames[end - 1].first_value;
    value_retain(result);
    while (local.frame_count >= end) {
        bl_value failure = local.frames[--local.frame_count].failure;
        if (!is_default(failure)) {
            value_release(result);
            result = failure;
        }
    }
    release_from(first_value);
    if (stays_open)
        local.frames[local.frame_count++] = (frame){scope.id, first_value, BL_DEFAULT};
    if (!slot_of(result))
        return result;
    if (!scope_reserve()) {
        value_release(result);
        return OUT_OF_MEMORY;
    }
    scope_add(result);
    return result;
}

bl_value bl_leave(bl_scope scope, bl_value result) {
    return unwind("bl_leave", scope, result, false);
}

bl_value bl_carry(bl_scope scope, bl_value state) {
    return note_failure(unwind("bl_carry", scope, state, true));
}

bl_value iterate(bl_value (*step)(void *context, bl_value state), void *context, const bool *done,
                 bl_value state) {
    state = value_retain(state);
    while (!*done && !bl_failed(state)) {
        bl_scope outer = bl_enter(), scope = bl_enter();
        bl_value next = value_retain(bl_leave(scope, step(context, state)));
        bl_leave(outer, BL_NONE);
        value_release(state);
        state = next;
    }
    bl_value last = value_hold(state);
    value_release(state);
    return last;
}
