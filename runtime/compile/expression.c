#include "compile/expression.h"

#include "compile/kernels/lanes.h"
#include "value/value.h"

#include <ctype.h>
#include <string.h>

typedef struct parser {
    const char *at;
    expression_builder *builder;
} parser;

static bool accept(parser *p, const char *token) {
    while (*p->at == ' ')
        p->at++;
    bool found = strncmp(p->at, token, strlen(token)) == 0;
    p->at += found ? strlen(token) : 0;
    return found;
}

/* Not strtod, which follows the host's locale. */
static int parse_number(parser *p) {
    double digits = 0, scale = 1;
    for (bool fraction = false; isdigit((unsigned char)*p->at) || *p->at == '.'; p->at++) {
        scale *= fraction ? 10 : 1;
        fraction |= *p->at == '.';
        digits = *p->at == '.' ? digits : 10 * digits + (*p->at - '0');
    }
    return p->builder->constant(p->builder, digits / scale);
}

static int parse(parser *p, int binding);

static int parse_factor(parser *p) {
    static const struct {
        const char *opening;
        int op;
    } functions[] = {{"abs(", OP_ABS},
                     {"sqrt(", OP_SQRT},
                     {"exp(", OP_EXP},
                     {"log(", OP_LOG},
                     {"tanh(", OP_TANH},
                     {"erf(", OP_ERF},
                     {"bfloat16(", OP_TO_BFLOAT16}, /* for maps only */
                     {"max(", OP_MAX},
                     {"min(", OP_MIN},
                     {"where(", OP_WHERE},
                     /* Only lanes have these. */
                     {"sin(", OP_SIN},
                     {"cos(", OP_COS},
                     {"expm1(", OP_EXPM1},
                     {"floor(", OP_FLOOR},
                     {"asin(", OP_ASIN},
                     {"acos(", OP_ACOS},
                     {"atan2(", OP_ATAN2},
                     {"pow(", OP_POW}};
    if (accept(p, "-"))
        return p->builder->apply(p->builder, OP_NEGATE, parse_factor(p), 0, 0);
    if (accept(p, "(")) {
        int inner = parse(p, 0);
        accept(p, ")");
        return inner;
    }
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        if (!accept(p, functions[i].opening))
            continue;
        int args[3] = {0};
        for (int a = 0; a < lane_arity(functions[i].op); a++) {
            args[a] = parse(p, 0);
            accept(p, a + 1 < lane_arity(functions[i].op) ? "," : ")");
        }
        return p->builder->apply(p->builder, functions[i].op, args[0], args[1], args[2]);
    }
    if (isdigit((unsigned char)*p->at))
        return parse_number(p);
    return p->builder->term(p->builder, *p->at++ - 'a');
}

/* Reads on while the operators bind more tightly than `binding`. */
static int parse(parser *p, int binding) {
    static const struct {
        const char *sign;
        int binding;
        int op;
    } operators[] = {{"<=", 1, OP_AT_MOST}, {"<", 1, OP_LESS},  {"==", 1, OP_EQUAL},
                     {"!=", 1, OP_UNEQUAL}, {"+", 2, OP_ADD},   {"-", 2, OP_SUBTRACT},
                     {"*", 3, OP_MULTIPLY}, {"/", 3, OP_DIVIDE}};
    int left = parse_factor(p);
    for (size_t i = 0; i < COUNT_OF(operators);) {
        if (operators[i].binding > binding && accept(p, operators[i].sign)) {
            left = p->builder->apply(p->builder, operators[i].op, left,
                                     parse(p, operators[i].binding), 0);
            i = 0;
        } else {
            i++;
        }
    }
    return left;
}

int build_expression(expression_builder *builder, const char *text) {
    return parse(&(parser){text, builder}, 0);
}

bool expression_has_term(const char *text, int index) {
    for (const char *at = text; (at = strchr(at, 'a' + index)); at++)
        if ((at == text || strchr(" (-", at[-1])) && strchr(" ),", at[1]))
            return true;
    return false;
}
