#include "factors/chunks.h"

#include "compile/plan.h"
#include "dispatch/dispatch.h"
#include "factors/examples.h"
#include "value/tree.h"
#include "vmap/chunks.h"

#include <batchlift/ops.h>
#include <math.h>

/* A chunk's memory. Each chunk passes over all weights, frozen ones too, and pays for starting each
 * op, so it is more for a large or a deep model. A GPU needs large chunks to keep it busy. A
 * pairwise statistic runs each chunk again for each one before it. */
enum { CPU_CHUNK_BYTES = 32 << 20, GPU_CHUNK_BYTES = 512 << 20, PAIRWISE_ROOM = 8 };
enum { CHUNK_BYTES_PER_WEIGHT_BYTE = 8, CHUNK_BYTES_PER_OP = 1 << 20 };

/* The rounding error of a sum grows with the number of terms that are added in turn. So chunks are
 * limited, and the sum of a run of them goes to a total in double precision. */
enum { MOST_IN_CPU_CHUNK = 1024, MOST_IN_GPU_CHUNK = 16384, CHUNKS_IN_RUN = 32 };

/* The state of a way's functions. */
typedef struct chunk_job {
    bl_value request, in_dims, recipe, is_careful;
} chunk_job;

/* One chunk ------------------------------------------------------------------------------------ */

bool can_look_at(bl_value tensor) {
    return !level_current() && meta_of(tensor).device_type == SHIM_CPU;
}

static bl_value reduce_chunk(const chunk *c, bl_value packed) {
    TRY(packed);
    shim_modes saved = stop_autocast(); /* it would round the products to half precision */
    chunk_result result = UNPACK(chunk_result, c->asked->kind->reduce(c));
    shim_set_modes(&saved);
    by_products others = UNPACK(by_products, packed);
    return PACK(chunk_result, result.each, result.sums, result.outlier_count, others.aux,
                others.outputs);
}

static bl_value note_size(bl_value leaf, bl_value in_dim, const tree_path *path, void *size) {
    (void)path;
    if (!is_none(in_dim) && !is_none(leaf))
        *(int64_t *)size = is_ragged(leaf) ? (int64_t)item_count(leaf) : bl_size(leaf, 0);
    return BL_NONE;
}

static bl_value run_chunk(bl_value state, bl_value both) {
    chunk_job job = UNPACK(chunk_job, state);
    bl_value args = bl_at(both, 1),
             found = run_examples(job.request, job.recipe, args, job.in_dims);
    TRY(found);
    chunk c = {request_of(job.request), bl_tree_leaves(items_of(args)[0]), bl_at(both, 0),
               bl_at(found, 0), .is_careful = bl_as_int(job.is_careful)};
    TRY(c.params);
    TRY(map_examples(args, job.in_dims, "in_dims", note_size, &c.size));
    return reduce_chunk(&c, bl_at(found, 1));
}

bl_value way_with(bl_value asked, bl_value in_dims, bl_value recipe_or_reason) {
    bl_value how = recipe_of(recipe_or_reason) ? recipe_or_reason : BL_NONE;
    bl_value careful =
        function_with_state(run_chunk, PACK(chunk_job, asked, in_dims, how, bl_bool(true)));
    /* A plan that serves one call does not repay its making. */
    if (is_none(how) || request_of(asked)->options.record_each_call)
        return PACK(chunk_way, recipe_or_reason, careful, BL_NONE, BL_NONE);
    bl_value quick =
        function_with_state(run_chunk, PACK(chunk_job, asked, in_dims, how, bl_bool(false)));
    return PACK(chunk_way, how, careful, compile_quietly(careful),
                request_of(asked)->kind->has_outliers ? compile_quietly(quick) : BL_NONE);
}

const recipe *recipe_of_way(bl_value way) {
    return recipe_of(UNPACK(chunk_way, way).recipe);
}

static bl_value run_functions(chunk_way way, bl_value both) {
    if (is_none(way.planned))
        return bl_apply(way.careful, both);
    if (is_none(way.quick) || !can_look_at(bl_at(bl_tree_leaves(bl_at(bl_at(both, 1), 0)), 0)))
        return bl_apply(way.planned, both);
    bl_value result = bl_apply(way.quick, both);
    TRY(result);
    const float *outliers = bl_data_ptr(UNPACK(chunk_result, result).outlier_count);
    return outliers && *outliers == 0 ? result : bl_apply(way.careful, both);
}

bl_value run_way(bl_value way, bl_value operands, bl_value args) {
    bl_value both = BL_TUPLE(operands, args);
    TRY(way);
    TRY(both);
    /* A recipe has autocast's conversions in it. */
    shim_modes saved = recipe_of_way(way) ? stop_autocast() : shim_get_modes();
    bl_value result = run_functions(UNPACK(chunk_way, way), both);
    shim_set_modes(&saved);
    return result;
}

/* The batch ------------------------------------------------------------------------------------ */

/* An example's memory, with what the statistic needs for the parameter that takes most. */
static double example_bytes(const batch *b, const recipe *how) {
    const factor_costs *costs = &request_of(b->request)->kind->costs;
    double most = 0;
    for (size_t i = 0; i < how->count; i++) {
        factor_sizes sizes = sizes_of_terms(&how->gradients[i]);
        if (how->gradients[i].method == FACTORED)
            most = fmax(most, working_elements(costs, sizes, b->width) *
                                  (double)dtype_size(summing_dtype(items_of(b->params)[i])));
    }
    return (how->example_bytes + most) * (double)output_count_of(how) + 1;
}

static int64_t chunk_size_for(const batch *b, const recipe *how) {
    const request *asked = request_of(b->request);
    if (asked->options.randomness == BL_RANDOMNESS_SAME && (!how || how->draws))
        return b->size;
    if (asked->options.chunk_size)
        return asked->options.chunk_size;
    double param_bytes = 1;
    for (size_t i = 0; i < item_count(b->params); i++)
        param_bytes +=
            (double)bl_numel(items_of(b->params)[i]) * (double)dtype_size(items_of(b->params)[i]);
    bool on_cpu = meta_of(items_of(b->params)[0]).device_type == SHIM_CPU;
    double room =
        fmax(on_cpu ? CPU_CHUNK_BYTES : GPU_CHUNK_BYTES,
             CHUNK_BYTES_PER_WEIGHT_BYTE * (param_bytes + (how ? how->captured_bytes : 0)));
    room = fmax(room, how ? (double)how->op_count * CHUNK_BYTES_PER_OP : 0);
    room *= asked->kind->is_pairwise && how ? PAIRWISE_ROOM : 1;
    return (int64_t)fmin(fmax(1, floor(room / (how ? example_bytes(b, how) : param_bytes))),
                         on_cpu ? MOST_IN_CPU_CHUNK : MOST_IN_GPU_CHUNK);
}

typedef struct summing {
    bl_value way, operands;
    bl_value *rows; /* (each, aux) of each chunk, retained */
    size_t count;
} summing;

/* Tuples of sums, or none: over the runs of chunks that have ended, and over the one at hand. */
typedef struct partial_sums {
    bl_value total, run;
} partial_sums;

static bl_value widened(bl_value leaf, void *unused) {
    (void)unused;
    return in_double_precision(leaf);
}

static bl_value add_chunk(chunking *job, bl_value args, bl_value so_far) {
    summing *run = job->context;
    bl_value result = run_way(run->way, run->operands, args);
    TRY(result);
    chunk_result more = UNPACK(chunk_result, result);
    run->rows[run->count++] = value_retain(BL_TUPLE(more.each, more.aux));
    partial_sums sums = UNPACK(partial_sums, so_far);
    sums.run = added(sums.run, more.sums);
    if (job->is_last)
        return added(sums.total, sums.run);
    if (run->count % CHUNKS_IN_RUN != 0)
        return PACK(partial_sums, sums.total, sums.run);
    return PACK(partial_sums, added(sums.total, tree_map(sums.run, widened, NULL)), BL_NONE);
}

/* The chunks are of equal size, give or take one, so that few plans serve many batch sizes. */
bl_value tally_chunks(const batch *b, bl_value way) {
    TRY(way);
    int64_t most = chunk_size_for(b, recipe_of_way(way));
    if (b->is_deferred)
        return tally_new(BL_NONE,
                         PACK(deferred, way, b->args, b->in_dims, bl_int(b->size), bl_int(most)),
                         BL_NONE);
    summing run = {way, b->operands, scratch((size_t)(b->size / most + 1), sizeof *run.rows)};
    if (!run.rows)
        return OUT_OF_MEMORY;
    bl_value sums =
        run_chunks((chunking){b->args, b->in_dims, b->size, most, .even = true, add_chunk, &run});
    bl_value rows = bl_tuple(run.count, run.rows);
    for (size_t i = 0; i < run.count; i++)
        value_release(run.rows[i]);
    TRY(sums);
    rows = rows_in_turn(rows);
    return tally_new(sums, bl_at(rows, 0), bl_at(rows, 1));
}

static bl_value no_piece(bl_value param, void *unused) {
    (void)param, (void)unused;
    return BL_NONE;
}

bl_value tally_nothing(const batch *b) {
    bl_value others = by_products_of_none(b);
    if (b->is_deferred)
        return tally_new(BL_NONE, PACK(deferred, BL_NONE, others, BL_NONE, bl_int(0), bl_int(1)),
                         BL_NONE);
    chunk c = {request_of(b->request), b->params, b->operands, tree_map(b->params, no_piece, NULL),
               .is_careful = true};
    TRY(c.pieces);
    chunk_result result = UNPACK(chunk_result, reduce_chunk(&c, others));
    return tally_new(result.sums, result.each, result.aux);
}
