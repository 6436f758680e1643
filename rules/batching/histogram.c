/* Histograms. Except for bincount, they are written for one example. */
#include "kinds.h"

/* The sum of `weights` in each of `bins`, along the last dim. */
static bl_value tally(bl_value places, bl_value weights, dims bins) {
    return bl_scatter_add(bl_new_zeros(weights, dims_value(&bins)), -1, places, weights);
}

static bl_value bincount(batch_call *c) {
    if (bl_numel(example(c, "self")) == 0)
        return batch_without_elements(c);
    bl_value places = cast(batched(c, "self"), BL_INT64);
    int64_t bins = bl_as_int(bl_at(expected_shape(c, 0), 0));
    bl_value needed = bl_clamp_min(bl_add_Tensor(bl_amax(places, 1), 1), arg(c, "minlength"));
    TRY(require_all(bl_ge_Scalar(places, 0), "bincount: the input must not be negative"));
    TRY(require_as_recorded(bl_eq_Scalar(needed, bins),
                            "bincount: the examples need different numbers of bins; "
                            "set minlength to the largest"));
    bl_value weights = has_arg(c, "weights") ? batched(c, "weights") : bl_ones_like(places);
    return tally(places, cast(weights, expected_dtype(c, 0)), (dims){2, {c->size, bins}});
}

/* The least and the largest of `x`, moved apart by `margin` each if they are equal. */
static bl_value range_of(bl_value x, double margin) {
    if (bl_numel(x) == 0)
        return BL_TUPLE(bl_new_zeros(x, BL_EMPTY), bl_new_ones(x, BL_EMPTY));
    bl_value low = bl_min_default(x), high = bl_max_default(x), equal = bl_eq_Tensor(low, high);
    TRY(require_all(bl_isfinite(x), "histogram: the range of the input is not finite"));
    return BL_TUPLE(bl_where_self(equal, bl_sub_Tensor(low, margin), low),
                    bl_where_self(equal, bl_add_Tensor(high, margin), high));
}

static bl_value histc(batch_call *c) {
    bl_value x = bl_flatten_using_ints(arg(c, "self"));
    int64_t bins = arg_int(c, "bins");
    bl_value range = arg_float(c, "min") == arg_float(c, "max")
                         ? range_of(x, 1)
                         : BL_TUPLE(bl_new_full(x, BL_EMPTY, arg(c, "min")),
                                    bl_new_full(x, BL_EMPTY, arg(c, "max")));
    bl_value low = bl_at(range, 0), high = bl_at(range, 1);
    bl_value inside = bl_logical_and(bl_ge_Tensor(x, low), bl_le_Tensor(x, high));
    bl_value places =
        bl_div_Tensor(bl_mul_Tensor(bl_sub_Tensor(x, low), bins), bl_sub_Tensor(high, low));
    places = bl_clamp_default(cast(bl_where_ScalarOther(inside, places, 0), BL_INT64), 0, bins - 1);
    return cast(tally(places, cast(inside, BL_INT64), (dims){1, {bins}}), bl_dtype_of(x));
}

/* The edges of equal bins for one coordinate of the points, over the range given or found. */
static bl_value even_edges(const batch_call *c, bl_value x, size_t coordinate, int64_t bins) {
    bl_value dtype = bl_dtype_of(x), device = bl_device_of(x);
    if (is_given(c, "range")) {
        double low = bl_as_float(bl_at(arg(c, "range"), 2 * coordinate));
        double high = bl_as_float(bl_at(arg(c, "range"), 2 * coordinate + 1));
        double margin = low == high ? 0.5 : 0;
        return bl_linspace_default(low - margin, high + margin, bins + 1, dtype, BL_NONE, device);
    }
    bl_value range = range_of(x, 0.5), low = bl_at(range, 0), high = bl_at(range, 1);
    bl_value width = bl_div_Tensor(bl_sub_Tensor(high, low), bins);
    bl_value steps = bl_arange_default(bins + 1, dtype, BL_NONE, device);
    /* Each half counts from its own end, so that both ends are exact. */
    return bl_where_self(bl_lt_Scalar(steps, (bins + 1) / 2), bl_addcmul(low, width, steps),
                         bl_addcmul(high, width, bl_sub_Tensor(steps, bins)));
}

/* `self` as [points, coordinates]. */
static bl_value points_of(const batch_call *c, size_t coordinates) {
    bl_value x = arg(c, "self");
    return bl_reshape(x, BL_TUPLE(bl_numel(x) / (int64_t)coordinates, coordinates));
}

/* A tensor of edges for each coordinate, from `bins`: a tuple of counts, or of edges already. */
static bl_value edges_of(const batch_call *c, bl_value bins) {
    size_t count = item_count(bins);
    if (count == 0 || is_tensor(items_of(bins)[0]))
        return bins;
    bl_value points = points_of(c, count), *edges = scratch(count, sizeof *edges);
    if (!edges)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        edges[i] = even_edges(c, bl_select_int(points, 1, i), i, bl_as_int(items_of(bins)[i]));
    return bl_tuple(count, edges);
}

static bl_value as_density(bl_value counts, bl_value edges) {
    bl_value density = bl_div_Tensor(counts, bl_sum_default(counts));
    for (size_t i = 0; i < item_count(edges); i++) {
        dims along = {1, {-1}};
        while ((size_t)along.count < item_count(edges) - i)
            dims_append(&along, 1);
        density = bl_div_Tensor(density, reshaped(bl_diff(bl_at(edges, i)), &along));
    }
    return density;
}

/* A bin includes its lower edge, and the last one its upper edge too. */
static bl_value count_between(const batch_call *c, bl_value edges) {
    TRY(edges);
    if (item_count(edges) == 0 || item_count(edges) > BL_MAX_RANK)
        return DECLINE;
    bl_value points = points_of(c, item_count(edges)), places = bl_int(0);
    bl_value weights = has_arg(c, "weight") ? bl_flatten_using_ints(arg(c, "weight"))
                                            : bl_new_ones(points, BL_TUPLE(bl_size(points, 0)));
    dims shape = {0};
    for (size_t i = 0; i < item_count(edges); i++) {
        bl_value x = bl_contiguous(bl_select_int(points, 1, i));
        bl_value edge = bl_contiguous(bl_at(edges, i));
        int64_t bins = bl_numel(edge) - 1;
        bl_value inside = bl_logical_and(bl_ge_Tensor(x, bl_select_int(edge, 0, 0)),
                                         bl_le_Tensor(x, bl_select_int(edge, 0, -1)));
        bl_value above = bl_searchsorted_Tensor(edge, x, bl_bool(false), bl_bool(true));
        bl_value bin = bl_clamp_default(bl_sub_Tensor(above, 1), 0, bins - 1);
        places = i == 0 ? bin : bl_add_Tensor(bin, places, bins);
        weights = bl_where_ScalarOther(inside, weights, 0);
        dims_append(&shape, bins);
    }
    bl_value counts = tally(places, weights, (dims){1, {dims_product(&shape, 0, shape.count)}});
    counts = reshaped(counts, &shape);
    return arg_int(c, "density") ? as_density(counts, edges) : counts;
}

static bl_value histogram(batch_call *c) {
    bl_value edges = edges_of(c, BL_TUPLE(arg(c, "bins")));
    return BL_TUPLE(count_between(c, edges), bl_clone(bl_at(edges, 0)));
}

static bl_value histogramdd_edges(batch_call *c) {
    return edges_of(c, arg(c, "bins"));
}

static bl_value histogramdd(batch_call *c) {
    return count_between(c, histogramdd_edges(c));
}

static const batching_entry table[] = {
    {"bincount", CUSTOM(bincount)},
    {"histc", DEFINED_AS(histc)},
    {"histogram.bin_ct", DEFINED_AS(histogram)},
    {"histogram.bins_tensor", DEFINED_AS(histogram)},
    {"_histogramdd_bin_edges", DEFINED_AS(histogramdd_edges)},
    {"_histogramdd_from_bin_cts", DEFINED_AS(histogramdd)},
    {"_histogramdd_from_bin_tensors", DEFINED_AS(histogramdd)},
};
BATCHING_RULES(table);
