/* Pointwise programs and their reductions. A program runs an instruction at a time over a tile
 * that stays in the first-level cache, so it needs no compiler. */
#include "compile/kernels/elementary.h"

#include <string.h>

/* One operand's part of a tile. */
typedef struct patch {
    char *data;
    int64_t row_stride, column_stride;
} patch;

typedef struct tile {
    int64_t rows, columns;
    bool first; /* no earlier tile has the same results */
    patch patches[STEP_OPERANDS];
} tile;

/* Where an instruction's result is. A single vector, repeated, has no pace. */
typedef struct source {
    const float *data;
    int64_t pace;
} source;

INLINE vec truth(ivec mask) {
    return (vec)(mask & (ivec)splat(1));
}

typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

/* To the nearest, and of two the even one. */
INLINE vec to_bfloat16(vec x) {
    uvec word = (uvec)x;
    return choose(x == x, (vec)((word + 0x7fff + (word >> 16 & 1)) & 0xffff0000), splat(NAN));
}

INLINE void load_bfloat16(float *to, const uint16_t *from, int64_t stride, int64_t count) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    int64_t i = 0;
    for (; stride == 1 && i + LANES <= count; i += LANES)
        store(to + i, (vec)(__builtin_convertvector(*(const halves *)(from + i), uvec) << 16));
    for (; i < count; i++)
        memcpy(to + i, &(uint32_t){(uint32_t)from[i * stride] << 16}, sizeof *to);
}

INLINE void store_bfloat16(uint16_t *to, int64_t stride, const float *from, bool pace,
                           int64_t count) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    int64_t i = 0;
    for (; stride == 1 && pace && i + LANES <= count; i += LANES)
        *(halves *)(to + i) = __builtin_convertvector((uvec)load(from + i) >> 16, halves);
    for (uint32_t word; i < count; i++) {
        memcpy(&word, from + i * pace, sizeof word);
        to[i * stride] = (uint16_t)(word >> 16);
    }
}

static void run_instruction(const instruction *in, const source *sources, float *to,
                            int64_t count) {
    source x = sources[in->from[0]], y = sources[in->from[1]], z = sources[in->from[2]];
#define CASE(op, expression)                                                                       \
    case op:                                                                                       \
        for (int64_t i = 0; i < count;                                                             \
             i += LANES, x.data += x.pace, y.data += y.pace, z.data += z.pace)                     \
            store(to + i, expression);                                                             \
        break
#define A load(x.data)
#define B load(y.data)
    switch (in->op) {
        CASE(OP_NEGATE, -A);
        CASE(OP_ABS, vec_abs(A));
        CASE(OP_TO_BFLOAT16, to_bfloat16(A));
        CASE(OP_SQRT, vec_sqrt(A));
        CASE(OP_EXP, vec_exp(A));
        CASE(OP_LOG, vec_log(A));
        CASE(OP_TANH, vec_tanh(A));
        CASE(OP_ERF, vec_erf(A));
        CASE(OP_ADD, A + B);
        CASE(OP_SUBTRACT, A - B);
        CASE(OP_MULTIPLY, A * B);
        CASE(OP_DIVIDE, A / B);
        CASE(OP_MAX, vec_max(A, B));
        CASE(OP_MIN, vec_min(A, B));
        CASE(OP_LESS, truth(A < B));
        CASE(OP_AT_MOST, truth(A <= B));
        CASE(OP_EQUAL, truth(A == B));
        CASE(OP_UNEQUAL, truth(A != B));
        CASE(OP_WHERE, choose(A != 0, B, load(z.data)));
    default:
        break;
    }
}

/* Whether the patch is whole vectors, one after another. */
INLINE bool is_flat(const tile *t, const patch *p) {
    return p->column_stride == 1 && (t->rows == 1 || p->row_stride == t->columns) &&
           t->rows * t->columns % LANES == 0;
}

static source load_patch(const tile *t, const patch *p, int width, float *room) {
    int64_t count = t->rows * t->columns;
    if (width == sizeof(float) && is_flat(t, p))
        return (source){(const float *)p->data, LANES};
    if (width == sizeof(float) && !p->column_stride && (t->rows == 1 || !p->row_stride)) {
        store(room, splat(*(const float *)p->data));
        return (source){room, 0};
    }
    if (count % LANES) /* what lies in the spare lanes could be slow to compute with */
        store(room + count - count % LANES, splat(1));
    if (width == sizeof(float)) {
        VARIANT(copy_block)(room, t->columns, (const float *)p->data, p->row_stride,
                            p->column_stride, t->rows, t->columns);
        return (source){room, LANES};
    }
    for (int64_t r = 0; width == sizeof(uint16_t) && r < t->rows; r++)
        load_bfloat16(room + r * t->columns, (const uint16_t *)p->data + r * p->row_stride,
                      p->column_stride, t->columns);
    for (int64_t r = 0; width == 1 && r < t->rows; r++) {
        const char *restrict flags = p->data + r * p->row_stride;
        float *restrict row = room + r * t->columns;
        for (int64_t c = 0; c < t->columns; c++)
            row[c] = flags[c * p->column_stride] != 0;
    }
    return (source){room, LANES};
}

INLINE vec combined(opcode op, vec a, vec b) {
    return op == OP_ADD ? a + b : op == OP_MAX ? vec_max(a, b) : vec_min(a, b);
}

INLINE float folded(opcode op, vec x) {
    UNROLLED for (int bit = 0; bit < __builtin_ctz(LANES); bit++) {
        x = combined(op, __builtin_shufflevector(x, x, LOW_HALVES),
                     __builtin_shufflevector(x, x, HIGH_HALVES));
    }
    return x[0];
}

INLINE void reduce_tile(opcode op, const tile *t, const float *from, int64_t pitch) {
    const patch *p = &t->patches[0];
    const vec identity = splat(op == OP_ADD ? 0 : op == OP_MAX ? -INFINITY : INFINITY);
    float *to = (float *)p->data;
    if (p->column_stride == 0) {
        int64_t rest = t->columns % LANES, whole = t->columns - rest;
        vec total = identity;
        for (int64_t r = 0; r < t->rows; r++, from += pitch, to += p->row_stride) {
            for (int64_t c = 0; c < whole; c += LANES)
                total = combined(op, total, load(from + c));
            if (rest)
                total = combined(
                    op, total, choose(first_lanes(rest), load_some(from + whole, rest), identity));
            if (p->row_stride == 0 && r + 1 < t->rows)
                continue;
            float part = folded(op, total);
            *to = t->first ? part : combined(op, splat(*to), splat(part))[0];
            total = identity;
        }
        return;
    }
    int64_t merged = p->row_stride ? 1 : t->rows;
    for (int64_t r = 0; r < t->rows; r += merged) {
        float *line = to + r * p->row_stride;
        int64_t whole = merged == 1 && p->column_stride == 1 ? t->columns / LANES * LANES : 0;
        const bool first = t->first;
        for (int64_t c = 0; c < whole; c += LANES)
            store(line + c,
                  combined(op, load(from + r * pitch + c), first ? identity : load(line + c)));
        for (int64_t c = whole; c < t->columns; c += LANES) {
            int64_t count = least(t->columns - c, LANES);
            float *at = line + c * p->column_stride;
            vec total = identity;
            for (int64_t i = r; i < r + merged; i++)
                total = combined(op, total, load_some(from + i * pitch + c, count));
            if (p->column_stride == 1)
                store_some(at, t->first ? total : combined(op, total, load_some(at, count)), count);
            for (int64_t i = 0; p->column_stride != 1 && i < count; i++, at += p->column_stride)
                *at = t->first ? total[i] : combined(op, splat(*at), total)[i];
        }
    }
}

/* `from` has rows `pitch` apart. Without `pace`, it is one number. */
static void store_tile(const step *s, const tile *t, const float *from, int64_t pitch, bool pace) {
    const patch *p = &t->patches[0];
    float *to = (float *)p->data;
    if (s->combine == OP_ADD) {
        reduce_tile(OP_ADD, t, from, pitch);
    } else if (s->combine == OP_MAX) {
        reduce_tile(OP_MAX, t, from, pitch);
    } else if (s->combine == OP_MIN) {
        reduce_tile(OP_MIN, t, from, pitch);
    } else if (s->operands[0].width == 1) {
        for (int64_t r = 0; r < t->rows; r++)
            for (int64_t c = 0; c < t->columns; c++)
                p->data[r * p->row_stride + c * p->column_stride] =
                    (char)(from[r * pitch + c * pace] != 0);
    } else if (s->operands[0].width == sizeof(uint16_t)) {
        for (int64_t r = 0; r < t->rows; r++)
            store_bfloat16((uint16_t *)p->data + r * p->row_stride, p->column_stride,
                           from + r * pitch, pace, t->columns);
    } else if (s->streams && is_flat(t, p) && is_aligned(to) && (!pace || pitch == t->columns)) {
        for (int64_t i = 0; i < t->rows * t->columns; i += LANES)
            stream(to + i, load(from + i * pace));
    } else if (p->column_stride == 1) {
        VARIANT(copy_block)(to, p->row_stride, from, pitch, pace, t->rows, t->columns);
    } else if (p->row_stride == 1) {
        VARIANT(copy_block)(to, p->column_stride, from, pace, pitch, t->columns, t->rows);
    } else {
        for (int64_t r = 0; r < t->rows; r++)
            for (int64_t c = 0; c < t->columns; c++)
                to[r * p->row_stride + c * p->column_stride] = from[r * pitch + c * pace];
    }
}

static void run_program(const step *s, const tile *t, float *slots) {
    const patch *only = &t->patches[1];
    if (s->length == 1 && s->program[0].op == OP_LOAD && s->operands[1].width == sizeof(float) &&
        only->column_stride == 1) {
        store_tile(s, t, (const float *)only->data, only->row_stride, true);
        return;
    }
    bool direct = !s->combine && !s->streams && s->operands[0].width == sizeof(float) &&
                  is_flat(t, &t->patches[0]);
    int64_t count = t->rows * t->columns;
    source sources[PROGRAM_LENGTH], result = {slots, 0};
    for (int i = 0; i < s->length; i++) {
        const instruction *in = &s->program[i];
        float *room = direct && i == s->length - 1 && in->op > OP_CONSTANT
                          ? (float *)t->patches[0].data
                          : slots + (ptrdiff_t)in->slot * TILE;
        result = (source){room, in->op == OP_CONSTANT ? 0 : LANES};
        if (in->op == OP_LOAD)
            result = load_patch(t, &t->patches[in->from[0]], s->operands[in->from[0]].width, room);
        else if (in->op == OP_CONSTANT)
            store(room, splat(in->constant));
        else
            run_instruction(in, sources, room, count);
        sources[i] = result;
    }
    if (!result.pace && s->combine) {
        VARIANT(copy_block)((float *)result.data, 0, result.data, 0, 0, 1, t->columns);
        store_tile(s, t, result.data, 0, true);
    } else if (result.data != (const float *)t->patches[0].data) {
        store_tile(s, t, result.data, result.pace ? t->columns : 0, result.pace != 0);
    }
}

/* Per-example gradients of dense layers are these, and writing them is most of their cost. */
static void run_outer(const step *s, const tile *t) {
    const patch *p = t->patches;
    int64_t rest = t->columns % LANES, whole = t->columns - rest;
    float *to = (float *)p[0].data;
    const float *column = (const float *)p[1].data, *row = (const float *)p[2].data;
    bool streams = s->streams && !rest && is_aligned(to) && p[0].row_stride % LANES == 0;
    for (int64_t r = t->rows; r > 0; r--) {
        vec factor = splat(*column);
        if (streams)
            for (int64_t c = 0; c < whole; c += LANES)
                stream(to + c, factor * load(row + c));
        else
            for (int64_t c = 0; c < whole; c += LANES)
                store(to + c, factor * load(row + c));
        if (rest)
            store_some(to + whole, factor * load_some(row + whole, rest), rest);
        to += p[0].row_stride;
        column += p[1].row_stride;
        row += p[2].row_stride;
    }
}

INLINE void move_elements(const tile *t, size_t width) {
    const patch *to = &t->patches[0], *from = &t->patches[1];
    for (int64_t r = 0; r < t->rows; r++)
        for (int64_t c = 0; c < t->columns; c++)
            memcpy(to->data + (r * to->row_stride + c * to->column_stride) * width,
                   from->data + (r * from->row_stride + c * from->column_stride) * width, width);
}

static void run_move(const tile *t, int width) {
    if (width == 1)
        move_elements(t, 1);
    else if (width == 2)
        move_elements(t, 2);
    else if (width == 4)
        move_elements(t, 4);
    else if (width == 8)
        move_elements(t, 8);
    else
        move_elements(t, (size_t)width);
}

/* A loop over tiles. */
typedef struct loop {
    int dim;
    int64_t pace, count, at;
} loop;

/* Puts the loops that reduce innermost, and gives how many tiles they cover. */
static int64_t list_loops(const step *s, loop *loops, int *count) {
    int64_t reduced = 1;
    for (int reducing = 0; reducing < 2; reducing++) {
        for (int d = 0; d < s->rank; d++) {
            int64_t pace = d == s->rank - 1 ? s->tile_columns : d == s->rank - 2 ? s->tile_rows : 1;
            if ((s->operands[0].strides[d] == 0) != reducing || s->sizes[d] <= pace)
                continue;
            loops[*count] = (loop){d, pace, (s->sizes[d] + pace - 1) / pace};
            reduced *= reducing ? loops[*count].count : 1;
            ++*count;
        }
    }
    return reduced;
}

INLINE void advance(const step *s, tile *t, loop *l, int64_t by) {
    l->at += by;
    for (int i = 0; i < s->operand_count; i++)
        t->patches[i].data += by * l->pace * s->operands[i].strides[l->dim] * s->operands[i].width;
    if (l->dim >= s->rank - 2)
        *(l->dim == s->rank - 1 ? &t->columns : &t->rows) =
            least(l->pace, s->sizes[l->dim] - l->at * l->pace);
}

void VARIANT(run_map)(int64_t begin, int64_t end, void *run) {
    const step *s = ((const step_run *)run)->step;
    vec slots[(s->slot_count ? s->slot_count : 1) * (TILE / LANES)];
    loop loops[STEP_RANK];
    int count = 0;
    int64_t reduced = list_loops(s, loops, &count);
    tile t;
    t.rows = s->tile_rows;
    t.columns = s->tile_columns;
    for (int i = 0; i < s->operand_count; i++)
        t.patches[i] =
            (patch){((const step_run *)run)->data[i], s->operands[i].strides[s->rank - 2],
                    s->operands[i].strides[s->rank - 1]};
    for (int64_t l = count, index = begin * reduced; l-- > 0 && index; index /= loops[l].count)
        advance(s, &t, &loops[l], index % loops[l].count);
    for (int64_t item = begin; item < end; item++) {
        for (int64_t part = 0; part < reduced; part++) {
            t.first = part == 0;
            if (s->outer)
                run_outer(s, &t);
            else if (s->moves)
                run_move(&t, s->operands[0].width);
            else
                run_program(s, &t, (float *)slots);
            int l = count - 1;
            for (; l >= 0 && loops[l].at + 1 == loops[l].count; l--)
                advance(s, &t, &loops[l], -loops[l].at);
            if (l >= 0)
                advance(s, &t, &loops[l], 1);
        }
    }
    if (s->streams)
        end_streams();
}
