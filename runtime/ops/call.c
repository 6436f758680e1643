#include "ops/call.h"

#include "value/text.h"

#include <string.h>

bl_value op_argument(const op_record *op, const bl_value *args, const char *name) {
    int index = op_required_param(op, name);
    return index < 0 ? BL_NONE : args[index];
}

void op_set_argument(const op_record *op, bl_value *args, const char *name, bl_value value) {
    int index = op_required_param(op, name);
    if (index >= 0)
        args[index] = value;
}

int64_t int_or_zero(bl_value value) {
    return is_none(value) ? 0 : bl_as_int(value);
}

double float_or_zero(bl_value value) {
    return is_none(value) ? 0 : bl_as_float(value);
}

void op_call_init(op_call *c, const op_record *op, const bl_value *bound) {
    c->op = op;
    memcpy(c->args, bound, (size_t)op->param_count * sizeof *bound);
}

const char *describe_call(const op_record *op, const bl_value *bound) {
    text out = {0};
    text_add(&out, "%s(", op->name);
    const char *separator = "";
    for (int i = 0; i < op->param_count; i++) {
        if (bl_same(bound[i], op->params[i].default_value))
            continue;
        text_add(&out, "%s%s: %s", separator, op->params[i].name, describe(bound[i]));
        separator = ", ";
    }
    text_add(&out, ")");
    bl_value call = text_finish(&out);
    return bl_failed(call) ? op->name : bl_as_string(call);
}
