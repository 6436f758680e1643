/* The recording level: runs each op, and adds it to the graph. */
#include "graph/recorder.h"

#include "aten/direct.h"
#include "dispatch/probe.h"
#include "dispatch/random.h"
#include "dispatch/restart.h"
#include "ops/registry.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* One op on its way through the recorder. */
typedef struct call {
    recorder *self;
    const op_record *op;
    bl_value args[OP_MAX_ARGS]; /* wrappers at this level, numbers aside */
    bl_value refs[OP_MAX_ARGS];
    uint64_t written;
    bl_value results; /* the node's, or none for views */
    size_t next;
} call;

bool recorder_is_obstructed(recorder *self) {
    if (self->told.was_read)
        graph_obstruct(self->g, bl_string("the function reads a tensor's memory on the host"));
    if (self->told.was_bypassed)
        graph_obstruct(self->g, bl_string("the function computes on another thread, or by custom "
                                          "rules for the host's autograd"));
    return !is_none(self->g->obstacle);
}

static bool note_read(const cell *wrapped) {
    ((recorder *)wrapped->owner)->told.was_read = true;
    return true;
}

static bl_value detached_from_host(void *tensor) {
    return bl_detach(*(bl_value *)tensor);
}

static bl_value wrap_tracked(recorder *self, bl_value inner, const track *known) {
    if (self->detaches && shim_requires_grad(tensor_of(inner)))
        TRY(inner = run_unseen(detached_from_host, &inner));
    bl_value wrapper = wrap(&self->base, inner, false);
    TRY(wrapper);
    cell_of(wrapper)->may_leave = true;
    cell_of(wrapper)->tag = (intptr_t)known;
    if (is_none(known->root->outside))
        return wrapper;
    if (!grow_array(&self->outside_cells, self->outside_cell_count, sizeof(outside_cell)))
        return OUT_OF_MEMORY;
    self->outside_cells[self->outside_cell_count++] =
        (outside_cell){cell_retain(cell_of(wrapper)), known->root->first};
    return wrapper;
}

bl_value recorder_wrap_outside(recorder *self, bl_value tensor, bl_value ref) {
    track *root;
    TRY(track_root(self, ref, &root));
    root->outside = root->first->origin == FROM_INPUT ? tensor : root->first->tensor;
    root->outside = value_retain(self->building ? tensor : root->outside);
    root->next_outside = self->outside;
    self->outside = root;
    while (self->outside_id_count <= root->first->id) {
        if (!grow_array((void *)&self->outside_by_id, self->outside_id_count, sizeof(track *)))
            return OUT_OF_MEMORY;
        self->outside_by_id[self->outside_id_count++] = NULL;
    }
    self->outside_by_id[root->first->id] = root;
    return wrap_tracked(self, tensor, root);
}

bl_value recorder_capture(bl_value leaf, void *context) {
    recorder *self = context;
    if (!is_tensor(leaf) || track_of(self, leaf) || meta_of(leaf).wrapped_number)
        return leaf;
    const graph_value *known = graph_value_of(self->g, leaf);
    if (known && known->id < self->outside_id_count && self->outside_by_id[known->id])
        return wrap_tracked(self, leaf, self->outside_by_id[known->id]);
    if (shim_is_ordinary(tensor_of(leaf)))
        return recorder_wrap_outside(self, leaf, graph_capture(self->g, leaf, FROM_CAPTURE));
    graph_obstruct(self->g, format_string("%s is not an ordinary dense tensor", describe(leaf)));
    return leaf;
}

bl_value recorder_ref(bl_value leaf, void *context) {
    recorder *self = context;
    if (!is_tensor(leaf))
        return leaf;
    track *known = track_of(self, leaf);
    return known ? track_contents(self, known) : graph_capture(self->g, leaf, FROM_CONSTANT);
}

/* The wrappers hide tensors from the host's autograd, so a function that needs it cannot go on. */
bl_value recorder_check_untracked(recorder *self, bl_value tensor, bool detached) {
    bool grad = self->base.outer_modes.grad || shim_get_modes().grad;
    /* A wrapper shows its inner tensor's state, unless the function itself has asked for more. */
    const cell *ours = cell_at(&self->base, tensor);
    bool asked = ours && !shim_requires_grad(tensor_of(ours->inner));
    if (asked && shim_requires_grad(tensor_of(tensor)))
        TRY(restart_request());
    if (self->purpose == FOR_TRACE && !asked) /* a node does not say in which mode it ran */
        return shim_requires_grad(tensor_of(tensor)) && !detached && !shim_get_modes().grad
                   ? fail("the function computes with grad mode off")
                   : BL_NONE;
    if (!shim_requires_grad(tensor_of(tensor)) ||
        !(asked || (grad && !detached && !self->detaches)))
        return BL_NONE;
    self->met_tracked |= !asked;
    return fail("%s requires grad; detach it, or turn grad mode off", describe(tensor));
}

static bl_value pass_on(recorder *self, const op_record *op, const bl_value *args) {
    bl_value results = dispatch_below(&self->base, op, args);
    if (bl_failed(results) && self->stand_ins)
        results = run_for_shapes(self, op, args);
    /* The function may go on without it, although it would work on other elements. */
    if (bl_failed(results) && !op->is_view)
        graph_obstruct(self->g, format_string("%s fails", op->name));
    TRY(results);
    TRY(show_written_shapes(&self->base, op, args));
    return with_written_results(op, args, results);
}

/* Past an obstacle nothing is recorded, but writes may still have to be undone. */
static bl_value pass_unrecorded(recorder *self, const op_record *op, const bl_value *args) {
    if (self->stand_ins && recorder_is_obstructed(self))
        return fail("%s", bl_as_string(self->g->obstacle));
    TRY(back_up_written(self, op, args));
    return pass_on(self, op, args);
}

static bl_value add_full(graph *g, bl_value filler, bl_value example) {
    bl_value args =
        BL_TUPLE(bl_shape(example), filler, bl_dtype_of(example), BL_NONE, bl_device_of(example));
    return BL_TUPLE(graph_add_call(g, "full", args, example));
}

static bl_value add_node(recorder *self, const op_record *op, const bl_value *refs,
                         uint64_t written, bl_value examples) {
    TRY(examples);
    bl_value only = item_count(examples) == 1 ? items_of(examples)[0] : BL_NONE;
    bl_value filler = meta_of(only).zero             ? bl_int(0)
                      : op->facts.filler && !written ? op->facts.filler(op, refs)
                                                     : BL_NONE;
    if (!is_none(filler))
        return add_full(self->g, filler, only);
    bl_value results = graph_add_node(self->g, op, refs, examples);
    TRY(results);
    graph_node *node = self->g->nodes[self->g->node_count - 1];
    node->written = written;
    node->guard = op_shape_varies(op, refs);
    for (size_t i = 0; i < item_count(results) && !op_is(op, GIVES_SIZES); i++)
        node->guard |= !is_tensor(items_of(results)[i]) && !is_none(items_of(results)[i]);
    node->draws = op_draws(op, refs) || !op->builtin;
    node->effect =
        node->guard || node->draws || item_count(results) == 0 || op_is(op, CHECKS_INDICES);
    self->has_drawn |= node->draws;
    self->told.replays_draws = self->has_drawn && self->purpose != FOR_EXPORT;
    return results;
}

/* The results of a write's functional op, like `examples`; none if it has none that fits. */
static bl_value add_functional(call *c, bl_value examples) {
    const op_record *op = c->op, *base = op->base;
    if ((op->form != FORM_IN_PLACE && op->form != FORM_OUT) || op_draws(op, c->args) ||
        op_is_composite(base) || op_is(op, ADDS_TO_OUT) ||
        op_input_count(op) != base->param_count ||
        (size_t)base->result_count != item_count(examples) || op_shape_varies(base, c->args))
        return BL_NONE;
    bool obvious = op->form == FORM_IN_PLACE && op_is(base, KEEPS_OUTLINE);
    bl_value probed = obvious ? BL_NONE : probe(base, c->args, false);
    for (size_t i = 0; !obvious && i < item_count(examples); i++) {
        const outline *found = bl_failed(probed) ? NULL : outline_at(probed, i);
        dims sizes = found ? outline_sizes(found) : (dims){0};
        if (!found || !bl_same(found->dtype, bl_dtype_of(items_of(examples)[i])) ||
            !bl_same(dims_value(&sizes), bl_shape(items_of(examples)[i])))
            return BL_NONE;
    }
    return add_node(c->self, base, c->refs, 0, examples);
}

static bl_value prepare_writes(call *c) {
    c->written = op_writes(c->op, c->args);
    for (tensor_walk walk = walk_tensors(c->op, c->args); c->written && next_tensor(&walk);) {
        const track *known = c->written >> walk.param & 1 ? track_of(c->self, walk.tensor) : NULL;
        if (!known || is_none(known->root->outside) || !is_none(known->root->backup))
            continue;
        if (c->self->building)
            return fail("a graph's ref cannot be written to");
        if (c->self->stand_ins)
            return fail("the function writes to a tensor from outside it");
        TRY(back_up(known->root));
    }
    return BL_NONE;
}

static bl_value record_writes(call *c) {
    for (tensor_walk walk = walk_tensors(c->op, c->args); next_tensor(&walk);) {
        if (!(c->written >> walk.param & 1))
            continue;
        track *known = track_of(c->self, walk.tensor);
        bl_value ref = bl_at(c->results, c->next++);
        if (known && bl_same(bl_shape(known->ref), bl_shape(ref))) {
            TRY(track_write(c->self, known, ref));
        } else if (known && bl_numel(known->root->ref) == 0 && is_none(known->root->outside)) {
            TRY(track_root(c->self, ref, &known)); /* an out= tensor has got its size */
            cell_of(walk.tensor)->tag = (intptr_t)known;
        } else {
            graph_obstruct(c->self->g, format_string("%s resizes a tensor", c->op->name));
        }
    }
    return BL_NONE;
}

static bl_value wrap_result(bl_value leaf, void *context) {
    call *c = context;
    if (track_of(c->self, leaf)) /* a written argument */
        return leaf;
    size_t index = c->next++;
    if (!is_tensor(leaf) || recorder_is_obstructed(c->self))
        return leaf;
    track *made = NULL;
    if (is_none(c->results))
        TRY(track_view(c->self, c->op, c->refs, track_of(c->self, c->args[0]), leaf, index, &made));
    else
        TRY(track_root(c->self, bl_at(c->results, index), &made));
    return made ? wrap_tracked(c->self, leaf, made) : leaf;
}

/* Whether the results are views of the first argument. Notes those that cannot be recorded. */
static bool gives_views(call *c, bl_value examples) {
    bool views = false;
    for (size_t i = 0; i < item_count(examples); i++) {
        bl_value result = items_of(examples)[i];
        bool aliases = !c->written && aliases_argument(c->op, c->args, result);
        views |= aliases;
        if (is_tensor(result) &&
            (!meta_of(result).dense || meta_of(result).wrapped_number ||
             (aliases && !(track_of(c->self, c->args[0]) && share_memory(result, c->args[0])))))
            graph_obstruct(c->self->g, format_string("%s gives a sparse tensor, or an alias that "
                                                     "cannot be followed",
                                                     c->op->name));
    }
    return views;
}

/* A replay has autocast off, which would change an op whose kernel calls one that it acts on. */
static void check_autocast(const call *c, bl_value examples) {
    if (shim_thread_is_ordinary() || c->written || op_draws(c->op, c->args))
        return;
    shim_modes saved = stop_autocast();
    bl_value probed = probe(c->op, c->args, false);
    shim_set_modes(&saved);
    for (size_t i = 0; i < item_count(examples); i++) {
        const outline *found = bl_failed(probed) ? NULL : outline_at(probed, i);
        if (is_tensor(items_of(examples)[i]) &&
            !(found && bl_same(found->dtype, bl_dtype_of(items_of(examples)[i]))))
            graph_obstruct(c->self->g, format_string("autocast acts inside %s", c->op->name));
    }
}

static bl_value record_call(call *c) {
    recorder *self = c->self;
    for (int i = 0; i < c->op->param_count; i++)
        TRY(c->refs[i] = c->op->tensor_params >> i & 1 ? tree_map(c->args[i], recorder_ref, self)
                                                       : c->args[i]);
    TRY(prepare_writes(c));
    bl_value results = pass_on(self, c->op, c->args);
    bl_value examples = unwrap(&self->base, flat_results(c->op, c->written, c->args, results));
    TRY(examples);
    bool views = gives_views(c, examples);
    if (!views)
        check_autocast(c, examples);
    if (recorder_is_obstructed(self))
        return results;
    if (c->written && self->purpose != FOR_TRACE) /* some functional forms have no derivative */
        TRY(c->results = add_functional(c, examples));
    if (!views && is_none(c->results))
        TRY(c->results = add_node(self, c->op, c->refs, c->written, examples));
    TRY(record_writes(c));
    return tree_map(results, wrap_result, c);
}

static bl_value record_host_data(recorder *self, bl_value fresh) {
    track *made;
    TRY(track_host_data(self, fresh, &made));
    return wrap_tracked(self, fresh, made);
}

/* Why an op cannot be recorded, or NULL. */
static const char *objection(const call *c) {
    const op_record *op = c->op;
    const track *first = op->param_count ? track_of(c->self, c->args[0]) : NULL;
    if (c->self->g->node_count >= GRAPH_MAX_NODES)
        return "is one call too many for a graph";
    if (!is_ordinary_but_for_autocast())
        return "runs under a dispatch mode";
    if (op->traits & SHIM_IN_PLACE_VIEW || op_is(op, REBINDS))
        return op->base && op->base->is_view && first &&
                       !(first == first->root && !is_none(first->outside))
                   ? NULL
                   : "changes a tensor's shape or memory";
    if (op_is(op, COUNTS_IN_MEMORY) && !op->is_view &&
        !(first && !first->source && is_none(first->outside) && meta_of(c->args[0]).contiguous))
        return "depends on how memory is laid out";
    return NULL;
}

static bl_value run_op(level *base, const op_record *op, const bl_value *args) {
    recorder *self = (recorder *)base;
    if (op_draws(op, args))
        TRY(random_mark_first(&self->marks, op, args));
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        TRY(recorder_check_untracked(self, walk.tensor, op_is(op, DETACHES)));
    if (recorder_is_obstructed(self) || op_is(op, READS_METADATA))
        return pass_unrecorded(self, op, args);
    if (op_is(op, ADOPTS_FRESH) && meta_of(args[0]).dense && !track_of(self, args[0]))
        return record_host_data(self, args[0]);
    call c = {self, op};
    for (int i = 0; i < op->param_count; i++)
        TRY(c.args[i] =
                op->tensor_params >> i & 1 ? tree_map(args[i], recorder_capture, self) : args[i]);
    const char *reason = objection(&c);
    if (reason)
        graph_obstruct(self->g, format_string("%s %s", op->name, reason));
    if (recorder_is_obstructed(self))
        return pass_unrecorded(self, op, args);
    if (op_autocasts(op, c.args)) /* the casts are recorded, and then the op on what they give */
        return call_libtorch(op, c.args, SHIM_ENTER_AUTOCAST);
    if (op->form == FORM_IN_PLACE_VIEW) {
        bl_value view = run_op(base, op->base, args);
        TRY(view);
        return track_of(self, view) ? rewrap(args[0], cell_of(view))
                                    : pass_unrecorded(self, op, args);
    }
    /* On wrappers, some out= composites rebind their result instead of writing to it. */
    bool decomposed = op_is_composite(op) && op_input_count(op) == op->param_count &&
                      !(op->traits & SHIM_CPU_KERNEL) && !op_is(op, STAYS_WHOLE) &&
                      !(self->purpose == FOR_TRACE && registry_find(RULES_DERIVATIVE, op));
    return with_written_results(op, args,
                                decomposed ? call_composite(op, c.args) : record_call(&c));
}

/* What a stand-in is taken for after a loop, on whose elements the loop might never end. */
static bl_value placeholder(bl_value like, void *tracked) {
    if (!is_tensor(like))
        return like;
    bl_value zeros = bl_zeros(bl_shape(like), bl_dtype_of(like), BL_NONE, bl_device_of(like));
    if (!*(bool *)tracked || !(is_floating(like) || is_complex(like)) || bl_failed(zeros))
        return zeros;
    return shim_set_requires_grad(tensor_of(zeros)) ? bl_clone(zeros) : fail_from_shim();
}

static bl_value run_loop(void *context) {
    const call *c = context;
    return bl_apply(c->args[1], unwrap(&c->self->base, c->args[0]));
}

bl_value graph_record_loop(const loop_node *loop, bl_value tensors) {
    recorder *self = (recorder *)level_current();
    bool tracked = false;
    for (tensor_walk walk = walk_tensors(&graph_loop_op, &tensors); next_tensor(&walk);) {
        TRY(recorder_check_untracked(self, walk.tensor, false));
        tracked |= requires_grad_anywhere(walk.tensor);
    }
    call c = {self, &graph_loop_op, {tree_map(tensors, recorder_capture, self), loop->function}};
    bl_value refs[] = {tree_map(c.args[0], recorder_ref, self), loop->function, loop->title,
                       bl_int((int64_t)loop->fingerprint)};
    TRY(bl_tuple(COUNT_OF(refs), refs));
    level_switch(NULL);
    bl_value results = self->stand_ins ? tree_map(loop->results_like, placeholder, &tracked)
                                       : run_unseen(run_loop, &c);
    level_switch(&self->base);
    if (bl_failed(results) || recorder_is_obstructed(self))
        return results;
    TRY(c.results = graph_add_node(self->g, &graph_loop_op, refs, results));
    graph_node *node = self->g->nodes[self->g->node_count - 1];
    node->guard = loop->guards;
    node->effect = loop->guards || loop->may_fail;
    return tree_map(results, wrap_result, &c);
}

static void see_function(level *base, bl_value f, bl_value args) {
    (void)f, (void)args;
    graph_obstruct(((recorder *)base)->g, bl_string("the function has custom rules inside"));
}

const level_type *recorder_type(const recording_request *request) {
    static const level_type compiling = {
        .name = "compile", .run = run_op, .readable = note_read, .records = true};
    static const level_type exporting = {
        .name = "export", .run = run_op, .readable = note_read, .records = true};
    static const level_type tracing = {.name = "trace",
                                       .run = run_op,
                                       .substitute = stand_in_for,
                                       .readable = note_read,
                                       .see_function = see_function,
                                       .records = true};
    return request->stand_ins ? &tracing : request->purpose == FOR_EXPORT ? &exporting : &compiling;
}
