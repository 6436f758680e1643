/* A vmap that takes its batch a chunk at a time. */
#ifndef VMAP_CHUNKED_H
#define VMAP_CHUNKED_H

#include "vmap/groups.h"

/* Gives what run_in_groups would. At most one of the two limits is other than 0. */
bl_value run_in_chunks(const batch_job *job, int64_t chunk_size, int64_t memory_budget);

#endif
