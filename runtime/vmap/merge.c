/* Puts the groups' results back in the order of the batch. */
#include "dispatch/reading.h"
#include "value/tree.h"
#include "vmap/groups.h"

#include <batchlift/ops.h>
#include <inttypes.h>

/* Examples of this size are copied one run at a time, which saves a pass over them. */
enum { LARGE_EXAMPLE_BYTES = 8192 };

typedef struct merging {
    const batch_job *job;
    const group **groups; /* those that there are, in order */
    bl_value *leaves;     /* of each one's result */
    size_t count, next_leaf;
    size_t *owner;         /* for each example: its group, */
    int64_t *row;          /* and its place in it */
    bool is_computed;      /* whether a recording computes who is where */
    bl_value places;       /* none until needed: each example's row among all groups' */
    bl_value *parts;       /* each group's share of the result at hand */
    bl_value *per_example; /* room for a value for each example */
} merging;

static bl_value example_at(const merging *m, int64_t i) {
    bl_value part = m->parts[m->owner[i]];
    if (m->groups[m->owner[i]]->is_single)
        return part;
    return is_ragged(part) ? items_of(part)[m->row[i]] : bl_select_int(part, 0, m->row[i]);
}

static bl_value all_examples(const merging *m) {
    for (int64_t i = 0; i < m->job->size; i++)
        TRY(m->per_example[i] = example_at(m, i));
    return ragged_new((size_t)m->job->size, m->per_example);
}

static bl_value example_shape(const merging *m, size_t k) {
    dims sizes = sizes_of(m->parts[k]);
    if (!m->groups[k]->is_single)
        dims_remove(&sizes, 0);
    return dims_value(&sizes);
}

static bool shapes_agree(const merging *m) {
    for (size_t k = 0; k < m->count; k++)
        if (!is_tensor(m->parts[k]) || !bl_same(example_shape(m, k), example_shape(m, 0)))
            return false;
    return true;
}

static bl_value find_places(const merging *m, bl_value like) {
    int64_t size = m->job->size, total = 0;
    int64_t *starts = scratch(m->count, sizeof *starts),
            *places = scratch((size_t)size, sizeof *places);
    bl_value *indices = scratch(m->count, sizeof *indices);
    if (!starts || !places || !indices)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < m->count; total += group_size(m->groups[k++])) {
        starts[k] = total;
        indices[k] = m->groups[k]->index;
    }
    for (int64_t i = 0; i < size; i++)
        places[i] = starts[m->owner[i]] + m->row[i];
    if (!m->is_computed)
        return index_tensor(places, size, like);
    bl_value all = bl_cat(bl_tuple(m->count, indices));
    return bl_scatter_reduce(bl_new_full(all, BL_TUPLE(size), total), 0, all,
                             bl_arange(total, BL_INT64, BL_NONE, bl_device_of(all)), "amin");
}

static bl_value stacked(merging *m) {
    bool are_single = true, is_watched = level_current() != NULL;
    for (size_t k = 0; k < m->count; k++) {
        are_single &= m->groups[k]->is_single;
        is_watched |= requires_grad_anywhere(m->parts[k]);
    }
    bl_value first = m->parts[0];
    int64_t bytes = bl_numel(first) / group_size(m->groups[0]) * (int64_t)dtype_size(first);
    if (are_single || (!is_watched && bytes >= LARGE_EXAMPLE_BYTES))
        return bl_stack(all_examples(m));
    for (size_t k = 0; k < m->count; k++)
        if (m->groups[k]->is_single)
            m->parts[k] = bl_unsqueeze(m->parts[k], 0);
    if (is_none(m->places))
        m->places = find_places(m, first);
    return bl_index_select(bl_cat(bl_tuple(m->count, m->parts)), 0, on_device_of(m->places, first));
}

static bl_value are_equal(bl_value a, bl_value b) {
    if (bl_same(a, b))
        return bl_bool(true);
    if (is_tensor(a) && is_tensor(b) && outline_key(a) == outline_key(b))
        return bl_allclose(a, b, 0, 0, true);
    return bl_bool(false);
}

static bl_value merge_leaf(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    merging *m = context;
    bool is_shared = is_none(entry);
    for (size_t k = 0; k < m->count; k++) {
        m->parts[k] = items_of(m->leaves[k])[m->next_leaf];
        if (is_none(m->parts[k]) != is_none(leaf))
            return fail("vmap: result%s is none for some examples only", path_text(path));
        bl_value equal = is_shared ? are_equal(leaf, m->parts[k]) : bl_bool(true);
        TRY(equal);
        if (!bl_as_int(equal))
            return fail("vmap: out_dims has none for result%s, but it differs between examples",
                        path_text(path));
    }
    m->next_leaf++;
    if (is_shared || is_none(leaf))
        return leaf;
    if (shapes_agree(m))
        return stacked(m);
    if (m->is_computed)
        note_unseen("the shapes of the results depend on the values");
    return all_examples(m);
}

static bl_value add_group(merging *m, const group *g) {
    for (int64_t i = 0; i < g->count; i++) {
        m->owner[g->members[i]] = m->count;
        m->row[g->members[i]] = i;
    }
    m->groups[m->count] = g;
    m->is_computed &= !is_none(g->index);
    m->leaves[m->count] = examples_like(m->groups[0]->result, g->result, "its result");
    if (bl_failed(m->leaves[m->count]))
        return fail_within(m->leaves[m->count],
                           "vmap: example %" PRId64 " gives another structure than example 0",
                           g->members[0]);
    m->count++;
    return BL_NONE;
}

bl_value merge_results(const batch_job *job, const group *groups) {
    size_t size = (size_t)job->size;
    merging m = {job,
                 (const group **)scratch(size, sizeof *m.groups),
                 scratch(size, sizeof *m.leaves),
                 .owner = scratch(size, sizeof *m.owner),
                 .row = scratch(size, sizeof *m.row),
                 .is_computed = current_recording() && is_none(current_recording()->unseen),
                 .places = BL_NONE,
                 .parts = scratch(size, sizeof *m.parts),
                 .per_example = scratch(size, sizeof *m.per_example)};
    if (!m.groups || !m.leaves || !m.owner || !m.row || !m.parts || !m.per_example)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < size; i++)
        if (groups[i].count > 0)
            TRY(add_group(&m, &groups[i]));
    return map_examples(groups[0].result, job->out_dims, "vmap: out_dims", merge_leaf, &m);
}
