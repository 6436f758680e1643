/* The parts of a sheet, in Office Open XML. Lines count from 1, as a spreadsheet shows them, and
 * columns are their letters. */
#ifndef COVERAGE_REPORT_WORKSHEET_H
#define COVERAGE_REPORT_WORKSHEET_H

#include "coverage/trackers/tracker.h"

#define SPREADSHEET_XMLNS "xmlns=\"http://schemas.openxmlformats.org/spreadsheetml/2006/main\""

/* The content of styles.xml. Its only conditional format, number 0, is the colour of a tick. */
extern const char worksheet_styles[];

typedef enum cell_style {
    STYLE_PLAIN,
    STYLE_HEADER,
    STYLE_BOLD,
    STYLE_SWITCH,
    STYLE_QUOTED, /* stays text when it is edited; plain text that starts like a formula gets it */
    STYLE_RIGHT_HEADER
} cell_style;

void write_xml_text(FILE *file, const char *text);

/* Opens <worksheet> and its <sheetData>. The widths of the columns are in characters. */
void begin_sheet(FILE *file, const size_t *widths, size_t count, bool freeze_first_line);

/* `value` is a row's cell, or NULL. Text is never taken for a formula. */
void write_cell(FILE *file, int letter, size_t line, cell_style style, const json_t *value);
void write_text_cell(FILE *file, int letter, size_t line, cell_style style, const char *text);

/* `result` is what a program shows until it recalculates. */
void write_formula_cell(FILE *file, int letter, size_t line, cell_style style, const char *formula,
                        const json_t *result);

#endif
