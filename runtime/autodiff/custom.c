/* Functions with rules of their own.
 *
 * Such a function goes down through the levels as one op would. A derivative level calls it one
 * level down and attaches the rule to its results. A vmap turns it into another such function, of
 * the whole batch, so that the levels below still find the rules.
 */
#include "autodiff/derivative.h"
#include "autodiff/saved.h"
#include "autodiff/substitute.h"
#include "dispatch/options.h"
#include "value/tree.h"
#include "vmap/axis.h"
#include "vmap/batch_level.h"

#include <batchlift/custom.h>
#include <batchlift/ops.h>

/* The function's state. A rule that was not given is none. */
typedef struct custom_rules {
    bl_value f, vjp, jvp, vmap;
} custom_rules;

typedef enum mode { VJP, JVP } mode;

static bl_value run_custom(bl_value state, bl_value args);

static bool has_derivative_rule(custom_rules rules) {
    return !is_none(rules.vjp) || !is_none(rules.jvp);
}

static bl_value custom_function(bl_value f, bl_value vjp, bl_value jvp, bl_value vmap) {
    return function_with_state(run_custom, PACK(custom_rules, f, vjp, jvp, vmap));
}

/* Trees and their differentiable leaves ------------------------------------------------------- */

static bl_value zero_if_differentiable(bl_value leaf, void *unused) {
    (void)unused;
    return is_differentiable(leaf)
               ? bl_zeros(bl_shape(leaf), bl_dtype_of(leaf), BL_NONE, bl_device_of(leaf))
               : BL_NONE;
}

/* Checks one leaf of what a rule gave, in which none stands for zero. */
static bl_value checked_derivative(bl_value like, bl_value given, const tree_path *path,
                                   void *name) {
    if (!is_differentiable(like) || is_none(given))
        return zero_if_differentiable(like, NULL);
    if (!is_tensor(given) || !bl_same(bl_shape(given), bl_shape(like)))
        return fail("%s%s is %s, but it belongs to %s", (const char *)name, path_text(path),
                    describe(given), describe(like));
    return cast(given, like);
}

/* `given`, with zeros in place of none wherever `like` has a differentiable tensor. */
static bl_value derivative_like(bl_value like, bl_value given, const char *name) {
    return tree_map_prefix(like, given, name, checked_derivative, (void *)name);
}

/* The leaves of `tree` that stand where `like` has differentiable tensors. */
static bl_value active_leaves(bl_value like, bl_value tree) {
    bl_value models = bl_tree_leaves(like), leaves = tree_leaves_like(like, tree, "a derivative");
    TRY(leaves);
    bl_value *active = scratch(item_count(leaves), sizeof *active);
    size_t count = 0;
    for (size_t i = 0; active && i < item_count(models); i++)
        if (is_differentiable(items_of(models)[i]))
            active[count++] = items_of(leaves)[i];
    return active ? bl_tuple(count, active) : OUT_OF_MEMORY;
}

typedef struct refill {
    bl_value active;
    size_t next;
    bool keep_others;
} refill;

static bl_value refill_leaf(bl_value leaf, void *context) {
    refill *source = context;
    if (is_differentiable(leaf))
        return bl_at(source->active, source->next++);
    return source->keep_others ? leaf : BL_NONE;
}

/* The inverse: `like` with its differentiable tensors replaced, and the rest kept or made none. */
static bl_value with_active(bl_value like, bl_value active, bool keep_others) {
    return tree_map(like, refill_leaf, &(refill){active, 0, keep_others});
}

/* The derivative rules, given or not ---------------------------------------------------------- */

/* A map from the differentiable leaves of `from` to those of `to`, for vjp and jvp to work on. */
typedef struct active_map {
    bl_value f;            /* the function, or one of its rules */
    bl_value args, result; /* what a rule is given; the result is none for the function itself */
    bl_value from, to;
} active_map;

static bl_value run_on_active(bl_value state, bl_value call) {
    active_map map = UNPACK(active_map, state);
    bool is_rule = !is_none(map.result);
    bl_value input = with_active(map.from, bl_at(call, 0), !is_rule);
    bl_value output =
        is_rule ? BL_CALL(map.f, map.args, map.result, input) : bl_apply(map.f, input);
    return active_leaves(map.to, derivative_like(map.to, output, "a custom rule's result"));
}

static bl_value pull_through(bl_value map, bl_value at, bl_value cotangent) {
    return BL_CALL(bl_at(BL_CALL(bl_vjp(map), at), 1), cotangent);
}

/* Applies the vjp or the jvp rule to `vector`, a tree like the result or like the arguments. */
static bl_value apply_rule(bl_value state, mode which, bl_value args, bl_value result,
                           bl_value vector) {
    custom_rules rules = UNPACK(custom_rules, state);
    bl_value from = which == VJP ? result : args, to = which == VJP ? args : result;
    bl_value own = which == VJP ? rules.vjp : rules.jvp,
             other = which == VJP ? rules.jvp : rules.vjp;
    TRY(vector = derivative_like(from, vector, "a derivative"));
    if (!is_none(own))
        return derivative_like(to, BL_CALL(own, args, result, vector),
                               which == VJP ? "the vjp rule's result" : "the jvp rule's result");
    bl_value active = active_leaves(from, vector);
    if (!is_none(other)) { /* a rule is linear, so its vjp at any point is its transpose */
        bl_value linear =
            function_with_state(run_on_active, PACK(active_map, other, args, result, to, from));
        bl_value origin = active_leaves(to, tree_map(to, zero_if_differentiable, NULL));
        return with_active(to, pull_through(linear, origin, active), false);
    }
    bl_value f =
        function_with_state(run_on_active, PACK(active_map, rules.f, args, BL_NONE, args, result));
    bl_value at = active_leaves(args, args);
    return with_active(to,
                       which == VJP ? pull_through(f, at, active)
                                    : bl_at(BL_CALL(bl_jvp(f), BL_TUPLE(at), active), 1),
                       false);
}

typedef struct saved_call {
    bl_value rules, args, result;
} saved_call;

static bl_value run_pullback(bl_value state, bl_value call) {
    saved_call saved = UNPACK(saved_call, state);
    return bl_tree_leaves(apply_rule(saved.rules, VJP, saved.args, saved.result,
                                     tree_unflatten(saved.result, bl_at(call, 0))));
}

/* Where the host differentiates the pullback itself, that needs a result with a history. */
static bl_value run_host_pullback(bl_value state, bl_value call) {
    saved_call saved = UNPACK(saved_call, state);
    if (shim_get_modes().grad)
        TRY(state = PACK(saved_call, saved.rules, saved.args, run_custom(saved.rules, saved.args)));
    return run_pullback(state, call);
}

/* At a derivative level, and in the host ------------------------------------------------------ */

static bl_value check_result(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) || is_none(leaf)
               ? leaf
               : fail("a function with custom rules must return tensors, not %s", describe(leaf));
}

typedef struct call_below {
    bl_value state, args, result, tangent;
} call_below;

/* A result that is a view of an argument would keep a derivative that is not the rule's. */
static bl_value unshare(bl_value leaf, void *context) {
    bl_value args = bl_tree_leaves(*(bl_value *)context);
    for (size_t i = 0; i < item_count(args); i++)
        if (share_memory(leaf, items_of(args)[i]))
            return bl_clone(leaf);
    return check_result(leaf, NULL);
}

static bl_value run_below(void *context) {
    call_below *call = context;
    call->result = tree_map(admit(run_custom(call->state, call->args)), unshare, &call->args);
    if (is_none(call->tangent) || bl_failed(call->result))
        return call->result;
    return call->tangent =
               admit(apply_rule(call->state, JVP, call->args, call->result, call->tangent));
}

static bl_value tangent_of(bl_value leaf, void *owner) {
    return derivative_tangent(owner, leaf);
}

/* The graph may hold a copy: a later write would give the tensor itself a history that leads there.
 */
static bl_value copy_if_tracked(bl_value leaf, void *owner) {
    return derivative_tracks(owner, leaf) ? bl_clone(leaf) : leaf;
}

static bl_value through_derivative(derivative_level *self, bl_value state, bl_value args) {
    bl_value leaves = bl_tree_leaves(args);
    bool tracked = false;
    for (size_t i = 0; i < item_count(leaves); i++)
        tracked |= derivative_tracks(self, items_of(leaves)[i]);
    call_below call = {state, unwrap(&self->base, args), BL_NONE,
                       self->forward && tracked ? tree_map(args, tangent_of, self) : BL_NONE};
    TRY(call.args);
    TRY(derivative_below(self, run_below, &call));
    bl_value outputs = bl_tree_leaves(call.result);
    bool for_host = self->base.type->serves_host;
    bl_value saved_state =
        PACK(saved_call, state, for_host ? tree_map(args, copy_if_tracked, self) : call.args,
             call.result);
    bl_value pullback = guard_saved(
        function_with_state(for_host ? run_host_pullback : run_pullback, saved_state), saved_state);
    return tree_unflatten(
        call.result,
        is_none(call.tangent)
            ? derivative_attach_pullback(self, self->forward ? BL_EMPTY : leaves, outputs, pullback)
            : derivative_attach_tangents(self, outputs, bl_tree_leaves(call.tangent)));
}

static bl_value in_host(bl_value state, bl_value args) {
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = false;
    shim_set_modes(&modes);
    bl_value result = tree_map(bl_apply(UNPACK(custom_rules, state).f, args), unshare, &args);
    shim_set_modes(&saved);
    /* The graph holds the pullback, so that must hold results that do not hold the graph. */
    bl_value saved_state = PACK(saved_call, state, args, result);
    bl_value pullback =
        guard_saved(function_with_state(run_host_pullback, saved_state), saved_state);
    return tree_unflatten(
        result, derivative_attach_pullback(NULL, bl_tree_leaves(args),
                                           bl_tree_leaves(bl_stop_gradient(result)), pullback));
}

/* At a vmap ------------------------------------------------------------------------------------ */

/* The state that the functions of the whole batch share. */
typedef struct batched_rules {
    bl_value rules, in_dims, randomness, axis, fallback;
} batched_rules;

static bl_value over_batch(batched_rules batch, bl_value f, bl_value in_dims, bl_value args) {
    bl_randomness randomness = (bl_randomness)bl_as_int(batch.randomness);
    return bl_apply(
        vmap_along(batch.axis, f, in_dims, randomness, (bl_fallback)bl_as_int(batch.fallback)),
        args);
}

static bl_value run_batch_function(bl_value state, bl_value args) {
    batched_rules batch = UNPACK(batched_rules, state);
    custom_rules rules = UNPACK(custom_rules, batch.rules);
    return is_none(rules.vmap) ? over_batch(batch, rules.f, batch.in_dims, args)
                               : BL_CALL(rules.vmap, args, batch.in_dims, batch.randomness);
}

static bl_value run_one_vjp(bl_value state, bl_value call) {
    return apply_rule(state, VJP, bl_at(call, 0), bl_at(call, 1), bl_at(call, 2));
}

static bl_value run_one_jvp(bl_value state, bl_value call) {
    return apply_rule(state, JVP, bl_at(call, 0), bl_at(call, 1), bl_at(call, 2));
}

static bl_value sum_if_shared(bl_value gradients, bl_value dim, const tree_path *path,
                              void *unused) {
    (void)path, (void)unused;
    return is_none(dim) && !is_none(gradients) ? bl_sum(gradients, 0) : gradients;
}

static bl_value run_batch_vjp(bl_value state, bl_value call) {
    batched_rules batch = UNPACK(batched_rules, state);
    bl_value in_dims = batch.in_dims, one = function_with_state(run_one_vjp, batch.rules);
    return tree_map_prefix(over_batch(batch, one, BL_TUPLE(in_dims, 0, 0), call), in_dims,
                           "in_dims", sum_if_shared, NULL);
}

static bl_value run_batch_jvp(bl_value state, bl_value call) {
    batched_rules batch = UNPACK(batched_rules, state);
    bl_value in_dims = batch.in_dims, one = function_with_state(run_one_jvp, batch.rules);
    return over_batch(batch, one, BL_TUPLE(in_dims, 0, in_dims), call);
}

static bl_value wrap_batch_result(bl_value leaf, void *context) {
    batch_level *self = context;
    if (is_none(leaf))
        return leaf;
    if (!is_tensor(leaf) || bl_rank(leaf) == 0 || bl_size(leaf, 0) != self->size)
        return fail("the batching rule gave %s, which does not have the batch of %lld as dim 0",
                    describe(leaf), (long long)self->size);
    return wrap(&self->base, leaf, true);
}

static bl_value wrap_shared_result(bl_value leaf, void *self) {
    return is_tensor(leaf) ? wrap_local(self, leaf) : leaf;
}

static bool any_mapped(bl_value in_dims) {
    bl_value leaves = bl_tree_leaves(in_dims);
    for (size_t i = 0; i < item_count(leaves); i++)
        if (!is_none(items_of(leaves)[i]))
            return true;
    return false;
}

static bl_value map_copy(bl_value leaf, void *self) {
    if (!is_tensor(leaf))
        return leaf;
    bl_value copy = bl_clone(leaf);
    return batch_separate(self, copy, "an argument");
}

static bl_value through_vmap(batch_level *self, bl_value state, bl_value args) {
    /* By drawing, or by a collective, the function may differ between examples although its
     * arguments do not. */
    if ((self->randomness == BL_RANDOMNESS_DIFFERENT || !is_none(self->axis)) &&
        !any_mapped(batch_in_dims(self, args)))
        args = tree_map(args, map_copy, self);
    bl_value in_dims = batch_in_dims(self, args), inner = unwrap(&self->base, args);
    bl_value batch = PACK(batched_rules, state, in_dims, bl_int(self->randomness), self->axis,
                          bl_int(self->fallback));
    TRY(batch);
    bool mapped = any_mapped(in_dims);
    bool derivatives = has_derivative_rule(UNPACK(custom_rules, state));
    bl_value f = mapped ? function_with_state(run_batch_function, batch)
                        : function_with_state(run_custom, state);
    if (mapped && derivatives)
        f = custom_function(f, function_with_state(run_batch_vjp, batch),
                            function_with_state(run_batch_jvp, batch), BL_NONE);
    level_switch(self->base.parent);
    bl_value result = tree_map(admit(bl_apply(f, inner)), unshare, &inner);
    level_switch(&self->base);
    return tree_map(result, mapped ? wrap_batch_result : wrap_shared_result, self);
}

/* Choosing the way ----------------------------------------------------------------------------- */

/* Whether any level from `at` down, or the host, has a use for the rules on these arguments. */
static bool rules_matter(custom_rules rules, const level *at, bl_value args) {
    bool derivatives = has_derivative_rule(rules);
    bl_value leaves = bl_tree_leaves(args);
    for (size_t i = 0; i < item_count(leaves); i++) {
        bl_value layer = items_of(leaves)[i];
        for (const cell *wrapped; at && (wrapped = cell_of(layer)); layer = wrapped->inner)
            if (wrapped->batched ? !is_none(rules.vmap)
                                 : derivatives && as_derivative(wrapped->owner))
                return true;
        if (derivatives && requires_grad_anywhere(layer) && shim_get_modes().grad)
            return true;
    }
    return false;
}

static bl_value adopt_result(bl_value leaf, void *single) {
    return single_adopt(single, leaf);
}

static bl_value keeping_effect(level *at, bl_value f) {
    return at->type->keep_effect && !is_none(f) ? at->type->keep_effect(at, f)
                                                : keep_substituting(at, f);
}

static bl_value run_custom(bl_value state, bl_value args) {
    custom_rules rules = UNPACK(custom_rules, state);
    level *current = level_current();
    TRY(args = admit(args));
    if (current && current->type->see_function)
        current->type->see_function(current, function_with_state(run_custom, state), args);
    if (!rules_matter(rules, current, args))
        return bl_apply(rules.f, args);
    if (!current)
        return in_host(state, args);
    if (as_derivative(current))
        return through_derivative(as_derivative(current), state, args);
    if (as_batch(current))
        return through_vmap(as_batch(current), state, args);
    bl_value f =
        custom_function(keeping_effect(current, rules.f), keeping_effect(current, rules.vjp),
                        keeping_effect(current, rules.jvp), keeping_effect(current, rules.vmap));
    level_switch(current->parent);
    bl_value result = bl_apply(f, args);
    level_switch(current);
    return as_single(current) ? tree_map(result, adopt_result, current) : result;
}

static bl_value checked_rule(bl_value rule, const char *name) {
    return is_none(rule) || bl_kind_of(rule) == BL_KIND_FUNCTION
               ? rule
               : fail_kind(rule, name, "a function");
}

bl_value bl_custom_with(bl_value f, const bl_custom_options *given) {
    bl_custom_options options;
    TRY(read_options("custom", f, given, &options, sizeof options));
    return custom_function(f, checked_rule(options.vjp, "a custom vjp"),
                           checked_rule(options.jvp, "a custom jvp"),
                           checked_rule(options.vmap, "a custom batching rule"));
}
