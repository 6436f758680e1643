/* Puts the groups' results back in the order of the batch. */
#include "dispatch/reading.h"
#include "value/tree.h"
#include "vmap/groups.h"

#include <batchlift/ops.h>
#include <inttypes.h>
#include <string.h>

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
    bl_value merged;       /* the tuple of the parts whose factors were merged in their stead */
} merging;

static bl_value example_at(const merging *m, const bl_value *parts, int64_t i) {
    bl_value part = parts[m->owner[i]];
    if (m->groups[m->owner[i]]->is_single)
        return part;
    return is_ragged(part) ? items_of(part)[m->row[i]] : bl_select_int(part, 0, m->row[i]);
}

static bl_value all_examples(const merging *m, const bl_value *parts) {
    for (int64_t i = 0; i < m->job->size; i++)
        TRY(m->per_example[i] = example_at(m, parts, i));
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

static bool is_transposed(bl_value batch) {
    shim_meta meta = meta_of(batch);
    return meta.rank == 3 && !meta.contiguous && meta.strides[1] == 1 &&
           meta.strides[2] == meta.sizes[1] &&
           (meta.sizes[0] == 1 || meta.strides[0] == meta.sizes[1] * meta.sizes[2]);
}

/* `parts` has a tensor for each group, and is used up. */
static bl_value interleaved(merging *m, bl_value *parts) {
    bool are_single = true, are_transposed = true, is_watched = level_current() != NULL;
    for (size_t k = 0; k < m->count; k++) {
        are_single &= m->groups[k]->is_single;
        are_transposed &= !m->groups[k]->is_single && is_transposed(parts[k]);
        is_watched |= requires_grad_anywhere(parts[k]);
    }
    int64_t bytes = bl_numel(parts[0]) / group_size(m->groups[0]) * (int64_t)dtype_size(parts[0]);
    bool by_example = are_single || (!is_watched && bytes >= LARGE_EXAMPLE_BYTES);
    for (size_t k = 0; k < m->count; k++) {
        if (are_transposed) /* it is quicker to copy them as they lie */
            parts[k] = bl_transpose(parts[k], 1, 2);
        else if (!by_example && m->groups[k]->is_single)
            parts[k] = bl_unsqueeze(parts[k], 0);
    }
    if (!by_example && is_none(m->places))
        m->places = find_places(m, parts[0]);
    bl_value whole = by_example ? bl_stack(all_examples(m, parts))
                                : bl_index_select(bl_cat(bl_tuple(m->count, parts)), 0,
                                                  on_device_of(m->places, parts[0]));
    return are_transposed ? bl_transpose(whole, 1, 2) : whole;
}

static bool are_alike_but_in_dim_0(dims a, dims b) {
    return a.count == b.count &&
           memcmp(a.at + 1, b.at + 1, (size_t)(a.count - 1) * sizeof *a.at) == 0;
}

/* The product of which a group's part is a view, with each example whole and in its place; or NULL.
 */
static deferred_product *product_in(const merging *m, size_t k) {
    bl_value part = m->parts[k];
    deferred_product *product =
        m->groups[k]->is_single ? NULL : deferred_find(m->job->products, part);
    if (!product || bl_size(product->result, 0) != bl_size(part, 0) ||
        dtype_code(part) != dtype_code(product->result))
        return NULL;
    shim_meta meta = meta_of(part);
    return meta.numel == bl_numel(product->result) && !meta.negative &&
                   (meta.contiguous || is_transposed(part))
               ? product
               : NULL;
}

/* The result as one product of merged factors, or none if it is no such thing. */
static bl_value from_factors(merging *m) {
    const deferred_product *first = m->job->products ? product_in(m, 0) : NULL;
    bl_value *lefts = first ? scratch(2 * m->count, sizeof *lefts) : NULL, part = m->parts[0];
    if (!lefts)
        return first ? OUT_OF_MEMORY : BL_NONE;
    bl_value *rights = lefts + m->count;
    for (size_t k = 0; k < m->count; k++) {
        const deferred_product *own = product_in(m, k);
        if (!own || strcmp(own->op, first->op) != 0 ||
            is_transposed(m->parts[k]) != is_transposed(part) ||
            dtype_code(own->left) != dtype_code(first->left) ||
            !are_alike_but_in_dim_0(sizes_of(own->left), sizes_of(first->left)) ||
            !are_alike_but_in_dim_0(sizes_of(own->right), sizes_of(first->right)))
            return BL_NONE;
        lefts[k] = value_hold(own->left);
        rights[k] = value_hold(own->right);
    }
    shim_modes saved = stop_autocast();
    bl_value op = bl_op(first->op),
             whole = BL_CALL(op, interleaved(m, lefts), interleaved(m, rights));
    shim_set_modes(&saved);
    for (size_t k = 0; k < m->count; k++)
        TRY(m->merged = tuple_append(m->merged, m->parts[k]));
    dims sizes = sizes_of(part);
    sizes.at[0] = m->job->size;
    if (!is_transposed(part))
        return bl_reshape(whole, dims_value(&sizes));
    return bl_transpose(bl_reshape(whole, BL_TUPLE(sizes.at[0], sizes.at[2], sizes.at[1])), 1, 2);
}

static bl_value stacked(merging *m) {
    bl_value product = from_factors(m);
    return is_none(product) ? interleaved(m, m->parts) : product;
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
    return all_examples(m, m->parts);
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
                 .merged = BL_EMPTY,
                 .parts = scratch(size, sizeof *m.parts),
                 .per_example = scratch(size, sizeof *m.per_example)};
    if (!m.groups || !m.leaves || !m.owner || !m.row || !m.parts || !m.per_example)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < size; i++)
        if (groups[i].count > 0)
            TRY(add_group(&m, &groups[i]));
    bl_value result =
        map_examples(groups[0].result, job->out_dims, "vmap: out_dims", merge_leaf, &m);
    for (size_t i = 0; i < item_count(m.merged); i++) {
        deferred_product *product = deferred_find(job->products, items_of(m.merged)[i]);
        if (product && !shares_memory_with_any(product->result, result))
            product->is_owed = false;
    }
    return result;
}
