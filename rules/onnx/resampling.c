/* Average pooling, upsampling and edge padding, with their backward ops.
 *
 * All of them are linear, and work on each spatial dim independently. So the weights along each dim
 * are found by running libtorch's kernel on probes, which settles every option and rounding rule as
 * libtorch does. The model then takes a weighted sum of a few gathered elements along each dim. */
#include "kinds.h"

#include "dispatch/dispatch.h"

typedef struct resampling {
    const op_call *call;
    int count; /* of spatial dims */
} resampling;

/* `sizes` with 1 for each leading dim. */
static bl_value one_plane(const resampling *r, dims sizes) {
    for (int d = 0; d < sizes.count - r->count; d++)
        sizes.at[d] = 1;
    return dims_value(&sizes);
}

static bl_value plane_of_ones(const resampling *r, bl_value like) {
    return bl_new_ones(like, one_plane(r, sizes_of(like)), BL_FLOAT64);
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

/* [output size, input size] along `dim`, times the other dims' sums of weights at `anchor`. */
static bl_value matrix_along(const resampling *r, int64_t dim, int64_t anchor) {
    bl_value x = r->call->args[0], probe = bl_zeros_like(plane_of_ones(r, x));
    bl_value matrix =
        bl_new_zeros(probe, BL_TUPLE(bl_size(result_like(r->call, 0), dim), bl_size(x, dim)));
    for (int64_t i = 0; i < bl_size(x, dim); i++) {
        bl_scope scope = bl_enter();
        bl_fill_(bl_select(probe, dim, i), 1);
        bl_copy_(bl_select(matrix, 1, i), line_through(response_to(r, probe), dim, anchor));
        TRY(bl_leave(scope, bl_zero_(probe)));
    }
    return matrix;
}

/* (positions, weights), each [output size, taps]. There are no weights if all are 1. */
static bl_value taps_of(bl_value matrix, bl_value like) {
    int64_t taps = bl_as_int(bl_max_default(bl_count_nonzero(matrix, 1)));
    bl_value positions = bl_at(bl_topk(bl_abs(matrix), taps, 1), 1);
    bl_value weights = bl_gather(matrix, 1, positions);
    bool plain = bl_as_int(bl_all_default(bl_eq(weights, 1)));
    return BL_TUPLE(positions, plain ? BL_NONE : cast(weights, working_dtype(like)));
}

static bl_value find_taps(void *context) {
    const resampling *r = context;
    bl_value x = r->call->args[0], all = BL_EMPTY;
    bl_value sums = bl_flatten(response_to(r, plane_of_ones(r, x)));
    TRY(sums);
    int64_t anchor = bl_as_int(bl_argmax(sums)), first = bl_rank(x) - r->count;
    for (int64_t dim = first; dim < bl_rank(x); dim++) {
        bl_value matrix = matrix_along(r, dim, anchor);
        TRY(matrix = dim == first ? matrix : bl_div(matrix, bl_select(sums, 0, anchor)));
        all = tuple_append(all, taps_of(matrix, x));
    }
    return all;
}

static bl_value resample(op_call *c) {
    resampling r = {c, onnx_rule_of(c)->number};
    bl_value all = run_unseen(find_taps, &r), x = c->args[0];
    TRY(all);
    for (int i = 0; i < r.count; i++) {
        int64_t dim = i - r.count;
        bl_value positions = bl_at(bl_at(all, (size_t)i), 0),
                 weights = bl_at(bl_at(all, (size_t)i), 1);
        x = bl_unflatten(bl_index_select(x, dim, bl_flatten(positions)), dim, bl_shape(positions));
        if (!is_none(weights)) {
            if (!is_floating(x))
                return fail("it rounds integers");
            for (int64_t d = dim; d < -1; d++)
                weights = bl_unsqueeze(weights, -1);
            x = bl_where(bl_eq(weights, 0), 0, bl_mul(x, weights)); /* 0 * inf would spread */
        }
        x = bl_size(positions, 1) == 1 ? bl_squeeze_dim(x, dim) : bl_sum_dim_IntList(x, dim);
    }
    return x;
}

/* The one op here that is not separable. Its 4-dim form had other names for the modes until
 * opset 20.
 */
static bl_value sample_grid(op_call *c) {
    static const char *const modes[][3] = {{"bilinear", "nearest", "bicubic"},
                                           {"linear", "nearest", "cubic"}};
    static const char *const paddings[] = {"zeros", "border", "reflection"};
    uint64_t mode = (uint64_t)arg_int(c, "interpolation_mode"),
             padding = (uint64_t)arg_int(c, "padding_mode");
    if (mode >= COUNT_OF(modes[0]) || padding >= COUNT_OF(paddings))
        return DECLINE;
    return emit_operation(c, "GridSample", BL_TUPLE(operand(c, "input"), operand(c, "grid")),
                          BL_DICT("mode", modes[onnx_opset(c) >= 20][mode], "padding_mode",
                                  paddings[padding], "align_corners", arg(c, "align_corners")));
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

    {"affine_grid_generator", AS_IN_LIBTORCH},
    {"grid_sampler_2d", {sample_grid, .opset = 16}},
    {"grid_sampler_3d", {sample_grid, .opset = 20}},
};
ONNX_RULES(table);
