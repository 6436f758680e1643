// Batchlift for C++: the transforms on lambdas over torch::Tensor. Header only, over the C API.
//
// A transform takes a function with a fixed signature (no `auto` parameters) and gives a Function.
// Arguments and results may be any type that <batchlift/convert.hpp> lists. Failures are thrown as
// batchlift::Error, and an exception from the user's function arrives unchanged.
#pragma once

#include <batchlift/control.hpp>
#include <batchlift/convert.hpp>
#include <batchlift/statistics.hpp>
#include <torch/csrc/jit/api/function_impl.h>

#include <set>

namespace batchlift {

// Options. Their members mean what they do in the C headers.
struct VmapOptions {
    Value in_dims = {}, out_dims = {};
    int64_t chunk_size = 0;
    bl_randomness randomness = BL_RANDOMNESS_ERROR;
    bl_fallback fallback = BL_FALLBACK_INHERIT;
    const char *axis_name = nullptr;
    int64_t memory_budget = 0;
};

struct JacobianOptions {
    int64_t chunk_size = 0;
    bl_randomness randomness = BL_RANDOMNESS_ERROR;
    int64_t memory_budget = 0;
};

struct CheckOptions {
    Value in_dims = {}, argnums = {};
    double tolerance = 0;
};

struct ExportOptions {
    int64_t opset = 0;
    std::vector<std::string> input_names = {}, output_names = {};
};

// One row of a report.
struct OpTime {
    std::string op, way;
    int64_t calls;
    double seconds;
};

template <> struct Convert<OpTime> {
    static OpTime from(bl_value row) {
        return {detail::from<std::string>(bl_get(row, "op")),
                detail::from<std::string>(bl_get(row, "way")),
                detail::from<int64_t>(bl_get(row, "calls")),
                detail::from<double>(bl_get(row, "seconds"))};
    }
};

// A batch whose examples may differ in shape: see bl_ragged. It also takes a result that is
// stacked.
struct Ragged {
    std::vector<at::Tensor> examples;
};

template <> struct Convert<Ragged> {
    static bl_value to(const Ragged &batch) { return bl_ragged(detail::to(batch.examples)); }
    static Ragged from(bl_value value) {
        return {bl_kind_of(value) == BL_KIND_TENSOR ? detail::from<at::Tensor>(value).unbind()
                                                    : detail::from<std::vector<at::Tensor>>(value)};
    }
};

namespace detail {

// The argument that the positions I... select, or the tuple of them; the first if there are none.
template <typename Args, size_t... I> struct Select {
    using type = std::tuple<std::tuple_element_t<I, Args>...>;
    static bl_value argnums() { return to(std::make_tuple(I...)); }
};
template <typename Args, size_t I> struct Select<Args, I> {
    using type = std::tuple_element_t<I, Args>;
    static bl_value argnums() { return to(I); }
};
template <typename Args> struct Select<Args> : Select<Args, 0> {};

// The types and options for differentiating the function type F by its arguments I...
template <typename F, size_t... I> struct Derivative : Aux<typename FunctionOf<F>::Result> {
    using Source = FunctionOf<F>;
    using Selection = Select<typename Source::Arguments, I...>;
    using Gradient = typename Selection::type;
    template <typename T> using Jacobian = typename Graft<T, Gradient>::type;

    template <typename Made> static Made make(decltype(&bl_grad_with) transform, F &&f) {
        const Scope scope;
        const bl_grad_options options{sizeof options, Selection::argnums(), Derivative::present};
        return Made(transform(Source(std::forward<F>(f)).handle(), &options));
    }

    template <typename T>
    static auto make(decltype(&bl_jacrev_with) transform, F &&f, const JacobianOptions &given) {
        const Scope scope;
        const bl_jacobian_options options{sizeof options,      Selection::argnums(),
                                          Derivative::present, given.chunk_size,
                                          given.randomness,    given.memory_budget};
        return Giving<T>(transform(Source(std::forward<F>(f)).handle(), &options));
    }

    // A function of f's arguments that gives a T, and f's aux beside it.
    template <typename T>
    using Giving = typename Source::template Returning<typename Derivative::template Beside<T>>;
};

// Calls `visit(name, tensor)` on the parameters of a torch::nn or a TorchScript module.
template <typename Module, typename Visit> void each_parameter(const Module &module, Visit visit) {
    if constexpr (requires { module->named_parameters(); }) {
        each_parameter(*module, visit);
    } else {
        std::set<const void *> seen; // a tied parameter goes by its first name
        for (const auto &item : module.named_parameters()) {
            std::pair<std::string, at::Tensor> named;
            if constexpr (requires { item.key(); })
                named = {item.key(), item.value()};
            else
                named = {item.name, item.value};
            if (named.second.defined() && seen.insert(named.second.unsafeGetTensorImpl()).second)
                visit(named.first, named.second);
        }
    }
}

} // namespace detail

template <typename F> FunctionOf<F> vmap(F &&f, const VmapOptions &given = {}) {
    const detail::Scope scope;
    bl_vmap_options options{};
    options.size = sizeof options;
    options.in_dims = given.in_dims.handle();
    options.out_dims = given.out_dims.handle();
    options.chunk_size = given.chunk_size;
    options.randomness = given.randomness;
    options.fallback = given.fallback;
    options.axis_name = given.axis_name;
    options.memory_budget = given.memory_budget;
    return FunctionOf<F>(bl_vmap_with(FunctionOf<F>(std::forward<F>(f)).handle(), &options));
}

// The derivatives are by the first argument, or by those named: grad<0, 2>(f). If `f` returns a
// WithAux, so does its derivative; vjp and jvp put the aux last in their tuple.
template <size_t... I, typename F> auto grad(F &&f) {
    using D = detail::Derivative<F, I...>;
    return D::template make<typename D::template Giving<typename D::Gradient>>(bl_grad_with,
                                                                               std::forward<F>(f));
}

// Gives (gradient, f's result).
template <size_t... I, typename F> auto grad_and_value(F &&f) {
    using D = detail::Derivative<F, I...>;
    using Pair = std::tuple<typename D::Gradient, typename D::Source::Result>;
    return D::template make<typename D::Source::template Returning<Pair>>(bl_grad_and_value_with,
                                                                          std::forward<F>(f));
}

// Gives (result, pullback).
template <size_t... I, typename F> auto vjp(F &&f) {
    using D = detail::Derivative<F, I...>;
    using Pullback = Function<typename D::Gradient(typename D::Result)>;
    using Pair = typename D::template After<typename D::Result, Pullback>;
    return D::template make<typename D::Source::template Returning<Pair>>(bl_vjp_with,
                                                                          std::forward<F>(f));
}

// Takes (the tuple of f's arguments, tangent) and gives (result, its tangent).
template <size_t... I, typename F> auto jvp(F &&f) {
    using D = detail::Derivative<F, I...>;
    using Pair = typename D::template After<typename D::Result, typename D::Result>;
    return D::template make<Function<Pair(typename D::Source::Arguments, typename D::Gradient)>>(
        bl_jvp_with, std::forward<F>(f));
}

// Takes what jvp takes, and gives the Hessian's product with the tangent.
template <size_t... I, typename F> auto hvp(F &&f) {
    using D = detail::Derivative<F, I...>;
    using Product = typename D::template Beside<typename D::Gradient>;
    return D::template make<Function<Product(typename D::Source::Arguments, typename D::Gradient)>>(
        bl_hvp_with, std::forward<F>(f));
}

template <size_t... I, typename F> auto jacrev(F &&f, const JacobianOptions &options = {}) {
    using D = detail::Derivative<F, I...>;
    return D::template make<typename D::template Jacobian<typename D::Result>>(
        bl_jacrev_with, std::forward<F>(f), options);
}

template <size_t... I, typename F> auto jacfwd(F &&f, const JacobianOptions &options = {}) {
    using D = detail::Derivative<F, I...>;
    return D::template make<typename D::template Jacobian<typename D::Result>>(
        bl_jacfwd_with, std::forward<F>(f), options);
}

template <size_t... I, typename F> auto hessian(F &&f, const JacobianOptions &options = {}) {
    using D = detail::Derivative<F, I...>;
    using First = typename D::template Jacobian<typename D::Result>;
    return D::template make<typename D::template Jacobian<First>>(bl_hessian_with,
                                                                  std::forward<F>(f), options);
}

template <typename Tree> Tree stop_gradient(const Tree &tree) {
    return detail::call<Tree>([&] { return bl_stop_gradient(detail::to(tree)); });
}

template <typename Tree> Tree stack_trees(const std::vector<Tree> &trees) {
    return detail::call<Tree>([&] { return bl_stack_trees(detail::to(trees)); });
}

// `f`, which uses the tensors in `captured`, as a function of (their replacements, f's
// arguments...).
template <typename F, typename Tree> auto substitute(F &&f, const Tree &captured) {
    const detail::Scope scope;
    return typename FunctionOf<F>::template TakingFirst<Tree>(
        bl_substitute(FunctionOf<F>(std::forward<F>(f)).handle(), detail::to(captured)));
}

using Parameters = std::map<std::string, at::Tensor>;

// A module's parameters by name, detached. They share its memory, so they follow its training.
template <typename Module> Parameters parameters(const Module &module) {
    Parameters all;
    detail::each_parameter(module,
                           [&](const auto &name, const auto &p) { all[name] = p.detach(); });
    return all;
}

// `f`, which calls `module`, as a function of (Parameters, f's arguments...).
template <typename Module, typename F> auto with_parameters(const Module &module, F &&f) {
    Parameters own;
    detail::each_parameter(module, [&](const auto &name, const auto &p) { own[name] = p; });
    return substitute(std::forward<F>(f), own);
}

// A saved model as (function, parameters): see <batchlift/model.h>. `Signature` is that of its
// `forward`, and the function takes the parameters first.
template <typename Signature>
using Model = std::pair<typename Function<Signature>::template TakingFirst<Parameters>, Parameters>;

template <typename Signature = at::Tensor(at::Tensor)>
Model<Signature> load_model(const std::string &path) {
    return detail::call<Model<Signature>>([&] { return bl_load_model(path.c_str()); });
}

template <typename Signature = at::Tensor(at::Tensor)>
Model<Signature> load_exported_model(const std::string &path) {
    return detail::call<Model<Signature>>([&] { return bl_load_exported_model(path.c_str()); });
}

inline at::Tensor cbrt(const at::Tensor &x) {
    return detail::call<at::Tensor>([&] { return bl_cbrt(detail::to(x)); });
}

inline at::Tensor reduce_precision(const at::Tensor &x, int64_t exponent_bits,
                                   int64_t mantissa_bits) {
    return detail::call<at::Tensor>(
        [&] { return bl_reduce_precision(detail::to(x), exponent_bits, mantissa_bits); });
}

inline at::Tensor popcount(const at::Tensor &x) {
    return detail::call<at::Tensor>([&] { return bl_popcount(detail::to(x)); });
}

inline at::Tensor count_leading_zeros(const at::Tensor &x) {
    return detail::call<at::Tensor>([&] { return bl_count_leading_zeros(detail::to(x)); });
}

// Each rule is a function as <batchlift/custom.h> describes it, with `args` as a std::tuple.
struct CustomRules {
    Value vjp = {}, jvp = {}, vmap = {};
};

template <typename F> FunctionOf<F> custom(F &&f, const CustomRules &rules) {
    const detail::Scope scope;
    const bl_custom_options options{sizeof options, rules.vjp.handle(), rules.jvp.handle(),
                                    rules.vmap.handle()};
    return FunctionOf<F>(bl_custom_with(FunctionOf<F>(std::forward<F>(f)).handle(), &options));
}

inline void register_batching_rule(const std::string &op, const Value &rule) {
    detail::call<Value>([&] { return bl_register_batching_rule(op.c_str(), rule.handle()); });
}

template <typename F> FunctionOf<F> compile(F &&f, int64_t cache_size = 0) {
    const detail::Scope scope;
    bl_compile_options options{};
    options.size = sizeof options;
    options.cache_size = cache_size;
    return FunctionOf<F>(bl_compile_with(FunctionOf<F>(std::forward<F>(f)).handle(), &options));
}

template <typename F, typename... Args>
std::string plan_of(const F &compiled, const Args &...args) {
    return detail::call<std::string>(
        [&] { return bl_plan_of(compiled.handle(), tuple(args...).handle()); });
}

// The collectives of <batchlift/collectives.h>.
inline int64_t axis_size(const char *axis) {
    return detail::call<int64_t>([&] { return bl_axis_size(axis); });
}

inline at::Tensor axis_index(const char *axis) {
    return detail::call<at::Tensor>([&] { return bl_axis_index(axis); });
}

template <typename Tree> Tree axis_sum(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_axis_sum(detail::to(tree), axis); });
}

template <typename Tree> Tree axis_mean(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_axis_mean(detail::to(tree), axis); });
}

template <typename Tree> Tree axis_max(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_axis_max(detail::to(tree), axis); });
}

template <typename Tree> Tree all_gather(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_all_gather(detail::to(tree), axis); });
}

template <typename Tree> Tree all_to_all(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_all_to_all(detail::to(tree), axis); });
}

template <typename Tree> Tree reduce_scatter(const Tree &tree, const char *axis) {
    return detail::call<Tree>([&] { return bl_reduce_scatter(detail::to(tree), axis); });
}

template <typename Tree>
Tree axis_permute(const Tree &tree, const char *axis,
                  const std::vector<std::pair<int64_t, int64_t>> &pairs) {
    return detail::call<Tree>(
        [&] { return bl_axis_permute(detail::to(tree), axis, detail::to(pairs)); });
}

template <typename Tree> Tree axis_broadcast(const Tree &tree, const char *axis, int64_t source) {
    return detail::call<Tree>([&] { return bl_axis_broadcast(detail::to(tree), axis, source); });
}

// Gives (f's result, how its vmaps ran their ops).
template <typename F> auto report(F &&f) {
    const detail::Scope scope;
    using Pair = std::tuple<typename FunctionOf<F>::Result, std::vector<OpTime>>;
    return typename FunctionOf<F>::template Returning<Pair>(
        bl_report(FunctionOf<F>(std::forward<F>(f)).handle()));
}

// Throws if vmap(f) differs from the loop on `args`, or a derivative from finite differences.
template <typename F>
void check(F &&f, const typename FunctionOf<F>::Arguments &args, const CheckOptions &given = {}) {
    const bl_check_options options{sizeof options, given.in_dims.handle(), given.argnums.handle(),
                                   given.tolerance};
    const FunctionOf<F> function(std::forward<F>(f));
    detail::call<Value>(
        [&] { return bl_check_with(function.handle(), detail::to(args), &options); });
}

// Saves what `f` does to `args` as an ONNX model for tensors of those shapes and dtypes.
template <typename F>
void export_onnx(const std::string &path, F &&f, const typename FunctionOf<F>::Arguments &args,
                 const ExportOptions &given = {}) {
    const FunctionOf<F> function(std::forward<F>(f));
    const auto names = [](const auto &all) { return all.empty() ? BL_DEFAULT : detail::to(all); };
    detail::call<Value>([&] {
        const bl_export_options options{sizeof options, given.opset, names(given.input_names),
                                        names(given.output_names)};
        return bl_export_onnx_with(path.c_str(), function.handle(), detail::to(args), &options);
    });
}

} // namespace batchlift
