// A stand-in for a GPU in a libtorch without CUDA: host memory under the real CUDA dispatch key.
// libtorch's composites, derivative formulas and autograd threads then take their CUDA paths.
// Load it before libtorch's first use.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace standin {

// A call's arguments by name, with CPU tensors over the memory of the device's.
class Call {
public:
    Call(const c10::FunctionSchema &schema, c10::ArrayRef<c10::IValue> values)
        : schema_(schema), values_(values) {}

    bool takes(const char *name) const { return schema_.argumentIndexWithName(name).has_value(); }

    // None for a name that the op lacks.
    c10::IValue operator[](const char *name) const {
        return takes(name) ? values_[*schema_.argumentIndexWithName(name)] : c10::IValue();
    }

    // Undefined for none.
    at::Tensor tensor(const char *name) const {
        return (*this)[name].isTensor() ? (*this)[name].toTensor() : at::Tensor();
    }

    std::vector<int64_t> integers(const char *name) const { return (*this)[name].toIntVector(); }

    const std::string &name() const { return schema_.name(); }

private:
    const c10::FunctionSchema &schema_;
    c10::ArrayRef<c10::IValue> values_;
};

using Kernel = c10::Stack (*)(const Call &call);

// The ops that only CUDA has, or that take more there, by their full names, in CPU arithmetic.
const std::unordered_map<std::string, Kernel> &own_kernels();

// Tells libtorch's composites how to choose among those.
void install_choices();

} // namespace standin
