/* Guards go first, so that a graph that does not hold is found out early, and before it has drawn.
 */
#include "graph/edit.h"

#include <string.h>

static bool gives_needed(const graph *g, const graph_node *node, const bool *needed) {
    for (size_t i = 0; i < item_count(node->results); i++) {
        const graph_value *result = graph_value_of(g, items_of(node->results)[i]);
        if (result && needed[result->id])
            return true;
    }
    return false;
}

bl_value graph_hoist_guards(graph *g) {
    size_t count = graph_guarded_length(g), first = count, last = count;
    bool *needed = scratch(g->value_count, sizeof *needed);
    graph_node **hoisted = (graph_node **)scratch(count, sizeof *hoisted);
    if (!needed || !hoisted)
        return OUT_OF_MEMORY;
    for (size_t i = count; i-- > 0;) {
        graph_node *node = g->nodes[i];
        if (!node->guard && !gives_needed(g, node, needed)) {
            g->nodes[--last] = node;
            continue;
        }
        hoisted[--first] = node;
        /* Drawing again whenever the guard fails would favour the recorded outcome. */
        if (node->draws)
            graph_obstruct(g, format_string("the function reads values that come from %s, which "
                                            "draws random numbers or is a custom op",
                                            node->op->name));
        for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
            needed[graph_value_of(g, walk.tensor)->id] = true;
    }
    if (last > 0)
        memcpy((void *)g->nodes, (const void *)(hoisted + first), last * sizeof *hoisted);
    return BL_NONE;
}

size_t graph_guarded_length(const graph *g) {
    size_t count = g->node_count;
    while (count > 0 && !g->nodes[count - 1]->guard)
        count--;
    return count;
}
