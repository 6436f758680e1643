/* Makes two things of each line of hlo_ops.inc: a function, and an entry with its source text. So
 * the tracker shows the very expression that it has run. */
#include "coverage/trackers/derivatives/hlo_ops.h"

#include "coverage/command/device.h"
#include "coverage/trackers/derivatives/compositions.h"

#include "value/tensor.h"

#include <batchlift/batchlift.h>
#include <string.h>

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
    return BL_TUPLE(maximum(bl_at(args, 0), bl_at(args, 1)), BL_NONE);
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
#define COLLECTIVE(name, operands, body, whole, ...) FUNCTION(run_, body) FUNCTION(on_batch_, whole)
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
#define COLLECTIVE(op, given, body, whole, ...) \
    {ENTRY(op, given, #body), .on_batch = BL_JOIN_(on_batch_, __LINE__), __VA_ARGS__},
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
