/* The dispatcher, and the ways into libtorch. "Bound" arguments are an array with one value for
 * each of the op's parameters, in the exact form that the schema asks for. */
#ifndef DISPATCH_DISPATCH_H
#define DISPATCH_DISPATCH_H

#include "dispatch/level.h"

#include <batchlift/settings.h>

#define HOST_READ_MESSAGE                                                                          \
    "inside vmap this tensor has a value for each example, so it cannot be read on the host "      \
    "(item, a data pointer, an if). Use cond or where to branch on it, or return it"

/* Checks and converts `count` leading arguments and fills in the defaults. Returns none or an
 * error. With `lenient`, none is taken for any tensor, as libtorch's own formulas pass it. */
bl_value bind_arguments(const op_record *op, size_t count, const bl_value *args, bool lenient,
                        bl_value *bound);

/* The same for a function value, which may name several overloads, and a dict of keywords or none.
 * Sets `*chosen` once the overload is known. */
bl_value bind_call(bl_value f, size_t count, const bl_value *args, bl_value keywords,
                   const op_record **chosen, bl_value *bound);

/* Runs an op at the current level. */
bl_value dispatch(const op_record *op, const bl_value *bound);

/* A value as ops at the current level take it, or the error for a tensor that escaped from its
 * transform. A transform passes the tensors that it is given, or that its function returns,
 * through this. */
bl_value admit(bl_value value);

/* Runs an op one level below `self`, with the wrappers of `self` taken off its arguments. */
bl_value dispatch_below(level *self, const op_record *op, const bl_value *bound);

/* Enters libtorch: at its usual top (plain tensors only, unseen by any level), or at one kernel. */
bl_value call_libtorch(const op_record *op, const bl_value *bound, shim_entry entry);

/* An entry for a composite whose kernel, as it stands, does not suit wrappers. */
typedef struct composite_entry {
    const char *op;
    bl_value (*expand)(const op_record *op, const bl_value *bound);
} composite_entry;

/* Runs a composite's entry, or else its kernel. Their ops come back to the current level. */
bl_value call_composite(const op_record *op, const bl_value *bound);

/* Whether this call draws random numbers: dropout outside training, for one, does not. */
bool op_draws(const op_record *op, const bl_value *bound);

/* Whether autocast would cast this call's arguments. A level lets it do so first. */
bool op_autocasts(const op_record *op, const bl_value *bound);

/* The results of an op that writes to its arguments: `result`, with each that stands for a written
 * argument replaced by that argument. */
bl_value with_written_results(const op_record *op, const bl_value *bound, bl_value result);

/* Such as "add.Tensor(self: float32[3], other: float32[4], alpha: 1)", until the scope closes. */
const char *describe_call(const op_record *op, const bl_value *bound);

/* Receives the ops that libtorch's autograd passes on. Set by the derivative transforms. */
void dispatch_set_below_autograd(bl_value (*run)(const op_record *op, const bl_value *bound));

/* The hooks that libtorch calls. */
bool dispatch_front_hook(const shim_op *handle, shim_stack *stack);
bool dispatch_back_hook(const shim_op *handle, shim_stack *stack);

/* Counts a nested call against BL_MAX_CALL_DEPTH. If it gives none, call_end must follow. */
bl_value call_begin(void);
void call_end(void);

/* Runs `work(context)` on plain tensors, unseen by any level and by autograd. */
bl_value run_unseen(bl_value (*work)(void *context), void *context);

/* Makes `error` the reason why the running shim callback fails. Returns false. */
bool raise_in_shim(bl_value error);

/* The process's setting, and its warning handler. */
bl_fallback default_fallback(void);
void give_warning(const char *message);

#endif
