// Entry points to libtorch's reverse and forward mode.
#include "aten/common.hpp"
#include "aten/compat.hpp"
#include "aten/divert.hpp"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/VariableHooksInterface.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <unordered_set>

using namespace shim;
namespace autograd = torch::autograd;

struct shim_graph {
    autograd::edge_list inputs, outputs;
};

namespace {

autograd::edge_list edges_of(size_t count, shim_tensor *const *tensors) {
    autograd::edge_list edges;
    for (const shim_tensor *tensor : c10::ArrayRef(tensors, count))
        edges.push_back(tensor && impl(tensor)->requires_grad()
                            ? autograd::impl::gradient_edge(share(tensor))
                            : autograd::Edge());
    return edges;
}

struct Pullback final : autograd::Node {
    Pullback(autograd::edge_list &&edges, shim_pullback pull, std::shared_ptr<void> context)
        : Node(std::move(edges)), pull_(pull), context_(std::move(context)) {}

    std::string name() const override { return "BatchliftPullback"; }

    void release_variables() override { context_.reset(); }

    autograd::variable_list apply(autograd::variable_list &&cotangents) override {
        TORCH_CHECK(context_, "this graph has already been run backward and freed");
        const size_t count = num_outputs();
        std::vector<shim_tensor *> given, taken(count);
        for (const at::Tensor &cotangent : cotangents)
            given.push_back(lend(cotangent));
        const auto needed = std::make_unique<bool[]>(count);
        for (size_t i = 0; i < count; i++)
            needed[i] = task_should_compute_output(i);
        autograd::variable_list gradients(count);
        if (!pull_(context_.get(), given.data(), needed.get(), taken.data()))
            throw_recorded();
        for (size_t i = 0; i < count; i++)
            gradients[i] = adopt(taken[i]);
        return gradients;
    }

private:
    shim_pullback pull_;
    std::shared_ptr<void> context_;
};

struct {
    std::mutex &mutex = mutexes[SHIM_FORWARD_MODE_MUTEX];
    int users = 0;
    bool ours = false;
    std::weak_ptr<autograd::ForwardADLevel> level;
} forward_mode;

const autograd::Node *node_of(const shim_tensor *tensor) {
    const auto *meta = static_cast<const autograd::AutogradMeta *>(impl(tensor)->autograd_meta());
    return meta ? meta->grad_fn_.get() : nullptr;
}

void check_plain_use(const char *what, const at::TensorBase &tensor, bool adds_hook) {
    const void *payload =
        shim_payload(reinterpret_cast<shim_tensor *>(tensor.unsafeGetTensorImpl()));
    if (payload && !hooks.plain_autograd(what, payload, adds_hook))
        throw_recorded();
}

using TensorHook = std::function<at::TensorBase(const at::TensorBase &)>;

unsigned (*own_register_hook)(const at::impl::VariableHooksInterface &, const at::TensorBase &,
                              TensorHook);
shim::FunctionOf<decltype(&autograd::Engine::execute)> own_execute;

unsigned checked_register_hook(const at::impl::VariableHooksInterface &self,
                               const at::TensorBase &tensor, TensorHook hook) {
    check_plain_use("register_hook", tensor, true);
    return own_register_hook(self, tensor, std::move(hook));
}

void (*own_set_data)(const at::impl::VariableHooksInterface &, const at::TensorBase &,
                     const at::TensorBase &);

// A plain tensor would take over a wrapper's dispatch keys without becoming one.
void checked_set_data(const at::impl::VariableHooksInterface &self, const at::TensorBase &tensor,
                      const at::TensorBase &data) {
    if (data.defined() &&
        shim_payload(reinterpret_cast<shim_tensor *>(tensor.unsafeGetTensorImpl())))
        return replace_data(tensor, data);
    TORCH_CHECK(!data.defined() ||
                    !shim_payload(reinterpret_cast<shim_tensor *>(data.unsafeGetTensorImpl())),
                "a tensor from inside a transform cannot become another tensor's data. Use copy_, "
                "and run a lazy module once before transforming it");
    own_set_data(self, tensor, data);
}

// Whether the graph that leads back from `starts`, those included, has one of `ends`.
bool reaches(autograd::edge_list starts, const autograd::edge_list &ends) {
    const std::unordered_set<autograd::Edge> wanted(ends.begin(), ends.end());
    std::unordered_set<const autograd::Node *> seen;
    while (!starts.empty()) {
        const autograd::Edge edge = std::move(starts.back());
        starts.pop_back();
        if (edge.is_valid() && wanted.contains(edge))
            return true;
        if (edge.is_valid() && seen.insert(edge.function.get()).second)
            std::ranges::copy(edge.function->next_edges(), std::back_inserter(starts));
    }
    return false;
}

// Gives the inputs as the graph inside a transform has them. A gradient that is accumulated in a
// stand-in would be lost.
autograd::edge_list with_stand_ins(const autograd::edge_list &roots, autograd::edge_list inputs,
                                   bool accumulate) {
    autograd::edge_list stand_ins;
    for (size_t i = 0; shim_tensor *outside = hooks.outside_tensor(i); i++) {
        const autograd::Edge edge = edges_of(1, &outside)[0];
        const bool is_input = edge.is_valid() && std::ranges::find(inputs, edge) != inputs.end();
        shim_tensor *stand_in = hooks.stand_in(outside, is_input);
        if (!stand_in)
            throw_recorded();
        stand_ins.push_back(edges_of(1, &stand_in)[0]);
        if (is_input)
            std::ranges::replace(inputs, edge, stand_ins.back());
    }
    TORCH_CHECK(!accumulate || stand_ins.empty() ||
                    !reaches(inputs.empty() ? roots : inputs, stand_ins),
                "inside a transform, backward() cannot follow a tensor from outside it. Use "
                "autograd's grad, or Batchlift's");
    return inputs;
}

// The engine is given edges, of which only a leaf's leads back to its tensor. That suffices, since
// wrappers without a graph are leaves.
template <typename... Options>
autograd::variable_list checked_execute(autograd::Engine &self, const autograd::edge_list &roots,
                                        const autograd::variable_list &seeds, bool keep,
                                        bool create_graph, bool accumulate,
                                        const autograd::edge_list &given, Options... options) {
    const autograd::edge_list inputs = with_stand_ins(roots, given, accumulate);
    for (const autograd::edge_list *edges : {&roots, &inputs})
        for (const autograd::Edge &edge : *edges)
            if (const auto *leaf = dynamic_cast<autograd::AccumulateGrad *>(edge.function.get()))
                check_plain_use(accumulate ? "backward()" : "torch::autograd::grad", leaf->variable,
                                false);
    return own_execute(self, roots, seeds, keep, create_graph, accumulate, inputs, options...);
}

} // namespace

void shim::divert_autograd() {
    divert(*at::impl::GetVariableHooks(), &at::impl::VariableHooksInterface::_register_hook,
           checked_register_hook, own_register_hook);
    divert(*at::impl::GetVariableHooks(), &at::impl::VariableHooksInterface::set_data,
           checked_set_data, own_set_data);
    divert(autograd::Engine::get_default_engine(), &autograd::Engine::execute, checked_execute,
           own_execute);
}

bool shim_requires_grad(const shim_tensor *tensor) {
    return impl(tensor)->requires_grad();
}

bool shim_set_requires_grad(shim_tensor *tensor) {
    return guarded([&] { impl(tensor)->set_requires_grad(true); });
}

bool shim_concerns_autograd(const shim_tensor *tensor) {
    return impl(tensor)->autograd_meta() != nullptr || impl(tensor)->is_inference();
}

shim_maker shim_maker_of(const shim_tensor *tensor) {
    const autograd::Node *node = node_of(tensor);
    // One class is a template and the other private, so only their names can be tested.
    const char *type = node ? typeid(*node).name() : "";
    if (std::strstr(type, "DifferentiableGraphBackward"))
        return SHIM_BY_SCRIPT;
    return std::strstr(type, "CppNode") ? SHIM_BY_FUNCTION : SHIM_BY_OP;
}

bool shim_made_on_other_thread(const shim_tensor *tensor) {
    const autograd::Node *node = node_of(tensor);
    return node && node->thread_id() != at::RecordFunction::currentThreadId();
}

bool shim_stems_from(shim_tensor *tensor, size_t count, shim_tensor *const *sources, bool *stems) {
    return guarded([&] {
        *stems =
            node_of(tensor) && reaches(node_of(tensor)->next_edges(), edges_of(count, sources));
    });
}

bool shim_find_inputs(const shim_tensor *tensor, size_t count, shim_tensor *const *candidates,
                      bool *is_input, bool *all_found, bool *has_constant) {
    return guarded([&] {
        const autograd::edge_list edges = edges_of(count, candidates);
        std::fill_n(is_input, count, false);
        *all_found = true;
        *has_constant = false;
        for (const autograd::Edge &edge : node_of(tensor)->next_edges()) {
            const auto found = std::ranges::find(edges, edge);
            *has_constant |= !edge.is_valid();
            *all_found &= !edge.is_valid() || found != edges.end();
            if (edge.is_valid() && found != edges.end())
                is_input[found - edges.begin()] = true;
        }
    });
}

bool shim_has_saved_tensor_hooks(void) {
    return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool shim_pause_saved_tensor_hooks(bool paused) {
    return at::SavedTensorDefaultHooks::set_tracing(paused);
}

shim_graph *shim_graph_new(size_t input_count, shim_tensor *const *inputs, size_t output_count,
                           shim_tensor *const *outputs) {
    return guarded_pointer([&] {
        return new shim_graph{edges_of(input_count, inputs), edges_of(output_count, outputs)};
    });
}

void shim_graph_free(void *graph) {
    delete static_cast<shim_graph *>(graph);
}

bool shim_graph_pull(shim_graph *graph, shim_tensor *const *cotangents, bool keep,
                     shim_tensor **gradients) {
    c10::AutogradState &state = c10::AutogradState::get_tls_state();
    const bool threaded = state.get_multithreading_enabled();
    state.set_multithreading_enabled(false); // levels belong to this thread
    const bool done = guarded([&] {
        autograd::edge_list roots;
        autograd::variable_list seeds;
        for (size_t i = 0; i < graph->outputs.size(); i++) {
            if (cotangents[i] && graph->outputs[i].is_valid()) {
                roots.push_back(graph->outputs[i]);
                seeds.push_back(share(cotangents[i]));
            }
        }
        autograd::variable_list found(graph->inputs.size());
        if (!roots.empty() && !graph->inputs.empty())
            found = autograd::Engine::get_default_engine().execute(
                roots, seeds, keep, c10::GradMode::is_enabled(), false, graph->inputs);
        for (size_t i = 0; i < found.size(); i++)
            gradients[i] = give(std::move(found[i]));
    });
    state.set_multithreading_enabled(threaded);
    return done;
}

bool shim_attach_pullback(size_t input_count, shim_tensor *const *inputs, size_t output_count,
                          shim_tensor *const *outputs, shim_pullback pull, void *context,
                          void (*release)(void *)) {
    return guarded([&] {
        std::shared_ptr<void> owned(context, release);
        const auto node =
            compat::make_node<Pullback>(edges_of(input_count, inputs), pull, std::move(owned));
        for (const shim_tensor *output : c10::ArrayRef(outputs, output_count))
            autograd::set_history(share(output), node);
    });
}

bool shim_forward_begin(void) {
    return guarded([] {
        const std::lock_guard lock(forward_mode.mutex);
        if (forward_mode.users == 0) {
            forward_mode.ours = !autograd::ForwardADLevel::try_get_by_idx(0);
            if (forward_mode.ours)
                autograd::ForwardADLevel::get_next_idx();
            forward_mode.level = autograd::ForwardADLevel::get_by_idx(0);
        }
        forward_mode.users++;
    });
}

bool shim_forward_end(void) {
    return guarded([] {
        // The level outlives the lock, since freeing its tangents may wait for Python's GIL.
        std::shared_ptr<autograd::ForwardADLevel> level;
        const std::lock_guard lock(forward_mode.mutex);
        forward_mode.users--;
        level = forward_mode.level.lock();
        TORCH_CHECK(level, "another thread closed libtorch's one "
                           "forward-mode level while jvp was using it");
        if (forward_mode.users == 0 && forward_mode.ours)
            autograd::ForwardADLevel::release_idx(0);
    });
}

bool shim_set_tangent(shim_tensor *tensor, shim_tensor *tangent) {
    return guarded([&] { share(tensor)._set_fw_grad(share(tangent), 0, false); });
}

bool shim_tangent(shim_tensor *tensor, shim_tensor **tangent) {
    return guarded([&] { *tangent = give(share(tensor)._fw_grad(0)); });
}
