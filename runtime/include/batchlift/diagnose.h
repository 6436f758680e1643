/* Finding out why a function is slow or wrong. Ownership and errors: see value.h. */
#ifndef BATCHLIFT_DIAGNOSE_H
#define BATCHLIFT_DIAGNOSE_H

#include <batchlift/value.h>

/* The function that gives (f's result, report), where the report tells how the vmaps inside `f` ran
 * their ops. It is a tuple of dicts, slowest first, with the keys "op", "way" ("rule", "derived",
 * "composite" or "loop"), "calls" and "seconds". The time of an op leaves out that of the reported
 * ops inside it. A read on the host that split a batch has a row whose way is "split", with the
 * time of the runs that it ended, and the number of groups under one more key, "groups". */
BL_API bl_value bl_report(bl_value f);

typedef struct bl_check_options {
    size_t size;
    bl_value in_dims; /* as for vmap */
    /* As for grad, or none to leave derivatives unchecked. Default: every floating tensor. */
    bl_value argnums;
    /* The largest difference, relative to the largest magnitude. Default: one that suits the dtype.
     */
    double tolerance;
} bl_check_options;

/* Checks a function of one example on the batch `args`: vmap against the loop, then on the first
 * example both modes of derivative against finite differences, in float64 if `f` takes that.
 * Returns none, or an error that says what differs and names the first op that does. `f` runs many
 * times, on copies of the arguments, and must not draw random numbers. */
BL_API bl_value bl_check_with(bl_value f, bl_value args, const bl_check_options *options);

#ifndef __cplusplus
#define bl_check(...) BL_CHECK_(__VA_ARGS__, )
#define BL_CHECK_(f, args, ...)                                                                    \
    bl_check_with(f, args, &(const bl_check_options){.size = sizeof(bl_check_options), __VA_ARGS__})
#endif

#endif
