/* The arguments, options and results that all statistics have. */
#include "autodiff/arguments.h"
#include "collectives/ranks.h"
#include "compile/cache.h"
#include "compile/plan.h"
#include "dispatch/dispatch.h"
#include "factors/chunks.h"
#include "value/tree.h"
#include "vmap/groups.h"

#include <batchlift/compile.h>
#include <batchlift/ops.h>
#include <inttypes.h>

/* How many shapes of example keep their ways. */
enum { CACHE_SIZE = 512 };

/* A transformed function's state. */
typedef struct driver {
    bl_value request, cache;
} driver;

static void free_request(void *payload) {
    request *self = payload;
    value_release(self->loss);
    value_release(self->axis_name);
    value_release(self->group_loss);
    value_release(self->setting);
    value_release(self->options.in_dims);
    memory_free(self);
}

const request *request_of(bl_value object) {
    return object_payload(object, free_request);
}

/* Arguments ------------------------------------------------------------------------------------ */

static const char *name_of(const batch *b) {
    return request_of(b->request)->kind->name;
}

static bl_value batch_to_front(bl_value leaf, bl_value entry, const tree_path *path,
                               void *context) {
    batch *b = context;
    if (is_none(entry) || is_none(leaf))
        return leaf;
    if (!is_ragged(leaf) && (!is_tensor(leaf) || bl_rank(leaf) == 0))
        return fail("%s: args%s is %s, but all arguments after the first must hold a batch along "
                    "dim 0, or have none in in_dims",
                    name_of(b), path_text(path), describe(leaf));
    int64_t dim = bl_as_int(entry);
    if (is_ragged(leaf) ? dim != 0 : dim < -bl_rank(leaf) || dim >= bl_rank(leaf))
        return fail("%s: in_dims has %" PRId64 " for args%s, but %s has no such dim", name_of(b),
                    dim, path_text(path), describe(leaf));
    int64_t size = is_ragged(leaf) ? (int64_t)item_count(leaf) : bl_size(leaf, dim);
    if (b->size >= 0 && b->size != size)
        return fail("%s: the batch sizes differ: args%s has %" PRId64
                    " examples, but those before it have %" PRId64,
                    name_of(b), path_text(path), size, b->size);
    b->size = size;
    return dim == 0 ? leaf : bl_movedim(leaf, dim, 0);
}

static bl_value dim_0_or_none(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(entry) || is_none(leaf) ? BL_NONE : bl_int(0);
}

static bl_value mapped_after_first(bl_value args, bl_value dim) {
    bl_value *in_dims = scratch(item_count(args), sizeof *in_dims);
    for (size_t i = 0; in_dims && i < item_count(args); i++)
        in_dims[i] = i == 0 ? BL_NONE : dim;
    return in_dims ? with_items(args, in_dims) : OUT_OF_MEMORY;
}

static bl_value read_mapped(batch *b) {
    bl_value given = request_of(b->request)->options.in_dims;
    b->in_dims = is_tuple(given) ? given : mapped_after_first(b->args, given);
    b->size = -1;
    TRY(b->args = map_examples(b->args, b->in_dims, "in_dims", batch_to_front, b));
    if (b->size < 0)
        return fail("%s takes the parameters and then a batch, not %s", name_of(b),
                    describe(b->args));
    if (bl_same(given, bl_int(0)))
        return BL_NONE;
    bl_value each = map_examples(b->args, b->in_dims, "in_dims", dim_0_or_none, NULL);
    return b->in_dims = tuple_prepend(BL_NONE, tuple_without(each, 0));
}

bl_value read_batch(batch *b, bl_value args) {
    TRY(args);
    const request *asked = request_of(b->request);
    bool has_ids = asked->options.by_group && item_count(args) > 1;
    b->group_ids = has_ids ? items_of(args)[1] : BL_NONE;
    TRY(b->args = has_ids ? tuple_without(args, 1) : args);
    TRY(read_mapped(b));
    bl_value ids = b->group_ids;
    if (has_ids && (!is_tensor(ids) || bl_rank(ids) != 1 || bl_size(ids, 0) != b->size ||
                    is_floating(ids) || is_complex(ids)))
        return fail("%s: the group ids must be a tensor of %" PRId64 " integers, not %s",
                    name_of(b), b->size, describe(ids));
    derivative_spec spec = {name_of(b), asked->loss, bl_int(0)};
    TRY(b->params = bl_tree_leaves(select_arguments(&spec, b->args)));
    return item_count(b->params) ? BL_NONE : fail("%s: the parameters hold no tensor", name_of(b));
}

typedef struct chosen {
    const int64_t *numbers;
    int64_t count;
} chosen;

static bl_value take_leaf(bl_value leaf, bl_value in_dim, const tree_path *path, void *context) {
    (void)path;
    const chosen *some = context;
    if (is_none(in_dim) || is_none(leaf))
        return leaf;
    if (!is_ragged(leaf))
        return bl_index_select(leaf, 0, index_tensor(some->numbers, some->count, leaf));
    bl_value *items = scratch((size_t)some->count, sizeof *items);
    for (int64_t i = 0; items && i < some->count; i++)
        items[i] = items_of(leaf)[some->numbers[i]];
    return items ? bl_stack(bl_tuple((size_t)some->count, items)) : OUT_OF_MEMORY;
}

bl_value take_examples(const batch *b, const int64_t *numbers, int64_t count) {
    return map_examples(b->args, b->in_dims, "in_dims", take_leaf, &(chosen){numbers, count});
}

/* Results -------------------------------------------------------------------------------------- */

bl_value tally_batch(const batch *b) {
    if (b->size == 0)
        return tally_nothing(b);
    return is_none(b->group_ids) ? tally_examples(b) : tally_groups(b);
}

bl_value finished_sums(const batch *b, bl_value sums) {
    TRY(sums);
    bool stays_wide = request_of(b->request)->options.float32_sum;
    bl_value *converted = scratch(item_count(sums), sizeof *converted);
    if (!converted)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(sums); i++) {
        bl_value sum = items_of(sums)[i], param = items_of(b->params)[i];
        bl_value dtype = stays_wide ? summing_dtype(param) : bl_dtype_of(param);
        converted[i] = cast(sum, is_complex(sum) ? dtype : real_dtype(dtype));
    }
    bl_value leaves = with_items(sums, converted);
    TRY(leaves);
    return tree_unflatten(items_of(b->args)[0], leaves);
}

bl_value finish_rows(const batch *b, tally found) {
    (void)b;
    return BL_TUPLE(rows_in_order(found.each), rows_in_order(found.aux));
}

static bl_value finish(const batch *b, bl_value found) {
    TRY(found);
    const request *asked = request_of(b->request);
    bl_value all = asked->kind->finish(b, UNPACK(tally, found));
    TRY(all);
    size_t last = item_count(all) - 1;
    bl_value results = tuple_without(all, last);
    return asked->options.has_aux ? tuple_append(results, items_of(all)[last]) : results;
}

/* The tuple of the results, or of the text alone. */
static bl_value compute(batch *b, bl_value args, bool explains) {
    const statistic *kind = request_of(b->request)->kind;
    TRY(args);
    TRY(kind->read(b, args));
    b->is_deferred = explains || kind->is_pairwise;
    bl_value results = explains ? BL_TUPLE(explain(b)) : finish(b, tally_batch(b));
    if (is_none(*b->obstacle))
        return results;
    /* Nothing has shown that the loss runs at all on such arguments. */
    if (b->is_deferred && (explains || bl_failed(results)))
        cache_clear(b->cache);
    else if (!bl_failed(results) && default_fallback() == BL_FALLBACK_WARN)
        give_warning(bl_as_string(format_string(
            "%s forms every example's gradient, since the loss cannot be replayed: %s", kind->name,
            bl_as_string(*b->obstacle))));
    return results;
}

static bl_value run_with(bl_value state, bl_value args, bool explains) {
    driver self = UNPACK(driver, state);
    bl_value obstacle = BL_NONE;
    batch b = {self.request, self.cache, .operands = BL_NONE, .width = 1, .obstacle = &obstacle};
    shim_modes saved = shim_get_modes(), modes = saved;
    const level *current = level_current();
    modes.grad &= current && !current->type->records;
    args = admit(args);
    shim_set_modes(&modes);
    /* The loss does not see the ranks: no example's gradient may depend on another's data. */
    rank_group *ranks = ranks_switch(NULL);
    bl_value results = compute(&b, args, explains);
    ranks_switch(ranks);
    value_release(obstacle);
    bl_value axis = request_of(self.request)->axis_name;
    if (!is_none(axis) && !explains && request_of(self.request)->kind->has_sums)
        results = tuple_prepend(bl_axis_sum(bl_at(results, 0), bl_as_string(axis)),
                                tuple_without(results, 0));
    shim_set_modes(&saved);
    return item_count(results) == 1 ? items_of(results)[0] : results;
}

static bl_value run_statistic(bl_value state, bl_value args) {
    return run_with(state, args, false);
}

bl_value bl_plan_of(bl_value f, bl_value args) {
    bl_scope scope = bl_enter();
    bl_value state = function_state(f, run_statistic);
    if (!is_tuple(args))
        return bl_leave(
            scope, fail_kind(args, "the second argument of bl_plan_of", "a tuple of arguments"));
    return bl_leave(scope,
                    is_none(state) ? describe_compiled(f, args) : run_with(state, args, true));
}

/* Options -------------------------------------------------------------------------------------- */

static bl_value check_dim(bl_value entry, void *name) {
    if (is_none(entry) || bl_kind_of(entry) == BL_KIND_INT)
        return entry;
    return fail("%s: in_dims must hold integers and nones, not %s", (const char *)name,
                describe(entry));
}

static bl_value check_options(const statistic *kind, const bl_clip_options *options) {
    const char *name = kind->name;
    bl_value in_dims = options->in_dims;
    TRY(check_batching_options(name, options->chunk_size, options->randomness));
    TRY(tree_map(in_dims, check_dim, (void *)name));
    if (bl_kind_of(in_dims) != BL_KIND_INT &&
        (!is_tuple(in_dims) || item_count(in_dims) == 0 || !is_none(items_of(in_dims)[0])))
        return fail("%s: in_dims must be a dim, or a tuple that starts with none for the "
                    "parameters, not %s",
                    name, describe(in_dims));
    if (options->two_batches && !kind->is_pairwise)
        return fail("%s does not take two_batches; grad_gram does", name);
    if (options->randomness == BL_RANDOMNESS_SAME && (options->by_group || options->two_batches))
        return fail("%s: with by_group or two_batches, the examples cannot share their draws",
                    name);
    if (options->by_group && options->has_aux && kind->is_pairwise)
        return fail("%s takes by_group or has_aux, not both", name);
    return BL_NONE;
}

bl_value statistic_function(const statistic *kind, bl_value loss, bl_value setting,
                            const bl_clip_options *given) {
    bl_clip_options options;
    TRY(read_options(kind->name, loss, given, &options, sizeof options));
    options.in_dims = is_default(options.in_dims) ? bl_int(0) : integer_option(options.in_dims);
    TRY(check_options(kind, &options));
    bl_value axis_name = options.axis_name ? bl_string(options.axis_name) : BL_NONE;
    bl_value group_loss = options.by_group ? group_loss_of(loss, &options) : BL_NONE;
    TRY(BL_TUPLE(axis_name, group_loss, setting));
    request *made = memory_new(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    options.axis_name = NULL;
    value_retain(options.in_dims);
    *made = (request){kind,
                      options,
                      value_retain(loss),
                      value_retain(axis_name),
                      value_retain(group_loss),
                      value_retain(setting)};
    return function_with_state(run_statistic,
                               PACK(driver, object_new(made, free_request), cache_new(CACHE_SIZE)));
}
