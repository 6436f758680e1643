/* Indexing with lists of index tensors and masks, as in x[i, :, mask]. */
#include "indices.h"

#include "vmap/batch_level.h"

/* The op's indices for [B, ...], with masks turned into integers. */
typedef struct index_list {
    bl_value items[BL_MAX_RANK + 1]; /* the first is for the batch dim, and starts as none */
    bool mapped[BL_MAX_RANK + 1];
    size_t count;
    bool any_mapped;
    int64_t rank;     /* of one example's indices, broadcast together */
    int64_t indexed;  /* how many dims they index */
    int64_t position; /* where their dims go in one example's result */
    bool adjacent;    /* no whole dim lies between them; otherwise their dims go first */
} index_list;

static bool is_mask(bl_value index) {
    int dtype = is_tensor(index) ? dtype_code(index) : -1;
    return dtype == dtype_code(BL_BOOL) || dtype == dtype_code(BL_UINT8);
}

static void add_index(index_list *list, bl_value index, bool mapped) {
    if (list->count == COUNT_OF(list->items)) {
        note_failure(fail("there are more than %d indices", BL_MAX_RANK));
        return;
    }
    if (!is_none(index)) {
        if (list->indexed == 0)
            list->position = (int64_t)list->count - 1;
        else if (is_none(list->items[list->count - 1]))
            list->adjacent = false;
        int64_t rank = bl_rank(index) - mapped;
        list->rank = rank > list->rank ? rank : list->rank;
        list->indexed++;
        list->any_mapped |= mapped;
    }
    list->mapped[list->count] = mapped;
    list->items[list->count++] = index;
}

static bl_value read_indices(const batch_call *c, index_list *list) {
    *list = (index_list){.items = {BL_NONE}, .count = 1, .adjacent = true};
    bl_value indices = arg(c, "indices");
    for (size_t i = 0; i < item_count(indices); i++) {
        bl_value index = items_of(indices)[i];
        bool mapped = item_is_mapped(c, "indices", i);
        if (!is_mask(index)) {
            add_index(list, index, mapped);
            continue;
        }
        bl_value columns = bl_unbind(mapped ? nonzero_of_each(c, index) : bl_nonzero(index), -1);
        TRY(columns);
        for (size_t j = 0; j < item_count(columns); j++)
            add_index(list, items_of(columns)[j], mapped);
    }
    for (size_t i = 0; i < list->count; i++)
        if (list->mapped[i])
            list->items[i] = pad_rank(list->items[i], list->rank);
    if (!list->adjacent)
        list->position = 0;
    return BL_NONE;
}

/* Moves the `count` dims that start at `from` so that they start at `to`. */
static bl_value move_dims(bl_value x, int64_t from, int64_t to, int64_t count) {
    if (from == to || count == 0)
        return x;
    dims sources = {0}, targets = {0};
    for (int64_t i = 0; i < count; i++) {
        dims_append(&sources, from + i);
        dims_append(&targets, to + i);
    }
    return bl_movedim_intlist(x, dims_value(&sources), dims_value(&targets));
}

/* The batch is indexed like any dim, never folded into one, so libtorch checks each index against
 * the example's own size. */
static bl_value take_indexed(batch_call *c) {
    index_list list;
    TRY(read_indices(c, &list));
    if (!is_mapped(c, "self")) {
        set_arg(c, "indices", bl_tuple(list.count - 1, list.items + 1));
        return move_dims(forward(c), list.position, 0, 1);
    }
    if (list.any_mapped)
        list.items[0] = example_starts(c, 1, list.rank, arg(c, "self"));
    set_arg(c, "indices", bl_tuple(list.count, list.items));
    if (list.any_mapped)
        return move_dims(forward(c), 1, 1 + list.position, list.rank);
    return move_dims(forward(c), list.adjacent ? 0 : list.rank, 0, 1);
}

/* x[:, mask] = v with the same v wherever a mapped mask holds, however often that is. */
static bl_value put_where_masked(batch_call *c) {
    bl_value indices = arg(c, "indices"), mask = BL_NONE;
    int64_t position = 0;
    for (size_t i = 0; i < item_count(indices); i++) {
        bl_value index = items_of(indices)[i];
        if (is_none(index))
            continue;
        bool mapped = item_is_mapped(c, "indices", i);
        if (!is_none(mask) || !is_mask(index) || (!mapped && !varies_by_example(index)))
            return DECLINE;
        mask = mapped ? index : bl_unsqueeze(index, 0); /* an outer vmap maps it */
        position = (int64_t)i;
    }
    if (is_none(mask) || bl_rank(mask) < 2)
        return DECLINE;
    int64_t rank = example_rank(c, "self"), masked = bl_rank(mask) - 1;
    bl_value values = pad_rank(batched(c, "values"), rank - masked + 1);
    if (bl_size(values, position + 1) != 1)
        return DECLINE;
    for (int64_t i = 1; i < masked; i++)
        values = bl_unsqueeze(values, position + 1);
    mask = move_dims(pad_rank(cast(mask, BL_BOOL), rank), 1 + rank - masked, 1 + position, masked);

    bl_value self = batched(c, "self");
    values = bl_to_device(values, bl_device_of(self), bl_dtype_of(self));
    bl_value result =
        bl_where(mask, arg_int(c, "accumulate") ? bl_add(self, values) : values, self);
    return is_in_place(c) ? bl_copy_(self, result) : result;
}

static bl_value put_indexed(batch_call *c) {
    bl_value masked = put_where_masked(c);
    if (masked.bits != DECLINE.bits)
        return masked;
    index_list list;
    TRY(read_indices(c, &list));
    bl_value self = batched(c, "self");
    if (list.any_mapped)
        list.items[0] = example_starts(c, 1, list.rank, self);
    if (is_mapped(c, "values") || example_rank(c, "values") > 0) {
        int64_t rank = example_rank(c, "self") - list.indexed + list.rank;
        bl_value values = pad_rank(batched(c, "values"), rank);
        set_arg(c, "values",
                list.any_mapped ? move_dims(values, 1 + list.position, 1, list.rank)
                                : move_dims(values, 0, list.adjacent ? 0 : list.rank, 1));
    }
    set_arg(c, "self", self);
    set_arg(c, "indices", bl_tuple(list.count, list.items));
    return forward(c);
}

static bl_value take(batch_call *c) {
    return bl_index(bl_flatten(arg(c, "self")), BL_TUPLE(arg(c, "index")));
}

static bl_value put(batch_call *c) {
    bl_value self = arg(c, "self"), index = bl_flatten(arg(c, "index"));
    bl_value flat = bl_index_put(bl_flatten(self), BL_TUPLE(index), bl_flatten(arg(c, "source")),
                                 arg(c, "accumulate"));
    return bl_reshape(flat, bl_shape(self));
}

static const batching_entry table[] = {
    {"index.Tensor", CUSTOM(take_indexed)},
    {"_unsafe_index.Tensor", CUSTOM(take_indexed)},
    {"_unsafe_masked_index", DECOMPOSED},
    {"index_put", CUSTOM_OR_IN_PLACE(put_indexed)},
    {"_index_put_impl", CUSTOM_OR_IN_PLACE(put_indexed)},
    {"_unsafe_index_put", CUSTOM(put_indexed)},
    {"_unsafe_masked_index_put_accumulate", DECOMPOSED},
    {"take", DEFINED_AS(take)},
    {"put", DEFINED_AS(put)},
};
BATCHING_RULES(table);
