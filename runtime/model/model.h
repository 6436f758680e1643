/* An exported model, as it is kept once its archive is read. It never changes, so threads share it.
 */
#ifndef MODEL_MODEL_H
#define MODEL_MODEL_H

#include "model/operators.h"
#include "ops/catalog.h"

/* Graphs ---------------------------------------------------------------------------------------
 *
 * A graph's inputs are its first variables, and each node's results are the next ones. A graph
 * inside a node sees only its own variables. */

typedef enum operand_kind {
    OPERAND_CONSTANT,
    OPERAND_VARIABLE,
    OPERAND_LIST,
    OPERAND_GRAPH
} operand_kind;

typedef struct model_operand {
    operand_kind kind;
    size_t number; /* the variable's, or the count of a list's items */
    union {
        bl_value constant;
        struct model_operand *items;
        struct model_graph *graph;
    };
} model_operand;

/* Takes a tuple, in which each graph is a function that gives the tuple of its outputs. */
typedef bl_value (*higher_order_op)(bl_value args);

/* Calls one of `op`, `arithmetic` and `higher_order`. */
typedef struct model_node {
    const op_record *op;
    const python_operator *arithmetic;
    higher_order_op higher_order;
    model_operand args; /* a list; an op's has an item for each parameter */
    size_t first_result, result_count;
} model_node;

typedef struct model_graph {
    size_t input_count, variable_count, node_count;
    model_node *nodes;
    model_operand outputs; /* a list */
    size_t *last_use;      /* of each variable: a node's position, or node_count for an output */
} model_graph;

/* The signature -------------------------------------------------------------------------------- */

/* A dynamic size. Only bounds that a call must check are kept. */
typedef struct model_symbol {
    const char *name;
    int64_t least, most;
} model_symbol;

typedef enum input_source { FROM_CALLER, FROM_PARAMETERS, FROM_MODEL } input_source;

/* One of the top graph's inputs. The sizes are expressions: see expression.h. */
typedef struct model_input {
    input_source source;
    size_t position;  /* among the leaves of the caller's inputs, or of the parameters */
    const char *name; /* for messages */
    bl_value value;   /* the model's own tensor, or the constant that the caller must repeat */
    bl_value dtype;   /* none unless it is a tensor */
    bl_value sizes;   /* a tensor's, as a tuple; or the one expression that an integer is */
    bl_value order;   /* of a tensor's dims in memory, outermost first; none for row-major */
} model_input;

typedef struct model_output {
    bool is_returned;
    const model_input *written; /* what it is the new value of, or NULL */
    bl_value sizes;             /* a tensor's, with none for one that is not understood */
} model_output;

/* A condition on the inputs' sizes under which the graph was traced. */
typedef struct model_guard {
    bl_value condition, source;
} model_guard;

typedef struct model {
    model_graph graph;
    model_input *inputs;
    model_output *outputs;
    bl_value parameters;              /* the dict, as loaded */
    bl_value input_tree, output_tree; /* with none for each leaf */
    model_symbol *symbols;
    model_guard *guards;
    size_t symbol_count, guard_count;
    bl_value *kept; /* all that the members above point to */
    size_t kept_count;
} model;

void model_free(void *m);

/* A value, and zeroed memory, that last as long as the model. */
bl_value model_keep(model *m, bl_value value);
void *model_memory(model *m, size_t count, size_t size);

/* A callback whose context is a model_graph: gives the tuple of its outputs. */
bl_value graph_call(bl_value inputs, void *graph);

/* A callback whose context is a model: see bl_load_model. */
bl_value model_call(bl_value args, void *m);

/* For a target such as "torch.ops.higher_order.cond"; NULL if there is none. */
higher_order_op find_higher_order(const char *target);

#endif
