/* Turns formulas into maps. The texts are the project's own, and the tests run each of them. */
#include "compile/lower.h"

#include <ctype.h>
#include <string.h>

typedef struct parser {
    const char *at;
    step *step;
    const strided *terms;
    int loaded[STEP_OPERANDS]; /* each term's operand, or 0 */
} parser;

static bool accept(parser *p, const char *token) {
    while (*p->at == ' ')
        p->at++;
    bool found = strncmp(p->at, token, strlen(token)) == 0;
    p->at += found ? strlen(token) : 0;
    return found;
}

static int constant(parser *p, float value) {
    return add_instruction(p->step, (instruction){OP_CONSTANT, .constant = value});
}

static int apply(parser *p, opcode op, int a, int b, int c) {
    return add_instruction(p->step, (instruction){op, {(uint8_t)a, (uint8_t)b, (uint8_t)c}});
}

/* Not strtod, which follows the host's locale. */
static int parse_number(parser *p) {
    double digits = 0, scale = 1;
    for (bool fraction = false; isdigit((unsigned char)*p->at) || *p->at == '.'; p->at++) {
        scale *= fraction ? 10 : 1;
        fraction |= *p->at == '.';
        digits = *p->at == '.' ? digits : 10 * digits + (*p->at - '0');
    }
    return constant(p, (float)(digits / scale));
}

static int parse(parser *p, int binding);

static int parse_factor(parser *p) {
    static const struct {
        const char *opening;
        opcode op;
    } functions[] = {{"abs(", OP_ABS}, {"sqrt(", OP_SQRT}, {"exp(", OP_EXP},
                     {"log(", OP_LOG}, {"tanh(", OP_TANH}, {"erf(", OP_ERF},
                     {"max(", OP_MAX}, {"min(", OP_MIN},   {"where(", OP_WHERE}};
    if (accept(p, "-"))
        return apply(p, OP_NEGATE, parse_factor(p), 0, 0);
    if (accept(p, "(")) {
        int inner = parse(p, 0);
        accept(p, ")");
        return inner;
    }
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        if (!accept(p, functions[i].opening))
            continue;
        int args[3] = {0};
        for (int a = 0; a < arity_of(functions[i].op); a++) {
            args[a] = parse(p, 0);
            accept(p, a + 1 < arity_of(functions[i].op) ? "," : ")");
        }
        return apply(p, functions[i].op, args[0], args[1], args[2]);
    }
    if (isdigit((unsigned char)*p->at))
        return parse_number(p);
    int term = *p->at++ - 'a';
    if (p->terms[term].buffer == NUMBER)
        return constant(p, p->terms[term].number);
    if (!p->loaded[term])
        p->loaded[term] = add_operand(p->step, &p->terms[term]);
    return apply(p, OP_LOAD, p->loaded[term], 0, 0);
}

/* Reads on while the operators bind more tightly than `binding`. */
static int parse(parser *p, int binding) {
    static const struct {
        const char *sign;
        int binding;
        opcode op;
    } operators[] = {{"<=", 1, OP_AT_MOST}, {"<", 1, OP_LESS},  {"==", 1, OP_EQUAL},
                     {"!=", 1, OP_UNEQUAL}, {"+", 2, OP_ADD},   {"-", 2, OP_SUBTRACT},
                     {"*", 3, OP_MULTIPLY}, {"/", 3, OP_DIVIDE}};
    int left = parse_factor(p);
    for (size_t i = 0; i < COUNT_OF(operators);) {
        if (operators[i].binding > binding && accept(p, operators[i].sign)) {
            left = apply(p, operators[i].op, left, parse(p, operators[i].binding), 0);
            i = 0;
        } else {
            i++;
        }
    }
    return left;
}

static void broadcast_into(strided *shape, const strided *term) {
    while (shape->rank < term->rank)
        *shape = view_unsqueezed(*shape, 0);
    for (int d = 0; d < term->rank; d++)
        if (term->sizes[d] != 1)
            shape->sizes[shape->rank - term->rank + d] = term->sizes[d];
}

strided add_formula(plan *p, bl_value dtype, const char *text, int count, const strided *terms) {
    strided shape = {0};
    for (int i = 0; i < count; i++)
        broadcast_into(&shape, &terms[i]);
    strided result = add_tensor(p, dtype_code(dtype), shape.rank, shape.sizes);
    step s = step_over(STEP_MAP, &shape);
    add_operand(&s, &result);
    finish_program(&s, parse(&(parser){text, &s, terms}, 0));
    add_defining_step(p, &s);
    return result;
}

void add_fill(plan *p, const strided *x, double value) {
    step s = step_over(STEP_MAP, x);
    add_operand(&s, x);
    add_instruction(&s, (instruction){OP_CONSTANT, .constant = (float)value});
    add_step(p, &s);
}

/* A step over `shape` whose result lacks the dims in `over`. Sets `*result` to that. */
static step reducing_step(plan *p, step_kind kind, strided shape, unsigned over, strided *result) {
    step s = step_over(kind, &shape);
    for (int d = 0; d < shape.rank; d++)
        shape.sizes[d] = over >> d & 1 ? 1 : shape.sizes[d];
    *result = add_tensor(p, dtype_code(BL_FLOAT32), shape.rank, shape.sizes);
    add_operand(&s, result);
    return s;
}

strided add_reduction(plan *p, opcode combine, strided x, unsigned over) {
    strided result;
    step s = reducing_step(p, STEP_MAP, x, over, &result);
    s.combine = count_of(&result) < count_of(&x) ? combine : 0;
    add_instruction(&s, (instruction){OP_LOAD, {(uint8_t)add_operand(&s, &x)}});
    add_defining_step(p, &s);
    return result;
}

/* A sum that adds more numbers than this, one after another, is left to libtorch's cascade. */
enum { LONGEST_SUM = 8192 };

bool sums_accurately(const plan *p, const strided *x, unsigned over) {
    strided real = behind_copies(p, x);
    int64_t length = 1, together = 1; /* neighbours in memory are summed a tile at a time */
    for (int d = 0; d < x->rank; d++) {
        length *= over >> d & 1 ? x->sizes[d] : 1;
        if (over >> d & 1 && real.strides[d] == 1)
            together = x->sizes[d] < TILE ? x->sizes[d] : TILE;
    }
    return length / together <= LONGEST_SUM;
}

strided add_product(plan *p, strided a, strided b, unsigned over) {
    strided shape = a, result;
    broadcast_into(&shape, &b);
    /* Unless each operand's elements are used several times, a product is just a map. */
    int64_t rows = 1, columns = 1, depth = 1;
    for (int d = 0; d < shape.rank; d++) {
        if (over >> d & 1)
            depth *= shape.sizes[d];
        else if (b.sizes[d] == 1 || b.strides[d] == 0)
            rows *= shape.sizes[d];
        else if (a.sizes[d] == 1 || a.strides[d] == 0)
            columns *= shape.sizes[d];
    }
    if (rows == 1 || columns == 1 || depth == 1)
        return add_reduction(p, OP_ADD, FORMULA(p, "a * b", a, b), over);
    step s = reducing_step(p, STEP_PRODUCT, shape, over, &result);
    add_operand(&s, &a);
    add_operand(&s, &b);
    add_defining_step(p, &s);
    return result;
}

strided add_matrix_product(plan *p, strided a, strided b) {
    int inner = a.rank - 1; /* of [..., M, K, N] */
    return view_squeezed(
        add_product(p, view_unsqueezed(a, inner + 1), view_unsqueezed(b, inner - 1), 1U << inner),
        inner);
}
