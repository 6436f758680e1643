#include "ops/registry.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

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

static void link_facts(const fact_entry *entry) {
    const char *ending = strrchr(entry->op, '.');
    if (!ending || strcmp(ending, ".*") != 0) {
        if (op_named(entry->op))
            facts_add((op_record *)op_named(entry->op), &entry->facts);
        return;
    }
    char stem[128];
    snprintf(stem, sizeof stem, "%.*s", (int)(ending - entry->op), entry->op);
    for (const op_record *op = op_overloads(stem); op; op = op->next_overload)
        facts_add((op_record *)op, &entry->facts);
    for (size_t i = 0, count = strchr(stem, '*') ? catalog_size() : 0; i < count; i++)
        if (fnmatch(stem, catalog_at(i)->stem, 0) == 0)
            facts_add((op_record *)catalog_at(i), &entry->facts);
}

void registry_link(void) {
    for (const rule_family *family = families; family; family = family->next) {
        for (size_t i = 0; i < family->count; i++) {
            const void *entry = (const char *)family->entries + i * family->entry_size;
            const char *name = *(const char *const *)entry;
            const op_record *op = family->table < RULE_TABLES ? op_named(name) : NULL;
            if (op)
                registry_set(family->table, op, entry);
            else if (family->table == OP_FACTS)
                link_facts(entry);
        }
    }
}

void registry_link_parameters(op_record *op) {
    for (const rule_family *family = families; family; family = family->next)
        for (size_t i = 0; family->table == PARAMETER_FACTS && i < family->count; i++)
            facts_add_parameter(op, (const parameter_entry *)family->entries + i);
}
