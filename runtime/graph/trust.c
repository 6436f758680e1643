#include "graph/trust.h"

#include "dispatch/level.h"
#include "graph/edit.h"
#include "graph/signature.h"
#include "value/tree.h"

typedef struct fingerprint {
    const graph *g;
    signature all;
    size_t *numbers,
        count; /* values count from 1 as they are met, so that pruned ones do not show */
} fingerprint;

static bl_value add_value(signature *key, const graph_value *value) {
    signature_add_word(key, value->origin);
    if (value->origin == FROM_CONSTANT || value->is_borrowed)
        return signature_add_contents(key, value->tensor);
    signature_add_tree(key, value->ref, OUTLINE);
    if (value->origin == FROM_CAPTURE) {
        signature_add_word(key, (uintptr_t)memory_identity(value->tensor));
        signature_add_word(key, (uint64_t)value->offset);
        signature_add_tree(key, value->tensor, WITH_LAYOUT);
    }
    return BL_NONE;
}

static bl_value add_leaf(bl_value leaf, void *context) {
    fingerprint *print = context;
    const graph_value *value = graph_value_of(print->g, leaf);
    if (!value) /* an object, such as a generator, has a new handle in each call */
        return bl_kind_of(leaf) == BL_KIND_OPAQUE ? BL_NONE : leaf;
    if (!print->numbers[value->id]) {
        print->numbers[value->id] = ++print->count;
        TRY(add_value(&print->all, value));
    }
    return bl_int((int64_t)print->numbers[value->id]);
}

static bl_value add_tree(fingerprint *print, bl_value tree) {
    bl_scope scope = bl_enter();
    bl_value numbered = tree_map(tree, add_leaf, print);
    signature_add_tree(&print->all, numbered, OUTLINE);
    return bl_leave(scope, bl_failed(numbered) ? numbered : BL_NONE);
}

uint64_t graph_guard_hash(const graph *g) {
    signature guards = {0};
    for (size_t i = 0; i < g->node_count; i++)
        if (g->nodes[i]->guard)
            signature_add_tree(&guards, g->nodes[i]->results, OUTLINE);
    return guards.hash;
}

bl_value graph_fingerprint(const graph *g, uint64_t *hash) {
    fingerprint print = {g, .numbers = scratch(g->value_count + 1, sizeof(size_t))};
    if (!print.numbers)
        return OUT_OF_MEMORY;
    TRY(add_tree(&print, g->inputs));
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        signature_add_word(&print.all, (uintptr_t)node->op);
        for (int p = 0; p < node->op->param_count; p++)
            if (!calls_function(node) || bl_kind_of(node->args[p]) != BL_KIND_FUNCTION)
                TRY(add_tree(&print, node->args[p]));
        TRY(add_tree(&print, node->results));
    }
    TRY(add_tree(&print, g->outputs));
    for (size_t i = 0; i < g->write_count; i++)
        TRY(add_tree(&print, BL_TUPLE(g->writes[i].target->ref, g->writes[i].source->ref)));
    *hash = print.all.hash;
    return BL_NONE;
}

bl_value graph_judge(const graph *g, bool may_keep, graph_trust *trust) {
    const graph_doubts *doubts = &g->doubts;
    graph_trust earlier = *trust;
    bool keeps = doubts->kept != KEPT_NOTHING;
    *trust = (graph_trust){.is_provisional = keeps || doubts->has_host_data, .kept = doubts->kept};
    if (!is_none(g->obstacle) || !is_none(doubts->unseen))
        return fail("%s", bl_as_string(is_none(g->obstacle) ? doubts->unseen : g->obstacle));
    if (trust->is_provisional || earlier.is_provisional) {
        trust->guards = graph_guard_hash(g);
        TRY(graph_fingerprint(g, &trust->all));
    }
    /* A first call may set up what later ones use. */
    if (!earlier.is_provisional || earlier.kept > trust->kept)
        return BL_NONE;
    if ((keeps && doubts->reads_kept) || (trust->kept == KEPT_COMPUTED && !may_keep))
        return fail("the function keeps state: it holds on to a tensor from each call");
    if (trust->guards != earlier.guards) /* then it had reason to do something else */
        return BL_NONE;
    if (trust->all != earlier.all)
        return fail("the function takes data from the host that changes between calls");
    trust->is_provisional = false;
    trust->is_repeat = true;
    return BL_NONE;
}
