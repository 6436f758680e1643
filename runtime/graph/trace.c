#include "graph/trace.h"

#include "dispatch/restart.h"
#include "graph/recorder.h"
#include "graph/trust.h"
#include "value/tree.h"

#include <batchlift/ops.h>

typedef struct stand_ins {
    level *outer;          /* the level that was current */
    uint64_t first_serial; /* of the cells that are made inside */
    bool is_users;         /* its tensors keep their layouts, and show whether they require grad */
    bool tracks_arguments; /* all show that they do */
    bool zeroes_integers, may_guard;
    struct pairing {
        bl_value outside, stand_in; /* retained */
    } *captures;
    size_t count;
} stand_ins;

bool may_be_differentiated(void) {
    for (const level *at = level_current(); at; at = at->parent)
        if (at->type->own_versions)
            return true;
    return current_recording() && current_recording()->loops.is_differentiated;
}

/* Stand-ins ------------------------------------------------------------------------------------ */

static bl_value first_example(void *context) {
    bl_value plain = unwrap_fully(*(bl_value *)context);
    for (const cell *layer = cell_of(*(bl_value *)context); layer; layer = cell_of(layer->inner))
        if (layer->batched)
            plain = bl_select_int(plain, 0, 0);
    return meta_of(plain).zero
               ? bl_zeros(bl_shape(plain), bl_dtype_of(plain), BL_NONE, bl_device_of(plain))
               : bl_detach(plain);
}

static bl_value dense_example(void *context) {
    return bl_contiguous(first_example(context));
}

static bl_value zeroed_if_integer(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) && !is_floating(leaf) && !is_complex(leaf) &&
                   !meta_of(leaf).wrapped_number
               ? bl_zeros_like(leaf)
               : leaf;
}

static bl_value harmless_example(void *context) {
    return zeroed_if_integer(dense_example(context), NULL);
}

static bl_value new_stand_in(const stand_ins *self, bl_value tensor, bool tracked) {
    bl_value made = run_unseen(self->is_users          ? first_example
                               : self->zeroes_integers ? harmless_example
                                                       : dense_example,
                               &tensor);
    bool shows = self->is_users && shim_get_modes().grad &&
                 (is_floating(made) || is_complex(made)) &&
                 (tracked || requires_grad_anywhere(tensor));
    return !shows || shim_set_requires_grad(tensor_of(made)) ? made : fail_from_shim();
}

static bl_value argument_stand_in(bl_value leaf, void *context) {
    const stand_ins *self = context;
    return is_tensor(leaf) ? new_stand_in(self, leaf, self->tracks_arguments) : leaf;
}

static const struct pairing *find_pairing(const stand_ins *self, bl_value tensor) {
    for (size_t i = 0; i < self->count; i++)
        if (tensor_of(self->captures[i].outside) == tensor_of(tensor) ||
            tensor_of(self->captures[i].stand_in) == tensor_of(tensor))
            return &self->captures[i];
    return NULL;
}

bl_value stand_in_for(level *base, bl_value tensor) {
    stand_ins *self = ((recorder *)base)->stand_ins;
    const cell *wrapped = cell_of(tensor);
    if (!self->is_users || (wrapped && wrapped->serial >= self->first_serial))
        return tensor;
    const struct pairing *known = find_pairing(self, tensor);
    if (known)
        return value_hold(known->stand_in);
    level *previous = level_switch(self->outer);
    bl_value actual = admit(tensor);
    level_switch(previous);
    if (!is_tensor(actual) ||
        (bl_same(actual, tensor) && !wrapped && !requires_grad_anywhere(actual)))
        return actual;
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = base->outer_modes.grad;
    shim_set_modes(&modes);
    bl_value made = new_stand_in(self, actual, false);
    shim_set_modes(&saved);
    TRY(made);
    if (!grow_array(&self->captures, self->count, sizeof *self->captures))
        return OUT_OF_MEMORY;
    self->captures[self->count++] = (struct pairing){value_retain(tensor), value_retain(made)};
    return made;
}

/* The example may be one that never runs this op, so its failure means nothing. */
bl_value run_for_shapes(recorder *self, const op_record *op, const bl_value *args) {
    if (op->result_count == 0 && !op->written_params)
        return BL_EMPTY;
    bl_value harmless[OP_MAX_ARGS] = {0};
    level_switch(NULL);
    for (int i = 0; i < op->param_count; i++)
        harmless[i] = op->params[i].written
                          ? args[i]
                          : tree_map(unwrap(&self->base, args[i]), zeroed_if_integer, NULL);
    level_switch(&self->base);
    TRY(bl_tuple((size_t)op->param_count, harmless));
    return dispatch_below(&self->base, op, harmless);
}

/* Tracing -------------------------------------------------------------------------------------- */

static bl_value check_graph(const graph *g, bool may_guard) {
    if (!is_none(g->obstacle) || !is_none(g->doubts.unseen))
        return fail("%s", bl_as_string(is_none(g->obstacle) ? g->doubts.unseen : g->obstacle));
    if (g->doubts.kept != KEPT_NOTHING)
        return fail("the function holds on to a tensor");
    for (size_t i = 0; i < g->node_count; i++)
        if (g->has_groups || (g->nodes[i]->guard && !may_guard && !calls_function(g->nodes[i])))
            return fail("the function reads a tensor's values on the host");
    for (size_t i = 0; i < g->value_count; i++)
        if (g->values[i]->is_borrowed)
            return fail("the function makes a tensor over the host's memory");
    return BL_NONE;
}

/* What a function of ours captures is a constant of another trace. */
static void fix_captures(graph *g) {
    for (size_t i = 0; i < g->value_count; i++)
        if (g->values[i]->origin == FROM_CAPTURE)
            g->values[i]->origin = FROM_CONSTANT;
}

static bl_value take_captures_as_inputs(graph *g, const stand_ins *self) {
    bl_value *refs = scratch(2 * g->value_count, sizeof *refs), *tensors = refs + g->value_count;
    if (!refs)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < g->value_count; i++) {
        graph_value *value = g->values[i];
        if (value->origin != FROM_CAPTURE)
            continue;
        const struct pairing *known = find_pairing(self, value->tensor);
        refs[count] = value->ref;
        tensors[count++] = value_hold(known ? known->outside : value->tensor);
        value_release(value->tensor);
        value->tensor = BL_NONE;
        value->origin = FROM_INPUT;
    }
    bl_value inputs = tuple_append(g->inputs, bl_tuple(count, refs));
    TRY(inputs);
    value_release(g->inputs);
    g->inputs = value_retain(inputs);
    return bl_tuple(count, tensors);
}

static bl_value record_trace(recording_request *request, bl_value *captured) {
    stand_ins *self = request->stand_ins;
    TRY(request->args = tree_map(admit(request->args), argument_stand_in, self));
    self->first_serial = cell_next_serial();
    self->outer = level_switch(NULL);
    uint64_t granted = restart_save();
    restart_restore(0);
    bool again = false;
    bl_value trace = record_once(request, &again);
    restart_restore(granted);
    level_switch(self->outer);
    if (again)
        return fail("the function runs autograd itself");
    TRY(trace);
    graph *g = graph_of(trace);
    TRY(check_graph(g, self->may_guard));
    if (g->doubts.has_host_data && current_recording())
        current_recording()->has_host_data = true;
    if (captured)
        TRY(*captured = take_captures_as_inputs(g, self));
    fix_captures(g);
    TRY(graph_fingerprint(g, &g->fingerprint));
    return trace;
}

static bl_value trace_as(recording_request request, stand_ins self, bl_value *captured) {
    request.stand_ins = &self;
    bl_value taken = BL_NONE;
    bl_scope scope = bl_enter();
    bl_value trace = record_trace(&request, captured ? &taken : NULL);
    bl_value both = bl_leave(scope, BL_TUPLE(trace, taken));
    for (size_t i = 0; i < self.count; i++) {
        value_release(self.captures[i].outside);
        value_release(self.captures[i].stand_in);
    }
    memory_free(self.captures);
    if (captured)
        *captured = bl_at(both, 1);
    return bl_at(both, 0);
}

static recording_request inside_current(bl_value f, bl_value args) {
    const recording_level *outer = current_recording();
    return (recording_request){FOR_TRACE, f, args,
                               .loops = {.are_kept = true,
                                         .unrolls_short = !outer || outer->loops.unrolls_short,
                                         .is_differentiated = may_be_differentiated(),
                                         .saved_steps = outer ? outer->loops.saved_steps : 0}};
}

static recording_request lasting(bl_value f, bl_value args) {
    return (recording_request){
        FOR_TRACE, f, args,
        .loops = {.are_kept = true, .unrolls_short = true, .is_differentiated = true}};
}

/* A vmap inside checks indices before any op reaches the recorder. */
bl_value trace_closed(bl_value f, bl_value args) {
    bl_value trace = trace_as(inside_current(f, args), (stand_ins){0}, NULL);
    return bl_failed(trace) && failure_class(trace) != SHIM_OUT_OF_MEMORY
               ? trace_as(inside_current(f, args), (stand_ins){.zeroes_integers = true}, NULL)
               : trace;
}

bl_value trace_lasting(bl_value f, bl_value args) {
    return trace_as(lasting(f, args), (stand_ins){.may_guard = true}, NULL);
}

bl_value trace_body(bl_value f, bl_value args, bl_value *captured) {
    stand_ins self = {.is_users = true, .tracks_arguments = may_be_differentiated()};
    return trace_as(inside_current(f, args), self, captured);
}

bl_value trace_function(bl_value f, bl_value args, bl_value *captured) {
    return trace_as(lasting(f, args), (stand_ins){.is_users = true, .may_guard = true}, captured);
}

bl_value trace_for_export(bl_value f, bl_value args) {
    return trace_as((recording_request){FOR_EXPORT, f, args}, (stand_ins){0}, NULL);
}

size_t trace_value_count(void) {
    return ((const recorder *)current_recording())->g->value_count;
}

bool trace_has_custom_op(bl_value trace) {
    const graph *g = graph_of(trace);
    for (size_t i = 0; i < g->node_count; i++)
        if (!g->nodes[i]->op->builtin)
            return true;
    return false;
}

/* The casts that autocast made are among its nodes. */
bl_value trace_run(bl_value trace, bl_value args) {
    TRY(trace);
    TRY(args);
    for (int i = 0; i < MOST_BATCH_SIZES; i++)
        note_batch_size(graph_of(trace)->batch_sizes[i]);
    shim_modes saved = stop_autocast();
    bl_value result = graph_run(graph_of(trace), args);
    shim_set_modes(&saved);
    return result;
}

bl_value trace_as_function(bl_value trace) {
    return function_with_state(trace_run, trace);
}
