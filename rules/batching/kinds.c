/* The generic kinds of batching rule. */
#include "kinds.h"

#include <string.h>

/* Loops over the positions of the op's parameters that hold tensors. */
#define FOR_TENSOR_PARAMS(i, c)                                                                    \
    for (int i = 0; (i) < (c)->op->param_count; (i)++)                                             \
        if ((c)->op->tensor_params >> (i) & 1)

static bool mapped_at(const batch_call *c, int position) {
    return c->mapped >> position & 1;
}

static bl_value batched_at(const batch_call *c, int position) {
    if (mapped_at(c, position) && !c->op->params[position].list)
        return c->args[position];
    return batched(c, c->op->params[position].name);
}

static int64_t largest_rank(const batch_call *c) {
    int64_t largest = 0;
    FOR_TENSOR_PARAMS(i, c) {
        int64_t rank = meta_of(c->given[i]).rank;
        largest = rank > largest ? rank : largest;
    }
    return largest;
}

/* `change(x, setting)` of a tensor, or of each in a list. None stays none. */
static bl_value each_tensor(bl_value x, bl_value (*change)(bl_value, int64_t), int64_t setting) {
    if (!is_tuple(x))
        return is_tensor(x) ? change(x, setting) : x;
    size_t count = item_count(x);
    bl_value *items = scratch(count + 1, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        items[i] = each_tensor(items_of(x)[i], change, setting);
    return bl_tuple(count, items);
}

static bl_value pad_to_at_least(bl_value x, int64_t rank) {
    return meta_of(x).rank > rank ? x : pad_rank(x, rank);
}

static bool has_sizes(bl_value x, const dims *sizes) {
    shim_meta meta = meta_of(x);
    return meta.rank == sizes->count &&
           (meta.rank == 0 || memcmp(meta.sizes, sizes->at, meta.rank * sizeof(int64_t)) == 0);
}

bl_value reshaped(bl_value x, const dims *sizes) {
    return has_sizes(x, sizes) ? x : bl_reshape(x, dims_value(sizes));
}

bl_value batched_flat(const batch_call *c, const char *name) {
    if (!has_arg(c, name))
        return BL_NONE;
    return reshaped(batched(c, name), &(dims){2, {c->size, bl_numel(example(c, name))}});
}

bl_value unused_result(const batch_call *c, size_t index, bl_value dtype) {
    bl_value shape = expected_shape(c, index);
    return bl_zeros(is_none(shape) ? BL_TUPLE(0) : shape, dtype, BL_NONE, bl_device_of(c->args[0]));
}

bl_value batch_without_elements(batch_call *c) {
    FOR_TENSOR_PARAMS(i, c) {
        if (mapped_at(c, i))
            c->args[i] = bl_select_int(c->args[i], 0, 0);
    }
    for (size_t i = 0; i < (size_t)c->op->result_count; i++)
        share_result(c, i);
    return forward(c);
}

/* Elementwise -------------------------------------------------------------------------------- */

/* Which of two dtypes wins when `weak` belongs to 0-dim tensors: only one of a higher category. */
static bl_value combine_dtypes(bl_value strong, bl_value weak) {
    const bl_value smallest_complex = BL_DTYPE_(8);
    if (is_none(strong) || is_none(weak))
        return is_none(strong) ? weak : strong;
    if (is_complex(strong))
        return strong;
    if (is_floating(strong))
        return is_complex(weak) ? bl_promote_types(strong, smallest_complex) : strong;
    return bl_same(strong, BL_BOOL) || is_floating(weak) || is_complex(weak) ? weak : strong;
}

bl_value promoted_dtype(size_t count, const bl_value *tensors) {
    bl_value with_dims = BL_NONE, without = BL_NONE, numbers = BL_NONE;
    for (size_t i = 0; i < count; i++) {
        shim_meta meta = meta_of(tensors[i]);
        bl_value dtype = BL_DTYPE_(meta.dtype);
        bl_value *group = meta.wrapped_number ? &numbers : meta.rank > 0 ? &with_dims : &without;
        if (meta.wrapped_number) /* a Python-style float stands for the default dtype */
            dtype = bl_result_type_Scalar_Tensor(bl_bool(false), tensors[i]);
        *group =
            is_none(*group) || bl_same(*group, dtype) ? dtype : bl_promote_types(*group, dtype);
    }
    return combine_dtypes(with_dims, combine_dtypes(without, numbers));
}

/* Whether an argument's dtype can decide that of the computation. A number's rank is the same with
 * and without the batch, bool yields to every dtype, and a condition is no operand. */
static bool is_operand(const batch_call *c, int position) {
    return is_tensor(c->given[position]) && !meta_of(c->given[position]).wrapped_number &&
           dtype_code(c->given[position]) != dtype_code(BL_BOOL) &&
           strcmp(c->op->params[position].name, "condition") != 0;
}

static bool is_inexact(bl_value dtype) {
    return is_floating(dtype) || is_complex(dtype);
}

/* A mapped 0-dim tensor has gained a dim, and with it a say in type promotion that it does not have
 * in the loop. Casting the operands beforehand leaves nothing to promote. */
static bl_value forward_promoted(batch_call *c) {
    bl_value operands[OP_MAX_ARGS];
    size_t count = 0;
    FOR_TENSOR_PARAMS(i, c) {
        if (is_operand(c, i))
            operands[count++] = c->given[i];
    }
    if (count < 2)
        return forward(c);
    bl_value dtype = promoted_dtype(count, operands), result = expected_dtype(c, 0);
    if (!is_inexact(dtype) && is_inexact(result))
        dtype = result; /* int8 / 300 goes straight to float, not through int8 */
    bool scales = strcmp(c->op->stem, "mul") == 0 || strcmp(c->op->stem, "div") == 0;
    if (is_floating(dtype) && dtype_size(dtype) == 2) {
        /* These take a 0-dim factor at single precision, where it does not overflow. */
        if (scales)
            dtype = BL_FLOAT32;
        else if (strcmp(c->op->stem, "mul_") == 0 || strcmp(c->op->stem, "div_") == 0)
            return DECLINE;
    }
    FOR_TENSOR_PARAMS(i, c) {
        if (!is_operand(c, i) || dtype_code(c->args[i]) == dtype_code(dtype))
            continue;
        if (c->op->params[i].written)
            return DECLINE; /* to the functional op and a copy */
        c->args[i] = cast(c->args[i], dtype);
    }
    return c->op->written_params ? forward(c) : fit(c, forward(c));
}

void align_ranks(batch_call *c) {
    int64_t rank = largest_rank(c);
    FOR_TENSOR_PARAMS(i, c) {
        if (mapped_at(c, i))
            c->args[i] = pad_to_at_least(c->args[i], rank);
    }
}

bl_value batch_pointwise(batch_call *c) {
    if (__builtin_popcountll(c->op->tensor_params) == 1)
        return forward(c);
    int rank = 0, least_mapped = BL_MAX_RANK;
    uint64_t dtypes = 0;
    FOR_TENSOR_PARAMS(i, c) {
        shim_meta meta = meta_of(c->given[i]);
        rank = meta.rank > rank ? meta.rank : rank;
        if (mapped_at(c, i) && meta.rank < least_mapped)
            least_mapped = meta.rank;
        if (!is_none(c->given[i]) && !meta.wrapped_number &&
            !bl_same(BL_DTYPE_(meta.dtype), BL_BOOL))
            dtypes |= UINT64_C(1) << (meta.dtype & 63);
    }
    if (least_mapped < rank)
        align_ranks(c);
    return least_mapped == 0 && __builtin_popcountll(dtypes) > 1 ? forward_promoted(c) : forward(c);
}

dims broadcast_arguments(batch_call *c) {
    dims shape = {1, {c->size}};
    for (int64_t rank = largest_rank(c); rank > 0; rank--)
        dims_append(&shape, 1);
    FOR_TENSOR_PARAMS(i, c) {
        shim_meta meta = meta_of(c->given[i]);
        for (int d = 0; d < meta.rank; d++)
            if (meta.sizes[d] != 1)
                shape.at[shape.count - meta.rank + d] = meta.sizes[d];
    }
    align_ranks(c);
    FOR_TENSOR_PARAMS(i, c) {
        if (is_tensor(c->args[i]) && !has_sizes(c->args[i], &shape))
            c->args[i] = bl_expand(scalar_to_device(c, c->args[i], c->args[i]), dims_value(&shape));
    }
    return shape;
}

bl_value batch_same_shape(batch_call *c) {
    broadcast_arguments(c);
    return fit(c, forward(c));
}

/* Along dims --------------------------------------------------------------------------------- */

static void batch_every_tensor(batch_call *c, int64_t least_rank) {
    FOR_TENSOR_PARAMS(i, c) {
        c->args[i] = each_tensor(batched_at(c, i), pad_to_at_least, least_rank);
    }
}

bl_value shift_dims(bl_value dim) {
    dims shifted = dims_of(dim);
    for (int i = 0; i < shifted.count; i++)
        shifted.at[i] += shifted.at[i] >= 0;
    return is_tuple(dim) ? dims_value(&shifted) : bl_int(shifted.at[0]);
}

/* All dims but the batch, for examples of `rank` dims padded to at least one. */
static bl_value example_dims(int64_t rank) {
    dims all = {1, {1}};
    while (all.count < rank)
        dims_append(&all, all.count + 1);
    return dims_value(&all);
}

bl_value batch_reduction(batch_call *c) {
    const char *name = c->rule->names[0];
    int position = op_param_index(c->op, name);
    int64_t rank = largest_rank(c);
    bl_value dim = arg(c, name);
    batch_every_tensor(c, rank > 0 ? rank : 1);
    if (is_tuple(dim) ? item_count(dim) > 0 : !is_none(dim)) {
        set_arg(c, name, shift_dims(dim));
    } else if (position >= 0 && c->op->params[position].list) {
        set_arg(c, name, example_dims(rank));
    } else {
        FOR_TENSOR_PARAMS(i, c) {
            if (is_tensor(c->args[i]))
                c->args[i] = bl_flatten_using_ints(c->args[i], 1);
        }
        set_arg(c, name, bl_int(1));
    }
    return fit(c, forward(c));
}

bl_value batch_full_reduction(batch_call *c) {
    const op_record *partial = op_named(c->rule->names[0]);
    if (!partial)
        return DECLINE;
    bl_value args[OP_MAX_ARGS];
    for (int i = 0; i < partial->param_count; i++) {
        int own = op_param_index(c->op, partial->params[i].name);
        args[i] = own >= 0 ? c->args[own] : BL_DEFAULT;
    }
    int dim = op_param_index(partial, "dim"), keepdim = op_param_index(partial, "keepdim");
    if (partial->params[dim].list) {
        args[0] = pad_to_at_least(c->args[0], 1);
        args[dim] = example_dims(meta_of(c->given[0]).rank);
    } else {
        args[0] = batched_flat(c, "self");
        args[dim] = bl_int(1);
    }
    if (keepdim >= 0)
        args[keepdim] = bl_bool(false);
    return fit(c, bl_call(op_function(partial), (size_t)partial->param_count, args));
}

bl_value batch_along_dim(batch_call *c) {
    for (size_t i = 0; i < COUNT_OF(c->rule->names) && c->rule->names[i]; i++) {
        bl_value dim = arg(c, c->rule->names[i]);
        if (is_none(dim))
            return DECLINE;
        set_arg(c, c->rule->names[i], shift_dims(dim));
    }
    batch_every_tensor(c, 1);
    return fit(c, forward(c));
}

/* Over leading dims -------------------------------------------------------------------------- */

bl_value batch_over_leading(batch_call *c) {
    batch_every_tensor(c, 0);
    return fit(c, forward(c));
}

static bool is_named(const batch_call *c, int position) {
    for (size_t i = 0; i < COUNT_OF(c->rule->names) && c->rule->names[i]; i++)
        if (strcmp(c->rule->names[i], c->op->params[position].name) == 0)
            return true;
    return false;
}

static bl_value fold_if_ranked(bl_value x, int64_t dim) {
    return meta_of(x).rank > 1 ? fold_batch(x, dim) : x;
}

bl_value batch_folded(batch_call *c) {
    int rank = -1;
    FOR_TENSOR_PARAMS(i, c) {
        if (is_named(c, i) && mapped_at(c, i))
            return DECLINE;
        if (!is_named(c, i) && rank < 0)
            rank = meta_of(c->given[i]).rank;
    }
    FOR_TENSOR_PARAMS(i, c) {
        if (is_named(c, i))
            continue;
        c->args[i] = batched_at(c, i);
        if (rank >= c->rule->numbers[0])
            c->args[i] = each_tensor(c->args[i], fold_if_ranked, 0);
    }
    return fit(c, forward(c));
}
