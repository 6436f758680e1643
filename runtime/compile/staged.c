#include "compile/staged.h"

#include "compile/cache.h"
#include "compile/plan.h"
#include "value/tree.h"

enum { MOST_VARIANTS = 64 };

bl_value staged_new(bl_value trace) {
    return PACK(staged, trace, compile_quietly(trace_as_function(trace)), cache_new(MOST_VARIANTS));
}

static void add_outlines(signature *key, bl_value tree) {
    signature_add_word(key, shim_get_modes().grad);
    signature_add_tree(key, tree, OUTLINE);
}

bl_value staged_variant(bl_value packed, bl_value tree, bl_value (*make)(void *context),
                        void *context) {
    TRY(tree);
    signature key = {0};
    TRY(signature_read(&key, add_outlines, tree));
    bl_value cache = UNPACK(staged, packed).variants, found = cache_find(cache, &key);
    if (is_none(found)) {
        bl_scope scope = bl_enter();
        TRY(found = bl_leave(scope, make(context)));
        cache_add(cache, &key, found);
    }
    return found;
}

typedef struct lifted_call {
    bl_value packed, args;
    const batch_level *batch; /* NULL for jvp */
} lifted_call;

static bl_value run_in_tuple(bl_value trace, bl_value args) {
    return BL_TUPLE(trace_run(trace, bl_at(args, 0)));
}

static bl_value run_lifted(bl_value args, void *context) {
    const lifted_call *call = context;
    bl_value trace = UNPACK(staged, call->packed).trace;
    return call->batch ? partial_vmap(call->batch, function_with_state(run_in_tuple, trace), args)
                       : partial_jvp(trace_as_function(trace), bl_at(args, 0), bl_at(args, 1));
}

/* The rule of a view, or of a product by one, may give the same memory twice. */
static bl_value run_lifted_apart(bl_value args, void *context) {
    return copy_tensors(run_lifted(args, context), "preserve_format");
}

static bl_value make_lifted(void *context) {
    const lifted_call *call = context;
    return staged_new(trace_lasting(bl_fn(run_lifted_apart, context), call->args));
}

static bl_value call_lifted(void *context) {
    const lifted_call *call = context;
    bl_value how = call->batch ? BL_TUPLE("vmap", call->batch->size, (int)call->batch->fallback)
                               : bl_string("jvp");
    return staged_call(
        staged_variant(call->packed, BL_TUPLE(how, call->args), make_lifted, context), call->args);
}

static bl_value call_plainly(void *context) {
    const lifted_call *call = context;
    return staged_call(call->packed, call->args);
}

static bl_value at_vmap(batch_level *batch, bl_value packed, bl_value args) {
    lifted_call call = {packed, BL_TUPLE(split_at_batch(batch, args)), batch};
    level_switch(batch->base.parent);
    bl_value result = call_lifted(&call);
    level_switch(&batch->base);
    return join_at_batch(batch, bl_at(result, 0));
}

static bl_value at_derivative(derivative_level *at, bl_value packed, bl_value args) {
    bl_value tracked = tracked_at(at, args);
    lifted_call call = {packed, unwrap(&at->base, args)};
    if (count_present(tracked) == 0)
        return wrap_results(&at->base, derivative_below(at, call_plainly, &call));
    if (!at->forward)
        return staged_call_reverse(at, packed, args, tracked);
    call.args = BL_TUPLE(call.args, tangents_at(at, args));
    bl_value pair = derivative_below(at, call_lifted, &call);
    return with_tangents(at, bl_at(pair, 0), bl_at(pair, 1));
}

static bl_value true_if_required(bl_value leaf, void *unused) {
    (void)unused;
    return requires_grad_anywhere(leaf) ? bl_bool(true) : BL_NONE;
}

static bl_value in_host(bl_value packed, bl_value args) {
    bl_value tracked = shim_get_modes().grad ? tree_map(args, true_if_required, NULL) : BL_NONE;
    return count_present(tracked) > 0 ? staged_call_reverse(NULL, packed, args, tracked)
                                      : bl_apply(UNPACK(staged, packed).compiled, args);
}

bl_value staged_call(bl_value packed, bl_value args) {
    TRY(packed);
    TRY(args = admit(args));
    level *at = level_current();
    if (!at)
        return in_host(packed, args);
    if (current_recording() || at->type->serves_host)
        return trace_run(UNPACK(staged, packed).trace, args);
    if (as_derivative(at))
        return at_derivative(as_derivative(at), packed, args);
    if (as_batch(at))
        return at_vmap(as_batch(at), packed, args);
    level_switch(at->parent);
    bl_value result = staged_call(packed, args);
    level_switch(at);
    return wrap_results(at, result);
}
