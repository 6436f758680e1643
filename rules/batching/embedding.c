/* Embeddings. Mapped tables are stacked into one of B*V rows, after a check that each index stays
 * within its own V. */
#include "indices.h"

#include "aten/abilities.h"

/* The rows of the stacked table that `indices` stand for, with the batch in front. */
static bl_value stacked_rows(const batch_call *c, int64_t rows) {
    bl_value indices = batched(c, "indices");
    bl_value stacked =
        bl_add(indices, example_starts(c, rows, example_rank(c, "indices"), indices));
    if (leaves_check_to_kernel(indices))
        return bl_masked_fill(stacked, bl_ne(indices, bl_clamp(indices, 0, rows - 1)),
                              c->size * rows);
    TRY(require_in_range(arg(c, "indices"), rows, "an embedding index"));
    return stacked;
}

/* The same for ops that skip the padding row: all examples use that of the first. */
static bl_value stacked_rows_with_padding(const batch_call *c, int64_t rows) {
    int64_t padding = arg_int(c, "padding_idx");
    if (padding >= rows)
        return fail("padding_idx %lld is outside the table's %lld rows", (long long)padding,
                    (long long)rows);
    bl_value stacked = stacked_rows(c, rows);
    return padding < 0 ? stacked
                       : bl_masked_fill(stacked, bl_eq(arg(c, "indices"), padding), padding);
}

/* For each of the flattened [B, ...] indices, a position in its own example that has the same
 * index. Looking the rows up again by these makes libtorch count frequencies per example. */
static bl_value representatives(const batch_call *c, bl_value indices, int64_t rows) {
    indices = bl_reshape(indices, BL_TUPLE(c->size, bl_numel(indices) / c->size));
    indices = cast(indices, BL_INT64);
    bl_value positions = bl_view_as(multiples(bl_numel(indices), 1, indices), indices);
    bl_value chosen =
        bl_scatter_src(bl_new_zeros(indices, BL_TUPLE(c->size, rows)), 1, indices, positions);
    return bl_flatten(bl_gather(chosen, 1, indices));
}

static bl_value embedding(batch_call *c) {
    bl_value weight = arg(c, "weight"), indices = arg(c, "indices");
    bl_value by_frequency = arg(c, "scale_grad_by_freq");
    int64_t rows = bl_size(example(c, "weight"), 0), padding = arg_int(c, "padding_idx");
    if (is_mapped(c, "weight")) {
        bl_value result =
            bl_embedding(bl_flatten(weight, 0, 1), stacked_rows(c, rows), -1, by_frequency);
        if (padding < 0)
            return result;
        return bl_where(bl_unsqueeze(bl_eq(indices, padding), -1), bl_detach(result), result);
    }
    if (!bl_as_int(by_frequency))
        return forward(c);
    bl_value found =
        bl_embedding(weight, bl_flatten(indices), padding, bl_bool(false), arg(c, "sparse"));
    return fit(c, bl_embedding(found, representatives(c, indices, rows), -1, by_frequency));
}

static bl_value embedding_dense_backward(batch_call *c) {
    int64_t rows = arg_int(c, "num_weights");
    if (arg_int(c, "padding_idx") >= rows)
        set_arg(c, "padding_idx", bl_int(-1));
    set_arg(c, "indices", stacked_rows_with_padding(c, rows));
    set_arg(c, "grad_output", batched(c, "grad_output"));
    set_arg(c, "num_weights", bl_int(c->size * rows));
    return fit(c, forward(c));
}

static bl_value embedding_renorm(batch_call *c) {
    bl_value self = arg(c, "self"), indices = BL_TUPLE(bl_flatten(arg(c, "indices")));
    bl_value rows = bl_index(self, indices), limit = arg(c, "max_norm");
    bl_value norms = bl_linalg_vector_norm(rows, arg(c, "norm_type"), BL_TUPLE(1), bl_bool(true));
    bl_value shrunk = bl_div(bl_mul(rows, limit), bl_add(norms, 1e-7));
    return bl_index_put(self, indices, bl_where(bl_gt(norms, limit), shrunk, rows));
}

/* Bags ----------------------------------------------------------------------------------------- */

enum { BAG_SUM, BAG_MEAN, BAG_MAX };

/* Where each bag starts among the flattened indices of all examples. */
static bl_value stacked_offsets(const batch_call *c) {
    bl_value offsets = batched(c, "offsets");
    int64_t count = bl_numel(example(c, "indices"));
    bl_value bounds = bl_constant_pad_nd(offsets, BL_TUPLE(0, 1), count);
    TRY(require_all(bl_eq(bl_select(offsets, 1, 0), 0), "the first offset must be 0"));
    TRY(require_all(bl_ge(bl_diff(bounds), 0),
                    "offsets must ascend, and not pass the number of indices"));
    if (arg_int(c, "include_last_offset")) {
        TRY(require_all(bl_eq(bl_select(offsets, 1, -1), count),
                        "with include_last_offset, the last offset must be the number of indices"));
        offsets = bl_slice(offsets, 1, 0, -1);
    }
    return bl_flatten(bl_add(offsets, example_starts(c, count, 1, offsets)));
}

/* One of the results that only the backward ops read, in the shape that one example gives it. */
static bl_value bag_record(const batch_call *c, size_t index, bl_value stacked) {
    dims sizes = dims_of(with_batch(c, expected_shape(c, index)));
    bool filled = bl_numel(stacked) == dims_product(&sizes, 0, sizes.count);
    return filled ? stacked : bl_new_zeros(stacked, dims_value(&sizes));
}

/* Sets weight, indices and padding_idx for one call on the bags of all examples. */
static void stack_lookup(batch_call *c, int64_t rows) {
    bl_value weight = arg(c, "weight"), indices = batched(c, "indices");
    int64_t padding = arg_int(c, "padding_idx");
    if (is_mapped(c, "weight")) {
        indices = stacked_rows_with_padding(c, rows);
        weight = bl_flatten(weight, 0, 1);
        set_arg(c, "sparse", bl_bool(false));
    } else if (arg_int(c, "scale_grad_by_freq") && arg_int(c, "mode") != BAG_MAX) {
        bl_value flat = bl_flatten(indices);
        weight = bl_constant_pad_nd(bl_embedding(weight, flat), BL_TUPLE(0, 0, 0, 1));
        indices =
            bl_masked_fill(representatives(c, indices, rows), bl_eq(flat, padding), bl_numel(flat));
        set_arg(c, "padding_idx", bl_int(bl_numel(flat)));
    }
    set_arg(c, "weight", weight);
    set_arg(c, "indices", cast(bl_flatten(indices), BL_INT64));
}

/* Always by _embedding_bag: an enclosing grad needs its derivative, which the forward-only op
 * lacks. */
static bl_value embedding_bag(batch_call *c) {
    int64_t rows = bl_size(example(c, "weight"), 0);
    if (example_rank(c, "indices") != 1 || bl_as_int(bl_at(expected_shape(c, 0), 0)) == 0)
        return DECLINE;
    bool stacked = is_mapped(c, "weight");
    bl_value bags = segments_of(batched(c, "offsets"), bl_numel(example(c, "indices")));
    bl_value offsets = stacked_offsets(c);
    TRY(offsets);
    stack_lookup(c, rows);
    set_arg(c, "offsets", offsets);
    set_arg(c, "include_last_offset", bl_bool(false));
    if (has_arg(c, "per_sample_weights"))
        set_arg(c, "per_sample_weights", bl_flatten(batched(c, "per_sample_weights")));
    bl_value results = forward_to(c, "_embedding_bag");
    TRY(results);
    bl_value largest = bl_at(results, 3);
    if (stacked && arg_int(c, "mode") == BAG_MAX)
        largest = bl_remainder(largest, rows);
    return fit(c, BL_TUPLE(bl_at(results, 0), bag_record(c, 1, bags),
                           bag_record(c, 2, bl_at(results, 2)), bag_record(c, 3, largest)));
}

/* The forward op leaves offset2bag empty where it has no use for it. */
static bl_value given_bags(const batch_call *c) {
    bl_value bags = arg(c, "offset2bag");
    int64_t count = bl_numel(arg(c, "indices"));
    return bl_numel(bags) == count || !takes(c, "offsets") ? bags
                                                           : segments_of(arg(c, "offsets"), count);
}

static bl_value embedding_bag_backward(batch_call *c) {
    if (takes(c, "sparse") && arg_int(c, "sparse"))
        return fail("a sparse gradient cannot be batched; use sparse=False");
    if (arg_int(c, "scale_grad_by_freq") && !shim_is_able(SHIM_BAG_FREQUENCIES))
        return fail("this libtorch's kernel gives wrong results with scale_grad_by_freq; "
                    "differentiate embedding_bag with grad or vjp, or use a newer libtorch");
    bl_value grad = arg(c, "grad"), sizes = bl_unsqueeze(arg(c, "bag_size"), 1);
    if (arg_int(c, "mode") == BAG_MAX) {
        bl_value table = bl_new_zeros(grad, expected_shape(c, 0));
        grad = bl_masked_fill(grad, bl_eq(bl_slice(sizes, 0, 0, bl_size(grad, 0)), 0), 0);
        return bl_scatter_add(table, 0, cast(arg(c, "maximum_indices"), BL_INT64), grad);
    }
    bl_value bags = given_bags(c), rows = bl_index_select(grad, 0, bags);
    if (arg_int(c, "mode") == BAG_MEAN)
        rows = bl_div(rows, bl_clamp_min(bl_index_select(sizes, 0, bags), 1));
    if (has_arg(c, "per_sample_weights"))
        rows = bl_mul(rows, bl_unsqueeze(arg(c, "per_sample_weights"), 1));
    return bl_embedding_dense_backward(rows, arg(c, "indices"), arg(c, "num_weights"),
                                       arg(c, "padding_idx"), arg(c, "scale_grad_by_freq"));
}

static bl_value per_sample_weights_backward(batch_call *c) {
    bl_value indices = arg(c, "indices"), grads = bl_index_select(arg(c, "grad"), 0, given_bags(c));
    bl_value products = bl_mul(grads, bl_index_select(arg(c, "weight"), 0, indices));
    return bl_masked_fill(bl_sum(products, BL_TUPLE(1)), bl_eq(indices, arg(c, "padding_idx")), 0);
}

static const batching_entry table[] = {
    {"embedding", CUSTOM(embedding)},
    {"embedding_dense_backward", CUSTOM(embedding_dense_backward)},
    {"embedding_renorm", DEFINED_AS(embedding_renorm)},
    {"_embedding_bag", CUSTOM(embedding_bag)},
    {"_embedding_bag_forward_only", CUSTOM(embedding_bag)},
    {"_embedding_bag_backward", DEFINED_AS(embedding_bag_backward)},
    {"_embedding_bag_dense_backward", DEFINED_AS(embedding_bag_backward)},
    {"_embedding_bag_per_sample_weights_backward", DEFINED_AS(per_sample_weights_backward)},
};
BATCHING_RULES(table);
