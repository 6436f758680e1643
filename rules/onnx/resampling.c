/* Average pooling, upsampling and edge padding, with their backward ops.
 *
 * All of them are linear, and work on each spatial dim independently. So the weights along each dim
 * are found by running libtorch's kernel on probes, which settles every option and rounding rule as
 * libtorch does. The probes have the precision of the input, in which the kernel computes its
 * coordinates. The model then takes a weighted sum of a few gathered elements along each dim. */
#include "kinds.h"

#include "dispatch/dispatch.h"

#include <float.h>
#include <math.h>

typedef struct resampling {
    const op_call *call;
    int count;      /* of spatial dims */
    int64_t anchor; /* a position in the result's plane that something reaches */
    bl_value total; /* the sum of the weights there */
} resampling;

/* `sizes` with 1 for each leading dim. */
static bl_value one_plane(const resampling *r, dims sizes) {
    for (int d = 0; d < sizes.count - r->count; d++)
        sizes.at[d] = 1;
    return dims_value(&sizes);
}

static bl_value plane_of_ones(const resampling *r, bl_value like) {
    bl_value dtype = is_floating(like) ? working_dtype(like) : BL_FLOAT32;
    return bl_new_ones(like, one_plane(r, sizes_of(like)), dtype);
}

static bl_value response_to(const resampling *r, bl_value probe) {
    op_call c = *r->call;
    if (takes(&c, "self")) /* of a backward op, for its shape */
        set_arg(&c, "self", plane_of_ones(r, arg(&c, "self")));
    if (takes(&c, "input_size"))
        set_arg(&c, "input_size", one_plane(r, dims_of(arg(&c, "input_size"))));
    c.args[0] = probe;
    return forward(&c);
}

/* The elements of a plane along `dim` that pass through its `position`th. */
static bl_value line_through(bl_value plane, int64_t dim, int64_t position) {
    dims sizes = sizes_of(plane);
    for (int d = sizes.count; d-- > 0; position /= sizes.at[d])
        plane = d == dim ? plane : bl_narrow(plane, d, position % sizes.at[d], 1);
    return bl_flatten(plane);
}

/* [output size, input size] along `dim`: the responses, through the anchor, to each slice of the
 * input set to `value`. For 1 these are the weights, times the other dims' sums of weights. */
static bl_value matrix_along(const resampling *r, int64_t dim, double value) {
    bl_value x = r->call->args[0], probe = bl_zeros_like(plane_of_ones(r, x));
    bl_value matrix =
        bl_new_zeros(probe, BL_TUPLE(bl_size(result_like(r->call, 0), dim), bl_size(x, dim)));
    for (int64_t i = 0; i < bl_size(x, dim); i++) {
        bl_scope scope = bl_enter();
        bl_fill_(bl_select(probe, dim, i), value);
        bl_copy_(bl_select(matrix, 1, i), line_through(response_to(r, probe), dim, r->anchor));
        TRY(bl_leave(scope, bl_zero_(probe)));
    }
    return matrix;
}

/* What each output along one dim is made of. The first three are [output size, taps]. */
typedef struct taps {
    const resampling *of;
    int64_t dim;
    bl_value positions;
    bl_value unused;   /* where an output has fewer taps than the others; none if none has */
    bl_value weights;  /* none if each output is a plain sum, or one divided by its count */
    bl_value divisors; /* [output size]: those counts, or none */
} taps;

static bool all_true(bl_value truths) {
    return bl_as_int(bl_all_default(truths));
}

/* A tap whose weight is 0 still passes on a NaN, which is how it is found. */
static bl_value find_taps(void *context) {
    taps *t = context;
    const resampling *r = t->of;
    bl_value matrix = matrix_along(r, t->dim, 1), read = bl_isnan(matrix_along(r, t->dim, NAN));
    bool is_first = t->dim == bl_rank(r->call->args[0]) - r->count;
    TRY(matrix = is_first ? matrix : bl_div(matrix, r->total));
    int64_t most = bl_as_int(bl_max_default(bl_count_nonzero(read, 1)));
    TRY(t->positions =
            bl_narrow(bl_argsort_stable(bl_logical_not(read), bl_bool(true), 1), 1, 0, most));
    bl_value used = bl_gather(read, 1, t->positions), weights = bl_gather(matrix, 1, t->positions);
    /* Dividing keeps the average of equal integers exact. */
    bl_value divisors = bl_clamp_min(bl_round(bl_reciprocal(bl_amax(weights, 1))), 1);
    bl_value misfit =
        bl_abs(bl_sub(bl_mul(weights, bl_unsqueeze(divisors, 1)), cast(used, weights)));
    bool divides =
        all_true(bl_le(misfit, 4 * (dtype_size(weights) == 8 ? DBL_EPSILON : FLT_EPSILON)));
    t->unused = all_true(used) ? BL_NONE : bl_logical_not(used);
    t->weights = divides ? BL_NONE : weights;
    t->divisors = divides && !all_true(bl_eq(divisors, 1)) ? divisors : BL_NONE;
    return BL_TUPLE(t->positions, t->unused, t->weights, t->divisors);
}

static bl_value find_anchor(void *context) {
    resampling *r = context;
    bl_value sums = bl_flatten(response_to(r, plane_of_ones(r, r->call->args[0])));
    TRY(sums);
    r->anchor = bl_as_int(bl_argmax(sums));
    return r->total = bl_select(sums, 0, r->anchor);
}

static bl_value with_trailing(bl_value x, int64_t count) {
    return count == 0 ? x : with_trailing(bl_unsqueeze(x, -1), count - 1);
}

static bl_value apply_taps(const taps *t, bl_value x) {
    int64_t trailing = bl_rank(x) - 1 - t->dim;
    if (!is_floating(x) && !(is_none(t->weights) && is_none(t->divisors)))
        return fail("it rounds integers");
    x = bl_index_select(x, t->dim, bl_flatten(t->positions));
    x = bl_unflatten(x, t->dim, bl_shape(t->positions));
    x = is_none(t->weights) ? x : bl_mul(x, with_trailing(t->weights, trailing));
    x = is_none(t->unused) ? x : bl_masked_fill(x, with_trailing(t->unused, trailing), 0);
    x = bl_size(t->positions, 1) == 1 ? bl_squeeze_dim(x, t->dim + 1)
                                      : bl_sum_dim_IntList(x, t->dim + 1);
    return is_none(t->divisors) ? x : bl_div(x, with_trailing(t->divisors, trailing));
}

static bl_value resample(op_call *c) {
    resampling r = {c, onnx_rule_of(c)->number};
    bl_value x = c->args[0];
    TRY(run_unseen(find_anchor, &r));
    for (int64_t rank = bl_rank(x), dim = rank - r.count; dim < rank; dim++) {
        taps t = {&r, dim};
        TRY(run_unseen(find_taps, &t));
        TRY(x = apply_taps(&t, x));
    }
    return x;
}

/* clang-format off */
#define SEPARABLE(count) {.define = resample, .number = (count)}
#define WITH_BACKWARD(op, count) {op, SEPARABLE(count)}, {op "_backward", SEPARABLE(count)}
/* clang-format on */

static const onnx_entry table[] = {
    WITH_BACKWARD("avg_pool2d", 2),
    WITH_BACKWARD("avg_pool3d", 3),
    WITH_BACKWARD("_adaptive_avg_pool2d", 2),
    WITH_BACKWARD("_adaptive_avg_pool3d", 3),
    WITH_BACKWARD("upsample_nearest1d", 1),
    WITH_BACKWARD("upsample_nearest2d", 2),
    WITH_BACKWARD("upsample_nearest3d", 3),
    WITH_BACKWARD("_upsample_nearest_exact1d", 1),
    WITH_BACKWARD("_upsample_nearest_exact2d", 2),
    WITH_BACKWARD("_upsample_nearest_exact3d", 3),
    WITH_BACKWARD("upsample_linear1d", 1),
    WITH_BACKWARD("upsample_bilinear2d", 2),
    WITH_BACKWARD("upsample_trilinear3d", 3),
    WITH_BACKWARD("upsample_bicubic2d", 2),
    WITH_BACKWARD("_upsample_bilinear2d_aa", 2),
    WITH_BACKWARD("_upsample_bicubic2d_aa", 2),
    WITH_BACKWARD("reflection_pad1d", 1),
    WITH_BACKWARD("reflection_pad2d", 2),
    WITH_BACKWARD("reflection_pad3d", 3),
    WITH_BACKWARD("replication_pad1d", 1),
    WITH_BACKWARD("replication_pad2d", 2),
    WITH_BACKWARD("replication_pad3d", 3),
};
ONNX_RULES(table);
