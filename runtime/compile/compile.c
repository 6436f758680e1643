/* compile: finds the plan for a call's arguments, or makes one, or runs the function itself. */
#include "aten/direct.h"
#include "autodiff/arguments.h"
#include "collectives/ranks.h"
#include "compile/plan.h"
#include "dispatch/dispatch.h"
#include "graph/edit.h"
#include "value/op_id.h"
#include "value/tree.h"

#include <batchlift/compile.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>

/* A function whose guards keep failing on one kind of arguments runs eagerly on them for good.
 * A miss costs about as much as MISS_COST replays save. */
enum { DEFAULT_CACHE_SIZE = 256, LARGEST_CACHE_SIZE = 65536, MISS_COST = 4, PATIENCE = 16 };

/* Everything about a call that a plan depends on, as words. */
typedef struct signature {
    uint64_t *words, hash;
    bl_value *leaves;
    size_t word_count, leaf_count, word_room, leaf_room; /* counts go on past the room */
    bool ordinary;
} signature;

/* An entry's contents are a tuple of these. PLAN is a string for a function that runs eagerly.
 * WATCHED are the captures. An argument that is a function is not held, since it may hold this
 * cache; its handle, which is in the signature, never comes to mean another value. */
enum { PLAN, WATCHED };

typedef struct entry {
    uint64_t *words, hash, last_use;
    uint64_t surroundings; /* see surroundings_of */
    size_t word_count;
    bl_value contents;
    bool uses_offsets, writes;
    int debt;
} entry;

typedef struct cache {
    pthread_mutex_t lock;
    entry *entries;
    size_t count, limit;
    uint64_t clock;
} cache;

/* The function's state is a tuple of these. */
enum { EAGER, CACHE };

static void free_cache(void *payload) {
    cache *self = payload;
    for (size_t i = 0; i < self->count; i++) {
        value_release(self->entries[i].contents);
        memory_free(self->entries[i].words);
    }
    pthread_mutex_destroy(&self->lock);
    memory_free(self->entries);
    memory_free(self);
}

static void put_word(signature *key, uint64_t word) {
    if (key->word_count < key->word_room)
        key->words[key->word_count] = word;
    key->word_count++;
    key->hash = (key->hash ^ word ^ key->hash >> 31) * 0x9e3779b97f4a7c15U + 1;
}

static void put_tensor(signature *key, bl_value tensor) {
    shim_meta meta = meta_of(tensor);
    key->ordinary &= meta.dense && shim_is_ordinary(tensor_of(tensor));
    put_word(key, (uint64_t)meta.dtype | (uint64_t)meta.device_type << 8 |
                      (uint64_t)(uint8_t)meta.device_index << 16 | (uint64_t)meta.conjugate << 24 |
                      (uint64_t)meta.negative << 25 | (uint64_t)meta.wrapped_number << 26 |
                      (uint64_t)shim_requires_grad(tensor_of(tensor)) << 27 |
                      (uint64_t)meta.rank << 32);
    for (int i = 0; meta.dense && i < meta.rank; i++) {
        put_word(key, (uint64_t)meta.sizes[i]);
        put_word(key, (uint64_t)meta.strides[i]);
    }
}

static void put_bytes(signature *key, const void *bytes, size_t length) {
    put_word(key, length);
    for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done,
               length - done < sizeof word ? length - done : sizeof word);
        put_word(key, word);
    }
}

static void put_value(signature *key, bl_value value) {
    bl_kind kind = bl_kind_of(value);
    size_t count = item_count(value);
    put_word(key, count << 8 | kind);
    if (kind == BL_KIND_TUPLE || kind == BL_KIND_DICT) {
        for (size_t i = 0; i < count; i++) {
            const char *name = kind == BL_KIND_DICT ? bl_as_string(bl_key_at(value, i)) : NULL;
            if (name)
                put_bytes(key, name, strlen(name));
            put_value(key, items_of(value)[i]);
        }
        return;
    }
    if (key->leaf_count < key->leaf_room)
        key->leaves[key->leaf_count] = value;
    key->leaf_count++;
    key->ordinary &= kind != BL_KIND_OPAQUE; /* it may change, and nothing here would show that */
    if (kind == BL_KIND_TENSOR) {
        put_tensor(key, value);
    } else if (kind == BL_KIND_STRING) {
        put_bytes(key, bl_as_string(value), strlen(bl_as_string(value)));
    } else if (kind == BL_KIND_FLOAT || kind == BL_KIND_COMPLEX) {
        shim_value number = number_for_shim(value);
        put_bytes(key, number.number, (kind == BL_KIND_FLOAT ? 1 : 2) * sizeof(double));
    } else {
        put_word(key, kind == BL_KIND_INT ? (uint64_t)bl_as_int(value) : value.bits);
    }
}

/* Fills in `key`, in the room that it comes with if that is enough. */
static bl_value read_signature(signature *key, bl_value args) {
    shim_modes modes = shim_get_modes();
    key->word_count = key->leaf_count = key->hash = 0;
    key->ordinary = shim_thread_is_ordinary();
    put_word(key,
             (uint64_t)shim_default_dtype() << 2 | (uint64_t)modes.grad << 1 | modes.inference);
    if (ranks_current()) /* a named vmap then means something else */
        put_bytes(key, ranks_current()->axis, strlen(ranks_current()->axis));
    put_word(key, (uint64_t)shim_thread_count());
    put_value(key, args);
    if (key->word_count <= key->word_room && key->leaf_count <= key->leaf_room)
        return BL_NONE;
    key->words = scratch(key->word_room = key->word_count, sizeof *key->words);
    key->leaves = scratch(key->leaf_room = key->leaf_count, sizeof *key->leaves);
    return key->words && key->leaves ? read_signature(key, args) : OUT_OF_MEMORY;
}

/* A hash of what else a plan took for granted: how its captures lie in memory, and, if it matters,
 * where all its tensors start and which of them share memory. */
static uint64_t surroundings_of(const entry *known, const signature *key) {
    bl_value watched = items_of(known->contents)[WATCHED];
    size_t captures = item_count(watched), count = captures + key->leaf_count;
    signature sum = {.ordinary = true};
    for (size_t i = 0; i < captures; i++)
        put_tensor(&sum, items_of(watched)[i]);
    for (size_t i = 0; (known->uses_offsets || known->writes) && i < count; i++) {
        bl_value tensor = i < captures ? items_of(watched)[i] : key->leaves[i - captures];
        put_word(&sum, known->uses_offsets ? (uint64_t)meta_of(tensor).offset : 0);
        const void *memory = known->writes ? memory_identity(tensor) : NULL;
        for (size_t j = 0; memory && j < i; j++)
            if (memory ==
                memory_identity(j < captures ? items_of(watched)[j] : key->leaves[j - captures]))
                put_word(&sum, j);
    }
    return sum.hash + sum.ordinary;
}

/* With the lock held. */
static entry *find_entry(cache *self, const signature *key) {
    for (entry *at = self->entries; at && at < self->entries + self->count; at++)
        if (at->hash == key->hash && at->word_count == key->word_count &&
            memcmp(at->words, key->words, key->word_count * sizeof *key->words) == 0)
            return at;
    return NULL;
}

/* A copy of the entry for `key`, whose contents are held by the scope, or are none. */
static entry recall(cache *self, const signature *key) {
    entry found = {0};
    pthread_mutex_lock(&self->lock);
    entry *known = find_entry(self, key);
    if (known) {
        known->last_use = ++self->clock;
        known->debt -= known->debt > 0;
        found = *known;
        found.contents = value_hold(known->contents);
    }
    pthread_mutex_unlock(&self->lock);
    return found;
}

static void remember(cache *self, const signature *key, entry fresh) {
    fresh.words = memory_new(key->word_count, sizeof *key->words);
    if (!fresh.words)
        return;
    memcpy(fresh.words, key->words, key->word_count * sizeof *key->words);
    fresh.word_count = key->word_count;
    fresh.hash = key->hash;
    value_retain(fresh.contents);
    pthread_mutex_lock(&self->lock);
    fresh.last_use = ++self->clock;
    entry *place = find_entry(self, key), old = fresh;
    if (!place && self->count == self->limit) {
        place = self->entries;
        for (size_t i = 1; i < self->count; i++)
            place = self->entries[i].last_use < place->last_use ? &self->entries[i] : place;
    } else if (!place && grow_array(&self->entries, self->count, sizeof *self->entries)) {
        place = memset(&self->entries[self->count++], 0, sizeof *place);
    }
    if (place) {
        old = *place;
        *place = fresh;
    }
    pthread_mutex_unlock(&self->lock);
    value_release(old.contents);
    memory_free(old.words);
}

/* `recorded` is a graph's object, or an error that says why there is none. */
static entry entry_for(bl_value recorded, const signature *key, int debt) {
    const graph *g = graph_of(recorded);
    bl_value plan = !g ? recorded : is_none(g->obstacle) ? plan_new(recorded) : g->obstacle;
    bl_value *captures = g ? scratch(g->value_count, sizeof *captures) : NULL;
    size_t count = 0;
    for (size_t i = 0; captures && is_none(g->obstacle) && i < g->value_count; i++)
        if (g->values[i]->origin == FROM_CAPTURE)
            captures[count++] = g->values[i]->tensor;
    if (plan.bits == OUT_OF_MEMORY.bits || (g && !captures))
        return (entry){.contents = OUT_OF_MEMORY};
    entry made = {.contents = BL_TUPLE(bl_failed(plan) ? bl_string(bl_message(plan)) : plan,
                                       bl_tuple(count, captures)),
                  .uses_offsets = g && g->uses_offsets,
                  .writes = g && g->write_count,
                  .debt = debt};
    if (!bl_failed(made.contents))
        made.surroundings = surroundings_of(&made, key);
    return made;
}

static bool is_eager(const entry *known) {
    return bl_kind_of(items_of(known->contents)[PLAN]) == BL_KIND_STRING;
}

/* A run that stopped so may have written to the caller's tensors, and must not be repeated. */
static bool ran_out_of_memory(bl_value outcome) {
    return strstr(bl_message(outcome), bl_message(OUT_OF_MEMORY)) != NULL;
}

/* Runs a call that has no plan yet, or whose plan has just missed. */
static bl_value run_anew(const bl_value *state, const signature *key, bl_value args, int debt) {
    cache *self = object_payload(state[CACHE], free_cache);
    bl_value result = BL_DEFAULT;
    bl_scope scope = bl_enter();
    bl_value recorded = debt > PATIENCE ? fail("what the function reads keeps changing")
                                        : graph_record(state[EAGER], args, &result);
    bool done = !bl_failed(recorded), missed = true;
    bl_value both = bl_leave(scope, BL_TUPLE(recorded, result));
    if (ran_out_of_memory(both))
        return both;
    scope = bl_enter();
    entry made = entry_for(bl_at(both, 0), key, debt);
    made.contents = bl_leave(scope, made.contents);
    result = bl_at(both, 1);
    if (!done && !bl_failed(made.contents) && !is_eager(&made))
        result = plan_run(items_of(made.contents)[PLAN], key->leaf_count, key->leaves, &missed);
    if (!done && missed && !ran_out_of_memory(result))
        result = bl_apply(state[EAGER], args);
    /* A call that fails says nothing about the next one with other elements. */
    if (!bl_failed(result) && !bl_failed(made.contents))
        remember(self, key, made);
    return result;
}

static bl_value run_compiled(bl_value packed, bl_value args) {
    const bl_value *state = items_of(packed);
    if (level_current())
        return bl_apply(state[EAGER], args);
    uint64_t words[512];
    bl_value leaves[64];
    signature key = {words, .leaves = leaves, .word_room = COUNT_OF(words),
                     .leaf_room = COUNT_OF(leaves)};
    TRY(args = admit(args));
    TRY(read_signature(&key, args));
    if (!key.ordinary)
        return bl_apply(state[EAGER], args);
    entry known = recall(object_payload(state[CACHE], free_cache), &key);
    TRY(known.contents);
    if (is_none(known.contents))
        return run_anew(state, &key, args, 0);
    if (is_eager(&known))
        return bl_apply(state[EAGER], args);
    bool missed = surroundings_of(&known, &key) != known.surroundings;
    bl_value result =
        missed ? BL_NONE
               : plan_run(items_of(known.contents)[PLAN], key.leaf_count, key.leaves, &missed);
    return missed && !ran_out_of_memory(result)
               ? run_anew(state, &key, args, known.debt + MISS_COST)
               : result;
}

static bl_value compiled_function(bl_value eager, size_t limit) {
    cache *self = memory_new(1, sizeof *self);
    if (!self)
        return OUT_OF_MEMORY;
    pthread_mutex_init(&self->lock, NULL);
    self->limit = limit;
    return function_with_state(run_compiled, BL_TUPLE(eager, object_new(self, free_cache)));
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
    return compiled_function(f,
                             options.cache_size ? (size_t)options.cache_size : DEFAULT_CACHE_SIZE);
}

static bl_value describe_plan(bl_value compiled, bl_value args) {
    bl_value state = function_state(compiled, run_compiled);
    if (is_none(state))
        return fail_kind(compiled, "the first argument of bl_plan_of", "a compiled function");
    if (!is_tuple(args))
        return fail_kind(args, "the second argument of bl_plan_of", "a tuple of arguments");
    signature key = {0};
    TRY(args = admit(args));
    TRY(read_signature(&key, args));
    if (level_current() || !key.ordinary)
        return bl_string("runs eagerly: under a transform or a mode, or on special arguments");
    cache *self = object_payload(items_of(state)[CACHE], free_cache);
    if (is_none(recall(self, &key).contents))
        TRY(bl_apply(compiled, args));
    entry known = recall(self, &key);
    if (!is_tuple(known.contents))
        return OUT_OF_MEMORY;
    bl_value plan = items_of(known.contents)[PLAN];
    return is_eager(&known) ? format_string("runs eagerly: %s", bl_as_string(plan))
                            : plan_text(plan);
}

bl_value bl_plan_of(bl_value compiled, bl_value args) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, describe_plan(compiled, args));
}
