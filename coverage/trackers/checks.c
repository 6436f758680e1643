#include "coverage/trackers/checks.h"

#include <stdio.h>
#include <string.h>

/* The first line, without the arguments of a call if they would crowd out what went wrong. */
static const char *abridged(const char *cause) {
    const char *line = bl_as_string(format_string("%.*s", (int)strcspn(cause, "\n"), cause));
    const char *start = strchr(line, '('), *end = start ? strstr(start, "): ") : NULL;
    if (!end || strlen(line) < CAUSE_SIZE / 2)
        return line;
    return bl_as_string(format_string("%.*s%s", (int)(start - line), line, end + 1));
}

void verdict_add(verdict *v, outcome found, const char *where, const char *cause) {
    if (found < v->outcome || (found == v->outcome && v->cause[0]))
        return;
    v->outcome = found;
    const char *separator = *where ? ": " : "";
    if (snprintf(v->cause, CAUSE_SIZE, "%s%s%s", where, separator, abridged(cause)) >= CAUSE_SIZE)
        memcpy(v->cause + CAUSE_SIZE - sizeof "...", "...", sizeof "...");
}

void verdict_add_pass(verdict *v, const char *where, const op_record *looped) {
    if (looped)
        verdict_add(v, OUTCOME_LOOPED, where,
                    bl_as_string(format_string("%s runs in the loop", looped->name)));
    else
        verdict_add(v, OUTCOME_PASSED, "", "");
}

typedef struct watcher {
    batch_observer base;
    const op_record *looped;
} watcher;

static bl_value watch(batch_observer *self, batch_call *c,
                      bl_value (*proceed)(batch_call *c, batch_way *way)) {
    const op_record *op = c->op;
    batch_way way = WAY_RULE;
    bl_value result = proceed(c, &way);
    watcher *w = (watcher *)self;
    if (way == WAY_LOOP && !w->looped)
        w->looped = op;
    return result;
}

/* Groups of examples can be as small as one, so an op that makes them counts as a loop. */
static void note_split(batch_observer *self, const char *read, size_t group_count, double seconds) {
    (void)group_count, (void)seconds;
    watcher *w = (watcher *)self;
    if (!w->looped)
        w->looped = op_overloads(read) ? op_overloads(read) : op_named("item");
}

bl_value vmap_watched(bl_value f, bl_value in_dims, bl_randomness randomness, bl_value args,
                      const op_record **looped) {
    watcher w = {{watch, note_split, .tests_rules = true}, *looped};
    batch_observer *previous = batch_observe(&w.base);
    bl_value result = bl_apply(
        bl_vmap(f, .in_dims = in_dims, .randomness = randomness, .fallback = BL_FALLBACK_ALLOW),
        args);
    batch_observe(previous);
    *looped = w.looped;
    return result;
}
