/* Values, scopes and errors.
 *
 * Ownership. Every function borrows its arguments, and its result belongs to the calling thread's
 * innermost scope. Values are immutable, tensors' elements aside.
 *
 * Errors. A function that returns a value reports failure by returning an error value, and returns
 * the first error among its arguments unchanged. A failure that would be easy to miss (of a
 * function with a plain C result, a write in place, or the library's own heap) is also noted in the
 * innermost scope: bl_leave then returns it, and so does a callback in which it happened.
 */
#ifndef BATCHLIFT_VALUE_H
#define BATCHLIFT_VALUE_H

#include <batchlift/macros.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A checked handle. One whose value has been released acts as an error. */
typedef struct bl_value {
    uint64_t bits;
} bl_value;

typedef enum bl_kind {
    BL_KIND_ERROR,
    BL_KIND_NONE,
    BL_KIND_BOOL,
    BL_KIND_INT,
    BL_KIND_FLOAT,
    BL_KIND_COMPLEX,
    BL_KIND_STRING,
    BL_KIND_DTYPE,
    BL_KIND_TENSOR,
    BL_KIND_TUPLE,
    BL_KIND_DICT,
    BL_KIND_FUNCTION,
    BL_KIND_OPAQUE /* a libtorch object with no C form, such as a generator */
} bl_kind;

/* All bits zero: an op argument or option that is left to its default. Elsewhere it is none. */
#define BL_DEFAULT BL_CONSTANT_(0)
#define BL_NONE BL_CONSTANT_(8)

/* Tuples and dicts nest at most this deep, and a tree of them holds at most this many values. */
#define BL_MAX_TREE_DEPTH 64
#define BL_MAX_TREE_SIZE 16777216

/* Scopes ------------------------------------------------------------------------------------- */

typedef struct bl_scope {
    uint64_t id;
} bl_scope;

/* Opens a scope on this thread. Values made outside any scope live until the thread ends. */
BL_API bl_scope bl_enter(void);

/* Closes `scope` and any inside it, releases their values, and moves `result` to the enclosing one.
 * Returns `result`, or the first failure noted in them. A callback closes only its own scopes. */
BL_API bl_value bl_leave(bl_scope scope, bl_value result);

/* For loops: releases all that `scope` holds but `state`, and leaves it open. Returns as bl_leave.
 *     for (int i = 0; i < steps; i++) x = bl_carry(scope, step(x)); */
BL_API bl_value bl_carry(bl_scope scope, bl_value state);

/* Keeps `value` alive past its scope, until a matching bl_drop. Returns it. */
BL_API bl_value bl_keep(bl_value value);

/* Undoes one bl_keep, from any thread. Does nothing to a value that is not kept. */
BL_API void bl_drop(bl_value value);

/* Making values ------------------------------------------------------------------------------ */

BL_API bl_value bl_none(void);
BL_API bl_value bl_bool(bool value);
BL_API bl_value bl_int(int64_t value);
BL_API bl_value bl_float(double value);
BL_API bl_value bl_complex_number(double real, double imaginary);
BL_API bl_value bl_string(const char *text); /* copies the text */
BL_API bl_value bl_error(const char *message);

/* Containers hold their items alive. A dict keeps its order and refuses a repeated key. */
BL_API bl_value bl_tuple(size_t count, const bl_value *items);
BL_API bl_value bl_dict(size_t count, const char *const *keys, const bl_value *values);

/* Reading values ----------------------------------------------------------------------------- */

BL_API bl_kind bl_kind_of(bl_value value);
BL_API bool bl_failed(bl_value value);

/* An error's text, valid as long as the error; "" for any other value. */
BL_API const char *bl_message(bl_value value);

/* Whether two values are equal constants, equal trees, or the very same tensor or function. */
BL_API bool bl_same(bl_value a, bl_value b);

/* A number, or the element of a one-element tensor. bl_as_int takes bools and integers only.
 * On failure they give 0, NaN and "". The text is valid as long as the string. */
BL_API int64_t bl_as_int(bl_value value);
BL_API double bl_as_float(bl_value value);
BL_API const char *bl_as_string(bl_value value);

/* The number of items in a tuple or dict; 0 on failure. */
BL_API size_t bl_len(bl_value container);
BL_API bl_value bl_at(bl_value container, size_t index);
BL_API bl_value bl_key_at(bl_value dict, size_t index);
BL_API bl_value bl_get(bl_value dict, const char *key);

/* Any value as a string for people to read. Long tensors are abridged. */
BL_API bl_value bl_repr(bl_value value);

/* Writes bl_repr and a newline to standard output. */
BL_API void bl_print(bl_value value);

/* Shorthand, for C only. Items may be values, numbers or strings; at most 32 of them.
 *   BL_TUPLE(x, 0, BL_NONE)        BL_DICT("weight", w, "bias", b) */
#ifndef __cplusplus
BL_API bl_value bl_dict_of_pairs_(size_t count, const bl_value *keys_and_values);
static inline bl_value bl_itself_(bl_value value) {
    return value;
}
#define BL_TUPLE(...) BL_MARKED_(bl_tuple(BL_COUNT_(__VA_ARGS__), BL_VALUES_(__VA_ARGS__)))
#define BL_DICT(...) BL_MARKED_(bl_dict_of_pairs_(BL_COUNT_(__VA_ARGS__), BL_VALUES_(__VA_ARGS__)))
#define BL_EMPTY bl_tuple(0, NULL)
#endif

#endif
