/* batchlift-coverage: runs the trackers' checks and writes their reports. */
#include "coverage/command/device.h"
#include "coverage/command/files.h"
#include "coverage/command/options.h"
#include "coverage/command/selection.h"
#include "coverage/report/diff.h"
#include "coverage/trackers/samples.h"

#include "io/file.h"

#include <batchlift/settings.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TRACKERS = 8, EXIT_FINDINGS = 1, EXIT_TROUBLE = 2 };

typedef struct session {
    options options;
    report reports[MAX_TRACKERS];
    size_t count;
    json_t *names, *unknown, *baseline;
    bl_value device; /* as the reports name it */
    size_t findings;
} session;

static void complain(const char *text) {
    fprintf(stderr, "batchlift-coverage: %s\n", text);
}

/* With this, no use of jansson needs a check of its own. */
static void *allocate_or_exit(size_t size) {
    void *memory = malloc(size);
    if (!memory) {
        complain("out of memory");
        _exit(EXIT_TROUBLE);
    }
    return memory;
}

/* Everything that the user may have got wrong comes before the long work. */
static bl_value read_inputs(session *s, const char *argv0) {
    const options *o = &s->options;
    if (o->output)
        TRY(file_check_writable(o->output));
    else if (o->format->write == write_xlsx && isatty(STDOUT_FILENO))
        return fail("a workbook is no text; name a file for it with -o");
    if (o->ops)
        TRY(read_op_list(o->ops, s->names));
    if (o->baseline)
        TRY(baseline_read(o->tracker, o->baseline, &s->baseline));
    TRY(data_find(argv0));
    TRY(s->device = device_choose(o->device));
    bl_value strays = samples_load(o->samples ? o->samples : data_path("samples"));
    /* The tool's own samples are for several versions of libtorch, and a test checks their names.
     */
    for (size_t i = 0; o->samples && i < item_count(strays); i++)
        complain(bl_as_string(format_string("this libtorch has no op %s, which has a sample",
                                            bl_as_string(items_of(strays)[i]))));
    return strays;
}

static bl_value run_tracker(session *s, const tracker *t) {
    const options *o = &s->options;
    report *r = &s->reports[s->count++];
    *r = (report){t, json_array(), json_array(), o->switched && t->switch_key, o->only || o->ops};
    TRY(t->list(r->rows));
    if (o->ops)
        TRY(select_listed(t, r->rows, s->names, s->unknown));
    if (o->only)
        TRY(select_matching(r->rows, o->only));
    if (o->only && json_array_size(r->rows) == 0)
        return fail("no row's name matches \"%s\"", o->only);
    TRY(t->check(r->rows, &o->settings, r->failures));
    json_array_extend(r->rows, s->unknown);
    return BL_NONE;
}

static bl_value run_trackers(session *s) {
    const options *o = &s->options;
    if (o->tracker)
        TRY(run_tracker(s, o->tracker));
    bool others =
        !o->tracker || (o->format->holds_all && o->format->extension && !o->only && !o->ops);
    for (size_t i = 0; others && trackers[i] && s->count < MAX_TRACKERS; i++) {
        if (trackers[i] != o->tracker)
            TRY(run_tracker(s, trackers[i]));
    }
    return BL_NONE;
}

static bl_value write_reports(FILE *file, void *context) {
    const session *s = context;
    const options *o = &s->options;
    return o->format->write(file,
                            &(document){s->reports, s->count, bl_as_string(s->device), o->verbose});
}

static void tell_findings(session *s) {
    if (json_array_size(s->unknown) > 0)
        complain(bl_as_string(format_string(
            "no row for %zu of the names in %s; see the last rows", json_array_size(s->unknown),
            strcmp(s->options.ops, "-") ? s->options.ops : "the list")));
    for (const report *r = s->reports; r < s->reports + s->count; r++) {
        for (size_t i = 0; i < json_array_size(r->failures); i++, s->findings++)
            complain(value_text(json_array_get(r->failures, i)));
    }
}

static bl_value run(session *s, int argc, char **argv) {
    options *o = &s->options;
    bl_value parsed = options_parse(argc, argv, o);
    if (bl_failed(parsed))
        return fail("%s (see --help)", bl_message(parsed));
    if (o->help)
        write_help(stdout);
    else if (o->version)
        printf("batchlift-coverage %s\n", bl_version());
    if (o->help || o->version)
        return BL_NONE;
    if (o->signature) {
        bl_value lines = bl_op_signature(in_aten_spelling(o->signature));
        if (!bl_failed(lines))
            puts(bl_as_string(lines));
        return lines;
    }
    o->settings.jobs.progress = isatty(STDERR_FILENO);
    TRY(read_inputs(s, argv[0]));
    TRY(run_trackers(s));
    if (o->wants_report)
        TRY(o->output ? write_file(o->output, write_reports, s) : write_reports(stdout, s));
    fflush(stdout);
    if (s->baseline)
        s->findings +=
            write_diff(o->wants_report && !o->output ? stderr : stdout, s->reports, s->baseline);
    tell_findings(s);
    return BL_NONE;
}

int main(int argc, char **argv) {
    /* The samples are tiny, and the cores go to the workers. */
    setenv("OMP_NUM_THREADS", "1", 1);
    setenv("MKL_NUM_THREADS", "1", 1);
    setenv("NVIDIA_TF32_OVERRIDE", "0", 1); /* the tolerances are for true float32 */
    json_set_alloc_funcs(allocate_or_exit, free);

    bl_scope scope = bl_enter();
    session s = {.names = json_array(), .unknown = json_array()};
    bl_value result = run(&s, argc, argv);
    if (!bl_failed(result) && (fflush(stdout) != 0 || ferror(stdout)))
        result = fail_on_file("write", "to standard output");
    int status = bl_failed(result) ? EXIT_TROUBLE : s.findings ? EXIT_FINDINGS : EXIT_SUCCESS;
    if (bl_failed(result))
        complain(bl_message(result));
    for (size_t i = 0; i < s.count; i++) {
        json_decref(s.reports[i].rows);
        json_decref(s.reports[i].failures);
    }
    json_decref(s.names);
    json_decref(s.unknown);
    json_decref(s.baseline);
    bl_leave(scope, BL_NONE);
    return status;
}
