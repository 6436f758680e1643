/* Entries that replace libtorch's derivative of an op, where that is missing or wrong.
 *
 * An entry is asked only about calls with an argument that its level tracks, and says in which
 * modes it applies, so that a first derivative keeps libtorch's fused kernels. It also serves the
 * op's in-place form, and a _foreach op is differentiated item by item. The kinds are in
 * rules/derivatives/kinds.h.
 */
#ifndef AUTODIFF_DERIVATIVE_RULE_H
#define AUTODIFF_DERIVATIVE_RULE_H

#include "autodiff/derivative.h"
#include "ops/registry.h"
#include "value/tensor.h"

typedef struct derivative_rule {
    bool (*applies)(const op_call *c);
    bl_value (*run)(op_call *c);     /* the kind: gives the op's results, at the call's level */
    bl_value (*formula)(op_call *c); /* a kind's setting */
    const char *refusal;             /* why the op has no derivative, if it has none */
} derivative_rule;

typedef struct derivative_entry {
    const char *op;
    derivative_rule rule;
} derivative_entry;

#define DERIVATIVE_RULES(table) REGISTER_RULES(RULES_DERIVATIVE, table)

/* What every op_call that an entry gets is the first member of. */
typedef struct derivative_call {
    op_call call;
    derivative_level *level;
    const derivative_rule *rule;
    uint64_t tracked; /* a bit for each argument that is, or holds, a tracked tensor */
    bl_value plain;   /* for the kind's use */
} derivative_call;

/* The entry that serves an op, or NULL. */
const derivative_rule *derivative_rule_of(const op_record *op);

/* Runs an op by its entry. Gives DECLINE if it has none that applies to this call. */
bl_value derivative_by_rule(derivative_level *self, const op_record *op, const bl_value *args);

#endif
