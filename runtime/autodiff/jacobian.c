/* Jacobians and Hessians: vjp or jvp under a vmap over the standard basis.
 *
 * The vmap runs over the basis vectors' numbers and each makes its own vector, so that with a chunk
 * size the whole basis never exists at once.
 */
#include "autodiff/arguments.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* The function's state. */
typedef struct jacobian_state {
    bl_value spec, chunk_size, randomness, memory_budget;
} jacobian_state;

static bl_value check_real(bl_value leaf, void *name) {
    return is_tensor(leaf) && is_floating(leaf)
               ? leaf
               : fail("%s works on real floating tensors, not on %s; pass a complex one through "
                      "view_as_real, and return anything else as aux",
                      (const char *)name, describe(leaf));
}

/* One number for each element of a tree of tensors. */
static bl_value element_numbers(bl_value tree) {
    bl_value leaves = bl_tree_leaves(tree);
    TRY(leaves);
    int64_t count = 0;
    for (size_t i = 0; i < item_count(leaves); i++)
        count += bl_numel(items_of(leaves)[i]);
    return bl_arange_default(count, BL_INT64, BL_NONE,
                             item_count(leaves) ? bl_device_of(items_of(leaves)[0]) : BL_NONE);
}

/* Goes through a tree's leaves, counting the elements that came before. */
typedef struct cursor {
    bl_value subject;
    int64_t start;
} cursor;

static bl_value unit_part(bl_value like, void *context) {
    cursor *number = context;
    int64_t start = number->start, end = number->start += bl_numel(like);
    bl_value device = bl_device_of(like);
    bl_value numbers = bl_arange_start(start, end, BL_INT64, BL_NONE, device);
    return bl__to_copy(
        bl_eq(bl_view(numbers, bl_shape(like)), bl_to(number->subject, device, BL_INT64)),
        bl_dtype_of(like));
}

static bl_value unit_vector(bl_value like, bl_value number) {
    return tree_map(like, unit_part, &(cursor){number, 0});
}

/* The part of `stacked` that `like` accounts for along `dim`, with that dim given its shape. */
static bl_value block_of(bl_value stacked, int64_t dim, int64_t start, bl_value like) {
    if (bl_rank(like) == 0)
        return bl_select(stacked, dim, start);
    if (bl_numel(like) < bl_size(stacked, dim))
        stacked = bl_narrow(stacked, dim, start, bl_numel(like));
    return bl_rank(like) == 1 ? stacked : bl_unflatten(stacked, dim, bl_shape(like));
}

static bl_value over_basis(bl_value state, bl_value f, bl_value basis_of, bl_value out_dims) {
    jacobian_state settings = UNPACK(jacobian_state, state);
    bl_value mapped = bl_vmap(f, .out_dims = out_dims, .chunk_size = bl_as_int(settings.chunk_size),
                              .randomness = (bl_randomness)bl_as_int(settings.randomness),
                              .memory_budget = bl_as_int(settings.memory_budget));
    return BL_CALL(mapped, element_numbers(basis_of));
}

static bl_value pull_row(bl_value pair, bl_value args) {
    return BL_CALL(bl_at(pair, 1), unit_vector(bl_at(pair, 0), bl_at(args, 0)));
}

static bl_value row_block(bl_value rows, void *context) {
    const cursor *output = context;
    return block_of(rows, 0, output->start, output->subject);
}

static bl_value rows_of_output(bl_value output, void *context) {
    cursor *rows = context;
    bl_value blocks = tree_map(rows->subject, row_block, &(cursor){output, rows->start});
    rows->start += bl_numel(output);
    return blocks;
}

static bl_value run_jacrev(bl_value state, bl_value args) {
    derivative_spec spec = read_spec(UNPACK(jacobian_state, state).spec);
    TRY(tree_map(select_arguments(&spec, args), check_real, (void *)spec.name));
    bl_value all = bl_apply(bl_vjp(spec.f, .argnums = spec.argnums, .has_aux = spec.has_aux), args);
    bl_value result = tree_map(bl_at(all, 0), check_real, (void *)spec.name);
    bl_value rows = over_basis(state, function_with_state(pull_row, all), result, BL_DEFAULT);
    TRY(rows);
    bl_value jacobian = tree_map(result, rows_of_output, &(cursor){rows, 0});
    return spec.has_aux ? BL_TUPLE(jacobian, bl_at(all, 2)) : jacobian;
}

typedef struct column_job {
    bl_value jvp, args, inputs; /* `inputs` are the arguments that are differentiated by */
} column_job;

/* Gives (column, aux). */
static bl_value push_column(bl_value state, bl_value args) {
    column_job job = UNPACK(column_job, state);
    bl_value all = BL_CALL(job.jvp, job.args, unit_vector(job.inputs, bl_at(args, 0)));
    return BL_TUPLE(bl_at(all, 1), item_count(all) == 3 ? bl_at(all, 2) : BL_NONE);
}

static bl_value column_block(bl_value input, void *context) {
    cursor *columns = context;
    bl_value block = block_of(columns->subject, -1, columns->start, input);
    columns->start += bl_numel(input);
    return block;
}

static bl_value columns_of_output(bl_value columns, void *inputs) {
    return tree_map(*(bl_value *)inputs, column_block, &(cursor){columns, 0});
}

static bl_value run_jacfwd(bl_value state, bl_value args) {
    derivative_spec spec = read_spec(UNPACK(jacobian_state, state).spec);
    bl_value inputs = tree_map(select_arguments(&spec, args), check_real, (void *)spec.name);
    bl_value jvp = bl_jvp(spec.f, .argnums = spec.argnums, .has_aux = spec.has_aux);
    bl_value all =
        over_basis(state, function_with_state(push_column, PACK(column_job, jvp, args, inputs)),
                   inputs, BL_TUPLE(-1, BL_NONE));
    bl_value columns = tree_map(bl_at(all, 0), check_real, (void *)spec.name);
    bl_value jacobian = tree_map(columns, columns_of_output, &inputs);
    return spec.has_aux ? BL_TUPLE(jacobian, bl_at(all, 1)) : jacobian;
}

static bl_value jacobian_function(const char *name, bl_value (*run)(bl_value, bl_value), bl_value f,
                                  const bl_jacobian_options *given) {
    bl_jacobian_options options;
    TRY(read_options(name, f, given, &options, sizeof options));
    TRY(check_batching_options(name, options.chunk_size, options.randomness));
    TRY(check_memory_budget(name, options.chunk_size, options.memory_budget));
    bl_value spec = write_spec(name, f, options.argnums, options.has_aux);
    return function_with_state(run,
                               PACK(jacobian_state, spec, bl_int(options.chunk_size),
                                    bl_int(options.randomness), bl_int(options.memory_budget)));
}

bl_value bl_jacrev_with(bl_value f, const bl_jacobian_options *options) {
    return jacobian_function("jacrev", run_jacrev, f, options);
}

bl_value bl_jacfwd_with(bl_value f, const bl_jacobian_options *options) {
    return jacobian_function("jacfwd", run_jacfwd, f, options);
}

bl_value bl_hessian_with(bl_value f, const bl_jacobian_options *options) {
    return jacobian_function("hessian", run_jacfwd,
                             jacobian_function("hessian", run_jacrev, f, options), options);
}

static bl_value run_hvp(bl_value jvp_of_grad, bl_value args) {
    bl_value all = bl_apply(jvp_of_grad, args);
    return item_count(all) == 3 ? BL_TUPLE(bl_at(all, 1), bl_at(all, 2)) : bl_at(all, 1);
}

bl_value bl_hvp_with(bl_value f, const bl_grad_options *options) {
    return function_with_state(run_hvp, bl_jvp_with(bl_grad_with(f, options), options));
}
