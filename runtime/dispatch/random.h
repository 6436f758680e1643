/* Taking a random generator back, so that an op draws the same numbers again. */
#ifndef DISPATCH_RANDOM_H
#define DISPATCH_RANDOM_H

#include "ops/catalog.h"

/* Where the generator that this call would draw from stands now. */
bl_value random_mark(const op_record *op, const bl_value *args);

/* Appends such a mark to the retained tuple `*marks`. Returns none or an error. */
bl_value random_add_mark(bl_value *marks, const op_record *op, const bl_value *args);

/* Returns none or an error. */
bl_value random_rewind(bl_value mark);

#endif
