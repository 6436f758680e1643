/* An op on bfloat16 becomes the same op on float32, between conversions. Those fuse into the maps
 * around them, so values are stored in bfloat16, and rounded after each op as libtorch's are. */
#include "compile/lower.h"

#include "aten/direct.h"
#include "graph/edit.h"
#include "value/tree.h"

#include <string.h>

static bool is_plain_tensor(bl_value value) {
    return is_tensor(value) && !meta_of(value).wrapped_number;
}

/* libtorch rounds a number to bfloat16 before it compares. */
static bool compares_with_number(const graph_node *node, const lowering_rule *rule) {
    bool has_number = false;
    for (int i = 0; i < node->op->param_count; i++) {
        bl_value given = node->args[i];
        if (is_number(given) || meta_of(given).wrapped_number)
            has_number |= bl_kind_of(given) == BL_KIND_COMPLEX || is_complex(given) ||
                          bl_as_float(given) != 0;
    }
    return has_number && rule->text && strpbrk(rule->text, "<=>");
}

static bool widens(const graph *g, const graph_node *node) {
    const lowering_rule *rule = lowering_rule_of(node->op);
    if (!rule || !rule->run || rule->any_size || rule->view || rule->moves || node->written ||
        node->effect || (takes(node, "dtype") && !is_none(arg(node, "dtype"))))
        return false;
    bool has_bfloat16 = false;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        if (!is_plain_tensor(walk.tensor) || dtype_code(walk.tensor) == dtype_code(BL_BOOL))
            continue;
        if (!is_bfloat16(walk.tensor) || value_meta(graph_value_of(g, walk.tensor)).device_type)
            return false;
        has_bfloat16 = true;
    }
    return has_bfloat16 && !compares_with_number(node, rule);
}

/* A value of the same outline and order in memory, in float32. */
static bl_value add_wide_value(graph *g, bl_value ref) {
    shim_meta meta = value_meta(graph_value_of(g, ref));
    dims dense = dense_strides(&meta), none = {.count = meta.rank};
    meta.dtype = dtype_code(BL_FLOAT32);
    meta.strides = none.at;
    meta.offset = 0;
    bl_value wide = graph_add_value(g, FROM_NODE, tensor_adopt(shim_view(tensor_of(ref), &meta)));
    TRY(wide);
    memcpy(graph_value_of(g, wide)->strides, dense.at, (size_t)meta.rank * sizeof *dense.at);
    return wide;
}

static void give_results(graph *g, graph_node *node, bl_value results) {
    value_retain(results);
    value_release(node->results);
    node->results = results;
    for (size_t i = 0; i < item_count(results); i++) {
        graph_value *value = graph_value_of(g, items_of(results)[i]);
        if (value) {
            value->node = node;
            value->index = i;
        }
    }
}

static bl_value add_conversion(graph *g, bl_value from, bl_value to) {
    TRY(to);
    TRY(graph_add_call(g, "_to_copy", BL_TUPLE(from, bl_dtype_of(to)), BL_NONE));
    bl_value results = BL_TUPLE(to);
    TRY(results);
    give_results(g, g->nodes[g->node_count - 1], results);
    return to;
}

static bl_value wide_argument(bl_value leaf, void *g) {
    return is_plain_tensor(leaf) && is_bfloat16(leaf)
               ? add_conversion(g, leaf, add_wide_value(g, leaf))
               : leaf;
}

static bl_value wide_result(bl_value leaf, void *g) {
    return is_bfloat16(leaf) ? add_wide_value(g, leaf) : leaf;
}

static bl_value widen_arguments(graph *g, graph_node *node) {
    for (int i = 0; i < node->op->param_count; i++) {
        bl_value wide = tree_map(node->args[i], wide_argument, g);
        TRY(wide);
        value_retain(wide);
        value_release(node->args[i]);
        node->args[i] = wide;
    }
    return BL_NONE;
}

static bl_value narrow_results(graph *g, graph_node *node) {
    bl_value narrow = value_hold(node->results), wide = tree_map(narrow, wide_result, g);
    TRY(wide);
    give_results(g, node, wide);
    for (size_t i = 0; i < item_count(narrow); i++)
        if (is_bfloat16(items_of(narrow)[i]))
            TRY(add_conversion(g, items_of(wide)[i], items_of(narrow)[i]));
    return BL_NONE;
}

/* Takes `node` over. */
static bl_value append_node(graph *g, graph_node *node) {
    bool is_wide = widens(g, node);
    bl_value outcome = is_wide ? widen_arguments(g, node) : BL_NONE;
    if (!grow_array(&g->nodes, g->node_count, sizeof *g->nodes)) {
        free_node(node);
        return OUT_OF_MEMORY;
    }
    g->nodes[g->node_count++] = node;
    return is_wide && !bl_failed(outcome) ? narrow_results(g, node) : outcome;
}

bl_value widen_bfloat16(graph *g) {
    graph_node **nodes = g->nodes;
    size_t count = g->node_count, values = g->value_count;
    g->nodes = NULL;
    g->node_count = 0;
    bl_value outcome = BL_NONE;
    for (size_t i = 0; i < count; i++) {
        if (bl_failed(outcome)) {
            free_node(nodes[i]);
            continue;
        }
        bl_scope scope = bl_enter();
        outcome = bl_leave(scope, append_node(g, nodes[i]));
    }
    memory_free((void *)nodes);
    if (!bl_failed(outcome) && g->value_count > values)
        graph_prune(g);
    return outcome;
}
