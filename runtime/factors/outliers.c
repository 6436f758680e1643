/* An outlier's gradient is formed alone, so that its terms cancel before they meet another's. It is
 * divided by its largest element, so that neither its squares nor its weight leave the range. */
#include "factors/outliers.h"

#include "dispatch/host.h"

#include <batchlift/ops.h>
#include <math.h>

typedef struct outliers {
    bl_value pieces, params, norms, sums;
    double max_norm;
} outliers;

/* The largest magnitude, or NaN if there is one. */
static bl_value largest_in(bl_value x) {
    return bl_numel(x) ? bl_max(bl_abs(x)) : bl_new_zeros(x, BL_EMPTY, BL_FLOAT64);
}

static bl_value add_outlier(const outliers *job, int64_t example) {
    size_t count = item_count(job->params);
    bl_value *gradients = scratch(2 * count, sizeof *gradients);
    if (!gradients)
        return OUT_OF_MEMORY;
    bl_value *sizes = gradients + count, place = bl_select(job->norms, 0, example);
    for (size_t i = 0; i < count; i++) {
        gradients[i] = formed_gradient(bl_at(job->pieces, i), example, items_of(job->params)[i]);
        TRY(sizes[i] = largest_in(gradients[i]));
        /* This gives up early on a batch that has diverged. */
        if (isnan(bl_as_float(sizes[i])))
            return bl_copy_(place, sizes[i]);
    }
    bl_value largest = bl_max(bl_stack(bl_tuple(count, sizes)));
    TRY(largest);
    double scale = bl_as_float(largest);
    if (scale == 0 || isinf(scale))
        return bl_copy_(place, largest);
    for (size_t i = 0; i < count; i++) {
        gradients[i] = bl_div(gradients[i], largest);
        sizes[i] = norm_of(gradients[i]);
    }
    bl_value scaled_norm = norm_of(bl_stack(bl_tuple(count, sizes)));
    TRY(bl_copy_(place, bl_mul(scaled_norm, largest)));
    if (!isfinite(bl_as_float(place)))
        return BL_NONE;
    double weight = fmin(scale, job->max_norm / bl_as_float(scaled_norm));
    for (size_t i = 0; i < item_count(job->sums); i++)
        TRY(bl_add_(items_of(job->sums)[i], gradients[i], weight));
    return BL_NONE;
}

bl_value add_outliers(bl_value pieces, bl_value params, bl_value ordinary, double max_norm,
                      bl_value norms, bl_value sums) {
    outliers job = {pieces, params, norms, sums, max_norm};
    bl_value examples = bl_nonzero(bl_logical_not(ordinary));
    TRY(examples);
    TRY(sums);
    for (int64_t i = 0; i < bl_size(examples, 0); i++) {
        TRY(check_interrupt());
        bl_scope scope = bl_enter();
        bl_value example = bl_select(bl_select(examples, 0, i), 0, 0);
        TRY(bl_leave(scope, bl_failed(example) ? example : add_outlier(&job, bl_as_int(example))));
    }
    return BL_NONE;
}
