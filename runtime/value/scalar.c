/* None, numbers and strings. */
#include "value/slot.h"
#include "value/tensor.h"

#include <math.h>
#include <string.h>

bl_value bl_none(void) {
    return BL_NONE;
}

bl_value bl_bool(bool value) {
    return (bl_value){value ? BITS_TRUE : BITS_FALSE};
}

/* An integer below LARGE_INT in magnitude is in its handle. The offset keeps those bits apart from
 * a C integer's, which an initializer may have put in a handle. */
#define LARGE_INT (INT64_C(1) << 58)
#define INT_OFFSET (2 * LARGE_INT)

bl_value bl_int(int64_t value) {
    bl_value handle = {((uint64_t)value + INT_OFFSET) << 3 | TAG_INT};
    slot *large = value > -LARGE_INT && value < LARGE_INT ? NULL : slot_new(BL_KIND_INT, &handle);
    if (large)
        large->integer = value;
    return handle;
}

bl_value integer_option(bl_value option) {
    int64_t plain = (int64_t)option.bits;
    bool is_constant = plain >= 0 && (plain & TAG_MASK) == TAG_CONSTANT;
    return plain >= -BL_MAX_RANK && plain <= BL_MAX_RANK && !is_constant ? bl_int(plain) : option;
}

static bl_value number_new(bl_kind kind, double real, double imaginary) {
    bl_value handle;
    slot *fresh = slot_new(kind, &handle);
    if (fresh) {
        fresh->number[0] = real;
        fresh->number[1] = imaginary;
    }
    return handle;
}

bl_value bl_float(double value) {
    return number_new(BL_KIND_FLOAT, value, 0);
}

bl_value bl_complex_number(double real, double imaginary) {
    return number_new(BL_KIND_COMPLEX, real, imaginary);
}

bl_value bl_string(const char *text) {
    if (!text)
        return fail("bl_string: the text is NULL");
    size_t length = strlen(text);
    bl_value handle;
    slot *fresh = text_new(BL_KIND_STRING, length, &handle);
    if (fresh)
        memcpy(fresh->text.chars, text, length + 1);
    return handle;
}

bool is_number(bl_value v) {
    bl_kind kind = bl_kind_of(v);
    return kind >= BL_KIND_BOOL && kind <= BL_KIND_COMPLEX;
}

int64_t bl_as_int(bl_value value) {
    if ((value.bits & TAG_MASK) == TAG_INT)
        return (int64_t)(value.bits >> 3) - INT_OFFSET;
    if (bl_kind_of(value) == BL_KIND_BOOL)
        return value.bits == BITS_TRUE;
    const slot *large = slot_if(value, BL_KIND_INT);
    if (large)
        return large->integer;
    int64_t element = 0;
    note_failure(is_tensor(value) && !is_floating(value) && !is_complex(value)
                     ? bl_read(value, BL_INT64, &element, 1)
                     : fail_kind(value, "the argument of bl_as_int", "an integer or a bool"));
    return element;
}

double bl_as_float(bl_value value) {
    const slot *held = slot_if(value, BL_KIND_FLOAT);
    if (held)
        return held->number[0];
    if (bl_kind_of(value) == BL_KIND_INT || bl_kind_of(value) == BL_KIND_BOOL)
        return (double)bl_as_int(value);
    double element = NAN;
    note_failure(is_tensor(value) && !is_complex(value)
                     ? bl_read(value, BL_FLOAT64, &element, 1)
                     : fail_kind(value, "the argument of bl_as_float", "a real number"));
    return element;
}

const char *bl_as_string(bl_value value) {
    const slot *held = slot_if(value, BL_KIND_STRING);
    if (!held)
        note_failure(fail_kind(value, "the argument of bl_as_string", "a string"));
    return held ? held->text.chars : "";
}

double imaginary_part(bl_value number) {
    const slot *held = slot_if(number, BL_KIND_COMPLEX);
    return held ? held->number[1] : 0;
}

shim_value number_for_shim(bl_value number) {
    bl_kind kind = bl_kind_of(number);
    const slot *held = slot_of(number);
    if (held && (kind == BL_KIND_FLOAT || kind == BL_KIND_COMPLEX))
        return (shim_value){kind == BL_KIND_FLOAT ? SHIM_FLOAT : SHIM_COMPLEX,
                            .number = {held->number[0], held->number[1]}};
    return (shim_value){kind == BL_KIND_BOOL ? SHIM_BOOL : SHIM_INT, .integer = bl_as_int(number)};
}
