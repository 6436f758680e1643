/* Values to and from the stack of a boxed libtorch call. */
#ifndef OPS_BOXED_H
#define OPS_BOXED_H

#include "ops/catalog.h"

/* Both return none or an error. `params` are an op's parameters or its results. */
bl_value push_values(shim_stack *stack, int count, const op_param *params, const bl_value *values);
bl_value pop_values(shim_stack *stack, int count, const op_param *params, bl_value *values);

/* Enters libtorch: at its usual top (plain tensors only, unseen by any level), or at one kernel. */
bl_value call_libtorch(const op_record *op, const bl_value *bound, shim_entry entry);

bl_value read_default(const op_record *op, int index, const op_param *param);

/* The number of a layout or memory format, or -1 for a name that is none. */
int enum_code(shim_type type, const char *name);

#endif
