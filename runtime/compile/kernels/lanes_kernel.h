/* The interpreter of lane programs, for the `real` that the including file defines. */
#include "compile/kernels/lanes.h"

#include <stdatomic.h>

enum { WIDTH = sizeof(rvec) / sizeof(real), BLOCK = LANE_BLOCK_BYTES / sizeof(rvec) };

typedef real unaligned_rvec
    __attribute__((vector_size(sizeof(rvec)), aligned(sizeof(real)), may_alias));

/* Lanes that follow one another along the last axis. */
typedef struct stretch {
    int64_t first, count, at[LANE_AXES];
} stretch;

typedef struct tile {
    stretch stretches[(size_t)MOST_LANE_BLOCKS * LANE_BLOCK_BYTES / sizeof(real)];
    int64_t stretch_count, lane_count, vector_count;
} tile;

static void find_tile(const lane_code *code, int64_t index, tile *t) {
    const int64_t *axes = code->axes, start = index * lanes_in_tile(code);
    t->lane_count = least(lanes_in_tile(code), axes[0] * axes[1] * axes[2] - start);
    t->vector_count = ((t->lane_count - 1) / ((int64_t)WIDTH * BLOCK) + 1) * BLOCK;
    t->stretch_count = 0;
    int64_t column = start % axes[2], row = start / axes[2] % axes[1],
            plane = start / axes[2] / axes[1];
    for (int64_t done = 0; done < t->lane_count; column = 0) {
        int64_t count = least(t->lane_count - done, axes[2] - column);
        t->stretches[t->stretch_count++] = (stretch){done, count, {plane, row, column}};
        done += count;
        plane += row + 1 == axes[1];
        row = row + 1 == axes[1] ? 0 : row + 1;
    }
}

INLINE int64_t offset_of(const lane_access *x, const stretch *s) {
    return s->at[0] * x->strides[0] + s->at[1] * x->strides[1] + s->at[2] * x->strides[2];
}

INLINE void copy_reals(real *to, int64_t to_stride, const real *from, int64_t from_stride,
                       int64_t count) {
    int64_t i = 0;
    if (to_stride == 1 && from_stride == 1) {
        for (; i + WIDTH <= count; i += WIDTH) {
            rvec x = *(const unaligned_rvec *)(from + i);
            __asm__("" ::: "memory"); /* keeps the loop from becoming a call of memcpy */
            *(unaligned_rvec *)(to + i) = x;
        }
    } else if (to_stride == 1 && from_stride == 0) {
        for (rvec x = *from - (rvec){0}; i + WIDTH <= count; i += WIDTH)
            *(unaligned_rvec *)(to + i) = x;
    }
    for (; i < count; i++)
        to[i * to_stride] = from[i * from_stride];
}

typedef int8_t bools __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef real many_reals
    __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));

INLINE void load_bools(real *to, const char *from, int64_t stride, int64_t count) {
    int64_t i = 0;
    for (; stride == 1 && i + LANES <= count; i += LANES)
        *(many_reals *)(to + i) = __builtin_convertvector(
            -__builtin_convertvector(*(const bools *)(from + i) != 0, ivec), many_reals);
    for (; i < count; i++)
        to[i] = from[i * stride] != 0;
}

/* A bool's lanes hold 0 or 1. */
INLINE void store_bools(char *to, int64_t stride, const real *from, int64_t count) {
    int64_t i = 0;
    for (; stride == 1 && i + LANES <= count; i += LANES)
        *(bools *)(to + i) = __builtin_convertvector(
            __builtin_convertvector(*(const many_reals *)(from + i), ivec), bools);
    for (; i < count; i++)
        to[i * stride] = (char)(from[i] != 0);
}

INLINE void load_lanes(real *to, const lane_access *x, const tile *t) {
    int64_t stride = x->strides[LANE_AXES - 1];
    for (const stretch *s = t->stretches; s < t->stretches + t->stretch_count; s++) {
        int64_t offset = offset_of(x, s);
        if (x->element == LANE_REAL)
            copy_reals(to + s->first, 1, (const real *)x->data + offset, stride, s->count);
        else
            load_bools(to + s->first, x->data + offset, stride, s->count);
    }
    for (int64_t i = t->lane_count; i < t->vector_count * WIDTH; i++)
        to[i] = to[0];
}

INLINE void store_stretch(const lane_access *x, const stretch *s, const real *from) {
    int64_t stride = x->strides[LANE_AXES - 1], offset = offset_of(x, s), count = s->count;
    char *data = x->data;
    switch (x->element) {
    case LANE_REAL:
        copy_reals((real *)data + offset, stride, from, 1, count);
        break;
    case LANE_BOOL:
        store_bools(data + offset, stride, from, count);
        break;
    case LANE_INT32:
        for (int64_t i = 0; i < count; i++)
            ((int32_t *)data)[offset + i * stride] = (int32_t)from[i];
        break;
    case LANE_INT64:
        for (int64_t i = 0; i < count; i++)
            ((int64_t *)data)[offset + i * stride] = (int64_t)from[i];
    }
}

INLINE void store_lanes(const lane_access *x, const real *from, const tile *t) {
    for (const stretch *s = t->stretches; s < t->stretches + t->stretch_count; s++)
        store_stretch(x, s, from + s->first);
}

INLINE bool has_nonzero(const real *x, int64_t count) {
    bool found = false;
    for (int64_t i = 0; i < count; i++)
        found |= x[i] != 0;
    return found;
}

#define PICK(condition, yes, no) ((rvec)choose((ivec)(condition), (vec)(yes), (vec)(no)))
#define TRUTH(condition) ((rvec)((ivec)(condition) & (ivec)one))

#define EACH_VECTOR(expression)                                                                    \
    for (int64_t block = 0; block < count; block += unrolled) {                                    \
        UNROLLED for (int i = 0; i < unrolled; i++) {                                              \
            const int64_t v = block + i;                                                           \
            to[v] = (expression);                                                                  \
        }                                                                                          \
    }                                                                                              \
    break
#define EACH_VECTOR_ROLLED(expression)                                                             \
    _Pragma("GCC unroll 2") for (int64_t v = 0; v < count; v++) to[v] = (expression);              \
    break
#define EACH_LANE(expression)                                                                      \
    for (int64_t v = 0; v < count; v++) {                                                          \
        UNROLLED for (int i = 0; i < WIDTH; i++) to[v][i] = (expression);                          \
    }                                                                                              \
    break

/* These are apart so that their constants do not crowd the loop that follows. */
__attribute__((noinline)) static void run_elementary(int op, rvec *to, const rvec *a, const rvec *b,
                                                     int64_t count) {
    switch (op) {
    case OP_EXP:
        EACH_VECTOR_ROLLED(ELEMENTARY(exp, a[v]));
    case OP_LOG:
        EACH_VECTOR_ROLLED(ELEMENTARY(log, a[v]));
    case OP_TANH:
        EACH_VECTOR_ROLLED(ELEMENTARY(tanh, a[v]));
    case OP_SIN:
        EACH_VECTOR_ROLLED(ELEMENTARY_IN_DOUBLE(sin, a[v]));
    case OP_COS:
        EACH_VECTOR_ROLLED(ELEMENTARY_IN_DOUBLE(cos, a[v]));
    case OP_EXPM1:
        EACH_VECTOR_ROLLED(ELEMENTARY_IN_DOUBLE(expm1, a[v]));
    case OP_SQRT:
        for (int64_t v = 0; v < count; v++) {
            rvec x = a[v];
            UNROLLED for (int i = 0; i < WIDTH; i++) x[i] = LIBM(sqrt)(x[i]);
            to[v] = x;
        }
        break;
    case OP_FLOOR:
        EACH_LANE(LIBM(floor)(a[v][i]));
    case OP_ERF:
        EACH_LANE(LIBM(erf)(a[v][i]));
    case OP_ASIN:
        EACH_LANE(LIBM(asin)(a[v][i]));
    case OP_ACOS:
        EACH_LANE(LIBM(acos)(a[v][i]));
    case OP_ATAN2:
        EACH_LANE(LIBM(atan2)(a[v][i], b[v][i]));
    default:
        EACH_LANE(LIBM(pow)(a[v][i], b[v][i]));
    }
}

INLINE void run_instructions(lane_run *run, char *registers, const tile *t, size_t begin,
                             size_t end, bool are_uniform) {
    const lane_code *code = run->code;
    const int unrolled = are_uniform ? 1 : BLOCK;
    const int64_t size = are_uniform ? UNIFORM_BYTES : (int64_t)code->blocks * LANE_BLOCK_BYTES;
    const int64_t count = are_uniform ? 1 : t->vector_count;
    const rvec zero = {0}, one = zero + 1, sign = -zero;
    for (const lane_instruction *in = code->instructions + begin, *last = code->instructions + end;
         in < last; in++) {
        rvec *to = (rvec *)(registers + (in->op == OP_STORE ? 0 : in->to) * size);
        const rvec *a =
            (rvec *)(registers +
                     (in->op <= OP_CONSTANT || in->op == OP_SPLAT ? 0 : in->from[0]) * size);
        const rvec *b = (rvec *)(registers + in->from[1] * size),
                   *c = (rvec *)(registers + in->from[2] * size);
        switch (in->op) {
        case OP_LOAD:
            load_lanes((real *)to, &run->accesses[in->from[0]], t);
            break;
        case OP_STORE:
            store_lanes(&run->accesses[in->to], (const real *)a, t);
            break;
        case OP_CONSTANT:
            EACH_VECTOR_ROLLED((real)code->constants[in->from[0]] - zero);
        case OP_SPLAT: {
            const rvec x = *(const rvec *)(run->uniforms + (size_t)in->from[0] * UNIFORM_BYTES);
            EACH_VECTOR(x);
        }
        case OP_CHECK:
            if (has_nonzero((const real *)a, t->lane_count))
                run->failed = true;
            break;
        case OP_NEGATE:
            EACH_VECTOR(-a[v]);
        case OP_ABS:
            EACH_VECTOR((rvec)((ivec)a[v] & ~(ivec)sign));
        case OP_ADD:
            EACH_VECTOR(a[v] + b[v]);
        case OP_SUBTRACT:
            EACH_VECTOR(a[v] - b[v]);
        case OP_MULTIPLY:
            EACH_VECTOR(a[v] * b[v]);
        case OP_DIVIDE:
            EACH_VECTOR(a[v] / b[v]);
        case OP_MULTIPLY_ADD:
            EACH_VECTOR(a[v] * b[v] + c[v]);
        case OP_MULTIPLY_SUBTRACT:
            EACH_VECTOR(a[v] * b[v] - c[v]);
        case OP_SUBTRACT_PRODUCT:
            EACH_VECTOR(c[v] - a[v] * b[v]);
        case OP_MAX:
            EACH_VECTOR(PICK((a[v] >= b[v]) | (a[v] != a[v]), a[v], b[v]));
        case OP_MIN:
            EACH_VECTOR(PICK((a[v] <= b[v]) | (a[v] != a[v]), a[v], b[v]));
        case OP_LESS:
            EACH_VECTOR(TRUTH(a[v] < b[v]));
        case OP_AT_MOST:
            EACH_VECTOR(TRUTH(a[v] <= b[v]));
        case OP_EQUAL:
            EACH_VECTOR(TRUTH(a[v] == b[v]));
        case OP_UNEQUAL:
            EACH_VECTOR(TRUTH(a[v] != b[v]));
        case OP_WHERE:
            EACH_VECTOR(PICK(a[v] != zero, b[v], c[v]));
        default:
            run_elementary(in->op, to, a, b, count);
        }
    }
}

static void run_on_tile(lane_run *run, char *registers, const tile *t, size_t begin, size_t end) {
    run_instructions(run, registers, t, begin, end, false);
}

static bool goes_on(const lane_access *mask, const tile *t) {
    int64_t stride = mask->strides[LANE_AXES - 1];
    for (const stretch *s = t->stretches; s < t->stretches + t->stretch_count; s++) {
        const char *flags = mask->data + offset_of(mask, s);
        for (int64_t i = 0; i < s->count; i++)
            if (flags[i * stride])
                return true;
    }
    return false;
}

static void repeat_on_tile(lane_run *run, char *registers, const tile *t) {
    const lane_access *mask = &run->accesses[run->repeats->mask];
    for (int64_t done = 0; goes_on(mask, t); done++) {
        if (done == run->repeats->count) {
            run->is_unfinished = true;
            return;
        }
        run_on_tile(run, registers, t, run->code->setup_end, run->code->length);
    }
}

/* A thread that stands for several workers needs the registers of only one. */
void RUN_LANES(int64_t worker, int64_t end, void *context) {
    (void)end;
    lane_run *run = context;
    const lane_code *code = run->code;
    tile t;
    if (worker < 0) {
        t.stretches[0] = (stretch){.count = 1};
        t.stretch_count = t.lane_count = t.vector_count = 1;
        run_instructions(run, run->uniforms, &t, 0, code->uniform_end, true);
        return;
    }
    char *registers = run->registers + (size_t)worker * code->register_count *
                                           (size_t)code->blocks * LANE_BLOCK_BYTES;
    t.vector_count = (int64_t)code->blocks * BLOCK;
    run_on_tile(run, registers, &t, code->uniform_end, code->setup_end);
    for (int64_t first;
         (first = atomic_fetch_add(&run->next_tile, run->tiles_at_a_time)) < run->tile_count;) {
        for (int64_t index = first; index < least(first + run->tiles_at_a_time, run->tile_count);
             index++) {
            find_tile(code, index, &t);
            if (run->repeats)
                repeat_on_tile(run, registers, &t);
            else
                run_on_tile(run, registers, &t, code->setup_end, code->length);
        }
    }
}
