/* A call's arguments, by their names in the op's schema. */
#ifndef OPS_CALL_H
#define OPS_CALL_H

#include "ops/catalog.h"

typedef struct op_call {
    const op_record *op;
    bl_value args[OP_MAX_ARGS];
} op_call;

/* `c` points to anything with an `op` and its `args`: an op_call, a call under vmap, a graph's
 * node. A name that the op lacks makes the whole call fail, whatever the rule goes on to return. */
#define arg(c, name) op_argument((c)->op, (c)->args, name)
#define has_arg(c, name) (!is_none(arg(c, name)))
#define arg_int(c, name) int_or_zero(arg(c, name)) /* a bool too */
#define arg_float(c, name) float_or_zero(arg(c, name))
#define set_arg(c, name, value) op_set_argument((c)->op, (c)->args, name, value)

/* For a rule that serves several schemas: whether the op has this parameter, and whether it also
 * got something other than none for it. */
#define takes(c, name) (op_param_index((c)->op, name) >= 0)
#define is_given(c, name) (takes(c, name) && has_arg(c, name))

bl_value op_argument(const op_record *op, const bl_value *args, const char *name);
void op_set_argument(const op_record *op, bl_value *args, const char *name, bl_value value);
int64_t int_or_zero(bl_value value);
double float_or_zero(bl_value value);

/* Fills in a call from bound arguments. */
void op_call_init(op_call *c, const op_record *op, const bl_value *bound);

/* Such as "add.Tensor(self: float32[3], other: float32[4], alpha: 1)", until the scope closes. */
const char *describe_call(const op_record *op, const bl_value *bound);

#endif
