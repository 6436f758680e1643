/* Runs a graph op by op. */
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "graph/edit.h"
#include "value/tree.h"

#include <batchlift/ops.h>

bl_value flat_results(const op_record *op, uint64_t written, const bl_value *args,
                      bl_value result) {
    TRY(result);
    bl_value parts[2 * OP_MAX_ARGS];
    size_t count = 0;
    for (int i = 0; i < op->param_count; i++)
        if (written >> i & 1 && !is_none(args[i]))
            parts[count++] = args[i];
    for (int i = 0; i < op->result_count; i++)
        if (!op->results[i].written)
            parts[count++] = op->result_count == 1 ? result : items_of(result)[i];
    return bl_tree_leaves(bl_tuple(count, parts));
}

bool guard_holds(const graph_node *node, bl_value results) {
    bool holds = item_count(results) == item_count(node->results);
    for (size_t i = 0; holds && i < item_count(results); i++) {
        bl_value found = items_of(results)[i], expected = items_of(node->results)[i];
        holds = is_tensor(expected) && is_tensor(found)
                    ? bl_same(bl_shape(found), bl_shape(expected))
                    : bl_same(found, expected);
    }
    return holds;
}

bl_value fail_guard(const graph_node *node, bl_value results) {
    return with_failure_class(fail("%s gives %s, but the graph was recorded with %s",
                                   node->op->name, describe(results), describe(node->results)),
                              SHIM_GUARD_FAILED);
}

bl_value graph_run_node(const graph_node *node, const bl_value *given) {
    const op_record *op = node->op;
    if (calls_function(node))
        return bl_apply(given[1], given[0]);
    if (op_is(op, RESHAPES))
        return BL_TUPLE(bl_reshape(given[0], given[1]));
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < op->param_count; i++)
        TRY(args[i] =
                node->written >> i & 1 ? copy_tensors(given[i], "preserve_format") : given[i]);
    if (op_is(op, COUNTS_IN_MEMORY) && (!meta_of(args[0]).contiguous || meta_of(args[0]).offset))
        TRY(args[0] = bl_clone(args[0], "contiguous_format"));
    bl_value result = dispatch(op, args);
    if (bl_failed(result) && node->early)
        return with_failure_class(result, SHIM_GUARD_FAILED);
    return flat_results(op, node->written, args, result);
}

typedef struct interpreter {
    const graph *g;
    bl_value *tensors; /* by id, retained */
    size_t *uses_left;
} interpreter;

static bl_value look_up(bl_value leaf, void *context) {
    interpreter *run = context;
    const graph_value *value = graph_value_of(run->g, leaf);
    if (!value)
        return leaf;
    if (!is_none(value->tensor))
        return value->tensor;
    bl_value tensor = value_hold(run->tensors[value->id]);
    if (--run->uses_left[value->id] == 0) {
        value_release(run->tensors[value->id]);
        run->tensors[value->id] = BL_NONE;
    }
    return tensor;
}

static bl_value define(interpreter *run, bl_value refs, bl_value tensors) {
    TRY(refs);
    TRY(tensors);
    for (size_t i = 0; i < item_count(refs); i++) {
        const graph_value *value = graph_value_of(run->g, items_of(refs)[i]);
        if (!value || run->uses_left[value->id] == 0)
            continue;
        bl_value tensor = value->node ? laid_out_like(bl_at(tensors, i), value) : bl_at(tensors, i);
        TRY(tensor);
        run->tensors[value->id] = value_retain(tensor);
    }
    return BL_NONE;
}

static bl_value run_node(interpreter *run, const graph_node *node) {
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < node->op->param_count; i++)
        TRY(args[i] = tree_map(node->args[i], look_up, run));
    bl_value results = graph_run_node(node, args);
    TRY(results);
    if (node->guard && !guard_holds(node, results))
        return fail_guard(node, results);
    return define(run, node->results, results);
}

/* An output that is the last contents of a written tensor is that tensor. */
static bl_value look_up_output(bl_value leaf, void *context) {
    const interpreter *run = context;
    for (size_t i = 0; i < run->g->write_count; i++) {
        const graph_value *target = run->g->writes[i].target;
        if (run->g->writes[i].source->ref.bits == leaf.bits)
            return value_hold(is_none(target->tensor) ? run->tensors[target->id] : target->tensor);
    }
    return look_up(leaf, context);
}

static bl_value run_nodes(interpreter *run, bl_value args, size_t count) {
    const graph *g = run->g;
    TRY(define(run, bl_tree_leaves(g->inputs), tree_leaves_like(g->inputs, args, "the arguments")));
    for (size_t i = 0; i < count; i++) {
        TRY(check_interrupt());
        bl_scope scope = bl_enter();
        TRY(bl_leave(scope, run_node(run, g->nodes[i])));
    }
    return BL_NONE;
}

static bl_value run_guards(interpreter *run, bl_value args) {
    bl_value outcome = run_nodes(run, args, graph_guarded_length(run->g));
    if (!bl_failed(outcome))
        return bl_bool(true);
    return failure_class(outcome) == SHIM_GUARD_FAILED ? bl_bool(false) : outcome;
}

static bl_value run_graph(interpreter *run, bl_value args) {
    const graph *g = run->g;
    TRY(run_nodes(run, args, g->node_count)); /* it grows meanwhile if it is being extended */
    bl_value outputs = tree_map(g->outputs, look_up_output, run);
    for (size_t i = 0; i < g->write_count; i++)
        TRY(bl_copy_(look_up(g->writes[i].target->ref, run),
                     look_up(g->writes[i].source->ref, run)));
    return outputs;
}

static bl_value interpret(const graph *g, bl_value args,
                          bl_value (*work)(interpreter *run, bl_value args)) {
    if (!is_none(g->obstacle))
        return fail("the graph is incomplete: %s", bl_as_string(g->obstacle));
    bl_scope scope = bl_enter();
    size_t count = g->value_count;
    interpreter run = {g, scratch(count, sizeof(bl_value)), scratch(count, sizeof(size_t))};
    if (!run.tensors || !run.uses_left)
        return bl_leave(scope, OUT_OF_MEMORY);
    for (size_t i = 0; i < count; i++)
        run.uses_left[i] = g->values[i]->uses;
    bl_value outputs = work(&run, args);
    for (size_t i = 0; i < count; i++)
        value_release(run.tensors[i]);
    return bl_leave(scope, outputs);
}

bl_value graph_run(const graph *g, bl_value args) {
    return interpret(g, args, run_graph);
}

bl_value graph_guards_hold(const graph *g, bl_value args) {
    return interpret(g, args, run_guards);
}
