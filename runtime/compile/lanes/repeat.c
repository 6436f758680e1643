#include "compile/lanes/repeat.h"

#include "aten/direct.h"
#include "compile/cache.h"
#include "compile/lanes/region.h"
#include "compile/plan.h"
#include "graph/edit.h"
#include "value/tree.h"

/* So long at most, a run keeps Ctrl-C waiting. */
#define LONGEST_RUN_NANOSECONDS 2e7

typedef struct repeater {
    bl_value recorded, position; /* of the program's node */
    bl_value targets; /* for each of its outputs, the position of its leaf in the state */
} repeater;

/* The position of the one node that computes from the state, or -1. */
static ptrdiff_t find_program(const graph *g, size_t state_count, bool *from_state) {
    bl_value inputs = bl_tree_leaves(g->inputs);
    for (size_t i = 0; i < state_count; i++)
        if (is_tensor(bl_at(inputs, i)))
            from_state[graph_value_of(g, bl_at(inputs, i))->id] = true;
    ptrdiff_t found = -1;
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        bool reads = false;
        for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
            reads |= from_state[graph_value_of(g, walk.tensor)->id];
        for (size_t r = 0; reads && r < item_count(node->results); r++)
            if (is_tensor(items_of(node->results)[r]))
                from_state[graph_value_of(g, items_of(node->results)[r])->id] = true;
        if (node->effect ||
            (reads && !node->is_view && (found >= 0 || node->op != &graph_function_op)))
            return -1;
        found = reads && !node->is_view ? (ptrdiff_t)i : found;
    }
    return found;
}

static bool is_row_major(const graph_value *value) {
    shim_meta meta = value_meta(value);
    int64_t stride = 1;
    for (int d = meta.rank; d-- > 0; stride *= meta.sizes[d])
        if (meta.sizes[d] > 1 && meta.strides[d] != stride)
            return false;
    return true;
}

/* The position among the node's results of the one that lies as this output does, or -1. */
static ptrdiff_t result_behind(const graph *g, const graph_node *program, bl_value output) {
    const graph_value *at = graph_value_of(g, output);
    bool lies_alike = is_row_major(at);
    while (at->node && at->node->is_view && op_is(at->node->op, RESHAPES))
        at = graph_value_of(g, at->node->args[0]);
    bool is_loaded = is_floating(output) || dtype_code(output) == dtype_code(BL_BOOL);
    return lies_alike && is_loaded && at->node == program && is_row_major(at) ? (ptrdiff_t)at->index
                                                                              : -1;
}

/* Whether each lane has one example to itself, and may store over the state. It then loads the
 * state itself, and no view of it, so an element is loaded once: before the `where` that keeps it.
 */
static bool works_in_place(const graph *g, const lane_program *p, const bool *from_state) {
    const int64_t *axes = p->code.axes;
    bool works = axes[0] * axes[1] * axes[2] == bl_numel(bl_at(bl_tree_leaves(g->outputs), 0));
    for (const struct lane_port *port = p->ports; port < p->ports + p->port_count; port++) {
        const graph_value *value = graph_value_of(g, p->tensors[port->tensor].ref);
        for (int a = 0; a < LANE_AXES && from_state[value->id]; a++)
            works &= (axes[a] == 1 || port->strides[a] != 0) &&
                     (port->tensor >= p->input_count || value->origin == FROM_INPUT);
    }
    return works;
}

static bl_value repeater_new(bl_value step, bl_value args) {
    bl_value recorded = graph_record(FOR_REPLAY, step, args, NULL);
    graph *g = graph_of(recorded);
    if (!g || !is_none(g->obstacle))
        return BL_NONE;
    TRY(graph_simplify(g));
    TRY(find_lane_regions(g, plan_kernels()));
    bl_value outputs = bl_tree_leaves(g->outputs);
    bool *from_state = scratch(g->value_count, sizeof *from_state);
    bl_value *targets = scratch(item_count(outputs), sizeof *targets);
    if (!from_state || !targets)
        return OUT_OF_MEMORY;
    ptrdiff_t position = find_program(g, item_count(outputs), from_state);
    const graph_node *node = position >= 0 ? g->nodes[position] : NULL;
    if (!node || item_count(node->results) > item_count(outputs) ||
        !works_in_place(g, lane_program_in(node->args[1]), from_state))
        return BL_NONE;
    for (size_t i = 0; i < item_count(outputs); i++) {
        if (is_none(items_of(outputs)[i]))
            continue;
        ptrdiff_t index = result_behind(g, node, items_of(outputs)[i]);
        if (index < 0 || !is_none(targets[index]))
            return BL_NONE;
        targets[index] = bl_int((int64_t)i);
    }
    return PACK(repeater, recorded, bl_int(position), bl_tuple(item_count(node->results), targets));
}

static void add_step_arguments(signature *key, bl_value args) {
    signature_add_word(key, (uint64_t)shim_thread_count());
    signature_add_tree(key, args, WITH_LAYOUT);
}

bl_value repeater_for(bl_value cache, bl_value step, bl_value args) {
    signature key = {0};
    TRY(signature_read(&key, add_step_arguments, args));
    for (size_t i = 0; i < key.leaf_count; i++)
        if (key.is_special || requires_grad_anywhere(key.leaves[i]))
            return BL_NONE;
    bl_value known = cache_find(cache, &key);
    if (is_none(known)) {
        bl_scope scope = bl_enter();
        TRY(known = bl_leave(scope, BL_TUPLE(repeater_new(step, args))));
        cache_add(cache, &key, known);
    }
    return bl_at(known, 0);
}

bl_value repeater_run(bl_value state, bl_value args, int64_t *count) {
    repeater self = UNPACK(repeater, state);
    graph before = *graph_of(self.recorded);
    before.node_count = (size_t)bl_as_int(self.position);
    const graph_node *node = before.nodes[before.node_count];
    before.outputs = node->args[0];
    const lane_program *p = lane_program_in(node->args[1]);
    int64_t most = 1 + (int64_t)(LONGEST_RUN_NANOSECONDS / (p->nanoseconds + 1));
    *count = *count < most ? *count : most;
    bl_value leaves = bl_tree_leaves(args), targets = BL_EMPTY;
    size_t mask = 0;
    for (size_t i = 0; i < item_count(self.targets); i++) {
        size_t leaf = (size_t)bl_as_int(items_of(self.targets)[i]);
        mask = leaf == 0 ? i : mask;
        targets = tuple_append(targets, bl_at(leaves, leaf));
    }
    return lane_repeat(p, graph_run(&before, args), targets, mask, *count);
}
