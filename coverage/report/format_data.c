/* The formats for programs: CSV and JSON. */
#include "coverage/report/formats.h"

#include <batchlift/settings.h>
#include <string.h>

static json_t *summary_of(const report *r) {
    const tracker *t = r->tracker;
    json_t *lines = json_pack("[[nnn][s?on][nss]]", t->switch_title,
                              t->switch_title ? json_boolean(r->switched) : json_null(),
                              "implemented", "total");
    json_t *counts = report_groups(r), *totals = report_totals(r), *count;
    json_array_extend(counts, totals);
    size_t i;
    json_array_foreach(counts, i, count) {
        json_array_append_new(lines, json_pack("[OOO]", json_object_get(count, "name"),
                                               json_object_get(count, "implemented"),
                                               json_object_get(count, "total")));
    }
    json_decref(counts);
    json_decref(totals);
    return lines;
}

/* A new list of lines with the summary beside the rows. Each is a list of cells, null if empty. */
static json_t *csv_lines(const report *r) {
    json_t *lines = summary_of(r), *line;
    while (json_array_size(lines) <= json_array_size(r->rows)) {
        if (json_array_append_new(lines, json_pack("[nnn]")) != 0)
            break;
    }
    const column *columns[MAX_COLUMNS];
    size_t count = report_columns(r, columns), i;
    json_array_foreach(lines, i, line) {
        for (size_t k = 0; k < count; k++) {
            json_t *cell =
                i == 0
                    ? json_string(columns[k]->title)
                    : json_incref(json_object_get(json_array_get(r->rows, i - 1), columns[k]->key));
            json_array_append_new(line, cell ? cell : json_null());
        }
    }
    return lines;
}

static void write_csv_text(FILE *file, const char *text) {
    /* A spreadsheet would run text that starts like a formula; the apostrophe says it is text. */
    bool like_formula = *text && strchr("=+-@\t\r", *text);
    bool quoted = like_formula || strpbrk(text, ",;\"\t\r\n");
    fputs(like_formula ? "\"'" : quoted ? "\"" : "", file);
    for (; *text; text++) {
        if (*text == '"')
            fputc('"', file);
        fputc(*text, file);
    }
    fputs(quoted ? "\"" : "", file);
}

bl_value write_csv(FILE *file, const document *d) {
    const report *r = d->reports;
    size_t bare = (size_t)r->tracker->csv_columns;
    json_t *lines = csv_lines(r);
    size_t line_count = bare ? json_array_size(r->rows) + 1 : json_array_size(lines);
    for (size_t i = 0; i < line_count; i++) {
        const json_t *line = json_array_get(lines, i);
        size_t end = bare ? SUMMARY_COLUMNS + bare : json_array_size(line);
        for (size_t k = bare ? SUMMARY_COLUMNS : 0; k < end; k++) {
            write_csv_text(file, value_text(json_array_get(line, k)));
            fputc(k + 1 < end ? ',' : '\n', file);
        }
    }
    json_decref(lines);
    return BL_NONE;
}

/* An item to a line, so that two files can be compared line by line. Takes over `list`. */
static void write_json_list(FILE *file, const char *key, json_t *list) {
    fprintf(file, ",\n\"%s\": [", key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        fputs(i ? ",\n" : "\n", file);
        json_dumpf(json_array_get(list, i), file, 0);
    }
    fputs("\n]", file);
    json_decref(list);
}

json_t *document_origin(const document *d) {
    return json_pack("{ss ss so}", "version", bl_version(), "libtorch", LIBTORCH_VERSION, "device",
                     text_cell(d->device));
}

bl_value write_json(FILE *file, const document *d) {
    const report *r = d->reports;
    const tracker *t = r->tracker;
    json_t *origin = document_origin(d);
    fprintf(file, "{\"tracker\": \"%s\", ", t->name);
    json_dumpf(origin, file, JSON_EMBED);
    json_decref(origin);
    if (r->switched)
        fprintf(file, ", \"ignoring\": \"%s\"", t->switch_key);
    write_json_list(file, t->rows_key, json_incref(r->rows));
    write_json_list(file, t->groups_key, report_groups(r));
    write_json_list(file, "totals", report_totals(r));
    fputs("}\n", file);
    return BL_NONE;
}
