/* The precision of the numbers that a loop's carry starts with. */
#ifndef CONTROL_PRECISION_H
#define CONTROL_PRECISION_H

#include "value/value.h"

/* If `*init` or `xs` has a tensor of double precision, makes each real or complex number in `*init`
 * one too, and `*body` a function that keeps it so. `gives_pair` is for a scan's body. A failure is
 * left in `*init`. */
void keep_double_precision(bl_value *body, bl_value *init, bl_value xs, bool gives_pair);

#endif
