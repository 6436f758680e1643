/* The whole header is checked against the file's size before any memory is set aside for a tensor.
 */
#include "io/safetensors_read.h"

#include "io/safetensors.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A tensor's bytes, counted from the start of the data. */
typedef struct extent {
    const char *name;
    int64_t begin, end;
} extent;

typedef struct entry {
    bl_value dtype;
    dims shape;
    extent bytes;
} entry;

static bl_value read_at(const source *file, int64_t offset, void *buffer, size_t size) {
    enum { LARGEST_READ = 1 << 30 };
    for (size_t done = 0; done < size;) {
        size_t wanted = size - done < LARGEST_READ ? size - done : LARGEST_READ;
        ssize_t got = pread(file->descriptor, (char *)buffer + done, wanted, offset + done);
        if (got == 0)
            return fail("the file shrank while it was being read");
        if (got < 0 && errno != EINTR)
            return fail("%s", strerror(errno));
        done += got > 0 ? got : 0;
    }
    return BL_NONE;
}

/* Whether `list` holds at most BL_MAX_RANK integers, none of them negative. */
static bool parse_naturals(const json_t *list, dims *numbers) {
    if (!json_is_array(list) || json_array_size(list) > BL_MAX_RANK)
        return false;
    numbers->count = (int)json_array_size(list);
    for (int i = 0; i < numbers->count; i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_integer(item) || (numbers->at[i] = json_integer_value(item)) < 0)
            return false;
    }
    return true;
}

/* -1 on overflow, even in an empty tensor, whose strides would overflow too. */
static int64_t byte_count(const entry *tensor) {
    int64_t bytes = (int64_t)dtype_size(tensor->dtype);
    bool empty = false;
    for (int i = 0; i < tensor->shape.count; i++) {
        if (tensor->shape.at[i] == 0)
            empty = true;
        else if (__builtin_mul_overflow(bytes, tensor->shape.at[i], &bytes))
            return -1;
    }
    return empty ? 0 : bytes;
}

static bl_value parse_entry(const char *name, const json_t *json, entry *tensor) {
    const char *code = json_string_value(json_object_get(json, "dtype"));
    if (!code)
        return fail("tensor \"%s\" has no dtype", name);
    const stored_dtype *stored = stored_dtype_by_code(code);
    if (!stored)
        return fail("tensor \"%s\" has the unsupported dtype \"%.40s\"", name, code);
    TRY(tensor->dtype = bl_dtype(stored->name));

    dims *shape = &tensor->shape, offsets;
    if (!parse_naturals(json_object_get(json, "shape"), shape))
        return fail("tensor \"%s\" needs a shape of at most %d sizes, none negative", name,
                    BL_MAX_RANK);
    if (stored->packing > 1) {
        if (shape->count == 0 || shape->at[shape->count - 1] % stored->packing != 0)
            return fail("tensor \"%s\" has dtype %s, so its last size must be a multiple of %d",
                        name, code, stored->packing);
        shape->at[shape->count - 1] /= stored->packing;
    }
    if (!parse_naturals(json_object_get(json, "data_offsets"), &offsets) || offsets.count != 2 ||
        offsets.at[0] > offsets.at[1])
        return fail("tensor \"%s\" needs data_offsets [begin, end] with 0 <= begin <= end", name);
    tensor->bytes = (extent){name, offsets.at[0], offsets.at[1]};

    int64_t needed = byte_count(tensor), given = offsets.at[1] - offsets.at[0];
    if (needed < 0)
        return fail("the shape of tensor \"%s\" is too large", name);
    if (needed != given)
        return fail("tensor \"%s\" has %" PRId64 " bytes, but its shape and dtype need %" PRId64,
                    name, given, needed);
    return BL_NONE;
}

static int by_position(const void *left, const void *right) {
    const extent *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static bl_value check_layout(const source *file) {
    extent *extents = scratch(json_object_size(file->tensors) + 1, sizeof *extents);
    if (!extents)
        return OUT_OF_MEMORY;
    size_t count = 0;
    const char *name;
    json_t *json;
    json_object_foreach(file->tensors, name, json) {
        entry tensor = {0};
        TRY(parse_entry(name, json, &tensor));
        extents[count++] = tensor.bytes;
    }
    qsort(extents, count, sizeof *extents, by_position);

    int64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        if (extents[i].begin < covered)
            return fail("tensors \"%s\" and \"%s\" overlap", extents[i - 1].name, extents[i].name);
        if (extents[i].begin > covered)
            return fail("the data has a gap before tensor \"%s\"", extents[i].name);
        covered = extents[i].end;
    }
    if (covered != file->data_size)
        return fail(
            "the file %s: its tensors take %" PRId64 " bytes, and it has %" PRId64 " bytes of data",
            covered > file->data_size ? "is truncated" : "is too long", covered, file->data_size);
    return BL_NONE;
}

static bl_value check_metadata(const source *file) {
    if (file->metadata && !json_is_null(file->metadata) && !json_is_object(file->metadata))
        return fail("the metadata is not a JSON object");
    const char *key;
    json_t *text;
    json_object_foreach(file->metadata, key, text) {
        if (!file->is_index && !json_is_string(text))
            return fail("the metadata's \"%s\" is not a string", key);
    }
    return BL_NONE;
}

/* JSON can spell U+0000, which a C string cannot hold. It becomes U+FFFD, the replacement
 * character, so that the rest of the string is not lost. */
static void replace_nul_escapes(char *json) {
    for (char *at = strchr(json, '\\'); at && at[1]; at = strchr(at + 2, '\\'))
        if (strncmp(at, "\\u0000", 6) == 0)
            memcpy(at + 2, (char[]){'F', 'F', 'F', 'D'}, 4);
}

/* Sets `*object` to a new reference. `what` is for messages. */
static bl_value read_object(const source *file, int64_t offset, size_t length, const char *what,
                            json_t **object) {
    char *text = scratch(length + 1, 1);
    if (!text)
        return OUT_OF_MEMORY;
    TRY(read_at(file, offset, text, length));
    replace_nul_escapes(text);
    json_error_t error;
    if (!(*object = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error)))
        return fail("the %s is not valid JSON: %s", what, error.text);
    return json_is_object(*object) ? BL_NONE : fail("the %s is not a JSON object", what);
}

static bl_value read_header(source *file, uint64_t length, int64_t file_size) {
    if (length > BL_MAX_SAFETENSORS_HEADER)
        return fail("it is no safetensors file, or its header of %" PRIu64
                    " bytes is past the limit of %d",
                    length, BL_MAX_SAFETENSORS_HEADER);
    file->data_start = (int64_t)(sizeof length + length);
    file->data_size = file_size - file->data_start;
    if (file->data_size < 0)
        return fail("the file is truncated: it ends inside its header");
    TRY(read_object(file, sizeof length, length, "header", &file->tensors));
    file->metadata = json_incref(json_object_get(file->tensors, METADATA_KEY));
    json_object_del(file->tensors, METADATA_KEY);
    TRY(check_metadata(file));
    return check_layout(file);
}

static bl_value read_index(source *file, int64_t start, int64_t file_size) {
    if (file_size > BL_MAX_SAFETENSORS_HEADER)
        return fail("an index has at most %d bytes", BL_MAX_SAFETENSORS_HEADER);
    json_t *index = NULL;
    bl_value result = read_object(file, start, (size_t)(file_size - start), "index", &index);
    file->is_index = true;
    file->tensors = json_incref(json_object_get(index, "weight_map"));
    file->metadata = json_incref(json_object_get(index, "metadata"));
    json_decref(index);
    TRY(result);
    if (!json_is_object(file->tensors))
        return fail("it is JSON, but has no \"weight_map\" object, as a checkpoint's index does");
    return check_metadata(file);
}

bl_value source_open(const char *path, source *file) {
    struct stat status;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    *file = (source){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return fail("%s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        return fail("it is not a regular file");

    uint64_t length;
    char head[sizeof length + 1] = {0};
    if (status.st_size < (off_t)sizeof length)
        return fail("the file is truncated: it ends before its header");
    TRY(read_at(file, 0, head, sizeof length));
    memcpy(&length, head, sizeof length);
    /* A header's length has zeros in its high bytes, and JSON has none anywhere. */
    int byte_order_mark = strncmp(head, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    bool is_json = strlen(head) == sizeof length && strchr("{ \t\r\n", head[byte_order_mark]);
    return is_json ? read_index(file, byte_order_mark, status.st_size)
                   : read_header(file, length, status.st_size);
}

void source_close(source *file) {
    json_decref(file->tensors);
    json_decref(file->metadata);
    if (file->descriptor >= 0)
        close(file->descriptor);
}

static bl_value read_elements(const source *file, const entry *tensor, unsigned char *bytes,
                              size_t size) {
    TRY(read_at(file, file->data_start + tensor->bytes.begin, bytes, size));
    if (bl_same(tensor->dtype, BL_BOOL)) /* libtorch's kernels rely on it */
        for (size_t i = 0; i < size; i++)
            if (bytes[i] > 1)
                return fail("tensor \"%s\" has a bool that is neither 0 nor 1", tensor->bytes.name);
    bl_value shape = dims_value(&tensor->shape);
    if (is_floating(tensor->dtype) && dtype_size(tensor->dtype) == 1) /* as in write_elements */
        return bl_view_dtype(bl_tensor(BL_UINT8, shape, bytes), tensor->dtype);
    return bl_tensor(tensor->dtype, shape, bytes);
}

bl_value source_tensor(const source *file, const char *name) {
    const json_t *json = json_object_get(file->tensors, name);
    if (!json)
        return fail("it has no tensor \"%s\"", name);
    entry tensor = {0};
    TRY(parse_entry(name, json, &tensor));
    size_t size = (size_t)(tensor.bytes.end - tensor.bytes.begin);
    unsigned char *bytes = memory_new(size + 1, 1);
    if (!bytes)
        return OUT_OF_MEMORY;
    bl_value result = read_elements(file, &tensor, bytes, size);
    memory_free(bytes);
    return result;
}
