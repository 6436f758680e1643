#include "model/operators.h"

#include <math.h>
#include <string.h>

/* clang-format off */
typedef enum operation {
    ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, MODULO, POWER, MAXIMUM, MINIMUM,
    SHIFT_LEFT, SHIFT_RIGHT, BIT_AND, BIT_OR,
    EQUAL, UNEQUAL, LESS, AT_MOST, GREATER, AT_LEAST,
    NEGATE, KEEP, ABSOLUTE, NOT, TO_FLOAT, SQUARE_ROOT, TRUNCATE, FLOOR, CEILING, ROUND,
    CHOOSE
} operation;

struct python_operator {
    operation code;
    size_t arity; /* 0 for two or more, folded from the left */
    const char *names[4];
};

static const python_operator operators[] = {
    {ADD,          0, {"add", "Add"}},
    {SUBTRACT,     2, {"sub"}},
    {MULTIPLY,     0, {"mul", "Mul"}},
    {DIVIDE,       2, {"truediv", "IntTrueDiv", "FloatTrueDiv", "Rational"}},
    {FLOOR_DIVIDE, 2, {"floordiv", "FloorDiv", "CleanDiv"}},
    {MODULO,       2, {"mod", "Mod", "PythonMod"}},
    {POWER,        2, {"pow", "Pow", "PowByNatural", "FloatPow"}},
    {MAXIMUM,      0, {"max", "sym_max", "Max"}},
    {MINIMUM,      0, {"min", "sym_min", "Min"}},
    {SHIFT_LEFT,   2, {"lshift"}},
    {SHIFT_RIGHT,  2, {"rshift"}},
    {BIT_AND,      2, {"and_"}},
    {BIT_OR,       2, {"or_"}},
    {EQUAL,        2, {"eq"}},
    {UNEQUAL,      2, {"ne"}},
    {LESS,         2, {"lt"}},
    {AT_MOST,      2, {"le"}},
    {GREATER,      2, {"gt"}},
    {AT_LEAST,     2, {"ge"}},
    {NEGATE,       1, {"neg"}},
    {KEEP,         1, {"pos", "Integer"}},
    {ABSOLUTE,     1, {"abs"}},
    {NOT,          1, {"not_", "sym_not"}},
    {TO_FLOAT,     1, {"float", "sym_float", "ToFloat"}},
    {SQUARE_ROOT,  1, {"sqrt", "sym_sqrt", "_sym_sqrt"}},
    {TRUNCATE,     1, {"trunc", "int", "sym_int", "TruncToInt"}},
    {FLOOR,        1, {"floor", "FloorToInt"}},
    {CEILING,      1, {"ceil", "CeilToInt"}},
    {ROUND,        1, {"round", "RoundToInt"}},
    {CHOOSE,       3, {"sym_ite"}},
};
/* clang-format on */

const python_operator *find_operator(const char *name) {
    static const char *const modules[] = {"_operator.", "builtins.", "math.", "torch."};
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        name += strncmp(name, modules[i], strlen(modules[i])) == 0 ? strlen(modules[i]) : 0;
    for (const python_operator *row = operators; row < operators + COUNT_OF(operators); row++)
        for (size_t i = 0; i < COUNT_OF(row->names) && row->names[i]; i++)
            if (strcmp(row->names[i], name) == 0)
                return row;
    return NULL;
}

static bl_value fail_overflow(void) {
    return fail("the result does not fit in 64 bits");
}

static bl_value whole(double number) {
    return fabs(number) < 0x1p63 ? bl_int((int64_t)number) : fail_overflow();
}

/* A long double holds every int64 exactly. */
static long double exactly(bl_value number) {
    return bl_kind_of(number) == BL_KIND_FLOAT ? (long double)bl_as_float(number)
                                               : (long double)bl_as_int(number);
}

static bl_value integer_power(int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(result, base, &result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return fail_overflow();
    return bl_int(result);
}

static bl_value on_floats(operation code, double a, double b) {
    double rest = fmod(a, b);
    rest += rest != 0 && (rest < 0) != (b < 0) ? b : 0;
    switch (code) {
    case ADD:
        return bl_float(a + b);
    case SUBTRACT:
        return bl_float(a - b);
    case MULTIPLY:
        return bl_float(a * b);
    case DIVIDE:
        return bl_float(a / b);
    case FLOOR_DIVIDE:
        return bl_float(round((a - rest) / b));
    case MODULO:
        return bl_float(rest);
    case POWER:
        return (a < 0 && b != floor(b)) || (a == 0 && b < 0) ? fail("the power is no real number")
                                                             : bl_float(pow(a, b));
    default:
        return fail("it takes integers");
    }
}

static bl_value on_integers(operation code, int64_t a, int64_t b) {
    int64_t result;
    if ((code == SHIFT_LEFT || code == SHIFT_RIGHT) && b < 0)
        return fail("a shift cannot be negative");
    switch (code) {
    case ADD:
        return __builtin_add_overflow(a, b, &result) ? fail_overflow() : bl_int(result);
    case SUBTRACT:
        return __builtin_sub_overflow(a, b, &result) ? fail_overflow() : bl_int(result);
    case MULTIPLY:
        return __builtin_mul_overflow(a, b, &result) ? fail_overflow() : bl_int(result);
    case FLOOR_DIVIDE:
        return b == -1 ? on_integers(SUBTRACT, 0, a)
                       : bl_int(a / b - (a % b != 0 && (a < 0) != (b < 0)));
    case MODULO:
        return bl_int(b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0));
    case POWER:
        return b < 0 ? on_floats(code, (double)a, (double)b) : integer_power(a, b);
    case SHIFT_LEFT:
        return b > 62 ? fail_overflow() : on_integers(MULTIPLY, a, INT64_C(1) << b);
    case SHIFT_RIGHT:
        return bl_int(a >> (b > 63 ? 63 : b));
    case BIT_AND:
        return bl_int(a & b);
    case BIT_OR:
        return bl_int(a | b);
    default:
        return on_floats(code, (double)a, (double)b);
    }
}

static bl_value binary(operation code, bl_value left, bl_value right) {
    TRY(left);
    long double a = exactly(left), b = exactly(right);
    bool is_real = bl_kind_of(left) == BL_KIND_FLOAT || bl_kind_of(right) == BL_KIND_FLOAT;
    if (code >= EQUAL) {
        const bool answers[] = {(a == b), (a != b), (a < b), (a <= b), (a > b), (a >= b)};
        return bl_bool(answers[code - EQUAL]);
    }
    if (code == MAXIMUM || code == MINIMUM) {
        bl_value chosen = (code == MAXIMUM ? b > a : b < a) ? right : left;
        return is_real ? bl_float(bl_as_float(chosen)) : chosen;
    }
    if (b == 0 && (code == DIVIDE || code == FLOOR_DIVIDE || code == MODULO))
        return fail("it divides by zero");
    if (is_real)
        return on_floats(code, (double)a, (double)b);
    bl_value result = on_integers(code, (int64_t)a, (int64_t)b);
    bool is_logical = (code == BIT_AND || code == BIT_OR) && bl_kind_of(left) == BL_KIND_BOOL &&
                      bl_kind_of(right) == BL_KIND_BOOL;
    return is_logical ? bl_bool(bl_as_int(result)) : result;
}

static bl_value unary(operation code, bl_value number) {
    double real = bl_as_float(number);
    switch (code) {
    case NEGATE:
        return binary(MULTIPLY, number, bl_int(-1));
    case KEEP:
        return number;
    case ABSOLUTE:
        return signbit(real) ? unary(NEGATE, number) : number;
    case NOT:
        return bl_bool(real == 0);
    case TO_FLOAT:
        return bl_float(real);
    case SQUARE_ROOT:
        return real < 0 ? fail("the root is no real number") : bl_float(sqrt(real));
    default:
        if (bl_kind_of(number) != BL_KIND_FLOAT)
            return bl_int(bl_as_int(number));
        return whole((code == FLOOR     ? floor
                      : code == CEILING ? ceil
                      : code == ROUND   ? nearbyint
                                        : trunc)(real));
    }
}

static bl_value apply(const python_operator *op, size_t count, const bl_value *args) {
    if (op->arity ? count != op->arity : count < 2)
        return fail("it has the wrong number of arguments");
    for (size_t i = 0; i < count; i++)
        if (!is_number(args[i]) || bl_kind_of(args[i]) == BL_KIND_COMPLEX)
            return fail("it takes real numbers");
    if (op->code == CHOOSE)
        return args[bl_as_float(args[0]) != 0 ? 1 : 2];
    bl_value result = count == 1 ? unary(op->code, args[0]) : args[0];
    for (size_t i = 1; i < count; i++)
        result = binary(op->code, result, args[i]);
    return result;
}

bl_value operator_apply(const python_operator *op, bl_value args) {
    TRY(args);
    bl_value result = apply(op, item_count(args), items_of(args));
    return bl_failed(result) ? fail_within(result, "%s%s", op->names[0], describe(args)) : result;
}
