/* Makes two things of each line of hlo_ops.inc: a function, and an entry with its source text. So
 * the tracker shows the very expression that it has run. */
#include "coverage/trackers/derivatives/hlo_ops.h"

#include "coverage/command/device.h"

#include "value/tensor.h"

#include <batchlift/batchlift.h>
#include <string.h>

#define EPSILON 1e-5

/* Compositions that need a few lines. The features are dim 1 of [N, C]. */

static bl_value normalize(bl_value x, bl_value mean, bl_value variance) {
    return bl_mul(bl_sub(x, mean), bl_rsqrt(bl_add(variance, EPSILON)));
}

static bl_value batch_norm_grad(bl_value x, bl_value scale, bl_value mean, bl_value variance,
                                bl_value cotangent) {
    bl_value unit = normalize(x, mean, variance), product = bl_mul(cotangent, unit);
    bl_value centred = bl_sub(cotangent, bl_mul(unit, bl_mean(product, 0)));
    return BL_TUPLE(bl_mul(normalize(centred, bl_mean(cotangent, 0), variance), scale),
                    bl_sum(product, 0), bl_sum(cotangent, 0));
}

/* For a whole n: digamma, or (-1)^(n + 1) n! zeta(n + 1, x). */
static bl_value polygamma(bl_value n, bl_value x) {
    bl_value order = cast(bl_add(bl_clamp_min(n, 1), 1), x);
    bl_value factor = bl_mul(bl_pow(-1, order), bl_exp(bl_lgamma(order)));
    return bl_where(bl_eq(n, 0), bl_digamma(x), bl_mul(factor, bl_special_zeta(order, x)));
}

/* For int64: undoes the copies of the sign that an arithmetic shift brings in. */
static bl_value shift_right_logical(bl_value x, bl_value count) {
    bl_value kept = bl_clamp_min(bl_rsub(count, 64), 0);
    return bl_bitwise_xor(bl_bitwise_right_shift(x, count),
                          bl_bitwise_left_shift(bl_bitwise_right_shift(x, 63), kept));
}

/* The functions that control flow and reductions take. */

static bl_value is_small(bl_value args, void *unused) {
    (void)unused;
    return bl_lt(bl_sum(bl_at(args, 0)), 40);
}

static bl_value grow(bl_value args, void *unused) {
    (void)unused;
    return bl_add(bl_at(args, 0), bl_square(bl_at(args, 0)));
}

static bl_value fold(bl_value args, void *unused) {
    (void)unused;
    return BL_TUPLE(bl_apply(bl_op("logaddexp"), args), BL_NONE);
}

static bl_value sine_vjp(bl_value args, void *unused) {
    (void)unused;
    return BL_TUPLE(bl_mul(bl_at(args, 2), bl_cos(bl_at(bl_at(args, 0), 0))));
}

static bl_value operand(bl_value args, size_t index) {
    return index < item_count(args) ? items_of(args)[index] : BL_NONE;
}

/* clang-format off */
#define FUNCTION(prefix, body) \
    static bl_value BL_JOIN_(prefix, __LINE__)(bl_value args, void *unused) { \
        bl_value x = operand(args, 0), y = operand(args, 1), z = operand(args, 2); \
        bl_value u = operand(args, 3), v = operand(args, 4); \
        (void)unused, (void)x, (void)y, (void)z, (void)u, (void)v; \
        return body; \
    }
#define GROUP(...)
#define ABSENT(...)
#define OP(name, operands, body) FUNCTION(run_, body)
#define OP_WITH(name, operands, body, ...) FUNCTION(run_, body)
#define COLLECTIVE(name, operands, body, whole) FUNCTION(run_, body) FUNCTION(on_batch_, whole)
#include "coverage/trackers/derivatives/hlo_ops.inc"
#undef GROUP
#undef ABSENT
#undef OP
#undef OP_WITH
#undef COLLECTIVE

#define ENTRY(op, given, text) \
    .name = (op), .operands = (given), .expression = (text), .run = BL_JOIN_(run_, __LINE__)
#define GROUP(outer, inner) {.dialect = (outer), .group = (inner)},
#define ABSENT(op, reason) {.name = (op), .no_derivative = (reason)},
#define OP(op, given, body) {ENTRY(op, given, #body)},
#define OP_WITH(op, given, body, ...) {ENTRY(op, given, #body), __VA_ARGS__},
#define COLLECTIVE(op, given, body, whole) \
    {ENTRY(op, given, #body), .on_batch = BL_JOIN_(on_batch_, __LINE__)},
/* clang-format on */

const hlo_op hlo_ops[] = {
#include "coverage/trackers/derivatives/hlo_ops.inc"
};
const size_t hlo_op_count = COUNT_OF(hlo_ops);

const hlo_op *hlo_op_named(const char *dialect, const char *name) {
    const hlo_op *heading = hlo_ops;
    for (const hlo_op *op = hlo_ops; op < hlo_ops + hlo_op_count; op++) {
        if (!op->name)
            heading = op;
        else if (strcmp(op->name, name) == 0 && strcmp(heading->dialect, dialect) == 0)
            return op;
    }
    return NULL;
}
