/* How values lie in memory. */
#include "graph/edit.h"

#include <batchlift/ops.h>

shim_meta value_meta(const graph_value *value) {
    shim_meta meta = meta_of(value->ref);
    meta.strides = value->strides;
    meta.offset = value->offset;
    meta.conjugate = value->conjugate;
    meta.negative = value->negative;
    return meta;
}

dims stride_order(const shim_meta *meta) {
    dims order = {.count = meta->rank};
    for (int i = 0; i < meta->rank; i++)
        order.at[i] = i;
    /* Dims whose stride says nothing keep their places. */
    for (int i = 0; i < meta->rank; i++) {
        for (int j = i + 1; j < meta->rank; j++) {
            int64_t a = order.at[i], b = order.at[j];
            if (meta->sizes[a] > 1 && meta->sizes[b] > 1 && meta->strides[b] > meta->strides[a] &&
                meta->strides[a] > 0) {
                order.at[i] = b;
                order.at[j] = a;
            }
        }
    }
    return order;
}

dims dense_strides(const shim_meta *meta) {
    dims order = stride_order(meta), strides = {.count = meta->rank};
    int64_t stride = 1;
    for (int i = meta->rank; i-- > 0;) {
        strides.at[order.at[i]] = stride;
        stride *= meta->sizes[order.at[i]] ? meta->sizes[order.at[i]] : 1;
    }
    return strides;
}

bool same_strides(const shim_meta *meta, const int64_t *strides) {
    for (int i = 0; i < meta->rank && meta->numel > 0; i++)
        if (meta->sizes[i] > 1 && meta->strides[i] != strides[i])
            return false;
    return true;
}

bl_value laid_out_like(bl_value tensor, const graph_value *value) {
    shim_meta found = meta_of(tensor), recorded = value_meta(value);
    dims strides = dense_strides(&recorded);
    if (value->node->is_view || found.numel != recorded.numel || found.rank != recorded.rank ||
        same_strides(&found, recorded.strides) || same_strides(&found, strides.at))
        return tensor;
    return bl_copy_(bl_new_empty_strided(tensor, bl_shape(tensor), dims_value(&strides)), tensor);
}
