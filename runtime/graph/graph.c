/* The graph's storage, and pruning. */
#include "graph/edit.h"

#include "aten/direct.h"
#include "dispatch/dispatch.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <string.h>

struct graph_tables {
    /* From refs and captured tensors to values, by open addressing. */
    struct entry {
        const shim_tensor *key;
        graph_value *value;
    } *entries;
    size_t count, room;
    bl_value zeros; /* the memory behind refs, on the device that was last needed */
};

graph_node *copy_node(const graph_node *node) {
    size_t size = sizeof *node + (size_t)node->op->param_count * sizeof *node->args;
    graph_node *copy = memory_new(1, size);
    if (!copy)
        return NULL;
    memcpy(copy, node, size);
    for (int i = 0; i < node->op->param_count; i++)
        value_retain(node->args[i]);
    value_retain(node->results);
    return copy;
}

void free_node(graph_node *node) {
    for (int i = 0; i < node->op->param_count; i++)
        value_release(node->args[i]);
    value_release(node->results);
    memory_free(node);
}

static void free_graph(void *payload) {
    graph *g = payload;
    for (size_t i = 0; i < g->node_count; i++)
        free_node(g->nodes[i]);
    for (size_t i = 0; i < g->value_count; i++) {
        value_release(g->values[i]->ref);
        value_release(g->values[i]->tensor);
        memory_free(g->values[i]);
    }
    value_release(g->inputs);
    value_release(g->outputs);
    value_release(g->obstacle);
    value_release(g->doubts.unseen);
    value_release(g->why_unrolled);
    value_release(g->generators);
    value_release(g->tables->zeros);
    memory_free(g->tables->entries);
    memory_free(g->nodes);
    memory_free(g->values);
    memory_free(g->writes);
    memory_free(g);
}

bl_value graph_new(void) {
    graph *g = memory_new(1, sizeof *g + sizeof *g->tables);
    if (!g)
        return OUT_OF_MEMORY;
    g->tables = (struct graph_tables *)(g + 1);
    return object_new(g, free_graph);
}

graph *graph_of(bl_value object) {
    return object_payload(object, free_graph);
}

static struct entry *entry_for(const struct graph_tables *tables, const shim_tensor *key) {
    size_t position = (uintptr_t)key * 0x9e3779b97f4a7c15U >> 32;
    for (;; position++) {
        struct entry *entry = &tables->entries[position & (tables->room - 1)];
        if (!entry->key || entry->key == key)
            return entry;
    }
}

static bool enter(struct graph_tables *tables, bl_value tensor, graph_value *value) {
    if (2 * tables->count >= tables->room) {
        struct graph_tables larger = *tables;
        larger.room = tables->room ? 4 * tables->room : 256;
        larger.entries = memory_new(larger.room, sizeof *larger.entries);
        if (!larger.entries)
            return false;
        for (size_t i = 0; i < tables->room; i++)
            if (tables->entries[i].key)
                *entry_for(&larger, tables->entries[i].key) = tables->entries[i];
        memory_free(tables->entries);
        *tables = larger;
    }
    *entry_for(tables, tensor_of(tensor)) = (struct entry){tensor_of(tensor), value};
    tables->count++;
    return true;
}

graph_value *graph_value_of(const graph *g, bl_value ref) {
    const shim_tensor *key = tensor_of(ref);
    return key && g->tables->room ? entry_for(g->tables, key)->value : NULL;
}

bl_value graph_captures(const graph *g) {
    bl_value *captures = scratch(g->value_count, sizeof *captures);
    size_t count = 0;
    for (size_t i = 0; captures && i < g->value_count; i++)
        if (g->values[i]->origin == FROM_CAPTURE)
            captures[count++] = g->values[i]->tensor;
    return captures ? bl_tuple(count, captures) : OUT_OF_MEMORY;
}

const graph_node *graph_producer(const graph *g, bl_value ref) {
    const graph_value *value = graph_value_of(g, ref);
    return value ? value->node : NULL;
}

bool graph_results_share_memory(const graph *g) {
    bl_value outputs = bl_tree_leaves(g->outputs);
    bool *is_taken = scratch(g->value_count, sizeof *is_taken);
    for (size_t i = 0; is_taken && i < item_count(outputs); i++) {
        const graph_value *root = graph_value_of(g, items_of(outputs)[i]);
        while (root && root->node && root->node->is_view)
            root = graph_value_of(g, root->node->args[0]);
        if (root && (!root->node || is_taken[root->id]))
            return true;
        if (root)
            is_taken[root->id] = true;
    }
    return !is_taken;
}

static bl_value zeros_beside(void *example) {
    return bl_zeros(2, BL_INT64, BL_NONE, bl_device_of(*(bl_value *)example));
}

static bl_value stand_in(graph *g, bl_value example) {
    static const int64_t no_strides[BL_MAX_RANK];
    shim_meta meta = meta_of(example), held = meta_of(g->tables->zeros);
    if (meta.wrapped_number) /* only the tensor itself promotes as it does */
        return example;
    if (!held.dense || held.device_type != meta.device_type ||
        held.device_index != meta.device_index) {
        bl_value zeros = run_unseen(zeros_beside, &example);
        TRY(zeros);
        value_release(g->tables->zeros);
        g->tables->zeros = value_retain(zeros);
    }
    meta.strides = no_strides;
    meta.offset = 0;
    return tensor_adopt(shim_view(tensor_of(g->tables->zeros), &meta));
}

bl_value graph_add_value(graph *g, graph_origin origin, bl_value example) {
    TRY(example);
    const graph_value *like = graph_value_of(g, example);
    shim_meta meta = like ? value_meta(like) : meta_of(example);
    if (!meta.dense || meta.rank > BL_MAX_RANK)
        return fail("only dense tensors of at most %d dims can be recorded", BL_MAX_RANK);
    bl_value ref = stand_in(g, example);
    TRY(ref);
    graph_value *value = grow_array(&g->values, g->value_count, sizeof *g->values)
                             ? memory_new(1, sizeof *value + (size_t)meta.rank * sizeof(int64_t))
                             : NULL;
    if (!value || !enter(g->tables, ref, value)) {
        memory_free(value);
        return OUT_OF_MEMORY;
    }
    value->id = g->value_count;
    value->origin = origin;
    value->ref = value_retain(ref);
    value->conjugate = meta.conjugate;
    value->negative = meta.negative;
    value->offset = meta.offset;
    for (int i = 0; i < meta.rank; i++)
        value->strides[i] = meta.strides[i];
    g->values[g->value_count++] = value;
    return ref;
}

bl_value graph_capture(graph *g, bl_value tensor, graph_origin origin) {
    TRY(tensor);
    graph_value *value = graph_value_of(g, tensor);
    if (value)
        return value->ref;
    /* A handle of its own, so that libtorch's count tells whether anybody else holds the tensor. */
    TRY(tensor = tensor_adopt(shim_retain(tensor_of(tensor))));
    TRY(graph_add_value(g, origin, tensor));
    value = g->values[g->value_count - 1];
    value->tensor = value_retain(tensor);
    return enter(g->tables, tensor, value) ? value->ref : OUT_OF_MEMORY;
}

static bl_value add_result(bl_value example, void *g) {
    return is_tensor(example) ? graph_add_value(g, FROM_NODE, example) : example;
}

bl_value graph_add_node(graph *g, const op_record *op, const bl_value *args, bl_value examples) {
    size_t first = g->value_count;
    bl_value results = tree_map(examples, add_result, g);
    TRY(results);
    graph_node *node = grow_array(&g->nodes, g->node_count, sizeof *g->nodes)
                           ? memory_new(1, sizeof *node + (size_t)op->param_count * sizeof *args)
                           : NULL;
    if (!node)
        return OUT_OF_MEMORY;
    node->op = op;
    node->results = value_retain(results);
    for (int i = 0; i < op->param_count; i++)
        node->args[i] = value_retain(args[i]);
    for (size_t i = 0; i < item_count(results); i++) {
        if (is_tensor(items_of(results)[i])) {
            g->values[first]->node = node;
            g->values[first++]->index = i;
        }
    }
    g->nodes[g->node_count++] = node;
    return results;
}

bl_value graph_add_call(graph *g, const char *name, bl_value args, bl_value example) {
    TRY(args);
    const op_record *op = op_named(name);
    if (!op)
        return fail("a graph needs the unknown op %s", name);
    bl_value bound[OP_MAX_ARGS];
    TRY(bind_arguments(op, item_count(args), items_of(args), false, bound));
    bl_value results = graph_add_node(g, op, bound, BL_TUPLE(example));
    TRY(results);
    g->nodes[g->node_count - 1]->is_view = op->is_view;
    return bl_at(results, 0);
}

void graph_obstruct(graph *g, bl_value reason) {
    if (is_none(g->obstacle))
        g->obstacle = value_retain(reason);
}

static bl_value count_use(bl_value leaf, void *g) {
    graph_value *value = graph_value_of(g, leaf);
    if (value)
        value->uses++;
    return leaf;
}

void graph_drop_node(graph *g, graph_node *node) {
    for (size_t r = 0; r < item_count(node->results); r++) {
        graph_value *value = graph_value_of(g, items_of(node->results)[r]);
        if (value && value->node == node)
            value->node = NULL;
    }
    free_node(node);
}

void graph_prune(graph *g) {
    for (size_t i = 0; i < g->value_count; i++)
        g->values[i]->uses = 0;
    bl_scope scope = bl_enter();
    bool counted = !bl_failed(tree_map(g->outputs, count_use, g));
    bl_leave(scope, BL_NONE);
    for (size_t i = 0; i < g->write_count; i++) {
        g->writes[i].source->uses++;
        g->writes[i].target->uses++;
    }
    size_t first_kept = g->node_count;
    for (size_t i = g->node_count; i-- > 0;) {
        graph_node *node = g->nodes[i];
        bool needed = node->effect || !counted;
        for (size_t r = 0; r < item_count(node->results); r++) {
            const graph_value *value = graph_value_of(g, items_of(node->results)[r]);
            needed |= value && value->uses > 0;
        }
        if (needed) {
            for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
                count_use(walk.tensor, g);
            g->nodes[--first_kept] = node;
            continue;
        }
        graph_drop_node(g, node);
    }
    g->node_count -= first_kept;
    if (g->node_count)
        memmove((void *)g->nodes, (void *)(g->nodes + first_kept),
                g->node_count * sizeof *g->nodes);
}

static bl_value check_output(bl_value leaf, void *g) {
    const graph_value *value = graph_value_of(g, leaf);
    if (is_tensor(leaf) && (!value || (value->origin == FROM_NODE && !value->node)))
        return fail("the output %s is not in the graph", describe(leaf));
    return leaf;
}

bl_value graph_set_outputs(graph *g, bl_value outputs) {
    TRY(tree_map(outputs, check_output, g));
    value_retain(outputs);
    value_release(g->outputs);
    g->outputs = outputs;
    graph_prune(g);
    return BL_NONE;
}
