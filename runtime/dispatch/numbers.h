/* Ops on C numbers alone, such as bl_sqrt(2.0).
 *
 * libtorch gives such a result in float32, and a program may rely on that dtype. But beside a
 * float64 tensor it should be as exact as the C number 2.0 is. So its handle also keeps the result
 * in double precision, which takes its place there.
 */
#ifndef DISPATCH_NUMBERS_H
#define DISPATCH_NUMBERS_H

#include "ops/catalog.h"

/* Dispatches a call from C in that way. It may change `bound`. */
bl_value dispatch_with_numbers(const op_record *op, bl_value *bound);

#endif
