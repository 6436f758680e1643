/* Distances between rows. */
#include "kinds.h"

/* The leading dims of the two sets of points broadcast. The backward kernel wants dense inputs. */
static bl_value cdist(batch_call *c) {
    int64_t rank = example_rank(c, "x1");
    if (example_rank(c, "x2") > rank)
        rank = example_rank(c, "x2");
    for (int i = 0; i < c->op->param_count; i++)
        if (is_tensor(c->args[i]))
            c->args[i] = bl_contiguous(pad_rank(batched(c, c->op->params[i].name), rank));
    return fit(c, forward(c));
}

/* Where pdist's pairs lie in a flattened [N, N] matrix. */
static bl_value pair_positions(bl_value points) {
    int64_t n = bl_size(points, 1);
    bl_value pairs = bl_triu_indices(n, n, 1, BL_INT64, BL_NONE, bl_device_of(points));
    return bl_add_Tensor(bl_select_int(pairs, 0, 1), bl_select_int(pairs, 0, 0), n);
}

static bl_value pdist(batch_call *c) {
    if (example_rank(c, "self") != 2)
        return DECLINE;
    const int never_by_matmul = 2; /* which loses precision between close points */
    bl_value x = bl_contiguous(arg(c, "self"));
    bl_value all = bl__cdist_forward(x, x, arg(c, "p"), never_by_matmul);
    return bl_index_select(bl_flatten_using_ints(all, 1), 1, pair_positions(x));
}

/* [B, pairs] -> symmetric [B, N, N] with a zero diagonal. */
static bl_value square_form(bl_value pairs, bl_value positions, int64_t n) {
    int64_t size = bl_size(pairs, 0);
    bl_value upper = bl_index_copy(bl_new_zeros(pairs, BL_TUPLE(size, n * n)), 1, positions, pairs);
    upper = bl_reshape(upper, BL_TUPLE(size, n, n));
    return bl_contiguous(bl_add_Tensor(upper, bl_transpose_int(upper, 1, 2)));
}

static bl_value pdist_backward(batch_call *c) {
    bl_value x = bl_contiguous(batched(c, "self")), positions = pair_positions(x);
    int64_t n = bl_size(x, 1);
    bl_value grad = batched(c, takes(c, "grad") ? "grad" : "grad_output");
    return bl__cdist_backward(square_form(grad, positions, n), x, x, arg(c, "p"),
                              square_form(batched(c, "pdist"), positions, n));
}

static const batching_entry table[] = {
    {"dist", DECOMPOSED},
    {"_euclidean_dist", DECOMPOSED},
    {"_cdist_forward", CUSTOM(cdist)},
    {"_cdist_backward", CUSTOM(cdist)},
    {"_pdist_forward", CUSTOM(pdist)},
    {"_pdist_backward", CUSTOM(pdist_backward)},
};
BATCHING_RULES(table);
