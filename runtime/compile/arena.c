/* The memory plan: temporaries whose lives do not overlap share one allocation. */
#include "compile/steps.h"

#include <string.h>

enum { ALIGNMENT = 64 };

size_t buffer_bytes(const buffer *b) {
    return ((size_t)b->count * shim_dtype_size(b->dtype) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

size_t arena_size(const plan *p) {
    return p->arena_bytes + (size_t)p->workers * p->block_bytes;
}

/* The live temporaries, in the order of their places. */
typedef struct live_set {
    buffer **at;
    size_t count, peak;
} live_set;

/* Takes the smallest gap that fits, or else the end. */
static void allocate(live_set *live, buffer *b) {
    size_t bytes = buffer_bytes(b), best = live->count, best_gap = SIZE_MAX, end = 0;
    for (size_t i = 0; i < live->count; i++) {
        size_t gap = live->at[i]->place - end;
        if (gap >= bytes && gap < best_gap) {
            best = i;
            best_gap = gap;
            b->place = end;
        }
        end = live->at[i]->place + buffer_bytes(live->at[i]);
    }
    if (best == live->count)
        b->place = end;
    memmove((void *)(live->at + best + 1), (void *)(live->at + best),
            (live->count++ - best) * sizeof *live->at);
    live->at[best] = b;
    if (b->place + bytes > live->peak)
        live->peak = b->place + bytes;
}

/* A whole copy of a temporary that is not needed again takes it over. This is what makes a series
 * of writes into parts of one tensor cost no more than those parts. */
static bool takes_over(plan *p, live_set *live, int position) {
    const step *s = p->steps[position];
    if (!is_copy(p, s) || s->blocks)
        return false;
    buffer *to = &p->buffers[s->operands[0].buffer], *from = &p->buffers[s->operands[1].buffer];
    if (to->storage != IN_ARENA || from->storage != IN_ARENA || from->kept ||
        from->last != position || to->first != position || to->count != from->count ||
        step_size(s) != to->count || s->operands[1].offset != 0 ||
        memcmp(s->operands[0].strides, s->operands[1].strides, sizeof s->sizes) != 0)
        return false;
    to->place = from->place;
    for (size_t i = 0; i < live->count; i++)
        live->at[i] = live->at[i] == from ? to : live->at[i];
    return true;
}

/* Gives the bytes that the buffers in one kind of storage need. */
static size_t place_storage(plan *p, storage where, live_set live) {
    for (int position = 0; position < (int)p->step_count; position++) {
        step *s = p->steps[position];
        bool written;
        if (where == IN_ARENA && takes_over(p, &live, position))
            s->items = 0;
        for (int i = 0, index; s->items && (index = buffer_at(s, i, &written)) >= 0; i++)
            if (written && p->buffers[index].storage == where &&
                p->buffers[index].first == position)
                allocate(&live, &p->buffers[index]);
        /* Another block may still be at the start of the stage. */
        if (where == IN_ARENA && position + 1 < s->stage_end)
            continue;
        size_t kept = 0;
        for (size_t i = 0; i < live.count; i++)
            if (live.at[i]->kept || live.at[i]->last > position)
                live.at[kept++] = live.at[i];
        live.count = kept;
    }
    return live.peak;
}

void place_buffers(plan *p) {
    live_set none = {(buffer **)scratch(p->buffer_count, sizeof *none.at)};
    p->failed |= !none.at;
    if (none.at) {
        p->arena_bytes = place_storage(p, IN_ARENA, none);
        p->block_bytes = place_storage(p, IN_BLOCK, none);
    }
}
