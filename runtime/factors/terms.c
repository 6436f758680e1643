/* Finds the terms of a gradient in a graph, and decides whether they are worth using. */
#include "factors/terms.h"

/* A gradient that takes a longer search than this is left as it was recorded. */
enum { MOST_STEPS = 1 << 15, MOST_DEPTH = 2048 };

bool add_term(term_search *s, term made, bl_value first, bl_value second) {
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

static bool follow(term_search *s, const graph_value *value, double scale) {
    const factor_entry *entry =
        value && value->node ? registry_find(RULES_FACTORS, value->node->op) : NULL;
    if (!entry || entry->result != value->index || !is_floating(value->ref) ||
        ++s->steps > MOST_STEPS || s->depth == MOST_DEPTH)
        return false;
    s->depth++;
    bool whole = entry->collect(s, value->node, scale);
    s->depth--;
    return whole;
}

bool collect_terms(term_search *s, bl_value ref, double scale) {
    const graph_value *value = graph_value_of(s->g, ref);
    bool whole = follow(s, value, scale);
    if (!whole && !s->found->obstacle && value && value->node)
        s->found->obstacle = value->node->op->name;
    return whole;
}

/* Choosing ------------------------------------------------------------------------------------- */

factor_sizes sizes_of_terms(const gradient_recipe *found) {
    factor_sizes sizes = {0};
    for (size_t i = 0; i < found->term_count; i++) {
        const term *t = &found->terms[i];
        if (t->rows != found->terms[0].rows)
            return (factor_sizes){0};
        sizes.rows = (double)t->rows, sizes.columns = (double)t->columns;
        *(t->kind == TERM_LOOKUP ? &sizes.lookups : &sizes.positions) += (double)t->positions;
    }
    return sizes;
}

static gradient_method cheapest_method(const gradient_recipe *found, const factor_costs *costs) {
    if (found->term_count == 0)
        return FACTORED;
    factor_sizes sizes = sizes_of_terms(found);
    if (sizes.rows == 0)
        return AS_RECORDED;
    if (keeps_factors(costs, sizes))
        return FACTORED;
    return found->term_count > 1 && sizes.lookups == 0 && found->terms[0].kind == TERM_PRODUCT
               ? MULTIPLIED
               : AS_RECORDED;
}

bl_value find_terms(const graph *g, bl_value gradient, const factor_costs *costs,
                    gradient_recipe *found) {
    term_search s = {g, found};
    bool whole = bl_numel(gradient) == 0 || collect_terms(&s, gradient, 1);
    found->term_count = whole ? found->term_count : 0;
    found->method = whole ? cheapest_method(found, costs) : AS_RECORDED;
    bl_value output =
        found->method == AS_RECORDED ? gradient : bl_tuple(2 * found->term_count, s.operands);
    memory_free(s.operands);
    return output;
}
