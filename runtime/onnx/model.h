/* An ONNX model in the making. All its parts belong to the scope in which they were added, so one
 * scope must hold the whole work.
 *
 * A *wire* is a value that stands for one of the model's tensors. Errors pass through as usual. */
#ifndef ONNX_MODEL_H
#define ONNX_MODEL_H

#include "value/tensor.h"

#include <stdio.h>

typedef struct onnx_wire {
    struct onnx_wire *next;
    bl_value self, dtype;
    const char *name;
    bl_value elements; /* the tensor, of an initializer */
    bl_value shape;    /* of an input or an output */
    bool is_input, is_output;
    bool varies; /* it depends on an input or a random draw */
    bool needed; /* by an output, as of onnx_write */
} onnx_wire;

typedef struct onnx_operation {
    struct onnx_operation *next, *previous;
    const char *type, *name;
    bl_value inputs, outputs; /* tuples of wires; none for an input that is left out */
    bl_value attributes; /* none, or a dict of numbers, strings, tuples of integers and subgraphs */
} onnx_operation;

/* The operations of a loop's body or of a branch, which may also take the wires around them. */
typedef struct onnx_subgraph {
    onnx_operation *first, *last;
    bl_value inputs, outputs; /* tuples of wires that have a `shape` */
} onnx_subgraph;

typedef struct onnx_model {
    int opset;
    const char *label; /* what the next operations are named after */
    size_t count;      /* of names given out */
    onnx_wire *first_wire, *last_wire;
    onnx_operation *first, *last;
    /* A jansson object that the owner makes and frees: wires by name, and constants by content. */
    struct json_t *known;
} onnx_model;

/* NULL for any other value. */
onnx_wire *wire_of(bl_value v);

/* TensorProto.DataType for a dtype or a tensor; 0 if it cannot be exported. */
int onnx_dtype_code(bl_value dtype);

bl_value onnx_add_input(onnx_model *m, const char *name, bl_value like);

/* Makes the result of the last operation an output. */
bl_value onnx_add_output(onnx_model *m, const char *name, bl_value wire, bl_value like);

/* An initializer: a tensor, a number in `dtype`, or a tuple of integers as an int64 vector. */
bl_value onnx_add_constant(onnx_model *m, bl_value value, bl_value dtype);

/* Gives a tuple of wires, one for each item of `dtypes`. */
bl_value onnx_add_operation(onnx_model *m, const char *type, bl_value inputs, bl_value attributes,
                            bl_value dtypes);

/* Operations go to a subgraph from its beginning until its end, which gives it as a value. Its
 * inputs are made in between. */
onnx_subgraph onnx_begin_subgraph(onnx_model *m);
bl_value onnx_add_subgraph_input(onnx_model *m, bl_value dtype, bl_value shape);
bl_value onnx_end_subgraph(onnx_model *m, onnx_subgraph begun, bl_value inputs, bl_value outputs);

/* NULL for any other value. */
const onnx_subgraph *subgraph_of(bl_value v);

/* Writes the inputs, the outputs and what those need. Returns none or an error. */
bl_value onnx_write(onnx_model *m, FILE *file);

#endif
