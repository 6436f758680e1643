/* A report's rows as a sheet, with filters and coloured ticks. */
#include "coverage/report/sheets.h"
#include "coverage/report/worksheet.h"

#include <string.h>

enum { LONGEST_NAME = 31, WIDEST_COLUMN = 44, FILTER_BUTTON_WIDTH = 5 };

static int letter_of(size_t position) {
    _Static_assert(MAX_COLUMNS <= 26, "a column has one letter");
    return 'A' + (int)position;
}

/* A range cannot be empty, so a list without rows has a blank one. */
static size_t last_line(const report *r) {
    return json_array_size(r->rows) ? json_array_size(r->rows) + 1 : 2;
}

/* The tracker's title, with a comma for each character that a sheet's name may not have. In a
 * reference, an apostrophe is doubled. */
static const char *spelled_name(const report *r, bool in_reference) {
    char name[2 * LONGEST_NAME + 1] = "", *end = name;
    const char *title = r->tracker->title;
    for (size_t i = 0; title[i] && i < LONGEST_NAME; i++) {
        *end++ = strchr(":\\/?*[]", title[i]) ? ',' : title[i];
        if (in_reference && title[i] == '\'')
            *end++ = '\'';
    }
    return bl_as_string(bl_string(name));
}

const char *list_name(const report *r) {
    return spelled_name(r, false);
}

static const char *reference(const report *r, size_t first, size_t last, int first_line) {
    return bl_as_string(format_string("'%s'!$%c$%d:$%c$%zu", spelled_name(r, true),
                                      letter_of(first), first_line, letter_of(last), last_line(r)));
}

const char *list_range(const report *r) {
    const column *columns[MAX_COLUMNS];
    return reference(r, 0, report_columns(r, columns) - 1, 1);
}

const char *list_column(const report *r, const char *key) {
    const column *columns[MAX_COLUMNS];
    for (size_t k = 0, count = report_columns(r, columns); key && k < count; k++) {
        if (strcmp(columns[k]->key, key) == 0)
            return reference(r, k, k, 2);
    }
    return NULL;
}

static size_t width_of(const report *r, const column *c) {
    size_t width = strlen(c->title) + FILTER_BUTTON_WIDTH;
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        size_t needed = json_string_length(json_object_get(json_array_get(r->rows, i), c->key)) + 2;
        width = needed > width ? needed : width;
    }
    return width < WIDEST_COLUMN ? width : WIDEST_COLUMN;
}

static void write_tick_colour(FILE *file, const report *r, const column *c, size_t position) {
    int letter = letter_of(position);
    fprintf(file,
            "<conditionalFormatting sqref=\"%c2:%c%zu\">"
            "<cfRule type=\"expression\" dxfId=\"0\" priority=\"%zu\">",
            letter, letter, last_line(r), position + 1);
    fprintf(file, "<formula>OR(%c2=TRUE,N(%c2)&gt;0", letter, letter);
    for (size_t i = 0; i < COUNT_OF(c->ticks) && c->ticks[i]; i++)
        fprintf(file, ",%c2=\"%s\"", letter, c->ticks[i]);
    fputs(")</formula></cfRule></conditionalFormatting>", file);
}

void write_list_sheet(FILE *file, const report *r) {
    const column *columns[MAX_COLUMNS];
    size_t count = report_columns(r, columns), widths[MAX_COLUMNS];
    for (size_t k = 0; k < count; k++)
        widths[k] = width_of(r, columns[k]);
    begin_sheet(file, widths, count, true);
    fputs("<row r=\"1\">", file);
    for (size_t k = 0; k < count; k++)
        write_text_cell(file, letter_of(k), 1, STYLE_HEADER, columns[k]->title);
    fputs("</row>", file);
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        fprintf(file, "<row r=\"%zu\">", i + 2);
        for (size_t k = 0; k < count; k++)
            write_cell(file, letter_of(k), i + 2, STYLE_PLAIN,
                       json_object_get(json_array_get(r->rows, i), columns[k]->key));
        fputs("</row>", file);
    }
    fprintf(file, "</sheetData><autoFilter ref=\"A1:%c%zu\"/>", letter_of(count - 1), last_line(r));
    for (size_t k = 0; k < count; k++) {
        if (columns[k]->ticked)
            write_tick_colour(file, r, columns[k], k);
    }
    fputs("</worksheet>", file);
}
