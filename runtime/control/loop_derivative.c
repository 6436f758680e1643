/* A loop's derivatives.
 *
 * In forward mode the tangents join the carry. In reverse mode the loop also gives the carry of
 * each step, and a second loop goes back over them, computing each step again with its vjp.
 */
#include "autodiff/saved.h"
#include "control/loop.h"
#include "value/tree.h"

#include <batchlift/control.h>
#include <batchlift/ops.h>

/* Loops whose carry has derivatives in it ------------------------------------------------------ */

/* A value with its derivatives, in which none stands for zero. */
typedef struct dual {
    bl_value primal, linear;
} dual;

/* A zero in place of none would turn an infinite slope into NaN. So while a step gives derivatives
 * that it was not given, it is a loop of its own. */
typedef struct linear_loop {
    loop shape;
    bl_value step;  /* like a body, with a dual for the carry */
    bl_value given; /* the carry's derivatives before the step at hand */
} linear_loop;

static bl_value run_linear_body(bl_value state, void *context) {
    const linear_loop *self = context;
    loop_state s = UNPACK(loop_state, state);
    dual carry = UNPACK(dual, s.carry);
    loop_result r =
        UNPACK(loop_result, BL_CALL(self->step, s.mask,
                                    PACK(dual, carry.primal, tree_only(carry.linear, self->given)),
                                    s.xs, s.shared));
    dual next = UNPACK(dual, r.carry);
    return PACK(loop_result, r.mask,
                PACK(dual, next.primal, tree_filled(next.linear, carry.linear)), r.ys);
}

typedef struct range {
    int64_t start, length;
} range;

static bl_value narrowed(bl_value leaf, void *context) {
    const range *steps = context;
    return is_none(leaf) ? leaf : bl_narrow(leaf, 0, steps->start, steps->length);
}

static bl_value rows_like(bl_value other, int64_t count) {
    dims sizes = sizes_of(other);
    sizes.at[0] = count;
    return bl_zeros(dims_value(&sizes), bl_dtype_of(other), BL_NONE, bl_device_of(other));
}

static bl_value join_ys(bl_value first, bl_value rest, const tree_path *path, void *context) {
    (void)path;
    const loop *others = context;
    if (is_none(first) && is_none(rest))
        return first;
    first = is_none(first) ? rows_like(rest, 1) : first;
    rest = is_none(rest) ? rows_like(first, others->length) : rest;
    return bl_cat(others->reverse ? BL_TUPLE(rest, first) : BL_TUPLE(first, rest));
}

static bl_value run_linear(linear_loop self, loop_state s) {
    bl_value body = bl_fn(run_linear_body, &self), state = pack_(&s, sizeof s);
    dual carry = UNPACK(dual, s.carry);
    self.given = carry.linear;
    TRY(self.shape.body = trace_closed(body, first_step(state)));
    bl_value gives = UNPACK(loop_result, graph_of(self.shape.body)->outputs).carry;
    gives = UNPACK(dual, gives).linear;
    if (count_present(gives) == count_present(carry.linear))
        return loop_call(&self.shape, state);

    loop first = self.shape, *rest = &self.shape;
    first.length = 1;
    rest->length -= rest->length != UNBOUNDED;
    state = PACK(loop_state, s.mask, PACK(dual, carry.primal, tree_filled(carry.linear, gives)),
                 tree_map(s.xs, narrowed, &(range){first.reverse ? rest->length : 0, 1}), s.shared);
    first.body = trace_closed(body, first_step(state));
    bl_value after_one = loop_call(&first, state);
    if (rest->length == 0 || bl_failed(after_one))
        return after_one;
    loop_result one = UNPACK(loop_result, after_one);
    bl_value xs = tree_map(s.xs, narrowed, &(range){!first.reverse, rest->length});
    loop_result all =
        UNPACK(loop_result, run_linear(self, (loop_state){one.mask, one.carry, xs, s.shared}));
    TRY(all.ys);
    return PACK(loop_result, all.mask, all.carry,
                tree_map_prefix(one.ys, all.ys, "ys", join_ys, rest));
}

/* Forward mode --------------------------------------------------------------------------------- */

static bl_value run_jvp_step(bl_value body, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    dual carry = UNPACK(dual, s.carry), x = UNPACK(dual, s.xs), shared = UNPACK(dual, s.shared);
    dual both =
        UNPACK(dual, partial_jvp(trace_as_function(body),
                                 PACK(loop_state, s.mask, carry.primal, x.primal, shared.primal),
                                 PACK(loop_state, BL_NONE, carry.linear, x.linear, shared.linear)));
    loop_result r = UNPACK(loop_result, both.primal), t = UNPACK(loop_result, both.linear);
    return PACK(loop_result, r.mask, PACK(dual, r.carry, t.carry), PACK(dual, r.ys, t.ys));
}

typedef struct call_below {
    const loop *loop;
    loop_state state;
} call_below;

static bl_value run_with_tangents(void *context) {
    const call_below *call = context;
    loop shape = {.length = call->loop->length, .reverse = call->loop->reverse};
    return run_linear((linear_loop){shape, function_with_state(run_jvp_step, call->loop->body)},
                      call->state);
}

static bl_value dual_at(derivative_level *forward, bl_value tree) {
    return PACK(dual, unwrap(&forward->base, tree), tangents_at(forward, tree));
}

bl_value loop_at_jvp(derivative_level *forward, const loop *self, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    call_below call = {self,
                       {unwrap(&forward->base, s.mask), dual_at(forward, s.carry),
                        dual_at(forward, s.xs), dual_at(forward, s.shared)}};
    loop_result r = UNPACK(loop_result, derivative_below(forward, run_with_tangents, &call));
    dual carry = UNPACK(dual, r.carry), ys = UNPACK(dual, r.ys);
    return with_tangents(forward, PACK(loop_result, r.mask, carry.primal, ys.primal),
                         PACK(loop_result, BL_NONE, carry.linear, ys.linear));
}

/* Reverse mode --------------------------------------------------------------------------------- */

/* A scan has the carries of its steps among its xs, and a branch has its own among what is shared.
 */
typedef struct backward_xs {
    bl_value carries, xs, cotangents;
} backward_xs;

typedef struct backward_shared {
    bl_value carry, shared;
} backward_shared;

typedef struct backward_carry {
    bl_value cotangents, sums; /* of the carry, and of what is shared */
} backward_carry;

static bl_value add_up(bl_value sum, bl_value term, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(sum) ? term : is_none(term) ? sum : bl_add(sum, term);
}

typedef struct backward_step {
    bl_value body, wanted;
} backward_step;

static bl_value run_backward_step(bl_value step, bl_value state) {
    backward_step own = UNPACK(backward_step, step);
    loop_state s = UNPACK(loop_state, state);
    backward_carry carry = UNPACK(backward_carry, UNPACK(dual, s.carry).linear);
    backward_xs x = UNPACK(backward_xs, s.xs);
    backward_shared shared = UNPACK(backward_shared, s.shared);
    bl_value args =
        PACK(loop_state, s.mask, is_none(s.mask) ? x.carries : shared.carry, x.xs, shared.shared);
    loop_state found = UNPACK(
        loop_state, partial_pull(partial_vjp(trace_as_function(own.body), args, own.wanted),
                                 PACK(loop_result, BL_NONE, carry.cotangents, x.cotangents)));
    TRY(found.shared);
    bl_value sums = tree_map_prefix(carry.sums, found.shared, "gradients", add_up, NULL);
    return PACK(loop_result, s.mask, PACK(dual, BL_NONE, PACK(backward_carry, found.carry, sums)),
                found.xs);
}

typedef struct saved_loop {
    bl_value loop, state; /* whose carry is, for a scan, that of each step */
} saved_loop;

static bl_value run_backward(bl_value state, bl_value call) {
    saved_loop saved = UNPACK(saved_loop, state);
    loop forward = loop_unpack(saved.loop);
    const graph *body = graph_of(forward.body);
    loop_state s = UNPACK(loop_state, saved.state);
    loop_result seeds = UNPACK(loop_result, tree_unflatten(body->outputs, bl_at(call, 0)));
    loop_state needed = UNPACK(loop_state, tree_unflatten(body->inputs, bl_at(call, 1)));
    bl_value wanted = PACK(loop_state, BL_NONE, forward.length == 1 ? needed.carry : bl_bool(true),
                           needed.xs, needed.shared);
    linear_loop back = {
        {.length = forward.length, .reverse = !forward.reverse},
        function_with_state(run_backward_step, PACK(backward_step, forward.body, wanted))};
    bool is_scan = is_none(s.mask);
    bl_value start = PACK(backward_carry, seeds.carry, tree_only(s.shared, BL_NONE));
    loop_result r = UNPACK(
        loop_result,
        run_linear(back,
                   (loop_state){s.mask, PACK(dual, BL_NONE, start),
                                PACK(backward_xs, is_scan ? s.carry : BL_NONE, s.xs, seeds.ys),
                                PACK(backward_shared, is_scan ? BL_NONE : s.carry, s.shared)}));
    backward_carry end = UNPACK(backward_carry, UNPACK(dual, r.carry).linear);
    return loop_outcome(bl_tree_leaves(PACK(loop_state, BL_NONE, end.cotangents, r.ys, end.sums)));
}

static bl_value run_saving_body(bl_value body, bl_value state) {
    loop_result r = UNPACK(loop_result, trace_run(body, state));
    return PACK(loop_result, r.mask, r.carry, BL_TUPLE(r.ys, UNPACK(loop_state, state).carry));
}

/* Gives the result, and leaves in the call's state what the backward pass needs. */
static bl_value run_saving(void *context) {
    call_below *call = context;
    bl_value state = pack_(&call->state, sizeof call->state);
    if (!is_none(call->state.mask))
        return loop_call(call->loop, state);
    loop saving = *call->loop;
    saving.body =
        trace_closed(function_with_state(run_saving_body, saving.body), first_step(state));
    loop_result r = UNPACK(loop_result, loop_call(&saving, state));
    call->state.carry = bl_at(r.ys, 1);
    return PACK(loop_result, r.mask, r.carry, bl_at(r.ys, 0));
}

static bl_value run_step_if_unfinished(bl_value branch, bl_value state) {
    loop once = loop_unpack(branch);
    loop_state s = UNPACK(loop_state, state);
    loop_result r = UNPACK(loop_result, loop_call(&once, PACK(loop_state, bl_at(s.carry, 0),
                                                              bl_at(s.carry, 1), s.xs, s.shared)));
    return PACK(loop_result, BL_NONE, BL_TUPLE(r.mask, r.carry), r.ys);
}

static bl_value run_nothing(bl_value unused, bl_value state) {
    (void)unused;
    return PACK(loop_result, UNPACK(loop_state, state).mask, BL_EMPTY, BL_EMPTY);
}

/* The saved carries need a length, so a while_loop becomes a scan of branches. If that turns out
 * too short, the recording is made again with a longer one. */
static bl_value as_scan(const loop *self, loop_state s) {
    int64_t room = current_recording() ? current_recording()->loops.saved_steps : 0;
    bool fits = self->length != UNBOUNDED && self->length <= (room ? room : BL_MAX_SCAN_LENGTH);
    if (!fits && !room)
        return fail("reverse mode through a while_loop needs max_iterations, of at most %d",
                    BL_MAX_SCAN_LENGTH);
    bl_value state = PACK(loop_state, BL_NONE, BL_TUPLE(s.mask, s.carry), s.xs, s.shared);
    bl_value step = function_with_state(run_step_if_unfinished, loop_pack(&(loop){self->body, 1}));
    loop_result r =
        UNPACK(loop_result,
               loop_call(&(loop){trace_closed(step, state), fits ? self->length : room}, state));
    if (!fits) {
        state = PACK(loop_state, bl_at(r.carry, 0), BL_EMPTY, BL_EMPTY, BL_EMPTY);
        loop check = {trace_closed(function_with_state(run_nothing, BL_NONE), state),
                      .must_finish = true};
        TRY(loop_call(&check, state));
    }
    return PACK(loop_result, bl_at(r.carry, 0), bl_at(r.carry, 1), r.ys);
}

bl_value loop_at_grad(derivative_level *reverse, const loop *self, bl_value state) {
    if (!is_none(UNPACK(loop_state, state).mask) && self->length != 1)
        return as_scan(self, UNPACK(loop_state, state));
    call_below call = {self, UNPACK(loop_state, unwrap(&reverse->base, state))};
    bl_value result = derivative_below(reverse, run_saving, &call);
    bl_value kept = pack_(&call.state, sizeof call.state);
    bl_value pullback = function_with_state(run_backward, PACK(saved_loop, loop_pack(self), kept));
    return tree_unflatten(result, derivative_attach_pullback(reverse, bl_tree_leaves(state),
                                                             bl_tree_leaves(result),
                                                             guard_all_saved(pullback, kept)));
}
