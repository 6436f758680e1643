// Tensors to and from Python objects.
#include "aten/python.h"

#include "aten/compat.hpp"

bl_value shim_from_python(void *object, size_t object_head) {
    try {
        at::Tensor tensor = compat::from_python(object, object_head);
        return bl_from_aten(reinterpret_cast<AtenTensorOpaque *>(&tensor));
    } catch (const std::exception &) {
        return bl_error("libtorch cannot read the tensor: is it the libtorch that torch uses?");
    }
}

void *shim_to_python(bl_value tensor) {
    const std::unique_ptr<at::Tensor> held(reinterpret_cast<at::Tensor *>(bl_to_aten(tensor)));
    try {
        return held ? compat::to_python(std::move(*held)) : nullptr;
    } catch (const std::exception &) {
        return nullptr;
    }
}
