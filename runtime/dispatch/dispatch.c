/* Where every op enters, from C and from libtorch. */
#include "dispatch/dispatch.h"

#include "aten/direct.h"
#include "dispatch/checkpoint.h"
#include "dispatch/deferred.h"
#include "dispatch/journal.h"
#include "dispatch/meter.h"
#include "ops/boxed.h"
#include "ops/registry.h"
#include "value/tree.h"

typedef bl_value (*op_runner)(const op_record *op, const bl_value *bound);

static _Thread_local int call_depth;
static _Atomic op_runner below_autograd;

bl_value call_begin(void) {
    if (call_depth >= BL_MAX_CALL_DEPTH)
        return fail("functions and ops call one another at most %d deep", BL_MAX_CALL_DEPTH);
    call_depth++;
    return BL_NONE;
}

void call_end(void) {
    call_depth--;
}

/* A derivative that is attached from outside the dispatcher holds for one reverse level only. */
static bl_value check_maker(bl_value value, const level *current) {
    const cell *wrapped = cell_of(value);
    if (!wrapped || !(wrapped->owner->hid_from_autograd || current->substituting))
        return value;
    shim_maker maker = shim_maker_of(tensor_of(value));
    if (maker == SHIM_BY_SCRIPT)
        return fail("TorchScript's graph optimiser took over part of the function, where %s cannot "
                    "follow it. Call the function or the module itself, not its GraphExecutor",
                    wrapped->owner->type->name);
    if (maker != SHIM_BY_FUNCTION || !wrapped->owner->hid_from_autograd || wrapped->is_followed ||
        !wrapped->owner->open)
        return value;
    level *owner = wrapped->owner;
    bl_value refusal =
        fail("a torch::autograd::Function ran inside %s, where the derivative outside cannot "
             "follow it. Give the function its rules with bl_custom (batchlift::custom), or "
             "detach the tensors that need no outer derivative",
             owner->type->name);
    if (owner->type->take_singly)
        TRY(owner->type->take_singly(owner, "a torch::autograd::Function", refusal));
    else
        TRY(owner->type->follow_function ? owner->type->follow_function(owner, value, refusal)
                                         : refusal);
    return value;
}

static void note_leaving(recording_level *owner) {
    recording_level *current = current_recording();
    if (owner->base.open)
        owner->was_bypassed = true;
    else if (current)
        current->met_leftover = true;
}

static bl_value admit_leaf(bl_value value, void *context) {
    level *current = context;
    for (level *at = current; at && at->substituting && is_tensor(value); at = at->parent)
        value = at->type->substitute ? at->type->substitute(at, value) : value;
    for (const cell *wrapped;
         (wrapped = cell_of(value)) && !level_is_visible(wrapped->owner, current);) {
        if (!wrapped->owner->transparent && !wrapped->may_leave)
            return fail(
                "the tensor %s escaped from %s: it is used outside the call, or the thread, "
                "that it belongs to. Return it from the function instead (with has_aux "
                "under a derivative)",
                describe(value), wrapped->owner->type->name);
        if (wrapped->owner->type->records)
            note_leaving((recording_level *)wrapped->owner);
        value = value_hold(wrapped->inner);
    }
    if (cell_of(value))
        note_requires_grad(value, cell_of(value));
    return check_maker(value, current);
}

bl_value admit(bl_value value) {
    return tree_map(value, admit_leaf, level_current());
}

/* Such as "vmap(grad)". */
static const char *describe_levels(const level *innermost) {
    const char *text = innermost->type->name;
    for (const level *outer = innermost->parent; outer; outer = outer->parent)
        text = bl_as_string(format_string("%s(%s)", outer->type->name, text));
    return text;
}

/* Each enclosing op replaces the place, so that the user sees the call that they made. */
static bl_value located(bl_value error, const op_record *op, const bl_value *bound) {
    const level *current = level_current();
    const char *call = describe_call(op, bound);
    return fail_at(error,
                   current ? bl_as_string(format_string("%s: %s", describe_levels(current), call))
                           : call);
}

static bl_value run_at(level *at, const op_record *op, const bl_value *args) {
    if (!at)
        return meter_note(op, args, checkpoint_run(op, args));
    if (at->journal)
        TRY(journal_note(at, op, args));
    return at->type->run(at, op, args);
}

static bl_value run_admitted(const op_record *op, const bl_value *bound) {
    level *current = level_current();
    bl_value args[OP_MAX_ARGS];
    bool changed = false;
    for (int i = 0; i < op->param_count; i++) {
        args[i] = bound[i];
        if (op->tensor_params >> i & 1)
            TRY(args[i] = tree_map(bound[i], admit_leaf, current));
        changed |= args[i].bits != bound[i].bits;
    }
    if (!changed && !current)
        return deferred_around(NULL, op, bound, run_at);
    TRY(call_begin());
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, deferred_around(current, op, changed ? args : bound, run_at));
    call_end();
    return changed ? with_written_results(op, bound, result) : result;
}

bl_value dispatch(const op_record *op, const bl_value *bound) {
    bl_value result = run_admitted(op, bound);
    return bl_failed(result) ? located(result, op, bound) : result;
}

bl_value dispatch_unbound(const op_record *op, const bl_value *args) {
    bl_value bound[OP_MAX_ARGS];
    bl_value result = bind_arguments(op, (size_t)op->param_count, args, true, bound);
    result = bl_failed(result) ? result : dispatch(op, bound);
    return op->written_params ? note_failure(result) : result;
}

bl_value dispatch_as(const char *op_name, const op_record *op, const bl_value *args) {
    const op_record *other = op_named(op_name);
    if (!other)
        return fail("a rule needs the unknown op %s", op_name);
    bl_value taken[OP_MAX_ARGS] = {0};
    for (int i = 0; i < other->param_count; i++) {
        int index = op_param_index(op, other->params[i].name);
        taken[i] = index < 0 ? BL_DEFAULT : args[index];
    }
    return dispatch_unbound(other, taken);
}

bl_value dispatch_below(level *self, const op_record *op, const bl_value *bound) {
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < op->param_count; i++)
        TRY(args[i] = op->tensor_params >> i & 1 ? unwrap(self, bound[i]) : bound[i]);
    level *previous = level_switch(self->parent);
    bl_value result = run_admitted(op, args);
    level_switch(previous);
    return result;
}

bl_value call_composite(const op_record *op, const bl_value *bound) {
    const composite_entry *entry = registry_find(RULES_COMPOSITE, op);
    return entry ? entry->expand(op, bound) : call_libtorch(op, bound, SHIM_ENTER_COMPOSITE);
}

bl_value with_written_results(const op_record *op, const bl_value *bound, bl_value result) {
    if (!op->written_params || op->result_count == 0 || bl_failed(result))
        return result;
    bl_value results[OP_MAX_ARGS];
    /* An out= op returns its out= arguments, and no input that it also writes to. */
    uint64_t outs = op->written_params >> op_input_count(op) << op_input_count(op);
    uint64_t left = outs ? outs : op->written_params;
    for (int i = 0; i < op->result_count; i++) {
        if (op->results[i].written && left) {
            results[i] = value_hold(bound[__builtin_ctzll(left)]);
            left &= left - 1;
        } else {
            results[i] = op->result_count == 1 ? result : bl_at(result, (size_t)i);
        }
    }
    return op->result_count == 1 ? results[0] : bl_tuple((size_t)op->result_count, results);
}

bool op_autocasts(const op_record *op, const bl_value *bound) {
    tensor_walk first = walk_tensors(op, bound);
    return op->handle && next_tensor(&first) && shim_autocasts(op->handle, tensor_of(first.tensor));
}

shim_modes stop_autocast(void) {
    shim_modes saved = shim_get_modes(), modes = saved;
    if (shim_modes_stop_autocast(&modes))
        shim_set_modes(&modes);
    return saved;
}

bool is_ordinary_but_for_autocast(void) {
    if (shim_thread_is_ordinary())
        return true;
    shim_modes saved = stop_autocast();
    bool is_ordinary = shim_thread_is_ordinary();
    shim_set_modes(&saved);
    return is_ordinary;
}

static bl_value serve(const shim_op *handle, shim_stack *stack, op_runner run) {
    const op_record *op = op_of_handle(handle);
    if (!op || !run)
        return fail("libtorch sent Batchlift an op that it cannot run");
    bl_value args[OP_MAX_ARGS];
    TRY(pop_values(stack, op->param_count, op->params, args));
    bl_value result = run(op, args);
    TRY(result);
    if (op->result_count > 1 && item_count(result) != (size_t)op->result_count)
        return fail("%s must give %d results, not %s", op->name, op->result_count,
                    describe(result));
    return push_values(stack, op->result_count, op->results,
                       op->result_count == 1 ? &result : items_of(result));
}

static bool hook(const shim_op *handle, shim_stack *stack, op_runner run) {
    bl_scope outer = bl_enter(), scope = bl_enter();
    bl_value outcome = bl_leave(scope, serve(handle, stack, run));
    bool served = !bl_failed(outcome) || raise_in_shim(outcome);
    bl_leave(outer, BL_NONE);
    return served;
}

bool dispatch_front_hook(const shim_op *handle, shim_stack *stack) {
    return hook(handle, stack, dispatch);
}

bool dispatch_back_hook(const shim_op *handle, shim_stack *stack) {
    return hook(handle, stack, below_autograd);
}

void dispatch_set_below_autograd(op_runner run) {
    below_autograd = run;
}
