// Tensors and threads without the dispatcher.
#include "aten/direct.h"

#include "aten/common.hpp"
#include "aten/compat.hpp"

#include <ATen/EmptyTensor.h>

using namespace shim;
using c10::DispatchKey;
using c10::DispatchKeySet;

shim_tensor *shim_view(const shim_tensor *base, const shim_meta *meta) {
    return guarded_pointer([&] {
        const c10::TensorImpl &source = *impl(base);
        const auto rank = static_cast<size_t>(meta->rank);
        at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
            c10::TensorImpl::VIEW, c10::Storage(source.storage()), source.key_set(),
            c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(meta->dtype)));
        view.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(meta->sizes, rank),
                                                          {meta->strides, rank}, meta->offset);
        shim_share_version(lend(view), base);
        return give(std::move(view));
    });
}

shim_tensor *shim_empty(const shim_meta *meta) {
    return guarded_pointer([&] {
        const auto rank = static_cast<size_t>(meta->rank);
        return give(at::detail::empty_strided_cpu({meta->sizes, rank}, {meta->strides, rank},
                                                  static_cast<c10::ScalarType>(meta->dtype)));
    });
}

bool shim_const_data(const shim_tensor *tensor, const void **data) {
    return guarded([&] { *data = impl(tensor)->data(); });
}

bool shim_is_ordinary(const shim_tensor *tensor) {
    constexpr DispatchKeySet special({DispatchKey::Python, DispatchKey::Functionalize,
                                      DispatchKey::FuncTorchBatched, DispatchKey::Batched,
                                      DispatchKey::FuncTorchGradWrapper, DispatchKey::ZeroTensor});
    const c10::TensorImpl &self = *impl(tensor);
    bool ordinary = false;
    guarded([&] {
        ordinary = self.key_set().has(DispatchKey::Dense) && !self.key_set().has_any(special) &&
                   self.has_storage() &&
                   !(self.autograd_meta() && share(tensor)._fw_grad(0).defined());
    });
    return ordinary;
}

bool shim_thread_is_ordinary(void) {
    constexpr DispatchKeySet special({DispatchKey::Python, DispatchKey::Functionalize,
                                      DispatchKey::Tracer, DispatchKey::PreDispatch,
                                      DispatchKey::FuncTorchDynamicLayerFrontMode});
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    return !keys.included_.has_any(special) &&
           keys.excluded_.isSupersetOf(c10::default_excluded_set);
}

bool shim_is_last_holder(const shim_tensor *tensor) {
    const at::Tensor counted = share(tensor);
    return counted.use_count() == 2 && counted.storage().use_count() == 1;
}

bool shim_owns_memory(const shim_tensor *tensor) {
    return impl(tensor)->unsafe_storage().resizable();
}

int shim_thread_count(void) {
    return compat::thread_count();
}

void shim_parallel(int64_t count, void (*work)(int64_t, int64_t, void *), void *context) {
    // It can only fail to start, for want of memory.
    if (!guarded([&] { compat::parallel_for(count, work, context); }))
        work(0, count, context);
}
