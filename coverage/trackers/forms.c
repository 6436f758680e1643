/* An op's arguments from a sample: its own, or that of the op of which it is a form. */
#include "coverage/command/device.h"
#include "coverage/trackers/compare.h"
#include "coverage/trackers/draw.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <batchlift/settings.h>

int corresponding_param(const op_record *op, int index, const op_record *base) {
    int named = op_param_index(base, op->params[index].name);
    if (named >= 0 || is_out_param(&op->params[index]) || index >= base->param_count)
        return named;
    return op_param_index(op, base->params[index].name) < 0 ? index : -1;
}

/* Gives the parameters that are still BL_DEFAULT their defaults. */
static bl_value completed(const op_record *op, bl_value *args) {
    for (int i = 0; i < op->param_count; i++) {
        const op_param *param = &op->params[i];
        TRY(args[i]);
        if (is_default(args[i]) && param->type == SHIM_DEVICE && !device_is_cpu())
            args[i] = bl_string(device_name());
        if (is_default(args[i]))
            args[i] = param->default_value;
        if (is_default(args[i]) && !param->optional)
            return fail("no value for %s", param->name);
        if (is_default(args[i]))
            args[i] = BL_NONE;
    }
    return bl_tuple((size_t)op->param_count, args);
}

/* The base's results, which leave its arguments as they are. */
static bl_value results_of(const op_record *base, bl_value args) {
    return bl_apply(op_function(base), with_written_copied(base, args));
}

static bl_value stale_like(bl_value result, void *unused) {
    (void)unused;
    return is_tensor(result)
               ? bl_ones(bl_shape(result), bl_dtype_of(result), BL_NONE, bl_device_of(result))
               : result;
}

/* Gives each `out=` parameter that has no value a tensor like the base's result. */
static bl_value add_outputs(const op_record *op, bl_value base_args, bl_value *args) {
    bl_value results = tree_map(results_of(op->base, base_args), stale_like, NULL);
    TRY(results);
    if (op->base->result_count == 1)
        results = BL_TUPLE(results);
    for (int i = 0, next = 0; i < op->param_count; i++) {
        if (!is_out_param(&op->params[i]))
            continue;
        if (is_default(args[i]))
            args[i] = bl_at(results, (size_t)next);
        next++;
    }
    return BL_NONE;
}

/* An in-place form cannot broadcast its first argument, so that is done beforehand. */
static bl_value broadcast_to_result(const op_record *base, bl_value base_args) {
    bl_value self = bl_at(base_args, 0);
    if (!is_tensor(self) || item_count(tensors_of(base_args)) < 2)
        return self;
    bl_value result = results_of(base, base_args);
    if (!is_tensor(result) || bl_same(bl_shape(result), bl_shape(self)))
        return self;
    return bl_clone(bl_expand(self, bl_shape(result)));
}

/* What a `_foreach` parameter takes in place of `value`, which the base took. */
static bl_value foreach_item(const op_param *param, bl_value value) {
    bool single = param->type == SHIM_TENSOR && !param->list;
    return single && is_tensor(value) ? bl_select(bl_flatten(value), 0, 0) : value;
}

static bl_value arguments_for(const sample *s, const op_record *op, drawing *d);

static bl_value inherit(const sample *s, const op_record *op, drawing *d, bl_value *args) {
    bl_value first = arguments_for(s, op->base, d), second = first;
    if (op->form == FORM_FOREACH) {
        d->known_count = 0;
        second = arguments_for(s, op->base, d);
    }
    TRY(first);
    TRY(second);
    for (int i = 0; i < op->param_count; i++) {
        int from = corresponding_param(op, i, op->base);
        if (from < 0 || !is_default(args[i]))
            continue;
        args[i] = items_of(first)[from];
        if (op->form == FORM_FOREACH && op->params[i].list && !op->base->params[from].list)
            args[i] = BL_TUPLE(args[i], items_of(second)[from]);
        else if (op->form == FORM_FOREACH)
            args[i] = foreach_item(&op->params[i], args[i]);
    }
    if (op->form == FORM_IN_PLACE && op != s->written_for)
        args[0] = broadcast_to_result(op->base, first);
    return op->form == FORM_OUT ? add_outputs(op, first, args) : BL_NONE;
}

static bl_value arguments_for(const sample *s, const op_record *op, drawing *d) {
    bl_value args[OP_MAX_ARGS] = {0};
    bool own = op == s->written_for || op == s->written_for->base;
    bool lacks_output = false;
    for (int i = 0; own && i < op->param_count; i++) {
        const char *name = op->params[i].name;
        if (json_object_get(json_object_get(s->spec, "args"), name))
            args[i] = draw_named(d, name);
        else
            lacks_output |= is_out_param(&op->params[i]) && op->form == FORM_OUT;
    }
    if (!own || lacks_output)
        TRY(inherit(s, op, d, args));
    return completed(op, args);
}

static bl_value draw_example(const sample *s, drawing *d) {
    d->spec = s->spec;
    TRY(bl_seed((uint64_t)d->example)); /* for a sample that calls a random op */
    return arguments_for(s, s->op, d);
}

bl_value sample_draw(const sample *s, int example) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, draw_example(s, &(drawing){.example = example}));
}

bl_value sample_sources(const sample *s, int example, uint64_t *constant) {
    bl_scope scope = bl_enter();
    drawing d = {.example = example, .for_derivatives = true};
    bl_value args = draw_example(s, &d);
    *constant = d.constant_sources;
    return bl_leave(scope, bl_failed(args) ? args : bl_tuple(d.source_count, d.sources));
}

bl_value sample_from_sources(const sample *s, bl_value sources) {
    TRY(sources);
    bl_scope scope = bl_enter();
    return bl_leave(scope, draw_example(s, &(drawing){.for_derivatives = true, .given = sources}));
}
