/* Compares an op's derivatives under vmap with finite differences, in double precision.
 *
 * A sample becomes a real function of one number: curve(t) moves the sample's sources by t along a
 * direction, runs the op, and reduces its results with fixed weights. A derivative that is wrong
 * anywhere then gives a wrong slope, in any mode and at any order. The direction leads to another
 * draw of the sample, so it keeps such structure as symmetry. */
#include "coverage/command/jobs.h"
#include "coverage/trackers/batching/curve.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <math.h>

#define STEP 1e-4

/* The first and second derivative at 0, with the error to allow for; NaN where there is a kink. */
typedef struct estimate {
    double slope[2], error[2];
} estimate;

/* The sum of w (y + w)^2, whose gradient depends on y, as a real loss's does. */
static bl_value reduced(bl_value y, size_t index) {
    size_t count = (size_t)bl_numel(y);
    double *weights = scratch(count + 1, sizeof *weights);
    if (!weights)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        weights[i] = 1 + 0.7 * sin((double)((i + 1) * (i + 3) + 5 * index));
    bl_value w = on_device_of(bl_tensor(BL_FLOAT64, bl_shape(y), weights), y), moved = bl_add(y, w);
    return bl_sum(bl_mul(bl_mul(moved, moved), w));
}

/* Takes (t, sources, directions). */
static bl_value curve_at(bl_value args, void *context) {
    bl_value results = curve_results(context, args, false), sum = BL_NONE;
    TRY(results);
    for (size_t i = 0; i < item_count(results); i++) {
        bl_value part = reduced(items_of(results)[i], i);
        sum = is_none(sum) ? part : bl_add(sum, part);
    }
    return sum;
}

/* One example's tuple out of `all`; or with `example` -1, the tuple for vmap. */
static bl_value chosen(const curve *c, const bl_value *all, int example) {
    bl_value items[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < c->count; k++) {
        bl_value examples[EXAMPLES];
        for (int e = 0; e < EXAMPLES; e++)
            examples[e] = bl_at(all[e], k);
        if (!(c->mapped >> k & 1))
            items[k] = examples[0];
        else
            items[k] = example < 0 ? bl_stack(bl_tuple(EXAMPLES, examples)) : examples[example];
    }
    return bl_tuple(c->count, items);
}

static bl_value arguments_at(const curve *c, double t, int example) {
    return BL_TUPLE(bl_scalar_tensor(t, BL_FLOAT64), chosen(c, c->sources, example),
                    chosen(c, c->directions, example));
}

/* NaN if it fails. */
static double evaluate(const curve *c, bl_value f, double t, int example) {
    bl_scope scope = bl_enter();
    bl_value y = bl_apply(f, arguments_at(c, t, example));
    double number = bl_failed(y) ? NAN : bl_as_float(y);
    bl_leave(scope, BL_NONE);
    return number;
}

/* Central differences at two steps: they extrapolate to a better one, and disagree at a kink. */
static estimate finite_differences(const curve *c, bl_value f, int example) {
    double y[5];
    for (int i = 0; i < 5; i++)
        y[i] = evaluate(c, f, (i - 2) * STEP, example);
    double near[2] = {(y[3] - y[1]) / (2 * STEP), (y[3] - 2 * y[2] + y[1]) / (STEP * STEP)};
    double far[2] = {(y[4] - y[0]) / (4 * STEP), (y[4] - 2 * y[2] + y[0]) / (4 * STEP * STEP)};
    double rounding[2] = {1e-14 * fabs(y[2]) / STEP, 1e-14 * fabs(y[2]) / (STEP * STEP)};
    estimate result;
    bool smooth = true;
    for (int order = 0; order < 2; order++) {
        double gap = fabs(near[order] - far[order]), scale = 1 + fabs(near[order]);
        smooth = smooth && gap <= 1e-3 * scale + rounding[order];
        result.slope[order] = (4 * near[order] - far[order]) / 3;
        result.error[order] = (order ? 1e-5 : 1e-6) * scale + gap + rounding[order];
    }
    return smooth ? result : (estimate){{NAN, NAN}};
}

static void check_mode(const curve *c, bl_value slope, int order, const estimate *expected,
                       const char *where, verdict *v) {
    bl_value in_dims[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < c->count; k++)
        in_dims[k] = c->mapped >> k & 1 ? bl_int(0) : BL_NONE;
    bl_value each = bl_tuple(c->count, in_dims);
    const op_record *looped = NULL;
    bl_value slopes = vmap_watched(slope, BL_TUPLE(BL_NONE, each, each), BL_RANDOMNESS_SAME,
                                   arguments_at(c, 0, -1), &looped);
    double got[EXAMPLES];
    bl_value read = bl_read(slopes, BL_FLOAT64, got, EXAMPLES);
    if (bl_failed(read)) {
        verdict_add(v, OUTCOME_ERROR, where, bl_message(read));
        return;
    }
    for (int e = 0; e < EXAMPLES; e++) {
        double wanted = expected[e].slope[order], error = expected[e].error[order];
        if (isnan(wanted) || fabs(got[e] - wanted) <= error)
            continue;
        double alone = evaluate(c, slope, 0, e);
        bool as_alone = fabs(got[e] - alone) <= error || (!isfinite(got[e]) && !isfinite(alone));
        bl_value cause =
            format_string("example %d has %.9g, finite differences %.9g, without vmap %.9g", e,
                          got[e], wanted, alone);
        verdict_add(v, as_alone ? OUTCOME_DIFFERS : OUTCOME_WRONG, where, bl_as_string(cause));
    }
    verdict_add_pass(v, where, looped);
}

static void add_to_all(int count, verdict *verdicts, outcome found, const char *where,
                       const char *cause) {
    for (int mode = 0; mode < count; mode++)
        verdict_add(&verdicts[mode], found, where, cause);
}

static void check_curve(curve *c, const char *where, int count, verdict *verdicts) {
    bl_value f = bl_fn(curve_at, c);
    estimate expected[EXAMPLES];
    bool smooth = false;
    for (int e = 0; e < EXAMPLES; e++) {
        expected[e] = finite_differences(c, f, e);
        smooth |= !isnan(expected[e].slope[0]);
    }
    if (!smooth)
        add_to_all(count, verdicts, OUTCOME_UNTRIED, where, "the op is not smooth there");
    for (int mode = 0; smooth && mode < count; mode++) {
        bl_scope scope = bl_enter();
        check_mode(c, derivative_in(mode, f), mode >= FIRST_ORDER_MODES, expected, where,
                   &verdicts[mode]);
        bl_leave(scope, BL_NONE);
    }
}

/* Where autograd sees a constant, its derivative of zero is right only if the results stay put. */
static bool varies_untracked(curve *c, bl_value results, uint64_t constant) {
    for (size_t k = 0; k < c->count; k++)
        c->varied |= (uint64_t)is_continuous(items_of(c->sources[0])[k]) << k & ~constant;
    for (size_t i = 0; i < item_count(results) && i < MAX_RESULTS; i++)
        c->tracked |= (uint64_t)is_continuous(items_of(results)[i]) << i;
    if (!c->varied || !c->tracked || json_object_get(c->sample->spec, "compare"))
        return false;
    estimate found = finite_differences(c, bl_fn(curve_at, c), 0);
    return fabs(found.slope[0]) > found.error[0];
}

static void check_sample(const sample *s, int count, bool special, verdict *verdicts) {
    job_note(bl_as_string(format_string("%s, derivatives", s->where)));
    curve c = {.sample = s};
    uint64_t constant = 0;
    bl_value results = curve_draw(&c, &constant);
    if (bl_failed(results)) {
        add_to_all(count, verdicts, OUTCOME_UNTRIED, s->where, bl_message(results));
        return;
    }
    bl_value ran = curve_find_dependence(&c, constant);
    if (bl_failed(ran)) {
        add_to_all(count, verdicts, OUTCOME_ERROR, s->where, bl_message(ran));
    } else if (c.varied) {
        c.mapped = UINT64_MAX;
        check_curve(&c, s->where, count, verdicts);
        if (special)
            check_special_points(&c, verdicts);
        /* As for per-example gradients: one input is mapped, and the weights are shared. */
        c.mapped = 1;
        if (c.count > 1 && !s->op->written_params && !json_object_get(s->spec, "together"))
            check_curve(&c, bl_as_string(format_string("%s, mapping its first tensor", s->where)),
                        count, verdicts);
    } else if (varies_untracked(&c, results, constant)) {
        add_to_all(count, verdicts, OUTCOME_DIFFERS, s->where,
                   "the result varies, but autograd takes it for a constant");
    } else if (c.count > 0 || !s->op->tensor_params) {
        add_to_all(count, verdicts, OUTCOME_UNAVAILABLE, "", "");
    }
}

void check_op_derivatives(const op_record *op, int count, bool special, verdict *verdicts) {
    for (int i = 0; i < op->param_count; i++) {
        if (is_out_param(&op->params[i])) { /* libtorch never differentiates these */
            add_to_all(count, verdicts, OUTCOME_UNAVAILABLE, "", "");
            return;
        }
    }
    sample s;
    for (size_t i = 0; sample_at(op, i, &s); i++) {
        bl_scope scope = bl_enter();
        check_sample(&s, count, special, verdicts);
        bl_leave(scope, BL_NONE);
    }
}
