#include "factors/examples.h"

#include "autodiff/arguments.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

/* The functions of one example ----------------------------------------------------------------- */

static bl_value flat_output(bl_value leaf, void *name) {
    return is_tensor(leaf) && is_floating(leaf)
               ? bl_flatten(leaf)
               : fail("%s: the outputs must be real floating-point tensors, not %s",
                      (const char *)name, describe(leaf));
}

/* Gives (the loss or the outputs, by_products). */
static bl_value evaluate(const request *asked, bl_value loss, bl_value args) {
    const char *name = asked->kind->name;
    bl_value result = bl_apply(loss, args), aux = BL_NONE;
    TRY(result);
    if (asked->options.has_aux) {
        TRY(check_pair_with_aux(name, result));
        aux = items_of(result)[1], result = items_of(result)[0];
    }
    if (!asked->kind->is_pairwise)
        return BL_TUPLE(result, PACK(by_products, aux, BL_NONE));
    bl_value flat = bl_tree_leaves(tree_map(result, flat_output, (void *)name));
    TRY(flat);
    if (item_count(flat) == 0)
        return fail("%s: the function gives no tensor", name);
    result = is_tensor(result) ? result : bl_cat(flat);
    return BL_TUPLE(result, PACK(by_products, aux, result));
}

static bl_value all_outputs(bl_value state, bl_value args) {
    const request *asked = request_of(state);
    return evaluate(asked, asked->options.by_group ? asked->group_loss : asked->loss, args);
}

static bl_value one_output(bl_value state, bl_value args) {
    size_t last = item_count(args) - 1;
    bl_value both = all_outputs(state, tuple_without(args, last)), outputs = bl_at(both, 0);
    TRY(both);
    if (bl_numel(outputs) == 1)
        return BL_TUPLE(bl_reshape(outputs, BL_EMPTY), bl_at(both, 1));
    bl_value numbers = bl_arange(bl_numel(outputs), BL_INT64, BL_NONE, bl_device_of(outputs));
    bl_value is_wanted = bl_eq(numbers, on_device_of(items_of(args)[last], outputs));
    return BL_TUPLE(bl_sum(bl_where(is_wanted, bl_flatten(outputs), 0)), bl_at(both, 1));
}

/* The function that gives (the gradient, by_products). */
static bl_value gradient_function(bl_value asked) {
    bool is_pairwise = request_of(asked)->kind->is_pairwise;
    return bl_grad(function_with_state(is_pairwise ? one_output : all_outputs, asked),
                   .has_aux = true);
}

bl_value record_recipe(bl_value asked, bl_value args, bl_value in_dims, const graph_trust *trust) {
    return recipe_new(gradient_function(asked), args, in_dims, &request_of(asked)->kind->costs,
                      trust);
}

batch with_output_number(const batch *b) {
    batch longer = *b;
    if (request_of(b->request)->kind->is_pairwise) {
        longer.args =
            tuple_append(b->args, bl_new_zeros(items_of(b->params)[0], BL_EMPTY, BL_INT64));
        longer.in_dims = tuple_append(b->in_dims, BL_NONE);
    }
    return longer;
}

/* Pieces --------------------------------------------------------------------------------------- */

typedef struct example_job {
    bl_value request, recipe;
} example_job;

static bl_value run_example(bl_value state, bl_value args) {
    example_job job = UNPACK(example_job, state);
    const recipe *how = recipe_of(job.recipe);
    bl_value both = how ? graph_run(graph_of(how->recorded), args)
                        : bl_apply(gradient_function(job.request), args);
    bl_value params = bl_tree_leaves(items_of(args)[0]);
    bl_value outputs = how ? bl_at(both, 0) : bl_tree_leaves(bl_at(both, 0));
    TRY(params);
    TRY(outputs);
    bl_value *pieces = scratch(item_count(params), sizeof *pieces);
    if (!pieces)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(params); i++)
        pieces[i] =
            piece_of(how ? &how->gradients[i] : NULL, items_of(outputs)[i], items_of(params)[i]);
    return BL_TUPLE(with_items(params, pieces), bl_at(both, 1));
}

static bl_value run_jacobian(bl_value asked, bl_value args) {
    bl_value both = bl_apply(bl_jacrev(function_with_state(all_outputs, asked), .has_aux = true),
                             tuple_without(args, item_count(args) - 1));
    bl_value params = bl_tree_leaves(items_of(args)[0]), blocks = bl_tree_leaves(bl_at(both, 0));
    TRY(params);
    TRY(blocks);
    int64_t count = bl_numel(UNPACK(by_products, bl_at(both, 1)).outputs);
    bl_value *pieces = scratch(item_count(params), sizeof *pieces);
    for (size_t i = 0; pieces && i < item_count(params); i++)
        pieces[i] = bl_reshape(items_of(blocks)[i], BL_TUPLE(count, bl_numel(items_of(params)[i])));
    return pieces ? BL_TUPLE(with_items(params, pieces), bl_at(both, 1)) : OUT_OF_MEMORY;
}

static bl_value with_dim_0(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) ? leaf : bl_unsqueeze(leaf, 0);
}

/* The outputs share one forward pass, and its draws. */
static bl_value run_outputs(bl_value state, bl_value args) {
    example_job job = UNPACK(example_job, state);
    const recipe *how = recipe_of(job.recipe);
    if (!how)
        return run_jacobian(job.request, args);
    int64_t count = output_count_of(how);
    if (count == 1) {
        bl_value both = run_example(state, args);
        return BL_TUPLE(tree_map(bl_at(both, 0), with_dim_0, NULL), bl_at(both, 1));
    }
    size_t last = item_count(args) - 1;
    bl_value *in_dims = scratch(last + 1, sizeof *in_dims);
    if (!in_dims)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i <= last; i++)
        in_dims[i] = i == last ? bl_int(0) : BL_NONE;
    bl_value numbers = bl_arange(count, BL_INT64, BL_NONE, bl_device_of(items_of(args)[last]));
    return bl_apply(bl_vmap(function_with_state(run_example, state),
                            .in_dims = bl_tuple(last + 1, in_dims),
                            .out_dims = BL_TUPLE(0, BL_NONE), .randomness = BL_RANDOMNESS_SAME),
                    tuple_append(tuple_without(args, last), numbers));
}

int64_t output_count_of(const recipe *how) {
    bl_value outputs = UNPACK(by_products, bl_at(graph_of(how->recorded)->outputs, 1)).outputs;
    return is_none(outputs) ? 1 : bl_numel(outputs);
}

bl_value run_examples(bl_value asked, bl_value recipe_or_none, bl_value args, bl_value in_dims) {
    bl_value state = PACK(example_job, asked, recipe_or_none);
    bool is_pairwise = request_of(asked)->kind->is_pairwise;
    return bl_apply(bl_vmap(function_with_state(is_pairwise ? run_outputs : run_example, state),
                            .in_dims = in_dims,
                            .randomness = request_of(asked)->options.randomness),
                    args);
}

static bl_value by_products_alone(bl_value state, bl_value args) {
    return bl_at(evaluate(request_of(state), request_of(state)->loss, args), 1);
}

bl_value by_products_of_none(const batch *b) {
    const request *asked = request_of(b->request);
    if (!asked->options.has_aux && !asked->kind->is_pairwise)
        return PACK(by_products, BL_NONE, BL_NONE);
    return bl_apply(bl_vmap(function_with_state(by_products_alone, b->request),
                            .in_dims = b->in_dims, .randomness = asked->options.randomness),
                    b->args);
}
