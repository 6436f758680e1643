/* Matrix products, and attention over short sequences. */
#include "compile/lower.h"

#include <batchlift/ops.h>
#include <math.h>

/* The BLAS blocks its operands for more levels of cache, which pays when all sides are this long.
 */
enum { LARGE_SIDE = 768 };

/* Attention keeps all its scores while they are at most this many times as many as its queries'
 * elements. Past that, libtorch's tiled kernel saves more than it costs. */
enum { SCORES_PER_ELEMENT = 4 };

/* Maps have no float64, so nothing may be added, and no side may be 1 or repeat its elements. */
static bool is_float64_product(const lowering *l, const strided *a, const strided *b) {
    return dtype_code(result_ref(l, 0)) == dtype_code(BL_FLOAT64) &&
           l->node->op->param_count == 2 && a->sizes[a->rank - 1] > 1 && a->strides[a->rank - 2] &&
           a->strides[a->rank - 1] && b->strides[b->rank - 2] && b->strides[b->rank - 1];
}

static bool suits_kernel(const lowering *l, const strided *a, const strided *b) {
    int64_t rows = a->sizes[a->rank - 2], depth = a->sizes[a->rank - 1];
    int64_t columns = b->sizes[b->rank - 1];
    if (rows == 1 || columns == 1)
        return takes_floats(l) &&
               sums_accurately(l->plan, rows == 1 ? b : a, 1U << (a->rank - (rows == 1 ? 2 : 1)));
    return (takes_floats(l) || is_float64_product(l, a, b)) && !(l->plan->uses_blas && depth > 1) &&
           (rows < LARGE_SIDE || depth < LARGE_SIDE || columns < LARGE_SIDE);
}

/* A long product with a small result has too few tiles for the threads, and reads its operands from
 * memory once for each. So its terms are cut into slices that fit the cache, and those are added.
 */
static strided add_sliced_product(const lowering *l, strided a, strided b) {
    enum { SMALL_RESULT = 64 * 64, SHORTEST_SLICE = 2048, MOST_SLICES = 64 };
    int64_t rows = a.sizes[0], columns = b.sizes[1], slices = 1, length = a.sizes[1];
    bool suits =
        a.rank == 2 && takes_floats(l) && rows > 1 && columns > 1 && rows * columns <= SMALL_RESULT;
    while (suits && length % 2 == 0 && length / 2 >= SHORTEST_SLICE && slices < MOST_SLICES)
        slices *= 2, length /= 2;
    if (slices == 1)
        return add_matrix_product(l->plan, a, b);
    a = view_transposed(view_shaped(l->plan, a, 3, (int64_t[]){rows, slices, length}), 0, 1);
    b = view_shaped(l->plan, b, 3, (int64_t[]){slices, length, columns});
    return add_reduction(l->plan, OP_ADD, add_matrix_product(l->plan, a, b), 1);
}

/* The last two tensors are the factors. A third before them is added, unless its factor is 0. */
static bool lower_product(lowering *l) {
    bool adds = l->node->op->param_count > 2;
    strided a = tensor_argument(l, adds), b = tensor_argument(l, adds + 1);
    a = a.rank == 1 ? view_unsqueezed(a, 0) : a;
    b = b.rank == 1 ? view_unsqueezed(b, 1) : b;
    if (!suits_kernel(l, &a, &b))
        return false;
    strided shape = strided_shape(result_ref(l, 0));
    strided result = view_shaped(l->plan, add_sliced_product(l, a, b), shape.rank, shape.sizes);
    if (!adds)
        return set_result(l, 0, result);
    double beta = bl_as_float(arg(l->node, "beta"));
    double alpha = bl_as_float(arg(l->node, "alpha"));
    return alpha != 0 && set_result(l, 0,
                                    FORMULA(l->plan, beta == 0 ? "c * a" : "c * a + d * b", result,
                                            tensor_argument(l, 0), number(alpha), number(beta)));
}

/* Of [B, H, T, D] tensors. */
typedef struct attention {
    strided queries, keys, values, scale;
} attention;

enum { TOKENS = 2, FEATURES = 3, LAST = 1 << FEATURES };

static strided flipped(strided x) {
    return view_transposed(x, TOKENS, FEATURES);
}

static bool read_attention(const lowering *l, attention *a) {
    bl_value scale = arg(l->node, "scale");
    a->queries = tensor_for(l, arg(l->node, "query"));
    a->keys = tensor_for(l, arg(l->node, "key"));
    a->values = tensor_for(l, arg(l->node, "value"));
    int64_t features = a->queries.sizes[FEATURES];
    a->scale = number(is_none(scale) ? 1 / sqrt((double)features) : bl_as_float(scale));
    return takes_floats(l) && is_none(arg(l->node, "attn_mask")) &&
           a->queries.sizes[0] == a->keys.sizes[0] && a->queries.sizes[1] == a->keys.sizes[1] &&
           a->keys.sizes[TOKENS] <= SCORES_PER_ELEMENT * features;
}

/* [B, H, keys, queries], so that sums over keys add whole vectors. */
static strided scores_of(lowering *l, const attention *a) {
    plan *p = l->plan;
    strided scores = add_matrix_product(p, a->keys, flipped(a->queries));
    if (!arg_int(l->node, "is_causal"))
        return FORMULA(p, "a * b", scores, a->scale);
    strided hidden = add_tensor(p, dtype_code(BL_FLOAT32), 2, scores.sizes + TOKENS);
    bl_value ones = bl_ones(BL_TUPLE(hidden.sizes[0], hidden.sizes[1]), BL_FLOAT32, BL_NONE, "cpu");
    hidden = held_tensor(p, bl_tril(ones, -1));
    return FORMULA(p, "where(c, d, a * b)", scores, a->scale, hidden, number(-INFINITY));
}

static bool lower_attention(lowering *l) {
    plan *p = l->plan;
    attention a;
    if (!read_attention(l, &a))
        return false;
    strided scores = scores_of(l, &a);
    /* A query whose scores are all -inf gets zeros. */
    strided top = add_reduction(p, OP_MAX, scores, 1U << TOKENS);
    top = FORMULA(p, "where(a == b, 0, a)", top, number(-INFINITY));
    strided weights = FORMULA(p, "exp(a - b)", scores, top);
    strided total =
        FORMULA(p, "where(a == 0, 1, a)", add_reduction(p, OP_ADD, weights, 1U << TOKENS));
    set_result(l, 1, FORMULA(p, "a + log(b)", top, total));
    return set_result(l, 0,
                      FORMULA(p, "a * b", add_matrix_product(p, flipped(weights), a.values),
                              flipped(FORMULA(p, "1 / a", total))));
}

static bool lower_attention_backward(lowering *l) {
    plan *p = l->plan;
    attention a;
    if (!read_attention(l, &a))
        return false;
    strided given = tensor_argument(l, 0), out = tensor_for(l, arg(l->node, "out"));
    strided log_total = view_unsqueezed(tensor_for(l, arg(l->node, "logsumexp")), TOKENS);
    strided weights = FORMULA(p, "exp(a - b)", scores_of(l, &a), log_total);
    strided mean = flipped(add_reduction(p, OP_ADD, FORMULA(p, "a * b", given, out), LAST));
    strided by_score = FORMULA(p, "a * (b - c) * d", weights,
                               add_matrix_product(p, a.values, flipped(given)), mean, a.scale);
    set_result(l, 0, add_matrix_product(p, flipped(by_score), a.keys));
    set_result(l, 1, add_matrix_product(p, by_score, a.queries));
    return set_result(l, 2, add_matrix_product(p, weights, given));
}

/* clang-format off */
static const lowering_entry table[] = {
    {"dot",     {lower_product}},
    {"mv",      {lower_product}},
    {"mm",      {lower_product}},
    {"bmm",     {lower_product}},
    {"addmv",   {lower_product}},
    {"addmm",   {lower_product}},
    {"baddbmm", {lower_product}},
    {"_scaled_dot_product_flash_attention_for_cpu",          {lower_attention}},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", {lower_attention_backward}},
};
/* clang-format on */
LOWERING_RULES(table);
