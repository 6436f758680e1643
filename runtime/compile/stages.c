/* Finds stages: runs of steps that treat slices of their buffers independently, as a batch's
 * examples are treated. A thread takes a block of slices through a whole stage while it is in the
 * cache, and what only the stage uses shrinks to one block. */
#include "compile/steps.h"

#include "aten/direct.h"

/* What a block of one step should touch, in bytes. Smaller steps stay in the cache as they are. */
enum { BLOCK_BYTES = 384 << 10, SMALLEST_STEP = 1 << 20 };

/* A block does at least this many times the work that is repeated for it. */
enum { PAYBACK = 12, CYCLES_TO_START = 1000 };

/* The loop that goes through the result from end to end, or -1. */
static int outer_loop(const plan *p, const step *s) {
    for (int d = s->fixed_rank; d < s->rank; d++)
        if (s->operands[0].strides[d] * s->sizes[d] == p->buffers[s->operands[0].buffer].count &&
            s->sizes[d] > 1)
            return d;
    return -1;
}

/* Whether turn i of loop `d` keeps to the ith of equal slices of the operand's buffer. */
static bool keeps_to_slices(const plan *p, const step *s, int index, int d) {
    const operand *x = &s->operands[index];
    int64_t reach = x->offset;
    for (int e = 0; e < s->rank; e++)
        reach += e == d ? 0 : (s->sizes[e] - 1) * x->strides[e];
    return x->strides[d] * s->sizes[d] == p->buffers[x->buffer].count && reach < x->strides[d];
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

/* Gives the end of the longest stage from `begin`, and how many slices it has.
 * `written_in` has, for each buffer, 1 + the beginning of the last stage that wrote to it. */
static int find_stage(const plan *p, int begin, int *written_in, int64_t *slices) {
    int end = begin;
    for (*slices = 0; end < (int)p->step_count; end++) {
        const step *s = p->steps[end];
        int d = s->kind == STEP_CALL ? -1 : outer_loop(p, s);
        if (d < 0 || common_divisor(s->sizes[d], *slices) < 2 * (int64_t)p->workers)
            break;
        /* Such a copy costs nothing if it can take its source over, which it cannot in a stage. */
        const buffer *result = &p->buffers[s->operands[0].buffer];
        bool fits = !(is_copy(p, s) && result->layered && result->first == end);
        for (int i = 0; i < s->operand_count; i++)
            if (i < s->written_count || written_in[s->operands[i].buffer] == begin + 1)
                fits &= keeps_to_slices(p, s, i, d);
        if (!fits)
            break;
        for (int i = 0; i < s->written_count; i++)
            written_in[s->operands[i].buffer] = begin + 1;
        *slices = common_divisor(s->sizes[d], *slices);
    }
    return end;
}

/* How many slices make a block; 0 if the stage is better run step by step. */
static int64_t block_size(const plan *p, int begin, int end, int64_t slices) {
    double most_bytes = 0, cycles = 0, repeated = 0;
    for (int position = begin; position < end; position++) {
        const step *s = p->steps[position];
        int d = outer_loop(p, s);
        double bytes = 0;
        for (int i = 0; i < s->operand_count; i++) {
            const buffer *b = &p->buffers[s->operands[i].buffer];
            int64_t count = operand_extent(s, i) < b->count ? operand_extent(s, i) : b->count;
            if (s->operands[i].strides[d])
                bytes += (double)count * (double)shim_dtype_size(b->dtype);
            else
                repeated += (double)count / 2;
        }
        most_bytes = bytes > most_bytes ? bytes : most_bytes;
        cycles += bytes / 16 + (s->kind == STEP_PRODUCT ? (double)step_size(s) / 24 : 0);
        repeated += CYCLES_TO_START;
    }
    double blocks = most_bytes / BLOCK_BYTES, affordable = cycles / repeated / PAYBACK;
    blocks = blocks < affordable ? blocks : affordable;
    int64_t rounds = (int64_t)(blocks < (double)slices ? blocks : (double)slices) / p->workers;
    if (end - begin < 2 || most_bytes < SMALLEST_STEP || rounds < 2)
        return 0;
    /* Of the counts near that one, the one that leaves threads idle for the shortest time. */
    int64_t best = 0, shortest = INT64_MAX;
    for (int64_t tried = rounds; 2 * tried > rounds; tried--) {
        int64_t size = (slices + tried * p->workers - 1) / (tried * p->workers);
        int64_t longest = (slices + size * p->workers - 1) / (size * p->workers) * size;
        best = longest < shortest ? size : best;
        shortest = longest < shortest ? longest : shortest;
    }
    return best;
}

static void divide_stage(plan *p, int begin, int end, int64_t slices, int64_t size) {
    int64_t rest = slices % size;
    for (int position = begin; position < end; position++) {
        step *s = p->steps[position];
        int d = outer_loop(p, s);
        int64_t turns = s->sizes[d] / slices;
        for (int i = 0; i < s->operand_count; i++) {
            const buffer *b = &p->buffers[s->operands[i].buffer];
            bool local = b->storage == IN_ARENA && !b->kept && b->first >= begin && b->last < end;
            s->operands[i].block_stride = local ? 0 : size * turns * s->operands[i].strides[d];
        }
        s->stage_end = end;
        s->blocks = (slices + size - 1) / size;
        step *tail = rest ? memory_new(1, sizeof *tail) : NULL;
        p->failed |= rest && !tail;
        if (tail) {
            *tail = *s;
            tail->sizes[d] = rest * turns;
        }
        s->tail = tail;
        s->sizes[d] = size * turns;
    }
    for (int position = begin; position < end; position++) {
        for (int i = 0; i < p->steps[position]->written_count; i++) {
            const operand *result = &p->steps[position]->operands[i];
            buffer *b = &p->buffers[result->buffer];
            if (b->storage == IN_ARENA && !result->block_stride) {
                b->storage = IN_BLOCK;
                b->count = b->count / slices * size;
            }
        }
    }
}

void find_stages(plan *p) {
    int *written_in = scratch(p->buffer_count, sizeof *written_in);
    p->failed |= !written_in;
    p->workers = shim_thread_count();
    for (size_t i = 0; i < p->step_count; i++)
        if (p->steps[i]->kind != STEP_CALL)
            tidy_loops(p->steps[i], p->steps[i]->operands[0].strides);
    for (int begin = 0, end;
         !p->failed && begin<(int)p->step_count; begin = end> begin ? end : begin + 1) {
        int64_t slices;
        end = find_stage(p, begin, written_in, &slices);
        int64_t size = end > begin ? block_size(p, begin, end, slices) : 0;
        if (size)
            divide_stage(p, begin, end, slices, size);
    }
}
