#include "vmap/draws.h"

#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>

typedef struct logged_draw {
    bl_value op, results, written; /* `written` is the flat tuple of the arguments that it filled */
} logged_draw;

static bl_value written_tensors(const op_record *op, const bl_value *args) {
    bl_value written = BL_EMPTY;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (op->params[walk.param].written)
            written = tuple_append(written, walk.tensor);
    return written;
}

static bl_value copy_for_log(bl_value leaf, void *context) {
    batch_level *self = context;
    if (!is_tensor(leaf))
        return leaf;
    bl_value inner = unwrap(&self->base, leaf);
    if (cell_at(&self->base, leaf) && cell_of(leaf)->batched)
        return bl_clone(inner);
    dims sizes = sizes_of(inner);
    dims_insert(&sizes, 0, self->size);
    return bl_expand(bl_clone(inner), dims_value(&sizes));
}

static bl_value copy_from_log(bl_value leaf, void *context) {
    batch_level *self = context;
    if (!is_tensor(leaf))
        return leaf;
    return self->is_single ? single_adopt(self, bl_clone(bl_select_int(leaf, 0, 0)))
                           : wrap(&self->base, bl_clone(leaf), true);
}

static bl_value map_below(batch_level *self, bl_value tree, bl_value (*visit)(bl_value, void *)) {
    level_switch(self->base.parent);
    bl_value mapped = tree_map(tree, visit, self);
    level_switch(&self->base);
    return mapped;
}

static bl_value draw_again(batch_level *self, const op_record *op, const bl_value *args,
                           bl_value entry) {
    logged_draw draw = UNPACK(logged_draw, map_below(self, entry, copy_from_log));
    bl_value targets = written_tensors(op, args);
    TRY(draw.op);
    TRY(targets);
    if (bl_as_int(draw.op) != (int64_t)op->id || item_count(targets) != item_count(draw.written))
        return fail("the function draws other random numbers when it runs again on a group of its "
                    "examples. It must not depend on state that it changes");
    for (size_t i = 0; i < item_count(targets); i++) {
        bl_value target = items_of(targets)[i], drawn = items_of(draw.written)[i];
        TRY(bl_copy_(bl_numel(target) ? target : bl_resize_as_(target, drawn), drawn));
    }
    return with_written_results(op, args, draw.results);
}

bl_value draw_logged(batch_level *self, const op_record *op, const bl_value *args,
                     bl_value (*run)(level *base, const op_record *op, const bl_value *args)) {
    draw_log *log = &self->draws;
    if (!log->keeps || log->in_draw)
        return run(&self->base, op, args);
    if (!grow_array(&log->kept, log->count, sizeof *log->kept))
        return OUT_OF_MEMORY;
    bool is_given = log->count < item_count(log->given);
    bl_value entry = is_given ? items_of(log->given)[log->count] : BL_NONE;
    log->in_draw = true;
    bl_value results = is_given ? draw_again(self, op, args, entry) : run(&self->base, op, args);
    log->in_draw = false;
    if (bl_failed(results) || !is_none(self->split.read))
        return results;
    if (!is_given)
        TRY(entry = map_below(
                self,
                PACK(logged_draw, bl_int((int64_t)op->id), results, written_tensors(op, args)),
                copy_for_log));
    log->kept[log->count++] = value_retain(entry);
    return results;
}

void draw_log_free(draw_log *log) {
    for (size_t i = 0; i < log->count; i++)
        value_release(log->kept[i]);
    memory_free(log->kept);
    *log = (draw_log){0};
}
