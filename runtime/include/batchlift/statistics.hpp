// The functions of <batchlift/clipping.h> and <batchlift/statistics.h>. Include batchlift.hpp.
#pragma once

#include <batchlift/convert.hpp>

namespace batchlift {

// The members mean what they do in C. has_aux follows from a loss that returns a WithAux.
struct ClipOptions {
    int64_t chunk_size = 0;
    bl_randomness randomness = BL_RANDOMNESS_ERROR;
    const char *axis_name = nullptr;
    bool float32_sum = false, record_each_call = false;
    Value in_dims = {};
};

// The options that change a function's type follow the others: grad_gram(f, {}, TwoBatches{}).
struct ByGroup {};
struct TwoBatches {};

namespace detail {

template <typename Arguments, typename... Forms> struct Statistic;
template <typename Params, typename... Args, typename... Forms>
struct Statistic<std::tuple<Params, Args...>, Forms...> {
    static constexpr bool by_group = (std::is_same_v<Forms, ByGroup> || ...);
    static constexpr bool two_batches = (std::is_same_v<Forms, TwoBatches> || ...);
    static_assert(sizeof...(Forms) == by_group + two_batches, "expected ByGroup or TwoBatches");

    using Parameters = Params;
    using Batch =
        std::conditional_t<by_group, std::tuple<at::Tensor, Args...>, std::tuple<Args...>>;
    template <typename R, typename... Leading>
    using OnOne = std::conditional_t<by_group, Function<R(Params, Leading..., at::Tensor, Args...)>,
                                     Function<R(Params, Leading..., Args...)>>;
    template <typename R, typename... Leading>
    using Giving =
        std::conditional_t<two_batches, Function<R(Params, Batch, Batch)>, OnOne<R, Leading...>>;
};

template <typename F, typename... Forms>
struct StatisticOf : Statistic<typename FunctionOf<F>::Arguments, Forms...>,
                     Aux<typename FunctionOf<F>::Result> {
    // A function that gives a T, and the loss's aux beside it.
    template <typename T, typename... Leading>
    using Of =
        typename StatisticOf::template Giving<typename StatisticOf::template Beside<T>, Leading...>;

    // `transform` is a function of the C API, which takes the `settings` after the loss.
    template <typename Made, typename Transform, typename... Settings>
    static Made make(Transform transform, F &&loss, const ClipOptions &given,
                     Settings... settings) {
        const Scope scope;
        const bl_clip_options options{sizeof options,         given.chunk_size,
                                      given.randomness,       given.axis_name,
                                      given.float32_sum,      given.record_each_call,
                                      given.in_dims.handle(), StatisticOf::present,
                                      StatisticOf::by_group,  StatisticOf::two_batches};
        return Made(
            transform(FunctionOf<F>(std::forward<F>(loss)).handle(), settings..., &options));
    }
};

template <typename R> struct ForTwoBatches {
    using type = at::Tensor;
};
template <typename R, typename A> struct ForTwoBatches<WithAux<R, A>> {
    using type = WithAux<at::Tensor, std::tuple<A, A>>;
};

} // namespace detail

// Takes (params, a batch...) and gives (the sum of the clipped gradients, the norms), and then aux.
template <typename F, typename... Forms>
auto clipped_grad(F &&loss, double max_norm, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    using Results = typename S::template After<typename S::Parameters, at::Tensor>;
    return S::template make<typename S::template Giving<Results>>(
        bl_clipped_grad_with, std::forward<F>(loss), options, max_norm);
}

// `max_norm` is a tensor, or a prefix tree of the parameters that holds numbers or tensors.
template <typename F, typename Bounds, typename... Forms>
    requires(!std::is_convertible_v<Bounds, double>)
auto clipped_grad(F &&loss, const Bounds &max_norm, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    using Norms = typename detail::Graft<Bounds, at::Tensor>::type;
    using Results = typename S::template After<typename S::Parameters, Norms>;
    const detail::Scope scope;
    return S::template make<typename S::template Giving<Results>>(
        bl_clipped_grad_tree_with, std::forward<F>(loss), options, detail::to(max_norm));
}

template <typename F, typename... Forms>
auto grad_norms(F &&loss, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    return S::template make<typename S::template Of<at::Tensor>>(bl_grad_norms_with,
                                                                 std::forward<F>(loss), options);
}

template <typename F, typename... Forms>
auto grad_gram(F &&loss, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    using Result =
        std::conditional_t<S::two_batches,
                           typename detail::ForTwoBatches<typename FunctionOf<F>::Result>::type,
                           typename S::template Beside<at::Tensor>>;
    return S::template make<typename S::template Giving<Result>>(bl_grad_gram_with,
                                                                 std::forward<F>(loss), options);
}

// Takes (params, directions, a batch...).
template <typename F, typename... Forms>
auto grad_dots(F &&loss, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    return S::template make<typename S::template Of<at::Tensor, typename S::Parameters>>(
        bl_grad_dots_with, std::forward<F>(loss), options);
}

template <typename F, typename... Forms>
auto grad_projections(F &&loss, int64_t size, int64_t seed, const ClipOptions &options = {},
                      Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    return S::template make<typename S::template Of<at::Tensor>>(
        bl_grad_projections_with, std::forward<F>(loss), options, size, seed);
}

template <typename F, typename... Forms>
auto grad_squares(F &&loss, const ClipOptions &options = {}, Forms...) {
    using S = detail::StatisticOf<F, Forms...>;
    return S::template make<typename S::template Of<typename S::Parameters>>(
        bl_grad_squares_with, std::forward<F>(loss), options);
}

} // namespace batchlift
