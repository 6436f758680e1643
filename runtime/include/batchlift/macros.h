/* Preprocessor machinery behind the other headers. Names that end in `_` are not API. */
#ifndef BATCHLIFT_MACROS_H
#define BATCHLIFT_MACROS_H

#ifdef __cplusplus
#define BL_API extern "C" __attribute__((visibility("default")))
#define BL_CONSTANT_(bits) (bl_value{(bits)})
#else
#define BL_API __attribute__((visibility("default")))
#define BL_CONSTANT_(bits) ((bl_value){(bits)})
#endif

/* clang-format off */

/* Conversions of a C expression to a value. A type that is not listed does not compile. */
#define BL_INTEGERS_ bl_value: bl_itself_, _Bool: bl_bool, signed char: bl_int, short: bl_int, \
    int: bl_int, long: bl_int, long long: bl_int, unsigned char: bl_int, unsigned short: bl_int, \
    unsigned: bl_int, unsigned long: bl_int, unsigned long long: bl_int
#define BL_REALS_ float: bl_float, double: bl_float
#define BL_STRINGS_ char *: bl_string, const char *: bl_string
#define BL_VALUE_(x) bl_itself_(x)
#define BL_INTEGER_(x) BL_CONVERTER_(x)(x, BL_INTEGERS_)
#define BL_NUMBER_(x) BL_CONVERTER_(x)(x, BL_INTEGERS_, BL_REALS_)
#define BL_TEXT_(x) BL_CONVERTER_(x)(x, bl_value: bl_itself_, BL_STRINGS_)
#define BL_ANY_(x) BL_CONVERTER_(x)(x, BL_INTEGERS_, BL_REALS_, BL_STRINGS_)
#define BL_BY_TYPE_(x, ...) _Generic((x), __VA_ARGS__)(x)
#define BL_AS_IT_IS_(x, ...) x

/* _Generic spells `x` twice, which would double the text at each level of nested calls. So the
 * macros that give a value mark their expansion, and BL_CONVERTER_ passes such an `x` on as it is.
 * Each of its two steps calls a name, which yields a comma only if it is the expected macro: the
 * mark in the parentheses that `x` starts with, and then BL_ENDS_, if nothing follows those.
 * A statement expression would be simpler, but would end the life of compound literals in `x`. */
enum { bl_mark_ };
#define BL_MARKED_(value) ((void)0, (void)bl_mark_, value)
#define BL_CONVERTER_(x) BL_SECOND_(BL_SECOND_(BL_LOOK_INTO_ x, ~, ~)(), BL_BY_TYPE_, ~)
#define BL_LOOK_INTO_(...) BL_CALL_SECOND_(__VA_ARGS__, ~, ~)
#define BL_CALL_SECOND_(first, second, ...) second()
#define bl_mark_() ~, BL_ENDS_
#define BL_ENDS_() ~, BL_AS_IT_IS_
#define BL_SECOND_(...) BL_SECOND_NOW_(__VA_ARGS__)
#define BL_SECOND_NOW_(first, second, ...) second

#define BL_JOIN_(a, b) BL_JOIN_NOW_(a, b)
#define BL_JOIN_NOW_(a, b) a##b##_
#define BL_COUNT_(...) BL_33RD_(__VA_ARGS__, 32, 31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, \
    20, 19, 18, 17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)
#define BL_33RD_(a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13, a14, a15, a16, a17, \
    a18, a19, a20, a21, a22, a23, a24, a25, a26, a27, a28, a29, a30, a31, a32, count, ...) count
#define BL_VALUES_(...) \
    ((const bl_value[]){BL_JOIN_(BL_EACH_, BL_COUNT_(__VA_ARGS__))(__VA_ARGS__)})
#define BL_EACH_1_(x) BL_ANY_(x)
#define BL_EACH_2_(x, ...) BL_ANY_(x), BL_EACH_1_(__VA_ARGS__)
#define BL_EACH_3_(x, ...) BL_ANY_(x), BL_EACH_2_(__VA_ARGS__)
#define BL_EACH_4_(x, ...) BL_ANY_(x), BL_EACH_3_(__VA_ARGS__)
#define BL_EACH_5_(x, ...) BL_ANY_(x), BL_EACH_4_(__VA_ARGS__)
#define BL_EACH_6_(x, ...) BL_ANY_(x), BL_EACH_5_(__VA_ARGS__)
#define BL_EACH_7_(x, ...) BL_ANY_(x), BL_EACH_6_(__VA_ARGS__)
#define BL_EACH_8_(x, ...) BL_ANY_(x), BL_EACH_7_(__VA_ARGS__)
#define BL_EACH_9_(x, ...) BL_ANY_(x), BL_EACH_8_(__VA_ARGS__)
#define BL_EACH_10_(x, ...) BL_ANY_(x), BL_EACH_9_(__VA_ARGS__)
#define BL_EACH_11_(x, ...) BL_ANY_(x), BL_EACH_10_(__VA_ARGS__)
#define BL_EACH_12_(x, ...) BL_ANY_(x), BL_EACH_11_(__VA_ARGS__)
#define BL_EACH_13_(x, ...) BL_ANY_(x), BL_EACH_12_(__VA_ARGS__)
#define BL_EACH_14_(x, ...) BL_ANY_(x), BL_EACH_13_(__VA_ARGS__)
#define BL_EACH_15_(x, ...) BL_ANY_(x), BL_EACH_14_(__VA_ARGS__)
#define BL_EACH_16_(x, ...) BL_ANY_(x), BL_EACH_15_(__VA_ARGS__)
#define BL_EACH_17_(x, ...) BL_ANY_(x), BL_EACH_16_(__VA_ARGS__)
#define BL_EACH_18_(x, ...) BL_ANY_(x), BL_EACH_17_(__VA_ARGS__)
#define BL_EACH_19_(x, ...) BL_ANY_(x), BL_EACH_18_(__VA_ARGS__)
#define BL_EACH_20_(x, ...) BL_ANY_(x), BL_EACH_19_(__VA_ARGS__)
#define BL_EACH_21_(x, ...) BL_ANY_(x), BL_EACH_20_(__VA_ARGS__)
#define BL_EACH_22_(x, ...) BL_ANY_(x), BL_EACH_21_(__VA_ARGS__)
#define BL_EACH_23_(x, ...) BL_ANY_(x), BL_EACH_22_(__VA_ARGS__)
#define BL_EACH_24_(x, ...) BL_ANY_(x), BL_EACH_23_(__VA_ARGS__)
#define BL_EACH_25_(x, ...) BL_ANY_(x), BL_EACH_24_(__VA_ARGS__)
#define BL_EACH_26_(x, ...) BL_ANY_(x), BL_EACH_25_(__VA_ARGS__)
#define BL_EACH_27_(x, ...) BL_ANY_(x), BL_EACH_26_(__VA_ARGS__)
#define BL_EACH_28_(x, ...) BL_ANY_(x), BL_EACH_27_(__VA_ARGS__)
#define BL_EACH_29_(x, ...) BL_ANY_(x), BL_EACH_28_(__VA_ARGS__)
#define BL_EACH_30_(x, ...) BL_ANY_(x), BL_EACH_29_(__VA_ARGS__)
#define BL_EACH_31_(x, ...) BL_ANY_(x), BL_EACH_30_(__VA_ARGS__)
#define BL_EACH_32_(x, ...) BL_ANY_(x), BL_EACH_31_(__VA_ARGS__)

/* `count`, if it lies between `least` and `most`; otherwise a compile error. */
#define BL_ARITY_(count, least, most) ((count) + 0 * sizeof(struct { \
    _Static_assert((count) >= (least) && (count) <= (most), "wrong number of op arguments"); \
    char unused; }))

/* Calls transform(f, options) with options given as designated initializers. */
#define BL_WITH_(transform, options, f, ...) \
    transform(f, &(const options){.size = sizeof(options), __VA_ARGS__})

/* 0, if up to three designated initializers would also compile as assignments. An initializer, but
 * no assignment, lets a C integer stand for the bits of a bl_value. */
#define BL_ASSIGNABLE_(options, a, b, c, ...) (0 * (sizeof(__typeof__((options){0} a)) + \
    sizeof(__typeof__((options){0} b)) + sizeof(__typeof__((options){0} c))))

/* clang-format on */

#endif
