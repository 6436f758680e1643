/* The export matrix: the lowest ONNX opset for each op and for its vjp. A second view lists the
 * operators of the Camel language's matrix, whose layout this is, with an op for each. */
#include "coverage/trackers/tracker.h"
#include "coverage/command/device.h"
#include "coverage/command/files.h"
#include "coverage/trackers/batching/categories.h"
#include "coverage/trackers/export/check.h"

extern const tracker batching_tracker;

/* In-place, out= and _copy forms are recorded as their functional op, which stands for them. */
static bool has_row(const op_record *op) {
    sample first;
    bool derived = op->form != FORM_OWN && op->base && is_declared(op->base);
    return !derived && device_has_kernel(op) && sample_at(op, 0, &first);
}

static bl_value list_ops(json_t *rows) {
    TRY(batching_tracker.list(rows));
    for (size_t i = json_array_size(rows); i-- > 0;) {
        json_object_del(json_array_get(rows, i), batching_tracker.switch_key);
        if (!has_row(op_named(cell_text(json_array_get(rows, i), "name"))))
            json_array_remove(rows, i);
    }
    return BL_NONE;
}

static bl_value list_reference(json_t *rows) {
    json_t *listed = NULL;
    TRY(file_read_json(data_path("trackers/export/reference.json"), &listed));
    int failed = json_array_extend(rows, listed);
    json_decref(listed);
    return failed ? fail("the export reference must hold a list") : BL_NONE;
}

typedef struct exporting {
    json_t *rows, *failures;
    const char *folder;
} exporting;

static const op_record *op_of(const json_t *row) {
    return op_named(cell_text(row, json_object_get(row, "kind") ? "counterpart" : "name"));
}

static void export_row(size_t index, void *result, void *context) {
    const exporting *run = context;
    const op_record *op = op_of(json_array_get(run->rows, index));
    if (op)
        check_op_export(op, run->folder, result);
}

static void fill_opsets(size_t index, const void *result, const char *crash, void *context) {
    const exporting *run = context;
    json_t *row = json_array_get(run->rows, index);
    export_verdict v = *(const export_verdict *)result;
    bl_scope scope = bl_enter();
    if (crash)
        verdict_add(&v.reason, OUTCOME_WRONG, "", crash);
    if (v.forward)
        json_object_set_new(row, "forward", json_integer(v.forward));
    if (v.gradient)
        json_object_set_new(row, "gradient", json_integer(v.gradient));
    bool exports = json_object_get(row, "through") ? v.gradient : v.forward;
    json_object_set_new(row, "exports", json_boolean(exports));
    set_text(row, "reason", v.reason.cause);
    if (v.reason.outcome == OUTCOME_WRONG)
        json_array_append_new(run->failures, json_sprintf("%s: %s", cell_text(row, "name"),
                                                          cell_text(row, "reason")));
    bl_leave(scope, BL_NONE);
}

static bl_value export_rows(json_t *rows, const tracker_settings *settings, json_t *failures) {
    exporting run = {rows, failures, settings->models};
    if (run.folder)
        TRY(file_check_writable(bl_as_string(format_string("%s/model.onnx", run.folder))));
    job_list jobs = {"Exporting ops", json_array_size(rows), sizeof(export_verdict),
                     export_row,      fill_opsets,           &run};
    return jobs_run(&jobs, &settings->jobs);
}

/* clang-format off */
#define OPSET_COLUMNS                                                                              \
    {"name", "operator"},                                                                          \
    {"forward", "forward_lowering_min_opset", .ticked = true},                                     \
    {"gradient", "gradient_lowering_min_opset", .ticked = true}
/* clang-format on */

const tracker export_tracker = {
    .name = "export",
    .title = "ONNX export",
    .about = "A cell is the lowest opset at which the op's samples, or their whole vjps, have just "
             "been exported.",
    .columns = {OPSET_COLUMNS,
                {"category", "category"},
                {"exports", "exports"},
                {"reason", "reason"}},
    .group_key = "category",
    .done_key = "exports",
    .reason_key = "reason",
    .rows_key = "ops",
    .groups_key = "categories",
    .totals = {{"Total"}},
    .csv_columns = 3,
    .list = list_ops,
    .check = export_rows,
};

const tracker export_reference_tracker = {
    .name = "export-reference",
    .title = "ONNX export: Camel's operators",
    .about = "Each operator of the Camel language's export matrix, with the opsets of our "
             "counterpart, or why there is none.",
    .columns = {OPSET_COLUMNS,
                {"counterpart", "counterpart"},
                {"through", "through"},
                {"kind", "kind"},
                {"exports", "exports"},
                {"reason", "reason"}},
    .group_key = "kind",
    .done_key = "exports",
    .reason_key = "reason",
    .rows_key = "operators",
    .groups_key = "kinds",
    .totals = {{"Total"}},
    .csv_columns = 8,
    .list = list_reference,
    .check = export_rows,
};
