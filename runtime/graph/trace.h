/* Traces: graphs that stand for their function under any transform.
 *
 * A trace is recorded apart from the levels that are open, on *stand-ins*: plain tensors with one
 * example's elements. It has no captures or writes. Unlike other graphs, it keeps `detach`
 * and the composites that have derivative rules, so it can be differentiated. A function that does
 * anything else, such as calling custom rules, gives an error that says so. Only the trace of a
 * whole function, or a lasting one, may have guards.
 */
#ifndef GRAPH_TRACE_H
#define GRAPH_TRACE_H

#include "graph/graph.h"

/* Each gives a graph's object. This one is for a function of ours that takes all that it needs. */
bl_value trace_closed(bl_value f, bl_value args);

/* The same, for a trace that is kept, and so may meet transforms that are not open now. */
bl_value trace_lasting(bl_value f, bl_value args);

/* These are for a user's function. `*captured` gets the tuple of the tensors that it took from
 * outside, which the trace takes as one more argument. A body's arguments may be differentiated in
 * a later step, even if they are not now. */
bl_value trace_body(bl_value f, bl_value args, bl_value *captured);
bl_value trace_function(bl_value f, bl_value args, bl_value *captured);

/* An ordinary graph for export, of a closed function, from arguments whose elements mean nothing.
 */
bl_value trace_for_export(bl_value f, bl_value args);

/* Runs a trace at the current level, or gives the function that does. */
bl_value trace_run(bl_value trace, bl_value args);
bl_value trace_as_function(bl_value trace);

/* Inside a function that is being traced: how many values the trace has so far. */
size_t trace_value_count(void);

/* Whether a node calls a custom op, which may have effects of its own. */
bool trace_has_custom_op(bl_value trace);

/* Whether a derivative may see the ops that are called now. */
bool may_be_differentiated(void);

#endif
