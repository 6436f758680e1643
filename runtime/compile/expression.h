/* Reads the formulas that rules are written in, such as "exp(a - b)". They are the project's own,
 * and the tests run each of them. */
#ifndef COMPILE_EXPRESSION_H
#define COMPILE_EXPRESSION_H

#include <stdbool.h>

/* The first member of whatever makes a program of them. Each function gives an instruction's
 * number. */
typedef struct expression_builder {
    int (*constant)(struct expression_builder *self, double value);
    int (*term)(struct expression_builder *self, int index); /* 0 for a, 1 for b, and so on */
    int (*apply)(struct expression_builder *self, int op, int a, int b, int c);
} expression_builder;

/* A formula has numbers, terms, + - * /, < <= == !=, and the functions in expression.c. */
int build_expression(expression_builder *builder, const char *text);

bool expression_has_term(const char *text, int index);

#endif
