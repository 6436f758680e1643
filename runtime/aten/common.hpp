// What the shim's files share.
#pragma once

#include "aten/mutexes.h"
#include "aten/shim.h"

#include <ATen/core/Tensor.h>
#include <mutex>

namespace shim {

// The dispatch keys of the two hooks: one above autograd and one below it. libtorch and its Python
// module use all the keys below autograd but those of backends.
constexpr auto front_key = c10::DispatchKey::DeferredInit;
constexpr auto back_key = c10::DispatchKey::FPGA;

extern shim_hooks hooks;

inline std::mutex mutexes[SHIM_MUTEXES];

void record_current_exception() noexcept;

// Throws what a callback left with shim_set_error.
[[noreturn]] void throw_recorded();

void install_allocator();

// `wrapper.data = data`.
void replace_data(const at::TensorBase &wrapper, const at::TensorBase &data);

// Runs `work`, and turns an exception into false.
template <typename Work> bool guarded(Work &&work) noexcept {
    try {
        work();
        return true;
    } catch (...) {
        record_current_exception();
        return false;
    }
}

// The same for work that gives a pointer: an exception becomes null.
template <typename Work> auto guarded_pointer(Work &&work) noexcept {
    decltype(work()) result = nullptr;
    guarded([&] { result = work(); });
    return result;
}

inline c10::TensorImpl *impl(const shim_tensor *tensor) {
    return reinterpret_cast<c10::TensorImpl *>(const_cast<shim_tensor *>(tensor));
}

using ImplPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

inline at::Tensor share(const shim_tensor *tensor) {
    return tensor ? at::Tensor(ImplPointer::reclaim_copy(impl(tensor))) : at::Tensor();
}

inline at::Tensor adopt(shim_tensor *tensor) {
    return tensor ? at::Tensor(ImplPointer::reclaim(impl(tensor))) : at::Tensor();
}

inline shim_tensor *lend(const at::Tensor &tensor) {
    return tensor.defined() ? reinterpret_cast<shim_tensor *>(tensor.unsafeGetTensorImpl())
                            : nullptr;
}

inline shim_tensor *give(at::Tensor tensor) {
    return tensor.defined() ? reinterpret_cast<shim_tensor *>(tensor.unsafeReleaseTensorImpl())
                            : nullptr;
}

// Text that lasts until the next call on this thread.
const char *device_text(c10::Device device);

} // namespace shim
