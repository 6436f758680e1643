/* Reads a list of op names as people type, paste or export one. */
#include "coverage/command/files.h"
#include "coverage/command/selection.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { MAX_ROWS_TO_HEADER = 6 };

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

/* Comments, and the arguments of a call or a schema such as "add.Tensor(Tensor self)". */
static void blank_remarks(char *text) {
    static const char *const starts[] = {"#", "//", "->"};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        for (char *at = strstr(text, starts[i]); at; at = strstr(at, starts[i]))
            memset(at, ' ', strcspn(at, "\r\n"));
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
    static const char separators[] = " \t\r\n\f\v,;|\"'`[](){}";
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

/* Where the names are. A plain list is a table with one column, no delimiter and no header. */
typedef struct name_column {
    bool titled;
    char delimiter;
    size_t position;
} name_column;

typedef struct cell {
    char *start, *end;
} cell;

/* As in CSV, a cell that is wholly in quotes may hold delimiters and line breaks. Any other quote,
 * such as an inch or a ditto mark, is an ordinary character. */
static cell cell_at(char *start, char delimiter) {
    const char ends[] = {'\r', '\n', delimiter, '\0'};
    char *at = start + (delimiter == '|' ? 0 : strspn(start, " "));
    while (*at == '"' && (at = strchr(at + 1, '"'))) {
        at += 1 + strspn(at + 1, " ");
        if (strchr(ends, *at))
            return (cell){start, at};
    }
    return (cell){start, start + strcspn(start, ends)};
}

static bool ends_row(cell c) {
    return strchr("\r\n", *c.end) != NULL;
}

static bool is_title(cell c) {
    static const char *const titles[] = {"op",       "ops",       "op name", "op_name",
                                         "operator", "operators", "name"};
    const char *text = c.start + strspn(c.start, " \"'");
    for (size_t i = 0; i < COUNT_OF(titles); i++) {
        size_t length = strlen(titles[i]);
        if (strncasecmp(text, titles[i], length) == 0 &&
            text + length + strspn(text + length, " \"'") == c.end)
            return true;
    }
    return false;
}

/* A header with a single cell counts only as the first row. */
static name_column column_in_header(char *row, bool first) {
    if (is_title(cell_at(row, '\0')))
        return (name_column){.titled = first};
    for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
        name_column column = {true, *delimiter};
        cell c = cell_at(row, *delimiter);
        for (; !is_title(c) && !ends_row(c); column.position++)
            c = cell_at(c.end + 1, *delimiter);
        if (is_title(c))
            return column;
    }
    return (name_column){0};
}

/* Cuts the first row off `*text`, and returns its cell in the column, which may be empty. */
static char *take_row(char **text, name_column column) {
    cell c = cell_at(*text, column.delimiter), wanted = c;
    size_t position = 0;
    while (!ends_row(c)) {
        c = cell_at(c.end + 1, column.delimiter);
        if (++position == column.position)
            wanted = c;
    }
    if (position < column.position)
        wanted.start = wanted.end;
    *text = c.end + (*c.end != '\0');
    *wanted.end = '\0';
    return column.titled ? trimmed(wanted.start, " \"'") : wanted.start;
}

/* A blank line, a code fence or a comment, but no row that opens with "#N/A" or "#DIV/0!". */
static bool is_skipped(const char *line) {
    line += strspn(line, " \t");
    if (*line != '#')
        return strchr("\r\n", *line) || strncmp(line, "```", 3) == 0;
    char after = line[strspn(line, "#ABCDEFGHIJKLMNOPQRSTUVWXYZ/0")];
    return after != '!' && after != '?' && strncmp(line, "#N/A", 4) != 0;
}

bl_value parse_op_list(const char *bytes, size_t size, json_t *names) {
    char *text = NULL;
    TRY(text_from_bytes(bytes, size, &text));
    blank_decorations(text);
    name_column column = {0};
    for (size_t number = 0; *(text += strspn(text, "\r\n"));) {
        if (is_skipped(text)) {
            text += strcspn(text, "\r\n");
        } else if (!column.titled && number++ < MAX_ROWS_TO_HEADER &&
                   (column = column_in_header(text, number == 1)).titled) {
            take_row(&text, column);
            json_array_clear(names); /* they were the table's title */
        } else {
            TRY(add_names(take_row(&text, column), names));
        }
    }
    return json_array_size(names) ? BL_NONE : fail("it has no op names");
}

/* A pipe is not looked into, since that would use up its start. */
static bool is_zip_file(const char *path) {
    struct stat status;
    char start[4] = {0};
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "rb") : NULL;
    bool is_zip = file && fread(start, 1, 4, file) == 4 && memcmp(start, "PK\3\4", 4) == 0;
    if (file)
        fclose(file);
    return is_zip;
}

bl_value read_op_list(const char *path, json_t *names) {
    if (is_zip_file(path)) {
        bl_value result = read_model_ops(path, names);
        return bl_failed(result)
                   ? fail_within(result, "%s is not text, and no model that can be read", path)
                   : result;
    }
    char *bytes = NULL;
    size_t size = 0;
    TRY(file_read(path, &bytes, &size));
    bl_value result = parse_op_list(bytes, size, names);
    return bl_failed(result) ? fail_within(result, "%s", path) : result;
}
