/* A graph as text. */
#include "graph/graph.h"
#include "value/text.h"

static void put_tree(text *out, const graph *g, bl_value tree, bool typed) {
    const graph_value *value = graph_value_of(g, tree);
    if (value && meta_of(tree).wrapped_number && !is_complex(tree)) {
        text_add(out, "%g", bl_as_float(tree));
    } else if (value) {
        text_add(out, "%%%zu%s%s", value->id, typed ? ": " : "", typed ? describe(tree) : "");
    } else if (item_count(tree) == 0) {
        text_add(out, "%s", describe(tree));
    } else {
        for (size_t i = 0; i < item_count(tree); i++) {
            text_add(out, i ? ", " : "(");
            put_tree(out, g, items_of(tree)[i], typed);
        }
        text_add(out, ")");
    }
}

bl_value graph_text(const graph *g) {
    bl_scope scope = bl_enter();
    text out = {0};
    text_add(&out, "inputs ");
    put_tree(&out, g, g->inputs, true);
    for (size_t i = 0; i < g->value_count; i++) {
        const graph_value *value = g->values[i];
        if (!is_none(value->tensor) && value->uses && !meta_of(value->ref).wrapped_number) {
            text_add(&out, value->origin == FROM_CAPTURE ? "\ncapture " : "\nconstant ");
            put_tree(&out, g, value->ref, true);
        }
    }
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        text_add(&out, node->guard ? "\nguard " : "\n");
        put_tree(&out, g, item_count(node->results) == 1 ? bl_at(node->results, 0) : node->results,
                 true);
        text_add(&out, " = %s", node->op->name);
        put_tree(&out, g, bl_tuple((size_t)node->op->param_count, node->args), false);
    }
    for (size_t i = 0; i < g->write_count; i++)
        text_add(&out, "\nwrite %%%zu to %%%zu", g->writes[i].source->id, g->writes[i].target->id);
    text_add(&out, "\noutputs ");
    put_tree(&out, g, g->outputs, false);
    if (!is_none(g->obstacle))
        text_add(&out, "\nincomplete: %s", bl_as_string(g->obstacle));
    return bl_leave(scope, text_finish(&out));
}
