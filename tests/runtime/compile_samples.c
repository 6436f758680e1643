/* Every op's samples: recorded on one example, then replayed on another. */
#include "tests/coverage/support.h"

#include "coverage/trackers/compare.h"
#include "coverage/trackers/samples.h"

enum { PARTS = 4 };

typedef struct counted {
    bl_value f;
    int calls;
} counted;

FUNCTION(counting) {
    counted *c = context;
    c->calls++;
    return bl_apply(c->f, args);
}

typedef struct call {
    bl_value results, args; /* the results' leaves, and the arguments afterwards */
} call;

static call seeded_call(bl_value f, const sample *s, int example) {
    bl_scope scope = bl_enter();
    bl_value args = sample_draw(s, example);
    bl_seed(1);
    bl_value both = bl_leave(scope, BL_TUPLE(bl_tree_leaves(bl_apply(f, args)), args));
    return bl_failed(both) ? (call){both, both} : (call){bl_at(both, 0), bl_at(both, 1)};
}

static bl_value compare_leaves(bl_value got, bl_value expected, double tolerance) {
    bl_value leaves = tree_leaves_like(expected, got, "it"), wanted = bl_tree_leaves(expected);
    TRY(leaves);
    for (size_t i = 0; i < item_count(leaves); i++)
        TRY(compare(bl_at(leaves, i), bl_at(wanted, i), tolerance));
    return BL_NONE;
}

/* Scratch memory, or packed weights: these hold addresses, so no two draws are equal. */
static bool is_opaque(const sample *s, int example, int param, bl_value arg) {
    size_t result = 0; /* for an `out=` argument, the result that it receives */
    for (int i = 0; i < param; i++)
        result += is_out_param(&s->op->params[i]);
    return (is_out_param(&s->op->params[param]) && sample_is_workspace(s, result)) ||
           sample_lists(s, json_object_get(s->spec, "workspace"), param) ||
           (is_tensor(arg) && bl_same(bl_dtype_of(arg), BL_UINT8) &&
            bl_failed(compare(bl_at(sample_draw(s, example), param),
                              bl_at(sample_draw(s, example), param), 0)));
}

/* None, or how the compiled call differs: in failing, in its results or in its writes. */
static bl_value compare_calls(bl_value compiled, const sample *s, int example) {
    call expected = seeded_call(op_function(s->op), s, example);
    call got = seeded_call(compiled, s, example);
    if (bl_failed(expected.results))
        return bl_failed(got.results) ? BL_NONE
                                      : fail_within(expected.results, "only the op fails");
    TRY(got.results);
    TRY(compare(bl_int((int64_t)bl_len(got.results)), bl_int((int64_t)bl_len(expected.results)),
                0));
    const char *compared = json_string_value(json_object_get(s->spec, "compare"));
    double tolerance = compared && strcmp(compared, "shapes") == 0 ? ANY_VALUES : 1e-3;
    for (size_t i = 0; i < bl_len(expected.results); i++)
        if (!sample_is_workspace(s, i))
            TRY(compare(bl_at(got.results, i), bl_at(expected.results, i), tolerance));
    for (int i = 0; i < (int)bl_len(expected.args); i++)
        if (!is_opaque(s, example, i, bl_at(expected.args, i)))
            TRY(compare_leaves(bl_at(got.args, i), bl_at(expected.args, i), tolerance));
    return BL_NONE;
}

/* oneDNN's LSTM gets a plan, but every replay misses, so the function is recorded again. */
static bool always_misses(const op_record *op) {
    return strcmp(op->name, "lstm.input") == 0 || strcmp(op->name, "mkldnn_rnn_layer") == 0 ||
           strcmp(op->name, "mkldnn_rnn_layer.out") == 0;
}

typedef struct tally {
    int runnable, replayed;
} tally;

/* A plan has run if the function was not called. An op that reads an argument on the host is
 * recorded again for the second example, so that example comes twice. */
static bl_value check_sample(const sample *s, bl_value f, tally *counts) {
    counted c = {f};
    bl_value compiled = bl_compile(bl_fn(counting, &c));
    TRY(compare_calls(compiled, s, 0));
    TRY(compare_calls(compiled, s, 1));
    c.calls = 0;
    TRY(compare_calls(compiled, s, 1));
    if (bl_failed(seeded_call(op_function(s->op), s, 1).results))
        return BL_NONE;
    counts->runnable++;
    counts->replayed += c.calls == 0;
    if (c.calls == 0 || always_misses(s->op))
        return BL_NONE;
    bl_value plan = bl_plan_of(compiled, sample_draw(s, 1));
    TRY(plan);
    return strstr(bl_as_string(plan), "runs eagerly: ") ? BL_NONE : fail("its plan did not run");
}

TEST_ROUNDS(a_replay_matches_the_op, PARTS) {
    assert_ok(samples_load(tool_path("data/samples")));
    tally counts = {0};
    for (size_t i = (size_t)_i; i < catalog_size(); i += PARTS) {
        sample s;
        for (size_t index = 0; sample_at(catalog_at(i), index, &s); index++) {
            bl_scope scope = bl_enter();
            bl_value found = check_sample(&s, op_function(s.op), &counts);
            ck_assert_msg(!bl_failed(found), "%s, %s: %.900s", s.op->name, s.where,
                          bl_message(found));
            bl_leave(scope, BL_NONE);
        }
    }
    ck_assert_int_gt(counts.runnable, 500);
    ck_assert_msg(counts.replayed >= 0.96 * counts.runnable, "only %d of %d samples were replayed",
                  counts.replayed, counts.runnable);
}

FUNCTION(refuses) {
    return fail("refused");
}

TEST(a_compiled_call_that_fails_or_differs_is_noticed) {
    assert_ok(samples_load(tool_path("data/samples")));
    sample s;
    ck_assert(sample_at(op_named("sin"), 0, &s));
    assert_fails(check_sample(&s, FN(refuses), &(tally){0}), "refused");
    assert_fails(check_sample(&s, bl_op("cos"), &(tally){0}), "element 0");
}
