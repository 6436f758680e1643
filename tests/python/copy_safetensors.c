/* For python/test_safetensors.py: loads a file, lists what it found, and saves it again. */
#include "value/tensor.h"

#include <batchlift/io.h>
#include <stdio.h>

static bl_value copy(const char *from, const char *to) {
    bl_value tensors = bl_load_safetensors(from);
    TRY(tensors);
    size_t count = bl_len(tensors);
    const char **keys = scratch(count + 1, sizeof *keys);
    bl_value *items = scratch(count + 1, sizeof *items);
    if (!keys || !items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        keys[i] = bl_as_string(bl_key_at(tensors, i));
        items[i] = bl_at(tensors, i);
        printf("%s %s", keys[i], dtype_name(items[i]));
        for (int64_t dim = 0; dim < bl_rank(items[i]); dim++)
            printf(" %d", (int)bl_size(items[i], dim));
        puts("");
    }
    keys[count] = "__metadata__";
    items[count] = bl_load_safetensors_metadata(from);
    return bl_save_safetensors(to, bl_dict(count + 1, keys, items));
}

int main(int argc, char **argv) {
    bl_scope scope = bl_enter();
    bl_value result = argc == 3 ? copy(argv[1], argv[2]) : fail("usage: copy-safetensors FROM TO");
    result = bl_leave(scope, result);
    fputs(bl_message(result), stderr);
    return bl_failed(result);
}
