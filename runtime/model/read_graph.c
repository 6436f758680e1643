/* Reads a graph's nodes, and numbers the values that they name. */
#include "model/reader.h"

#include <batchlift/transforms.h>
#include <string.h>

typedef struct graph_reader {
    reader *r;
    model_graph *graph;
    json_t *variables; /* from a name to its number */
} graph_reader;

/* The kinds of Argument that are lists, and the kind of their items. NULL: each is a union. */
static const char *const lists[][2] = {
    {"as_tensors", "as_tensor"}, {"as_nested_tensors", "as_tensors"},
    {"as_ints", "as_int"},       {"as_int_lists", "as_ints"},
    {"as_floats", "as_float"},   {"as_float_lists", "as_floats"},
    {"as_bools", "as_bool"},     {"as_strings", "as_string"},
    {"as_sym_ints", NULL},       {"as_sym_floats", NULL},
    {"as_sym_bools", NULL},      {"as_optional_tensors", NULL},
};

/* An Argument, without the unions around its content. */
typedef struct argument {
    const char *kind;
    json_t *content;
    const char *name;             /* if it is a variable */
    const char *const *list_kind; /* if it is a list: the kind of its items */
} argument;

static argument unpacked(const char *kind, const json_t *json) {
    argument a = {kind, (json_t *)json};
    if (!kind)
        a.kind = variant_of(json, &a.content);
    if (strcmp(a.kind, "as_sym_int") == 0 || strcmp(a.kind, "as_sym_float") == 0 ||
        strcmp(a.kind, "as_sym_bool") == 0 || strcmp(a.kind, "as_optional_tensor") == 0)
        a.kind = variant_of(a.content, &a.content);
    if (strcmp(a.kind, "as_name") == 0)
        a.name = json_is_string(a.content) ? json_string_value(a.content) : "";
    else if (strcmp(a.kind, "as_tensor") == 0 || strcmp(a.kind, "as_custom_obj") == 0)
        a.name = text_at(a.content, "name");
    for (size_t i = 0; i < COUNT_OF(lists) && json_is_array(a.content); i++)
        if (strcmp(a.kind, lists[i][0]) == 0)
            a.list_kind = &lists[i][1];
    return a;
}

static argument item_of(const argument *list, size_t index) {
    return unpacked(*list->list_kind, json_array_get(list->content, index));
}

/* Numbers the variables in an input or a result. A constant takes a number too. */
static bl_value define(graph_reader *g, argument a) {
    for (size_t i = 0; a.list_kind && i < json_array_size(a.content); i++)
        TRY(define(g, item_of(&a, i)));
    if (a.list_kind)
        return BL_NONE;
    json_int_t number = (json_int_t)g->graph->variable_count++;
    if (a.name && json_object_get(g->variables, a.name))
        return fail_damaged("two values are named \"%.100s\"", a.name);
    return a.name && json_object_set_new(g->variables, a.name, json_integer(number)) ? OUT_OF_MEMORY
                                                                                     : BL_NONE;
}

static bl_value new_list(graph_reader *g, size_t count, model_operand *list) {
    *list = (model_operand){OPERAND_LIST, count,
                            .items = model_memory(g->r->m, count, sizeof *list->items)};
    return list->items ? BL_NONE : OUT_OF_MEMORY;
}

/* A list of constants is made once. */
static bl_value fold_list(graph_reader *g, model_operand *list) {
    bl_value *items = scratch(list->number, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < list->number; i++) {
        if (list->items[i].kind != OPERAND_CONSTANT)
            return BL_NONE;
        items[i] = list->items[i].constant;
    }
    *list = (model_operand){.constant = model_keep(g->r->m, bl_tuple(list->number, items))};
    return list->constant;
}

static bl_value read_operand(graph_reader *g, argument a, model_operand *operand) {
    if (strcmp(a.kind, "as_custom_obj") == 0)
        return note_lack(g->r, "objects of the class %.200s", text_at(a.content, "class_fqn"));
    if (a.name) {
        const json_t *number = json_object_get(g->variables, a.name);
        *operand = (model_operand){OPERAND_VARIABLE, (size_t)json_integer_value(number)};
        return number ? BL_NONE : fail_damaged("nothing gives the value \"%.100s\"", a.name);
    }
    if (a.list_kind) {
        TRY(new_list(g, json_array_size(a.content), operand));
        for (size_t i = 0; i < operand->number; i++)
            TRY(read_operand(g, item_of(&a, i), &operand->items[i]));
        return fold_list(g, operand);
    }
    if (strcmp(a.kind, "as_graph") == 0) {
        *operand =
            (model_operand){OPERAND_GRAPH, .graph = model_memory(g->r->m, 1, sizeof(model_graph))};
        return operand->graph ? read_graph(g->r, member(a.content, "graph"), operand->graph)
                              : OUT_OF_MEMORY;
    }
    if (!*a.kind)
        return fail_damaged("an argument has no kind");
    operand->constant = model_keep(g->r->m, read_constant(g->r, a.kind, a.content));
    return is_default(operand->constant) ? note_lack(g->r, "arguments of the kind %.100s", a.kind)
                                         : operand->constant;
}

static bl_value find_target(reader *r, const char *target, model_node *node) {
    bl_value op_name = target_op_name(target);
    TRY(op_name);
    if (is_none(op_name)) {
        node->higher_order = find_higher_order(target);
        node->arithmetic = find_operator(target);
        return node->higher_order || node->arithmetic ? BL_NONE : note_lack(r, "%.200s", target);
    }
    if (!(node->op = op_named(bl_as_string(op_name))))
        return note_lack(r, "the op %.200s", bl_as_string(op_name));
    if (op_is(node->op, TOUCHES_FILES))
        return note_lack(r, "the op %s, which is refused since it touches files", node->op->name);
    return BL_NONE;
}

/* An op's arguments go by name, or else by position. One that is left out stays BL_DEFAULT. */
static bl_value read_arguments(graph_reader *g, const json_t *inputs, size_t first,
                               const char *target, model_node *node) {
    size_t count = json_array_size(inputs) - first;
    TRY(new_list(g, node->op ? (size_t)node->op->param_count : count, &node->args));
    for (size_t i = 0; i < count; i++) {
        const json_t *input = json_array_get(inputs, first + i);
        const char *name = text_at(input, "name");
        size_t position = node->op && *name ? (size_t)op_param_index(node->op, name) : i;
        if (position >= node->args.number || (node->higher_order && *name))
            TRY(note_lack(g->r, "the argument `%.100s` of %.200s", name,
                          node->op ? node->op->name : target));
        else
            TRY(read_operand(g, unpacked(NULL, member(input, "arg")), &node->args.items[position]));
    }
    return BL_NONE;
}

/* A token is a variable that no node sets, and so is none. */
static bl_value read_node(graph_reader *g, const json_t *json, model_node *node) {
    const json_t *inputs = member(json, "inputs"), *outputs = member(json, "outputs");
    bool has_token;
    const char *target = node_target(json, &has_token);
    if (!*target || !json_is_array(inputs) || !json_is_array(outputs))
        return fail_damaged("a node lacks its target, its inputs or its outputs");
    TRY(find_target(g->r, target, node));
    TRY(read_arguments(g, inputs, has_token ? 2 : 0, target, node));
    if (has_token)
        TRY(define(g, unpacked(NULL, json_array_get(outputs, 0))));
    node->first_result = g->graph->variable_count;
    size_t named_before = json_object_size(g->variables);
    for (size_t i = has_token; i < json_array_size(outputs); i++)
        TRY(define(g, unpacked(NULL, json_array_get(outputs, i))));
    if (json_object_size(g->variables) > named_before)
        node->result_count = g->graph->variable_count - node->first_result;
    return BL_NONE;
}

static void mark_uses(model_graph *graph, const model_operand *operand, size_t position) {
    if (operand->kind == OPERAND_VARIABLE)
        graph->last_use[operand->number] = position;
    for (size_t i = 0; operand->kind == OPERAND_LIST && i < operand->number; i++)
        mark_uses(graph, &operand->items[i], position);
}

static bl_value read_parts(graph_reader *g, const json_t *json) {
    const json_t *inputs = member(json, "inputs"), *outputs = member(json, "outputs");
    const json_t *nodes = member(json, "nodes");
    model_graph *graph = g->graph;
    if (!json_is_array(inputs) || !json_is_array(outputs) || !json_is_array(nodes))
        return fail_damaged("a graph lacks its inputs, its nodes or its outputs");
    for (size_t i = 0; i < json_array_size(inputs); i++)
        TRY(define(g, unpacked(NULL, json_array_get(inputs, i))));
    graph->input_count = graph->variable_count;
    graph->node_count = json_array_size(nodes);
    if (!(graph->nodes = model_memory(g->r->m, graph->node_count, sizeof *graph->nodes)))
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < graph->node_count; i++) {
        bl_scope scope = bl_enter();
        TRY(bl_leave(scope, read_node(g, json_array_get(nodes, i), &graph->nodes[i])));
    }
    TRY(new_list(g, json_array_size(outputs), &graph->outputs));
    for (size_t i = 0; i < graph->outputs.number; i++)
        TRY(read_operand(g, unpacked(NULL, json_array_get(outputs, i)), &graph->outputs.items[i]));

    if (!(graph->last_use = model_memory(g->r->m, graph->variable_count, sizeof(size_t))))
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < graph->node_count; i++)
        mark_uses(graph, &graph->nodes[i].args, i);
    mark_uses(graph, &graph->outputs, graph->node_count);
    return BL_NONE;
}

bl_value read_graph(reader *r, const json_t *json, model_graph *graph) {
    if (r->depth == BL_MAX_NESTING)
        return fail("its graphs nest more than %d deep", BL_MAX_NESTING);
    graph_reader g = {r, graph, json_object()};
    r->depth++;
    bl_value outcome = g.variables ? read_parts(&g, json) : OUT_OF_MEMORY;
    r->depth--;
    json_decref(g.variables);
    return outcome;
}
