/* A loop's way down through the levels, to a node of the recording. */
#include "control/loop.h"

#include "dispatch/deferred.h"
#include "graph/signature.h"
#include "ops/registry.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <inttypes.h>

typedef struct packed_loop {
    bl_value body, length, reverse, is_merged, must_finish;
} packed_loop;

bl_value loop_pack(const loop *self) {
    return PACK(packed_loop, self->body, bl_int(self->length), bl_bool(self->reverse),
                bl_bool(self->is_merged), bl_bool(self->must_finish));
}

loop loop_unpack(bl_value packed) {
    packed_loop parts = UNPACK(packed_loop, packed);
    return (loop){parts.body, bl_as_int(parts.length), bl_as_int(parts.reverse) != 0,
                  bl_as_int(parts.is_merged) != 0, bl_as_int(parts.must_finish) != 0};
}

static bl_value first_slice(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_select_int(leaf, 0, 0);
}

bl_value first_step(bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    return PACK(loop_state, s.mask, s.carry, tree_map(s.xs, first_slice, NULL), s.shared);
}

/* What compile has kernels for cannot fail, unless by an integer or in a check of its own. */
bool body_may_fail(bl_value body) {
    const graph *g = graph_of(body);
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        if (node->is_view)
            continue;
        const op_record *op = node->op->form == FORM_IN_PLACE ? node->op->base : node->op;
        if (node->effect || op == &graph_loop_op ||
            !(registry_find(RULES_LANES, op) || registry_find(RULES_LOWERING, op)))
            return true;
        for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
            if (!is_floating(walk.tensor) && !meta_of(walk.tensor).wrapped_number &&
                dtype_code(walk.tensor) != dtype_code(BL_BOOL))
                return true;
    }
    return false;
}

bl_value loop_outcome(bl_value outcome) {
    recording_level *recording = current_recording();
    if (recording && bl_failed(outcome) && is_none(recording->loops.failure))
        recording->loops.failure = value_retain(outcome);
    return outcome;
}

/* The node ------------------------------------------------------------------------------------- */

typedef struct node_state {
    bl_value loop, runner;
} node_state;

static bl_value run_node(bl_value state, bl_value tensors) {
    node_state node = UNPACK(node_state, state);
    loop self = loop_unpack(node.loop);
    bl_value args = tree_unflatten(graph_of(self.body)->inputs, tensors);
    return bl_tree_leaves(level_current() ? loop_call(&self, args) : bl_apply(node.runner, args));
}

loop loop_of_node(const graph_node *node) {
    return loop_unpack(UNPACK(node_state, function_state(node->args[1], run_node)).loop);
}

static bl_value stacked_outline(bl_value ref, void *length) {
    if (is_none(ref))
        return ref;
    dims sizes = sizes_of(ref);
    dims_insert(&sizes, 0, *(const int64_t *)length);
    return bl_expand(ref, dims_value(&sizes));
}

static bl_value result_outlines(void *context) {
    const loop *self = context;
    loop_result step = UNPACK(loop_result, graph_of(self->body)->outputs);
    return PACK(loop_result, step.mask, step.carry,
                tree_map(step.ys, stacked_outline, (void *)&self->length));
}

static bl_value title_of(const loop *self, bool has_mask) {
    size_t nodes = graph_of(self->body)->node_count;
    if (self->must_finish)
        return bl_string("a check that a while_loop has finished");
    if (!has_mask)
        return format_string("scan of %" PRId64 " steps, with %zu ops", self->length, nodes);
    return format_string("%s, with %zu ops%s", self->length == 1 ? "branch" : "while_loop", nodes,
                         self->is_merged ? " that cannot fail" : "");
}

static bl_value add_node(const loop *self, bl_value state) {
    const graph *body = graph_of(self->body);
    bl_value packed = loop_pack(self), like = run_unseen(result_outlines, (void *)self);
    signature sum = {0};
    signature_add_word(&sum, body->fingerprint);
    for (size_t i = 1; i < item_count(packed); i++)
        signature_add_tree(&sum, items_of(packed)[i], OUTLINE);
    loop_node node = {function_with_state(run_node, PACK(node_state, packed, loop_runner(self))),
                      title_of(self, !is_none(UNPACK(loop_state, state).mask)),
                      bl_tree_leaves(like), sum.hash, .guards = self->must_finish};
    for (size_t i = 0; i < body->node_count; i++) {
        node.may_fail |= body->nodes[i]->effect;
        node.guards |= body->nodes[i]->guard;
    }
    TRY(node.results_like);
    return tree_unflatten(like, graph_record_loop(&node, bl_tree_leaves(state)));
}

/* The way down --------------------------------------------------------------------------------- */

typedef struct call_below {
    const loop *loop;
    bl_value state;
} call_below;

static bl_value run_below(void *context) {
    const call_below *call = context;
    return loop_call(call->loop, call->state);
}

static bl_value at_derivative(derivative_level *at, const loop *self, bl_value state) {
    if (at->base.type->serves_host)
        return fail("the function runs autograd itself");
    if (count_present(tracked_at(at, state)) > 0)
        return at->forward ? loop_at_jvp(at, self, state) : loop_at_grad(at, self, state);
    call_below call = {self, unwrap(&at->base, state)};
    return wrap_results(&at->base, derivative_below(at, run_below, &call));
}

static bl_value run_at(level *at, const loop *self, bl_value state) {
    TRY(self->body);
    TRY(state = admit(state));
    TRY(deferred_before_function());
    if (!is_none(graph_of(self->body)->generators))
        return fail("a loop or a branch draws random numbers");
    if (trace_has_custom_op(self->body))
        return fail("a loop or a branch calls a custom op");
    if (!at)
        return bl_apply(loop_runner(self), state);
    if (at->type->records)
        return add_node(self, state);
    if (as_derivative(at))
        return at_derivative(as_derivative(at), self, state);
    if (as_batch(at))
        return loop_at_vmap(as_batch(at), self, state);
    level_switch(at->parent);
    bl_value result = loop_call(self, state);
    level_switch(at);
    return wrap_results(at, result);
}

bl_value loop_call(const loop *self, bl_value state) {
    bl_scope scope = bl_enter();
    return loop_outcome(bl_leave(scope, run_at(level_current(), self, state)));
}
