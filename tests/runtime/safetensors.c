#include "tests/support/support.h"

#include "io/file.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static char folder[256], path[300];

static int each_file(int (*visit)(int folder, const char *name, int flags)) {
    DIR *listing = opendir(folder);
    int count = 0;
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        if (strcmp(file->d_name, ".") == 0 || strcmp(file->d_name, "..") == 0)
            continue;
        count++;
        if (visit)
            visit(dirfd(listing), file->d_name, 0);
    }
    if (listing)
        closedir(listing);
    return count;
}

static void remove_folder(void) {
    each_file(unlinkat);
    rmdir(folder);
}

/* Points `path` into an empty folder, which goes when the test's process ends. */
static void new_folder(void) {
    remove_folder();
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/batchlift-XXXXXX", temporary ? temporary : "/tmp");
    ck_assert_ptr_nonnull(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/file", folder);
    atexit(remove_folder);
}

static void write_bytes(const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

static size_t read_bytes(unsigned char *bytes, size_t room) {
    FILE *file = fopen(path, "rb");
    ck_assert_ptr_nonnull(file);
    size_t size = fread(bytes, 1, room, file);
    fclose(file);
    ck_assert_uint_lt(size, room);
    return size;
}

/* Writes `header`, with double quotes for its single ones, and `data_size` bytes of 2. */
static void write_raw(const char *header, size_t data_size) {
    uint64_t length = strlen(header);
    char *bytes = scratch(8 + length + data_size, 1);
    memcpy(bytes, &length, 8);
    for (size_t i = 0; i < length; i++)
        bytes[8 + i] = header[i] == '\'' ? '"' : header[i];
    memset(bytes + 8 + length, 2, data_size);
    write_bytes(bytes, 8 + length + data_size);
}

static bl_value sample_tree(void) {
    bl_value layer = BL_DICT("weight", RANDOM(2, 3), "bias", BL_NONE);
    return BL_DICT("mask", bools("[true, false, true]"), "layers", BL_TUPLE(layer, f32("7")),
                   "steps", i64("[[1], [2]]"));
}

TEST(a_tree_loads_flat_with_dotted_names_in_order) {
    new_folder();
    bl_value tree = sample_tree();
    assert_ok(bl_save_safetensors(path, tree));
    bl_value flat = bl_load_safetensors(path), leaves = bl_tree_leaves(tree);
    bl_value expected = BL_DICT("mask", bl_at(leaves, 0), "layers.0.weight", bl_at(leaves, 1),
                                "layers.1", bl_at(leaves, 3), "steps", bl_at(leaves, 4));
    assert_close_within(flat, expected, 0);
    for (size_t i = 0; i < bl_len(expected); i++)
        ck_assert(bl_same(bl_key_at(flat, i), bl_key_at(expected, i)));
    ck_assert_uint_eq(bl_len(bl_load_safetensors_metadata(path)), 0);
}

TEST(a_tree_loads_in_its_own_structure) {
    new_folder();
    bl_value tree = sample_tree();
    assert_ok(bl_save_safetensors(path, tree));
    assert_close_within(bl_load_safetensors_like(path, sample_tree()), tree, 0);
    assert_close(bl_load_safetensors_like(path, BL_DICT("steps", f32("0"))),
                 BL_DICT("steps", i64("[[1], [2]]")));
    assert_fails(bl_load_safetensors_like(path, BL_TUPLE(f32("0"))), "no tensor \"0\"");
}

TEST(metadata_and_empty_trees_round_trip) {
    new_folder();
    bl_value metadata = BL_DICT("format", "pt", "note", "\"é\"\n");
    assert_ok(bl_save_safetensors(path, BL_DICT("__metadata__", metadata)));
    ck_assert(bl_same(bl_load_safetensors_metadata(path), metadata));
    ck_assert_uint_eq(bl_len(bl_load_safetensors(path)), 0);
}

TEST(views_are_saved_by_value) {
    new_folder();
    bl_value x = RANDOM(3, 4), z = bl_randn(BL_TUPLE(3), BL_COMPLEX64);
    bl_value views = BL_TUPLE(x, bl_t(x), bl_select(x, 1, 2), bl_narrow(x, 0, 1, 0),
                              bl_expand(f32("[1]"), BL_TUPLE(2, 2)), bl_conj(z));
    assert_ok(bl_save_safetensors(path, views));
    assert_close_within(bl_load_safetensors_like(path, views), views, 0);
}

TEST(every_tensor_is_aligned_in_the_file) {
    new_folder();
    assert_ok(bl_save_safetensors(path, BL_DICT("a", bools("[true]"), "b", i64("[-2]"))));
    unsigned char bytes[256];
    size_t size = read_bytes(bytes, sizeof bytes);
    ck_assert_uint_eq(size % 8, 1);
    ck_assert_mem_eq(bytes + size - 9, "\xfe\xff\xff\xff\xff\xff\xff\xff\x01", 9);
}

TEST(a_file_cut_at_any_byte_is_truncated) {
    new_folder();
    assert_ok(bl_save_safetensors(path, sample_tree()));
    unsigned char bytes[1024];
    for (size_t size = read_bytes(bytes, sizeof bytes); size-- > 0;) {
        ck_assert_int_eq(truncate(path, (off_t)size), 0);
        assert_fails(bl_load_safetensors(path), "truncated");
    }
}

TEST(a_damaged_byte_gives_an_error_or_tensors_of_the_same_size) {
    new_folder();
    assert_ok(bl_save_safetensors(path, BL_DICT("a", f32("[1, 2]"), "b", i64("[[3], [4]]"))));
    unsigned char bytes[256];
    size_t size = read_bytes(bytes, sizeof bytes);
    for (size_t bit = 0; bit < 8 * size; bit += 3) {
        bytes[bit / 8] ^= 1 << bit % 8;
        write_bytes(bytes, size);
        bytes[bit / 8] ^= 1 << bit % 8;
        bl_value loaded = bl_load_safetensors(path);
        ck_assert(bl_failed(loaded) ||
                  bl_numel(bl_at(loaded, 0)) + bl_numel(bl_at(loaded, 1)) == 4);
    }
}

#define ENTRY(name, dtype, shape, offsets)                                                         \
    "'" name "':{'dtype':'" dtype "','shape':" shape ",'data_offsets':" offsets "}"
#define ALONE(dtype, shape, offsets) "{" ENTRY("a", dtype, shape, offsets) "}"
#define SIXTEEN_ONES "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,"

TEST(inconsistent_headers_are_refused_with_the_cause) {
    static const struct {
        const char *header;
        size_t data_size;
        const char *cause;
    } cases[] = {
        {"", 0, "not valid JSON"},
        {"{} x", 0, "not valid JSON"},
        {"{'\xff':{}}", 0, "not valid JSON"},
        {"[]", 0, "not a JSON object"},
        {"{}", 1, "too long"},
        {"{'a':1}", 0, "\"a\" has no dtype"},
        {"{'__metadata__':[]}", 0, "metadata is not"},
        {"{'__metadata__':{'n':1}}", 0, "\"n\" is not a string"},
        {ALONE("F6_E2M3", "[4]", "[0,3]"), 3, "unsupported dtype \"F6_E2M3\""},
        {ALONE("F32", "[-1]", "[0,4]"), 4, "needs a shape"},
        {ALONE("F32", "[1.0]", "[0,4]"), 4, "needs a shape"},
        {ALONE("F32", "1", "[0,4]"), 4, "needs a shape"},
        {ALONE("U8", "[" SIXTEEN_ONES SIXTEEN_ONES SIXTEEN_ONES SIXTEEN_ONES "1]", "[0,1]"), 1,
         "at most 64"},
        {ALONE("F32", "[4611686018427387904]", "[0,0]"), 0, "too large"},
        {ALONE("U8", "[0,4294967296,4294967296]", "[0,0]"), 0, "too large"},
        {ALONE("U8", "[1000000000000]", "[0,1000000000000]"), 4, "truncated"},
        {ALONE("F32", "[2]", "[0,4]"), 4, "has 4 bytes, but its shape and dtype need 8"},
        {ALONE("F32", "[1]", "[4,0]"), 4, "needs data_offsets"},
        {ALONE("F32", "[1]", "[-4,0]"), 4, "needs data_offsets"},
        {ALONE("F32", "[1]", "[0,4,8]"), 4, "needs data_offsets"},
        {ALONE("F32", "[1]", "[4,8]"), 8, "gap before tensor \"a\""},
        {ALONE("F4", "[2,3]", "[0,3]"), 3, "multiple of 2"},
        {ALONE("BOOL", "[1]", "[0,1]"), 1, "neither 0 nor 1"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("b", "U8", "[2]", "[1,3]") "}", 3,
         "\"a\" and \"b\" overlap"},
        {"{" ENTRY("a", "U8", "[1]", "[0,1]") "," ENTRY("a", "U8", "[1]", "[1,2]") "}", 2,
         "duplicate"},
    };
    new_folder();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_raw(cases[i].header, cases[i].data_size);
        assert_fails(bl_load_safetensors(path), cases[i].cause);
    }
    write_raw(ALONE("I64", "[]", "[0,8]") "  ", 8);
    ck_assert_int_eq(bl_as_int(bl_get(bl_load_safetensors(path), "a")), 0x0202020202020202);
}

TEST(what_is_no_safetensors_file_is_refused) {
    new_folder();
    assert_fails(bl_load_safetensors(NULL), "without a path");
    assert_fails(bl_load_safetensors(path), path);
    assert_fails(bl_load_safetensors(folder), "not a regular file");
    write_bytes("PK\3\4 a zip archive", 18);
    assert_fails(bl_load_safetensors(path), "past the limit of 100000000");
    write_raw(memset(scratch(100001, 1), '[', 100000), 0);
    assert_fails(bl_load_safetensors(path), "not valid JSON");
    ck_assert(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    assert_fails(bl_load_safetensors(path), "not a regular file");
}

static const char *beside(const char *name) {
    return bl_as_string(format_string("%s/%s", folder, name));
}

/* Writes an index at `path`, with double quotes for its single ones. */
static void write_index(const char *text) {
    char *bytes = scratch(strlen(text), 1);
    for (size_t i = 0; text[i]; i++)
        bytes[i] = text[i] == '\'' ? '"' : text[i];
    write_bytes(bytes, strlen(text));
}

TEST(a_sharded_checkpoint_loads_through_its_index) {
    new_folder();
    bl_value a = RANDOM(2), b = RANDOM(3), c = i64("7");
    assert_ok(bl_save_safetensors(beside("one"), BL_DICT("a", a, "c.0", c)));
    assert_ok(bl_save_safetensors(beside("two"), BL_DICT("b", b)));
    write_index("\xEF\xBB\xBF\r\n{'metadata': {'total_size': 48, 'format': 'pt'},"
                " 'weight_map': {'a': 'one', 'b': 'two', 'c.0': 'one'}}");
    assert_close_within(bl_load_safetensors(path), BL_DICT("a", a, "b", b, "c.0", c), 0);
    assert_close(bl_load_safetensors_metadata(path), BL_DICT("total_size", "48", "format", "pt"));

    ck_assert_int_eq(unlink(beside("two")), 0);
    assert_close_within(bl_load_safetensors_like(path, BL_DICT("c", BL_TUPLE(a))),
                        BL_DICT("c", BL_TUPLE(c)), 0);
    assert_fails(bl_load_safetensors(path), "shard two: No such file");
    assert_fails(bl_load_safetensors_like(path, BL_DICT("d", a)), "no tensor \"d\"");
}

TEST(a_bad_index_is_refused) {
    new_folder();
    assert_ok(bl_save_safetensors(beside("one"), BL_DICT("a", f32("1"))));
    const char *const cases[][2] = {
        {"{'weight_map': {'a': 'one'", "the index is not valid JSON"},
        {"{'hidden_size': 8}", "no \"weight_map\""},
        {"{'weight_map': {'a': 1}}", "no file name for tensor \"a\""},
        {"{'weight_map': {'b': 'one'}}", "shard one: it has no tensor \"b\""},
        {"{'weight_map': {'a': 'file'}}", "an index itself"},
        {"{'weight_map': {'a': 'one\\u0000'}}", "No such file"},
        {"{'weight_map': {}, 'metadata': []}", "metadata is not a JSON object"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_index(cases[i][0]);
        assert_fails(bl_load_safetensors(path), cases[i][1]);
    }
    /* The first two do lead to the shard. */
    const char *detour = bl_as_string(format_string("..%s/one", strrchr(folder, '/')));
    const char *const names[] = {beside("one"), detour, "..", ""};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        write_index(bl_as_string(format_string("{'weight_map': {'a': '%s'}}", names[i])));
        assert_fails(bl_load_safetensors(path), "in the index's folder");
    }
}

TEST(a_header_whose_length_starts_like_json_is_no_index) {
    new_folder();
    write_raw(bl_as_string(format_string("%-*s", '{', "{'__metadata__':{'k':'v'}}")), 0);
    assert_close(bl_load_safetensors_metadata(path), BL_DICT("k", "v"));
}

FUNCTION(save_argument) {
    bl_save_safetensors(path, args);
    return ARG(0);
}

TEST(a_refused_save_leaves_the_old_file_alone) {
    new_folder();
    bl_value x = f32("[1, 2]"), old = BL_DICT("old", x);
    assert_ok(bl_save_safetensors(path, old));
    assert_fails(bl_save_safetensors(path, x), "a dict or a tuple");
    assert_fails(bl_save_safetensors(path, BL_DICT("a", BL_TUPLE(x, 3))),
                 "\"a.1\" must be a tensor");
    assert_fails(bl_save_safetensors(path, BL_DICT("a.0", x, "a", BL_TUPLE(x))), "name \"a.0\"");
    assert_fails(bl_save_safetensors(path, BL_DICT("\xff", x)), "not UTF-8");
    assert_fails(bl_save_safetensors(path, BL_DICT("__metadata__", x)), "a dict of strings");
    assert_fails(bl_save_safetensors(path, BL_DICT("__metadata__", BL_DICT("n", 1))), "a string");
    assert_fails(bl_save_safetensors(path, BL_TUPLE(cast(x, BL_COMPLEX128))), "complex128");
    assert_fails(bl_save_safetensors(path, BL_TUPLE(bl_to_sparse(x))), "not a dense tensor");
    assert_fails(bl_save_safetensors(path, bl_error("earlier")), "earlier");
    assert_fails(BL_CALL(bl_vmap(FN(save_argument)), x), "vmap");
    assert_fails(bl_save_safetensors("/no/such/folder", old), "cannot write /no/such/folder");
    assert_close(bl_load_safetensors(path), old);
    ck_assert_int_eq(each_file(NULL), 1);
}

TEST(a_write_that_fails_halfway_leaves_the_old_file_alone) {
    new_folder();
    bl_value old = BL_DICT("old", f32("1"));
    assert_ok(bl_save_safetensors(path, old));
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    void (*handler)(int) = signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, before.rlim_max});
    assert_fails(bl_save_safetensors(path, BL_TUPLE(RANDOM(1 << 18))), "too large");
    setrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, handler);
    assert_close(bl_load_safetensors(path), old);
    ck_assert_int_eq(each_file(NULL), 1);
}

TEST(replacing_a_file_keeps_its_permissions_and_links) {
    new_folder();
    const char *link = bl_as_string(format_string("%s/link", folder));
    assert_ok(write_file_bytes(path, "old", 3));
    ck_assert(chmod(path, 0640) == 0 && symlink(path, link) == 0);
    assert_ok(write_file_bytes(link, "newer", 5));
    struct stat status;
    ck_assert(lstat(link, &status) == 0 && S_ISLNK(status.st_mode));
    ck_assert(stat(path, &status) == 0 && (status.st_mode & 0777) == 0640 && status.st_size == 5);
}

TEST(running_out_of_memory_at_any_point_is_an_error) {
    new_folder();
    bl_value tree = sample_tree();
    assert_ok(bl_save_safetensors(path, tree));
    for (size_t nth = 1, unused = 0; unused == 0; nth++) {
        bl_scope scope = bl_enter();
        memory_fail_at(nth);
        bl_save_safetensors(path, tree);
        bl_value loaded = bl_load_safetensors_like(path, tree);
        unused = memory_fail_at(0);
        loaded = bl_leave(scope, loaded);
        if (unused > 0 || !bl_failed(loaded))
            assert_close(loaded, tree);
        else
            ck_assert_msg(strstr(bl_message(loaded), "memory"), "%s", bl_message(loaded));
        ck_assert_int_eq(each_file(NULL), 1);
    }
}
