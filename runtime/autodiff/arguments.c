#include "autodiff/arguments.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <inttypes.h>
#include <string.h>

static bl_value check_argnums(const char *transform, bl_value argnums) {
    TRY(argnums);
    bl_value all = is_tuple(argnums) ? argnums : BL_TUPLE(argnums);
    TRY(all);
    bool integers = item_count(all) > 0;
    for (size_t i = 0; i < item_count(all); i++)
        integers &= bl_kind_of(items_of(all)[i]) == BL_KIND_INT;
    return integers ? argnums
                    : fail("%s: argnums must be an integer or a tuple of them, not %s", transform,
                           describe(argnums));
}

bl_value derivative_function(const char *transform, bl_value (*run)(bl_value, bl_value), bl_value f,
                             const bl_grad_options *given) {
    bl_grad_options options;
    TRY(read_options(transform, f, given, &options, sizeof options));
    return function_with_state(run, write_spec(transform, f, options.argnums, options.has_aux));
}

typedef struct packed_spec {
    bl_value name, f, argnums, has_aux;
} packed_spec;

bl_value write_spec(const char *transform, bl_value f, bl_value argnums, bool has_aux) {
    argnums = check_argnums(transform, is_default(argnums) ? bl_int(0) : integer_option(argnums));
    return PACK(packed_spec, bl_string(transform), f, argnums, bl_bool(has_aux));
}

derivative_spec read_spec(bl_value state) {
    packed_spec p = UNPACK(packed_spec, state);
    return (derivative_spec){bl_as_string(p.name), p.f, p.argnums, bl_as_int(p.has_aux) != 0};
}

static size_t selected_count(const derivative_spec *spec) {
    return is_tuple(spec->argnums) ? item_count(spec->argnums) : 1;
}

static int64_t argnum_at(const derivative_spec *spec, size_t index) {
    return bl_as_int(is_tuple(spec->argnums) ? items_of(spec->argnums)[index] : spec->argnums);
}

static size_t position_at(const derivative_spec *spec, size_t index, bl_value args) {
    int64_t argnum = argnum_at(spec, index);
    return (size_t)argnum + (argnum < 0 ? item_count(args) : 0);
}

static bl_value check_differentiable(bl_value leaf, bl_value position, const tree_path *path,
                                     void *name) {
    if (is_tensor(leaf) && (is_floating(leaf) || is_complex(leaf)))
        return admit(leaf);
    return fail("%s: args[%" PRId64 "]%s is %s, but only floating and complex tensors can be "
                "differentiated by; choose the arguments with argnums",
                (const char *)name, bl_as_int(position), path_text(path), describe(leaf));
}

bl_value select_arguments(const derivative_spec *spec, bl_value args) {
    size_t count = selected_count(spec);
    bl_value *selected = scratch(count, sizeof *selected);
    bool *taken = scratch(item_count(args), sizeof *taken);
    if (!selected || !taken)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        size_t position = position_at(spec, i, args);
        if (position >= item_count(args))
            return fail("%s: argnums has %" PRId64 ", but the function was given %zu arguments",
                        spec->name, argnum_at(spec, i), item_count(args));
        if (taken[position])
            return fail("%s: argnums names argument %zu twice", spec->name, position);
        taken[position] = true;
        TRY(selected[i] = tree_map_prefix(items_of(args)[position], bl_int((int64_t)position),
                                          "argnums", check_differentiable, (void *)spec->name));
    }
    return is_tuple(spec->argnums) ? bl_tuple(count, selected) : selected[0];
}

bl_value call_with_selected(const derivative_spec *spec, bl_value args, bl_value selected) {
    TRY(selected);
    bl_value *items = scratch(item_count(args), sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    memcpy(items, items_of(args), item_count(args) * sizeof *items);
    for (size_t i = 0; i < selected_count(spec); i++)
        items[position_at(spec, i, args)] =
            is_tuple(spec->argnums) ? items_of(selected)[i] : selected;
    bl_value result = admit(bl_call(spec->f, item_count(args), items));
    TRY(result);
    return spec->has_aux ? check_pair_with_aux(spec->name, result) : BL_TUPLE(result, BL_NONE);
}

bl_value check_pair_with_aux(const char *transform, bl_value result) {
    if (!is_tuple(result) || item_count(result) != 2)
        return fail("%s: with has_aux the function must return (result, aux), not %s", transform,
                    describe(result));
    return result;
}

bl_value matching_leaves(bl_value like, bl_value tree, const char *name) {
    bl_value leaves = admit(tree_leaves_like(like, tree, name)), models = bl_tree_leaves(like);
    TRY(leaves);
    TRY(models);
    for (size_t i = 0; i < item_count(leaves); i++) {
        bl_value leaf = items_of(leaves)[i], model = items_of(models)[i];
        if (!is_tensor(leaf) || !bl_same(bl_shape(leaf), bl_shape(model)) ||
            dtype_code(leaf) != dtype_code(model))
            return fail("%s has %s where %s is needed", name, describe(leaf), describe(model));
    }
    return leaves;
}

static bl_value check_tensor(bl_value leaf, bl_value unused, const tree_path *path, void *name) {
    (void)unused;
    return is_tensor(leaf) ? leaf
                           : fail("%s: result%s is %s, not a tensor; return it as aux",
                                  (const char *)name, path_text(path), describe(leaf));
}

bl_value tensors_only(const derivative_spec *spec, bl_value result) {
    return tree_map_prefix(result, BL_NONE, "result", check_tensor, (void *)spec->name);
}
