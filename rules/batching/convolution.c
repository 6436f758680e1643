/* Convolutions and their gradients. In the shapes below, B is the batch, N an example's own batch,
 * G the number of groups, and I and O the input and output channels of one group. */
#include "kinds.h"

typedef struct geometry {
    bl_value stride, padding, dilation, output_padding; /* one for each spatial dim */
    bool transposed;
    int64_t groups;
} geometry;

/* An operand of a convolution, which has the batch in front if it is mapped. */
typedef struct operand {
    bl_value tensor;
    bool mapped;
} operand;

static operand operand_of(const batch_call *c, const char *name) {
    return (operand){arg(c, name), is_mapped(c, name)};
}

static dims example_sizes(operand x) {
    dims sizes = sizes_of(x.tensor);
    if (x.mapped)
        dims_remove(&sizes, 0);
    return sizes;
}

static int64_t item_int(bl_value integers, int index) {
    return bl_as_int(bl_at(integers, (size_t)index));
}

/* A setting may be left out, or be one number that stands for all spatial dims. */
static bl_value setting(const batch_call *c, const char *name, int64_t otherwise) {
    dims values = dims_of(takes(c, name) ? arg(c, name) : BL_NONE);
    int64_t repeated = values.count > 0 ? values.at[0] : otherwise;
    int64_t count = example_rank(c, "weight") - 2;
    while (values.count < count)
        dims_append(&values, repeated);
    return dims_value(&values);
}

static geometry geometry_of(const batch_call *c) {
    return (geometry){
        .stride = setting(c, "stride", 1),
        .padding = setting(c, "padding", 0),
        .dilation = setting(c, "dilation", 1),
        .output_padding = setting(c, "output_padding", 0),
        .transposed =
            takes(c, "transposed") ? arg_int(c, "transposed") : takes(c, "output_padding"),
        .groups = takes(c, "groups") ? arg_int(c, "groups") : 1,
    };
}

/* Puts the batch into each group's channels, which are `dim` of an example: [B, N, G*O] ->
 * [N, G*B*O] for dim 1. */
static bl_value fold_into_groups(bl_value x, int64_t dim, int64_t groups) {
    bl_value grouped = bl_unflatten(x, dim + 1, BL_TUPLE(groups, -1));
    return bl_flatten(fold_batch(grouped, dim + 1), dim, dim + 1);
}

static bl_value split_from_groups(const batch_call *c, bl_value x, int64_t dim, int64_t groups) {
    bl_value grouped = bl_unflatten(x, dim, BL_TUPLE(groups, -1));
    return bl_flatten(split_batch(c, grouped, dim + 1), dim + 1, dim + 2);
}

static bl_value convolve(const geometry *g, bl_value x, bl_value weight, bl_value bias,
                         int64_t groups) {
    return bl_convolution(x, weight, bias, g->stride, g->padding, g->dilation,
                          bl_bool(g->transposed), g->output_padding, groups);
}

/* Convolves each example, where the input or the weight is mapped. The bias is mapped if and only
 * if the weight is. Gives [B, N, G*O, ...]. */
static bl_value convolve_each(const batch_call *c, const geometry *g, operand x, operand weight,
                              bl_value bias) {
    if (!weight.mapped) {
        bl_value images = fold_batch(x.tensor, 0);
        return split_batch(c, convolve(g, images, weight.tensor, bias, g->groups), 0);
    }
    bool biased = !is_none(bias);
    if (x.mapped) {
        /* Each example gets groups of its own. */
        bl_value result = convolve(g, fold_batch(x.tensor, 1), fold_batch(weight.tensor, 0),
                                   biased ? fold_batch(bias, 0) : bias, c->size * g->groups);
        return split_batch(c, result, 1);
    }
    bl_value filters = g->transposed ? fold_batch(weight.tensor, 1)
                                     : fold_into_groups(weight.tensor, 0, g->groups);
    bl_value result = convolve(g, x.tensor, filters,
                               biased ? fold_into_groups(bias, 0, g->groups) : bias, g->groups);
    return split_from_groups(c, result, 1, g->groups);
}

/* Weights with no elements, and those that a few backends take as matrices, fit no geometry. */
static bool has_usual_weight(const batch_call *c) {
    return example_rank(c, "weight") > 2 && bl_numel(example(c, "weight")) > 0;
}

static bl_value convolution(batch_call *c) {
    if (!has_usual_weight(c))
        return DECLINE;
    const char *input = takes(c, "input") ? "input" : "self";
    geometry g = geometry_of(c);
    operand x = operand_of(c, input);
    operand weight = operand_of(c, "weight");
    int64_t rank = example_rank(c, "weight");
    if (example_rank(c, input) < rank)
        x.tensor = bl_unsqueeze(x.tensor, x.mapped ? 1 : 0);
    if (weight.mapped || !is_mapped(c, "bias")) {
        bl_value bias = weight.mapped ? batched(c, "bias") : arg(c, "bias");
        return fit(c, convolve_each(c, &g, x, weight, bias));
    }
    bl_value result = x.mapped ? convolve_each(c, &g, x, weight, BL_NONE)
                               : convolve(&g, x.tensor, weight.tensor, BL_NONE, g.groups);
    bl_value bias = bl_movedim(pad_rank(arg(c, "bias"), rank), -1, 2);
    return fit(c, bl_add(result, bias));
}

/* Cuts the spatial dims of `x`, which come `offset` later than in `sizes`, down to those sizes. */
static bl_value cropped(bl_value x, const dims *sizes, int offset) {
    for (int i = 2; i < sizes->count; i++)
        if (bl_size(x, i + offset) > sizes->at[i])
            x = bl_narrow(x, i + offset, 0, sizes->at[i]);
    return x;
}

/* The gradient of a convolution's input is the opposite convolution of its output's gradient. */
static bl_value input_gradient(const batch_call *c, geometry g, operand grad, operand weight,
                               dims input) {
    dims output = example_sizes(grad);
    dims kernel = example_sizes(weight);
    dims unread = {0};
    for (int i = 2; i < input.count; i++) {
        int64_t read = (output.at[i] - 1) * item_int(g.stride, i - 2) +
                       (kernel.at[i] - 1) * item_int(g.dilation, i - 2) + 1 -
                       2 * item_int(g.padding, i - 2);
        dims_append(&unread, g.transposed ? 0 : input.at[i] - read);
    }
    g.transposed = !g.transposed;
    g.output_padding = dims_value(&unread);
    bl_value result =
        grad.mapped || weight.mapped
            ? convolve_each(c, &g, grad, weight, BL_NONE)
            : expand_batch(c, convolve(&g, grad.tensor, weight.tensor, BL_NONE, g.groups));
    /* An output padding of a stride or more adds positions that no input had. */
    return cropped(result, &input, 1);
}

/* A weight's gradient correlates two tensors: `rows`, whose channels index the weight's dim 0, and
 * `images`, over which the kernel slides. They are the output's gradient and the input, or the
 * reverse for a transposed convolution. */
static bl_value correlate(const geometry *g, bl_value rows, bl_value images, dims weight,
                          int64_t groups) {
    weight.at[0] = bl_size(rows, 1);
    weight.at[1] = bl_size(images, 1) / groups;
    bl_value unread_weight = bl_new_empty(rows, dims_value(&weight));
    bl_value mask = BL_TUPLE(bl_bool(false), bl_bool(true), bl_bool(false));
    bl_value gradients =
        bl_convolution_backward(g->transposed ? images : rows, g->transposed ? rows : images,
                                unread_weight, BL_NONE, g->stride, g->padding, g->dilation,
                                bl_bool(g->transposed), g->output_padding, groups, mask);
    return bl_at(gradients, 1);
}

/* A view of what the kernel sees at each position: [B, N, G*I, size...] ->
 * [B, N, G*I, position..., kernel...]. */
static bl_value windows(const geometry *g, bl_value images, const dims *positions,
                        const dims *kernel) {
    dims pad = {0};
    bool padded = false;
    for (int i = kernel->count - 1; i >= 2; i--) {
        int64_t amount = item_int(g->padding, i - 2);
        dims_append(&pad, amount);
        dims_append(&pad, amount);
        padded |= amount != 0;
    }
    bl_value view = padded ? bl_constant_pad_nd(images, dims_value(&pad)) : images;
    for (int i = 2; i < kernel->count; i++) {
        int64_t dilation = item_int(g->dilation, i - 2);
        int64_t span = (kernel->at[i] - 1) * dilation + 1;
        view = bl_unfold(view, i + 1, span, item_int(g->stride, i - 2));
        if (dilation > 1)
            view = bl_slice(view, -1, 0, span, dilation);
    }
    return cropped(view, positions, 1);
}

/* One matrix product for each example and group, of [O, N*positions] and [N*positions, I*kernel].
 */
static bl_value correlate_by_products(const batch_call *c, const geometry *g, operand rows,
                                      operand images, const dims *weight) {
    dims sizes = example_sizes(rows);
    int spatial = weight->count - 2;
    int64_t terms = sizes.at[0] * dims_product(&sizes, 2, sizes.count);
    int64_t products = c->size * g->groups;
    int64_t width = dims_product(weight, 1, weight->count);
    /* The copy is fastest with a row of positions innermost. */
    dims order = {2, {0, 2}};
    for (int i = 0; i < spatial; i++)
        dims_append(&order, 3 + spatial + i);
    dims_append(&order, 1);
    for (int i = 0; i < spatial; i++)
        dims_append(&order, 3 + i);
    bl_value patches = bl_permute(windows(g, images.tensor, &sizes, weight), dims_value(&order));
    bl_value right = bl_reshape(patches, BL_TUPLE(products, width, terms));
    bl_value left = bl_reshape(bl_transpose(rows.tensor, 1, 2),
                               BL_TUPLE(products, weight->at[0] / g->groups, terms));
    return bl_bmm(left, bl_transpose(right, 1, 2));
}

/* For one image with one channel in each group, the gradient is itself a convolution, whose kernels
 * are the rows, and whose stride and dilation have changed places. */
static bl_value correlate_by_convolution(const batch_call *c, const geometry *g, operand rows,
                                         operand images, const dims *weight) {
    geometry swapped = *g;
    swapped.stride = g->dilation;
    swapped.dilation = g->stride;
    swapped.transposed = false;
    swapped.output_padding = BL_TUPLE(0);
    bl_value kernels = bl_unsqueeze(bl_flatten(rows.tensor, 0, 2), 1);
    bl_value result =
        convolve(&swapped, fold_batch(images.tensor, 1), kernels, BL_NONE, c->size * g->groups);
    return cropped(result, weight, 0);
}

/* The grouped kernel for weight gradients is the usual choice. But it is fast only for some dtypes,
 * fills its vector lanes with a group's input channels, and has a cost for each weight that few
 * positions do not repay. */
static bl_value correlate_each(const batch_call *c, const geometry *g, operand rows, operand images,
                               const dims *weight) {
    enum { VECTOR_LANES = 8, FEW_POSITIONS = 16, CACHED_ELEMENTS = 1 << 18 };
    dims sizes = example_sizes(rows);
    int64_t terms = sizes.at[0] * dims_product(&sizes, 2, sizes.count);
    int64_t outputs = weight->at[0] / g->groups, inputs = weight->at[1];
    bool fast_dtype = is_floating(rows.tensor) && dtype_size(rows.tensor) <= sizeof(float);
    if (fast_dtype && inputs == 1 && sizes.at[0] == 1 && outputs >= VECTOR_LANES)
        return correlate_by_convolution(c, g, rows, images, weight);
    /* Patches are cheap to copy if they are read in runs and fit the cache, and are worth copying
     * if several outputs use each element. */
    bool cheap_patches = item_int(g->stride, weight->count - 3) == 1 &&
                         terms * dims_product(weight, 1, weight->count) <= CACHED_ELEMENTS &&
                         outputs >= VECTOR_LANES / 2;
    if (!fast_dtype || terms <= FEW_POSITIONS || (inputs < VECTOR_LANES && cheap_patches))
        return correlate_by_products(c, g, rows, images, weight);
    return correlate(g, fold_batch(rows.tensor, 1), fold_batch(images.tensor, 1), *weight,
                     c->size * g->groups);
}

static bl_value weight_gradient(const batch_call *c, const geometry *g, operand grad, operand x,
                                dims weight) {
    operand rows = g->transposed ? x : grad;
    operand images = g->transposed ? grad : x;
    if (rows.mapped && images.mapped)
        return correlate_each(c, g, rows, images, &weight);
    if (rows.mapped) {
        bl_value folded = fold_into_groups(rows.tensor, 1, g->groups);
        return split_from_groups(c, correlate(g, folded, images.tensor, weight, g->groups), 0,
                                 g->groups);
    }
    if (images.mapped) {
        bl_value folded = fold_into_groups(images.tensor, 1, g->groups);
        return split_batch(c, correlate(g, rows.tensor, folded, weight, g->groups), 1);
    }
    return expand_batch(c, correlate(g, rows.tensor, images.tensor, weight, g->groups));
}

static bl_value bias_gradient(const batch_call *c) {
    dims summed = {1, {1}};
    for (int64_t dim = 3; dim <= example_rank(c, "grad_output"); dim++)
        dims_append(&summed, dim);
    return bl_sum(batched(c, "grad_output"), dims_value(&summed));
}

static bl_value convolution_backward(batch_call *c) {
    if (!has_usual_weight(c))
        return DECLINE;
    geometry g = geometry_of(c);
    operand grad = operand_of(c, "grad_output");
    operand x = operand_of(c, takes(c, "input") ? "input" : "self");
    operand weight = operand_of(c, "weight");
    /* Some backends give more than the mask asks for, so the loop's results decide. */
    bl_value results[] = {BL_NONE, BL_NONE, BL_NONE};
    if (!is_none(expected_shape(c, 0)))
        results[0] = input_gradient(c, g, grad, weight, example_sizes(x));
    if (!is_none(expected_shape(c, 1)))
        results[1] = weight_gradient(c, &g, grad, x, example_sizes(weight));
    if (!is_none(expected_shape(c, 2)))
        results[2] = bias_gradient(c);
    return fit(c, bl_tuple(COUNT_OF(results), results));
}

/* conv_tbc takes [time, N, I] and a weight of [kernel, I, O]. */
static bl_value from_time_major(bl_value x) {
    return bl_permute(x, BL_TUPLE(1, 2, 0));
}

static bl_value to_time_major(bl_value x) {
    return bl_contiguous(bl_permute(x, BL_TUPLE(2, 0, 1)));
}

static bl_value conv_tbc(batch_call *c) {
    return to_time_major(bl_conv1d(from_time_major(arg(c, "self")),
                                   bl_transpose(arg(c, "weight"), 0, 2), arg(c, "bias"),
                                   BL_TUPLE(1), BL_TUPLE(arg(c, "pad"))));
}

static bl_value conv_tbc_backward(batch_call *c) {
    bl_value all = BL_TUPLE(bl_bool(true), bl_bool(true), bl_bool(true));
    bl_value gradients = bl_convolution_backward(
        from_time_major(arg(c, "self")), from_time_major(arg(c, "input")),
        bl_transpose(arg(c, "weight"), 0, 2), bl_shape(arg(c, "bias")), BL_TUPLE(1),
        BL_TUPLE(arg(c, "pad")), BL_TUPLE(1), bl_bool(false), BL_TUPLE(0), 1, all);
    return BL_TUPLE(to_time_major(bl_at(gradients, 0)),
                    bl_contiguous(bl_transpose(bl_at(gradients, 1), 0, 2)), bl_at(gradients, 2));
}

static const batching_entry table[] = {
    {"convolution", CUSTOM(convolution)},
    {"_convolution", CUSTOM(convolution)},
    {"mkldnn_convolution", CUSTOM(convolution)},
    {"_nnpack_spatial_convolution", CUSTOM(convolution)},
    {"_slow_conv2d_forward", CUSTOM(convolution)},
    {"slow_conv3d_forward", CUSTOM(convolution)},
    {"slow_conv_dilated2d", CUSTOM(convolution)},
    {"slow_conv_dilated3d", CUSTOM(convolution)},
    {"slow_conv_transpose2d", CUSTOM(convolution)},
    {"slow_conv_transpose3d", CUSTOM(convolution)},
    {"convolution_backward", CUSTOM(convolution_backward)},
    {"_slow_conv2d_backward.output_mask", CUSTOM(convolution_backward)},
    {"conv_tbc", DEFINED_AS(conv_tbc)},
    {"conv_tbc_backward", DEFINED_AS(conv_tbc_backward)},
    {"im2col", FOLDED(4)},
    {"col2im", FOLDED(3)},
};
BATCHING_RULES(table);
