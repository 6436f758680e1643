/* A loop's node (control/loop.h) as an If or a Loop. Their subgraphs read the slices of xs and what
 * is shared from the graph around them. */
#include "control/loop.h"
#include "onnx/translate.h"
#include "value/tree.h"

#include <batchlift/ops.h>

typedef struct exported_loop {
    translation *outer;
    loop loop;
    loop_state given; /* with wires for tensors */
    graph *body;
} exported_loop;

static bl_value present_leaves(bl_value tree) {
    bl_value leaves = bl_tree_leaves(tree), present = BL_EMPTY;
    TRY(leaves);
    for (size_t i = 0; i < item_count(leaves); i++)
        if (!is_none(items_of(leaves)[i]))
            present = tuple_append(present, items_of(leaves)[i]);
    return present;
}

static bl_value operate(translation *t, const char *type, bl_value inputs, bl_value attributes,
                        bl_value dtype) {
    return bl_at(onnx_add_operation(t->model, type, inputs, attributes, BL_TUPLE(dtype)), 0);
}

static bl_value integer(translation *t, int64_t value) {
    return onnx_add_constant(t->model, bl_int(value), BL_INT64);
}

/* Of a mask, as a 0-dim bool. */
static bl_value any_of(translation *t, bl_value mask) {
    bl_value numbers =
        operate(t, "Cast", BL_TUPLE(mask), BL_DICT("to", onnx_dtype_code(BL_INT64)), BL_INT64);
    bl_value count = operate(t, "ReduceSum", BL_TUPLE(numbers), BL_DICT("keepdims", 0), BL_INT64);
    return operate(t, "Greater", BL_TUPLE(count, integer(t, 0)), BL_NONE, BL_BOOL);
}

static bl_value with_shape(bl_value wire, bl_value shape) {
    TRY(wire);
    TRY(wire_of(wire)->shape = shape);
    return wire;
}

static bl_value copy_of(translation *t, bl_value wire, bl_value shape) {
    TRY(wire);
    return with_shape(operate(t, "Identity", BL_TUPLE(wire), BL_NONE, wire_of(wire)->dtype), shape);
}

static bl_value bind_input(bl_value ref, bl_value wire, const tree_path *path, void *t) {
    (void)path;
    return is_none(ref) ? ref : translate_as_wire(t, ref, wire);
}

static bl_value give_output(bl_value ref, void *t) {
    return is_none(ref) ? ref : with_shape(translate_result(t, ref), bl_shape(ref));
}

/* From a loop_state of wires to a loop_result of them. */
static bl_value translate_step(const exported_loop *self, bl_value state) {
    translation inner = {self->outer->model, self->body};
    TRY(state);
    TRY(tree_map_prefix(self->body->inputs, state, "a loop's state", bind_input, &inner));
    bl_value outcome = translate_nodes(&inner);
    if (bl_failed(outcome) && outcome.bits != OUT_OF_MEMORY.bits)
        return fail("has a body that cannot be exported (%s)", bl_message(outcome));
    TRY(outcome);
    return tree_map(self->body->outputs, give_output, &inner);
}

/* Branches ------------------------------------------------------------------------------------- */

static bl_value pass_on(bl_value wire, bl_value ref, const tree_path *path, void *t) {
    (void)path;
    return is_none(wire) ? wire : copy_of(t, wire, bl_shape(ref));
}

static bl_value add_if(const exported_loop *self, bl_value dtypes) {
    translation *t = self->outer;
    loop_state s = self->given;
    onnx_subgraph begun = onnx_begin_subgraph(t->model);
    bl_value outputs = present_leaves(translate_step(self, pack_(&s, sizeof s)));
    bl_value taken = onnx_end_subgraph(t->model, begun, BL_EMPTY, outputs);
    begun = onnx_begin_subgraph(t->model);
    loop_state refs = UNPACK(loop_state, self->body->inputs);
    outputs = present_leaves(tree_map_prefix(
        BL_TUPLE(s.mask, s.carry), BL_TUPLE(refs.mask, refs.carry), "the carry", pass_on, t));
    bl_value otherwise = onnx_end_subgraph(t->model, begun, BL_EMPTY, outputs);
    t->model->label = "branch";
    return onnx_add_operation(t->model, "If", BL_TUPLE(any_of(t, s.mask)),
                              BL_DICT("then_branch", taken, "else_branch", otherwise), dtypes);
}

/* Loops ---------------------------------------------------------------------------------------- */

static bl_value carried_input(bl_value ref, void *model) {
    return is_none(ref) ? ref : onnx_add_subgraph_input(model, bl_dtype_of(ref), bl_shape(ref));
}

typedef struct slicing {
    translation *t;
    bl_value position;
} slicing;

static bl_value slice_of(bl_value wire, void *context) {
    const slicing *at = context;
    return is_none(wire) ? wire
                         : operate(at->t, "Gather", BL_TUPLE(wire, at->position), BL_NONE,
                                   wire_of(wire)->dtype);
}

static bl_value loop_body(const exported_loop *self) {
    translation *t = self->outer;
    onnx_subgraph begun = onnx_begin_subgraph(t->model);
    loop_state refs = UNPACK(loop_state, self->body->inputs);
    bl_value count = onnx_add_subgraph_input(t->model, BL_INT64, BL_EMPTY);
    bl_value goes_on = onnx_add_subgraph_input(t->model, BL_BOOL, BL_EMPTY);
    bl_value carried = tree_map(BL_TUPLE(refs.mask, refs.carry), carried_input, t->model);
    slicing at = {t, self->loop.reverse
                         ? operate(t, "Sub", BL_TUPLE(integer(t, self->loop.length - 1), count),
                                   BL_NONE, BL_INT64)
                         : count};
    bl_value result =
        translate_step(self, PACK(loop_state, bl_at(carried, 0), bl_at(carried, 1),
                                  tree_map(self->given.xs, slice_of, &at), self->given.shared));
    bl_value mask = UNPACK(loop_result, result).mask;
    bl_value again = copy_of(t, is_none(mask) ? goes_on : any_of(t, mask), BL_EMPTY);
    return onnx_end_subgraph(t->model, begun, present_leaves(BL_TUPLE(count, goes_on, carried)),
                             present_leaves(BL_TUPLE(again, result)));
}

static bl_value add_loop(const exported_loop *self, bl_value dtypes) {
    translation *t = self->outer;
    loop_state s = self->given;
    bl_value body = loop_body(self);
    t->model->label = "loop";
    bl_value most = integer(t, self->loop.length == UNBOUNDED ? INT64_MAX : self->loop.length);
    bl_value starts =
        is_none(s.mask) ? onnx_add_constant(t->model, bl_int(1), BL_BOOL) : any_of(t, s.mask);
    return onnx_add_operation(t->model, "Loop",
                              present_leaves(BL_TUPLE(most, starts, s.mask, s.carry)),
                              BL_DICT("body", body), dtypes);
}

/* A Loop stacks its ys in the order of its steps. */
static bl_value flipped(translation *t, bl_value wire) {
    TRY(wire);
    bl_value last = translate_operand(t, BL_TUPLE(-1));
    bl_value inputs = BL_TUPLE(wire, last, translate_operand(t, BL_TUPLE(-INT64_MAX)),
                               translate_operand(t, BL_TUPLE(0)), last);
    return operate(t, "Slice", inputs, BL_NONE, wire_of(wire)->dtype);
}

/* The node ------------------------------------------------------------------------------------- */

static bl_value wire_for(bl_value ref, void *t) {
    return translate_operand(t, ref);
}

static bl_value dtype_of(bl_value ref, void *unused) {
    (void)unused;
    return bl_dtype_of(ref);
}

bl_value translate_loop(translation *t, const graph_node *node) {
    exported_loop self = {t, loop_of_node(node)};
    bl_value like = graph_of(self.loop.body)->inputs;
    bl_value recorded = trace_for_export(trace_as_function(self.loop.body),
                                         tree_filled(tree_only(like, BL_NONE), like));
    TRY(recorded);
    TRY(graph_simplify(self.body = graph_of(recorded)));
    bl_value wires = tree_unflatten(like, tree_map(node->args[0], wire_for, t));
    TRY(wires);
    self.given = UNPACK(loop_state, wires);
    bl_value dtypes = tree_map(present_leaves(node->results), dtype_of, NULL);
    bool is_branch = !is_none(self.given.mask) && self.loop.length == 1;
    bl_value made = is_branch ? add_if(&self, dtypes) : add_loop(&self, dtypes), results = BL_EMPTY;
    TRY(made);
    size_t carried = count_present(BL_TUPLE(self.given.mask, self.given.carry));
    for (size_t i = 0, next = 0; i < item_count(node->results); i++) {
        bl_value wire = is_none(items_of(node->results)[i]) ? BL_NONE : bl_at(made, next++);
        bool flips = self.loop.reverse && !is_none(wire) && next > carried;
        results = tuple_append(results, flips ? flipped(t, wire) : wire);
    }
    return results;
}
