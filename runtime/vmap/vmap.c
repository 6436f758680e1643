/* vmap: puts the mapped dims in front, runs the function at a new level, and places the results. */
#include "dispatch/options.h"
#include "dispatch/random.h"
#include "value/tree.h"
#include "vmap/axis.h"
#include "vmap/batch_level.h"
#include "vmap/chunks.h"

#include <batchlift/ops.h>
#include <inttypes.h>

/* The function's state. */
typedef struct mapping {
    bl_value f, in_dims, out_dims, chunk_size, randomness, fallback, axis;
} mapping;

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

static bl_value axis_of_call(const mapping *m, bl_value args) {
    if (is_none(m->axis))
        return BL_NONE;
    named_axis axis = UNPACK(named_axis, m->axis);
    bl_value device = BL_NONE;
    TRY(tree_map_prefix(args, m->in_dims, "in_dims", note_device, &device));
    return PACK(named_axis, axis.name, axis.refusal, device);
}

/* `args` have their mapped dims in front. */
static bl_value run_batch(const mapping *m, bl_value args, int64_t size, bl_value *marks) {
    bl_value axis = axis_of_call(m, args);
    TRY(axis);
    batch_level *self;
    TRY(batch_open(size, (bl_randomness)bl_as_int(m->randomness),
                   (bl_fallback)bl_as_int(m->fallback), &self));
    self->marks = marks;
    self->axis = axis;
    bl_value examples = tree_map_prefix(args, m->in_dims, "in_dims", wrap_argument, self);
    bl_value result = admit(bl_apply(m->f, examples));
    level_switch(self->base.parent);
    result = tree_map_prefix(result, m->out_dims, "vmap: out_dims", place_result, self);
    level_close(&self->base);
    return result;
}

typedef struct chunked_call {
    const mapping *m;
    bl_value marks; /* where the random generators stood before the first chunk */
} chunked_call;

static bl_value run_chunk(const chunking *job, bl_value args) {
    chunked_call *call = job->context;
    bool same_draws = bl_as_int(call->m->randomness) == BL_RANDOMNESS_SAME;
    for (size_t i = item_count(call->marks); i-- > 0;)
        TRY(random_rewind(items_of(call->marks)[i]));
    return run_batch(call->m, args, job->length,
                     same_draws && job->start == 0 ? &call->marks : NULL);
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

typedef struct gathering {
    bl_value like; /* the result's structure */
    bl_value out_dims,
        leaves; /* flat: what has been gathered of each result, and along which dim */
} gathering;

static bl_value add_chunk(const chunking *job, bl_value args, bl_value so_far) {
    bl_value result = run_chunk(job, args);
    TRY(result);
    if (is_none(so_far)) {
        const chunked_call *call = job->context;
        bl_value like = tree_map_prefix(result, call->m->out_dims, "", out_dim_of, NULL);
        TRY(so_far = PACK(gathering, like, bl_tree_leaves(like), bl_tree_leaves(result)));
    }
    gathering before = UNPACK(gathering, so_far);
    bl_value parts = tree_leaves_like(before.like, result, "vmap: a chunk's result");
    TRY(parts);
    bl_value *after = scratch(item_count(parts), sizeof *after);
    if (!after)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(parts); i++) {
        bl_value dim = items_of(before.out_dims)[i];
        after[i] = items_of(before.leaves)[i];
        if (is_none(dim))
            continue;
        TRY(after[i] = gather(job, after[i], items_of(parts)[i], bl_as_int(dim)));
        if (is_tuple(after[i]) && job->is_last)
            after[i] = bl_cat(after[i], dim);
    }
    bl_value leaves = with_items(parts, after);
    return job->is_last ? tree_unflatten(before.like, leaves)
                        : PACK(gathering, before.like, before.out_dims, leaves);
}

static bl_value run_vmap(bl_value state, bl_value args) {
    const mapping *m = &UNPACK(mapping, state);
    batch_size batch = {-1, args, m->in_dims};
    TRY(args = tree_map_prefix(args, m->in_dims, "vmap: in_dims", batch_to_front, &batch));
    if (batch.size < 0)
        return fail("vmap: no argument is mapped, so the batch has no size; the arguments are %s "
                    "and in_dims is %s",
                    describe(args), describe(m->in_dims));
    int64_t chunk_size = bl_as_int(m->chunk_size);
    if (chunk_size == 0 || chunk_size >= batch.size)
        return run_batch(m, args, batch.size, NULL);
    chunked_call call = {m, value_retain(BL_EMPTY)};
    bl_value result = run_chunks(
        (chunking){args, m->in_dims, batch.size, chunk_size, .step = add_chunk, .context = &call});
    value_release(call.marks);
    return result;
}

static bl_value checked_dims(bl_value given, const char *name) {
    return is_default(given) ? bl_int(0) : tree_map(given, check_dim_entry, (void *)name);
}

static bl_value axis_of_options(const bl_vmap_options *options) {
    static const char chunked[] =
        "is run in chunks, which cannot see one another. Leave out its vmap's chunk_size";
    if (!options->axis_name)
        return BL_NONE;
    return PACK(named_axis, bl_string(options->axis_name),
                options->chunk_size ? bl_string(chunked) : BL_NONE);
}

bl_value vmap_along(bl_value axis, bl_value f, bl_value in_dims, bl_randomness randomness) {
    return function_with_state(run_vmap, PACK(mapping, f, in_dims, .out_dims = bl_int(0),
                                              .chunk_size = bl_int(0), bl_int(randomness),
                                              bl_int(BL_FALLBACK_INHERIT), axis));
}

bl_value bl_vmap_with(bl_value f, const bl_vmap_options *given) {
    bl_vmap_options options;
    TRY(read_options("vmap", f, given, &options, sizeof options));
    TRY(check_batching_options("vmap", options.chunk_size, options.randomness));
    if (options.fallback > BL_FALLBACK_ERROR)
        return fail("vmap: %d is not a bl_fallback", (int)options.fallback);
    return function_with_state(run_vmap,
                               PACK(mapping, f, checked_dims(options.in_dims, "in_dims"),
                                    checked_dims(options.out_dims, "out_dims"),
                                    bl_int(options.chunk_size), bl_int(options.randomness),
                                    bl_int(options.fallback), axis_of_options(&options)));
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
