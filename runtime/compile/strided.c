/* Views of the tensors in a plan. */
#include "compile/lower.h"

#include <string.h>

int64_t count_of(const strided *x) {
    int64_t count = 1;
    for (int d = 0; d < x->rank; d++)
        count *= x->sizes[d];
    return count;
}

strided strided_shape(bl_value ref) {
    shim_meta meta = meta_of(ref);
    strided shape = {.rank = meta.rank};
    for (int d = 0; d < meta.rank; d++)
        shape.sizes[d] = meta.sizes[d];
    return shape;
}

static strided row_major_copy(plan *p, const strided *x) {
    strided copy = add_tensor(p, p->buffers[x->buffer].dtype, x->rank, x->sizes);
    add_copy(p, &copy, x);
    return copy;
}

/* Each new dim must lie within one run of the old dims that steps evenly through memory. */
static bool restride(const strided *x, strided *view) {
    int64_t left = 1, stride = 1;
    for (int d = view->rank, from = x->rank; d-- > 0;) {
        while (left % view->sizes[d] != 0) {
            if (x->sizes[--from] == 1)
                continue;
            if (left > 1 && x->strides[from] != stride * left)
                return false;
            stride = left > 1 ? stride : x->strides[from];
            left *= x->sizes[from];
        }
        view->strides[d] = stride;
        stride *= view->sizes[d];
        left /= view->sizes[d];
    }
    return true;
}

strided view_shaped(plan *p, strided x, int rank, const int64_t *sizes) {
    strided view = {x.buffer, rank, x.offset};
    memcpy(view.sizes, sizes, (size_t)rank * sizeof *sizes);
    if (count_of(&x) == 0 || restride(&x, &view) || p->failed)
        return view;
    return view_shaped(p, row_major_copy(p, &x), rank, sizes);
}

strided view_unsqueezed(strided x, int dim) {
    for (int d = x.rank++; d > dim; d--) {
        x.sizes[d] = x.sizes[d - 1];
        x.strides[d] = x.strides[d - 1];
    }
    x.sizes[dim] = 1;
    x.strides[dim] = 0;
    return x;
}

strided view_squeezed(strided x, int dim) {
    x.rank--;
    for (int d = dim; d < x.rank; d++) {
        x.sizes[d] = x.sizes[d + 1];
        x.strides[d] = x.strides[d + 1];
    }
    return x;
}

strided view_expanded(strided x, const strided *shape) {
    while (x.rank < shape->rank)
        x = view_unsqueezed(x, 0);
    for (int d = 0; d < x.rank; d++) {
        x.strides[d] = x.sizes[d] == shape->sizes[d] ? x.strides[d] : 0;
        x.sizes[d] = shape->sizes[d];
    }
    return x;
}

strided view_permuted(strided x, const int64_t *order) {
    strided view = x;
    for (int d = 0; d < x.rank; d++) {
        view.sizes[d] = x.sizes[order[d]];
        view.strides[d] = x.strides[order[d]];
    }
    return view;
}

strided view_transposed(strided x, int a, int b) {
    int64_t order[STEP_RANK];
    for (int d = 0; d < STEP_RANK; d++)
        order[d] = d == a ? b : d == b ? a : d;
    return view_permuted(x, order);
}

strided view_sliced(strided x, int dim, int64_t start, int64_t count, int64_t pace) {
    x.offset += count ? start * x.strides[dim] : 0;
    x.sizes[dim] = count;
    x.strides[dim] *= count > 1 ? pace : 1;
    return x;
}
