/* vmap: puts the mapped dims in front, runs the function at a new level, and places the results. */
#include "autodiff/arguments.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/axis.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <inttypes.h>

/* The function's state is a tuple of these. */
enum { FUNCTION, IN_DIMS, OUT_DIMS, CHUNK_SIZE, RANDOMNESS, FALLBACK, AXIS };

typedef struct batch_size {
    int64_t size; /* -1 until a mapped argument is seen */
    bl_value args, in_dims;
} batch_size;

static bl_value check_dim_entry(bl_value entry, void *name) {
    return is_none(entry) || bl_kind_of(entry) == BL_KIND_INT
               ? entry
               : fail("vmap: %s must hold integers and nones, not %s", (const char *)name,
                      describe(entry));
}

static bl_value batch_to_front(bl_value leaf, bl_value entry, const tree_path *path,
                               void *context) {
    batch_size *batch = context;
    if (is_none(entry) || is_none(leaf))
        return leaf;
    int64_t dim = bl_as_int(entry);
    if (!is_tensor(leaf))
        return fail("vmap: args%s is %s, which cannot be mapped; give it none in in_dims",
                    path_text(path), describe(leaf));
    if (dim < -bl_rank(leaf) || dim >= bl_rank(leaf))
        return fail("vmap: in_dims has %" PRId64 " for args%s, but %s has no such dim", dim,
                    path_text(path), describe(leaf));
    if (batch->size >= 0 && batch->size != bl_size(leaf, dim))
        return fail("vmap: the batch sizes differ: args%s has %" PRId64
                    " examples, but those before it have %" PRId64
                    "; the arguments are %s and in_dims is %s",
                    path_text(path), bl_size(leaf, dim), batch->size, describe(batch->args),
                    describe(batch->in_dims));
    batch->size = bl_size(leaf, dim);
    return dim == 0 ? admit(leaf) : bl_movedim(leaf, dim, 0);
}

static bl_value wrap_argument(bl_value leaf, bl_value entry, const tree_path *path, void *owner) {
    (void)path;
    return is_none(entry) || is_none(leaf) ? leaf : wrap(owner, leaf, true);
}

/* Runs one level down, on a result that is still wrapped. */
static bl_value place_result(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    batch_level *self = context;
    const cell *wrapped = cell_at(&self->base, leaf);
    bool mapped = wrapped && wrapped->batched;
    bl_value inner = unwrap(&self->base, leaf);
    if (is_none(entry) && mapped)
        return fail("vmap: out_dims has none for result%s, but it differs between examples",
                    path_text(path));
    if (is_none(entry) || is_none(leaf))
        return inner;
    if (!is_tensor(leaf))
        return fail("vmap: result%s is %s, which cannot be stacked; give it none in out_dims",
                    path_text(path), describe(leaf));
    int64_t dim = bl_as_int(entry), rank = bl_rank(leaf) + 1;
    if (dim < -rank || dim >= rank)
        return fail("vmap: out_dims has %" PRId64
                    " for result%s, but a batch of %s has no such dim",
                    dim, path_text(path), describe(leaf));
    if (!mapped) {
        dims sizes = sizes_of(inner);
        dims_insert(&sizes, 0, self->size);
        inner = bl_clone(bl_expand(inner, dims_value(&sizes)), "contiguous_format");
    }
    return dim == 0 ? inner : bl_movedim(inner, 0, dim);
}

static bl_value note_device(bl_value leaf, bl_value entry, const tree_path *path, void *device) {
    (void)path;
    if (!is_none(entry) && !is_none(leaf))
        *(bl_value *)device = bl_device_of(leaf);
    return BL_NONE;
}

static bl_value axis_of_call(const bl_value *state, bl_value args) {
    if (is_none(state[AXIS]))
        return BL_NONE;
    bl_value device = BL_NONE;
    TRY(tree_map_prefix(args, state[IN_DIMS], "in_dims", note_device, &device));
    return BL_TUPLE(items_of(state[AXIS])[AXIS_NAME], items_of(state[AXIS])[AXIS_REFUSAL], device);
}

/* `args` have their mapped dims in front. */
static bl_value run_batch(const bl_value *state, bl_value args, int64_t size, bl_value *marks) {
    bl_value axis = axis_of_call(state, args);
    TRY(axis);
    batch_level *self;
    TRY(batch_open(size, (bl_randomness)bl_as_int(state[RANDOMNESS]),
                   (bl_fallback)bl_as_int(state[FALLBACK]), &self));
    self->marks = marks;
    self->axis = axis;
    bl_value examples = tree_map_prefix(args, state[IN_DIMS], "in_dims", wrap_argument, self);
    bl_value result = admit(bl_apply(state[FUNCTION], examples));
    level_switch(self->base.parent);
    result = tree_map_prefix(result, state[OUT_DIMS], "vmap: out_dims", place_result, self);
    level_close(&self->base);
    return result;
}

typedef struct chunking {
    const bl_value *state;
    bl_value args;
    int64_t size, chunk_size, start, length;
    bl_value marks; /* where the random generators stood before the first chunk */
} chunking;

static bl_value take_chunk(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)path;
    const chunking *job = context;
    return is_none(entry) || is_none(leaf) ? leaf : bl_narrow(leaf, 0, job->start, job->length);
}

static bl_value run_chunk(chunking *job) {
    job->length =
        job->size - job->start < job->chunk_size ? job->size - job->start : job->chunk_size;
    bool same_draws = bl_as_int(job->state[RANDOMNESS]) == BL_RANDOMNESS_SAME;
    for (size_t i = item_count(job->marks); i-- > 0;)
        TRY(random_rewind(items_of(job->marks)[i]));
    bl_value args = tree_map_prefix(job->args, job->state[IN_DIMS], "in_dims", take_chunk, job);
    return run_batch(job->state, args, job->length,
                     same_draws && job->start == 0 ? &job->marks : NULL);
}

static bl_value out_dim_of(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(leaf) ? BL_NONE : entry;
}

/* Adds a chunk's part of one result to what has been gathered: the whole result, written as the
 * chunks come so that it is never held twice, or, where a transform or autograd is watching, the
 * tuple of the parts, which is cheaper to differentiate. */
static bl_value gather(const chunking *job, bl_value gathered, bl_value part, int64_t dim) {
    if (!is_tensor(part))
        return fail_kind(part, "vmap: a result of each chunk", "a tensor");
    dims sizes = sizes_of(part);
    dim = wrap_dim(dim, sizes.count);
    if (job->start == 0 && (level_current() || requires_grad_anywhere(part)))
        return BL_TUPLE(part);
    if (is_tuple(gathered))
        return tuple_append(gathered, part);
    sizes.at[dim] = job->size;
    gathered = job->start == 0 ? bl_new_empty(part, dims_value(&sizes)) : gathered;
    if (!bl_same(bl_shape(gathered), dims_value(&sizes)) ||
        dtype_code(gathered) != dtype_code(part))
        return fail("vmap: one chunk gives %s, which does not fit the %s of the others",
                    describe(part), describe(gathered));
    TRY(bl_copy_(bl_narrow(gathered, dim, job->start, job->length), part));
    return gathered;
}

/* `so_far` is none at first, then (the result's structure, its out_dims, what is gathered). */
static bl_value add_chunk(chunking *job, bl_value so_far) {
    bl_value result = run_chunk(job);
    TRY(result);
    if (is_none(so_far)) {
        bl_value out_dims = tree_map_prefix(result, job->state[OUT_DIMS], "", out_dim_of, NULL);
        TRY(so_far = BL_TUPLE(out_dims, bl_tree_leaves(out_dims), bl_tree_leaves(result)));
    }
    bl_value parts = tree_leaves_like(items_of(so_far)[0], result, "vmap: a chunk's result");
    TRY(parts);
    const bl_value *out_dims = items_of(items_of(so_far)[1]),
                   *before = items_of(items_of(so_far)[2]);
    bl_value *after = scratch(item_count(parts), sizeof *after);
    if (!after)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(parts); i++) {
        after[i] = before[i];
        if (is_none(out_dims[i]))
            continue;
        TRY(after[i] = gather(job, before[i], items_of(parts)[i], bl_as_int(out_dims[i])));
        if (is_tuple(after[i]) && job->start + job->length == job->size)
            after[i] = bl_cat(after[i], out_dims[i]);
    }
    return BL_TUPLE(items_of(so_far)[0], items_of(so_far)[1], with_items(parts, after));
}

static bl_value run_chunks(chunking *job) {
    bl_value so_far = BL_NONE;
    for (; job->start < job->size && !bl_failed(so_far); job->start += job->length) {
        bl_scope outer = bl_enter(), scope = bl_enter();
        bl_value next = value_retain(bl_leave(scope, add_chunk(job, so_far)));
        bl_leave(outer, BL_NONE);
        value_release(so_far);
        so_far = next;
    }
    bl_value result =
        bl_failed(so_far) ? value_hold(so_far) : tree_unflatten(bl_at(so_far, 0), bl_at(so_far, 2));
    value_release(so_far);
    return result;
}

static bl_value run_vmap(bl_value packed, bl_value args) {
    const bl_value *state = items_of(packed);
    batch_size batch = {-1, args, state[IN_DIMS]};
    TRY(args = tree_map_prefix(args, state[IN_DIMS], "vmap: in_dims", batch_to_front, &batch));
    if (batch.size < 0)
        return fail("vmap: no argument is mapped, so the batch has no size; the arguments are %s "
                    "and in_dims is %s",
                    describe(args), describe(state[IN_DIMS]));
    int64_t chunk_size = bl_as_int(state[CHUNK_SIZE]);
    if (chunk_size == 0 || chunk_size >= batch.size)
        return run_batch(state, args, batch.size, NULL);
    chunking job = {state, args, batch.size, chunk_size, .marks = value_retain(BL_EMPTY)};
    bl_value result = run_chunks(&job);
    value_release(job.marks);
    return result;
}

static bl_value checked_dims(bl_value given, const char *name) {
    return is_default(given) ? bl_int(0) : tree_map(given, check_dim_entry, (void *)name);
}

static bl_value named_axis(const bl_vmap_options *options) {
    if (!options->axis_name)
        return BL_NONE;
    return BL_TUPLE(options->axis_name, options->chunk_size
                                            ? bl_string("is run in chunks, which cannot see one "
                                                        "another. Leave out its vmap's chunk_size")
                                            : BL_NONE);
}

bl_value vmap_along(bl_value axis, bl_value f, bl_value in_dims, bl_randomness randomness) {
    return function_with_state(
        run_vmap, BL_TUPLE(f, in_dims, 0, 0, (int)randomness, (int)BL_FALLBACK_INHERIT, axis));
}

bl_value bl_vmap_with(bl_value f, const bl_vmap_options *given) {
    bl_vmap_options options;
    TRY(read_options("vmap", f, given, &options, sizeof options));
    TRY(check_batching_options("vmap", options.chunk_size, options.randomness));
    if (options.fallback > BL_FALLBACK_ERROR)
        return fail("vmap: %d is not a bl_fallback", (int)options.fallback);
    return function_with_state(run_vmap, BL_TUPLE(f, checked_dims(options.in_dims, "in_dims"),
                                                  checked_dims(options.out_dims, "out_dims"),
                                                  options.chunk_size, (int)options.randomness,
                                                  (int)options.fallback, named_axis(&options)));
}

static bl_value stack_leaves(bl_value leaves, void *unused) {
    (void)unused;
    return is_none(items_of(leaves)[0]) ? BL_NONE : bl_stack(leaves);
}

bl_value bl_stack_trees(bl_value trees) {
    if (!is_tuple(trees) || item_count(trees) == 0)
        return fail_kind(trees, "the argument of bl_stack_trees", "a tuple of one or more trees");
    return bl_tree_map(bl_fn(stack_leaves, NULL), trees);
}
