#include "coverage/command/selection.h"

#include "ops/catalog.h"
#include "ops/nearest.h"

#include <regex.h>
#include <string.h>
#include <strings.h>

bl_value select_matching(json_t *rows, const char *pattern) {
    regex_t regex;
    int error = regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB);
    if (error) {
        char why[128];
        regerror(error, &regex, why, sizeof why);
        return fail("\"%s\" is no regular expression: %s", pattern, why);
    }
    for (size_t i = json_array_size(rows); i-- > 0;) {
        if (regexec(&regex, cell_text(json_array_get(rows, i), "name"), 0, NULL, 0) != 0)
            json_array_remove(rows, i);
    }
    regfree(&regex);
    return BL_NONE;
}

/* What comes before an op's name in C, C++, Python and profiles, and what ATen has in its place. */
static const char *const prefixes[][2] = {
    {"torch.", ""},
    {"torch::", ""},
    {"ops.", ""},
    {"_ops.", ""},
    {"aten::", ""},
    {"aten.", ""},
    {"at::", ""},
    {"bl_", ""},
    {"Tensor.", ""},
    {"nn.", ""},
    {"functional.", ""},
    {"F.", ""},
    {"fft.", "fft_"},
    {"linalg.", "linalg_"},
    {"special.", "special_"},
};

const char *in_aten_spelling(const char *name) {
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        size_t length = strlen(prefixes[i][0]);
        if (strncasecmp(name, prefixes[i][0], length) == 0 && name[length]) {
            bl_value shorter = format_string("%s%s", prefixes[i][1], name + length);
            return in_aten_spelling(bl_as_string(shorter));
        }
    }
    return name;
}

/* "add" stands for all its overloads, and "sum.default" for the one that has no name. */
static bool stands_for(const char *name, const char *row) {
    size_t length = strlen(name), row_length = strlen(row);
    if (length > row_length)
        return strncasecmp(name, row, row_length) == 0 && !strchr(row, '.') &&
               strcasecmp(name + row_length, ".default") == 0;
    return strncasecmp(name, row, length) == 0 && (row[length] == '\0' || row[length] == '.');
}

/* A new list of the rows' names, or of their parts before the dot. */
static json_t *names_of(const json_t *rows, bool stems) {
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const char *name = cell_text(json_array_get(rows, i), "name");
        json_array_append_new(names, json_stringn(name, strcspn(name, stems ? "." : "")));
    }
    return names;
}

static bl_value suggestion(const char *name, const json_t *rows) {
    json_t *names = names_of(rows, !strchr(name, '.'));
    nearest_name nearest = {.wanted = name};
    for (size_t i = 0; i < json_array_size(names); i++)
        nearest_consider(&nearest, json_string_value(json_array_get(names, i)));
    bl_value text =
        nearest.found ? format_string("the nearest name is %s", nearest.found) : bl_string("");
    json_decref(names);
    return text;
}

static json_t *unknown_row(const tracker *t, const json_t *rows, const char *typed) {
    const char *name = in_aten_spelling(typed);
    json_t *row = json_object();
    set_text(row, "name", typed);
    set_text(row, t->group_key, "not listed");
    json_object_set_new(row, t->done_key, json_false());
    bool exists = op_named(name) || op_overloads(name);
    if (t->state_key)
        set_text(row, t->state_key, exists ? "no row" : "unknown op");
    bl_value reason = exists ? bl_string("libtorch has this op, but the tracker has no row for it")
                             : suggestion(name, rows);
    set_text(row, t->reason_key ? t->reason_key : "reason", bl_as_string(reason));
    return row;
}

/* Adds the rows that a name stands for to `selected`, and says whether there are any. */
static bool add_rows(json_t *rows, const char *typed, json_t *selected) {
    bl_scope scope = bl_enter();
    const char *name = in_aten_spelling(typed);
    bool found = false;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        if (stands_for(name, cell_text(row, "name"))) {
            json_object_set(selected, row_id(row), row);
            found = true;
        }
    }
    bl_leave(scope, BL_NONE);
    return found;
}

bl_value select_listed(const tracker *t, json_t *rows, const json_t *names, json_t *unknown) {
    /* Objects keep their order and hold each name once. */
    json_t *selected = json_object(), *missing = json_object(), *item;
    bool too_many = false;
    for (size_t n = 0; n < json_array_size(names) && !too_many; n++) {
        const char *typed = value_text(json_array_get(names, n));
        if (!add_rows(rows, typed, selected))
            json_object_set_new(missing, typed, json_true());
        too_many = json_object_size(missing) > MAX_UNKNOWN_NAMES;
    }
    const char *name;
    json_object_foreach(missing, name, item) {
        if (!too_many)
            json_array_append_new(unknown, unknown_row(t, rows, name));
    }
    json_array_clear(rows);
    json_object_foreach(selected, name, item) {
        json_array_append(rows, item);
    }
    json_decref(selected);
    json_decref(missing);
    return too_many ? fail("more than %d of the listed names are no ops", MAX_UNKNOWN_NAMES)
                    : BL_NONE;
}
