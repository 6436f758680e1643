/* The page: page.html, with the reports as JSON in place of its marker. */
#include "coverage/command/files.h"
#include "coverage/report/formats.h"

#include <string.h>

#define MARKER "\"REPORTS\""

static json_t *texts_of(const char *const *texts, size_t most) {
    json_t *list = json_array();
    for (size_t i = 0; i < most && texts[i]; i++)
        json_array_append_new(list, json_string(texts[i]));
    return list;
}

static json_t *described(const report *r) {
    const tracker *t = r->tracker;
    const column *shown[MAX_COLUMNS];
    json_t *columns = json_array(), *totals = json_array();
    for (size_t k = 0, count = report_columns(r, shown); k < count; k++) {
        const column *c = shown[k];
        json_array_append_new(columns, json_pack("{sssssbso}", "key", c->key, "title", c->title,
                                                 "ticked", c->ticked, "ticks",
                                                 texts_of(c->ticks, COUNT_OF(c->ticks))));
    }
    for (const total *sum = t->totals; sum < t->totals + MAX_TOTALS && sum->title; sum++)
        json_array_append_new(totals, json_pack("{ssso}", "title", sum->title, "without",
                                                texts_of(sum->without, COUNT_OF(sum->without))));
    return json_pack("{ss ss ss so so so sO ss ss ss? ss? sb}", "name", t->name, "title", t->title,
                     "about", t->about, "columns", columns, "totals", totals, "groups",
                     report_groups(r), "rows", r->rows, "groupKey", t->group_key, "doneKey",
                     t->done_key, "switchKey", t->switch_key, "switchTitle", t->switch_title,
                     "switched", r->switched);
}

/* No "</script>" or "<!--" in a user's text may reach the HTML parser. */
static int write_script_safe(const char *bytes, size_t size, void *file) {
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] == '<')
            fputs("\\u003c", file);
        else
            fputc(bytes[i], file);
    }
    return 0;
}

bl_value write_html(FILE *file, const document *d) {
    char *page = NULL;
    size_t size = 0;
    TRY(file_read(data_path("report/page.html"), &page, &size));
    const char *marker = strstr(page, MARKER);
    if (!marker)
        return fail("%s has no place for the reports", data_path("report/page.html"));
    json_t *reports = json_array();
    for (size_t i = 0; i < d->count; i++)
        json_array_append_new(reports, described(&d->reports[i]));
    json_t *data = document_origin(d);
    json_object_set_new(data, "reports", reports);
    fwrite(page, 1, (size_t)(marker - page), file);
    int status = json_dump_callback(data, write_script_safe, file, JSON_COMPACT);
    fputs(marker + strlen(MARKER), file);
    json_decref(data);
    return status == 0 ? BL_NONE : OUT_OF_MEMORY;
}
