#include "control/staging.h"

#include "control/loop.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* Unrolled, a scan needs no second forward pass and no memory between its steps. Up to this length
 * that is worth the longer recording. */
enum { LONGEST_UNROLLED = 64 };

bool keeps_loops(void) {
    return current_recording() && current_recording()->loops.are_kept;
}

bool keeps_scan(int64_t length, bl_value steps) {
    return keeps_loops() && length > 0 &&
           (length > LONGEST_UNROLLED || is_tensor(steps) ||
            !current_recording()->loops.unrolls_short);
}

bl_value stage_check(bl_value is_outside, const char *name) {
    current_recording()->loops.were_met = true;
    return loop_outcome(bl__assert_async_msg(bl_logical_not(is_outside),
                                             format_string("%s is out of range", name)));
}

/* Gives the trace of a body, and completes `*state` with what it captures. */
static bl_value trace_once(bl_value body, loop_state *state) {
    current_recording()->loops.were_met = true;
    loop_state step = UNPACK(loop_state, first_step(pack_(state, sizeof *state)));
    return loop_outcome(trace_body(body, BL_TUPLE(step.mask, step.carry, step.xs), &state->shared));
}

/* A body that counts its calls, or takes something else in each, cannot stand for all of them. */
static bl_value trace_twice(bl_value body, loop_state *state) {
    bl_value first = trace_once(body, state), captured = state->shared;
    TRY(first);
    bl_value second = trace_once(body, state);
    TRY(second);
    return graph_of(first)->fingerprint == graph_of(second)->fingerprint &&
                   bl_same(captured, state->shared)
               ? first
               : loop_outcome(fail("a loop's body does something else in each step"));
}

/* Branches ------------------------------------------------------------------------------------- */

static bl_value run_users_branch(bl_value f, bl_value unused) {
    (void)unused;
    return BL_TUPLE(bl_apply(f, BL_EMPTY));
}

/* What is shared is all of the trace's arguments. */
static bl_value run_branch_body(bl_value trace, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    return PACK(loop_result, s.mask, trace_run(trace, s.shared), BL_EMPTY);
}

static bl_value call_if(bl_value mask, bl_value trace, bl_value args, bl_value otherwise) {
    bl_value state = PACK(loop_state, mask, otherwise, BL_EMPTY, args);
    loop branch = {trace_closed(function_with_state(run_branch_body, trace), state), 1};
    return UNPACK(loop_result, loop_call(&branch, state)).carry;
}

static bl_value zeros_like_refs(bl_value refs) {
    return tree_filled(tree_only(refs, BL_NONE), refs);
}

bl_value stage_branch(bl_value mask, bl_value f, bl_value otherwise) {
    loop_state state = {BL_NONE, BL_NONE, BL_NONE, BL_NONE};
    bl_value trace = trace_once(function_with_state(run_users_branch, f), &state);
    TRY(trace);
    return call_if(mask, trace, pack_(&state, sizeof state),
                   is_none(otherwise) ? zeros_like_refs(graph_of(trace)->outputs) : otherwise);
}

/* Loops ---------------------------------------------------------------------------------------- */

static bl_value run_users_while(bl_value step, bl_value args) {
    bl_value next = BL_CALL(step, bl_at(args, 1)), mask = bl_at(next, 1);
    return is_tensor(mask) || bl_failed(mask)
               ? PACK(loop_result, mask, bl_at(next, 0), BL_EMPTY)
               : fail("while_loop: the condition gives a tensor only at first");
}

bl_value stage_while(bl_value step, bl_value carry, bl_value mask, int64_t most) {
    loop_state state = {mask, carry, BL_EMPTY, BL_NONE};
    loop self = {trace_twice(function_with_state(run_users_while, step), &state),
                 most < 0 ? UNBOUNDED : most};
    loop_result r = UNPACK(loop_result, loop_call(&self, pack_(&state, sizeof state)));
    return BL_TUPLE(r.carry, r.mask);
}

static bl_value run_users_scan(bl_value step, bl_value args) {
    bl_value pair = BL_CALL(step, bl_at(args, 1), bl_at(args, 2));
    return PACK(loop_result, BL_NONE, bl_at(pair, 0), bl_at(pair, 1));
}

/* Its x is the user's with a mask. */
static bl_value run_optional_step(bl_value trace, bl_value state) {
    loop_state s = UNPACK(loop_state, state);
    bl_value y = zeros_like_refs(UNPACK(loop_result, graph_of(trace)->outputs).ys);
    return call_if(bl_at(s.xs, 1), trace,
                   PACK(loop_state, BL_NONE, s.carry, bl_at(s.xs, 0), s.shared),
                   PACK(loop_result, BL_NONE, s.carry, y));
}

static bl_value contiguous(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_contiguous(leaf);
}

bl_value stage_scan(bl_value step, bl_value carry, const scan_extent *extent) {
    loop_state state = {BL_NONE, carry, extent->xs, BL_NONE};
    loop self = {trace_twice(function_with_state(run_users_scan, step), &state), extent->length,
                 extent->reverse};
    TRY(self.body);
    if (!bl_same(extent->steps, bl_int(extent->length))) {
        bl_value device = is_tensor(extent->steps) ? bl_device_of(extent->steps) : BL_NONE;
        bl_value positions = bl_arange(extent->length, BL_INT64, BL_NONE, device);
        state.xs = BL_TUPLE(state.xs, bl_lt(positions, extent->steps));
        self.body = trace_closed(function_with_state(run_optional_step, self.body),
                                 first_step(pack_(&state, sizeof state)));
    }
    loop_result r = UNPACK(loop_result, loop_call(&self, pack_(&state, sizeof state)));
    return BL_TUPLE(r.carry, tree_map(r.ys, contiguous, NULL));
}
