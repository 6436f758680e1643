#include "dispatch/restart.h"

#include "dispatch/dispatch.h"

/* A bit for each depth, not counting the levels that were added by request. */
static _Thread_local uint64_t requested, granted;
static bl_value (*runner)(bl_value f, bl_value args);

static uint64_t bit_of(const level *at) {
    int depth = 0;
    for (; at; at = at->parent)
        depth += !at->type->serves_host;
    return (uint64_t)1 << depth;
}

static bool can_restart(const level *at) {
    for (; at; at = at->parent)
        if (at->journal || at->type->records)
            return true;
    return false;
}

bl_value restart_request(void) {
    const level *current = level_current();
    if (!runner || !can_restart(current) || granted & bit_of(current))
        return BL_NONE;
    requested |= bit_of(current);
    return fail("%s runs the function again, with autograd on", current->type->name);
}

bool restart_is_due(void) {
    bool due = requested != 0;
    granted |= requested;
    requested = 0;
    return due;
}

uint64_t restart_save(void) {
    return granted;
}

void restart_restore(uint64_t saved) {
    granted = saved;
}

bl_value run_restarting(bl_value (*run)(void *context, journal *record), void *context,
                        bl_value args) {
    if (can_restart(level_current()))
        return run(context, NULL);
    uint64_t saved = granted;
    bl_value result;
    for (bool again = true; again;) {
        journal record = {args};
        bl_scope scope = bl_enter();
        result = bl_leave(scope, run(context, &record));
        again = restart_is_due();
        if (again && !bl_failed(result = journal_undo_writes(&record)))
            result = journal_undo_draws(&record);
        again &= !bl_failed(result);
        journal_free(&record);
    }
    granted = saved;
    return result;
}

bl_value run_users_function(bl_value f, bl_value args) {
    const level *current = level_current();
    if (granted && current && !current->type->serves_host && granted & bit_of(current))
        return runner(f, args);
    bl_value result = function_run(f, args);
    /* libtorch refuses a backward pass from a result without a graph before any hook can see it. */
    for (const level *at = current; at && bl_failed(result); at = at->parent)
        if (at->asked_to_track)
            restart_request();
    return result;
}

void restart_set_runner(bl_value (*with_autograd)(bl_value f, bl_value args)) {
    runner = with_autograd;
}
