/* export-extremes SAMPLES FOLDER DTYPE COUNT [OP...], for tests/python/test_export_extremes.py.
 *
 * Exports each op's first COUNT samples with DTYPE in place of their floats, each as
 * "<op>-<sample>.onnx". The safetensors file beside it has, stacked along a first dim, extreme
 * inputs, libtorch's results for them ("output"), and its results in double precision where it has
 * those ("precise"). A sample that libtorch does not run in that dtype, or that export refuses,
 * leaves no files. */
#include "coverage/trackers/compare.h"
#include "coverage/trackers/samples.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"
#include "value/text.h"

#include <batchlift/batchlift.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each element x becomes x * scale + shift, and then one in three becomes `special`, if given. */
typedef struct regime {
    const char *name;
    double scale, shift, special;
    bool sprinkles, ties;
} regime;

static const regime regimes[] = {
    {"plain", 1},
    {"tails", 30},
    {"tails", 300},
    {"small", 1e-6},
    {"small", 1e-25},
    {"large", 1e12},
    {"shifted", 1, .shift = 100},
    {"ties", 3, .ties = true},
    {"ties", 1, .sprinkles = true, .special = 0},
    {"nan", 1, .sprinkles = true, .special = NAN},
    {"infinite", 1, .sprinkles = true, .special = INFINITY},
    {"infinite", 1, .sprinkles = true, .special = -INFINITY},
    {"infinite", 0, .shift = -INFINITY},
};

enum { INTEGER_REGIMES = 4 };

typedef struct variant {
    sample sample;
    bl_value dtype;
    bl_value args; /* an ordinary draw, in that dtype */
} variant;

static bl_value random_like(bl_value x) {
    return bl_rand(bl_shape(x), BL_FLOAT64);
}

static bl_value extreme_floats(bl_value x, const regime *r) {
    x = bl_add(bl_mul(x, r->scale), r->shift);
    x = r->ties ? bl_round(x) : x;
    return r->sprinkles ? bl_masked_fill(x, bl_lt(random_like(x), 1.0 / 3), r->special) : x;
}

/* Small ones; any of half the width; any at all; those next to the dtype's limits. */
static bl_value extreme_integers(bl_value x, bl_value dtype, size_t kind) {
    bl_value small = bl_randint_low(-9, 10, bl_shape(x));
    bl_value any = bl_random_(bl_empty_like(small), bl_int(INT64_MIN), BL_NONE);
    int64_t bits = 8 * (int64_t)dtype_size(dtype), largest = INT64_MAX >> (64 - bits);
    return cast(kind == 0   ? small
                : kind == 1 ? bl_bitwise_right_shift(any, 62 - bits / 2)
                : kind == 2 ? any
                            : bl_mul(bl_sign(small), bl_rsub(bl_abs(small), bl_int(largest))),
                dtype);
}

static bool is_sorted(bl_value x) {
    return bl_numel(x) > 1 && bl_as_int(bl_equal(x, bl_at(bl_sort(x), 0)));
}

/* What a sample computes from its sources, such as a backward op's saved results, follows them. */
static bl_value extreme_arguments(const variant *v, size_t kind) {
    uint64_t constant;
    bl_value ordinary = sample_sources(&v->sample, 1, &constant), sources = BL_EMPTY;
    TRY(ordinary);
    for (size_t i = 0; i < item_count(ordinary); i++) {
        bl_value x = items_of(ordinary)[i], made = x;
        if (is_floating(x) && !(constant >> i & 1)) {
            made = is_floating(v->dtype) ? extreme_floats(x, &regimes[kind])
                                         : extreme_integers(x, v->dtype, kind);
            made = is_sorted(x) ? bl_at(bl_sort(made), 0) : made;
        }
        if (is_floating(x) && is_floating(v->dtype))
            made = cast(cast(made, v->dtype), x);
        TRY(sources = tuple_append(sources, made));
    }
    return sample_from_sources(&v->sample, sources);
}

static bl_value with_floats_as(bl_value leaf, void *dtype) {
    if (dtype_code(leaf) < 0 || !is_floating(leaf))
        return leaf;
    return is_tensor(leaf) ? cast(leaf, *(bl_value *)dtype) : *(bl_value *)dtype;
}

/* The tensors that the op gives, and those that it writes to. */
static bl_value results_for(const sample *s, bl_value args) {
    TRY(args = with_written_copied(s->op, args));
    bl_value all = bl_tree_leaves(BL_TUPLE(bl_apply(op_function(s->op), args))), kept = BL_EMPTY;
    TRY(all);
    for (size_t i = 0; i < item_count(all); i++)
        kept = sample_is_workspace(s, i) ? kept : tuple_append(kept, items_of(all)[i]);
    for (size_t i = 0; i < item_count(args); i++)
        kept = s->op->written_params >> i & 1 ? tuple_append(kept, items_of(args)[i]) : kept;
    return tensors_of(kept);
}

static bl_value of_tensors(bl_value args, void *context) {
    const variant *v = context;
    return results_for(&v->sample, with_tensors(v->args, bl_at(args, 0)));
}

static bl_value shape_and_dtype(bl_value tensor, void *unused) {
    (void)unused;
    return BL_TUPLE(bl_shape(tensor), bl_dtype_of(tensor));
}

static bl_value outlines_of(bl_value tree) {
    return tree_map(tensors_of(tree), shape_and_dtype, NULL);
}

/* Tuples of tensors, as one tuple of stacks. */
static bl_value stack_each(bl_value rows) {
    bl_value stacks = BL_EMPTY;
    for (size_t k = 0; item_count(rows) && k < item_count(items_of(rows)[0]); k++) {
        bl_value column = BL_EMPTY;
        for (size_t i = 0; i < item_count(rows); i++)
            column = tuple_append(column, bl_at(items_of(rows)[i], k));
        stacks = tuple_append(stacks, bl_stack(column));
    }
    return stacks;
}

static bl_value save_trials(variant *v, const char *path) {
    bl_value inputs = BL_EMPTY, outputs = BL_EMPTY, precise = BL_EMPTY, wide = BL_FLOAT64;
    size_t kinds = is_floating(v->dtype) ? COUNT_OF(regimes) : INTEGER_REGIMES;
    text names = {0};
    bl_seed(1);
    for (size_t i = 0; i < kinds; i++) {
        bl_scope scope = bl_enter();
        bl_value args = extreme_arguments(v, i);
        args = bl_leave(scope, tree_map(args, with_floats_as, &v->dtype));
        if (bl_failed(args) || !bl_same(outlines_of(args), outlines_of(v->args)))
            continue;
        args = with_tensors(v->args, tensors_of(args));
        bl_value results = results_for(&v->sample, args);
        if (bl_failed(results)) /* outside the op's domain */
            continue;
        bl_value better = results_for(&v->sample, tree_map(args, with_floats_as, &wide));
        text_add(&names, "%s ", is_floating(v->dtype) ? regimes[i].name : "integers");
        inputs = tuple_append(inputs, tensors_of(args));
        outputs = tuple_append(outputs, results);
        precise = tuple_append(precise, bl_failed(better) ? results : better);
    }
    return bl_save_safetensors(path,
                               BL_DICT("input0", stack_each(inputs), "output", stack_each(outputs),
                                       "precise", stack_each(precise), "__metadata__",
                                       BL_DICT("regimes", text_finish(&names))));
}

/* False if there is nothing to compare. */
static bool export_sample(variant *v, const char *path) {
    const sample *s = &v->sample;
    bl_value bound[OP_MAX_ARGS];
    v->args = tree_map(sample_draw(s, 0), with_floats_as, &v->dtype);
    if (bl_failed(v->args) || json_object_get(s->spec, "compare") ||
        json_is_string(json_array_get(json_object_get(s->spec, "workspace"), 0)) ||
        bl_failed(bind_arguments(s->op, item_count(v->args), items_of(v->args), true, bound)) ||
        op_draws(s->op, bound))
        return false;
    bl_value f = bl_fn(of_tensors, v), inputs = BL_TUPLE(tensors_of(v->args));
    return !bl_failed(bl_export_onnx(path, f, inputs)) ||
           !bl_failed(bl_export_onnx(path, f, inputs, .opset = 26));
}

static bl_value export_op(const op_record *op, const char *folder, bl_value dtype, size_t count) {
    variant v = {.dtype = dtype};
    for (size_t i = 0; i < count && sample_at(op, i, &v.sample); i++) {
        bl_scope scope = bl_enter();
        const char *model = bl_as_string(format_string("%s/%s-%zu.onnx", folder, op->name, i));
        const char *trials =
            bl_as_string(format_string("%s/%s-%zu.safetensors", folder, op->name, i));
        TRY(export_sample(&v, model) ? save_trials(&v, trials) : BL_NONE);
        bl_leave(scope, BL_NONE); /* with the failures of what was left out */
    }
    return BL_NONE;
}

int main(int argc, char **argv) {
    if (argc < 5)
        return 2;
    bl_enter();
    bl_value outcome = BL_TUPLE(samples_load(argv[1]), bl_dtype(argv[3]));
    for (int i = 5; i < argc && !bl_failed(outcome); i++)
        if (op_named(argv[i]))
            outcome = export_op(op_named(argv[i]), argv[2], bl_dtype(argv[3]),
                                strtoul(argv[4], NULL, 10));
    if (bl_failed(outcome))
        fprintf(stderr, "%s\n", bl_message(outcome));
    return bl_failed(outcome);
}
