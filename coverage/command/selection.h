/* Narrows a tracker's rows to those that the user asks for. Failures are error values. */
#ifndef COVERAGE_COMMAND_SELECTION_H
#define COVERAGE_COMMAND_SELECTION_H

#include "coverage/trackers/tracker.h"

enum { MAX_LISTED_NAMES = 10000, MAX_UNKNOWN_NAMES = 1000, MAX_NAME_LENGTH = 200 };

/* Keeps the rows in whose name an extended regular expression is found. */
bl_value select_matching(json_t *rows, const char *pattern);

/* Appends to `names` the op names in a user's file, as they were typed. */
bl_value read_op_list(const char *path, json_t *names);
bl_value parse_op_list(const char *bytes, size_t size, json_t *names);

/* The same for the ops that an exported model calls. */
bl_value read_model_ops(const char *path, json_t *names);

/* A name without what C, C++ or Python put before it: "torch.fft.rfft" is "fft_rfft". */
const char *in_aten_spelling(const char *name);

/* Keeps the rows that `names` stand for, in that order, and appends a row to `unknown` for each
 * name that stands for none. */
bl_value select_listed(const tracker *t, json_t *rows, const json_t *names, json_t *unknown);

#endif
