/* Norms and weighted sums of gradients, from their factors where they have any. */
#include "factors/recipe.h"

#include <batchlift/ops.h>
#include <float.h>

static bl_value working_dtype(bl_value param) {
    if (dtype_size(param) > (is_complex(param) ? sizeof(float) : 2))
        return bl_dtype_of(param);
    return is_complex(param) ? BL_COMPLEX64 : BL_FLOAT32;
}

bl_value norm_dtype(bl_value params) {
    for (size_t i = 0; i < item_count(params); i++)
        if (dtype_size(items_of(params)[i]) / (1 + is_complex(items_of(params)[i])) ==
            sizeof(double))
            return BL_FLOAT64;
    return BL_FLOAT32;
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

bl_value piece_of(const gradient_recipe *how, bl_value output, bl_value param) {
    if (how->method == AS_RECORDED)
        return output;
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
        factors_of(&how->terms[i], items_of(output) + 2 * i, working_dtype(param),
                   (lookup ? rows : lefts) + place, (lookup ? values : rights) + place);
    }
    bl_value left = joined(products, lefts), right = joined(products, rights);
    if (how->method == MULTIPLIED)
        return bl_mm(bl_t(left), right);
    return PACK(factored, left, right, joined(lookups, rows), joined(lookups, values));
}

/* One example's norm --------------------------------------------------------------------------- */

static bl_value norm_of(bl_value x) {
    return bl_linalg_vector_norm(cast(x, working_dtype(x)));
}

/* The nonzero rows of the lookups' gradient, and zeros: values that go to one row are added up. */
static bl_value merged_rows(bl_value rows, bl_value values) {
    bl_value places = bl_searchsorted(bl_at(bl_sort(rows), 0), rows);
    return bl_embedding_dense_backward(values, places, bl_size(rows, 0), -1, false);
}

/* The square of the norm is the sum of the inner products of all pairs of positions' outer
 * products, (l . l')(r . r'). That sum can cancel, and loses twice the digits that the gradient
 * does. So it is taken in double precision, and raised by a bound on its rounding error. */
static bl_value norm_by_gram(factored f) {
    bl_value left = cast(f.left, BL_FLOAT64), right = cast(f.right, BL_FLOAT64);
    bl_value pairs = bl_mul(bl_mm(left, bl_t(left)), bl_mm(right, bl_t(right)));
    bl_value square = bl_sum(bl_sum(pairs, 1)), uncancelled = bl_sum(bl_sqrt(bl_diagonal(pairs)));
    int64_t roundings = bl_size(left, 1) + bl_size(right, 1) + 2 * bl_size(left, 0);
    if (!is_none(f.rows)) {
        bl_value rows = f.rows, values = cast(f.values, BL_FLOAT64);
        bl_value crossed = bl_mul(bl_index_select(left, 1, rows), bl_mm(right, bl_t(values)));
        square = bl_add(bl_add(square, bl_sum(bl_sum(crossed, 1)), 2),
                        bl_square(norm_of(merged_rows(rows, values))));
        uncancelled = bl_add(uncancelled, bl_sum(bl_linalg_vector_norm(values, 2, 1)));
        roundings += 2 * bl_size(rows, 0);
    }
    return bl_sqrt(bl_add(square, bl_square(uncancelled), (double)roundings * DBL_EPSILON));
}

static bl_value norm_of_piece(bl_value piece) {
    factored f = UNPACK(factored, piece);
    if (!is_tuple(piece))
        return norm_of(piece);
    if (is_none(f.left))
        return norm_of(merged_rows(f.rows, f.values));
    if (is_none(f.rows) && bl_size(f.left, 0) == 1)
        return bl_mul(norm_of(f.left), norm_of(f.right));
    return norm_by_gram(f);
}

bl_value norm_of_pieces(bl_value pieces, bl_value params) {
    TRY(pieces);
    bl_value dtype = norm_dtype(params), *norms = scratch(item_count(pieces), sizeof *norms);
    if (!norms)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < item_count(pieces); i++) {
        if (is_none(items_of(pieces)[i]))
            continue;
        bl_scope scope = bl_enter();
        norms[count++] = bl_leave(scope, cast(norm_of_piece(items_of(pieces)[i]), dtype));
    }
    return count ? norm_of(bl_stack(bl_tuple(count, norms)))
                 : bl_new_zeros(bl_at(params, 0), BL_EMPTY, dtype);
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
    bl_value dtype = working_dtype(param);
    if (is_none(pieces))
        return bl_zeros_like(param, dtype);
    weights = cast(weights, dtype);
    if (is_tuple(pieces))
        return bl_reshape(sum_of_factors(UNPACK(factored, pieces), param, weights, kept),
                          bl_shape(param));
    bl_value rows =
        bl_reshape(cast(pieces, dtype), BL_TUPLE(bl_size(weights, 0), 1, bl_numel(param)));
    return bl_reshape(bl_mm(bl_unsqueeze(weights, 0), all_positions(rows, BL_NONE, kept)),
                      bl_shape(param));
}
