/* One run of a vmap's function: on the whole batch, on a group, or on a single example. */
#include "dispatch/restart.h"
#include "value/tree.h"
#include "vmap/groups.h"

#include <batchlift/ops.h>

int64_t group_size(const group *g) {
    return is_none(g->index) ? g->count : bl_size(g->index, 0);
}

bl_value index_tensor(const int64_t *numbers, int64_t count, bl_value like) {
    return on_device_of(bl_tensor(BL_INT64, BL_TUPLE(count), numbers), like);
}

/* Arguments ------------------------------------------------------------------------------------ */

static bl_value take_members(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)path;
    const group *g = context;
    if (is_none(entry) || is_none(leaf))
        return leaf;
    if (g->is_single)
        return is_ragged(leaf) ? items_of(leaf)[g->members[0]]
                               : bl_select_int(leaf, 0, g->members[0]);
    if (!is_ragged(leaf))
        return bl_index_select(leaf, 0,
                               is_none(g->index) ? index_tensor(g->members, g->count, leaf)
                                                 : on_device_of(g->index, leaf));
    bl_value *items = scratch((size_t)g->count, sizeof *items);
    for (int64_t i = 0; items && i < g->count; i++)
        items[i] = items_of(leaf)[g->members[i]];
    return items ? bl_stack(bl_tuple((size_t)g->count, items)) : OUT_OF_MEMORY;
}

static bl_value wrap_argument(bl_value leaf, bl_value entry, const tree_path *path, void *owner) {
    (void)path;
    return is_none(entry) || is_none(leaf) ? leaf : wrap(owner, leaf, true);
}

/* Results -------------------------------------------------------------------------------------- */

static bl_value with_batch_in_front(batch_level *self, bl_value result);

static bl_value example_of(bl_value leaf, void *index) {
    return bl_select_int(leaf, 0, *(int64_t *)index);
}

/* An inner vmap's ragged result becomes one such for each example. */
static bl_value ragged_by_example(batch_level *self, bl_value result) {
    size_t count = item_count(result);
    bl_value *items = scratch(count, sizeof *items);
    bl_value *examples = scratch((size_t)self->size, sizeof *examples);
    if (!items || !examples)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < count; k++)
        TRY(items[k] = with_batch_in_front(self, items_of(result)[k]));
    bl_value *own = scratch(count, sizeof *own);
    for (int64_t i = 0; own && i < self->size; i++) {
        for (size_t k = 0; k < count; k++)
            own[k] = is_ragged(items[k]) ? items_of(items[k])[i] : example_of(items[k], &i);
        examples[i] = ragged_new(count, own);
    }
    return own ? ragged_new((size_t)self->size, examples) : OUT_OF_MEMORY;
}

static bl_value with_batch_in_front(batch_level *self, bl_value result) {
    if (is_ragged(result))
        return ragged_by_example(self, result);
    const cell *wrapped = cell_at(&self->base, result);
    bl_value inner = unwrap(&self->base, result);
    if (wrapped && wrapped->batched)
        return inner;
    dims sizes = sizes_of(inner);
    dims_insert(&sizes, 0, self->size);
    return bl_clone(bl_expand(inner, dims_value(&sizes)), "contiguous_format");
}

static bool is_mapped_at(const level *at, bl_value tree) {
    for (size_t i = 0; i < item_count(tree); i++)
        if (is_mapped_at(at, items_of(tree)[i]))
            return true;
    return cell_at(at, tree) && cell_of(tree)->batched;
}

/* Runs one level down, on a result that is still wrapped. */
static bl_value unwrap_result(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    batch_level *self = context;
    if (is_none(entry) && is_mapped_at(&self->base, leaf))
        return fail("vmap: out_dims has none for result%s, but it differs between examples",
                    path_text(path));
    if (is_none(entry) || is_none(leaf))
        return unwrap(&self->base, leaf);
    if (!is_tensor(leaf) && !is_ragged(leaf))
        return fail("vmap: result%s is %s, which cannot be stacked; give it none in out_dims",
                    path_text(path), describe(leaf));
    return self->is_single ? leaf : with_batch_in_front(self, leaf);
}

/* The run -------------------------------------------------------------------------------------- */

static bool outer_keeps_draws(void) {
    for (level *at = level_current(); at; at = at->parent)
        if (as_vmap(at) && as_vmap(at)->draws.keeps)
            return true;
    return false;
}

static bl_value run_at_level(const batch_job *job, const group *g, attempt *run, bool keep_draws) {
    bool single = g && g->is_single;
    batch_level *self;
    TRY(single ? single_open(&self) : batch_open(&self));
    self->size = g ? group_size(g) : job->size;
    note_batch_size(self->size);
    self->randomness = job->randomness;
    self->fallback = job->fallback;
    self->marks = job->marks;
    self->axis = job->axis;
    self->draws = (draw_log){keep_draws, .given = g ? g->draws : BL_NONE};
    self->base.journal = &run->record;
    if (job->products)
        job->products->group = single ? NULL : &self->base;
    bl_value examples =
        single ? run->args : map_examples(run->args, job->in_dims, "in_dims", wrap_argument, self);
    bl_value result = admit(bl_apply(job->f, examples));
    /* libtorch asks whether a tensor has memory just before it fails for the lack of it. */
    if (bl_failed(result) && self->base.refused_memory && job->fallback != BL_FALLBACK_ERROR)
        batch_split_by(self, NULL, "a tensor's memory");
    /* The function has gone on after an error, which the loop may give for some examples only. */
    if (!bl_failed(result) && self->failed_op)
        batch_split_by(self, NULL, self->failed_op->stem);
    level_switch(self->base.parent);
    if (is_none(self->split.read))
        result = map_examples(result, job->out_dims, "vmap: out_dims", unwrap_result, self);
    run->split = self->split;
    run->draws = self->draws;
    run->op_count = self->op_count;
    self->split = (batch_split){0};
    if (job->products)
        job->products->group = NULL;
    level_close(&self->base);
    return result;
}

void attempt_free(attempt *run) {
    journal_free(&run->record);
    batch_split_free(&run->split);
    draw_log_free(&run->draws);
}

bl_value attempt_run(const batch_job *job, const group *g, attempt *run) {
    run->args =
        g ? map_examples(job->args, job->in_dims, "in_dims", take_members, (void *)g) : job->args;
    TRY(run->args);
    bool own_draws = job->randomness == BL_RANDOMNESS_DIFFERENT;
    /* Keeping draws takes memory, so it waits for a split where the run can then be repeated. */
    bool keep_draws =
        own_draws && ((g && !is_none(g->draws)) || current_recording() || outer_keeps_draws());
    for (;;) {
        run->record.args = run->args;
        bl_scope outer = bl_enter(), scope = bl_enter();
        bl_value result = bl_leave(scope, run_at_level(job, g, run, keep_draws));
        bool restarts = restart_is_due(), splits = !restarts && !is_none(run->split.read);
        result = bl_leave(outer, restarts || splits ? BL_NONE : result);
        if (!restarts && !splits)
            return result;
        TRY(journal_undo_writes(&run->record));
        bool lacks_draws = splits && own_draws && !keep_draws && run->record.draw_count > 0;
        if (!(keep_draws && (splits || current_recording())))
            TRY(journal_undo_draws(&run->record));
        if (splits && !lacks_draws)
            return BL_NONE;
        keep_draws |= lacks_draws;
        attempt_free(run);
    }
}
