/* Collectives over a named axis.
 *
 * A collective goes down through the levels as one op would, until the vmap that it names turns it
 * into ordinary ops on the batch. Those that are differentiated on the way are all linear, and each
 * one's transpose is another of them.
 */
#include "aten/direct.h"
#include "autodiff/derivative.h"
#include "collectives/ranks.h"
#include "control/branch.h"
#include "value/tree.h"
#include "vmap/axis.h"

#include <batchlift/collectives.h>
#include <batchlift/ops.h>
#include <inttypes.h>
#include <string.h>

/* The last two go all the way down, to the ranks: they join their rows, and add their tensors. */
typedef enum collective_kind {
    SUM,
    MAX,
    GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    PERMUTE,
    JOIN,
    ADD
} collective_kind;

typedef struct collective {
    collective_kind kind;
    bl_value axis; /* none where each rank is one example */
    int64_t size;  /* of the axis */
    int64_t start; /* the position of this rank's first example */
    int64_t lead;  /* how many dims the vmaps passed so far have put in front of the tensor's own */
    bl_value shards; /* how many examples each rank has; none if the axis stays in this process */
    bl_value routes; /* PERMUTE: (each example's source, its target), with `size` for none */
} collective;

static bl_value pass_down(collective c, bl_value x);

static const char *name_of(bl_value axis) {
    return bl_as_string(UNPACK(named_axis, axis).name);
}

/* At the named vmap --------------------------------------------------------------------------- */

static bl_value over_ranks(collective_kind kind, const collective *c, bl_value x) {
    collective across = {kind, BL_NONE, .start = c->start, .shards = c->shards};
    return is_none(c->shards) ? x : pass_down(across, x);
}

static bl_value at_most_one(bl_value count, void *unused) {
    (void)unused;
    return bl_int(bl_as_int(count) > 0);
}

static bl_value max_over_batch(collective c, bl_value batch) {
    if (c.size == 0)
        return bl_sum(batch, 0, false, bl_dtype_of(batch));
    if (is_none(c.shards))
        return bl_amax(batch, 0);
    c.shards = tree_map(c.shards, at_most_one, NULL);
    return bl_amax(over_ranks(JOIN, &c, bl_size(batch, 0) ? bl_amax(batch, 0, true) : batch), 0);
}

/* `batch` is [B, lead dims, the tensor's own]. Gives a batch, or one tensor for all examples. */
static bl_value on_batch(const collective *c, bl_value batch) {
    TRY(batch);
    int64_t count = bl_size(batch, 0);
    if (c->kind == MAX)
        return max_over_batch(*c, batch);
    if (c->kind == SUM || c->kind == REDUCE_SCATTER) {
        bl_value sum = over_ranks(ADD, c, bl_sum(batch, 0));
        return c->kind == SUM ? sum : bl_narrow(bl_movedim(sum, c->lead, 0), 0, c->start, count);
    }
    bl_value all = over_ranks(JOIN, c, batch);
    if (c->kind == GATHER)
        return bl_clone(bl_movedim(all, 0, c->lead), "contiguous_format");
    if (c->kind == ALL_TO_ALL)
        return bl_clone(bl_narrow(bl_transpose(all, 0, c->lead + 1), 0, c->start, count),
                        "contiguous_format");
    dims one_row = sizes_of(batch);
    one_row.at[0] = 1;
    bl_value sources = bl_narrow(bl_at(c->routes, 0), 0, c->start, count);
    return bl_index_select(bl_cat(BL_TUPLE(all, bl_new_zeros(batch, dims_value(&one_row)))), 0,
                           bl_to(sources, bl_device_of(batch), BL_INT64));
}

static bool gives_batch(const collective *c) {
    return c->kind != SUM && c->kind != MAX && c->kind != GATHER;
}

static bl_value for_all_examples(const batch_level *self, bl_value shared) {
    dims sizes = sizes_of(shared);
    dims_insert(&sizes, 0, self->size);
    return bl_expand(shared, dims_value(&sizes));
}

static bl_value at_own_vmap(batch_level *self, const collective *c, bl_value x) {
    const cell *wrapped = cell_at(&self->base, x);
    bl_value inner = unwrap(&self->base, x);
    level_switch(self->base.parent);
    bl_value result =
        on_batch(c, wrapped && wrapped->batched ? inner : for_all_examples(self, inner));
    level_switch(&self->base);
    TRY(result);
    return gives_batch(c) ? wrap(&self->base, result, true) : wrap_local(self, result);
}

/* Runs a collective from where it was called. */
static bl_value start(collective c, bl_value x) {
    if (!is_none(c.axis))
        return pass_down(c, x);
    bl_value result = on_batch(&c, bl_unsqueeze(x, 0));
    return gives_batch(&c) ? bl_squeeze(result, 0) : result;
}

/* On the way there ---------------------------------------------------------------------------- */

/* A collective's members, and the size of its argument's first own dim. */
typedef struct saved_collective {
    bl_value kind, axis, size, start, lead, shards, routes, rows;
} saved_collective;

static bl_value run_transposed(bl_value state, bl_value call) {
    saved_collective saved = UNPACK(saved_collective, state);
    bl_value cotangent = bl_at(bl_at(call, 0), 0);
    collective c = {(collective_kind)bl_as_int(saved.kind),
                    saved.axis,
                    bl_as_int(saved.size),
                    bl_as_int(saved.start),
                    bl_as_int(saved.lead),
                    saved.shards,
                    saved.routes};
    if (is_none(cotangent))
        return BL_TUPLE(BL_NONE);
    if (c.kind == JOIN) {
        c.kind = ADD;
        return BL_TUPLE(bl_narrow(pass_down(c, cotangent), c.lead, c.start, bl_as_int(saved.rows)));
    }
    if (c.kind == GATHER || c.kind == REDUCE_SCATTER)
        c.kind = c.kind == GATHER ? REDUCE_SCATTER : GATHER;
    if (c.kind == PERMUTE)
        c.routes = BL_TUPLE(bl_at(c.routes, 1), bl_at(c.routes, 0));
    return BL_TUPLE(pass_down(c, cotangent));
}

static bl_value pullback_of(collective c, bl_value x) {
    bl_value rows = bl_int(c.kind == JOIN ? bl_size(x, c.lead) : 0);
    return function_with_state(run_transposed,
                               PACK(saved_collective, bl_int(c.kind), c.axis, bl_int(c.size),
                                    bl_int(c.start), bl_int(c.lead), c.shards, c.routes, rows));
}

static bl_value at_the_ranks(collective c, bl_value x) {
    if (!shim_is_ordinary(tensor_of(x)))
        return fail("a tensor subclass, or one with a tangent of the host's, cannot cross ranks");
    bl_value plain = bl_detach(x);
    bl_value result =
        c.kind == ADD ? ranks_add(plain)
                      : bl_movedim(ranks_join(bl_movedim(plain, c.lead, 0), c.shards), 0, c.lead);
    if (!shim_get_modes().grad)
        return result;
    return bl_at(derivative_attach_pullback(NULL, BL_TUPLE(x), BL_TUPLE(bl_detach(result)),
                                            pullback_of(c, x)),
                 0);
}

typedef struct call_below {
    collective c;
    bl_value x, tangent;
} call_below;

static bl_value run_below(void *context) {
    const call_below *call = context;
    bl_value result = pass_down(call->c, call->x);
    return BL_TUPLE(result, is_none(call->tangent) ? BL_NONE : pass_down(call->c, call->tangent));
}

static bl_value zeros_like(void *tensor) {
    return bl_zeros_like(*(bl_value *)tensor);
}

static bl_value through_derivative(derivative_level *self, collective c, bl_value x) {
    call_below call = {c, unwrap(&self->base, x),
                       self->forward ? derivative_tangent(self, x) : BL_NONE};
    /* Another rank may have a tangent where this one, with an empty shard, has none. */
    if (self->forward && is_none(call.tangent) && is_none(c.axis) && is_differentiable(x))
        call.tangent = derivative_below(self, zeros_like, &call.x);
    bl_value pair = derivative_below(self, run_below, &call), outputs = BL_TUPLE(bl_at(pair, 0));
    if (self->forward)
        return bl_at(derivative_attach_tangents(self, outputs, BL_TUPLE(bl_at(pair, 1))), 0);
    return bl_at(derivative_attach_pullback(self, BL_TUPLE(x), outputs, pullback_of(c, x)), 0);
}

static bl_value pass_down(collective c, bl_value x) {
    level *current = level_current();
    batch_level *batch = as_batch(current);
    TRY(x = admit(x));
    bool to_ranks = is_none(c.axis);
    if (!current && to_ranks)
        return at_the_ranks(c, x);
    if (!current)
        return fail("a collective over the axis \"%s\" is differentiated after its vmap has ended",
                    name_of(c.axis));
    if (!to_ranks && batch && batch->axis.bits == c.axis.bits)
        return at_own_vmap(batch, &c, x);
    if (!to_ranks && branch_divides(current, c.axis))
        return fail("a collective over the axis \"%s\" is in a branch or a loop body that runs for "
                    "only some of its examples. Move it out, or make the predicate a collective's "
                    "result",
                    name_of(c.axis));
    if (as_derivative(current))
        return through_derivative(as_derivative(current), c, x);
    bool mapped = cell_at(current, x) && cell_of(x)->batched;
    bl_value inner = unwrap(current, x);
    level_switch(current->parent);
    if (batch && to_ranks && !mapped) { /* it may be mapped on another rank */
        inner = for_all_examples(batch, inner);
        mapped = true;
    }
    c.lead += mapped;
    bl_value result = pass_down(c, inner);
    level_switch(current);
    TRY(result);
    return mapped ? wrap(current, result, true) : batch ? wrap_local(batch, result) : result;
}

/* What the user calls ------------------------------------------------------------------------- */

typedef struct request {
    const char *name;
    collective c;
    batch_level *level;
    int64_t source;
    bl_value (*run)(const struct request *r, bl_value x);
} request;

static batch_level *innermost_named(level *at, const char *axis) {
    for (; at; at = at->parent)
        if (as_vmap(at) && !is_none(as_vmap(at)->axis) &&
            strcmp(name_of(as_vmap(at)->axis), axis) == 0)
            return as_vmap(at);
    return NULL;
}

static bl_value unknown_axis(const request *r, const char *axis) {
    const char *others = "";
    for (level *at = level_current(); at; at = at->parent)
        if (as_vmap(at) && !is_none(as_vmap(at)->axis))
            others = bl_as_string(format_string(
                "%s%s\"%s\"", others, *others ? ", " : "; there is ", name_of(as_vmap(at)->axis)));
    return fail("%s: no enclosing vmap has the axis_name \"%s\"%s", r->name, axis, others);
}

static bl_value find_axis(request *r, const char *axis) {
    if (!axis)
        return fail("%s: the axis name is NULL", r->name);
    const rank_group *ranks = ranks_current();
    batch_level *named = r->level = innermost_named(level_current(), axis);
    bool spans = ranks && strcmp(ranks->axis, axis) == 0 &&
                 !(named && innermost_named(named->base.parent, axis));
    if (!named && !spans)
        return unknown_axis(r, axis);
    r->c.axis = named ? named->axis : BL_NONE;
    r->c.size = named ? named->size : 1;
    bl_value refusal = named ? UNPACK(named_axis, named->axis).refusal : BL_NONE;
    if (!is_none(refusal))
        return fail("%s: the axis \"%s\" %s", r->name, axis, bl_as_string(refusal));
    if (!spans)
        return BL_NONE;
    TRY(r->c.shards = ranks_counts(r->c.size));
    r->c.size = 0;
    for (int rank = 0; rank < ranks->transport.rank_count; rank++) {
        r->c.start = rank == ranks->transport.rank ? r->c.size : r->c.start;
        r->c.size += bl_as_int(items_of(r->c.shards)[rank]);
    }
    return BL_NONE;
}

static bl_value index_along(const request *r) {
    if (!r->level)
        return bl_full(BL_EMPTY, r->c.start, BL_INT64);
    level *previous = level_switch(r->level->base.parent);
    bl_value all =
        bl_arange(r->level->size, BL_INT64, BL_NONE, UNPACK(named_axis, r->c.axis).device);
    all = r->c.start ? bl_add(all, r->c.start) : all;
    level_switch(previous);
    bl_value index = wrap(&r->level->base, all, true);
    if (cell_of(index)) /* like an argument of the vmap, it is older than any branch */
        cell_of(index)->serial = 0;
    return index;
}

static bl_value plainly(const request *r, bl_value x) {
    return start(r->c, x);
}

static bl_value by_rows(const request *r, bl_value x) {
    if (bl_rank(x) == 0 || bl_size(x, 0) != r->c.size)
        return fail("%s needs a row for each of the axis's %" PRId64 " examples, but got %s",
                    r->name, r->c.size, describe(x));
    return start(r->c, x);
}

static bl_value mean_of(const request *r, bl_value x) {
    /* A sum in half precision can overflow where the mean does not. */
    bool narrow = is_floating(x) && dtype_size(x) < 4;
    bl_value mean = bl_div(start(r->c, narrow ? cast(x, BL_FLOAT32) : x), r->c.size);
    return narrow ? cast(mean, x) : mean;
}

static bl_value max_of(const request *r, bl_value x) {
    collective max = r->c;
    max.kind = MAX;
    bl_value largest = start(max, bl_detach(x));
    if (!is_floating(x))
        return largest;
    /* Adds a zero that has the derivative. */
    bl_value excess = bl_sub(x, largest), tied = bl_eq(excess, 0);
    return bl_add(largest, bl_div(start(r->c, bl_where(tied, excess, 0)),
                                  bl_clamp_min(start(r->c, tied), 1)));
}

static bl_value broadcast_of(const request *r, bl_value x) {
    bl_value own = bl_where(bl_eq(index_along(r), r->source), x, bl_new_zeros(x, BL_EMPTY));
    return cast(start(r->c, own), x);
}

static bl_value run_on_leaf(bl_value leaf, void *context) {
    const request *r = context;
    if (is_none(leaf) || bl_failed(leaf))
        return leaf;
    if (!is_tensor(leaf) || !meta_of(leaf).dense)
        return fail("%s takes dense tensors, not %s", r->name, describe(leaf));
    bl_scope scope = bl_enter();
    return bl_leave(scope, r->run(r, leaf));
}

static bl_value run_on_tree(request r, bl_value tree, const char *axis) {
    TRY(tree);
    TRY(find_axis(&r, axis));
    return tree_map(tree, run_on_leaf, &r);
}

bl_value bl_axis_size(const char *axis) {
    request r = {.name = "axis_size"};
    TRY(find_axis(&r, axis));
    return bl_int(r.c.size);
}

bl_value bl_axis_index(const char *axis) {
    request r = {.name = "axis_index"};
    TRY(find_axis(&r, axis));
    return index_along(&r);
}

bl_value bl_axis_sum(bl_value tree, const char *axis) {
    return run_on_tree((request){"axis_sum", {SUM}, .run = plainly}, tree, axis);
}

bl_value bl_axis_mean(bl_value tree, const char *axis) {
    return run_on_tree((request){"axis_mean", {SUM}, .run = mean_of}, tree, axis);
}

bl_value bl_axis_max(bl_value tree, const char *axis) {
    return run_on_tree((request){"axis_max", {SUM}, .run = max_of}, tree, axis);
}

bl_value bl_all_gather(bl_value tree, const char *axis) {
    return run_on_tree((request){"all_gather", {GATHER}, .run = plainly}, tree, axis);
}

bl_value bl_all_to_all(bl_value tree, const char *axis) {
    return run_on_tree((request){"all_to_all", {ALL_TO_ALL}, .run = by_rows}, tree, axis);
}

bl_value bl_reduce_scatter(bl_value tree, const char *axis) {
    return run_on_tree((request){"reduce_scatter", {REDUCE_SCATTER}, .run = by_rows}, tree, axis);
}

static bool is_position(bl_value value, int64_t size) {
    return bl_kind_of(value) == BL_KIND_INT && bl_as_int(value) >= 0 && bl_as_int(value) < size;
}

static bl_value read_routes(bl_value pairs, int64_t size) {
    if (!is_tuple(pairs))
        return fail_kind(pairs, "axis_permute: pairs", "a tuple of (source, target)");
    int64_t *sources = scratch(2 * (size_t)size, sizeof *sources);
    if (!sources)
        return OUT_OF_MEMORY;
    int64_t *targets = sources + size;
    for (int64_t i = 0; i < size; i++)
        sources[i] = targets[i] = size;
    for (size_t i = 0; i < item_count(pairs); i++) {
        bl_value pair = items_of(pairs)[i];
        if (!is_tuple(pair) || item_count(pair) != 2 || !is_position(items_of(pair)[0], size) ||
            !is_position(items_of(pair)[1], size))
            return fail("axis_permute: %s is not a (source, target) among %" PRId64 " examples",
                        describe(pair), size);
        int64_t source = bl_as_int(items_of(pair)[0]), target = bl_as_int(items_of(pair)[1]);
        if (sources[target] != size || targets[source] != size)
            return fail("axis_permute: %s repeats a source or a target", describe(pair));
        sources[target] = source;
        targets[source] = target;
    }
    /* Made at no level, since every level that the collective passes may use them. */
    level *previous = level_switch(NULL);
    bl_value routes = BL_TUPLE(bl_tensor(BL_INT64, BL_TUPLE(size), sources),
                               bl_tensor(BL_INT64, BL_TUPLE(size), targets));
    level_switch(previous);
    return routes;
}

bl_value bl_axis_permute(bl_value tree, const char *axis, bl_value pairs) {
    request r = {"axis_permute", {PERMUTE}, .run = plainly};
    TRY(tree);
    TRY(find_axis(&r, axis));
    TRY(r.c.routes = read_routes(pairs, r.c.size));
    return tree_map(tree, run_on_leaf, &r);
}

bl_value bl_axis_broadcast(bl_value tree, const char *axis, int64_t source) {
    request r = {"axis_broadcast", {SUM}, .source = source, .run = broadcast_of};
    TRY(tree);
    TRY(find_axis(&r, axis));
    if (r.c.size > 0 && !is_position(bl_int(source), r.c.size))
        return fail("axis_broadcast: there is no example %" PRId64 " among %" PRId64, source,
                    r.c.size);
    return tree_map(tree, run_on_leaf, &r);
}
