/* Starts and ends a recording: takes the function's arguments in, and its results out. */
#include "graph/recorder.h"

#include "aten/direct.h"
#include "dispatch/allocations.h"
#include "dispatch/random.h"
#include "dispatch/restart.h"
#include "graph/sharing.h"
#include "value/tree.h"

#include <batchlift/control.h>
#include <string.h>

/* How many steps of a while_loop reverse mode has room for at first, and how that grows. */
enum { FIRST_SAVED_STEPS = 8, SAVED_STEPS_GROWTH = 4 };

static bl_value wrap_input(bl_value leaf, void *context) {
    recorder *self = context;
    if (!is_tensor(leaf))
        return leaf;
    TRY(recorder_check_untracked(self, leaf, false));
    if (!shim_is_ordinary(tensor_of(leaf)) || meta_of(leaf).wrapped_number)
        return fail("the argument %s is not an ordinary dense tensor", describe(leaf));
    return recorder_wrap_outside(self, leaf, graph_add_value(self->g, FROM_INPUT, leaf));
}

static bl_value to_output(bl_value leaf, void *context) {
    recorder *self = context;
    if (is_tensor(leaf))
        TRY(recorder_check_untracked(self, leaf, !track_of(self, leaf)));
    /* Such an object, a pullback for one, may hold on to this call's tensors. */
    if (bl_kind_of(leaf) == BL_KIND_FUNCTION || bl_kind_of(leaf) == BL_KIND_OPAQUE)
        graph_obstruct(self->g, bl_string("the result holds a function or an object"));
    TRY(leaf = recorder_capture(leaf, self));
    /* An output that is a view must follow from its root's last contents, whose memory it shares.
     */
    for (track *at = track_of(self, leaf); at && at->source; at = at->source)
        at->writes = 0;
    return recorder_is_obstructed(self) ? BL_NONE : recorder_ref(leaf, self);
}

/* A function among the arguments may be the very one that will hold the graph. */
static bl_value to_input(bl_value leaf, void *self) {
    return bl_kind_of(leaf) == BL_KIND_FUNCTION ? BL_NONE : recorder_ref(leaf, self);
}

static bool written_has_alias(const recorder *self) {
    size_t count = 0;
    for (const track *root = self->outside; root; root = root->next_outside)
        count++;
    /* The written ones go in first, so a small position means one of them. */
    memory_set seen = memory_set_new(count);
    for (int written = 1; written >= 0; written--) {
        for (const track *root = self->outside; root; root = root->next_outside) {
            size_t first =
                written != is_none(root->backup) ? memory_set_add(&seen, root->outside) : 0;
            if (first > 0 && first <= self->g->write_count)
                return true;
        }
    }
    return false;
}

static bl_value record_function(recorder *self, bl_value f, bl_value args) {
    graph *g = self->g;
    TRY(args = tree_map(admit(args), wrap_input, self));
    bl_value inputs = tree_map(args, to_input, self), leaves = bl_tree_leaves(inputs);
    TRY(leaves);
    g->inputs = value_retain(inputs);
    for (size_t i = 0; i < item_count(leaves); i++)
        if (is_tensor(items_of(leaves)[i]))
            graph_value_of(g, items_of(leaves)[i])->index = i;
    bl_value result = admit(bl_apply(f, args)), outputs = tree_map(result, to_output, self);
    TRY(outputs);
    g->outputs = value_retain(outputs);
    for (const track *root = self->outside; root; root = root->next_outside) {
        if (is_none(root->backup))
            continue;
        if (!grow_array(&g->writes, g->write_count, sizeof *g->writes))
            return OUT_OF_MEMORY;
        g->writes[g->write_count++] = (graph_write){root->first, graph_value_of(g, root->ref)};
    }
    if (g->write_count && written_has_alias(self))
        graph_obstruct(g, bl_string("a tensor that is written to has an alias outside"));
    check_borrowed(self);
    recorder_is_obstructed(self);
    return unwrap(&self->base, result);
}

static bl_value open_recorder(const recording_request *request, graph *g, recorder **self) {
    if (!g)
        return OUT_OF_MEMORY;
    TRY(runtime_start());
    level *base;
    TRY(level_open(recorder_type(request), sizeof **self, &base));
    *self = (recorder *)base;
    (*self)->purpose = request->purpose;
    (*self)->stand_ins = request->stand_ins;
    (*self)->told.loops = request->loops;
    (*self)->told.is_tracing = request->stand_ins != NULL;
    (*self)->told.stops_grad_mode = request->purpose == FOR_EXPORT;
    (*self)->g = g;
    (*self)->allocation_mark = allocations_watch();
    return BL_NONE;
}

/* The caller may go on looking at it until release_recorder. */
static void close_recorder(recorder *self, bool undo) {
    track *tracks = self->tracks;
    self->g = NULL;
    allocations_unwatch();
    memory_free((void *)self->outside_by_id);
    level_retain(&self->base);
    level_close(&self->base);
    for (track *next; tracks; tracks = next) {
        next = tracks->next;
        if (undo && !is_none(tracks->backup))
            undo_writes(tracks);
        value_release(tracks->outside);
        value_release(tracks->backup);
        memory_free(tracks);
    }
}

static void release_recorder(recorder *self) {
    release_outside_cells(self);
    value_release(self->told.unseen);
    value_release(self->told.loops.failure);
    value_release(self->marks);
    level_release(&self->base);
}

/* After a run in which loops were kept: whether to record again, and how. */
static bool reconsider_loops(recording_request *request, const kept_loops *seen, bl_value given) {
    if (request->stand_ins || !seen->were_met || failure_class(given) == SHIM_OUT_OF_MEMORY ||
        failure_class(given) == SHIM_NEEDS_AUTOGRAD ||
        (is_none(seen->failure) && !bl_failed(given)))
        return false;
    request->loops.saved_steps *= SAVED_STEPS_GROWTH;
    request->loops.are_kept = failure_class(seen->failure) == SHIM_GUARD_FAILED &&
                              request->loops.saved_steps <= BL_MAX_SCAN_LENGTH;
    request->why_unrolled = bl_string(bl_message(is_none(seen->failure) ? given : seen->failure));
    return true;
}

bl_value record_once(recording_request *request, bool *again) {
    bl_value object = graph_new();
    graph *g = graph_of(object);
    recorder *self;
    TRY(open_recorder(request, g, &self));
    self->detaches =
        !request->result && !self->base.outer_modes.grad && request->purpose != FOR_TRACE;
    bl_scope scope = bl_enter();
    bl_value given = bl_leave(scope, record_function(self, request->f, request->args));
    if (request->stand_ins && !is_none(self->told.loops.failure)) /* the function has caught it */
        given = value_hold(self->told.loops.failure);
    if (bl_failed(given) && self->met_tracked)
        given = with_failure_class(given, SHIM_NEEDS_AUTOGRAD);
    *again = restart_is_due() || reconsider_loops(request, &self->told.loops, given);
    close_recorder(self, !request->result || bl_failed(given) || *again);
    if (bl_failed(given) || *again || request->stand_ins)
        random_rewind_all(self->marks);
    if (!bl_failed(given) && !*again)
        gather_doubts(self, g);
    bool hoists = self->has_drawn || self->told.has_groups;
    memcpy(g->batch_sizes, self->told.batch_sizes, sizeof g->batch_sizes);
    g->has_groups = self->told.has_groups;
    g->generators = value_retain(self->marks);
    g->why_unrolled = request->loops.are_kept ? BL_NONE : value_retain(request->why_unrolled);
    release_recorder(self);
    TRY(given);
    if (request->result)
        *request->result = given;
    graph_prune(g);
    TRY(hoists ? graph_hoist_guards(g) : BL_NONE);
    return object;
}

bl_value graph_record(graph_purpose purpose, bl_value f, bl_value args, bl_value *result) {
    if (level_current())
        return fail("a function cannot be recorded inside %s", level_current()->type->name);
    recording_request request = {purpose, f, args, result};
    request.loops = (kept_loops){.are_kept = purpose != FOR_UNROLLED_REPLAY,
                                 .unrolls_short = purpose == FOR_REPLAY,
                                 .saved_steps = purpose == FOR_REPLAY ? FIRST_SAVED_STEPS : 0};
    uint64_t granted = restart_save();
    bl_value recorded;
    for (bool again = true; again;) {
        again = false;
        recorded = record_once(&request, &again);
    }
    restart_restore(granted);
    return recorded;
}

bl_value graph_extend(graph *g, bl_value (*build)(graph *g, void *context), void *context) {
    recorder *self;
    TRY(open_recorder(&(recording_request){FOR_REPLAY}, g, &self));
    self->building = true;
    bl_scope scope = bl_enter();
    bl_value refs = bl_leave(scope, tree_map(admit(build(g, context)), to_output, self));
    if (!bl_failed(refs) && recorder_is_obstructed(self))
        refs = fail("cannot extend the graph: %s", bl_as_string(g->obstacle));
    close_recorder(self, false);
    release_recorder(self);
    return refs;
}
