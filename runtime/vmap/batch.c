/* How a vmap runs an op: by its rule, from its functional form, as a composite, or in a loop. */
#include "dispatch/probe.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <string.h>
#include <time.h>

static _Thread_local batch_observer *observer;

batch_observer *batch_observe(batch_observer *next) {
    batch_observer *previous = observer;
    observer = next;
    return previous;
}

double batch_report_time(void) {
    struct timespec time = {0};
    if (observer)
        clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

void batch_report_split(bl_value read, size_t group_count, double started) {
    if (observer && observer->split && !bl_failed(read))
        observer->split(observer, bl_as_string(read), group_count, batch_report_time() - started);
}

const batching_rule *batch_rule_of(const op_record *op) {
    const batching_entry *entry = registry_find(RULES_BATCHING, op);
    if (entry || op->form != FORM_IN_PLACE)
        return entry ? &entry->rule : NULL;
    entry = registry_find(RULES_BATCHING, op->base);
    return entry && entry->rule.in_place ? &entry->rule : NULL;
}

static batch_way way_without_rule(const op_record *op) {
    if (op->form != FORM_OWN)
        return WAY_DERIVED;
    return op_is_composite(op) ? WAY_COMPOSITE : WAY_LOOP;
}

static batch_way first_way(const op_record *op, const batching_rule *rule) {
    if (!rule)
        return way_without_rule(op);
    if (rule->looped)
        return WAY_LOOP;
    return rule->refusal ? WAY_REFUSED : rule->decomposed ? WAY_COMPOSITE : WAY_RULE;
}

batch_way batch_way_of(const op_record *op) {
    return first_way(op, batch_rule_of(op));
}

bl_value run_batching_definition(const op_call *call) {
    batch_call c = {call->op, batch_rule_of(call->op), .given = call->args, .expected = BL_NONE};
    memcpy(c.args, call->args, (size_t)call->op->param_count * sizeof *c.args);
    return c.rule && c.rule->per_example ? c.rule->run(&c) : fail("it has no definition");
}

bl_value batch_read_arguments(batch_call *c) {
    c->mapped = 0;
    for (tensor_walk walk = walk_tensors(c->op, c->given); next_tensor(&walk);) {
        const cell *wrapped = cell_at(&c->level->base, walk.tensor);
        c->mapped |= wrapped && wrapped->batched ? (uint64_t)1 << walk.param : 0;
    }
    for (int i = 0; i < c->op->param_count; i++) {
        c->args[i] = c->given[i];
        if (c->op->tensor_params >> i & 1)
            TRY(c->args[i] = unwrap(&c->level->base, c->given[i]));
    }
    return BL_NONE;
}

static bl_value in_dim_of(bl_value leaf, void *owner) {
    const cell *wrapped = cell_at(owner, leaf);
    return wrapped && wrapped->batched ? bl_int(0) : BL_NONE;
}

bl_value batch_in_dims(batch_level *self, bl_value values) {
    return tree_map(values, in_dim_of, &self->base);
}

static bl_value take_step(batch_call *c, batch_way way) {
    const op_record *op = c->op;
    if (way == WAY_REFUSED)
        return fail("%s", c->rule->refusal);
    if (way == WAY_COMPOSITE && op_is_composite(op))
        return call_composite(op, c->given);
    if (way == WAY_COMPOSITE)
        return call_libtorch(op, c->given, SHIM_ENTER_EXPLICIT_COMPOSITE);
    /* Trying a random op would use up draws, the first time only. */
    bool draws = op_draws(op, c->given);
    if (is_none(c->expected) && (way == WAY_LOOP ? c->size == 0 : !draws))
        TRY(c->expected = probe(op, c->given, false));
    if (way == WAY_DERIVED)
        return batch_by_base(c);
    if (way != WAY_RULE || !c->rule->claims_written)
        TRY(batch_separate_written(c));
    /* Forward mode compares the layouts of a view and its tangent even where they are empty. */
    bool lays_out = way == WAY_RULE && !c->rule->per_example && (op->is_view || c->rule->lays_out);
    if (c->size == 0 && !is_none(c->expected) && !lays_out)
        return batch_of_nothing(c);
    return way == WAY_RULE ? batch_by_rule(c) : batch_by_loop(c);
}

static bl_value run_mapped(batch_call *c, batch_way *way) {
    *way = first_way(c->op, c->rule);
    bl_value result = take_step(c, *way);
    if (result.bits == DECLINE.bits) {
        TRY(batch_read_arguments(c));
        *way = way_without_rule(c->op);
        result = take_step(c, *way);
    }
    bool stands =
        !bl_failed(result) || *way == WAY_COMPOSITE || (observer && observer->tests_rules);
    return stands ? result : batch_after_failure(c, result);
}

/* Whether an outer vmap would run this composite by a rule, which expanding it here would miss. */
static bool has_rule_below(const op_record *op, const bl_value *args) {
    if (op->is_view || op->written_params || !batch_rule_of(op))
        return false;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (varies_by_example(walk.tensor))
            return true;
    return false;
}

bl_value batch_permit_draw(batch_level *self, const op_record *op, const bl_value *args) {
    if (self->randomness == BL_RANDOMNESS_ERROR)
        return fail("the op draws random numbers. Set vmap's randomness to \"different\" "
                    "(BL_RANDOMNESS_DIFFERENT) or \"same\" (BL_RANDOMNESS_SAME)");
    return self->marks ? random_mark_first(self->marks, op, args) : BL_NONE;
}

static bl_value run_call(level *base, const op_record *op, const bl_value *args) {
    batch_level *self = (batch_level *)base;
    bool wrapped = false, mapped = false;
    for (tensor_walk walk = walk_tensors(op, args); !mapped && next_tensor(&walk);) {
        const cell *ours = cell_at(base, walk.tensor);
        wrapped |= ours != NULL;
        mapped = ours && ours->batched;
    }
    if (wrapped && op_autocasts(op, args))
        return call_libtorch(op, args, SHIM_ENTER_AUTOCAST);
    bool draws = op_draws(op, args), composite = op_is_composite(op);
    if (!mapped && composite && (draws || (wrapped && !has_rule_below(op, args))))
        return call_composite(op, args);
    if (!mapped && !(draws && self->randomness == BL_RANDOMNESS_DIFFERENT))
        return batch_shared(self, op, args);

    batch_call c;
    memset(&c, 0, offsetof(batch_call, args));
    c.op = op;
    /* A composite's own ops say whether it draws after all. */
    c.rule = draws && self->randomness == BL_RANDOMNESS_ERROR ? NULL : batch_rule_of(op);
    c.level = self;
    c.size = self->size;
    c.randomness = self->randomness;
    c.given = args;
    TRY(batch_read_arguments(&c));
    batch_way way;
    return observer ? observer->around(observer, &c, run_mapped) : run_mapped(&c, &way);
}

static bl_value run_op(level *base, const op_record *op, const bl_value *args) {
    batch_level *self = (batch_level *)base;
    if (!is_none(self->split.read))
        return batch_after_split(self, op, args);
    self->op_count++;
    atomic_store_explicit(&base->refused_memory, false, memory_order_relaxed);
    if (!op_draws(op, args) || op_is_composite(op))
        return run_call(base, op, args);
    TRY(batch_permit_draw(self, op, args));
    return draw_logged(self, op, args, run_call);
}

static const level_type batch_type = {
    .name = "vmap", .run = run_op, .agree = batch_level_agree, .take_singly = batch_take_singly};

batch_level *as_batch(level *any) {
    return any && any->type == &batch_type ? (batch_level *)any : NULL;
}

batch_level *as_vmap(level *any) {
    return as_batch(any) ? as_batch(any) : as_single(any);
}

bl_value batch_open(batch_level **opened) {
    level *base;
    TRY(level_open(&batch_type, sizeof(batch_level), &base));
    *opened = (batch_level *)base;
    return BL_NONE;
}
