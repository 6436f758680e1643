/* The registry: rule tables keyed on op name. The runtime knows rules through it alone. */
#ifndef OPS_REGISTRY_H
#define OPS_REGISTRY_H

#include "ops/catalog.h"

/* A rule's answer for a call that it does not cover: the dispatcher goes on to its next step. */
#define DECLINE BL_CONSTANT_(40)

/* An array of entries, each of which starts with the name of its op overload. */
typedef struct rule_family {
    rule_table table;
    const char *file;
    const void *entries;
    size_t count, entry_size;
    struct rule_family *next;
} rule_family;

/* Ends a family's file: enters the array `entries` in `table` when the library is loaded. */
#define REGISTER_RULES(table, entries)                                                             \
    static rule_family entries##_family = {                                                        \
        table, __FILE__, entries, COUNT_OF(entries), sizeof((entries)[0]), NULL};                  \
    __attribute__((constructor)) static void add_##entries(void) {                                 \
        registry_add_family(&entries##_family);                                                    \
    }                                                                                              \
    static rule_family entries##_family

void registry_add_family(rule_family *family);
const rule_family *registry_families(void);

/* Points each op at its entries. One whose op this libtorch lacks is skipped. */
void registry_link(void);

/* Gives a new record the facts that follow from its parameters' names. */
void registry_link_parameters(op_record *op);

/* Sets an op's entry, which must never be freed, and returns the one it had. */
const void *registry_set(rule_table table, const op_record *op, const void *entry);

static inline const void *registry_find(rule_table table, const op_record *op) {
    return atomic_load_explicit(&op->rules[table], memory_order_acquire);
}

#endif
