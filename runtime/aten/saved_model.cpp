#include "aten/saved_model.h"

#include "aten/common.hpp"

#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/serialization/import.h>

namespace {

c10::Stack &values_of(shim_stack *stack) {
    return *reinterpret_cast<c10::Stack *>(stack);
}

// Gives containers the types that a schema asks for.
c10::IValue typed(const c10::IValue &value, const c10::TypePtr &type) {
    if (const auto optional = type->cast<c10::OptionalType>())
        return value.isNone() ? value : typed(value, optional->getElementType());
    if (type->kind() == c10::TypeKind::FloatType && value.isInt())
        return static_cast<double>(value.toInt());
    if (const auto list = type->cast<c10::ListType>(); list && value.isTuple()) {
        c10::impl::GenericList items(list->getElementType());
        for (const c10::IValue &item : value.toTupleRef().elements())
            items.push_back(typed(item, list->getElementType()));
        return items;
    }
    if (const auto dict = type->cast<c10::DictType>(); dict && value.isGenericDict()) {
        c10::impl::GenericDict items(dict->getKeyType(), dict->getValueType());
        for (const auto &item : value.toGenericDict())
            items.insert(typed(item.key(), dict->getKeyType()),
                         typed(item.value(), dict->getValueType()));
        return items;
    }
    if (const auto tuple = type->cast<c10::TupleType>();
        tuple && value.isTuple() && value.toTupleRef().size() == tuple->elements().size()) {
        std::vector<c10::IValue> items;
        for (const c10::IValue &item : value.toTupleRef().elements())
            items.push_back(typed(item, tuple->elements()[items.size()]));
        return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
    }
    TORCH_CHECK_TYPE(value.type()->isSubtypeOf(*type), "expected ", type->repr_str(), ", not ",
                     value.type()->repr_str());
    return value;
}

} // namespace

bool shim_script_load(const char *path, shim_stack *stack) {
    return shim::guarded([&] {
        const torch::jit::Module module = torch::jit::load(path, c10::Device(c10::kCPU));
        c10::Dict<std::string, at::Tensor> parameters;
        for (const auto &item : module.named_parameters())
            parameters.insert(item.name, item.value);
        torch::jit::push(values_of(stack), module._ivalue(), std::move(parameters));
    });
}

bool shim_script_forward(shim_stack *stack) {
    return shim::guarded([&] {
        c10::Stack &args = values_of(stack);
        torch::jit::Function &forward = args.at(0).toObjectRef().type()->getMethod("forward");
        const std::vector<c10::Argument> &params = forward.getSchema().arguments();
        for (size_t i = 1; i < std::min(args.size(), params.size()); i++)
            args[i] = typed(args[i], params[i].type());
        args = {forward(std::move(args))};
    });
}

bool shim_pack(shim_stack *stack, size_t count, bool is_dict) {
    return shim::guarded([&] {
        std::vector<c10::IValue> items = torch::jit::pop(values_of(stack), count);
        c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
        for (size_t i = 0; is_dict && i < count; i += 2)
            dict.insert(items[i], items[i + 1]);
        values_of(stack).push_back(is_dict ? c10::IValue(dict)
                                           : c10::ivalue::Tuple::create(std::move(items)));
    });
}

bool shim_unpack(shim_stack *stack, ptrdiff_t *count, bool *is_dict) {
    return shim::guarded([&] {
        c10::Stack &values = values_of(stack);
        *is_dict = values.back().isGenericDict();
        *count = -1;
        if (!*is_dict && !values.back().isTuple() && !values.back().isList())
            return;
        const c10::IValue top = torch::jit::pop(values);
        const size_t before = values.size();
        if (*is_dict)
            for (const auto &item : top.toGenericDict())
                torch::jit::push(values, item.key(), item.value());
        else
            for (const c10::IValue &item :
                 top.isList() ? top.toListRef() : top.toTupleRef().elements().asArrayRef())
                values.push_back(item);
        *count = static_cast<ptrdiff_t>(values.size() - before);
    });
}

bool shim_swap_autocast(const char *device, shim_autocast *settings) {
    return shim::guarded([&] {
        namespace autocast = at::autocast;
        const c10::DeviceType type = c10::Device(device).type();
        const shim_autocast before = {autocast::is_autocast_enabled(type),
                                      autocast::is_autocast_cache_enabled(),
                                      static_cast<int>(autocast::get_autocast_dtype(type))};
        if (settings->dtype >= 0)
            autocast::set_autocast_dtype(type, static_cast<c10::ScalarType>(settings->dtype));
        autocast::set_autocast_enabled(type, settings->enabled);
        autocast::set_autocast_cache_enabled(settings->caches);
        *settings = before;
    });
}
