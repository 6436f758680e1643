/* Serves a vmap whose batch size keeps changing from a few plans. The batch is padded up to the
 * next size of a ladder, 1, 2, 3, 4, 6, 8, 12 and so on, with copies of its first example. */
#ifndef COMPILE_LADDER_H
#define COMPILE_LADDER_H

#include "value/value.h"

/* For a function that is a vmap with these dims and no named axis. The arguments past the end of
 * a tuple `in_dims` are shared. */
bl_value ladder_new(bl_value in_dims, bl_value out_dims);

/* `run` sets `*is_pure` if its plan neither draws, writes, guards nor gives a view of an argument.
 */
bl_value ladder_call(bl_value ladder, bl_value (*run)(bl_value state, bl_value args, bool *is_pure),
                     bl_value state, bl_value args);

#endif
