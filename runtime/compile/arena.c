/* The memory plan: temporaries whose lives do not overlap share one allocation. */
#include "compile/steps.h"

#include <string.h>
#include <sys/queue.h>

enum { ALIGNMENT = 64 };

size_t buffer_bytes(const buffer *b) {
    return ((size_t)b->count * shim_dtype_size(b->dtype) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

size_t arena_size(const plan *p) {
    return p->arena_bytes + (size_t)p->workers * p->block_bytes;
}

/* A live temporary, and the gap between it and the one before. */
typedef struct allocation {
    buffer *buffer; /* NULL unless it is live */
    size_t gap;
    TAILQ_ENTRY(allocation) by_place;
    LIST_ENTRY(allocation) by_gap; /* unless the gap is 0 */
} allocation;

/* Gaps are listed by their highest bit. A search looks at no more than MOST_TRIES of each list. */
enum { GAP_CLASSES = 64, MOST_TRIES = 64 };

typedef struct live_set {
    allocation *of; /* by buffer */
    TAILQ_HEAD(allocations, allocation) by_place;
    LIST_HEAD(, allocation) by_gap[GAP_CLASSES];
    size_t peak;
} live_set;

static int gap_class(size_t bytes) {
    return GAP_CLASSES - 1 - __builtin_clzll(bytes | 1);
}

static size_t end_of(const allocation *a) {
    return a ? a->buffer->place + buffer_bytes(a->buffer) : 0;
}

static void set_gap(live_set *live, allocation *a, size_t gap) {
    if (a->gap)
        LIST_REMOVE(a, by_gap);
    a->gap = gap;
    if (gap)
        LIST_INSERT_HEAD(&live->by_gap[gap_class(gap)], a, by_gap);
}

/* The temporary after the smallest gap that fits, and of equal ones the lowest; or NULL. */
static allocation *find_gap(const live_set *live, size_t bytes) {
    allocation *best = NULL;
    for (int class = gap_class(bytes); !best && class < GAP_CLASSES; class++) {
        allocation *a = LIST_FIRST(&live->by_gap[class]);
        for (int tries = 0; a && tries < MOST_TRIES; tries++, a = LIST_NEXT(a, by_gap))
            if (a->gap >= bytes &&
                (!best || a->gap < best->gap || (a->gap == best->gap && end_of(a) < end_of(best))))
                best = a;
    }
    return best;
}

/* Puts `b` at the start of the gap before `next`, or with NULL at the end. */
static void occupy(live_set *live, allocation *a, buffer *b, allocation *next) {
    a->buffer = b;
    if (next) {
        b->place = next->buffer->place - next->gap;
        TAILQ_INSERT_BEFORE(next, a, by_place);
        set_gap(live, next, next->gap - buffer_bytes(b));
    } else {
        b->place = end_of(TAILQ_LAST(&live->by_place, allocations));
        TAILQ_INSERT_TAIL(&live->by_place, a, by_place);
    }
    live->peak = end_of(a) > live->peak ? end_of(a) : live->peak;
}

static void vacate(live_set *live, allocation *a) {
    allocation *next = TAILQ_NEXT(a, by_place);
    if (next)
        set_gap(live, next, a->gap + buffer_bytes(a->buffer) + next->gap);
    set_gap(live, a, 0);
    TAILQ_REMOVE(&live->by_place, a, by_place);
    a->buffer = NULL;
}

/* A whole copy of a temporary that is not needed again takes it over. This is what makes a series
 * of writes into parts of one tensor cost no more than those parts. */
static bool takes_over(plan *p, live_set *live, int position) {
    const step *s = p->steps[position];
    if (!is_copy(p, s) || s->blocks)
        return false;
    buffer *to = &p->buffers[s->operands[0].buffer], *from = &p->buffers[s->operands[1].buffer];
    allocation *heir = &live->of[s->operands[0].buffer], *old = &live->of[s->operands[1].buffer];
    if (to->storage != IN_ARENA || !old->buffer || from->kept || from->last != position ||
        to->first != position || to->count != from->count || step_size(s) != to->count ||
        s->operands[1].offset != 0 ||
        memcmp(s->operands[0].strides, s->operands[1].strides, sizeof s->sizes) != 0)
        return false;
    to->place = from->place;
    heir->buffer = to;
    TAILQ_INSERT_BEFORE(old, heir, by_place);
    TAILQ_REMOVE(&live->by_place, old, by_place);
    set_gap(live, heir, old->gap);
    set_gap(live, old, 0);
    old->buffer = NULL;
    return true;
}

static void vacate_spent(const plan *p, live_set *live, int position) {
    bool written;
    for (int i = 0, index; (index = buffer_at(p->steps[position], i, &written)) >= 0; i++) {
        const buffer *b = live->of[index].buffer;
        if (b && !b->kept && b->last == position)
            vacate(live, &live->of[index]);
    }
}

/* Gives the bytes that the buffers in one kind of storage need. */
static size_t place_storage(plan *p, storage where) {
    live_set live = {scratch(p->buffer_count, sizeof *live.of)};
    TAILQ_INIT(&live.by_place);
    p->failed |= !live.of;
    for (int position = 0, vacated = 0; live.of && position < (int)p->step_count; position++) {
        step *s = p->steps[position];
        bool written;
        if (where == IN_ARENA && takes_over(p, &live, position))
            s->items = 0;
        for (int i = 0, index; s->items && (index = buffer_at(s, i, &written)) >= 0; i++) {
            buffer *b = &p->buffers[index];
            if (written && b->storage == where && b->first == position)
                occupy(&live, &live.of[index], b, find_gap(&live, buffer_bytes(b)));
        }
        /* Another block may still be at the start of the stage. */
        if (where == IN_ARENA && position + 1 < s->stage_end)
            continue;
        while (vacated <= position)
            vacate_spent(p, &live, vacated++);
    }
    return live.peak;
}

void place_buffers(plan *p) {
    p->arena_bytes = place_storage(p, IN_ARENA);
    p->block_bytes = place_storage(p, IN_BLOCK);
}
