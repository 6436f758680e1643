/* The derivative tracker. */
#include "tests/coverage/support.h"

#include "coverage/report/diff.h"
#include "coverage/trackers/derivatives/check.h"

extern const tracker derivative_tracker;

static bl_value written(bl_value (*write)(FILE *file, const document *d), const report *r) {
    char *text = NULL;
    size_t size = 0;
    FILE *file = open_memstream(&text, &size);
    assert_ok(write(file, &(document){r, 1, "cpu"}));
    ck_assert_int_eq(fclose(file), 0);
    bl_value copy = bl_string(text);
    free(text);
    return copy;
}

TEST(every_op_is_ticked_or_deliberately_left) {
    report r = {&derivative_tracker, json_array(), json_array()};
    assert_ok(r.tracker->list(r.rows));
    assert_ok(r.tracker->check(r.rows, &(tracker_settings){.jobs.workers = 1}, r.failures));
    ck_assert_msg(json_array_size(r.failures) == 0, "%s",
                  value_text(json_array_get(r.failures, 0)));
    const char *list = bl_as_string(written(write_markdown, &r));
    assert_contains(list, "149 of 157 are ticked");
    assert_contains(list, "- StableHLO\n  - [x] AbsOp `");
    assert_contains(list, "\n  - [x] FloorOp `bl_floor(x)` (zero derivative)\n");
    assert_contains(list, "\n  - [x] TanhOp `bl_tanh(x)`\n");
    assert_contains(list, "\n    - [ ] ~~CreateTokenOp~~: Batchlift has no tokens");
    assert_contains(list, "\n- CHLO\n  - Binary Element-wise Operations\n    - [x] BroadcastAddOp");

    /* Both dialects have a ComplexOp, and a baseline must tell them apart. */
    json_t *baseline = NULL;
    const char *path = temporary_file("old", bl_as_string(written(write_json, &r)));
    assert_ok(baseline_read(r.tracker, path, &baseline));
    ck_assert_uint_eq(json_object_size(baseline), 157);
    json_decref(baseline);
    json_decref(r.rows);
    json_decref(r.failures);
}

FUNCTION(loses_a_derivative) {
    return bl_mul(ARG(0), bl_detach(ARG(1)));
}

FUNCTION(has_no_derivative) {
    return bl_special_airy_ai(ARG(0));
}

FUNCTION(reads_other_examples) {
    return bl_axis_sum(ARG(0), HLO_AXIS);
}

FUNCTION(leaves_the_batch_alone) {
    return ARG(0);
}

TEST(a_wrong_or_missing_derivative_gets_no_tick) {
    hlo_verdicts lost = {0}, missing = {0}, mixed = {0};
    check_hlo_op(&(hlo_op){.operands = "r2 r2", .run = loses_a_derivative}, &lost);
    check_hlo_op(&(hlo_op){.operands = "r2", .run = has_no_derivative}, &missing);
    check_hlo_op(&(hlo_op){.operands = "r2",
                           .run = reads_other_examples,
                           .on_batch = leaves_the_batch_alone},
                 &mixed);
    for (int mode = HLO_FORWARD; mode <= HLO_REVERSE; mode++) {
        ck_assert_int_eq(lost.of[mode].outcome, OUTCOME_WRONG);
        assert_contains(lost.of[mode].cause, "by y");
        ck_assert_int_eq(missing.of[mode].outcome, OUTCOME_ERROR);
    }
    ck_assert_int_eq(lost.of[HLO_VMAP].outcome, OUTCOME_PASSED);
    ck_assert_int_eq(mixed.of[HLO_VMAP].outcome, OUTCOME_WRONG);
}

static bl_value expression_of(const char *dialect, const char *name) {
    return bl_fn(hlo_op_named(dialect, name)->run, NULL);
}

#define STABLE(name, ...) BL_CALL(expression_of("StableHLO", name), __VA_ARGS__)

TEST(batch_norm_grad_is_the_pullback_of_training) {
    bl_value x = RANDOM(4, 2), scale = RANDOM(2), offset = RANDOM(2), cotangent = RANDOM(4, 2);
    bl_value training =
        bl_vjp(expression_of("StableHLO", "BatchNormTrainingOp"), .argnums = BL_TUPLE(0, 1, 2));
    bl_value recorded = BL_CALL(training, x, scale, offset), results = bl_at(recorded, 0);
    bl_value mean = bl_at(results, 1), variance = bl_at(results, 2), zero = bl_zeros_like(mean);
    assert_close(STABLE("BatchNormGradOp", x, scale, mean, variance, cotangent),
                 BL_CALL(bl_at(recorded, 1), BL_TUPLE(cotangent, zero, zero)));
    assert_close(STABLE("BatchNormInferenceOp", x, scale, offset, mean, variance),
                 bl_at(results, 0));
}
