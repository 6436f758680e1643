/* Keeps a pullback of our own from reading tensors that were overwritten after it saved them. */
#ifndef AUTODIFF_SAVED_H
#define AUTODIFF_SAVED_H

#include "value/value.h"

/* For a function `f` that holds the tree `saved`: the same function, in which an op on one of those
 * tensors is an error if it has been written to since now. One that `f` does not use may change. */
bl_value guard_saved(bl_value f, bl_value saved);

/* The same, but any such write is an error, for a function whose ops no level sees. */
bl_value guard_all_saved(bl_value f, bl_value saved);

#endif
