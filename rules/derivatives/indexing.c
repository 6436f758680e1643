/* Indexing, scatters and copies. Several of libtorch's formulas are right for one example, but read
 * values on the host or select a varying number of elements, which vmap cannot follow. */
#include "kinds.h"

#include <string.h>

static bl_value scatter_reducing(op_call *c) {
    bl_value x = arg(c, "self");
    bl_value source = takes(c, "src") ? arg(c, "src")
                                      : bl_new_full(x, bl_shape(arg(c, "index")), arg(c, "value"));
    bool adds = strcmp(bl_as_string(arg(c, "reduce")), "add") == 0;
    return bl_scatter_reduce(x, arg(c, "dim"), arg(c, "index"), source, adds ? "sum" : "prod");
}

static bool multiplies(const op_call *c) {
    return strcmp(bl_as_string(arg(c, "reduce")), "prod") == 0;
}

/* `change` of each factor, reduced into its place. */
static bl_value scattered(const op_call *c, bl_value (*change)(bl_value x), const char *reduce) {
    return bl_scatter_reduce(change(arg(c, "self")), arg(c, "dim"), arg(c, "index"),
                             change(arg(c, "src")), reduce, arg(c, "include_self"));
}

static bl_value nonzero_factor(bl_value x) {
    return bl_masked_fill(bl_detach(x), bl_eq(x, 0), 1);
}

static bl_value relative_change(bl_value x) {
    return bl_log(bl_div(bl_masked_fill(x, bl_eq(x, 0), 1), nonzero_factor(x)));
}

static bl_value zero_count(bl_value x) {
    return cast(bl_eq(x, 0), BL_INT64);
}

static bl_value zero_factor(bl_value x) {
    return bl_masked_fill(x, bl_ne(x, 0), 0);
}

static bl_value zero_factor_squared(bl_value x) {
    return bl_square(zero_factor(x));
}

/* libtorch's tangent of a product is always zero, and its backward reads values on the host. Here
 * the nonzero factors vary through their logarithms. Up to two zero ones multiply that, which makes
 * the first two derivatives exact at zeros as well. */
static bl_value scatter_product(op_call *c) {
    bl_value rest =
        bl_mul(scattered(c, nonzero_factor, "prod"), bl_exp(scattered(c, relative_change, "sum")));
    bl_value count = scattered(c, zero_count, "sum");
    bl_value one = scattered(c, zero_factor, "sum");
    bl_value two = bl_div(bl_sub(bl_square(one), scattered(c, zero_factor_squared, "sum")), 2);
    bl_value zeros = bl_where(bl_eq(count, 1), one, bl_masked_fill(two, bl_gt(count, 2), 0));
    bl_value product = bl_mul(rest, bl_masked_fill(zeros, bl_eq(count, 0), 1));
    return bl_where(bl_isfinite(product), product, plain_result(c, 0));
}

static bl_value index_reduce(op_call *c) {
    bl_value source = arg(c, "source");
    dims shape = sizes_of(source);
    for (int dim = 0; dim < shape.count; dim++) {
        shape.at[dim] = dim == wrap_dim(arg_int(c, "dim"), shape.count) ? shape.at[dim] : 1;
    }
    bl_value index = bl_reshape(cast(arg(c, "index"), BL_INT64), dims_value(&shape));
    return bl_scatter_reduce(arg(c, "self"), arg(c, "dim"), bl_expand_as(index, source), source,
                             arg(c, "reduce"), arg(c, "include_self"));
}

static bool fills_varying_places(const op_call *c) {
    return !in_forward_mode(c) && is_tracked(c, "value") && varies_by_example(arg(c, "index"));
}

static bl_value index_fill(op_call *c) {
    bl_value x = arg(c, "self");
    bl_value filled = bl_index_fill(bl_zeros_like(x, BL_BOOL), arg(c, "dim"), arg(c, "index"), 1);
    return bl_where(filled, cast(arg(c, "value"), x), x);
}

/* The dims of `self` after a mask that is the only index, or -1 if there is no such mask. */
static int64_t dims_after_mask(const op_call *c) {
    bl_value indices = arg(c, "indices");
    size_t count = item_count(indices);
    for (size_t i = 0; i + 1 < count; i++) {
        if (!is_none(items_of(indices)[i])) {
            return -1;
        }
    }
    bl_value mask = count > 0 ? items_of(indices)[count - 1] : BL_NONE;
    if (dtype_code(mask) != dtype_code(BL_BOOL) || !varies_by_example(mask)) {
        return -1;
    }
    return bl_rank(arg(c, "self")) - bl_rank(mask) - (int64_t)(count - 1);
}

static bool puts_alike_under_mask(const op_call *c) {
    return is_tracked(c, "values") && bl_rank(arg(c, "values")) <= dims_after_mask(c);
}

static bl_value index_put(op_call *c) {
    bl_value mask = bl_at(arg(c, "indices"), item_count(arg(c, "indices")) - 1);
    for (int64_t dim = dims_after_mask(c); dim > 0; dim--) {
        mask = bl_unsqueeze(mask, -1);
    }
    bl_value x = arg(c, "self");
    bl_value values = arg_int(c, "accumulate") ? bl_add(x, arg(c, "values")) : arg(c, "values");
    return bl_where(mask, values, x);
}

/* Even out of place, libtorch's forward formula writes to the tangent of `self`. */
static bl_value as_index_put(op_call *c) {
    return forward_to(c, c->op->written_params ? "index_put_" : "index_put");
}

static bool tracks_self_in_reverse(const op_call *c) {
    return !in_forward_mode(c) && is_tracked(c, "self");
}

/* libtorch's formula passes the gradient to the overwritten elements of `self`, not the kept. */
static bl_value as_strided_scatter(op_call *c) {
    bl_value x = arg(c, "self");
    bl_value source = arg(c, "src");
    set_arg(c, "self", constant(c, "self"));
    bl_value scattered = forward(c);
    set_arg(c, "src", bl_zeros_like(source));
    bl_value zeroed = bl_eq(forward(c), 0);
    set_arg(c, "src", bl_ones_like(source));
    return bl_where(bl_logical_and(zeroed, bl_eq(forward(c), 1)), scattered, x);
}

static bl_value masked_scatter_backward_tangent(op_call *c) {
    set_arg(c, "grad_output", tangent(c, "grad_output"));
    return forward(c);
}

static bl_value stack(op_call *c) {
    return forward_to(c, "stack");
}

/* A decomposed model has `copy` for each assignment to a slice. */
static bl_value copy_into_clone(op_call *c) {
    return bl_copy_(bl_clone(arg(c, "self")), arg(c, "src"), arg(c, "non_blocking"));
}

static bool never(const op_call *c) {
    (void)c;
    return false;
}

static const derivative_entry table[] = {
    {"scatter.reduce", DEFINED(always, scatter_reducing)},
    {"scatter.value_reduce", DEFINED(always, scatter_reducing)},
    {"scatter_reduce.two", DEFINED(multiplies, scatter_product)},
    {"index_reduce", DEFINED(always, index_reduce)},
    {"index_fill.int_Tensor", DEFINED(fills_varying_places, index_fill)},
    {"index_put", DEFINED(puts_alike_under_mask, index_put)},
    {"_index_put_impl", REPLACED(always, as_index_put)},
    {"_index_put_impl_", REPLACED(always, as_index_put)},
    {"narrow_copy", AS_BASE(always)},
    {"narrow.Tensor", REPLACED(always, batching_definition)},
    {"as_strided_scatter", DEFINED(tracks_self_in_reverse, as_strided_scatter)},
    {"masked_scatter_backward", TANGENT(in_forward_mode, masked_scatter_backward_tangent)},
    {"_stack", DEFINED(always, stack)},
    {"copy", REPLACED(always, copy_into_clone)},
    {"copy_", REPLACED(never, copy_into_clone)}, /* keeps libtorch's formula */
    {"detach_copy", PIECEWISE_CONSTANT},
    {"_conj_copy", AS_BASE(always)},
    {"view_as_complex_copy", AS_BASE(always)},
};
DERIVATIVE_RULES(table);
