/* The inside view of values: borrowed access, formatted errors, and the runtime's own objects. */
#ifndef VALUE_VALUE_H
#define VALUE_VALUE_H

#include "aten/shim.h"

#include <batchlift/function.h>
#include <batchlift/value.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Returns from the calling function if `expression` gives an error. */
#define TRY(expression)                                                                            \
    do {                                                                                           \
        bl_value tried_ = (expression);                                                            \
        if (bl_failed(tried_))                                                                     \
            return tried_;                                                                         \
    } while (0)

#define OUT_OF_MEMORY BL_CONSTANT_(32)

bl_value fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* `error` with "<context>: " before its text. */
bl_value fail_within(bl_value error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* `error` with the place where it happened, instead of the place that it named so far. */
bl_value fail_at(bl_value error, const char *place);

/* The class of exception that a C++ or Python host should see for an error. */
shim_failure failure_class(bl_value error);

/* A new error, given another class. */
bl_value with_failure_class(bl_value error, shim_failure failure);

/* The failure of the last shim call on this thread. */
bl_value fail_from_shim(void);

/* Makes `error` the reason why the running shim callback fails. Returns false. */
bool raise_in_shim(bl_value error);

/* `value` if it is an error, else "<what> must be <expected>, not <its kind>". */
bl_value fail_kind(bl_value value, const char *what, const char *expected);

/* Notes an error in the innermost scope, so that bl_leave returns it. Returns its argument. */
bl_value note_failure(bl_value value);

bl_value format_string(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A short description for messages, such as "float32[2, 3]", valid until the scope closes. */
const char *describe(bl_value value);

/* Zeroed memory that is freed with the innermost scope; NULL when there is none to be had. */
void *scratch(size_t count, size_t size);

/* All of the library's heap memory comes from these, so that tests can make them fail. */
void *memory_new(size_t count, size_t size); /* zeroed */
void *memory_resize(void *memory, size_t count, size_t size);
void memory_free(void *memory);

/* Makes room for item `count` of an array whose room doubles. False when memory has run out. */
bool grow_array(void *array_pointer, size_t count, size_t item_size);

/* Makes this thread's `nth` allocation from now fail (1 is the next; 0 cancels). Returns how many
 * allocations were still to go. */
size_t memory_fail_at(size_t nth);

/* References held by the runtime's own structures. Unlike bl_keep, users cannot undo them. */
bl_value value_retain(bl_value value);
void value_release(bl_value value);

/* Gives the innermost scope a reference to `value`. */
bl_value value_hold(bl_value value);

/* Calls `step` on its own last result, from `state`, until it sets `*done` or fails. No state but
 * the latest is kept alive. */
bl_value iterate(bl_value (*step)(void *context, bl_value state), void *context, const bool *done,
                 bl_value state);

/* How many values exist in the process, constants aside. */
size_t value_live_count(void);

static inline bool is_default(bl_value v) {
    return v.bits == 0;
}
static inline bool is_none(bl_value v) {
    return v.bits == 0 || v.bits == BL_NONE.bits;
}
static inline bool is_tensor(bl_value v) {
    return bl_kind_of(v) == BL_KIND_TENSOR;
}
static inline bool is_tuple(bl_value v) {
    return bl_kind_of(v) == BL_KIND_TUPLE;
}
bool is_number(bl_value v);

/* An option that may be an integer. C lets `.argnums = 1` set a handle's bits; this gives
 * bl_int(1). */
bl_value integer_option(bl_value option);

/* A container's items (a dict's values), borrowed. Anything else has none. */
size_t item_count(bl_value container);
const bl_value *items_of(bl_value container);

/* A container of the same kind and keys as `container`, holding `items`. */
bl_value with_items(bl_value container, const bl_value *items);

/* A ragged batch is a tuple with a mark, which with_items keeps. */
bool is_ragged(bl_value value);
bl_value ragged_new(size_t count, const bl_value *items);

/* A struct whose members are all values, as a tuple and back. That is how a function keeps a state
 * with named parts. If the tuple is an error, so is each member.
 *     bl_value state = PACK(mapping, .f = f, .in_dims = in_dims);
 *     mapping m = UNPACK(mapping, state); */
#define PACK(type, ...) pack_(&(type){__VA_ARGS__}, sizeof(type))
#define UNPACK(type, tuple) (*(type *)unpack_(tuple, &(type){{0}}, sizeof(type)))
bl_value pack_(const void *members, size_t size);
void *unpack_(bl_value tuple, void *members, size_t size);

/* A tuple with one more item at its end, or at its start. */
bl_value tuple_append(bl_value tuple, bl_value item);
bl_value tuple_prepend(bl_value item, bl_value tuple);

/* A tuple without its item at `index`, which it must have. */
bl_value tuple_without(bl_value tuple, size_t index);

/* The position of `key` in a dict, or -1. */
ptrdiff_t key_index(bl_value dict, const char *key);

double imaginary_part(bl_value number);
shim_value number_for_shim(bl_value number);

/* A value that owns `payload`. `release`, which also tells the payload's type, runs even on
 * failure. object_payload gives NULL for any other value. */
bl_value object_new(void *payload, void (*release)(void *payload));
void *object_payload(bl_value object, void (*release)(void *payload));

/* A function that runs `run(state, args)`, holding the value `state` alive. */
bl_value function_with_state(bl_value (*run)(bl_value state, bl_value args), bl_value state);

/* The state of a function that was made with `run`; none for any other value. */
bl_value function_state(bl_value f, bl_value (*run)(bl_value state, bl_value args));

/* A closure may stand for an object of the host's. For any other value the name is NULL. */
void function_set_class_name(bl_value closure, const char *name);
const char *function_class_name(bl_value f);

/* Whether a function comes from function_with_state, and not from the user. */
bool function_is_ours(bl_value f);

/* Runs the code of a function that is no op. It is for bl_apply. */
bl_value function_run(bl_value f, bl_value args);

/* The tensor behind a value, borrowed; NULL for any other value. */
shim_tensor *tensor_of(bl_value value);

/* What a tensor's handle knows of the number that its element was rounded from. */
typedef struct unrounded {
    bool is_known;
    double number;
    int64_t version; /* the tensor's count of writes at the time */
} unrounded;

/* NULL for a value that is no tensor. */
unrounded *unrounded_of(bl_value tensor);

/* Takes over a reference to `tensor`. NULL gives the shim's error. */
bl_value tensor_adopt(shim_tensor *tensor);

#endif
