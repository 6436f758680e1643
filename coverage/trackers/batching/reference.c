/* Each element of the results gets central differences at several steps, and keeps the estimate
 * with the least error. */
#include "coverage/trackers/batching/reference.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <float.h>
#include <math.h>

/* A stencil has the offsets h, -h, 2h, -2h, 4h and -4h. A ladder is the centre and a few stencils.
 */
enum { STENCIL = 6, RUNGS = 4, LADDER = 1 + RUNGS * STENCIL, MAX_LADDERS = 3 };

typedef struct estimate {
    double slope, error, step;
} estimate;

bl_value curve_vector(const curve *c, bl_value args, bool single) {
    bl_value results = curve_results(c, args, single), parts[MAX_RESULTS];
    TRY(results);
    for (size_t i = 0; i < item_count(results); i++)
        parts[i] = cast(bl_reshape(items_of(results)[i], BL_TUPLE(-1)), BL_FLOAT64);
    return item_count(results) == 1 ? parts[0] : bl_cat(bl_tuple(item_count(results), parts));
}

double weight_at(size_t index) {
    return 1 + 0.7 * sin((double)((index + 1) * (index + 3)));
}

static bl_value in_double_precision(bl_value args, void *c) {
    return curve_vector(c, args, false);
}

static double step_of(double scale, int rung) {
    return ldexp(1, ilogb(scale) - 6 - 4 * rung);
}

/* The values on a ladder, [LADDER, *width]; NULL if the op refuses any of them. */
static const double *climb(const curve *c, bl_value sources, bl_value directions, double scale,
                           size_t *width) {
    double offsets[LADDER] = {0};
    for (int i = 0; i < LADDER - 1; i++)
        offsets[i + 1] = ldexp(i % 2 ? -1 : 1, i % STENCIL / 2) * step_of(scale, i / STENCIL);
    const op_record *looped = NULL;
    bl_scope scope = bl_enter();
    bl_value t = on_device_of(bl_tensor(BL_FLOAT64, BL_TUPLE(LADDER), offsets), bl_at(sources, 0));
    bl_value y = bl_leave(scope, vmap_watched(bl_fn(in_double_precision, (void *)c),
                                              BL_TUPLE(0, BL_NONE, BL_NONE), BL_RANDOMNESS_SAME,
                                              BL_TUPLE(t, sources, directions), &looped));
    if (bl_failed(y))
        return NULL;
    *width = (size_t)bl_size(y, 1);
    double *values = scratch(LADDER * *width + 1, sizeof *values);
    return values && !bl_failed(bl_read(y, BL_FLOAT64, values, LADDER * *width)) ? values : NULL;
}

/* Richardson's extrapolation from the steps h and 2h, checked against that from 2h and 4h. A jump
 * in one order's slope leaves its own differences alone, but shows in those of the other order. */
static void extrapolate(double centre, const double *y, size_t stride, double h, estimate *found) {
    double differences[2][3], largest = fabs(centre), gap[2];
    bool flat = true;
    for (size_t i = 0; i < 3; i++) {
        double up = y[2 * i * stride], down = y[(2 * i + 1) * stride], step = ldexp(h, (int)i);
        differences[0][i] = (up - down) / (2 * step);
        differences[1][i] = (up - centre + (down - centre)) / (step * step);
        largest = fmax(largest, fmax(fabs(up), fabs(down)));
        flat &= up == centre && down == centre;
    }
    for (int order = 0; order < 2; order++) {
        const double *d = differences[order];
        found[order] = (estimate){.slope = (4 * d[0] - d[1]) / 3, .step = h};
        gap[order] = fabs(found[order].slope - (4 * d[1] - d[2]) / 3);
    }
    /* Where nothing moves, the op may have lost the step in a sum with 1. */
    double rounding = 4 * DBL_EPSILON * fmax(largest, flat ? 1 : DBL_MIN) / h;
    found[0].error = gap[0] + gap[1] * h + rounding;
    found[1].error = gap[1] + 3 * gap[0] / h + 4 * rounding / h;
}

/* A long step can pass over a feature, so a shorter one must not contradict the best. */
static estimate best_of(estimate (*all)[2], int count, int order) {
    estimate best = {0, INFINITY, 0};
    for (int i = 0; i < count; i++)
        best = all[i][order].error < best.error ? all[i][order] : best;
    for (int i = 0; i < count; i++) {
        estimate other = all[i][order];
        double gap = fabs(other.slope - best.slope);
        if (other.step < best.step && !(gap <= 16 * other.error))
            best.error = isnan(gap) ? INFINITY : fmax(best.error, gap);
    }
    return best;
}

reference reference_at(const curve *c, bl_value sources, bl_value directions, extent moved) {
    /* A function's features are about 1 wide, or as wide as its argument is far from 0 or from 1.
     */
    double scales[MAX_LADDERS] = {1, moved.least_nonzero, moved.most};
    bool wanted[MAX_LADDERS] = {true, moved.least_nonzero < 1.0 / 64, moved.most > 16};
    const double *ladders[MAX_LADDERS] = {NULL};
    size_t width = 0;
    for (int k = 0; k < MAX_LADDERS; k++) {
        /* Shorter steps than this would be rounded when added to the largest element. */
        if (wanted[k] && step_of(scales[k], 0) >= ldexp(moved.most, -44))
            ladders[k] = climb(c, sources, directions, scales[k], &width);
    }
    reference sum = {.error = {width ? 0 : INFINITY, width ? 0 : INFINITY}};
    for (size_t i = 0; i < width; i++) {
        estimate all[MAX_LADDERS * RUNGS][2];
        int count = 0;
        for (int k = 0; k < MAX_LADDERS; k++) {
            for (int rung = 0; ladders[k] && rung < RUNGS; rung++) {
                const double *y = ladders[k] + i;
                double h = step_of(scales[k], rung);
                if (h >= ldexp(moved.most, -44))
                    extrapolate(*y, y + (1 + rung * STENCIL) * width, width, h, all[count++]);
            }
        }
        for (int order = 0; order < 2; order++) {
            estimate best = best_of(all, count, order);
            sum.slope[order] += weight_at(i) * best.slope;
            sum.size[order] += weight_at(i) * fabs(best.slope);
            sum.error[order] += weight_at(i) * best.error;
        }
    }
    return sum;
}
