/* Python's arithmetic on numbers, with which an exported model computes sizes. */
#ifndef MODEL_OPERATORS_H
#define MODEL_OPERATORS_H

#include "value/value.h"

typedef struct python_operator python_operator;

/* By the name that Python, torch or SymPy has for it, with or without its module. NULL if there is
 * none. */
const python_operator *find_operator(const char *name);

/* Gives what Python gives for the tuple `args`, or an error, as for an integer past 64 bits. */
bl_value operator_apply(const python_operator *op, bl_value args);

#endif
