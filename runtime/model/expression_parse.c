/* Parses the part of Python that sizes and guards are written in, by precedence climbing. */
#include "model/expression.h"
#include "model/operators.h"

#include <ctype.h>
#include <jansson.h>
#include <string.h>

enum { MOST_ARGUMENTS = 64, LONGEST_EXPRESSION = 100000 };

/* From the loosest to the tightest. */
enum {
    CHOICE,
    EITHER,
    BOTH,
    NEGATION,
    COMPARISON,
    BIT_OR,
    BIT_AND,
    SHIFT,
    SUM,
    PRODUCT,
    SIGN,
    POWER
};

/* A sign comes before those that it starts with. */
static const struct infix {
    const char *sign, *function;
    int precedence;
} infixes[] = {
    {"or ", NULL, EITHER},    {"and ", NULL, BOTH},        {"**", "pow", POWER},
    {"<<", "lshift", SHIFT},  {">>", "rshift", SHIFT},     {"==", "eq", COMPARISON},
    {"!=", "ne", COMPARISON}, {"<=", "le", COMPARISON},    {">=", "ge", COMPARISON},
    {"<", "lt", COMPARISON},  {">", "gt", COMPARISON},     {"|", "or_", BIT_OR},
    {"&", "and_", BIT_AND},   {"+", "add", SUM},           {"-", "sub", SUM},
    {"*", "mul", PRODUCT},    {"//", "floordiv", PRODUCT}, {"/", "truediv", PRODUCT},
    {"%", "mod", PRODUCT},
};

typedef struct parser {
    const char *at;
    const expression_names *names;
    int depth;
} parser;

static bl_value parse_from(parser *p, int precedence);

static bool sees(parser *p, const char *word) {
    p->at += strspn(p->at, " \n");
    return strncmp(p->at, word, strlen(word)) == 0;
}

static bool accept(parser *p, const char *word) {
    bool found = sees(p, word);
    p->at += found ? strlen(word) : 0;
    return found;
}

static bl_value fail_here(const parser *p) {
    return fail("cannot read \"%.20s\"", p->at);
}

static bl_value closed_by(parser *p, const char *bracket, bl_value inside) {
    TRY(inside);
    return accept(p, bracket) ? inside : fail_here(p);
}

static bl_value take_text(parser *p, size_t length) {
    p->at += length;
    return format_string("%.*s", (int)length, p->at - length);
}

static bl_value take_name(parser *p, bool with_dots) {
    size_t length = 0;
    while (isalnum((unsigned char)p->at[length]) || p->at[length] == '_' ||
           (with_dots && p->at[length] == '.'))
        length++;
    return length ? take_text(p, length) : fail_here(p);
}

static bl_value take_quoted(parser *p) {
    return closed_by(p, "'", take_text(p, strcspn(p->at, "'")));
}

/* Python writes numbers as JSON does, and jansson reads them in any locale. */
static bl_value take_number(parser *p) {
    size_t length = strspn(p->at, "0123456789.");
    if (p->at[length] == 'e')
        length += 1 + (p->at[length + 1] == '-' || p->at[length + 1] == '+');
    length += strspn(p->at + length, "0123456789");
    json_t *json = json_loadb(p->at, length, JSON_DECODE_ANY, NULL);
    bl_value number = json_is_integer(json) ? bl_int(json_integer_value(json))
                      : json                ? bl_float(json_real_value(json))
                                            : fail_here(p);
    json_decref(json);
    p->at += length;
    return number;
}

/* What follows the L in L['x'][0].size()[1]. */
static bl_value parse_input(parser *p) {
    bl_value path = BL_NONE;
    while (!sees(p, ".size()") && !sees(p, ".stride()") && (sees(p, "[") || sees(p, "."))) {
        bl_value key = accept(p, "['")  ? closed_by(p, "]", take_quoted(p))
                       : accept(p, "[") ? closed_by(p, "]", take_name(p, false))
                                        : (p->at++, take_name(p, false));
        TRY(key);
        TRY(path = is_none(path)
                       ? key
                       : format_string("%.1000s_%s", bl_as_string(path), bl_as_string(key)));
    }
    bl_value position = p->names->input(p->names->context, is_none(path) ? "" : bl_as_string(path));
    const char *function = accept(p, ".size()[")     ? INPUT_SIZE
                           : accept(p, ".stride()[") ? INPUT_STRIDE
                                                     : NULL;
    if (!function)
        return BL_TUPLE(INPUT, position);
    bl_value dim = closed_by(p, "]", take_number(p));
    return bl_kind_of(dim) == BL_KIND_INT ? BL_TUPLE(function, position, dim) : fail_here(p);
}

/* What follows "Symbol('". The keywords after the name only repeat the ranges. */
static bl_value parse_symbol(parser *p) {
    bl_value name = take_quoted(p);
    TRY(name);
    p->at += strcspn(p->at, ")");
    return closed_by(p, ")",
                     BL_TUPLE(SYMBOL, p->names->symbol(p->names->context, bl_as_string(name))));
}

static bl_value parse_call(parser *p) {
    bl_value items[1 + MOST_ARGUMENTS];
    size_t count = 1;
    TRY(items[0] = take_name(p, true));
    if (!find_operator(bl_as_string(items[0])) || !accept(p, "("))
        return fail("there is no function %.60s", bl_as_string(items[0]));
    do
        TRY(items[count++] = parse_from(p, CHOICE));
    while (count < COUNT_OF(items) && accept(p, ","));
    return closed_by(p, ")", bl_tuple(count, items));
}

static bl_value parse_operand(parser *p) {
    if (accept(p, "not "))
        return BL_TUPLE("not_", parse_from(p, NEGATION));
    if (accept(p, "-"))
        return BL_TUPLE("neg", parse_from(p, SIGN));
    if (accept(p, "("))
        return closed_by(p, ")", parse_from(p, CHOICE));
    if (sees(p, "True") || sees(p, "False"))
        return bl_bool(accept(p, "True") || !accept(p, "False"));
    if (accept(p, "Symbol('"))
        return parse_symbol(p);
    if (sees(p, "L[") && accept(p, "L"))
        return parse_input(p);
    return isdigit((unsigned char)*p->at) ? take_number(p) : parse_call(p);
}

static const struct infix *next_infix(parser *p, int precedence) {
    for (const struct infix *op = infixes; op < infixes + COUNT_OF(infixes); op++)
        if (sees(p, op->sign))
            return op->precedence >= precedence && accept(p, op->sign) ? op : NULL;
    return NULL;
}

static bl_value parse_chain(parser *p, int precedence) {
    bl_value left = parse_operand(p);
    int previous = -1;
    for (const struct infix *op; !bl_failed(left) && (op = next_infix(p, precedence));) {
        if (op->precedence == COMPARISON && previous == COMPARISON)
            return fail("comparisons are chained");
        previous = op->precedence;
        bl_value right = parse_from(p, op->precedence == POWER ? SIGN : op->precedence + 1);
        left = op->function             ? BL_TUPLE(op->function, left, right)
               : op->precedence == BOTH ? BL_TUPLE("sym_ite", left, right, bl_bool(false))
                                        : BL_TUPLE("sym_ite", left, bl_bool(true), right);
    }
    if (bl_failed(left) || precedence > CHOICE || !accept(p, "if "))
        return left;
    bl_value condition = closed_by(p, "else ", parse_from(p, EITHER));
    TRY(condition);
    return BL_TUPLE("sym_ite", condition, left, parse_from(p, CHOICE));
}

static bl_value parse_from(parser *p, int precedence) {
    if (p->depth == BL_MAX_TREE_DEPTH)
        return fail("it nests more than %d deep", BL_MAX_TREE_DEPTH);
    p->depth++;
    bl_value parsed = parse_chain(p, precedence);
    p->depth--;
    return parsed;
}

bl_value expression_parse(const char *source, const expression_names *names) {
    if (strlen(source) > LONGEST_EXPRESSION)
        return fail("it has more than %d characters", LONGEST_EXPRESSION);
    parser p = {source, names};
    bl_value parsed = parse_from(&p, CHOICE);
    return bl_failed(parsed) || (sees(&p, "") && !*p.at) ? parsed : fail_here(&p);
}
