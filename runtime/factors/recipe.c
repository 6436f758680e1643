/* Records the gradient of one example, and cuts the graph off at the factors.
 *
 * One example's graph still has its convolutions and lookups under their own names, is cheap to
 * record however large the gradients of a batch would be, and serves every batch size under vmap.
 */
#include "factors/recipe.h"

#include "dispatch/dispatch.h"
#include "dispatch/random.h"
#include "graph/signature.h"
#include "value/tree.h"

static void free_recipe(void *payload) {
    recipe *self = payload;
    for (size_t i = 0; i < self->count; i++)
        memory_free(self->gradients[i].terms);
    value_release(self->recorded);
    memory_free(self);
}

recipe *recipe_of(bl_value object) {
    return object_payload(object, free_recipe);
}

/* Recording ------------------------------------------------------------------------------------ */

typedef struct trial {
    bl_value gradient;
    const level *outer; /* the caller's recording, if any */
    bl_value marks;     /* retained: where the random generators stood before each draw */
} trial;

/* Lies between the derivative and the recording. */
typedef struct trial_level {
    level base;
    trial *run;
} trial_level;

static bl_value note_draws(level *base, const op_record *op, const bl_value *args) {
    if (op_draws(op, args))
        TRY(random_add_mark(&((trial_level *)base)->run->marks, op, args));
    return dispatch_below(base, op, args);
}

/* The recipe would hold on to the elements that such a tensor has in this one call. */
static bl_value refuse_recorded(level *base, bl_value tensor) {
    const level *outer = ((trial_level *)base)->run->outer;
    return outer && cell_at(outer, tensor)
               ? note_failure(fail("the loss captures a tensor that compile is recording"))
               : tensor;
}

static const level_type trial_type = {
    .name = "clipped_grad", .run = note_draws, .substitute = refuse_recorded};

static bl_value run_trial(bl_value args, void *context) {
    trial *run = context;
    level *base;
    TRY(level_open(&trial_type, sizeof(trial_level), &base));
    ((trial_level *)base)->run = run;
    bl_value both = bl_apply(run->gradient, args);
    level_close(base);
    return BL_TUPLE(bl_tree_leaves(bl_at(both, 0)), bl_at(both, 1));
}

static bl_value record_example(bl_value gradient, bl_value args) {
    level *outer = level_switch(NULL);
    shim_modes saved = shim_get_modes();
    if (outer) {
        shim_modes modes = outer->outer_modes;
        modes.grad = false;
        shim_set_modes(&modes);
    }
    trial run = {gradient, outer, value_retain(BL_EMPTY)};
    bl_scope scope = bl_enter();
    bl_value recorded =
        bl_leave(scope, graph_record(FOR_UNROLLED_REPLAY, bl_fn(run_trial, &run), args, NULL));
    random_rewind_all(run.marks);
    value_release(run.marks);
    shim_set_modes(&saved);
    level_switch(outer);
    return recorded;
}

/* Rewriting ------------------------------------------------------------------------------------ */

static bl_value gradients_of(const graph *g) {
    return items_of(g->outputs)[0];
}

/* A backward op may stay for its other results. */
static bl_value skip_unused_gradients(graph *g, graph_node *node) {
    bl_value *mask = &node->args[op_param_index(node->op, "output_mask")], wanted[3];
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        const graph_value *result = graph_value_of(g, bl_at(node->results, i));
        wanted[i] = bl_bool(result && result->uses > 0);
    }
    bl_value narrowed = bl_tuple(COUNT_OF(wanted), wanted);
    TRY(narrowed);
    value_release(*mask);
    *mask = value_retain(narrowed);
    return BL_NONE;
}

static bl_value is_mapped(bl_value leaf, bl_value in_dim, const tree_path *path, void *unused) {
    (void)leaf, (void)path, (void)unused;
    return bl_bool(!is_none(in_dim));
}

/* The sizes of all that depends on the example. Much of it is not alive at the same time. */
static bl_value count_example_bytes(recipe *self, const graph *g, bl_value in_dims) {
    bool *mapped = scratch(g->value_count, sizeof *mapped);
    bl_value inputs =
        bl_tree_leaves(tree_map_prefix(g->inputs, in_dims, "in_dims", is_mapped, NULL));
    TRY(inputs);
    if (!mapped)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < g->value_count; i++) {
        const graph_value *value = g->values[i];
        mapped[i] = value->origin == FROM_INPUT && bl_as_int(bl_at(inputs, value->index));
        bool is_shared_argument =
            value->origin == FROM_INPUT && !mapped[i] && value->index >= self->count;
        if (value->origin == FROM_CAPTURE || is_shared_argument)
            self->captured_bytes += (double)bl_numel(value->ref) * (double)dtype_size(value->ref);
    }
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        bool depends = node->draws;
        self->draws |= node->draws;
        for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
            depends |= mapped[graph_value_of(g, walk.tensor)->id];
        self->op_count += depends && !node->is_view;
        for (size_t r = 0; depends && r < item_count(node->results); r++) {
            const graph_value *result = graph_value_of(g, items_of(node->results)[r]);
            if (!result)
                continue;
            mapped[result->id] = true;
            if (!node->is_view && result->uses > 0)
                self->example_bytes +=
                    (double)bl_numel(result->ref) * (double)dtype_size(result->ref);
        }
    }
    /* A gradient that is the same for all examples, or that a product forms, also takes room. */
    for (size_t i = 0; i < self->count; i++) {
        bl_value param = bl_at(bl_tree_leaves(items_of(g->inputs)[0]), i);
        const graph_value *formed = graph_value_of(g, items_of(gradients_of(g))[i]);
        if (formed ? !mapped[formed->id] : self->gradients[i].method == MULTIPLIED)
            self->example_bytes += (double)bl_numel(param) * (double)dtype_size(param);
    }
    return BL_NONE;
}

static bl_value cut_at_factors(recipe *self, graph *g, const factor_costs *costs) {
    bl_value *outputs = scratch(self->count, sizeof *outputs);
    if (!outputs)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < self->count; i++)
        TRY(outputs[i] = find_terms(g, items_of(gradients_of(g))[i], costs, &self->gradients[i]));
    TRY(graph_set_outputs(g, BL_TUPLE(bl_tuple(self->count, outputs), bl_at(g->outputs, 1))));
    for (size_t i = 0; i < g->node_count; i++)
        if (op_is(g->nodes[i]->op, SKIPS_UNWANTED))
            TRY(skip_unused_gradients(g, g->nodes[i]));
    return BL_NONE;
}

/* The loss has the parameters only as tensors of a derivative that has ended, which no later call
 * can use. Recurrent layers keep such a list. */
static bool keeps_only_parameters(const graph *g) {
    for (size_t i = 0; i < g->value_count; i++) {
        const graph_value *value = g->values[i];
        if (value->is_kept &&
            (value->origin != FROM_INPUT || value->index >= item_count(gradients_of(g))))
            return false;
    }
    return g->doubts.kept == KEPT_ARGUMENTS;
}

bl_value recipe_new(bl_value gradient, bl_value args, bl_value in_dims, const factor_costs *costs,
                    const graph_trust *earlier) {
    bl_value recorded = record_example(gradient, args);
    TRY(recorded);
    graph *g = graph_of(recorded);
    TRY(graph_hoist_guards(g));
    if (keeps_only_parameters(g))
        g->doubts.kept = KEPT_NOTHING;
    /* What a loss keeps for no later use would be of no use under vmap either. */
    graph_trust trust = earlier ? *earlier : (graph_trust){0};
    if (earlier || !is_none(g->obstacle))
        TRY(graph_judge(g, true, &trust));
    if (trust.is_provisional && current_recording())
        current_recording()->has_host_data = true;
    if (g->write_count > 0)
        return fail("the loss writes to a tensor from outside");
    size_t count = item_count(gradients_of(g));
    recipe *self = memory_new(1, sizeof *self + count * sizeof *self->gradients);
    if (!self)
        return OUT_OF_MEMORY;
    self->recorded = value_retain(recorded);
    self->trust = trust;
    self->forgotten_ops = forgotten_op_count();
    self->count = count;
    bl_value object = object_new(self, free_recipe);
    TRY(object);
    TRY(cut_at_factors(self, g, costs));
    TRY(count_example_bytes(self, g, in_dims));
    return object;
}

static uint64_t outline_hash(bl_value tensor) {
    signature key = {0};
    signature_add_tree(&key, tensor, OUTLINE);
    return key.hash;
}

bool recipe_is_current(const recipe *self) {
    const graph *g = graph_of(self->recorded);
    if (self->trust.is_provisional || self->forgotten_ops != forgotten_op_count())
        return false;
    for (size_t i = 0; i < g->value_count; i++) {
        const graph_value *value = g->values[i];
        if (value->origin == FROM_CAPTURE &&
            outline_hash(value->tensor) != outline_hash(value->ref))
            return false;
    }
    return true;
}
