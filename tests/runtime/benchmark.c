/* The benchmark's models are whole networks, so they test the rules working together. */
#include "tests/support/support.h"

#include "tasks.h"

TEST_ROUNDS(per_example_gradients_match_the_loop_without_falling_back, WORKLOAD_COUNT) {
    assert_matches_loop(bl_grad(FN(workloads[_i].loss)), WORKLOAD_IN_DIMS, workloads[_i].draw(3));
}

TEST_ROUNDS(every_timed_method_agrees_with_its_loop, WORKLOAD_COUNT) {
    const workload *model = &workloads[_i];
    bl_value args = model->draw(2), expected = BL_NONE;
    for (const method *way = methods; way->task; way++) {
        if (!method_fits(way, model))
            continue;
        bl_value f = method_function(way, model), first = bl_apply(f, args);
        if (strcmp(way->system, "loop") == 0)
            expected = first;
        else /* the second call of a compiled function is a replay */
            assert_close(BL_TUPLE(first, bl_apply(f, args)), BL_TUPLE(expected, expected));
    }
}
