/* The batching tracker: how each of ATen's overloads runs under vmap, and whether that is right. */
#include "coverage/trackers/tracker.h"
#include "coverage/command/device.h"
#include "coverage/trackers/batching/categories.h"
#include "coverage/trackers/checks.h"

#include <stdlib.h>
#include <string.h>

#define DERIVATIVE_COLUMN(key, title) {key, title, true, {"checked"}, .optional = true}

const char *const mode_keys[MODES + 1] = {
    "forward",         "reverse",         "forward_forward", "forward_reverse",
    "reverse_forward", "reverse_reverse", "special_points",
};

/* Each of an op's forms follows it: abs, abs.out, abs_; and a private op is next to its kin. */
static int by_name(const void *a, const void *b) {
    const op_record *x = *(const op_record *const *)a, *y = *(const op_record *const *)b;
    int order = strcmp(x->stem + strspn(x->stem, "_"), y->stem + strspn(y->stem, "_"));
    return order ? order : strcmp(x->name, y->name);
}

static bl_value list_ops(json_t *rows) {
    TRY(runtime_start());
    const op_record **ops = (const op_record **)scratch(catalog_size(), sizeof *ops);
    if (!ops)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < catalog_size(); i++) {
        if (is_declared(catalog_at(i)))
            ops[count++] = catalog_at(i);
    }
    qsort((void *)ops, count, sizeof *ops, by_name);
    for (size_t i = 0; i < count; i++)
        json_array_append_new(rows, json_pack("{sssssb}", "name", ops[i]->name, "category",
                                              category_of(ops[i]), "composite_ad",
                                              op_is_composite(ops[i])));
    return BL_NONE;
}

typedef struct checking {
    json_t *rows, *failures;
    int modes;
    bool special_points;
} checking;

typedef struct op_verdicts {
    verdict batching, derivatives[MODES + 1];
    bool batching_done;
} op_verdicts;

static const op_record *op_of_row(const checking *run, size_t index) {
    return op_named(cell_text(json_array_get(run->rows, index), "name"));
}

/* A derived form is refused along with its base. */
static const char *refusal_of(const op_record *op) {
    for (; op; op = batch_way_of(op) == WAY_COMPOSITE ? NULL : op->base) {
        const batching_rule *rule = batch_rule_of(op);
        if (rule)
            return rule->refusal;
    }
    return NULL;
}

static void check_row(size_t index, void *result, void *context) {
    const checking *run = context;
    const op_record *op = op_of_row(run, index);
    op_verdicts *found = result;
    if (refusal_of(op))
        return;
    check_op_batching(op, &found->batching);
    found->batching_done = true;
    outcome batching = found->batching.outcome;
    if (run->modes > 0 && (batching == OUTCOME_PASSED || batching == OUTCOME_LOOPED))
        check_op_derivatives(op, run->modes, run->special_points, found->derivatives);
    if (run->special_points && found->derivatives[MODE_REVERSE].outcome == OUTCOME_UNAVAILABLE)
        found->derivatives[SPECIAL_POINTS].outcome = OUTCOME_UNAVAILABLE;
}

static const char *state_of_passed(const op_record *op) {
    switch (batch_way_of(op)) {
    case WAY_DERIVED:
        return "derived";
    case WAY_COMPOSITE:
        return "composite";
    default: /* an op that passes with no entry has no mapped argument, and vmap itself serves it */
        return "rule";
    }
}

static const char *const state_names[] = {
    [OUTCOME_UNTRIED] = "no sample", [OUTCOME_UNAVAILABLE] = "no kernel",
    [OUTCOME_LOOPED] = "loop",       [OUTCOME_ERROR] = "error",
    [OUTCOME_DIFFERS] = "differs",   [OUTCOME_BAD_SAMPLE] = "bad sample",
    [OUTCOME_WRONG] = "wrong",       [OUTCOME_PASSED] = "checked",
};

static void note_if_failing(const checking *run, const char *what, const verdict *v) {
    if (v->outcome < OUTCOME_BAD_SAMPLE)
        return;
    bl_value text = format_string("%s: %s: %s", what, state_names[v->outcome], v->cause);
    json_array_append_new(run->failures, text_cell(bl_as_string(text)));
}

static void fill_batching(const checking *run, const op_record *op, verdict *v, json_t *row) {
    const char *refusal = refusal_of(op);
    if (v->outcome <= OUTCOME_UNAVAILABLE && !device_has_kernel(op))
        *v = device_is_cpu()
                 ? (verdict){OUTCOME_UNAVAILABLE,
                             "this libtorch has no kernel for dense CPU tensors"}
                 : (verdict){OUTCOME_UNAVAILABLE, "this libtorch has no kernel for the device"};
    bool passed = v->outcome == OUTCOME_PASSED;
    json_object_set_new(row, "implemented", json_boolean(passed));
    set_text(row, "batching",
             refusal  ? "refused"
             : passed ? state_of_passed(op)
                      : state_names[v->outcome]);
    set_text(row, "reason", refusal ? refusal : v->cause);
    note_if_failing(run, op->name, v);
}

static void fill_derivatives(const checking *run, const op_record *op, const verdict *verdicts,
                             json_t *row) {
    bl_value notes = bl_string("");
    const char *last_cause = "";
    for (int mode = 0; mode <= SPECIAL_POINTS; mode++) {
        const verdict *v = &verdicts[mode];
        if (v->outcome != OUTCOME_UNTRIED)
            set_text(row, mode_keys[mode],
                     v->outcome == OUTCOME_UNAVAILABLE ? "none" : state_names[v->outcome]);
        if (v->cause[0] && strcmp(v->cause, last_cause) != 0) {
            const char *so_far = bl_as_string(notes);
            notes =
                format_string("%s%s%s: %s", so_far, *so_far ? "; " : "", mode_keys[mode], v->cause);
            last_cause = v->cause;
        }
        note_if_failing(run, bl_as_string(format_string("%s (%s)", op->name, mode_keys[mode])), v);
    }
    set_text(row, "derivative_reason", bl_as_string(notes));
}

static void fill_row(size_t index, const void *result, const char *crash, void *context) {
    const checking *run = context;
    op_verdicts found = *(const op_verdicts *)result;
    if (crash && !found.batching_done)
        verdict_add(&found.batching, OUTCOME_WRONG, "", crash);
    for (int mode = 0; crash && found.batching_done && mode < run->modes; mode++)
        verdict_add(&found.derivatives[mode], OUTCOME_WRONG, "", crash);
    bl_scope scope = bl_enter();
    json_t *row = json_array_get(run->rows, index);
    fill_batching(run, op_of_row(run, index), &found.batching, row);
    fill_derivatives(run, op_of_row(run, index), found.derivatives, row);
    bl_leave(scope, BL_NONE);
}

static bl_value check_ops(json_t *rows, const tracker_settings *settings, json_t *failures) {
    checking run = {rows, failures, settings->second_order ? MODES : FIRST_ORDER_MODES};
    if (settings->no_derivatives)
        run.modes = 0;
    run.special_points = run.modes == MODES && !settings->no_special_points;
    job_list jobs = {
        "Checking ops", json_array_size(rows), sizeof(op_verdicts), check_row, fill_row, &run};
    return jobs_run(&jobs, &settings->jobs);
}

const tracker batching_tracker = {
    .name = "batching",
    .title = "Batching rules",
    .about = "An op is implemented if vmap has just matched the loop on its samples without "
             "falling back to it.",
    .columns =
        {
            {"name", "Op Name"},
            {"category", "Op Category"},
            {"composite_ad", "CompositeAD"},
            {"implemented", "Has Batching Rule", .ticked = true},
            {"batching", "Runs As"},
            DERIVATIVE_COLUMN("forward", "Forward"),
            DERIVATIVE_COLUMN("reverse", "Reverse"),
            DERIVATIVE_COLUMN("forward_forward", "Forward of Forward"),
            DERIVATIVE_COLUMN("forward_reverse", "Forward of Reverse"),
            DERIVATIVE_COLUMN("reverse_forward", "Reverse of Forward"),
            DERIVATIVE_COLUMN("reverse_reverse", "Reverse of Reverse"),
            DERIVATIVE_COLUMN("special_points", "Special Points"),
            {"reason", "Reason"},
            {"derivative_reason", "Derivative Reason", .optional = true, .verbose = true},
        },
    .group_key = "category",
    .done_key = "implemented",
    .state_key = "batching",
    .reason_key = "reason",
    .rows_key = "ops",
    .groups_key = "categories",
    .groups = categories,
    .totals = {{"Total - inplace/out", {"inplace", "out"}}, {"Total"}},
    .switch_title = "Ignore Composites",
    .switch_key = "composite_ad",
    .list = list_ops,
    .check = check_ops,
};
