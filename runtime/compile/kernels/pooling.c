/* Max pooling and its gradient, for a vector of planes at a time. The planes are the last loop. */
#include "compile/kernels/elementary.h"

typedef int64_t position_vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

/* Finds an item's planes. Gives how many they are. */
INLINE int64_t find_planes(const step *s, int64_t item, int64_t *offsets) {
    int last = s->rank - 1;
    int64_t groups = (s->sizes[last] + LANES - 1) / LANES, first = item % groups * LANES;
    for (int i = 0; i < s->operand_count; i++)
        offsets[i] = first * s->operands[i].strides[last];
    locate(s, POOLING_LOOPS, last, item / groups, offsets);
    return least(s->sizes[last] - first, LANES);
}

INLINE vec load_lanes(const float *from, int64_t stride, int64_t count) {
    if (stride == 1)
        return load_some(from, count);
    vec x = {0};
    for (int64_t i = 0; i < count; i++)
        x[i] = from[i * stride];
    return x;
}

/* The part of a window that lies inside the input: [*begin, *end) in steps of the dilation. */
INLINE void clip_window(const step *s, int axis, int64_t at, int64_t *begin, int64_t *end) {
    *begin = at * s->window[axis].stride - s->window[axis].padding;
    *end = least(*begin + (s->window[axis].size - 1) * s->window[axis].dilation + 1,
                 s->sizes[IN_ROW + axis]);
    while (*begin < 0)
        *begin += s->window[axis].dilation;
}

/* With `adjacent`, the planes fill a vector, and are neighbours in all three operands. */
INLINE void pool_planes(const step *s, float *maxima, int64_t *positions, const float *input,
                        int64_t count, const bool adjacent) {
    const int64_t *to = s->operands[0].strides, *noted = s->operands[1].strides;
    const int64_t *from = s->operands[2].strides, width = s->sizes[IN_COLUMN];
    const int last = s->rank - 1;
    for (int64_t row = 0, top, bottom; row < s->sizes[OUT_ROW]; row++) {
        clip_window(s, 0, row, &top, &bottom);
        for (int64_t column = 0, left, right; column < s->sizes[OUT_COLUMN]; column++) {
            clip_window(s, 1, column, &left, &right);
            vec best = splat(-INFINITY);
            ivec where = (ivec){0} + (int32_t)(top * width + left);
            for (int64_t y = top; y < bottom; y += s->window[0].dilation) {
                for (int64_t x = left; x < right; x += s->window[1].dilation) {
                    const float *pixel = input + y * from[IN_ROW] + x * from[IN_COLUMN];
                    vec next = adjacent ? load(pixel) : load_lanes(pixel, from[last], count);
                    ivec wins = (next > best) | is_nan(next);
                    best = choose(wins, next, best);
                    where = (wins & (int32_t)(y * width + x)) | (where & ~wins);
                }
            }
            float *maximum = maxima + row * to[OUT_ROW] + column * to[OUT_COLUMN];
            int64_t *position = positions + row * noted[OUT_ROW] + column * noted[OUT_COLUMN];
            if (adjacent) {
                store(maximum, best);
                *(position_vec *)position = __builtin_convertvector(where, position_vec);
            }
            for (int64_t i = 0; !adjacent && i < count; i++) {
                maximum[i * to[last]] = best[i];
                position[i * noted[last]] = where[i];
            }
        }
    }
}

void VARIANT(run_max_pool)(int64_t begin, int64_t end, void *context) {
    const step_run *run = context;
    const step s = *run->step; /* which the compiler then knows that no store changes */
    for (int64_t item = begin, offsets[STEP_OPERANDS] = {0}; item < end; item++) {
        int64_t count = find_planes(&s, item, offsets);
        float *maxima = (float *)run->data[0] + offsets[0];
        int64_t *positions = (int64_t *)run->data[1] + offsets[1];
        const float *input = (const float *)run->data[2] + offsets[2];
        bool adjacent = count == LANES;
        for (int i = 0; i < s.operand_count; i++)
            adjacent &= s.operands[i].strides[s.rank - 1] == 1;
        if (adjacent)
            pool_planes(&s, maxima, positions, input, LANES, true);
        else
            pool_planes(&s, maxima, positions, input, count, false);
    }
}

/* The result's rows follow one another, so a position needs no division. One that is out of range,
 * such as the -1 that some kernels give, is passed over. */
static void unpool_planes(const step *s, float *result, const float *gradients,
                          const int64_t *positions, int64_t count) {
    const int64_t *from = s->operands[1].strides, *noted = s->operands[2].strides;
    const int last = s->rank - 1;
    const int64_t area = s->sizes[IN_ROW] * s->sizes[IN_COLUMN];
    const int64_t pace = s->operands[0].strides[s->sizes[IN_COLUMN] > 1 ? IN_COLUMN : IN_ROW];
    const int64_t lane = s->operands[0].strides[last], from_lane = from[last],
                  noted_lane = noted[last];
    const float zero = 0;
    if (lane == 1)
        VARIANT(copy_block)(result, pace, &zero, 0, 0, area, count);
    for (int64_t i = 0; lane != 1 && i < count; i++)
        for (int64_t at = 0; at < area; at++)
            result[i * lane + at * pace] = 0;
    for (int64_t row = 0; row < s->sizes[OUT_ROW]; row++) {
        for (int64_t column = 0; column < s->sizes[OUT_COLUMN]; column++) {
            const float *gradient = gradients + row * from[OUT_ROW] + column * from[OUT_COLUMN];
            const int64_t *position = positions + row * noted[OUT_ROW] + column * noted[OUT_COLUMN];
            for (int64_t i = 0; i < count; i++) {
                int64_t at = position[i * noted_lane];
                if ((uint64_t)at < (uint64_t)area)
                    result[at * pace + i * lane] += gradient[i * from_lane];
            }
        }
    }
}

void VARIANT(run_unpool)(int64_t begin, int64_t end, void *context) {
    const step_run *run = context;
    for (int64_t item = begin, offsets[STEP_OPERANDS] = {0}; item < end; item++) {
        int64_t count = find_planes(run->step, item, offsets);
        unpool_planes(run->step, (float *)run->data[0] + offsets[0],
                      (const float *)run->data[1] + offsets[1],
                      (const int64_t *)run->data[2] + offsets[2], count);
    }
}
