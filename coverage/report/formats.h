/* Writes reports. The stream's own failures are the caller's to check. */
#ifndef COVERAGE_REPORT_FORMATS_H
#define COVERAGE_REPORT_FORMATS_H

#include "coverage/trackers/tracker.h"

typedef struct document {
    const report *reports; /* only the workbook and the page can hold more than one */
    size_t count;
    const char *device; /* what the checks ran on, in words: "cpu" */
    bool verbose;
} document;

/* Each returns none or an error. */
bl_value write_summary(FILE *file, const document *d);
bl_value write_table(FILE *file, const document *d);
bl_value write_csv(FILE *file, const document *d);
bl_value write_json(FILE *file, const document *d);
bl_value write_markdown(FILE *file, const document *d);
bl_value write_xlsx(FILE *file, const document *d);
bl_value write_html(FILE *file, const document *d);

/* A new object that says what the reports describe: Batchlift's "version", "libtorch" and "device".
 */
json_t *document_origin(const document *d);

/* A group's or total's name, its rows that are done, and all its rows. */
enum { SUMMARY_COLUMNS = 3 };

/* Text that Markdown shows as it is. */
void write_markdown_text(FILE *file, const char *text);

#endif
