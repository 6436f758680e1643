/* The generic kinds of ONNX translation, and what custom ones share. */
#ifndef RULES_ONNX_KINDS_H
#define RULES_ONNX_KINDS_H

#include "onnx/rule.h"

#include <batchlift/ops.h>

bl_value emit_elementwise(op_call *c);
bl_value emit_comparison(op_call *c);
bl_value emit_logical(op_call *c);
bl_value emit_constant(op_call *c);
bl_value define_as_batched(op_call *c);
bl_value define_as_differentiated(op_call *c);
bl_value define_as_other(op_call *c);
bl_value define_as_moved(op_call *c);

/* clang-format off */

/* One operator on the op's tensors and numbers, in the result's dtype. */
#define OPERATOR(type) {.emit = emit_elementwise, .name = (type)}

/* Likewise, but with operands in their common dtype, or as bools, and a bool for the result. */
#define COMPARISON(type) {.emit = emit_comparison, .name = (type)}
#define LOGICAL(type) {.emit = emit_logical, .name = (type)}

/* Its result depends on no tensor's elements, and is stored in the model. */
#define STORED {.emit = emit_constant}

/* A function that emits operations. Plain {emit, define, name, opset} gives it a definition for the
 * calls that it declines, or a lowest opset. */
#define EMITTED(function) {.emit = (function)}
#define EMITTED_WITH(function, type) {.emit = (function), .name = (type)}

/* A function that writes the op in terms of others. It is valid where those are. */
#define COMPOSED(function) {.define = (function)}
#define COMPOSED_WITH(function, setting) {.define = (function), .name = (setting)}

/* The same, taken from elsewhere: libtorch's CompositeExplicitAutograd kernel, the DEFINED_AS
 * batching rule, the DEFINED derivative rule, or another op with the same parameter names. */
#define AS_IN_LIBTORCH {.define = define_by_libtorch}
#define AS_BATCHED {.define = define_as_batched}
#define AS_DIFFERENTIATED {.define = define_as_differentiated}
#define SAME_AS(op) {.define = define_as_other, .name = (op)}

/* Each element of the result is one of the first argument's. */
#define MOVES_ELEMENTS {.define = define_as_moved}

/* clang-format on */

/* The dtype in which a tensor or dtype is computed: itself, or a wider one for those that few
 * operators and runtimes take. */
bl_value working_dtype(bl_value dtype);

/* An argument as a wire in the working dtype of the first result, rounded to that result's own. */
bl_value operand(const op_call *c, const char *name);

/* An operation with one result, in the working dtype of the call's first. */
bl_value emit_operation(const op_call *c, const char *type, bl_value operands, bl_value attributes);
#define EMIT(c, type, ...) emit_operation(c, type, BL_TUPLE(__VA_ARGS__), BL_NONE)

/* The same with any dtype, which may be given as a tensor. */
bl_value emit_typed(const op_call *c, const char *type, bl_value operands, bl_value attributes,
                    bl_value dtype);

/* An operation that gives bools. */
#define EMIT_BOOL(c, type, ...) emit_typed(c, type, BL_TUPLE(__VA_ARGS__), BL_NONE, BL_BOOL)

/* 1 where the wire `x` is NaN and 0 elsewhere, in `dtype`. ONNX leaves open what a NaN does to a
 * maximum or a minimum, while in libtorch it wins; so the flags go through the same operator. */
bl_value nan_flags(const op_call *c, bl_value x, bl_value dtype);

/* The attribute "axis", from the argument `dim` of `self`. */
bl_value axis_of(const op_call *c);

/* The operators that go along one dim need `self` to have it. For the calls that they decline, the
 * definition is the call again on `self` as a vector. */
bool has_axis(const op_call *c);
bl_value flattened(op_call *c);

/* The dims that a reduction of `self` goes over, counted from the front. Its `dim` is one dim or a
 * list, where none or () means all. */
bl_value reduced_dims(const op_call *c);

/* How many of its elements go into each of the result's. */
int64_t reduced_count(const op_call *c);

/* The wire `x`, of `dtype`, reduced over those by an operator such as "ReduceMax". */
bl_value emit_reduced(const op_call *c, const char *type, bl_value x, bl_value dtype);

/* For definitions: an argument as a tensor of the result's dtype, or of float32 for a narrower one.
 */
bl_value promoted(const op_call *c, const char *name);

/* For definitions: a number as an element of `like` would hold it. */
double rounded_like(double number, bl_value like);

/* For definitions: 0, 1, ..., count - 1 on the device of `like`. */
bl_value counting_to(int64_t count, bl_value like);

/* For definitions: where in the row-major `source` each element of `move(source)` comes from. */
bl_value positions_after(op_call *c, bl_value source, bl_value (*move)(op_call *c, bl_value x));

#endif
