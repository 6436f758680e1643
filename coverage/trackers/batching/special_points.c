/* Compares an op's derivatives in single precision with a reference in double precision, at the
 * points where formulas overflow, cancel or divide by zero.
 *
 * A point is made from a sample's own draw. It counts only where the reference finds the function
 * smooth, and the op's value in single precision is right itself. */
#include "coverage/trackers/batching/reference.h"
#include "coverage/trackers/draw.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <float.h>
#include <math.h>

/* A slope may be off by a part of the size of its terms, and by what rounding the value costs. */
#define RELATIVE 1e-3
#define ROUNDING 4e-6
#define TOO_LARGE 1e36 /* for the sums in a derivative to stay finite in float32 */

typedef enum pattern { ALL, FIRST, EVERY_OTHER, SPREAD } pattern;

/* Each element x that the pattern picks becomes offset + scale * x. */
typedef struct point {
    const char *name;
    double offset, scale;
    pattern pattern;
} point;

static const point points[] = {
    {"zeros", 0, 0},
    {"one zero", 0, 0, FIRST},
    {"several zeros", 0, 0, EVERY_OTHER},
    {"ones", 1, 0},
    {"ties", -0.75, 0},
    {"1e-2", 0, 1e-2},
    {"1e-4", 0, 1e-4},
    {"10", 0, 10},
    {"100", 0, 100},
    {"just under 1", 0.9998, 1e-4},
    {"just over 1", 1.0004, 1e-4},
    {"around 15", 15, 1},
    {"around -15", -15, 1},
    {"around 120", 120, 1},
    {"around -120", -120, 1},
    {"one far above", 120, 1, FIRST},
    {"one far below", -120, 1, FIRST},
    {"widely spread", 0, 1, SPREAD},
    {"around 3e4", 3e4, 1},
    {"around -3e4", -3e4, 1},
    /* From here on, no one step suits both these elements and ordinary ones. */
    {"ties at -1e8", -1e8, 0},
    {"1e-10", 0, 1e-10},
    {"1e-25", 0, 1e-25},
    {"1e10", 0, 1e10},
    {"1e25", 0, 1e25},
};

enum { POINTS = COUNT_OF(points), MAX_CHANGED_ALONE = 3 };

static bool is_extreme(const point *p) {
    double size = fabs(p->offset) + p->scale;
    return size > 1e6 || (size > 0 && size < 1e-6);
}

/* A sample may keep an op to moderate points, or to those that only shrink its draw. */
static bool suits(const sample *s, const point *p) {
    const char *op = s->written_for->name;
    if (has_name(json_object_get(s->spec, "bounded"), op))
        return p->offset == 0 && p->scale > 0 && p->scale < 1 && !is_extreme(p);
    return !is_extreme(p) || !has_name(json_object_get(s->spec, "moderate"), op);
}

static bl_value rounded_to_single(bl_value x) {
    return cast(cast(x, is_complex(x) ? BL_COMPLEX64 : BL_FLOAT32), x);
}

static bl_value moved_to(const point *p, bl_value x) {
    bl_value all = bl_add(bl_mul(x, p->scale), p->offset);
    if (p->pattern == ALL)
        return all;
    bl_value place = bl_reshape_as(on_device_of(bl_arange_default(bl_numel(x), BL_FLOAT64), x), x);
    if (p->pattern == SPREAD) /* times 1e-3 to 1e3 */
        return bl_mul(x, bl_pow(10, bl_sub(bl_remainder(bl_mul(place, 3), 7), 3)));
    return bl_where(bl_eq(p->pattern == FIRST ? place : bl_remainder(place, 2), 0), all, x);
}

/* One point, with what is known about the function there. */
typedef struct site {
    const point *point;
    bl_value sources;
    extent moved;
    reference reference;
    double tolerance[2]; /* infinite if any finite slope will do; NaN if there is no verdict */
} site;

static void widen(extent *moved, bl_value x) {
    size_t count = (size_t)bl_numel(x);
    double *sizes = scratch(count + 1, sizeof *sizes);
    if (!sizes || bl_failed(bl_read(bl_abs(x), BL_FLOAT64, sizes, count)))
        return;
    for (size_t i = 0; i < count; i++) {
        moved->least_nonzero = fmin(moved->least_nonzero, sizes[i] > 0 ? sizes[i] : INFINITY);
        moved->least = fmin(moved->least, sizes[i]);
        moved->most = fmax(moved->most, sizes[i]);
    }
}

static site site_at(const curve *c, const point *p, uint64_t changed) {
    site s = {p, .moved = {INFINITY, INFINITY, 0}, .tolerance = {NAN, NAN}};
    bl_value sources[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < c->count; k++) {
        sources[k] = bl_at(c->sources[0], k);
        if (c->varied >> k & 1) {
            sources[k] = rounded_to_single(changed >> k & 1 ? moved_to(p, sources[k]) : sources[k]);
            widen(&s.moved, sources[k]);
        }
    }
    s.sources = bl_tuple(c->count, sources);
    return s;
}

/* The sum of some examples' directions, a bit for each, in multiples of 1/16. */
static bl_value directions_of(const curve *c, unsigned examples) {
    bl_value items[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < c->count; k++) {
        items[k] = bl_zeros_like(bl_at(c->sources[0], k));
        for (int e = 0; e < EXAMPLES && c->varied >> k & 1; e++) {
            bl_value d = bl_mul(bl_at(c->directions[e], k), 16);
            d = is_complex(d) ? bl_view_as_complex(bl_round(bl_view_as_real(d))) : bl_round(d);
            items[k] = bl_add(items[k], d, (examples >> e & 1) / 16.0);
        }
    }
    return bl_tuple(c->count, items);
}

static bl_value origin(void) {
    return bl_scalar_tensor(0, BL_FLOAT64);
}

/* (The magnitude of the results, their error in single precision), or an error. */
static bl_value size_and_error(const curve *c, bl_value args) {
    bl_value exact = curve_vector(c, args, false);
    TRY(exact);
    bl_value error = bl_sum(bl_abs(bl_sub(curve_vector(c, args, true), exact)));
    return BL_TUPLE(bl_float(bl_as_float(bl_sum(bl_abs(exact)))), bl_float(bl_as_float(error)));
}

static void survey(const curve *c, bl_value directions, site *s) {
    bl_scope scope = bl_enter();
    bl_value pair = bl_leave(scope, size_and_error(c, BL_TUPLE(origin(), s->sources, directions)));
    if (bl_failed(pair))
        return;
    double size = bl_as_float(bl_at(pair, 0)), error = bl_as_float(bl_at(pair, 1));
    if (!(size < TOO_LARGE && error <= 1e-4 * fmax(size, 1)))
        return;
    const reference *r = &s->reference;
    s->reference = reference_at(c, s->sources, directions, s->moved);
    /* Far from zero the steps are long, and to them a small wave looks flat. */
    if (s->moved.least > 1e6 && r->size[0] > 0 && r->error[0] > 10 * RELATIVE * r->size[0])
        return;
    /* Differences between the elements have only the digits that their offset leaves. */
    const point *p = s->point;
    double part = RELATIVE + (p->scale > 0 ? 8 * FLT_EPSILON * fabs(p->offset) / p->scale : 0);
    double floor = ROUNDING * fmax(size, 1) / fmax(s->moved.least, 1);
    for (int order = 0; order < 2; order++) {
        double tolerance = part * r->size[order] + floor + order * ROUNDING * r->size[0];
        if (!(r->error[order] <= tolerance && r->size[order] < TOO_LARGE))
            return;
        s->tolerance[order] = error <= 1e-4 * size + 1e-37 ? 2 * tolerance : INFINITY;
    }
}

/* A median of ties is smooth along each line, but its slopes along two lines do not add up. */
static bool slopes_add_up(const curve *c, const site *s, int order) {
    reference other = reference_at(c, s->sources, directions_of(c, 2), s->moved);
    reference both = reference_at(c, s->sources, directions_of(c, 3), s->moved);
    double scale = other.size[0] + both.size[0] + s->reference.size[0];
    double gap = fabs(s->reference.slope[0] + other.slope[0] - both.slope[0]);
    double error = other.error[order] + both.error[order];
    return gap <= RELATIVE * scale + other.error[0] + both.error[0] + s->reference.error[0] &&
           error <= 2 * s->tolerance[order] + RELATIVE * (other.size[order] + both.size[order]);
}

static bl_value weighted_sum(bl_value args, void *c) {
    bl_value y = curve_vector(c, args, true);
    TRY(y);
    size_t count = (size_t)bl_numel(y);
    double *weights = scratch(count + 1, sizeof *weights);
    if (!weights)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        weights[i] = weight_at(i);
    return bl_sum(bl_mul(y, on_device_of(bl_tensor(BL_FLOAT64, BL_TUPLE(count), weights), y)));
}

/* Runs one mode on all the sites, as the examples of a vmap. */
static void check_mode(const curve *c, derivative_mode mode, const site *sites, size_t count,
                       bl_value args, const char *where, verdict *v) {
    const op_record *looped = NULL;
    bl_value slopes =
        vmap_watched(derivative_in(mode, bl_fn(weighted_sum, (void *)c)),
                     BL_TUPLE(BL_NONE, 0, BL_NONE), BL_RANDOMNESS_SAME, args, &looped);
    double got[POINTS];
    bl_value read = bl_read(slopes, BL_FLOAT64, got, count);
    if (bl_failed(read)) {
        verdict_add(v, OUTCOME_ERROR, where, bl_message(read));
        return;
    }
    int order = mode >= FIRST_ORDER_MODES;
    for (const site *s = sites; s < sites + count; s++) {
        double found = got[s - sites], wanted = s->reference.slope[order];
        if (isnan(s->tolerance[order]))
            continue;
        if (isfinite(found) && fabs(found - wanted) <= s->tolerance[order]) {
            verdict_add(v, OUTCOME_PASSED, "", "");
        } else if (v->outcome < OUTCOME_DIFFERS && slopes_add_up(c, s, order)) {
            bl_value cause = format_string("at %s, %s has %.6g and finite differences %.6g",
                                           s->point->name, mode_keys[mode], found, wanted);
            verdict_add(v, OUTCOME_DIFFERS, where, bl_as_string(cause));
        }
    }
}

typedef enum range { MODERATE = 1, EXTREME = 2 } range;

/* Puts the `changed` sources at each point in `ranges`, and moves those that `c` varies. */
static void sweep(const curve *c, uint64_t changed, unsigned ranges, const char *where,
                  verdict *verdicts) {
    bl_scope scope = bl_enter();
    bl_value directions = directions_of(c, 1), sources[POINTS];
    site sites[POINTS];
    size_t count = 0;
    for (const point *p = points; p < points + POINTS; p++) {
        if (!(ranges & (is_extreme(p) ? EXTREME : MODERATE)) || !suits(c->sample, p))
            continue;
        sites[count] = site_at(c, p, changed);
        survey(c, directions, &sites[count]);
        sources[count] = sites[count].sources;
        count += !isnan(sites[count].tolerance[0]);
    }
    bl_value stacked = count ? bl_stack_trees(bl_tuple(count, sources)) : BL_NONE;
    for (int mode = 0; count > 0 && mode < MODES; mode++) {
        if (verdicts[mode].outcome == OUTCOME_PASSED || verdicts[mode].outcome == OUTCOME_LOOPED) {
            bl_scope inner = bl_enter();
            check_mode(c, mode, sites, count, BL_TUPLE(origin(), stacked, directions), where,
                       &verdicts[SPECIAL_POINTS]);
            bl_leave(inner, BL_NONE);
        }
    }
    bl_leave(scope, BL_NONE);
}

void check_special_points(const curve *c, verdict *verdicts) {
    sweep(c, c->varied, MODERATE | EXTREME, c->sample->where, verdicts);
    int taken = 0;
    for (size_t k = 0; k < c->count && taken < MAX_CHANGED_ALONE; k++) {
        curve alone = *c;
        alone.varied = c->varied & (uint64_t)1 << k;
        if (!alone.varied || alone.varied == c->varied)
            continue;
        const char *where = bl_as_string(format_string("%s, tensor %zu", c->sample->where, k + 1));
        sweep(c, alone.varied, MODERATE, where, verdicts);
        sweep(&alone, alone.varied, EXTREME, where, verdicts);
        taken++;
    }
}
