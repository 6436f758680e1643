/* The formats, the selection of rows, and the command itself. */
#include "tests/coverage/support.h"

#include "coverage/command/files.h"
#include "coverage/command/options.h"
#include "coverage/command/selection.h"
#include "coverage/report/diff.h"

#include <getopt.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <zip.h>

#define DEVICE "cuda (\"A\" & <B>)"
#define HOSTILE "=1+<b>&\"</script>|"

/* Made-up rows under the batching tracker's columns. */
static report small_report(bool switched) {
    static json_t *rows;
    json_decref(rows);
    rows = json_array();
    const struct {
        const char *name, *category;
        bool composite, done;
    } cells[] = {{"abs", "pool", false, true},
                 {"absolute", "pool", true, true},
                 {"angle", "pool", false, false},
                 {"abs_", "inplace", false, true},
                 {HOSTILE, "conv", false, false}};
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        json_array_append_new(rows, json_pack("{sssssbsbss}", "name", cells[i].name, "category",
                                              cells[i].category, "composite_ad", cells[i].composite,
                                              "implemented", cells[i].done, "batching",
                                              cells[i].done ? "rule" : "loop"));
    return (report){trackers[0], rows, .switched = switched};
}

static const char *content_of(const char *path) {
    char *bytes = NULL;
    size_t size;
    assert_ok(file_read(path, &bytes, &size));
    return bytes;
}

/* Leaves the output in the temporary file "report". */
static const char *written(bl_value (*write)(FILE *file, const document *d), report r) {
    data_set_folder(tool_path("data"));
    FILE *file = fopen(temporary_path("report"), "wb");
    assert_ok(write(file, &(document){&r, 1, DEVICE}));
    fclose(file);
    return content_of(temporary_path("report"));
}

TEST(csv_has_the_summary_beside_the_rows) {
    const char *csv = written(write_csv, small_report(false));
    assert_contains(csv, ",,,Op Name,Op Category,CompositeAD,Has Batching Rule,Runs As,Reason\n"
                         "Ignore Composites,FALSE,,abs,pool,FALSE,TRUE,rule,\n"
                         ",implemented,total,absolute,pool,TRUE,TRUE,rule,\n"
                         "backend,0,0,angle,pool,FALSE,FALSE,loop,\n");
    assert_contains(csv, "\npool,2,3,,");
    assert_contains(csv, "\nout,0,0,,,,,,\nTotal - inplace/out,2,4,,,,,,\nTotal,3,5,,,,,,\n");
    assert_contains(csv, ",\"'=1+<b>&\"\"</script>|\",");
    assert_contains(written(write_csv, small_report(true)), "\nTotal,2,4,");
}

TEST(json_has_the_rows_and_categories) {
    report r = small_report(true);
    json_t *json = json_loads(written(write_json, r), 0, NULL);
    ck_assert(json_equal(json_object_get(json, "ops"), r.rows));
    json_t *pool = json_pack("{sssisi}", "name", "pool", "implemented", 1, "total", 2);
    ck_assert(json_equal(json_array_get(json_object_get(json, "categories"), 23), pool));
    json_decref(pool);
    json_decref(json);
}

TEST(markup_in_a_name_stays_text) {
    assert_contains(written(write_markdown, small_report(false)),
                    "| =1+\\<b\\>\\&\"\\</script\\>\\| |");
    const char *page = written(write_html, small_report(false));
    assert_contains(page, "=1+\\u003cb>&\\\"\\u003c/script>|");
    ck_assert(!strstr(page, "<b>") && !strstr(page, "http"));
}

static const char *workbook_part(const char *name) {
    enum { ROOM = 1 << 16 };
    zip_t *archive = zip_open(temporary_path("report"), ZIP_CHECKCONS, NULL);
    zip_file_t *part = archive ? zip_fopen(archive, name, 0) : NULL;
    char *text = scratch(ROOM + 1, 1);
    ck_assert(part && zip_fread(part, text, ROOM) > 0);
    zip_fclose(part);
    zip_discard(archive);
    return text;
}

/* tests/python/test_workbook.py reads the command's own workbooks with a spreadsheet library. */
TEST(the_workbook_has_formulas_with_their_values) {
    written(write_xlsx, small_report(true));
    const char *summary = workbook_part("xl/worksheets/sheet0.xml");
    assert_contains(summary, "<c r=\"B5\" s=\"3\" t=\"b\"><v>1</v>");
    assert_contains(summary, "<f>SUMPRODUCT(('Batching rules'!$B$2:$B$6=$A30)*(1-(($B$5=TRUE)");
    assert_contains(summary, "<f>SUM(C7:C33)-C32-C33</f><v>3</v>");
    const char *list = workbook_part("xl/worksheets/sheet1.xml");
    assert_contains(list, "<autoFilter ref=\"A1:F6\"/>");
    assert_contains(list, "state=\"frozen\"");
    assert_contains(list, ">=1+&#60;b&#62;&#38;&#34;&#60;/script&#62;|</t>");
}

TEST(text_too_long_for_a_cell_is_cut_between_characters) {
    enum { LETTERS = 16384 }; /* of two bytes each, which is one more than fits */
    char *text = scratch(2 * LETTERS + 1, 1);
    for (size_t i = 0; i < 2 * LETTERS; i++)
        text[i] = "\u00E9"[i % 2];
    report r = small_report(false);
    set_text(json_array_get(r.rows, 0), "reason", text);
    written(write_xlsx, r);
    const char *cut = bl_as_string(format_string(">%s</t>", text + 2));
    ck_assert(strstr(workbook_part("xl/worksheets/sheet1.xml"), cut));
}

TEST(reports_name_their_device) {
    json_t *json = json_loads(written(write_json, small_report(false)), 0, NULL);
    ck_assert_str_eq(cell_text(json, "device"), DEVICE);
    json_decref(json);
    assert_contains(written(write_html, small_report(false)), "cuda (\\\"A\\\" & \\u003cB>)");
    written(write_xlsx, small_report(false));
    assert_contains(workbook_part("xl/worksheets/sheet0.xml"),
                    ">cuda (&#34;A&#34; &#38; &#60;B&#62;)<");
}

TEST(the_formats_serve_any_tracker) {
    static const tracker other = {"other",
                                  "Other's: a title that is too long for a sheet",
                                  "",
                                  {{"name", "operator"},
                                   {"opset", "min_opset", .ticked = true},
                                   {"kind", "Kind"},
                                   {"done", "Done"}},
                                  .group_key = "kind",
                                  .done_key = "done",
                                  .rows_key = "rows",
                                  .groups_key = "kinds",
                                  .totals = {{"All"}},
                                  .csv_columns = 2};
    report both[] = {small_report(false),
                     {&other, json_pack("[{sssisssb}{sssssb}]", "name", "a", "opset", 13, "kind",
                                        "k", "done", 1, "name", "b", "kind", "k", "done", 0)}};
    ck_assert_str_eq(written(write_csv, both[1]), "operator,min_opset\na,13\nb,\n");
    assert_contains(written(write_markdown, both[1]), "| k | 1 | 2 |\n| All | 1 | 2 |");
    assert_contains(written(write_html, both[1]), "\"opset\":13");
    FILE *file = fopen(temporary_path("report"), "wb");
    assert_ok(write_xlsx(file, &(document){both, 2, DEVICE}));
    fclose(file);
    assert_contains(workbook_part("xl/workbook.xml"),
                    "<sheet name=\"Other's, a title that is too lo\" sheetId=\"3\"");
    assert_contains(workbook_part("xl/worksheets/sheet0.xml"),
                    "('Other''s, a title that is too lo'!$D$2:$D$3=TRUE))</f><v>1</v>");
    json_decref(both[1].rows);
}

static const char *joined(const json_t *list, const char *key) {
    bl_value text = bl_string("");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        text = format_string("%s%s%s", bl_as_string(text), i ? " " : "",
                             key ? cell_text(item, key) : value_text(item));
    }
    return bl_as_string(text);
}

/* The rows that a list selects, and after a slash the reasons for its unknown names. */
static bl_value selected_by(const char *bytes, size_t size) {
    const report *r = batching_report("", NULL);
    json_t *names = json_array(), *unknown = json_array();
    bl_value result = parse_op_list(bytes, size, names);
    if (!bl_failed(result)) {
        assert_ok(select_listed(r->tracker, r->rows, names, unknown));
        result = format_string("%s/%s", joined(r->rows, "name"), joined(unknown, "reason"));
    }
    json_decref(names);
    json_decref(unknown);
    return result;
}

#define SELECTED(literal) selected_by(literal, sizeof(literal) - 1)

TEST(op_lists_are_read_however_they_are_typed) {
    const bl_value lists[] = {
        SELECTED("add.Tensor\nlinalg_det.default"),
        SELECTED("\xEF\xBB\xBF"
                 "aten::add.Tensor\r\n\r\n  torch.linalg.det.default \r\n"),
        SELECTED(
            "# mine\r- torch.ops.aten.add.Tensor, 12\r2. `aten.linalg_det.default`\rADD.tensor"),
        SELECTED("[\"add.Tensor\", 'bl_linalg_det.default']"),
        SELECTED(
            "aten::add.Tensor(Tensor(a) self, *, Scalar alpha=1) -> Tensor\nlinalg_det.default()"),
        SELECTED(
            "My values\n\ncalls;Op Name;remark\n\"1;2\";add.Tensor;slow\n3;linalg_det.default;\n"),
        SELECTED("```\nop\n**add.Tensor** 1.2E+03\n\033[1mlinalg_det.default\033[0m\n```"),
        SELECTED("| op | sum |\n|---|---|\n| `add.Tensor` | max |\n| linalg_det.default | 2 |"),
        SELECTED("op,note\nadd.Tensor,\"slow\nrelu, \"\"too\"\"\"\nlinalg_det.default,\n"),
        SELECTED(
            "\"Self\r\nCPU\";Name\r\n\"a\r\n\r\n# b;relu\";add.Tensor\r\n2;linalg_det.default"),
        SELECTED("n,op\n#DIV/0!,add.Tensor\n#3,relu\n#N/A,linalg_det.default"),
        SELECTED("n,op\n1,\"add.Tensor # mine\nlinalg_det.default\"\nshort"),
        SELECTED("op,note\nadd.Tensor,\"never closed\nlinalg_det.default,a \"5\"\" disk\n"),
        SELECTED("| op | n |\n|---|---|\n| add.Tensor | \" |\n| linalg_det.default | \" |"),
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        assert_close(lists[i], bl_string("add.Tensor linalg_det/"));
    assert_close(SELECTED("\xFF\xFEm\0v\0\r\0\n\0"), bl_string("mv mv.out/"));
    assert_close(SELECTED("\xFE\xFF\0m\0v\0#\xD8\x3D\xDE\x00"), bl_string("mv mv.out/"));
    assert_close(SELECTED("\0#\xDE\x00\0\n\0m\0v\0"), bl_string("mv mv.out/")); /* damaged */
    assert_close(SELECTED("m\0v\0"), bl_string("mv mv.out/"));
    assert_close(SELECTED("# d\xE9j\xE0 vu\nmv"), bl_string("mv mv.out/"));
    assert_close(SELECTED("softmx"), bl_string("/the nearest name is softmax"));
    json_t *names = json_array();
    assert_ok(parse_op_list(HOSTILE, strlen(HOSTILE), names));
    ck_assert_str_eq(joined(names, NULL), HOSTILE);
    json_decref(names);
    assert_fails(SELECTED("\n# nothing\n"), "no op names");
    assert_fails(SELECTED("PK\3\4\0\0"), "not text");
}

TEST(a_suggestion_is_one_of_the_trackers_own_names) {
    json_t *rows = json_array(), *names = json_pack("[s]", "logistikop"), *unknown = json_array();
    assert_ok(trackers[1]->list(rows));
    assert_ok(select_listed(trackers[1], rows, names, unknown));
    ck_assert_str_eq(joined(unknown, trackers[1]->reason_key), "the nearest name is LogisticOp");
    json_decref(rows);
    json_decref(names);
    json_decref(unknown);
}

static const char *differences(report r, const char *old, size_t expected_losses) {
    json_t *baseline = NULL;
    assert_ok(baseline_read(r.tracker, temporary_file("old", old), &baseline));
    FILE *file = fopen(temporary_path("diff"), "w");
    ck_assert_uint_eq(write_diff(file, &r, baseline), expected_losses);
    fclose(file);
    json_decref(baseline);
    return content_of(temporary_path("diff"));
}

TEST(diff_lists_gains_and_losses) {
    const char *same = written(write_json, small_report(false));
    ck_assert_str_eq(differences(small_report(false), same, 0), "0 gained, 0 lost\n");
    const char *old = "{\"ops\": [{\"name\": \"abs\", \"implemented\": true},"
                      "{\"name\": \"abs_\", \"implemented\": true},"
                      "{\"name\": \"angle\", \"implemented\": true},"
                      "{\"name\": \"gone\", \"implemented\": true}]}";
    report r = small_report(false);
    ck_assert_str_eq(differences(r, old, 2), "gained  absolute: Has Batching Rule\n"
                                             "lost    angle: Has Batching Rule (loop)\n"
                                             "lost    gone: Has Batching Rule (no longer a row)\n"
                                             "1 gained, 2 lost\n");
    r.partial = true;
    assert_contains(differences(r, old, 1), "1 gained, 1 lost");
}

TEST(a_bad_baseline_is_refused) {
    const char *const cases[][2] = {
        {"{\"ops\": [", "not valid JSON"},
        {"[]", "no list of \"ops\""},
        {"{\"ops\": [{\"name\": \"abs\"}]}", "row 1 needs"},
        {"{\"tracker\": \"other\"}", "from the other tracker"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *baseline = NULL;
        assert_fails(baseline_read(trackers[0], temporary_file("old", cases[i][0]), &baseline),
                     cases[i][1]);
        json_decref(baseline);
    }
}

/* Runs the command in the temporary folder, and gives all that it printed. */
static const char *run_tool(const char *arguments, int expected_status) {
    bl_value command = format_string("cd '%s' && '%s' %s >printed 2>&1", temporary_path(""),
                                     tool_path("batchlift-coverage"), arguments);
    int status = system(bl_as_string(command)); /* NOLINT(bugprone-command-processor) */
    const char *printed = content_of(temporary_path("printed"));
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == expected_status, "%.1500s", printed);
    return printed;
}

TEST(the_command_finds_its_samples_and_fails_on_a_loss) {
    temporary_file("list", "aten::tanh.default\r\ntanhh\r\n");
    assert_contains(run_tool("batching --ops list --format json -o old", 0), "no row for 1 of");
    const char *old = content_of(temporary_path("old"));
    assert_contains(old, "\"implemented\": true");
    assert_contains(run_tool("batching --ops list --samples . --diff old", 1),
                    "lost    tanh: Has Batching Rule (no sample)");
    assert_contains(run_tool("batching --only '(' -o old", 2), "no regular expression");
    ck_assert_str_eq(content_of(temporary_path("old")), old);
}

TEST(the_command_line_is_checked) {
    const char *const cases[][3] = {
        {"batchin", NULL, "no tracker \"batchin\""},
        {"--format", "pdf", "no format \"pdf\""},
        {"--frobnicate", NULL, "no option --frobnicate"},
        {"-o", NULL, "-o needs a value"},
        {"--jobs", "0", "from 1 to 64"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *argv[] = {"batchlift-coverage", (char *)cases[i][0], (char *)cases[i][1], NULL};
        optind = 0;
        assert_fails(options_parse(cases[i][1] ? 3 : 2, argv, &(options){0}), cases[i][2]);
    }
}
