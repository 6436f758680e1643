/* Parameters, buffers and constants. Each is a view of an entry that holds raw bytes. */
#include "model/reader.h"
#include "value/tensor.h"
#include "value/text.h"

#include <batchlift/ops.h>
#include <inttypes.h>
#include <string.h>

static bl_value read_config(const reader *r, const char *folder, json_t **config) {
    const archive *file = r->file;
    bl_value entry = format_string("data/%s/%s_%s_config.json", folder, file->model_name, folder);
    TRY(archive_read_json(file, bl_as_string(entry), config));
    if (*config)
        return (*config = member(*config, "config"))
                   ? BL_NONE
                   : fail_damaged("its %s are not listed", folder);
    return fail("torch %.40s wrote it without a list of its %s. Before 2.9 they are pickles, which "
                "are never read; export the model with torch 2.9 or later",
                text_at(file->program, "torch_version"), folder);
}

bl_value read_weight_index(const reader *r, weight_index *index) {
    TRY(read_config(r, "weights", &index->weights));
    return read_config(r, "constants", &index->constants);
}

/* The reader's scope holds each tensor that `loaded` has the bits of. */
static bl_value recall(const reader *r, const char *key) {
    return (bl_value){(uint64_t)json_integer_value(json_object_get(r->loaded, key))};
}

static bl_value remember(reader *r, const char *key, bl_value tensor) {
    TRY(tensor);
    return json_object_set_new_nocheck(r->loaded, key, json_integer((json_int_t)tensor.bits))
               ? OUT_OF_MEMORY
               : tensor;
}

static bl_value read_bytes(reader *r, const char *entry) {
    if (!is_none(recall(r, entry)))
        return recall(r, entry);
    bl_value size = zip_entry_size(r->file->zip, entry);
    TRY(size);
    if (is_none(size))
        return fail_damaged("it has no entry %.200s", entry);
    bl_value bytes = bl_empty(size, BL_UINT8, BL_DEFAULT, "cpu");
    TRY(bytes);
    TRY(zip_entry_read(r->file->zip, entry, bl_data_ptr(bytes), (size_t)bl_as_int(size)));
    return remember(r, entry, bytes);
}

static bool read_natural(const json_t *json, int64_t *number) {
    *number = json_integer_value(member(json, "as_int"));
    return json_is_integer(member(json, "as_int")) && *number >= 0;
}

static bool read_naturals(const json_t *list, dims *numbers) {
    bool is_sound = json_is_array(list) && json_array_size(list) <= BL_MAX_RANK;
    numbers->count = is_sound ? (int)json_array_size(list) : 0;
    for (int i = 0; i < numbers->count; i++)
        is_sound &= read_natural(json_array_get(list, (size_t)i), &numbers->at[i]);
    return is_sound;
}

typedef struct stored_view {
    bl_value dtype;
    dims sizes, strides;
    int64_t offset;
} stored_view;

/* How many elements the memory must have; -1 on overflow. */
static int64_t elements_needed(const stored_view *view) {
    int64_t last = view->offset, step;
    for (int i = 0; i < view->sizes.count; i++)
        if (view->sizes.at[i] == 0)
            return 0;
    for (int i = 0; i < view->sizes.count; i++)
        if (__builtin_mul_overflow(view->sizes.at[i] - 1, view->strides.at[i], &step) ||
            __builtin_add_overflow(last, step, &last))
            return -1;
    return last < INT64_MAX ? last + 1 : -1;
}

static bl_value view_of(bl_value bytes, const stored_view *view, const char *name) {
    TRY(bytes);
    int64_t needed = elements_needed(view), width = (int64_t)dtype_size(view->dtype);
    if (needed < 0 || needed > bl_numel(bytes) / width)
        return fail_damaged("the tensor %.200s reaches past its %" PRId64 " bytes of data", name,
                            bl_numel(bytes));
    if (needed == 0)
        return bl_empty(dims_value(&view->sizes), view->dtype, BL_DEFAULT, "cpu");
    const unsigned char *data = bl_data_ptr(bytes);
    for (int64_t i = view->offset; bl_same(view->dtype, BL_BOOL) && data && i < needed; i++)
        if (data[i] > 1) /* libtorch's kernels rely on it */
            return fail_damaged("the tensor %.200s has a bool that is neither 0 nor 1", name);
    bl_value elements = bl_view_dtype(bl_narrow(bytes, 0, 0, needed * width), view->dtype);
    return bl_detach(bl_as_strided(elements, dims_value(&view->sizes), dims_value(&view->strides),
                                   view->offset));
}

/* Equal for two weights only if they are tied. */
static bl_value identity(const char *entry, const stored_view *view) {
    text key = {0};
    text_add(&key, "%s\n%s at %" PRId64, entry, dtype_name(view->dtype), view->offset);
    for (int i = 0; i < view->sizes.count; i++)
        text_add(&key, " %" PRId64 ":%" PRId64, view->sizes.at[i], view->strides.at[i]);
    return text_finish(&key);
}

bl_value read_weight(reader *r, const weight_index *index, const char *name) {
    const json_t *weight = json_object_get(index->weights, name);
    const json_t *json = weight ? weight : json_object_get(index->constants, name);
    if (!json)
        return fail_damaged("it has no tensor %.200s", name);
    if (json_is_true(member(json, "use_pickle")))
        return note_lack(r, "the pickled tensor %.200s, such as one of a subclass", name);
    bl_value layout = read_constant(r, "as_layout", member(json, "tensor_meta/layout"));
    TRY(layout);
    if (!bl_same(layout, bl_string("strided")))
        return note_lack(r, "the tensor %.200s, which is not dense", name);
    stored_view view = {read_dtype(r, member(json, "tensor_meta/dtype"))};
    if (bl_kind_of(view.dtype) != BL_KIND_DTYPE)
        return view.dtype;
    if (!read_naturals(member(json, "tensor_meta/sizes"), &view.sizes) ||
        !read_naturals(member(json, "tensor_meta/strides"), &view.strides) ||
        !read_natural(member(json, "tensor_meta/storage_offset"), &view.offset) ||
        view.sizes.count != view.strides.count)
        return fail_damaged("the tensor %.200s has bad sizes, strides or offset", name);
    const char *entry =
        bl_as_string(format_string("%sdata/%s/%s", r->file->folder,
                                   weight ? "weights" : "constants", text_at(json, "path_name")));
    const char *key = bl_as_string(identity(entry, &view));
    /* Empty tensors have no memory to tell them apart by. */
    if (!is_none(recall(r, key)) && elements_needed(&view) != 0)
        return recall(r, key);
    return remember(r, key, view_of(read_bytes(r, entry), &view, name));
}
