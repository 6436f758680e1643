#include "kinds.h"

#include "autodiff/saved.h"
#include "vmap/batching.h"

static const derivative_call *whole(const op_call *c) {
    return (const derivative_call *)c;
}

bool always(const op_call *c) {
    (void)c;
    return true;
}

bool in_forward_mode(const op_call *c) {
    return whole(c)->level->forward;
}

bool when_nested(const op_call *c) {
    for (level *outer = whole(c)->level->base.parent; outer; outer = outer->parent) {
        if (as_derivative(outer)) {
            return true;
        }
    }
    return whole(c)->level->base.type->serves_host; /* the host may differentiate again */
}

bool beyond_plain_reverse(const op_call *c) {
    return in_forward_mode(c) || when_nested(c);
}

bool is_real(const op_call *c) {
    return !is_complex(c->args[0]) && !(c->op->param_count > 1 && is_complex(c->args[1]));
}

bl_value widened(bl_value x) {
    return dtype_size(x) < 4 ? cast(x, BL_FLOAT32) : x;
}

bl_value variation(bl_value x) {
    return bl_sub(x, bl_detach(x));
}

bool is_tracked(const op_call *c, const char *name) {
    int index = op_required_param(c->op, name);
    return index >= 0 && whole(c)->tracked >> index & 1;
}

bl_value constant(const op_call *c, const char *name) {
    return bl_stop_gradient(arg(c, name));
}

static bl_value as_tuple(bl_value results) {
    return is_tuple(results) ? results : BL_TUPLE(results);
}

static bl_value as_results(const op_call *c, bl_value tuple) {
    return c->op->result_count == 1 ? bl_at(tuple, 0) : tuple;
}

bl_value plain_result(const op_call *c, size_t index) {
    return bl_at(whole(c)->plain, index);
}

bl_value tangent(const op_call *c, const char *name) {
    int index = op_required_param(c->op, name);
    return index < 0 ? BL_NONE : bl_at(whole(c)->plain, (size_t)index);
}

/* Definitions -------------------------------------------------------------------------------- */

/* `value` with the shape, dtype and order of dims in memory of `model`. */
static bl_value conform(bl_value value, bl_value model) {
    value = cast(value, model);
    if (!bl_same(bl_shape(value), bl_shape(model))) {
        value = bl_reshape(value, bl_shape(model));
    }
    if (meta_of(model).contiguous) {
        return bl_contiguous(value);
    }
    dims strides = strides_of(model);
    dims order = strides;
    dims place = strides;
    for (int dim = 0; dim < strides.count; dim++) {
        int64_t outer = 0;
        for (int other = 0; other < strides.count; other++) {
            outer += strides.at[other] > strides.at[dim] ||
                     (strides.at[other] == strides.at[dim] && other < dim);
        }
        place.at[dim] = outer;
        order.at[outer] = dim;
    }
    return bl_permute(bl_contiguous(bl_permute(value, dims_value(&order))), dims_value(&place));
}

bl_value without_derivative(op_call *c) {
    bl_value args[OP_MAX_ARGS];
    for (int i = 0; i < c->op->param_count; i++) {
        /* Also the untracked, which an outer level may track. */
        bool is_input = (c->op->tensor_params & ~c->op->written_params) >> i & 1;
        args[i] = is_input ? bl_stop_gradient(c->args[i]) : c->args[i];
        TRY(args[i]);
    }
    return dispatch(c->op, args);
}

bl_value derive_by_definition(op_call *c) {
    derivative_call *d = (derivative_call *)c;
    bl_value items[OP_MAX_ARGS];
    d->plain = as_tuple(without_derivative(c));
    TRY(d->plain);
    bl_value defined = as_tuple(d->rule->formula(c));
    TRY(defined);
    for (size_t i = 0; i < item_count(d->plain); i++) {
        items[i] = items_of(d->plain)[i];
        if (i < item_count(defined) && is_tensor(items[i]) && is_tensor(items_of(defined)[i])) {
            items[i] = conform(items_of(defined)[i], items[i]);
        }
    }
    return as_results(c, with_items(d->plain, items));
}

bl_value batching_definition(op_call *c) {
    return run_batching_definition(c);
}

bl_value through_base(op_call *c) {
    bl_value self = c->args[0];
    if (c->op->form == FORM_VIEW_COPY) {
        return bl_clone(dispatch(c->op->base, c->args), "contiguous_format");
    }
    c->args[0] = bl_clone(self);
    return bl_copy_(self, dispatch(c->op->base, c->args));
}

/* Forward mode ------------------------------------------------------------------------------- */

/* Runs `work` one level down, where it gives (results, tangents). It finds the arguments as that
 * level sees them, and their tangents in `plain`. */
static bl_value with_tangents(op_call *c, bl_value (*work)(void *call)) {
    derivative_call *d = (derivative_call *)c;
    bl_value tangents[OP_MAX_ARGS];
    for (int i = 0; i < c->op->param_count; i++) {
        tangents[i] = d->tracked >> i & 1 ? derivative_tangent(d->level, c->args[i]) : BL_NONE;
        c->args[i] = unwrap(&d->level->base, c->args[i]);
    }
    d->plain = bl_tuple((size_t)c->op->param_count, tangents);
    TRY(d->plain);
    bl_value pair = derivative_below(d->level, work, c);
    TRY(pair);
    return as_results(c, derivative_attach_tangents(d->level, bl_at(pair, 0), bl_at(pair, 1)));
}

static bl_value result_and_tangent(void *call) {
    op_call *c = call;
    bl_value result = forward(c);
    TRY(result);
    return BL_TUPLE(BL_TUPLE(result), BL_TUPLE(whole(c)->rule->formula(c)));
}

bl_value derive_by_tangent(op_call *c) {
    return with_tangents(c, result_and_tangent);
}

/* The op as a function of a tuple of its tracked arguments: (differentiable results, all). */
static bl_value of_tracked(bl_value args, void *call) {
    op_call *c = call;
    bl_value items[OP_MAX_ARGS];
    size_t count = 0;
    for (int i = 0; i < c->op->param_count; i++) {
        items[i] = whole(c)->tracked >> i & 1 ? bl_at(bl_at(args, 0), count++) : c->args[i];
    }
    bl_value results = as_tuple(dispatch(c->op, items));
    count = 0;
    for (size_t i = 0; i < item_count(results); i++) {
        if (is_differentiable(items_of(results)[i])) {
            items[count++] = items_of(results)[i];
        }
    }
    return BL_TUPLE(bl_tuple(count, items), results);
}

/* The pullback u -> J'u is linear, and its own pullback is t -> Jt. */
static bl_value results_and_transposed(void *call) {
    op_call *c = call;
    bl_value primals[OP_MAX_ARGS];
    bl_value tangents[OP_MAX_ARGS];
    size_t count = 0;
    for (int i = 0; i < c->op->param_count; i++) {
        if (whole(c)->tracked >> i & 1) {
            primals[count] = c->args[i];
            tangents[count++] = bl_at(whole(c)->plain, (size_t)i);
        }
    }
    bl_value first =
        BL_CALL(bl_vjp(bl_fn(of_tracked, c), .has_aux = true), bl_tuple(count, primals));
    bl_value zeros = bl_tree_map(bl_op("zeros_like"), BL_TUPLE(bl_at(first, 0)));
    bl_value second = BL_CALL(bl_vjp(bl_at(first, 1)), zeros);
    bl_value pushed = BL_CALL(bl_at(second, 1), bl_tuple(count, tangents));
    TRY(pushed);
    bl_value results = bl_at(first, 2);
    count = 0;
    for (size_t i = 0; i < item_count(results); i++) {
        tangents[i] = is_differentiable(items_of(results)[i]) ? bl_at(pushed, count++) : BL_NONE;
    }
    return BL_TUPLE(results, with_items(results, tangents));
}

bl_value derive_by_transposing(op_call *c) {
    return with_tangents(c, results_and_transposed);
}

/* Reverse mode ------------------------------------------------------------------------------- */

bl_value with_pullback(op_call *c, size_t count, bl_value (*work)(void *call),
                       bl_value (*pullback)(bl_value saved, bl_value args)) {
    derivative_level *self = whole(c)->level;
    if (self->base.type->serves_host) { /* it may differentiate the backward pass, at this level */
        return derivative_by_libtorch(self, c->op, c->args);
    }
    bl_value inputs = bl_tuple(count, c->args);
    for (int i = 0; i < c->op->param_count; i++) {
        c->args[i] = unwrap(&self->base, c->args[i]);
    }
    bl_value pair = derivative_below(self, work, c);
    TRY(pair);
    bl_value saved = bl_at(pair, 1),
             guarded = guard_saved(function_with_state(pullback, saved), saved);
    return as_results(c, derivative_attach_pullback(self, inputs, bl_at(pair, 0), guarded));
}

/* Slopes ------------------------------------------------------------------------------------- */

/* An elementwise op has one or two operands, which come first. */
static size_t operand_count(const op_call *c) {
    return c->op->param_count > 1 && is_tensor(c->args[1]) ? 2 : 1;
}

static bl_value result_and_slopes(void *call) {
    op_call *c = call;
    bl_value result = forward(c);
    TRY(result);
    for (size_t i = 0; i < operand_count(c); i++) {
        c->args[i] = widened(cast(on_device_of(c->args[i], result), result));
    }
    return BL_TUPLE(BL_TUPLE(result), as_tuple(whole(c)->rule->formula(c)));
}

static bl_value result_and_scaled_tangent(void *call) {
    bl_value pair = result_and_slopes(call), sum = BL_NONE;
    TRY(pair);
    for (size_t i = 0; i < operand_count(call); i++) {
        if (whole(call)->tracked >> i & 1) {
            bl_value part = bl_mul(bl_at(whole(call)->plain, i), bl_at(bl_at(pair, 1), i));
            sum = is_none(sum) ? part : bl_add(sum, part);
        }
    }
    return BL_TUPLE(bl_at(pair, 0), BL_TUPLE(sum));
}

/* Autograd sums each gradient to its operand's shape, and gives it the operand's dtype. */
static bl_value scale_cotangent(bl_value slopes, bl_value args) {
    bl_value cotangent = bl_at(bl_at(args, 0), 0), gradients[2];
    for (size_t i = 0; i < item_count(slopes); i++) {
        bool needed = !is_none(cotangent) && bl_as_int(bl_at(bl_at(args, 1), i));
        gradients[i] = needed ? bl_mul(cotangent, bl_at(slopes, i)) : BL_NONE;
    }
    return bl_tuple(item_count(slopes), gradients);
}

bl_value derive_by_slope(op_call *c) {
    if (in_forward_mode(c)) {
        return with_tangents(c, result_and_scaled_tangent);
    }
    return with_pullback(c, operand_count(c), result_and_slopes, scale_cotangent);
}

/* No derivative ------------------------------------------------------------------------------ */

static bl_value refuse(bl_value message, bl_value args) {
    (void)args;
    return bl_error(bl_as_string(message));
}

bl_value derive_never(op_call *c) {
    const derivative_call *d = whole(c);
    bl_value message = format_string("%s is not differentiable: %s. Detach its inputs to use it as "
                                     "a constant",
                                     c->op->name, d->rule->refusal);
    if (in_forward_mode(c)) {
        return refuse(message, BL_NONE);
    }
    bl_value results = as_tuple(dispatch_below(&d->level->base, c->op, c->args));
    TRY(results);
    bl_value inputs = bl_tree_leaves(bl_tuple((size_t)c->op->param_count, c->args));
    return as_results(c, derivative_attach_pullback(d->level, inputs, results,
                                                    function_with_state(refuse, message)));
}
