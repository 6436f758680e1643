/* compile: finds the plan for a call's arguments, or makes one, or runs the function itself. */
#include "aten/direct.h"
#include "compile/cache.h"
#include "compile/ladder.h"
#include "compile/plan.h"
#include "compile/transformed.h"
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "dispatch/options.h"
#include "graph/sharing.h"
#include "graph/trust.h"
#include "vmap/axis.h"

#include <batchlift/compile.h>
#include <inttypes.h>

/* A function whose guards keep failing on one kind of arguments runs eagerly on them for good.
 * A miss costs about as much as MISS_COST replays save. */
enum { DEFAULT_CACHE_SIZE = 256, LARGEST_CACHE_SIZE = 65536, MISS_COST = 4, PATIENCE = 16 };

/* The plans for one kind of arguments differ in what their guards expect. Two groups of examples
 * can need 17. */
enum { MOST_PLANS = 24 };

/* The function's state. */
typedef struct compiler {
    bl_value eager, cache;
    bl_value staged; /* the cache for calls under a transform or autograd */
    bl_value ladder; /* none unless the function is a vmap */
    /* Owns an atomic_uint that counts the calls which kept a tensor. Any plan from before such a
     * call may have captured the tensor that it replaced. */
    bl_value state_changes;
    bl_value has_spoken; /* owns an atomic_bool: whether it has said that it runs eagerly, or never
                            will */
} compiler;

static atomic_uint *state_changes_of(compiler self) {
    return object_payload(self.state_changes, memory_free);
}

static void say_eager(compiler self, const char *reason) {
    atomic_bool *has_spoken = object_payload(self.has_spoken, memory_free);
    if (default_fallback() == BL_FALLBACK_WARN && !atomic_exchange(has_spoken, true))
        give_warning(bl_as_string(format_string("compile runs the function eagerly: %s", reason)));
}

/* The cache has a tuple of these for a signature, the last used first. An argument that is a
 * function is not held, since it may hold this cache; its handle, which is in the signature, never
 * comes to mean another value. */
typedef struct entry {
    bl_value plan;     /* or a string that says why the function runs eagerly */
    bl_value captures; /* a tuple */
    bool uses_offsets, writes;
    bool is_pure;        /* see ladder_call */
    bool needs_autograd; /* it has no plan because the host tracks one of its tensors */
    graph_trust trust;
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

/* A function that can be replayed although it keeps its arguments never reads them. */
static bool changes_state(const entry *known) {
    return known->trust.kept >= (is_eager(known) ? KEPT_ARGUMENTS : KEPT_COMPUTED);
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

/* A hash of what else a plan took for granted: the function's state, which ops exist, how its
 * captures lie in memory, and, if it matters, where all its tensors start and which of them share
 * memory. */
static uint64_t surroundings_of(compiler self, const entry *known, const signature *key) {
    const bl_value *captures = items_of(known->captures);
    size_t captured = item_count(known->captures), count = captured + key->leaf_count;
    signature sum = {0};
    signature_add_word(&sum, *state_changes_of(self));
    signature_add_word(&sum, forgotten_op_count());
    signature_add_tree(&sum, known->captures, WITH_LAYOUT);
    memory_set seen = known->writes ? memory_set_new(count) : (memory_set){0};
    for (size_t i = 0; (known->uses_offsets || known->writes) && i < count; i++) {
        bl_value tensor = i < captured ? captures[i] : key->leaves[i - captured];
        signature_add_word(&sum, known->uses_offsets ? (uint64_t)meta_of(tensor).offset : 0);
        signature_add_word(&sum, known->writes ? memory_set_add(&seen, tensor) : 0);
    }
    return sum.hash + sum.is_special;
}

static bool is_pure(const graph *g) {
    bool pure = g->write_count == 0 && !g->has_groups;
    for (size_t i = 0; i < g->node_count; i++)
        pure &= !g->nodes[i]->draws && (!g->nodes[i]->guard || g->nodes[i]->op == &graph_loop_op);
    return pure && !graph_results_share_memory(g);
}

/* `recorded` is a graph's object, or an error that says why there is none. `last` is the entry that
 * the new one replaces, or NULL. */
static bl_value entry_new(compiler self, bl_value recorded, const signature *key, const entry *last,
                          int penalty) {
    const graph *g = graph_of(recorded);
    graph_trust trust = last ? last->trust : (graph_trust){0};
    bl_value refusal = g ? graph_judge(g, false, &trust) : recorded;
    bool replays = !bl_failed(refusal), repeats = replays && last && trust.is_repeat;
    bool pure = replays && is_pure(g);
    bl_value plan = repeats ? last->plan : replays ? plan_new(recorded) : refusal;
    if (failure_class(plan) == SHIM_OUT_OF_MEMORY)
        return plan;
    bl_value captures = repeats ? last->captures : replays ? graph_captures(g) : BL_EMPTY;
    TRY(captures);
    TRY(plan = bl_failed(plan) ? bl_string(bl_message(plan)) : plan);
    entry *made = memory_new(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    penalty -= repeats ? MISS_COST : 0; /* to confirm a plan is no miss */
    *made = (entry){value_retain(plan),
                    value_retain(captures),
                    g && g->uses_offsets,
                    g && g->write_count,
                    pure,
                    failure_class(recorded) == SHIM_NEEDS_AUTOGRAD,
                    trust,
                    .penalty = penalty};
    *state_changes_of(self) += changes_state(made);
    made->surroundings = surroundings_of(self, made, key);
    return object_new(made, free_entry);
}

/* A run that stopped so may have written to the caller's tensors, and must not be repeated. */
static bool ran_out_of_memory(bl_value outcome) {
    return failure_class(outcome) == SHIM_OUT_OF_MEMORY;
}

static entry *entry_at(bl_value entries, size_t index) {
    return index < item_count(entries) ? entry_of(items_of(entries)[index]) : NULL;
}

static bool is_outdated(compiler self, const entry *known, const signature *key) {
    return surroundings_of(self, known, key) != known->surroundings;
}

/* Stores `first`, followed by those of `entries` that may still serve, apart from `replaced`. */
static void store(compiler self, const signature *key, bl_value first, bl_value entries,
                  const entry *replaced) {
    bl_value kept[MOST_PLANS] = {first};
    size_t count = 1;
    for (size_t i = 0; i < item_count(entries) && count < MOST_PLANS && !is_eager(entry_of(first));
         i++)
        if (entry_at(entries, i) != replaced && !is_outdated(self, entry_at(entries, i), key))
            kept[count++] = items_of(entries)[i];
    bl_value all = bl_tuple(count, kept);
    if (!bl_failed(all))
        cache_add(self.cache, key, all);
}

/* The provisional entry that a new recording can confirm, or NULL. */
static const entry *awaiting(bl_value entries, const graph *g) {
    uint64_t guards = g ? graph_guard_hash(g) : 0;
    for (size_t i = 0; g && i < item_count(entries); i++)
        if (entry_at(entries, i)->trust.is_provisional &&
            entry_at(entries, i)->trust.guards == guards)
            return entry_at(entries, i);
    return NULL;
}

static bl_value run_staged(compiler self, bl_value args) {
    bl_value reason = BL_NONE, result = run_transformed(self.staged, self.eager, args, &reason);
    if (!is_none(reason))
        say_eager(self, bl_as_string(reason));
    return result;
}

/* Runs a call that none of the `entries` serves. */
static bl_value run_anew(compiler self, const signature *key, bl_value args, bl_value entries) {
    const entry *latest = entry_at(entries, 0);
    int penalty = latest ? latest->penalty + MISS_COST : 0;
    bl_value result = BL_DEFAULT;
    bl_scope scope = bl_enter();
    bl_value recorded = penalty > PATIENCE ? fail("what the function reads keeps changing")
                                           : graph_record(FOR_REPLAY, self.eager, args, &result);
    bool has_run = !bl_failed(recorded);
    bl_value both = bl_leave(scope, BL_TUPLE(recorded, result));
    if (ran_out_of_memory(both))
        return both;
    const graph *g = graph_of(bl_at(both, 0));
    const entry *confirmed = awaiting(entries, g);
    /* Groups come in several sizes, so a miss is to be expected while there is room. */
    if (latest && g && g->has_groups && !confirmed && item_count(entries) < MOST_PLANS &&
        !is_outdated(self, latest, key))
        penalty -= MISS_COST;
    scope = bl_enter();
    bl_value made = bl_leave(
        scope, entry_new(self, bl_at(both, 0), key, confirmed ? confirmed : latest, penalty));
    bool stages = failure_class(both) == SHIM_NEEDS_AUTOGRAD;
    result = has_run  ? bl_at(both, 1)
             : stages ? run_staged(self, args)
                      : bl_apply(self.eager, args);
    /* A call that fails says nothing about the next one with other elements. */
    if (!bl_failed(result) && !bl_failed(made))
        store(self, key, made, entries, confirmed);
    if (!bl_failed(result) && !bl_failed(made) && is_eager(entry_of(made)) && !stages)
        say_eager(self, bl_as_string(entry_of(made)->plan));
    return result;
}

static bl_value run_by_plans(compiler self, const signature *key, bl_value args, bl_value entries) {
    entry *latest = entry_at(entries, 0);
    if (latest && !latest->trust.is_provisional && latest->penalty > 0)
        latest->penalty--;
    for (size_t i = 0; i < item_count(entries); i++) {
        entry *known = entry_at(entries, i);
        if (known->trust.is_provisional || is_outdated(self, known, key))
            continue;
        bool missed = false;
        bl_value result = plan_run(known->plan, key->leaf_count, key->leaves, &missed);
        if (missed && !ran_out_of_memory(result))
            continue;
        if (known != latest) {
            known->penalty = latest->penalty;
            store(self, key, items_of(entries)[i], entries, known);
        }
        return result;
    }
    return run_anew(self, key, args, entries);
}

static bl_value run_outermost(bl_value state, bl_value args, bool *is_pure) {
    compiler self = UNPACK(compiler, state);
    uint64_t words[512];
    bl_value leaves[64];
    signature key = {words, .leaves = leaves, .word_room = COUNT_OF(words),
                     .leaf_room = COUNT_OF(leaves)};
    TRY(args);
    TRY(signature_read(&key, add_call, args));
    if (key.is_special) {
        say_eager(self, "autocast or a mode is on, or an argument is no ordinary tensor");
        return bl_apply(self.eager, args);
    }
    bl_value found = cache_find(self.cache, &key);
    TRY(found);
    const entry *known = entry_at(found, 0);
    if (known && known->needs_autograd)
        return run_staged(self, args);
    if (known && is_eager(known)) {
        *state_changes_of(self) += changes_state(known);
        return bl_apply(self.eager, args);
    }
    bl_value result = run_by_plans(self, &key, args, found);
    if (is_pure && !known)
        known = entry_at(cache_find(self.cache, &key), 0);
    if (is_pure)
        *is_pure = known && known->is_pure;
    return result;
}

static bl_value run_compiled(bl_value state, bl_value args) {
    compiler self = UNPACK(compiler, state);
    if (current_recording())
        return bl_apply(self.eager, args);
    TRY(args = admit(args));
    if (level_current())
        return run_staged(self, args);
    return is_none(self.ladder) ? run_outermost(state, args, NULL)
                                : ladder_call(self.ladder, run_outermost, state, args);
}

static bl_value compiled_function(bl_value f, size_t limit, bl_value ladder, bool is_quiet) {
    atomic_uint *count = memory_new(1, sizeof *count);
    bl_value state_changes = count ? object_new(count, memory_free) : OUT_OF_MEMORY;
    atomic_bool *has_spoken = memory_new(1, sizeof *has_spoken);
    if (!has_spoken)
        return OUT_OF_MEMORY;
    *has_spoken = is_quiet;
    return function_with_state(run_compiled,
                               PACK(compiler, f, cache_new(limit), cache_new(limit), ladder,
                                    state_changes, object_new(has_spoken, memory_free)));
}

bl_value compile_quietly(bl_value f) {
    return compiled_function(f, DEFAULT_CACHE_SIZE, BL_NONE, true);
}

/* `dims` is none, or those of the vmap that `f` is. */
static bl_value compile_as_asked(bl_value f, const bl_compile_options *given, bl_value dims) {
    bl_compile_options options;
    TRY(read_options("compile", f, given, &options, sizeof options));
    if (options.cache_size < 0 || options.cache_size > LARGEST_CACHE_SIZE)
        return fail("compile: cache_size must be from 1 to %d, not %" PRId64, LARGEST_CACHE_SIZE,
                    options.cache_size);
    /* Recording a function that has plans of its own would find only its eager way. */
    if (!is_none(function_state(f, run_compiled)))
        return value_hold(f);
    return compiled_function(
        f, options.cache_size ? (size_t)options.cache_size : DEFAULT_CACHE_SIZE,
        is_none(dims) ? dims : ladder_new(bl_at(dims, 0), bl_at(dims, 1)), false);
}

bl_value bl_compile_with(bl_value f, const bl_compile_options *options) {
    return compile_as_asked(f, options, unnamed_vmap_dims(f));
}

bl_value bl_host_compile_(bl_value f, int64_t cache_size, bl_value vmap_dims) {
    return compile_as_asked(f, &(bl_compile_options){sizeof(bl_compile_options), cache_size},
                            vmap_dims);
}

static bl_value describe_staged(compiler self, bl_value args) {
    bl_value reason = why_not_staged(self.staged, self.eager, args);
    TRY(reason);
    return is_none(reason) ? bl_string("has a plan for each transform and each pass of autograd")
                           : format_string("runs eagerly: %s", bl_as_string(reason));
}

bl_value describe_compiled(bl_value f, bl_value args) {
    bl_value state = function_state(f, run_compiled);
    if (is_none(state))
        return fail_kind(f, "the first argument of bl_plan_of",
                         "a compiled function or a statistic of gradients");
    signature key = {0};
    TRY(args = admit(args));
    TRY(signature_read(&key, add_call, args));
    compiler self = UNPACK(compiler, state);
    if (current_recording() || (key.is_special && !level_current()))
        return bl_string("runs eagerly: inside a recording or a mode, or on special arguments");
    if (level_current())
        return describe_staged(self, args);
    bl_value cache = self.cache;
    if (is_none(cache_find(cache, &key)))
        TRY(run_outermost(state, args, NULL));
    const entry *known = entry_at(cache_find(cache, &key), 0);
    if (!known)
        return OUT_OF_MEMORY;
    if (known->needs_autograd)
        return describe_staged(self, args);
    return is_eager(known) ? format_string("runs eagerly: %s", bl_as_string(known->plan))
                           : plan_text(known->plan);
}
