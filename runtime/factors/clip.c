/* clipped_grad and grad_norms. The parameters are in *layers*, each with a bound and a norm of its
 * own; with one max_norm there is one layer. */
#include "dispatch/dispatch.h"
#include "factors/chunks.h"
#include "factors/outliers.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <float.h>
#include <math.h>

/* The operands. */
typedef struct layering {
    bl_value bounds; /* a number or a 0-dim tensor for each layer */
    bl_value layers; /* the number of each parameter's, or none if there is one */
} layering;

/* The weighted sum has a product over all positions, as forming the gradients has. */
static cost clipping_cost(factor_sizes s, double width) {
    (void)width;
    double t = s.positions;
    return (cost){t * s.rows * s.columns +
                  t * (s.rows + s.columns) * (ELEMENT_COST + DOUBLE_COST * t) +
                  s.lookups * s.columns * (2 * ELEMENT_COST + DOUBLE_COST * t)};
}

/* max_norm ------------------------------------------------------------------------------------- */

static bl_value refuse_bound(const tree_path *path, double bound) {
    return fail("clipped_grad: max_norm%s must be positive in float32, not %g", path_text(path),
                bound);
}

static bl_value check_bound(bl_value bound, bl_value entry, const tree_path *path, void *unused) {
    (void)entry, (void)unused;
    if (is_tensor(bound) && bl_numel(bound) == 1 && !is_complex(bound))
        return bound;
    if (bl_kind_of(bound) != BL_KIND_INT && bl_kind_of(bound) != BL_KIND_FLOAT)
        return fail("clipped_grad: max_norm%s must be a real number or a tensor of one, not %s",
                    path_text(path), describe(bound));
    return bl_as_float(bound) >= FLT_MIN ? bl_float(bl_as_float(bound))
                                         : refuse_bound(path, bl_as_float(bound));
}

/* Only whether it is positive is read on the host, so that a recording holds for other values. */
static bl_value read_bound(bl_value bound, bl_value entry, const tree_path *path, void *context) {
    (void)entry;
    const batch *b = context;
    if (!is_tensor(bound))
        return bound;
    bound = cast(bl_reshape(bl_detach(bound), BL_EMPTY), BL_FLOAT64);
    bl_value is_positive = bl_item(bl_ge(bound, FLT_MIN));
    TRY(is_positive);
    if (!bl_as_int(is_positive))
        return refuse_bound(path, bl_as_float(bound));
    return on_device_of(bound, items_of(b->params)[0]);
}

static bl_value next_number(bl_value leaf, void *count) {
    (void)leaf;
    return bl_int((*(int64_t *)count)++);
}

static bl_value its_entry(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)leaf, (void)path, (void)unused;
    return entry;
}

static bl_value read_clipping(batch *b, bl_value args) {
    TRY(read_batch(b, args));
    bl_value max_norm = request_of(b->request)->setting, layers = BL_NONE;
    int64_t count = 0;
    if (is_tuple(max_norm) || bl_kind_of(max_norm) == BL_KIND_DICT)
        layers = bl_tree_leaves(tree_map_prefix(items_of(b->args)[0],
                                                tree_map(max_norm, next_number, &count),
                                                "clipped_grad: max_norm", its_entry, NULL));
    bl_value bounds = bl_tree_leaves(tree_map_prefix(max_norm, BL_NONE, "max_norm", read_bound, b));
    return b->operands = PACK(layering, bounds, layers);
}

/* One chunk ------------------------------------------------------------------------------------ */

/* Of (one example's pieces, the parameters, anything that is mapped). */
static bl_value measure_example(bl_value state, bl_value args) {
    (void)state;
    return measure_pieces(bl_at(args, 0), bl_at(args, 1));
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

/* For a chunk that has one layer's parameters. */
static bl_value clip_layer(const chunk *c, bl_value max_norm) {
    bl_value params = c->params, first = items_of(params)[0], dtype = norm_dtype(params);
    bl_value found = BL_CALL(
        bl_vmap(function_with_state(measure_example, BL_NONE), .in_dims = BL_TUPLE(0, BL_NONE, 0)),
        c->pieces, params, bl_new_zeros(first, BL_TUPLE(c->size)));
    measures measured = UNPACK(measures, found);
    bl_value bound =
        is_tensor(max_norm) ? max_norm : bl_new_full(first, BL_EMPTY, max_norm, BL_FLOAT64);
    weighing w = weigh(measured, params, cast(bound, dtype));
    TRY(w.ordinary);
    bool looks = c->is_careful && can_look_at(w.norms);
    bool mends = looks && !bl_as_int(bl_all(w.ordinary));
    bl_value kept = mends ? w.ordinary : c->is_careful && !looks ? w.usable : BL_NONE;
    bl_value sums =
        c->asked->kind->has_sums ? weighted_sums(c->pieces, params, w.weights, kept) : BL_NONE;
    if (mends)
        TRY(add_outliers(c->pieces, params, w.ordinary, bl_as_float(max_norm), w.norms, sums));
    if (c->is_careful)
        return PACK(chunk_result, w.norms, sums);
    return PACK(chunk_result, measured.norm, sums,
                bl_sum(bl_where(w.ordinary, 0, bl_ones_like(measured.norm, BL_FLOAT32))));
}

/* The items of a tuple like the parameters that belong to a layer. */
static bl_value of_layer(bl_value all, bl_value layers, size_t layer) {
    bl_value *own = scratch(item_count(all), sizeof *own);
    size_t count = 0;
    for (size_t i = 0; own && i < item_count(all); i++)
        if ((size_t)bl_as_int(items_of(layers)[i]) == layer)
            own[count++] = items_of(all)[i];
    return own ? bl_tuple(count, own) : OUT_OF_MEMORY;
}

/* Its rows are a tuple of each layer's norms. */
static bl_value clip_chunk(const chunk *c) {
    layering given = UNPACK(layering, c->operands);
    if (is_none(given.layers))
        return clip_layer(c, items_of(given.bounds)[0]);
    size_t count = item_count(given.bounds), params = item_count(c->params);
    bl_value *norms = scratch(count + params, sizeof *norms), outliers = BL_NONE;
    if (!norms)
        return OUT_OF_MEMORY;
    bl_value *sums = norms + count;
    for (size_t layer = 0; layer < count; layer++) {
        chunk own = *c;
        TRY(own.params = of_layer(c->params, given.layers, layer));
        TRY(own.pieces = of_layer(c->pieces, given.layers, layer));
        if (item_count(own.params) == 0)
            return fail("clipped_grad: max_norm has a bound for a part that holds no parameter");
        chunk_result found = UNPACK(chunk_result, clip_layer(&own, items_of(given.bounds)[layer]));
        TRY(norms[layer] = found.each);
        for (size_t i = 0, next = 0; i < params; i++)
            if ((size_t)bl_as_int(items_of(given.layers)[i]) == layer)
                sums[i] = bl_at(found.sums, next++);
        outliers = is_none(outliers) ? found.outlier_count : bl_add(outliers, found.outlier_count);
    }
    return PACK(chunk_result, bl_tuple(count, norms), bl_tuple(params, sums), outliers);
}

/* The functions -------------------------------------------------------------------------------- */

static bl_value finish_clipping(const batch *b, tally found) {
    bl_value norms = rows_in_order(found.each);
    if (!is_none(UNPACK(layering, b->operands).layers))
        norms = tree_unflatten(request_of(b->request)->setting, norms);
    return BL_TUPLE(finished_sums(b, found.sums), norms, rows_in_order(found.aux));
}

static const statistic clipping = {
    "clipped_grad",        {clipping_cost},      .has_sums = true,         .has_outliers = true,
    .read = read_clipping, .reduce = clip_chunk, .finish = finish_clipping};

static const statistic norms = {"grad_norms",          {clipping_cost},      .has_outliers = true,
                                .read = read_clipping, .reduce = clip_chunk, .finish = finish_rows};

bl_value bl_clipped_grad_tree_with(bl_value loss, bl_value max_norm,
                                   const bl_clip_options *options) {
    TRY(loss);
    return statistic_function(&clipping, loss,
                              tree_map_prefix(max_norm, BL_NONE, "max_norm", check_bound, NULL),
                              options);
}

bl_value bl_clipped_grad_with(bl_value loss, double max_norm, const bl_clip_options *options) {
    return bl_clipped_grad_tree_with(loss, bl_float(max_norm), options);
}

bl_value bl_grad_norms_with(bl_value loss, const bl_clip_options *options) {
    return statistic_function(&norms, loss, bl_float(INFINITY), options);
}
