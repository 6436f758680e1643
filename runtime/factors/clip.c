/* clipped_grad and grad_norms: takes the batch in chunks, by a recipe where there can be one. */
#include "aten/direct.h"
#include "autodiff/arguments.h"
#include "collectives/ranks.h"
#include "compile/cache.h"
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "factors/outliers.h"
#include "value/tree.h"
#include "vmap/chunks.h"

#include <batchlift/clipping.h>
#include <batchlift/compile.h>
#include <batchlift/ops.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>

/* A chunk's memory. It is more for a large model, since each chunk also passes over all parameters.
 * A GPU needs large chunks to keep it busy, so there one may take more. */
enum { CPU_CHUNK_BYTES = 32 << 20, GPU_CHUNK_BYTES = 512 << 20, CHUNK_BYTES_PER_PARAM_BYTE = 8 };

/* The rounding error of a sum grows with the number of terms that are added in turn. So chunks are
 * limited, and the sum of a run of them goes to a total in double precision. */
enum { MOST_IN_CPU_CHUNK = 1024, MOST_IN_GPU_CHUNK = 16384, CHUNKS_IN_RUN = 32 };

enum { CACHE_SIZE = 64 };

typedef struct clip_settings {
    bl_value name, loss, max_norm; /* which is none for grad_norms */
    bl_value chunk_size, randomness, axis_name, float32_sum, record_each_call;
} clip_settings;

/* The function's state. The cache has a clip_way for each kind of example. */
typedef struct clipper {
    bl_value settings, cache;
} clipper;

/* A way to run chunks. The functions take (params, a chunk's arguments...) and give a
 * chunk_result. */
typedef struct clip_way {
    bl_value recipe;  /* none where the loss itself is called */
    bl_value careful; /* copes with outliers, and best where it can look at the examples */
    /* None, or compiled: the same, and one that is right only if there is no outlier. */
    bl_value planned, quick;
} clip_way;

/* The state of those functions. */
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

static bl_value mapped_after_first(bl_value args) {
    bl_value *in_dims = scratch(item_count(args), sizeof *in_dims);
    for (size_t i = 0; in_dims && i < item_count(args); i++)
        in_dims[i] = i == 0 ? BL_NONE : bl_int(0);
    return in_dims ? with_items(args, in_dims) : OUT_OF_MEMORY;
}

/* Autocast is for the loss: it would round the sum's products to half precision. Gives the modes to
 * put back. */
static shim_modes stop_autocast(void) {
    shim_modes saved = shim_get_modes(), modes = saved;
    if (shim_modes_stop_autocast(&modes))
        shim_set_modes(&modes);
    return saved;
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
    shim_modes saved = stop_autocast();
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

static bl_value way_with(bl_value settings, bl_value recipe_or_none) {
    bl_value state = PACK(chunk_job, settings, recipe_or_none);
    bl_value careful = function_with_state(run_carefully, state);
    /* A plan that serves one call does not repay its making. */
    if (is_none(recipe_or_none) || bl_as_int(UNPACK(clip_settings, settings).record_each_call))
        return PACK(clip_way, recipe_or_none, careful, BL_NONE, BL_NONE);
    return PACK(clip_way, recipe_or_none, careful, bl_compile(careful),
                bl_compile(function_with_state(run_quickly, state)));
}

/* The batch ------------------------------------------------------------------------------------ */

typedef struct batch {
    clip_settings settings;
    bl_value args, params; /* `params` is flat */
    int64_t size;
} batch;

static int64_t chunk_size_for(const batch *b, const recipe *how) {
    double param_bytes = 1;
    for (size_t i = 0; i < item_count(b->params); i++)
        param_bytes +=
            (double)bl_numel(items_of(b->params)[i]) * (double)dtype_size(items_of(b->params)[i]);
    bool on_cpu = meta_of(items_of(b->params)[0]).device_type == SHIM_CPU;
    double room =
        fmax(on_cpu ? CPU_CHUNK_BYTES : GPU_CHUNK_BYTES, CHUNK_BYTES_PER_PARAM_BYTE * param_bytes);
    double most = (double)bl_as_int(b->settings.chunk_size);
    if (most == 0)
        most = fmin(fmax(1, floor(room / (how ? how->example_bytes + 1 : param_bytes))),
                    on_cpu ? MOST_IN_CPU_CHUNK : MOST_IN_GPU_CHUNK);
    if (bl_as_int(b->settings.randomness) == BL_RANDOMNESS_SAME && (!how || how->draws))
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

static bl_value added(bl_value sums, bl_value more) {
    if (is_none(sums) || is_none(more))
        return is_none(sums) ? more : sums;
    return bl_tree_map(bl_op(level_current() ? "add.Tensor" : "add_.Tensor"), BL_TUPLE(sums, more));
}

static bl_value widened(bl_value args, void *unused) {
    (void)unused;
    return in_double_precision(bl_at(args, 0));
}

static bl_value add_chunk(const chunking *job, bl_value args, bl_value so_far) {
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

/* Of (a sum, its parameter). */
static bl_value in_result_dtype(bl_value pair, void *settings) {
    bool wide = bl_as_int(((const clip_settings *)settings)->float32_sum);
    return cast(bl_at(pair, 0), wide ? summing_dtype(bl_at(pair, 1)) : bl_at(pair, 1));
}

static bl_value results(const batch *b, bl_value sums, bl_value norms) {
    if (is_none(b->settings.max_norm))
        return norms;
    sums = bl_tree_map(bl_fn(in_result_dtype, (void *)&b->settings), BL_TUPLE(sums, b->params));
    return BL_TUPLE(tree_unflatten(items_of(b->args)[0], sums), norms);
}

/* The chunks are of equal size, give or take one, so that few plans serve many batch sizes. */
static bl_value sum_chunks(const batch *b, bl_value way) {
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
    return results(b, sums, run.count == 1 ? bl_at(norms, 0) : bl_cat(norms));
}

/* Choosing the way ----------------------------------------------------------------------------- */

static bl_value first_of(bl_value leaf, bl_value in_dim, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(in_dim) || is_none(leaf) ? leaf : bl_select(leaf, 0, 0);
}

static bl_value first_example(void *context) {
    bl_value args = plain_tensors(*(bl_value *)context);
    return tree_map_prefix(args, mapped_after_first(args), "in_dims", first_of, NULL);
}

static void add_kind_of_example(signature *key, bl_value args) {
    signature_add_word(key, (uint64_t)shim_default_dtype());
    for (size_t i = 0; i < item_count(args); i++)
        signature_add_tree(key, items_of(args)[i], i == 0 ? OUTLINE : EXAMPLE_OUTLINE);
}

static bl_value try_way(const batch *b, bl_value way) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, sum_chunks(b, way));
}

static bl_value run_batch(bl_value state, const batch *b) {
    bl_value settings = UNPACK(clipper, state).settings, cache = UNPACK(clipper, state).cache;
    const level *current = level_current();
    if (bl_as_int(b->settings.record_each_call))
        bl_host_note_unseen_("the function clips with record_each_call");
    /* A graph has lost what other transforms need to know, such as where a gradient was stopped. */
    if (current ? !current->type->records || current->parent : !shim_thread_is_ordinary())
        return sum_chunks(b, way_with(settings, BL_NONE));
    uint64_t words[512];
    bl_value leaves[64];
    signature key = {words, .leaves = leaves, .word_room = COUNT_OF(words),
                     .leaf_room = COUNT_OF(leaves)};
    TRY(signature_read(&key, add_kind_of_example, b->args));
    bl_value way = cache_find(cache, &key), obstacle = BL_NONE;
    const recipe *known = recipe_of(UNPACK(clip_way, way).recipe);
    bool each_call = bl_as_int(b->settings.record_each_call);
    bool fresh = is_none(way) || (known && (each_call || !recipe_is_current(known)));
    if (fresh) {
        graph_trust earlier = known ? known->trust : (graph_trust){0};
        bl_scope scope = bl_enter();
        bl_value example = run_unseen(first_example, (void *)&b->args);
        bl_value made =
            bl_leave(scope, recipe_new(b->settings.loss, example, each_call ? NULL : &earlier));
        obstacle = bl_failed(made) ? made : BL_NONE;
        way = way_with(settings, bl_failed(made) ? BL_NONE : made);
    }
    bl_value result = try_way(b, way);
    /* The loss may have read a value that has changed since, or that differs between examples. If
     * it is the arguments that are wrong, this also gives the error in the loss's own terms. */
    if (bl_failed(result) && failure_class(result) != SHIM_HOST_EXCEPTION &&
        recipe_of(UNPACK(clip_way, way).recipe)) {
        obstacle = result;
        result = try_way(b, way = way_with(settings, BL_NONE));
    }
    if (bl_failed(result) || obstacle.bits == OUT_OF_MEMORY.bits)
        return result;
    if (fresh || bl_failed(obstacle))
        cache_add(cache, &key, way);
    if (bl_failed(obstacle) && default_fallback() == BL_FALLBACK_WARN)
        give_warning(
            bl_as_string(format_string("%s forms every example's gradient, since the loss "
                                       "cannot be replayed: %s",
                                       bl_as_string(b->settings.name), bl_message(obstacle))));
    return result;
}

/* Arguments and options ------------------------------------------------------------------------ */

static bl_value check_mapped(bl_value leaf, bl_value mapped, const tree_path *path, void *context) {
    batch *b = context;
    const char *name = bl_as_string(b->settings.name);
    if (is_none(mapped) || is_none(leaf))
        return BL_NONE;
    if (!is_tensor(leaf) || bl_rank(leaf) == 0)
        return fail(
            "%s: args%s is %s, but all arguments after the first must hold a batch along dim 0",
            name, path_text(path), describe(leaf));
    if (b->size >= 0 && b->size != bl_size(leaf, 0))
        return fail("%s: the batch sizes differ: args%s has %" PRId64
                    " examples, but those before it have %" PRId64,
                    name, path_text(path), bl_size(leaf, 0), b->size);
    b->size = bl_size(leaf, 0);
    return BL_NONE;
}

static bl_value read_batch(batch *b) {
    const char *name = bl_as_string(b->settings.name);
    TRY(b->args);
    TRY(tree_map_prefix(b->args, mapped_after_first(b->args), "in_dims", check_mapped, b));
    if (b->size < 0)
        return fail("%s takes the parameters and then a batch, not %s", name, describe(b->args));
    derivative_spec spec = {name, b->settings.loss, bl_int(0)};
    TRY(b->params = bl_tree_leaves(select_arguments(&spec, b->args)));
    return item_count(b->params) ? BL_NONE : fail("%s: the parameters hold no tensor", name);
}

static bl_value run_empty(const batch *b) {
    return results(b, bl_tree_map(bl_op("zeros_like"), BL_TUPLE(b->params)),
                   bl_new_zeros(items_of(b->params)[0], BL_TUPLE(0), norm_dtype(b->params)));
}

static bl_value run_clipping(bl_value state, bl_value args) {
    batch b = {UNPACK(clip_settings, UNPACK(clipper, state).settings), admit(args), .size = -1};
    TRY(read_batch(&b));
    shim_modes saved = shim_get_modes(), modes = saved;
    const level *current = level_current();
    modes.grad &= current && !current->type->records;
    shim_set_modes(&modes);
    /* The loss does not see the ranks: no example's gradient may depend on another's data. */
    rank_group *ranks = ranks_switch(NULL);
    bl_value result = b.size ? run_batch(state, &b) : run_empty(&b);
    ranks_switch(ranks);
    if (!is_none(b.settings.axis_name) && !is_none(b.settings.max_norm))
        result = BL_TUPLE(bl_axis_sum(bl_at(result, 0), bl_as_string(b.settings.axis_name)),
                          bl_at(result, 1));
    shim_set_modes(&saved);
    return result;
}

static bl_value clipping_function(const char *name, bl_value loss, bl_value max_norm,
                                  const bl_clip_options *given) {
    bl_clip_options options;
    TRY(read_options(name, loss, given, &options, sizeof options));
    TRY(check_batching_options(name, options.chunk_size, options.randomness));
    bl_value settings =
        PACK(clip_settings, bl_string(name), loss, max_norm, bl_int(options.chunk_size),
             bl_int(options.randomness), options.axis_name ? bl_string(options.axis_name) : BL_NONE,
             bl_bool(options.float32_sum), bl_bool(options.record_each_call));
    return function_with_state(run_clipping, PACK(clipper, settings, cache_new(CACHE_SIZE)));
}

bl_value bl_clipped_grad_with(bl_value loss, double max_norm, const bl_clip_options *options) {
    TRY(loss);
    if (!(max_norm >= FLT_MIN))
        return fail("clipped_grad: max_norm must be positive in float32, not %g", max_norm);
    return clipping_function("clipped_grad", loss, bl_float(max_norm), options);
}

bl_value bl_grad_norms_with(bl_value loss, const bl_clip_options *options) {
    return clipping_function("grad_norms", loss, BL_NONE, options);
}
