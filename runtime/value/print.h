/* What printing needs to know from the layers above. Start-up sets it, before any wrapper exists.
 */
#ifndef VALUE_PRINT_H
#define VALUE_PRINT_H

#include "value/value.h"

typedef struct print_hooks {
    const char *(*op_name)(bl_value f); /* NULL for any other value */
    bl_value (*unwrap)(bl_value tensor);
    bl_value (*run_unseen)(bl_value (*work)(void *context), void *context);
} print_hooks;

void print_set_hooks(const print_hooks *given);

#endif
