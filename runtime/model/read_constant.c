/* The constants in an archive: numbers, strings and the schema's enums. */
#include "model/reader.h"

#include <batchlift/tensor.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

bl_value note_lack(reader *r, const char *format, ...) {
    char note[500];
    va_list args;
    va_start(args, format);
    vsnprintf(note, sizeof note, format, args);
    va_end(args);
    return json_object_set_new_nocheck(r->lacking, note, json_true()) ? OUT_OF_MEMORY : BL_NONE;
}

static bl_value read_enum(reader *r, const json_t *json, const char *what, const char *const *names,
                          size_t count) {
    if (!json_is_integer(json))
        return fail_damaged("a %s is no integer", what);
    int64_t code = json_integer_value(json);
    return code >= 0 && (uint64_t)code < count && names[code]
               ? bl_string(names[code])
               : note_lack(r, "the %s number %" PRId64, what, code);
}

bl_value read_dtype(reader *r, const json_t *code) {
    /* clang-format off */
    static const char *const names[] = {
        NULL, "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64",
        "complex32", "complex64", "complex128", "bool", "bfloat16",
        [28] = "uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz",
        "float8_e8m0fnu", "uint32", "uint64"};
    /* clang-format on */
    bl_value name = read_enum(r, code, "dtype", names, COUNT_OF(names));
    return bl_kind_of(name) == BL_KIND_STRING ? bl_dtype(bl_as_string(name)) : name;
}

static bl_value read_float(const json_t *json) {
    static const struct {
        const char *name;
        double number;
    } named[] = {{"Infinity", INFINITY}, {"-Infinity", -INFINITY}, {"NaN", NAN}};
    for (size_t i = 0; json_is_string(json) && i < COUNT_OF(named); i++)
        if (strcmp(json_string_value(json), named[i].name) == 0)
            return bl_float(named[i].number);
    return json_is_number(json) ? bl_float(json_number_value(json))
                                : fail_damaged("a float is no number");
}

bl_value read_constant(reader *r, const char *kind, const json_t *content) {
    static const char *const layouts[] = {NULL,         "sparse_coo", "sparse_csr", "sparse_csc",
                                          "sparse_bsr", "sparse_bsc", "mkldnn",     "strided"};
    static const char *const formats[] = {NULL, "contiguous_format", "channels_last",
                                          "channels_last_3d", "preserve_format"};
    if (strcmp(kind, "as_none") == 0)
        return BL_NONE;
    if (strcmp(kind, "as_int") == 0)
        return json_is_integer(content) ? bl_int(json_integer_value(content))
                                        : fail_damaged("an int is no integer");
    if (strcmp(kind, "as_bool") == 0)
        return json_is_boolean(content) ? bl_bool(json_is_true(content))
                                        : fail_damaged("a bool is neither true nor false");
    if (strcmp(kind, "as_string") == 0)
        return json_is_string(content) ? bl_string(json_string_value(content))
                                       : fail_damaged("a string is no text");
    if (strcmp(kind, "as_float") == 0)
        return read_float(content);
    if (strcmp(kind, "as_complex") == 0) {
        bl_value real = read_float(member(content, "real"));
        bl_value imaginary = read_float(member(content, "imag"));
        TRY(real);
        TRY(imaginary);
        return bl_complex_number(bl_as_float(real), bl_as_float(imaginary));
    }
    if (strcmp(kind, "as_scalar_type") == 0)
        return read_dtype(r, content);
    if (strcmp(kind, "as_layout") == 0)
        return read_enum(r, content, "layout", layouts, COUNT_OF(layouts));
    if (strcmp(kind, "as_memory_format") == 0)
        return read_enum(r, content, "memory format", formats, COUNT_OF(formats));
    /* The weights come onto the CPU, wherever they were, and so must what the graph makes. */
    if (strcmp(kind, "as_device") == 0)
        return bl_string(strcmp(text_at(content, "type"), "meta") == 0 ? "meta" : "cpu");
    return BL_DEFAULT;
}
