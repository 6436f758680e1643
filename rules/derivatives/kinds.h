/* The kinds of derivative entry, and the conditions under which one applies. */
#ifndef RULES_DERIVATIVES_KINDS_H
#define RULES_DERIVATIVES_KINDS_H

#include "autodiff/derivative_rule.h"

#include <batchlift/ops.h>

#define PI 3.14159265358979323846

bool always(const op_call *c);
bool in_forward_mode(const op_call *c);
bool when_nested(const op_call *c);          /* another derivative encloses this one */
bool beyond_plain_reverse(const op_call *c); /* either of those */
bool is_real(const op_call *c);              /* neither of the first two arguments is complex */

/* A floating tensor in at least single precision, like the kernels' arithmetic. */
bl_value widened(bl_value x);
bl_value variation(bl_value x); /* zero, with the derivative of x */

bool is_tracked(const op_call *c, const char *name);
bl_value constant(const op_call *c, const char *name); /* the argument, without its derivative */

/* In a definition: one of the op's own results, which has no derivative at this level. */
bl_value plain_result(const op_call *c, size_t index);

/* In a formula for the tangent: that of an argument, or none. */
bl_value tangent(const op_call *c, const char *name);

/* Reverse mode by the first `count` arguments. `work` runs one level down, on the arguments as that
 * level sees them, and gives (a tuple of results, saved). pullback(saved, (cotangents, needed))
 * gives a gradient for each of those arguments. */
bl_value with_pullback(op_call *c, size_t count, bl_value (*work)(void *call),
                       bl_value (*pullback)(bl_value saved, bl_value args));

bl_value derive_by_definition(op_call *c);
bl_value derive_by_tangent(op_call *c);
bl_value derive_by_transposing(op_call *c);
bl_value derive_by_slope(op_call *c);
bl_value derive_never(op_call *c);
bl_value batching_definition(op_call *c);
bl_value without_derivative(op_call *c);
bl_value through_base(op_call *c);

/* clang-format off */

/* Differentiates `definition`, which computes the op's first result, or a tuple of the first few,
 * from other ops. The op itself runs too, without derivatives: it checks the arguments, updates
 * what it writes to, and gives the other results and every result's shape, dtype and layout. */
#define DEFINED(when, definition) {when, derive_by_definition, definition, NULL}

/* The same, where the op's batching rule is a definition (DEFINED_AS). */
#define DEFINED_AS_BATCHED(when) DEFINED(when, batching_definition)

/* Runs `replacement` in place of the op. It makes the op's checks and writes itself. */
#define REPLACED(when, replacement) {when, replacement, NULL, NULL}

/* An in-place or _copy form whose functional op has the derivative that it lacks. */
#define AS_BASE(when) REPLACED(when, through_base)

/* The derivative is zero wherever there is one. */
#define PIECEWISE_CONSTANT REPLACED(always, without_derivative)

/* Forward mode of an op with one result: `formula` runs one level down and gives its tangent. */
#define TANGENT(when, formula) {when, derive_by_tangent, formula, NULL}

/* Both modes of a real elementwise op of one or two tensors: `formula` runs one level down, on
 * widened operands, and gives the slope or a tuple of both. Higher orders differentiate the formula,
 * so a branch of it must stay finite where it is not taken. */
#define SLOPE_IF(when, formula) {when, derive_by_slope, formula, NULL}
#define SLOPE(formula) SLOPE_IF(is_real, formula)

/* Forward mode as the transpose of reverse mode, whose formula must be differentiable in the
 * cotangent. It costs the op, its backward and that one's backward. */
#define TRANSPOSED_IF(when) {when, derive_by_transposing, NULL, NULL}
#define TRANSPOSED TRANSPOSED_IF(in_forward_mode)

/* An error in forward mode, and in reverse mode once a gradient reaches the op. */
#define NOT_DIFFERENTIABLE(reason) {always, derive_never, NULL, reason}

/* clang-format on */

#endif
