/* What the tests of batchlift-coverage share. */
#ifndef TESTS_COVERAGE_SUPPORT_H
#define TESTS_COVERAGE_SUPPORT_H

#include "tests/support/support.h"

#include "coverage/report/formats.h"

/* A path in a folder that is removed, with its files, when the process exits. */
const char *temporary_path(const char *name);

/* Writes a file there and returns its path. */
const char *temporary_file(const char *name, const char *content);

/* A path in the tool's build folder: "batchlift-coverage", or "data" for its source folder. */
const char *tool_path(const char *name);

/* Loads `text`, with ' for each ", as the only sample file. */
bl_value load_sample_text(const char *text);

/* The batching tracker's report on the rows that match. It lasts until the next one. */
const report *batching_report(const char *pattern, const tracker_settings *settings);

const json_t *row_named(const report *r, const char *name);

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        const char *text_ = (text);                                                                \
        ck_assert_msg(strstr(text_, part), "no \"%s\" in: %.1500s", part, text_);                  \
    } while (0)

#endif
