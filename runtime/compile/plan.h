/* Plans: graphs made ready to replay. */
#ifndef COMPILE_PLAN_H
#define COMPILE_PLAN_H

#include "compile/kernels/kernels.h"
#include "graph/graph.h"

/* An object that owns the plan for the graph that `recorded` owns, which it simplifies. */
bl_value plan_new(bl_value recorded);

/* Runs a plan on arguments like those that it was recorded with, given as their `count` leaves.
 * Sets `*missed` if a guard or an op failed while nothing had happened that anyone could see. */
bl_value plan_run(bl_value plan, size_t count, const bl_value *leaves, bool *missed);

/* Makes the plans that this thread goes on to make use these kernels; NULL means the best. */
void plan_choose_kernels(const kernels *chosen);
const kernels *plan_kernels(void);

/* bl_compile for a function of ours, which does not warn when it runs eagerly. */
bl_value compile_quietly(bl_value f);

/* bl_plan_of for a compiled function and a tuple. */
bl_value describe_compiled(bl_value f, bl_value args);

/* A listing, as a string. */
bl_value plan_text(bl_value plan);

#endif
