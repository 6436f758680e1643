/* Convolutions become products over windows of their input, and max pooling its own steps. */
#include "compile/lower.h"

#include "graph/edit.h"

enum { MOST_AXES = 3 };

/* A convolution's loops. After these come one for each axis of the output, then of the kernel. */
enum { EXAMPLE, GROUP, OUT_CHANNEL, IN_CHANNEL, CHANNEL_LOOPS };

typedef struct geometry {
    int axes;
    int64_t groups, stride[MOST_AXES], padding[MOST_AXES], dilation[MOST_AXES];
    strided input, output, weight; /* their shapes, as for a convolution that is not transposed */
} geometry;

/* A list may have one item for all axes. */
static int64_t along(const lowering *l, const char *name, int axis) {
    dims listed = dims_of(arg(l->node, name));
    return listed.at[listed.count > 1 ? axis : 0];
}

static geometry read_geometry(const lowering *l, strided input, strided output, strided weight) {
    geometry g = {input.rank - 2, arg_int(l->node, "groups"), .input = input, .output = output,
                  .weight = weight};
    for (int axis = 0; axis < g.axes; axis++) {
        g.stride[axis] = along(l, "stride", axis);
        g.padding[axis] = along(l, "padding", axis);
        g.dilation[axis] = along(l, "dilation", axis);
    }
    return g;
}

/* Splits dim `dim` into the groups and what each of them has. */
static strided grouped(strided x, int dim, int64_t groups) {
    x = view_unsqueezed(x, dim);
    x.sizes[dim] = groups;
    x.sizes[dim + 1] /= groups;
    x.strides[dim] = x.strides[dim + 1] * x.sizes[dim + 1];
    return x;
}

/* These three give an operand a dim for each loop. */

static strided output_loops(const geometry *g, strided output) {
    output = view_unsqueezed(grouped(output, 1, g->groups), IN_CHANNEL);
    for (int axis = 0; axis < g->axes; axis++)
        output = view_unsqueezed(output, output.rank);
    return output;
}

static strided weight_loops(const geometry *g, strided weight) {
    weight = view_unsqueezed(grouped(weight, 0, g->groups), EXAMPLE);
    for (int axis = 0; axis < g->axes; axis++)
        weight = view_unsqueezed(weight, CHANNEL_LOOPS);
    return weight;
}

/* `padded` is [N, G, C, ...]. */
static strided window_loops(const geometry *g, strided padded) {
    strided windows = view_unsqueezed(padded, OUT_CHANNEL);
    for (int axis = 0; axis < g->axes; axis++) {
        int d = CHANNEL_LOOPS + axis;
        windows.sizes[windows.rank] = g->weight.sizes[2 + axis];
        windows.strides[windows.rank++] = windows.strides[d] * g->dilation[axis];
        windows = view_sliced(windows, d, 0, g->output.sizes[2 + axis], g->stride[axis]);
    }
    return windows;
}

/* Zeros for the padded input, as [N, G, C, ...]. Sets `*inside` to the input's part of them. */
static strided padded_zeros(plan *p, const geometry *g, bool channels_last, strided *inside) {
    strided shape = grouped(g->input, 1, g->groups);
    int64_t order[STEP_RANK] = {0, 1}, back[STEP_RANK] = {0, 1};
    for (int d = 2; d < shape.rank; d++) {
        order[d] = !channels_last ? d : d + 1 < shape.rank ? d + 1 : 2;
        back[order[d]] = d;
    }
    for (int axis = 0; axis < g->axes; axis++)
        shape.sizes[3 + axis] += 2 * g->padding[axis];
    shape = view_permuted(shape, order);
    strided padded =
        view_permuted(add_tensor(p, dtype_code(BL_FLOAT32), shape.rank, shape.sizes), back);
    p->buffers[padded.buffer].layered = true;
    add_fill(p, &padded, 0);
    *inside = padded;
    for (int axis = 0; axis < g->axes; axis++)
        *inside = view_sliced(*inside, 3 + axis, g->padding[axis], g->input.sizes[2 + axis], 1);
    return padded;
}

static strided input_loops(plan *p, const geometry *g, strided input) {
    input = grouped(input, 1, g->groups);
    bool pads = false;
    for (int axis = 0; axis < g->axes; axis++)
        pads |= g->padding[axis] > 0;
    if (!pads)
        return window_loops(g, input);
    strided inside, padded = padded_zeros(p, g, behind_copies(p, &input).strides[2] == 1, &inside);
    add_copy(p, &inside, &input);
    return window_loops(g, padded);
}

static unsigned axis_bits(const geometry *g, bool of_kernel) {
    return ((1U << g->axes) - 1) << (CHANNEL_LOOPS + (of_kernel ? g->axes : 0));
}

static strided convolve(plan *p, const geometry *g, strided input) {
    return add_product(p, input_loops(p, g, input), weight_loops(g, g->weight),
                       1U << IN_CHANNEL | axis_bits(g, true));
}

/* Each output adds its multiple of the weights to its window. */
static strided convolve_back(plan *p, const geometry *g, strided output) {
    strided inside, windows = window_loops(g, padded_zeros(p, g, true, &inside));
    strided from = output_loops(g, output), weight = weight_loops(g, g->weight);
    step s = step_over(STEP_PRODUCT, &windows);
    s.sizes[OUT_CHANNEL] = from.sizes[OUT_CHANNEL];
    s.accumulates = true;
    add_operand(&s, &windows);
    add_operand(&s, &from);
    add_operand(&s, &weight);
    add_step(p, &s);
    return inside;
}

/* Groups of one channel make no product, and libtorch has kernels of their own for them. */
static bool is_supported(const lowering *l, const strided *weight) {
    int64_t groups = arg_int(l->node, "groups");
    return takes_floats(l) && weight->rank >= 3 && weight->rank <= 2 + MOST_AXES &&
           weight->sizes[0] / groups > 1;
}

/* An output padding past the stride makes more windows than the input of a transposed one has. */
static bool windows_fit(const geometry *g) {
    for (int axis = 0; axis < g->axes; axis++)
        if (g->padding[axis] < 0 || (g->output.sizes[2 + axis] - 1) * g->stride[axis] +
                                            (g->weight.sizes[2 + axis] - 1) * g->dilation[axis] >=
                                        g->input.sizes[2 + axis] + 2 * g->padding[axis])
            return false;
    return true;
}

static bool lower_convolution(lowering *l) {
    plan *p = l->plan;
    strided x = tensor_argument(l, 0), weight = tensor_argument(l, 1),
            shape = strided_shape(result_ref(l, 0));
    if (!is_supported(l, &weight))
        return false;
    bool back = arg_int(l->node, "transposed");
    geometry g = read_geometry(l, back ? shape : x, back ? x : shape, weight);
    if (!windows_fit(&g))
        return false;
    strided result = view_shaped(p, back ? convolve_back(p, &g, x) : convolve(p, &g, x), shape.rank,
                                 shape.sizes);
    if (is_none(l->node->args[2]))
        return set_result(l, 0, result);
    strided bias = tensor_argument(l, 2);
    for (int axis = 0; axis < g.axes; axis++)
        bias = view_unsqueezed(bias, 1);
    return set_result(l, 0, FORMULA(p, "a + b", result, bias));
}

static bool lower_convolution_backward(lowering *l) {
    plan *p = l->plan;
    strided given = tensor_argument(l, 0), x = tensor_argument(l, 1),
            weight = tensor_argument(l, 2);
    unsigned all_but_channels = ~2U;
    if (!is_supported(l, &weight) ||
        (is_tensor(result_ref(l, 2)) && !sums_accurately(p, &given, all_but_channels)))
        return false;
    bool back = arg_int(l->node, "transposed");
    geometry g = read_geometry(l, back ? given : x, back ? x : given, weight);
    if (!windows_fit(&g))
        return false;
    if (is_tensor(result_ref(l, 0)))
        set_result(l, 0, back ? convolve(p, &g, given) : convolve_back(p, &g, given));
    if (is_tensor(result_ref(l, 1)))
        set_result(l, 1,
                   add_product(p, output_loops(&g, g.output), input_loops(p, &g, g.input),
                               1U << EXAMPLE | axis_bits(&g, false)));
    if (is_tensor(result_ref(l, 2)))
        set_result(l, 2, add_reduction(p, OP_ADD, given, all_but_channels));
    return true;
}

/* [..., H, W] -> the loops of a pooling step, where its two axes are those from `first`. */
static void add_planes(step *s, strided x, int first) {
    int64_t order[STEP_RANK];
    for (int d = 0; d < x.rank; d++)
        order[d] = (d + x.rank - 2) % x.rank;
    x = view_permuted(x, order);
    x = view_unsqueezed(view_unsqueezed(x, IN_ROW - first), IN_ROW - first);
    s->rank = x.rank;
    s->fixed_rank = POOLING_LOOPS;
    for (int d = 0; d < x.rank; d++)
        s->sizes[d] = x.sizes[d] > s->sizes[d] ? x.sizes[d] : s->sizes[d];
    add_operand(s, &x);
}

static strided new_like(plan *p, bl_value ref) {
    strided shape = strided_shape(ref);
    return add_tensor(p, dtype_code(ref), shape.rank, shape.sizes);
}

static bool lower_max_pool(lowering *l) {
    strided x = tensor_argument(l, 0);
    if (!takes_floats(l) || x.sizes[x.rank - 2] * x.sizes[x.rank - 1] > INT32_MAX / 2)
        return false;
    strided maxima = new_like(l->plan, result_ref(l, 0));
    strided positions = new_like(l->plan, result_ref(l, 1));
    step s = {STEP_MAX_POOL, .written_count = 2};
    bool strides = item_count(arg(l->node, "stride")) > 0;
    for (int axis = 0; axis < 2; axis++) {
        s.window[axis].size = along(l, "kernel_size", axis);
        s.window[axis].stride = along(l, strides ? "stride" : "kernel_size", axis);
        s.window[axis].padding = along(l, "padding", axis);
        s.window[axis].dilation = along(l, "dilation", axis);
    }
    add_planes(&s, maxima, OUT_ROW);
    add_planes(&s, positions, OUT_ROW);
    add_planes(&s, x, IN_ROW);
    add_defining_step(l->plan, &s);
    return set_result(l, 0, maxima) && set_result(l, 1, positions);
}

static bool lower_max_pool_backward(lowering *l) {
    if (dtype_code(result_ref(l, 0)) != dtype_code(BL_FLOAT32))
        return false;
    strided result = new_like(l->plan, result_ref(l, 0));
    step s = {STEP_UNPOOL, .written_count = 1};
    add_planes(&s, result, IN_ROW);
    add_planes(&s, tensor_argument(l, 0), OUT_ROW);
    add_planes(&s, tensor_for(l, arg(l->node, "indices")), OUT_ROW);
    add_defining_step(l->plan, &s);
    return set_result(l, 0, result);
}

/* clang-format off */
static const lowering_entry table[] = {
    {"convolution",                      {lower_convolution}},
    {"convolution_backward",             {lower_convolution_backward}},
    {"max_pool2d_with_indices",          {lower_max_pool}},
    {"max_pool2d_with_indices_backward", {lower_max_pool_backward}},
};
/* clang-format on */
LOWERING_RULES(table);
