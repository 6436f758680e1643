/* Fuses maps, lets steps write where their results would be copied, and removes dead steps. */
#include "compile/steps.h"

#include <sys/queue.h>

/* Below this many elements, strides matter less than the number of steps. */
enum { SMALL = 2048 };

static void close_gaps(plan *p) {
    size_t kept = 0;
    for (size_t i = 0; i < p->step_count; i++)
        if (p->steps[i])
            p->steps[kept++] = p->steps[i];
    p->step_count = kept;
    count_accesses(p);
}

static void remove_step(plan *p, size_t position) {
    free_step(p->steps[position]);
    p->steps[position] = NULL;
}

static void remove_dead_steps(plan *p) {
    for (size_t i = 0; i < p->buffer_count; i++)
        p->buffers[i].readers = 0;
    for (size_t position = p->step_count; position-- > 0;) {
        const step *s = p->steps[position];
        bool written, needed = s->call && s->call->node->effect;
        for (int i = 0, index; (index = buffer_at(s, i, &written)) >= 0; i++)
            needed |= written && (p->buffers[index].readers > 0 || p->buffers[index].kept);
        for (int i = 0, index; needed && (index = buffer_at(s, i, &written)) >= 0; i++)
            p->buffers[index].readers += !written;
        if (!needed)
            remove_step(p, position);
    }
    close_gaps(p);
}

/* A map with one reader moves into it, unless that would compute its elements more than once. */
static bool fuse_operand(plan *p, step *reader, int index) {
    const buffer *b = &p->buffers[reader->operands[index].buffer];
    if (b->storage != IN_ARENA || b->kept || b->writers != 1 || b->readers != 1)
        return false;
    const step *source = p->steps[b->first];
    return is_plain_map(source) && step_size(source) == b->count && step_size(reader) <= b->count &&
           absorb_map(reader, index, source);
}

static void fuse_maps(plan *p) {
    for (size_t position = 0; position < p->step_count; position++) {
        step *s = p->steps[position];
        for (int i = 1; s->kind == STEP_MAP && i < s->operand_count; i++)
            if (fuse_operand(p, s, i))
                i = 0;
    }
}

/* No map takes a float64 product's result as it lies, so it had better be written where it goes. */
static bool is_float64_product(const plan *p, int index) {
    const buffer *b = &p->buffers[index];
    return b->dtype == dtype_code(BL_FLOAT64) && b->writers == 1 && p->steps[b->first] &&
           p->steps[b->first]->kind == STEP_PRODUCT;
}

/* Whether `copy` reads each element of its source once, in runs that stay runs. */
static bool takes_all(const plan *p, const step *copy) {
    step ordered = *copy;
    tidy_loops(&ordered, copy->operands[1].strides);
    int64_t count = 1;
    for (int d = ordered.rank; d-- > 0; count *= ordered.sizes[d])
        if (ordered.operands[1].strides[d] != count)
            return false;
    return count == p->buffers[copy->operands[1].buffer].count &&
           (count < SMALL || is_float64_product(p, copy->operands[1].buffer) ||
            ordered.operands[0].strides[ordered.rank - 1] == 1);
}

/* Points a step's accesses to the source of `copy` at its destination. */
static bool redirect(step *s, const step *copy) {
    bool written;
    for (int i = 0, index; (index = buffer_at(s, i, &written)) >= 0; i++) {
        operand followed[STEP_OPERANDS];
        if (index != copy->operands[1].buffer)
            continue;
        /* These two rely on the layout that they chose for their results. */
        bool particular = written && (s->kind == STEP_UNPOOL || s->accumulates);
        if (particular || !follow_operand(s, i, copy, 1, followed))
            return false;
        s->operands[i] = followed[0];
    }
    return true;
}

/* One of the steps that touch a buffer. */
typedef struct access {
    size_t position;
    STAILQ_ENTRY(access) next;
} access;

typedef STAILQ_HEAD(, access) access_list;

/* A list for each buffer; NULL when memory has run out. */
static access_list *list_accesses(const plan *p) {
    size_t count = 0;
    bool written;
    for (size_t position = 0; position < p->step_count; position++)
        for (int i = 0; buffer_at(p->steps[position], i, &written) >= 0; i++)
            count++;
    access_list *lists = scratch(p->buffer_count, sizeof *lists);
    access *unused = scratch(count, sizeof *unused);
    if (!lists || !unused)
        return NULL;
    for (size_t i = 0; i < p->buffer_count; i++)
        STAILQ_INIT(&lists[i]);
    for (size_t position = 0; position < p->step_count; position++) {
        for (int i = 0, index; (index = buffer_at(p->steps[position], i, &written)) >= 0; i++) {
            access *added = unused++;
            added->position = position;
            STAILQ_INSERT_TAIL(&lists[index], added, next);
        }
    }
    return lists;
}

static void remove_copy(plan *p, access_list *accesses, size_t position) {
    const step *copy = p->steps[position];
    const int source = copy->operands[1].buffer, target = copy->operands[0].buffer;
    buffer *from = &p->buffers[source], *to = &p->buffers[target];
    if (from->storage != IN_ARENA || from->kept || to->layered || !takes_all(p, copy))
        return;
    for (int pass = 0; pass < 2; pass++) { /* all of them, or none */
        for (access *at = STAILQ_FIRST(&accesses[source]); at; at = STAILQ_NEXT(at, next)) {
            step *s = p->steps[at->position];
            if (!s || s == copy)
                continue;
            step trial = *s;
            if (s->kind == STEP_CALL || !redirect(pass ? s : &trial, copy))
                return;
        }
    }
    to->layered = from->layered;
    STAILQ_CONCAT(&accesses[target], &accesses[source]);
    remove_step(p, position);
}

void optimise_steps(plan *p) {
    remove_dead_steps(p);
    fuse_maps(p);
    remove_dead_steps(p);
    access_list *accesses = list_accesses(p);
    p->failed |= !accesses;
    for (size_t position = p->step_count; accesses && position-- > 0;)
        if (is_copy(p, p->steps[position]))
            remove_copy(p, accesses, position);
    close_gaps(p);
}
