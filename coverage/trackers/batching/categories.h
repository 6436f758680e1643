/* Which ops are rows of the batching tracker, and in which category. */
#ifndef COVERAGE_TRACKERS_BATCHING_CATEGORIES_H
#define COVERAGE_TRACKERS_BATCHING_CATEGORIES_H

#include "ops/catalog.h"

/* In the summary's order, up to a NULL. */
extern const char *const categories[];

/* Whether ATen declares the overload, as opposed to generating it or registering it elsewhere. */
bool is_declared(const op_record *op);

const char *category_of(const op_record *op);

#endif
