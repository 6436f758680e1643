/* Users' batching rules for libtorch ops, as entries of the registry. */
#include "value/lock.h"
#include "vmap/batch_level.h"

#include <batchlift/custom.h>

/* An op has at most one of these, for good: another thread may be in the middle of using it. */
typedef struct user_entry {
    batching_entry entry;
    const op_record *op;
    const void *previous;
    bl_value function;
    struct user_entry *next;
} user_entry;

static user_entry *entries;

static user_entry *entry_of(const op_record *op) {
    user_entry *found = entries;
    while (found && found->op != op)
        found = found->next;
    return found;
}

static bl_value run_user_rule(batch_call *c) {
    lock(LOCK_USER_RULES);
    bl_value function = value_hold(entry_of(c->op)->function);
    unlock(LOCK_USER_RULES);
    if (is_none(function))
        return DECLINE;
    size_t count = (size_t)c->op->param_count;
    return admit(BL_CALL(function, bl_tuple(count, c->args),
                         batch_in_dims(c->level, bl_tuple(count, c->given)), (int)c->randomness));
}

static user_entry *entry_new(const op_record *op) {
    user_entry *fresh = memory_new(1, sizeof *fresh);
    if (fresh) {
        *fresh = (user_entry){{op->name, CUSTOM(run_user_rule)},
                              op,
                              registry_find(RULES_BATCHING, op),
                              BL_NONE,
                              entries};
        entries = fresh;
    }
    return fresh;
}

bl_value bl_register_batching_rule(const char *name, bl_value rule) {
    TRY(bl_op(name));
    const op_record *op = op_named(name);
    if (!op)
        return fail("%s has no default overload; name one, such as %s", name,
                    op_overloads(name)->name);
    if (!is_none(rule) && bl_kind_of(rule) != BL_KIND_FUNCTION)
        return fail_kind(rule, "a batching rule", "a function or none");
    lock(LOCK_USER_RULES);
    user_entry *entry = entry_of(op) ? entry_of(op) : entry_new(op);
    bl_value replaced = entry ? entry->function : BL_NONE;
    if (entry) {
        entry->function = value_retain(rule);
        registry_set(RULES_BATCHING, op, is_none(rule) ? entry->previous : &entry->entry);
    }
    unlock(LOCK_USER_RULES);
    value_release(replaced);
    return entry ? BL_NONE : OUT_OF_MEMORY;
}
