/* How the recorder and the planner build and read graphs. */
#ifndef GRAPH_EDIT_H
#define GRAPH_EDIT_H

#include "graph/graph.h"

/* An object that owns an empty graph. */
bl_value graph_new(void);

/* The ref of a new value like `example`: a tensor, or a ref whose layout it also takes. */
bl_value graph_add_value(graph *g, graph_origin origin, bl_value example);

/* The ref of the capture or constant `tensor`, which is added the first time. */
bl_value graph_capture(graph *g, bl_value tensor, graph_origin origin);

/* Appends a call. `examples` is a flat tuple like its results. Gives the node's `results`. */
bl_value graph_add_node(graph *g, const op_record *op, const bl_value *args, bl_value examples);

/* The same for an op with one result, by name and with a tuple of arguments. Gives the ref. */
bl_value graph_add_call(graph *g, const char *name, bl_value args, bl_value example);

/* A node, in no list yet, that gives the refs `outputs` by calling `function` on `inputs`. Those
 * are its arguments 1 and 0, and 2 is a `title` for listings. NULL when memory has run out. */
graph_node *graph_function_node(graph *g, bl_value function, bl_value title, bl_value inputs,
                                bl_value outputs);
extern const op_record graph_function_op;

/* Whether a node is such a one, or a loop's. */
bool calls_function(const graph_node *node);

/* Frees a node that has left the list. */
void graph_drop_node(graph *g, graph_node *node);

/* A node that outlives its graph; NULL when memory has run out. */
graph_node *copy_node(const graph_node *node);
void free_node(graph_node *node);

/* Notes why the graph is incomplete, unless it already has a reason. */
void graph_obstruct(graph *g, bl_value reason);

/* The dtype, sizes and recorded layout of a value. */
shim_meta value_meta(const graph_value *value);

/* The dims from the largest stride to the smallest. */
dims stride_order(const shim_meta *meta);

/* Strides without gaps or overlap, in the order of those of `meta`. */
dims dense_strides(const shim_meta *meta);

/* Whether `strides` place the elements as those of `meta` do. */
bool same_strides(const shim_meta *meta, const int64_t *strides);

/* `tensor`, or a copy of it that lies as `value` did. Some kernels accept no other strides. */
bl_value laid_out_like(bl_value tensor, const graph_value *value);

/* Whether `results` are what a guard expects. */
bool guard_holds(const graph_node *node, bl_value results);

/* The error, of the class SHIM_GUARD_FAILED, for a node whose results are unlike those recorded. */
bl_value fail_guard(const graph_node *node, bl_value results);

/* The tensors that a call writes to, then its other results: a node's flat tuple. */
bl_value flat_results(const op_record *op, uint64_t written, const bl_value *args, bl_value result);

#endif
