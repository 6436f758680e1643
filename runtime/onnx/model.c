#include "onnx/model.h"

#include "value/text.h"

#include <batchlift/ops.h>
#include <jansson.h>
#include <string.h>

/* The model's own names start with this, and no other does. */
#define INNER "/"

static void leave_to_scope(void *wire) {
    (void)wire;
}

onnx_wire *wire_of(bl_value v) {
    return object_payload(v, leave_to_scope);
}

int onnx_dtype_code(bl_value dtype) {
    const struct {
        bl_value dtype;
        int code;
    } codes[] = {{BL_FLOAT32, 1},  {BL_UINT8, 2},    {BL_INT8, 3}, {BL_INT16, 5},
                 {BL_INT32, 6},    {BL_INT64, 7},    {BL_BOOL, 9}, {BL_FLOAT16, 10},
                 {BL_FLOAT64, 11}, {BL_BFLOAT16, 16}};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (dtype_code(codes[i].dtype) == dtype_code(dtype))
            return codes[i].code;
    return 0;
}

static bl_value add_wire(onnx_model *m, bl_value dtype) {
    TRY(dtype);
    if (!onnx_dtype_code(dtype))
        return fail("has the dtype %s, which cannot be exported", dtype_name(dtype));
    bl_value name = format_string(INNER "%zu", m->count++);
    TRY(name);
    onnx_wire *wire = scratch(1, sizeof *wire);
    if (!wire)
        return OUT_OF_MEMORY;
    TRY(wire->self = object_new(wire, leave_to_scope));
    wire->dtype = dtype;
    wire->name = bl_as_string(name);
    *(m->last_wire ? &m->last_wire->next : &m->first_wire) = wire;
    m->last_wire = wire;
    return wire->self;
}

static bool remember(onnx_model *m, const char *key, bl_value wire) {
    return json_object_set_new(m->known, key, json_integer((json_int_t)wire.bits)) == 0;
}

static bl_value expose(onnx_model *m, const char *name, bl_value wire, bl_value like) {
    if (bl_failed(wire))
        return fail("\"%s\" %s", name, bl_message(wire));
    if (!*name || *name == *INNER)
        return fail("\"%s\" is empty or starts with \"" INNER "\", so it cannot be a name", name);
    if (json_object_get(m->known, name))
        return fail("two inputs or outputs have the name \"%s\"", name);
    if (!remember(m, name, wire))
        return fail("the name \"%s\" is not UTF-8, or memory ran out", name);
    wire_of(wire)->name = name;
    TRY(wire_of(wire)->shape = bl_shape(like));
    return wire;
}

bl_value onnx_add_input(onnx_model *m, const char *name, bl_value like) {
    bl_value wire = expose(m, name, add_wire(m, bl_dtype_of(like)), like);
    TRY(wire);
    wire_of(wire)->is_input = wire_of(wire)->varies = true;
    return wire;
}

bl_value onnx_add_output(onnx_model *m, const char *name, bl_value wire, bl_value like) {
    TRY(expose(m, name, wire, like));
    wire_of(wire)->is_output = true;
    return wire;
}

static bl_value add_initializer(onnx_model *m, bl_value tensor) {
    bl_value wire = add_wire(m, bl_dtype_of(tensor));
    TRY(wire);
    wire_of(wire)->elements = tensor;
    return wire;
}

static bl_value constant_key(bl_value value, bl_value dtype) {
    text key = {0};
    if (bl_kind_of(value) == BL_KIND_FLOAT)
        text_add(&key, INNER "%s %a", dtype_name(dtype), bl_as_float(value));
    else if (!is_tuple(value))
        text_add(&key, INNER "%s %lld", dtype_name(dtype), (long long)bl_as_int(value));
    else
        text_add(&key, INNER "vector");
    for (size_t i = 0; i < item_count(value); i++)
        text_add(&key, " %lld", (long long)bl_as_int(items_of(value)[i]));
    return text_finish(&key);
}

static bl_value constant_tensor(bl_value value, bl_value dtype) {
    if (bl_kind_of(value) == BL_KIND_FLOAT)
        return cast(bl_tensor(BL_FLOAT64, BL_EMPTY, &(double){bl_as_float(value)}), dtype);
    if (!is_tuple(value))
        return cast(bl_tensor(BL_INT64, BL_EMPTY, &(int64_t){bl_as_int(value)}), dtype);
    size_t count = item_count(value);
    int64_t *numbers = scratch(count + 1, sizeof *numbers);
    if (!numbers)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        numbers[i] = bl_as_int(items_of(value)[i]);
    return bl_tensor(BL_INT64, BL_TUPLE(count), numbers);
}

bl_value onnx_add_constant(onnx_model *m, bl_value value, bl_value dtype) {
    TRY(value);
    TRY(dtype);
    if (is_tensor(value))
        return add_initializer(m, value);
    if (bl_kind_of(value) == BL_KIND_COMPLEX)
        return fail("takes a complex number, which cannot be exported");
    bl_value key = constant_key(value, dtype);
    TRY(key);
    const json_t *known = json_object_get(m->known, bl_as_string(key));
    if (known)
        return (bl_value){(uint64_t)json_integer_value(known)};
    bl_value wire = add_initializer(m, constant_tensor(value, dtype));
    TRY(wire);
    return remember(m, bl_as_string(key), wire) ? wire : OUT_OF_MEMORY;
}

bl_value onnx_add_operation(onnx_model *m, const char *type, bl_value inputs, bl_value attributes,
                            bl_value dtypes) {
    TRY(BL_TUPLE(inputs, attributes, dtypes));
    bool varies = strncmp(type, "Random", strlen("Random")) == 0;
    for (size_t i = 0; i < item_count(inputs); i++)
        varies |= wire_of(items_of(inputs)[i]) && wire_of(items_of(inputs)[i])->varies;
    for (size_t i = 0; i < item_count(attributes); i++)
        varies |= subgraph_of(items_of(attributes)[i]) != NULL;
    bl_value outputs = BL_EMPTY, name = format_string("%s #%zu", m->label, m->count);
    for (size_t i = 0; i < item_count(dtypes); i++) {
        TRY(outputs = tuple_append(outputs, add_wire(m, items_of(dtypes)[i])));
        m->last_wire->varies = varies;
    }
    onnx_operation *added = scratch(1, sizeof *added);
    if (!added || bl_failed(name))
        return OUT_OF_MEMORY;
    *added = (onnx_operation){NULL, m->last, type, bl_as_string(name), inputs, outputs, attributes};
    *(m->last ? &m->last->next : &m->first) = added;
    m->last = added;
    return outputs;
}

onnx_subgraph onnx_begin_subgraph(onnx_model *m) {
    onnx_subgraph around = {m->first, m->last};
    m->first = m->last = NULL;
    return around;
}

bl_value onnx_add_subgraph_input(onnx_model *m, bl_value dtype, bl_value shape) {
    bl_value wire = add_wire(m, dtype);
    TRY(wire);
    wire_of(wire)->varies = true;
    TRY(wire_of(wire)->shape = shape);
    return wire;
}

bl_value onnx_end_subgraph(onnx_model *m, onnx_subgraph begun, bl_value inputs, bl_value outputs) {
    onnx_subgraph inside = {m->first, m->last, inputs, outputs};
    m->first = begun.first;
    m->last = begun.last;
    TRY(BL_TUPLE(inputs, outputs));
    onnx_subgraph *made = memory_new(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = inside;
    return object_new(made, memory_free);
}

const onnx_subgraph *subgraph_of(bl_value v) {
    return object_payload(v, memory_free);
}
