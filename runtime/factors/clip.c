/* clipped_grad and grad_norms: their arguments, options and results. */
#include "factors/clip.h"

#include "autodiff/arguments.h"
#include "collectives/ranks.h"
#include "compile/cache.h"
#include "dispatch/dispatch.h"
#include "factors/outliers.h"
#include "factors/pieces.h"
#include "value/tree.h"

#include <batchlift/clipping.h>
#include <batchlift/ops.h>
#include <float.h>
#include <inttypes.h>

/* How many shapes of example keep their ways. */
enum { CACHE_SIZE = 512 };

/* The function's state. */
typedef struct clipper {
    bl_value settings, cache;
} clipper;

/* Of (a sum, its parameter). */
static bl_value in_result_dtype(bl_value pair, void *settings) {
    bool wide = bl_as_int(((const clip_settings *)settings)->float32_sum);
    return cast(bl_at(pair, 0), wide ? summing_dtype(bl_at(pair, 1)) : bl_at(pair, 1));
}

static bl_value results(const batch *b, bl_value found) {
    TRY(found);
    clip_settings settings = UNPACK(clip_settings, b->settings);
    clipped all = UNPACK(clipped, found);
    if (is_none(settings.max_norm))
        return all.norms;
    bl_value sums = bl_tree_map(bl_fn(in_result_dtype, &settings), BL_TUPLE(all.sums, b->params));
    return BL_TUPLE(tree_unflatten(items_of(b->args)[0], sums), all.norms);
}

static bl_value check_mapped(bl_value leaf, bl_value mapped, const tree_path *path, void *context) {
    batch *b = context;
    const char *name = bl_as_string(UNPACK(clip_settings, b->settings).name);
    if (is_none(mapped) || is_none(leaf))
        return BL_NONE;
    if (!is_ragged(leaf) && (!is_tensor(leaf) || bl_rank(leaf) == 0))
        return fail(
            "%s: args%s is %s, but all arguments after the first must hold a batch along dim 0",
            name, path_text(path), describe(leaf));
    int64_t size = is_ragged(leaf) ? (int64_t)item_count(leaf) : bl_size(leaf, 0);
    if (b->size >= 0 && b->size != size)
        return fail("%s: the batch sizes differ: args%s has %" PRId64
                    " examples, but those before it have %" PRId64,
                    name, path_text(path), size, b->size);
    b->size = size;
    return BL_NONE;
}

static bl_value read_batch(batch *b) {
    const char *name = bl_as_string(UNPACK(clip_settings, b->settings).name);
    TRY(b->args);
    TRY(map_examples(b->args, mapped_after_first(b->args), "in_dims", check_mapped, b));
    if (b->size < 0)
        return fail("%s takes the parameters and then a batch, not %s", name, describe(b->args));
    derivative_spec spec = {name, UNPACK(clip_settings, b->settings).loss, bl_int(0)};
    TRY(b->params = bl_tree_leaves(select_arguments(&spec, b->args)));
    return item_count(b->params) ? BL_NONE : fail("%s: the parameters hold no tensor", name);
}

static bl_value run_empty(const batch *b) {
    return PACK(clipped, bl_tree_map(bl_op("zeros_like"), BL_TUPLE(b->params)),
                bl_new_zeros(items_of(b->params)[0], BL_TUPLE(0), norm_dtype(b->params)));
}

static bl_value run_clipping(bl_value state, bl_value args) {
    clipper self = UNPACK(clipper, state);
    clip_settings settings = UNPACK(clip_settings, self.settings);
    batch b = {self.settings, admit(args), .size = -1};
    TRY(read_batch(&b));
    shim_modes saved = shim_get_modes(), modes = saved;
    const level *current = level_current();
    modes.grad &= current && !current->type->records;
    shim_set_modes(&modes);
    /* The loss does not see the ranks: no example's gradient may depend on another's data. */
    rank_group *ranks = ranks_switch(NULL);
    bl_value result = results(&b, b.size ? sum_batch(&b, self.cache) : run_empty(&b));
    ranks_switch(ranks);
    if (!is_none(settings.axis_name) && !is_none(settings.max_norm))
        result = BL_TUPLE(bl_axis_sum(bl_at(result, 0), bl_as_string(settings.axis_name)),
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
