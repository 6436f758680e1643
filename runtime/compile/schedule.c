/* Decides how each step lays out its result, orders its loops and shares them among threads. */
#include "compile/steps.h"

#include <string.h>

/* Threads are worth waking for this many instructions on elements, or multiplications. */
enum { THREADED_MAP = 1 << 17, THREADED_PRODUCT = 1 << 21 };

/* Results beyond this many bytes would push one another out of the cache before they are read. */
enum { CACHED_BYTES = 16 << 20, STREAMED_BYTES = 1 << 20 };

/* Above any stride, so that a key can put a class of loops before another. */
static const int64_t RANKING = (int64_t)1 << 56;

static int64_t ceiling(int64_t count, int64_t part) {
    return (count + part - 1) / part;
}

static int64_t at_most(int64_t count, int64_t most) {
    return count < most ? count : most;
}

static int largest_input(const step *s) {
    int largest = 0;
    for (int i = s->written_count; i < s->operand_count; i++)
        if (!largest || operand_extent(s, i) > operand_extent(s, largest))
            largest = i;
    return largest;
}

/* Products ----------------------------------------------------------------------------------- */

static int loop_class(const step *s, int d) {
    if (!s->operands[0].strides[d])
        return SUM_LOOPS;
    return !s->operands[2].strides[d]   ? ROW_LOOPS
           : !s->operands[1].strides[d] ? COLUMN_LOOPS
                                        : BATCH_LOOPS;
}

static void class_sizes(const step *s, int64_t *sizes) {
    for (int class = 0; class < LOOP_CLASSES; class++)
        sizes[class] = 1;
    for (int d = 0; d < s->rank; d++)
        sizes[loop_class(s, d)] *= s->sizes[d];
}

static void swap_inputs(step *s) {
    operand first = s->operands[1];
    s->operands[1] = s->operands[2];
    s->operands[2] = first;
}

/* Rough cycles for a product with operand 2 as the vectors, and for what an
 * unexpected layout of its result may cost later steps. */
static double product_cost(const plan *p, const step *s) {
    int64_t sizes[LOOP_CLASSES];
    class_sizes(s, sizes);
    int columns = 0;
    bool packs_runs = false, packs_squares = false, stores_runs = false;
    for (int d = 0; d < s->rank; d++) {
        int class = loop_class(s, d);
        columns += class == COLUMN_LOOPS;
        packs_runs |= class == COLUMN_LOOPS && s->operands[2].strides[d] == 1;
        packs_squares |= class == SUM_LOOPS && s->operands[2].strides[d] == 1;
        stores_runs |= class == COLUMN_LOOPS && s->operands[0].strides[d] == 1;
    }
    double rows = (double)sizes[ROW_LOOPS], depth = (double)sizes[SUM_LOOPS];
    double width = (double)sizes[COLUMN_LOOPS];
    double packing = columns > 1 ? 1 : packs_runs ? 0.1 : packs_squares ? 0.3 : 1;
    return (rows + 3) * depth * (double)ceiling(sizes[COLUMN_LOOPS], p->kernels->lanes) / 2 +
           packing * depth * width * (double)ceiling(sizes[ROW_LOOPS], PRODUCT_ROWS) +
           (stores_runs ? 0 : 2 * rows * width);
}

static void choose_vectors(const plan *p, step *s) {
    double cost = product_cost(p, s);
    swap_inputs(s);
    if (product_cost(p, s) >= cost)
        swap_inputs(s);
}

static void lay_out_product(const plan *p, step *s, int64_t *keys) {
    choose_vectors(p, s);
    for (int d = 0; d < s->rank; d++)
        keys[d] = loop_class(s, d) != COLUMN_LOOPS;
}

/* How many rows must stay with one thread because their results overlap. */
static int64_t overlapping_rows(const step *s) {
    const int64_t *strides = s->operands[0].strides;
    int64_t crowded = 0, rows = 1; /* the largest stride that does not clear the smaller ones */
    for (int d = 0; d < s->rank; d++) {
        int64_t span = 0;
        for (int e = 0; e < s->rank; e++)
            span += e != d && strides[e] <= strides[d] ? (s->sizes[e] - 1) * strides[e] : 0;
        crowded = span >= strides[d] && strides[d] > crowded ? strides[d] : crowded;
    }
    for (int d = 0; d < s->rank; d++)
        rows *= loop_class(s, d) == ROW_LOOPS && strides[d] <= crowded ? s->sizes[d] : 1;
    return rows;
}

static void schedule_product(const plan *p, step *s, int threads) {
    int64_t keys[STEP_RANK], sizes[LOOP_CLASSES];
    if (s->operands[0].width == sizeof(double)) /* its result may have moved */
        choose_vectors(p, s);
    for (int d = 0; d < s->rank; d++)
        keys[d] = (LOOP_CLASSES - loop_class(s, d)) * RANKING +
                  s->operands[loop_class(s, d) == SUM_LOOPS ? 2 : 0].strides[d];
    tidy_loops(s, keys);
    for (int d = 0; d < s->rank; d++)
        for (int class = loop_class(s, d); class < LOOP_CLASSES; class++)
            s->class_ends[class] = d + 1;
    class_sizes(s, sizes);
    int64_t rows = sizes[ROW_LOOPS], grain = s->accumulates ? overlapping_rows(s) : 8;
    s->threaded = step_size(s) >= THREADED_PRODUCT;
    s->tile_columns = s->accumulates
                          ? sizes[COLUMN_LOOPS]
                          : p->kernels->panel * (int)sizeof(float) / s->operands[0].width;
    int64_t others = sizes[BATCH_LOOPS] * ceiling(sizes[COLUMN_LOOPS], s->tile_columns);
    int64_t down = ceiling(rows, PRODUCT_ROWS);
    if (s->threaded && (down > 1 || (others % threads && others < 8 * threads)))
        down = ceiling(down, threads) * threads;
    s->tile_rows = ceiling(ceiling(rows, down), grain) * grain;
    s->items = others * ceiling(rows, s->tile_rows);
}

/* Pooling ------------------------------------------------------------------------------------ */

/* Planes that lie within a pixel in the input do so in the result, and the rest stay outside. */
static void lay_out_pooling(const step *s, int64_t *keys) {
    const int64_t *strides = s->operands[2].strides;
    int64_t pixel = s->kind == STEP_MAX_POOL ? strides[IN_COLUMN] : strides[OUT_COLUMN];
    for (int d = POOLING_LOOPS; d < s->rank; d++)
        keys[d] = strides[d] && strides[d] < pixel ? strides[d] - RANKING : strides[d] + 1;
}

static void schedule_pooling(const plan *p, step *s) {
    tidy_loops(s, s->operands[0].strides);
    if (s->rank == POOLING_LOOPS)
        s->sizes[s->rank++] = 1;
    s->items = ceiling(s->sizes[s->rank - 1], p->kernels->lanes);
    for (int d = POOLING_LOOPS; d < s->rank - 1; d++)
        s->items *= s->sizes[d];
    s->threaded = 8 * operand_extent(s, 0) >= THREADED_MAP;
}

/* Maps --------------------------------------------------------------------------------------- */

static void lay_out_map(const step *s, int64_t *keys) {
    int largest = largest_input(s);
    for (int d = 0; d < s->rank; d++)
        if (s->operands[0].strides[d] && !s->operands[largest].strides[d])
            return;
    memcpy(keys, s->operands[largest].strides, sizeof s->sizes);
}

void choose_layout(const plan *p, step *s, int64_t *keys) {
    if (s->kind == STEP_PRODUCT)
        lay_out_product(p, s, keys);
    else if (s->kind == STEP_MAP)
        lay_out_map(s, keys);
    else
        lay_out_pooling(s, keys);
}

/* Rough cycles an element, with loop `d` innermost. */
static double column_cost(const step *s, int d) {
    enum { CYCLES_FOR_TILE = 100 };
    int rows = s->rank - (d == s->rank - 1 ? 2 : 1);
    int64_t tile = at_most(s->sizes[d] * (rows < 0 ? 1 : s->sizes[rows]), TILE);
    double cost = CYCLES_FOR_TILE / (double)tile, size = (double)at_most(s->sizes[d], TILE);
    for (int i = 0; i < s->operand_count; i++) {
        int64_t stride = s->operands[i].strides[d];
        cost += stride > 1 ? (i ? 1 : 1.5) : (stride || i ? 3 : 10) / size;
    }
    return cost;
}

static void order_map_loops(step *s) {
    int leader = s->combine ? largest_input(s) : 0, columns = 0, rows = -1;
    tidy_loops(s, s->operands[leader].strides);
    int64_t keys[STEP_RANK] = {0};
    for (int d = 1; d < s->rank; d++)
        columns = column_cost(s, d) <= column_cost(s, columns) ? d : columns;
    /* An operand that is strided across a row is read in squares, if its runs go down the tile. */
    for (int i = 0; i < s->operand_count; i++)
        for (int d = 0; rows < 0 && d < s->rank; d++)
            if (s->operands[i].strides[columns] > 1 && s->operands[i].strides[d] == 1)
                rows = d;
    for (int d = 0; d < s->rank; d++)
        keys[d] = d == columns ? -2 : d == rows ? -1 : 0;
    tidy_loops(s, keys);
    for (; s->rank < 2; s->rank++) {
        s->sizes[1] = s->rank ? s->sizes[0] : 1;
        s->sizes[0] = 1;
        for (int i = 0; i < s->operand_count; i++) {
            s->operands[i].strides[1] = s->operands[i].strides[0];
            s->operands[i].strides[0] = 0;
        }
    }
}

static void assign_slots(step *s) {
    int last_use[PROGRAM_LENGTH] = {0}, busy_until[PROGRAM_LENGTH] = {0};
    for (int i = 0; i < s->length; i++)
        for (int a = 0; a < arity_of(s->program[i].op); a++)
            last_use[s->program[i].from[a]] = i;
    for (int i = 0; i < s->length; i++) {
        int slot = 0;
        while (slot < s->slot_count && busy_until[slot] >= i)
            slot++;
        s->slot_count += slot == s->slot_count;
        s->program[i].slot = (uint8_t)slot;
        busy_until[slot] = last_use[i];
    }
}

static bool is_outer_product(step *s) {
    int last = s->rank - 1;
    if (s->combine || s->length != 3 || s->operand_count != 3 || s->program[2].op != OP_MULTIPLY ||
        s->operands[0].strides[last] != 1 ||
        s->operands[1].strides[last] + s->operands[2].strides[last] != 1)
        return false;
    for (int i = 0; i < s->operand_count; i++)
        if (s->operands[i].width != sizeof(float))
            return false;
    if (s->operands[1].strides[last])
        swap_inputs(s);
    return true;
}

static void schedule_map(const plan *p, step *s) {
    order_map_loops(s);
    assign_slots(s);
    int last = s->rank - 1;
    s->outer = is_outer_product(s);
    s->moves = is_copy(p, s) && p->buffers[s->operands[0].buffer].dtype != dtype_code(BL_FLOAT32);
    bool squares = false;
    for (int i = 0; i < s->operand_count; i++)
        squares |= s->operands[i].strides[last] > 1 && s->operands[i].strides[last - 1] == 1;
    int64_t room = s->outer ? 16 * TILE : TILE;
    int64_t rows = squares ? at_most(s->sizes[last - 1], 16) : 1;
    s->tile_columns = at_most(s->sizes[last], room / rows / 16 * 16);
    s->tile_rows = at_most(s->sizes[last - 1], room / s->tile_columns);
    s->items = 1;
    for (int d = 0; d < s->rank; d++)
        if (s->operands[0].strides[d])
            s->items *= ceiling(s->sizes[d], d == last       ? s->tile_columns
                                             : d == last - 1 ? s->tile_rows
                                                             : 1);
    int64_t work = 1;
    for (int i = 0; i < s->length; i++)
        work += s->program[i].op >= OP_EXP && s->program[i].op <= OP_ERF ? 6 : 1;
    s->threaded = step_size(s) * (s->outer ? 1 : work) >= THREADED_MAP * (s->outer ? 1 : 2);
}

static void schedule_step(const plan *p, step *s, bool streams) {
    for (int i = 0; i < s->operand_count; i++)
        s->operands[i].width = (int)shim_dtype_size(p->buffers[s->operands[i].buffer].dtype);
    s->streams = streams;
    if (s->kind == STEP_MAP)
        schedule_map(p, s);
    else if (s->kind == STEP_PRODUCT)
        schedule_product(p, s, s->blocks ? 1 : p->workers);
    else
        schedule_pooling(p, s);
    s->threaded &= s->items > 1 && !s->blocks;
}

void schedule_steps(plan *p) {
    size_t returned = 0;
    for (size_t i = 0; i < p->buffer_count; i++)
        returned += p->buffers[i].kept ? buffer_bytes(&p->buffers[i]) : 0;
    for (size_t position = 0; position < p->step_count; position++) {
        step *s = p->steps[position];
        if (s->kind == STEP_CALL)
            continue;
        const buffer *result = &p->buffers[s->operands[0].buffer];
        bool streams = result->storage == IN_OUTPUT && result->readers == 0 &&
                       returned > CACHED_BYTES && buffer_bytes(result) >= STREAMED_BYTES;
        schedule_step(p, s, streams);
        if (s->tail)
            schedule_step(p, s->tail, streams);
    }
}
