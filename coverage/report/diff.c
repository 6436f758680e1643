#include "coverage/report/diff.h"

#include "coverage/command/files.h"

#include <string.h>

static bl_value index_rows(const tracker *t, const json_t *old, json_t *by_name) {
    const char *kind = cell_text(old, "tracker");
    if (*kind && strcmp(kind, t->name) != 0)
        return fail("it is from the %s tracker, not the %s tracker", kind, t->name);
    const json_t *rows = json_object_get(old, t->rows_key);
    if (json_array_size(rows) == 0)
        return fail("it has no list of \"%s\"; write it with --format json", t->rows_key);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        const char *name = json_string_value(json_object_get(row, "name"));
        if (!name || !json_is_boolean(json_object_get(row, t->done_key)))
            return fail("row %zu needs a \"name\", and true or false for \"%s\"", i + 1,
                        t->done_key);
        if (json_object_get(by_name, row_id(row)))
            return fail("%s is there twice", name);
        json_object_set(by_name, row_id(row), row);
    }
    return BL_NONE;
}

bl_value baseline_read(const tracker *t, const char *path, json_t **rows) {
    json_t *old = NULL;
    TRY(file_read_json(path, &old));
    *rows = json_object();
    bl_value result = index_rows(t, old, *rows);
    json_decref(old);
    return bl_failed(result) ? fail_within(result, "%s", path) : result;
}

typedef struct changes {
    FILE *file;
    const column *columns[MAX_COLUMNS];
    size_t count, gained, lost;
} changes;

/* Either row may be NULL. */
static void compare_rows(changes *found, const tracker *t, const json_t *old, const json_t *now) {
    for (size_t k = 0; k < found->count; k++) {
        const column *c = found->columns[k];
        bool is = cell_is_tick(now, c);
        if (!c->ticked || cell_is_tick(old, c) == is)
            continue;
        *(is ? &found->gained : &found->lost) += 1;
        const char *state = cell_text(now, c->ticks[0] ? c->key : t->state_key);
        state = now ? state : "no longer a row";
        fprintf(found->file, "%-6s  %s: %s", is ? "gained" : "lost", row_id(now ? now : old),
                c->title);
        fprintf(found->file, is || !*state ? "%.0s\n" : " (%s)\n", state);
    }
}

size_t write_diff(FILE *file, const report *r, json_t *baseline) {
    changes found = {.file = file};
    found.count = report_columns(r, found.columns);
    json_t *gone = json_copy(baseline), *row;
    size_t i;
    json_array_foreach(r->rows, i, row) {
        compare_rows(&found, r->tracker, json_object_get(baseline, row_id(row)), row);
        json_object_del(gone, row_id(row));
    }
    const char *name;
    json_object_foreach(gone, name, row) {
        if (!r->partial)
            compare_rows(&found, r->tracker, row, NULL);
    }
    json_decref(gone);
    fprintf(file, "%zu gained, %zu lost\n", found.gained, found.lost);
    return found.lost;
}
