/* Turns a recorded graph into the operations of an ONNX model. */
#ifndef ONNX_TRANSLATE_H
#define ONNX_TRANSLATE_H

#include "graph/graph.h"
#include "onnx/model.h"

/* Starts zeroed but for the first two members, and lives in the model's scope. */
typedef struct translation {
    onnx_model *model;
    graph *g;
    bl_value *wires; /* by the id of the graph's value */
    size_t wire_room;
    bl_value checked; /* none, or an int64 zero that exists only once all assertions have held */
    struct problem *problems;
    const graph_node *current; /* the function's own node that is being translated */
    int depth;                 /* of definitions within it */
    bool widens;               /* within one, half-precision values are held in float32 */
} translation;

bl_value translate_input(translation *t, const char *name, bl_value ref);

/* Returns none, or one error about all the nodes that cannot be translated. */
bl_value translate_nodes(translation *t);

/* `value` is a ref, or a tensor to store. */
bl_value translate_output(translation *t, const char *name, bl_value value);

/* For control_flow.c: the wire of a ref or of a tuple of integers; a wire to stand for a ref; and a
 * new wire for a subgraph to give. */
bl_value translate_operand(translation *t, bl_value operand);
bl_value translate_as_wire(translation *t, bl_value ref, bl_value wire);
bl_value translate_result(translation *t, bl_value value);

/* Gives the flat tuple of a loop node's results. */
bl_value translate_loop(translation *t, const graph_node *node);

#endif
