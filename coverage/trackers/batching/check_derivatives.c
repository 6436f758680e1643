/* Compares an op's derivatives under vmap with finite differences, in double precision.
 *
 * A sample becomes a real function of one number: curve(t) moves the sample's sources by t along a
 * direction, runs the op, and reduces its results with fixed weights. A derivative that is wrong
 * anywhere then gives a wrong slope, in any mode and at any order. The direction leads to another
 * draw of the sample, so it keeps such structure as symmetry. */
#include "coverage/command/jobs.h"
#include "coverage/trackers/checks.h"
#include "coverage/trackers/compare.h"

#include "autodiff/derivative.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <math.h>
#include <string.h>

#define STEP 1e-4
enum { SEED = 7, MAX_RESULTS = 64 };

typedef struct curve {
    const sample *sample;
    size_t count;
    bl_value sources[EXAMPLES], directions[EXAMPLES]; /* a tuple for each example */
    uint64_t varied;  /* a bit for each source that has a derivative */
    uint64_t tracked; /* and for each resulting tensor */
    uint64_t mapped;
} curve;

/* The first and second derivative at 0, with the error to allow for; NaN where there is a kink. */
typedef struct estimate {
    double slope[2], error[2];
} estimate;

static bool is_continuous(bl_value tensor) {
    return (is_floating(tensor) || is_complex(tensor)) && meta_of(tensor).dense;
}

static bl_value results_at(const sample *s, bl_value sources) {
    const op_record *op = s->op;
    bl_value args = with_written_copied(op, sample_from_sources(s, sources));
    TRY(args);
    TRY(bl_seed(SEED));
    bl_value all[OP_MAX_ARGS + 1] = {bl_apply(op_function(op), args)};
    size_t count = 1;
    for (int i = 0; i < op->param_count && op->result_count == 0; i++) {
        if (op->params[i].written)
            all[count++] = items_of(args)[i];
    }
    return tensors_of(bl_tuple(count, all));
}

/* The sum of w (y + w)^2, whose gradient depends on y, as a real loss's does. */
static bl_value reduced(bl_value y, size_t index) {
    y = is_complex(y) ? bl_view_as_real(bl_resolve_conj(y)) : y;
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
    const curve *c = context;
    bl_value t = bl_at(args, 0), sources[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < c->count; k++) {
        sources[k] = bl_at(bl_at(args, 1), k);
        if (c->varied >> k & 1)
            sources[k] = bl_add(sources[k], bl_mul(bl_at(bl_at(args, 2), k), t));
    }
    bl_value results = results_at(c->sample, bl_tuple(c->count, sources)), sum = BL_NONE;
    TRY(results);
    for (size_t i = 0; i < item_count(results) && i < MAX_RESULTS; i++) {
        if (c->tracked >> i & 1) {
            bl_value part = reduced(items_of(results)[i], i);
            sum = is_none(sum) ? part : bl_add(sum, part);
        }
    }
    return sum;
}

typedef struct probe {
    const curve *curve;
    size_t source;
    uint64_t tracked;
} probe;

static bl_value note_tracked(bl_value args, void *context) {
    probe *p = context;
    bl_value sources[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < p->curve->count; k++)
        sources[k] = k == p->source ? bl_at(args, 0) : items_of(p->curve->sources[0])[k];
    bl_value results = results_at(p->curve->sample, bl_tuple(p->curve->count, sources));
    TRY(results);
    for (size_t i = 0; i < item_count(results) && i < MAX_RESULTS; i++) {
        bl_value y = items_of(results)[i];
        if (meta_of(y).dense && derivative_tracks(as_derivative(level_current()), y))
            p->tracked |= (uint64_t)1 << i;
    }
    return bl_at(args, 0);
}

/* Asks autograd which results depend on which sources. It declares some to have no derivative, such
 * as a norm's saved mean or a loss's class weights, though they do vary. */
static bl_value find_dependence(curve *c, uint64_t constant) {
    for (size_t k = 0; k < c->count; k++) {
        bl_value source = items_of(c->sources[0])[k];
        if (constant >> k & 1 || !is_continuous(source))
            continue;
        probe p = {c, k, 0};
        bl_scope scope = bl_enter();
        bl_value ran = bl_leave(scope, BL_CALL(bl_vjp(bl_fn(note_tracked, &p)), source));
        if (bl_failed(ran) && !strstr(bl_message(ran), "not differentiable with respect to"))
            return ran;
        c->varied |= (uint64_t)(p.tracked != 0) << k;
        c->tracked |= p.tracked;
    }
    return BL_NONE;
}

/* Returns the first example's results. */
static bl_value draw_curve(curve *c, uint64_t *constant) {
    for (int e = 0; e < EXAMPLES; e++) {
        c->sources[e] = sample_sources(c->sample, e, constant);
        TRY(c->sources[e]);
    }
    c->count = item_count(c->sources[0]);
    for (int e = 0; e < EXAMPLES; e++) {
        bl_value directions[MAX_SAMPLE_TENSORS];
        for (size_t k = 0; k < c->count; k++) {
            bl_value from = bl_at(c->sources[e], k), to = bl_at(c->sources[(e + 1) % EXAMPLES], k);
            directions[k] = is_continuous(from) ? bl_sub(to, from) : from;
        }
        c->directions[e] = bl_tuple(c->count, directions);
    }
    bl_scope scope = bl_enter();
    return bl_leave(scope, results_at(c->sample, c->sources[0]));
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

static bl_value slope_by_jvp(bl_value f, bl_value args) {
    return bl_at(BL_CALL(bl_jvp(f), args, bl_scalar_tensor(1.0, BL_FLOAT64)), 1);
}

static bl_value derivative(bl_value f, bool forward) {
    return forward ? function_with_state(slope_by_jvp, f) : bl_grad(f);
}

static bl_value derivative_in(derivative_mode mode, bl_value f) {
    if (mode < FIRST_ORDER_MODES)
        return derivative(f, mode == MODE_FORWARD);
    bl_value inner = derivative(f, mode == MODE_FORWARD_FORWARD || mode == MODE_REVERSE_FORWARD);
    return derivative(inner, mode == MODE_FORWARD_FORWARD || mode == MODE_FORWARD_REVERSE);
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

static void check_sample(const sample *s, int count, verdict *verdicts) {
    job_note(bl_as_string(format_string("%s, derivatives", s->where)));
    curve c = {.sample = s};
    uint64_t constant = 0;
    bl_value results = draw_curve(&c, &constant);
    if (bl_failed(results)) {
        add_to_all(count, verdicts, OUTCOME_UNTRIED, s->where, bl_message(results));
        return;
    }
    bl_value ran = find_dependence(&c, constant);
    if (bl_failed(ran)) {
        add_to_all(count, verdicts, OUTCOME_ERROR, s->where, bl_message(ran));
    } else if (c.varied) {
        c.mapped = UINT64_MAX;
        check_curve(&c, s->where, count, verdicts);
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

void check_op_derivatives(const op_record *op, int count, verdict *verdicts) {
    for (int i = 0; i < op->param_count; i++) {
        if (is_out_param(&op->params[i])) { /* libtorch never differentiates these */
            add_to_all(count, verdicts, OUTCOME_UNAVAILABLE, "", "");
            return;
        }
    }
    sample s;
    for (size_t i = 0; sample_at(op, i, &s); i++) {
        bl_scope scope = bl_enter();
        check_sample(&s, count, verdicts);
        bl_leave(scope, BL_NONE);
    }
}
