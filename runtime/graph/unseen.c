/* Finds what a function did out of the recorder's sight: tensors that it got without an op, and
 * tensors that it kept. */
#include "graph/recorder.h"

#include "aten/direct.h"
#include "dispatch/allocations.h"
#include "dispatch/host.h"
#include "graph/signature.h"

static uint64_t contents_hash(bl_value tensor) {
    signature sum = {0};
    note_failure(signature_add_contents(&sum, tensor));
    return sum.hash;
}

/* Borrowed memory outlasts the call, so a replay reads it again, as it does any capture. */
bl_value track_host_data(recorder *self, bl_value fresh, track **made) {
    graph *g = self->g;
    bool borrowed = self->purpose != FOR_EXPORT && !shim_owns_memory(tensor_of(fresh));
    bl_value source = borrowed ? graph_capture(g, fresh, FROM_CAPTURE)
                               : graph_capture(g, unseen_copy(fresh), FROM_CONSTANT);
    TRY(track_root(self, graph_add_call(g, "clone", BL_TUPLE(source), fresh), made));
    self->told.has_host_data = true;
    if (borrowed) {
        graph_value_of(g, source)->is_borrowed = true;
        (*made)->borrowed = graph_value_of(g, source);
        (*made)->borrowed_hash = contents_hash(fresh);
    }
    return BL_NONE;
}

void check_borrowed(recorder *self) {
    for (const track *at = self->tracks; at; at = at->next)
        if (at->borrowed &&
            (at->writes > 0 || contents_hash(at->borrowed->tensor) != at->borrowed_hash))
            graph_obstruct(self->g, bl_string("the function writes to the host's memory"));
}

static void note_unseen(graph *g, const char *reason) {
    if (is_none(g->doubts.unseen))
        g->doubts.unseen = value_retain(bl_string(reason));
}

static bool is_from_other_thread(const recorder *self, bl_value tensor) {
    const char *first;
    return shim_const_data(tensor_of(tensor), (const void **)&first) && first &&
           allocated_elsewhere(self->allocation_mark,
                               first - meta_of(tensor).offset * (int64_t)dtype_size(tensor));
}

/* A capture that nobody else holds came to be during the call, without an op on this thread.
 * libtorch makes 0-dim tensors of numbers that way. */
static void settle_captures(const recorder *self, graph *g) {
    for (size_t i = 0; i < g->value_count; i++) {
        graph_value *value = g->values[i];
        if (value->origin != FROM_CAPTURE || value->is_borrowed)
            continue;
        if (is_from_other_thread(self, value->tensor))
            note_unseen(g, "the function takes a tensor that another thread has just made");
        if (!shim_is_last_holder(tensor_of(value->tensor)))
            continue;
        bool written = false;
        for (size_t w = 0; w < g->write_count; w++)
            written |= g->writes[w].target == value;
        if (written || !shim_owns_memory(tensor_of(value->tensor)))
            graph_obstruct(g, bl_string("the function makes a tensor over the host's memory"));
        if (bl_rank(value->tensor) > 0)
            note_unseen(g, "the function takes a tensor that was made for this call without an op");
        g->doubts.has_host_data = true;
        value->origin = FROM_CONSTANT;
    }
}

/* Each cell holds the level once, and so does the caller. */
static kept_tensors find_kept(const recorder *self) {
    if ((size_t)self->base.references > 1 + self->outside_cell_count)
        return KEPT_COMPUTED;
    for (size_t i = 0; i < self->outside_cell_count; i++)
        if (self->outside_cells[i].wrapped->references > 1)
            return KEPT_ARGUMENTS;
    return KEPT_NOTHING;
}

void gather_doubts(recorder *self, graph *g) {
    int effort = 0;
    while (find_kept(self) != KEPT_NOTHING && collect_garbage(effort))
        effort++;
    g->doubts = (graph_doubts){find_kept(self), self->told.met_leftover, self->told.has_host_data,
                               value_retain(self->told.unseen)};
    for (size_t i = 0; i < self->outside_cell_count; i++)
        self->outside_cells[i].root->is_kept |= self->outside_cells[i].wrapped->references > 1;
    release_outside_cells(self);
    settle_captures(self, g);
}

void release_outside_cells(recorder *self) {
    while (self->outside_cell_count > 0)
        cell_release(self->outside_cells[--self->outside_cell_count].wrapped);
    memory_free(self->outside_cells);
    self->outside_cells = NULL;
}
