// Op reflection and boxed calls.
#include "aten/hooks.hpp"

using namespace shim;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::TypeKind;

namespace {

c10::Stack &entries(const shim_stack *stack) {
    return *reinterpret_cast<c10::Stack *>(const_cast<shim_stack *>(stack));
}

shim_type type_of(const c10::TypePtr &type) {
    static const std::pair<TypeKind, shim_type> known[] = {
        {TypeKind::TensorType, SHIM_TENSOR},    {TypeKind::BoolType, SHIM_BOOL},
        {TypeKind::SymBoolType, SHIM_BOOL},     {TypeKind::IntType, SHIM_INT},
        {TypeKind::SymIntType, SHIM_INT},       {TypeKind::QSchemeType, SHIM_INT},
        {TypeKind::FloatType, SHIM_FLOAT},      {TypeKind::ComplexType, SHIM_COMPLEX},
        {TypeKind::NumberType, SHIM_SCALAR},    {TypeKind::StringType, SHIM_STRING},
        {TypeKind::ScalarTypeType, SHIM_DTYPE}, {TypeKind::LayoutType, SHIM_LAYOUT},
        {TypeKind::DeviceObjType, SHIM_DEVICE}, {TypeKind::MemoryFormatType, SHIM_MEMORY_FORMAT}};
    for (const auto &[kind, ours] : known)
        if (type->kind() == kind)
            return ours;
    return SHIM_OBJECT;
}

bool strip(c10::TypePtr &type, TypeKind kind) {
    if (type->kind() != kind)
        return false;
    type = c10::TypePtr(type->containedType(0));
    return true;
}

IValue boxed(const shim_value &value) {
    switch (value.type) {
    case SHIM_NONE:
        return {};
    case SHIM_TENSOR:
        return share(value.tensor);
    case SHIM_BOOL:
        return value.integer != 0;
    case SHIM_FLOAT:
        return value.number[0];
    case SHIM_COMPLEX:
        return c10::complex<double>(value.number[0], value.number[1]);
    case SHIM_STRING:
        return value.text;
    case SHIM_DEVICE:
        return std::strcmp(value.text, "cpu") ? c10::Device(value.text) : c10::Device(c10::kCPU);
    case SHIM_OBJECT:
        return *reinterpret_cast<const IValue *>(value.object);
    default:
        return value.integer;
    }
}

c10::TypePtr item_type(shim_type type, bool optional) {
    if (optional)
        return type == SHIM_TENSOR ? c10::TypePtr(c10::OptionalType::ofTensor())
                                   : c10::OptionalType::create(item_type(type, false));
    switch (type) {
    case SHIM_TENSOR:
        return c10::TensorType::get();
    case SHIM_BOOL:
        return c10::BoolType::get();
    case SHIM_FLOAT:
        return c10::FloatType::get();
    case SHIM_SCALAR:
        return c10::NumberType::get();
    case SHIM_STRING:
        return c10::StringType::get();
    default:
        return c10::IntType::get();
    }
}

shim_value as_object(const IValue &value) {
    shim_value out = {};
    if (!value.isNone()) {
        out.type = SHIM_OBJECT;
        out.object = reinterpret_cast<shim_object *>(new IValue(value));
    }
    return out;
}

shim_value unboxed(const IValue &value) {
    shim_value out = {};
    if (value.isTensor()) {
        out.tensor = give(value.toTensor());
        out.type = out.tensor ? SHIM_TENSOR : SHIM_NONE;
    } else if (value.isInt() || value.isBool()) {
        out.type = value.isInt() ? SHIM_INT : SHIM_BOOL;
        out.integer = value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool());
    } else if (value.isList()) {
        out.type = SHIM_LIST;
        out.integer = static_cast<int64_t>(value.toListRef().size());
    } else if (value.isDouble() || value.isComplexDouble()) {
        const c10::complex<double> number = value.toScalar().toComplexDouble();
        out.type = value.isDouble() ? SHIM_FLOAT : SHIM_COMPLEX;
        out.number[0] = number.real();
        out.number[1] = number.imag();
    } else if (value.isString() || value.isDevice()) {
        out.type = SHIM_STRING;
        out.text = value.isString() ? value.toStringRef().c_str() : device_text(value.toDevice());
    } else {
        return as_object(value);
    }
    return out;
}

c10::BackendComponent backend_of(const c10::Stack &stack) {
    DispatchKeySet present(DispatchKey::CPU);
    for (const IValue &value : stack)
        for (const IValue &item : value.isList() ? value.toListRef() : c10::ArrayRef(value))
            if (item.isTensor())
                present = present | item.toTensor().key_set();
    return present.highestBackendKey();
}

// Undefined if autocast is off for the backend.
DispatchKey autocast_key(c10::BackendComponent backend) {
    const DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
    return (c10::getAutocastRelatedKeySetFromBackend(backend) - excluded).highestPriorityTypeId();
}

// The keys that lead through autograd, as far as the thread allows it, and then to the back hook.
DispatchKeySet autograd_route(const c10::OperatorHandle &op, const c10::Stack &stack) {
    const c10::BackendComponent backend = backend_of(stack);
    const DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
    const auto lock = lock_kernels(op);
    DispatchKeySet route(back_key);
    const DispatchKey autograd = c10::getAutogradKeyFromBackend(backend);
    const auto falls_through = [&](DispatchKey key) {
        return op.hasKernelForDispatchKey(key) && op.isKernelFallthroughKernel(key);
    };
    if (!excluded.has(DispatchKey::AutogradFunctionality) && !falls_through(autograd) &&
        !falls_through(DispatchKey::Autograd))
        route = route.add(autograd);
    if (!excluded.has(DispatchKey::ADInplaceOrView) &&
        op.hasKernelForDispatchKey(DispatchKey::ADInplaceOrView) &&
        !falls_through(DispatchKey::ADInplaceOrView))
        route = route.add(DispatchKey::ADInplaceOrView);
    return route;
}

void call_autograd(const c10::OperatorHandle &op, c10::Stack &stack) {
    const BackHookLease lease(op);
    op.redispatchBoxed(autograd_route(op, stack), &stack);
}

void call_plain(const c10::OperatorHandle &op, c10::Stack &stack) {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard unseen(keys.included_.remove(front_key), keys.excluded_);
    op.callBoxed(stack);
}

} // namespace

bool shim_each_op(const char *prefix, bool (*visit)(const shim_op *, void *), void *context) {
    return guarded([&] {
        auto &dispatcher = c10::Dispatcher::singleton();
        for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
            const auto op =
                name.name.starts_with(prefix) ? dispatcher.findSchema(name) : std::nullopt;
            if (op && !visit(opaque(*op), context))
                return;
        }
    });
}

shim_op *shim_op_copy(const shim_op *op) {
    return guarded_pointer(
        [&] { return reinterpret_cast<shim_op *>(new c10::OperatorHandle(handle(op))); });
}

const void *shim_op_identity(const shim_op *op) {
    return &handle(op).operator_name();
}

bool shim_op_describe(const shim_op *op, shim_op_info *info) {
    return guarded([&] {
        thread_local std::string text;
        const c10::FunctionSchema &schema = handle(op).schema();
        text = c10::toString(schema);
        *info = {schema.name().c_str(), schema.overload_name().c_str(), text.c_str(),
                 static_cast<int>(schema.arguments().size()),
                 static_cast<int>(schema.returns().size())};
    });
}

void shim_op_param(const shim_op *op, int index, bool result, shim_param *param) {
    const c10::FunctionSchema &schema = handle(op).schema();
    const c10::Argument &argument = (result ? schema.returns() : schema.arguments())[index];
    c10::TypePtr type = argument.real_type();
    *param = {};
    param->name = argument.name().c_str();
    param->optional = strip(type, TypeKind::OptionalType);
    param->list = strip(type, TypeKind::ListType);
    param->optional_items = param->list && strip(type, TypeKind::OptionalType);
    param->type = type_of(type);
    param->aliased = argument.alias_info() != nullptr;
    param->written = param->aliased && argument.alias_info()->isWrite();
    param->keyword_only = argument.kwarg_only();
    param->has_default = argument.default_value().has_value();
    param->fixed_length = argument.N().value_or(0);
}

unsigned shim_op_traits(const shim_op *op) {
    static const std::pair<DispatchKey, shim_trait> kernels[] = {
        {DispatchKey::CompositeImplicitAutograd, SHIM_COMPOSITE},
        {DispatchKey::CompositeExplicitAutograd, SHIM_EXPLICIT_COMPOSITE},
        {DispatchKey::CompositeExplicitAutogradNonFunctional, SHIM_EXPLICIT_COMPOSITE},
        {DispatchKey::CPU, SHIM_CPU_KERNEL},
        {DispatchKey::CUDA, SHIM_CUDA_KERNEL},
        {DispatchKey::Autograd, SHIM_AUTOGRAD_KERNEL}};
    static const std::pair<at::Tag, shim_trait> tags[] = {
        {at::Tag::generated, SHIM_GENERATED},
        {at::Tag::nondeterministic_seeded, SHIM_RANDOM},
        {at::Tag::inplace_view, SHIM_IN_PLACE_VIEW},
        {at::Tag::view_copy, SHIM_VIEW_COPY},
        {at::Tag::dynamic_output_shape, SHIM_DYNAMIC_SHAPE}};
    unsigned traits = 0;
    const auto lock = lock_kernels(handle(op));
    for (const auto &[key, trait] : kernels)
        traits |= handle(op).hasKernelForDispatchKey(key) ? trait : 0;
    for (const auto &[tag, trait] : tags)
        traits |= handle(op).hasTag(tag) ? trait : 0;
    return traits;
}

shim_stack *shim_stack_open(void) {
    return guarded_pointer([] {
        auto stack = std::make_unique<c10::Stack>();
        stack->reserve(8);
        return reinterpret_cast<shim_stack *>(stack.release());
    });
}

void shim_stack_close(shim_stack *stack) {
    delete reinterpret_cast<c10::Stack *>(stack);
}

size_t shim_stack_size(const shim_stack *stack) {
    return entries(stack).size();
}

void shim_stack_drop(shim_stack *stack, size_t count) {
    torch::jit::drop(entries(stack), count);
}

bool shim_push(shim_stack *stack, const shim_value *value) {
    return guarded([&] { entries(stack).push_back(boxed(*value)); });
}

bool shim_push_list(shim_stack *stack, shim_type type, bool optional_items, size_t count,
                    const shim_value *items) {
    return guarded([&] {
        c10::impl::GenericList list(item_type(type, optional_items));
        list.reserve(count);
        for (const shim_value &item : c10::ArrayRef(items, count))
            list.push_back(boxed(item));
        entries(stack).emplace_back(std::move(list));
    });
}

bool shim_push_default(shim_stack *stack, const shim_op *op, int index) {
    return guarded([&] {
        const auto &value = handle(op).schema().arguments()[index].default_value();
        entries(stack).push_back(value.value_or(IValue()));
    });
}

bool shim_read(const shim_stack *stack, size_t index, ptrdiff_t item, shim_value *value) {
    return guarded([&] {
        const IValue &entry = entries(stack).at(index);
        *value = item == SHIM_AS_OBJECT ? as_object(entry)
                                        : unboxed(item < 0 ? entry : entry.toListRef()[item]);
    });
}

bool shim_autocasts(const shim_op *op, const shim_tensor *tensor) {
    const DispatchKey key = autocast_key(impl(tensor)->key_set().highestBackendKey());
    if (key == DispatchKey::Undefined)
        return false;
    const auto lock = lock_kernels(handle(op));
    return handle(op).hasKernelForDispatchKey(key) && !handle(op).isKernelFallthroughKernel(key);
}

bool shim_call(const shim_op *op, shim_stack *stack, shim_entry entry) {
    return guarded([&] {
        const c10::OperatorHandle &self = handle(op);
        c10::Stack &args = entries(stack);
        if (entry == SHIM_ENTER_PLAIN)
            call_plain(self, args);
        else if (entry == SHIM_ENTER_AUTOGRAD)
            call_autograd(self, args);
        else if (entry == SHIM_ENTER_AUTOCAST)
            self.callBoxedForDispatchKey(autocast_key(backend_of(args)), args);
        else if (entry == SHIM_ENTER_COMPOSITE)
            self.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, args);
        else if (self.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd))
            self.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, args);
        else
            self.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional, args);
    });
}

void shim_object_free(void *object) {
    delete static_cast<IValue *>(object);
}

const void *shim_object_identity(const shim_object *object) {
    const auto *value = reinterpret_cast<const IValue *>(object);
    return value && value->isPtrType() ? value->internalToPointer() : nullptr;
}
