/* The functional forms of the fused steps, which the tracker does not list. */
#include "tests/support/support.h"

#include <batchlift/ops.h>

FUNCTION(adam_step) {
    bl_value zeros = BL_TUPLE(bl_zeros(BL_TUPLE(3), BL_FLOAT64));
    return bl__fused_adam(BL_TUPLE(ARG(0)), BL_TUPLE(ARG(1)), zeros, zeros, BL_EMPTY,
                          BL_TUPLE(f32("1")), ARG(2), 0.9, 0.999, 0.1, 1e-8, false, false);
}

TEST(examples_step_from_shared_parameters_at_their_own_rates) {
    assert_matches_loop(FN(adam_step), BL_TUPLE(BL_NONE, 0, 0),
                        BL_TUPLE(RANDOM(3), RANDOM(2, 3), f32("[0.1, 0.5]")));
}

FUNCTION(next_scale) {
    return bl__amp_update_scale(f32("[8]"), cast(i64("[1]"), BL_INT32), ARG(0), 2.0, 0.5, 2);
}

TEST(an_overflow_lowers_only_its_own_examples_scale) {
    bl_value results = BL_CALL(bl_vmap(FN(next_scale), .in_dims = bl_int(0)), f32("[[0], [1]]"));
    assert_close(bl_at(results, 0), f32("[[16], [4]]"));
}
