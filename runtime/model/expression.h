/* Expressions in a model's sizes. An archive has them as text, in two dialects of Python:
 *
 *     Add(Mul(Integer(2), Symbol('s0', positive=True)), Integer(1))      an input's size
 *     L['x'].size()[0] % 2 == 0                                          a guard
 *
 * A parsed expression is a value: a number, or a tuple of a function's name and its arguments.
 */
#ifndef MODEL_EXPRESSION_H
#define MODEL_EXPRESSION_H

#include "value/text.h"

/* The names of functions that are no python_operator. The arguments are: the symbol's position; the
 * position of one of the caller's inputs, and for the last two a dim. */
#define SYMBOL "symbol"
#define INPUT "input"
#define INPUT_SIZE "size"
#define INPUT_STRIDE "stride"

/* Each gives a position, or an error. An input's path is its keys joined by underscores. */
typedef struct expression_names {
    bl_value (*symbol)(void *context, const char *name);
    bl_value (*input)(void *context, const char *path);
    void *context;
} expression_names;

/* Gives an error for text that is not understood. */
bl_value expression_parse(const char *source, const expression_names *names);

typedef struct bindings {
    bl_value *symbols;      /* none for one that is not known yet */
    const bl_value *inputs; /* the caller's */
} bindings;

/* Gives a number or an error, or none if it needs a symbol that is not known. */
bl_value expression_evaluate(bl_value expression, const bindings *known);

/* The position of the symbol that an expression is, or else -1. */
ptrdiff_t expression_symbol(bl_value expression);

/* The position of the first symbol in it that is not known, or else -1. */
ptrdiff_t expression_unknown(bl_value expression, const bindings *known);

/* Writes a size for people to read, with `symbol_name(context, position)` for each symbol. */
void expression_write(text *out, bl_value expression,
                      const char *(*symbol_name)(const void *context, size_t position),
                      const void *context);

#endif
