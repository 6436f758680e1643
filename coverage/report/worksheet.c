#include "coverage/report/worksheet.h"

#include <string.h>

/* The most characters that a cell may hold. */
enum { LONGEST_TEXT = 32767 };

#define FILL(rgb)                                                                                  \
    "<fill><patternFill patternType=\"solid\"><fgColor rgb=\"" rgb "\"/></patternFill></fill>"
#define MARK(rgb) "<dxf><fill><patternFill><bgColor rgb=\"" rgb "\"/></patternFill></fill></dxf>"
#define STYLE(font, fill, more)                                                                    \
    "<xf numFmtId=\"0\" fontId=\"" #font "\" fillId=\"" #fill "\" borderId=\"0\" xfId=\"0\""       \
    " applyFont=\"1\" applyFill=\"1\"" more "/>"

/* clang-format off */
const char worksheet_styles[] =
    "<styleSheet " SPREADSHEET_XMLNS ">"
    "<fonts count=\"2\"><font><sz val=\"10\"/><name val=\"Arial\"/></font>"
    "<font><b/><sz val=\"10\"/><name val=\"Arial\"/></font></fonts>"
    "<fills count=\"4\"><fill><patternFill patternType=\"none\"/></fill>"
    "<fill><patternFill patternType=\"gray125\"/></fill>" FILL("FFE3E8EF") FILL("FFFFF2CC") "</fills>"
    "<borders count=\"1\"><border><left/><right/><top/><bottom/><diagonal/></border></borders>"
    "<cellStyleXfs count=\"1\"><xf numFmtId=\"0\" fontId=\"0\" fillId=\"0\" borderId=\"0\"/>"
    "</cellStyleXfs><cellXfs count=\"6\">"
    STYLE(0, 0, "") STYLE(1, 2, "") STYLE(1, 0, "") STYLE(0, 3, "") STYLE(0, 0, " quotePrefix=\"1\"")
    "<xf numFmtId=\"0\" fontId=\"1\" fillId=\"2\" borderId=\"0\" xfId=\"0\" applyFont=\"1\""
    " applyFill=\"1\" applyAlignment=\"1\"><alignment horizontal=\"right\"/></xf>"
    "</cellXfs>"
    "<cellStyles count=\"1\"><cellStyle name=\"Normal\" xfId=\"0\" builtinId=\"0\"/></cellStyles>"
    "<dxfs count=\"1\">" MARK("FFD4EDDA") "</dxfs></styleSheet>";
/* clang-format on */

/* XML cannot hold most control characters, nor U+FFFE and U+FFFF. A spreadsheet reads "_x0041_" as
 * the character with that code, unless its first underscore is itself written so. */
static void write_xml_bytes(FILE *file, const char *text, size_t size) {
    for (const char *end = text + size; text < end; text++) {
        bool forbidden =
            strncmp(text, "\xEF\xBF\xBE", 3) == 0 || strncmp(text, "\xEF\xBF\xBF", 3) == 0;
        bool like_escape = strncmp(text, "_x", 2) == 0 &&
                           strspn(text + 2, "0123456789abcdefABCDEF") == 4 && text[6] == '_';
        if (forbidden || (unsigned char)*text < ' ')
            fputc('?', file);
        else if (like_escape)
            fputs("_x005F_", file);
        else if (strchr("<>&\"", *text))
            fprintf(file, "&#%d;", *text);
        else
            fputc(*text, file);
        text += forbidden ? 2 : 0;
    }
}

void write_xml_text(FILE *file, const char *text) {
    write_xml_bytes(file, text, strlen(text));
}

void begin_sheet(FILE *file, const size_t *widths, size_t count, bool freeze_first_line) {
    fputs("<worksheet " SPREADSHEET_XMLNS "><sheetViews><sheetView workbookViewId=\"0\">", file);
    if (freeze_first_line)
        fputs("<pane ySplit=\"1\" topLeftCell=\"A2\" activePane=\"bottomLeft\" state=\"frozen\"/>",
              file);
    fputs("</sheetView></sheetViews><cols>", file);
    for (size_t k = 0; k < count; k++)
        fprintf(file, "<col min=\"%zu\" max=\"%zu\" width=\"%zu\" customWidth=\"1\"/>", k + 1,
                k + 1, widths[k]);
    fputs("</cols><sheetData>", file);
}

static void begin_cell(FILE *file, int letter, size_t line, cell_style style, const char *type) {
    fprintf(file, "<c r=\"%c%zu\" s=\"%d\" t=\"%s\">", letter, line, (int)style, type);
}

void write_text_cell(FILE *file, int letter, size_t line, cell_style style, const char *text) {
    bool like_formula = style == STYLE_PLAIN && *text && strchr("=+-@", *text);
    size_t size = strnlen(text, LONGEST_TEXT);
    while (size > 0 && (text[size] & 0xC0) == 0x80) /* not in the middle of a character */
        size--;
    begin_cell(file, letter, line, like_formula ? STYLE_QUOTED : style, "inlineStr");
    fputs("<is><t xml:space=\"preserve\">", file);
    write_xml_bytes(file, text, size);
    fputs("</t></is></c>", file);
}

void write_cell(FILE *file, int letter, size_t line, cell_style style, const json_t *value) {
    if (json_is_string(value)) {
        write_text_cell(file, letter, line, style, json_string_value(value));
    } else if (json_is_boolean(value)) {
        begin_cell(file, letter, line, style, "b");
        fprintf(file, "<v>%d</v></c>", json_is_true(value));
    } else if (json_is_integer(value)) {
        begin_cell(file, letter, line, style, "n");
        fprintf(file, "<v>%s</v></c>", value_text(value));
    }
}

void write_formula_cell(FILE *file, int letter, size_t line, cell_style style, const char *formula,
                        const json_t *result) {
    begin_cell(file, letter, line, style, "n");
    fputs("<f>", file);
    write_xml_text(file, formula);
    fprintf(file, "</f><v>%s</v></c>", value_text(result));
}
