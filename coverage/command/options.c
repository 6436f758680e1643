#include "coverage/command/options.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const format formats[] = {
    {"summary", NULL, write_summary, true},
    {"table", ".txt", write_table},
    {"csv", ".csv", write_csv},
    {"json", ".json", write_json},
    {"md", ".md", write_markdown},
    {"xlsx", ".xlsx", write_xlsx, true},
    {"html", ".html", write_html, true},
};

void write_help(FILE *file) {
    fputs("Usage: batchlift-coverage [TRACKER] [OPTION]...\n"
          "Runs a small sample of each op through Batchlift, and reports what works.\n"
          "With no tracker, prints the summary of each.\n\nTrackers:\n",
          file);
    for (const tracker *const *t = trackers; *t; t++)
        fprintf(file, "  %-23s%s\n", (*t)->name, (*t)->title);
    fputs(
        "\nOptions:\n"
        "  -f, --format FORMAT    summary, table, csv, json, md, xlsx or html; the last two hold\n"
        "                         every tracker (default: by the output's extension, or table)\n"
        "  -o, --output FILE      write to FILE, replacing it only once the report is complete\n"
        "  --ignore-composites    leave the composite ops out of the batching summary\n"
        "  --only REGEX           only the rows whose name matches, as in '^(add|sub)'\n"
        "  --ops FILE             only the ops named in FILE ('-' for standard input), or\n"
        "                         called by the exported model in it\n"
        "  --diff OLD.json        list what was gained and lost since an earlier JSON report\n"
        "  --derivatives          also check second derivatives, and all at special points\n"
        "  --no-special-points    with --derivatives, leave the special points out\n"
        "  --no-derivatives       check batching alone\n"
        "  --device DEVICE        run the checks there, as in 'cuda' (default: cpu)\n"
        "  --samples FOLDER       use these samples in place of the tool's own\n"
        "  --models FOLDER        keep the export tracker's models, with inputs and results\n"
        "  -j, --jobs N           check N ops at a time (default: one for each core)\n"
        "  -v, --verbose          also show why derivatives fail, and libtorch's warnings\n"
        "  --signature OP         only show the op's overloads, with their arguments\n"
        "  -h, --help             show this text\n"
        "  --version              show the version\n\n"
        "Exit status: 0; 1 for a wrong result, a bad sample or a loss; 2 for any other failure.\n",
        file);
}

static bl_value choose_tracker(const char *name, options *o) {
    for (const tracker *const *t = trackers; *t; t++) {
        if (strcmp((*t)->name, name) == 0)
            o->tracker = *t;
    }
    return o->tracker ? BL_NONE : fail("there is no tracker \"%s\"", name);
}

static bl_value choose_format(const char *name, options *o) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (strcasecmp(formats[i].name, name) == 0) {
            o->format = &formats[i];
            return BL_NONE;
        }
    }
    return fail("there is no format \"%s\"", name);
}

static bl_value choose_workers(const char *text, options *o) {
    char *end;
    long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > MAX_WORKERS)
        return fail("--jobs takes a number from 1 to %d, not \"%s\"", MAX_WORKERS, text);
    o->settings.jobs.workers = (int)count;
    return BL_NONE;
}

static bl_value take_option(int code, const char *typed, options *o) {
    const struct {
        int code;
        const char **text;
        bool *flag;
    } plain[] = {
        {'o', &o->output},
        {'r', &o->only},
        {'l', &o->ops},
        {'d', &o->baseline},
        {'s', &o->samples},
        {'D', &o->device},
        {'m', &o->settings.models},
        {'g', &o->signature},
        {'c', .flag = &o->switched},
        {'2', .flag = &o->settings.second_order},
        {'0', .flag = &o->settings.no_derivatives},
        {'p', .flag = &o->settings.no_special_points},
        {'v', .flag = &o->verbose},
        {'h', .flag = &o->help},
        {'V', .flag = &o->version},
    };
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        if (plain[i].code != code)
            continue;
        if (plain[i].flag)
            *plain[i].flag = true;
        else if (*plain[i].text)
            return fail("an option is given twice: \"%s\" and \"%s\"", *plain[i].text, optarg);
        else
            *plain[i].text = optarg;
        return BL_NONE;
    }
    if (code == 'f')
        return choose_format(optarg, o);
    if (code == 'j')
        return choose_workers(optarg, o);
    return code == ':' ? fail("%s needs a value", typed) : fail("there is no option %s", typed);
}

static void fill_defaults(options *o) {
    o->wants_report = !o->baseline || o->format || o->output;
    if (o->output && strcmp(o->output, "-") == 0)
        o->output = NULL;
    const char *extension = o->output ? strrchr(o->output, '.') : NULL;
    for (size_t i = 0; !o->format && extension && i < COUNT_OF(formats); i++) {
        if (formats[i].extension && strcasecmp(formats[i].extension, extension) == 0)
            o->format = &formats[i];
    }
    bool needs_one = o->only || o->ops || o->baseline || (o->format && !o->format->holds_all);
    if (!o->tracker && needs_one)
        o->tracker = trackers[0];
    if (!o->format)
        o->format = &formats[o->tracker ? 1 : 0];
    if (!o->device)
        o->device = "cpu";
    o->settings.jobs.noisy = o->verbose;
}

bl_value options_parse(int argc, char **argv, options *o) {
    static const struct option known[] = {
        {"format", required_argument, NULL, 'f'},
        {"output", required_argument, NULL, 'o'},
        {"only", required_argument, NULL, 'r'},
        {"ops", required_argument, NULL, 'l'},
        {"diff", required_argument, NULL, 'd'},
        {"samples", required_argument, NULL, 's'},
        {"device", required_argument, NULL, 'D'},
        {"jobs", required_argument, NULL, 'j'},
        {"ignore-composites", no_argument, NULL, 'c'},
        {"derivatives", no_argument, NULL, '2'},
        {"no-derivatives", no_argument, NULL, '0'},
        {"no-special-points", no_argument, NULL, 'p'},
        {"verbose", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {"models", required_argument, NULL, 'm'},
        {"signature", required_argument, NULL, 'g'},
        {0},
    };
    for (int code; (code = getopt_long(argc, argv, ":f:o:j:vh", known, NULL)) != -1;) {
        const char *typed = argv[optind - 1];
        if (code == '?' && optopt && strncmp(typed, "--", 2) != 0)
            typed = bl_as_string(format_string("-%c", optopt));
        TRY(take_option(code, typed, o));
    }
    if (argc - optind > 1)
        return fail("expected one tracker, not \"%s\" and \"%s\"", argv[optind], argv[optind + 1]);
    if (optind < argc)
        TRY(choose_tracker(argv[optind], o));
    if (o->settings.second_order && o->settings.no_derivatives)
        return fail("--derivatives and --no-derivatives contradict each other");
    fill_defaults(o);
    return BL_NONE;
}
