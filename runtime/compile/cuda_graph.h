/* Replays a graph on a GPU as a CUDA graph, which launches all its kernels in one call. */
#ifndef COMPILE_CUDA_GRAPH_H
#define COMPILE_CUDA_GRAPH_H

#include "graph/graph.h"

/* An object that will capture the graph that `recorded` owns once that has been run a few times;
 * none if the graph is unfit for it, or would not gain by it. */
bl_value cuda_graph_new(bl_value recorded);

/* What graph_run gives for the tuple `args`. Any thread may call it, outside all levels. */
bl_value cuda_graph_run(bl_value object, bl_value args);

/* Whether calls now go to a captured graph. False for none. */
bool cuda_graph_is_captured(bl_value object);

#endif
