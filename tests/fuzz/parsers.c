/* Damaged files must be refused with a message, or give something that can be used. */
#include "tests/coverage/support.h"
#include "tests/fuzz/fuzz.h"

#include "coverage/command/selection.h"
#include "coverage/report/diff.h"
#include "coverage/trackers/samples.h"

static const char *write_input(const char *name, const void *bytes, size_t size) {
    FILE *file = fopen(temporary_path(name), "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return temporary_path(name);
}

/* Damage that is always refused, or never, would test little. */
#define assert_some_accepted(count, run_case)                                                      \
    do {                                                                                           \
        size_t accepted_ = fuzz(count, run_case);                                                  \
        ck_assert_msg(fuzzing_at_length() || (accepted_ > (count) / 50 && accepted_ < (count)),    \
                      "%zu cases were accepted", accepted_);                                       \
    } while (0)

static bool refused(bl_value outcome, const char *file) {
    if (bl_failed(outcome))
        assert_contains(bl_message(outcome), file);
    return bl_failed(outcome);
}

static bool load_safetensors(uint64_t *state) {
    static const char *const words[] = {
        "F32", "F64",     "BOOL",  "U8",    "I16",     "BF16",         "F8_E4M3",
        "F4",  "C64",     "dtype", "shape", "\\u0000", "data_offsets", "a",
        "[",   "\\ud800", ",0",    ",1",    " ",       "__metadata__", NULL};
    enum { DATA_SIZE = 32 };
    fuzz_input header =
        mutated(state,
                "{'__metadata__':{'k':'v'},'a':{'dtype':'F32','shape':[2,3],'data_offsets':[0,24]},"
                "'b.0':{'dtype':'I16','shape':[2],'data_offsets':[24,28]},"
                "'b.1':{'dtype':'BOOL','shape':[4,1],'data_offsets':[28,32]},"
                "'e':{'dtype':'F64','shape':[0,5,1],'data_offsets':[32,32]}}",
                words);
    unsigned char bytes[8 + FUZZ_ROOM + 2 * DATA_SIZE];
    memset(bytes, (int)random_below(state, 3), sizeof bytes);
    memcpy(bytes, &(uint64_t){header.size}, 8);
    memcpy(bytes + 8, header.bytes, header.size);
    size_t size = 8 + header.size + DATA_SIZE;
    if (random_below(state, 16) == 0)
        bytes[random_below(state, 8)] = (unsigned char)random_below(state, 256);
    if (random_below(state, 16) == 0)
        size = random_below(state, (unsigned)size + DATA_SIZE);

    const char *path = write_input("fuzzed.safetensors", bytes, size);
    bl_value all = bl_load_safetensors(path), metadata = bl_load_safetensors_metadata(path);
    refused(bl_load_safetensors_like(path, BL_DICT("b", BL_TUPLE(bl_zeros(1), bl_zeros(1)))), path);
    if (refused(all, path))
        return false;
    assert_ok(metadata);
    size_t loaded_bytes = 0;
    for (size_t i = 0; i < bl_len(all); i++)
        loaded_bytes += (size_t)bl_numel(bl_at(all, i)) * dtype_size(bl_at(all, i));
    ck_assert_uint_eq(8 + header.size + loaded_bytes, size);
    assert_ok(bl_repr(all));
    return true;
}

TEST(safetensors_files) {
    assert_some_accepted(1500, load_safetensors);
}

static bool draw_samples(uint64_t *state) {
    static const char *const words[] = {
        "f32",     "i64",          "c64",       "bool",      "u8",
        "qint8",   " spd",         " sorted",   " distinct", " in 1..1",
        "$self",   "$t.0",         "$",         ".",         "[",
        ",0",      "self",         "t",         "op",        "args",
        "let",     "shared",       "tensor",    "dtype",     "float",
        "complex", "together",     "constant",  "add_",      "add.out",
        "t_copy",  "_foreach_exp", "workspace", "nan",       NULL};
    static const char *const files[] = {
        "[{'ops':['add.Tensor','exp'],'args':{'self':'f32[2,3] in -1..2 sorted','alpha':2,"
        "'other':{'tensor':[[1,2,3]],'dtype':'f32'}},'shared':['other'],'tolerance':0.1}]",
        "[{'ops':['gather'],'let':{'t':{'op':'sort','args':{'self':'$self','dim':1}}},"
        "'args':{'self':'f64[3,3] spd','dim':0,'index':'$t.1'},'constant':['index']}]",
        "[{'ops':['cat','exp'],'args':{'tensors':['i64[3] in 0..5 distinct','bool[2]'],"
        "'self':'c64[]','x':{'complex':[1,2]},'y':{'float':'inf'}},'together':[['self']]}]"};
    static const char *const ops[] = {"add.Tensor",   "add.out", "add_.Tensor", "exp",
                                      "_foreach_exp", "gather",  "cat"};
    fuzz_input file = mutated(state, ONE_OF(state, files), words);
    write_input("test.json", file.bytes, file.size);
    if (refused(samples_load(temporary_path("")), "test.json"))
        return false;
    bool drawn = false;
    sample s;
    for (size_t op = 0; op < COUNT_OF(ops); op++) {
        for (size_t i = 0; sample_at(op_named(ops[op]), i, &s); i++) {
            bl_value args = sample_draw(&s, 1);
            ck_assert(bl_failed(args) || is_tuple(args));
            uint64_t constant = 0;
            bl_value sources = sample_sources(&s, 1, &constant);
            if (!bl_failed(sources))
                assert_ok(sample_from_sources(&s, sources));
            drawn |= !bl_failed(args);
        }
    }
    return drawn;
}

TEST(sample_files) {
    assert_some_accepted(400, draw_samples);
}

static json_t *few_rows(void) {
    return json_pack("[{sssb}{sssb}{sssb}]", "name", "add.Tensor", trackers[0]->done_key, true,
                     "name", "relu", trackers[0]->done_key, false, "name", "sum",
                     trackers[0]->done_key, true);
}

static bool select_from_list(uint64_t *state) {
    static const char *const words[] = {
        "aten::", "torch.", ".default", "(",     ")",        "\"",           ",",  "\t", "|",
        "\r\n",   "#",      "=",        "\033[", "\xFF\xFE", "\xEF\xBB\xBF", "**", "op", "name",
        "\xC3",   "```",    "->",       NULL};
    static const char *const lists[] = {"aten::add.Tensor\r\n# a remark\n\ntorch.relu(x), sum\n",
                                        "Profile\nCalls,Name,Time\n3,'aten::add',1.5\n1,relu,2\n",
                                        "| op | n |\n|---|---|\n| `sum` | 2 |\n- \033[1mrelu\n"};
    fuzz_input list = mutated(state, ONE_OF(state, lists), words);
    size_t width = random_below(state, 4) ? 1 : 2, shift = random_below(state, (unsigned)width);
    char *bytes = scratch(list.size * width, 1); /* of the exact size, and in UTF-16 at times */
    for (size_t i = 0; i < list.size; i++)
        bytes[i * width + shift] = list.bytes[i];
    json_t *names = json_array(), *rows = few_rows(), *unknown = json_array();
    bool accepted = !bl_failed(parse_op_list(bytes, list.size * width, names));
    if (accepted) {
        assert_ok(select_listed(trackers[0], rows, names, unknown));
        ck_assert_uint_gt(json_array_size(rows) + json_array_size(unknown), 0);
    }
    json_decref(names);
    json_decref(rows);
    json_decref(unknown);
    return accepted;
}

TEST(op_lists) {
    assert_some_accepted(150, select_from_list);
}

static bool compare_with_baseline(uint64_t *state) {
    const tracker *t = trackers[0];
    const char *words[] = {"name", "tracker", t->rows_key, t->done_key, t->state_key, "relu",
                           "%n%s", "false",   "null",      "\\u0000",   "[",          NULL};
    bl_value text =
        format_string("{'tracker':'%s','%s':[{'name':'relu','%s':true,'%s':'rule'},"
                      "{'name':'gone','%s':true,'calls':3},{'name':'sum','%s':false}],'version':1}",
                      t->name, t->rows_key, t->done_key, t->state_key, t->done_key, t->done_key);
    fuzz_input file = mutated(state, bl_as_string(text), words);
    const char *path = write_input("baseline", file.bytes, file.size);
    json_t *baseline = NULL;
    bool accepted = !refused(baseline_read(t, path, &baseline), path);
    if (accepted) {
        report now = {t, few_rows()};
        FILE *nowhere = fopen("/dev/null", "w");
        ck_assert_uint_le(write_diff(nowhere, &now, baseline),
                          json_object_size(baseline) * MAX_COLUMNS);
        fclose(nowhere);
        json_decref(now.rows);
    }
    json_decref(baseline);
    return accepted;
}

TEST(baselines) {
    assert_some_accepted(1500, compare_with_baseline);
}
