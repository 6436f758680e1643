/* Encodes a model as onnx.proto describes it. Initializers go straight from tensors to the file. */
#include "io/file.h"
#include "onnx/model.h"
#include "onnx/protobuf.h"

#include <batchlift/settings.h>

/* Field numbers, by message. */
enum { MODEL_IR = 1, MODEL_PRODUCER = 2, MODEL_VERSION = 3, MODEL_GRAPH = 7, MODEL_OPSET = 8 };
enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_NAME = 2, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_TYPE = 4, NODE_ATTRIBUTE = 5 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_FLOAT = 2, ATTRIBUTE_INT = 3, ATTRIBUTE_STRING = 4 };
enum { ATTRIBUTE_GRAPH = 6, ATTRIBUTE_INTS = 8, ATTRIBUTE_TYPE = 20 };
enum { TENSOR_DIMS = 1, TENSOR_DTYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9 };
enum { INFO_NAME = 1, INFO_TYPE = 2, TYPE_TENSOR = 1, TYPE_DTYPE = 1, TYPE_SHAPE = 2 };
enum { SHAPE_DIM = 1, DIM_VALUE = 1 };

enum attribute_type { IS_FLOAT = 1, IS_INT = 2, IS_STRING = 3, IS_GRAPH = 5, IS_INTS = 7 };

static const uint64_t MAX_MODEL_BYTES = INT32_MAX;

/* The oldest version of the format that knows an opset, so that the most readers take the file. */
static int ir_version(int opset) {
    static const int last_opsets[] = {14, 18, 20, 22, 23, 24, 27};
    int version = 7;
    for (size_t i = 0; i < COUNT_OF(last_opsets); i++)
        version += opset > last_opsets[i];
    return version;
}

static bool is_needed(const onnx_operation *operation) {
    for (size_t i = 0; i < item_count(operation->outputs); i++)
        if (wire_of(items_of(operation->outputs)[i])->needed)
            return true;
    return false;
}

static void mark_wires(bl_value wires) {
    for (size_t i = 0; i < item_count(wires); i++)
        if (wire_of(items_of(wires)[i]))
            wire_of(items_of(wires)[i])->needed = true;
}

static void mark_needed(const onnx_operation *last) {
    for (const onnx_operation *at = last; at; at = at->previous) {
        if (!is_needed(at))
            continue;
        mark_wires(at->inputs);
        for (size_t i = 0; i < item_count(at->attributes); i++) {
            const onnx_subgraph *inside = subgraph_of(items_of(at->attributes)[i]);
            if (inside) {
                mark_wires(inside->outputs);
                mark_needed(inside->last);
            }
        }
    }
}

static void put_subgraph(text *out, const char *name, const onnx_subgraph *inside);

static void put_attribute(text *out, const char *name, bl_value value) {
    size_t start = out->length;
    enum attribute_type type = IS_INT;
    protobuf_text(out, ATTRIBUTE_NAME, name);
    if (subgraph_of(value)) {
        type = IS_GRAPH;
        put_subgraph(out, name, subgraph_of(value));
    } else if (is_tuple(value)) {
        type = IS_INTS;
        for (size_t i = 0; i < item_count(value); i++)
            protobuf_int(out, ATTRIBUTE_INTS, bl_as_int(items_of(value)[i]));
    } else if (bl_kind_of(value) == BL_KIND_STRING) {
        type = IS_STRING;
        protobuf_text(out, ATTRIBUTE_STRING, bl_as_string(value));
    } else if (bl_kind_of(value) == BL_KIND_FLOAT) {
        type = IS_FLOAT;
        protobuf_float(out, ATTRIBUTE_FLOAT, (float)bl_as_float(value));
    } else {
        protobuf_int(out, ATTRIBUTE_INT, bl_as_int(value));
    }
    protobuf_int(out, ATTRIBUTE_TYPE, type);
    protobuf_enclose(out, NODE_ATTRIBUTE, start, 0);
}

static void put_names(text *out, int field, bl_value wires) {
    for (size_t i = 0; i < item_count(wires); i++) {
        const onnx_wire *wire = wire_of(items_of(wires)[i]);
        protobuf_text(out, field, wire ? wire->name : "");
    }
}

static void put_operation(text *out, const onnx_operation *operation) {
    size_t start = out->length;
    put_names(out, NODE_INPUT, operation->inputs);
    put_names(out, NODE_OUTPUT, operation->outputs);
    protobuf_text(out, NODE_NAME, operation->name);
    protobuf_text(out, NODE_TYPE, operation->type);
    for (size_t i = 0; i < item_count(operation->attributes); i++)
        put_attribute(out, bl_as_string(bl_key_at(operation->attributes, i)),
                      items_of(operation->attributes)[i]);
    protobuf_enclose(out, GRAPH_NODE, start, 0);
}

static void put_signature(text *out, int field, const onnx_wire *wire) {
    size_t start = out->length;
    protobuf_text(out, INFO_NAME, wire->name);
    size_t type = out->length;
    protobuf_int(out, TYPE_DTYPE, onnx_dtype_code(wire->dtype));
    size_t shape = out->length;
    for (size_t i = 0; i < item_count(wire->shape); i++) {
        size_t dim = out->length;
        protobuf_int(out, DIM_VALUE, bl_as_int(items_of(wire->shape)[i]));
        protobuf_enclose(out, SHAPE_DIM, dim, 0);
    }
    protobuf_enclose(out, TYPE_SHAPE, shape, 0);
    protobuf_enclose(out, TYPE_TENSOR, type, 0);
    protobuf_enclose(out, INFO_TYPE, type, 0);
    protobuf_enclose(out, field, start, 0);
}

static void put_operations(text *out, const char *name, const onnx_operation *first) {
    protobuf_text(out, GRAPH_NAME, name);
    for (const onnx_operation *at = first; at; at = at->next)
        if (is_needed(at))
            put_operation(out, at);
}

static void put_subgraph(text *out, const char *name, const onnx_subgraph *inside) {
    size_t start = out->length;
    put_operations(out, name, inside->first);
    for (size_t i = 0; i < item_count(inside->inputs); i++)
        put_signature(out, GRAPH_INPUT, wire_of(items_of(inside->inputs)[i]));
    for (size_t i = 0; i < item_count(inside->outputs); i++)
        put_signature(out, GRAPH_OUTPUT, wire_of(items_of(inside->outputs)[i]));
    protobuf_enclose(out, ATTRIBUTE_GRAPH, start, 0);
}

static bool is_stored(const onnx_wire *wire) {
    return wire->needed && !is_none(wire->elements);
}

/* All of an initializer but its elements. Gives their size, or some size past the limit. */
static uint64_t put_initializer(text *out, const onnx_wire *wire) {
    dims sizes = sizes_of(wire->elements);
    uint64_t count = (uint64_t)bl_numel(wire->elements);
    uint64_t size = count > MAX_MODEL_BYTES ? MAX_MODEL_BYTES : count * dtype_size(wire->dtype);
    size_t start = out->length;
    for (int i = 0; i < sizes.count; i++)
        protobuf_int(out, TENSOR_DIMS, sizes.at[i]);
    protobuf_int(out, TENSOR_DTYPE, onnx_dtype_code(wire->dtype));
    protobuf_text(out, TENSOR_NAME, wire->name);
    protobuf_header(out, TENSOR_DATA, size);
    protobuf_enclose(out, GRAPH_INITIALIZER, start, size);
    return size;
}

/* All of the file up to the initializers, which end it. Gives their size. */
static uint64_t put_model(text *out, const onnx_model *m) {
    protobuf_text(out, OPSET_DOMAIN, "");
    protobuf_int(out, OPSET_VERSION, m->opset);
    protobuf_enclose(out, MODEL_OPSET, 0, 0);
    protobuf_int(out, MODEL_IR, ir_version(m->opset));
    protobuf_text(out, MODEL_PRODUCER, "Batchlift");
    protobuf_text(out, MODEL_VERSION, bl_version());
    size_t start = out->length;
    put_operations(out, "main", m->first);
    uint64_t pending = 0;
    for (const onnx_wire *wire = m->first_wire; wire; wire = wire->next) {
        if (wire->is_input || wire->is_output)
            put_signature(out, wire->is_input ? GRAPH_INPUT : GRAPH_OUTPUT, wire);
        size_t end = out->length;
        pending += is_stored(wire) ? put_initializer(out, wire) : 0;
        pending += out->length - end;
        out->length = end;
    }
    protobuf_enclose(out, MODEL_GRAPH, start, pending);
    return pending;
}

static bl_value write_model(const onnx_model *m, text *buffer, FILE *file) {
    uint64_t pending = put_model(buffer, m);
    TRY(buffer->failed ? OUT_OF_MEMORY : BL_NONE);
    if (buffer->length + pending > MAX_MODEL_BYTES)
        return fail("the model is past the 2 GiB that a file can hold; pass the large tensors as "
                    "arguments, instead of capturing them");
    fwrite(buffer->chars, 1, buffer->length, file);
    for (const onnx_wire *wire = m->first_wire; wire && !ferror(file); wire = wire->next) {
        if (!is_stored(wire))
            continue;
        buffer->length = 0;
        put_initializer(buffer, wire);
        fwrite(buffer->chars, 1, buffer->length, file);
        TRY(buffer->failed ? OUT_OF_MEMORY : write_elements(file, wire->elements));
    }
    return BL_NONE;
}

bl_value onnx_write(onnx_model *m, FILE *file) {
    for (onnx_wire *wire = m->first_wire; wire; wire = wire->next)
        wire->needed = wire->is_output;
    mark_needed(m->last);
    text buffer = {0};
    bl_value result = write_model(m, &buffer, file);
    text_free(&buffer);
    return result;
}
