// Diverting libtorch's virtual functions, for what goes through neither dispatcher hook.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

namespace shim {

// Writes to a pointer that the loader may have made read-only.
void overwrite(void **slot, void *value);

template <typename Result, typename Class, typename... Args>
auto as_function(Result (Class::*)(Args...)) -> Result (*)(Class &, Args...);
template <typename Result, typename Class, typename... Args>
auto as_function(Result (Class::*)(Args...) const) -> Result (*)(const Class &, Args...);

// The function that a method is, with its object first. A replacement must have this very type, so
// that it fails to compile when a version of libtorch adds an argument.
template <typename Method> using FunctionOf = decltype(as_function(std::declval<Method>()));

// From now on, `method` of every object of the class of `object` is `replacement`, which may call
// `original`. It relies on the Itanium C++ ABI, in which a method is a function that takes its
// object first, and a pointer to a virtual one holds its offset in the class's table.
template <typename Object, typename Method>
void divert(const Object &object, Method method, FunctionOf<Method> replacement,
            FunctionOf<Method> &original) {
    const uintptr_t offset = std::bit_cast<std::array<uintptr_t, 2>>(method)[0];
    void **slot = *reinterpret_cast<void **const *>(&object) + offset / sizeof(void *);
    if (original)
        return;
    original = reinterpret_cast<FunctionOf<Method>>(*slot);
    overwrite(slot, reinterpret_cast<void *>(replacement));
}

void divert_scripts();
void divert_autograd();

} // namespace shim
