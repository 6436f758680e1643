/* Chooses how each example is run.
 *
 * A recipe holds for examples of one shape that take one path through the loss. The cache has a
 * tuple of ways for each shape, and each way takes the examples that its guards admit and no
 * earlier one's.
 */
#include "compile/cache.h"
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "factors/chunks.h"
#include "factors/examples.h"
#include "value/tree.h"
#include "vmap/ragged.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

enum { MOST_PATHS = 16 };

/* Parts of a batch ----------------------------------------------------------------------------- */

static const bl_clip_options *options_of(const batch *b) {
    return &request_of(b->request)->options;
}

static bl_value take_rows(bl_value leaf, bl_value in_dim, const tree_path *path, void *context) {
    (void)path;
    bl_value rows = *(bl_value *)context;
    if (is_none(in_dim) || is_none(leaf))
        return leaf;
    return bl_index_select(leaf, 0, on_device_of(rows, leaf));
}

/* Some of a batch's examples, with their positions in it: none where they are all of it. */
typedef struct part {
    batch examples;
    bl_value positions;
} part;

static part part_of(part whole, bl_value chosen) {
    bl_value rows = bl_select_int(bl_nonzero(chosen), 1, 0), args = whole.examples.args;
    whole.examples.args =
        tree_map_prefix(args, whole.examples.in_dims, "in_dims", take_rows, &rows);
    whole.examples.size = bl_failed(rows) ? 0 : bl_size(rows, 0);
    return (part){whole.examples,
                  is_none(whole.positions) ? rows : bl_index_select(whole.positions, 0, rows)};
}

static bl_value tally_formed(const batch *b, const char *reason) {
    return tally_chunks(b, way_with(b->request, b->in_dims, bl_string(reason)));
}

/* Only one vmap can give the same draws to examples that take different ways. */
static bool shares_draws(const batch *b) {
    return options_of(b)->randomness == BL_RANDOMNESS_SAME;
}

static const char SHARED_DRAWS[] = "examples that differ in shape or path must share their draws";

/* Examples of one shape ------------------------------------------------------------------------ */

typedef struct routing {
    part left; /* the examples that no way has taken yet */
    bl_value ways[MOST_PATHS];
    size_t count;
    bool has_changed;
    bl_value obstacle; /* why this call has given a recipe up */
} routing;

static bl_value guards_hold(bl_value recorded, bl_value args) {
    bl_value holds = graph_guards_hold(graph_of(recorded), args);
    return bl_failed(holds) ? holds : bl_full(BL_EMPTY, holds, BL_BOOL, BL_NONE, "cpu");
}

/* A bool for each example, or none if the recipe admits them all. */
static bl_value admitted_by(const recipe *how, const batch *b) {
    if (!how || graph_guarded_length(graph_of(how->recorded)) == 0)
        return BL_NONE;
    bl_fallback fallback =
        default_fallback() == BL_FALLBACK_ERROR ? BL_FALLBACK_ERROR : BL_FALLBACK_ALLOW;
    shim_modes saved = stop_autocast();
    bl_value admitted = bl_apply(bl_vmap(function_with_state(guards_hold, how->recorded),
                                         .in_dims = b->in_dims, .fallback = fallback),
                                 b->args);
    shim_set_modes(&saved);
    TRY(admitted);
    return bl_as_int(bl_all(admitted)) ? BL_NONE : admitted;
}

static bl_value first_of(bl_value leaf, bl_value in_dim, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(in_dim) || is_none(leaf) ? leaf : bl_select(leaf, 0, 0);
}

static bl_value first_example(void *context) {
    const batch *b = context;
    return tree_map_prefix(plain_tensors(b->args), b->in_dims, "in_dims", first_of, NULL);
}

/* Sets a way, and drops those after it if it takes every example. */
static void set_way(routing *r, size_t index, bl_value recipe_or_obstacle) {
    bool is_formed = bl_failed(recipe_or_obstacle);
    r->ways[index] =
        way_with(r->left.examples.request, r->left.examples.in_dims,
                 is_formed ? bl_string(bl_message(recipe_or_obstacle)) : recipe_or_obstacle);
    r->count = is_formed || index == r->count ? index + 1 : r->count;
    r->obstacle = is_formed ? recipe_or_obstacle : r->obstacle;
    r->has_changed = true;
}

static void record_way(routing *r, size_t index, bl_value args, graph_trust earlier) {
    batch some = r->left.examples;
    some.args = args;
    bl_scope scope = bl_enter();
    bl_value example = bl_failed(args) ? args : run_unseen(first_example, &some);
    set_way(r, index,
            bl_leave(scope, record_recipe(some.request, example, some.in_dims,
                                          options_of(&some)->record_each_call ? NULL : &earlier)));
}

/* Makes sure that there is a way at `index`, and that it is current if an example is for it. Gives
 * what admitted_by does. */
static bl_value prepare_way(routing *r, size_t index) {
    const batch *left = &r->left.examples;
    const recipe *known = index < r->count ? recipe_of_way(r->ways[index]) : NULL;
    if (index == r->count)
        record_way(r, index, left->args, (graph_trust){0});
    if (known && !recipe_is_current(known)) {
        bl_value admitted = admitted_by(known, left);
        if (is_tensor(admitted) && !bl_as_int(bl_any(admitted)))
            return admitted;
        record_way(r, index,
                   is_tensor(admitted) ? part_of(r->left, admitted).examples.args : left->args,
                   known->trust);
    }
    return admitted_by(recipe_of_way(r->ways[index]), left);
}

static bl_value try_way(const batch *b, bl_value way) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, tally_chunks(b, way));
}

static bl_value tally_by_ways(routing *r) {
    const batch whole = r->left.examples;
    bl_value so_far = BL_NONE;
    for (size_t i = 0; i < MOST_PATHS; i++) {
        bl_value admitted = prepare_way(r, i);
        const recipe *how = recipe_of_way(r->ways[i]);
        if (is_tensor(admitted) && !bl_as_int(bl_any(admitted)))
            continue;
        if (how && how->draws && shares_draws(&whole) && !(is_none(admitted) && is_none(so_far)))
            return tally_formed(&whole, SHARED_DRAWS);
        part taken = is_tensor(admitted) ? part_of(r->left, admitted) : r->left;
        bl_value result = bl_failed(admitted) ? admitted : try_way(&taken.examples, r->ways[i]);
        /* If it is the arguments that are wrong, this also gives the error in the loss's own terms.
         */
        if (bl_failed(result) && failure_class(result) != SHIM_HOST_EXCEPTION && how) {
            set_way(r, i, result);
            how = NULL, admitted = BL_NONE, taken = r->left;
            result = try_way(&taken.examples, r->ways[i]);
        }
        if (!how && !is_none(so_far) && shares_draws(&whole))
            return tally_formed(&whole, SHARED_DRAWS);
        so_far = tally_joined(so_far, result, taken.positions);
        if (is_none(admitted) || bl_failed(so_far))
            return so_far;
        r->left = part_of(r->left, bl_logical_not(admitted));
        TRY(r->left.examples.args);
    }
    set_way(r, 0, fail("it takes more than %d paths, by the values that it reads", MOST_PATHS));
    return tally_chunks(&whole, r->ways[0]);
}

static void add_outlines(signature *key, bl_value tree, bl_value in_dims) {
    if (item_count(in_dims) == 0)
        signature_add_tree(key, tree, is_none(in_dims) ? OUTLINE : EXAMPLE_OUTLINE);
    for (size_t i = 0; i < item_count(in_dims); i++)
        add_outlines(key, items_of(tree)[i], items_of(in_dims)[i]);
}

/* Of (the arguments, in_dims). */
static void add_kind_of_example(signature *key, bl_value both) {
    signature_add_word(key, (uint64_t)shim_default_dtype());
    signature_add_word(key, shim_autocast_state());
    signature_add_tree(key, bl_at(both, 1), OUTLINE);
    add_outlines(key, bl_at(both, 0), bl_at(both, 1));
}

static bl_value tally_one_shape(const batch *b) {
    uint64_t words[512];
    bl_value leaves[64], both = BL_TUPLE(b->args, b->in_dims);
    signature key = {words, .leaves = leaves, .word_room = COUNT_OF(words),
                     .leaf_room = COUNT_OF(leaves)};
    TRY(both);
    TRY(signature_read(&key, add_kind_of_example, both));
    bl_value known = cache_find(b->cache, &key);
    routing r = {{*b, BL_NONE}, .count = item_count(known), .obstacle = BL_NONE};
    for (size_t i = 0; i < r.count; i++)
        r.ways[i] = items_of(known)[i];
    if (options_of(b)->record_each_call && recipe_of_way(r.ways[0]))
        r.count = 0;
    bl_value result = tally_by_ways(&r), ways = bl_tuple(r.count, r.ways);
    if (bl_failed(result) || bl_failed(ways) || r.obstacle.bits == OUT_OF_MEMORY.bits)
        return result;
    if (r.has_changed)
        cache_add(b->cache, &key, ways);
    if (bl_failed(r.obstacle) && is_none(*b->obstacle))
        *b->obstacle = value_retain(bl_string(bl_message(r.obstacle)));
    return result;
}

/* Ragged batches ------------------------------------------------------------------------------- */

typedef struct ragged_run {
    const batch *whole;
    const int64_t *keys;
    int64_t *numbers, next; /* room for a group's members, and the first example that has not run */
    bool *has_run, is_over;
} ragged_run;

static bl_value add_next_shape(void *context, bl_value so_far) {
    ragged_run *run = context;
    batch some = *run->whole;
    some.size = 0;
    for (int64_t i = run->next; i < run->whole->size; i++) {
        if (run->keys[i] == run->keys[run->next]) {
            run->numbers[some.size++] = i;
            run->has_run[i] = true;
        }
    }
    while (run->next < run->whole->size && run->has_run[run->next])
        run->next++;
    run->is_over = run->next == run->whole->size;
    TRY(some.args = take_examples(run->whole, run->numbers, some.size));
    return tally_joined(so_far, tally_one_shape(&some),
                        bl_tensor(BL_INT64, BL_TUPLE(some.size), run->numbers));
}

bl_value tally_examples(const batch *given) {
    const level *current = level_current();
    const batch b = with_output_number(given);
    TRY(b.args);
    TRY(b.in_dims);
    if (options_of(&b)->record_each_call)
        bl_host_note_unseen_("the function uses record_each_call");
    /* A graph has lost what other transforms need to know, such as where a gradient was stopped. */
    if (current ? !current->type->records || current->parent : !is_ordinary_but_for_autocast())
        return tally_formed(&b, "it is called under another transform or a mode");
    if (!maps_ragged(b.args, b.in_dims))
        return tally_one_shape(&b);
    if (shares_draws(&b))
        return tally_formed(&b, SHARED_DRAWS);
    size_t size = (size_t)b.size;
    ragged_run run = {&b, keys_by_shape(b.args, b.in_dims, b.size),
                      scratch(size, sizeof *run.numbers),
                      .has_run = scratch(size, sizeof *run.has_run)};
    if (!run.keys || !run.numbers || !run.has_run)
        return OUT_OF_MEMORY;
    return iterate(add_next_shape, &run, &run.is_over, BL_NONE);
}
