/* Activations and softmax, with their backward ops. At NaN, a slope is that of libtorch's
 * vectorised kernel. */
#include "kinds.h"

#include <math.h>

static const double GELU_CUBIC = 0.044715, ROOT_OF_2_OVER_PI = M_SQRT2 * M_2_SQRTPI / 2;

static bl_value input(const op_call *c) {
    return arg(c, "self");
}

static bl_value times_gradient(const op_call *c, bl_value slope) {
    return bl_mul(arg(c, "grad_output"), slope);
}

static bl_value relu(op_call *c) {
    bl_value x = operand(c, "self");
    return is_floating(input(c)) ? EMIT(c, "Relu", x) : EMIT(c, "Max", x, 0);
}

static bl_value threshold(op_call *c) {
    return bl_masked_fill(input(c), bl_le(input(c), arg(c, "threshold")), arg(c, "value"));
}

static bl_value threshold_backward(op_call *c) {
    return bl_where(bl_le(input(c), arg(c, "threshold")), 0, arg(c, "grad_output"));
}

/* Runtimes approximate Sigmoid to the last place of 1, which leaves nothing of its lower tail. */
static bl_value sigmoid(op_call *c) {
    return bl_reciprocal(bl_add(bl_exp(bl_neg(promoted(c, "self"))), 1));
}

static bl_value sigmoid_backward(op_call *c) {
    return times_gradient(c, bl_mul(arg(c, "output"), bl_rsub(arg(c, "output"), 1)));
}

static bl_value tanh_backward(op_call *c) {
    return times_gradient(c, bl_rsub(bl_mul(arg(c, "output"), arg(c, "output")), 1));
}

/* The slope below zero is a number, or prelu's weight. */
static bl_value leaky(const op_call *c, bl_value x) {
    bl_value slope = arg(c, takes(c, "weight") ? "weight" : "negative_slope");
    return bl_where(bl_gt(input(c), 0), x, bl_mul(x, slope));
}

static bl_value leaky_relu(op_call *c) {
    return leaky(c, input(c));
}

static bl_value leaky_relu_backward(op_call *c) {
    return leaky(c, arg(c, "grad_output"));
}

static bl_value prelu_backward(op_call *c) {
    return BL_TUPLE(leaky_relu_backward(c),
                    bl_where(bl_gt(input(c), 0), 0, times_gradient(c, input(c))));
}

static bl_value elu(op_call *c) {
    bl_value below = bl_mul(bl_expm1(bl_mul(input(c), arg(c, "input_scale"))), arg(c, "alpha"));
    return bl_mul(bl_where(bl_gt(input(c), 0), input(c), below), arg(c, "scale"));
}

static bl_value elu_backward(op_call *c) {
    bl_value x = arg(c, "self_or_result"), rate = arg(c, "input_scale");
    double depth = arg_float(c, "alpha") * arg_float(c, "scale");
    bl_value rest =
        arg_int(c, "is_result") ? bl_add(x, depth) : bl_mul(bl_exp(bl_mul(x, rate)), depth);
    return times_gradient(c, bl_where(bl_gt(x, 0), arg(c, "scale"), bl_mul(rest, rate)));
}

static bool gelu_is_exact(const op_call *c) {
    return bl_same(arg(c, "approximate"), bl_string("none"));
}

/* gelu is x * (1 + gate) / 2. */
static bl_value gelu_gate(const op_call *c) {
    bl_value x = input(c);
    if (gelu_is_exact(c))
        return bl_erf(bl_div(x, M_SQRT2));
    return bl_tanh(bl_mul(bl_add(x, bl_mul(bl_mul(x, x), x), GELU_CUBIC), ROOT_OF_2_OVER_PI));
}

static bl_value gelu(op_call *c) {
    return bl_mul(bl_mul(input(c), 0.5), bl_add(gelu_gate(c), 1));
}

static bl_value gelu_backward(op_call *c) {
    bl_value x = input(c), square = bl_mul(x, x), gate = gelu_gate(c);
    bl_value bump = gelu_is_exact(c) ? bl_exp(bl_mul(square, -0.5))
                                     : bl_mul(bl_rsub(bl_mul(gate, gate), 1),
                                              bl_add(bl_mul(square, 3 * GELU_CUBIC), 1));
    return times_gradient(c, bl_mul(bl_addcmul(bl_add(gate, 1), x, bump, ROOT_OF_2_OVER_PI), 0.5));
}

static bl_value silu(op_call *c) {
    return bl_mul(input(c), bl_sigmoid(input(c)));
}

static bl_value silu_backward(op_call *c) {
    bl_value gate = bl_sigmoid(input(c));
    return times_gradient(c, bl_mul(gate, bl_add(bl_mul(input(c), bl_rsub(gate, 1)), 1)));
}

static bl_value mish(op_call *c) {
    return bl_mul(input(c), bl_tanh(bl_softplus(input(c))));
}

static bl_value mish_backward(op_call *c) {
    bl_value x = input(c), gate = bl_tanh(bl_softplus(x));
    return times_gradient(c, bl_add(gate, bl_tanh_backward(bl_silu(x), gate)));
}

static bl_value softplus(op_call *c) {
    bl_value scaled = bl_mul(input(c), arg(c, "beta"));
    bl_value curve = bl_div(bl_log1p(bl_exp(scaled)), arg(c, "beta"));
    return bl_where(bl_gt(scaled, arg(c, "threshold")), input(c), curve);
}

static bl_value softplus_backward(op_call *c) {
    bl_value scaled = bl_mul(input(c), arg(c, "beta"));
    return times_gradient(c, bl_where(bl_gt(scaled, arg(c, "threshold")), 1, bl_sigmoid(scaled)));
}

static bl_value log_sigmoid(op_call *c) {
    bl_value buffer = bl_exp(bl_neg(bl_abs(input(c))));
    return BL_TUPLE(bl_sub(bl_clamp_max(input(c), 0), bl_log1p(buffer)), buffer);
}

static bl_value log_sigmoid_backward(op_call *c) {
    return times_gradient(c, bl_sigmoid(bl_neg(input(c))));
}

static bl_value hardtanh(op_call *c) {
    return bl_clamp(input(c), arg(c, "min_val"), arg(c, "max_val"));
}

static bl_value hardtanh_backward(op_call *c) {
    bl_value above = bl_gt(input(c), arg(c, "min_val"));
    bl_value within = bl_logical_and(above, bl_lt(input(c), arg(c, "max_val")));
    return bl_where(within, arg(c, "grad_output"), 0);
}

static bl_value hardsigmoid(op_call *c) {
    return bl_div(bl_clamp(bl_add(input(c), 3), 0, 6), 6);
}

static bl_value hardsigmoid_backward(op_call *c) {
    return bl_where(bl_lt(bl_abs(input(c)), 3), bl_div(arg(c, "grad_output"), 6), 0);
}

static bl_value hardswish(op_call *c) {
    return bl_mul(input(c), hardsigmoid(c));
}

static bl_value hardswish_backward(op_call *c) {
    bl_value x = input(c), slope = bl_where(bl_ge(x, 3), 1, bl_add(bl_div(x, 3), 0.5));
    return bl_where(bl_le(x, -3), 0, times_gradient(c, slope));
}

static double shrink_width(const op_call *c) {
    return rounded_like(arg_float(c, "lambd"), input(c));
}

static bl_value hardshrink(op_call *c) {
    return bl_where(bl_le(bl_abs(input(c)), shrink_width(c)), 0, input(c));
}

static bl_value softshrink(op_call *c) {
    return bl_sub(input(c), bl_clamp(input(c), -arg_float(c, "lambd"), arg(c, "lambd")));
}

static bl_value shrink_backward(op_call *c) {
    return bl_where(bl_gt(bl_abs(input(c)), shrink_width(c)), c->args[0], 0);
}

static bl_value glu_backward(op_call *c) {
    bl_value halves = bl_chunk(input(c), 2, arg(c, "dim")), gate = bl_sigmoid(bl_at(halves, 1));
    bl_value second = bl_sigmoid_backward(times_gradient(c, bl_at(halves, 0)), gate);
    return bl_cat(BL_TUPLE(times_gradient(c, gate), second), arg(c, "dim"));
}

static bl_value logit_backward(op_call *c) {
    bl_value x = input(c), grad = bl_div(arg(c, "grad_output"), bl_mul(x, bl_rsub(x, 1)));
    bool clamps = has_arg(c, "eps") && arg_float(c, "eps") >= 0;
    double eps = clamps ? rounded_like(arg_float(c, "eps"), x) : 0;
    bl_value within = bl_logical_and(bl_ge(x, eps), bl_le(x, rounded_like(1 - eps, x)));
    return bl_where(within, grad, clamps ? 0 : NAN);
}

/* In double precision, ONNX Runtime's operators skip NaN. */
static bl_value softmax(op_call *c) {
    if (bl_rank(input(c)) == 0 || dtype_size(input(c)) == sizeof(double))
        return DECLINE;
    return emit_operation(c, onnx_rule_of(c)->name, BL_TUPLE(operand(c, "self")), axis_of(c));
}

static bl_value below_peak(const op_call *c) {
    return bl_sub(input(c), bl_amax(input(c), arg(c, "dim"), bl_bool(true)));
}

static bl_value row_sums(const op_call *c, bl_value x) {
    return bl_sum_dim_IntList(x, arg(c, "dim"), bl_bool(true));
}

static bl_value softmax_in_steps(op_call *c) {
    bl_value powers = bl_exp(below_peak(c));
    return bl_div(powers, row_sums(c, powers));
}

static bl_value log_softmax_in_steps(op_call *c) {
    bl_value shifted = below_peak(c);
    return bl_sub(shifted, bl_log(row_sums(c, bl_exp(shifted))));
}

/* A row of -inf gives zeros. */
static bl_value safe_softmax(op_call *c) {
    bl_value masked = bl_all_dim(bl_isneginf(input(c)), arg(c, "dim"), bl_bool(true));
    return bl_where(masked, 0, bl_softmax(input(c), arg(c, "dim"), arg(c, "dtype")));
}

static const onnx_entry table[] = {
    {"relu", EMITTED(relu)},
    {"threshold", COMPOSED(threshold)},
    {"threshold_backward", COMPOSED(threshold_backward)},
    {"sigmoid", COMPOSED(sigmoid)},
    {"sigmoid_backward", COMPOSED(sigmoid_backward)},
    {"tanh_backward", COMPOSED(tanh_backward)},
    {"logit_backward", COMPOSED(logit_backward)},
    {"leaky_relu", COMPOSED(leaky_relu)},
    {"leaky_relu_backward", COMPOSED(leaky_relu_backward)},
    {"_prelu_kernel", COMPOSED(leaky_relu)},
    {"_prelu_kernel_backward", COMPOSED(prelu_backward)},
    {"elu", COMPOSED(elu)},
    {"elu_backward", COMPOSED(elu_backward)},
    {"celu", AS_IN_LIBTORCH},
    {"gelu", COMPOSED(gelu)},
    {"gelu_backward", COMPOSED(gelu_backward)},
    {"silu", COMPOSED(silu)},
    {"silu_backward", COMPOSED(silu_backward)},
    {"mish", COMPOSED(mish)},
    {"mish_backward", COMPOSED(mish_backward)},
    {"softplus", COMPOSED(softplus)},
    {"softplus_backward", COMPOSED(softplus_backward)},
    {"log_sigmoid_forward", COMPOSED(log_sigmoid)},
    {"log_sigmoid_backward", COMPOSED(log_sigmoid_backward)},
    {"hardtanh", COMPOSED(hardtanh)},
    {"hardtanh_backward", COMPOSED(hardtanh_backward)},
    {"hardsigmoid", COMPOSED(hardsigmoid)},
    {"hardsigmoid_backward", COMPOSED(hardsigmoid_backward)},
    {"hardswish", COMPOSED(hardswish)},
    {"hardswish_backward", COMPOSED(hardswish_backward)},
    {"hardshrink", COMPOSED(hardshrink)},
    {"hardshrink_backward", COMPOSED(shrink_backward)},
    {"softshrink", COMPOSED(softshrink)},
    {"softshrink_backward", COMPOSED(shrink_backward)},
    {"glu", AS_DIFFERENTIATED},
    {"glu_backward", COMPOSED(glu_backward)},
    {"_add_relu.Tensor", AS_DIFFERENTIATED},
    {"_add_relu.Scalar", AS_DIFFERENTIATED},

    {"_softmax", {softmax, softmax_in_steps, "Softmax"}},
    {"_log_softmax", {softmax, log_softmax_in_steps, "LogSoftmax"}},
    {"_safe_softmax", COMPOSED(safe_softmax)},
    {"_softmax_backward_data", AS_DIFFERENTIATED},
    {"_log_softmax_backward_data", AS_DIFFERENTIATED},
};
ONNX_RULES(table);
