/* The first sheet: what was checked, then each report's counts as formulas over its list. */
#include "coverage/report/sheets.h"
#include "coverage/report/worksheet.h"

typedef struct summary {
    FILE *file;
    size_t line;       /* the last that was written */
    bl_value switches; /* the cells that are switches, such as " B6 B40" */
} summary;

static void begin_line(summary *s, cell_style style, const char *label) {
    fprintf(s->file, "<row r=\"%zu\">", ++s->line);
    write_text_cell(s->file, 'A', s->line, style, label);
}

static void write_fact(summary *s, const char *label, const char *text) {
    begin_line(s, STYLE_BOLD, label);
    write_text_cell(s->file, 'B', s->line, STYLE_PLAIN, text);
    fputs("</row>", s->file);
}

static void write_switch(summary *s, const report *r) {
    begin_line(s, STYLE_BOLD, r->tracker->switch_title);
    write_cell(s->file, 'B', s->line, STYLE_SWITCH, json_boolean(r->switched));
    fputs("</row>", s->file);
    s->switches = format_string("%s B%zu", bl_as_string(s->switches), s->line);
}

/* `counts` is a group or a total. Column B has its rows that are done, and C all of them. */
static void write_counts(summary *s, cell_style style, const json_t *counts, bl_value done,
                         bl_value all) {
    begin_line(s, style, cell_text(counts, "name"));
    write_formula_cell(s->file, 'B', s->line, style, bl_as_string(done),
                       json_object_get(counts, "implemented"));
    write_formula_cell(s->file, 'C', s->line, style, bl_as_string(all),
                       json_object_get(counts, "total"));
    fputs("</row>", s->file);
}

/* A formula that is 1 for each row of the list that counts for the group on `line`, and else 0. */
static const char *counted_rows(const report *r, size_t line, size_t switch_line) {
    const char *group = list_column(r, r->tracker->group_key);
    const char *left_out = list_column(r, r->tracker->switch_key);
    if (!left_out)
        return bl_as_string(format_string("(%s=$A%zu)*1", group, line));
    /* Depending on the program, a choice from the switch's list is a boolean or its text. */
    return bl_as_string(
        format_string("(%s=$A%zu)*(1-(($B$%zu=TRUE)+($B$%zu=\"TRUE\")>0)*(%s=TRUE))", group, line,
                      switch_line, switch_line, left_out));
}

static bl_value total_formula(const total *t, const json_t *groups, int letter, size_t first_line) {
    size_t count = json_array_size(groups);
    if (count == 0)
        return bl_string("0");
    bl_value formula =
        format_string("SUM(%c%zu:%c%zu)", letter, first_line, letter, first_line + count - 1);
    for (size_t i = 0; i < count; i++) {
        if (!total_includes(t, cell_text(json_array_get(groups, i), "name")))
            formula = format_string("%s-%c%zu", bl_as_string(formula), letter, first_line + i);
    }
    return formula;
}

static void write_report(summary *s, const report *r) {
    const tracker *t = r->tracker;
    if (t->switch_key)
        write_switch(s, r);
    size_t switch_line = s->line;
    begin_line(s, STYLE_HEADER, t->title);
    write_text_cell(s->file, 'B', s->line, STYLE_RIGHT_HEADER, "implemented");
    write_text_cell(s->file, 'C', s->line, STYLE_RIGHT_HEADER, "total");
    fputs("</row>", s->file);

    json_t *groups = report_groups(r), *totals = report_totals(r), *counts;
    size_t first_line = s->line + 1, i;
    json_array_foreach(groups, i, counts) {
        const char *counted = counted_rows(r, first_line + i, switch_line);
        write_counts(
            s, STYLE_PLAIN, counts,
            format_string("SUMPRODUCT(%s*(%s=TRUE))", counted, list_column(r, t->done_key)),
            format_string("SUMPRODUCT(%s)", counted));
    }
    json_array_foreach(totals, i, counts) {
        write_counts(s, STYLE_BOLD, counts, total_formula(&t->totals[i], groups, 'B', first_line),
                     total_formula(&t->totals[i], groups, 'C', first_line));
    }
    json_decref(groups);
    json_decref(totals);
}

void write_summary_sheet(FILE *file, const document *d) {
    static const size_t widths[] = {40, 14, 10};
    summary s = {file, 0, bl_string("")};
    begin_sheet(file, widths, COUNT_OF(widths), false);
    json_t *origin = document_origin(d);
    write_fact(&s, "Batchlift", cell_text(origin, "version"));
    write_fact(&s, "libtorch", cell_text(origin, "libtorch"));
    write_fact(&s, "Device", cell_text(origin, "device"));
    json_decref(origin);
    for (size_t i = 0; i < d->count; i++) {
        s.line++;
        write_report(&s, &d->reports[i]);
    }
    fputs("</sheetData>", file);
    const char *switches = bl_as_string(s.switches);
    if (*switches)
        fprintf(file,
                "<dataValidations count=\"1\"><dataValidation type=\"list\" allowBlank=\"1\" "
                "sqref=\"%s\"><formula1>\"TRUE,FALSE\"</formula1></dataValidation>"
                "</dataValidations>",
                switches + 1);
    fputs("</worksheet>", file);
}
