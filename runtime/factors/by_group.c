/* Takes the examples that share an id as one: an example whose loss is the sum of theirs.
 *
 * A group's members that agree in shape are a *run*, and are stacked. Groups whose runs agree in
 * shape and length are then a batch like any other.
 */
#include "factors/statistic.h"

#include "autodiff/arguments.h"
#include "value/op_id.h"
#include "value/tree.h"
#include "vmap/ragged.h"

#include <batchlift/ops.h>
#include <stdlib.h>

/* The loss of a group -------------------------------------------------------------------------- */

typedef struct member_loss {
    bl_value loss, randomness, has_aux;
} member_loss;

static bl_value sum_of_members(bl_value leaf, void *unused) {
    (void)unused;
    return bl_sum(leaf, 0);
}

/* Of (params, in_dims, each run's arguments as a tuple...). Its aux has an item for each run. */
static bl_value run_group(bl_value state, bl_value args) {
    member_loss self = UNPACK(member_loss, state);
    bl_value mapped = bl_vmap(self.loss, .in_dims = items_of(args)[1],
                              .randomness = (bl_randomness)bl_as_int(self.randomness));
    bl_value total = BL_NONE, aux = BL_EMPTY;
    for (size_t i = 2; i < item_count(args); i++) {
        bl_value losses = bl_apply(mapped, tuple_prepend(items_of(args)[0], items_of(args)[i]));
        TRY(losses);
        if (bl_as_int(self.has_aux)) {
            TRY(check_pair_with_aux("by_group", losses));
            aux = tuple_append(aux, items_of(losses)[1]);
            losses = items_of(losses)[0];
        }
        bl_value sum = tree_map(losses, sum_of_members, NULL);
        total = is_none(total) ? sum : bl_tree_map(bl_op("add.Tensor"), BL_TUPLE(total, sum));
    }
    return bl_as_int(self.has_aux) ? BL_TUPLE(total, aux) : total;
}

bl_value group_loss_of(bl_value loss, const bl_clip_options *options) {
    return function_with_state(
        run_group, PACK(member_loss, loss, bl_int(options->randomness), bl_bool(options->has_aux)));
}

/* Finding the groups --------------------------------------------------------------------------- */

typedef struct member {
    int64_t id, shape, position;
} member;

typedef struct group {
    uint64_t shapes; /* a hash of its members' */
    int64_t number, size;
    const member *members;
} group;

static int compare(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int compare_members(const void *first, const void *second) {
    const member *a = first, *b = second;
    return a->id != b->id         ? compare(a->id, b->id)
           : a->shape != b->shape ? compare(a->shape, b->shape)
                                  : compare(a->position, b->position);
}

static int compare_groups(const void *first, const void *second) {
    const group *a = first, *b = second;
    return a->shapes != b->shapes ? compare((int64_t)a->shapes, (int64_t)b->shapes)
                                  : compare(a->number, b->number);
}

typedef struct grouping {
    const batch *whole;
    group *next, *end; /* those that are alike are neighbours */
    int64_t *numbers;  /* room for a number for each example */
    bool is_over;
} grouping;

static bl_value find_groups(grouping *job) {
    const batch *b = job->whole;
    size_t size = (size_t)b->size;
    const int64_t *shapes = keys_by_shape(b->args, b->in_dims, b->size);
    member *members = scratch(size, sizeof *members);
    job->next = job->end = scratch(size, sizeof *job->next);
    job->numbers = scratch(size, sizeof *job->numbers);
    if (!shapes || !members || !job->next || !job->numbers)
        return OUT_OF_MEMORY;
    TRY(bl_read(b->group_ids, BL_INT64, job->numbers, size));
    for (int64_t i = 0; i < b->size; i++)
        members[i] = (member){job->numbers[i], shapes[i], i};
    qsort(members, size, sizeof *members, compare_members);
    for (const member *m = members; m < members + size; m++) {
        if (m == members || m->id != m[-1].id) {
            *job->end = (group){.number = job->end - job->next, .members = m};
            job->end++;
        }
        job->end[-1].shapes = hash_word(job->end[-1].shapes, (uint64_t)m->shape);
        job->end[-1].size++;
    }
    qsort(job->next, (size_t)(job->end - job->next), sizeof *job->next, compare_groups);
    return BL_NONE;
}

/* Running them --------------------------------------------------------------------------------- */

static bl_value split_by_group(bl_value leaf, bl_value in_dim, const tree_path *path, void *sizes) {
    (void)path;
    return is_none(in_dim) || is_none(leaf) ? leaf : bl_unflatten(leaf, 0, *(bl_value *)sizes);
}

/* Adds a run of each of the groups to their arguments, and gives its members' positions. */
static bl_value add_run(const grouping *job, batch *groups, int64_t start, int64_t length) {
    for (int64_t i = 0; i < groups->size * length; i++)
        job->numbers[i] = job->next[i / length].members[start + i % length].position;
    bl_value sizes = BL_TUPLE(groups->size, length), in_dims = job->whole->in_dims;
    bl_value args = tree_map_prefix(take_examples(job->whole, job->numbers, groups->size * length),
                                    in_dims, "in_dims", split_by_group, &sizes);
    TRY(groups->args = tuple_append(groups->args, tuple_without(args, 0)));
    TRY(groups->in_dims = tuple_append(groups->in_dims, tuple_without(in_dims, 0)));
    return bl_tensor(BL_INT64, sizes, job->numbers);
}

/* Appends portions of the groups' aux as portions of the examples'. */
static bl_value with_members_aux(bl_value all, bl_value portions, bl_value positions_of_runs) {
    for (size_t i = 0; i < item_count(portions); i++) {
        portion p = UNPACK(portion, items_of(portions)[i]);
        if (has_ragged(p.rows))
            return fail("with by_group, the shapes in aux may not depend on an example's values");
        for (size_t run = 0; run < item_count(p.rows); run++) {
            bl_value positions = items_of(positions_of_runs)[run];
            positions =
                is_none(p.positions) ? positions : bl_index_select(positions, 0, p.positions);
            all = tuple_append(
                all, PACK(portion, as_one_batch(items_of(p.rows)[run]), bl_flatten(positions)));
        }
    }
    return all;
}

static bl_value add_alike_groups(void *context, bl_value so_far) {
    grouping *job = context;
    const group *first = job->next;
    batch groups = *job->whole;
    for (groups.size = 1; first + groups.size < job->end; groups.size++)
        if (first[groups.size].shapes != first->shapes)
            break;
    groups.args = BL_TUPLE(items_of(groups.args)[0], groups.in_dims);
    groups.in_dims = BL_TUPLE(BL_NONE, BL_NONE);
    bl_value positions_of_runs = BL_EMPTY;
    for (int64_t start = 0, end = 1; end <= first->size; end++) {
        if (end < first->size && first->members[end].shape == first->members[start].shape)
            continue;
        TRY(positions_of_runs =
                tuple_append(positions_of_runs, add_run(job, &groups, start, end - start)));
        start = end;
    }
    for (int64_t i = 0; i < groups.size; i++)
        job->numbers[i] = first[i].number;
    job->next += groups.size;
    job->is_over = job->next == job->end;
    bl_value found = tally_examples(&groups);
    tally all =
        UNPACK(tally, tally_joined(so_far, found,
                                   bl_tensor(BL_INT64, BL_TUPLE(groups.size), job->numbers)));
    if (!request_of(groups.request)->options.has_aux || groups.is_deferred)
        return PACK(tally, all.sums, all.each, all.aux);
    bl_value aux = is_none(so_far) ? BL_EMPTY : UNPACK(tally, so_far).aux;
    return PACK(tally, all.sums, all.each,
                with_members_aux(aux, UNPACK(tally, found).aux, positions_of_runs));
}

bl_value tally_groups(const batch *b) {
    grouping job = {b};
    TRY(find_groups(&job));
    return iterate(add_alike_groups, &job, &job.is_over, BL_NONE);
}
