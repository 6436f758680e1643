#include "onnx/translate.h"

#include "dispatch/dispatch.h"
#include "graph/edit.h"
#include "onnx/rule.h"
#include "value/text.h"
#include "value/tree.h"

#include <batchlift/io.h>
#include <batchlift/ops.h>

enum { MAX_DEFINITION_DEPTH = 24 };

typedef struct onnx_call {
    derivative_call base; /* so that a definition can be a derivative rule's formula */
    translation *t;
    const graph_node *node;
    const onnx_rule *rule;
} onnx_call;

/* What is wrong with one of the function's ops. */
typedef struct problem {
    struct problem *next;
    const op_record *op;
    const char *cause; /* NULL if it only needs `opset` */
    int opset;
} problem;

static const onnx_call *whole(const op_call *c) {
    return (const onnx_call *)c;
}

/* Problems ----------------------------------------------------------------------------------- */

static problem *problem_of(translation *t, const op_record *op) {
    problem **link = &t->problems;
    while (*link && (*link)->op != op)
        link = &(*link)->next;
    if (!*link && (*link = scratch(1, sizeof **link)))
        (*link)->op = op;
    if (!*link)
        note_failure(OUT_OF_MEMORY);
    return *link;
}

static bl_value list_problems(const translation *t) {
    text list = {0};
    int enough = 0;
    bool curable = true;
    text_add(&list, "at opset %d:", t->model->opset);
    for (const problem *p = t->problems; p; p = p->next) {
        if (p->cause)
            text_add(&list, " %s %s", p->op->name, p->cause);
        else
            text_add(&list, " %s needs opset %d", p->op->name, p->opset);
        text_add(&list, p->next ? ";" : ".");
        curable &= !p->cause;
        enough = !p->cause && p->opset > enough ? p->opset : enough;
    }
    if (enough)
        text_add(&list, " Opset %d would do%s.", enough, curable ? "" : " for those that have one");
    bl_value message = text_finish(&list);
    TRY(message);
    return fail("%s", bl_as_string(message));
}

/* What rules work with ----------------------------------------------------------------------- */

const onnx_rule *onnx_rule_of(const op_call *c) {
    return whole(c)->rule;
}

bl_value result_like(const op_call *c, size_t index) {
    return bl_at(whole(c)->node->results, index);
}

int onnx_opset(const op_call *c) {
    return whole(c)->t->model->opset;
}

void onnx_require(const op_call *c, int opset) {
    translation *t = whole(c)->t;
    problem *p = opset > t->model->opset ? problem_of(t, t->current->op) : NULL;
    if (p && opset > p->opset)
        p->opset = opset;
}

bl_value onnx_evaluate(const op_call *c, const bl_value *args) {
    return graph_run_node(whole(c)->node, args);
}

static bl_value bind_wire(translation *t, const graph_value *value, bl_value wire) {
    TRY(wire);
    if (value->id >= t->wire_room) {
        size_t room = 2 * t->g->value_count;
        bl_value *larger = scratch(room, sizeof *larger);
        if (!larger)
            return OUT_OF_MEMORY;
        for (size_t i = 0; i < t->wire_room; i++)
            larger[i] = t->wires[i];
        t->wires = larger;
        t->wire_room = room;
    }
    return t->wires[value->id] = wire;
}

static bl_value wire_of_value(translation *t, const graph_value *value) {
    if (value->id < t->wire_room && !is_none(t->wires[value->id]))
        return t->wires[value->id];
    if (!is_none(value->tensor))
        return bind_wire(t, value, onnx_add_constant(t->model, value->tensor, BL_NONE));
    return fail("needs result %zu of %s, which has no translation", value->index,
                value->node->op->name);
}

/* A number for a tensor that stands for one, so that it is rounded only to the dtype it is used in.
 */
static bl_value as_number(bl_value operand) {
    if (!meta_of(operand).wrapped_number || is_complex(operand))
        return operand;
    return is_floating(operand) ? bl_float(bl_as_float(operand)) : bl_int(bl_as_int(operand));
}

static bl_value to_wire(translation *t, bl_value operand, bl_value dtype_of_number) {
    TRY(operand);
    if (is_none(operand) || wire_of(operand))
        return operand;
    const graph_value *value = graph_value_of(t->g, operand);
    return value ? wire_of_value(t, value) : onnx_add_constant(t->model, operand, dtype_of_number);
}

static bl_value held_dtype(bl_value dtype, void *context) {
    const translation *t = context;
    return t->widens && is_floating(dtype) && dtype_size(dtype) == 2 ? BL_FLOAT32 : dtype;
}

static bl_value converted(translation *t, bl_value wire, bl_value dtype) {
    if (!wire_of(wire) || bl_same(wire_of(wire)->dtype, dtype))
        return wire;
    if (bl_same(dtype, BL_UINT8) && is_floating(wire_of(wire)->dtype)) /* so that it wraps around */
        wire = converted(t, wire, BL_INT64);
    return bl_at(onnx_add_operation(t->model, "Cast", BL_TUPLE(wire),
                                    BL_DICT("to", onnx_dtype_code(dtype)), BL_TUPLE(dtype)),
                 0);
}

static bl_value add_operation(translation *t, const char *type, bl_value operands,
                              bl_value attributes, bl_value dtypes) {
    TRY(operands);
    TRY(dtypes = tree_map(dtypes, held_dtype, t));
    size_t count = item_count(operands);
    bl_value *wires = scratch(count + 1, sizeof *wires);
    if (!wires)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        bl_value wire = to_wire(t, items_of(operands)[i], bl_at(dtypes, 0));
        wires[i] = wire_of(wire) ? converted(t, wire, held_dtype(wire_of(wire)->dtype, t)) : wire;
    }
    return onnx_add_operation(t->model, type, bl_tuple(count, wires), attributes, dtypes);
}

static bl_value add_single(translation *t, const char *type, bl_value operands, bl_value attributes,
                           bl_value dtype) {
    return bl_at(add_operation(t, type, operands, attributes, BL_TUPLE(dtype)), 0);
}

static bl_value cast_wire(translation *t, bl_value operand, bl_value dtype) {
    TRY(dtype = held_dtype(is_tensor(dtype) ? bl_dtype_of(dtype) : dtype, t));
    return converted(t, to_wire(t, as_number(operand), dtype), dtype);
}

bl_value onnx_cast(const op_call *c, bl_value operand, bl_value dtype) {
    return cast_wire(whole(c)->t, operand, dtype);
}

bl_value onnx_apply(const op_call *c, const char *type, bl_value operands, bl_value attributes,
                    bl_value dtypes) {
    return add_operation(whole(c)->t, type, operands, attributes, dtypes);
}

/* ONNX has no assertion, but an index out of bounds is an error, and names its operation. */
bl_value onnx_assert(const op_call *c, bl_value condition, const char *message) {
    translation *t = whole(c)->t;
    bl_value broken =
        add_single(t, "Not", BL_TUPLE(cast_wire(t, condition, BL_BOOL)), BL_NONE, BL_BOOL);
    bl_value index = add_single(t, "Reshape", BL_TUPLE(cast_wire(t, broken, BL_INT64), BL_TUPLE(1)),
                                BL_NONE, BL_INT64);
    bl_value so_far = is_none(t->checked) ? BL_TUPLE(0) : t->checked;
    t->model->label = message;
    TRY(so_far = add_single(t, "Gather", BL_TUPLE(so_far, index), BL_NONE, BL_INT64));
    t->checked = so_far;
    return BL_EMPTY;
}

/* One node ----------------------------------------------------------------------------------- */

static bl_value translate_node(translation *t, const graph_node *node);

/* A kernel may look at strides, which a ref lacks. A copy costs nothing in the model. */
bl_value define_by_libtorch(op_call *c) {
    for (int i = 0; i < c->op->param_count; i++)
        if (!c->op->params[i].written)
            TRY(c->args[i] = copy_tensors(c->args[i], "contiguous_format"));
    return call_libtorch(c->op, c->args, SHIM_ENTER_EXPLICIT_COMPOSITE);
}

static bl_value conformed(bl_value made, bl_value ref) {
    if (is_tensor(ref) && bl_numel(ref) == 0)
        return bl_zeros_like(ref);
    if (!is_tensor(ref) || is_none(made))
        return BL_NONE;
    if (bl_failed(made) || bl_same(bl_shape(made), bl_shape(ref)))
        return made;
    return bl_numel(made) == bl_numel(ref) ? bl_reshape(made, bl_shape(ref))
                                           : bl_expand(made, bl_shape(ref));
}

static bl_value run_definition(graph *g, void *context) {
    (void)g;
    onnx_call *call = context;
    op_call *c = &call->base.call;
    const graph_node *node = call->node;
    bl_value made = BL_EMPTY, written = BL_EMPTY;
    for (int i = 0; i < c->op->param_count; i++) {
        if (node->written >> i & 1 && !is_none(c->args[i])) {
            c->args[i] = copy_tensors(c->args[i], "contiguous_format");
            TRY(written = tuple_append(written, c->args[i]));
        }
    }
    TRY(made = call->rule->define(c));
    /* An op that returns the tensors it wrote to has no further results. */
    bool only_writes = c->op->result_count == 0 || c->op->results[0].written;
    TRY(made = bl_tree_leaves(only_writes ? written : BL_TUPLE(written, made)));
    size_t count = item_count(node->results);
    bl_value *results = scratch(count + 1, sizeof *results);
    if (!results)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        results[i] = conformed(i < item_count(made) ? items_of(made)[i] : BL_NONE,
                               items_of(node->results)[i]);
    return bl_tuple(count, results);
}

static bl_value by_definition(onnx_call *call) {
    translation *t = call->t;
    if (t->depth >= MAX_DEFINITION_DEPTH)
        return fail("has no translation");
    size_t first = t->g->node_count;
    bl_value refs = graph_extend(t->g, run_definition, call);
    if (bl_failed(refs)) {
        value_release(t->g->obstacle);
        t->g->obstacle = BL_NONE;
        return fail("has no translation for these arguments (%s)", bl_message(refs));
    }
    /* A form of another op rounds as that op does. */
    bool widened = t->widens;
    t->widens |= registry_find(RULES_ONNX, call->node->op) != NULL;
    t->depth++;
    for (size_t i = first, end = t->g->node_count; i < end && !bl_failed(refs); i++) {
        bl_value outcome = translate_node(t, t->g->nodes[i]);
        if (bl_failed(outcome) && t->g->nodes[i]->op == call->node->op)
            refs = outcome;
        else if (bl_failed(outcome))
            refs = fail("needs %s, which %s", t->g->nodes[i]->op->name, bl_message(outcome));
    }
    t->depth--;
    t->widens = widened;
    return refs;
}

/* An in-place or out= call that the recorder kept, as when it converts the dtype. */
static bl_value by_functional_op(op_call *c) {
    const op_record *base = c->op->base;
    bl_value args[OP_MAX_ARGS];
    for (int i = 0; i < base->param_count; i++)
        args[i] = i < op_input_count(c->op) ? c->args[i] : BL_DEFAULT;
    bl_value results =
        bl_tree_leaves(BL_TUPLE(bl_call(op_function(base), (size_t)base->param_count, args)));
    size_t next = 0;
    for (tensor_walk walk = walk_tensors(c->op, c->args); next_tensor(&walk);)
        if (c->op->params[walk.param].written)
            TRY(bl_copy_(walk.tensor, bl_at(results, next++)));
    return BL_NONE;
}

static const onnx_rule *rule_of(const op_record *op) {
    static const onnx_rule written = {.define = by_functional_op};
    static const onnx_rule decomposed = {.define = define_by_libtorch};
    const onnx_entry *entry = registry_find(RULES_ONNX, op);
    if (entry)
        return &entry->rule;
    if (op->form == FORM_VIEW_COPY || op->is_foreach)
        return op->traits & SHIM_EXPLICIT_COMPOSITE ? &decomposed : NULL;
    return op->form == FORM_IN_PLACE || op->form == FORM_OUT ? &written : NULL;
}

/* The results, if they follow from the shapes alone; otherwise DECLINE. */
static bl_value without_elements(const graph_node *node) {
    bool gives_elements = item_count(node->results) == 0, takes_elements = false, takes = false;
    for (size_t i = 0; i < item_count(node->results); i++) {
        bl_value ref = items_of(node->results)[i];
        gives_elements |= !is_none(ref) && (!is_tensor(ref) || bl_numel(ref) > 0);
    }
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk); takes = true)
        takes_elements |= bl_numel(walk.tensor) > 0;
    if (takes && !takes_elements && !node->draws)
        return copy_tensors(graph_run_node(node, node->args), "contiguous_format");
    return gives_elements || node->guard ? DECLINE
                                         : copy_tensors(node->results, "contiguous_format");
}

/* A number that was read on the host stays right if no input has a say in it. */
static bl_value check_guard(translation *t, const graph_node *node) {
    bool varies = t->depth > 0;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        bl_value wire = to_wire(t, walk.tensor, BL_NONE);
        TRY(wire);
        varies |= wire_of(wire)->varies;
    }
    for (size_t i = 0; i < item_count(node->results); i++)
        if (is_tensor(items_of(node->results)[i]))
            return fail("gives a shape that depends on a tensor's values");
    return varies ? fail("reads a tensor's values on the host") : BL_EMPTY;
}

static bl_value results_of(translation *t, const graph_node *node) {
    const op_record *op = node->op;
    if (op == &graph_loop_op)
        return translate_loop(t, node);
    bl_value results = without_elements(node);
    if (results.bits != DECLINE.bits)
        return results;
    onnx_call call = {.t = t, node, rule_of(op)};
    op_call *c = &call.base.call;
    op_call_init(c, op, node->args);
    if (!call.rule && node->guard)
        return check_guard(t, node);
    if (!call.rule)
        return fail("has no translation");
    t->model->label = t->current->op->name;
    if (call.rule->emit && (results = call.rule->emit(c)).bits != DECLINE.bits) {
        onnx_require(c, call.rule->opset);
        return is_tuple(results) ? results : BL_TUPLE(results);
    }
    return call.rule->define ? by_definition(&call)
                             : fail("has no translation for these arguments");
}

static bl_value translate_node(translation *t, const graph_node *node) {
    bl_value results = results_of(t, node);
    TRY(results);
    for (size_t i = 0; i < item_count(results) && i < item_count(node->results); i++) {
        const graph_value *value = graph_value_of(t->g, items_of(node->results)[i]);
        if (value && !is_none(items_of(results)[i]))
            TRY(bind_wire(t, value, cast_wire(t, items_of(results)[i], value->ref)));
    }
    return BL_NONE;
}

/* The graph ---------------------------------------------------------------------------------- */

bl_value translate_input(translation *t, const char *name, bl_value ref) {
    return bind_wire(t, graph_value_of(t->g, ref), onnx_add_input(t->model, name, ref));
}

/* Lets the nodes after one that failed be tried too. */
static bl_value give_placeholders(translation *t, const graph_node *node) {
    for (size_t i = 0; i < item_count(node->results); i++) {
        const graph_value *value = graph_value_of(t->g, items_of(node->results)[i]);
        if (value)
            TRY(bind_wire(t, value, add_single(t, "RandomNormal", BL_EMPTY, BL_NONE, BL_FLOAT32)));
    }
    return BL_NONE;
}

bl_value translate_nodes(translation *t) {
    for (size_t i = 0, count = t->g->node_count; i < count; i++) {
        t->current = t->g->nodes[i];
        t->model->label = t->current->op->name;
        bl_value outcome = translate_node(t, t->current);
        if (!bl_failed(outcome))
            continue;
        problem *p = outcome.bits == OUT_OF_MEMORY.bits ? NULL : problem_of(t, t->current->op);
        if (!p)
            return OUT_OF_MEMORY;
        p->cause = p->cause ? p->cause : bl_message(outcome);
        TRY(give_placeholders(t, t->current));
    }
    return t->problems ? list_problems(t) : BL_NONE;
}

bl_value translate_operand(translation *t, bl_value operand) {
    return to_wire(t, operand, BL_NONE);
}

bl_value translate_as_wire(translation *t, bl_value ref, bl_value wire) {
    return bind_wire(t, graph_value_of(t->g, ref), wire);
}

bl_value translate_result(translation *t, bl_value value) {
    bl_value dtype = bl_dtype_of(value);
    if (is_none(t->checked) || bl_numel(value) == 0)
        return add_single(t, "Identity", BL_TUPLE(value), BL_NONE, dtype);
    /* so that no optimiser drops the assertions */
    bl_value shape = add_single(t, "Add", BL_TUPLE(bl_shape(value), t->checked), BL_NONE, BL_INT64);
    return add_single(t, "Reshape", BL_TUPLE(value, shape), BL_NONE, dtype);
}

bl_value translate_output(translation *t, const char *name, bl_value value) {
    t->model->label = name;
    return onnx_add_output(t->model, name, translate_result(t, value), value);
}
