#include "autodiff/derivative_rule.h"

#include <batchlift/ops.h>

static bool at_any_order(const op_call *c) {
    (void)c;
    return true;
}

static bl_value item_by_item(op_call *c) {
    return call_libtorch(c->op, c->args, SHIM_ENTER_EXPLICIT_COMPOSITE);
}

/* The formulas of the _foreach ops are copies of their items', with gaps and faults of their own.
 */
static const derivative_rule foreach_rule = {.applies = at_any_order, .run = item_by_item};

static const derivative_rule *own_rule(const op_record *op) {
    const derivative_entry *entry = registry_find(RULES_DERIVATIVE, op);
    if (entry) {
        return &entry->rule;
    }
    return op->is_foreach && op->traits & SHIM_EXPLICIT_COMPOSITE ? &foreach_rule : NULL;
}

const derivative_rule *derivative_rule_of(const op_record *op) {
    const derivative_rule *rule = own_rule(op);
    bool follows_base = op->form == FORM_IN_PLACE && op->base->param_count == op->param_count;
    return rule || !follows_base ? rule : own_rule(op->base);
}

static bool holds_tracked(derivative_level *self, bl_value value) {
    for (size_t i = 0; i < item_count(value); i++) {
        if (holds_tracked(self, items_of(value)[i])) {
            return true;
        }
    }
    return is_tensor(value) && derivative_tracks(self, value);
}

bl_value derivative_by_rule(derivative_level *self, const op_record *op, const bl_value *args) {
    const derivative_rule *rule = derivative_rule_of(op);
    if (!rule) {
        return DECLINE;
    }
    bool by_base = !own_rule(op);
    derivative_call d = {.level = self, .rule = rule};
    op_call_init(&d.call, by_base ? op->base : op, args);
    for (int i = 0; i < op->param_count; i++) {
        d.tracked |= (uint64_t)holds_tracked(self, args[i]) << i;
    }
    if (!d.tracked || !rule->applies(&d.call)) {
        return DECLINE;
    }
    if (!by_base) {
        return rule->run(&d.call);
    }
    /* The derivative may need the values that are about to be overwritten. */
    d.call.args[0] = bl_clone(args[0]);
    return bl_copy_(args[0], rule->run(&d.call));
}
