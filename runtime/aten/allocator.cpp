// A CPU allocator that asks the hooks first, and leaves the rest to the one that it replaced.
#include "aten/common.hpp"

#include <c10/core/CPUAllocator.h>

using namespace shim;

namespace {

c10::Allocator *previous;

void free_hooked(void *buffer) {
    hooks.free(buffer);
}

// Raw buffers come without a deleter of their own, so one function must serve both sources.
void free_raw(void *buffer) {
    if (!hooks.free(buffer))
        previous->raw_deallocate(buffer);
}

c10::DataPtr allocate_elsewhere(size_t bytes) {
    try {
        return previous->allocate(bytes);
    } catch (const std::exception &) {
        hooks.free_idle();
        return previous->allocate(bytes);
    }
}

struct HookedAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void *buffer = hooks.allocate(bytes);
        c10::DataPtr data = buffer
                                ? c10::DataPtr(buffer, buffer, &free_hooked, c10::Device(c10::kCPU))
                                : allocate_elsewhere(bytes);
        hooks.allocated(data.get());
        return data;
    }

    c10::DeleterFnPtr raw_deleter() const override {
        return previous->raw_deleter() ? &free_raw : nullptr;
    }

    void copy_data(void *to, const void *from, size_t bytes) const override {
        default_copy_data(to, from, bytes);
    }
};

} // namespace

void shim::install_allocator() {
    static auto *const allocator = new HookedAllocator; // never freed: tensors point to it
    previous = c10::GetCPUAllocator();
    c10::SetCPUAllocator(allocator);
}
