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

typedef struct recorder {
    union {
        level base;
        recording_level told;
    };
    graph_purpose purpose;
    graph *g;                /* NULL once the level has closed */
    track *tracks, *outside; /* all of them, and the roots from outside */
    track **outside_by_id;   /* the latter again, by their first value's id; NULL in between */
    outside_cell *outside_cells;
    size_t outside_id_count, outside_cell_count;
    size_t allocation_mark;
    bl_value marks; /* retained: where the random generators stood before their first draws */
    bool building, has_drawn;
    /* Nobody gets the results and the caller's grad mode is off, so the host's autograd has no say.
     */
    bool detaches;
} recorder;

/* NULL for anything but one of the recorder's wrappers. */
static inline track *track_of(const recorder *self, bl_value tensor) {
    const cell *wrapped = cell_at(&self->base, tensor);
    return wrapped ? (track *)wrapped->tag : NULL; // NOLINT(performance-no-int-to-ptr)
}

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
