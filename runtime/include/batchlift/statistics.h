/* Statistics of per-example gradients, without the gradients of the whole batch.
 * Ownership and errors: see value.h.
 *
 * The loss, the arguments and the options are as in clipping.h. With has_aux, a function gives
 * (its result, aux). Inner products are over all of `params`, in the dtype of the norms; a complex
 * element counts as its two parts.
 */
#ifndef BATCHLIFT_STATISTICS_H
#define BATCHLIFT_STATISTICS_H

#include <batchlift/clipping.h>

/* The function that gives the inner products of all pairs of gradients, [B, B]. If `loss` gives a
 * tensor of the shape S, each element has a gradient, and the result is [B, S..., B, S...]. A tree
 * of tensors counts as the vector of all their elements.
 *
 * With two_batches it takes (params, a tuple of A examples' arguments, a tuple of B examples'), and
 * gives [A, B]. Its aux is then a pair. */
BL_API bl_value bl_grad_gram_with(bl_value loss, const bl_clip_options *options);

/* The function of (params, directions, the batch's arguments...) that gives the inner products of
 * each gradient with each direction, [B, Q]. `directions` is a tree like `params` whose tensors
 * have one more leading dim, Q. */
BL_API bl_value bl_grad_dots_with(bl_value loss, const bl_clip_options *options);

/* The function that gives a random projection of each gradient, [B, size], whose inner products
 * are in expectation those of the gradients. The projection depends on `size`, `seed`, and the
 * order and shapes of the parameters, and on nothing else. `size` is at most 2^24. */
BL_API bl_value bl_grad_projections_with(bl_value loss, int64_t size, int64_t seed,
                                         const bl_clip_options *options);

/* The function that gives a tree like `params`: the sum over the examples of each element's squared
 * magnitude. */
BL_API bl_value bl_grad_squares_with(bl_value loss, const bl_clip_options *options);

#ifndef __cplusplus
#define bl_grad_gram(...) BL_WITH_(bl_grad_gram_with, bl_clip_options, __VA_ARGS__, )
#define bl_grad_dots(...) BL_WITH_(bl_grad_dots_with, bl_clip_options, __VA_ARGS__, )
#define bl_grad_squares(...) BL_WITH_(bl_grad_squares_with, bl_clip_options, __VA_ARGS__, )
#define bl_grad_projections(...) BL_GRAD_PROJECTIONS_(__VA_ARGS__, )
#define BL_GRAD_PROJECTIONS_(loss, count, seed, ...)                                               \
    bl_grad_projections_with(                                                                      \
        loss, count, seed, &(const bl_clip_options){.size = sizeof(bl_clip_options), __VA_ARGS__})
#endif

#endif
