/* The workbook: a zip archive of XML parts. Sheet 0 is the summary, and sheet i + 1 lists report i.
 *
 * libxlsxwriter would write the parts, and Debian has it. But the scripts take every library from
 * conda-forge, so that they need no root access, and there it was not to be found. */
#include "coverage/report/sheets.h"
#include "coverage/report/worksheet.h"

#include <stdlib.h>
#include <zip.h>

#define SCHEMAS "http://schemas.openxmlformats.org/"
#define RELATIONS SCHEMAS "officeDocument/2006/relationships"
#define RELATIONS_START "<Relationships xmlns=\"" SCHEMAS "package/2006/relationships\">"
#define CONTENT_TYPE(kind)                                                                         \
    "ContentType=\"application/vnd.openxmlformats-officedocument.spreadsheetml." kind "+xml\"/>"

static void write_content_types(FILE *file, const document *d) {
    fputs("<Types xmlns=\"" SCHEMAS "package/2006/content-types\"><Default Extension=\"rels\" "
          "ContentType=\"application/vnd.openxmlformats-package.relationships+xml\"/>"
          "<Default Extension=\"xml\" ContentType=\"application/xml\"/>",
          file);
    fputs("<Override PartName=\"/xl/workbook.xml\" " CONTENT_TYPE("sheet.main"), file);
    fputs("<Override PartName=\"/xl/styles.xml\" " CONTENT_TYPE("styles"), file);
    for (size_t i = 0; i <= d->count; i++)
        fprintf(file,
                "<Override PartName=\"/xl/worksheets/sheet%zu.xml\" " CONTENT_TYPE("worksheet"), i);
    fputs("</Types>", file);
}

static void write_root_relations(FILE *file, const document *d) {
    (void)d;
    fputs(RELATIONS_START "<Relationship Id=\"book\" Type=\"" RELATIONS
                          "/officeDocument\" Target=\"xl/workbook.xml\"/></Relationships>",
          file);
}

static void write_book(FILE *file, const document *d) {
    fputs("<workbook " SPREADSHEET_XMLNS " xmlns:r=\"" RELATIONS
          "\"><bookViews><workbookView/></bookViews><sheets>",
          file);
    for (size_t i = 0; i <= d->count; i++) {
        fputs("<sheet name=\"", file);
        write_xml_text(file, i ? list_name(&d->reports[i - 1]) : SUMMARY_SHEET);
        fprintf(file, "\" sheetId=\"%zu\" r:id=\"sheet%zu\"/>", i + 1, i);
    }
    fputs("</sheets><definedNames>", file);
    for (size_t i = 0; i < d->count; i++) {
        fprintf(file,
                "<definedName name=\"_xlnm._FilterDatabase\" localSheetId=\"%zu\" hidden=\"1\">",
                i + 1);
        write_xml_text(file, list_range(&d->reports[i]));
        fputs("</definedName>", file);
    }
    fputs("</definedNames></workbook>", file);
}

static void write_book_relations(FILE *file, const document *d) {
    fputs(RELATIONS_START "<Relationship Id=\"styles\" Type=\"" RELATIONS
                          "/styles\" Target=\"styles.xml\"/>",
          file);
    for (size_t i = 0; i <= d->count; i++)
        fprintf(file,
                "<Relationship Id=\"sheet%zu\" Type=\"" RELATIONS
                "/worksheet\" Target=\"worksheets/sheet%zu.xml\"/>",
                i, i);
    fputs("</Relationships>", file);
}

static void write_styles(FILE *file, const document *d) {
    (void)d;
    fputs(worksheet_styles, file);
}

static void write_list(FILE *file, const document *d) {
    write_list_sheet(file, d->reports);
}

static bl_value add_part(zip_t *archive, const char *name,
                         void (*write)(FILE *file, const document *d), const document *d) {
    char *bytes = NULL;
    size_t size = 0;
    FILE *part = open_memstream(&bytes, &size);
    if (!part)
        return OUT_OF_MEMORY;
    fputs("<?xml version=\"1.0\" encoding=\"UTF-8\" standalone=\"yes\"?>\n", part);
    write(part, d);
    bool whole = !ferror(part);
    zip_source_t *source =
        fclose(part) == 0 && whole ? zip_source_buffer(archive, bytes, size, 1) : NULL;
    if (!source) {
        free(bytes);
        return OUT_OF_MEMORY;
    }
    if (zip_file_add(archive, name, source, 0) >= 0)
        return BL_NONE;
    zip_source_free(source);
    return fail("cannot make the workbook: %s", zip_strerror(archive));
}

static bl_value add_parts(zip_t *archive, const document *d) {
    TRY(add_part(archive, "[Content_Types].xml", write_content_types, d));
    TRY(add_part(archive, "_rels/.rels", write_root_relations, d));
    TRY(add_part(archive, "xl/workbook.xml", write_book, d));
    TRY(add_part(archive, "xl/_rels/workbook.xml.rels", write_book_relations, d));
    TRY(add_part(archive, "xl/styles.xml", write_styles, d));
    TRY(add_part(archive, "xl/worksheets/sheet0.xml", write_summary_sheet, d));
    for (size_t i = 0; i < d->count; i++) {
        const char *name = bl_as_string(format_string("xl/worksheets/sheet%zu.xml", i + 1));
        TRY(add_part(archive, name, write_list, &(document){&d->reports[i], 1}));
    }
    return BL_NONE;
}

static bl_value fill_archive(zip_source_t *memory, const document *d) {
    zip_t *archive = zip_open_from_source(memory, ZIP_TRUNCATE, NULL);
    if (!archive)
        return OUT_OF_MEMORY;
    zip_source_keep(memory); /* the archive lets go of it when it closes */
    bl_value result = add_parts(archive, d);
    if (!bl_failed(result) && zip_close(archive) != 0)
        result = fail("cannot make the workbook: %s", zip_strerror(archive));
    if (bl_failed(result))
        zip_discard(archive);
    return result;
}

static bl_value copy_out(zip_source_t *memory, FILE *file) {
    zip_int64_t size = zip_source_open(memory);
    char block[1 << 14];
    while (size >= 0 && (size = zip_source_read(memory, block, sizeof block)) > 0)
        fwrite(block, 1, (size_t)size, file);
    zip_source_close(memory);
    return size < 0 ? fail("cannot read the workbook back from memory") : BL_NONE;
}

bl_value write_xlsx(FILE *file, const document *d) {
    zip_source_t *memory = zip_source_buffer_create(NULL, 0, 0, NULL);
    if (!memory)
        return OUT_OF_MEMORY;
    bl_value result = fill_archive(memory, d);
    if (!bl_failed(result))
        result = copy_out(memory, file);
    zip_source_free(memory);
    return result;
}
