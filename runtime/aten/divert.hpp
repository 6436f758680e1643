// Diverting libtorch's virtual functions, for what goes through neither dispatcher hook.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace shim {

// Writes to a pointer that the loader may have made read-only.
void overwrite(void **slot, void *value);

// From now on, `method` of every object of the class of `object` is `replacement`, which may call
// `original`. It relies on the Itanium C++ ABI, in which a method is a function that takes its
// object first, and a pointer to a virtual one holds its offset in the class's table.
template <typename Object, typename Method, typename Function>
void divert(const Object &object, Method method, Function *replacement, Function *&original) {
    const uintptr_t offset = std::bit_cast<std::array<uintptr_t, 2>>(method)[0];
    void **slot = *reinterpret_cast<void **const *>(&object) + offset / sizeof(void *);
    if (original)
        return;
    original = reinterpret_cast<Function *>(*slot);
    overwrite(slot, reinterpret_cast<void *>(replacement));
}

void divert_scripts();
void divert_autograd();

} // namespace shim
