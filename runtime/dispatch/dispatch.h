/* The dispatcher: where every op enters. */
#ifndef DISPATCH_DISPATCH_H
#define DISPATCH_DISPATCH_H

#include "dispatch/level.h"
#include "ops/bind.h"
#include "ops/boxed.h"
#include "ops/call.h"
#include "ops/facts.h"

#include <batchlift/settings.h>

#define HOST_READ_MESSAGE                                                                          \
    "inside vmap this tensor has a value for each example, so it cannot be read on the host "      \
    "(item, a data pointer, an if) while the fallback is set to error. Use cond or where to "      \
    "branch on it, return it, or allow the fallback"

/* Turns autocast off, and gives the modes to put back. */
shim_modes stop_autocast(void);

/* Whether this thread's ops go to their kernels, except as autocast changes them. */
bool is_ordinary_but_for_autocast(void);

/* Loads the catalog and installs the hooks, once. Returns none, or why that failed. */
bl_value runtime_start(void);

/* Runs an op at the current level. */
bl_value dispatch(const op_record *op, const bl_value *bound);

/* For rules: runs a call as it now stands, or as the overload `op_name` with the arguments whose
 * names that shares. `c` is as for arg(). */
#define forward(c) dispatch_unbound((c)->op, (c)->args)
#define forward_to(c, op_name) dispatch_as(op_name, (c)->op, (c)->args)
bl_value dispatch_unbound(const op_record *op, const bl_value *args);
bl_value dispatch_as(const char *op_name, const op_record *op, const bl_value *args);

/* A value as ops at the current level take it, or the error for a tensor that escaped from its
 * transform. A transform passes the tensors that it is given, or that its function returns,
 * through this. */
bl_value admit(bl_value value);

/* Runs an op one level below `self`, with the wrappers of `self` taken off its arguments. */
bl_value dispatch_below(level *self, const op_record *op, const bl_value *bound);

/* An entry for a composite whose kernel, as it stands, does not suit wrappers. */
typedef struct composite_entry {
    const char *op;
    bl_value (*expand)(const op_record *op, const bl_value *bound);
} composite_entry;

/* Runs a composite's entry, or else its kernel. Their ops come back to the current level. */
bl_value call_composite(const op_record *op, const bl_value *bound);

/* Whether autocast would cast this call's arguments. A level lets it do so first. */
bool op_autocasts(const op_record *op, const bl_value *bound);

/* The results of an op that writes to its arguments: `result`, with each that stands for a written
 * argument replaced by that argument. */
bl_value with_written_results(const op_record *op, const bl_value *bound, bl_value result);

/* Receives the ops that libtorch's autograd passes on. Set by the derivative transforms. */
void dispatch_set_below_autograd(bl_value (*run)(const op_record *op, const bl_value *bound));

/* The hooks that libtorch calls. */
bool dispatch_front_hook(const shim_op *handle, shim_stack *stack);
bool dispatch_back_hook(const shim_op *handle, shim_stack *stack);
shim_tensor *outside_tensor_hook(size_t index);
shim_tensor *stand_in_hook(shim_tensor *outside, bool is_input);
bool plain_autograd_hook(const char *what, const void *payload, bool adds_hook);

/* Is shown each wrapper that an op takes, in case the function has set its requires_grad. */
void note_requires_grad(bl_value wrapper, const cell *wrapped);

/* Counts a nested call against BL_MAX_CALL_DEPTH. If it gives none, call_end must follow. */
bl_value call_begin(void);
void call_end(void);

/* Runs `work(context)` on plain tensors, unseen by any level and by autograd. */
bl_value run_unseen(bl_value (*work)(void *context), void *context);

/* The process's setting, and its warning handler. */
bl_fallback default_fallback(void);
void give_warning(const char *message);

#endif
