/* Function values: callbacks and libtorch's ops. Ownership and errors: see value.h. */
#ifndef BATCHLIFT_FUNCTION_H
#define BATCHLIFT_FUNCTION_H

#include <batchlift/value.h>

/* Takes the tuple of arguments and returns any tree, or an error. It runs in a scope of its own.
 * It must return: no longjmp and no C++ exception may leave it. */
typedef bl_value (*bl_callback)(bl_value args, void *context);

/* Functions and ops call one another at most this deep. */
#define BL_MAX_CALL_DEPTH 200

/* A function that calls `callback`. `context` must outlive it. */
BL_API bl_value bl_fn(bl_callback callback, void *context);

/* The same, owning `context`: `release(context)` is called once, when the function is gone or at
 * once on failure, on whichever thread let go of it last. */
BL_API bl_value bl_closure(bl_callback callback, void *context, void (*release)(void *context));

/* A libtorch op as a function, which is never released. "add.Tensor" and "sum.default" name one
 * overload; "add" picks the overload that fits each call's arguments best, but takes an out=
 * argument by keyword only. "aten::" is optional,
 * and a custom op is "namespace::name".
 *
 * Arguments follow the op's schema, and trailing ones with defaults may be left out. A list is a
 * tuple; a number may stand for a tensor, and one integer for a list of them; devices, layouts and
 * memory formats are strings ("cuda:0", "strided", "channels_last"). Several results come as a
 * tuple, and no result as none. */
BL_API bl_value bl_op(const char *name);

/* A string with a line for each overload that `name` stands for in bl_op: its schema. */
BL_API bl_value bl_op_signature(const char *name);

/* Calls a function on an array, or on a tuple, of arguments. */
BL_API bl_value bl_call(bl_value f, size_t count, const bl_value *args);
BL_API bl_value bl_apply(bl_value f, bl_value args);

/* Calls an op on a tuple of leading arguments and a dict of named ones. */
BL_API bl_value bl_apply_keywords(bl_value op, bl_value args, bl_value keywords);

/* Calls `f` on the corresponding leaves of trees of one structure, given as a tuple, and returns
 * the results in that structure. Tuples and dicts are a tree's branches; all else is a leaf. */
BL_API bl_value bl_tree_map(bl_value f, bl_value trees);

/* A tree's leaves as a tuple, in order. */
BL_API bl_value bl_tree_leaves(bl_value tree);

#ifndef __cplusplus
#define BL_CALL(f, ...) BL_MARKED_(bl_call(f, BL_COUNT_(__VA_ARGS__), BL_VALUES_(__VA_ARGS__)))
#endif

#endif
