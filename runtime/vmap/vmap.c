/* vmap: puts the mapped dims in front, runs the batch or its chunks, and places the results. */
#include "dispatch/options.h"
#include "value/tree.h"
#include "vmap/axis.h"
#include "vmap/chunked.h"

#include <batchlift/ops.h>
#include <inttypes.h>

/* The function's state. */
typedef struct mapping {
    bl_value f, in_dims, out_dims, chunk_size, memory_budget, randomness, fallback, axis;
    bl_value has_warned; /* owns an atomic_bool */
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
    if (!is_tensor(leaf) && !is_ragged(leaf))
        return fail("vmap: args%s is %s, which cannot be mapped; give it none in in_dims",
                    path_text(path), describe(leaf));
    if (is_ragged(leaf) ? dim != 0 : dim < -bl_rank(leaf) || dim >= bl_rank(leaf))
        return fail("vmap: in_dims has %" PRId64 " for args%s, but %s has no such dim", dim,
                    path_text(path), describe(leaf));
    int64_t size = is_ragged(leaf) ? (int64_t)item_count(leaf) : bl_size(leaf, dim);
    if (size == 0 && is_ragged(leaf))
        return fail("vmap: args%s is a ragged batch with no examples, so the results have no shape",
                    path_text(path));
    if (batch->size >= 0 && batch->size != size)
        return fail("vmap: the batch sizes differ: args%s has %" PRId64
                    " examples, but those before it have %" PRId64
                    "; the arguments are %s and in_dims is %s",
                    path_text(path), size, batch->size, describe(batch->args),
                    describe(batch->in_dims));
    batch->size = size;
    return dim == 0 ? admit(leaf) : bl_movedim(leaf, dim, 0);
}

static bl_value batch_into_place(bl_value leaf, bl_value entry, const tree_path *path,
                                 void *unused) {
    (void)unused;
    int64_t dim = is_none(entry) || is_none(leaf) ? 0 : bl_as_int(entry);
    if (dim == 0)
        return leaf;
    if (is_ragged(leaf))
        return fail("vmap: out_dims has %" PRId64 " for result%s, but its shape differs between "
                    "examples, and a ragged batch has only dim 0",
                    dim, path_text(path));
    if (dim < -bl_rank(leaf) || dim >= bl_rank(leaf))
        return fail("vmap: out_dims has %" PRId64
                    " for result%s, but the batch of them, %s, has no "
                    "such dim",
                    dim, path_text(path), describe(leaf));
    return bl_movedim(leaf, 0, dim);
}

static bl_value note_device(bl_value leaf, bl_value entry, const tree_path *path, void *device) {
    (void)path;
    if (!is_none(entry) && is_tensor(leaf))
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

static bl_fallback fallback_of_call(const mapping *m) {
    bl_fallback fallback = (bl_fallback)bl_as_int(m->fallback);
    for (level *outer = level_current(); outer && !fallback; outer = outer->parent)
        fallback = as_vmap(outer) ? as_vmap(outer)->fallback : fallback;
    return fallback ? fallback : default_fallback();
}

static bl_value run_vmap(bl_value state, bl_value args) {
    const mapping *m = &UNPACK(mapping, state);
    batch_size batch = {-1, args, m->in_dims};
    TRY(args = map_examples(args, m->in_dims, "vmap: in_dims", batch_to_front, &batch));
    if (batch.size < 0)
        return fail("vmap: no argument is mapped, so the batch has no size; the arguments are %s "
                    "and in_dims is %s",
                    describe(args), describe(m->in_dims));
    batch_job job = {m->f,
                     args,
                     m->in_dims,
                     m->out_dims,
                     batch.size,
                     (bl_randomness)bl_as_int(m->randomness),
                     fallback_of_call(m),
                     axis_of_call(m, args),
                     .has_warned = object_payload(m->has_warned, memory_free)};
    TRY(job.axis);
    bl_value result = run_in_chunks(&job, bl_as_int(m->chunk_size), bl_as_int(m->memory_budget));
    return bl_same(m->out_dims, bl_int(0))
               ? result
               : map_examples(result, m->out_dims, "vmap: out_dims", batch_into_place, NULL);
}

static bl_value mapped_function(mapping m) {
    atomic_bool *has_warned = memory_new(1, sizeof *has_warned);
    m.has_warned = has_warned ? object_new(has_warned, memory_free) : OUT_OF_MEMORY;
    return function_with_state(run_vmap, pack_(&m, sizeof m));
}

static bl_value checked_dims(bl_value given, const char *name) {
    return is_default(given) ? bl_int(0) : tree_map(given, check_dim_entry, (void *)name);
}

static bl_value axis_of_options(const bl_vmap_options *options) {
    static const char chunked[] = "is run in chunks, which cannot see one another. Leave out its "
                                  "vmap's chunk_size and memory_budget";
    if (!options->axis_name)
        return BL_NONE;
    return PACK(named_axis, bl_string(options->axis_name),
                options->chunk_size || options->memory_budget ? bl_string(chunked) : BL_NONE);
}

bl_value vmap_along(bl_value axis, bl_value f, bl_value in_dims, bl_randomness randomness,
                    bl_fallback fallback) {
    return mapped_function((mapping){f, in_dims, .out_dims = bl_int(0), .chunk_size = bl_int(0),
                                     .memory_budget = bl_int(0), bl_int(randomness),
                                     bl_int(fallback), axis});
}

bl_value unnamed_vmap_dims(bl_value f) {
    bl_value state = function_state(f, run_vmap);
    if (is_none(state) || !is_none(UNPACK(mapping, state).axis))
        return BL_NONE;
    return BL_TUPLE(UNPACK(mapping, state).in_dims, UNPACK(mapping, state).out_dims);
}

bl_value bl_vmap_with(bl_value f, const bl_vmap_options *given) {
    bl_vmap_options options;
    TRY(read_options("vmap", f, given, &options, sizeof options));
    TRY(check_batching_options("vmap", options.chunk_size, options.randomness));
    if (options.fallback > BL_FALLBACK_ERROR)
        return fail("vmap: %d is not a bl_fallback", (int)options.fallback);
    TRY(check_memory_budget("vmap", options.chunk_size, options.memory_budget));
    return mapped_function((mapping){f, checked_dims(integer_option(options.in_dims), "in_dims"),
                                     checked_dims(integer_option(options.out_dims), "out_dims"),
                                     bl_int(options.chunk_size), bl_int(options.memory_budget),
                                     bl_int(options.randomness), bl_int(options.fallback),
                                     axis_of_options(&options)});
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
