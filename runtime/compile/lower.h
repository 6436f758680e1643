/* Lowering: how a graph's nodes become steps. A node without a rule, or whose rule declines,
 * becomes a call to libtorch. */
#ifndef COMPILE_LOWER_H
#define COMPILE_LOWER_H

#include "compile/steps.h"
#include "ops/registry.h"

/* One node on its way to steps. */
typedef struct lowering {
    plan *plan;
    const graph *g;
    const graph_node *node;
    const struct lowering_rule *rule;
    strided *tensors; /* where each value is, by id */
} lowering;

static inline bool is_bfloat16(bl_value ref) {
    return is_tensor(ref) && dtype_code(ref) == dtype_code(BL_BFLOAT16);
}

/* widen.c: has the kernels compute ops on bfloat16. Returns none, or an error, after which the
 * graph can only be freed. */
bl_value widen_bfloat16(graph *g);

typedef struct lowering_rule {
    /* Optional. Gives false to decline. It may have added steps by then, which nothing will read.
     */
    bool (*run)(lowering *l);
    /* A kind's settings: a formula or a parameter's name, and a view of `x` with these arguments.
     */
    const char *text;
    strided (*view)(plan *p, strided x, const bl_value *args);
    /* It adds no step, so it also takes tensors that have no elements or very many dims. */
    bool any_size;
    bool moves; /* it only copies or converts elements */
    /* For an op that gives `self` with a part replaced (writes.c): the op that does so in place, to
     * `view` of it if that is set, and one that fails if that would, and only reads. */
    const char *in_place, *check;
    const struct lane_rule
        *in_lanes; /* NULL, or a rule that computes `text` there: see lanes/region.h */
} lowering_rule;

typedef struct lowering_entry {
    const char *op;
    lowering_rule rule;
} lowering_entry;

#define LOWERING_RULES(table) REGISTER_RULES(RULES_LOWERING, table)

/* Where a ref is, or the node's argument at a position. arg(l->node, name) reads any by name. */
strided tensor_for(const lowering *l, bl_value ref);
strided tensor_argument(const lowering *l, int index);

/* Whether each tensor argument is float32. */
bool takes_floats(const lowering *l);

/* The ref of a result, and setting it to a tensor with as many elements. Gives true. */
bl_value result_ref(const lowering *l, size_t index);
bool set_result(lowering *l, size_t index, strided tensor);

/* NULL if the op has none. */
const lowering_rule *lowering_rule_of(const op_record *op);

/* A call of `node` with room for its tensors; NULL on failure. add_call takes it over. */
struct call_site *call_site_new(plan *p, const graph_node *node);
void add_call(plan *p, struct call_site *call);

/* Adds the graph's writes to the caller's tensors. No step may follow. */
void lower_writes(lowering *l);

/* A tensor that the plan holds on to. */
strided held_tensor(plan *p, bl_value tensor);

/* Views. They add no step, except for a reshaping that strides cannot express. */
int64_t count_of(const strided *x);
strided strided_shape(bl_value ref);
strided view_shaped(plan *p, strided x, int rank, const int64_t *sizes);
strided view_expanded(strided x, const strided *shape);
strided view_permuted(strided x, const int64_t *order);
strided view_sliced(strided x, int dim, int64_t start, int64_t count, int64_t pace);
strided view_unsqueezed(strided x, int dim);
strided view_squeezed(strided x, int dim);
strided view_transposed(strided x, int a, int b);

/* Computations in float32. */

static inline strided number(double value) {
    return (strided){NUMBER, .number = (float)value};
}

/* Arithmetic on the tensors and numbers a, b, c, ..., broadcast together, such as "exp(a - b)".
 * It has + - * /, comparisons, abs, sqrt, exp, log, tanh, erf, max, min and where. */
strided add_formula(plan *p, bl_value dtype, const char *text, int count, const strided *terms);
#define FORMULA(p, text, ...)                                                                      \
    add_formula(p, BL_FLOAT32, text, (int)COUNT_OF(((const strided[]){__VA_ARGS__})),              \
                (const strided[]){__VA_ARGS__})

/* Sets all of `x` to a number. */
void add_fill(plan *p, const strided *x, double value);

/* Combines `x` over the dims whose bits are set, which keep a size of 1. */
strided add_reduction(plan *p, opcode combine, strided x, unsigned over);

/* Whether that is about as exact as libtorch's sum. */
bool sums_accurately(const plan *p, const strided *x, unsigned over);

/* The sum of a * b, which have one rank and are broadcast together, likewise. */
strided add_product(plan *p, strided a, strided b, unsigned over);

/* [..., M, K] x [..., K, N] -> [..., M, N] */
strided add_matrix_product(plan *p, strided a, strided b);

#endif
