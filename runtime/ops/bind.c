/* Matches a call's arguments to an op's schema, and picks among overloads. */
#include "ops/bind.h"

#include "ops/boxed.h"

/* The costs of conversions. Of several overloads, the one with the least total is called. */
enum { EXACT, WIDENED, INT_AS_BOOL, NUMBER_AS_TENSOR, MISFIT = 1000 };

static int item_cost(bl_value value, shim_type type) {
    bl_kind kind = bl_kind_of(value);
    switch (type) {
    case SHIM_TENSOR:
        return kind == BL_KIND_TENSOR ? EXACT : is_number(value) ? NUMBER_AS_TENSOR : MISFIT;
    case SHIM_BOOL:
        if (kind == BL_KIND_INT)
            return bl_as_int(value) == 0 || bl_as_int(value) == 1 ? INT_AS_BOOL : MISFIT;
        return kind == BL_KIND_BOOL ? EXACT : MISFIT;
    case SHIM_INT:
        return kind == BL_KIND_INT ? EXACT : MISFIT;
    case SHIM_FLOAT:
        return kind == BL_KIND_FLOAT ? EXACT : kind == BL_KIND_INT ? WIDENED : MISFIT;
    case SHIM_COMPLEX:
        return kind == BL_KIND_COMPLEX ? EXACT : MISFIT;
    case SHIM_SCALAR: /* one past the range of int64 is opaque */
        return is_number(value)                          ? EXACT
               : object_payload(value, shim_object_free) ? WIDENED
                                                         : MISFIT;
    case SHIM_DTYPE:
        return kind == BL_KIND_DTYPE ? EXACT : MISFIT;
    case SHIM_LAYOUT:
    case SHIM_MEMORY_FORMAT:
        return kind == BL_KIND_STRING && enum_code(type, bl_as_string(value)) >= 0 ? EXACT : MISFIT;
    case SHIM_OBJECT:
        return object_payload(value, shim_object_free) ? EXACT : MISFIT;
    default:
        return kind == BL_KIND_STRING ? EXACT : MISFIT;
    }
}

static int cost_of(bl_value value, const op_param *param, bool lenient) {
    bool undefined_allowed = lenient && param->type == SHIM_TENSOR;
    if (is_default(value) && !is_default(param->default_value))
        return EXACT;
    if (is_none(value))
        return param->optional || (undefined_allowed && !param->list) ? EXACT : MISFIT;
    if (!param->list)
        return param->written && !is_tensor(value) ? MISFIT : item_cost(value, param->type);
    if (!is_tuple(value))
        return param->type == SHIM_INT ? item_cost(value, SHIM_INT) + WIDENED : MISFIT;
    /* libtorch reads a fixed number of flags without looking at the length. */
    if (param->type == SHIM_BOOL && param->fixed_length &&
        item_count(value) != (size_t)param->fixed_length)
        return MISFIT;
    int worst = EXACT;
    for (size_t i = 0; i < item_count(value); i++) {
        bl_value item = items_of(value)[i];
        bool absent = is_none(item) && (param->optional_items || undefined_allowed);
        int cost = absent ? EXACT : item_cost(item, param->type);
        worst = cost > worst ? cost : worst;
    }
    return worst;
}

static bl_value converted_item(bl_value value, shim_type type) {
    if (!is_number(value))
        return value;
    shim_value number = number_for_shim(value);
    switch (type) {
    case SHIM_TENSOR:
        return tensor_adopt(shim_wrapped_number(&number));
    case SHIM_BOOL:
        return bl_bool(number.integer != 0);
    case SHIM_FLOAT:
        return bl_float(bl_as_float(value));
    default:
        return value;
    }
}

static bl_value converted(bl_value value, const op_param *param) {
    if (!param->list)
        return converted_item(value, param->type);
    bool repeated = !is_tuple(value);
    size_t count = !repeated             ? item_count(value)
                   : param->fixed_length ? (size_t)param->fixed_length
                                         : 1;
    bl_value *items = scratch(count, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        items[i] = converted_item(repeated ? value : items_of(value)[i], param->type);
    return bl_tuple(count, items);
}

static bl_value fail_argument(const op_record *op, const op_param *param, bl_value value) {
    static const char *const wanted[SHIM_LIST] = {
        [SHIM_TENSOR] = "a tensor",
        [SHIM_BOOL] = "a bool",
        [SHIM_INT] = "an integer",
        [SHIM_FLOAT] = "a real number",
        [SHIM_COMPLEX] = "a complex number",
        [SHIM_SCALAR] = "a number",
        [SHIM_STRING] = "a string",
        [SHIM_DTYPE] = "a dtype such as BL_FLOAT32",
        [SHIM_LAYOUT] = "a layout such as \"strided\"",
        [SHIM_MEMORY_FORMAT] = "a memory format such as \"contiguous_format\"",
        [SHIM_DEVICE] = "a device such as \"cpu\"",
        [SHIM_OBJECT] = "a libtorch object"};
    TRY(value);
    if (is_default(value))
        return fail("%s: the argument `%s` is missing; the schema is %s", op->name, param->name,
                    op->schema);
    return fail("%s: the argument `%s` must be %s%s, not %s; the schema is %s", op->name,
                param->name, param->list ? "a tuple, each item " : "", wanted[param->type],
                describe(value), op->schema);
}

bl_value bind_arguments(const op_record *op, size_t count, const bl_value *args, bool lenient,
                        bl_value *bound) {
    if (count > (size_t)op->param_count)
        return fail("%s takes at most %d arguments, not %zu; the schema is %s", op->name,
                    op->param_count, count, op->schema);
    for (int i = 0; i < op->param_count; i++) {
        const op_param *param = &op->params[i];
        bl_value value = (size_t)i < count ? args[i] : BL_DEFAULT;
        int cost = cost_of(value, param, lenient);
        if (cost >= MISFIT)
            return fail_argument(op, param, value);
        if (is_default(value))
            bound[i] = is_default(param->default_value) ? BL_NONE : param->default_value;
        else if (cost == EXACT)
            bound[i] = value;
        else
            TRY(bound[i] = converted(value, param));
    }
    return BL_NONE;
}

/* Puts each argument at its parameter's position. Returns the first keyword that has no free
 * position, or NULL. */
static const char *arrange(const op_record *op, size_t count, const bl_value *args,
                           bl_value keywords, bl_value *arranged) {
    for (size_t i = 0; i < (size_t)op->param_count; i++)
        arranged[i] = i < count ? args[i] : BL_DEFAULT;
    for (size_t k = 0; k < item_count(keywords); k++) {
        const char *name = bl_as_string(bl_key_at(keywords, k));
        int index = op_param_index(op, name);
        if (index < 0 || (size_t)index < count)
            return name;
        arranged[index] = items_of(keywords)[k];
    }
    return NULL;
}

static int overload_cost(const op_record *op, size_t count, const bl_value *args,
                         bl_value keywords) {
    bl_value arranged[OP_MAX_ARGS];
    if (!op->handle || count > (size_t)op->param_count ||
        arrange(op, count, args, keywords, arranged))
        return MISFIT;
    /* One argument too many must not turn a call into a write. */
    if (count > (size_t)op_input_count(op))
        return MISFIT;
    int total = EXACT;
    for (int i = 0; i < op->param_count && total < MISFIT; i++)
        total += cost_of(arranged[i], &op->params[i], false);
    return total;
}

static bl_value fail_overloads(const op_record *first, size_t count, const bl_value *args,
                               bl_value keywords) {
    bl_value text =
        format_string("%s: no overload takes the arguments %s%s%s; the overloads are", first->stem,
                      describe(bl_tuple(count, args)), item_count(keywords) ? " and " : "",
                      item_count(keywords) ? describe(keywords) : "");
    for (const op_record *op = first; op && !bl_failed(text); op = op->next_overload)
        text = format_string("%s\n  %s", bl_as_string(text), op->schema);
    return bl_failed(text) ? text : bl_error(bl_as_string(text));
}

bl_value bind_call(bl_value f, size_t count, const bl_value *args, bl_value keywords,
                   const op_record **chosen, bl_value *bound) {
    bool exact;
    const op_record *first = op_of_function(f, &exact), *op = first;
    if (!first)
        return fail("unknown op: the linked libtorch lacks one that this program was built with");
    if (!exact && first->next_overload) {
        int least = MISFIT;
        for (const op_record *next = first; next && least > EXACT; next = next->next_overload) {
            int cost = overload_cost(next, count, args, keywords);
            op = cost < least ? next : op;
            least = cost < least ? cost : least;
        }
        if (least == MISFIT)
            return fail_overloads(first, count, args, keywords);
    }
    *chosen = op;
    if (item_count(keywords) == 0 || count > (size_t)op->param_count)
        return bind_arguments(op, count, args, false, bound);
    const char *stray = arrange(op, count, args, keywords, bound);
    if (stray)
        return fail("%s: the argument `%s` is unknown or given twice; the schema is %s", op->name,
                    stray, op->schema);
    return bind_arguments(op, (size_t)op->param_count, bound, false, bound);
}
