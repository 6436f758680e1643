#include "ops/facts.h"

#include "ops/catalog.h"

uint64_t op_writes(const op_record *op, const bl_value *bound) {
    return op->written_params | (op->facts.hidden_writes ? op->facts.hidden_writes(op, bound) : 0);
}

bool op_draws(const op_record *op, const bl_value *bound) {
    if (!(op->traits & SHIM_RANDOM) || op_is(op, REPEATS_DRAWS))
        return false;
    for (uint64_t left = op->draw_switches; left; left &= left - 1) {
        bl_value setting = bound[__builtin_ctzll(left)];
        if (is_number(setting) && bl_as_float(setting) == 0)
            return false;
    }
    return true;
}

bool op_shape_varies(const op_record *op, const bl_value *bound) {
    return op->facts.shape_varies ? op->facts.shape_varies(op, bound)
                                  : (op->traits & SHIM_DYNAMIC_SHAPE) != 0;
}

void facts_add(op_record *op, const op_facts *more) {
    op_facts *own = &op->facts;
    own->flags |= more->flags;
    own->hidden_writes = more->hidden_writes ? more->hidden_writes : own->hidden_writes;
    own->shape_varies = more->shape_varies ? more->shape_varies : own->shape_varies;
    own->filler = more->filler ? more->filler : own->filler;
    own->canonical_view = more->canonical_view ? more->canonical_view : own->canonical_view;
    own->inverse_view = more->inverse_view ? more->inverse_view : own->inverse_view;
}

void facts_add_parameter(op_record *op, const parameter_entry *entry) {
    int index = op_param_index(op, entry->parameter);
    if (index < 0)
        return;
    op->facts.flags |= entry->flags;
    op->draw_switches |= (uint64_t)entry->switches_draws << index;
}
