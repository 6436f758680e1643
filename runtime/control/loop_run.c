/* Runs a loop on plain tensors, by plans for its body. A scan's plan takes several steps at a time,
 * so that it can fuse them. */
#include "compile/cache.h"
#include "compile/lanes/repeat.h"
#include "compile/plan.h"
#include "control/loop.h"
#include "dispatch/host.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

/* These bound the time that a recording of such a plan takes. */
enum { MOST_STEPS_AT_A_TIME = 32, MOST_NODES_AT_A_TIME = 2048 };

typedef struct runner {
    bl_value loop, steps, compiled;
    bl_value repeaters; /* a cache */
} runner;

static bl_value slice_at(bl_value leaf, void *index) {
    return is_none(leaf) ? leaf : bl_select_int(leaf, 0, *(int64_t *)index);
}

/* Takes the state and a number of steps. */
static bl_value run_steps(bl_value packed, bl_value args) {
    loop self = loop_unpack(packed);
    loop_state s = UNPACK(loop_state, bl_at(args, 0));
    int64_t count = bl_as_int(bl_at(args, 1));
    bl_value ys[MOST_STEPS_AT_A_TIME];
    for (int64_t done = 0; done < count; done++) {
        int64_t index = self.reverse ? count - 1 - done : done;
        bl_value x = tree_map(s.xs, slice_at, &index);
        loop_result r = UNPACK(
            loop_result, trace_run(self.body, PACK(loop_state, s.mask, s.carry, x, s.shared)));
        s.mask = r.mask;
        s.carry = r.carry;
        ys[index] = BL_TUPLE(r.ys);
    }
    return PACK(loop_result, copy_tensors(s.mask, "contiguous_format"),
                copy_tensors(s.carry, "contiguous_format"),
                bl_at(bl_stack_trees(bl_tuple((size_t)count, ys)), 0));
}

typedef struct progress {
    runner runner;
    loop loop;
    loop_state given;
    bl_value ys, repeater;
    int64_t done, at_a_time;
    struct {
        int64_t start, length;
    } part;
    bool has_ended;
} progress;

/* Scans ---------------------------------------------------------------------------------------- */

static bl_value part_of(bl_value leaf, void *context) {
    const progress *run = context;
    return is_none(leaf) ? leaf : bl_narrow(leaf, 0, run->part.start, run->part.length);
}

static bl_value store_part(bl_value all, bl_value part, const tree_path *path, void *run) {
    (void)path;
    return is_none(all) ? all : bl_copy_(part_of(all, run), part);
}

static bl_value room_for(bl_value ref, void *length) {
    if (is_none(ref))
        return ref;
    dims sizes = sizes_of(ref);
    dims_insert(&sizes, 0, *(int64_t *)length);
    return bl_new_empty(ref, dims_value(&sizes));
}

static bl_value advance_scan(void *context, bl_value last) {
    TRY(check_interrupt());
    progress *run = context;
    int64_t left = run->loop.length - run->done;
    run->part.length = left < run->at_a_time ? left : run->at_a_time;
    run->part.start = run->loop.reverse ? left - run->part.length : run->done;
    run->done += run->part.length;
    run->has_ended = run->done == run->loop.length;
    bl_value state = PACK(loop_state, BL_NONE, UNPACK(loop_result, last).carry,
                          tree_map(run->given.xs, part_of, run), run->given.shared);
    loop_result r = UNPACK(loop_result, BL_CALL(run->runner.compiled, state, run->part.length));
    TRY(r.ys);
    TRY(tree_map_prefix(run->ys, r.ys, "ys", store_part, run));
    return PACK(loop_result, BL_NONE, r.carry, run->ys);
}

/* A divisor of the length saves a second plan for the steps that are left over. */
static int64_t steps_at_a_time(const loop *self) {
    int64_t most = MOST_NODES_AT_A_TIME / ((int64_t)graph_of(self->body)->node_count + 1);
    most = most < 1 ? 1 : most < MOST_STEPS_AT_A_TIME ? most : MOST_STEPS_AT_A_TIME;
    for (int64_t count = most; 2 * count > most; count--)
        if (self->length % count == 0)
            return count;
    return most;
}

/* Loops with a mask ---------------------------------------------------------------------------- */

static bl_value advance_while(void *context, bl_value last) {
    TRY(check_interrupt());
    progress *run = context;
    loop_result now = UNPACK(loop_result, last);
    bool repeats = !is_none(run->repeater) && run->done != run->loop.length;
    bl_value goes_on = repeats ? bl_bool(true) : bl_item(bl_any(now.mask));
    TRY(goes_on);
    run->has_ended = !bl_as_int(goes_on) || run->done == run->loop.length;
    if (run->has_ended && bl_as_int(goes_on) && run->loop.must_finish)
        return with_failure_class(fail("a while_loop takes more steps than reverse mode has saved"),
                                  SHIM_GUARD_FAILED);
    if (run->has_ended)
        return last;
    bl_value args =
        BL_TUPLE(PACK(loop_state, now.mask, now.carry, run->given.xs, run->given.shared), 1);
    if (!repeats) {
        run->done++;
        return bl_apply(run->runner.compiled, args);
    }
    int64_t count = run->loop.length == UNBOUNDED ? INT64_MAX : run->loop.length - run->done;
    TRY(goes_on = repeater_run(run->repeater, args, &count));
    run->has_ended = !bl_as_int(goes_on);
    run->done += count;
    return last;
}

static bl_value find_repeater(const progress *run, bl_value start) {
    loop_result first = UNPACK(loop_result, start);
    bl_value args =
        BL_TUPLE(PACK(loop_state, first.mask, first.carry, run->given.xs, run->given.shared), 1);
    TRY(args);
    return run->loop.is_merged && run->loop.length != 1
               ? repeater_for(run->runner.repeaters, run->runner.steps, args)
               : BL_NONE;
}

static bl_value run_loop(bl_value state, bl_value args) {
    progress run = {UNPACK(runner, state), .given = UNPACK(loop_state, args)};
    run.loop = loop_unpack(run.runner.loop);
    bl_value y = UNPACK(loop_result, graph_of(run.loop.body)->outputs).ys;
    TRY(run.ys = tree_map(y, room_for, &run.loop.length));
    bl_value start = PACK(loop_result, copy_tensors(run.given.mask, "contiguous_format"),
                          copy_tensors(run.given.carry, "contiguous_format"), run.ys);
    if (is_none(run.given.mask)) {
        run.at_a_time = steps_at_a_time(&run.loop);
        return iterate(advance_scan, &run, &run.has_ended, start);
    }
    TRY(run.repeater = find_repeater(&run, start));
    return iterate(advance_while, &run, &run.has_ended, start);
}

bl_value loop_runner(const loop *self) {
    enum { LAYOUTS = 4 };
    bl_value packed = loop_pack(self), steps = function_with_state(run_steps, packed);
    return function_with_state(
        run_loop, PACK(runner, packed, steps, compile_quietly(steps), cache_new(LAYOUTS)));
}
