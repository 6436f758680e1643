/* clipped_grad and grad_norms: takes the batch in chunks, by a recipe where there can be one. */
#include "aten/cuda.h"
#include "aten/direct.h"
#include "autodiff/arguments.h"
#include "collectives/ranks.h"
#include "dispatch/dispatch.h"
#include "factors/cache.h"
#include "factors/recipe.h"
#include "value/tree.h"

#include <batchlift/clipping.h>
#include <batchlift/compile.h>
#include <batchlift/ops.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* A chunk's memory. It is more for a large model, since each chunk also passes over all parameters.
 * A GPU needs large chunks to keep it busy, so there one may take a share of the whole. */
enum { CHUNK_BYTES = 32 << 20, CHUNK_BYTES_PER_PARAM_BYTE = 8, CHUNKS_PER_GPU = 32 };

/* The settings are a tuple of these; MAX_NORM is none for grad_norms. The function's state is
 * (settings, cache). */
enum { NAME, LOSS, MAX_NORM, CHUNK_SIZE, RANDOMNESS, AXIS_NAME };

/* A way to run chunks is a tuple of these. Both functions take (params, a chunk's arguments...) and
 * give a tuple of the next three. CAREFUL also copes with examples that are not finite; QUICK is
 * none, or saves the passes that this takes. RECIPE is none where the loss itself is called. */
enum { RECIPE, QUICK, CAREFUL };
enum { NORMS, NORMS_TOTAL, SUMS };

/* One chunk ------------------------------------------------------------------------------------ */

/* The state is (settings, a recipe or none). Gives (norm, pieces). */
static bl_value run_example(bl_value state, bl_value args) {
    const recipe *how = recipe_of(items_of(state)[1]);
    bl_value params = bl_tree_leaves(items_of(args)[0]);
    bl_value outputs = how ? graph_run(graph_of(how->recorded), args)
                           : bl_tree_leaves(bl_apply(bl_grad(bl_at(bl_at(state, 0), LOSS)), args));
    TRY(params);
    TRY(outputs);
    bl_value *pieces = scratch(item_count(params), sizeof *pieces);
    if (!pieces)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(params); i++)
        pieces[i] = how ? piece_of(&how->gradients[i], items_of(outputs)[i], items_of(params)[i])
                        : items_of(outputs)[i];
    bl_value all = with_items(params, pieces);
    return BL_TUPLE(norm_of_pieces(all, params),
                    is_none(bl_at(bl_at(state, 0), MAX_NORM)) ? BL_NONE : all);
}

static bl_value run_examples(bl_value state, bl_value args) {
    bl_randomness randomness = (bl_randomness)bl_as_int(bl_at(bl_at(state, 0), RANDOMNESS));
    return bl_apply(bl_vmap(function_with_state(run_example, state),
                            .in_dims = mapped_after_first(args), .randomness = randomness),
                    args);
}

/* Finding out whether all examples are finite would mean waiting for any other device. */
static bool can_look_at(bl_value tensor) {
    return !level_current() && meta_of(tensor).device_type == SHIM_CPU;
}

static bl_value run_chunk(bl_value state, bl_value args, bool careful) {
    bl_value found = run_examples(state, args), params = bl_tree_leaves(items_of(args)[0]);
    TRY(found);
    TRY(params);
    bl_value norms = items_of(found)[0], max_norm = bl_at(bl_at(state, 0), MAX_NORM);
    if (is_none(max_norm))
        return BL_TUPLE(norms, BL_NONE, BL_EMPTY);
    bl_value total = bl_sum(norms), kept = BL_NONE, usable = norms;
    if (careful && (!can_look_at(total) || !isfinite(bl_as_float(total)))) {
        kept = bl_isfinite(norms);
        usable = bl_where(kept, norms, 0);
    }
    bl_value weights = bl_reciprocal(bl_clamp_min(bl_div(usable, max_norm), 1));
    bl_value *sums = scratch(item_count(params), sizeof *sums);
    if (!sums)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(params); i++) {
        bl_scope scope = bl_enter();
        bl_value pieces = bl_at(items_of(found)[1], i);
        sums[i] = bl_leave(scope, weighted_sum(pieces, items_of(params)[i], weights, kept));
    }
    return BL_TUPLE(norms, total, with_items(params, sums));
}

static bl_value run_quickly(bl_value state, bl_value args) {
    return run_chunk(state, args, false);
}

static bl_value run_carefully(bl_value state, bl_value args) {
    return run_chunk(state, args, true);
}

static bl_value way_with(bl_value settings, bl_value recipe_or_none) {
    bl_value state = BL_TUPLE(settings, recipe_or_none);
    bl_value careful = function_with_state(run_carefully, state);
    if (is_none(recipe_or_none))
        return BL_TUPLE(BL_NONE, BL_NONE, careful);
    return BL_TUPLE(recipe_or_none, bl_compile(function_with_state(run_quickly, state)),
                    bl_compile(careful));
}

/* The batch ------------------------------------------------------------------------------------ */

typedef struct batch {
    const bl_value *settings;
    bl_value args, params; /* `params` is flat */
    int64_t size;
} batch;

typedef struct range {
    int64_t start, length; /* a length of 0 takes one example without its batch dim */
} range;

static bl_value take_range(bl_value leaf, void *context) {
    const range *r = context;
    if (is_none(leaf))
        return leaf;
    return r->length ? bl_narrow(leaf, 0, r->start, r->length) : bl_select(leaf, 0, r->start);
}

static bl_value part_of(bl_value args, range r) {
    bl_value mapped = bl_tuple(item_count(args) - 1, items_of(args) + 1);
    return tuple_prepend(items_of(args)[0], tree_map(mapped, take_range, &r));
}

static int64_t chunk_count(const batch *b, const recipe *how) {
    double param_bytes = 1;
    for (size_t i = 0; i < item_count(b->params); i++)
        param_bytes +=
            (double)bl_numel(items_of(b->params)[i]) * (double)dtype_size(items_of(b->params)[i]);
    double room = fmax(CHUNK_BYTES, CHUNK_BYTES_PER_PARAM_BYTE * param_bytes);
    shim_meta first = meta_of(items_of(b->params)[0]);
    if (first.device_type == SHIM_CUDA)
        room = fmax(room, (double)shim_gpu_memory(first.device_index) / CHUNKS_PER_GPU);
    double most = (double)bl_as_int(b->settings[CHUNK_SIZE]);
    if (most == 0)
        most = fmax(1, floor(room / (how ? how->example_bytes + 1 : param_bytes)));
    if (bl_as_int(b->settings[RANDOMNESS]) == BL_RANDOMNESS_SAME && (!how || how->draws))
        return 1;
    return (int64_t)ceil((double)b->size / most);
}

static bl_value run_part(bl_value way, bl_value args) {
    const bl_value *f = items_of(way);
    if (is_none(f[QUICK]) || !can_look_at(bl_at(bl_tree_leaves(items_of(args)[0]), 0)))
        return bl_apply(f[CAREFUL], args);
    bl_value result = bl_apply(f[QUICK], args);
    TRY(result);
    bl_value total = items_of(result)[NORMS_TOTAL];
    return is_none(total) || isfinite(bl_as_float(total)) ? result : bl_apply(f[CAREFUL], args);
}

/* Adds a chunk's sums to the retained `*sums`, and gives its norms. */
static bl_value add_part(bl_value way, bl_value args, bl_value *sums) {
    bl_value result = run_part(way, args), more = bl_at(result, SUMS);
    if (!is_none(*sums))
        more = bl_tree_map(bl_op(level_current() ? "add.Tensor" : "add_.Tensor"),
                           BL_TUPLE(*sums, more));
    TRY(more);
    value_retain(more);
    value_release(*sums);
    *sums = more;
    return bl_at(result, NORMS);
}

static bl_value in_dtype_of(bl_value pair, void *unused) {
    (void)unused;
    return cast(bl_at(pair, 0), bl_at(pair, 1));
}

static bl_value results(const batch *b, bl_value sums, bl_value norms) {
    if (is_none(b->settings[MAX_NORM]))
        return norms;
    sums = bl_tree_map(bl_fn(in_dtype_of, NULL), BL_TUPLE(sums, b->params));
    return BL_TUPLE(tree_unflatten(items_of(b->args)[0], sums), norms);
}

/* The chunks are of equal size, give or take one, so that few plans serve many batch sizes. */
static bl_value run_chunks(const batch *b, bl_value way) {
    TRY(way);
    int64_t count = chunk_count(b, recipe_of(items_of(way)[RECIPE]));
    bl_value sums = BL_NONE, outcome = BL_NONE, *norms = scratch((size_t)count, sizeof *norms);
    if (!norms)
        return OUT_OF_MEMORY;
    range r = {0};
    for (int64_t i = 0; i < count && !bl_failed(outcome); i++, r.start += r.length) {
        r.length = b->size / count + (i < b->size % count);
        bl_scope scope = bl_enter();
        bl_value args = count == 1 ? b->args : part_of(b->args, r);
        outcome = norms[i] = bl_leave(scope, add_part(way, args, &sums));
    }
    if (!bl_failed(outcome))
        outcome = results(b, sums, count == 1 ? norms[0] : bl_cat(bl_tuple((size_t)count, norms)));
    value_release(sums);
    return outcome;
}

/* Choosing the way ----------------------------------------------------------------------------- */

static bl_value first_example(void *args) {
    return part_of(*(bl_value *)args, (range){0});
}

static bl_value plain_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return unwrap_fully(leaf);
}

static bl_value try_way(const batch *b, bl_value way) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, run_chunks(b, way));
}

static bl_value run_batch(bl_value state, const batch *b) {
    bl_value settings = items_of(state)[0], cache = items_of(state)[1];
    const level *current = level_current();
    /* A graph has lost what other transforms need to know, such as where a gradient was stopped. */
    if (current ? !current->type->records || current->parent : !shim_thread_is_ordinary())
        return run_chunks(b, way_with(settings, BL_NONE));
    bl_value way = cache_find(cache, b->args), obstacle = BL_NONE;
    const recipe *known = recipe_of(items_of(way)[RECIPE]);
    bool fresh = is_none(way) || (known && !recipe_is_current(known));
    if (fresh) {
        bl_scope scope = bl_enter();
        bl_value plain = tree_map(b->args, plain_leaf, NULL);
        bl_value made =
            bl_leave(scope, recipe_new(b->settings[LOSS], run_unseen(first_example, &plain)));
        obstacle = bl_failed(made) ? made : BL_NONE;
        way = way_with(settings, bl_failed(made) ? BL_NONE : made);
    }
    bl_value result = try_way(b, way);
    /* The loss may have read a value that has changed since, or that differs between examples. If
     * it is the arguments that are wrong, this also gives the error in the loss's own terms. */
    if (bl_failed(result) && recipe_of(items_of(way)[RECIPE])) {
        obstacle = result;
        result = try_way(b, way = way_with(settings, BL_NONE));
    }
    if (bl_failed(result) || obstacle.bits == OUT_OF_MEMORY.bits)
        return result;
    if (fresh || bl_failed(obstacle))
        cache_add(cache, b->args, way);
    if (bl_failed(obstacle) && default_fallback() == BL_FALLBACK_WARN)
        give_warning(
            bl_as_string(format_string("%s forms every example's gradient, since the loss "
                                       "cannot be replayed: %s",
                                       bl_as_string(b->settings[NAME]), bl_message(obstacle))));
    return result;
}

/* Arguments and options ------------------------------------------------------------------------ */

static bl_value check_mapped(bl_value leaf, bl_value mapped, const tree_path *path, void *context) {
    batch *b = context;
    const char *name = bl_as_string(b->settings[NAME]);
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
    const char *name = bl_as_string(b->settings[NAME]);
    TRY(b->args);
    TRY(tree_map_prefix(b->args, mapped_after_first(b->args), "in_dims", check_mapped, b));
    if (b->size < 0)
        return fail("%s takes the parameters and then a batch, not %s", name, describe(b->args));
    derivative_spec spec = {name, b->settings[LOSS], bl_int(0)};
    TRY(b->params = bl_tree_leaves(select_arguments(&spec, b->args)));
    return item_count(b->params) ? BL_NONE : fail("%s: the parameters hold no tensor", name);
}

static bl_value run_empty(const batch *b) {
    return results(b, bl_tree_map(bl_op("zeros_like"), BL_TUPLE(b->params)),
                   bl_new_zeros(items_of(b->params)[0], BL_TUPLE(0), norm_dtype(b->params)));
}

static bl_value run_clipping(bl_value state, bl_value args) {
    batch b = {items_of(items_of(state)[0]), admit(args), .size = -1};
    TRY(read_batch(&b));
    shim_modes saved = shim_get_modes(), modes = saved;
    const level *current = level_current();
    modes.grad &= current && !current->type->records;
    shim_set_modes(&modes);
    /* The loss does not see the ranks: no example's gradient may depend on another's data. */
    rank_group *ranks = ranks_switch(NULL);
    bl_value result = b.size ? run_batch(state, &b) : run_empty(&b);
    ranks_switch(ranks);
    if (!is_none(b.settings[AXIS_NAME]) && !is_none(b.settings[MAX_NORM]))
        result = BL_TUPLE(bl_axis_sum(bl_at(result, 0), bl_as_string(b.settings[AXIS_NAME])),
                          bl_at(result, 1));
    shim_set_modes(&saved);
    return result;
}

static bl_value clipping_function(const char *name, bl_value loss, bl_value max_norm,
                                  const bl_clip_options *given) {
    bl_clip_options options;
    TRY(read_options(name, loss, given, &options, sizeof options));
    TRY(check_batching_options(name, options.chunk_size, options.randomness));
    bl_value settings = BL_TUPLE(name, loss, max_norm, options.chunk_size, (int)options.randomness,
                                 options.axis_name ? bl_string(options.axis_name) : BL_NONE);
    return function_with_state(run_clipping, BL_TUPLE(settings, cache_new()));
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
