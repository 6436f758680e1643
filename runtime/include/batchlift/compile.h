/* compile: records a function's ops once, optimises them, and replays them on later calls.
 * Ownership and errors: see value.h. */
#ifndef BATCHLIFT_COMPILE_H
#define BATCHLIFT_COMPILE_H

#include <batchlift/value.h>

typedef struct bl_compile_options {
    size_t size;
    /* How many plans are kept; the one unused for longest makes way. Default: 256. */
    int64_t cache_size;
} bl_compile_options;

/* The function that gives what `f` gives, up to rounding, from a plan for each combination of the
 * arguments' structure, shapes, strides, dtypes, devices and other values. Any thread may call it.
 *
 * A replay does not call `f`. It sees the current elements of the tensors that `f` captured, draws
 * fresh random numbers, repeats writes in place, and returns new tensors. Anything else that `f`
 * looks at or does on the host counts only when it is recorded. `f` itself runs when its plan would
 * not be right: when it depends on elements that it reads, keeps a tensor from each call, or uses
 * other threads. Under a transform, or on tensors that the host's autograd tracks, it must not
 * write to them either. If it makes tensors from arrays, its second call is recorded too, to see
 * whether they change. Options:
 * see transforms.h. */
BL_API bl_value bl_compile_with(bl_value f, const bl_compile_options *options);

/* A string that lists the plan that a compiled function has for the tuple `args`, or says why it
 * runs eagerly on them. Calls the function on them if it has not met such arguments yet.
 * It also takes a function of clipping.h or statistics.h, and says which way each parameter takes.
 */
BL_API bl_value bl_plan_of(bl_value compiled, bl_value args);

/* Whether the plans that are made from now on, in any thread, leave plain matrix products to
 * libtorch's BLAS in place of their own kernel. At first they do not. Returns the previous choice.
 */
BL_API bool bl_set_use_blas(bool use);

#ifndef __cplusplus
#define bl_compile(...) BL_WITH_(bl_compile_with, bl_compile_options, __VA_ARGS__, )
#endif

#endif
