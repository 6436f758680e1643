// The two dispatcher hooks, and start-up.
#include "aten/hooks.hpp"

#include "aten/divert.hpp"

#include <caffe2/core/common.h>
#include <dlfcn.h>
#include <torch/version.h>

using namespace shim;
using c10::DispatchKey;
using c10::RegistrationHandleRAII;

shim_hooks shim::hooks;

namespace {

void front_hook(const c10::OperatorHandle &op, c10::Stack *stack) {
    if (!hooks.front(opaque(op), reinterpret_cast<shim_stack *>(stack)))
        throw_recorded();
}

void back_hook(const c10::OperatorHandle &op, c10::Stack *stack) {
    if (!hooks.back(opaque(op), reinterpret_cast<shim_stack *>(stack)))
        throw_recorded();
}

struct RemovalListener final : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle &) override {}
    void onOperatorDeregistered(const c10::OperatorHandle &op) override {
        hooks.op_removed(opaque(op));
    }
};

void require_free(DispatchKey key, bool taken) {
    TORCH_CHECK(!taken, "Batchlift needs libtorch's dispatch key ", key,
                ", which another library (or a second copy of Batchlift) has taken");
}

RegistrationHandleRAII add_back_hook(const c10::OperatorHandle &op) {
    require_free(back_key, op.hasKernelForDispatchKey(back_key));
    return c10::Dispatcher::singleton().registerImpl(
        op.operator_name(), back_key, c10::KernelFunction::makeFromBoxedFunction<&back_hook>(),
        std::nullopt, nullptr, "Batchlift");
}

bool is_aten(const c10::OperatorName &name) {
    return name.name.starts_with("aten::");
}

// A composite stays above autograd unless a device has a kernel for it. One at the back key would
// make libtorch refuse the composite for tensors of oneDNN's layout.
bool passes_autograd(const c10::OperatorHandle &op) {
    constexpr auto devices = c10::DispatchKeySet(DispatchKey::Dense) |
                             c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask);
    return !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
           op.hasKernelForAnyDispatchKey(devices);
}

struct Lease {
    RegistrationHandleRAII kernel;
    size_t holders;
};

struct Registrations {
    std::vector<RegistrationHandleRAII> lasting;
    std::mutex &mutex = mutexes[SHIM_KERNELS_MUTEX];
    std::unordered_map<const c10::OperatorName *, Lease> leases;
};

// Never freed: wrappers may outlive any static object.
Registrations &registrations() {
    static auto *const all = new Registrations;
    return *all;
}

} // namespace

BackHookLease::BackHookLease(const c10::OperatorHandle &op) {
    const auto lock = lock_kernels(op);
    if (!lock)
        return;
    auto &leases = registrations().leases;
    auto found = leases.find(&op.operator_name());
    if (found == leases.end())
        found = leases.emplace(&op.operator_name(), Lease{add_back_hook(op), 0}).first;
    found->second.holders++;
    leased_ = found->first;
}

BackHookLease::~BackHookLease() {
    if (!leased_)
        return;
    const std::lock_guard lock(registrations().mutex);
    const auto found = registrations().leases.find(leased_);
    if (--found->second.holders == 0)
        registrations().leases.erase(found);
}

std::unique_lock<std::mutex> shim::lock_kernels(const c10::OperatorHandle &op) {
    return is_aten(op.operator_name()) ? std::unique_lock<std::mutex>()
                                       : std::unique_lock(registrations().mutex);
}

pthread_mutex_t *shim_mutex(int index) {
    return mutexes[index].native_handle();
}

bool shim_check_version(void) {
    // This may run beside any libtorch, so it uses no class of libtorch's and throws nothing.
    char message[PATH_MAX + 512];
    const auto &options = caffe2::GetBuildOptions();
    const auto found = options.find("TORCH_VERSION");
    const char *version = found == options.end() ? "an unknown version" : found->second.c_str();
    constexpr std::string_view own =
        C10_STRINGIZE(TORCH_VERSION_MAJOR) "." C10_STRINGIZE(TORCH_VERSION_MINOR) ".";
    if (std::string_view(version).starts_with(own))
        return true;
    Dl_info library = {};
    dladdr(&options, &library);
    std::snprintf(message, sizeof message,
                  "this Batchlift was built for libtorch %s, but the process has loaded %s (%s). "
                  "Build Batchlift against that libtorch, or load the one that it was built for",
                  TORCH_VERSION, version, library.dli_fname ? library.dli_fname : "libtorch_cpu");
    shim_set_error(message, SHIM_RUNTIME_ERROR);
    return false;
}

bool shim_install(const shim_hooks *given) {
    return guarded([&] {
        auto &dispatcher = c10::Dispatcher::singleton();
        require_free(front_key, dispatcher.hasBackendFallbackForDispatchKey(front_key));
        hooks = *given;
        std::vector<RegistrationHandleRAII> made;
        for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
            const auto op = is_aten(name) ? dispatcher.findSchema(name) : std::nullopt;
            if (op && passes_autograd(*op))
                made.push_back(add_back_hook(*op));
        }
        made.push_back(dispatcher.registerFallback(
            front_key, c10::KernelFunction::makeFromBoxedFunction<&front_hook>(), "Batchlift"));
        made.push_back(dispatcher.addRegistrationListener(std::make_unique<RemovalListener>()));
        divert_scripts();
        divert_autograd();
        install_allocator();
        registrations().lasting = std::move(made);
    });
}
