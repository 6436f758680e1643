/* Runs a batching rule, and holds its results to what one example gives. */
#include "dispatch/probe.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <string.h>

typedef struct result_walk {
    batch_call *call;
    size_t index;
    bool misfit;
} result_walk;

static bool is_shared_result(const batch_call *c, size_t index) {
    return index < 64 && c->shared_results >> index & 1;
}

static bl_value compare_leaf(bl_value leaf, void *context) {
    result_walk *walk = context;
    const batch_call *c = walk->call;
    size_t index = walk->index++;
    const outline *expected = outline_at(c->expected, index);
    shim_meta meta = meta_of(leaf);
    int hidden = !c->rule->per_example && !is_shared_result(c, index);
    if (!expected && !is_none(c->expected))
        return leaf;
    if (!is_tensor(leaf)) {
        walk->misfit |= expected != NULL;
        return leaf;
    }
    walk->misfit |= hidden && (meta.rank == 0 || meta.sizes[0] != c->size);
    if (expected) {
        walk->misfit |= meta.rank != expected->rank + hidden ||
                        BL_DTYPE_(meta.dtype).bits != expected->dtype.bits;
        for (int i = 0; !walk->misfit && i < expected->rank; i++)
            walk->misfit = meta.sizes[i + hidden] != expected->sizes[i];
    }
    return leaf;
}

static bool as_expected(batch_call *c, bl_value results) {
    result_walk walk = {c};
    tree_map(results, compare_leaf, &walk);
    return !walk.misfit && (is_none(c->expected) ||
                            walk.index == item_count(UNPACK(probe_answer, c->expected).leaves));
}

static bl_value stand_in(bl_value leaf, void *unused) {
    (void)unused;
    const outline *expected = outline_of(leaf);
    if (!expected)
        return leaf;
    dims sizes = outline_sizes(expected);
    return BL_TUPLE(expected->dtype, dims_value(&sizes));
}

static bl_value check_results(batch_call *c, bl_value results) {
    if (as_expected(c, results))
        return BL_NONE;
    if (is_none(c->expected))
        return fail("the batching rule gave %s, without the batch in front", describe(results));
    /* What was remembered may not hold for these values. */
    TRY(c->expected = probe(c->op, c->given, true));
    if (as_expected(c, results))
        return BL_NONE;
    return fail("the batching rule gave %s for the batch, but one example gives %s",
                describe(results),
                describe(tree_map(UNPACK(probe_answer, c->expected).results, stand_in, NULL)));
}

static bool examples_are_contiguous(const shim_meta *meta) {
    int64_t stride = 1;
    for (int i = meta->rank - 1; i > 0 && meta->numel > 0; stride *= meta->sizes[i--])
        if (meta->sizes[i] > 1 && meta->strides[i] != stride)
            return false;
    return true;
}

/* The caller may write to a new tensor, and may view it as the loop's result can be viewed. */
static bool needs_copy(const batch_call *c, bl_value result, const outline *expected) {
    if (c->op->is_view || (expected && expected->aliases_argument))
        return false;
    shim_meta meta = meta_of(result);
    return meta.dense && ((c->size > 1 && meta.numel > 0 && meta.strides[0] == 0) ||
                          (expected && expected->contiguous && !examples_are_contiguous(&meta)) ||
                          aliases_argument(c->op, c->given, result));
}

static bl_value wrap_result(bl_value leaf, void *context) {
    result_walk *walk = context;
    batch_call *c = walk->call;
    size_t index = walk->index++;
    const outline *expected = outline_at(c->expected, index);
    if (!is_tensor(leaf))
        return leaf;
    if (!expected && !is_none(c->expected))
        return BL_NONE;
    if (index < (size_t)c->op->result_count && c->op->results[index].written)
        return BL_NONE; /* the argument takes its place */
    if (is_shared_result(c, index))
        return aliases_argument(c->op, c->given, leaf) ? leaf : wrap_local(c->level, leaf);
    if (needs_copy(c, leaf, expected))
        leaf = bl_clone(leaf, "contiguous_format");
    return wrap(&c->level->base, leaf, true);
}

static bool returns_only_written(const op_record *op) {
    for (int i = 0; i < op->result_count; i++)
        if (!op->results[i].written)
            return false;
    return true;
}

static bl_value move_mapped_scalar(bl_value leaf, void *context) {
    const batch_call *c = context;
    bl_value inner = unwrap(&c->level->base, leaf);
    const cell *ours = cell_at(&c->level->base, leaf);
    return ours && ours->batched ? scalar_to_device(c, leaf, inner) : inner;
}

static bl_value run_rule(batch_call *c) {
    const outline *result = outline_at(c->expected, 0);
    bool moves = !c->rule->per_example && !(result && strcmp(result->device, "cpu") == 0);
    for (int i = 0; moves && i < c->op->param_count; i++)
        if ((c->mapped & ~c->op->written_params) >> i & 1)
            TRY(c->args[i] = tree_map(c->given[i], move_mapped_scalar, c));
    return c->rule->run(c);
}

static bl_value run_and_wrap(batch_call *c) {
    bl_scope scope = bl_enter();
    bl_value results = bl_leave(scope, run_rule(c));
    TRY(results);
    if (returns_only_written(c->op))
        return BL_NONE;
    TRY(check_results(c, results));
    return c->rule->per_example ? results : tree_map(results, wrap_result, &(result_walk){c});
}

/* No view has another offset for each example, so the rule of such an op has to copy. */
static bl_value mark_copied_view(bl_value leaf, void *context) {
    result_walk *walk = context;
    const batch_call *c = walk->call;
    const outline *expected = outline_at(c->expected, walk->index++);
    cell *result = cell_at(&c->level->base, leaf), *source = cell_at(&c->level->base, c->given[0]);
    if (result && expected && expected->aliases_argument)
        result->stands_for_view =
            (source && source->stands_for_view) || !share_memory(leaf, c->given[0]);
    return leaf;
}

bl_value batch_by_rule(batch_call *c) {
    level *own = &c->level->base;
    if (c->rule->per_example)
        for (int i = 0; i < c->op->param_count; i++)
            c->args[i] = c->given[i];
    /* Autocast does not reach inside one of libtorch's kernels, for which the rule stands. */
    shim_modes saved = shim_get_modes(), modes = saved;
    bool casting = shim_modes_stop_autocast(&modes) && !op_is_composite(c->op) && c->op->builtin;
    if (casting)
        shim_set_modes(&modes);
    level_switch(c->rule->per_example ? own : own->parent);
    bl_value results = run_and_wrap(c);
    level_switch(own);
    if (casting)
        shim_set_modes(&saved);
    if (c->op->is_view)
        tree_map(results, mark_copied_view, &(result_walk){c});
    return with_written_results(c->op, c->given, results);
}

/* Makes an empty result depend on the arguments, as one with examples would. Derivatives are zero
 * either way, but the host's backward needs a graph, and all ranks must run the same one. */
static bl_value linked(const batch_call *c, bl_value result) {
    if (!(is_floating(result) || is_complex(result)) || op_is(c->op, DETACHES | IGNORES_VALUES))
        return result;
    bl_value zero = BL_NONE;
    for (tensor_walk walk = walk_tensors(c->op, c->args); next_tensor(&walk);) {
        bl_value x = walk.tensor;
        if (!(is_floating(x) || is_complex(x)) || !meta_of(x).dense ||
            !(cell_of(x) || requires_grad_anywhere(x)))
            continue;
        x = bl_real(bl_sum(bl_narrow(bl_unsqueeze(x, 0), 0, 0, 0)));
        zero = is_none(zero) ? x : bl_add(zero, x);
    }
    /* Squared, so that the derivatives depend on the arguments too. */
    return is_none(zero) ? result : bl_add(result, bl_square(zero));
}

static bl_value no_examples(bl_value leaf, void *context) {
    result_walk *walk = context;
    batch_call *c = walk->call;
    size_t index = walk->index++;
    if (!outline_of(leaf))
        return leaf;
    bl_value empty = bl_zeros(with_batch(c, expected_shape(c, index)), expected_dtype(c, index),
                              BL_NONE, outline_of(leaf)->device);
    return wrap(&c->level->base, linked(c, empty), true);
}

bl_value batch_of_nothing(batch_call *c) {
    level *own = level_switch(c->level->base.parent);
    bl_value results =
        tree_map(UNPACK(probe_answer, c->expected).results, no_examples, &(result_walk){c});
    level_switch(own);
    return with_written_results(c->op, c->given, results);
}
