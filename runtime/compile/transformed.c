#include "compile/transformed.h"

#include "aten/direct.h"
#include "compile/cache.h"
#include "compile/staged.h"
#include "dispatch/deferred.h"
#include "value/tree.h"

typedef struct entry {
    bl_value function; /* staged, or a string that says why there is none */
    bl_value captured, captured_hash;
    bl_value is_provisional; /* it has data from the host, which the next trace must confirm */
} entry;

static bl_value tracking_of(bl_value leaf, void *unused) {
    (void)unused;
    return bl_bool(requires_grad_anywhere(leaf));
}

static void add_tensors(signature *key, bl_value tree) {
    signature_add_word(key, (uint64_t)shim_default_dtype() << 1 | shim_get_modes().grad);
    signature_add_word(key, forgotten_op_count());
    signature_add_tree(key, tree_map(tree, tracking_of, NULL), OUTLINE);
    signature_add_tree(key, tree, OUTLINE);
}

static bl_value hash_of(bl_value captured) {
    signature sum = {0};
    add_tensors(&sum, admit(captured));
    return bl_int((int64_t)sum.hash);
}

static bool is_ordinary(bl_value args) {
    signature plain = {0};
    signature_add_tree(&plain, plain_tensors(args), OUTLINE);
    return !plain.is_special && shim_thread_is_ordinary();
}

static bl_value check_trace(bl_value trace, bl_value captured, bl_value earlier) {
    TRY(trace);
    const graph *g = graph_of(trace);
    for (size_t i = 0; i < item_count(captured); i++)
        if (cell_of(items_of(captured)[i]))
            return fail("the function captures a tensor of the transform around it");
    if (trace_has_custom_op(trace))
        return fail("the function calls a custom op");
    if (g->uses_offsets || graph_results_share_memory(g))
        return fail("the function gives views, or depends on how memory is laid out");
    const graph *before = is_none(earlier) ? g : graph_of(UNPACK(staged, earlier).trace);
    return before->fingerprint == g->fingerprint
               ? BL_NONE
               : fail("the function takes data from the host that changes between calls");
}

/* `earlier` is none, or the function of a provisional entry. */
static bl_value entry_new(bl_value f, bl_value args, bl_value earlier) {
    bl_value captured;
    bl_scope scope = bl_enter();
    bl_value trace = trace_function(f, args, &captured),
             refusal = check_trace(trace, captured, earlier);
    bl_value made = bl_leave(
        scope, bl_failed(refusal)
                   ? refusal
                   : PACK(entry, is_none(earlier) ? staged_new(trace) : earlier, captured,
                          hash_of(captured),
                          bl_bool(is_none(earlier) && graph_of(trace)->doubts.has_host_data)));
    return !bl_failed(made) || failure_class(made) == SHIM_OUT_OF_MEMORY
               ? made
               : PACK(entry, bl_string(bl_message(made)), BL_EMPTY, hash_of(BL_EMPTY),
                      bl_bool(false));
}

/* Sets `*is_new` if the cache does not have the entry yet. */
static bl_value entry_for(bl_value cache, signature *key, bl_value f, bl_value args, bool *is_new) {
    TRY(signature_read(key, add_tensors, args));
    bl_value found = cache_find(cache, key);
    entry known = is_none(found) ? (entry){0} : UNPACK(entry, found);
    bool holds = !is_none(found) && bl_same(hash_of(known.captured), known.captured_hash);
    *is_new = !holds || bl_as_int(known.is_provisional);
    return *is_new ? entry_new(f, args, holds ? known.function : BL_NONE) : found;
}

static bool draws(entry known) {
    return !is_none(graph_of(UNPACK(staged, known.function).trace)->generators);
}

static bl_value obstacle_of(entry known) {
    if (bl_kind_of(known.function) == BL_KIND_STRING)
        return known.function;
    return draws(known) && level_current() ? bl_string("the function draws random numbers")
                                           : BL_NONE;
}

bl_value run_transformed(bl_value cache, bl_value f, bl_value args, bl_value *reason) {
    TRY(deferred_before_function());
    signature key = {0};
    bool is_new = false;
    bl_value found = is_ordinary(args) ? entry_for(cache, &key, f, args, &is_new) : BL_NONE;
    TRY(found);
    bl_value obstacle =
        is_none(found) ? bl_string("autocast or a mode is on, or an argument is no ordinary tensor")
                       : obstacle_of(UNPACK(entry, found));
    bl_value result = obstacle;
    if (is_none(obstacle)) {
        entry known = UNPACK(entry, found);
        bl_scope scope = bl_enter();
        result = bl_leave(scope, staged_call(known.function, tuple_append(args, known.captured)));
        /* The function itself gives the error as the loop would, unless it would draw anew. */
        if (bl_failed(result) && (!draws(known) || failure_class(result) == SHIM_GUARD_FAILED)) {
            obstacle = bl_string(bl_message(result));
            found = PACK(entry, obstacle, BL_EMPTY, hash_of(BL_EMPTY), bl_bool(false));
            is_new = true;
        }
    }
    if (!is_none(obstacle))
        result = bl_apply(f, args);
    if (!bl_failed(result) && is_new && !bl_failed(found))
        cache_add(cache, &key, found);
    *reason = bl_failed(result) ? BL_NONE : obstacle;
    return result;
}

bl_value why_not_staged(bl_value cache, bl_value f, bl_value args) {
    signature key = {0};
    bool is_new;
    bl_value found = entry_for(cache, &key, f, args, &is_new);
    return bl_failed(found) ? found : obstacle_of(UNPACK(entry, found));
}
