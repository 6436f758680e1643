/* Compares a report with an earlier one in the JSON format. */
#ifndef COVERAGE_REPORT_DIFF_H
#define COVERAGE_REPORT_DIFF_H

#include "coverage/trackers/tracker.h"

/* Sets `*rows` to a new object with the earlier rows by name. Returns none or an error. */
bl_value baseline_read(const tracker *t, const char *path, json_t **rows);

/* Lists the ticks that were gained and lost, and returns the number lost. A column that this run
 * did not check is left out, and so are the rows that it did not select. */
size_t write_diff(FILE *file, const report *r, json_t *baseline);

#endif
