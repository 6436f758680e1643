// C++ values and functions to and from Batchlift's. Needs C++20, as libtorch does.
//
// These convert: torch::Tensor (undefined is none), numbers, strings, Value, functions with a fixed
// signature, and std::optional, vector, tuple, pair and map<std::string, T> of any of them.
// Specialise Convert for a type of your own.
#pragma once

#include <ATen/core/Tensor.h>
#include <batchlift/batchlift.h>

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace batchlift {

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Has `static bl_value to(const T &)` and `static T from(bl_value)`, which may throw.
template <typename T> struct Convert;

namespace detail {

// The exception that the user's function threw, on its way through the C frames.
inline thread_local std::exception_ptr in_flight;

inline bl_value checked(bl_value value) {
    if (!bl_failed(value))
        return value;
    if (in_flight)
        std::rethrow_exception(std::exchange(in_flight, nullptr));
    throw Error(bl_message(value));
}

class Scope {
public:
    Scope() = default;
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope() { bl_leave(scope_, BL_NONE); }

private:
    bl_scope scope_ = bl_enter();
};

template <typename T> bl_value to(const T &value) {
    return Convert<std::decay_t<const T>>::to(value);
}

template <typename T> T from(bl_value value) {
    return Convert<T>::from(checked(value));
}

template <typename T>
T from_kind(bl_value value, bool fits, const char *wanted, T (*read)(bl_value)) {
    if (!fits)
        throw Error(std::string("expected ") + wanted + ", got " + bl_as_string(bl_repr(value)));
    return read(value);
}

// Runs C calls in a scope and converts their result.
template <typename T, typename Work> T call(Work work) {
    const Scope scope;
    const bl_value result = checked(work());
    in_flight = nullptr; // the library may have recovered from it
    return from<T>(result);
}

} // namespace detail

// Any Batchlift value, kept alive. The default one leaves an option to its default.
class Value {
public:
    Value() = default;
    explicit Value(bl_value handle) : handle_(bl_keep(detail::checked(handle))) {}
    template <typename T>
        requires(!std::is_base_of_v<Value, T>)
    Value(const T &value) {
        const detail::Scope scope;
        handle_ = bl_keep(detail::checked(detail::to(value)));
    }
    Value(const Value &other) : handle_(bl_keep(other.handle_)) {}
    Value &operator=(Value other) noexcept {
        std::swap(handle_, other.handle_);
        return *this;
    }
    ~Value() { bl_drop(handle_); }

    bl_value handle() const { return handle_; }
    template <typename T> T as() const {
        return detail::call<T>([&] { return handle_; });
    }

private:
    bl_value handle_ = BL_DEFAULT;
};

inline constexpr std::nullopt_t none = std::nullopt;

// For in_dims and the like: tuple(none, 0, 0).
template <typename... T> Value tuple(const T &...items) {
    return Value(std::tie(items...));
}

// What a function returns in order to pass something through a derivative.
template <typename R, typename A> struct WithAux {
    R result;
    A aux;
};
template <typename R, typename A> WithAux(R, A) -> WithAux<R, A>;

template <typename Signature> class Function;

template <typename R, typename... Args> class Function<R(Args...)> : public Value {
public:
    using Result = R;
    using Arguments = std::tuple<Args...>;
    template <typename T> using Returning = Function<T(Args...)>;
    template <typename T> using TakingFirst = Function<R(T, Args...)>;

    explicit Function(bl_value handle) : Value(handle) {}

    template <typename F>
        requires(!std::is_base_of_v<Value, F> && std::is_invocable_v<F &, Args &...>)
    Function(F f) : Value(closure(std::move(f))) {}

    R operator()(const Args &...args) const {
        return detail::call<R>([&] { return bl_apply(handle(), detail::to(std::tie(args...))); });
    }

private:
    template <typename F> static Value closure(F f) {
        const detail::Scope scope;
        return Value(bl_closure(&invoke<F>, new F(std::move(f)),
                                [](void *held) { delete static_cast<F *>(held); }));
    }

    template <typename F> static bl_value invoke(bl_value args, void *f) noexcept {
        try {
            auto given = detail::from<Arguments>(args);
            return detail::to<R>(std::apply(*static_cast<F *>(f), given));
        } catch (const std::exception &error) {
            detail::in_flight = std::current_exception();
            return bl_error(error.what());
        } catch (...) {
            detail::in_flight = std::current_exception();
            return bl_error("the function threw an exception");
        }
    }
};

namespace detail {

template <typename R, typename... Args>
Function<std::decay_t<R>(std::decay_t<Args>...)> function_for(const std::function<R(Args...)> &);

template <typename T> struct FunctionFor {
    using type = decltype(function_for(std::function(std::declval<T>())));
};
template <typename Signature> struct FunctionFor<Function<Signature>> {
    using type = Function<Signature>;
};

// `Tree` with each tensor replaced by a `Leaf`.
template <typename Tree, typename Leaf> struct Graft {
    using type = Leaf;
};
template <typename T, typename Leaf> struct Graft<std::vector<T>, Leaf> {
    using type = std::vector<typename Graft<T, Leaf>::type>;
};
template <typename T, typename Leaf> struct Graft<std::map<std::string, T>, Leaf> {
    using type = std::map<std::string, typename Graft<T, Leaf>::type>;
};
template <typename... T, typename Leaf> struct Graft<std::tuple<T...>, Leaf> {
    using type = std::tuple<typename Graft<T, Leaf>::type...>;
};
template <typename... T, typename Leaf> struct Graft<std::pair<T...>, Leaf> {
    using type = std::pair<typename Graft<T, Leaf>::type...>;
};

// What a result that may be a WithAux means for a derivative's result.
template <typename R> struct Aux {
    static constexpr bool present = false;
    using Result = R;
    template <typename T> using Beside = T;
    template <typename... T> using After = std::tuple<T...>;
};
template <typename R, typename A> struct Aux<WithAux<R, A>> {
    static constexpr bool present = true;
    using Result = R;
    template <typename T> using Beside = WithAux<T, A>;
    template <typename... T> using After = std::tuple<T..., A>;
};

template <typename Tuple> bl_value tuple_to(const Tuple &items) {
    return std::apply(
        [](const auto &...item) {
            const bl_value handles[] = {to(item)..., BL_NONE};
            return bl_tuple(sizeof...(item), handles);
        },
        items);
}

template <typename Made, typename... T> Made tuple_from(bl_value value) {
    from_kind(value, bl_kind_of(value) == BL_KIND_TUPLE && bl_len(value) == sizeof...(T),
              "a tuple of another length", bl_len);
    return [&]<size_t... I>(std::index_sequence<I...>) {
        return Made{from<T>(bl_at(value, I))...};
    }(std::index_sequence_for<T...>{});
}

} // namespace detail

// The Function with the signature of a lambda or of a function.
template <typename F> using FunctionOf = typename detail::FunctionFor<std::decay_t<F>>::type;

// Whatever has no conversion of its own is taken for a function.
template <typename T> struct Convert {
    static bl_value to(const T &f) { return detail::to(FunctionOf<T>(f)); }
};

template <typename T>
    requires std::is_base_of_v<Value, T>
struct Convert<T> {
    // A tuple gives the scope a reference, so the handle outlives `value`.
    static bl_value to(const T &value) {
        const bl_value handle = value.handle();
        return bl_at(bl_tuple(1, &handle), 0);
    }
    static T from(bl_value value) { return T(value); }
};

template <> struct Convert<at::Tensor> {
    static bl_value to(at::Tensor tensor) {
        return bl_from_aten(reinterpret_cast<AtenTensorOpaque *>(&tensor));
    }
    static at::Tensor from(bl_value value) {
        if (bl_kind_of(value) == BL_KIND_NONE)
            return {};
        const std::unique_ptr<at::Tensor> made(reinterpret_cast<at::Tensor *>(
            detail::from_kind(value, bl_kind_of(value) == BL_KIND_TENSOR, "a tensor", bl_to_aten)));
        return made ? std::move(*made) : throw std::bad_alloc();
    }
};

template <typename T>
    requires std::is_arithmetic_v<T>
struct Convert<T> {
    static bl_value to(T number) {
        if constexpr (std::is_same_v<T, bool>)
            return bl_bool(number);
        else if constexpr (std::is_integral_v<T>)
            return bl_int(static_cast<int64_t>(number));
        else
            return bl_float(static_cast<double>(number));
    }
    static T from(bl_value value) {
        const bool whole = bl_kind_of(value) == BL_KIND_INT || bl_kind_of(value) == BL_KIND_BOOL;
        if constexpr (std::is_integral_v<T>)
            return static_cast<T>(detail::from_kind(value, whole, "an integer", bl_as_int));
        else
            return static_cast<T>(detail::from_kind(
                value, whole || bl_kind_of(value) == BL_KIND_FLOAT, "a number", bl_as_float));
    }
};

template <> struct Convert<std::string> {
    static bl_value to(const std::string &text) { return bl_string(text.c_str()); }
    static std::string from(bl_value value) {
        return detail::from_kind(value, bl_kind_of(value) == BL_KIND_STRING, "a string",
                                 bl_as_string);
    }
};

template <> struct Convert<const char *> : Convert<std::string> {};

template <> struct Convert<std::nullopt_t> {
    static bl_value to(std::nullopt_t) { return BL_NONE; }
};

template <typename T> struct Convert<std::optional<T>> {
    static bl_value to(const std::optional<T> &value) {
        return value ? detail::to(*value) : BL_NONE;
    }
    static std::optional<T> from(bl_value value) {
        return bl_kind_of(value) == BL_KIND_NONE ? std::nullopt
                                                 : std::optional(detail::from<T>(value));
    }
};

template <typename... T> struct Convert<std::tuple<T...>> {
    static bl_value to(const std::tuple<T...> &items) { return detail::tuple_to(items); }
    static auto from(bl_value value) { return detail::tuple_from<std::tuple<T...>, T...>(value); }
};

template <typename A, typename B> struct Convert<std::pair<A, B>> {
    static bl_value to(const std::pair<A, B> &items) { return detail::tuple_to(items); }
    static auto from(bl_value value) { return detail::tuple_from<std::pair<A, B>, A, B>(value); }
};

template <typename R, typename A> struct Convert<WithAux<R, A>> {
    static bl_value to(const WithAux<R, A> &both) {
        return detail::tuple_to(std::tie(both.result, both.aux));
    }
    static auto from(bl_value value) { return detail::tuple_from<WithAux<R, A>, R, A>(value); }
};

template <typename T> struct Convert<std::vector<T>> {
    static bl_value to(const std::vector<T> &items) {
        std::vector<bl_value> handles;
        for (const T &item : items)
            handles.push_back(detail::to(item));
        return bl_tuple(handles.size(), handles.data());
    }
    static std::vector<T> from(bl_value value) {
        std::vector<T> items;
        const size_t count =
            detail::from_kind(value, bl_kind_of(value) == BL_KIND_TUPLE, "a tuple", bl_len);
        for (size_t i = 0; i < count; i++)
            items.push_back(detail::from<T>(bl_at(value, i)));
        return items;
    }
};

template <typename T> struct Convert<std::map<std::string, T>> {
    static bl_value to(const std::map<std::string, T> &items) {
        std::vector<const char *> keys;
        std::vector<bl_value> handles;
        for (const auto &[key, item] : items) {
            keys.push_back(key.c_str());
            handles.push_back(detail::to(item));
        }
        return bl_dict(keys.size(), keys.data(), handles.data());
    }
    static std::map<std::string, T> from(bl_value value) {
        std::map<std::string, T> items;
        const size_t count =
            detail::from_kind(value, bl_kind_of(value) == BL_KIND_DICT, "a dict", bl_len);
        for (size_t i = 0; i < count; i++)
            items.emplace(detail::from<std::string>(bl_key_at(value, i)),
                          detail::from<T>(bl_at(value, i)));
        return items;
    }
};

} // namespace batchlift
