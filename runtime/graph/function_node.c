/* Nodes that call a function of ours in place of an op. */
#include "graph/edit.h"

static op_param params[] = {
    {"tensors", SHIM_TENSOR, .list = true}, {"function"}, {"title"}, {"fingerprint"}};

const op_record graph_function_op = {.name = "lanes",
                                     .stem = "lanes",
                                     .builtin = true,
                                     .param_count = COUNT_OF(params) - 1,
                                     .params = params,
                                     .tensor_params = 1};

const op_record graph_loop_op = {.name = "loop",
                                 .stem = "loop",
                                 .builtin = true,
                                 .param_count = COUNT_OF(params),
                                 .params = params,
                                 .tensor_params = 1};

bool calls_function(const graph_node *node) {
    return node->op->params == params;
}

graph_node *graph_function_node(graph *g, bl_value function, bl_value title, bl_value inputs,
                                bl_value outputs) {
    const bl_value args[] = {inputs, function, title};
    graph_node *node = bl_failed(inputs) || bl_failed(function) || bl_failed(title)
                           ? NULL
                           : memory_new(1, sizeof *node + sizeof args);
    if (!node)
        return NULL;
    node->op = &graph_function_op;
    node->results = value_retain(outputs);
    for (size_t i = 0; i < COUNT_OF(args); i++)
        node->args[i] = value_retain(args[i]);
    for (size_t i = 0; i < item_count(outputs); i++) {
        graph_value_of(g, items_of(outputs)[i])->node = node;
        graph_value_of(g, items_of(outputs)[i])->index = i;
    }
    return node;
}
