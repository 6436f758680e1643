#include "factors/inner.h"

#include <batchlift/ops.h>

/* A sum over pairs of positions can cancel, and then loses twice the digits that the gradients do.
 * So unless it has one term, it is taken in double precision. */
cost inner_product_cost(factor_sizes s, double width) {
    double terms = s.positions + s.lookups, pairs = width * terms * terms;
    double products = width * s.positions * s.positions * s.rows + pairs * s.columns;
    return (cost){products * (terms > 1 ? DOUBLE_COST : 1) + 2 * ELEMENT_COST * pairs, 6 * pairs,
                  .formed = width};
}

static const factor_costs costs = {inner_product_cost};

/* Joining batches of pieces -------------------------------------------------------------------- */

static bl_value pieces_at(bl_value all, size_t batch, size_t param) {
    return bl_at(UNPACK(gradients, items_of(all)[batch]).pieces, param);
}

static int64_t count_at(bl_value all, size_t batch) {
    return bl_as_int(UNPACK(gradients, items_of(all)[batch]).count);
}

static int64_t total_count(bl_value all) {
    int64_t total = 0;
    for (size_t k = 0; k < item_count(all); k++)
        total += count_at(all, k);
    return total;
}

/* One batch from `parts`, in which what is none or has fewer along dim 1 is filled with zeros. */
static bl_value joined(bl_value all, bl_value *parts) {
    bl_value longest = BL_NONE;
    for (size_t k = 0; k < item_count(all); k++) {
        TRY(parts[k]);
        if (!is_none(parts[k]) && (is_none(longest) || bl_size(parts[k], 1) > bl_size(longest, 1)))
            longest = parts[k];
    }
    if (is_none(longest) || item_count(all) == 1)
        return longest;
    dims sizes = sizes_of(longest);
    for (size_t k = 0; k < item_count(all); k++) {
        sizes.at[0] = count_at(all, k);
        int64_t lack = is_none(parts[k]) ? 0 : sizes.at[1] - bl_size(parts[k], 1);
        if (is_none(parts[k]))
            parts[k] = bl_new_zeros(longest, dims_value(&sizes));
        else if (lack > 0)
            parts[k] = bl_constant_pad_nd(parts[k], sizes.count == 3 ? BL_TUPLE(0, 0, 0, lack)
                                                                     : BL_TUPLE(0, lack));
    }
    return bl_cat(bl_tuple(item_count(all), parts));
}

/* Whether all have factors of a matrix with `*columns`, which is 0 until one is met. */
static bool all_factored(bl_value all, size_t index, int64_t *columns) {
    for (size_t k = 0; k < item_count(all); k++) {
        bl_value pieces = pieces_at(all, k, index);
        if (is_none(pieces))
            continue;
        if (!is_tuple(pieces) || (*columns && *columns != columns_of(UNPACK(factored, pieces))))
            return false;
        *columns = columns_of(UNPACK(factored, pieces));
    }
    return true;
}

/* The pieces of a parameter as one batch, which is formed unless `keeps_factors`. */
static bl_value joined_pieces(bl_value all, size_t index, bl_value param, bool keeps_factors) {
    bl_value *parts = scratch(item_count(all), sizeof *parts), members[4];
    if (!parts)
        return OUT_OF_MEMORY;
    for (size_t m = 0; m < (keeps_factors ? COUNT_OF(members) : 1); m++) {
        for (size_t k = 0; k < item_count(all); k++) {
            bl_value pieces = pieces_at(all, k, index);
            parts[k] = is_none(pieces) ? pieces
                       : keeps_factors ? bl_at(pieces, m)
                                       : formed_rows(pieces, param);
        }
        TRY(members[m] = joined(all, parts));
    }
    if (!keeps_factors || (is_none(members[0]) && is_none(members[2])))
        return members[0];
    return bl_tuple(COUNT_OF(members), members);
}

/* Products ------------------------------------------------------------------------------------- */

/* [A, S, n] with [B, T, n] -> [A*S, B*T]. Row numbers, [A, S] or [B, T], stand for one-hot rows. */
static bl_value pairwise(bl_value a, bl_value b) {
    a = bl_flatten(a, 0, 1), b = bl_flatten(b, 0, 1);
    if (bl_rank(a) == 1)
        return bl_rank(b) == 1 ? bl_eq(bl_unsqueeze(a, 1), b) : bl_t(bl_index_select(b, 1, a));
    return bl_rank(b) == 1 ? bl_index_select(a, 1, b) : bl_mm(a, bl_t(b));
}

/* Each side is (left or rows, right or values). Adds [A, B] to `sum`, which may be none. */
static bl_value add_pairs(bl_value sum, const bl_value *a, const bl_value *b) {
    if (is_none(a[0]) || is_none(b[0]))
        return sum;
    bl_value pairs = bl_mul(pairwise(a[0], b[0]), pairwise(a[1], b[1]));
    pairs = bl_reshape(
        pairs, BL_TUPLE(bl_size(a[0], 0), bl_size(a[0], 1), bl_size(b[0], 0), bl_size(b[0], 1)));
    pairs = bl_sum(bl_sum(pairs, 3), 1);
    return is_none(sum) ? pairs : bl_add(sum, pairs);
}

static bool has_one_product(factored f) {
    return is_none(f.rows) && bl_size(f.left, 1) == 1;
}

static factored prepared(factored f, bool is_simple) {
    if (is_simple)
        return balanced(f);
    return (factored){in_double_precision(f.left), in_double_precision(f.right), f.rows,
                      in_double_precision(f.values)};
}

static bl_value from_factors(bl_value these, bl_value those) {
    factored a = UNPACK(factored, these), b = UNPACK(factored, those);
    bool is_simple = has_one_product(a) && has_one_product(b);
    a = prepared(a, is_simple);
    b = these.bits == those.bits ? a : prepared(b, is_simple);
    const bl_value ours[] = {a.left, a.right, a.rows, a.values};
    const bl_value theirs[] = {b.left, b.right, b.rows, b.values};
    bl_value sum = add_pairs(add_pairs(BL_NONE, ours, theirs), ours, theirs + 2);
    return add_pairs(add_pairs(sum, ours + 2, theirs), ours + 2, theirs + 2);
}

/* None stands for zeros. */
static bl_value products_for(bl_value these, bl_value those, size_t index, bl_value param) {
    int64_t columns = 0;
    bool is_square = these.bits == those.bits;
    bool has_factors = all_factored(these, index, &columns) && all_factored(those, index, &columns);
    bl_value a = joined_pieces(these, index, param, has_factors);
    bl_value b = is_square ? a : joined_pieces(those, index, param, has_factors);
    TRY(a);
    TRY(b);
    if (is_none(a) || is_none(b))
        return BL_NONE;
    if (suits_factors(&costs, a, param, (double)total_count(those)) &&
        suits_factors(&costs, b, param, (double)total_count(these)))
        return from_factors(a, b);
    a = has_factors ? formed_rows(a, param) : a;
    b = is_square ? a : has_factors ? formed_rows(b, param) : b;
    return bl_mm(a, bl_t(b));
}

bl_value inner_products(bl_value these, bl_value those, bl_value params) {
    TRY(these);
    TRY(those);
    bl_value dtype = norm_dtype(params);
    bl_value sum =
        bl_new_zeros(items_of(params)[0], BL_TUPLE(total_count(these), total_count(those)), dtype);
    bl_scope scope = bl_enter();
    for (size_t i = 0; i < item_count(params) && !bl_failed(sum) && bl_numel(sum) > 0; i++) {
        bl_value own = products_for(these, those, i, items_of(params)[i]);
        sum = bl_carry(scope, is_none(own) ? sum : bl_add(sum, cast(own, dtype)));
    }
    return bl_leave(scope, sum);
}
