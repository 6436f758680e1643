/* Norms and clipped sums of per-example gradients, at about the price of an ordinary gradient.
 * Ownership and errors: see value.h. Options: see transforms.h.
 *
 * `loss` is a function of (params, one example's arguments...) that gives a real 0-dim tensor. The
 * transformed function takes (params, the batch's arguments...), mapped on dim 0. A norm is the
 * 2-norm over all of `params`, in float64 if one of them has that precision, otherwise in float32.
 *
 * `loss` is recorded for each combination of an example's shapes and then replayed, as by
 * bl_compile: whatever it looks at besides tensors' elements counts only then. The host's autograd
 * does not see the results; Batchlift's transforms do.
 */
#ifndef BATCHLIFT_CLIPPING_H
#define BATCHLIFT_CLIPPING_H

#include <batchlift/transforms.h>

typedef struct bl_clip_options {
    size_t size;
    /* Runs at most this many examples at a time. Default: chosen by the memory that one needs. */
    int64_t chunk_size;
    /* As for vmap. With BL_RANDOMNESS_SAME, the batch is one chunk. */
    bl_randomness randomness;
    /* Sums are added up over this axis, as by bl_axis_sum: for a batch that is spread over ranks.
     * All other results stay those of the caller's own examples. The text is copied. */
    const char *axis_name;
    /* The sums for half-precision parameters stay in float32. Rounding them to half precision can
     * move them by far more than one example does. */
    bool float32_sum;
    /* Records `loss` on every call: for one that depends on something a recording cannot see. */
    bool record_each_call;
    /* As for a vmap of `loss`, so none makes an argument shared. A tuple must start with none, for
     * the parameters; a dim stands for all the other arguments. Default: 0. */
    bl_value in_dims;
    /* `loss` gives (the loss, aux), and the examples' aux, stacked, is one more result. */
    bool has_aux;
    /* The batch's arguments follow a tensor with an integer id for each example. Those that share
     * an id count as one example, whose loss is the sum of theirs. Results other than aux then have
     * a row for each id, in ascending order. */
    bool by_group;
    /* For bl_grad_gram alone. */
    bool two_batches;
} bl_clip_options;

/* The function that gives (sum, norms). `sum` is a tree like `params`: the sum of the examples'
 * gradients, each scaled down to a norm of at most `max_norm`, which must be positive. `norms` has
 * each example's norm before that. An example whose norm is not finite adds nothing to the sum.
 * docs/clipping.md bounds the rounding error. */
BL_API bl_value bl_clipped_grad_with(bl_value loss, double max_norm,
                                     const bl_clip_options *options);

/* The same, where `max_norm` is a number, a tensor with one element that is read on every call, or
 * a prefix tree of `params` that holds those. Each part of `params` is then clipped on its own,
 * and `norms` is a tree like `max_norm`. The macro bl_clipped_grad takes both forms. */
BL_API bl_value bl_clipped_grad_tree_with(bl_value loss, bl_value max_norm,
                                          const bl_clip_options *options);

/* The function that gives the norms alone. */
BL_API bl_value bl_grad_norms_with(bl_value loss, const bl_clip_options *options);

#ifndef __cplusplus
#define bl_clipped_grad(...) BL_CLIPPED_GRAD_(__VA_ARGS__, )
#define BL_CLIPPED_GRAD_(loss, max_norm, ...)                                                      \
    _Generic((max_norm), bl_value: bl_clipped_grad_tree_with, default: bl_clipped_grad_with)(      \
        loss, max_norm, &(const bl_clip_options){.size = sizeof(bl_clip_options), __VA_ARGS__})
#define bl_grad_norms(...) BL_WITH_(bl_grad_norms_with, bl_clip_options, __VA_ARGS__, )
#endif

#endif
