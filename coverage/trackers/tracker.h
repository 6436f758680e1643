/* A tracker is a table with a row for each op. It says what its columns mean and fills the rows;
 * selection, summaries, every format and --diff work from that alone.
 *
 * A row is a JSON object. Its cells are text, booleans or integers, and a missing one is empty. */
#ifndef COVERAGE_TRACKERS_TRACKER_H
#define COVERAGE_TRACKERS_TRACKER_H

#include "coverage/command/jobs.h"

#include <jansson.h>
#include <stdio.h>

enum { MAX_COLUMNS = 16, MAX_TOTALS = 4 };

typedef struct column {
    const char *key;   /* in a row, and so in the JSON format */
    const char *title; /* in the other formats */
    /* Whether the column holds ticks, which --diff compares: true, any integer, or one of the texts
     * in `ticks`. */
    bool ticked;
    const char *ticks[2];
    bool optional; /* shown only if some row has it */
    bool verbose;  /* shown in the table format only with --verbose */
} column;

/* A last line of the summary: the sum of all groups but those named. */
typedef struct total {
    const char *title;
    const char *without[2];
} total;

typedef struct tracker_settings {
    job_settings jobs;
    bool second_order;      /* --derivatives */
    bool no_derivatives;    /* --no-derivatives */
    bool no_special_points; /* --no-special-points */
    const char *models;     /* --models */
} tracker_settings;

typedef struct report report;

typedef struct tracker {
    const char *name;            /* on the command line */
    const char *title;           /* in ASCII; its first 31 characters name its sheet */
    const char *about;           /* a sentence on what is counted */
    column columns[MAX_COLUMNS]; /* the first is "name"; a NULL key ends them */

    /* The keys of the cells that give a row's group, whether the summary counts it (a boolean), and
     * optionally its state in a word and the reason for that. The first two need a column. */
    const char *group_key, *done_key, *state_key, *reason_key;
    const char *rows_key, *groups_key; /* of the two lists in the JSON format */
    const char *const *groups;         /* in order, up to a NULL; others follow as rows have them */
    total totals[MAX_TOTALS];          /* a NULL title ends them */

    /* Optional: a switch in the summary, which leaves out the rows whose `switch_key` is true. */
    const char *switch_title, *switch_key;

    /* The CSV has this many columns and no summary. If 0, it has them all, beside the summary. */
    int csv_columns;

    /* Appends each row, with no more than its name, its group and what else takes no time. */
    bl_value (*list)(json_t *rows);
    /* Fills in the rows that were selected, and appends to `failures` a text for each finding that
     * must fail the command. */
    bl_value (*check)(json_t *rows, const tracker_settings *settings, json_t *failures);
    /* Optional: replaces the Markdown tables. */
    void (*write_markdown)(FILE *file, const report *r);
} tracker;

/* All of them, up to a NULL. */
extern const tracker *const trackers[];

struct report {
    const tracker *tracker;
    json_t *rows, *failures;
    bool switched; /* the tracker's switch is on */
    bool partial;  /* the user selected the rows */
};

/* A cell as text, until the scope closes: "" if it is empty, and "TRUE" or "FALSE" for a boolean.
 */
const char *value_text(const json_t *cell);
const char *cell_text(const json_t *row, const char *key);

/* What tells a row from the others: its "id", which it needs if its name is taken, or its name. */
const char *row_id(const json_t *row);

/* A new JSON string, even from text that is not UTF-8. */
json_t *text_cell(const char *text);

/* Empty text leaves the cell empty. */
void set_text(json_t *row, const char *key, const char *text);

bool cell_is_tick(const json_t *row, const column *c);

/* Fills in the columns to show, and returns their number. */
size_t report_columns(const report *r, const column *shown[MAX_COLUMNS]);

/* A new list with an object {name, implemented, total} for each group, and one for each total. */
json_t *report_groups(const report *r);
json_t *report_totals(const report *r);

/* A new object that counts the rows by their text in a column. */
json_t *report_tally(const report *r, const char *key);

bool total_includes(const total *t, const char *group);

#endif
