/* grad_dots: the inner products of each gradient with Q given directions. */
#include "factors/statistic.h"

#include "value/tree.h"

#include <batchlift/ops.h>
#include <batchlift/statistics.h>
#include <math.h>

static cost dots_cost(factor_sizes s, double width) {
    double elements = width * (s.positions * fmin(s.rows, s.columns) + s.lookups * s.columns);
    return (cost){width * s.positions * s.rows * s.columns + ELEMENT_COST * elements, elements,
                  .formed = width};
}

static bl_value check_directions(bl_value param, bl_value given, const tree_path *path,
                                 void *context) {
    batch *b = context;
    dims sizes = sizes_of(param);
    bool has_count = is_tensor(given) && bl_rank(given) > 0;
    b->width = b->width < 0 && has_count ? (double)bl_size(given, 0) : b->width;
    dims_insert(&sizes, 0, (int64_t)b->width);
    if (!has_count || !bl_same(bl_shape(given), dims_value(&sizes)) ||
        !(is_complex(given) ? is_complex(param) : is_floating(given)))
        return fail("grad_dots: directions%s is %s, but must be like the parameter, %s, after a "
                    "leading dim that all directions share",
                    path_text(path), describe(given), describe(param));
    return given;
}

static bl_value read_dots(batch *b, bl_value args) {
    if (item_count(args) < 3)
        return fail("grad_dots takes the parameters, the directions and then a batch, not %s",
                    describe(args));
    TRY(read_batch(b, tuple_without(args, 1)));
    bl_value params = items_of(args)[0];
    TRY(b->operands = tree_leaves_like(params, items_of(args)[1], "grad_dots: directions"));
    b->width = -1;
    return tree_map_prefix(params, items_of(args)[1], "directions", check_directions, b);
}

/* [Q, B*T, n] with [B, T, n] -> [B, Q] */
static bl_value contracted(bl_value taken, bl_value factor) {
    bl_value products = bl_mul(taken, bl_flatten(factor, 0, 1));
    bl_value sums = bl_reshape(bl_sum(products, 2),
                               BL_TUPLE(bl_size(taken, 0), bl_size(factor, 0), bl_size(factor, 1)));
    return bl_t(bl_sum(sums, 2));
}

/* The directions, [Q, rows, columns], first meet the wider factor, which leaves less. */
static bl_value product_dots(factored f, bl_value directions) {
    int64_t count = bl_size(directions, 0), rows = bl_size(f.left, 2);
    if (rows > bl_size(f.right, 2)) {
        bl_value left = bl_expand(bl_flatten(f.left, 0, 1), BL_TUPLE(count, -1, -1));
        return contracted(bl_bmm(left, directions), f.right);
    }
    bl_value taken = bl_mm(bl_flatten(f.right, 0, 1), bl_t(bl_flatten(directions, 0, 1)));
    return contracted(bl_transpose(bl_reshape(taken, BL_TUPLE(-1, count, rows)), 0, 1), f.left);
}

static bl_value dots_of(const chunk *c, bl_value pieces, bl_value param, bl_value directions) {
    int64_t count = bl_size(directions, 0);
    directions = real_rows(directions, param);
    if (!suits_factors(&c->asked->kind->costs, pieces, param, (double)count))
        return bl_mm(formed_rows(pieces, param), bl_t(directions));
    factored f = UNPACK(factored, pieces);
    int64_t columns = columns_of(f);
    directions = bl_reshape(directions, BL_TUPLE(count, -1, columns));
    bl_value dots = is_none(f.left) ? BL_NONE : product_dots(f, directions);
    if (is_none(f.rows))
        return dots;
    bl_value looked_up = contracted(bl_index_select(directions, 1, bl_flatten(f.rows)), f.values);
    return is_none(dots) ? looked_up : bl_add(dots, looked_up);
}

static bl_value take_dots(const chunk *c) {
    int64_t count = bl_size(items_of(c->operands)[0], 0);
    bl_value dots =
        bl_new_zeros(items_of(c->params)[0], BL_TUPLE(c->size, count), norm_dtype(c->params));
    for (size_t i = 0; count > 0 && i < item_count(c->params); i++) {
        if (is_none(items_of(c->pieces)[i]))
            continue;
        bl_scope scope = bl_enter();
        dots =
            bl_leave(scope, bl_add(dots, dots_of(c, items_of(c->pieces)[i], items_of(c->params)[i],
                                                 items_of(c->operands)[i])));
    }
    return PACK(chunk_result, dots);
}

static const statistic dots = {"grad_dots",
                               {dots_cost, .forms_in_turn = true},
                               .read = read_dots,
                               .reduce = take_dots,
                               .finish = finish_rows};

bl_value bl_grad_dots_with(bl_value loss, const bl_clip_options *options) {
    return statistic_function(&dots, loss, BL_NONE, options);
}
