/* Forward mode: jvp. */
#include "autodiff/arguments.h"
#include "autodiff/derivative.h"
#include "dispatch/restart.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

static bl_value tangent_of(bl_value leaf, void *owner) {
    return derivative_tangent(owner, leaf);
}

/* Gives (result, tangent with none for zero, aux), as the level below sees them. */
static bl_value push_forward(derivative_level *self, const derivative_spec *spec, bl_value args,
                             bl_value inputs, bl_value tangents) {
    bl_value duals = derivative_attach_tangents(self, bl_tree_leaves(inputs), tangents);
    bl_value pair = call_with_selected(spec, args, tree_unflatten(inputs, duals));
    bl_value result = tensors_only(spec, bl_at(pair, 0));
    bl_value tangent = tree_map(result, tangent_of, self);
    return unwrap(&self->base, BL_TUPLE(result, tangent, bl_at(pair, 1)));
}

static bl_value fill_in_zero(bl_value result, bl_value tangent, const tree_path *path,
                             void *unused) {
    (void)path, (void)unused;
    return is_none(tangent) || meta_of(tangent).zero ? bl_zeros_like(result)
                                                     : cast(tangent, result);
}

/* A write to an argument also writes to its tangent, which must not be the caller's. */
static bl_value copy_tangent(bl_value tangent, void *unused) {
    (void)unused;
    return bl_clone(tangent);
}

typedef struct request {
    derivative_spec spec;
    bl_value args, tangent;
} request;

static bl_value run_forward(void *context, journal *record) {
    const request *call = context;
    bl_value inputs = select_arguments(&call->spec, call->args);
    bl_value tangents =
        tree_map(matching_leaves(inputs, call->tangent, "jvp: the tangent"), copy_tangent, NULL);
    TRY(tangents);
    derivative_level *self;
    TRY(derivative_open(true, &self));
    self->base.journal = record;
    bl_scope scope = bl_enter();
    bl_value all = bl_leave(scope, push_forward(self, &call->spec, call->args, inputs, tangents));
    TRY(derivative_close(self));
    return all;
}

static bl_value run_jvp(bl_value state, bl_value args) {
    if (item_count(args) != 2 || !is_tuple(items_of(args)[0]))
        return fail("jvp: the arguments must be (the tuple of the function's arguments, the "
                    "tangent), not %s",
                    describe(args));
    request call = {read_spec(state), items_of(args)[0], items_of(args)[1]};
    bl_value all = run_restarting(run_forward, &call, call.args), result = bl_at(all, 0);
    bl_value tangent = tree_map_prefix(result, bl_at(all, 1), "tangent", fill_in_zero, NULL);
    return call.spec.has_aux ? BL_TUPLE(result, tangent, bl_at(all, 2)) : BL_TUPLE(result, tangent);
}

bl_value bl_jvp_with(bl_value f, const bl_grad_options *options) {
    return derivative_function("jvp", run_jvp, f, options);
}
