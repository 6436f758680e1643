/* What the safetensors reader and writer share.
 *
 * A file is the header's length in 8 bytes, a JSON header, and the tensors' row-major elements with
 * no gaps. The header maps each name to {"dtype", "shape", "data_offsets": [begin, end]}. */
#ifndef IO_SAFETENSORS_H
#define IO_SAFETENSORS_H

#include "value/value.h"

#include <batchlift/io.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "safetensors files are little-endian, and Batchlift does not swap bytes"
#endif

#define METADATA_KEY "__metadata__"

typedef struct stored_dtype {
    const char *code, *name; /* the format's, and libtorch's */
    /* How many of the format's elements make one of libtorch's, along the last dim. */
    int packing;
} stored_dtype;

/* NULL if the other side has no such dtype. */
const stored_dtype *stored_dtype_by_code(const char *code);
const stored_dtype *stored_dtype_by_name(const char *name);

/* `tree` with each tensor replaced by `visit(tensor, its dotted name, context)`. None and the
 * metadata stay as they are, and any other leaf is an error. Names last until the scope closes. */
typedef bl_value (*named_visitor)(bl_value tensor, const char *name, void *context);
bl_value map_named_tensors(bl_value tree, named_visitor visit, void *context);

#endif
