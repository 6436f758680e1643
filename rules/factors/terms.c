/* The ops from which a gradient's terms come, and the linear ops that may lie between them and it.
 */
#include "factors/terms.h"

#include <string.h>

static bool calls(const graph_node *node, const char *name) {
    return node && strcmp(node->op->name, name) == 0;
}

/* Where terms come from ------------------------------------------------------------------------ */

static bool add_product(term_search *s, const graph_node *node, double scale) {
    bl_value a = node->args[0], b = node->args[1];
    int64_t stack = bl_rank(a) == 3 ? bl_size(a, 0) : 1;
    term made = {TERM_PRODUCT,
                 .scale = scale,
                 .rows = bl_size(a, -2),
                 .columns = bl_size(b, -1),
                 .positions = stack * bl_size(a, -1),
                 .stack = stack};
    return add_term(s, made, a, b);
}

/* A weight that was broadcast over a stack of matrices gets the sum of their products. */
static bool add_summed_products(term_search *s, const graph_node *sum, double scale) {
    dims summed = dims_of(arg(sum, "dim"));
    const graph_node *product = graph_producer(s->g, sum->args[0]);
    while (calls(product, "view"))
        product = graph_producer(s->g, product->args[0]);
    if (!calls(product, "bmm") || summed.count == 0)
        return false;
    int64_t stack = 1;
    for (int i = 0; i < summed.count; i++) {
        if (summed.at[i] != i)
            return false;
        stack *= bl_size(sum->args[0], i);
    }
    return stack == bl_size(product->args[0], 0) && add_product(s, product, scale);
}

/* Whether all the dims in which `a` varies come before those of `b`, once they are broadcast. */
static bool varies_before(bl_value a, bl_value b) {
    bool a_seen = false;
    for (int64_t dim = -1; dim >= -bl_rank(a) || dim >= -bl_rank(b); dim--) {
        a_seen |= dim >= -bl_rank(a) && bl_size(a, dim) > 1;
        if (a_seen && dim >= -bl_rank(b) && bl_size(b, dim) > 1)
            return false;
    }
    return true;
}

static bool add_outer_product(term_search *s, bl_value a, bl_value b, double scale) {
    term made = {TERM_PRODUCT,           .scale = scale, .rows = bl_numel(a),
                 .columns = bl_numel(b), .positions = 1, .stack = 1};
    return is_floating(a) && dtype_code(a) == dtype_code(b) && add_term(s, made, a, b);
}

/* A setting may be one number that stands for all spatial dims. */
static int64_t setting(const graph_node *node, const char *name, int dim) {
    bl_value values = arg(node, name);
    return bl_as_int(bl_at(values, item_count(values) == 1 ? 0 : (size_t)dim));
}

static bool add_convolution(term_search *s, const graph_node *node, double scale) {
    bl_value weight = arg(node, "weight");
    bool transposed = arg_int(node, "transposed");
    bl_value rows = arg(node, transposed ? "input" : "grad_output");
    int spatial = (int)bl_rank(weight) - 2;
    if (arg_int(node, "groups") != 1 || spatial > MOST_SPATIAL_DIMS)
        return false;
    term made = {TERM_CONVOLUTION, .scale = scale, .rows = bl_size(weight, 0)};
    made.columns = bl_numel(weight) / made.rows;
    made.positions = bl_numel(rows) / made.rows;
    for (int i = 0; i < spatial; i++) {
        made.kernel[i].size = bl_size(weight, i + 2);
        made.kernel[i].stride = setting(node, "stride", i);
        made.kernel[i].padding = setting(node, "padding", i);
        made.kernel[i].dilation = setting(node, "dilation", i);
    }
    return add_term(s, made, rows, arg(node, transposed ? "grad_output" : "input"));
}

static bool add_lookup(term_search *s, const graph_node *node, bl_value indices, bl_value values,
                       double scale) {
    bl_value table = items_of(node->results)[0];
    bool skips = takes(node, "padding_idx");
    if (bl_rank(table) == 0 || !is_tensor(indices) || dtype_size(indices) == 1 /* a mask */)
        return false;
    term made = {TERM_LOOKUP, .scale = scale, .rows = bl_size(table, 0),
                 .positions = bl_numel(indices),
                 .skipped_row = skips ? arg_int(node, "padding_idx") : -1};
    made.columns = bl_numel(table) / made.rows;
    return bl_numel(values) == made.positions * made.columns && add_term(s, made, indices, values);
}

/* What lies between them and the gradient ------------------------------------------------------ */

/* A number that is fixed in the graph. */
static bool read_constant(bl_value value, double *number) {
    if (bl_kind_of(value) == BL_KIND_COMPLEX ||
        (is_tensor(value) && (!meta_of(value).wrapped_number || is_complex(value))))
        return false;
    *number = bl_as_float(value);
    return true;
}

/* How many elements a permute takes from the front of a shape to its back, keeping the order within
 * both parts: 1 if it moves nothing, and 0 if it does anything else. */
static int64_t rotation_of(const graph_node *permute) {
    const bl_value *order = items_of(permute->args[1]);
    int64_t first = -1, last = -1, moved = 1;
    for (size_t i = 0; i < item_count(permute->args[1]); i++) {
        int64_t dim = bl_as_int(order[i]), size = bl_size(permute->args[0], dim);
        if (size == 1)
            continue;
        first = first < 0 ? dim : first;
        if (moved > 1 ? dim < last || dim > first : dim < last && dim > first)
            return 0;
        moved *= dim < first ? size : 1;
        last = dim;
    }
    return moved;
}

static bool permute_terms(term_search *s, const graph_node *permute, size_t first) {
    int64_t rotation = rotation_of(permute);
    for (size_t i = first; rotation != 1 && i < s->found->term_count; i++) {
        term *t = &s->found->terms[i];
        if (t->kind == TERM_LOOKUP || t->rows != rotation)
            return false;
        t->rows = t->columns;
        t->columns = rotation;
        t->flipped = !t->flipped;
    }
    return true;
}

/* The rules ------------------------------------------------------------------------------------ */

static bool zeros(term_search *s, const graph_node *node, double scale) {
    (void)s, (void)scale;
    double filler;
    return read_constant(arg(node, "fill_value"), &filler) && filler == 0;
}

static bool single_product(term_search *s, const graph_node *node, double scale) {
    return bl_size(node->args[0], 0) == 1 && add_product(s, node, scale);
}

static bool embedding(term_search *s, const graph_node *node, double scale) {
    return !arg_int(node, "scale_grad_by_freq") &&
           add_lookup(s, node, arg(node, "indices"), arg(node, "grad_output"), scale);
}

static bool multiple(term_search *s, const graph_node *node, double scale) {
    bl_value a = node->args[0], b = node->args[1];
    double factor;
    if (read_constant(b, &factor))
        return collect_terms(s, a, scale * factor);
    if (!is_tensor(b))
        return false;
    return varies_before(a, b) ? add_outer_product(s, a, b, scale)
                               : varies_before(b, a) && add_outer_product(s, b, a, scale);
}

static bool quotient(term_search *s, const graph_node *node, double scale) {
    double divisor;
    return read_constant(node->args[1], &divisor) &&
           collect_terms(s, node->args[0], scale / divisor);
}

static bool is_whole(const graph_node *node, bl_value operand) {
    return bl_numel(operand) == bl_numel(items_of(node->results)[0]);
}

/* The first argument's elements, in their order. */
static bool unchanged(term_search *s, const graph_node *node, double scale) {
    return is_whole(node, node->args[0]) && collect_terms(s, node->args[0], scale);
}

static bool negation(term_search *s, const graph_node *node, double scale) {
    return unchanged(s, node, -scale);
}

static bool conversion(term_search *s, const graph_node *node, double scale) {
    return bl_same(bl_device_of(node->args[0]), bl_device_of(items_of(node->results)[0])) &&
           unchanged(s, node, scale);
}

static bool permutation(term_search *s, const graph_node *node, double scale) {
    size_t first = s->found->term_count;
    return unchanged(s, node, scale) && permute_terms(s, node, first);
}

static bool summation(term_search *s, const graph_node *node, double scale) {
    return is_whole(node, node->args[0]) ? unchanged(s, node, scale)
                                         : add_summed_products(s, node, scale);
}

static bool with_addend(term_search *s, const graph_node *node, double scale, double sign) {
    double alpha;
    return read_constant(arg(node, "alpha"), &alpha) && is_whole(node, node->args[1]) &&
           collect_terms(s, node->args[1], sign * scale * alpha) && unchanged(s, node, scale);
}

static bool addition(term_search *s, const graph_node *node, double scale) {
    return with_addend(s, node, scale, 1);
}

static bool subtraction(term_search *s, const graph_node *node, double scale) {
    return with_addend(s, node, scale, -1);
}

static bool index_add(term_search *s, const graph_node *node, double scale) {
    double alpha;
    return read_constant(arg(node, "alpha"), &alpha) && arg_int(node, "dim") == 0 &&
           add_lookup(s, node, arg(node, "index"), arg(node, "source"), scale * alpha) &&
           unchanged(s, node, scale);
}

static bool index_put(term_search *s, const graph_node *node, double scale) {
    bl_value indices = arg(node, "indices");
    return arg_int(node, "accumulate") && item_count(indices) == 1 &&
           add_lookup(s, node, items_of(indices)[0], arg(node, "values"), scale) &&
           unchanged(s, node, scale);
}

/* clang-format off */
static const factor_entry table[] = {
    {"full",                     zeros},
    {"mm",                       add_product},
    {"bmm",                      single_product},
    {"convolution_backward",     add_convolution, .result = 1},
    {"embedding_dense_backward", embedding},
    {"index_add",                index_add},
    {"index_put",                index_put},
    {"_index_put_impl",          index_put},
    {"mul.Tensor",               multiple},
    {"mul.Scalar",               multiple},
    {"div.Tensor",               quotient},
    {"div.Scalar",               quotient},
    {"add.Tensor",               addition},
    {"sub.Tensor",               subtraction},
    {"neg",                      negation},
    {"sum.dim_IntList",          summation},
    {"permute",                  permutation},
    {"view",                     unchanged},
    {"clone",                    unchanged},
    {"_to_copy",                 conversion},
};
/* clang-format on */
FACTOR_RULES(table);
