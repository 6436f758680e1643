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

bool collect_terms(term_search *s, bl_value ref, double scale) {
    const graph_value *value = graph_value_of(s->g, ref);
    const factor_entry *entry =
        value && value->node ? registry_find(RULES_FACTORS, value->node->op) : NULL;
    if (!entry || entry->result != value->index || !is_floating(ref) || ++s->steps > MOST_STEPS ||
        s->depth == MOST_DEPTH)
        return false;
    s->depth++;
    bool whole = entry->collect(s, value->node, scale);
    s->depth--;
    return whole;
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
    term_search s = {g, found};
    bool whole = bl_numel(gradient) == 0 || collect_terms(&s, gradient, 1);
    found->method = whole ? cheapest_method(found) : AS_RECORDED;
    bl_value output =
        found->method == AS_RECORDED ? gradient : bl_tuple(2 * found->term_count, s.operands);
    memory_free(s.operands);
    return output;
}
