/* grid_sample, as a weighted sum of gathered neighbours.
 *
 * GridSample will not do: ONNX Runtime's takes a coordinate that is far away or not finite for the
 * first pixel, and rounds to the nearest pixel before it reflects. */
#include "kinds.h"

enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };
enum { MAX_NEIGHBOURS = 4 };

/* Along one dim, for each of the grid's M points. All are [N, 1, M]. */
typedef struct neighbours {
    int count;
    int64_t size;
    bl_value positions[MAX_NEIGHBOURS], inside[MAX_NEIGHBOURS], weights[MAX_NEIGHBOURS];
} neighbours;

static bool is_volume(const op_call *c) {
    return bl_rank(arg(c, "input")) == 5;
}

/* A coordinate in pixels, moved into the image unless that is padded with zeros. */
static bl_value padded(const op_call *c, bl_value at, int64_t size) {
    int64_t padding = arg_int(c, "padding_mode");
    if (padding == ZEROS)
        return at;
    double margin = arg_int(c, "align_corners") ? 0 : 0.5;
    double period = 2 * ((double)size - 1 + 2 * margin);
    if (padding == REFLECTION && size > 1) {
        at = bl_fmod(bl_abs(bl_add(at, margin)), period);
        at = bl_sub(bl_minimum(at, bl_rsub(at, period)), margin);
    }
    /* libtorch's two kernels put NaN at opposite ends. */
    return bl_masked_fill(bl_clamp(at, 0, size - 1), bl_isnan(at), is_volume(c) ? size - 1 : 0);
}

/* Keys' cubic kernel with a = -3/4, at a distance below 1 or from 1 to 2. */
static bl_value cubic_weight(bl_value distance, bool near) {
    bl_value square = bl_mul(distance, distance), beyond = bl_sub(distance, 2);
    return near ? bl_add(bl_mul(square, bl_sub(bl_mul(distance, 1.25), 2.25)), 1)
                : bl_mul(bl_mul(bl_mul(beyond, beyond), bl_sub(distance, 1)), -0.75);
}

/* `unit` is -1 and 1 at the image's ends. */
static neighbours neighbours_of(const op_call *c, bl_value unit, int64_t size) {
    int64_t mode = arg_int(c, "interpolation_mode");
    bl_value at = arg_int(c, "align_corners")
                      ? bl_mul(bl_add(unit, 1), (double)(size - 1) / 2)
                      : bl_sub(bl_mul(bl_add(unit, 1), (double)size / 2), 0.5);
    at = mode == CUBIC ? at : padded(c, at, size);
    bl_value base = mode == NEAREST ? bl_round(at) : bl_floor(at), fraction = bl_sub(at, base);
    neighbours found = {mode == NEAREST ? 1 : mode == LINEAR ? 2 : 4, size};
    for (int i = 0; i < found.count; i++) {
        int offset = mode == CUBIC ? i - 1 : i;
        bl_value pixel = bl_add(base, offset), distance = bl_abs(bl_sub(fraction, offset));
        pixel = mode == CUBIC ? padded(c, pixel, size) : pixel;
        found.inside[i] = bl_logical_and(bl_ge(pixel, 0), bl_lt(pixel, size));
        found.positions[i] = cast(bl_where(found.inside[i], pixel, 0), BL_INT64);
        found.weights[i] = mode == NEAREST  ? BL_NONE
                           : mode == LINEAR ? bl_rsub(distance, 1)
                                            : cubic_weight(distance, offset == 0 || offset == 1);
    }
    return found;
}

/* Interpolates `image`, which is [N, C, pixels], along the last `count` dims. The others have given
 * the position `start`, and whether that is `inside`; both are none if there are no others. */
static bl_value interpolated(const op_call *c, bl_value image, const neighbours *along, int count,
                             bl_value start, bl_value inside) {
    if (count == 0) {
        bl_value positions = bl_expand(start, BL_TUPLE(-1, bl_size(image, 1), -1));
        return bl_where(inside, bl_gather(image, 2, positions), 0);
    }
    bl_value sum = BL_NONE;
    for (int i = 0; i < along->count; i++) {
        bl_value position = along->positions[i], valid = along->inside[i];
        if (!is_none(start)) {
            position = bl_add(position, start, along->size);
            valid = bl_logical_and(valid, inside);
        }
        bl_value term = interpolated(c, image, along + 1, count - 1, position, valid);
        term = is_none(along->weights[i]) ? term : bl_mul(term, along->weights[i]);
        /* Outside a volume, libtorch ignores even a weight that is NaN. */
        term = is_volume(c) ? bl_where(valid, term, 0) : term;
        sum = is_none(sum) ? term : bl_add(sum, term);
    }
    return sum;
}

static bl_value sample_grid(op_call *c) {
    bl_value image = arg(c, "input"), grid = arg(c, "grid");
    int count = is_volume(c) ? 3 : 2;
    if ((uint64_t)arg_int(c, "interpolation_mode") > CUBIC ||
        (uint64_t)arg_int(c, "padding_mode") > REFLECTION)
        return fail("its mode is unknown");
    grid = bl_reshape(grid, BL_TUPLE(bl_size(grid, 0), 1, -1, count));
    neighbours along[3];
    for (int d = 0; d < count; d++) /* a point lists its coordinates from the last dim on */
        along[d] = neighbours_of(c, bl_select(grid, -1, count - 1 - d), bl_size(image, 2 + d));
    return interpolated(c, bl_flatten(image, 2), along, count, BL_NONE, BL_NONE);
}

static const onnx_entry table[] = {
    {"affine_grid_generator", AS_IN_LIBTORCH},
    {"grid_sampler_2d", COMPOSED(sample_grid)},
    {"grid_sampler_3d", COMPOSED(sample_grid)},
};
ONNX_RULES(table);
