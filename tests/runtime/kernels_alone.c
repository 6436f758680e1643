/* The plans' kernels against scalar loops, on steps of random sizes and layouts. It needs only the
 * C library, so that scripts/aarch64 can run it on another processor. compile_kernels.c reaches the
 * same kernels through bl_compile. */
#include "compile/kernels/kernels.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 200, MARGIN = 16 };

/* A step with its operands. `expected` has each operand's elements as they should end up, and a
 * margin after them, so that a stray write shows too. */
typedef struct trial {
    step step;
    step_run run;
    double *expected[STEP_OPERANDS];
    int64_t counts[STEP_OPERANDS];
} trial;

static const kernels *set;
static uint64_t random_state;

static int64_t pick(int64_t low, int64_t high) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return low + (int64_t)((random_state >> 33) % (uint64_t)(high - low + 1));
}

/* Sums and products of these are exact in any order. */
static float small_integer(void) {
    return (float)pick(-4, 4);
}

static float integer_or_nan(void) {
    return pick(0, 200) ? (float)pick(-50, 50) : NAN;
}

static float any_number(void) {
    static const float special[] = {0, -0.F, 1, -1, INFINITY, -INFINITY, NAN, 1e-40F, 88.5F, -100};
    if (pick(0, 4) == 0)
        return special[pick(0, sizeof special / sizeof *special - 1)];
    int exponent = (int)(pick(0, 3) ? pick(-4, 6) : pick(-120, 120));
    return ldexpf((float)pick(-(1 << 24), 1 << 24), exponent - 24);
}

static int64_t at_most(int64_t count, int64_t most) {
    return count < most ? count : most;
}

static int64_t parts(int64_t count, int64_t part) {
    return (count + part - 1) / part;
}

/* Operands ----------------------------------------------------------------------------------- */

/* An element is a bool, a float or a position, going by its width. */
static double element(const trial *t, int i, int64_t at) {
    const void *data = t->run.data[i];
    int width = t->step.operands[i].width;
    return width == 1   ? (double)((const uint8_t *)data)[at]
           : width == 4 ? (double)((const float *)data)[at]
                        : (double)((const int64_t *)data)[at];
}

static void set_element(trial *t, int i, int64_t at, float value) {
    void *data = t->run.data[i];
    int width = t->step.operands[i].width;
    if (width == 1)
        ((uint8_t *)data)[at] = value > 0;
    else if (width == 4)
        ((float *)data)[at] = value;
    else
        ((int64_t *)data)[at] = (int64_t)value;
    t->expected[i][at] = element(t, i, at);
}

/* Adds an operand that moves along the loops whose bits are in `loops`. Loop `innermost` has the
 * smallest stride, `gap`; then come the loops before it, and then those after it. */
static void add_laid_out(trial *t, unsigned loops, int innermost, int64_t gap, int width,
                         float (*draw)(void)) {
    step *s = &t->step;
    int i = s->operand_count++;
    int64_t count = gap;
    s->operands[i].width = width;
    for (int k = 0; k < s->rank; k++) {
        int d = (innermost + s->rank - k) % s->rank;
        s->operands[i].strides[d] = loops >> d & 1 ? count : 0;
        count *= loops >> d & 1 ? s->sizes[d] : 1;
    }
    t->counts[i] = count + MARGIN;
    t->run.data[i] = aligned_alloc(64, (size_t)parts(t->counts[i] * width, 64) * 64);
    t->expected[i] = calloc((size_t)t->counts[i], sizeof(double));
    if (!t->run.data[i] || !t->expected[i])
        abort();
    for (int64_t at = 0; at < t->counts[i]; at++)
        set_element(t, i, at, draw());
}

static void add_operand(trial *t, unsigned loops, int width, float (*draw)(void)) {
    int last = t->step.rank - 1, innermost = pick(0, 1) ? last : (int)pick(0, last);
    add_laid_out(t, loops, innermost, pick(0, 5) ? 1 : 2, width, draw);
}

static int64_t offset(const trial *t, int i, const int64_t *index) {
    int64_t sum = 0;
    for (int d = 0; d < t->step.rank; d++)
        sum += index[d] * t->step.operands[i].strides[d];
    return sum;
}

static double *expected_at(const trial *t, int i, const int64_t *index) {
    return &t->expected[i][offset(t, i, index)];
}

/* Moves to the next index of the loop nest. After the last, it gives false and the first again. */
static bool next(const step *s, int64_t *index) {
    for (int d = s->rank; d-- > 0; index[d] = 0) {
        if (++index[d] < s->sizes[d])
            return true;
    }
    return false;
}

static void expect_everywhere(trial *t, double value) {
    int64_t index[STEP_RANK] = {0};
    do
        *expected_at(t, 0, index) = value;
    while (next(&t->step, index));
}

/* Runs the step in two parts, as two threads would, and frees its operands. An element may be off
 * by `relative` of its size, and by `absolute`. */
static bool matches(trial *t, double relative, double absolute) {
    int64_t cut = pick(0, t->step.items);
    t->run.step = &t->step;
    set->run[t->step.kind](cut, t->step.items, &t->run);
    set->run[t->step.kind](0, cut, &t->run);
    bool same = true;
    for (int i = 0; i < t->step.operand_count; i++) {
        for (int64_t at = 0; same && at < t->counts[i]; at++) {
            double found = element(t, i, at), expected = t->expected[i][at];
            same = isnan(expected) ? isnan(found)
                   : isinf((float)expected)
                       ? found == (float)expected
                       : fabs(found - expected) <= relative * fabs(expected) + absolute;
            if (!same)
                printf("operand %d has %.9g at %lld, not %.9g\n", i, found, (long long)at,
                       expected);
        }
        free(t->run.data[i]);
        free(t->expected[i]);
    }
    return same;
}

/* Maps --------------------------------------------------------------------------------------- */

enum { ALL_LOOPS = 7, NO_ROWS = 5, NO_COLUMNS = 3 };

static double with_eight_bits(double x) {
    int exponent = isfinite(x) && fabs(x) >= FLT_MIN ? ilogb(x) : FLT_MIN_EXP - 1;
    return (float)ldexp(nearbyint(ldexp(x, 7 - exponent)), exponent - 7);
}

static double computed(opcode op, double a, double b, double c) {
    bool unordered = isnan(a) || isnan(b);
    const double results[] = {
        [OP_NEGATE] = -a,
        [OP_ABS] = fabs(a),
        [OP_TO_BFLOAT16] = with_eight_bits(a),
        [OP_SQRT] = sqrt(a),
        [OP_EXP] = exp(a),
        [OP_LOG] = log(a),
        [OP_TANH] = tanh(a),
        [OP_ERF] = erf(a),
        [OP_ADD] = a + b,
        [OP_SUBTRACT] = a - b,
        [OP_MULTIPLY] = a * b,
        [OP_DIVIDE] = a / b,
        [OP_MAX] = unordered ? NAN : fmax(a, b),
        [OP_MIN] = unordered ? NAN : fmin(a, b),
        [OP_LESS] = a < b,
        [OP_AT_MOST] = a <= b,
        [OP_EQUAL] = a == b,
        [OP_UNEQUAL] = a != b,
        [OP_WHERE] = a != 0 ? b : c,
    };
    return results[op];
}

static trial new_map(void) {
    trial t = {{STEP_MAP, .rank = 3, .sizes = {pick(1, 3), pick(1, 24)}, .written_count = 1}};
    t.step.sizes[2] = pick(0, 2) ? pick(1, 70) : 16 * pick(1, 4);
    t.step.streams = pick(0, 1);
    return t;
}

static void add_instruction(step *s, instruction in) {
    in.slot = (uint8_t)s->slot_count++;
    s->program[s->length++] = in;
}

static void add_load(trial *t, unsigned loops, int width, float (*draw)(void)) {
    add_instruction(&t->step, (instruction){OP_LOAD, {(uint8_t)t->step.operand_count}});
    add_operand(t, loops, width, draw);
}

static void choose_tiles(step *s) {
    s->tile_columns = at_most(s->sizes[2], 16 * pick(1, 5));
    s->tile_rows = at_most(s->sizes[1], TILE / s->tile_columns);
    const int64_t paces[] = {1, s->tile_rows, s->tile_columns};
    s->items = 1;
    for (int d = 0; d < 3; d++)
        s->items *= s->operands[0].strides[d] ? parts(s->sizes[d], paces[d]) : 1;
}

/* Works out the results with doubles, an element at a time. */
static void expect_map(trial *t) {
    const step *s = &t->step;
    int64_t index[STEP_RANK] = {0};
    do {
        double values[PROGRAM_LENGTH] = {0}, *result = expected_at(t, 0, index);
        for (int i = 0; i < s->length; i++) {
            const instruction *in = &s->program[i];
            values[i] = in->op == OP_LOAD ? *expected_at(t, in->from[0], index)
                        : in->op == OP_CONSTANT
                            ? in->constant
                            : computed(in->op, values[in->from[0]], values[in->from[1]],
                                       values[in->from[2]]);
        }
        double last = values[s->length - 1];
        *result = s->combine ? computed(s->combine, *result, last, 0) : last;
    } while (next(s, index));
}

static bool pointwise(int round) {
    opcode op = (opcode)(OP_NEGATE + round % (OP_WHERE + 1 - OP_NEGATE));
    bool compares = op >= OP_LESS && op <= OP_UNEQUAL;
    trial t = new_map();
    add_operand(&t, ALL_LOOPS, compares && pick(0, 1) ? 1 : 4, any_number);
    add_load(&t, ALL_LOOPS, op == OP_WHERE && pick(0, 1) ? 1 : 4, any_number);
    for (int i = 1; i < arity_of(op); i++) {
        if (pick(0, 4))
            add_load(&t, pick(0, 1) ? ALL_LOOPS : (unsigned)pick(0, ALL_LOOPS), 4, any_number);
        else
            add_instruction(&t.step, (instruction){OP_CONSTANT, .constant = any_number()});
    }
    add_instruction(&t.step, (instruction){op, {0, arity_of(op) > 1, arity_of(op) > 2 ? 2 : 0}});
    choose_tiles(&t.step);
    expect_map(&t);
    return matches(&t, 4e-7, op == OP_ERF ? 1e-6 : FLT_TRUE_MIN);
}

static bool reduction(int round) {
    static const opcode ops[] = {OP_ADD, OP_MAX, OP_MIN};
    static const double identities[] = {0, -INFINITY, INFINITY};
    trial t = new_map();
    t.step.combine = ops[round % 3];
    add_operand(&t, (unsigned)(round % ALL_LOOPS), 4, small_integer);
    add_load(&t, ALL_LOOPS, 4, round % 4 ? small_integer : integer_or_nan);
    if (pick(0, 1))
        add_instruction(&t.step, (instruction){OP_NEGATE});
    choose_tiles(&t.step);
    expect_everywhere(&t, identities[round % 3]);
    expect_map(&t);
    return matches(&t, 0, 0);
}

static bool outer_product(int round) {
    trial t = new_map();
    t.step.outer = true;
    add_laid_out(&t, ALL_LOOPS, 2, 1, 4, small_integer);
    add_load(&t, NO_COLUMNS, 4, small_integer);
    add_instruction(&t.step, (instruction){OP_LOAD, {2}});
    add_laid_out(&t, round % 2 ? NO_ROWS : ALL_LOOPS, 2, 1, 4, small_integer);
    add_instruction(&t.step, (instruction){OP_MULTIPLY, {0, 1}});
    choose_tiles(&t.step);
    expect_map(&t);
    return matches(&t, 0, 0);
}

static bool copy(int round) {
    static const int widths[] = {1, 4, 8};
    int width = widths[round % 3];
    trial t = new_map();
    t.step.moves = width != 4;
    add_operand(&t, ALL_LOOPS, width, small_integer);
    add_load(&t, pick(0, 2) ? ALL_LOOPS : (unsigned)pick(0, ALL_LOOPS), width, small_integer);
    choose_tiles(&t.step);
    expect_map(&t);
    return matches(&t, 0, 0);
}

/* Products ----------------------------------------------------------------------------------- */

/* Rows, columns and terms have two loops each. Now and then, one class outgrows its block. */
static bool product(int round) {
    enum { BATCH = 1, ROWS = 3 << 1, COLUMNS = 3 << 3, TERMS = 3 << 5 };
    trial t = {{STEP_PRODUCT, .rank = 7, .written_count = 1, .class_ends = {1, 3, 5, 7}}};
    step *s = &t.step;
    for (int d = 0; d < s->rank; d++)
        s->sizes[d] = d == 0 || d % 2 ? pick(1, 2) : pick(1, 12);
    s->sizes[2] += round % 20 == 0 ? PRODUCT_ROWS : 0;
    s->sizes[4] += round % 3 == 1 ? set->panel - 4 : 0;
    s->sizes[6] += round % 20 == 10 ? PRODUCT_DEPTH : 0;
    s->accumulates = pick(0, 3) == 0;
    s->streams = pick(0, 1);
    add_operand(&t, BATCH | ROWS | COLUMNS, 4, small_integer);
    add_operand(&t, BATCH | ROWS | TERMS, 4, small_integer);
    add_operand(&t, BATCH | COLUMNS | TERMS, 4, small_integer);
    int64_t rows = s->sizes[1] * s->sizes[2], columns = s->sizes[3] * s->sizes[4];
    s->tile_rows = pick(0, 2) ? rows : 8;
    s->tile_columns = s->accumulates ? columns : set->panel;
    s->items = s->sizes[0] * parts(rows, s->tile_rows) * parts(columns, s->tile_columns);
    if (!s->accumulates)
        expect_everywhere(&t, 0);
    int64_t index[STEP_RANK] = {0};
    do
        *expected_at(&t, 0, index) += *expected_at(&t, 1, index) * *expected_at(&t, 2, index);
    while (next(s, index));
    return matches(&t, 0, 0);
}

/* Pooling ------------------------------------------------------------------------------------ */

enum {
    PLANES = POOLING_LOOPS,
    POOLED = 1 << OUT_ROW | 1 << OUT_COLUMN | 1 << PLANES,
    PIXELS = 1 << IN_ROW | 1 << IN_COLUMN | 1 << PLANES
};

static trial new_pooling(step_kind kind) {
    trial t = {{kind, .rank = PLANES + 1, .fixed_rank = POOLING_LOOPS}};
    step *s = &t.step;
    for (int axis = 0; axis < 2; axis++) {
        int64_t size = pick(2, 3), stride = pick(1, 3), padding = pick(0, 1), dilation = pick(1, 2);
        s->window[axis].size = size;
        s->window[axis].stride = stride;
        s->window[axis].padding = padding;
        s->window[axis].dilation = dilation;
        s->sizes[IN_ROW + axis] = pick(5, 7);
        int64_t room = s->sizes[IN_ROW + axis] + 2 * padding - (size - 1) * dilation;
        s->sizes[OUT_ROW + axis] = parts(room, stride);
    }
    s->sizes[PLANES] = pick(1, 2 * set->lanes + 1);
    s->items = parts(s->sizes[PLANES], set->lanes);
    return t;
}

static bool in_window(const step *s, const int64_t *index, int axis) {
    int64_t start = index[OUT_ROW + axis] * s->window[axis].stride - s->window[axis].padding;
    int64_t distance = index[IN_ROW + axis] - start, dilation = s->window[axis].dilation;
    return distance >= 0 && distance % dilation == 0 && distance / dilation < s->window[axis].size;
}

/* As in libtorch, the first of equal maxima wins, and the last NaN. */
static bool max_pool(int round) {
    trial t = new_pooling(STEP_MAX_POOL);
    add_operand(&t, POOLED, 4, small_integer);
    add_operand(&t, POOLED, 8, small_integer);
    add_operand(&t, PIXELS, 4, round % 2 ? small_integer : integer_or_nan);
    expect_everywhere(&t, -INFINITY);
    int64_t index[STEP_RANK] = {0};
    do {
        double pixel = *expected_at(&t, 2, index), *best = expected_at(&t, 0, index);
        if (in_window(&t.step, index, 0) && in_window(&t.step, index, 1) &&
            (pixel > *best || isnan(pixel))) {
            *best = pixel;
            *expected_at(&t, 1, index) =
                (double)(index[IN_ROW] * t.step.sizes[IN_COLUMN] + index[IN_COLUMN]);
        }
    } while (next(&t.step, index));
    return matches(&t, 0, 0);
}

/* Some of these are outside the plane, and must be passed over. */
static float any_position(void) {
    return (float)pick(-1, 49);
}

static bool unpool(int round) {
    trial t = new_pooling(STEP_UNPOOL);
    add_laid_out(&t, PIXELS, round % 2 ? PLANES : IN_COLUMN, 1, 4, small_integer);
    add_operand(&t, POOLED, 4, small_integer);
    add_operand(&t, POOLED, 8, any_position);
    expect_everywhere(&t, 0);
    int64_t index[STEP_RANK] = {0};
    do {
        int64_t position = index[IN_ROW] * t.step.sizes[IN_COLUMN] + index[IN_COLUMN];
        if (*expected_at(&t, 2, index) == (double)position)
            *expected_at(&t, 0, index) += *expected_at(&t, 1, index);
    } while (next(&t.step, index));
    return matches(&t, 0, 0);
}

int main(void) {
    static const struct {
        const char *name;
        bool (*passes)(int round);
    } tests[] = {
        {"pointwise", pointwise}, {"reduction", reduction}, {"outer product", outer_product},
        {"copy", copy},           {"product", product},     {"max pool", max_pool},
        {"unpool", unpool},
    };
    int passed = 0, failed = 0;
    for (int k = 0; (set = kernels_at(k)); k++) {
        printf("%s kernels\n", set->name);
        for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
            for (int round = 0; round < ROUNDS; round++) {
                random_state = (uint64_t)round * 0x9E3779B97F4A7C15U;
                bool passes = tests[i].passes(round);
                *(passes ? &passed : &failed) += 1;
                if (!passes)
                    printf("%s fails in round %d\n", tests[i].name, round);
            }
        }
    }
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0 || passed == 0;
}
