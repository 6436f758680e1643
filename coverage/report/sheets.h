/* The workbook's sheets: the summary of all reports, and a list of rows for each. They are apart
 * because a filter hides whole lines. Texts last until the scope closes. */
#ifndef COVERAGE_REPORT_SHEETS_H
#define COVERAGE_REPORT_SHEETS_H

#include "coverage/report/formats.h"

#define SUMMARY_SHEET "Summary"

void write_summary_sheet(FILE *file, const document *d);
void write_list_sheet(FILE *file, const report *r);

const char *list_name(const report *r);

/* The cells that the filters cover, such as 'Batching rules'!$A$1:$I$2586. */
const char *list_range(const report *r);

/* The rows' cells in one column, such as 'Batching rules'!$B$2:$B$2586, or NULL if there is no such
 * column. */
const char *list_column(const report *r, const char *key);

#endif
