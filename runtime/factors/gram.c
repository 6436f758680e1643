/* grad_gram: the inner products of all pairs of gradients.
 *
 * The chunks are put in *panels*, each with about the memory of one full chunk. Two panels' pieces
 * are held at a time, so a chunk runs once for each row of blocks that needs it, with the same
 * draws. A chunk without a recipe may not do the same again, so its gradients are kept.
 */
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "dispatch/random.h"
#include "factors/chunks.h"
#include "factors/examples.h"
#include "factors/inner.h"
#include "vmap/chunks.h"

#include <batchlift/ops.h>
#include <batchlift/statistics.h>
#include <math.h>

/* One chunk ------------------------------------------------------------------------------------ */

/* The operand is none, or the number of outputs if the chunk is all that there is. It then gives
 * the matrix, and otherwise its pieces. */
static bl_value reduce_gram(const chunk *c) {
    bl_value pieces = as_one_batch(c->pieces);
    if (is_none(c->operands))
        return PACK(chunk_result, pieces);
    bl_value all = BL_TUPLE(PACK(gradients, pieces, bl_int(c->size * bl_as_int(c->operands))));
    return PACK(chunk_result, inner_products(all, all, c->params));
}

/* Its values are retained. Those after `args` are none until it has run. */
typedef struct gram_chunk {
    bl_value way, args, in_dims;
    bl_value marks, kept, aux;
    int64_t size;
    bool has_run, starts_panel;
} gram_chunk;

/* The examples of the rows, or of the columns. */
typedef struct side {
    const batch *examples;
    bl_value portions;
    bl_value shape; /* of one example's outputs, retained; none until one has run */
    gram_chunk *chunks;
    size_t count;
    deferred at_hand;
    double filled; /* how much of the last panel */
} side;

static void retain_as(bl_value *place, bl_value value) {
    value_retain(value);
    value_release(*place);
    *place = value;
}

static void free_side(side *s) {
    for (gram_chunk *c = s->chunks; c < s->chunks + s->count; c++) {
        const bl_value held[] = {c->way, c->args, c->marks, c->kept, c->aux};
        for (size_t i = 0; i < COUNT_OF(held); i++)
            value_release(held[i]);
    }
    value_release(s->shape);
    memory_free(s->chunks);
}

static bl_value note_outputs(side *s, bl_value outputs) {
    dims sizes = is_tensor(outputs) ? sizes_of(outputs) : (dims){1};
    dims_remove(&sizes, 0);
    bl_value shape = dims_value(&sizes);
    TRY(shape);
    if (!is_tensor(outputs) || (!is_none(s->shape) && !bl_same(s->shape, shape)))
        return fail("grad_gram: the shape of the outputs differs between examples");
    retain_as(&s->shape, shape);
    return BL_NONE;
}

static int64_t output_count(const side *s) {
    dims sizes = dims_of(s->shape);
    return dims_product(&sizes, 0, sizes.count);
}

static bl_value try_way(const gram_chunk *c, bl_value operand) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, run_way(c->way, operand, c->args));
}

/* Gives what reduce_gram does. `*operand` becomes none if the recipe fails. */
static bl_value run_first(side *s, gram_chunk *c, bl_value *operand) {
    const recipe *how = recipe_of_way(c->way);
    retain_as(&c->marks, how ? random_marks_now(graph_of(how->recorded)->generators) : BL_NONE);
    TRY(c->marks);
    bl_value result = try_way(c, *operand);
    /* If it is the arguments that are wrong, this also gives the error in the loss's own terms. */
    if (how && bl_failed(result) && failure_class(result) != SHIM_HOST_EXCEPTION) {
        retain_as(&c->way, way_with(s->examples->request, c->in_dims, BL_NONE));
        result = try_way(c, *operand = BL_NONE);
    }
    TRY(result);
    chunk_result found = UNPACK(chunk_result, result);
    TRY(note_outputs(s, found.outputs));
    c->has_run = true;
    retain_as(&c->aux, found.aux);
    retain_as(&c->kept, recipe_of_way(c->way) ? BL_NONE : found.each);
    return found.each;
}

static bl_value run_again(const gram_chunk *c) {
    if (!is_none(c->kept))
        return c->kept;
    bl_value now = random_marks_now(c->marks);
    TRY(now);
    TRY(random_rewind_all(c->marks));
    bl_value result = try_way(c, BL_NONE);
    TRY(random_rewind_all(now));
    return UNPACK(chunk_result, result).each;
}

/* Panels --------------------------------------------------------------------------------------- */

static bl_value add_chunk(chunking *job, bl_value args, bl_value so_far) {
    side *s = job->context;
    if (!grow_array(&s->chunks, s->count, sizeof *s->chunks))
        return OUT_OF_MEMORY;
    double share = (double)job->length / (double)job->most;
    bool starts_panel = s->count == 0 || s->filled + share > 1;
    s->filled = starts_panel ? share : s->filled + share;
    s->chunks[s->count++] =
        (gram_chunk){value_retain(s->at_hand.way), value_retain(args), s->at_hand.in_dims,
                     .size = job->length, .starts_panel = starts_panel};
    return so_far;
}

static bl_value find_chunks(side *s) {
    TRY(s->portions);
    for (size_t i = 0; i < item_count(s->portions); i++) {
        deferred d = s->at_hand = UNPACK(deferred, UNPACK(portion, items_of(s->portions)[i]).rows);
        if (is_none(d.way))
            return note_outputs(s, UNPACK(by_products, d.args).outputs);
        TRY(run_chunks((chunking){d.args, d.in_dims, bl_as_int(d.size), bl_as_int(d.chunk_size),
                                  .even = true, add_chunk, s}));
    }
    return BL_NONE;
}

static size_t end_of_panel(const side *s, size_t start) {
    do
        start++;
    while (start < s->count && !s->chunks[start].starts_panel);
    return start;
}

/* The tuple of its chunks' `gradients`. */
static bl_value panel_at(side *s, size_t start) {
    bl_value all = BL_EMPTY, operand = BL_NONE;
    for (size_t i = start; i < s->count && i < end_of_panel(s, start); i++) {
        TRY(check_interrupt());
        gram_chunk *c = &s->chunks[i];
        bl_value pieces = c->has_run ? run_again(c) : run_first(s, c, &operand);
        TRY(pieces);
        all = tuple_append(all, PACK(gradients, pieces, bl_int(c->size * output_count(s))));
    }
    return all;
}

static bl_value block_of(bl_value these, bl_value those, const side *s) {
    shim_modes saved = stop_autocast();
    bl_value block = inner_products(these, those, s->examples->params);
    shim_set_modes(&saved);
    return block;
}

/* The tuple of the blocks of one panel's rows. Where the sides are the same, those before the
 * diagonal are the transposes of those in the rows `above`. */
static bl_value blocks_of_row(side *rows, side *columns, size_t start, bl_value above) {
    bl_value these = panel_at(rows, start), blocks = BL_EMPTY;
    TRY(these);
    size_t other = 0;
    do {
        bl_scope scope = bl_enter();
        bl_value block =
            rows == columns && other < start
                ? bl_t(bl_at(bl_at(above, item_count(blocks)), item_count(above)))
                : block_of(these,
                           rows == columns && other == start ? these : panel_at(columns, other),
                           rows);
        TRY(blocks = tuple_append(blocks, bl_leave(scope, block)));
    } while ((other = end_of_panel(columns, other)) < columns->count);
    return blocks;
}

static bl_value matrix_of(side *rows, side *columns) {
    const recipe *how = rows->count == 1 ? recipe_of_way(rows->chunks->way) : NULL;
    if (rows == columns && how) {
        bl_value operand = bl_int(output_count_of(how));
        bl_value matrix = run_first(rows, rows->chunks, &operand);
        if (!is_none(operand) || bl_failed(matrix))
            return matrix;
    }
    bl_value all = BL_EMPTY, joined = BL_EMPTY;
    size_t start = 0;
    do {
        bl_scope scope = bl_enter();
        TRY(all = tuple_append(all, bl_leave(scope, blocks_of_row(rows, columns, start, all))));
    } while ((start = end_of_panel(rows, start)) < rows->count);
    for (size_t i = 0; i < item_count(all); i++)
        joined = tuple_append(joined, bl_cat(items_of(all)[i], 1));
    return bl_cat(joined);
}

/* The result ----------------------------------------------------------------------------------- */

static int64_t example_count(const side *s) {
    int64_t count = 0;
    for (size_t i = 0; i < s->count; i++)
        count += s->chunks[i].size;
    return count;
}

/* Splits a dim of the matrix into the examples, in their order, and the outputs. */
static bl_value arranged(bl_value matrix, int64_t dim, const side *s) {
    TRY(matrix);
    matrix = bl_unflatten(matrix, dim, tuple_prepend(bl_int(example_count(s)), s->shape));
    bl_value places = places_of(s->portions);
    return is_none(places) ? matrix : bl_index_select(matrix, dim, on_device_of(places, matrix));
}

static bl_value aux_of(const side *s) {
    bl_value portions = BL_EMPTY;
    const gram_chunk *next = s->chunks;
    for (size_t i = 0; i < item_count(s->portions); i++) {
        portion p = UNPACK(portion, items_of(s->portions)[i]);
        deferred d = UNPACK(deferred, p.rows);
        if (is_none(d.way))
            return UNPACK(by_products, d.args).aux;
        bl_value trees = BL_EMPTY;
        for (int64_t done = 0; done < bl_as_int(d.size); done += next++->size)
            trees = tuple_append(trees, next->aux);
        portions = tuple_append(portions, PACK(portion, rows_in_turn(trees), p.positions));
    }
    return rows_in_order(portions);
}

static bl_value results_of(side *rows, side *columns) {
    TRY(find_chunks(rows));
    TRY(rows == columns ? BL_NONE : find_chunks(columns));
    bl_value matrix = matrix_of(rows, columns);
    TRY(matrix);
    return BL_TUPLE(arranged(arranged(matrix, 1, columns), 0, rows),
                    rows == columns ? aux_of(rows) : BL_TUPLE(aux_of(rows), aux_of(columns)));
}

static bl_value finish_gram(const batch *b, tally found) {
    side rows = {b, found.each, BL_NONE}, columns = {b->next, BL_NONE, BL_NONE};
    if (b->next)
        columns.portions = UNPACK(tally, tally_batch(b->next)).each;
    bl_value results = results_of(&rows, b->next ? &columns : &rows);
    free_side(&rows);
    free_side(&columns);
    return results;
}

/* The cost of a pair of panels goes by their examples, which are this many at most. */
enum { WIDEST = 1024 };

static bl_value read_gram(batch *b, bl_value args) {
    b->is_deferred = true;
    if (!request_of(b->request)->options.two_batches) {
        TRY(read_batch(b, args));
        b->width = fmin((double)b->size, WIDEST);
        return BL_NONE;
    }
    if (item_count(args) != 3 || !is_tuple(items_of(args)[1]) || !is_tuple(items_of(args)[2]) ||
        is_ragged(items_of(args)[1]) || is_ragged(items_of(args)[2]))
        return fail("grad_gram with two_batches takes the parameters and two tuples of arguments, "
                    "not %s",
                    describe(args));
    batch *second = scratch(1, sizeof *second);
    if (!second)
        return OUT_OF_MEMORY;
    *second = *b;
    TRY(read_batch(b, tuple_prepend(items_of(args)[0], items_of(args)[1])));
    TRY(read_batch(second, tuple_prepend(items_of(args)[0], items_of(args)[2])));
    b->width = fmin((double)second->size, WIDEST);
    second->width = fmin((double)b->size, WIDEST);
    b->next = second;
    return BL_NONE;
}

static const statistic gram = {"grad_gram",           {inner_product_cost, .forms_in_turn = true},
                               .is_pairwise = true,   .read = read_gram,
                               .reduce = reduce_gram, .finish = finish_gram};

bl_value bl_grad_gram_with(bl_value loss, const bl_clip_options *options) {
    return statistic_function(&gram, loss, BL_NONE, options);
}
