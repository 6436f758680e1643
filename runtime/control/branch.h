/* Running a function for only some of the examples of the enclosing vmaps. */
#ifndef CONTROL_BRANCH_H
#define CONTROL_BRANCH_H

#include "dispatch/level.h"

/* The examples that take a branch. An empty batch has neither `any` nor one that is left out. */
typedef struct takers {
    bl_value mask; /* a bool, or a 0-dim bool tensor */
    level *floor;  /* the outermost vmap over which the mask varies; NULL if there is none */
    bool any, all;
} takers;

/* Reads a mask on the host, by ops that compile can guard. Returns none or an error. */
bl_value takers_of(bl_value mask, takers *found);

/* Calls `f` on the tuple `args`, for takers that are `any` or `all`. The other examples get results
 * that the caller must discard with `where`. */
bl_value branch_call(const takers *who, bl_value f, bl_value args);

/* Whether `any` is a branch's level whose mask varies over the vmap that has this axis. */
bool branch_divides(const level *any, bl_value axis);

#endif
