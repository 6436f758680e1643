/* Every operand is made from a float64 source, and the results are flattened into one float64
 * vector. So an op on integers is differentiated like any other, and its zero is measured. */
#include "coverage/trackers/derivatives/check.h"

#include "coverage/command/device.h"
#include "coverage/trackers/compare.h"

#include "value/tensor.h"

#include <batchlift/batchlift.h>
#include <stdlib.h>
#include <string.h>

enum { SEED = 11, DRAW_SEED = 12 };

typedef struct trial {
    const hlo_op *op;
    size_t count;
    char kinds[HLO_MAX_OPERANDS];
    bl_value lists[HLO_MAX_OPERANDS]; /* the operands of kind '=', which ignore their sources */
    bl_value sources;                 /* a tuple of [EXAMPLES, ...] */
} trial;

static bl_value draw_source(char kind, dims sizes) {
    if (kind == 'c')
        dims_append(&sizes, 2);
    bl_value unit = bl_rand(dims_value(&sizes), BL_FLOAT64);
    if (sizes.count == 1) /* a part of the range for each example, so that their branches differ */
        unit = bl_div(bl_add(unit, bl_arange((int)EXAMPLES)), (int)EXAMPLES);
    static const char kinds[] = "pgfin";
    static const double ranges[][2] = {{0.5, 2}, {1.5, 3}, {-0.8, 0.8}, {-99, 99}, {0, 4}, {-2, 2}};
    const double *range = ranges[strcspn(kinds, (char[]){kind, '\0'})];
    return placed(bl_add(bl_mul(unit, range[1] - range[0]), range[0]));
}

static bl_value draw_sources(trial *t) {
    bl_value sources[HLO_MAX_OPERANDS];
    TRY(bl_seed(SEED));
    for (const char *at = t->op->operands; *at && t->count < HLO_MAX_OPERANDS; t->count++) {
        dims sizes = {1, {EXAMPLES}};
        t->kinds[t->count] = *at++;
        for (char *end; *at >= '0' && *at <= '9'; at = end + (*end == ','))
            dims_append(&sizes, strtol(at, &end, 10));
        at += *at == ' ';
        if (t->kinds[t->count] == '=') {
            t->lists[t->count] = bl_tensor(BL_INT64, BL_TUPLE(sizes.count - 1), sizes.at + 1);
            sizes.count = 1;
        }
        sources[t->count] = draw_source(t->kinds[t->count], sizes);
    }
    return t->sources = bl_tuple(t->count, sources);
}

static bl_value operand_from(char kind, bl_value source) {
    switch (kind) {
    case 'c':
        return bl_complex(bl_select(source, -1, 0), bl_select(source, -1, 1));
    case 'b':
        return bl_gt(source, 0);
    case 'i':
    case 'n':
        return cast(bl_floor(source), BL_INT64);
    case 's':
        return bl_add(bl_matmul(source, bl_mT(source)), placed(bl_eye(bl_size(source, -1))));
    default:
        return source;
    }
}

/* The results for one example's sources. */
static bl_value evaluate(bl_value sources, void *context) {
    const trial *t = context;
    bl_value operands[HLO_MAX_OPERANDS];
    for (size_t k = 0; k < t->count; k++)
        operands[k] =
            t->kinds[k] == '=' ? t->lists[k] : operand_from(t->kinds[k], bl_at(sources, k));
    TRY(bl_seed(DRAW_SEED));
    return bl_tree_leaves(bl_call(bl_fn(t->op->run, NULL), t->count, operands));
}

static bl_value row_of(bl_value tensor, void *example) {
    return bl_select(tensor, 0, *(int *)example);
}

/* What vmap should give: the loop's results, or for a collective its formula on the batch. */
static bl_value specified(trial *t, bl_value sources) {
    if (t->op->on_batch)
        return bl_tree_leaves(bl_apply(bl_fn(t->op->on_batch, NULL), sources));
    bl_value each[EXAMPLES];
    for (int e = 0; e < EXAMPLES; e++)
        each[e] = evaluate(tree_map(sources, row_of, &e), t);
    return bl_stack_trees(bl_tuple(EXAMPLES, each));
}

/* An op that would run in the loop is an error here. */
static bl_value vmapped(bl_callback f, trial *t, bl_value in_dims, bl_value args) {
    bl_scope scope = bl_enter();
    bl_value batched = bl_vmap(bl_fn(f, t), .in_dims = in_dims, .axis_name = HLO_AXIS,
                               .randomness = BL_RANDOMNESS_SAME, .fallback = BL_FALLBACK_ERROR);
    return bl_leave(scope, bl_apply(batched, args));
}

static void judge(verdict *v, const char *where, bl_value got, bl_value expected,
                  double tolerance) {
    bl_value difference = compare(got, expected, tolerance);
    outcome found = bl_failed(expected)     ? OUTCOME_BAD_SAMPLE
                    : bl_failed(got)        ? OUTCOME_ERROR
                    : bl_failed(difference) ? OUTCOME_WRONG
                                            : OUTCOME_PASSED;
    verdict_add(v, found, bl_failed(difference) ? where : "", bl_message(difference));
}

/* With the first `mapped` operands mapped, and the others shared. */
static void check_vmap(trial *t, size_t mapped, verdict *v) {
    bl_value in_dims[HLO_MAX_OPERANDS], given[HLO_MAX_OPERANDS], spread[HLO_MAX_OPERANDS];
    for (size_t k = 0; k < t->count; k++) {
        bl_value source = bl_at(t->sources, k);
        in_dims[k] = k < mapped ? bl_int(0) : BL_NONE;
        given[k] = k < mapped ? source : bl_select(source, 0, 0);
        spread[k] = bl_expand_as(given[k], source);
    }
    bl_value expected = specified(t, bl_tuple(t->count, spread));
    bl_value got = vmapped(evaluate, t, bl_tuple(t->count, in_dims), bl_tuple(t->count, given));
    for (size_t i = 0; i == 0 || i < item_count(expected); i++)
        judge(v, mapped < t->count ? "mapping x alone" : "mapping all", bl_at(got, i),
              bl_at(expected, i), DEFAULT_TOLERANCE);
}

/* Derivatives ---------------------------------------------------------------------------------- */

static bl_value flat_result(bl_value result, void *batch_dims) {
    result = is_complex(result) ? bl_stack(BL_TUPLE(bl_real(result), bl_imag(result)), -1) : result;
    return bl_flatten(bl_unsqueeze(cast(result, BL_FLOAT64), -1), *(int *)batch_dims);
}

static bl_value flattened(bl_value results, int batch_dims) {
    return bl_cat(tree_map(results, flat_result, &batch_dims), batch_dims);
}

static bl_value as_vector(bl_value args, void *t) {
    return flattened(evaluate(bl_at(args, 0), t), 0);
}

/* These take one example's (sources, tangents) and (sources, cotangent). */
static bl_value pushed(bl_value args, void *t) {
    return bl_at(BL_CALL(bl_jvp(bl_fn(as_vector, t)), BL_TUPLE(bl_at(args, 0)), bl_at(args, 1)), 1);
}

static bl_value pulled(bl_value args, void *t) {
    return BL_CALL(bl_at(BL_CALL(bl_vjp(bl_fn(as_vector, t)), bl_at(args, 0)), 1), bl_at(args, 1));
}

static bl_value moved(bl_value pair, void *step) {
    return bl_add(bl_at(pair, 0), bl_at(pair, 1), *(double *)step);
}

static bl_value central_difference(trial *t, bl_value tangents, double step) {
    bl_value sides[2];
    for (int i = 0; i < 2; i++) {
        double by = i ? -step : step;
        bl_value sources = bl_tree_map(bl_fn(moved, &by), BL_TUPLE(t->sources, tangents));
        sides[i] = flattened(specified(t, sources), 1);
    }
    return bl_div(bl_sub(sides[0], sides[1]), 2 * step);
}

static void check_operand(trial *t, size_t varied, hlo_verdicts *found) {
    bl_value along[HLO_MAX_OPERANDS];
    bl_seed(varied);
    for (size_t k = 0; k < t->count; k++)
        along[k] =
            k == varied ? bl_randn_like(bl_at(t->sources, k)) : bl_zeros_like(bl_at(t->sources, k));
    bl_value tangents = bl_tuple(t->count, along);
    bl_value expected = central_difference(t, tangents, t->op->rounds ? 1e-2 : 1e-6);
    bool varies = bl_failed(expected) || bl_as_int(bl_any(expected));
    found->varies |= varies;
    double tolerance = !varies ? 0 : t->op->rounds ? 1e-3 : 1e-6;
    const char *where = bl_as_string(format_string("by %c", "xyzuv"[varied]));
    judge(&found->of[HLO_FORWARD], where,
          vmapped(pushed, t, bl_int(0), BL_TUPLE(t->sources, tangents)), expected, tolerance);

    /* <gradient, tangent> = <cotangent, slope>: for each example, unless they are one system. */
    bl_value cotangent = bl_randn_like(expected);
    bl_value gradients = vmapped(pulled, t, bl_int(0), BL_TUPLE(t->sources, cotangent));
    bl_value got = flattened(BL_TUPLE(bl_mul(bl_at(gradients, varied), along[varied])), 1);
    bl_value summed = t->op->on_batch ? BL_TUPLE(0, 1) : BL_TUPLE(1);
    judge(&found->of[HLO_REVERSE], where, bl_sum(got, summed),
          bl_sum(bl_mul(cotangent, expected), summed), tolerance);
}

void check_hlo_op(const hlo_op *op, hlo_verdicts *found) {
    trial t = {.op = op};
    t.sources = draw_sources(&t);
    check_vmap(&t, t.count, &found->of[HLO_VMAP]);
    if (t.count > 1)
        check_vmap(&t, 1, &found->of[HLO_VMAP]);
    for (size_t k = 0; k < t.count && !op->no_derivative; k++)
        check_operand(&t, k, found);
}
