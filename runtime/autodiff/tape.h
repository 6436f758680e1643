/* Tapes: parts of the graph that autograd has recorded at a reverse level. */
#ifndef AUTODIFF_TAPE_H
#define AUTODIFF_TAPE_H

#include "dispatch/level.h"

/* An object for the graph between the leaves of two trees of that level's wrappers. */
bl_value tape_new(level *owner, bl_value inputs, bl_value outputs);

/* Runs it backward from a flat tuple, once the level has closed. Gives a tensor or none for each
 * input. Unless `keep`, the graph may free its tensors as it goes. */
bl_value tape_pull(bl_value object, bl_value cotangents, bool keep);

#endif
