/* Activations, softmax and other elementwise ops. */
#include "kinds.h"

#include <math.h>
#include <string.h>

static bl_value sum_along(bl_value x, const op_call *c) {
    return bl_sum(x, BL_TUPLE(has_arg(c, "dim") ? arg_int(c, "dim") : -1), bl_bool(true));
}

static bl_value softmax_backward(op_call *c) {
    bl_value scaled = bl_mul(arg(c, "grad_output"), arg(c, "output"));
    return bl_sub(scaled, bl_mul(arg(c, "output"), sum_along(scaled, c)));
}

static bl_value log_softmax_backward(op_call *c) {
    bl_value grad = arg(c, "grad_output");
    return bl_sub(grad, bl_mul(bl_exp(arg(c, "output")), sum_along(grad, c)));
}

/* libtorch's backward takes no mask that broadcasts. One of type 1 is [N, keys]. */
static bl_value masked_softmax(op_call *c) {
    bl_value x = arg(c, "self");
    bl_value mask = arg(c, "mask");
    if (bl_rank(x) == 4 && bl_rank(mask) == 2 && arg_int(c, "mask_type") == 1) {
        mask = bl_unsqueeze(bl_unsqueeze(mask, 1), 1);
    }
    return bl_softmax(bl_masked_fill(x, mask, -INFINITY),
                      has_arg(c, "dim") ? arg_int(c, "dim") : -1);
}

static bl_value masked_softmax_backward(op_call *c) {
    set_arg(c, "output", bl_masked_fill(arg(c, "output"), arg(c, "mask"), 0));
    return softmax_backward(c);
}

static bl_value hardsigmoid_backward(op_call *c) {
    bl_value x = constant(c, "self");
    return bl_mul(arg(c, "grad_output"), bl_hardsigmoid_backward(bl_ones_like(x), x));
}

static bl_value logit_backward(op_call *c) {
    bl_value x = arg(c, "self");
    double eps = has_arg(c, "eps") && arg_float(c, "eps") > 0 ? arg_float(c, "eps") : 0;
    bl_value inside = bl_logical_and(bl_ge(x, eps), bl_le(x, 1 - eps));
    x = bl_where(inside, x, 0.5);
    return bl_where(inside, bl_div(arg(c, "grad_output"), bl_mul(x, bl_rsub(x, 1))),
                    plain_result(c, 0));
}

static bl_value glu(op_call *c) {
    bl_value halves = bl_chunk(arg(c, "self"), 2, arg(c, "dim"));
    return bl_mul(bl_at(halves, 0), bl_sigmoid(bl_at(halves, 1)));
}

static bl_value glu_backward(op_call *c) {
    bl_value halves = bl_chunk(arg(c, "self"), 2, arg(c, "dim"));
    bl_value gate = bl_sigmoid(bl_at(halves, 1));
    bl_value grad = arg(c, "grad_output");
    bl_value d_gate = bl_sigmoid_backward(bl_mul(grad, bl_at(halves, 0)), gate);
    return bl_cat(BL_TUPLE(bl_mul(grad, gate), d_gate), arg(c, "dim"));
}

/* Past this, the slope of a gated activation is 0 or 1, and a power of x could only overflow. */
static bl_value unsaturated(const op_call *c) {
    return bl_clamp(arg(c, "self"), -800, 800);
}

static bl_value silu_backward(op_call *c) {
    bl_value x = unsaturated(c), gate = bl_sigmoid(x);
    return bl_mul(arg(c, "grad_output"), bl_add(gate, bl_sigmoid_backward(x, gate)));
}

static bl_value mish_slope(op_call *c) {
    bl_value x = unsaturated(c), gate = bl_tanh(bl_softplus(x));
    return bl_add(gate, bl_tanh_backward(bl_mul(x, bl_sigmoid(x)), gate));
}

static bl_value mish_backward(op_call *c) {
    return bl_mul(arg(c, "grad_output"), mish_slope(c));
}

static bl_value gelu_slope(op_call *c) {
    bl_value x = unsaturated(c);
    return bl_gelu_backward(bl_ones_like(x), x, arg(c, "approximate"));
}

static bl_value rrelu_in_place(op_call *c) {
    bl_value x = arg(c, "self");
    set_arg(c, "self", bl_clone(x));
    return bl_copy_(x, forward_to(c, "rrelu_with_noise"));
}

static bl_value add_relu(op_call *c) {
    return bl_relu(bl_add(arg(c, "self"), arg(c, "other"), arg(c, "alpha")));
}

static bl_value heaviside(op_call *c) {
    return bl_where(bl_eq(arg(c, "self"), 0), arg(c, "values"), plain_result(c, 0));
}

/* It follows `self`, a step away, unless that has reached `other`. */
static bl_value next_after(op_call *c) {
    bl_value x = arg(c, "self");
    bl_value moves = bl_logical_and(bl_isfinite(x), bl_ne(x, arg(c, "other")));
    return bl_where(moves, bl_sub(plain_result(c, 0), bl_sub(constant(c, "self"), x)),
                    plain_result(c, 0));
}

/* Some versions of libtorch raise 2 to an integer exponent in integers, where 2^-1 is 0. */
static bool has_integer_exponent(const op_call *c) {
    return !is_floating(arg(c, "other")) && !is_complex(arg(c, "other"));
}

static bl_value ldexp_tangent(op_call *c) {
    return bl_ldexp(tangent(c, "self"), arg(c, "other"));
}

static bl_value ldexp_and_exponent(void *call) {
    const op_call *c = call;
    return BL_TUPLE(BL_TUPLE(forward(c)), arg(c, "other"));
}

static bl_value ldexp_pullback(bl_value exponent, bl_value args) {
    bl_value cotangent = bl_at(bl_at(args, 0), 0);
    return BL_TUPLE(is_none(cotangent) ? BL_NONE : bl_ldexp(cotangent, exponent));
}

static bl_value linear_ldexp(op_call *c) {
    return in_forward_mode(c) ? derive_by_tangent(c)
                              : with_pullback(c, 1, ldexp_and_exponent, ldexp_pullback);
}

static bl_value remainder_of_number(op_call *c) {
    return bl_remainder(bl_full_like(arg(c, "other"), arg(c, "self")), arg(c, "other"));
}

/* An inner forward formula stands for a missing tangent by an immutable zero. Such a product must
 * not get one as its own tangent, which an op in place would have to write to. */
static bool scales_a_known_zero(const op_call *c) {
    bool multiplies = strcmp(c->op->stem, "mul") == 0;
    return in_forward_mode(c) &&
           ((meta_of(arg(c, "self")).zero && !is_tracked(c, "self")) ||
            (multiplies && meta_of(arg(c, "other")).zero && !is_tracked(c, "other")));
}

static const derivative_entry table[] = {
    {"_softmax_backward_data", DEFINED(in_forward_mode, softmax_backward)},
    {"_log_softmax_backward_data", DEFINED(in_forward_mode, log_softmax_backward)},
    {"_masked_softmax", DEFINED(always, masked_softmax)},
    {"_masked_softmax_backward", DEFINED(always, masked_softmax_backward)},
    {"hardsigmoid_backward", DEFINED(always, hardsigmoid_backward)},
    {"logit_backward", DEFINED(always, logit_backward)},
    {"native_dropout_backward", TRANSPOSED},
    {"silu_backward", DEFINED(always, silu_backward)},
    {"mish_backward", DEFINED(always, mish_backward)},
    {"mish", SLOPE_IF(when_nested, mish_slope)},
    {"gelu", SLOPE_IF(beyond_plain_reverse, gelu_slope)},
    {"glu", DEFINED(when_nested, glu)},
    {"glu_backward", DEFINED(when_nested, glu_backward)},
    {"_add_relu.Tensor", DEFINED(always, add_relu)},
    {"_add_relu.Scalar", DEFINED(always, add_relu)},
    {"mul.Tensor", REPLACED(scales_a_known_zero, without_derivative)},
    {"div.Tensor", REPLACED(scales_a_known_zero, without_derivative)},
    {"acosh_", AS_BASE(always)},
    {"asinh_", AS_BASE(always)},
    {"atanh_", AS_BASE(always)},
    {"ldexp.Tensor", {has_integer_exponent, linear_ldexp, ldexp_tangent, NULL}},
    {"ldexp_", AS_BASE(always)},
    {"logical_not_", AS_BASE(always)},
    {"floor_divide", PIECEWISE_CONSTANT},
    {"floor_divide.Scalar", PIECEWISE_CONSTANT},
    {"bernoulli.p", PIECEWISE_CONSTANT},
    {"normal_functional", PIECEWISE_CONSTANT},
    {"normal.Tensor_Tensor", REPLACED(in_forward_mode, without_derivative)},
    {"randint_like", PIECEWISE_CONSTANT},
    {"randint_like.generator", PIECEWISE_CONSTANT},
    {"randint_like.low_dtype", PIECEWISE_CONSTANT},
    {"randint_like.low_generator_dtype", PIECEWISE_CONSTANT},
    {"nextafter", DEFINED(always, next_after)},
    {"heaviside", DEFINED(always, heaviside)},
    {"remainder.Scalar_Tensor", DEFINED(always, remainder_of_number)},
    {"_fused_sgd_", REPLACED(always, batching_definition)},
    {"_fused_sgd_.tensor_lr", REPLACED(always, batching_definition)},
    {"_fused_adagrad_", REPLACED(always, batching_definition)},
    {"_fused_adagrad_.tensor_lr", REPLACED(always, batching_definition)},
    {"_fused_adam_", REPLACED(always, batching_definition)},
    {"_fused_adam_.tensor_lr", REPLACED(always, batching_definition)},
    {"_fused_adamw_", REPLACED(always, batching_definition)},
    {"_fused_adamw_.tensor_lr", REPLACED(always, batching_definition)},
    {"rrelu_with_noise_", REPLACED(in_forward_mode, rrelu_in_place)},
    {"_standard_gamma", TRANSPOSED},
    {"fake_quantize_per_tensor_affine_cachemask", TRANSPOSED},
    {"fake_quantize_per_channel_affine_cachemask", TRANSPOSED},
    {"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", TRANSPOSED},
};
DERIVATIVE_RULES(table);
