/* The report of how a call's vmaps ran their ops. */
#include "vmap/batch_level.h"

#include <batchlift/diagnose.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct tally {
    char name[128];
    const char *way;
    int64_t calls, groups;
    double seconds;
} tally;

typedef struct reporter {
    batch_observer base;
    tally *rows;
    size_t count;
    double nested_seconds; /* of the ops inside the one that is running */
} reporter;

static tally *row_for(reporter *self, const char *name, const char *way) {
    for (size_t i = 0; i < self->count; i++)
        if (self->rows[i].way == way && strcmp(self->rows[i].name, name) == 0)
            return &self->rows[i];
    if (!grow_array(&self->rows, self->count, sizeof *self->rows))
        return NULL;
    tally *row = &self->rows[self->count++];
    *row = (tally){.way = way};
    snprintf(row->name, sizeof row->name, "%s", name);
    return row;
}

static void count_split(batch_observer *base, const char *read, size_t group_count,
                        double seconds) {
    tally *row = row_for((reporter *)base, read, "split");
    if (!row) {
        note_failure(OUT_OF_MEMORY);
        return;
    }
    row->calls++;
    row->groups += (int64_t)group_count - (row->groups > 0);
    row->seconds += seconds;
}

static bl_value time_op(batch_observer *base, batch_call *c,
                        bl_value (*proceed)(batch_call *c, batch_way *way)) {
    static const char *const ways[] = {"rule", "derived", "composite", "loop", "refused"};
    reporter *self = (reporter *)base;
    double siblings = self->nested_seconds, start = batch_report_time();
    self->nested_seconds = 0;
    batch_way way;
    bl_value result = proceed(c, &way);
    double seconds = batch_report_time() - start, own = seconds - self->nested_seconds;
    self->nested_seconds = siblings + seconds;
    tally *row = row_for(self, c->op->name, ways[way]);
    if (!row)
        return OUT_OF_MEMORY;
    row->calls++;
    row->seconds += own;
    return result;
}

static int slowest_first(const void *a, const void *b) {
    double left = ((const tally *)a)->seconds, right = ((const tally *)b)->seconds;
    return (left < right) - (left > right);
}

static bl_value rows_as_value(reporter *self) {
    bl_value *rows = scratch(self->count, sizeof *rows);
    if (!rows)
        return OUT_OF_MEMORY;
    if (self->count > 0)
        qsort(self->rows, self->count, sizeof *self->rows, slowest_first);
    for (size_t i = 0; i < self->count; i++) {
        const tally *row = &self->rows[i];
        rows[i] = row->groups ? BL_DICT("op", (const char *)row->name, "way", row->way, "calls",
                                        row->calls, "seconds", row->seconds, "groups", row->groups)
                              : BL_DICT("op", (const char *)row->name, "way", row->way, "calls",
                                        row->calls, "seconds", row->seconds);
    }
    return bl_tuple(self->count, rows);
}

static bl_value run_report(bl_value f, bl_value args) {
    reporter self = {{time_op, count_split}};
    batch_observer *previous = batch_observe(&self.base);
    bl_value result = bl_apply(f, args);
    batch_observe(previous);
    result = BL_TUPLE(result, rows_as_value(&self));
    memory_free(self.rows);
    return result;
}

bl_value bl_report(bl_value f) {
    if (bl_kind_of(f) != BL_KIND_FUNCTION)
        return fail_kind(f, "the argument of bl_report", "a function");
    return function_with_state(run_report, f);
}
