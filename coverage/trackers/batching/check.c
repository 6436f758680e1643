/* Runs an op's samples under vmap and in the loop, for each choice of mapped tensors. */
#include "coverage/command/device.h"
#include "coverage/command/jobs.h"
#include "coverage/trackers/checks.h"
#include "coverage/trackers/compare.h"

#include "dispatch/dispatch.h"

#include <batchlift/ops.h>
#include <string.h>

enum { ALL_CHOICES_UP_TO = 4, SEED = 7, SEEDS_TRIED = 12 };

/* A set of a call's tensors, which are numbered through the arguments and their lists. */
typedef uint64_t tensor_set;

typedef struct trial {
    const sample *sample;
    bl_value args;              /* the first example's, of which the loop and vmap use all else */
    bl_value tensors[EXAMPLES]; /* a tuple for each example */
    size_t count;
    int param_of[MAX_SAMPLE_TENSORS];
    tensor_set written;   /* by the schema, or in fact */
    tensor_set workspace; /* a kernel's scratch memory, whose bytes mean nothing afterwards */
    tensor_set opaque;    /* handles, which mean nothing once they are copied */
    bool draws;
    double tolerance;
    tensor_set mapped;
    bool last_axis;
} trial;

/* What a call did, to one example or to all. */
typedef struct effect {
    bl_value results;   /* flat, followed by the written tensors as the op left them */
    bl_value memory;    /* what the caller's tensors hold afterwards */
    tensor_set aliased; /* those that share memory with a result */
    const op_record *looped;
} effect;

static bool has(tensor_set set, size_t k) {
    return set >> k & 1;
}

static bl_value example_tensor(const trial *t, int example, size_t k) {
    return items_of(t->tensors[has(t->mapped, k) ? example : 0])[k];
}

static bl_value fresh_tensor(const trial *t, int example, size_t k) {
    bl_value tensor = example_tensor(t, example, k);
    return has(t->opaque, k) ? tensor : copy_of(tensor);
}

static bl_value call_op(const trial *t, bl_value tensors, tensor_set *aliased) {
    bl_value result = bl_apply(op_function(t->sample->op), with_tensors(t->args, tensors));
    TRY(result);
    bl_value outputs = tensors_of(result), all[MAX_SAMPLE_TENSORS + 1] = {result};
    size_t count = 1;
    *aliased = 0;
    for (size_t k = 0; k < t->count; k++) {
        bl_value input = items_of(tensors)[k];
        if (has(t->written, k))
            all[count++] = input;
        for (size_t i = 0; i < item_count(outputs) && meta_of(input).dense; i++) {
            bl_value output = items_of(outputs)[i];
            if (meta_of(output).dense && bl_numel(output) > 0 && share_memory(output, input))
                *aliased |= (tensor_set)1 << k;
        }
    }
    bl_value leaves = bl_tree_leaves(bl_tuple(count, all));
    TRY(leaves);
    bl_value *dense = scratch(item_count(leaves) + 1, sizeof *dense);
    if (!dense)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(leaves); i++)
        dense[i] = sample_is_workspace(t->sample, i) ? BL_NONE : densified(items_of(leaves)[i]);
    return with_items(leaves, dense);
}

/* Fresh copies of the tensors, the mapped ones stacked. With `alike`, all examples are the first.
 */
static bl_value batch_of(const trial *t, bool alike) {
    bl_value tensors[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < t->count; k++) {
        bl_value examples[EXAMPLES];
        for (int e = 0; e < EXAMPLES; e++)
            examples[e] = example_tensor(t, alike ? 0 : e, k);
        /* `data` starts the count of writes at zero, as it is for the loop's copies. */
        tensors[k] = has(t->mapped, k)
                         ? bl_data(stacked(bl_tuple(EXAMPLES, examples), t->last_axis))
                         : fresh_tensor(t, 0, k);
    }
    return bl_tuple(t->count, tensors);
}

static bl_value slice_of(const trial *t, bl_value batch, int example, size_t k) {
    bl_value tensor = bl_at(batch, k);
    return has(t->mapped, k) ? bl_select(tensor, t->last_axis ? -1 : 0, example) : tensor;
}

/* The plain op on one example: on copies of its own, or if `batch` is given, on slices of that. */
static bl_value run_example(const trial *t, int example, bl_value batch, int seed, effect *e) {
    bl_value memory[MAX_SAMPLE_TENSORS], passed[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < t->count; k++) {
        memory[k] = is_none(batch) ? fresh_tensor(t, example, k) : slice_of(t, batch, example, k);
        /* An op such as t_ changes the shape of the tensor that it gets. */
        passed[k] = meta_of(memory[k]).dense ? bl_detach(memory[k]) : memory[k];
    }
    e->memory = bl_tuple(t->count, memory);
    TRY(bl_seed((uint64_t)seed));
    bl_scope scope = bl_enter();
    e->results = bl_leave(scope, call_op(t, bl_tuple(t->count, passed), &e->aliased));
    return e->results;
}

static bl_value run_loop(const trial *t, bl_value batch, effect *effects) {
    for (int e = 0; e < EXAMPLES; e++) {
        TRY(run_example(t, e, batch, SEED, &effects[e]));
        bl_value mine = tensors_of(effects[e].results), first = tensors_of(effects[0].results);
        bool alike = item_count(mine) == item_count(first);
        for (size_t i = 0; alike && i < item_count(mine); i++)
            alike = !bl_failed(compare(items_of(mine)[i], items_of(first)[i], ANY_VALUES));
        if (!alike)
            return fail("the examples' results differ in shape");
    }
    return BL_NONE;
}

typedef struct mapped_call {
    const trial *trial;
    tensor_set aliased;
    bl_value outline; /* the results, with a stand-in for each tensor; kept */
    bl_value stand_in;
} mapped_call;

static bl_value stand_in_for(bl_value leaf, void *call) {
    return is_tensor(leaf) ? ((mapped_call *)call)->stand_in : leaf;
}

static bl_value call_mapped(bl_value args, void *context) {
    mapped_call *call = context;
    bl_value results = call_op(call->trial, bl_at(args, 0), &call->aliased);
    TRY(results);
    bl_drop(call->outline);
    call->outline = bl_keep(tree_map(results, stand_in_for, call));
    return tensors_of(results);
}

static bl_value run_vmap(const trial *t, bl_randomness randomness, int seed, bool alike,
                         effect *e) {
    bl_value in_dims[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < t->count; k++)
        in_dims[k] = has(t->mapped, k) ? bl_int(t->last_axis ? -1 : 0) : BL_NONE;
    /* The last argument gives the batch its size when the op has nothing mapped. */
    mapped_call call = {.trial = t, .stand_in = placed(bl_zeros(BL_TUPLE(EXAMPLES)))};
    *e = (effect){.memory = batch_of(t, alike)};
    TRY(bl_seed((uint64_t)seed));
    bl_value tensors =
        vmap_watched(bl_fn(call_mapped, &call), BL_TUPLE(bl_tuple(t->count, in_dims), 0),
                     randomness, BL_TUPLE(e->memory, call.stand_in), &e->looped);
    e->results = value_hold(with_tensors(call.outline, tensors));
    e->aliased = call.aliased;
    bl_drop(call.outline);
    return e->results;
}

static const char *tensor_name(const trial *t, size_t k) {
    const op_param *param = &t->sample->op->params[t->param_of[k]];
    size_t first = k;
    while (first > 0 && t->param_of[first - 1] == t->param_of[k])
        first--;
    return param->list ? bl_as_string(format_string("%s[%zu]", param->name, k - first))
                       : param->name;
}

static bl_value result_of_example(bl_value results, size_t i, int example) {
    bl_value all = items_of(results)[i];
    return is_tensor(all) ? bl_select(all, 0, example) : all;
}

static bl_value compare_aliasing(const trial *t, tensor_set got, tensor_set expected) {
    /* A view whose place is mapped too, as for narrow.Tensor, has no strides to describe it. */
    bool must_alias = t->sample->op->is_view && (t->mapped & ~expected) == 0;
    for (size_t k = 0; k < t->count; k++) {
        if (has(t->mapped & got & ~expected, k))
            return fail("a result shares memory with %s, unlike the loop's", tensor_name(t, k));
        if (must_alias && has(t->mapped & expected & ~got, k))
            return fail("the result is a copy, not a view of %s", tensor_name(t, k));
    }
    return BL_NONE;
}

static bl_value compare_effects(const trial *t, const effect *got, const effect *loop,
                                double tolerance) {
    size_t count = item_count(loop[0].results);
    if (item_count(got->results) != count)
        return fail("there are %zu results, not %zu", item_count(got->results), count);
    for (int e = 0; e < EXAMPLES; e++) {
        for (size_t i = 0; i < count; i++) {
            bl_value same = compare(result_of_example(got->results, i, e),
                                    bl_at(loop[e].results, i), tolerance);
            if (bl_failed(same))
                return fail_within(same, "result %zu of example %d", i, e);
        }
        for (size_t k = 0; k < t->count; k++) {
            bl_value same = compare(slice_of(t, got->memory, e, k), bl_at(loop[e].memory, k),
                                    has(t->written, k) ? tolerance : 0);
            if (bl_failed(same) && !has(t->workspace, k))
                return fail_within(same, "%s of example %d, afterwards", tensor_name(t, k), e);
        }
    }
    return compare_aliasing(t, got->aliased, loop[0].aliased);
}

/* Whether two flat tuples are equal, element for element. */
static bool identical(bl_value a, bl_value b) {
    for (size_t i = 0; i < item_count(a); i++) {
        if (bl_failed(compare(items_of(a)[i], bl_at(b, i), 0)))
            return false;
    }
    return true;
}

static bool examples_differ(bl_value results, int a, int b) {
    for (size_t i = 0; i < item_count(results); i++) {
        if (bl_failed(
                compare(result_of_example(results, i, a), result_of_example(results, i, b), 0)))
            return true;
    }
    return false;
}

/* Equal examples must get draws of their own. A few seeds may give them the same by chance. */
static bl_value check_independence(const trial *t) {
    effect first, plain, got;
    TRY(run_example(t, 0, BL_NONE, 0, &first));
    int varied = 0;
    unsigned apart = 0; /* a bit for each example that has differed from the next */
    for (int seed = 1; seed <= 2 * SEEDS_TRIED; seed++) {
        TRY(run_vmap(t, BL_RANDOMNESS_DIFFERENT, seed, true, &got));
        for (int e = 0; e < EXAMPLES; e++)
            apart |= (unsigned)examples_differ(got.results, e, (e + 1) % EXAMPLES) << e;
        if (apart == (1u << EXAMPLES) - 1)
            return BL_NONE;
        TRY(run_example(t, 0, BL_NONE, seed, &plain));
        varied += !identical(plain.results, first.results);
    }
    return varied >= SEEDS_TRIED ? fail("the examples get the same draws") : BL_NONE;
}

static void check_different_draws(const trial *t, const effect *loop, const char *where,
                                  verdict *v) {
    where = bl_as_string(format_string("%s, different randomness", where));
    job_note(where);
    effect got, again;
    bl_value result = run_vmap(t, BL_RANDOMNESS_DIFFERENT, SEED, false, &got);
    if (bl_failed(result)) {
        verdict_add(v, OUTCOME_ERROR, where, bl_message(result));
        return;
    }
    result = compare_effects(t, &got, loop, ANY_VALUES);
    if (!bl_failed(result) && t->tolerance != ANY_VALUES) {
        result = run_vmap(t, BL_RANDOMNESS_DIFFERENT, SEED, false, &again);
        if (!bl_failed(result))
            result = identical(got.results, again.results)
                         ? check_independence(t)
                         : fail("the same seed gives other draws");
    }
    if (bl_failed(result))
        verdict_add(v, OUTCOME_WRONG, where, bl_message(result));
    else
        verdict_add_pass(v, where, got.looped);
}

/* Interleaved examples have other strides than their copies, which some ops report or refuse. */
static bool explained_by_strides(const trial *t, const effect *got) {
    effect loop[EXAMPLES];
    if (bl_failed(run_loop(t, batch_of(t, false), loop)))
        return bl_failed(got->results);
    return !bl_failed(got->results) && !bl_failed(compare_effects(t, got, loop, t->tolerance));
}

static const char *choice_text(const trial *t) {
    bl_value text = format_string("%s, mapping%s", t->sample->where, t->mapped ? "" : " nothing");
    for (size_t k = 0; k < t->count; k++) {
        if (has(t->mapped, k))
            text = format_string("%s %s", bl_as_string(text), tensor_name(t, k));
    }
    return bl_as_string(
        format_string("%s%s", bl_as_string(text), t->last_axis ? " on the last axis" : ""));
}

static void check_axis(const trial *t, const effect *loop, verdict *v) {
    const char *where = choice_text(t);
    job_note(where);
    effect got;
    bl_value result =
        run_vmap(t, t->draws ? BL_RANDOMNESS_SAME : BL_RANDOMNESS_ERROR, SEED, false, &got);
    outcome failure = bl_failed(result) ? OUTCOME_ERROR : OUTCOME_WRONG;
    if (!bl_failed(result))
        result = compare_effects(t, &got, loop, t->tolerance);
    const char *refusal = json_string_value(json_object_get(t->sample->spec, "unshared_draws"));
    bool refused = refusal && failure == OUTCOME_ERROR && strstr(bl_message(result), refusal);
    if (refused)
        verdict_add(v, OUTCOME_PASSED, "",
                    "with mapped arguments, only under the randomness \"different\"");
    else if (!bl_failed(result) || (t->last_axis && explained_by_strides(t, &got)))
        verdict_add_pass(v, where, got.looped);
    else
        verdict_add(v, failure, where, bl_message(result));
    if (t->draws)
        check_different_draws(t, loop, where, v);
}

/* `parts` is a text, or a list of them of which any will do. */
static bool mentions(const char *message, const json_t *parts) {
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (mentions(message, json_array_get(parts, i)))
            return true;
    return json_string_length(parts) > 0 && strstr(message, json_string_value(parts));
}

/* The plain op failed: that is the sample's fault only if it was written for this very op. */
static void add_plain_failure(const sample *s, const char *where, bl_value error, verdict *v) {
    const char *message = bl_message(error);
    /* The samples are written for the CPU. Other devices lack kernels for some ops and dtypes. */
    if (!device_is_cpu() || mentions(message, json_object_get(s->spec, "unavailable")))
        verdict_add(v, OUTCOME_UNAVAILABLE, "", message);
    else if (strstr(message, "with arguments from the 'CPU' backend"))
        verdict_add(v, OUTCOME_UNAVAILABLE, "", "it needs an op that has no CPU kernel");
    else
        verdict_add(v, s->op == s->written_for ? OUTCOME_BAD_SAMPLE : OUTCOME_UNTRIED, where,
                    message);
}

static void check_choice(trial *t, tensor_set mapped, verdict *v) {
    bl_scope scope = bl_enter();
    t->mapped = mapped;
    t->last_axis = false;
    job_note(bl_as_string(format_string("%s, in the loop", t->sample->where)));
    effect loop[EXAMPLES];
    bl_value ran = run_loop(t, BL_NONE, loop);
    if (bl_failed(ran)) {
        add_plain_failure(t->sample, choice_text(t), ran, v);
    } else {
        check_axis(t, loop, v);
        t->last_axis = true;
        if (mapped)
            check_axis(t, loop, v);
    }
    bl_leave(scope, BL_NONE);
}

static tensor_set listed_tensors(const trial *t, const json_t *names) {
    tensor_set set = 0;
    for (size_t k = 0; k < t->count; k++)
        set |= (tensor_set)sample_lists(t->sample, names, t->param_of[k]) << k;
    return set;
}

/* The `k`th tensor, and those that are mapped whenever it is. */
static tensor_set unit_of(const trial *t, size_t k) {
    const json_t *together = json_object_get(t->sample->spec, "together");
    tensor_set unit = listed_tensors(t, together);
    for (size_t i = 0; !has(unit, k) && i < json_array_size(together); i++)
        unit = listed_tensors(t, json_array_get(together, i));
    return has(unit, k) ? unit : (tensor_set)1 << k;
}

static void check_choices(trial *t, verdict *v) {
    tensor_set shared = t->opaque | listed_tensors(t, json_object_get(t->sample->spec, "shared"));
    for (size_t k = 0; k < t->count; k++)
        shared |= (tensor_set)!meta_of(items_of(t->tensors[0])[k]).dense << k;
    tensor_set units[MAX_SAMPLE_TENSORS], always = 0, all = 0;
    size_t count = 0;
    for (size_t k = 0; k < t->count; k++) {
        tensor_set unit = unit_of(t, k) & ~shared & ~all;
        all |= unit;
        if (unit & t->written)
            always |= unit;
        else if (unit)
            units[count++] = unit;
    }
    if (t->count > 0 && all == 0) {
        verdict_add(v, OUTCOME_UNTRIED, t->sample->where, "none of its tensors can be mapped");
    } else if (count <= ALL_CHOICES_UP_TO) {
        bool needs_none = always || count == 0 || t->draws;
        for (unsigned choice = needs_none ? 0 : 1; choice < 1u << count; choice++) {
            tensor_set mapped = always;
            for (size_t u = 0; u < count; u++)
                mapped |= has(choice, u) ? units[u] : 0;
            check_choice(t, mapped, v);
        }
    } else {
        for (size_t u = 0; u < count; u++) {
            check_choice(t, always | units[u], v);
            check_choice(t, all & ~units[u], v);
        }
        check_choice(t, all, v);
    }
}

static bl_value draw_examples(trial *t) {
    for (int e = EXAMPLES - 1; e >= 0; e--) {
        t->args = sample_draw(t->sample, e);
        t->tensors[e] = tensors_of(t->args);
        TRY(t->tensors[e]);
        t->count = item_count(t->tensors[e]);
        if (t->count != item_count(t->tensors[EXAMPLES - 1]))
            return fail("the examples have different numbers of tensors");
    }
    return t->count > MAX_SAMPLE_TENSORS
               ? fail("a sample has at most %d tensors", MAX_SAMPLE_TENSORS)
               : BL_NONE;
}

static bl_value prepare(trial *t) {
    const op_record *op = t->sample->op;
    TRY(draw_examples(t));
    size_t k = 0;
    for (int i = 0; i < op->param_count; i++) {
        for (size_t n = item_count(tensors_of(items_of(t->args)[i])); n > 0; n--) {
            t->written |= (tensor_set)op->params[i].written << k;
            t->param_of[k++] = i;
        }
    }
    t->opaque = listed_tensors(t, json_object_get(t->sample->spec, "opaque"));
    bl_value bound[OP_MAX_ARGS];
    TRY(bind_arguments(op, item_count(t->args), items_of(t->args), false, bound));
    t->draws = op_draws(op, bound);

    /* Some ops write to an argument without saying so, as batch_norm does to its statistics. */
    effect plain;
    TRY(run_example(t, 0, BL_NONE, SEED, &plain));
    t->workspace = listed_tensors(t, json_object_get(t->sample->spec, "workspace"));
    for (k = 0; k < t->count; k++) {
        bl_value same = compare(bl_at(plain.memory, k), example_tensor(t, 0, k), 0);
        t->written |= (tensor_set)bl_failed(same) << k & ~t->workspace;
    }

    const json_t *tolerance = json_object_get(t->sample->spec, "tolerance");
    const char *comparison = json_string_value(json_object_get(t->sample->spec, "compare"));
    t->tolerance = tolerance ? json_number_value(tolerance) : DEFAULT_TOLERANCE;
    if (comparison && strcmp(comparison, "shapes") == 0)
        t->tolerance = ANY_VALUES;
    return BL_NONE;
}

void check_op_batching(const op_record *op, verdict *v) {
    sample s;
    for (size_t i = 0; sample_at(op, i, &s); i++) {
        bl_scope scope = bl_enter();
        job_note(bl_as_string(format_string("%s, in the loop", s.where)));
        trial t = {.sample = &s};
        shim_modes saved = shim_get_modes(), modes = saved;
        if (json_is_true(json_object_get(s.spec, "inference")))
            modes = (shim_modes){saved.included, saved.excluded, .inference = true};
        shim_set_modes(&modes);
        bl_value prepared = prepare(&t);
        if (bl_failed(prepared))
            add_plain_failure(&s, s.where, prepared, v);
        else
            check_choices(&t, v);
        shim_set_modes(&saved);
        bl_leave(scope, BL_NONE);
    }
}
