/* In-place, out=, _copy and _foreach ops under vmap, from their functional ops. All of this runs at
 * the vmap's own level, on one example's shapes. */
#include "vmap/batch_level.h"

#include <batchlift/ops.h>

/* A factory takes from the out= tensor what its functional form has options for. */
static void take_options(const batch_call *c, bl_value *args) {
    const op_record *base = c->op->base;
    bl_value out = c->given[op_input_count(c->op)];
    int dtype = op_param_index(base, "dtype"), device = op_param_index(base, "device");
    bool magnitude = is_complex(c->given[0]) && !is_complex(out); /* as for a norm */
    if (dtype >= 0 && is_none(args[dtype]) && is_tensor(out) && !magnitude &&
        (op_param_index(c->op, "dtype") < 0 || op_is(base, TAKES_OUT_DTYPE)))
        args[dtype] = bl_dtype_of(out);
    if (device >= 0 && is_none(args[device]) && is_tensor(out))
        args[device] = bl_device_of(out);
}

static bl_value run_base(const batch_call *c) {
    const op_record *op = c->op, *base = op->base;
    bl_value args[OP_MAX_ARGS] = {0}, bound[OP_MAX_ARGS];
    /* The functional op may save its input for the backward pass, and the write would spoil it. */
    bool protect = op->form == FORM_IN_PLACE && records_gradients(op, c->given);
    for (int i = 0; i < op_input_count(op); i++)
        args[op_base_param(op, base, i)] = protect && op->params[i].written
                                               ? copy_tensors(c->given[i], "preserve_format")
                                               : c->given[i];
    if (op->form == FORM_OUT)
        take_options(c, args);
    TRY(bind_arguments(base, (size_t)base->param_count, args, true, bound));
    return dispatch(base, bound);
}

static bool same_shape(bl_value a, bl_value b) {
    return bl_same(bl_shape(a), bl_shape(b));
}

/* Makes `target` show `source` from now on, as an op that changes a tensor's shape does. */
static bl_value point_at(batch_call *c, bl_value target, bl_value source, const char *name) {
    level *base = &c->level->base;
    TRY(source);
    if (bl_same(target, source))
        return target;
    if (!cell_at(base, target))
        return batch_separate(c->level, target, name);
    if (!cell_at(base, source))
        return fail("`%s` cannot be made to use the memory of a tensor that all examples share",
                    name);
    return rewrap(target, cell_of(source));
}

static bl_value store(batch_call *c, const op_param *param, bl_value targets, bl_value results) {
    targets = bl_tree_leaves(targets);
    results = bl_tree_leaves(results);
    if (bl_len(targets) != bl_len(results))
        return fail("`%s` has %zu tensors for %zu results", param->name, item_count(targets),
                    item_count(results));
    for (size_t i = 0; i < item_count(targets); i++) {
        bl_value target = items_of(targets)[i], result = items_of(results)[i];
        if (!is_tensor(target) || !is_tensor(result))
            continue;
        if (same_shape(target, result)) {
            TRY(batch_separate(c->level, target, param->name));
            TRY(bl_copy_(target, result));
        } else {
            TRY(point_at(c, target, bl__to_copy(result, bl_dtype_of(target)), param->name));
        }
    }
    return BL_NONE;
}

static bl_value store_results(batch_call *c, bl_value results) {
    const op_record *op = c->op;
    /* The functional op gives the new value of each written argument, after its other results. */
    int count = op->base->result_count, next = count - __builtin_popcountll(op->written_params);
    if (next < 0)
        return fail("the op writes to more arguments than %s has results", op->base->name);
    /* Nothing may change if any of the writes is refused. */
    for (tensor_walk walk = walk_tensors(op, c->given); next_tensor(&walk);)
        if (op->params[walk.param].written && !cell_at(&c->level->base, walk.tensor))
            return batch_separate(c->level, walk.tensor, op->params[walk.param].name);
    for (int i = 0; i < op->param_count; i++)
        if (op->written_params >> i & 1)
            TRY(store(c, &op->params[i], c->given[i],
                      count == 1 ? results : bl_at(results, (size_t)next++)));
    return with_written_results(op, c->given, op->result_count ? results : BL_NONE);
}

/* A tensor that does not grow stays on the memory that its views have. */
static bl_value resized_in_place(bl_value self, bl_value resized) {
    if (same_shape(self, resized))
        return self;
    if (!meta_of(self).contiguous || !meta_of(resized).contiguous ||
        bl_numel(resized) > bl_numel(self))
        return resized;
    bl_value kept = bl_slice(bl_flatten(self), 0, 0, bl_numel(resized));
    return bl_view_default(kept, bl_shape(resized));
}

bl_value batch_by_base(batch_call *c) {
    const op_record *op = c->op;
    if (op->form == FORM_FOREACH) { /* libtorch's plain kernel calls the base on each item */
        TRY(batch_separate_written(c));
        return call_libtorch(op, c->given, SHIM_ENTER_EXPLICIT_COMPOSITE);
    }
    bl_value results = run_base(c);
    TRY(results);
    if (op->form == FORM_VIEW_COPY)
        return copy_tensors(results, "contiguous_format");
    if (op->form != FORM_IN_PLACE_VIEW)
        return store_results(c, results);
    if (op_is(op, RESIZES))
        results = resized_in_place(c->given[0], results);
    return point_at(c, c->given[0], results, op->params[0].name);
}
