/* Binding: "bound" arguments are an array with one value for each of an op's parameters, in the
 * exact form that the schema asks for. */
#ifndef OPS_BIND_H
#define OPS_BIND_H

#include "ops/catalog.h"

/* Checks and converts `count` leading arguments and fills in the defaults. Returns none or an
 * error. With `lenient`, none is taken for any tensor, as libtorch's own formulas pass it. */
bl_value bind_arguments(const op_record *op, size_t count, const bl_value *args, bool lenient,
                        bl_value *bound);

/* The same for a function value, which may name several overloads, and a dict of keywords or none.
 * Sets `*chosen` once the overload is known. */
bl_value bind_call(bl_value f, size_t count, const bl_value *args, bl_value keywords,
                   const op_record **chosen, bl_value *bound);

#endif
