/* Finds the terms of a gradient in a graph, and decides whether they are worth using. */
#include "factors/recipe.h"
#include "graph/edit.h"

#include <string.h>

/* A gradient that takes a longer search than this is left as it was recorded. */
enum { MOST_STEPS = 1 << 15, MOST_DEPTH = 2048 };

typedef struct search {
    const graph *g;
    gradient_recipe *found;
    bl_value *operands; /* two for each term, borrowed from the graph */
    int steps;
} search;

static bool calls(const graph_node *node, const char *name) {
    return node && strcmp(node->op->name, name) == 0;
}

static bool add_term(search *s, term made, bl_value first, bl_value second) {
    size_t count = s->found->term_count;
    if (made.positions == 0)
        return true;
    if (!grow_array(&s->found->terms, count, sizeof made) ||
        !grow_array(&s->operands, count, 2 * sizeof first))
        return false;
    s->found->terms[s->found->term_count++] = made;
    s->operands[2 * count] = first;
    s->operands[2 * count + 1] = second;
    return true;
}

/* Where terms come from ------------------------------------------------------------------------ */

static bool add_product(search *s, const graph_node *node, double scale) {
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
static bool add_summed_products(search *s, const graph_node *sum, double scale) {
    dims summed = dims_of(node_argument(sum, "dim"));
    const graph_node *product = graph_producer(s->g, sum->args[0], NULL);
    while (calls(product, "view"))
        product = graph_producer(s->g, product->args[0], NULL);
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

static bool add_outer_product(search *s, bl_value a, bl_value b, double scale) {
    term made = {TERM_PRODUCT,           .scale = scale, .rows = bl_numel(a),
                 .columns = bl_numel(b), .positions = 1, .stack = 1};
    return is_floating(a) && dtype_code(a) == dtype_code(b) && add_term(s, made, a, b);
}

/* A setting may be one number that stands for all spatial dims. */
static int64_t setting(const graph_node *node, const char *name, int dim) {
    bl_value values = node_argument(node, name);
    return bl_as_int(bl_at(values, item_count(values) == 1 ? 0 : (size_t)dim));
}

static bool add_convolution(search *s, const graph_node *node, double scale) {
    bl_value weight = node_argument(node, "weight");
    bool transposed = bl_as_int(node_argument(node, "transposed"));
    bl_value rows = node_argument(node, transposed ? "input" : "grad_output");
    int spatial = (int)bl_rank(weight) - 2;
    if (bl_as_int(node_argument(node, "groups")) != 1 || spatial > MOST_SPATIAL_DIMS)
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
    return add_term(s, made, rows, node_argument(node, transposed ? "grad_output" : "input"));
}

static bool add_lookup(search *s, const graph_node *node, bl_value indices, bl_value values,
                       double scale) {
    bl_value table = items_of(node->results)[0];
    bool skips = node_takes(node, "padding_idx");
    if (bl_rank(table) == 0 || !is_tensor(indices) || dtype_size(indices) == 1 /* a mask */)
        return false;
    term made = {TERM_LOOKUP, .scale = scale, .rows = bl_size(table, 0),
                 .positions = bl_numel(indices),
                 .skipped_row = skips ? bl_as_int(node_argument(node, "padding_idx")) : -1};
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

static bool permute_terms(search *s, const graph_node *permute, size_t first) {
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

static bool collect(search *s, bl_value ref, double scale, int depth);

static bool collect_multiple(search *s, const graph_node *node, double scale, int depth) {
    bl_value a = node->args[0], b = node->args[1];
    bool divides = strcmp(node->op->stem, "div") == 0;
    double factor;
    if (read_constant(b, &factor))
        return collect(s, a, divides ? scale / factor : scale * factor, depth);
    if (divides || !is_tensor(b))
        return false;
    return varies_before(a, b) ? add_outer_product(s, a, b, scale)
                               : varies_before(b, a) && add_outer_product(s, b, a, scale);
}

/* The ops that add something to their first argument. */
static bool collect_addend(search *s, const graph_node *node, double scale, int depth) {
    double alpha = 1;
    if (node_takes(node, "alpha") && !read_constant(node_argument(node, "alpha"), &alpha))
        return false;
    if (calls(node, "index_add"))
        return bl_as_int(node->args[1]) == 0 &&
               add_lookup(s, node, node->args[2], node->args[3], scale * alpha);
    if (calls(node, "index_put") || calls(node, "_index_put_impl"))
        return bl_as_int(node_argument(node, "accumulate")) && item_count(node->args[1]) == 1 &&
               add_lookup(s, node, items_of(node->args[1])[0], node->args[2], scale);
    return (calls(node, "add.Tensor") || calls(node, "sub.Tensor")) &&
           bl_numel(node->args[1]) == bl_numel(items_of(node->results)[0]) &&
           collect(s, node->args[1], calls(node, "sub.Tensor") ? -scale * alpha : scale * alpha,
                   depth);
}

/* Adds the terms of `scale` times `ref`. False if that is no sum of terms. */
static bool collect(search *s, bl_value ref, double scale, int depth) {
    const graph_node *node = graph_producer(s->g, ref, NULL);
    if (!node || !is_floating(ref) || ++s->steps > MOST_STEPS || ++depth > MOST_DEPTH)
        return false;
    size_t first = s->found->term_count;
    double filler;
    if (calls(node, "full"))
        return read_constant(node->args[1], &filler) && filler == 0;
    if (calls(node, "mm") || (calls(node, "bmm") && bl_size(ref, 0) == 1))
        return add_product(s, node, scale);
    if (calls(node, "convolution_backward"))
        return graph_value_of(s->g, ref)->index == 1 && add_convolution(s, node, scale);
    if (calls(node, "embedding_dense_backward"))
        return !bl_as_int(node_argument(node, "scale_grad_by_freq")) &&
               add_lookup(s, node, node->args[1], node->args[0], scale);
    if (calls(node, "mul.Tensor") || calls(node, "mul.Scalar") || calls(node, "div.Tensor") ||
        calls(node, "div.Scalar"))
        return collect_multiple(s, node, scale, depth);
    if (node->op->param_count == 0 || !is_tensor(node->args[0]))
        return false;
    bl_value source = node->args[0];
    if (bl_numel(source) != bl_numel(ref))
        return calls(node, "sum.dim_IntList") && add_summed_products(s, node, scale);
    if (calls(node, "permute"))
        return collect(s, source, scale, depth) && permute_terms(s, node, first);
    if (calls(node, "neg"))
        return collect(s, source, -scale, depth);
    if (calls(node, "view") || calls(node, "clone") || calls(node, "sum.dim_IntList"))
        return collect(s, source, scale, depth);
    if (calls(node, "_to_copy"))
        return bl_same(bl_device_of(source), bl_device_of(ref)) && collect(s, source, scale, depth);
    return collect_addend(s, node, scale, depth) && collect(s, source, scale, depth);
}

/* Choosing ------------------------------------------------------------------------------------- */

/* Costs are counted in multiply-adds within a matrix product. One in double precision, in a small
 * product, costs GRAM_COST; an element that is written and read back twice costs ELEMENT_COST. */
enum { GRAM_COST = 3, ELEMENT_COST = 48 };

static gradient_method cheapest_method(const gradient_recipe *found) {
    if (found->term_count == 0)
        return FACTORED;
    const term *first = found->terms;
    double positions = 0, lookups = 0;
    for (const term *t = first; t < first + found->term_count; t++) {
        if (t->rows != first->rows)
            return AS_RECORDED;
        *(t->kind == TERM_LOOKUP ? &lookups : &positions) += (double)t->positions;
    }
    double rows = (double)first->rows, columns = (double)first->columns;
    /* Either way there is one product over all positions, for each example or for the batch. */
    double formed = ELEMENT_COST * rows * columns;
    double factored = positions * (rows + columns) * (ELEMENT_COST + GRAM_COST * positions) +
                      lookups * columns * (2 * ELEMENT_COST + GRAM_COST * positions);
    if (factored < formed)
        return FACTORED;
    return found->term_count > 1 && lookups == 0 && first->kind == TERM_PRODUCT ? MULTIPLIED
                                                                                : AS_RECORDED;
}

bl_value find_terms(const graph *g, bl_value gradient, gradient_recipe *found) {
    search s = {g, found};
    bool whole = bl_numel(gradient) == 0 || collect(&s, gradient, 1, 0);
    found->method = whole ? cheapest_method(found) : AS_RECORDED;
    bl_value output =
        found->method == AS_RECORDED ? gradient : bl_tuple(2 * found->term_count, s.operands);
    memory_free(s.operands);
    return output;
}
