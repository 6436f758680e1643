/* Loops and branches as single nodes, for when a recording is open.
 *
 * One form serves for all. A scan has no mask. A while_loop goes on while its mask is true
 * anywhere. A branch is one of those with at most one step, whose carry holds the result if it is
 * not taken.
 *
 * The body is a trace (graph/trace.h), so the user's function is not needed again. A loop goes down
 * through the levels as one op would, and each turns it into other loops for the level below.
 */
#ifndef CONTROL_LOOP_H
#define CONTROL_LOOP_H

#include "autodiff/partial.h"
#include "graph/trace.h"

/* What a loop takes, and what it gives. The mask is none or a bool tensor. The rest are trees of
 * tensors and nones. The body has one step's slices in place of `xs` and `ys`. */
typedef struct loop_state {
    bl_value mask, carry, xs, shared;
} loop_state;

typedef struct loop_result {
    bl_value mask, carry, ys;
} loop_result;

enum { UNBOUNDED = -1 };

typedef struct loop {
    bl_value body;
    int64_t length; /* or with a mask, the most steps */
    bool reverse;
    bool is_merged; /* the mask is for a batch, and the body leaves finished examples as they are */
    bool must_finish; /* a mask that is still set at the end counts as a guard that has failed */
} loop;

/* Runs a loop at the current level. The results share no memory with anything. */
bl_value loop_call(const loop *self, bl_value state);

/* A loop as a value, and back. */
bl_value loop_pack(const loop *self);
loop loop_unpack(bl_value packed);

/* The loop of a graph's node. */
loop loop_of_node(const graph_node *node);

/* `state` with the first slice of xs. */
bl_value first_step(bl_value state);

/* Whether a body may fail, or never end, on some elements. */
bool body_may_fail(bl_value body);

/* The levels' rules. The latter two are for a loop that takes something that the level tracks. */
bl_value loop_at_vmap(batch_level *batch, const loop *self, bl_value state);
bl_value loop_at_jvp(derivative_level *forward, const loop *self, bl_value state);
bl_value loop_at_grad(derivative_level *reverse, const loop *self, bl_value state);

/* loop_run.c: a function from a state of plain tensors to the result, which keeps its plans. */
bl_value loop_runner(const loop *self);

/* Tells the recording of a failure, after which it starts again. Gives `outcome`. */
bl_value loop_outcome(bl_value outcome);

#endif
