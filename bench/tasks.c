#include "tasks.h"

#include <stdlib.h>
#include <string.h>

static const double MAX_NORM = 1.0;

/* Combining functions ------------------------------------------------------------------------ */

static void release_state(void *state) {
    bl_drop(*(bl_value *)state);
    free(state);
}

/* A function whose callback gets a pointer to `state` as its context. */
static bl_value holding(bl_value state, bl_callback callback) {
    bl_value *kept = bl_failed(state) ? NULL : malloc(sizeof *kept);
    if (!kept)
        return bl_failed(state) ? state : bl_error("out of memory");
    *kept = bl_keep(state);
    return bl_closure(callback, kept, release_state);
}

static bl_value run_in_turn(bl_value args, void *context) {
    bl_value steps = *(bl_value *)context;
    return BL_CALL(bl_at(steps, 1), bl_apply(bl_at(steps, 0), args));
}

/* The function that passes the result of `first` to `second`. */
static bl_value then(bl_value first, bl_value second) {
    return holding(BL_TUPLE(first, second), run_in_turn);
}

static bl_value stack(bl_value tensors, void *context) {
    (void)context;
    return bl_stack(tensors);
}

static bl_value run_each_example(bl_value args, void *f) {
    bl_value inputs = bl_unbind(bl_at(args, 1)), targets = bl_unbind(bl_at(args, 2));
    size_t count = bl_len(inputs);
    bl_value *results = calloc(count + 1, sizeof *results);
    if (!results)
        return bl_error("out of memory");
    for (size_t i = 0; i < count; i++)
        results[i] = BL_CALL(*(bl_value *)f, bl_at(args, 0), bl_at(inputs, i), bl_at(targets, i));
    bl_value trees = bl_tuple(count, results);
    free(results);
    return bl_tree_map(bl_fn(stack, NULL), trees);
}

static bl_value looped(bl_value f) {
    return holding(f, run_each_example);
}

static bl_value mapped(bl_value f) {
    return bl_vmap(f, .in_dims = WORKLOAD_IN_DIMS);
}

/* Sums of per-example gradients -------------------------------------------------------------- */

/* [B, ...] -> [...] */
static bl_value weighted_sum(bl_value args, void *weights) {
    bl_value gradients = bl_at(args, 0);
    bl_value sum = bl_matmul(*(bl_value *)weights, bl_flatten(gradients, 1));
    return bl_view_as(sum, bl_select(gradients, 0, 0));
}

static bl_value example_norms(bl_value args, void *context) {
    (void)context;
    return bl_linalg_vector_norm(bl_flatten(bl_at(args, 0), 1), 2, 1);
}

static bl_value clip_and_sum(bl_value args, void *context) {
    (void)context;
    bl_value parts = bl_tree_leaves(bl_tree_map(bl_fn(example_norms, NULL), args));
    bl_value norms = bl_linalg_vector_norm(bl_stack(parts), 2, 0);
    bl_value weights = bl_mul(bl_reciprocal(bl_clamp_min(norms, MAX_NORM)), MAX_NORM);
    return bl_tree_map(bl_fn(weighted_sum, &weights), args);
}

static bl_value plain_sum(bl_value args, void *context) {
    (void)context;
    bl_value first = bl_at(bl_tree_leaves(args), 0);
    bl_value weights = bl_new_ones(first, BL_TUPLE(bl_size(first, 0)));
    return bl_tree_map(bl_fn(weighted_sum, &weights), args);
}

/* Methods ------------------------------------------------------------------------------------ */

static bl_value per_example_loop(bl_value loss) {
    return looped(bl_grad(loss));
}

static bl_value per_example(bl_value loss) {
    return mapped(bl_grad(loss));
}

static bl_value clipped_sum_loop(bl_value loss) {
    return then(per_example_loop(loss), bl_fn(clip_and_sum, NULL));
}

static bl_value clipped_sum(bl_value loss) {
    return then(per_example(loss), bl_fn(clip_and_sum, NULL));
}

static bl_value first_item(bl_value args, void *context) {
    (void)context;
    return bl_at(bl_at(args, 0), 0);
}

/* It compiles by itself. */
static bl_value clipped_grad(bl_value loss) {
    return then(bl_clipped_grad(loss, MAX_NORM), bl_fn(first_item, NULL));
}

static bl_value batch_grad_loop(bl_value loss) {
    return then(per_example_loop(loss), bl_fn(plain_sum, NULL));
}

static bl_value batch_grad(bl_value loss) {
    return bl_grad(then(mapped(loss), bl_op("sum.default")));
}

static bl_value input_hessian_loop(bl_value loss) {
    return looped(bl_hessian(loss, .argnums = bl_int(1)));
}

static bl_value input_hessian(bl_value loss) {
    return mapped(bl_hessian(loss, .argnums = bl_int(1)));
}

/* clang-format off */
const method methods[] = {
    {"per-example",   "loop",     per_example_loop},
    {"per-example",   "eager",    per_example},
    {"per-example",   "compiled", per_example, .compile = true},
    {"clipped-sum",   "loop",     clipped_sum_loop},
    {"clipped-sum",   "eager",    clipped_sum},
    {"clipped-sum",   "compiled", clipped_grad},
    {"input-hessian", "loop",     input_hessian_loop},
    {"input-hessian", "eager",    input_hessian},
    {"input-hessian", "compiled", input_hessian, .compile = true},
    {"batch-grad",    "loop",     batch_grad_loop},
    {"batch-grad",    "eager",    batch_grad},
    {"batch-grad",    "compiled", batch_grad, .compile = true},
    {NULL},
};
/* clang-format on */

bool method_fits(const method *way, const workload *model) {
    return strcmp(way->task, "input-hessian") != 0 || strcmp(model->name, "tiny") == 0;
}

bl_value method_function(const method *way, const workload *model) {
    bl_value f = way->build(bl_fn(model->loss, NULL));
    return way->compile ? bl_compile(f) : f;
}
