// Every difference between the versions of libtorch that Batchlift builds against.
#pragma once

#include "aten/abilities.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <torch/version.h>

#define LIBTORCH_BEFORE(minor) (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < (minor))

#if LIBTORCH_BEFORE(10)
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#else
#include <torch/csrc/stable/c/shim.h>
#endif

#if LIBTORCH_BEFORE(14)
#include <dlfcn.h>
#endif

namespace compat {

// Autograd's nodes were once held by shared_ptr, and now count their own references.
template <typename Node, typename... Args> auto make_node(Args &&...args) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>)
        return c10::make_intrusive<Node>(std::forward<Args>(args)...);
    else
        return std::make_shared<Node>(std::forward<Args>(args)...);
}

inline bool is_able(shim_ability ability) {
    switch (ability) {
    case SHIM_GROUPED_ATTENTION:
        return !LIBTORCH_BEFORE(9);
    case SHIM_BAG_FREQUENCIES:
        return !LIBTORCH_BEFORE(14);
    case SHIM_WIDE_BOUNDS:
        return !LIBTORCH_BEFORE(15);
    }
    return false;
}

// Whether a shallow copy is for variable_data() (`.data`), which gives the copy a counter of writes
// of its own and forbids reshaping it. 2.16 passes that counter by reference, and earlier versions
// as a temporary. In the oldest, detach() passes another tensor's by reference, and forbids it too.
inline bool copies_for_data(const c10::TensorImpl &source, const c10::VariableVersion &counter,
                            bool counter_is_temporary, bool may_reshape) {
    if (may_reshape || counter_is_temporary)
        return !may_reshape;
    return !LIBTORCH_BEFORE(15) && &counter != &source.version_counter();
}

using RangeWork = void (*)(int64_t begin, int64_t end, void *context);

#if LIBTORCH_BEFORE(10)

inline int thread_count() {
    return at::get_num_threads();
}

// at::parallel_for is a template that needs the very OpenMP runtime that libtorch was built with.
// An iterator runs it inside libtorch, here over one byte for each index.
inline void parallel_for(int64_t count, RangeWork work, void *context) {
    const at::Tensor bytes = at::detail::empty_cpu({count}, c10::kByte);
    const auto *first = static_cast<const char *>(bytes.const_data_ptr());
    at::TensorIteratorConfig().add_output(bytes).resize_outputs(false).build().for_each(
        [&](char **data, const int64_t *, int64_t size, int64_t) {
            work(data[0] - first, data[0] - first + size, context);
        },
        1);
}

#else

inline int thread_count() {
    uint32_t count = 1;
    torch_get_num_threads(&count);
    return static_cast<int>(count);
}

inline void parallel_for(int64_t count, RangeWork work, void *context) {
    torch_parallel_for(0, count, 1, work, context);
}

#endif

// To and from torch.Tensor objects, with the GIL held. `object_head` is the size of a PyObject.
#if LIBTORCH_BEFORE(14)

// These have no C interface for it, and their C++ header needs pybind11 and libtorch_python, which
// a libtorch may come without.
inline at::Tensor from_python(void *object, size_t object_head) {
    const void *body = static_cast<const char *>(object) + object_head;
#if LIBTORCH_BEFORE(10)
    return **static_cast<const c10::MaybeOwned<at::Tensor> *>(body);
#else
    return *static_cast<const at::Tensor *>(body);
#endif
}

inline void *to_python(at::Tensor tensor) {
    static const auto wrap = [] {
        void *library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
        void *found = library ? dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE") : nullptr;
        TORCH_CHECK(found, "libtorch_python.so is not loaded");
        return reinterpret_cast<void *(*)(const at::TensorBase &)>(found);
    }();
    return wrap(tensor);
}

#else

inline at::Tensor from_python(void *object, size_t) {
    AtenTensorHandle handle = nullptr;
    TORCH_CHECK(torch_tensor_from_pyobject(object, &handle) == 0, "it is not a tensor");
    return *std::unique_ptr<at::Tensor>(reinterpret_cast<at::Tensor *>(handle));
}

inline void *to_python(at::Tensor tensor) {
    void *object = nullptr;
    torch_tensor_to_pyobject(reinterpret_cast<AtenTensorHandle>(&tensor), nullptr, &object);
    return object;
}

#endif

} // namespace compat
