/* Calling functions and ops from C. */
#include "dispatch/deferred.h"
#include "dispatch/dispatch.h"
#include "dispatch/numbers.h"
#include "dispatch/pool.h"
#include "dispatch/restart.h"
#include "value/op_id.h"
#include "value/text.h"

#include <string.h>

bl_value bl_op(const char *name) {
    TRY(runtime_start());
    if (!name)
        return fail("bl_op: the name is NULL");
    bool exact = strchr(name, '.') != NULL;
    const op_record *op = exact ? op_named(name) : op_overloads(name);
    if (!op)
        return fail("unknown op \"%.200s\"; the nearest name is \"%s\"", name,
                    op_nearest_name(name));
    return (bl_value){exact ? op->id : op->stem_id};
}

bl_value bl_op_signature(const char *name) {
    bl_value f = bl_op(name);
    TRY(f);
    bool exact;
    text lines = {0};
    for (const op_record *op = op_of_function(f, &exact); op; op = exact ? NULL : op->next_overload)
        text_add(&lines, "%s%s", lines.length ? "\n" : "",
                 op->schema + (op->builtin ? strlen("aten::") : 0));
    return text_finish(&lines);
}

static bool is_op(bl_value f) {
    return is_op_id(f.bits);
}

static bl_value call_op(bl_value f, size_t count, const bl_value *args, bl_value keywords) {
    bl_value bound[OP_MAX_ARGS], result = runtime_start();
    for (size_t i = 0; i < count && !bl_failed(result); i++)
        result = bl_failed(args[i]) ? args[i] : result;
    const op_record *op = NULL;
    if (!bl_failed(result))
        result = bind_call(f, count, args, keywords, &op, bound);
    if (!bl_failed(result))
        result = dispatch_with_numbers(op, bound);
    if (!bl_failed(result))
        return result;
    /* Nobody looks at what an op that writes in place returns. */
    bool exact;
    op = op ? op : op_of_function(f, &exact);
    return op && op->written_params ? note_failure(result) : result;
}

static bl_value run_function(bl_value f, bl_value args) {
    TRY(call_begin());
    bool is_transform = function_is_ours(f);
    if (is_transform)
        pool_begin();
    bl_value result = is_transform ? BL_NONE : deferred_before_function();
    if (!bl_failed(result))
        result = is_transform ? function_run(f, args) : run_users_function(f, args);
    if (is_transform)
        pool_end();
    call_end();
    return result;
}

bl_value bl_apply(bl_value f, bl_value args) {
    if (bl_kind_of(f) != BL_KIND_FUNCTION)
        return fail_kind(f, "what is called", "a function");
    if (!is_tuple(args))
        return fail_kind(args, "the second argument of bl_apply", "a tuple of arguments");
    if (is_op(f))
        return call_op(f, item_count(args), items_of(args), BL_NONE);
    TRY(runtime_start());
    /* The callback may drop the function or its arguments. */
    value_retain(f);
    value_retain(args);
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, run_function(f, args));
    value_release(args);
    value_release(f);
    return result;
}

bl_value bl_call(bl_value f, size_t count, const bl_value *args) {
    if (count && !args)
        return fail("bl_call: the arguments are NULL");
    if (is_op(f))
        return call_op(f, count, args, BL_NONE);
    bl_scope scope = bl_enter();
    return bl_leave(scope, bl_apply(f, bl_tuple(count, args)));
}

bl_value bl_apply_keywords(bl_value op, bl_value args, bl_value keywords) {
    if (!is_op(op))
        return fail_kind(op, "the first argument of bl_apply_keywords", "an op from bl_op");
    if (!is_tuple(args))
        return fail_kind(args, "the second argument of bl_apply_keywords", "a tuple of arguments");
    if (bl_kind_of(keywords) != BL_KIND_DICT && !is_none(keywords))
        return fail_kind(keywords, "the third argument of bl_apply_keywords", "a dict");
    return call_op(op, item_count(args), items_of(args), keywords);
}
