#include "coverage/trackers/derivatives/compositions.h"

#include "coverage/command/device.h"
#include "coverage/trackers/derivatives/hlo_ops.h"

#include "value/tensor.h"

#include <batchlift/batchlift.h>
#include <math.h>

bl_value divide(bl_value x, bl_value y) {
    return is_floating(x) || is_complex(x) ? bl_div(x, y) : bl_div(x, y, "trunc");
}

bl_value maximum(bl_value x, bl_value y) {
    if (!is_floating(x))
        return bl_maximum(x, y);
    /* The mean of two zeros is -0 only if both are, and has maximum's derivative at a tie. */
    bl_value zeros = bl_logical_and(bl_eq(x, 0), bl_eq(y, 0));
    return bl_where(zeros, bl_mul(bl_add(x, y), 0.5), bl_maximum(x, y));
}

bl_value minimum(bl_value x, bl_value y) {
    return is_floating(x) ? bl_neg(maximum(bl_neg(x), bl_neg(y))) : bl_minimum(x, y);
}

static int64_t bit_count(bl_value x) {
    return 8 * (int64_t)dtype_size(x);
}

static bl_value signed_bits(bl_value x) {
    bl_value dtype = bl_dtype(bl_as_string(format_string("int%d", (int)bit_count(x))));
    return bl_view(bl_detach(x), dtype);
}

/* A negative float's bits count its magnitude, so all but the sign are flipped. */
bl_value total_order(bl_value x) {
    if (!is_floating(x))
        return x;
    bl_value bits = signed_bits(x);
    return bl_where(bl_lt(bits, 0), bl_bitwise_xor(bits, INT64_MAX >> (64 - bit_count(x))), bits);
}

bl_value shift_right_arithmetic(bl_value x, bl_value count) {
    return bl_view(bl_bitwise_right_shift(signed_bits(x), signed_bits(count)), bl_dtype_of(x));
}

/* Clears the copies of the sign that an arithmetic shift brings in. */
bl_value shift_right_logical(bl_value x, bl_value count) {
    bl_value bits = signed_bits(x), n = signed_bits(count);
    bl_value kept = bl_where(bl_lt(n, 0), 0, bl_rsub(bl_clamp(n, 0, bit_count(x)), bit_count(x)));
    bl_value copies = bl_bitwise_left_shift(bl_bitwise_right_shift(bits, bit_count(x) - 1), kept);
    return bl_view(bl_bitwise_xor(bl_bitwise_right_shift(bits, n), copies), bl_dtype_of(x));
}

bl_value zeta(bl_value x, bl_value q) {
    return bl_where(bl_logical_and(bl_gt(x, 1), bl_isposinf(q)), 0, bl_special_zeta(x, q));
}

/* Digamma, or (-1)^(n + 1) n! zeta(n + 1, x). */
bl_value polygamma(bl_value n, bl_value x) {
    bl_value order = cast(bl_add(bl_clamp_min(n, 1), 1), x);
    bl_value factor = bl_mul(bl_pow(-1, order), bl_exp(bl_lgamma(order)));
    bl_value result = bl_where(bl_eq(n, 0), bl_digamma(x), bl_mul(factor, zeta(order, x)));
    return bl_where(bl_eq(n, bl_abs(bl_floor(n))), result, (double)NAN);
}

bl_value normalize(bl_value x, bl_value mean, bl_value variance) {
    return bl_mul(bl_sub(x, mean), bl_rsqrt(bl_add(variance, EPSILON)));
}

bl_value batch_norm_grad(bl_value x, bl_value scale, bl_value mean, bl_value variance,
                         bl_value cotangent) {
    bl_value unit = normalize(x, mean, variance), product = bl_mul(cotangent, unit);
    bl_value centred = bl_sub(cotangent, bl_mul(unit, bl_mean(product, 0)));
    return BL_TUPLE(bl_mul(normalize(centred, bl_mean(cotangent, 0), variance), scale),
                    bl_sum(product, 0), bl_sum(cotangent, 0));
}

bl_value integers(bl_value tensor) {
    dims read = {(int)bl_numel(tensor)};
    if (bl_numel(tensor) > BL_MAX_RANK)
        return fail_kind(tensor, "a list of sizes", "no longer than the largest rank");
    TRY(bl_read(tensor, BL_INT64, read.at, (size_t)read.count));
    return dims_value(&read);
}

bl_value split_columns(bl_value x) {
    return bl_movedim(bl_unflatten(x, 1, BL_TUPLE(bl_axis_size(HLO_AXIS), -1)), 1, 0);
}

static int64_t positive_part(int64_t number) {
    return number > 0 ? number : 0;
}

bl_value pad(bl_value x, bl_value value, bl_value low, bl_value high, bl_value interior) {
    for (int dim = 0; dim < bl_rank(x); dim++) {
        int64_t before = bl_as_int(bl_at(low, dim)), after = bl_as_int(bl_at(high, dim));
        int64_t step = bl_as_int(bl_at(interior, dim)) + 1, start = positive_part(before);
        dims sizes = sizes_of(x);
        int64_t span = positive_part((sizes.at[dim] - 1) * step + 1);
        sizes.at[dim] = start + span + positive_part(after);
        x = bl_slice_scatter(bl_repeat(value, dims_value(&sizes)), x, dim, start, start + span,
                             step);
        x = bl_narrow(x, dim, positive_part(-before), before + span + after);
    }
    return x;
}

bl_value convolve(bl_value x, bl_value kernel, bl_value padding) {
    bl_value low = BL_TUPLE(0, bl_at(padding, 0), bl_at(padding, 2), 0);
    bl_value high = BL_TUPLE(0, bl_at(padding, 1), bl_at(padding, 3), 0);
    x = pad(x, bl_new_zeros(x, BL_EMPTY), low, high, BL_TUPLE(0, 1, 1, 0));
    kernel = bl_permute(kernel, BL_TUPLE(3, 2, 0, 1));
    return bl_movedim(bl_conv2d(bl_movedim(x, 3, 1), kernel, BL_NONE, 4), 1, 3);
}

static bl_value positions_from(bl_value starts, int64_t length) {
    return bl_add(bl_unsqueeze(starts, -1), placed(bl_arange(length)));
}

bl_value window(bl_value x, int dim, bl_value starts, int64_t length) {
    return positions_from(bl_clamp(cast(starts, BL_INT64), 0, bl_size(x, dim) - length), length);
}

bl_value gather(bl_value x, bl_value starts, bl_value sizes) {
    bl_value a = window(x, 0, bl_select(starts, -1, 1), 1);
    bl_value b = window(x, 1, bl_select(starts, -1, 0), bl_as_int(bl_at(sizes, 1)));
    return bl_index(bl_narrow(x, 2, 0, bl_at(sizes, 2)), BL_TUPLE(a, b));
}

static bl_value is_inside(bl_value x, int dim, bl_value positions) {
    return bl_logical_and(bl_ge(positions, 0), bl_lt(positions, bl_size(x, dim)));
}

/* [A, B, C] -> [A * B + 1, C]: the extra row takes the updates that are dropped. */
bl_value scatter(bl_value x, bl_value starts, bl_value updates, const char *how) {
    starts = cast(starts, BL_INT64);
    bl_value a = positions_from(bl_select(starts, -1, 1), 1);
    bl_value b = positions_from(bl_select(starts, -1, 0), bl_size(updates, -2));
    int64_t count = bl_size(x, 0) * bl_size(x, 1);
    bl_value inside = bl_logical_and(is_inside(x, 0, a), is_inside(x, 1, b));
    bl_value targets = bl_where(inside, bl_add(b, a, bl_size(x, 1)), count);
    updates = bl_flatten(updates, 0, -2);
    targets = bl_expand_as(bl_reshape(targets, BL_TUPLE(-1, 1)), updates);
    bl_value rows = bl_constant_pad_nd(bl_flatten(x, 0, 1), BL_TUPLE(0, 0, 0, 1), 1);
    rows = bl_scatter_reduce(rows, 0, targets, updates, how);
    return bl_reshape_as(bl_narrow(rows, 0, 0, count), x);
}

/* The padding repeats the last row, so it is never the first maximum. */
bl_value select_and_scatter(bl_value x, bl_value source, bl_value initial) {
    bl_value padded = bl_cat(BL_TUPLE(x, bl_narrow(x, 0, -1, 1)));
    bl_value offsets = bl_argmax(bl_unfold(padded, 0, 3, 2), -1);
    bl_value starts = bl_unsqueeze(placed(bl_arange(bl_size(offsets, 0))), 1);
    return bl_scatter_add(bl_repeat(initial, bl_shape(x)), 0, bl_add(offsets, starts, 2), source);
}

static bl_value descending_order(bl_value keys, int dim) {
    return bl_argsort_stable(keys, true, dim, true);
}

bl_value sorted_by(bl_value x, bl_value keys, int dim) {
    return bl_gather(x, dim, descending_order(keys, dim));
}

bl_value top_k(bl_value x, int k) {
    bl_value positions = bl_narrow(descending_order(total_order(x), -1), -1, 0, k);
    return BL_TUPLE(bl_gather(x, -1, positions), cast(positions, BL_INT32));
}
