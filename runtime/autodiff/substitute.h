/* The level at which ops get replacements for captured tensors. */
#ifndef AUTODIFF_SUBSTITUTE_H
#define AUTODIFF_SUBSTITUTE_H

#include "dispatch/level.h"

/* For a function that is about to be called below `any`: one that still makes the substitutions of
 * that level, if it has any, in the tensors that it captures. */
bl_value keep_substituting(level *any, bl_value f);

#endif
