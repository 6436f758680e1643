/* Dtypes, and copies in another dtype, device or layout. */
#include "value/slot.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <string.h>

int dtype_code(bl_value v) {
    if (is_tensor(v))
        return meta_of(v).dtype;
    return bl_kind_of(v) == BL_KIND_DTYPE ? (int)(v.bits >> 3) : -1;
}

const char *dtype_name(bl_value v) {
    const char *name = shim_dtype_name(dtype_code(v));
    return name ? name : "unknown";
}

size_t dtype_size(bl_value v) {
    return shim_dtype_size(dtype_code(v));
}

bool is_floating(bl_value v) {
    return shim_dtype_is_floating(dtype_code(v));
}

bool is_complex(bl_value v) {
    return shim_dtype_is_complex(dtype_code(v));
}

bl_value bl_dtype(const char *name) {
    for (int code = 0; name && shim_dtype_size(code); code++)
        if (strcmp(dtype_name(BL_DTYPE_(code)), name) == 0)
            return BL_DTYPE_(code);
    return fail("there is no dtype \"%s\"; the names are PyTorch's, such as \"float32\"",
                name ? name : "(NULL)");
}

bl_value bl_dtype_of(bl_value tensor) {
    return is_tensor(tensor) ? BL_DTYPE_(dtype_code(tensor))
                             : fail_kind(tensor, "the argument of bl_dtype_of", "a tensor");
}

bl_value cast(bl_value tensor, bl_value dtype) {
    TRY(dtype);
    if (is_none(tensor) || (is_tensor(tensor) && dtype_code(tensor) == dtype_code(dtype)))
        return tensor;
    return bl__to_copy(tensor, is_tensor(dtype) ? bl_dtype_of(dtype) : dtype);
}

bl_value on_device_of(bl_value tensor, bl_value like) {
    shim_meta from = meta_of(tensor), to = meta_of(like);
    if (from.device_type == to.device_type && from.device_index == to.device_index)
        return tensor;
    return bl_to(tensor, bl_device_of(like), bl_dtype_of(tensor));
}

static bl_value copy_leaf(bl_value leaf, void *format) {
    bool copied = is_tensor(leaf) && !meta_of(leaf).wrapped_number;
    return copied ? bl_clone(leaf, (const char *)format) : leaf;
}

bl_value copy_tensors(bl_value tree, const char *format) {
    return tree_map(tree, copy_leaf, (void *)format);
}
