/* Reads the sample files, and finds an op's samples. */
#include "coverage/trackers/samples.h"

#include "aten/abilities.h"

#include "coverage/command/files.h"
#include "coverage/trackers/draw.h"
#include "dispatch/dispatch.h"

#include "io/file.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

/* For each op's name, the list of its samples. */
static json_t *by_op;

static bool is_name_list(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!json_is_string(json_array_get(list, i)))
            return false;
    }
    return json_is_array(list);
}

static bool is_name_groups(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!is_name_list(json_array_get(list, i)))
            return is_name_list(list);
    }
    return json_is_array(list);
}

static bool is_object(const json_t *value) {
    return json_is_object(value);
}

static bool is_boolean(const json_t *value) {
    return json_is_boolean(value);
}

static bool is_text(const json_t *value) {
    return json_string_length(value) > 0;
}

static bool is_text_or_list(const json_t *value) {
    return is_text(value) || is_name_list(value);
}

static bool is_comparison(const json_t *value) {
    const char *text = json_string_value(value);
    return text && (strcmp(text, "values") == 0 || strcmp(text, "shapes") == 0);
}

static bool is_tolerance(const json_t *value) {
    return json_is_number(value) && json_number_value(value) >= 0 && json_number_value(value) < 1;
}

static bool is_workspace(const json_t *value) {
    bool positions = json_is_array(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        positions &= json_integer_value(json_array_get(value, i)) > 0;
    return json_integer_value(value) > 0 || positions || is_name_list(value);
}

static bool is_ability(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strcmp(text, "grouped attention") == 0;
}

static const struct {
    const char *key, *expected;
    bool (*holds)(const json_t *value);
} keys[] = {
    {"ops", "a list of op names", is_name_list},
    {"args", "an object", is_object},
    {"let", "an object", is_object},
    {"shared", "a list of argument names", is_name_list},
    {"opaque", "a list of argument names", is_name_list},
    {"together", "a list of argument names, or a list of such lists", is_name_groups},
    {"constant", "a list of argument names", is_name_list},
    {"moderate", "a list of op names", is_name_list},
    {"bounded", "a list of op names", is_name_list},
    {"compare", "\"values\" or \"shapes\"", is_comparison},
    {"workspace",
     "the position of a result after the first, or a list of those or of argument names",
     is_workspace},
    {"tolerance", "a number from 0 up to 1", is_tolerance},
    {"unavailable", "a part of libtorch's error message, or a list of them", is_text_or_list},
    {"unshared_draws", "a part of the error under the same randomness", is_text},
    {"inference", "true or false", is_boolean},
    {"needs", "\"grouped attention\"", is_ability},
    {"note", "text", is_text},
};

static bl_value check_keys(json_t *spec) {
    if (!json_object_get(spec, "ops"))
        return fail("a sample must be an object with \"ops\"");
    const char *key;
    json_t *value;
    json_object_foreach(spec, key, value) {
        size_t k = 0;
        while (k < COUNT_OF(keys) && strcmp(keys[k].key, key) != 0)
            k++;
        if (k == COUNT_OF(keys))
            return fail("unknown key \"%s\"", key);
        if (!keys[k].holds(value))
            return fail("\"%s\" must be %s", key, keys[k].expected);
    }
    return BL_NONE;
}

static bl_value add_samples(const char *file, json_t *list) {
    if (!json_is_array(list))
        return fail("%s must hold a list of samples", file);
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *spec = json_array_get(list, i);
        bl_value checked = check_keys(spec);
        if (bl_failed(checked))
            return fail_within(checked, "%s #%zu", file, i + 1);
        if (json_object_set_new(spec, "where", json_sprintf("%s #%zu", file, i + 1)) != 0)
            return fail("the name of %s is not UTF-8", file);
        if (json_object_get(spec, "needs") && !shim_is_able(SHIM_GROUPED_ATTENTION))
            continue;
        const json_t *ops = json_object_get(spec, "ops");
        for (size_t k = 0; k < json_array_size(ops); k++) {
            const char *name = json_string_value(json_array_get(ops, k));
            if (!json_object_get(by_op, name))
                json_object_set_new(by_op, name, json_array());
            json_array_append(json_object_get(by_op, name), spec);
        }
    }
    return BL_NONE;
}

static bl_value load_file(const char *folder, const char *file) {
    json_t *list = NULL;
    TRY(file_read_json(bl_as_string(format_string("%s/%s", folder, file)), &list));
    bl_value result = add_samples(file, list);
    json_decref(list);
    return result;
}

static int is_sample_file(const struct dirent *entry) {
    const char *extension = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && extension && strcmp(extension, ".json") == 0;
}

static bl_value unknown_ops(void) {
    bl_value *names = scratch(json_object_size(by_op) + 1, sizeof *names);
    if (!names)
        return OUT_OF_MEMORY;
    size_t count = 0;
    const char *name;
    json_t *list;
    json_object_foreach(by_op, name, list) {
        if (!op_named(name))
            names[count++] = bl_string(name);
    }
    return bl_tuple(count, names);
}

bl_value samples_load(const char *folder) {
    TRY(runtime_start());
    json_decref(by_op);
    by_op = json_object();
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_sample_file, alphasort);
    if (count < 0)
        return fail_on_file("read", folder);
    bl_value result = BL_NONE;
    for (int i = 0; i < count; i++) {
        if (!bl_failed(result))
            result = load_file(folder, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    return bl_failed(result) ? result : unknown_ops();
}

bool sample_at(const op_record *op, size_t index, sample *found) {
    const op_record *owner = op;
    while (!json_object_get(by_op, owner->name) && owner->base)
        owner = owner->base;
    const json_t *spec = json_array_get(json_object_get(by_op, owner->name), index);
    *found = (sample){op, owner, spec, json_string_value(json_object_get(spec, "where"))};
    return spec != NULL;
}

bool sample_lists(const sample *s, const json_t *names, int param) {
    int original = corresponding_param(s->op, param, s->written_for);
    return has_name(names, s->op->params[param].name) ||
           (original >= 0 && has_name(names, s->written_for->params[original].name));
}

bool sample_is_workspace(const sample *s, size_t result) {
    const json_t *listed = json_object_get(s->spec, "workspace");
    bool found = (size_t)json_integer_value(listed) == result;
    for (size_t i = 0; i < json_array_size(listed); i++)
        found |= (size_t)json_integer_value(json_array_get(listed, i)) == result;
    return found && result > 0;
}
