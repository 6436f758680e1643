/* What an ONNX translation is, and what it works with. The kinds are in rules/onnx/kinds.h.
 *
 * A translation either *emits* ONNX operations or *defines* its op by other ops, which are then
 * translated in turn. Both read the arguments with arg() and its kin, and
 * get the graph's refs for tensors: shapes and dtypes without elements (see graph/graph.h).
 *
 * Around it, the exporter casts each result to its dtype, reshapes or expands a definition's to
 * its shape, and answers calls whose results or tensor arguments are all empty. In-place, out=,
 * _copy and _foreach forms need no entry. An error's text follows the op's name: "takes a mask". */
#ifndef ONNX_RULE_H
#define ONNX_RULE_H

#include "autodiff/derivative_rule.h"

typedef struct onnx_rule {
    /* Gives a wire or a ref, or a tuple of them; or DECLINE, to leave the call to `define`. */
    bl_value (*emit)(op_call *c);
    bl_value (*define)(op_call *c); /* runs on zeros */
    const char *name;               /* a kind's setting: mostly an ONNX operator */
    int opset;                      /* the lowest at which `emit` is valid; 0 for all */
    int number;                     /* another setting */
} onnx_rule;

typedef struct onnx_entry {
    const char *op;
    onnx_rule rule;
} onnx_entry;

#define ONNX_RULES(table) REGISTER_RULES(RULES_ONNX, table)

const onnx_rule *onnx_rule_of(const op_call *c);

/* The ref of the `index`th result, counting through lists; none for an undefined tensor. */
bl_value result_like(const op_call *c, size_t index);

/* A definition: libtorch's CompositeExplicitAutograd kernel, if that is made of other ops. */
bl_value define_by_libtorch(op_call *c);

/* The rest is for `emit`. An *operand* is a wire, a ref, any other tensor (as a constant), a
 * number, a tuple of integers (as an int64 vector), or none (an input that is left out). */

int onnx_opset(const op_call *c);

/* Says that this call is valid only from `opset` on. The translation goes on regardless. */
void onnx_require(const op_call *c, int opset);

/* An operand as a wire of `dtype`, which may also be given as a tensor. */
bl_value onnx_cast(const op_call *c, bl_value operand, bl_value dtype);

/* Adds an operation, with a tuple of operands and a dict of attributes or none. Its results have
 * the tuple `dtypes`, and come as a tuple. A number takes the dtype of the first of them. */
bl_value onnx_apply(const op_call *c, const char *type, bl_value operands, bl_value attributes,
                    bl_value dtypes);

/* Makes the model fail with `message` when it runs, unless the one-element `condition` is true. */
bl_value onnx_assert(const op_call *c, bl_value condition, const char *message);

/* Runs the call on real tensors, and gives its flat tuple of results. */
bl_value onnx_evaluate(const op_call *c, const bl_value *args);

#endif
