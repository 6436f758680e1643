#include "model/script.h"

#include "aten/saved_model.h"
#include "ops/boxed.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

/* A leaf's own kind tells how it is boxed. */
static const op_param any_leaf = {.type = SHIM_STRING, .optional = true};

static bl_value push_tree(shim_stack *stack, bl_value tree) {
    bool is_dict = bl_kind_of(tree) == BL_KIND_DICT;
    if (bl_kind_of(tree) == BL_KIND_FUNCTION)
        return fail("a TorchScript model takes no function");
    if (!is_dict && !is_tuple(tree))
        return push_values(stack, 1, &any_leaf, &tree);
    for (size_t i = 0; i < item_count(tree); i++) {
        if (is_dict)
            TRY(push_tree(stack, bl_key_at(tree, i)));
        TRY(push_tree(stack, items_of(tree)[i]));
    }
    return shim_pack(stack, item_count(tree) << is_dict, is_dict) ? BL_NONE : fail_from_shim();
}

static bl_value pop_tree(shim_stack *stack, int depth) {
    ptrdiff_t entries;
    bool is_dict;
    bl_value leaf;
    if (depth > BL_MAX_TREE_DEPTH)
        return fail("tuples and dicts nest at most %d deep", BL_MAX_TREE_DEPTH);
    if (!shim_unpack(stack, &entries, &is_dict))
        return fail_from_shim();
    if (entries < 0) {
        TRY(pop_values(stack, 1, &any_leaf, &leaf));
        return leaf;
    }
    size_t count = (size_t)entries >> is_dict;
    bl_value *items = scratch(count, sizeof *items);
    const char **keys = (const char **)scratch(count, sizeof *keys);
    if (!items || !keys)
        return OUT_OF_MEMORY;
    for (size_t i = count; i-- > 0;) {
        TRY(items[i] = pop_tree(stack, depth + 1));
        bl_value key = is_dict ? pop_tree(stack, depth + 1) : BL_NONE;
        TRY(key);
        keys[i] = bl_kind_of(key) == BL_KIND_STRING ? bl_as_string(key) : describe(key);
    }
    return is_dict ? bl_dict(count, keys, items) : bl_tuple(count, items);
}

static void close_stack(void *stack) {
    shim_stack_close(stack);
}

/* It lasts until the scope closes. */
static bl_value open_stack(shim_stack **stack) {
    return (*stack = shim_stack_open()) ? object_new(*stack, close_stack) : fail_from_shim();
}

static bl_value call_forward(bl_value module, bl_value args) {
    shim_stack *stack;
    TRY(open_stack(&stack));
    TRY(push_tree(stack, module));
    for (size_t i = 0; i < item_count(args); i++)
        TRY(push_tree(stack, items_of(args)[i]));
    return shim_script_forward(stack) ? pop_tree(stack, 0) : fail_from_shim();
}

/* A tied parameter goes by its first name. What cannot be differentiated by stays in the module. */
static bl_value distinct_parameters(bl_value all) {
    TRY(all);
    bl_value *tensors = scratch(item_count(all), sizeof *tensors);
    const char **names = (const char **)scratch(item_count(all), sizeof *names);
    if (!tensors || !names)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < item_count(all); i++) {
        bool is_wanted = is_floating(items_of(all)[i]) || is_complex(items_of(all)[i]);
        for (size_t earlier = 0; is_wanted && earlier < count; earlier++)
            is_wanted = !bl_same(tensors[earlier], items_of(all)[i]);
        tensors[count] = items_of(all)[i];
        names[count] = bl_as_string(bl_key_at(all, i));
        count += is_wanted;
    }
    return bl_dict(count, names, tensors);
}

bl_value load_script(const char *path) {
    shim_stack *stack;
    TRY(open_stack(&stack));
    if (!shim_script_load(path, stack))
        return fail_from_shim();
    bl_value own = distinct_parameters(pop_tree(stack, 0));
    TRY(own);
    bl_value forward = function_with_state(call_forward, pop_tree(stack, 0));
    return BL_TUPLE(bl_substitute(forward, own), bl_tree_map(bl_op("detach"), BL_TUPLE(own)));
}
