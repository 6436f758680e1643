/* The report of how a call's vmaps ran their ops. */
#include "vmap/batching.h"

#include <batchlift/diagnose.h>
#include <stdlib.h>
#include <time.h>

typedef struct tally {
    const op_record *op;
    batch_way way;
    int64_t calls;
    double seconds;
} tally;

typedef struct reporter {
    batch_observer base;
    tally *rows;
    size_t count;
    double nested_seconds; /* of the ops inside the one that is running */
} reporter;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static tally *row_for(reporter *self, const op_record *op, batch_way way) {
    for (size_t i = 0; i < self->count; i++)
        if (self->rows[i].op == op && self->rows[i].way == way)
            return &self->rows[i];
    tally *rows = memory_resize(self->rows, self->count + 1, sizeof *rows);
    if (!rows)
        return NULL;
    self->rows = rows;
    rows[self->count] = (tally){op, way};
    return &rows[self->count++];
}

static bl_value time_op(batch_observer *base, batch_call *c,
                        bl_value (*proceed)(batch_call *c, batch_way *way)) {
    reporter *self = (reporter *)base;
    double siblings = self->nested_seconds, start = now();
    self->nested_seconds = 0;
    batch_way way;
    bl_value result = proceed(c, &way);
    double seconds = now() - start, own = seconds - self->nested_seconds;
    self->nested_seconds = siblings + seconds;
    tally *row = row_for(self, c->op, way);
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
    static const char *const ways[] = {"rule", "derived", "composite", "loop", "refused"};
    bl_value *rows = scratch(self->count, sizeof *rows);
    if (!rows)
        return OUT_OF_MEMORY;
    if (self->count > 0)
        qsort(self->rows, self->count, sizeof *self->rows, slowest_first);
    for (size_t i = 0; i < self->count; i++) {
        const tally *row = &self->rows[i];
        rows[i] = BL_DICT("op", row->op->name, "way", ways[row->way], "calls", row->calls,
                          "seconds", row->seconds);
    }
    return bl_tuple(self->count, rows);
}

static bl_value run_report(bl_value f, bl_value args) {
    reporter self = {{time_op}};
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
