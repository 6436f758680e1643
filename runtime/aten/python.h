/* Tensors to and from Python objects. It is linked into the Python extension, not the library. */
#ifndef ATEN_PYTHON_H
#define ATEN_PYTHON_H

#include <batchlift/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Both need the GIL. `object` is a torch.Tensor, whose PyObject part has `object_head` bytes. */
bl_value shim_from_python(void *object, size_t object_head);

/* A new reference, or NULL. */
void *shim_to_python(bl_value tensor);

#ifdef __cplusplus
}
#endif

#endif
