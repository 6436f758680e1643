/* Exports an op's samples, and their vjps, at ever higher opsets. */
#include "coverage/trackers/export/check.h"

#include "coverage/trackers/compare.h"

#include "dispatch/dispatch.h"
#include "onnx/model.h"

#include <batchlift/io.h>
#include <batchlift/ops.h>
#include <string.h>

enum { MAX_TRIALS = 64 };

/* A sample as a function of (its tensors, cotangents). */
typedef struct trial {
    sample sample;
    size_t index;
    bl_value args, inputs;
    uint64_t moving; /* a bit for each tensor that the vjp is by */
    bool gradient;
} trial;

/* In single precision, for which runtimes have the most kernels. */
static bl_value narrowed(bl_value leaf, void *unused) {
    (void)unused;
    if (bl_same(leaf, BL_FLOAT64))
        return BL_FLOAT32;
    return is_tensor(leaf) && dtype_code(leaf) == dtype_code(BL_FLOAT64) ? cast(leaf, BL_FLOAT32)
                                                                         : leaf;
}

static bl_value exportable(bl_value leaf, void *unused) {
    (void)unused;
    bool fits = is_tensor(leaf) ? meta_of(leaf).dense && onnx_dtype_code(leaf)
                                : bl_kind_of(leaf) != BL_KIND_COMPLEX;
    return fits ? leaf : fail("its samples are complex, sparse or of a rare dtype");
}

static bl_value copied(bl_value leaf, void *unused) {
    (void)unused;
    return copy_of(leaf);
}

static bl_value call_op(const trial *t, bl_value tensors) {
    bl_value results = bl_apply(op_function(t->sample.op), with_tensors(t->args, tensors));
    bl_value kept = BL_EMPTY, all = bl_tree_leaves(BL_TUPLE(results));
    TRY(all);
    for (size_t i = 0; i < item_count(all); i++)
        if (!sample_is_workspace(&t->sample, i))
            kept = tuple_append(kept, items_of(all)[i]);
    return kept;
}

static bl_value floats_of(bl_value results) {
    TRY(results);
    bl_value floats = BL_EMPTY;
    for (size_t i = 0; i < item_count(results); i++)
        if (is_tensor(items_of(results)[i]) && is_floating(items_of(results)[i]))
            floats = tuple_append(floats, items_of(results)[i]);
    return floats;
}

static bl_value of_moving(bl_value args, void *context) {
    const trial *t = context;
    bl_value moving = bl_at(args, 0), all = bl_at(args, 1), tensors = BL_EMPTY;
    for (size_t i = 0, next = 0; i < item_count(all); i++)
        tensors = tuple_append(tensors, t->moving >> i & 1 ? bl_at(moving, next++) : bl_at(all, i));
    return floats_of(call_op(t, tensors));
}

static bl_value run_trial(bl_value args, void *context) {
    const trial *t = context;
    bl_value tensors = bl_at(args, 0), moving = BL_EMPTY;
    if (!t->gradient)
        return call_op(t, tensors);
    for (size_t i = 0; i < item_count(tensors); i++)
        moving = t->moving >> i & 1 ? tuple_append(moving, items_of(tensors)[i]) : moving;
    bl_value both = BL_CALL(bl_vjp(bl_fn(of_moving, context)), moving, tensors);
    return BL_TUPLE(bl_at(both, 0), BL_CALL(bl_at(both, 1), bl_at(args, 1)));
}

static bl_value cotangent_for(bl_value result, void *unused) {
    (void)unused;
    bl_value wave = bl_cos(bl_arange_default(bl_numel(result), BL_FLOAT32));
    return cast(bl_view_as(on_device_of(wave, result), result), result);
}

/* Fails if the sample is not one that a model could hold. */
static bl_value prepare(trial *t, int example) {
    const op_record *op = t->sample.op;
    TRY(t->args =
            tree_map(tree_map(sample_draw(&t->sample, example), narrowed, NULL), exportable, NULL));
    bl_value tensors = tensors_of(t->args), results = call_op(t, tree_map(tensors, copied, NULL));
    TRY(tree_map(results, exportable, NULL));
    const json_t *constant = json_object_get(t->sample.spec, "constant");
    t->moving = 0;
    size_t next = 0;
    for (size_t i = 0; i < item_count(t->args) && !op->written_params; i++) {
        bl_value held = tensors_of(BL_TUPLE(items_of(t->args)[i]));
        for (size_t k = 0; k < item_count(held) && next < MAX_SAMPLE_TENSORS; k++, next++)
            if (is_floating(items_of(held)[k]) && !sample_lists(&t->sample, constant, (int)i))
                t->moving |= (uint64_t)1 << next;
    }
    if (item_count(floats_of(results)) == 0)
        t->moving = 0;
    return t->inputs = BL_TUPLE(
               tensors, t->gradient ? tree_map(floats_of(results), cotangent_for, NULL) : BL_EMPTY);
}

static bl_value export_at(trial *t, int opset, const char *path) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, bl_export_onnx(path, bl_fn(run_trial, t), t->inputs, .opset = opset));
}

/* Raises `*opset` until the trial exports. */
static bl_value find_opset(trial *t, int *opset) {
    if (!bl_failed(export_at(t, *opset, "/dev/null")))
        return BL_NONE;
    TRY(export_at(t, BL_MAX_ONNX_OPSET, "/dev/null"));
    while (++*opset < BL_MAX_ONNX_OPSET && bl_failed(export_at(t, *opset, "/dev/null")))
        continue;
    return BL_NONE;
}

static bl_value as_tensor(bl_value leaf, void *unused) {
    (void)unused;
    return is_number(leaf) ? bl_scalar_tensor(leaf, BL_FLOAT64) : leaf;
}

static bl_value shape_of(bl_value tensor, void *unused) {
    (void)unused;
    return bl_shape(tensor);
}

/* The inputs are another example's where that fits, so that a model cannot pass by remembering. */
static bl_value save_trial(trial *t, int opset, const char *stem) {
    TRY(export_at(t, opset, bl_as_string(format_string("%s.onnx", stem))));
    trial other = *t;
    bool fits =
        bl_same(tree_map(prepare(&other, 1), shape_of, NULL), tree_map(t->inputs, shape_of, NULL));
    bl_value inputs = fits ? other.inputs : t->inputs, updated = tree_map(inputs, copied, NULL);
    bl_value results = tree_map(bl_apply(bl_fn(run_trial, t), updated), as_tensor, NULL);
    if (json_is_string(json_array_get(json_object_get(t->sample.spec, "workspace"), 0)))
        updated = inputs; /* the kernel has only scribbled on them */
    const char *comparing = json_string_value(json_object_get(t->sample.spec, "compare"));
    bl_value bound[OP_MAX_ARGS];
    TRY(bind_arguments(t->sample.op, item_count(t->args), items_of(t->args), true, bound));
    bool shapes = (comparing && strcmp(comparing, "shapes") == 0) || op_draws(t->sample.op, bound);
    return bl_save_safetensors(bl_as_string(format_string("%s.safetensors", stem)),
                               BL_DICT("input0", bl_at(inputs, 0), "input1", bl_at(inputs, 1),
                                       "output", results, "updated",
                                       BL_DICT("input0", bl_at(updated, 0)), "__metadata__",
                                       BL_DICT("compare", shapes ? "shapes" : "values")));
}

/* Leaves out of the vjp the tensors that libtorch has no derivative by, such as class weights. */
static void keep_differentiable(trial *t) {
    uint64_t candidates = t->moving, kept = 0;
    for (; candidates; candidates &= candidates - 1) {
        bl_scope scope = bl_enter();
        t->moving = candidates & -candidates;
        if (!bl_failed(bl_leave(scope, bl_apply(bl_fn(run_trial, t), t->inputs))))
            kept |= t->moving;
    }
    t->moving = kept;
}

/* Fills in the trials that export, and raises `*opset` to suit them all. Gives their number, which
 * is 0 unless the first sample that could be a model is among them. */
static size_t find_trials(const op_record *op, bool gradient, trial *trials, int *opset,
                          verdict *reason) {
    const char *what = gradient ? "gradient" : "forward";
    const char *unfit = gradient ? "it has nothing to differentiate" : "it has no sample";
    size_t count = 0;
    trial t = {.gradient = gradient};
    for (; count < MAX_TRIALS && sample_at(op, t.index, &t.sample); t.index++) {
        bl_value outcome = prepare(&t, 0);
        if (gradient && !bl_failed(outcome))
            keep_differentiable(&t);
        unfit = bl_failed(outcome) && !gradient ? bl_message(outcome) : unfit;
        if (bl_failed(outcome) || (gradient && !t.moving))
            continue;
        if (!bl_failed(outcome = find_opset(&t, opset))) {
            trials[count++] = t;
            continue;
        }
        const char *cause = bl_message(outcome), *list = strstr(cause, "at opset ");
        const char *where =
            count ? bl_as_string(format_string("%s, %s", what, t.sample.where)) : what;
        verdict_add(reason, count ? OUTCOME_PASSED : OUTCOME_ERROR, where,
                    list ? strchr(list, ':') + 2 : cause);
        if (count == 0)
            return 0;
    }
    if (count == 0)
        verdict_add(reason, OUTCOME_PASSED, what, unfit);
    return count;
}

static int lowest_opset(const op_record *op, bool gradient, const char *folder, verdict *reason) {
    trial trials[MAX_TRIALS];
    int opset = BL_MIN_ONNX_OPSET;
    size_t count = find_trials(op, gradient, trials, &opset, reason);
    for (size_t i = 0; folder && i < count; i++) {
        bl_value stem = format_string("%s/%s-%zu-%s", folder, op->name, trials[i].index,
                                      gradient ? "gradient" : "forward");
        bl_value saved = save_trial(&trials[i], opset, bl_as_string(stem));
        if (bl_failed(saved))
            verdict_add(reason, OUTCOME_WRONG, "", bl_message(saved));
    }
    return count ? opset : 0;
}

void check_op_export(const op_record *op, const char *folder, export_verdict *v) {
    v->forward = lowest_opset(op, false, folder, &v->reason);
    if (v->forward)
        v->gradient = lowest_opset(op, true, folder, &v->reason);
}
