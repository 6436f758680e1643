/* Tensors: to and from C arrays and libtorch. Arithmetic is in <batchlift/ops.h>.
 * Inside vmap, a tensor shows one example's shape. Ownership and errors: see value.h. */
#ifndef BATCHLIFT_TENSOR_H
#define BATCHLIFT_TENSOR_H

#include <batchlift/value.h>

/* Tensors have at most this many dims, those of enclosing vmaps included. */
#define BL_MAX_RANK 64

#define BL_DTYPE_(code) BL_CONSTANT_((uint64_t)(code) << 3 | 4)
#define BL_UINT8 BL_DTYPE_(0)
#define BL_INT8 BL_DTYPE_(1)
#define BL_INT16 BL_DTYPE_(2)
#define BL_INT32 BL_DTYPE_(3)
#define BL_INT64 BL_DTYPE_(4)
#define BL_FLOAT16 BL_DTYPE_(5)
#define BL_FLOAT32 BL_DTYPE_(6)
#define BL_FLOAT64 BL_DTYPE_(7)
#define BL_COMPLEX64 BL_DTYPE_(9)
#define BL_COMPLEX128 BL_DTYPE_(10)
#define BL_BOOL BL_DTYPE_(11)
#define BL_BFLOAT16 BL_DTYPE_(15)

/* Any dtype, by PyTorch's name for it: "float32", "uint16", "float8_e5m2". */
BL_API bl_value bl_dtype(const char *name);

/* A CPU tensor holding a copy of the row-major array `data`. `shape` is a tuple of sizes. */
BL_API bl_value bl_tensor(bl_value dtype, bl_value shape, const void *data);

/* A CPU tensor over `data` itself. `strides` is a tuple counted in elements, or none for row-major.
 * The array must outlive the tensor and its views. `release(context)`, unless NULL, is called once
 * when the last of them is gone, or at once on failure. */
BL_API bl_value bl_tensor_over(bl_value dtype, bl_value shape, bl_value strides, void *data,
                               void (*release)(void *context), void *context);

/* Copies a tensor's or a number's `count` elements to `out`, row-major, converted to `dtype`.
 * Returns none, or an error, as when `count` is not the number of elements. */
BL_API bl_value bl_read(bl_value tensor, bl_value dtype, void *out, size_t count);

/* The elements of a contiguous CPU tensor, valid as long as it is. NULL on failure. */
BL_API void *bl_data_ptr(bl_value tensor);

/* What NumPy gives for tensor[subscript], such as "0, 1:-1:2, None, ..., ::-1" or ":, [0, 2]".
 * Each ? stands for the next of `count` values: an integer, or none for a slice's bound; or as a
 * whole index, a tuple of integers, a tensor of them, or a bool tensor.
 * The result is a view, unless there is a list, a tensor or a negative step.
 *     BL_SUBSCRIPT(x, ":, ?:?", first, first + 3) */
BL_API bl_value bl_subscript(bl_value tensor, const char *subscript, size_t count,
                             const bl_value *values);

#ifndef __cplusplus
#define BL_SUBSCRIPT(tensor, ...) BL_SUBSCRIPT_(tensor, BL_COUNT_(__VA_ARGS__) - 1, __VA_ARGS__, 0)
#define BL_SUBSCRIPT_(tensor, count, subscript, ...)                                               \
    BL_MARKED_(bl_subscript(tensor, subscript, count, BL_VALUES_(__VA_ARGS__)))
#endif

BL_API bl_value bl_dtype_of(bl_value tensor);
BL_API bl_value bl_device_of(bl_value tensor); /* a string such as "cpu" or "cuda:0" */
BL_API bl_value bl_shape(bl_value tensor);     /* a tuple of sizes */

/* These give 0 on failure. A negative `dim` counts from the end. */
BL_API int64_t bl_rank(bl_value tensor);
BL_API int64_t bl_size(bl_value tensor, int64_t dim);
BL_API int64_t bl_numel(bl_value tensor);

/* libtorch's AtenTensorHandle, which points to an at::Tensor. Both share the elements.
 * bl_from_aten borrows the handle. bl_to_aten gives a new one, which the caller frees with
 * aoti_torch_delete_tensor_object, or NULL on failure. */
struct AtenTensorOpaque;
BL_API bl_value bl_from_aten(struct AtenTensorOpaque *handle);
BL_API struct AtenTensorOpaque *bl_to_aten(bl_value tensor);

#endif
