/* grad_squares: the sum over examples of each element's square. */
#include "factors/statistic.h"

#include <batchlift/ops.h>
#include <batchlift/statistics.h>
#include <math.h>

/* The square of a sum of several products has terms that cancel, so such a gradient is formed. */
static cost squares_cost(factor_sizes s, double width) {
    (void)width;
    if (s.positions > 1 || (s.positions > 0 && s.lookups > 0))
        return (cost){INFINITY};
    return (cost){s.positions * s.rows * s.columns + ELEMENT_COST * factor_elements(s),
                  factor_elements(s)};
}

static bl_value squared(bl_value factor) {
    return bl_flatten(bl_mul(factor, factor), 0, 1);
}

static bl_value squares_of(const chunk *c, bl_value pieces, bl_value param) {
    if (is_none(pieces))
        return bl_zeros_like(param, real_dtype(summing_dtype(param)));
    if (!suits_factors(&c->asked->kind->costs, pieces, param, 1)) {
        bl_value rows = formed_rows(pieces, param), sums = bl_sum(bl_mul(rows, rows), 0);
        return is_complex(param) ? bl_sum(bl_reshape(sums, BL_TUPLE(bl_numel(param), 2)), 1) : sums;
    }
    factored f = UNPACK(factored, pieces);
    if (is_none(f.left))
        return bl_embedding_dense_backward(squared(f.values), bl_flatten(f.rows),
                                           bl_numel(param) / bl_size(f.values, 2), -1, false);
    f = balanced(f);
    return bl_mm(bl_t(squared(f.left)), squared(f.right));
}

static bl_value sum_squares(const chunk *c) {
    bl_value *sums = scratch(item_count(c->params), sizeof *sums);
    if (!sums)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(c->params); i++) {
        bl_value param = items_of(c->params)[i];
        bl_scope scope = bl_enter();
        sums[i] = bl_leave(
            scope, bl_reshape(squares_of(c, items_of(c->pieces)[i], param), bl_shape(param)));
    }
    return PACK(chunk_result, BL_NONE, with_items(c->params, sums));
}

static bl_value finish_squares(const batch *b, tally found) {
    return BL_TUPLE(finished_sums(b, found.sums), rows_in_order(found.aux));
}

static const statistic squares = {"grad_squares",        {squares_cost, .forms_in_turn = true},
                                  .has_sums = true,      .read = read_batch,
                                  .reduce = sum_squares, .finish = finish_squares};

bl_value bl_grad_squares_with(bl_value loss, const bl_clip_options *options) {
    return statistic_function(&squares, loss, BL_NONE, options);
}
