// The wrapper tensor: one example's metadata, and a payload that the core understands.
#include "aten/common.hpp"
#include "aten/compat.hpp"

#include <ATen/autocast_mode.h>
#include <typeinfo>

using namespace shim;
using c10::DispatchKey;
using c10::DispatchKeySet;

namespace {

class Wrapper final : public c10::TensorImpl {
public:
    Wrapper(void *payload, const TensorImpl &inner, bool batched)
        : TensorImpl(DispatchKeySet(DispatchKey::CPU), inner.dtype(), inner.device()) {
        point_at(payload, inner, batched);
    }

    ~Wrapper() override { drop_payload(); }

    void *payload() const { return payload_; }

    void point_at(void *payload, const TensorImpl &inner, bool batched) {
        const size_t hidden = batched ? 1 : 0;
        sizes_and_strides_.set_sizes(inner.sizes().slice(hidden));
        sizes_and_strides_.set_strides(inner.strides().slice(hidden));
        storage_offset_ = inner.storage_offset();
        refresh_numel();
        refresh_contiguous();
        storage_ = batched ? c10::Storage() : inner.unsafe_storage();
        data_type_ = inner.dtype();
        device_opt_ = inner.device();
        is_wrapped_number_ = inner.is_wrapped_number();
        // The Python key makes at::isTensorSubclassLike true, so that composites and derivative
        // formulas neither read raw data nor write in place. The front key outranks it.
        const c10::BackendComponent backend = inner.key_set().highestBackendKey();
        constexpr DispatchKeySet mirrored({DispatchKey::Dense, DispatchKey::Conjugate,
                                           DispatchKey::Negative, DispatchKey::ZeroTensor});
        key_set_ = (inner.key_set() & mirrored) | DispatchKeySet(backend) |
                   c10::getAutogradRelatedKeySetFromBackend(backend) |
                   DispatchKeySet({front_key, DispatchKey::Python});
        if (!version_counter_.enabled())
            version_counter_ = c10::VariableVersion(0);
        hooks.retain(payload);
        drop_payload();
        payload_ = payload;
    }

    bool has_storage() const override {
        if (hooks.readable(payload_) && storage_)
            return true;
        // data_ptr() asks this just before it throws, so the message costs nothing until then.
        auto &extra = const_cast<Wrapper *>(this)->extra_meta_;
        if (!extra)
            extra = std::make_unique<c10::ExtraMeta>();
        extra->custom_data_ptr_error_msg_ = hooks.unreadable_message;
        return false;
    }

    const c10::Storage &storage() const override {
        TORCH_CHECK(has_storage(), hooks.unreadable_message);
        return storage_;
    }

    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion &counter,
                                                           bool may_reshape) const override {
        if (compat::copies_for_data(*this, counter, false, may_reshape))
            return without_history();
        return twin(may_reshape || !counter.enabled() ? version_counter_ : counter);
    }

    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion &&counter,
                                                           bool may_reshape) const override {
        if (compat::copies_for_data(*this, counter, true, may_reshape))
            return without_history();
        return twin(version_counter_);
    }

    // The new elements go into a copy, which has this tensor's history at the levels below.
    void replace_data(const at::TensorBase &data) {
        const at::Tensor self(ImplPointer::reclaim_copy(this));
        TORCH_CHECK(
            data.sizes() == sizes() && data.dtype() == dtype() && data.device() == device(),
            "inside a transform, a tensor's new data must have its shape, dtype and device");
        const c10::AutoGradMode recording(!c10::InferenceMode::is_enabled());
        const at::Tensor copy = self.clone();
        at::Tensor(copy.variable_data()).copy_(data.variable_data());
        TORCH_CHECK(shim_payload(lend(copy)),
                    "the tensor is used outside the transform that it belongs to");
        const auto &made = static_cast<const Wrapper &>(*copy.unsafeGetTensorImpl());
        point_at(made.payload_, made, false);
    }

    void shallow_copy_from(const c10::intrusive_ptr<TensorImpl> &) override {
        TORCH_CHECK(false, "cannot replace the data of a tensor inside a transform; use copy_");
    }

    void release_resources() override {
        TensorImpl::release_resources();
        drop_payload();
    }

private:
    c10::intrusive_ptr<TensorImpl> twin(const c10::VariableVersion &counter) const {
        auto copy = c10::make_intrusive<Wrapper>(payload_, *this, false);
        copy->version_counter_ = counter;
        return copy;
    }

    // `.data` means no history, and no count of writes, at any level.
    c10::intrusive_ptr<TensorImpl> without_history() const {
        const at::Tensor data = at::Tensor(twin(version_counter_)).detach();
        for (shim_tensor *layer = lend(data); layer;) {
            if (!impl(layer)->is_inference())
                impl(layer)->set_version_counter(c10::VariableVersion(0));
            layer = shim_payload(layer) ? hooks.inner(shim_payload(layer)) : nullptr;
        }
        return data.getIntrusivePtr();
    }

    void drop_payload() {
        if (payload_)
            hooks.release(std::exchange(payload_, nullptr));
    }

    const char *tensorimpl_type_name() const override { return "a Batchlift tensor"; }

    void *payload_ = nullptr;
};

} // namespace

shim_tensor *shim_wrap(void *payload, shim_tensor *inner, bool batched) {
    return guarded_pointer(
        [&] { return give(at::detail::make_tensor<Wrapper>(payload, *impl(inner), batched)); });
}

bool shim_rewrap(shim_tensor *wrapper, void *payload, shim_tensor *inner, bool batched) {
    return guarded(
        [&] { static_cast<Wrapper *>(impl(wrapper))->point_at(payload, *impl(inner), batched); });
}

void shim::replace_data(const at::TensorBase &wrapper, const at::TensorBase &data) {
    static_cast<Wrapper *>(wrapper.unsafeGetTensorImpl())->replace_data(data);
}

void *shim_payload(const shim_tensor *tensor) {
    const c10::TensorImpl &self = *impl(tensor);
    const bool ours = self.key_set().has(front_key) && typeid(self) == typeid(Wrapper);
    return ours ? static_cast<const Wrapper &>(self).payload() : nullptr;
}

void shim_share_version(shim_tensor *tensor, const shim_tensor *other) {
    if (impl(other)->version_counter().enabled() && !impl(tensor)->is_inference())
        impl(tensor)->set_version_counter(impl(other)->version_counter());
}

int64_t shim_version(const shim_tensor *tensor) {
    const c10::VariableVersion &counter = impl(tensor)->version_counter();
    return counter.enabled() ? static_cast<int64_t>(counter.current_version()) : -1;
}

shim_modes shim_get_modes(void) {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::AutogradState &state = c10::AutogradState::get_tls_state();
    return {keys.included_.raw_repr(),  keys.excluded_.raw_repr(),
            state.get_grad_mode(),      state.get_fw_grad_mode(),
            state.get_inference_mode(), state.get_multithreading_enabled()};
}

void shim_set_modes(const shim_modes *modes) {
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    keys.included_ = DispatchKeySet(DispatchKeySet::RAW, modes->included);
    keys.excluded_ = DispatchKeySet(DispatchKeySet::RAW, modes->excluded);
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    c10::AutogradState &state = c10::AutogradState::get_tls_state();
    state.set_grad_mode(modes->grad);
    state.set_fw_grad_mode(modes->forward_grad);
    state.set_inference_mode(modes->inference);
    state.set_multithreading_enabled(modes->device_threads);
}

void shim_modes_intercept(shim_modes *modes) {
    modes->included |= DispatchKeySet(front_key).raw_repr();
    modes->excluded &= ~DispatchKeySet(front_key).raw_repr();
    modes->device_threads = false;
}

void shim_modes_allow_autograd(shim_modes *modes) {
    modes->included |= DispatchKeySet(DispatchKey::ADInplaceOrView).raw_repr();
    modes->excluded &= ~c10::autograd_dispatch_keyset_with_ADInplaceOrView.raw_repr();
    modes->grad = modes->forward_grad = true;
    modes->inference = false;
}

bool shim_modes_stop_autocast(shim_modes *modes) {
    const uint64_t before = modes->excluded;
    modes->excluded |= c10::default_excluded_set.raw_repr(); // autocast's keys, and no others
    return modes->excluded != before;
}

uint64_t shim_autocast_state(void) {
    uint64_t state = 0;
    for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA})
        state = state << 8 | (at::autocast::is_autocast_enabled(device)
                                  ? static_cast<uint64_t>(at::autocast::get_autocast_dtype(device))
                                  : 0);
    return state;
}
