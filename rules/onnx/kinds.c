#include "kinds.h"

#include "vmap/batching.h"

#include <string.h>

/* Emitting ----------------------------------------------------------------------------------- */

bl_value working_dtype(bl_value dtype) {
    if (!is_floating(dtype) && dtype_size(dtype) < 4 && !is_complex(dtype))
        return BL_INT32;
    if (is_floating(dtype) && dtype_size(dtype) == 2)
        return BL_FLOAT32;
    return is_tensor(dtype) ? bl_dtype_of(dtype) : dtype;
}

bl_value operand(const op_call *c, const char *name) {
    return onnx_cast(c, arg(c, name), working_dtype(result_like(c, 0)));
}

bl_value emit_typed(const op_call *c, const char *type, bl_value operands, bl_value attributes,
                    bl_value dtype) {
    bl_value dtypes = BL_TUPLE(is_tensor(dtype) ? bl_dtype_of(dtype) : dtype);
    return bl_at(onnx_apply(c, type, operands, attributes, dtypes), 0);
}

bl_value emit_operation(const op_call *c, const char *type, bl_value operands,
                        bl_value attributes) {
    return emit_typed(c, type, operands, attributes, working_dtype(result_like(c, 0)));
}

bl_value axis_of(const op_call *c) {
    return BL_DICT("axis", wrap_dim(arg_int(c, "dim"), bl_rank(arg(c, "self"))));
}

/* The tensors and numbers, rounded to `common` and then widened to `dtype`. */
static bl_value all_operands(const op_call *c, bl_value common, bl_value dtype) {
    bl_value operands = BL_EMPTY;
    for (int i = 0; i < c->op->param_count; i++) {
        shim_type type = c->op->params[i].type;
        if (type == SHIM_TENSOR || type == SHIM_SCALAR)
            operands =
                tuple_append(operands, onnx_cast(c, onnx_cast(c, c->args[i], common), dtype));
    }
    return operands;
}

bl_value emit_elementwise(op_call *c) {
    bl_value dtype = working_dtype(result_like(c, 0));
    bl_value common = is_floating(dtype) ? dtype : result_like(c, 0);
    return emit_operation(c, onnx_rule_of(c)->name, all_operands(c, common, dtype), BL_NONE);
}

bl_value emit_comparison(op_call *c) {
    bl_value common = bl_result_type(c->args[0], c->args[1]);
    bl_value operands = all_operands(c, common, working_dtype(common));
    return emit_typed(c, onnx_rule_of(c)->name, operands, BL_NONE, BL_BOOL);
}

bl_value emit_logical(op_call *c) {
    return emit_typed(c, onnx_rule_of(c)->name, all_operands(c, BL_BOOL, BL_BOOL), BL_NONE,
                      BL_BOOL);
}

bl_value reduced_dims(const op_call *c) {
    int64_t rank = bl_rank(arg(c, "self"));
    dims given = dims_of(takes(c, "dim") ? arg(c, "dim") : BL_NONE), all = {0};
    for (int i = 0; rank > 0 && i < (given.count ? given.count : rank); i++)
        dims_append(&all, given.count ? wrap_dim(given.at[i], rank) : i);
    return dims_value(&all);
}

bl_value emit_reduced(const op_call *c, const char *type, bl_value x, bl_value dtype) {
    int64_t keep = takes(c, "keepdim") && arg_int(c, "keepdim");
    if (onnx_opset(c) >= 18 || strcmp(type, "ReduceSum") == 0)
        return emit_typed(c, type, BL_TUPLE(x, reduced_dims(c)), BL_DICT("keepdims", keep), dtype);
    return emit_typed(c, type, BL_TUPLE(x), BL_DICT("keepdims", keep, "axes", reduced_dims(c)),
                      dtype);
}

bl_value emit_reduction(op_call *c) {
    bl_value x = onnx_cast(c, arg(c, "self"), result_like(c, 0)),
             dtype = working_dtype(result_like(c, 0));
    if (bl_rank(arg(c, "self")) == 0)
        return x;
    return emit_reduced(c, onnx_rule_of(c)->name, onnx_cast(c, x, dtype), dtype);
}

bl_value emit_constant(op_call *c) {
    return onnx_evaluate(c, c->args);
}

/* Defining ----------------------------------------------------------------------------------- */

bl_value define_as_batched(op_call *c) {
    return run_batching_definition(c);
}

bl_value define_as_differentiated(op_call *c) {
    const derivative_rule *rule = derivative_rule_of(c->op);
    return rule && rule->formula ? rule->formula(c) : fail("it has no definition");
}

bl_value define_as_other(op_call *c) {
    return forward_to(c, onnx_rule_of(c)->name);
}

bl_value counting_to(int64_t count, bl_value like) {
    return bl_arange_default(count, BL_INT64, BL_DEFAULT, bl_device_of(like));
}

typedef struct movement {
    op_call *call;
    bl_value source;
    bl_value (*move)(op_call *c, bl_value x);
} movement;

/* The positions as a tuple of tensors that add up to them. A dim whose step is the same everywhere
 * gets a vector of its own, so that the model seldom stores a table as large as the result. */
static bl_value position_terms(void *context) {
    const movement *m = context;
    bl_value numbered = bl_view(counting_to(bl_numel(m->source), m->source), bl_shape(m->source));
    bl_value rest = m->move(m->call, numbered), terms = BL_EMPTY;
    TRY(rest);
    for (int64_t d = 0, rank = bl_rank(rest); d < rank; d++) {
        if (bl_size(rest, d) == 1)
            continue;
        bl_value first = bl_narrow(rest, d, 0, 1), steps = bl_sub(rest, first), line = steps;
        for (int64_t other = 0; other < rank; other++)
            line = other == d ? line : bl_narrow(line, other, 0, 1);
        if (bl_as_int(bl_equal(steps, bl_expand_as(line, steps)))) {
            terms = tuple_append(terms, bl_clone(line));
            rest = first;
        }
    }
    return tuple_append(terms, bl_clone(rest));
}

bl_value positions_after(op_call *c, bl_value source, bl_value (*move)(op_call *c, bl_value x)) {
    bl_value terms = run_unseen(position_terms, &(movement){c, source, move});
    bl_value sum = bl_at(terms, 0);
    for (size_t i = 1; i < item_count(terms); i++)
        sum = bl_add(sum, items_of(terms)[i]);
    return bl_reshape(sum, BL_TUPLE(-1));
}

static bl_value with_first_argument(op_call *c, bl_value x) {
    op_call copy = *c;
    copy.args[0] = x;
    return forward(&copy);
}

bl_value define_as_moved(op_call *c) {
    bl_value positions = positions_after(c, c->args[0], with_first_argument);
    return bl_index_select(bl_reshape(c->args[0], BL_TUPLE(-1)), 0, positions);
}
