/* Reverse mode: grad and vjp.
 *
 * The function runs at a derivative level, where autograd records a graph on the wrappers. The
 * graph is run backward after that level has closed, with its wrappers standing for what they hold.
 * So the backward ops go straight to whichever levels are open by then.
 */
#include "autodiff/arguments.h"
#include "autodiff/derivative.h"
#include "autodiff/tape.h"
#include "dispatch/restart.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* What is left of a forward pass. The trees are as the level below sees them. */
typedef struct forward_pass {
    bl_value inputs, result, aux, tape;
} forward_pass;

static bl_value track(bl_value leaf, void *owner) {
    bl_value wrapper = wrap(owner, leaf, false);
    TRY(wrapper);
    return shim_set_requires_grad(tensor_of(wrapper)) ? wrapper : fail_from_shim();
}

static bl_value run_forward_at(level *owner, const derivative_spec *spec, bl_value args,
                               bl_value inputs) {
    bl_value tracked = tree_map(inputs, track, owner);
    bl_value pair = call_with_selected(spec, args, tracked);
    TRY(pair);
    bl_value graph = tape_new(owner, tracked, items_of(pair)[0]);
    TRY(pair = unwrap(owner, pair));
    return PACK(forward_pass, inputs, items_of(pair)[0], items_of(pair)[1], graph);
}

typedef struct request {
    const derivative_spec *spec;
    bl_value args;
} request;

static bl_value run_forward(void *context, journal *record) {
    const request *call = context;
    bl_value inputs = select_arguments(call->spec, call->args);
    TRY(inputs);
    derivative_level *self;
    TRY(derivative_open(false, &self));
    self->base.journal = record;
    bl_scope scope = bl_enter();
    bl_value pass = bl_leave(scope, run_forward_at(&self->base, call->spec, call->args, inputs));
    TRY(derivative_close(self));
    return pass;
}

static bool overlaps_itself(bl_value tensor) {
    shim_meta meta = meta_of(tensor);
    for (int i = 0; meta.dense && i < meta.rank; i++)
        if (meta.sizes[i] > 1 && meta.strides[i] == 0)
            return true;
    return meta.zero;
}

/* Formulas hand on their cotangent, or expand it, but a caller may write to each gradient. */
static bl_value own_gradients(bl_value inputs, bl_value cotangents, bl_value *gradients) {
    size_t count = item_count(inputs), seen_count = 0;
    const void **seen = (const void **)scratch(count + item_count(cotangents), sizeof *seen);
    if (!seen)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(cotangents); i++)
        seen[seen_count++] = memory_identity(items_of(cotangents)[i]);
    for (size_t i = 0; i < count; i++) {
        const void *memory = memory_identity(gradients[i]);
        bool borrowed = overlaps_itself(gradients[i]);
        for (size_t j = 0; memory && j < seen_count; j++)
            borrowed |= seen[j] == memory;
        if (is_none(gradients[i]) || meta_of(gradients[i]).zero)
            gradients[i] = bl_zeros_like(items_of(inputs)[i]);
        else if (borrowed)
            gradients[i] = bl_clone(gradients[i]);
        else
            seen[seen_count++] = memory;
    }
    return bl_tuple(count, gradients);
}

/* `cotangents` is a flat tuple. Unless `keep`, the graph frees its tensors as it goes. */
static bl_value pull_back(bl_value pass, bl_value cotangents, bool keep) {
    TRY(cotangents);
    forward_pass done = UNPACK(forward_pass, pass);
    bl_value inputs = bl_tree_leaves(done.inputs), found = tape_pull(done.tape, cotangents, keep);
    TRY(inputs);
    TRY(found);
    bl_value *gradients = scratch(item_count(found), sizeof *gradients);
    if (!gradients)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(found); i++)
        gradients[i] = items_of(found)[i];
    return tree_unflatten(done.inputs, own_gradients(inputs, cotangents, gradients));
}

/* Gives (gradient, value, aux). */
static bl_value differentiate(const derivative_spec *spec, bl_value args) {
    bl_value pass = run_restarting(run_forward, &(request){spec, args}, args);
    TRY(pass);
    bl_value value = UNPACK(forward_pass, pass).result;
    if (!is_tensor(value) || bl_rank(value) != 0 || !is_floating(value))
        return fail("%s: the function must return a scalar, a real 0-dim tensor, not %s. Reduce it "
                    "with sum or mean, return the rest as aux, or use jacrev",
                    spec->name, describe(value));
    bl_value one = bl_ones(BL_EMPTY, bl_dtype_of(value), BL_NONE, bl_device_of(value));
    return BL_TUPLE(pull_back(pass, BL_TUPLE(one), false), value, UNPACK(forward_pass, pass).aux);
}

static bl_value run_grad(bl_value state, bl_value args) {
    derivative_spec spec = read_spec(state);
    bl_value all = differentiate(&spec, args);
    return spec.has_aux ? BL_TUPLE(bl_at(all, 0), bl_at(all, 2)) : bl_at(all, 0);
}

static bl_value run_grad_and_value(bl_value state, bl_value args) {
    derivative_spec spec = read_spec(state);
    bl_value all = differentiate(&spec, args), value = bl_at(all, 1);
    return BL_TUPLE(bl_at(all, 0), spec.has_aux ? BL_TUPLE(value, bl_at(all, 2)) : value);
}

static bl_value run_pullback(bl_value pass, bl_value args) {
    if (item_count(args) != 1)
        return fail("vjp: the pullback takes one cotangent, not %zu arguments", item_count(args));
    return pull_back(
        pass,
        matching_leaves(UNPACK(forward_pass, pass).result, items_of(args)[0], "vjp: the cotangent"),
        true);
}

static bl_value run_vjp(bl_value state, bl_value args) {
    derivative_spec spec = read_spec(state);
    bl_value pass = run_restarting(run_forward, &(request){&spec, args}, args);
    bl_value result = tensors_only(&spec, UNPACK(forward_pass, pass).result);
    bl_value pullback = function_with_state(run_pullback, pass);
    return spec.has_aux ? BL_TUPLE(result, pullback, UNPACK(forward_pass, pass).aux)
                        : BL_TUPLE(result, pullback);
}

bl_value bl_grad_with(bl_value f, const bl_grad_options *options) {
    return derivative_function("grad", run_grad, f, options);
}

bl_value bl_grad_and_value_with(bl_value f, const bl_grad_options *options) {
    return derivative_function("grad_and_value", run_grad_and_value, f, options);
}

bl_value bl_vjp_with(bl_value f, const bl_grad_options *options) {
    return derivative_function("vjp", run_vjp, f, options);
}
