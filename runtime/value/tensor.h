/* Shapes and dtypes as plain C data. */
#ifndef VALUE_TENSOR_H
#define VALUE_TENSOR_H

#include "value/value.h"

#include <batchlift/tensor.h>

/* Sizes, strides or dim numbers, with room for a rule to add a few to the largest rank. Going past
 * the room, or reading the wrong kind of value, notes a failure in the scope. */
typedef struct dims {
    int count;
    int64_t at[BL_MAX_RANK + 8];
} dims;

dims sizes_of(bl_value tensor);
dims strides_of(bl_value tensor);
dims dims_of(bl_value integers); /* a tuple, one integer, or none for no dims */
bl_value dims_value(const dims *d);
void dims_insert(dims *d, int position, int64_t value);
void dims_append(dims *d, int64_t value);
void dims_remove(dims *d, int position);
int64_t dims_product(const dims *d, int begin, int end);

/* A dim counted from the front. A 0-dim tensor has the dims 0 and -1, as in libtorch. */
static inline int64_t wrap_dim(int64_t dim, int64_t rank) {
    return dim >= 0 ? dim : dim + (rank > 0 ? rank : 1);
}

/* Everything about a tensor but its elements; all zero for any other value. */
shim_meta meta_of(bl_value tensor);

/* These take a dtype or a tensor. */
int dtype_code(bl_value v); /* c10::ScalarType, or -1 */
const char *dtype_name(bl_value v);
size_t dtype_size(bl_value v);
bool is_floating(bl_value v);
bool is_complex(bl_value v);

/* `tensor` converted to `dtype`: itself, if it has that dtype or is none. */
bl_value cast(bl_value tensor, bl_value dtype);

/* `tensor` on the device of `like`: itself, if it is there. */
bl_value on_device_of(bl_value tensor, bl_value like);

/* `tree` with a copy of each tensor, in the memory format `format`. A number stays a number. */
bl_value copy_tensors(bl_value tree, const char *format);

#endif
