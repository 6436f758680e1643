/* Control flow that may differ between the examples of a vmap. Ownership and errors: see value.h.
 *
 * Each of these does what the plain C statement would do on each example, under any transforms. A
 * branch that an example does not take, or an iteration after its last, puts no NaN and no error
 * into its value or its derivatives. The functions may capture any tensor.
 *
 * A predicate is a bool, or a bool tensor of one element. Results and carries are trees of tensors
 * and nones. Where the choice is made per example, the functions must not write to a tensor that
 * was made outside them (the carry aside), and they count as a transform against BL_MAX_NESTING.
 */
#ifndef BATCHLIFT_CONTROL_H
#define BATCHLIFT_CONTROL_H

#include <batchlift/value.h>

/* Calls one of two functions on the tuple `operands`. Their results must agree in structure, shapes
 * and dtypes; a function that no example takes is not called. */
BL_API bl_value bl_cond(bl_value predicate, bl_value if_true, bl_value if_false, bl_value operands);

/* The same for a tuple of functions. `index` is an integer, or an integer tensor of one element;
 * one that is no position in `branches` is an error. */
BL_API bl_value bl_switch(bl_value index, bl_value branches, bl_value operands);

/* while (condition(carry)) carry = body(carry); gives the last carry. That starts as a copy of
 * `init`, with each number made a 0-dim tensor, and keeps its structure, shapes and dtypes. A
 * real number becomes float64 if a tensor in `init`, or in a scan's `xs`, is. */
BL_API bl_value bl_while_loop(bl_value condition, bl_value body, bl_value init);

/* The same, for at most `max_iterations`. Gives (carry, cut_short), where cut_short is a 0-dim bool
 * tensor: whether the bound was reached while the condition still held. */
BL_API bl_value bl_while_loop_bounded(bl_value condition, bl_value body, bl_value init,
                                      int64_t max_iterations);

#define BL_MAX_SCAN_LENGTH 1000000

typedef struct bl_scan_options {
    size_t size;
    /* The number of slices. Default: dim 0 of `xs`, which must then hold a tensor. */
    bl_value length;
    /* An integer, or an integer tensor of one element, from 0 to the length: only that many leading
     * slices are used, and the other ys are zeros. Default: all. */
    bl_value steps;
    bool reverse; /* goes from the last slice that is used to the first; ys keep the order of xs */
} bl_scan_options;

/* For each slice x of the tree `xs` along dim 0: (carry, y) = body(carry, x). Gives (the last
 * carry, the ys stacked). The carry is as for while_loop. Options: see transforms.h. */
BL_API bl_value bl_scan_with(bl_value body, bl_value init, bl_value xs,
                             const bl_scan_options *options);

#ifndef __cplusplus
#define bl_scan(...) BL_SCAN_(__VA_ARGS__, )
#define BL_SCAN_(body, init, xs, ...)                                                              \
    bl_scan_with(                                                                                  \
        body, init, xs,                                                                            \
        &(const bl_scan_options){.size = sizeof(bl_scan_options) +                                 \
                                         BL_ASSIGNABLE_(bl_scan_options, __VA_ARGS__, , , ),       \
                                 __VA_ARGS__})
#endif

#endif
