/* compile: finds the plan for a call's arguments, or makes one, or runs the function itself. */
#include "aten/direct.h"
#include "compile/cache.h"
#include "compile/plan.h"
#include "dispatch/dispatch.h"
#include "dispatch/options.h"

#include <batchlift/compile.h>
#include <inttypes.h>

/* A function whose guards keep failing on one kind of arguments runs eagerly on them for good.
 * A miss costs about as much as MISS_COST replays save. */
enum { DEFAULT_CACHE_SIZE = 256, LARGEST_CACHE_SIZE = 65536, MISS_COST = 4, PATIENCE = 16 };

/* The function's state. */
typedef struct compiler {
    bl_value eager, cache;
} compiler;

/* What the cache has for a signature. An argument that is a function is not held, since it may hold
 * this cache; its handle, which is in the signature, never comes to mean another value. */
typedef struct entry {
    bl_value plan;     /* or a string that says why the function runs eagerly */
    bl_value captures; /* a tuple */
    bool uses_offsets, writes;
    uint64_t surroundings; /* see surroundings_of */
    atomic_int penalty;    /* each miss adds MISS_COST, and each call takes one off */
} entry;

static void free_entry(void *payload) {
    entry *self = payload;
    value_release(self->plan);
    value_release(self->captures);
    memory_free(self);
}

static entry *entry_of(bl_value object) {
    return object_payload(object, free_entry);
}

static bool is_eager(const entry *known) {
    return bl_kind_of(known->plan) == BL_KIND_STRING;
}

static void add_call(signature *key, bl_value args) {
    shim_modes modes = shim_get_modes();
    key->is_special = !shim_thread_is_ordinary();
    signature_add_word(key, (uint64_t)shim_default_dtype() << 2 | (uint64_t)modes.grad << 1 |
                                modes.inference);
    if (spanning_axis())
        signature_add_text(key, spanning_axis());
    signature_add_word(key, (uint64_t)shim_thread_count());
    signature_add_tree(key, args, WITH_LAYOUT);
}

/* A hash of what else a plan took for granted: how its captures lie in memory, and, if it matters,
 * where all its tensors start and which of them share memory. */
static uint64_t surroundings_of(const entry *known, const signature *key) {
    const bl_value *captures = items_of(known->captures);
    size_t captured = item_count(known->captures), count = captured + key->leaf_count;
    signature sum = {0};
    signature_add_tree(&sum, known->captures, WITH_LAYOUT);
    for (size_t i = 0; (known->uses_offsets || known->writes) && i < count; i++) {
        bl_value tensor = i < captured ? captures[i] : key->leaves[i - captured];
        signature_add_word(&sum, known->uses_offsets ? (uint64_t)meta_of(tensor).offset : 0);
        const void *memory = known->writes ? memory_identity(tensor) : NULL;
        for (size_t j = 0; memory && j < i; j++)
            if (memory == memory_identity(j < captured ? captures[j] : key->leaves[j - captured]))
                signature_add_word(&sum, j);
    }
    return sum.hash + sum.is_special;
}

/* `recorded` is a graph's object, or an error that says why there is none. */
static bl_value entry_new(bl_value recorded, const signature *key, int penalty) {
    const graph *g = graph_of(recorded);
    bl_value plan = !g ? recorded : is_none(g->obstacle) ? plan_new(recorded) : g->obstacle;
    if (failure_class(plan) == SHIM_OUT_OF_MEMORY)
        return plan;
    bl_value captures = g && is_none(g->obstacle) ? graph_captures(g) : BL_EMPTY;
    TRY(captures);
    TRY(plan = bl_failed(plan) ? bl_string(bl_message(plan)) : plan);
    entry *made = memory_new(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = (entry){value_retain(plan), value_retain(captures), g && g->uses_offsets,
                    g && g->write_count, .penalty = penalty};
    made->surroundings = surroundings_of(made, key);
    return object_new(made, free_entry);
}

/* A run that stopped so may have written to the caller's tensors, and must not be repeated. */
static bool ran_out_of_memory(bl_value outcome) {
    return failure_class(outcome) == SHIM_OUT_OF_MEMORY;
}

/* Runs a call that has no plan yet, or whose plan has just missed. */
static bl_value run_anew(compiler self, const signature *key, bl_value args, int penalty) {
    bl_value result = BL_DEFAULT;
    bl_scope scope = bl_enter();
    bl_value recorded = penalty > PATIENCE ? fail("what the function reads keeps changing")
                                           : graph_record(self.eager, args, &result);
    bool has_run = !bl_failed(recorded);
    bl_value both = bl_leave(scope, BL_TUPLE(recorded, result));
    if (ran_out_of_memory(both))
        return both;
    scope = bl_enter();
    bl_value made = bl_leave(scope, entry_new(bl_at(both, 0), key, penalty));
    result = has_run ? bl_at(both, 1) : bl_apply(self.eager, args);
    /* A call that fails says nothing about the next one with other elements. */
    if (!bl_failed(result) && !bl_failed(made))
        cache_add(self.cache, key, made);
    return result;
}

static bl_value run_compiled(bl_value state, bl_value args) {
    compiler self = UNPACK(compiler, state);
    if (level_current())
        return bl_apply(self.eager, args);
    uint64_t words[512];
    bl_value leaves[64];
    signature key = {words, .leaves = leaves, .word_room = COUNT_OF(words),
                     .leaf_room = COUNT_OF(leaves)};
    TRY(args = admit(args));
    TRY(signature_read(&key, add_call, args));
    if (key.is_special)
        return bl_apply(self.eager, args);
    bl_value found = cache_find(self.cache, &key);
    TRY(found);
    entry *known = entry_of(found);
    if (!known)
        return run_anew(self, &key, args, 0);
    if (is_eager(known))
        return bl_apply(self.eager, args);
    if (known->penalty > 0)
        known->penalty--;
    bool missed = surroundings_of(known, &key) != known->surroundings;
    bl_value result = missed ? BL_NONE : plan_run(known->plan, key.leaf_count, key.leaves, &missed);
    return missed && !ran_out_of_memory(result)
               ? run_anew(self, &key, args, known->penalty + MISS_COST)
               : result;
}

bl_value bl_compile_with(bl_value f, const bl_compile_options *given) {
    bl_compile_options options;
    TRY(read_options("compile", f, given, &options, sizeof options));
    if (options.cache_size < 0 || options.cache_size > LARGEST_CACHE_SIZE)
        return fail("compile: cache_size must be from 1 to %d, not %" PRId64, LARGEST_CACHE_SIZE,
                    options.cache_size);
    /* Recording a function that has plans of its own would find only its eager way. */
    if (!is_none(function_state(f, run_compiled)))
        return value_hold(f);
    size_t limit = options.cache_size ? (size_t)options.cache_size : DEFAULT_CACHE_SIZE;
    return function_with_state(run_compiled, PACK(compiler, f, cache_new(limit)));
}

static bl_value describe_plan(bl_value f, bl_value args) {
    bl_value state = function_state(f, run_compiled);
    if (is_none(state))
        return fail_kind(f, "the first argument of bl_plan_of", "a compiled function");
    if (!is_tuple(args))
        return fail_kind(args, "the second argument of bl_plan_of", "a tuple of arguments");
    signature key = {0};
    TRY(args = admit(args));
    TRY(signature_read(&key, add_call, args));
    if (level_current() || key.is_special)
        return bl_string("runs eagerly: under a transform or a mode, or on special arguments");
    bl_value cache = UNPACK(compiler, state).cache;
    if (is_none(cache_find(cache, &key)))
        TRY(bl_apply(f, args));
    const entry *known = entry_of(cache_find(cache, &key));
    if (!known)
        return OUT_OF_MEMORY;
    return is_eager(known) ? format_string("runs eagerly: %s", bl_as_string(known->plan))
                           : plan_text(known->plan);
}

bl_value bl_plan_of(bl_value compiled, bl_value args) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, describe_plan(compiled, args));
}
