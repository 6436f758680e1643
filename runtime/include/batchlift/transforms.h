/* Transforms: each takes a function and returns one. Ownership and errors: see value.h.
 *
 * Options come in a struct whose first member is its own size, so that later releases can add
 * members. Zero means the default for every member, and NULL for all of them. In C, the macros fill
 * the struct in: bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0)). For in_dims, out_dims and argnums,
 * a plain C integer below 8 stands for bl_int of it: bl_grad(f, .argnums = 1).
 *
 * A tensor made inside a transformed function leaves it only through the function's result.
 */
#ifndef BATCHLIFT_TRANSFORMS_H
#define BATCHLIFT_TRANSFORMS_H

#include <batchlift/settings.h>
#include <batchlift/value.h>

/* Transforms run inside one another at most this deep. */
#define BL_MAX_NESTING 32

typedef enum bl_randomness {
    BL_RANDOMNESS_ERROR,    /* a random op is an error */
    BL_RANDOMNESS_SAME,     /* all examples get the same draws */
    BL_RANDOMNESS_DIFFERENT /* each example gets its own */
} bl_randomness;

typedef struct bl_vmap_options {
    size_t size;
    /* The mapped dim of each argument: an integer, none for a shared one, or a tuple or dict of
     * those that follows the arguments' structure as far down as needed. Default: 0. */
    bl_value in_dims;
    /* Where the batch goes in each result, likewise; none for one that all examples share. */
    bl_value out_dims;
    /* Runs this many examples at a time, which bounds the memory. Default: all at once. */
    int64_t chunk_size;
    bl_randomness randomness;
    bl_fallback fallback;
    /* Names the batch for the collectives in <batchlift/collectives.h>. The text is copied. */
    const char *axis_name;
    /* In place of chunk_size: the bytes that a chunk's tensors may take at a time, apart from the
     * arguments and the result. The first examples measure that. A chunk has at least one. */
    int64_t memory_budget;
} bl_vmap_options;

/* The function that gives what `f` gives on each example, stacked. Where examples disagree on
 * something that `f` reads on the host, it runs again on each group of them that agrees. A result
 * whose shape differs between examples is ragged. */
BL_API bl_value bl_vmap_with(bl_value f, const bl_vmap_options *options);

/* From a tuple of tensors that may differ in shape, a ragged batch: a tuple of the same items,
 * which vmap and clipping map over as they do over a tensor's dim 0. */
BL_API bl_value bl_ragged(bl_value examples);

typedef struct bl_grad_options {
    size_t size;
    /* The position of the argument to differentiate by, or a tuple of positions, in which case the
     * derivatives come as a tuple. Each such argument is a tree of tensors. Default: 0. */
    bl_value argnums;
    /* Whether `f` returns (result, aux), where aux is any tree, passed through undifferentiated. */
    bool has_aux;
} bl_grad_options;

/* For an `f` that returns a real 0-dim tensor, the function that gives its gradient, or
 * (gradient, aux). */
BL_API bl_value bl_grad_with(bl_value f, const bl_grad_options *options);

/* Likewise, giving (gradient, value), or (gradient, (value, aux)). */
BL_API bl_value bl_grad_and_value_with(bl_value f, const bl_grad_options *options);

/* The function of f's arguments that gives (result, pullback), or (result, pullback, aux).
 * pullback(cotangent) takes a tree like the result and gives one like the gradient. It may be
 * called any number of times, by one thread at a time. */
BL_API bl_value bl_vjp_with(bl_value f, const bl_grad_options *options);

/* The function of (args, tangent) that gives (result, its tangent), or (result, its tangent, aux).
 * `args` is the tuple of f's arguments, and `tangent` a tree like the gradient. */
BL_API bl_value bl_jvp_with(bl_value f, const bl_grad_options *options);

/* The function of (args, tangent), as for jvp, that gives the product of the Hessian of a scalar
 * `f` with the tangent, or (product, aux). */
BL_API bl_value bl_hvp_with(bl_value f, const bl_grad_options *options);

typedef struct bl_jacobian_options {
    size_t size;
    bl_value argnums; /* as for grad */
    bool has_aux;
    /* Computes this many rows (jacrev) or columns at a time, which bounds the memory. */
    int64_t chunk_size;
    /* jacfwd and hessian run `f` under a vmap over the columns, with this randomness. */
    bl_randomness randomness;
    /* In place of chunk_size, as for vmap. */
    int64_t memory_budget;
} bl_jacobian_options;

/* For an `f` from real tensors to real tensors, the function that gives its Jacobian, or
 * (Jacobian, aux). That is a tree like the result, each of whose leaves is a tree like the
 * gradient. A block has the result's dims followed by the argument's. jacrev costs one pass for
 * each element of the result, and jacfwd one for each element of the arguments. hessian is jacfwd
 * of jacrev. */
BL_API bl_value bl_jacrev_with(bl_value f, const bl_jacobian_options *options);
BL_API bl_value bl_jacfwd_with(bl_value f, const bl_jacobian_options *options);
BL_API bl_value bl_hessian_with(bl_value f, const bl_jacobian_options *options);

/* The same tree, as a constant to every derivative. */
BL_API bl_value bl_stop_gradient(bl_value tree);

/* Whether any enclosing grad or vjp, or the host's autograd, tracks a tensor. Inside a transform,
 * libtorch's own requires_grad answers for the innermost transform only. False for other values. */
BL_API bool bl_tracks_gradient(bl_value tensor);

/* From a tuple of trees of one structure, such as several models' parameters, the tree whose leaves
 * are theirs stacked along a new dim 0. */
BL_API bl_value bl_stack_trees(bl_value trees);

/* For an `f` that holds tensors of its own, as a model holds its parameters: the function of
 * (replacements, f's arguments...) during which every op gets, in place of a tensor in the tree
 * `captured`, its counterpart in `replacements`, of the same shape and dtype. So the captured
 * tensors can be mapped over or differentiated by. Views of them from before the call are other
 * tensors, and are not replaced. */
BL_API bl_value bl_substitute(bl_value f, bl_value captured);

#ifndef __cplusplus
#define bl_vmap(...) BL_WITH_(bl_vmap_with, bl_vmap_options, __VA_ARGS__, )
#define bl_grad(...) BL_WITH_(bl_grad_with, bl_grad_options, __VA_ARGS__, )
#define bl_grad_and_value(...) BL_WITH_(bl_grad_and_value_with, bl_grad_options, __VA_ARGS__, )
#define bl_vjp(...) BL_WITH_(bl_vjp_with, bl_grad_options, __VA_ARGS__, )
#define bl_jvp(...) BL_WITH_(bl_jvp_with, bl_grad_options, __VA_ARGS__, )
#define bl_hvp(...) BL_WITH_(bl_hvp_with, bl_grad_options, __VA_ARGS__, )
#define bl_jacrev(...) BL_WITH_(bl_jacrev_with, bl_jacobian_options, __VA_ARGS__, )
#define bl_jacfwd(...) BL_WITH_(bl_jacfwd_with, bl_jacobian_options, __VA_ARGS__, )
#define bl_hessian(...) BL_WITH_(bl_hessian_with, bl_jacobian_options, __VA_ARGS__, )
#endif

#endif
