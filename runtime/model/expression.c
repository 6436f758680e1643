#include "model/expression.h"

#include "model/operators.h"
#include "value/tensor.h"

#include <string.h>

static bool calls(bl_value expression, const char *name) {
    return is_tuple(expression) && strcmp(bl_as_string(items_of(expression)[0]), name) == 0;
}

ptrdiff_t expression_symbol(bl_value expression) {
    return calls(expression, SYMBOL) ? bl_as_int(items_of(expression)[1]) : -1;
}

ptrdiff_t expression_unknown(bl_value expression, const bindings *known) {
    ptrdiff_t found = expression_symbol(expression);
    if (found >= 0)
        return is_none(known->symbols[found]) ? found : -1;
    for (size_t i = 1; found < 0 && i < item_count(expression); i++)
        found = expression_unknown(items_of(expression)[i], known);
    return found;
}

static bl_value extent(bl_value tensor, int64_t dim, bool is_stride) {
    shim_meta meta = meta_of(tensor);
    if (dim < 0 || dim >= meta.rank || !meta.dense)
        return fail("it asks for a dim that %s does not have", describe(tensor));
    return bl_int((is_stride ? meta.strides : meta.sizes)[dim]);
}

bl_value expression_evaluate(bl_value expression, const bindings *known) {
    if (!is_tuple(expression))
        return expression;
    const bl_value *args = items_of(expression) + 1;
    size_t count = item_count(expression) - 1;
    if (calls(expression, SYMBOL))
        return known->symbols[bl_as_int(args[0])];
    if (calls(expression, INPUT))
        return known->inputs[bl_as_int(args[0])];
    if (calls(expression, INPUT_SIZE) || calls(expression, INPUT_STRIDE))
        return extent(known->inputs[bl_as_int(args[0])], bl_as_int(args[1]),
                      calls(expression, INPUT_STRIDE));
    bl_value *values = scratch(count, sizeof *values);
    if (!values)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        if (!is_number(values[i] = expression_evaluate(args[i], known)))
            return values[i];
        /* `and` and `or` are choices, whose other side may divide by zero. */
        if (count == 3 && calls(expression, "sym_ite"))
            return expression_evaluate(args[bl_as_float(values[0]) != 0 ? 1 : 2], known);
    }
    return operator_apply(find_operator(bl_as_string(args[-1])), bl_tuple(count, values));
}

void expression_write(text *out, bl_value expression,
                      const char *(*symbol_name)(const void *context, size_t position),
                      const void *context) {
    if (!is_tuple(expression)) {
        text_add(out, "%s", describe(expression));
        return;
    }
    if (calls(expression, SYMBOL)) {
        text_add(out, "%.40s", symbol_name(context, (size_t)expression_symbol(expression)));
        return;
    }
    const char *sign = calls(expression, "Add") ? " + " : calls(expression, "Mul") ? "*" : NULL;
    bool is_bare = sign || calls(expression, "Integer");
    if (!is_bare)
        text_add(out, "%s(", bl_as_string(items_of(expression)[0]));
    for (size_t i = 1; i < item_count(expression); i++) {
        bool is_grouped = calls(expression, "Mul") && calls(items_of(expression)[i], "Add");
        text_add(out, "%s%s", i == 1 ? "" : sign ? sign : ", ", is_grouped ? "(" : "");
        expression_write(out, items_of(expression)[i], symbol_name, context);
        text_add(out, "%s", is_grouped ? ")" : "");
    }
    text_add(out, "%s", is_bare ? "" : ")");
}
