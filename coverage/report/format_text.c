/* The formats for people: a terminal's table, and Markdown. */
#include "coverage/report/formats.h"

#include <string.h>

enum { BAR_WIDTH = 20, WIDEST_COLUMN = 44 };

/* Control characters in a user's text would act on the terminal. */
static void write_padded(FILE *file, const char *text, size_t width) {
    size_t length = 0;
    for (; text[length]; length++)
        fputc((unsigned char)text[length] < ' ' || text[length] == 0x7F ? '?' : text[length], file);
    for (; length < width; length++)
        fputc(' ', file);
}

static json_int_t count_of(const json_t *line, const char *key) {
    return json_integer_value(json_object_get(line, key));
}

/* The groups and then the totals. A selection's summary leaves out the groups that it lacks. */
static json_t *summary_lines(const report *r) {
    json_t *lines = report_groups(r), *totals = report_totals(r);
    for (size_t i = json_array_size(lines); r->partial && i-- > 0;) {
        if (count_of(json_array_get(lines, i), "total") == 0)
            json_array_remove(lines, i);
    }
    json_array_extend(lines, totals);
    json_decref(totals);
    return lines;
}

static void write_tally(FILE *file, const report *r, const column *c) {
    json_t *tally = report_tally(r, c->key), *count;
    const char *text, *separator = ": ";
    fputs(c->title, file);
    json_object_foreach(tally, text, count) {
        fprintf(file, "%s%s %" JSON_INTEGER_FORMAT, separator, text, json_integer_value(count));
        separator = ", ";
    }
    fputc('\n', file);
    json_decref(tally);
}

static void summarise(FILE *file, const report *r) {
    const tracker *t = r->tracker;
    json_t *lines = summary_lines(r), *line;
    size_t i, width = 28;
    json_array_foreach(lines, i, line) {
        size_t length = strlen(cell_text(line, "name"));
        width = length > width ? length : width;
    }
    fprintf(file, "%s%s%s\n%*s %11s %6s\n", t->title, r->switched ? ": " : "",
            r->switched ? t->switch_title : "", (int)width, "", "implemented", "total");
    json_array_foreach(lines, i, line) {
        json_int_t done = count_of(line, "implemented"), all = count_of(line, "total");
        fprintf(file, "%-*s %11d %6d%s", (int)width, cell_text(line, "name"), (int)done, (int)all,
                all ? "  " : "");
        for (int k = 0; all > 0 && k < BAR_WIDTH; k++)
            fputc(k < done * BAR_WIDTH / all ? '#' : '.', file);
        fputc('\n', file);
    }
    json_decref(lines);
    fputc('\n', file);
    const column *columns[MAX_COLUMNS];
    for (size_t k = 0, count = report_columns(r, columns); k < count; k++) {
        if (columns[k]->ticks[0] || (t->state_key && strcmp(columns[k]->key, t->state_key) == 0))
            write_tally(file, r, columns[k]);
    }
}

/* Text for people names any device but the usual one. */
static void write_device(FILE *file, const document *d) {
    if (strcmp(d->device, "cpu") != 0)
        fprintf(file, "Device: %s\n\n", d->device);
}

bl_value write_summary(FILE *file, const document *d) {
    write_device(file, d);
    for (size_t i = 0; i < d->count; i++) {
        fputs(i ? "\n" : "", file);
        summarise(file, &d->reports[i]);
    }
    return BL_NONE;
}

/* The titles, if `row` is NULL. */
static void write_table_line(FILE *file, const json_t *row, size_t count,
                             const column *const *columns, const size_t *widths) {
    while (row && count > 1 && !*cell_text(row, columns[count - 1]->key))
        count--;
    for (size_t k = 0; k < count; k++) {
        const char *text = row ? cell_text(row, columns[k]->key) : columns[k]->title;
        write_padded(file, text, k + 1 < count ? widths[k] : 0);
        fputs(k + 1 < count ? "  " : "\n", file);
    }
}

bl_value write_table(FILE *file, const document *d) {
    const report *r = d->reports;
    const column *columns[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS], count = 0;
    for (size_t k = 0, all = report_columns(r, columns); k < all; k++) {
        if (d->verbose || !columns[k]->verbose)
            columns[count++] = columns[k];
    }
    for (size_t k = 0; k < count; k++) {
        widths[k] = strlen(columns[k]->title);
        for (size_t i = 0; i < json_array_size(r->rows); i++) {
            size_t length = strlen(cell_text(json_array_get(r->rows, i), columns[k]->key));
            if (length > widths[k] && length <= WIDEST_COLUMN)
                widths[k] = length;
        }
    }
    write_table_line(file, NULL, count, columns, widths);
    for (size_t i = 0; i < json_array_size(r->rows); i++)
        write_table_line(file, json_array_get(r->rows, i), count, columns, widths);
    fputc('\n', file);
    return write_summary(file, d);
}

void write_markdown_text(FILE *file, const char *text) {
    for (; *text; text++) {
        if (strchr("\\`*_[]<>|&~$!#@", *text))
            fputc('\\', file);
        fputc((unsigned char)*text < ' ' ? ' ' : *text, file);
    }
}

/* With the titles for the header, if `row` is NULL. */
static void write_markdown_row(FILE *file, const json_t *row, size_t count,
                               const column *const *columns) {
    for (size_t k = 0; k < count; k++) {
        fputs("| ", file);
        write_markdown_text(file, row ? cell_text(row, columns[k]->key) : columns[k]->title);
        fputc(' ', file);
    }
    fputs("|\n", file);
    for (size_t k = 0; !row && k < count; k++)
        fputs(k + 1 < count ? "|---" : "|---|\n", file);
}

static void write_markdown_table(FILE *file, const json_t *rows, size_t count,
                                 const column *const *columns) {
    fputc('\n', file);
    write_markdown_row(file, NULL, count, columns);
    for (size_t i = 0; i < json_array_size(rows); i++)
        write_markdown_row(file, json_array_get(rows, i), count, columns);
}

bl_value write_markdown(FILE *file, const document *d) {
    const report *r = d->reports;
    const tracker *t = r->tracker;
    write_device(file, d);
    if (t->write_markdown) {
        t->write_markdown(file, r);
        return BL_NONE;
    }
    fprintf(file, "# %s\n\n%s\n", t->title, t->about);
    if (r->switched)
        fprintf(file, "*%s* is on.\n", t->switch_title);
    const column *columns[MAX_COLUMNS] = {&(column){"name", t->group_key},
                                          &(column){"implemented", "implemented"},
                                          &(column){"total", "total"}};
    json_t *lines = summary_lines(r);
    write_markdown_table(file, lines, SUMMARY_COLUMNS, columns);
    json_decref(lines);
    write_markdown_table(file, r->rows, report_columns(r, columns), columns);
    return BL_NONE;
}
