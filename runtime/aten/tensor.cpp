// Plain tensors, dtypes, and exceptions as C sees them.
#include "aten/common.hpp"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>

using namespace shim;

namespace {

thread_local std::string last_message;
thread_local shim_failure last_failure;

// The host must get this very one. It is never destroyed, since Python may be gone by then.
std::exception_ptr &host_exception() {
    thread_local union Lasting {
        std::exception_ptr exception;
        Lasting() : exception() {}
        ~Lasting() {}
    } lasting;
    return lasting.exception;
}

bool is_dtype(int code) {
    return code >= 0 && code < static_cast<int>(c10::ScalarType::Undefined);
}

at::Generator generator_of(const shim_object *given, const char *device) {
    return given ? reinterpret_cast<const c10::IValue *>(given)->toGenerator()
                 : at::globalContext().defaultGenerator(c10::Device(device));
}

} // namespace

void shim::record_current_exception() noexcept {
    try {
        throw;
    } catch (const c10::IndexError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_INDEX_ERROR);
    } catch (const c10::ValueError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_VALUE_ERROR);
    } catch (const c10::TypeError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_TYPE_ERROR);
    } catch (const c10::NotImplementedError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_NOT_IMPLEMENTED);
    } catch (const c10::LinAlgError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_LINALG_ERROR);
    } catch (const c10::OutOfMemoryError &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_OUT_OF_MEMORY);
    } catch (const c10::Error &error) {
        shim_set_error(error.what_without_backtrace(), SHIM_RUNTIME_ERROR);
    } catch (const std::runtime_error &error) {
        shim_set_error(error.what(), SHIM_RUNTIME_ERROR);
    } catch (const std::logic_error &error) {
        shim_set_error(error.what(), SHIM_RUNTIME_ERROR);
    } catch (const std::bad_alloc &error) {
        shim_set_error(error.what(), SHIM_RUNTIME_ERROR);
    } catch (const std::exception &error) {
        host_exception() = std::current_exception();
        shim_set_error(*error.what() ? error.what()
                                     : "code that libtorch called raised an exception",
                       SHIM_HOST_EXCEPTION);
    } catch (...) {
        shim_set_error("libtorch threw an unknown exception", SHIM_RUNTIME_ERROR);
    }
}

void shim::throw_recorded() {
    if (last_failure == SHIM_HOST_EXCEPTION && host_exception())
        std::rethrow_exception(std::exchange(host_exception(), nullptr));
    switch (last_failure) {
    case SHIM_INDEX_ERROR:
        C10_THROW_ERROR(IndexError, last_message);
    case SHIM_VALUE_ERROR:
        C10_THROW_ERROR(ValueError, last_message);
    case SHIM_TYPE_ERROR:
        C10_THROW_ERROR(TypeError, last_message);
    case SHIM_NOT_IMPLEMENTED:
        C10_THROW_ERROR(NotImplementedError, last_message);
    case SHIM_LINALG_ERROR:
        C10_THROW_ERROR(LinAlgError, last_message);
    case SHIM_OUT_OF_MEMORY:
        C10_THROW_ERROR(OutOfMemoryError, last_message);
    default:
        C10_THROW_ERROR(Error, last_message);
    }
}

void shim_set_error(const char *message, shim_failure failure) {
    last_failure = failure;
    try {
        last_message = message;
    } catch (const std::bad_alloc &) {
        last_message = "out of memory"; // short enough to need no allocation
    }
}

const char *shim_last_error(shim_failure *failure) {
    *failure = last_failure;
    return last_message.c_str();
}

const char *shim::device_text(c10::Device device) {
    thread_local std::string text;
    return device == c10::Device(c10::kCPU) ? "cpu" : (text = device.str()).c_str();
}

shim_tensor *shim_retain(shim_tensor *tensor) {
    return give(share(tensor));
}

void shim_release(shim_tensor *tensor) {
    adopt(tensor).reset();
}

void shim_describe(const shim_tensor *tensor, shim_meta *meta) {
    const c10::TensorImpl *self = impl(tensor);
    *meta = {};
    meta->dtype = static_cast<int>(self->dtype().toScalarType());
    // A nested or symbolic tensor has no sizes to give: it stays rank 0 and not dense.
    guarded([&] {
        const c10::Device device = self->device();
        meta->device_type = static_cast<int>(device.type());
        meta->device_index = static_cast<unsigned char>(device.index() + 1) - 1;
        const c10::IntArrayRef sizes = self->sizes();
        meta->sizes = sizes.data();
        meta->rank = static_cast<int>(sizes.size());
        meta->numel = self->numel();
        if (self->layout() != c10::kStrided || self->is_quantized())
            return;
        meta->strides = self->strides().data();
        meta->offset = self->storage_offset();
        meta->contiguous = self->is_contiguous();
        meta->conjugate = self->is_conj();
        meta->negative = self->is_neg();
        meta->zero = self->_is_zerotensor();
        meta->wrapped_number = self->is_wrapped_number();
        meta->dense = true;
    });
}

const char *shim_device_name(const shim_tensor *tensor) {
    return guarded_pointer([&] { return device_text(impl(tensor)->device()); });
}

const void *shim_storage_identity(const shim_tensor *tensor) {
    return impl(tensor)->unsafe_storage().unsafeGetStorageImpl();
}

bool shim_data(shim_tensor *tensor, void **data) {
    return guarded([&] { *data = impl(tensor)->mutable_data(); });
}

shim_tensor *shim_from_blob(void *data, int dtype, int rank, const int64_t *sizes,
                            const int64_t *strides, void (*release)(void *), void *context) {
    return guarded_pointer([&] {
        const std::shared_ptr<void> owner(context, [release](void *owned) {
            if (release)
                release(owned);
        });
        const auto count = static_cast<size_t>(rank);
        const c10::impl::ExcludeDispatchKeyGuard unseen(front_key);
        return give(at::from_blob(
            data, {sizes, count}, {strides, count}, [owner](void *) {},
            at::TensorOptions(static_cast<c10::ScalarType>(dtype)), c10::Device(c10::kCPU)));
    });
}

shim_tensor *shim_wrapped_number(const shim_value *number) {
    return guarded_pointer([&] {
        at::Scalar scalar;
        if (number->type == SHIM_BOOL)
            scalar = number->integer != 0;
        else if (number->type == SHIM_INT)
            scalar = number->integer;
        else if (number->type == SHIM_FLOAT)
            scalar = number->number[0];
        else
            scalar = c10::complex<double>(number->number[0], number->number[1]);
        const c10::impl::ExcludeDispatchKeyGuard unseen(front_key);
        return give(at::native::wrapped_scalar_tensor(scalar));
    });
}

shim_tensor *shim_from_aten(AtenTensorOpaque *handle) {
    return give(*reinterpret_cast<at::Tensor *>(handle));
}

AtenTensorOpaque *shim_to_aten(shim_tensor *tensor) {
    return guarded_pointer(
        [&] { return reinterpret_cast<AtenTensorOpaque *>(new at::Tensor(share(tensor))); });
}

const char *shim_dtype_name(int dtype) {
    // Copies, since older versions of libtorch give each name as a temporary.
    using Names = std::array<std::string, static_cast<size_t>(c10::ScalarType::Undefined)>;
    static const Names &names = *[] {
        auto *const kept = new Names; // never freed: other threads may print while this one exits
        Names &all = *kept;
        const bool usable = shim_check_version(); // a dtype can be printed before start-up
        for (size_t code = 0; usable && code < all.size(); code++)
            guarded(
                [&] { all[code] = c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first; });
        return kept;
    }();
    return is_dtype(dtype) && !names[dtype].empty() ? names[dtype].c_str() : nullptr;
}

size_t shim_dtype_size(int dtype) {
    return is_dtype(dtype) ? c10::elementSize(static_cast<c10::ScalarType>(dtype)) : 0;
}

bool shim_dtype_is_floating(int dtype) {
    return is_dtype(dtype) && c10::isFloatingType(static_cast<c10::ScalarType>(dtype));
}

bool shim_dtype_is_complex(int dtype) {
    return is_dtype(dtype) && c10::isComplexType(static_cast<c10::ScalarType>(dtype));
}

int shim_default_dtype(void) {
    return static_cast<int>(c10::get_default_dtype_as_scalartype());
}

bool shim_seed(uint64_t seed) {
    return guarded([&] { at::manual_seed(seed); });
}

shim_tensor *shim_generator_state(const shim_object *given, const char *device) {
    return guarded_pointer([&] {
        at::Generator generator = generator_of(given, device);
        const std::lock_guard lock(generator.mutex());
        const c10::impl::ExcludeDispatchKeyGuard unseen(front_key);
        return give(generator.get_state());
    });
}

bool shim_set_generator_state(const shim_object *given, const char *device, shim_tensor *state) {
    return guarded([&] {
        at::Generator generator = generator_of(given, device);
        const std::lock_guard lock(generator.mutex());
        const c10::impl::ExcludeDispatchKeyGuard unseen(front_key);
        generator.set_state(share(state));
    });
}

struct shim_watch {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
};

shim_watch *shim_watch_memory(const shim_tensor *tensor, int64_t *bytes) {
    return guarded_pointer([&] {
        const c10::Storage &memory = impl(tensor)->unsafe_storage();
        *bytes = static_cast<int64_t>(memory.nbytes());
        return new shim_watch{memory.getWeakStorageImpl()};
    });
}

bool shim_watch_has_ended(const shim_watch *watch) {
    return watch->memory.expired();
}

void shim_watch_free(shim_watch *watch) {
    delete watch;
}
