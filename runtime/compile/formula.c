/* Turns formulas, reductions and products into steps. */
#include "compile/expression.h"
#include "compile/lower.h"

typedef struct map_builder {
    expression_builder base;
    step *step;
    const strided *terms;
    int loaded[STEP_OPERANDS]; /* each term's operand, or 0 */
} map_builder;

static int constant(expression_builder *base, double value) {
    return add_instruction(((map_builder *)base)->step,
                           (instruction){OP_CONSTANT, .constant = (float)value});
}

static int apply(expression_builder *base, int op, int a, int b, int c) {
    return add_instruction(((map_builder *)base)->step,
                           (instruction){(uint8_t)op, {(uint8_t)a, (uint8_t)b, (uint8_t)c}});
}

static int term(expression_builder *base, int index) {
    map_builder *self = (map_builder *)base;
    if (self->terms[index].buffer == NUMBER)
        return constant(base, self->terms[index].number);
    if (!self->loaded[index])
        self->loaded[index] = add_operand(self->step, &self->terms[index]);
    return apply(base, OP_LOAD, self->loaded[index], 0, 0);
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
    map_builder builder = {{constant, term, apply}, &s, terms};
    finish_program(&s, build_expression(&builder.base, text));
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
    int dtype = p->failed ? dtype_code(BL_FLOAT32) : p->buffers[shape.buffer].dtype;
    step s = step_over(kind, &shape);
    for (int d = 0; d < shape.rank; d++)
        shape.sizes[d] = over >> d & 1 ? 1 : shape.sizes[d];
    *result = add_tensor(p, kind == STEP_PRODUCT ? dtype : dtype_code(BL_FLOAT32), shape.rank,
                         shape.sizes);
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
