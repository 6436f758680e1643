/* Matrix products whose rows, columns and terms may each span several loops, which makes
 * convolutions products too.
 *
 * The left operand is read where it lies, a number at a time, through tables of offsets. The right
 * one is copied a panel of columns at a time, to be read as vectors.
 */
#include "compile/kernels/vector.h"

/* The including file defines `real`, its vector `rvec`, and a copy_reals like copy_block. */
enum { WIDTH = sizeof(rvec) / sizeof(real), FLOATS = LANES / WIDTH };

INLINE rvec splat_reals(real x) {
    return x - (rvec){0};
}

#define load_reals(from) ((rvec)load((const float *)(from)))
#define store_reals(to, x) store((float *)(to), (vec)(x))
#define stream_reals(to, x) stream((float *)(to), (vec)(x))
#define load_some_reals(from, count) ((rvec)load_some((const float *)(from), (count) * FLOATS))
#define store_some_reals(to, x, count) store_some((float *)(to), (vec)(x), (count) * FLOATS)

enum { RESULT, LEFT, RIGHT };
enum { PANEL = PANEL_VECTORS * WIDTH, MOST_ROWS = 8 };

/* One panel of columns times one run of terms, for a block of rows. */
typedef struct block {
    const step *step;
    real *result;
    const real *left, *right;
    int64_t rows, columns, depth;
    bool adds, streams;
    int64_t ahead; /* in the right operand, from this panel to what is likely the next; or 0 */
    bool adjacent[PANEL_VECTORS]; /* whether a vector's columns are neighbours in the result */
    int64_t result_rows[PRODUCT_ROWS], left_rows[PRODUCT_ROWS + MOST_ROWS];
    int64_t result_columns[PANEL], right_columns[PANEL];
    int64_t left_terms[PRODUCT_DEPTH], right_terms[PRODUCT_DEPTH];
    rvec panel[PRODUCT_DEPTH * PANEL_VECTORS];
} block;

static int first_loop(const step *s, int class) {
    return class ? s->class_ends[class - 1] : 0;
}

static int64_t class_size(const step *s, int class) {
    int64_t size = 1;
    for (int d = first_loop(s, class); d < s->class_ends[class]; d++)
        size *= s->sizes[d];
    return size;
}

/* An operand's offsets at positions [begin, begin + count) of a class of loops. */
static void list_offsets(const step *s, int class, int index, int64_t begin, int64_t count,
                         int64_t *offsets) {
    int first = first_loop(s, class), last = s->class_ends[class] - 1;
    if (last <= first) {
        int64_t stride = last < first ? 0 : s->operands[index].strides[last];
        for (int64_t i = 0; i < count; i++)
            offsets[i] = (begin + i) * stride;
        return;
    }
    int64_t size = s->sizes[last], stride = s->operands[index].strides[last];
    for (int64_t line = begin / size, at = begin % size; count > 0; line++, at = 0) {
        int64_t start[RIGHT + 1] = {0};
        locate(s, first, last, line, start);
        for (; at < size && count > 0; at++, count--)
            *offsets++ = start[index] + at * stride;
    }
}

/* How many of the offsets, from the first on, are `pace` apart. */
static int64_t run_length(const int64_t *offsets, int64_t count, int64_t pace) {
    int64_t length = 1;
    while (length < count && offsets[length] == offsets[length - 1] + pace)
        length++;
    return length;
}

static void pack_panel(block *b, int vectors) {
    const int64_t *terms = b->right_terms, *columns = b->right_columns;
    int64_t pitch = (int64_t)vectors * WIDTH, pace = b->depth > 1 ? terms[1] - terms[0] : 0;
    int64_t gap = b->columns > 1 ? columns[1] - columns[0] : 1;
    real *panel = (real *)b->panel;
    for (int64_t k = 0; b->columns < pitch && k < b->depth; k++)
        b->panel[k * vectors + vectors - 1] = splat_reals(0);
    if (run_length(columns, b->columns, gap) < b->columns) {
        for (int64_t c = 0, count = b->columns, depth = b->depth; c < count; c++) {
            const real *column = b->right + columns[c];
            _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
                panel[k * pitch + c] = column[terms[k]];
            }
        }
        return;
    }
    for (int64_t k = 0, length; k < b->depth; k += length) {
        length = run_length(terms + k, b->depth - k, pace);
        copy_reals(panel + k * pitch, pitch, b->right + terms[k] + columns[0], pace, gap, length,
                   b->columns);
    }
}

static void store_ragged(const block *b, const rvec *sums, int vectors, int64_t row, int64_t rows) {
    for (int64_t r = 0; r < rows; r++) {
        real *line = b->result + b->result_rows[row + r];
        for (int v = 0; v < vectors; v++) {
            const int64_t *columns = b->result_columns + (ptrdiff_t)v * WIDTH;
            int64_t count = least(b->columns - (int64_t)v * WIDTH, WIDTH);
            rvec sum = sums[r * vectors + v];
            real *to = line + columns[0];
            if (b->adjacent[v])
                store_some_reals(to, b->adds ? sum + load_some_reals(to, count) : sum, count);
            for (int64_t c = 0; !b->adjacent[v] && c < count; c++)
                line[columns[c]] = b->adds ? line[columns[c]] + sum[c] : sum[c];
        }
    }
}

/* Packing waits for memory, unless the next panel is fetched, a part at a time, while this one is
 * multiplied. Its lines run along the columns or along the terms. */
static void fetch_part(const block *b, int64_t row, int64_t rows) {
    enum { LINE = 64 / sizeof(real) };
    bool by_terms = b->columns > 1 && b->right_columns[1] - b->right_columns[0] == 1;
    const int64_t *across = by_terms ? b->right_terms : b->right_columns;
    const int64_t *along = by_terms ? b->right_columns : b->right_terms;
    int64_t count = by_terms ? b->depth : b->columns, length = by_terms ? b->columns : b->depth;
    for (int64_t i = count * row / b->rows; i < least(count, count * (row + rows) / b->rows); i++)
        for (int64_t j = 0; j < length; j += LINE)
            __builtin_prefetch(b->right + b->ahead + across[i] + along[j], 0, 2);
}

/* `rows` times `vectors` sums stay in registers. */
INLINE void multiply_block(const block *b, const int rows, const int vectors) {
    bool whole = b->columns == (int64_t)vectors * WIDTH;
    for (int v = 0; v < vectors; v++)
        whole &= b->adjacent[v];
    for (int64_t row = 0; row < b->rows; row += rows) {
        const real *lines[MOST_ROWS];
        if (b->ahead)
            fetch_part(b, row, rows);
        rvec sums[MOST_ROWS * PANEL_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) {
            lines[r] = b->left + b->left_rows[row + r];
            UNROLLED for (int v = 0; v < vectors; v++) sums[r * vectors + v] = splat_reals(0);
        }
        const rvec *panel = b->panel;
        for (const int64_t *term = b->left_terms, *end = term + b->depth; term < end; term++) {
            UNROLLED for (int r = 0; r < rows; r++) {
                rvec factor = splat_reals(lines[r][*term]);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[r * vectors + v] += factor * panel[v];
                }
            }
            panel += vectors;
        }
        if (!whole || row + rows > b->rows) {
            rvec spilled[MOST_ROWS * PANEL_VECTORS];
            _Pragma("GCC unroll 32") for (int i = 0; i < rows * vectors; i++) spilled[i] = sums[i];
            store_ragged(b, spilled, vectors, row, least(rows, b->rows - row));
            continue;
        }
        const bool adds = b->adds, streams = b->streams;
        UNROLLED for (int r = 0; r < rows; r++) {
            real *line = b->result + b->result_rows[row + r];
            UNROLLED for (int v = 0; v < vectors; v++) {
                real *to = line + b->result_columns[v * WIDTH];
                if (streams && is_aligned((float *)to))
                    stream_reals(to, sums[r * vectors + v]);
                else
                    store_reals(to, adds ? sums[r * vectors + v] + load_reals(to)
                                         : sums[r * vectors + v]);
            }
        }
    }
}

static void multiply(const block *b, int vectors) {
    if (vectors == 1)
        multiply_block(b, MOST_ROWS, 1);
    else if (vectors == 2)
        multiply_block(b, PANEL_VECTORS > 2 ? MOST_ROWS : 6, 2);
    else if (vectors < PANEL_VECTORS)
        multiply_block(b, 6, PANEL_VECTORS - 1);
    else
        multiply_block(b, 6, PANEL_VECTORS);
}

static void choose_rows(block *b, int64_t begin, int64_t count) {
    b->rows = count;
    list_offsets(b->step, ROW_LOOPS, RESULT, begin, count, b->result_rows);
    list_offsets(b->step, ROW_LOOPS, LEFT, begin, count, b->left_rows);
    for (int i = 0; i < MOST_ROWS; i++) /* rows past the end are computed, but not stored */
        b->left_rows[count + i] = b->left_rows[count - 1];
}

static void choose_columns(block *b, int64_t begin, int64_t count) {
    b->columns = count;
    list_offsets(b->step, COLUMN_LOOPS, RESULT, begin, count, b->result_columns);
    list_offsets(b->step, COLUMN_LOOPS, RIGHT, begin, count, b->right_columns);
    for (int64_t c = 0; c < count; c += WIDTH) {
        int64_t lanes = least(count - c, WIDTH);
        b->adjacent[c / WIDTH] = run_length(b->result_columns + c, lanes, 1) == lanes;
    }
}

/* Which rows, columns and terms the tables hold, since a batch uses the same ones over and over. */
typedef struct listed {
    int64_t row, column, term;
} listed;

/* The next run of terms, or after the last, the first of the next columns. */
static int64_t distance_to_next(const block *b, int64_t term, int64_t depth) {
    enum { FEWEST_ROWS = 24, SMALLEST_PANEL = 2048 };
    if (b->rows < FEWEST_ROWS || b->depth * b->columns < SMALLEST_PANEL)
        return 0;
    int64_t next, across = 0;
    list_offsets(b->step, SUM_LOOPS, RIGHT, term + b->depth < depth ? term + b->depth : 0, 1,
                 &next);
    if (term + b->depth >= depth)
        across = (b->right_columns[1] - b->right_columns[0]) * b->columns;
    return next + across - b->right_terms[0];
}

static void run_panel(block *b, listed *tables, int64_t row, int64_t rows, int64_t column,
                      int64_t columns, int64_t depth) {
    if (tables->row != row)
        choose_rows(b, tables->row = row, rows);
    if (tables->column != column)
        choose_columns(b, tables->column = column, columns);
    int vectors = (int)((columns + WIDTH - 1) / WIDTH);
    int64_t runs = (depth + PRODUCT_DEPTH - 1) / PRODUCT_DEPTH, pace = (depth + runs - 1) / runs;
    for (int64_t term = 0; term < depth; term += pace) {
        b->depth = least(pace, depth - term);
        if (tables->term != term) {
            list_offsets(b->step, SUM_LOOPS, LEFT, term, b->depth, b->left_terms);
            list_offsets(b->step, SUM_LOOPS, RIGHT, term, b->depth, b->right_terms);
            tables->term = term;
        }
        b->adds = term > 0 || b->step->accumulates;
        b->streams = b->step->streams && runs == 1 && !b->adds;
        b->ahead = distance_to_next(b, term, depth);
        pack_panel(b, vectors);
        multiply(b, vectors);
    }
}

void RUN_PRODUCT(int64_t begin, int64_t end, void *context) {
    const step_run *run = context;
    const step *s = run->step;
    int64_t rows = class_size(s, ROW_LOOPS), columns = class_size(s, COLUMN_LOOPS);
    int64_t depth = class_size(s, SUM_LOOPS);
    int64_t down = (rows + s->tile_rows - 1) / s->tile_rows;
    int64_t across = (columns + s->tile_columns - 1) / s->tile_columns;
    block b;
    b.step = s;
    listed tables = {-1, -1, -1};
    for (int64_t item = begin; item < end; item++) {
        int64_t offsets[RIGHT + 1] = {0};
        locate(s, 0, s->class_ends[BATCH_LOOPS], item / across / down, offsets);
        b.result = (real *)run->data[RESULT] + offsets[RESULT];
        b.left = (const real *)run->data[LEFT] + offsets[LEFT];
        b.right = (const real *)run->data[RIGHT] + offsets[RIGHT];
        int64_t top = item / across % down * s->tile_rows, left = item % across * s->tile_columns;
        int64_t bottom = least(top + s->tile_rows, rows);
        int64_t right = least(left + s->tile_columns, columns);
        for (int64_t row = top; row < bottom; row += PRODUCT_ROWS)
            for (int64_t column = left; column < right; column += PANEL)
                run_panel(&b, &tables, row, least(PRODUCT_ROWS, bottom - row), column,
                          least(PANEL, right - column), depth);
    }
    if (s->streams)
        end_streams();
}
