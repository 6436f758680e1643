/* Runs a graph. Its ops enter the dispatcher as a C program's do, so every transform applies. */
#include "dispatch/dispatch.h"
#include "model/model.h"

static bl_value evaluate(const model_operand *operand, const bl_value *variables) {
    if (operand->kind == OPERAND_CONSTANT)
        return operand->constant;
    if (operand->kind == OPERAND_VARIABLE)
        return variables[operand->number];
    if (operand->kind == OPERAND_GRAPH)
        return bl_fn(graph_call, operand->graph);
    bl_value *items = scratch(operand->number, sizeof *items);
    for (size_t i = 0; items && i < operand->number; i++)
        items[i] = evaluate(&operand->items[i], variables);
    return items ? bl_tuple(operand->number, items) : OUT_OF_MEMORY;
}

static bl_value call_node(const model_node *node, const bl_value *variables) {
    if (!node->op) {
        bl_value args = evaluate(&node->args, variables);
        TRY(args);
        return node->arithmetic ? operator_apply(node->arithmetic, args) : node->higher_order(args);
    }
    bl_value args[OP_MAX_ARGS], bound[OP_MAX_ARGS];
    for (size_t i = 0; i < node->args.number; i++)
        TRY(args[i] = evaluate(&node->args.items[i], variables));
    TRY(bind_arguments(node->op, node->args.number, args, false, bound));
    return dispatch(node->op, bound);
}

static bl_value run_node(const model_node *node, bl_value *variables) {
    bl_value results = call_node(node, variables);
    TRY(results);
    if (node->result_count == 0)
        return BL_NONE;
    TRY(results = bl_tree_leaves(results));
    if (item_count(results) != node->result_count)
        return fail("%s gave %zu results, but the model's graph has %zu for it",
                    node->op ? node->op->name : "a node", item_count(results), node->result_count);
    for (size_t i = 0; i < node->result_count; i++)
        variables[node->first_result + i] = value_retain(items_of(results)[i]);
    return BL_NONE;
}

static void release_if_done(const model_graph *graph, size_t position, size_t variable,
                            bl_value *variables) {
    if (graph->last_use[variable] <= position) {
        value_release(variables[variable]);
        variables[variable] = BL_NONE;
    }
}

static void release_operand(const model_graph *graph, size_t position, const model_operand *operand,
                            bl_value *variables) {
    if (operand->kind == OPERAND_VARIABLE)
        release_if_done(graph, position, operand->number, variables);
    for (size_t i = 0; operand->kind == OPERAND_LIST && i < operand->number; i++)
        release_operand(graph, position, &operand->items[i], variables);
}

static bl_value run_nodes(const model_graph *graph, bl_value *variables) {
    for (size_t position = 0; position < graph->node_count; position++) {
        const model_node *node = &graph->nodes[position];
        bl_scope scope = bl_enter();
        TRY(bl_leave(scope, run_node(node, variables)));
        release_operand(graph, position, &node->args, variables);
        for (size_t i = 0; i < node->result_count; i++)
            release_if_done(graph, position, node->first_result + i, variables);
    }
    return evaluate(&graph->outputs, variables);
}

bl_value graph_call(bl_value inputs, void *context) {
    const model_graph *graph = context;
    TRY(inputs);
    if (item_count(inputs) != graph->input_count)
        return fail("a graph in the model takes %zu inputs, but is given %zu", graph->input_count,
                    item_count(inputs));
    bl_value *variables = scratch(graph->variable_count, sizeof *variables);
    if (!variables)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < graph->input_count; i++)
        variables[i] = value_retain(items_of(inputs)[i]);
    bl_value outputs = run_nodes(graph, variables);
    for (size_t i = 0; i < graph->variable_count; i++)
        value_release(variables[i]);
    return outputs;
}
