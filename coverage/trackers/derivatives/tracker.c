/* The derivative tracker: the ops of StableHLO and CHLO, as Batchlift expresses them. */
#include "coverage/report/formats.h"
#include "coverage/trackers/derivatives/check.h"

#include <string.h>

static const char *const check_keys[HLO_CHECKS] = {"forward", "reverse", "vmap"};

static bool is_repeated(const hlo_op *op) {
    for (const hlo_op *earlier = hlo_ops; earlier < op; earlier++) {
        if (earlier->name && strcmp(earlier->name, op->name) == 0)
            return true;
    }
    return false;
}

static json_t *new_row(const hlo_op *heading, const hlo_op *op) {
    json_t *row = json_pack("{ssssss}", "name", op->name, "dialect", heading->dialect, "group",
                            heading->group ? heading->group : heading->dialect);
    if (is_repeated(op))
        set_text(row, "id", bl_as_string(format_string("%s.%s", op->name, heading->dialect)));
    return row;
}

static bl_value list_ops(json_t *rows) {
    const hlo_op *heading = hlo_ops;
    for (const hlo_op *op = hlo_ops; op < hlo_ops + hlo_op_count; op++) {
        if (op->name)
            json_array_append_new(rows, new_row(heading, op));
        else
            heading = op;
    }
    return runtime_start();
}

typedef struct findings {
    json_t *rows, *failures;
} findings;

static const hlo_op *op_of(const json_t *row) {
    return hlo_op_named(cell_text(row, "dialect"), cell_text(row, "name"));
}

static void check_row(size_t index, void *result, void *context) {
    const hlo_op *op = op_of(json_array_get(((findings *)context)->rows, index));
    if (op->run)
        check_hlo_op(op, result);
}

static const char *state_of(const hlo_verdicts *found, int check) {
    switch (found->of[check].outcome) {
    case OUTCOME_UNTRIED:
        return "none";
    case OUTCOME_PASSED:
        return check == HLO_VMAP || found->varies ? "checked" : "zero";
    case OUTCOME_ERROR:
        return "missing";
    default:
        return "wrong";
    }
}

static void fill_cells(json_t *row, const hlo_verdicts *found, json_t *failures) {
    const hlo_op *op = op_of(row);
    const char *reason = op->no_derivative ? op->no_derivative : op->note ? op->note : "";
    int worst = HLO_FORWARD;
    for (int check = 0; check < HLO_CHECKS; check++) {
        const verdict *v = &found->of[check];
        set_text(row, check_keys[check], state_of(found, check));
        if (v->outcome <= OUTCOME_PASSED || v->outcome < found->of[worst].outcome)
            continue;
        worst = check;
        reason = bl_as_string(format_string("%s, %s", check_keys[check], v->cause));
    }
    outcome overall = found->of[worst].outcome;
    json_object_set_new(row, "implemented", json_boolean(overall == OUTCOME_PASSED));
    set_text(row, "state", state_of(found, worst));
    set_text(row, "expression", op->run ? op->expression : "");
    set_text(row, "reason", reason);
    if (overall > OUTCOME_ERROR)
        json_array_append_new(failures,
                              text_cell(bl_as_string(format_string("%s: %s", op->name, reason))));
}

static void fill_row(size_t index, const void *result, const char *crash, void *context) {
    const findings *all = context;
    hlo_verdicts found = *(const hlo_verdicts *)result;
    for (int check = 0; crash && check < HLO_CHECKS; check++)
        verdict_add(&found.of[check], OUTCOME_WRONG, "", crash);
    bl_scope scope = bl_enter();
    fill_cells(json_array_get(all->rows, index), &found, all->failures);
    bl_leave(scope, BL_NONE);
}

static bl_value check_ops(json_t *rows, const tracker_settings *settings, json_t *failures) {
    job_list jobs = {"Checking derivatives",
                     json_array_size(rows),
                     sizeof(hlo_verdicts),
                     check_row,
                     fill_row,
                     &(findings){rows, failures}};
    return jobs_run(&jobs, &settings->jobs);
}

static void write_item(FILE *file, const json_t *row) {
    const char *state = cell_text(row, "state");
    const char *strike = strcmp(state, "none") == 0 ? "~~" : "";
    fprintf(file, "- [%c] %s", json_is_true(json_object_get(row, "implemented")) ? 'x' : ' ',
            strike);
    write_markdown_text(file, cell_text(row, "name"));
    fputs(strike, file);
    if (*cell_text(row, "expression"))
        fprintf(file, " `%s`", cell_text(row, "expression"));
    if (strcmp(state, "zero") == 0)
        fputs(" (zero derivative)", file);
    if (*cell_text(row, "reason"))
        fputs(": ", file);
    write_markdown_text(file, cell_text(row, "reason"));
    fputc('\n', file);
}

static void write_checklist(FILE *file, const report *r) {
    json_t *totals = report_totals(r), *row;
    const json_t *total = json_array_get(totals, 0);
    fprintf(file,
            "# %s\n\n%s\n\n%s of %s are ticked. Struck ops deliberately have no derivative.\n\n",
            r->tracker->title, r->tracker->about, cell_text(total, "implemented"),
            cell_text(total, "total"));
    json_decref(totals);
    const char *last_dialect = "", *last_group = "";
    size_t i;
    json_array_foreach(r->rows, i, row) {
        const char *group = cell_text(row, "group"), *dialect = cell_text(row, "dialect");
        dialect = *dialect ? dialect : group; /* a name from the user's list that is no op */
        bool nested = strcmp(group, dialect) != 0;
        if (strcmp(dialect, last_dialect) != 0)
            fprintf(file, "- %s\n", dialect);
        if (nested && strcmp(group, last_group) != 0)
            fprintf(file, "  - %s\n", group);
        fputs(nested ? "    " : "  ", file);
        write_item(file, row);
        last_dialect = dialect;
        last_group = group;
    }
}

const tracker derivative_tracker = {
    .name = "derivatives",
    .title = "HLO derivatives",
    .about = "An op is ticked if forward and reverse mode have just matched finite differences "
             "under vmap, or a zero derivative was confirmed. This measures the same operations in "
             "Batchlift, which does not read StableHLO programs.",
    .columns =
        {
            {"name", "Op Name"},
            {"group", "Group"},
            {"implemented", "Ticked", .ticked = true},
            {"forward", "Forward", true, {"checked", "zero"}},
            {"reverse", "Reverse", true, {"checked", "zero"}},
            {"vmap", "Vmap", true, {"checked"}},
            {"expression", "In Batchlift"},
            {"reason", "Reason or Note"},
        },
    .group_key = "group",
    .done_key = "implemented",
    .reason_key = "reason",
    .rows_key = "ops",
    .groups_key = "groups",
    .totals = {{"Total"}},
    .list = list_ops,
    .check = check_ops,
    .write_markdown = write_checklist,
};
