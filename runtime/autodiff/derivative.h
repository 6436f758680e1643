/* The levels of reverse and forward mode. libtorch's autograd runs on their wrappers. */
#ifndef AUTODIFF_DERIVATIVE_H
#define AUTODIFF_DERIVATIVE_H

#include "dispatch/dispatch.h"

enum { MOST_HIDDEN = 32 };

typedef struct derivative_level {
    level base;
    bool forward;
    bool caller_records; /* the grad mode in which the op now inside autograd was called */
    bool pauses_hooks;   /* whether that op is saving its tensors without the host's hooks */
    /* Retained while it is open: the latest tensors that an outer derivative tracks and that ops
     * took without gradients. A torch::autograd::Function's inputs are among them. */
    bl_value hidden[MOST_HIDDEN];
    size_t hidden_count;
    bool keeps_saved; /* an outer derivative will run part of its graph again */
} derivative_level;

/* Opens a level, to be closed with derivative_close, which returns none or an error. */
bl_value derivative_open(bool forward, derivative_level **opened);
bl_value derivative_open_as(const level_type *type, size_t size, derivative_level **opened);
bl_value derivative_close(derivative_level *self);

/* The `run` of every such level's type, and its way for an op without a rule of ours. */
bl_value derivative_run(level *base, const op_record *op, const bl_value *args);
bl_value derivative_by_libtorch(derivative_level *self, const op_record *op, const bl_value *args);

/* host_function.c. The latter is a reverse level's `follow_function`. */
void derivative_note_hidden(derivative_level *self, bl_value tensor);
bl_value derivative_follow_function(level *base, bl_value result, bl_value refusal);

/* `any` as a derivative level, or NULL if it is of another type. */
derivative_level *as_derivative(level *any);

/* Whether a value is a floating or complex tensor. */
bool is_differentiable(bl_value value);

/* Whether `tensor` depends, at this level, on what is being differentiated. */
bool derivative_tracks(derivative_level *self, bl_value tensor);

/* Runs `work(context)` one level down, with autograd in the state that belongs there. */
bl_value derivative_below(derivative_level *self, bl_value (*work)(void *context), void *context);

/* A tensor's tangent as the level below sees it; none if it has none. */
bl_value derivative_tangent(derivative_level *self, bl_value tensor);

/* These two give a computation a derivative of our own. They wrap `outputs`, a flat tuple computed
 * one level down. Items that are no floating or complex tensors get no derivative.
 *
 * In forward mode, `tangents` has a tensor or none for each output.
 * In reverse mode, `inputs` is a flat tuple at this level, and `pullback(cotangents, needed)` runs
 * one level down. It gets a tensor or none (zero) for each output and a bool for each input, and
 * returns a tuple with a tensor or none for each input. With `self` NULL, the inputs and the
 * outputs are plain tensors, and the pullback is for the host's own autograd. */
bl_value derivative_attach_tangents(derivative_level *self, bl_value outputs, bl_value tangents);
bl_value derivative_attach_pullback(derivative_level *self, bl_value inputs, bl_value outputs,
                                    bl_value pullback);

#endif
