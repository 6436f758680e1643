/* Every op's samples: recorded on one example, then replayed on another. */
#include "tests/coverage/support.h"

#include "coverage/trackers/samples.h"

enum { PARTS = 4 };

static bl_value seeded_call(bl_value f, const sample *s, int example) {
    bl_scope scope = bl_enter();
    bl_value args = sample_draw(s, example);
    bl_seed(1);
    return bl_leave(scope, BL_TUPLE(bl_apply(f, args), args));
}

/* NULL, or how the replay differs in its results or in what it leaves in the arguments. */
static const char *replay_difference(const sample *s) {
    bl_value f = op_function(s->op), compiled = bl_compile(f);
    bl_value expected = seeded_call(f, s, 1);
    if (bl_failed(expected) || json_object_get(s->spec, "compare") ||
        json_object_get(s->spec, "workspace") || bl_failed(seeded_call(compiled, s, 0)))
        return NULL;
    if (difference(seeded_call(f, s, 1), expected, 1e-3)) /* it cannot be compared, or varies */
        return NULL;
    return difference(seeded_call(compiled, s, 1), expected, 1e-3);
}

TEST_ROUNDS(a_replay_matches_the_op, PARTS) {
    assert_ok(samples_load(tool_path("data/samples")));
    int compared = 0;
    for (size_t i = (size_t)_i; i < catalog_size(); i += PARTS) {
        sample s;
        for (size_t index = 0; sample_at(catalog_at(i), index, &s); index++, compared++) {
            bl_scope scope = bl_enter();
            const char *found = replay_difference(&s);
            ck_assert_msg(!found, "%s, %s: %.900s", s.op->name, s.where, found);
            bl_leave(scope, BL_NONE);
        }
    }
    ck_assert_int_gt(compared, 100);
}
