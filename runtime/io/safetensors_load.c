/* Loads a checkpoint: one safetensors file, or an index and the shards that it names. */
#include "io/safetensors.h"
#include "io/safetensors_read.h"

#include <string.h>

typedef struct shard {
    struct shard *next;
    const char *name;
    source file;
} shard;

typedef struct checkpoint {
    const char *path;
    source file;
    shard *shards; /* those opened so far */
} checkpoint;

/* An index is outside input, so it may name only files beside it. The index's own path is not
 * resolved, since in a download cache it and its shards are links into another folder. */
static bl_value check_shard_names(const source *index) {
    const char *tensor;
    json_t *value;
    json_object_foreach(index->tensors, tensor, value) {
        const char *name = json_string_value(value);
        if (!name)
            return fail("the index gives no file name for tensor \"%s\"", tensor);
        if (strchr(name, '/') || name[strspn(name, ".")] == '\0')
            return fail("the shard \"%s\" must be the plain name of a file in the index's folder",
                        name);
    }
    return BL_NONE;
}

static bl_value load_from_shard(checkpoint *c, const char *shard_name, const char *name) {
    shard *s = c->shards;
    while (s && strcmp(s->name, shard_name) != 0)
        s = s->next;
    if (!s) {
        const char *slash = strrchr(c->path, '/');
        int folder_length = slash ? (int)(slash + 1 - c->path) : 0;
        bl_value path = format_string("%.*s%s", folder_length, c->path, shard_name);
        TRY(path);
        if (!(s = scratch(1, sizeof *s)))
            return OUT_OF_MEMORY;
        *s = (shard){c->shards, shard_name};
        c->shards = s;
        TRY(source_open(bl_as_string(path), &s->file));
    }
    return s->file.is_index ? fail("it is an index itself") : source_tensor(&s->file, name);
}

static bl_value load_tensor(checkpoint *c, const char *name) {
    if (!c->file.is_index)
        return source_tensor(&c->file, name);
    const char *shard_name = json_string_value(json_object_get(c->file.tensors, name));
    if (!shard_name)
        return fail("it has no tensor \"%s\"", name);
    bl_value tensor = load_from_shard(c, shard_name, name);
    return bl_failed(tensor) ? fail_within(tensor, "shard %s", shard_name) : tensor;
}

static bl_value load_text(checkpoint *c, const char *key) {
    const json_t *value = json_object_get(c->file.metadata, key);
    if (json_is_string(value))
        return bl_string(json_string_value(value));
    size_t length = json_dumpb(value, NULL, 0, JSON_ENCODE_ANY);
    char *text = scratch(length + 1, 1);
    return text && json_dumpb(value, text, length, JSON_ENCODE_ANY) ? bl_string(text)
                                                                    : OUT_OF_MEMORY;
}

/* A dict with the keys of `object`, holding what `load` gives for each. */
static bl_value load_dict(checkpoint *c, json_t *object,
                          bl_value (*load)(checkpoint *c, const char *key)) {
    const char **keys = scratch(json_object_size(object) + 1, sizeof *keys);
    bl_value *values = scratch(json_object_size(object) + 1, sizeof *values);
    if (!keys || !values)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at), count++) {
        keys[count] = json_object_iter_key(at);
        TRY(values[count] = load(c, keys[count]));
    }
    return bl_dict(count, keys, values);
}

static bl_value replace_tensor(bl_value old, const char *name, void *c) {
    (void)old;
    return load_tensor(c, name);
}

typedef enum part { ALL_TENSORS, TENSORS_LIKE, METADATA } part;

static bl_value load_part(checkpoint *c, part wanted, bl_value like) {
    TRY(source_open(c->path, &c->file));
    if (c->file.is_index)
        TRY(check_shard_names(&c->file));
    if (wanted == TENSORS_LIKE)
        return map_named_tensors(like, replace_tensor, c);
    if (wanted == METADATA)
        return load_dict(c, c->file.metadata, load_text);
    return load_dict(c, c->file.tensors, load_tensor);
}

static bl_value load(const char *path, part wanted, bl_value like) {
    if (!path)
        return fail("cannot load a file without a path");
    bl_scope scope = bl_enter();
    checkpoint c = {path};
    bl_value result = load_part(&c, wanted, like);
    for (shard *s = c.shards; s; s = s->next)
        source_close(&s->file);
    source_close(&c.file);
    result = bl_leave(scope, result);
    return bl_failed(result) ? fail_within(result, "cannot load %s", path) : result;
}

bl_value bl_load_safetensors(const char *path) {
    return load(path, ALL_TENSORS, BL_NONE);
}

bl_value bl_load_safetensors_like(const char *path, bl_value like) {
    TRY(like);
    return load(path, TENSORS_LIKE, like);
}

bl_value bl_load_safetensors_metadata(const char *path) {
    return load(path, METADATA, BL_NONE);
}
