/* The structure of a model's inputs and outputs, from PyTorch's description of a pytree.
 *
 * A container whose items have names, such as a dict, a dataclass or the output class of a library,
 * becomes a dict. A list and a named tuple become tuples.
 */
#include "model/reader.h"

static bool names_items(const json_t *list, size_t count) {
    bool does = json_is_array(list) && json_array_size(list) == count;
    for (size_t i = 0; does && i < count; i++)
        does = json_is_string(json_array_get(list, i)) || json_is_integer(json_array_get(list, i));
    return does;
}

/* A dict's context lists its keys, a defaultdict's holds that list, and a dataclass's starts with
 * it. */
static const json_t *keys_of(const json_t *spec, size_t count) {
    const json_t *context = member(spec, "context");
    context = json_is_string(context) ? parse_embedded(context) : context;
    const json_t *places[] = {context, member(context, "dict_context"), json_array_get(context, 0)};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (names_items(places[i], count))
            return places[i];
    return NULL;
}

static const char *key_text(const json_t *keys, size_t index) {
    const json_t *key = json_array_get(keys, index);
    if (json_is_string(key))
        return json_string_value(key);
    return bl_as_string(format_string("%lld", key ? json_integer_value(key) : (long long)index));
}

static bl_value read_branch(reader *r, const json_t *spec, const char *path, int depth,
                            json_t *paths) {
    const json_t *children = member(spec, "children_spec");
    if (!json_is_array(children))
        return fail_damaged("the structure of its inputs or outputs cannot be read");
    if (json_is_null(member(spec, "type")))
        return paths && json_array_append_new(paths, json_string_nocheck(path)) ? OUT_OF_MEMORY
                                                                                : BL_NONE;
    if (depth == BL_MAX_TREE_DEPTH)
        return fail("its inputs or outputs nest more than %d deep", BL_MAX_TREE_DEPTH);
    size_t count = json_array_size(children);
    const json_t *keys = keys_of(spec, count);
    const json_t *tuples = member(r->file->program, "graph_module/treespec_namedtuple_fields");
    const json_t *fields = member(json_object_get(tuples, text_at(spec, "context")), "field_names");
    bl_value *items = scratch(count, sizeof *items);
    const char **names = (const char **)scratch(count, sizeof *names);
    if (!items || !names)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        names[i] = key_text(keys ? keys : fields, i);
        bl_value below = format_string("%.1000s%s%.200s", path, *path ? "_" : "", names[i]);
        TRY(items[i] =
                read_branch(r, json_array_get(children, i), bl_as_string(below), depth + 1, paths));
    }
    return keys ? bl_dict(count, names, items) : bl_tuple(count, items);
}

/* The string holds [protocol, structure]. */
static const json_t *structure(const json_t *string) {
    const json_t *pair = parse_embedded(string);
    return json_integer_value(json_array_get(pair, 0)) == 1 ? json_array_get(pair, 1) : NULL;
}

bl_value read_output_tree(reader *r, const json_t *call) {
    return read_branch(r, structure(member(call, "out_spec")), "", 0, NULL);
}

bl_value read_input_tree(reader *r, const json_t *call, json_t *paths) {
    const json_t *both = member(structure(member(call, "in_spec")), "children_spec");
    const json_t *positional = member(json_array_get(both, 0), "children_spec");
    const json_t *named = member(json_array_get(both, 1), "children_spec");
    if (!json_is_array(positional) || !json_is_array(named))
        return fail_damaged("the structure of its inputs cannot be read");
    size_t first_named = json_array_size(positional), count = first_named + json_array_size(named);
    bl_value *args = scratch(count, sizeof *args);
    for (size_t i = 0; args && i < count; i++) {
        const json_t *spec = i < first_named ? json_array_get(positional, i)
                                             : json_array_get(named, i - first_named);
        TRY(args[i] =
                read_branch(r, spec, key_text(member(call, "forward_arg_names"), i), 1, paths));
    }
    return args ? bl_tuple(count, args) : OUT_OF_MEMORY;
}
