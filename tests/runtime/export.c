/* Export from C. What the models compute is tested in tests/python/test_export.py. */
#include "tests/coverage/support.h"

#include "coverage/command/files.h"
#include "onnx/protobuf.h"

#include <unistd.h>

FUNCTION(picked) {
    return bl_sum(bl_gelu(bl_embedding(ARG(0), ARG(1))));
}

static bl_value per_example(void) {
    return bl_vmap(bl_grad(FN(picked)), .in_dims = BL_TUPLE(BL_NONE, 0));
}

static bl_value examples(void) {
    return BL_TUPLE(RANDOM(3, 2), i64("[[0], [2]]"));
}

TEST(the_wire_format_nests_and_takes_negative_numbers) {
    static const unsigned char expected[] = {0x08, 0x96, 0x01, 0x1a, 0x10, 0x12, 0x01,
                                             'a',  0x08, 0xff, 0xff, 0xff, 0xff, 0xff,
                                             0xff, 0xff, 0xff, 0xff, 0x01};
    text out = {0};
    protobuf_int(&out, 1, 150);
    protobuf_text(&out, 2, "a");
    protobuf_int(&out, 1, -1);
    protobuf_enclose(&out, 3, 3, 2);
    ck_assert_uint_eq(out.length, sizeof expected);
    ck_assert_mem_eq(out.chars, expected, sizeof expected);
    memory_free(out.chars);
}

TEST(bad_requests_are_errors_and_leave_no_file) {
    const char *path = temporary_path("refused.onnx");
    bl_value f = per_example(), args = examples();
    assert_fails(bl_export_onnx(NULL, f, args), "the path is NULL");
    assert_fails(bl_export_onnx(path, args, args), "takes a function");
    assert_fails(bl_export_onnx(path, f, RANDOM(2)), "must be a tuple");
    assert_fails(bl_export_onnx(path, f, bl_error("earlier")), "earlier");
    assert_fails(bl_export_onnx(path, f, args, .input_names = BL_TUPLE("w", 1)), "of strings");
    assert_fails(bl_export_onnx(path, f, args, .output_names = BL_TUPLE("\xff")), "not UTF-8");
    assert_fails(bl_export_onnx(path, f, args, .opset = 15), "Opset 16 would do");
    assert_fails(bl_export_onnx(temporary_path("no/folder.onnx"), f, args), "folder.onnx");
    ck_assert_int_ne(access(path, F_OK), 0);
    assert_ok(bl_export_onnx_with(path, f, args, NULL));
    ck_assert_int_eq(access(path, F_OK), 0);
}

TEST(without_memory_there_is_an_error_or_the_right_model) {
    const char *path = temporary_path("model.onnx");
    bl_value f = per_example(), args = examples();
    char *expected, *found;
    size_t expected_size, size;
    assert_ok(bl_export_onnx(path, f, args));
    assert_ok(file_read(path, &expected, &expected_size));
    for (size_t nth = 1, unused = 0; unused == 0; nth += 1 + nth / 50) {
        unlink(path);
        bl_scope scope = bl_enter();
        memory_fail_at(nth);
        bl_value outcome = bl_leave(scope, bl_export_onnx(path, f, args));
        unused = memory_fail_at(0);
        if (bl_failed(outcome)) {
            ck_assert_msg(unused == 0, "%s", bl_message(outcome));
            ck_assert_msg(access(path, F_OK) != 0, "a file is left after allocation %zu", nth);
            continue;
        }
        assert_ok(file_read(path, &found, &size));
        ck_assert_uint_eq(size, expected_size);
        ck_assert_mem_eq(found, expected, size);
    }
}
