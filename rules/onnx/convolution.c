/* Convolution and max pooling, over [N, C, spatial dims...]. */
#include "kinds.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* An argument with a number for each of `count` spatial dims, where one number stands for all. */
static dims per_axis(const op_call *c, const char *name, int count) {
    dims given = dims_of(arg(c, name)), all = {0};
    for (int i = 0; i < count; i++)
        dims_append(&all, given.count == 0 ? 1 : given.at[given.count == 1 ? 0 : i]);
    return all;
}

static bl_value joined(dims first, const dims *second) {
    for (int i = 0; i < second->count; i++)
        dims_append(&first, second->at[i]);
    return dims_value(&first);
}

/* Convolution -------------------------------------------------------------------------------- */

static bl_value convolution(op_call *c) {
    int count = (int)bl_rank(arg(c, "weight")) - 2;
    dims strides = per_axis(c, "stride", count), dilations = per_axis(c, "dilation", count);
    dims before = per_axis(c, "padding", count), extra = per_axis(c, "output_padding", count);
    bl_value operands = BL_TUPLE(operand(c, "input"), operand(c, "weight"));
    if (has_arg(c, "bias"))
        operands = tuple_append(operands, operand(c, "bias"));
    static const char *const keys[] = {"strides", "dilations", "pads", "group", "output_padding"};
    bl_value values[] = {dims_value(&strides), dims_value(&dilations), joined(before, &before),
                         arg(c, "groups"), dims_value(&extra)};
    bool transposed = arg_int(c, "transposed");
    if (!is_floating(arg(c, "input")))
        return fail("takes integers, which ONNX does not convolve");
    for (int i = 0; i < count && transposed; i++)
        if (extra.at[i] >= strides.at[i])
            return DECLINE;
    return emit_operation(c, transposed ? "ConvTranspose" : "Conv", operands,
                          bl_dict(COUNT_OF(keys) - !transposed, keys, values));
}

/* A transposed convolution whose output padding reaches the stride, which ONNX does not allow. */
static bl_value padded_afterwards(op_call *c) {
    int count = (int)bl_rank(arg(c, "weight")) - 2;
    dims padding = per_axis(c, "padding", count), extra = per_axis(c, "output_padding", count);
    dims margins = {0};
    bl_value bias = arg(c, "bias");
    for (int i = count; i-- > 0;) {
        dims_append(&margins, -padding.at[i]);
        dims_append(&margins, extra.at[i] - padding.at[i]);
        bias = is_none(bias) ? bias : bl_unsqueeze(bias, -1);
    }
    set_arg(c, "bias", BL_NONE);
    set_arg(c, "padding", dims_value(&(dims){count}));
    set_arg(c, "output_padding", dims_value(&(dims){count}));
    bl_value y = bl_constant_pad_nd(forward(c), dims_value(&margins));
    return is_none(bias) ? y : bl_add(y, bias);
}

/* The leading corner of `x` that has the spatial sizes of `like`. */
static bl_value cropped(bl_value x, bl_value like) {
    for (int64_t d = 2; d < bl_rank(like); d++)
        x = bl_narrow(x, d, 0, bl_size(like, d));
    return x;
}

static bl_value input_gradient(const op_call *c) {
    bl_value grad = arg(c, "grad_output"), x = arg(c, "input"), weight = arg(c, "weight");
    int count = (int)bl_rank(weight) - 2;
    dims strides = per_axis(c, "stride", count), dilations = per_axis(c, "dilation", count);
    dims padding = per_axis(c, "padding", count), unread = {.count = count};
    bool transposed = arg_int(c, "transposed");
    for (int i = 0; i < count && !transposed; i++)
        unread.at[i] = bl_size(x, i + 2) + 2 * padding.at[i] - 1 -
                       (bl_size(grad, i + 2) - 1) * strides.at[i] -
                       (bl_size(weight, i + 2) - 1) * dilations.at[i];
    return cropped(bl_convolution(grad, weight, BL_NONE, arg(c, "stride"), arg(c, "padding"),
                                  arg(c, "dilation"), bl_bool(!transposed), dims_value(&unread),
                                  arg(c, "groups")),
                   x);
}

/* A convolution that sums over the batch: the image [N, G*I, ...] becomes [I, G*N, ...], and the
 * kernel is the other side, [N, G*O, ...] as [G*O, N, ...]. Stride and dilation change places. */
static bl_value weight_gradient(const op_call *c) {
    bool transposed = arg_int(c, "transposed");
    bl_value image = arg(c, transposed ? "grad_output" : "input");
    bl_value kernel = bl_transpose(arg(c, transposed ? "input" : "grad_output"), 0, 1);
    image = bl_unflatten(image, 1, BL_TUPLE(arg(c, "groups"), -1));
    image = bl_flatten(bl_transpose(image, 0, 2), 1, 2);
    bl_value sums = bl_convolution(image, kernel, BL_NONE, arg(c, "dilation"), arg(c, "padding"),
                                   arg(c, "stride"), bl_bool(false), BL_TUPLE(0), arg(c, "groups"));
    return cropped(bl_transpose(sums, 0, 1), arg(c, "weight"));
}

static bl_value convolution_backward(op_call *c) {
    bl_value by_channel = bl_flatten(arg(c, "grad_output"), 2);
    return BL_TUPLE(is_none(result_like(c, 0)) ? BL_NONE : input_gradient(c),
                    is_none(result_like(c, 1)) ? BL_NONE : weight_gradient(c),
                    bl_sum_dim_IntList(by_channel, BL_TUPLE(0, 2)));
}

/* Max pooling -------------------------------------------------------------------------------- */

static int pooled_count(const op_call *c) {
    return strstr(c->op->stem, "3d") ? 3 : 2;
}

static bl_value pool(const op_call *c, bl_value x, bl_value attributes, bl_value dtype) {
    return emit_typed(c, "MaxPool", BL_TUPLE(x), attributes, dtype);
}

/* Where in its plane each window's last NaN is. */
static bl_value last_nan(const op_call *c, bl_value x, bl_value attributes) {
    dims plane = sizes_of(arg(c, "self"));
    plane.at[0] = plane.at[1] = 1;
    int64_t count = dims_product(&plane, 0, plane.count);
    bl_value dtype = count <= 1 << FLT_MANT_DIG ? BL_FLOAT32 : BL_FLOAT64;
    bl_value numbers = emit_typed(c, "Range", BL_TUPLE(0, count, 1), BL_NONE, BL_INT64);
    numbers = emit_typed(c, "Reshape", BL_TUPLE(numbers, dims_value(&plane)), BL_NONE, BL_INT64);
    bl_value marked = BL_TUPLE(nan_flags(c, x, dtype), onnx_cast(c, numbers, dtype));
    marked = emit_typed(c, "Mul", marked, BL_NONE, dtype);
    return onnx_cast(c, pool(c, marked, attributes, dtype), BL_INT64);
}

static bl_value max_pool(op_call *c) {
    int count = pooled_count(c);
    dims sizes = sizes_of(arg(c, "self")), pooled = sizes_of(result_like(c, 0));
    if (sizes.count != count + 2 || !is_floating(arg(c, "self")))
        return DECLINE;
    dims kernel = per_axis(c, "kernel_size", count), dilations = per_axis(c, "dilation", count);
    dims strides = item_count(arg(c, "stride")) ? per_axis(c, "stride", count) : kernel;
    dims before = per_axis(c, "padding", count), after = before;
    for (int i = 0; i < count; i++) { /* ceil_mode differs between opsets, so pad instead */
        int64_t end = (pooled.at[i + 2] - 1) * strides.at[i] + (kernel.at[i] - 1) * dilations.at[i];
        int64_t beyond = end + 1 - before.at[i] - sizes.at[i + 2];
        after.at[i] = beyond > after.at[i] ? beyond : after.at[i];
        if (after.at[i] >= kernel.at[i])
            return fail("has a dilated window that reaches too far past the edge for ONNX");
    }
    bl_value attributes =
        BL_DICT("kernel_shape", dims_value(&kernel), "strides", dims_value(&strides), "dilations",
                dims_value(&dilations), "pads", joined(before, &after));
    bl_value x = operand(c, "self");
    bl_value both = onnx_apply(c, "MaxPool", BL_TUPLE(x), attributes,
                               BL_TUPLE(working_dtype(arg(c, "self")), BL_INT64));
    /* ONNX counts positions through the whole tensor, and libtorch within a plane. */
    bl_value within = BL_TUPLE(bl_at(both, 1), dims_product(&sizes, 2, sizes.count));
    within = emit_typed(c, "Mod", within, BL_NONE, BL_INT64);
    bl_value found = pool(c, nan_flags(c, x, BL_FLOAT32), attributes, BL_FLOAT32);
    found = onnx_cast(c, found, BL_BOOL);
    return BL_TUPLE(EMIT(c, "Where", found, NAN, bl_at(both, 0)),
                    emit_typed(c, "Where", BL_TUPLE(found, last_nan(c, x, attributes), within),
                               BL_NONE, BL_INT64));
}

static bl_value max_pool_one_image(op_call *c) {
    if (!is_floating(arg(c, "self")))
        return fail("ONNX pools only floats");
    set_arg(c, "self", bl_unsqueeze(arg(c, "self"), 0));
    return forward(c);
}

/* With sizes that divide evenly, the windows are all alike. */
static bl_value adaptive_max_pool(op_call *c) {
    dims wanted = dims_of(arg(c, "output_size")), kernel = wanted;
    for (int i = 0; i < wanted.count; i++) {
        int64_t size = bl_size(arg(c, "self"), i - wanted.count);
        if (size % wanted.at[i] != 0)
            return fail("its windows differ in size");
        kernel.at[i] = size / wanted.at[i];
    }
    return BL_CALL(bl_op(onnx_rule_of(c)->name), arg(c, "self"), dims_value(&kernel));
}

static bl_value as_planes(const op_call *c, bl_value x) {
    return bl_flatten(x, -pooled_count(c));
}

static bl_value max_pool_backward(op_call *c) {
    return bl_scatter_add(as_planes(c, bl_zeros_like(arg(c, "self"))), -1,
                          as_planes(c, arg(c, "indices")), as_planes(c, arg(c, "grad_output")));
}

static bl_value max_unpool(op_call *c) {
    return bl_scatter(as_planes(c, bl_zeros_like(result_like(c, 0))), -1,
                      as_planes(c, arg(c, "indices")), as_planes(c, arg(c, "self")));
}

static const onnx_entry table[] = {
    {"convolution", {convolution, padded_afterwards}},
    {"_convolution", {convolution, padded_afterwards}},
    {"convolution_backward", COMPOSED(convolution_backward)},
    {"conv_tbc", AS_BATCHED},

    {"max_pool2d_with_indices", {max_pool, max_pool_one_image}},
    {"max_pool3d_with_indices", {max_pool, max_pool_one_image}},
    {"adaptive_max_pool2d", COMPOSED_WITH(adaptive_max_pool, "max_pool2d_with_indices")},
    {"adaptive_max_pool3d", COMPOSED_WITH(adaptive_max_pool, "max_pool3d_with_indices")},
    {"max_pool2d_with_indices_backward", COMPOSED(max_pool_backward)},
    {"max_pool3d_with_indices_backward", COMPOSED(max_pool_backward)},
    {"adaptive_max_pool2d_backward", COMPOSED(max_pool_backward)},
    {"adaptive_max_pool3d_backward", COMPOSED(max_pool_backward)},
    {"max_unpool2d", COMPOSED(max_unpool)},
    {"max_unpool3d", COMPOSED(max_unpool)},
};
ONNX_RULES(table);
