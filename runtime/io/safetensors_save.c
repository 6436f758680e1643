/* Writes safetensors files. The header keeps the tree's order, while the data goes from the widest
 * dtype to the narrowest, which aligns every tensor for readers that map the file. */
#include "io/file.h"
#include "io/safetensors.h"
#include "value/tensor.h"

#include <jansson.h>
#include <string.h>

enum { WIDEST_ELEMENT = 8 };

typedef struct pending {
    struct pending *next;
    bl_value tensor;
    json_t *entry; /* owned by the header */
} pending;

typedef struct contents {
    json_t *header;
    pending *first[WIDEST_ELEMENT + 1], *last[WIDEST_ELEMENT + 1]; /* by element size */
    char *text;
    uint64_t text_length;
} contents;

/* Takes over `value`. jansson gives no reason for refusing a key or a string. */
static bl_value set_member(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) != 0)
        return fail("\"%s\" or its value is not UTF-8, or memory ran out", key);
    return BL_NONE;
}

static bl_value add_metadata(json_t *header, bl_value tree) {
    ptrdiff_t index = is_tuple(tree) ? -1 : key_index(tree, METADATA_KEY);
    bl_value metadata = index < 0 ? BL_NONE : items_of(tree)[index];
    if (is_none(metadata))
        return BL_NONE;
    if (bl_kind_of(metadata) != BL_KIND_DICT)
        return fail_kind(metadata, METADATA_KEY, "a dict of strings");
    json_t *object = json_object();
    TRY(set_member(header, METADATA_KEY, object));
    for (size_t i = 0; i < item_count(metadata); i++) {
        bl_value key = bl_key_at(metadata, i), text = items_of(metadata)[i];
        TRY(key);
        if (bl_kind_of(text) != BL_KIND_STRING)
            return fail_kind(text, "each item of " METADATA_KEY, "a string");
        TRY(set_member(object, bl_as_string(key), json_string(bl_as_string(text))));
    }
    return BL_NONE;
}

static json_t *stored_shape(const shim_meta *meta, const stored_dtype *stored) {
    json_t *shape = json_array();
    for (int i = 0; i < meta->rank; i++) {
        int64_t size = meta->sizes[i] * (i == meta->rank - 1 ? stored->packing : 1);
        if (json_array_append_new(shape, json_integer(size)) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
}

static bl_value add_tensor(bl_value tensor, const char *name, void *context) {
    contents *file = context;
    shim_meta meta = meta_of(tensor);
    const stored_dtype *stored = stored_dtype_by_name(dtype_name(tensor));
    if (!stored)
        return fail("\"%s\" has dtype %s, which the format lacks", name, dtype_name(tensor));
    if (!meta.dense)
        return fail("\"%s\" is not a dense tensor", name);
    if (meta.rank == 0 && stored->packing > 1)
        return fail("\"%s\" has dtype %s, so it needs at least one dim", name, stored->name);
    if (json_object_get(file->header, name))
        return fail("two tensors have the name \"%s\"", name);

    pending *next = scratch(1, sizeof *next);
    if (!next)
        return OUT_OF_MEMORY;
    next->tensor = tensor;
    next->entry = json_pack("{ss so}", "dtype", stored->code, "shape", stored_shape(&meta, stored));
    TRY(set_member(file->header, name, next->entry));
    size_t width = dtype_size(tensor);
    *(file->last[width] ? &file->last[width]->next : &file->first[width]) = next;
    file->last[width] = next;
    return tensor;
}

static bl_value place_tensors(const contents *file) {
    json_int_t begin = 0, end;
    for (int width = WIDEST_ELEMENT; width > 0; width--) {
        for (const pending *at = file->first[width]; at; at = at->next, begin = end) {
            if (__builtin_mul_overflow(bl_numel(at->tensor), width, &end) ||
                __builtin_add_overflow(begin, end, &end))
                return fail("the tensors are too large for a file");
            TRY(set_member(at->entry, "data_offsets", json_pack("[II]", begin, end)));
        }
    }
    return BL_NONE;
}

/* Pads the header with spaces, so that the data is aligned too. */
static bl_value print_header(contents *file) {
    size_t length = json_dumpb(file->header, NULL, 0, JSON_COMPACT);
    file->text_length = (length + WIDEST_ELEMENT - 1) / WIDEST_ELEMENT * WIDEST_ELEMENT;
    if (file->text_length > BL_MAX_SAFETENSORS_HEADER)
        return fail("its header of %zu bytes would be past the limit of %d", length,
                    BL_MAX_SAFETENSORS_HEADER);
    if (length == 0 || !(file->text = scratch(file->text_length, 1)))
        return OUT_OF_MEMORY;
    memset(file->text, ' ', file->text_length);
    return json_dumpb(file->header, file->text, length, JSON_COMPACT) ? BL_NONE : OUT_OF_MEMORY;
}

static bl_value write_contents(FILE *stream, void *context) {
    const contents *file = context;
    fwrite(&file->text_length, sizeof file->text_length, 1, stream);
    fwrite(file->text, 1, file->text_length, stream);
    for (int width = WIDEST_ELEMENT; width > 0; width--)
        for (const pending *at = file->first[width]; at && !ferror(stream); at = at->next)
            TRY(write_elements(stream, at->tensor));
    return BL_NONE;
}

static bl_value lay_out(contents *file, bl_value tree) {
    if (!file->header)
        return OUT_OF_MEMORY;
    TRY(map_named_tensors(tree, add_tensor, file));
    TRY(add_metadata(file->header, tree));
    TRY(place_tensors(file));
    return print_header(file);
}

bl_value bl_save_safetensors(const char *path, bl_value tree) {
    if (bl_failed(tree))
        return note_failure(tree);
    if (!path)
        return note_failure(fail("cannot save a file without a path"));
    bl_scope scope = bl_enter();
    contents file = {.header = json_object()};
    bl_value result = lay_out(&file, tree);
    json_decref(file.header);
    result = bl_failed(result) ? fail_within(result, "cannot save %s", path)
                               : write_file(path, write_contents, &file);
    result = bl_leave(scope, result);
    return bl_failed(result) ? note_failure(result) : result;
}
