/* A compiled function under a transform, or on tensors that the host's autograd tracks. */
#ifndef COMPILE_TRANSFORMED_H
#define COMPILE_TRANSFORMED_H

#include "value/value.h"

/* Gives what `f` gives, by a staged function (staged.h) that `cache` keeps. If `f` itself had to
 * run, and succeeded, `*reason` gets a string that says why. */
bl_value run_transformed(bl_value cache, bl_value f, bl_value args, bl_value *reason);

/* Whether there is such a function for these arguments: none, or else a string as above. */
bl_value why_not_staged(bl_value cache, bl_value f, bl_value args);

#endif
