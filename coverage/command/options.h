/* The command line. */
#ifndef COVERAGE_COMMAND_OPTIONS_H
#define COVERAGE_COMMAND_OPTIONS_H

#include "coverage/report/formats.h"

typedef struct format {
    const char *name, *extension;
    bl_value (*write)(FILE *file, const document *d);
    bool holds_all; /* it has room for every tracker */
} format;

typedef struct options {
    const tracker *tracker; /* NULL for all */
    const format *format;
    const char *output, *only, *ops, *baseline, *samples, *signature;
    const char *device; /* what the checks run on */
    bool switched, verbose, help, version;
    bool wants_report; /* false when only the differences from the baseline are asked for */
    tracker_settings settings;
} options;

/* Fills in a zeroed `o`. Returns none or an error. */
bl_value options_parse(int argc, char **argv, options *o);

void write_help(FILE *file);

#endif
