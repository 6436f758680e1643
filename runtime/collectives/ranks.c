#include "collectives/ranks.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <stdio.h>
#include <string.h>

enum { MOST_RANKS = 1 << 20, TEXT_SIZE = 496 };

typedef struct announcement {
    int64_t failed, count;
    char text[TEXT_SIZE]; /* the error, or else what the rank does next, which all must agree on */
} announcement;

static _Thread_local rank_group *current;

rank_group *ranks_current(void) {
    return current;
}

rank_group *ranks_switch(rank_group *group) {
    rank_group *previous = current;
    current = group;
    set_spanning_axis(group ? group->axis : NULL);
    return previous;
}

static bl_value give_up(rank_group *self, bl_value error) {
    self->failure = value_retain(error);
    return error;
}

static bl_value transport_outcome(rank_group *self, const char *message) {
    return message ? give_up(self, fail("the transport failed: %s", message)) : BL_NONE;
}

/* `next` is a string, or this rank's error. Gives none if all ranks said the same string. */
static bl_value announce(rank_group *self, bl_value next, int64_t count) {
    TRY(value_hold(self->failure));
    const bl_transport *link = &self->transport;
    announcement own = {bl_failed(next), count};
    snprintf(own.text, sizeof own.text, "%s", own.failed ? bl_message(next) : bl_as_string(next));
    for (int rank = 0; rank < link->rank_count; rank++)
        self->sizes[rank] = sizeof own;
    TRY(transport_outcome(self, link->gather(link->context, &own, self->heard, self->sizes)));
    if (own.failed)
        return give_up(self, next);
    for (int rank = 0; rank < link->rank_count; rank++)
        if (self->heard[rank].failed)
            return give_up(self,
                           fail("rank %d failed: %.*s", rank, TEXT_SIZE, self->heard[rank].text));
    for (int rank = 1; rank < link->rank_count; rank++)
        if (strncmp(self->heard[rank].text, self->heard[0].text, TEXT_SIZE) != 0)
            return give_up(self, fail("the ranks are out of step: rank 0 %.*s, but rank %d %.*s",
                                      TEXT_SIZE, self->heard[0].text, rank, TEXT_SIZE,
                                      self->heard[rank].text));
    return BL_NONE;
}

bl_value ranks_counts(int64_t count) {
    /* A read on the host keeps compile from replaying a function without its exchanges. */
    bl_data_ptr(bl_zeros(1, BL_UINT8, BL_NONE, "cpu"));
    size_t ranks = (size_t)current->transport.rank_count;
    bl_value *counts = scratch(ranks, sizeof *counts);
    TRY(announce(current, counts ? bl_string("starts a collective") : OUT_OF_MEMORY, count));
    for (size_t rank = 0; counts && rank < ranks; rank++)
        counts[rank] = bl_int(current->heard[rank].count);
    return bl_tuple(ranks, counts);
}

static bl_value in_host_memory(bl_value tensor) {
    bl_value copy = bl_empty(bl_shape(tensor), bl_dtype_of(tensor), BL_NONE, "cpu");
    return bl_failed(copy) ? copy : bl_copy_(copy, tensor);
}

static bl_value ended(void) {
    return fail("a collective across ranks is differentiated after its bl_apply_across has ended");
}

bl_value ranks_join(bl_value tensor, bl_value counts) {
    rank_group *self = current;
    if (!self)
        return ended();
    const bl_transport *link = &self->transport;
    dims sizes = sizes_of(tensor);
    size_t row_bytes = (size_t)dims_product(&sizes, 1, sizes.count) * dtype_size(tensor);
    sizes.at[0] = 0;
    for (size_t rank = 0; rank < item_count(counts); rank++)
        sizes.at[0] += bl_as_int(items_of(counts)[rank]);
    /* All that can fail comes before the announcement. */
    bl_value own = in_host_memory(tensor);
    bl_value all = bl_failed(own) ? own : bl_new_empty(own, dims_value(&sizes));
    TRY(announce(self, bl_failed(all) ? all : format_string("gathers %s", describe(all)), 0));
    for (size_t rank = 0; rank < item_count(counts); rank++)
        self->sizes[rank] = (size_t)bl_as_int(items_of(counts)[rank]) * row_bytes;
    if (bl_numel(all) > 0)
        TRY(transport_outcome(
            self, link->gather(link->context, bl_data_ptr(own), bl_data_ptr(all), self->sizes)));
    return bl_to(all, bl_device_of(tensor), bl_dtype_of(tensor));
}

bl_value ranks_add(bl_value tensor) {
    rank_group *self = current;
    if (!self)
        return ended();
    const bl_transport *link = &self->transport;
    if (!link->add || !is_floating(tensor) || dtype_size(tensor) < sizeof(float)) {
        bl_value *ones = scratch((size_t)link->rank_count, sizeof *ones);
        for (int rank = 0; ones && rank < link->rank_count; rank++)
            ones[rank] = bl_int(1);
        bl_value counts = ones ? bl_tuple((size_t)link->rank_count, ones) : OUT_OF_MEMORY;
        TRY(counts);
        return bl_sum(ranks_join(bl_unsqueeze(tensor, 0), counts), 0);
    }
    bl_value sum = in_host_memory(tensor);
    TRY(announce(self, bl_failed(sum) ? sum : format_string("adds %s", describe(sum)), 0));
    if (bl_numel(sum) > 0)
        TRY(transport_outcome(self, link->add(link->context, bl_data_ptr(sum),
                                              (size_t)bl_numel(sum), dtype_size(sum))));
    return bl_to(sum, bl_device_of(tensor), bl_dtype_of(tensor));
}

static bl_value run_rank(rank_group *group, bl_value f, bl_value args) {
    if (!group->axis)
        return fail("apply_across: the axis name is NULL");
    if (level_current())
        return fail("apply_across cannot run inside %s; put the transform in the function instead",
                    level_current()->type->name);
    /* The group belongs to this thread, so the host's backward passes must stay on it. */
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.device_threads = false;
    shim_set_modes(&modes);
    ranks_switch(group);
    bl_value result = bl_apply(f, args);
    shim_set_modes(&saved);
    ranks_switch(NULL);
    return result;
}

static bl_value apply_across(const bl_transport *given, const char *axis, bl_value f,
                             bl_value args) {
    if (!given || given->size < sizeof *given || !given->gather)
        return fail("apply_across: the transport needs its `size` and a `gather`");
    if (given->rank < 0 || given->rank >= given->rank_count || given->rank_count > MOST_RANKS)
        return fail("apply_across: there is no rank %d among %d, or there are more than %d",
                    given->rank, given->rank_count, MOST_RANKS);
    if (current)
        return fail("apply_across cannot run inside another");
    rank_group group = {*given, axis, BL_NONE,
                        scratch((size_t)given->rank_count, sizeof(announcement)),
                        scratch((size_t)given->rank_count, sizeof(size_t))};
    if (!group.heard || !group.sizes)
        return OUT_OF_MEMORY;
    bl_value result = run_rank(&group, f, args);
    bl_value outcome = announce(&group, bl_failed(result) ? result : bl_string("has finished"), 0);
    value_release(group.failure);
    return bl_failed(outcome) && !bl_failed(result) ? outcome : result;
}

bl_value bl_apply_across(const bl_transport *transport, const char *axis, bl_value f,
                         bl_value args) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, apply_across(transport, axis, f, args));
}
