/* Reads one file: a safetensors file, or the JSON index of a checkpoint in several of them. */
#ifndef IO_SAFETENSORS_READ_H
#define IO_SAFETENSORS_READ_H

#include "value/value.h"

#include <jansson.h>

typedef struct source {
    int descriptor;
    bool is_index;
    json_t *tensors; /* by name: the header's entry or, in an index, the shard's file name */
    json_t
        *metadata; /* an object, null or NULL; only an index may have other values than strings */
    int64_t data_start, data_size;
} source;

/* Returns none or an error. Close the source in either case. */
bl_value source_open(const char *path, source *file);
void source_close(source *file);

/* Reads a tensor from a source that is no index. */
bl_value source_tensor(const source *file, const char *name);

#endif
