/* Reads a list of op names as people type, paste or export one. */
#include "coverage/command/files.h"
#include "coverage/command/selection.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

enum { MAX_LINES_TO_HEADER = 6 };

/* What pasting brings along: byte order marks, odd spaces, curly quotes, bullets, the end of a DOS
 * file, bold type, and a terminal's colour codes, such as "\033[1;31m". */
static void blank_decorations(char *text) {
    static const char *const marks[] = {"\uFEFF", "\u00A0", "\u200B", "\u202F", "\u3000", "\u2018",
                                        "\u2019", "\u201C", "\u201D", "\u2022", "\x1A",   "**"};
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        for (char *at = strstr(text, marks[i]); at; at = strstr(at, marks[i]))
            memset(at, ' ', strlen(marks[i]));
    }
    for (char *at = strstr(text, "\033["); at; at = strstr(at, "\033[")) {
        size_t length = 2 + strspn(at + 2, "0123456789;");
        memset(at, ' ', length + (at[length] == 'm'));
    }
}

/* Cuts off a comment, and the arguments of a call or a schema such as "add.Tensor(Tensor self)". */
static void blank_remarks(char *text) {
    static const char *const starts[] = {"#", "//", "->"};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        char *cut = strstr(text, starts[i]);
        if (cut)
            *cut = '\0';
    }
    int depth = 0;
    for (char *at = text; *at; at++) {
        depth += *at == '(' && (depth > 0 || (at > text && at[-1] != ' '));
        if (depth > 0) {
            depth -= *at == ')';
            *at = ' ';
        }
    }
}

static char *trimmed(char *text, const char *padding) {
    text += strspn(text, padding);
    for (size_t end = strlen(text); end > 0 && strchr(padding, text[end - 1]); end--)
        text[end - 1] = '\0';
    return text;
}

static bl_value add_name(const char *name, json_t *names) {
    if (strlen(name) > MAX_NAME_LENGTH)
        return fail("\"%.20s...\" is no op name: it is over %d bytes", name, MAX_NAME_LENGTH);
    if (json_array_size(names) == MAX_LISTED_NAMES)
        return fail("the limit is %d names", MAX_LISTED_NAMES);
    json_array_append_new(names, text_cell(name));
    return BL_NONE;
}

/* A bullet, a rule, or a number beside the name. */
static bool is_filler(const char *word) {
    const char *filling = isdigit((unsigned char)*word) ? "0123456789+-.:%eE" : "0123456789+-*=.:>";
    return word[strspn(word, filling)] == '\0';
}

static bl_value add_names(char *text, json_t *names) {
    static const char separators[] = " \t\f\v,;|\"'`[](){}";
    /* Words picked out of a formula or of markup would mean nothing: it is reported as it is. */
    text = trimmed(text, " \t");
    if (*text && strchr("=+-@<", *text) && text[1] != ' ' && text[strspn(text, "=+-:| ")])
        return add_name(text, names);
    blank_remarks(text);
    char *rest = NULL;
    for (char *word = strtok_r(text, separators, &rest); word;
         word = strtok_r(NULL, separators, &rest)) {
        if (!is_filler(word))
            TRY(add_name(word, names));
    }
    return BL_NONE;
}

/* Cuts the first cell off `*line`, which is NULL after the last. */
static char *next_cell(char **line, char delimiter) {
    char *cell = *line, *at = cell;
    for (bool quoted = false; *at && (quoted || *at != delimiter); at++)
        quoted ^= *at == '"';
    *line = *at ? at + 1 : NULL;
    *at = '\0';
    return trimmed(cell, " \"'");
}

/* Where a table has its names; `delimiter` is 0 for a file that is no table. */
typedef struct name_column {
    char delimiter;
    size_t position;
} name_column;

/* A header with a single cell counts only as the first line. */
static name_column column_in_header(const char *line, bool first) {
    static const char *const titles[] = {"op",       "ops",       "op name", "op_name",
                                         "operator", "operators", "name"};
    const char *mark = strpbrk(line, ",;\t|");
    name_column found = {mark ? *mark : '\n'};
    char *rest = mark || first ? scratch(strlen(line) + 1, 1) : NULL;
    if (rest)
        memcpy(rest, line, strlen(line) + 1);
    for (; rest; found.position++) {
        const char *cell = next_cell(&rest, found.delimiter);
        for (size_t i = 0; i < COUNT_OF(titles); i++) {
            if (strcasecmp(cell, titles[i]) == 0)
                return found;
        }
    }
    return (name_column){0};
}

static char *cell_in(char *line, name_column column) {
    for (size_t i = 0; line && i < column.position; i++)
        next_cell(&line, column.delimiter);
    return line ? next_cell(&line, column.delimiter) : NULL;
}

bl_value parse_op_list(const char *bytes, size_t size, json_t *names) {
    char *text = NULL, *rest = NULL;
    TRY(text_from_bytes(bytes, size, &text));
    blank_decorations(text);
    name_column column = {0};
    size_t number = 0;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        const char *start = line + strspn(line, " \t");
        if (*start == '\0' || *start == '#' || strncmp(start, "```", 3) == 0)
            continue;
        if (!column.delimiter && number++ < MAX_LINES_TO_HEADER) {
            column = column_in_header(line, number == 1);
            if (column.delimiter) {
                json_array_clear(names); /* they were the table's title */
                continue;
            }
        }
        char *cell = column.delimiter ? cell_in(line, column) : line;
        if (cell)
            TRY(add_names(cell, names));
    }
    return json_array_size(names) ? BL_NONE : fail("it has no op names");
}

bl_value read_op_list(const char *path, json_t *names) {
    char *bytes = NULL;
    size_t size = 0;
    TRY(file_read(path, &bytes, &size));
    bl_value result = parse_op_list(bytes, size, names);
    return bl_failed(result) ? fail_within(result, "%s", path) : result;
}
