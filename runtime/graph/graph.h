/* Graphs: what a function does to arguments of given shapes, as a list of plain ATen calls.
 *
 * A graph is functional. No node changes a value, and what a node gives depends only on the
 * elements of its arguments, never on their strides. A write to the caller's tensors is listed in
 * `writes`.
 *
 * A value is named by its *ref*: a real tensor with the value's dtype, shape and device, whose
 * elements mean nothing. So bl_size, sizes_of, describe, arg and walk_tensors work on a node's
 * arguments, and graph_value_of leads from a ref to its producer.
 */
/* clang-format off */
/* Composites are expanded, unless they write. Views and fills come in one form each, with dims and
 * indices that are not negative:
 *
 *   The function calls                      The graph has
 *   alias, detach                           no node
 *   view, squeeze, unsqueeze                view(self, size), which means reshape
 *   t, transpose, permute                   permute(self, dims)
 *   expand                                  expand(self, size, false)
 *   select, unbind                          select.int
 *   slice, split                            slice.Tensor, with start <= end <= the size
 *   as_strided                              as_strided, counted in the row-major elements of `self`
 *   zeros, ones, empty, new_..., ..._like   full(size, value, dtype, none, device, none)
 *   an in-place or out= op                  its functional op, or else itself: see `written`
 *   a write through a view                  then the view's inverse, such as slice_scatter
 *
 * For example, y = x.clone(); y[0] += 1; return y
 *
 *   %1 = clone(%0)
 *   %2 = select.int(%1, 0, 0)
 *   %3 = add.Tensor(%2, 1)
 *   %4 = select_scatter(%1, %3, 0, 0)       the output
 */
/* clang-format on */
#ifndef GRAPH_GRAPH_H
#define GRAPH_GRAPH_H

#include "dispatch/level.h"
#include "ops/call.h"
#include "value/tensor.h"

/* A function that makes more calls than this is not recorded. */
enum { GRAPH_MAX_NODES = 200000 };

/* Constants of at most this many elements are kept; larger ones are computed on each run. */
enum { LARGEST_CONSTANT = 16384 };

typedef struct graph_node {
    const op_record *op;
    /* A flat tuple: a ref for each tensor, and anything else (none, a number read on the host) as
     * it was when recorded. */
    bl_value results;
    /* A bit for each parameter that the op writes to. It runs on copies of those tensors, which
     * come first in `results`, before the op's other results. */
    uint64_t written;
    bool draws;      /* it takes random numbers, or is a custom op: running it twice would show */
    bool guard;      /* the graph holds only while it gives the recorded numbers and shapes */
    bool effect;     /* it stays even if unused: it draws, guards, or checks its arguments */
    bool early;      /* an effect that comes before a plan's draws, so its failure is a guard's */
    bool is_view;    /* when recorded, its result shared memory with args[0] */
    bl_value args[]; /* bound, with refs for tensors */
} graph_node;

typedef enum graph_origin {
    FROM_NODE,
    FROM_INPUT,
    FROM_CAPTURE, /* a tensor from outside, whose elements may change between runs */
    FROM_CONSTANT /* one that cannot change, such as a number passed for a tensor */
} graph_origin;

typedef struct graph_value {
    size_t id; /* its position in `values`, for a pass's own tables */
    graph_origin origin;
    bl_value ref;
    bl_value tensor;  /* a capture or a constant */
    graph_node *node; /* NULL unless FROM_NODE */
    size_t index;     /* in the node's results, or among the leaves of the arguments */
    bool is_kept;     /* an input or a capture that the function held on to */
    bool is_borrowed; /* a capture over the host's memory, such as a NumPy array's */
    size_t uses;      /* by nodes, outputs and writes, as of the last graph_prune */
    /* How it lay in memory when it was recorded. */
    bool conjugate, negative;
    int64_t offset, strides[];
} graph_value;

/* After the last node, the input or capture `target` is overwritten with `source`. */
typedef struct graph_write {
    graph_value *target, *source;
} graph_write;

/* Which of a recording's tensors the function held on to, besides returning them. */
typedef enum kept_tensors { KEPT_NOTHING, KEPT_ARGUMENTS, KEPT_COMPUTED } kept_tensors;

/* The signs that another call may not do what a complete graph says. trust.h weighs them. */
typedef struct graph_doubts {
    kept_tensors kept;
    bool reads_kept;    /* it takes a tensor that an earlier recording kept */
    bool has_host_data; /* it makes a tensor from numbers or memory of the host's */
    bl_value unseen;    /* none, or a string: what the function is known to depend on besides */
} graph_doubts;

typedef struct graph {
    bl_value inputs, outputs; /* the arguments and the result, with refs for tensors */
    graph_node **nodes;       /* in the order in which they ran */
    graph_value **values;
    graph_write *writes;
    size_t node_count, value_count, write_count;
    int64_t batch_sizes[MOST_BATCH_SIZES]; /* see recording_level */
    bool has_groups;   /* it holds only for about the recorded sizes of a vmap's groups */
    bool uses_offsets; /* it holds only for the recorded storage offsets of inputs and captures */
    /* None, or a string: why the graph is incomplete, such as a raw read of a tensor's memory. */
    bl_value obstacle;
    graph_doubts doubts;
    bl_value why_unrolled; /* none, or a string: why its control flow did not stay nodes */
    bl_value generators;   /* none, or a mark (dispatch/random.h) of each that it draws from */
    uint64_t fingerprint;  /* of a trace: equal for those that do the same */
    struct graph_tables *tables;
} graph;

/* A graph is replayed in this process, or else exported, with its captures as they are now. */
typedef enum graph_purpose {
    FOR_REPLAY,
    FOR_UNROLLED_REPLAY, /* it has no nodes for control flow */
    FOR_EXPORT,
    FOR_TRACE /* see trace.h */
} graph_purpose;

/* Runs `f` on the tuple `args`, outside any transform, and records it. Gives an object that owns
 * the pruned graph, or an error, as when the host's autograd tracks one of the tensors. Check its
 * `obstacle` and `doubts`. `*result` gets what `f` gave. If `result` is NULL, or on failure, writes
 * to arguments and captures are undone. */
bl_value graph_record(graph_purpose purpose, bl_value f, bl_value args, bl_value *result);

/* A loop or a branch, as one node. Its arguments are the tensors, the function, the title and the
 * fingerprint. */
typedef struct loop_node {
    bl_value function;     /* from the flat tuple of its tensors to that of its results */
    bl_value title;        /* a string, for listings */
    bl_value results_like; /* tensors of their outlines */
    uint64_t fingerprint;  /* equal for loops that do the same */
    bool may_fail, guards;
} loop_node;
extern const op_record graph_loop_op;

/* At a recording level: runs one, and adds its node. */
bl_value graph_record_loop(const loop_node *loop, bl_value tensors);

/* The graph that an object owns; NULL for any other value. */
graph *graph_of(bl_value object);

/* NULL for anything but one of the graph's refs. */
graph_value *graph_value_of(const graph *g, bl_value ref);

/* The tuple of the tensors that it captured. */
bl_value graph_captures(const graph *g);

/* The node that made `ref`, or NULL. */
const graph_node *graph_producer(const graph *g, bl_value ref);

/* Whether a result shows the memory of another, or of a tensor from outside. */
bool graph_results_share_memory(const graph *g);

/* The builder. Ordinary ops that `build` calls on refs, and on their results, become new nodes.
 * They run once, on zeros, to find their shapes. Gives the tree that `build` returns, with refs for
 * tensors, or an error. A ref cannot be written to. */
bl_value graph_extend(graph *g, bl_value (*build)(graph *g, void *context), void *context);

/* Makes a tree of refs the result, and prunes. Returns none or an error. */
bl_value graph_set_outputs(graph *g, bl_value outputs);

/* Removes the nodes that no output, write or effect needs, and counts uses. */
void graph_prune(graph *g);

/* Puts the guards, and what they need, before all other nodes. One that depends on a draw is an
 * obstacle. Returns none or an error. */
bl_value graph_hoist_guards(graph *g);

/* How many nodes there are up to the last guard. */
size_t graph_guarded_length(const graph *g);

/* Runs those on `args`, and gives whether the guards hold. */
bl_value graph_guards_hold(const graph *g, bl_value args);

/* Computes what depends on constants alone, merges equal nodes, and prunes. Returns none, or an
 * error, after which the graph can only be freed. */
bl_value graph_simplify(graph *g);

/* The plain interpreter. It calls ops at the current level, so it also works under a transform, a
 * recording or graph_extend. A guard that does not hold is an error. */
bl_value graph_run(const graph *g, bl_value args);

/* One step of it: the flat tuple of a node's results, given bound arguments with real tensors. */
bl_value graph_run_node(const graph_node *node, const bl_value *args);

/* A listing, as a string. */
bl_value graph_text(const graph *g);

#endif
