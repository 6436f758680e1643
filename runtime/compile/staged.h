/* Staged functions: traces (graph/trace.h) that run by plans under any transform.
 *
 * A call goes down through the levels as one op would. Each level traces its transform of the
 * function once, which gives a *variant*: another staged function, for the level below.
 */
#ifndef COMPILE_STAGED_H
#define COMPILE_STAGED_H

#include "autodiff/partial.h"
#include "graph/trace.h"

typedef struct staged {
    bl_value trace, compiled;
    bl_value variants; /* a cache */
} staged;

bl_value staged_new(bl_value trace);

/* The results share no memory with anything, if those of the trace do not. */
bl_value staged_call(bl_value packed, bl_value args);

/* What `make(context)` gave for the first call with the same tree `key`, whose tensors count by
 * their outlines. */
bl_value staged_variant(bl_value packed, bl_value key, bl_value (*make)(void *context),
                        void *context);

/* staged_reverse.c: a call whose arguments `reverse`, or if that is NULL the host, tracks where the
 * tree `tracked` says. */
bl_value staged_call_reverse(derivative_level *reverse, bl_value packed, bl_value args,
                             bl_value tracked);

#endif
