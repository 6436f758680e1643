/* Splits a batch into groups, and those again, until each has run to its end.
 *
 * The group with the earliest example always runs next, so that an exception is the loop's first.
 */
#include "vmap/groups.h"

#include "dispatch/host.h"
#include "dispatch/random.h"
#include "dispatch/reading.h"
#include "dispatch/restart.h"
#include "value/tree.h"
#include "vmap/axis.h"
#include "vmap/ragged.h"

#include <batchlift/ops.h>
#include <stdlib.h>

/* A recording serves at most this many groups, each padded to a multiple of this part of the batch.
 */
enum { MOST_RECORDED_GROUPS = 8, PADDING_STEPS = 8 };

/* Under wrappers an op costs about as much as it does on this many single examples, so a smaller
 * group gains nothing. Leaving a run costs as much as a few ops. */
enum { OP_COST = 4, EXAMPLES_PER_OP_COST = 64, OPS_PER_RUN = 5 };

typedef struct grouping {
    batch_job job;
    int64_t *order; /* the groups' members, one group after another */
    group *groups;  /* each at the position of its first member */
    size_t group_count, small_count, split_count;
    double wasted;      /* on runs that were given up, in ops on one example */
    size_t longest;     /* the most ops that a run has had */
    bl_value read;      /* retained: what made the first split */
    bl_value end_marks; /* retained: the generators after the run that drew most */
    size_t most_draws;
    shared_writes writes;
} grouping;

/* Splitting ------------------------------------------------------------------------------------ */

typedef struct keyed_member {
    int64_t key, row, member; /* `row` is its place in the group that is split */
} keyed_member;

static int by_key(const void *a, const void *b) {
    const keyed_member *left = a, *right = b;
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    return (left->row > right->row) - (left->row < right->row);
}

/* The rows that have `key`, padded with the first of them. The guard is on the padded number. */
static bl_value computed_rows(const grouping *self, bl_value keys, int64_t key) {
    int64_t step = (self->job.size - 1) / PADDING_STEPS + 1;
    current_recording()->has_groups = true;
    bl_value belongs = bl_eq(keys, key);
    bl_value steps = bl_item(bl_floor_divide(bl_add(bl_sum(belongs), step - 1), step));
    TRY(steps);
    bl_value rows =
        bl_slice(bl_argsort_stable(bl_logical_not(belongs), true), 0, 0, bl_as_int(steps) * step);
    return bl_where(bl_index_select(belongs, 0, rows), rows, bl_select_int(rows, 0, 0));
}

static bl_value take_rows(bl_value leaf, void *rows) {
    return is_tensor(leaf) ? bl_index_select(leaf, 0, on_device_of(*(bl_value *)rows, leaf)) : leaf;
}

/* A group that is being split. */
typedef struct parent {
    group whole;
    bl_value keys;  /* none, or the tensor from which a recording computes the new groups */
    bl_value draws; /* none, or what the examples have drawn */
    bl_value covered;
    bool singly;
} parent;

static bl_value add_group(grouping *self, parent *from, const keyed_member *first, int64_t count,
                          int64_t *members) {
    int64_t *own_rows = scratch((size_t)count, sizeof *own_rows);
    if (!own_rows)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < count; i++) {
        members[i] = first[i].member;
        own_rows[i] = first[i].row;
    }
    bl_value rows = BL_NONE, index = BL_NONE;
    if (!is_none(from->keys)) {
        rows = computed_rows(self, from->keys, first->key);
        TRY(index = is_none(from->whole.index) ? rows : take_rows(from->whole.index, &rows));
        bl_value belongs = bl_eq(from->keys, first->key);
        from->covered = is_none(from->covered) ? belongs : bl_logical_or(from->covered, belongs);
    } else if (!is_none(from->draws)) {
        rows = bl_tensor(BL_INT64, BL_TUPLE(count), own_rows);
    }
    bl_value draws = tree_map(from->draws, take_rows, &rows);
    TRY(draws);
    self->groups[members[0]] = (group){members, count, value_retain(index), value_retain(draws),
                                       .is_single = count == 1 && is_none(index)};
    self->group_count++;
    self->small_count += count < OP_COST;
    return BL_NONE;
}

static size_t count_keys(const keyed_member *sorted, int64_t count) {
    size_t distinct = 1;
    for (int64_t i = 1; i < count; i++)
        distinct += sorted[i].key != sorted[i - 1].key;
    return distinct;
}

/* With `keys` NULL, or all equal although the examples are not, each example is a group. */
static bl_value divide(grouping *self, parent *from, const int64_t *keys) {
    int64_t count = from->whole.count, *members = self->order + (from->whole.members - self->order);
    keyed_member *sorted = scratch((size_t)count, sizeof *sorted);
    if (!sorted)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < count; i++)
        sorted[i] = (keyed_member){keys ? keys[i] : 0, i, members[i]};
    qsort(sorted, (size_t)count, sizeof *sorted, by_key);
    size_t distinct = count_keys(sorted, count);
    bool singly = from->singly && distinct == 1;
    if (singly || self->group_count + distinct > MOST_RECORDED_GROUPS)
        from->keys = BL_NONE;
    if (from->singly && is_none(from->keys))
        note_unseen("the examples of a vmap fall into groups that a plan cannot compute");
    for (int64_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && !singly && sorted[end].key == sorted[start].key;)
            end++;
        TRY(add_group(self, from, sorted + start, end - start, members + start));
    }
    return is_none(from->keys) ? BL_NONE : bl_item(bl_all(from->covered));
}

static void group_free(group *g) {
    value_release(g->index);
    value_release(g->draws);
    value_release(g->result);
    *g = (group){0};
}

/* Replaces `g` with the groups that `split` says. */
static bl_value split_group(grouping *self, group *g, const batch_split *split, bl_value draws) {
    TRY(draws);
    parent from = {*g, split->key_tensor, item_count(draws) ? draws : BL_NONE, BL_NONE, true};
    /* Repeats of an example that draw for themselves may part ways. */
    if (is_none(g->index) ? g->count < self->job.size || has_ragged(self->job.args)
                          : !is_none(from.draws))
        from.keys = BL_NONE;
    *g = (group){0};
    self->group_count--;
    bl_value outcome = divide(self, &from, split->keys);
    group_free(&from.whole);
    return outcome;
}

/* Running -------------------------------------------------------------------------------------- */

/* Whether splitting has mostly given tiny groups, and has cost a third of what the loop would. */
static bool splitting_is_futile(const grouping *self) {
    return self->split_count > 1 && self->small_count >= OP_COST &&
           2 * self->small_count >= self->split_count && !current_recording() &&
           3 * self->wasted > (double)self->job.size * (double)(self->longest + OPS_PER_RUN);
}

static bl_value after_split(grouping *self, group *g, const attempt *run, double started) {
    int64_t cost = OP_COST + g->count / EXAMPLES_PER_OP_COST;
    self->wasted += (double)(run->op_count + OPS_PER_RUN) * (double)cost;
    self->split_count++;
    if (is_none(self->read))
        self->read = value_retain(run->split.read);
    size_t before = self->group_count;
    TRY(split_group(self, g, &run->split, bl_tuple(run->draws.count, run->draws.kept)));
    batch_report_split(run->split.read, self->group_count + 1 - before, started);
    return BL_NONE;
}

/* Each group gets the draws that one example would, and the call ends where the longest did. */
static bl_value rewind_same_draws(grouping *self, const attempt *run) {
    if (self->job.randomness != BL_RANDOMNESS_SAME || run->record.draw_count == 0)
        return BL_NONE;
    if (run->record.draw_count > self->most_draws) {
        bl_value marks = random_marks_now(run->record.marks);
        TRY(marks);
        value_release(self->end_marks);
        self->end_marks = value_retain(marks);
        self->most_draws = run->record.draw_count;
    }
    return journal_undo_draws(&run->record);
}

static bl_value run_group(grouping *self, group *g, attempt *run) {
    TRY(check_interrupt());
    if (!g->is_single && splitting_is_futile(self))
        return split_group(self, g, &(batch_split){0}, g->draws);
    double started = batch_report_time();
    bl_value result = attempt_run(&self->job, g, run);
    self->longest = run->op_count > self->longest ? run->op_count : self->longest;
    TRY(result);
    if (!is_none(run->split.read))
        return after_split(self, g, run, started);
    if (!g->is_single && wrote_to_alias(&self->job, run)) {
        TRY(journal_undo_writes(&run->record));
        TRY(journal_undo_draws(&run->record));
        return split_group(self, g, &(batch_split){0}, g->draws);
    }
    TRY(settle_writes(&self->job, g, run, &self->writes));
    g->result = value_retain(is_none(result) ? BL_NONE : result);
    return rewind_same_draws(self, run);
}

static void warn_of_loop(const grouping *self) {
    if (self->job.fallback != BL_FALLBACK_WARN || self->group_count < 3 ||
        2 * self->group_count <= (size_t)self->job.size ||
        atomic_exchange(self->job.has_warned, true))
        return;
    give_warning(bl_as_string(
        format_string("vmap: most examples differ in %s, so they run one by one, which is slow",
                      bl_as_string(self->read))));
}

static bl_value run_groups(grouping *self) {
    for (int64_t i = 0; i < self->job.size; i++) {
        while (self->groups[i].count > 0 && is_default(self->groups[i].result)) {
            attempt run = {0};
            bl_scope scope = bl_enter();
            bl_value outcome = run_group(self, &self->groups[i], &run);
            attempt_free(&run);
            TRY(bl_leave(scope, bl_failed(outcome) ? outcome : BL_NONE));
        }
    }
    TRY(commit_writes(&self->writes));
    TRY(random_rewind_all(self->end_marks));
    warn_of_loop(self);
    return merge_results(&self->job, self->groups);
}

static bl_value divide_by_shape(grouping *self, group whole) {
    const int64_t *keys = keys_by_shape(self->job.args, self->job.in_dims, whole.count);
    TRY(self->read = value_retain(bl_string("their shapes")));
    TRY(keys ? divide(self, &(parent){whole, BL_NONE, BL_NONE, BL_NONE}, keys) : OUT_OF_MEMORY);
    batch_report_split(bl_string("ragged"), self->group_count, batch_report_time());
    return BL_NONE;
}

/* The batch -------------------------------------------------------------------------------------
 */

static bl_value divided_axis(bl_value axis) {
    static const char refusal[] = "is split into groups of examples that agree, which cannot see "
                                  "one another. Use cond or where in place of the host's branch";
    if (is_none(axis))
        return axis;
    named_axis whole = UNPACK(named_axis, axis);
    return PACK(named_axis, whole.name, bl_string(refusal), whole.device);
}

/* `first` is the run on the whole batch that was given up, or NULL for ragged arguments. */
static bl_value split_and_run(grouping *self, attempt *first, double started) {
    int64_t size = self->job.size;
    TRY(self->job.axis = divided_axis(self->job.axis));
    if (!self->order || !self->groups)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < size; i++)
        self->order[i] = i;
    group whole = {self->order, size};
    if (!first) {
        TRY(divide_by_shape(self, whole));
        return run_groups(self);
    }
    self->group_count = 1;
    self->longest = first->op_count;
    TRY(after_split(self, &whole, first, started));
    attempt_free(first);
    return run_groups(self);
}

static bl_value run_divided(const batch_job *job, attempt *first, double started) {
    size_t size = (size_t)job->size;
    grouping self = {*job, scratch(size, sizeof *self.order), scratch(size, sizeof *self.groups)};
    deferred_products products = {0};
    self.job.products = deferred_begin(&products) ? &products : NULL;
    bl_value result = split_and_run(&self, first, started), settled = deferred_end(&products);
    result = bl_failed(settled) ? settled : result;
    for (size_t i = 0; self.groups && i < size; i++)
        group_free(&self.groups[i]);
    shared_writes_free(&self.writes);
    value_release(self.read);
    value_release(self.end_marks);
    return result;
}

static bl_value run_whole(const batch_job *job) {
    if (maps_ragged(job->args, job->in_dims))
        return run_divided(job, NULL, 0);
    attempt run = {0};
    double started = batch_report_time();
    bl_value result = attempt_run(job, NULL, &run);
    if (!bl_failed(result) && !is_none(run.split.read))
        result = job->size ? run_divided(job, &run, started)
                           : fail("vmap: the function reads %s, but the batch is empty",
                                  bl_as_string(run.split.read));
    attempt_free(&run);
    return result;
}

bl_value run_in_groups(const batch_job *job) {
    uint64_t granted = restart_save();
    bl_value result = run_whole(job);
    restart_restore(granted);
    return result;
}
