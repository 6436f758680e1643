/* What the recorder's files share. */
#ifndef GRAPH_RECORDER_H
#define GRAPH_RECORDER_H

#include "dispatch/dispatch.h"
#include "graph/edit.h"

/* What the graph knows of one tensor, whose contents change as it or an alias is written to. */
typedef struct track {
    bl_value ref;       /* its contents, as of `writes` */
    size_t writes;      /* how many writes to the root it has seen */
    graph_value *first; /* what it was when it was made */
    struct track *source, *root;
    const graph_node *view; /* how it follows from `source`; NULL if it is the same */
    /* For a root from outside the function: the tensor, and its contents before the first write. */
    bl_value outside, backup;
    /* For a root made from borrowed memory: that capture, and the hash of what it held then. */
    const graph_value *borrowed;
    uint64_t borrowed_hash;
    struct track *next, *next_outside;
} track;

/* The cell, retained, of a wrapper that shows an input or a capture. */
typedef struct outside_cell {
    cell *wrapped;
    graph_value *root;
} outside_cell;

typedef struct recording_request {
    graph_purpose purpose;
    bl_value f, args, *result; /* as for graph_record */
    struct stand_ins *stand_ins;
    kept_loops loops;
    bl_value why_unrolled;
} recording_request;

typedef struct recorder {
    union {
        level base;
        recording_level told;
    };
    graph_purpose purpose;
    struct stand_ins *stand_ins; /* NULL unless it runs on those, for a trace */
    graph *g;                    /* NULL once the level has closed */
    track *tracks, *outside;     /* all of them, and the roots from outside */
    track **outside_by_id;       /* the latter again, by their first value's id; NULL in between */
    outside_cell *outside_cells;
    size_t outside_id_count, outside_cell_count;
    size_t allocation_mark;
    bl_value marks; /* retained: where the random generators stood before their first draws */
    bool building, has_drawn, met_tracked;
    /* Nobody gets the results and the caller's grad mode is off, so the host's autograd has no say.
     */
    bool detaches;
} recorder;

/* NULL for anything but one of the recorder's wrappers. */
static inline track *track_of(const recorder *self, bl_value tensor) {
    const cell *wrapped = cell_at(&self->base, tensor);
    return wrapped ? (track *)wrapped->tag : NULL; // NOLINT(performance-no-int-to-ptr)
}

/* recording.c: gives the graph's object. Sets `*again`, and may change the request, if the run
 * has been taken back to be repeated. */
bl_value record_once(recording_request *request, bool *again);

/* record.c. The two with a context are for tree_map, and give a wrapper and its ref. */
const level_type *recorder_type(const recording_request *request);
bool recorder_is_obstructed(recorder *self);
bl_value recorder_check_untracked(recorder *self, bl_value tensor, bool detached);
bl_value recorder_wrap_outside(recorder *self, bl_value tensor, bl_value ref);
bl_value recorder_capture(bl_value leaf, void *context);
bl_value recorder_ref(bl_value leaf, void *context);

/* trace.c: a tracing level's `substitute`, and its second try at an op that has failed. */
bl_value stand_in_for(level *base, bl_value tensor);
bl_value run_for_shapes(recorder *self, const op_record *op, const bl_value *args);

/* These give none, a ref or an error. One that meets an obstacle notes it in the graph. */

/* Starts to track a tensor that is no view. */
bl_value track_root(recorder *self, bl_value ref, track **made);

/* Tracks result `index` of a view op on `source`. */
bl_value track_view(recorder *self, const op_record *op, const bl_value *args, track *source,
                    bl_value result, size_t index, track **made);

/* The ref of what a tensor holds now. */
bl_value track_contents(recorder *self, track *tensor);

/* Makes `ref` the contents of a tensor, as its aliases will see. */
bl_value track_write(recorder *self, track *tensor, bl_value ref);

/* Tracks a tensor that the host has just filled, and may go on to change. */
bl_value track_host_data(recorder *self, bl_value fresh, track **made);

/* Once the function has returned: gives up on a graph whose borrowed memory has changed. */
void check_borrowed(recorder *self);

/* Once the level has closed, and holds nothing but `outside_cells`: fills in the graph's doubts. */
void gather_doubts(recorder *self, graph *g);
void release_outside_cells(recorder *self);

/* A copy of a plain tensor that no level sees being made. */
bl_value unseen_copy(bl_value tensor);

/* These keep the contents of a root from outside, and of whatever a call that is not recorded is
 * about to write to. They give none or an error. */
bl_value back_up(track *root);
bl_value back_up_written(recorder *self, const op_record *op, const bl_value *args);
void undo_writes(track *root);

#endif
