/* GPUs and CUDA graphs. Conventions: see shim.h. `index` is that of a CUDA device. */
#ifndef ATEN_CUDA_H
#define ATEN_CUDA_H

#include "aten/shim.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The GPU's model, until the next call on this thread. NULL if libtorch's CUDA library is not
 * loaded, so that a CUDA tensor can only be on a stand-in. */
const char *shim_gpu_model(int index);

/* In bytes; 0 if it is not known. */
uint64_t shim_gpu_memory(int index);

/* The settings of libtorch that choose among CUDA kernels, as one word. */
uint64_t shim_cuda_settings(void);

typedef struct shim_cuda_graph shim_cuda_graph;
typedef bool (*shim_cuda_work)(void *context);

/* False if Batchlift was built without CUDA's headers, or the host is capturing a graph itself. */
bool shim_can_use_cuda_graphs(int index);

/* Runs `warm_up` on a stream of its own, and then captures the kernels that `work` launches there.
 * Fails, leaving the device in order, if either does, or if `work` waits for the device. */
shim_cuda_graph *shim_cuda_graph_new(int index, shim_cuda_work warm_up, shim_cuda_work work,
                                     void *context);

/* Runs `before`, the graph and `after` on the current stream, once all earlier replays are done.
 * One thread at a time may call it. */
bool shim_cuda_graph_replay(shim_cuda_graph *graph, shim_cuda_work before, shim_cuda_work after,
                            void *context);

/* Waits for its last replay. */
void shim_cuda_graph_free(shim_cuda_graph *graph);

#ifdef __cplusplus
}
#endif

#endif
