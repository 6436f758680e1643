// The stand-in's memory, and the kernel that runs every op on the CPU.
//
// Each storage on the device owns a CPU storage with the same bytes, its shadow. An op runs on CPU
// tensors over the shadows, and its results get storages on the device in turn.
#include "standin.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using c10::DispatchKey;
using c10::IValue;
using c10::Storage;

namespace {

const c10::Device device(c10::kCUDA, 0);

std::atomic<long> reads, assertions;

c10::DataPtr pointer_to(const Storage &shadow) {
    return {shadow.mutable_data(), new Storage(shadow),
            [](void *owned) { delete static_cast<Storage *>(owned); }, device};
}

const Storage &shadow_of(const Storage &storage) {
    return *static_cast<const Storage *>(storage.data_ptr().get_context());
}

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        return pointer_to(Storage(Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                                  c10::GetDefaultCPUAllocator(), true));
    }

    void copy_data(void *to, const void *from, size_t bytes) const override {
        default_copy_data(to, from, bytes);
    }
} allocator;

void copy_layout(const at::Tensor &from, const at::Tensor &to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                    from.storage_offset());
}

at::Tensor twin_over(const at::Tensor &model, Storage storage, DispatchKey key) {
    const at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(key), model.dtype());
    copy_layout(model, twin);
    twin._set_conj(model.is_conj());
    twin._set_neg(model.is_neg());
    return twin;
}

template <typename Change> IValue map_tensors(const IValue &value, const Change &change) {
    if (value.isTensor() && value.toTensor().defined())
        return change(value.toTensor());
    if (!value.isList())
        return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue &item : value.toListRef())
        changed.push_back(map_tensors(item, change));
    return changed;
}

// The tensors of one call, on both sides.
class Crossing {
public:
    at::Tensor to_host(const at::Tensor &tensor) {
        if (!tensor.is_cuda()) {
            pairs_.emplace_back(tensor, tensor);
            return tensor;
        }
        for (const auto &[outer, inner] : pairs_)
            if (outer.is_same(tensor))
                return inner;
        if (tensor._is_zerotensor())
            return pairs_
                .emplace_back(tensor, at::_efficientzerotensor(tensor.sizes(), tensor.dtype()))
                .second;
        const Storage &storage = tensor.storage();
        storages_.emplace(shadow_of(storage).unsafeGetStorageImpl(), storage);
        return pairs_.emplace_back(tensor, twin_over(tensor, shadow_of(storage), DispatchKey::CPU))
            .second;
    }

    // The op may have resized its arguments.
    void follow_changes() {
        for (const auto &[shadow, storage] : storages_) {
            if (storage.data() != shadow->data())
                storage.set_data_ptr_noswap(pointer_to(shadow_of(storage)));
            storage.set_nbytes(shadow->nbytes());
        }
        for (const auto &[outer, inner] : pairs_)
            if (outer.sizes() != inner.sizes() || outer.strides() != inner.strides() ||
                outer.storage_offset() != inner.storage_offset())
                copy_layout(inner, outer);
    }

    at::Tensor to_device(const at::Tensor &tensor) {
        for (const auto &[outer, inner] : pairs_)
            if (inner.is_same(tensor))
                return outer;
        TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized(),
                    "the stand-in has only dense tensors");
        if (tensor._is_zerotensor())
            return at::detail::empty_generic(
                tensor.sizes(), &allocator,
                c10::DispatchKeySet({DispatchKey::CUDA, DispatchKey::ZeroTensor}),
                tensor.scalar_type(), std::nullopt);
        const Storage &shadow = tensor.storage();
        const auto found = storages_.try_emplace(
            shadow.unsafeGetStorageImpl(), Storage::use_byte_size_t(),
            static_cast<int64_t>(shadow.nbytes()), pointer_to(shadow), &allocator, true);
        return twin_over(tensor, found.first->second, DispatchKey::CUDA);
    }

private:
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
    std::unordered_map<const c10::StorageImpl *, Storage> storages_; // by their shadows
};

// Whether CUDA's kernels take this argument from the CPU even if it has dims.
bool may_stay_on_host(const c10::OperatorHandle &op, const c10::Argument &argument) {
    const std::string &name = argument.name();
    return op.schema().name() == "aten::copy_" || name.ends_with("lengths") ||
           name == "batch_sizes" || name == "scalars" ||
           (name == "indices" && argument.type()->kind() == c10::TypeKind::ListType);
}

// Whether they take a 0-dim one, which elementwise kernels read on the host.
bool takes_host_scalars(const c10::OperatorHandle &op) {
    const std::string &name = op.schema().name();
    const auto is_part = [&](const char *part) { return name.find(part) != std::string::npos; };
    return op.hasTag(at::Tag::pointwise) ||
           std::ranges::any_of(std::array{"fill", "index_put", "_foreach", "_attention", "where",
                                          "floor_divide", "_backward"},
                               is_part);
}

// Whether the op's CUDA kernel would make the host wait for a value.
bool reads_device(const c10::OperatorHandle &op, c10::ArrayRef<IValue> args) {
    const std::string &name = op.schema().name();
    if (name == "aten::copy_")
        return args[0].toTensor().is_cpu();
    if (name == "aten::index" || name == "aten::_index_put_impl_")
        return std::ranges::any_of(args[1].toListRef(), [](const IValue &index) {
            return index.isTensor() && index.toTensor().defined() &&
                   index.toTensor().element_size() == 1; // a mask
        });
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

standin::Kernel own_kernel(const c10::OperatorHandle &op) {
    const auto &[name, overload] = op.operator_name();
    const auto found = standin::own_kernels().find(name);
    const bool serves =
        found != standin::own_kernels().end() && overload != "out" && overload != "quantized";
    return serves ? found->second : nullptr;
}

void run_on_host(const c10::OperatorHandle &op, c10::Stack *stack) {
    const c10::FunctionSchema &schema = op.schema();
    const size_t count = schema.arguments().size();
    c10::Stack values(stack->end() - static_cast<ptrdiff_t>(count), stack->end());
    torch::jit::drop(*stack, count);
    reads += reads_device(op, values);
    assertions += schema.name() == "aten::_assert_async";
    const c10::impl::ForceDispatchKeyGuard plain(
        c10::default_included_set,
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    Crossing crossing;
    for (size_t i = 0; i < count; i++) {
        const c10::Argument &argument = schema.arguments()[i];
        values[i] = values[i].isDevice() ? IValue(c10::Device(c10::kCPU)) : values[i];
        values[i] = map_tensors(values[i], [&](const at::Tensor &tensor) {
            const bool written = argument.alias_info() && argument.alias_info()->isWrite();
            TORCH_CHECK(tensor.is_cuda() ||
                            (tensor.dim() == 0 && !written && takes_host_scalars(op)) ||
                            may_stay_on_host(op, argument),
                        "Expected all tensors to be on the same device, but `", argument.name(),
                        "` of ", schema.name(), " is on the CPU");
            return crossing.to_host(tensor);
        });
    }
    if (const standin::Kernel own = own_kernel(op))
        values = own(standin::Call(schema, values));
    else
        op.callBoxed(&values);
    crossing.follow_changes();
    for (const IValue &result : values)
        stack->push_back(map_tensors(
            result, [&](const at::Tensor &tensor) { return crossing.to_device(tensor); }));
}

// A few composites reach their devices' code without the dispatcher.
bool needs_kernel(const c10::OperatorHandle &op) {
    const auto &[name, overload] = op.operator_name();
    if (own_kernel(op))
        return true;
    if (name == "aten::copy_" || name == "aten::convolution" ||
        name == "aten::convolution_backward")
        return overload.empty();
    return name.starts_with("aten::") && name != "aten::set_" && name != "aten::is_set_to" &&
           op.hasKernelForDispatchKey(DispatchKey::CPU);
}

// There is one device with one stream, on which everything has always finished.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    const c10::Stream stream{c10::Stream::DEFAULT, device};

    c10::Device getDevice() const override { return device; }
    c10::Device exchangeDevice(c10::Device) const override { return device; }
    c10::Stream getStream(c10::Device) const noexcept override { return stream; }
    c10::Stream getDefaultStream(c10::Device) const override { return stream; }
    c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream; }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
};

[[maybe_unused]] const auto *const registrations = [] {
    c10::SetAllocator(c10::kCUDA, &allocator);
    standin::install_choices();
    auto &dispatcher = c10::Dispatcher::singleton();
    auto *made = new std::vector<c10::RegistrationHandleRAII>;
    for (const c10::OperatorName &name : dispatcher.getAllOpNames())
        if (const auto op = dispatcher.findSchema(name); op && needs_kernel(*op))
            made->push_back(dispatcher.registerImpl(
                name, DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<&run_on_host>(),
                std::nullopt, nullptr, "the stand-in"));
    return made;
}();

} // namespace

namespace at {

// Versions of libtorch differ in which of these they have, so none is marked as an override.
struct CUDAHooks final : CUDAHooksInterface {
    explicit CUDAHooks(CUDAHooksArgs) {}
    void init() const {}
    bool isBuilt() const { return true; }
    bool hasCUDA() const { return true; }
    bool hasPrimaryContext(DeviceIndex) const { return true; }
    DeviceIndex deviceCount() const { return 1; }
    int getNumGPUs() const { return 1; }
    DeviceIndex current_device() const { return 0; }
    bool compiledWithCuDNN() const { return true; }
    std::string showConfig() const { return "  - A stand-in for CUDA\n"; }
    bool hasCuDNN() const { return true; }
    long versionCuDNN() const { return 91900; }
    long versionRuntimeCuDNN() const { return versionCuDNN(); }
    double batchnormMinEpsilonCuDNN() const { return 0; }
    const Generator &getDefaultGenerator(DeviceIndex) const {
        return detail::getDefaultCPUGenerator();
    }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

} // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// How often the host has waited for a value; how many assertions were left to the device.
extern "C" long standin_reads() {
    return reads;
}

extern "C" long standin_assertions() {
    return assertions;
}
