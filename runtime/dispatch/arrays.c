/* Tensors to and from C arrays and libtorch's handles. */
#include "value/tensor.h"

#include "dispatch/dispatch.h"
#include "dispatch/host.h"

#include <batchlift/ops.h>
#include <inttypes.h>
#include <string.h>

static bl_value read_extents(bl_value tuple, const char *what, dims *d) {
    if (!is_tuple(tuple))
        return fail_kind(tuple, what, "a tuple of integers");
    if (item_count(tuple) > BL_MAX_RANK)
        return fail("a tensor has at most %d dims", BL_MAX_RANK);
    for (size_t i = 0; i < item_count(tuple); i++)
        if (bl_kind_of(items_of(tuple)[i]) != BL_KIND_INT || bl_as_int(items_of(tuple)[i]) < 0)
            return fail_kind(tuple, what, "a tuple of integers that are not negative");
    *d = dims_of(tuple);
    return BL_NONE;
}

/* Checks the description of a C array, and fills in row-major strides where it has none. */
static bl_value read_layout(bl_value dtype, bl_value shape, bl_value given_strides,
                            const void *data, dims *sizes, dims *strides) {
    TRY(runtime_start());
    if (bl_kind_of(dtype) != BL_KIND_DTYPE)
        return fail_kind(dtype, "a tensor's dtype", "a dtype such as BL_FLOAT32");
    if (strncmp(dtype_name(dtype), "q", 1) == 0)
        return fail("a %s tensor is quantised, and cannot be made from an array",
                    dtype_name(dtype));
    TRY(read_extents(shape, "a tensor's shape", sizes));
    strides->count = sizes->count;
    int64_t span = 1, bytes;
    bool empty = false;
    for (int i = sizes->count; i-- > 0;) {
        strides->at[i] = span;
        empty |= sizes->at[i] == 0;
        if (__builtin_mul_overflow(span, sizes->at[i] ? sizes->at[i] : 1, &span) ||
            __builtin_mul_overflow(span, (int64_t)dtype_size(dtype), &bytes))
            return fail("a tensor of shape %s is too large", describe(shape));
    }
    if (!is_none(given_strides))
        TRY(read_extents(given_strides, "a tensor's strides", strides));
    if (strides->count != sizes->count)
        return fail("the strides %s do not match the shape %s", describe(given_strides),
                    describe(shape));
    return data || empty ? BL_NONE : fail("the data of a tensor with elements is NULL");
}

bl_value bl_tensor_over(bl_value dtype, bl_value shape, bl_value strides, void *data,
                        void (*release)(void *context), void *context) {
    dims sizes = {0}, steps = {0};
    bl_value checked = read_layout(dtype, shape, strides, data, &sizes, &steps);
    if (!bl_failed(checked))
        return tensor_adopt(shim_from_blob(data, dtype_code(dtype), sizes.count, sizes.at, steps.at,
                                           release, context));
    if (release)
        release(context);
    return checked;
}

static bl_value copy_array(void *array) {
    return bl_clone(*(bl_value *)array);
}

bl_value bl_tensor(bl_value dtype, bl_value shape, const void *data) {
    bl_scope scope = bl_enter();
    bl_value array = bl_tensor_over(dtype, shape, BL_NONE, (void *)data, NULL, NULL);
    /* No level may see the array itself: a recording would read it again after it is gone. */
    bl_value copy = run_unseen(copy_array, &array);
    return bl_leave(scope, level_current() ? bl_lift_fresh(copy) : copy);
}

/* A copy of what the examples of the enclosing vmaps agree on, which no level follows. */
static bl_value agreed_copy(bl_value tensor, const char *read, bool in_place) {
    TRY(tensor = bl_host_read_(tensor, read, in_place));
    return run_unseen(copy_array, &tensor);
}

typedef struct conversion {
    bl_value tensor, dtype;
} conversion;

static bl_value convert(void *context) {
    const conversion *job = context;
    return bl_resolve_neg(bl_resolve_conj(
        bl__to_copy(job->tensor, job->dtype, BL_NONE, "cpu", BL_NONE, false, "contiguous_format")));
}

static bl_value read_elements(bl_value tensor, bl_value dtype, void *out, size_t count) {
    TRY(runtime_start());
    /* By item, one element becomes a recording's guard. */
    if (count == 1 && is_tensor(tensor) && meta_of(tensor).numel == 1 &&
        (varies_by_example(tensor) || (current_recording() && !is_floating(tensor))))
        TRY(tensor = bl_item(tensor));
    else if (varies_by_example(tensor))
        TRY(tensor = agreed_copy(tensor, "bl_read", false));
    if (is_number(tensor)) {
        shim_value number = number_for_shim(tensor);
        tensor = tensor_adopt(shim_wrapped_number(&number));
    }
    if (!is_tensor(tensor))
        return fail_kind(tensor, "the first argument of bl_read", "a tensor or a number");
    if (bl_kind_of(dtype) != BL_KIND_DTYPE)
        return fail_kind(dtype, "the second argument of bl_read", "a dtype such as BL_FLOAT32");
    if ((uint64_t)bl_numel(tensor) != count)
        return fail("cannot read %zu element%s from %s, which has %" PRId64, count,
                    count == 1 ? "" : "s", describe(tensor), bl_numel(tensor));
    if (count && !out)
        return fail("bl_read: the destination is NULL");
    if (!meta_of(tensor).dense)
        return fail("bl_read: the tensor is sparse, nested or quantised; make it dense first");
    conversion job = {tensor, dtype};
    bl_value copy = meta_of(tensor).wrapped_number ? run_unseen(convert, &job) : convert(&job);
    TRY(copy);
    void *data;
    if (!shim_data(tensor_of(copy), &data))
        return fail_from_shim();
    if (data)
        memcpy(out, data, count * dtype_size(dtype));
    else if (count) /* libtorch's lazy zeros have no memory */
        memset(out, 0, count * dtype_size(dtype));
    return BL_NONE;
}

bl_value bl_read(bl_value tensor, bl_value dtype, void *out, size_t count) {
    bl_scope scope = bl_enter();
    return note_failure(bl_leave(scope, read_elements(tensor, dtype, out, count)));
}

static bl_value find_data(bl_value tensor, void **data) {
    tensor = admit(tensor);
    if (varies_by_example(tensor)) /* the run goes on with a copy, and is then done again */
        tensor = agreed_copy(tensor, "bl_data_ptr", true);
    /* A level learns of a read only through its wrappers, which a captured tensor is not. */
    if (level_current() && meta_of(tensor).dense && !cell_of(tensor))
        tensor = bl_detach(tensor);
    if (!is_tensor(tensor))
        return fail_kind(tensor, "the argument of bl_data_ptr", "a tensor");
    void *found = NULL;
    shim_meta meta = meta_of(tensor);
    if (!shim_data(tensor_of(tensor), &found))
        return fail_from_shim();
    if (!meta.contiguous || meta.device_type || meta.conjugate || meta.negative || meta.zero)
        return fail("bl_data_ptr: the tensor is not a contiguous array on the CPU; use bl_read");
    *data = found;
    return BL_NONE;
}

void *bl_data_ptr(bl_value tensor) {
    void *data = NULL;
    note_failure(find_data(tensor, &data));
    return data;
}

bl_value bl_device_of(bl_value tensor) {
    if (!is_tensor(tensor))
        return fail_kind(tensor, "the argument of bl_device_of", "a tensor");
    const char *name = shim_device_name(tensor_of(tensor));
    return name ? bl_string(name) : fail_from_shim();
}

bl_value bl_from_aten(struct AtenTensorOpaque *handle) {
    TRY(runtime_start());
    if (!handle)
        return fail("bl_from_aten: the handle is NULL");
    shim_tensor *tensor = shim_from_aten(handle);
    return tensor ? tensor_adopt(tensor) : BL_NONE;
}

struct AtenTensorOpaque *bl_to_aten(bl_value tensor) {
    struct AtenTensorOpaque *handle = is_tensor(tensor) ? shim_to_aten(tensor_of(tensor)) : NULL;
    if (!handle)
        note_failure(is_tensor(tensor)
                         ? fail_from_shim()
                         : fail_kind(tensor, "the argument of bl_to_aten", "a tensor"));
    return handle;
}
