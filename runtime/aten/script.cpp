// TorchScript inside a transform.
//
// An optimised graph attaches derivatives of its own and fuses kernels, both out of the
// dispatcher's sight. libtorch's switch for the optimiser does not help: a function keeps the plan
// that it has, optimised or not, and a profile taken on wrappers would spoil the plan for ordinary
// calls. So inside a transform a function runs as a second, unoptimised plan, and its own is left
// alone.
#include "aten/common.hpp"
#include "aten/divert.hpp"

#include <torch/csrc/jit/api/function_impl.h>

#include <map>

namespace {

namespace jit = torch::jit;
using FuturePointer = c10::intrusive_ptr<c10::ivalue::Future>;
using CodeReceiver = c10::function_ref<void(const jit::Code &)>;

bool is_transformed(const jit::Stack &stack) {
    return c10::impl::tls_is_dispatch_key_included(shim::front_key) ||
           std::ranges::any_of(stack, [](const c10::IValue &value) {
               return value.isTensor() && value.toTensor().key_set().has(shim::front_key);
           });
}

class PlainPlans {
public:
    jit::Code of(jit::GraphFunction &function, jit::Stack &stack) {
        // Passes may compute on the graph's constants, which is no part of the transformed
        // function.
        const c10::impl::ExcludeDispatchKeyGuard unseen(shim::front_key);
        function.ensure_defined();
        return executor(function.optimized_graph(), function.name()).getPlanFor(stack).code;
    }

private:
    using Executors = std::map<std::weak_ptr<jit::Graph>, jit::GraphExecutor, std::owner_less<>>;

    jit::GraphExecutor executor(const std::shared_ptr<jit::Graph> &graph, const std::string &name) {
        Executors unused; // freed after the lock, since a graph may hold Python objects
        const std::lock_guard lock(mutex_);
        if (const auto found = executors_.find(graph); found != executors_.end())
            return found->second;
        for (auto next = executors_.begin(); next != executors_.end();)
            if (const auto entry = next++; entry->first.expired())
                unused.insert(executors_.extract(entry));
        return executors_.try_emplace(graph, graph, name, jit::SIMPLE).first->second;
    }

    std::mutex mutex_;
    Executors executors_;
};

jit::Code plain_code(jit::GraphFunction &function, jit::Stack &stack) {
    static auto *const plans = new PlainPlans; // never freed: Python may have ended by then
    return plans->of(function, stack);
}

// Levels belong to a thread, so a fork runs at once and in place. Forked functions are part of the
// second plan, which makes the optimiser's switch the right tool for them.
class PlainRun {
public:
    PlainRun(jit::GraphFunction &function, jit::Stack &stack)
        : state_(plain_code(function, stack), [](const std::function<void()> &task) { task(); }) {}

    jit::InterpreterState *operator->() { return &state_; }

private:
    jit::InterpreterState state_;
    jit::GraphOptimizerEnabledGuard unoptimised_{false};
};

void (*own_run)(jit::GraphFunction &, jit::Stack &);
FuturePointer (*own_run_async)(jit::GraphFunction &, jit::Stack &, jit::TaskLauncher);
bool (*own_call)(jit::GraphFunction &, jit::Stack &, std::optional<size_t>, CodeReceiver);

void run_script(jit::GraphFunction &function, jit::Stack &stack) {
    if (is_transformed(stack))
        PlainRun(function, stack)->run(stack);
    else
        own_run(function, stack);
}

FuturePointer run_script_async(jit::GraphFunction &function, jit::Stack &stack,
                               jit::TaskLauncher launcher) {
    return is_transformed(stack) ? PlainRun(function, stack)->runAsync(stack)
                                 : own_run_async(function, stack, std::move(launcher));
}

// How the interpreter calls what it could not inline, such as a method of an interface.
bool call_script(jit::GraphFunction &function, jit::Stack &stack, std::optional<size_t> bailouts,
                 CodeReceiver receive) {
    if (!is_transformed(stack))
        return own_call(function, stack, bailouts, receive);
    receive(plain_code(function, stack));
    return true;
}

} // namespace

void shim::divert_scripts() {
    using Function = jit::GraphFunction;
    using Call = bool (Function::*)(jit::Stack &, std::optional<size_t>, CodeReceiver);
    const Function any("any", nullptr, nullptr);
    divert(any, &Function::run, run_script, own_run);
    divert(any, &Function::runAsync, run_script_async, own_run_async);
    divert(any, static_cast<Call>(&Function::call), call_script, own_call);
}
