/* What a factor rule is, and what it works with. The search goes back from a gradient through the
 * nodes that make it; an op without a rule ends it, and the gradient is then formed as recorded. */
#ifndef FACTORS_TERMS_H
#define FACTORS_TERMS_H

#include "factors/recipe.h"
#include "ops/registry.h"

typedef struct term_search {
    const graph *g;
    gradient_recipe *found;
    bl_value *operands; /* two for each term, borrowed from the graph */
    int steps, depth;
} term_search;

typedef struct factor_entry {
    const char *op;
    /* Adds the terms of `scale` times one of the node's results. False if that is no sum of terms.
     */
    bool (*collect)(term_search *s, const graph_node *node, double scale);
    size_t result; /* which one */
} factor_entry;

#define FACTOR_RULES(table) REGISTER_RULES(RULES_FACTORS, table)

/* The same for any ref. */
bool collect_terms(term_search *s, bl_value ref, double scale);

/* False when memory has run out. */
bool add_term(term_search *s, term made, bl_value first, bl_value second);

#endif
