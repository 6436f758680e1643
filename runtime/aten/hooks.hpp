// How ops reach the two hooks.
#pragma once

#include "aten/common.hpp"

#include <ATen/core/dispatch/Dispatcher.h>

namespace shim {

inline const c10::OperatorHandle &handle(const shim_op *op) {
    return *reinterpret_cast<const c10::OperatorHandle *>(op);
}

inline const shim_op *opaque(const c10::OperatorHandle &op) {
    return reinterpret_cast<const shim_op *>(&op);
}

// While it lives, the back key takes an op to the back hook.
//
// An op's kernel for all backends would outrank a fallback on a backend's key, so the hook is each
// op's own kernel there. ATen's ops have it for good. Any other has it only while it is in use: a
// kernel would keep the op's entry alive after it is unloaded, with a dangling pointer to its
// Python object.
class BackHookLease {
public:
    explicit BackHookLease(const c10::OperatorHandle &op);
    ~BackHookLease();
    BackHookLease(const BackHookLease &) = delete;
    BackHookLease &operator=(const BackHookLease &) = delete;

private:
    const c10::OperatorName *leased_ = nullptr;
};

// To be held while asking which kernels an op has, since a lease on another thread changes that.
std::unique_lock<std::mutex> lock_kernels(const c10::OperatorHandle &op);

} // namespace shim
