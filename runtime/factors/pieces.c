/* Makes pieces, forms them, and takes their weighted sums. */
#include "factors/pieces.h"

#include "value/tree.h"

#include <batchlift/ops.h>
#include <float.h>

bl_value summing_dtype(bl_value tensor) {
    if (dtype_size(tensor) > (is_complex(tensor) ? sizeof(float) : 2))
        return bl_dtype_of(tensor);
    return is_complex(tensor) ? BL_COMPLEX64 : BL_FLOAT32;
}

bl_value real_dtype(bl_value dtype) {
    if (!is_complex(dtype))
        return dtype;
    size_t part = dtype_size(dtype) / 2;
    return part == sizeof(double) ? BL_FLOAT64 : part == sizeof(float) ? BL_FLOAT32 : BL_FLOAT16;
}

bl_value norm_dtype(bl_value params) {
    for (size_t i = 0; i < item_count(params); i++)
        if (bl_same(real_dtype(bl_dtype_of(items_of(params)[i])), BL_FLOAT64))
            return BL_FLOAT64;
    return BL_FLOAT32;
}

bl_value in_double_precision(bl_value x) {
    return is_complex(x) ? cast(x, BL_COMPLEX128) : is_floating(x) ? cast(x, BL_FLOAT64) : x;
}

/* One example's factors ------------------------------------------------------------------------ */

/* What the kernel sees at each position of `outputs`: [N, I, size...] -> [N, position..., I,
 * kernel...]. */
static bl_value patches(const term *t, bl_value images, bl_value outputs) {
    int spatial = (int)bl_rank(images) - 2;
    dims pad = {0};
    bool padded = false;
    for (int i = spatial; i-- > 0;) {
        dims_append(&pad, t->kernel[i].padding);
        dims_append(&pad, t->kernel[i].padding);
        padded |= t->kernel[i].padding != 0;
    }
    bl_value view = padded ? bl_constant_pad_nd(images, dims_value(&pad)) : images;
    for (int i = 0; i < spatial; i++) {
        int64_t span = (t->kernel[i].size - 1) * t->kernel[i].dilation + 1;
        view = bl_unfold(view, i + 2, span, t->kernel[i].stride);
        view = bl_slice(view, -1, 0, span, t->kernel[i].dilation);
        view = bl_narrow(view, i + 2, 0, bl_size(outputs, i + 2));
    }
    return bl_movedim(view, 1, spatial + 1);
}

/* Sets the two factors of a term. */
static void factors_of(const term *t, const bl_value *operands, bl_value dtype, bl_value *left,
                       bl_value *right) {
    bl_value first = operands[0], second = cast(operands[1], dtype);
    if (t->kind == TERM_PRODUCT) {
        first = bl_reshape(first, BL_TUPLE(t->stack, -1, t->positions / t->stack));
        first = bl_transpose(first, 1, 2);
    } else if (t->kind == TERM_CONVOLUTION) {
        second = patches(t, second, first);
        first = bl_movedim(first, 1, -1);
    }
    second = bl_reshape(second, BL_TUPLE(t->positions, -1));
    second = t->scale == 1 ? second : bl_mul(second, t->scale);
    if (t->kind == TERM_LOOKUP) {
        first = bl_remainder(cast(bl_reshape(first, t->positions), BL_INT64), t->rows);
        if (t->skipped_row >= 0)
            second = bl_where(bl_unsqueeze(bl_eq(first, t->skipped_row), 1), 0, second);
    } else {
        first = cast(bl_reshape(first, BL_TUPLE(t->positions, -1)), dtype);
    }
    *left = t->flipped ? second : first;
    *right = t->flipped ? first : second;
}

static bl_value joined(size_t count, const bl_value *factors) {
    return count == 0 ? BL_NONE : count == 1 ? factors[0] : bl_cat(bl_tuple(count, factors));
}

/* Adds up the values that go to one row, so that the norm and the sum see the same rounding, and
 * nothing is left to cancel among other examples' values. */
static void merge_rows(factored *f) {
    bl_value sorted = bl_at(bl_sort(f->rows), 0), places = bl_searchsorted(sorted, f->rows);
    f->values = bl_embedding_dense_backward(f->values, places, bl_size(sorted, 0), -1, false);
    f->rows = sorted;
}

bl_value piece_of(const gradient_recipe *how, bl_value output, bl_value param) {
    if (!how || how->method == AS_RECORDED)
        return bl_flatten(output);
    size_t count = how->term_count;
    if (count == 0)
        return BL_NONE;
    /* A sum of terms is one term over all their positions. */
    bl_value *factors = scratch(4 * count, sizeof *factors);
    if (!factors)
        return OUT_OF_MEMORY;
    bl_value *lefts = factors, *rights = lefts + count, *rows = rights + count,
             *values = rows + count;
    size_t products = 0, lookups = 0;
    for (size_t i = 0; i < count; i++) {
        bool lookup = how->terms[i].kind == TERM_LOOKUP;
        size_t place = lookup ? lookups++ : products++;
        factors_of(&how->terms[i], items_of(output) + 2 * i, summing_dtype(param),
                   (lookup ? rows : lefts) + place, (lookup ? values : rights) + place);
    }
    factored f = {joined(products, lefts), joined(products, rights), joined(lookups, rows),
                  joined(lookups, values)};
    if (how->method == MULTIPLIED)
        return bl_flatten(bl_mm(bl_t(f.left), f.right));
    if (lookups)
        merge_rows(&f);
    return PACK(factored, f.left, f.right, f.rows, f.values);
}

/* A batch of pieces ---------------------------------------------------------------------------- */

int64_t columns_of(factored f) {
    return bl_size(is_none(f.left) ? f.values : f.right, 2);
}

static bl_value first_dims_merged(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_flatten(leaf, 0, 1);
}

bl_value as_one_batch(bl_value tree) {
    return tree_map(tree, first_dims_merged, NULL);
}

bool suits_factors(const factor_costs *costs, bl_value pieces, bl_value param, double width) {
    if (!is_tuple(pieces))
        return false;
    factored f = UNPACK(factored, pieces);
    factor_sizes sizes = {.columns = (double)columns_of(f),
                          .positions = is_none(f.left) ? 0 : (double)bl_size(f.left, 1),
                          .lookups = is_none(f.rows) ? 0 : (double)bl_size(f.rows, 1)};
    sizes.rows = (double)bl_numel(param) / sizes.columns;
    return prefers_factors(costs, sizes, width);
}

bl_value real_rows(bl_value tensors, bl_value param) {
    bl_value rows = cast(tensors, summing_dtype(param));
    rows = is_complex(rows) ? bl_view_as_real(bl_resolve_conj(rows)) : rows;
    return bl_reshape(rows,
                      BL_TUPLE(bl_size(tensors, 0), bl_numel(param) * (1 + is_complex(param))));
}

bl_value formed_rows(bl_value pieces, bl_value param) {
    if (!is_tuple(pieces))
        return real_rows(pieces, param);
    factored f = UNPACK(factored, pieces);
    bl_value products = is_none(f.left) ? BL_NONE : bl_bmm(bl_transpose(f.left, 1, 2), f.right);
    if (is_none(f.rows))
        return bl_flatten(products, 1);
    int64_t size = bl_size(f.rows, 0), rows = bl_numel(param) / bl_size(f.values, 2);
    bl_value starts = bl_mul(bl_arange(size, BL_INT64, BL_NONE, bl_device_of(f.rows)), rows);
    bl_value places = bl_flatten(bl_add(f.rows, bl_unsqueeze(starts, 1)));
    bl_value values = bl_flatten(f.values, 0, 1);
    bl_value all = is_none(products)
                       ? bl_embedding_dense_backward(values, places, size * rows, -1, false)
                       : bl_index_add(bl_flatten(products, 0, 1), 0, places, values);
    return bl_reshape(all, BL_TUPLE(size, bl_numel(param)));
}

factored balanced(factored f) {
    bl_value largest = bl_clamp_min(bl_amax(bl_abs(f.right), 2, true), FLT_MIN);
    return (factored){bl_mul(f.left, largest), bl_div(f.right, largest), BL_NONE, BL_NONE};
}

/* A batch's sum -------------------------------------------------------------------------------- */

/* [B, T, n] -> [B*T, n], scaled by `weights` and masked by `kept` unless those are none. */
static bl_value all_positions(bl_value factor, bl_value weights, bl_value kept) {
    if (!is_none(weights))
        factor = bl_mul(factor, bl_reshape(weights, BL_TUPLE(-1, 1, 1)));
    if (!is_none(kept))
        factor = bl_where(bl_reshape(kept, BL_TUPLE(-1, 1, 1)), factor, 0);
    return bl_flatten(factor, 0, 1);
}

static bl_value sum_of_factors(factored f, bl_value param, bl_value weights, bl_value kept) {
    bl_value left = f.left, right = f.right, sum = BL_NONE;
    if (!is_none(left)) {
        bool narrower = bl_size(left, 2) < bl_size(right, 2);
        sum = bl_mm(bl_t(all_positions(left, narrower ? weights : BL_NONE, kept)),
                    all_positions(right, narrower ? BL_NONE : weights, kept));
    }
    if (is_none(f.rows))
        return sum;
    bl_value values = all_positions(f.values, weights, kept);
    bl_value looked_up = bl_embedding_dense_backward(
        values, bl_flatten(f.rows), bl_numel(param) / bl_size(values, 1), -1, false);
    return is_none(sum) ? looked_up : bl_add(sum, looked_up);
}

bl_value weighted_sum(bl_value pieces, bl_value param, bl_value weights, bl_value kept) {
    bl_value dtype = summing_dtype(param);
    if (is_none(pieces))
        return bl_zeros_like(param, dtype);
    weights = cast(weights, dtype);
    if (is_tuple(pieces))
        return bl_reshape(sum_of_factors(UNPACK(factored, pieces), param, weights, kept),
                          bl_shape(param));
    bl_value rows = all_positions(bl_unsqueeze(cast(pieces, dtype), 1), BL_NONE, kept);
    return bl_reshape(bl_mm(bl_unsqueeze(weights, 0), rows), bl_shape(param));
}

/* A batch of one example, in double precision. */
static bl_value only(bl_value x, int64_t example) {
    if (is_none(x))
        return x;
    return in_double_precision(bl_narrow(x, 0, example, 1));
}

bl_value formed_gradient(bl_value pieces, int64_t example, bl_value param) {
    if (is_none(pieces))
        return bl_zeros_like(param, BL_FLOAT64);
    if (!is_tuple(pieces))
        return bl_reshape(only(pieces, example), bl_shape(param));
    factored f = UNPACK(factored, pieces);
    f = (factored){only(f.left, example), only(f.right, example), only(f.rows, example),
                   only(f.values, example)};
    return bl_reshape(sum_of_factors(f, param, BL_NONE, BL_NONE), bl_shape(param));
}
