/* Makes the writes of a batch that runs in groups come out as those of one that does not. */
#include "dispatch/reading.h"
#include "value/tree.h"
#include "vmap/groups.h"

#include <batchlift/ops.h>

static bool was_written(const journal *record, bl_value tree) {
    for (size_t i = 0; i < record->count; i++)
        if (shares_memory_with_any(record->entries[i].target, tree))
            return true;
    return false;
}

static bl_value box_mapped(bl_value leaf, bl_value entry, const tree_path *path, void *list) {
    (void)path;
    if (!is_none(entry) && !is_none(leaf))
        TRY(*(bl_value *)list = tuple_append(*(bl_value *)list, leaf));
    return BL_NONE;
}

/* The tuple of the arguments that the job maps, or of what stands for them in a group's `args`. */
static bl_value mapped_leaves(const batch_job *job, bl_value args) {
    bl_value list = BL_EMPTY;
    TRY(map_examples(args, job->in_dims, "in_dims", box_mapped, &list));
    return list;
}

static size_t count_sharing(bl_value tensor, bl_value tree) {
    size_t count = share_memory(tensor, tree);
    for (size_t i = 0; i < item_count(tree); i++)
        count += count_sharing(tensor, items_of(tree)[i]);
    return count;
}

bool wrote_to_alias(const batch_job *job, const attempt *run) {
    if (run->record.count == 0)
        return false;
    bl_value whole = mapped_leaves(job, job->args), own = mapped_leaves(job, run->args);
    for (size_t i = 0; i < item_count(own); i++) {
        bl_value tensors = bl_tree_leaves(bl_at(whole, i));
        for (size_t k = 0; k < item_count(tensors); k++)
            if (was_written(&run->record, items_of(own)[i]) &&
                count_sharing(items_of(tensors)[k], job->args) > 1)
                return true;
    }
    return false;
}

static bl_value copy_back(const journal *record, const group *g, bl_value whole, bl_value own) {
    bool grad = false;
    for (size_t i = 0; i < record->count; i++)
        grad |= record->entries[i].grad && share_memory(record->entries[i].target, own);
    if (!is_none(g->index))
        note_unseen("examples that disagree write to their arguments");
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad &= grad;
    shim_set_modes(&modes);
    bl_value outcome = BL_NONE;
    for (int64_t i = 0; is_ragged(whole) && i < g->count && !bl_failed(outcome); i++)
        outcome = bl_copy_(items_of(whole)[g->members[i]], bl_select_int(own, 0, i));
    if (!is_ragged(whole))
        outcome = bl_index_put_(whole, BL_TUPLE(index_tensor(g->members, g->count, whole)),
                                bl_narrow(own, 0, 0, g->count));
    shim_set_modes(&saved);
    return outcome;
}

static bl_value refuse_write(bl_value target) {
    return fail("vmap: groups of examples write different data into %s, which all examples share. "
                "Map over it, clone it inside the function, or return the data",
                describe(target));
}

/* `position` counts the group's writes to shared tensors. */
static bl_value note_shared_write(shared_writes *shared, size_t position,
                                  const journal_entry *write) {
    if (shared->is_known) {
        const journal_entry *first = position < shared->count ? &shared->entries[position] : NULL;
        if (!first || !same_elements(first->target, write->target))
            return refuse_write(write->target);
        bl_value equal = bl_allclose(first->backup, write->target, 0, 0, true);
        TRY(equal);
        return bl_as_int(equal) ? BL_NONE : refuse_write(write->target);
    }
    bl_value contents = bl_clone(write->target);
    TRY(contents);
    if (!grow_array(&shared->entries, shared->count, sizeof *shared->entries))
        return OUT_OF_MEMORY;
    shared->entries[shared->count++] =
        (journal_entry){value_retain(write->target), value_retain(contents), write->grad};
    return BL_NONE;
}

bl_value settle_writes(const batch_job *job, const group *g, const attempt *run,
                       shared_writes *shared) {
    const journal *record = &run->record;
    bl_value own = record->count ? mapped_leaves(job, run->args) : BL_NONE;
    bl_value whole = record->count ? mapped_leaves(job, job->args) : BL_NONE;
    TRY(own);
    TRY(whole);
    if (record->irreversible)
        return journal_undo_writes(record);
    size_t position = 0;
    for (size_t i = 0; i < record->count; i++)
        if (!shares_memory_with_any(record->entries[i].target, own))
            TRY(note_shared_write(shared, position++, &record->entries[i]));
    if (position < shared->count)
        return refuse_write(shared->entries[position].target);
    shared->is_known = true;
    for (size_t i = record->count; i-- > 0;)
        if (!shares_memory_with_any(record->entries[i].target, own))
            TRY(journal_write(&record->entries[i], record->entries[i].backup));
    for (size_t i = 0; !g->is_single && i < item_count(own); i++)
        if (was_written(record, items_of(own)[i]))
            TRY(copy_back(record, g, items_of(whole)[i], items_of(own)[i]));
    return BL_NONE;
}

bl_value commit_writes(const shared_writes *shared) {
    for (size_t i = 0; i < shared->count; i++)
        TRY(journal_write(&shared->entries[i], shared->entries[i].backup));
    return BL_NONE;
}

void shared_writes_free(shared_writes *shared) {
    journal_free(&(journal){.entries = shared->entries, .count = shared->count});
}
