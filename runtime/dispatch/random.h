/* Taking a random generator back, so that an op draws the same numbers again. */
#ifndef DISPATCH_RANDOM_H
#define DISPATCH_RANDOM_H

#include "ops/catalog.h"

/* Where the generator that this call would draw from stands now. */
bl_value random_mark(const op_record *op, const bl_value *args);

/* Appends such a mark to the retained tuple `*marks`. Returns none or an error. */
bl_value random_add_mark(bl_value *marks, const op_record *op, const bl_value *args);

/* The same, unless `*marks`, which may be none, has one for that generator already. */
bl_value random_mark_first(bl_value *marks, const op_record *op, const bl_value *args);

/* Marks for where the generators of `marks` stand now. */
bl_value random_marks_now(bl_value marks);

/* These return none or an error. Of a tuple's marks for one generator, the first counts. */
bl_value random_rewind(bl_value mark);
bl_value random_rewind_all(bl_value marks);

#endif
