/* How values are stored. Private to the files that implement value.h.
 *
 * The low three bits of a handle are a tag. Constants, small integers, dtypes and ops fit in the
 * rest. Any other value lives in a reference-counted slot, and its handle has the slot's index and
 * generation; freeing a slot changes its generation, which is how a stale handle is told.
 */
#ifndef VALUE_SLOT_H
#define VALUE_SLOT_H

#include "value/op_id.h"
#include "value/value.h"

#include <stdatomic.h>

enum { TAG_CONSTANT, TAG_INT, TAG_SLOT, TAG_OP = OP_ID_TAG, TAG_DTYPE, TAG_MASK = 7 };
enum { BITS_FALSE = 16, BITS_TRUE = 24 };
enum { INLINE_ITEMS = 5, INLINE_TEXT = 32, CHUNK_SLOTS = 4096, MOST_CHUNKS = 1 << 17 };

typedef struct slot {
    _Atomic uint32_t generation; /* odd while in use */
    atomic_int references, keeps;
    uint32_t index;
    struct slot *next; /* in a free list */
    uint8_t kind, depth;
    bool ragged;          /* a tuple whose items are the examples of a batch */
    uint32_t descendants; /* of a container, counting each repeat of a branch */
    union {
        int64_t integer;
        double number[2];
        struct {
            shim_tensor *tensor;
            unrounded unrounded;
        };
        struct {
            char *chars;
            size_t cause; /* where an error's text goes on after its place */
            shim_failure failure;
            char room[INLINE_TEXT];
        } text;
        struct {
            size_t count;
            bl_value *items; /* a dict's keys follow its values */
            bl_value room[INLINE_ITEMS];
        } container;
        struct { /* an object, or a function */
            void *payload;
            void (*release)(void *payload);
            bl_callback callback;
            bl_value (*run)(bl_value state, bl_value args);
            bl_value state;
            const char *class_name; /* of the host's object that a closure stands for */
        } owner;
    };
} slot;

extern slot *_Atomic slot_chunks[MOST_CHUNKS];

/* NULL for a handle that is stale or has no slot. */
static inline slot *slot_of(bl_value value) {
    if ((value.bits & TAG_MASK) != TAG_SLOT)
        return NULL;
    uint32_t index = (uint32_t)value.bits >> 3, generation = (uint32_t)(value.bits >> 32);
    slot *chunk = atomic_load_explicit(&slot_chunks[index / CHUNK_SLOTS], memory_order_acquire);
    slot *found = chunk && generation % 2 ? &chunk[index % CHUNK_SLOTS] : NULL;
    return found && atomic_load_explicit(&found->generation, memory_order_relaxed) == generation
               ? found
               : NULL;
}

static inline slot *slot_if(bl_value value, bl_kind kind) {
    slot *found = slot_of(value);
    return found && found->kind == kind ? found : NULL;
}

/* Counts one allocation for memory_fail_at, and says whether it is the one to fail. */
extern _Thread_local size_t memory_countdown __attribute__((visibility("hidden")));
static inline bool memory_failure_due(void) {
    if (!memory_countdown || --memory_countdown)
        return false;
    note_failure(OUT_OF_MEMORY);
    return true;
}

/* A slot with an empty payload, owned by the innermost scope; NULL when memory has run out. */
slot *slot_new(bl_kind kind, bl_value *handle);

/* Hands this thread's free slots to the other threads. */
void slot_end_thread(void);

/* Makes sure that the innermost scope can take one more value, and hands it a reference. */
bool scope_reserve(void);
void scope_add(bl_value value);

/* Until scope_unseal is given what scope_seal returned, bl_leave refuses the scopes open now. */
size_t scope_seal(void);
void scope_unseal(size_t previous);

/* Arranges for this thread's scopes and free slots to be given up when it ends. */
void scope_watch_thread(void);

/* A string or an error with room for `length` characters. */
slot *text_new(bl_kind kind, size_t length, bl_value *handle);

#endif
