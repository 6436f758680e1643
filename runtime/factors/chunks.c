/* Takes a batch in chunks, by one way. */
#include "factors/clip.h"

#include "compile/plan.h"
#include "dispatch/dispatch.h"
#include "factors/outliers.h"
#include "value/tree.h"
#include "vmap/chunks.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>
#include <math.h>

/* A chunk's memory. Each chunk passes over all weights, frozen ones too, and pays for starting each
 * op, so it is more for a large or a deep model. A GPU needs large chunks to keep it busy. */
enum { CPU_CHUNK_BYTES = 32 << 20, GPU_CHUNK_BYTES = 512 << 20 };
enum { CHUNK_BYTES_PER_WEIGHT_BYTE = 8, CHUNK_BYTES_PER_OP = 512 << 10 };

/* The rounding error of a sum grows with the number of terms that are added in turn. So chunks are
 * limited, and the sum of a run of them goes to a total in double precision. */
enum { MOST_IN_CPU_CHUNK = 1024, MOST_IN_GPU_CHUNK = 16384, CHUNKS_IN_RUN = 32 };

/* The state of a way's functions. */
typedef struct chunk_job {
    bl_value settings, recipe;
} chunk_job;

typedef struct chunk_result {
    bl_value norms, sums;
    bl_value outlier_count; /* from the quick function alone */
} chunk_result;

/* One chunk ------------------------------------------------------------------------------------ */

static clip_settings settings_of(bl_value job) {
    return UNPACK(clip_settings, UNPACK(chunk_job, job).settings);
}

bl_value mapped_after_first(bl_value args) {
    bl_value *in_dims = scratch(item_count(args), sizeof *in_dims);
    for (size_t i = 0; in_dims && i < item_count(args); i++)
        in_dims[i] = i == 0 ? BL_NONE : bl_int(0);
    return in_dims ? with_items(args, in_dims) : OUT_OF_MEMORY;
}

/* Gives (measures, pieces). */
static bl_value run_example(bl_value state, bl_value args) {
    const recipe *how = recipe_of(UNPACK(chunk_job, state).recipe);
    bl_value params = bl_tree_leaves(items_of(args)[0]);
    bl_value outputs = how ? graph_run(graph_of(how->recorded), args)
                           : bl_tree_leaves(bl_apply(bl_grad(settings_of(state).loss), args));
    TRY(params);
    TRY(outputs);
    bl_value *pieces = scratch(item_count(params), sizeof *pieces);
    if (!pieces)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(params); i++)
        pieces[i] =
            piece_of(how ? &how->gradients[i] : NULL, items_of(outputs)[i], items_of(params)[i]);
    bl_value all = with_items(params, pieces);
    return BL_TUPLE(measure_pieces(all, params), all);
}

static bl_value run_examples(bl_value state, bl_value args) {
    bl_randomness randomness = (bl_randomness)bl_as_int(settings_of(state).randomness);
    return bl_apply(bl_vmap(function_with_state(run_example, state),
                            .in_dims = mapped_after_first(args), .randomness = randomness),
                    args);
}

/* Finding out whether there is an outlier would mean waiting for any other device. */
static bool can_look_at(bl_value tensor) {
    return !level_current() && meta_of(tensor).device_type == SHIM_CPU;
}

static bl_value weighted_sums(bl_value pieces, bl_value params, bl_value weights, bl_value kept) {
    bl_value *sums = scratch(item_count(params), sizeof *sums);
    if (!sums)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(params); i++) {
        bl_scope scope = bl_enter();
        sums[i] =
            bl_leave(scope, weighted_sum(bl_at(pieces, i), items_of(params)[i], weights, kept));
    }
    return with_items(params, sums);
}

/* `found` is what run_examples gave. */
static bl_value clip_chunk(bl_value found, bl_value params, bl_value max_norm, bool careful) {
    bl_value pieces = bl_at(found, 1);
    measures measured = UNPACK(measures, bl_at(found, 0));
    double most = is_none(max_norm) ? INFINITY : bl_as_float(max_norm);
    weighing w = weigh(measured, params, most);
    TRY(w.ordinary);
    bool looks = careful && can_look_at(w.norms);
    bool mends = looks && !bl_as_int(bl_all(w.ordinary));
    bl_value kept = mends ? w.ordinary : careful && !looks ? w.usable : BL_NONE;
    bl_value sums = is_none(max_norm) ? BL_EMPTY : weighted_sums(pieces, params, w.weights, kept);
    if (mends)
        TRY(add_outliers(pieces, params, w.ordinary, most, w.norms, sums));
    if (careful)
        return PACK(chunk_result, w.norms, sums, BL_NONE);
    return PACK(chunk_result, measured.norm, sums,
                bl_sum(bl_where(w.ordinary, 0, bl_ones_like(measured.norm))));
}

static bl_value run_chunk(bl_value state, bl_value args, bool careful) {
    bl_value found = run_examples(state, args), params = bl_tree_leaves(items_of(args)[0]);
    TRY(found);
    TRY(params);
    shim_modes saved = stop_autocast(); /* it would round the sum's products to half precision */
    bl_value result = clip_chunk(found, params, settings_of(state).max_norm, careful);
    shim_set_modes(&saved);
    return result;
}

static bl_value run_quickly(bl_value state, bl_value args) {
    return run_chunk(state, args, false);
}

static bl_value run_carefully(bl_value state, bl_value args) {
    return run_chunk(state, args, true);
}

bl_value way_with(bl_value settings, bl_value recipe_or_none) {
    bl_value state = PACK(chunk_job, settings, recipe_or_none);
    bl_value careful = function_with_state(run_carefully, state);
    /* A plan that serves one call does not repay its making. */
    if (is_none(recipe_or_none) || bl_as_int(UNPACK(clip_settings, settings).record_each_call))
        return PACK(clip_way, recipe_or_none, careful, BL_NONE, BL_NONE);
    return PACK(clip_way, recipe_or_none, careful, compile_quietly(careful),
                compile_quietly(function_with_state(run_quickly, state)));
}

/* The batch ------------------------------------------------------------------------------------ */

static int64_t chunk_size_for(const batch *b, const recipe *how) {
    double param_bytes = 1;
    for (size_t i = 0; i < item_count(b->params); i++)
        param_bytes +=
            (double)bl_numel(items_of(b->params)[i]) * (double)dtype_size(items_of(b->params)[i]);
    bool on_cpu = meta_of(items_of(b->params)[0]).device_type == SHIM_CPU;
    double room =
        fmax(on_cpu ? CPU_CHUNK_BYTES : GPU_CHUNK_BYTES,
             CHUNK_BYTES_PER_WEIGHT_BYTE * (param_bytes + (how ? how->captured_bytes : 0)));
    room = fmax(room, how ? (double)how->op_count * CHUNK_BYTES_PER_OP : 0);
    double most = (double)bl_as_int(UNPACK(clip_settings, b->settings).chunk_size);
    if (most == 0)
        most = fmin(fmax(1, floor(room / (how ? how->example_bytes + 1 : param_bytes))),
                    on_cpu ? MOST_IN_CPU_CHUNK : MOST_IN_GPU_CHUNK);
    if (bl_as_int(UNPACK(clip_settings, b->settings).randomness) == BL_RANDOMNESS_SAME &&
        (!how || how->draws))
        return b->size;
    return (int64_t)fmin(most, (double)b->size);
}

static bl_value run_part(clip_way way, bl_value args) {
    if (is_none(way.quick))
        return bl_apply(way.careful, args);
    if (!can_look_at(bl_at(bl_tree_leaves(items_of(args)[0]), 0)))
        return bl_apply(way.planned, args);
    bl_value result = bl_apply(way.quick, args);
    TRY(result);
    bool right = bl_as_float(UNPACK(chunk_result, result).outlier_count) == 0;
    return right ? result : bl_apply(way.careful, args);
}

typedef struct summing {
    clip_way way;
    bl_value *norms; /* of each chunk, retained */
    size_t count;
} summing;

/* Tuples of sums, or none: over the runs of chunks that have ended, and over the one at hand. */
typedef struct partial_sums {
    bl_value total, run;
} partial_sums;

bl_value added(bl_value sums, bl_value more) {
    if (is_none(sums) || is_none(more))
        return is_none(sums) ? more : sums;
    return bl_tree_map(bl_op(level_current() ? "add.Tensor" : "add_.Tensor"), BL_TUPLE(sums, more));
}

static bl_value widened(bl_value args, void *unused) {
    (void)unused;
    return in_double_precision(bl_at(args, 0));
}

static bl_value add_chunk(chunking *job, bl_value args, bl_value so_far) {
    summing *run = job->context;
    bl_value result = run_part(run->way, args);
    TRY(result);
    chunk_result more = UNPACK(chunk_result, result);
    run->norms[run->count++] = value_retain(more.norms);
    partial_sums sums = UNPACK(partial_sums, so_far);
    sums.run = added(sums.run, more.sums);
    if (job->is_last)
        return added(sums.total, sums.run);
    if (run->count % CHUNKS_IN_RUN != 0)
        return PACK(partial_sums, sums.total, sums.run);
    sums.run = bl_tree_map(bl_fn(widened, NULL), BL_TUPLE(sums.run));
    return PACK(partial_sums, added(sums.total, sums.run), BL_NONE);
}

/* The chunks are of equal size, give or take one, so that few plans serve many batch sizes. */
bl_value sum_chunks(const batch *b, bl_value way) {
    TRY(way);
    summing run = {.way = UNPACK(clip_way, way)};
    int64_t most = chunk_size_for(b, recipe_of(run.way.recipe));
    run.norms = scratch((size_t)(b->size / most + 1), sizeof *run.norms);
    if (!run.norms)
        return OUT_OF_MEMORY;
    bl_value sums = run_chunks((chunking){b->args, mapped_after_first(b->args), b->size, most,
                                          .even = true, add_chunk, &run});
    bl_value norms = bl_tuple(run.count, run.norms);
    for (size_t i = 0; i < run.count; i++)
        value_release(run.norms[i]);
    TRY(sums);
    return PACK(clipped, sums, run.count == 1 ? bl_at(norms, 0) : bl_cat(norms));
}
