/* What follows from a tracker's rows. */
#include "coverage/trackers/tracker.h"

#include <string.h>

const char *value_text(const json_t *cell) {
    if (json_is_boolean(cell))
        return json_is_true(cell) ? "TRUE" : "FALSE";
    if (json_is_integer(cell))
        return bl_as_string(format_string("%" JSON_INTEGER_FORMAT, json_integer_value(cell)));
    return json_is_string(cell) ? json_string_value(cell) : "";
}

const char *cell_text(const json_t *row, const char *key) {
    return value_text(key ? json_object_get(row, key) : NULL);
}

const char *row_id(const json_t *row) {
    return cell_text(row, json_object_get(row, "id") ? "id" : "name");
}

json_t *text_cell(const char *text) {
    json_t *cell = json_string(text);
    if (cell)
        return cell;
    size_t length = strlen(text);
    char *plain = scratch(length + 1, 1);
    for (size_t i = 0; plain && i < length; i++)
        plain[i] = (unsigned char)text[i] < 0x80 ? text[i] : '?';
    return json_string(plain);
}

void set_text(json_t *row, const char *key, const char *text) {
    if (*text)
        json_object_set_new(row, key, text_cell(text));
}

static bool is_among(const char *text, const char *const *texts, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (texts[i] && strcmp(texts[i], text) == 0)
            return true;
    }
    return false;
}

bool cell_is_tick(const json_t *row, const column *c) {
    const json_t *cell = json_object_get(row, c->key);
    if (json_is_string(cell))
        return is_among(json_string_value(cell), c->ticks, COUNT_OF(c->ticks));
    return json_is_true(cell) || json_is_integer(cell);
}

bool total_includes(const total *t, const char *group) {
    return !is_among(group, t->without, COUNT_OF(t->without));
}

size_t report_columns(const report *r, const column *shown[MAX_COLUMNS]) {
    size_t count = 0;
    for (size_t k = 0; k < MAX_COLUMNS && r->tracker->columns[k].key; k++) {
        const column *c = &r->tracker->columns[k];
        bool used = !c->optional;
        for (size_t i = 0; !used && i < json_array_size(r->rows); i++)
            used = json_object_get(json_array_get(r->rows, i), c->key) != NULL;
        if (used)
            shown[count++] = c;
    }
    return count;
}

static bool is_counted(const report *r, const json_t *row) {
    const char *key = r->tracker->switch_key;
    return !(r->switched && key && json_is_true(json_object_get(row, key)));
}

static void add_to(json_t *counts, const char *key, json_int_t amount) {
    json_int_t sum = json_integer_value(json_object_get(counts, key)) + amount;
    json_object_set_new(counts, key, json_integer(sum));
}

static json_t *line_named(json_t *lines, const char *name) {
    for (size_t i = 0; i < json_array_size(lines); i++) {
        if (strcmp(cell_text(json_array_get(lines, i), "name"), name) == 0)
            return json_array_get(lines, i);
    }
    json_array_append_new(lines, json_pack("{sssisi}", "name", name, "implemented", 0, "total", 0));
    return json_array_get(lines, json_array_size(lines) - 1);
}

json_t *report_groups(const report *r) {
    const tracker *t = r->tracker;
    json_t *groups = json_array();
    for (const char *const *name = t->groups; name && *name; name++)
        line_named(groups, *name);
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        const json_t *row = json_array_get(r->rows, i);
        json_t *group = line_named(groups, cell_text(row, t->group_key));
        if (is_counted(r, row)) {
            add_to(group, "total", 1);
            add_to(group, "implemented", json_is_true(json_object_get(row, t->done_key)));
        }
    }
    return groups;
}

json_t *report_totals(const report *r) {
    json_t *groups = report_groups(r), *totals = json_array();
    for (size_t k = 0; k < MAX_TOTALS && r->tracker->totals[k].title; k++) {
        const total *t = &r->tracker->totals[k];
        json_t *sum = line_named(totals, t->title);
        for (size_t i = 0; i < json_array_size(groups); i++) {
            const json_t *group = json_array_get(groups, i);
            if (!total_includes(t, cell_text(group, "name")))
                continue;
            add_to(sum, "implemented", json_integer_value(json_object_get(group, "implemented")));
            add_to(sum, "total", json_integer_value(json_object_get(group, "total")));
        }
    }
    json_decref(groups);
    return totals;
}

json_t *report_tally(const report *r, const char *key) {
    json_t *tally = json_object();
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        const json_t *row = json_array_get(r->rows, i);
        if (is_counted(r, row) && *cell_text(row, key))
            add_to(tally, cell_text(row, key), 1);
    }
    return tally;
}
