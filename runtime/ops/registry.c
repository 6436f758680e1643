#include "ops/registry.h"

static rule_family *families;

void registry_add_family(rule_family *family) {
    family->next = families;
    families = family;
}

const rule_family *registry_families(void) {
    return families;
}

const void *registry_set(rule_table table, const op_record *op, const void *entry) {
    return atomic_exchange(&((op_record *)op)->rules[table], entry);
}

void registry_link(void) {
    for (const rule_family *family = families; family; family = family->next) {
        for (size_t i = 0; i < family->count; i++) {
            const void *entry = (const char *)family->entries + i * family->entry_size;
            const op_record *op = op_named(*(const char *const *)entry);
            if (op)
                registry_set(family->table, op, entry);
        }
    }
}
