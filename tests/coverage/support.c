#include "tests/coverage/support.h"

#include "coverage/command/selection.h"
#include "coverage/trackers/samples.h"
#include "io/file.h"

#include <dirent.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[PATH_MAX];

static void remove_folder(void) {
    DIR *files = opendir(folder);
    for (struct dirent *entry; files && (entry = readdir(files));)
        unlinkat(dirfd(files), entry->d_name, 0);
    if (files)
        closedir(files);
    rmdir(folder);
}

const char *temporary_path(const char *name) {
    if (!*folder) {
        const char *root = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/batchlift-XXXXXX", root ? root : "/tmp");
        ck_assert(mkdtemp(folder));
        atexit(remove_folder);
    }
    return bl_as_string(format_string("%s/%s", folder, name));
}

const char *temporary_file(const char *name, const char *content) {
    assert_ok(write_file_bytes(temporary_path(name), content, strlen(content)));
    return temporary_path(name);
}

const char *tool_path(const char *name) {
    char program[PATH_MAX];
    ck_assert(realpath("/proc/self/exe", program));
    return bl_as_string(format_string("%s/../coverage/%s", dirname(program), name));
}

bl_value load_sample_text(const char *text) {
    char *json = scratch(strlen(text) + 1, 1);
    for (size_t i = 0; text[i]; i++)
        json[i] = text[i] == '\'' ? '"' : text[i];
    temporary_file("test.json", json);
    return samples_load(temporary_path(""));
}

const report *batching_report(const char *pattern, const tracker_settings *settings) {
    static report r;
    json_decref(r.rows);
    json_decref(r.failures);
    r = (report){trackers[0], json_array(), json_array(), .partial = true};
    assert_ok(r.tracker->list(r.rows));
    assert_ok(select_matching(r.rows, pattern));
    if (settings)
        assert_ok(r.tracker->check(r.rows, settings, r.failures));
    return &r;
}

const json_t *row_named(const report *r, const char *name) {
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        if (strcmp(cell_text(json_array_get(r->rows, i), "name"), name) == 0)
            return json_array_get(r->rows, i);
    }
    ck_abort_msg("no row for %s", name);
    return NULL;
}
