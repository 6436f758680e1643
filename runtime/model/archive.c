#include "model/archive.h"

#include <batchlift/model.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

enum { SCHEMA_MAJOR = 8 };

bl_value fail_damaged(const char *format, ...) {
    char what[400];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    return fail("the archive is damaged: %s", what);
}

json_t *member(const json_t *json, const char *path) {
    for (;; path += strcspn(path, "/") + 1) {
        char key[64];
        snprintf(key, sizeof key, "%.*s", (int)strcspn(path, "/"), path);
        json = json_object_get(json, key);
        if (!strchr(path, '/'))
            return (json_t *)json;
    }
}

const char *text_at(const json_t *json, const char *path) {
    const char *text = json_string_value(member(json, path));
    return text ? text : "";
}

const char *variant_of(const json_t *json, json_t **content) {
    void *only = json_object_size(json) == 1 ? json_object_iter((json_t *)json) : NULL;
    *content = json_object_iter_value(only);
    return only ? json_object_iter_key(only) : "";
}

static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

const char *node_target(const json_t *node, bool *is_wrapped) {
    *is_wrapped = strcmp(text_at(node, "target"), "torch.ops.higher_order.with_effects") == 0;
    return *is_wrapped ? text_at(json_array_get(member(node, "inputs"), 1), "arg/as_operator")
                       : text_at(node, "target");
}

bl_value target_op_name(const char *target) {
    const char *space = after(target, "torch.ops."), *name = space ? strchr(space, '.') : NULL;
    if (!name || after(space, "higher_order."))
        return BL_NONE;
    return after(space, "aten.") ? bl_string(name + 1)
                                 : format_string("%.*s::%s", (int)(name - space), space, name + 1);
}

static void release_json(void *json) {
    json_decref(json);
}

json_t *until_scope_closes(json_t *json) {
    return json && !bl_failed(object_new(json, release_json)) ? json : NULL;
}

json_t *parse_embedded(const json_t *string) {
    const char *text = json_string_value(string);
    return text ? until_scope_closes(json_loads(text, JSON_DECODE_ANY, NULL)) : NULL;
}

/* Leaves `*text` NULL if there is no such entry. */
static bl_value read_text(const archive *file, const char *entry, char **text, size_t *length) {
    const char *name = bl_as_string(format_string("%s%s", file->folder, entry));
    bl_value size = zip_entry_size(file->zip, name);
    *text = NULL;
    if (bl_kind_of(size) != BL_KIND_INT)
        return size;
    if ((*length = (size_t)bl_as_int(size)) > BL_MAX_MODEL_JSON)
        return fail("%.200s has %zu bytes, and the limit is %d", entry, *length, BL_MAX_MODEL_JSON);
    *text = scratch(*length + 1, 1);
    return *text ? zip_entry_read(file->zip, name, *text, *length) : OUT_OF_MEMORY;
}

bl_value archive_read_json(const archive *file, const char *entry, json_t **json) {
    bl_scope scope = bl_enter();
    char *text;
    size_t length = 0;
    json_error_t error;
    bl_value outcome = read_text(file, entry, &text, &length);
    *json = NULL;
    if (!bl_failed(outcome) && text &&
        !(*json = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error)))
        outcome = fail("cannot read the JSON in %.200s: %s", entry, error.text);
    outcome = bl_leave(scope, outcome);
    return *json && !(*json = until_scope_closes(*json)) ? OUT_OF_MEMORY : outcome;
}

/* An entry that holds one word, and may be missing. */
static bl_value expect_word(const archive *file, const char *entry, const char *word) {
    char *text;
    size_t length;
    TRY(read_text(file, entry, &text, &length));
    if (text && strcmp(text, word) != 0)
        return fail("its %s is \"%.20s\", and only \"%s\" can be read", entry, text, word);
    return BL_NONE;
}

/* The folder that holds an entry of this name at the top, or NULL. It is named after the file as it
 * was first saved. */
static const char *folder_with(zip_reader *zip, const char *entry) {
    const char *name;
    for (size_t i = 0; (name = zip_entry_name(zip, i)); i++) {
        int length = strchr(name, '/') ? (int)(strchr(name, '/') + 1 - name) : 0;
        if (strcmp(name + length, entry) == 0)
            return bl_as_string(format_string("%.*s", length, name));
    }
    return NULL;
}

/* The one named "model", which torch.export.save writes, or else the only one. */
static bl_value choose_model(archive *file) {
    size_t count = 0;
    const char *entry;
    for (size_t i = 0; (entry = zip_entry_name(file->zip, i)); i++) {
        const char *inside = after(entry, file->folder);
        const char *name = inside ? after(inside, "models/") : NULL;
        const char *extension = name ? strrchr(name, '.') : NULL;
        if (!extension || strcmp(extension, ".json") != 0)
            continue;
        if (count++ == 0 || strcmp(name, "model.json") == 0)
            file->model_name = bl_as_string(format_string("%.*s", (int)(extension - name), name));
    }
    if (count == 0)
        return fail("it holds no exported program. An AOTInductor package has only compiled code; "
                    "save the model with torch.export.save");
    if (count > 1 && strcmp(file->model_name, "model") != 0)
        return fail("it holds %zu programs, and none is named \"model\"", count);
    return BL_NONE;
}

static bl_value read_program(archive *file) {
    TRY(expect_word(file, "archive_format", "pt2"));
    TRY(expect_word(file, "archive_version", "0"));
    TRY(expect_word(file, "byteorder", "little"));
    TRY(choose_model(file));
    const char *entry = bl_as_string(format_string("models/%s.json", file->model_name));
    TRY(archive_read_json(file, entry, &file->program));
    const json_t *major = member(file->program, "schema_version/major");
    if (!json_is_integer(major))
        return fail_damaged("it has no schema version");
    if (json_integer_value(major) != SCHEMA_MAJOR)
        return fail("torch %.40s wrote it with schema version %" PRId64 ".%" PRId64
                    ", and only version %d can be read",
                    text_at(file->program, "torch_version"), (int64_t)json_integer_value(major),
                    (int64_t)json_integer_value(member(file->program, "schema_version/minor")),
                    SCHEMA_MAJOR);
    return BL_NONE;
}

bl_value archive_open(const char *path, archive *file) {
    *file = (archive){0};
    TRY(zip_reader_open(path, &file->zip));
    if ((file->folder = folder_with(file->zip, "archive_format")))
        return read_program(file);
    if ((file->is_torchscript = folder_with(file->zip, "constants.pkl") != NULL))
        return BL_NONE;
    if (folder_with(file->zip, "serialized_exported_program.json"))
        return fail("torch 2.7 or older wrote it; export the model with torch 2.9 or later");
    if (folder_with(file->zip, "data.pkl"))
        return fail("torch.save wrote it, so it has no graph; save the model with "
                    "torch.export.save");
    return fail("it is a zip file, but neither a torch.export archive nor TorchScript");
}
