/* Tensors that are made inside vmap from shared data alone.
 *
 * In the loop each example has its own such tensor, and may write its data there. Here one tensor
 * serves all examples until that happens. Then it gets a batch dim, with each example laid out as
 * before, and its views are made again on the new memory.
 */
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>

bl_value wrap_local(batch_level *self, bl_value inner) {
    if (!meta_of(inner).dense)
        return inner;
    bl_value wrapper = wrap(&self->base, inner, false);
    if (cell_of(wrapper))
        cell_of(wrapper)->may_leave = true;
    return wrapper;
}

typedef struct shared_call {
    batch_level *level;
    const op_record *op;
    const bl_value *args;
    size_t index;
} shared_call;

static bl_value wrap_view(const shared_call *call, cell *source, bl_value inner, size_t index) {
    bl_value others = bl_tuple((size_t)call->op->param_count - 1, call->args + 1);
    bl_value wrapper = wrap_local(call->level, inner);
    TRY(others);
    cell *view = cell_at(&call->level->base, wrapper);
    if (view) {
        view->source = cell_retain(source);
        view->view_op = call->op;
        view->view_args = value_retain(others);
        view->view_index = index;
        cell_link_view(view);
    }
    return wrapper;
}

static bl_value wrap_shared_result(bl_value leaf, void *context) {
    shared_call *call = context;
    size_t index = call->index++;
    if (!is_tensor(leaf))
        return leaf;
    cell *source = call->op->param_count ? cell_at(&call->level->base, call->args[0]) : NULL;
    if (source && !call->op->written_params && share_memory(leaf, source->inner))
        return wrap_view(call, source, leaf, index);
    return aliases_argument(call->op, call->args, leaf) ? leaf : wrap_local(call->level, leaf);
}

bl_value batch_shared(batch_level *self, const op_record *op, const bl_value *args) {
    level *base = &self->base;
    if (op->form == FORM_IN_PLACE_VIEW && op->base->is_view && cell_at(base, args[0])) {
        bl_value view = batch_shared(self, op->base, args);
        return cell_at(base, view) ? rewrap(args[0], cell_of(view)) : view;
    }
    bl_value results = tree_map(dispatch_below(base, op, args), wrap_shared_result,
                                &(shared_call){self, op, args, 0});
    TRY(show_written_shapes(base, op, args));
    return with_written_results(op, args, results);
}

/* [...] -> [B, ...] in new memory, keeping the strides and the offset. */
static bl_value spread(const batch_level *self, bl_value shared) {
    shim_meta meta = meta_of(shared);
    dims sizes = sizes_of(shared), strides = strides_of(shared);
    int64_t span = meta.offset + 1;
    for (int i = 0; i < sizes.count && meta.numel > 0; i++)
        span += (sizes.at[i] - 1) * strides.at[i];
    dims_insert(&sizes, 0, self->size);
    dims_insert(&strides, 0, span);
    if (meta.offset > 0)
        return bl_copy_(bl_as_strided(bl_new_empty(shared, (self->size + 1) * span),
                                      dims_value(&sizes), dims_value(&strides), meta.offset),
                        shared);
    bl_value own =
        bl_copy_(bl_new_empty_strided(shared, dims_value(&sizes), dims_value(&strides)), shared);
    if (is_tensor(own))
        shim_share_version(tensor_of(own), tensor_of(shared));
    return own;
}

static bl_value view_again(batch_level *self, const cell *view) {
    bl_value args[OP_MAX_ARGS] = {wrap_cell(view->source)};
    TRY(args[0]);
    for (size_t i = 0; i < item_count(view->view_args); i++)
        args[i + 1] = items_of(view->view_args)[i];
    level_switch(&self->base);
    bl_value again = bl_at(bl_tree_leaves(dispatch(view->view_op, args)), view->view_index);
    level_switch(self->base.parent);
    return unwrap(&self->base, again);
}

static bl_value make_batched(cell *local, bl_value inner) {
    TRY(inner);
    value_release(local->inner);
    local->inner = value_retain(inner);
    local->batched = true;
    local->may_leave = false;
    return BL_NONE;
}

static bl_value separate_family(batch_level *self, cell *root) {
    bl_value outcome = root->batched ? BL_NONE : make_batched(root, spread(self, root->inner));
    cell *view = cell_retain(root);
    while (view && !bl_failed(outcome)) {
        cell *next = cell_next_view(root, view);
        cell_release(view);
        view = next;
        if (view && !view->batched)
            outcome = make_batched(view, view_again(self, view));
    }
    cell_release(view);
    return outcome;
}

typedef struct separation {
    batch_level *level;
    const char *name;
} separation;

static bl_value separate_leaf(bl_value leaf, void *context) {
    const separation *job = context;
    cell *wrapped = cell_at(&job->level->base, leaf);
    if (wrapped && wrapped->stands_for_view)
        TRY(batch_take_singly(
            &job->level->base, "where they write",
            fail("cannot write into `%s` (%s): it was cut out at a per-example offset, so it is a "
                 "copy and not a view. Write with index_put_ (x[i, j] = v), or clone it first",
                 job->name, describe(leaf))));
    if (!is_tensor(leaf) || (wrapped && wrapped->batched))
        return leaf;
    if (!wrapped)
        return fail("cannot write per-example data into `%s` (%s), which all examples share. Map "
                    "over it, clone it inside the function, or use an op that returns its result",
                    job->name, describe(leaf));
    /* The copy stands for the original, history included, even where the write is not recorded. */
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = !modes.inference;
    shim_set_modes(&modes);
    level *previous = level_switch(job->level->base.parent);
    bl_value outcome = separate_family(job->level, wrapped->root);
    level_switch(previous);
    shim_set_modes(&saved);
    return bl_failed(outcome) ? outcome : rewrap(leaf, wrapped);
}

bl_value batch_separate(batch_level *self, bl_value tensor, const char *name) {
    return tree_map(tensor, separate_leaf, &(separation){self, name});
}

bl_value batch_separate_written(batch_call *c) {
    if (!c->op->written_params)
        return BL_NONE;
    for (int i = 0; i < c->op->param_count; i++)
        if (c->op->written_params >> i & 1)
            TRY(batch_separate(c->level, c->given[i], c->op->params[i].name));
    return batch_read_arguments(c);
}
