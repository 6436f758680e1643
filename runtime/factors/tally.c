#include "factors/tally.h"

#include "dispatch/level.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

bl_value tally_new(bl_value sums, bl_value each, bl_value aux) {
    return PACK(tally, sums, BL_TUPLE(PACK(portion, each, BL_NONE)),
                BL_TUPLE(PACK(portion, aux, BL_NONE)));
}

bl_value added(bl_value sums, bl_value more) {
    if (is_none(sums) || is_none(more))
        return is_none(sums) ? more : sums;
    return bl_tree_map(bl_op(level_current() ? "add.Tensor" : "add_.Tensor"), BL_TUPLE(sums, more));
}

static bl_value with_portions(bl_value all, bl_value more, bl_value positions) {
    all = is_none(all) ? BL_EMPTY : all;
    for (size_t i = 0; i < item_count(more); i++) {
        portion p = UNPACK(portion, items_of(more)[i]);
        p.positions = is_none(p.positions) ? positions : bl_index_select(positions, 0, p.positions);
        all = tuple_append(all, PACK(portion, p.rows, p.positions));
    }
    return all;
}

bl_value tally_joined(bl_value so_far, bl_value more, bl_value positions) {
    TRY(so_far);
    if (is_none(positions) || bl_failed(more))
        return more;
    tally all = UNPACK(tally, so_far), own = UNPACK(tally, more);
    positions = bl_to(positions, "cpu", BL_INT64);
    return PACK(tally, added(all.sums, own.sums), with_portions(all.each, own.each, positions),
                with_portions(all.aux, own.aux, positions));
}

/* Merging rows --------------------------------------------------------------------------------- */

typedef struct merging {
    bl_value places;
    bl_value *leaves, *parts; /* for each tree: all its leaves, and the one at hand */
    size_t count, next_leaf;
} merging;

static bool can_be_joined(bl_value a, bl_value b) {
    if (!is_tensor(a) || !is_tensor(b) || bl_rank(a) != bl_rank(b))
        return false;
    for (int64_t dim = 1; dim < bl_rank(a); dim++)
        if (bl_size(a, dim) != bl_size(b, dim))
            return false;
    return true;
}

static bl_value as_ragged(const merging *m) {
    bl_value *rows = scratch(m->count, sizeof *rows);
    if (!rows)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < m->count; k++)
        rows[k] = is_ragged(m->parts[k]) ? m->parts[k] : bl_unbind(m->parts[k], 0);
    bl_value all = bl_tree_leaves(bl_tuple(m->count, rows));
    TRY(all);
    size_t size = item_count(all);
    if (is_none(m->places))
        return ragged_new(size, items_of(all));
    int64_t *places = scratch(size, sizeof *places);
    if (!places || !(rows = scratch(size, sizeof *rows)))
        return OUT_OF_MEMORY;
    TRY(bl_read(m->places, BL_INT64, places, size));
    for (size_t i = 0; i < size; i++)
        rows[i] = items_of(all)[places[i]];
    return ragged_new(size, rows);
}

static bl_value merge_leaf(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)entry;
    merging *m = context;
    bool agree = true;
    for (size_t k = 0; k < m->count; k++) {
        m->parts[k] = items_of(m->leaves[k])[m->next_leaf];
        agree &= can_be_joined(leaf, m->parts[k]);
        if (is_none(m->parts[k]) != is_none(leaf))
            return fail("aux%s is none for some examples only", path_text(path));
    }
    m->next_leaf++;
    if (is_none(leaf) || !agree)
        return is_none(leaf) ? leaf : as_ragged(m);
    bl_value all = bl_cat(bl_tuple(m->count, m->parts));
    return is_none(m->places) ? all : bl_index_select(all, 0, on_device_of(m->places, all));
}

static bl_value merged(size_t count, const bl_value *trees, bl_value places) {
    TRY(places);
    if (count == 1 && is_none(places))
        return trees[0];
    merging m = {places, scratch(count, sizeof *m.leaves), scratch(count, sizeof *m.parts), count};
    if (!m.leaves || !m.parts)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < count; k++)
        TRY(m.leaves[k] = examples_like(trees[0], trees[k], "another example's aux"));
    return map_examples(trees[0], BL_NONE, "aux", merge_leaf, &m);
}

bl_value rows_in_turn(bl_value trees) {
    TRY(trees);
    return merged(item_count(trees), items_of(trees), BL_NONE);
}

bl_value places_of(bl_value portions) {
    TRY(portions);
    size_t count = item_count(portions);
    bl_value *positions = scratch(count, sizeof *positions);
    if (!positions)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < count; k++)
        positions[k] = UNPACK(portion, items_of(portions)[k]).positions;
    return is_none(positions[0]) ? BL_NONE : bl_argsort(bl_cat(bl_tuple(count, positions)));
}

bl_value rows_in_order(bl_value portions) {
    TRY(portions);
    size_t count = item_count(portions);
    bl_value *trees = scratch(count, sizeof *trees);
    if (!trees)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < count; k++)
        trees[k] = UNPACK(portion, items_of(portions)[k]).rows;
    return merged(count, trees, places_of(portions));
}
