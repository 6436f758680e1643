#include "ops/boxed.h"

#include "value/tensor.h"

#include <string.h>

/* Lists up to this length are converted without heap memory. */
enum { FEW = 16 };

/* In the order of c10::Layout and c10::MemoryFormat. */
static const char *const layouts[] = {"strided",    "sparse_coo", "sparse_csr",
                                      "mkldnn",     "sparse_csc", "sparse_bsr",
                                      "sparse_bsc", "jagged",     NULL};
static const char *const memory_formats[] = {"contiguous_format", "preserve_format",
                                             "channels_last", "channels_last_3d", NULL};

static const char *const *enum_names(shim_type type) {
    return type == SHIM_LAYOUT ? layouts : memory_formats;
}

int enum_code(shim_type type, const char *name) {
    for (int code = 0; enum_names(type)[code]; code++)
        if (strcmp(enum_names(type)[code], name) == 0)
            return code;
    return -1;
}

static bl_value enum_value(shim_type type, int64_t wanted) {
    for (int code = 0; enum_names(type)[code]; code++)
        if (code == wanted)
            return bl_string(enum_names(type)[code]);
    return fail("libtorch gave an unknown layout or memory format");
}

static shim_value for_shim(bl_value value, shim_type type, bool optional) {
    if (is_none(value))
        return (shim_value){type == SHIM_TENSOR && !optional ? SHIM_TENSOR : SHIM_NONE};
    switch (bl_kind_of(value)) {
    case BL_KIND_TENSOR:
        return (shim_value){SHIM_TENSOR, .tensor = tensor_of(value)};
    case BL_KIND_DTYPE:
        return (shim_value){SHIM_DTYPE, .integer = dtype_code(value)};
    case BL_KIND_OPAQUE:
        return (shim_value){SHIM_OBJECT, .object = object_payload(value, shim_object_free)};
    case BL_KIND_STRING:
        if (type == SHIM_LAYOUT || type == SHIM_MEMORY_FORMAT)
            return (shim_value){type, .integer = enum_code(type, bl_as_string(value))};
        return (shim_value){type, .text = bl_as_string(value)};
    default:
        return number_for_shim(value);
    }
}

static bl_value from_shim(const shim_value *value, shim_type type) {
    switch (value->type) {
    case SHIM_NONE:
        return BL_NONE;
    case SHIM_TENSOR:
        return tensor_adopt(value->tensor);
    case SHIM_OBJECT:
        return object_new(value->object, shim_object_free);
    case SHIM_STRING:
        return bl_string(value->text);
    case SHIM_BOOL:
        return bl_bool(value->integer != 0);
    case SHIM_FLOAT:
        return bl_float(value->number[0]);
    case SHIM_COMPLEX:
        return bl_complex_number(value->number[0], value->number[1]);
    default:
        if (type == SHIM_LAYOUT || type == SHIM_MEMORY_FORMAT)
            return enum_value(type, value->integer);
        return type == SHIM_DTYPE ? BL_DTYPE_(value->integer) : bl_int(value->integer);
    }
}

static bl_value push_value(shim_stack *stack, const op_param *param, bl_value value) {
    TRY(value);
    if (!param->list || is_none(value)) {
        shim_value one = for_shim(value, param->type, param->optional);
        return shim_push(stack, &one) ? BL_NONE : fail_from_shim();
    }
    size_t count = item_count(value);
    shim_value few[FEW], *items = count <= FEW ? few : scratch(count, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        items[i] = for_shim(items_of(value)[i], param->type, param->optional_items);
    return shim_push_list(stack, param->type, param->optional_items, count, count ? items : NULL)
               ? BL_NONE
               : fail_from_shim();
}

static bl_value read_value(const shim_stack *stack, size_t index, const op_param *param) {
    shim_value value;
    if (!shim_read(stack, index, param->type == SHIM_OBJECT ? SHIM_AS_OBJECT : SHIM_WHOLE, &value))
        return fail_from_shim();
    if (value.type != SHIM_LIST)
        return from_shim(&value, param->type);
    size_t count = (size_t)value.integer;
    bl_value few[FEW], *items = count <= FEW ? few : scratch(count, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        if (!shim_read(stack, index, (ptrdiff_t)i, &value))
            return fail_from_shim();
        items[i] = from_shim(&value, param->type);
    }
    return bl_tuple(count, count ? items : NULL);
}

bl_value push_values(shim_stack *stack, int count, const op_param *params, const bl_value *values) {
    for (int i = 0; i < count; i++)
        TRY(push_value(stack, &params[i], values[i]));
    return BL_NONE;
}

bl_value pop_values(shim_stack *stack, int count, const op_param *params, bl_value *values) {
    if (shim_stack_size(stack) < (size_t)count)
        return fail("a kernel gave fewer results than its schema has");
    size_t first = shim_stack_size(stack) - (size_t)count;
    for (int i = 0; i < count; i++)
        TRY(values[i] = read_value(stack, first + (size_t)i, &params[i]));
    shim_stack_drop(stack, (size_t)count);
    return BL_NONE;
}

bl_value read_default(const op_record *op, int index, const op_param *param) {
    shim_stack *stack = shim_stack_open();
    bl_value value = stack && shim_push_default(stack, op->handle, index)
                         ? read_value(stack, 0, param)
                         : fail_from_shim();
    shim_stack_close(stack);
    return value;
}

static bl_value call_on(shim_stack *stack, const op_record *op, const bl_value *bound,
                        shim_entry entry) {
    bl_value results[OP_MAX_ARGS];
    TRY(push_values(stack, op->param_count, op->params, bound));
    if (!shim_call(op->handle, stack, entry))
        return fail_from_shim();
    if (op->result_count == 0)
        return BL_NONE;
    TRY(pop_values(stack, op->result_count, op->results, results));
    return op->result_count == 1 ? results[0] : bl_tuple((size_t)op->result_count, results);
}

bl_value call_libtorch(const op_record *op, const bl_value *bound, shim_entry entry) {
    if (!op->handle)
        return fail("the op has been unloaded");
    shim_stack *stack = shim_stack_open();
    bl_value result = stack ? call_on(stack, op, bound, entry) : fail_from_shim();
    shim_stack_close(stack);
    return result;
}
