#include "vmap/ragged.h"

#include "value/op_id.h"
#include "value/tree.h"
#include "vmap/split.h"

#include <batchlift/transforms.h>

bl_value bl_ragged(bl_value examples) {
    if (!is_tuple(examples))
        return fail_kind(examples, "the argument of bl_ragged", "a tuple of tensors");
    for (size_t i = 0; i < item_count(examples); i++)
        if (!is_tensor(items_of(examples)[i]) && !is_ragged(items_of(examples)[i]))
            return fail("ragged: example %zu must be a tensor, not %s", i,
                        describe(items_of(examples)[i]));
    return ragged_new(item_count(examples), items_of(examples));
}

bool has_ragged(bl_value tree) {
    for (size_t i = 0; i < item_count(tree); i++)
        if (has_ragged(items_of(tree)[i]))
            return true;
    return is_ragged(tree);
}

static bl_value note_ragged(bl_value leaf, bl_value entry, const tree_path *path, void *found) {
    (void)path;
    *(bool *)found |= !is_none(entry) && is_ragged(leaf);
    return BL_NONE;
}

bool maps_ragged(bl_value args, bl_value in_dims) {
    bool found = false;
    if (has_ragged(args))
        note_failure(map_examples(args, in_dims, "in_dims", note_ragged, &found));
    return found;
}

static bl_value add_shapes(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)path;
    int64_t *keys = context;
    for (size_t i = 0; !is_none(entry) && i < item_count(leaf); i++) {
        bl_value item = items_of(leaf)[i]; /* one that is itself ragged cannot be stacked */
        keys[i] = (int64_t)hash_word((uint64_t)keys[i],
                                     is_ragged(item) ? i : (uint64_t)outline_key(item));
    }
    return BL_NONE;
}

const int64_t *keys_by_shape(bl_value args, bl_value in_dims, int64_t size) {
    int64_t *keys = scratch((size_t)size, sizeof *keys);
    return keys && !bl_failed(map_examples(args, in_dims, "in_dims", add_shapes, keys)) ? keys
                                                                                        : NULL;
}
