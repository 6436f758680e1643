/* Layer, group and batch normalisation. The backward ops have their formulas in rules/derivatives.
 */
#include "kinds.h"

#include <string.h>

typedef struct statistics {
    bl_value centred, mean, variance, rstd;
} statistics;

static bl_value input_as(const op_call *c, bl_value shape) {
    return bl_reshape(cast(arg(c, "input"), working_dtype(arg(c, "input"))), shape);
}

static statistics measure(const op_call *c, bl_value x, bl_value over) {
    statistics s = {.mean = bl_mean_dim(x, over, bl_bool(true))};
    s.centred = bl_sub(x, s.mean);
    s.variance = bl_mean_dim(bl_mul(s.centred, s.centred), over, bl_bool(true));
    s.rstd = bl_rsqrt(bl_add(s.variance, arg(c, "eps")));
    return s;
}

/* (output, mean, rstd), where `shape` makes the weight and the bias broadcast. */
static bl_value normalized(const op_call *c, statistics s, bl_value shape) {
    bl_value y = bl_mul(s.centred, s.rstd);
    y = has_arg(c, "weight") ? bl_mul(y, bl_reshape(arg(c, "weight"), shape)) : y;
    y = has_arg(c, "bias") ? bl_add(y, bl_reshape(arg(c, "bias"), shape)) : y;
    return BL_TUPLE(y, s.mean, s.rstd);
}

static bl_value layer_norm(op_call *c) {
    dims sizes = dims_of(arg(c, "normalized_shape"));
    bl_value x = input_as(c, BL_TUPLE(-1, dims_product(&sizes, 0, sizes.count)));
    return normalized(c, measure(c, x, BL_TUPLE(1)), BL_TUPLE(-1));
}

static bl_value group_norm(op_call *c) {
    bl_value x = input_as(c, BL_TUPLE(arg(c, "N"), arg(c, "group"), -1, arg(c, "HxW")));
    return normalized(c, measure(c, x, BL_TUPLE(2, 3)), BL_TUPLE(arg(c, "group"), -1, 1));
}

static bl_value update_average(const op_call *c, const char *name, bl_value latest) {
    if (!is_given(c, name))
        return BL_NONE;
    double momentum = arg_float(c, "momentum");
    return bl_copy_(arg(c, name),
                    bl_add(bl_mul(arg(c, name), 1 - momentum), bl_flatten(latest), momentum));
}

static bl_value batch_norm(op_call *c) {
    bl_value input = arg(c, "input"), channels = BL_TUPLE(-1, 1);
    bl_value x = input_as(c, BL_TUPLE(bl_size(input, 0), bl_size(input, 1), -1));
    bool training = takes(c, "training") ? arg_int(c, "training") != 0
                                         : strstr(c->op->stem, "with_update") != NULL;
    if (!training) {
        statistics s = {.mean = bl_reshape(arg(c, "running_mean"), channels)};
        s.centred = bl_sub(x, s.mean);
        s.rstd = bl_rsqrt(bl_add(bl_reshape(arg(c, "running_var"), channels), arg(c, "eps")));
        return normalized(c, s, channels);
    }
    statistics s = measure(c, x, BL_TUPLE(0, 2));
    double count = (double)bl_numel(input) / (double)bl_size(input, 1);
    TRY(update_average(c, "running_mean", s.mean));
    TRY(update_average(c, "running_var", bl_mul(s.variance, count / (count - 1))));
    return normalized(c, s, channels);
}

static bl_value weight_norm(op_call *c) {
    return BL_TUPLE(define_as_differentiated(c), bl_norm_except_dim(arg(c, "v"), 2, arg(c, "dim")));
}

static const onnx_entry table[] = {
    {"native_layer_norm", COMPOSED(layer_norm)},
    {"native_layer_norm_backward", AS_DIFFERENTIATED},
    {"native_group_norm", COMPOSED(group_norm)},
    {"native_group_norm_backward", AS_DIFFERENTIATED},
    {"native_batch_norm", COMPOSED(batch_norm)},
    {"_native_batch_norm_legit", COMPOSED(batch_norm)},
    {"_native_batch_norm_legit.no_stats", COMPOSED(batch_norm)},
    {"_native_batch_norm_legit_no_training", COMPOSED(batch_norm)},
    {"_batch_norm_with_update", COMPOSED(batch_norm)},
    {"_batch_norm_no_update", COMPOSED(batch_norm)},
    {"native_batch_norm_backward", AS_DIFFERENTIATED},
    {"batch_norm_backward", AS_DIFFERENTIATED},
    {"_weight_norm_interface", COMPOSED(weight_norm)},
    {"_weight_norm_interface_backward", AS_DIFFERENTIATED},
};
ONNX_RULES(table);
