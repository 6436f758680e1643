/* Measures the memory that the tensors made by this thread's ops take at a time, on any device.
 * What a kernel uses only while it runs is not counted. */
#ifndef DISPATCH_METER_H
#define DISPATCH_METER_H

#include "ops/catalog.h"

typedef struct meter {
    struct meter *outer;
    struct metered *tensors;
    size_t count;
    int64_t bytes, peak; /* `bytes` may include tensors that have been freed since */
} meter;

void meter_begin(meter *self);

/* Gives the peak. Meters end in the opposite order to that in which they began. */
int64_t meter_end(meter *self);

/* Is shown what each of libtorch's kernels gave, and gives it back. */
bl_value meter_note(const op_record *op, const bl_value *args, bl_value results);

#endif
