/* Collectives, against the same computation written for the whole batch. */
#include "tests/support/support.h"

#include <pthread.h>

enum { N = 3, KINDS = 9 };

/* Each takes an example of [N, 2], and gives what whole_batch says. */
static bl_value collective(int kind, bl_value x) {
    switch (kind) {
    case 0:
        return bl_axis_sum(x, "i");
    case 1:
        return bl_axis_mean(x, "i");
    case 2:
        return bl_axis_max(x, "i");
    case 3:
        return bl_all_gather(x, "i");
    case 4:
        return bl_all_to_all(x, "i");
    case 5:
        return bl_reduce_scatter(x, "i");
    case 6:
        return bl_axis_permute(x, "i", BL_TUPLE(BL_TUPLE(0, 1), BL_TUPLE(1, 2)));
    case 7:
        return bl_axis_broadcast(x, "i", 1);
    default:
        return bl_mul(x, bl_add(bl_axis_index("i"), bl_axis_size("i")));
    }
}

static bl_value for_all(bl_value x) {
    return bl_stack(BL_TUPLE(x, x, x));
}

static bl_value whole_batch(int kind, bl_value xs) {
    bl_value first = bl_select(xs, 0, 0), second = bl_select(xs, 0, 1);
    bl_value results[KINDS] = {for_all(bl_sum(xs, 0)),
                               for_all(bl_mean(xs, 0)),
                               for_all(bl_amax(xs, 0)),
                               for_all(xs),
                               bl_transpose(xs, 0, 1),
                               bl_sum(xs, 0),
                               bl_stack(BL_TUPLE(bl_zeros_like(first), first, second)),
                               for_all(second),
                               bl_mul(xs, f64("[[[3]], [[4]], [[5]]]"))};
    return results[kind];
}

/* Nonlinear on both sides, and different for each example. */
FUNCTION(example_loss) {
    bl_value mixed = collective(*(int *)context, bl_sin(ARG(0)));
    return bl_sum(bl_cos(bl_mul(mixed, bl_select(ARG(0), 0, 0))));
}

FUNCTION(batch_losses) {
    bl_value mixed = bl_reshape(whole_batch(*(int *)context, bl_sin(ARG(0))), BL_TUPLE(N, -1, 2));
    return bl_sum(bl_cos(bl_mul(mixed, bl_narrow(ARG(0), 1, 0, 1))), BL_TUPLE(1, 2));
}

static bl_value run_summed(bl_value f, bl_value args) {
    return bl_sum(bl_apply(f, args));
}

static bl_value summed(bl_value f) {
    return function_with_state(run_summed, f);
}

static bl_value over_i(bl_value f) {
    return bl_vmap(f, .axis_name = "i");
}

FUNCTION(only_collective) {
    return collective(*(int *)context, ARG(0));
}

TEST_ROUNDS(values_match_the_whole_batch, KINDS) {
    bl_value f = bl_fn(only_collective, &_i), xs = RANDOM(N, N, 2), x = RANDOM(N, 2);
    assert_close(BL_CALL(over_i(f), xs), whole_batch(_i, xs));
    assert_close(BL_CALL(bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0), .axis_name = "i"), x, xs),
                 whole_batch(_i, for_all(x)));
    assert_close(BL_CALL(bl_compile(over_i(f)), xs), whole_batch(_i, xs));
}

TEST_ROUNDS(derivatives_hold_inside_and_outside_the_vmap, KINDS) {
    bl_value one = bl_fn(example_loss, &_i), all = bl_fn(batch_losses, &_i);
    bl_value xs = RANDOM(N, N, 2), t = RANDOM(N, N, 2), at = BL_TUPLE(xs);
    bl_value gradient = BL_CALL(bl_grad(summed(all)), xs), pushed = BL_CALL(bl_jvp(all), at, t);
    assert_close(BL_CALL(bl_grad(summed(over_i(one))), xs), gradient);
    assert_close(BL_CALL(over_i(bl_grad(one)), xs), gradient);
    assert_close(BL_CALL(bl_jvp(over_i(one)), at, t), pushed);
    assert_close(BL_CALL(over_i(bl_jvp(one)), at, t), pushed);
    bl_value curvature = BL_CALL(bl_hvp(summed(all)), at, t);
    assert_close(BL_CALL(over_i(bl_hvp(one)), at, t), curvature);
    assert_close(bl_at(BL_CALL(bl_jvp(over_i(bl_grad(one))), at, t), 1), curvature);
    assert_close(BL_CALL(over_i(bl_grad(summed(bl_grad(one)))), xs),
                 BL_CALL(bl_hvp(summed(all)), at, bl_ones_like(t)));
}

TEST_ROUNDS(other_vmaps_may_lie_inside_or_outside, KINDS) {
    bl_value one = bl_grad(bl_fn(example_loss, &_i)), xs = RANDOM(4, N, N, 2);
    bl_value expected = loop(bl_grad(summed(bl_fn(batch_losses, &_i))), BL_DEFAULT, BL_TUPLE(xs));
    assert_close(BL_CALL(bl_vmap(over_i(one), .axis_name = "i"), xs), expected);
    bl_value inside[] = {bl_vmap(one, .axis_name = "j"), bl_vmap(one, .chunk_size = 3),
                         bl_grad(summed(bl_vmap(bl_fn(example_loss, &_i))))};
    for (size_t i = 0; i < COUNT_OF(inside); i++)
        assert_close(BL_CALL(bl_vmap(inside[i], .in_dims = bl_int(1), .out_dims = bl_int(1),
                                     .axis_name = "i"),
                             xs),
                     expected);
}

FUNCTION(normalized) {
    bl_value centred = bl_sub(ARG(0), bl_axis_mean(ARG(0), "i"));
    return bl_mul(centred, bl_rsqrt(bl_add(bl_axis_mean(bl_square(centred), "i"), 1e-5)));
}

FUNCTION(batch_norm) {
    return bl_batch_norm(ARG(0), BL_NONE, BL_NONE, BL_NONE, BL_NONE, true, 0.1, 1e-5, false);
}

TEST(batch_statistics_are_batch_norm) {
    bl_value xs = RANDOM(5, 4);
    assert_close(BL_CALL(over_i(FN(normalized)), xs), BL_CALL(FN(batch_norm), xs));
    assert_close(BL_CALL(bl_jacrev(over_i(FN(normalized))), xs),
                 BL_CALL(bl_jacrev(FN(batch_norm)), xs));
}

/* Of (w, image, text): the image must pick its own text from the batch. */
FUNCTION(contrastive) {
    bl_value scores =
        bl_mv(bl_all_gather(bl_linear(ARG(2), ARG(0)), "i"), bl_linear(ARG(1), ARG(0)));
    return bl_cross_entropy_loss(scores, bl_axis_index("i"));
}

FUNCTION(batch_contrastive) {
    bl_value scores = bl_linear(bl_linear(ARG(1), ARG(0)), bl_linear(ARG(2), ARG(0)));
    return bl_cross_entropy_loss(scores, bl_arange(bl_size(scores, 0)));
}

FUNCTION(mean_gradient) {
    return bl_axis_mean(bl_apply(bl_grad(FN(contrastive)), args), "i");
}

TEST(a_contrastive_loss_and_its_mean_gradient) {
    bl_value args = BL_TUPLE(RANDOM(2, 4), RANDOM(5, 4), RANDOM(5, 4));
    bl_value step = bl_vmap(FN(mean_gradient), .in_dims = BL_TUPLE(BL_NONE, 0, 0),
                            .out_dims = BL_NONE, .axis_name = "i");
    assert_close(bl_apply(step, args), bl_apply(bl_grad(FN(batch_contrastive)), args));
}

FUNCTION(largest) {
    return bl_axis_max(ARG(0), "i");
}

FUNCTION(of_a_tree) {
    bl_value tree = BL_DICT("x", ARG(0), "flag", bl_gt(ARG(0), 1), "nothing", BL_NONE);
    return BL_TUPLE(bl_axis_sum(tree, "i"), bl_axis_max(tree, "i"),
                    bl_axis_broadcast(tree, "i", 0));
}

TEST(ties_infinities_dtypes_and_empty_batches) {
    assert_close(BL_CALL(over_i(bl_grad(FN(largest))), f64("[2, 1, 2]")), f64("[1.5, 0, 1.5]"));
    bl_value infinite = bl_div(f32("[[1, -1], [-1, -1]]"), 0);
    assert_close(bl_sign(BL_CALL(over_i(FN(largest)), infinite)), f32("[[1, -1], [1, -1]]"));
    assert_close(
        BL_CALL(bl_vmap(FN(of_a_tree), .out_dims = BL_NONE, .axis_name = "i"), i64("[1, 2, 4]")),
        BL_TUPLE(BL_DICT("x", i64("7"), "flag", i64("2"), "nothing", BL_NONE),
                 BL_DICT("x", i64("4"), "flag", bools("true"), "nothing", BL_NONE),
                 BL_DICT("x", i64("1"), "flag", bools("false"), "nothing", BL_NONE)));
    assert_close(BL_CALL(over_i(bl_grad(FN(largest))), RANDOM(0)), RANDOM(0));
    assert_close(BL_CALL(over_i(FN(normalized)), RANDOM(0, 2)), RANDOM(0, 2));
}

FUNCTION(summed_cotangent) {
    return BL_TUPLE(bl_axis_sum(ARG(2), "i"));
}

TEST(custom_rules_may_use_collectives) {
    bl_value f = bl_custom(FN(largest), .vjp = FN(summed_cotangent));
    assert_close(BL_CALL(bl_grad_and_value(summed(over_i(f))), f64("[1, 5]")),
                 BL_TUPLE(f64("[2, 2]"), f64("10")));
    assert_close(BL_CALL(over_i(bl_grad(f)), f64("[1, 5]")), f64("[2, 2]"));
    assert_fails(
        BL_CALL(bl_grad(summed(bl_vmap(f, .chunk_size = 1, .axis_name = "i"))), f64("[1, 5]")),
        "is run in chunks");
}

FUNCTION(permuted) {
    return bl_axis_permute(ARG(0), "i", ARG(1));
}

TEST(misuse_is_named) {
    bl_value xs = RANDOM(2, 3);
    assert_fails(bl_axis_index("i"), "no enclosing vmap has the axis_name \"i\"");
    assert_fails(bl_axis_size(NULL), "NULL");
    assert_fails(BL_CALL(bl_vmap(FN(largest), .axis_name = "j"), xs), "there is \"j\"");
    assert_fails(BL_CALL(bl_vmap(FN(largest), .chunk_size = 8, .axis_name = "i"), xs),
                 "is run in chunks");
    assert_fails(BL_CALL(over_i(bl_fn(only_collective, &(int){4})), xs),
                 "a row for each of the axis's 2");
    assert_fails(BL_CALL(over_i(bl_fn(only_collective, &(int){7})), RANDOM(1)),
                 "no example 1 among 1");
    bl_value permute = bl_vmap(FN(permuted), .in_dims = BL_TUPLE(0, BL_NONE), .axis_name = "i");
    assert_fails(BL_CALL(permute, xs, BL_TUPLE(BL_TUPLE(0, 2))), "among 2 examples");
    assert_fails(BL_CALL(permute, xs, BL_TUPLE(BL_TUPLE(0, 1), BL_TUPLE(1, 1))), "repeats");
    assert_fails(BL_CALL(permute, xs, 1), "must be a tuple");
}

/* Ranks, played by threads ------------------------------------------------------------------- */

enum { RANKS = 3 };

typedef struct player {
    pthread_barrier_t *barrier;
    const void **posted;
    int rank;
    bl_value f, args, result;
} player;

static const char *gather_from_threads(void *context, const void *own, void *all,
                                       const size_t *sizes) {
    const player *self = context;
    self->posted[self->rank] = own;
    pthread_barrier_wait(self->barrier);
    for (size_t rank = 0, start = 0; rank < RANKS; start += sizes[rank++])
        if (sizes[rank] > 0)
            memcpy((char *)all + start, self->posted[rank], sizes[rank]);
    pthread_barrier_wait(self->barrier);
    return NULL;
}

static void *play(void *context) {
    player *self = context;
    bl_transport transport = {sizeof transport, self->rank, RANKS, self, gather_from_threads};
    bl_scope scope = bl_enter();
    self->result = bl_keep(bl_apply_across(&transport, "i", self->f, self->args));
    bl_leave(scope, BL_NONE);
    return NULL;
}

/* Sets each rank's result, given a tuple of each one's arguments. */
static void on_ranks(bl_value f, bl_value args, bl_value *results) {
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, RANKS);
    const void *posted[RANKS];
    player players[RANKS];
    pthread_t threads[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        players[rank] = (player){&barrier, posted, rank, f, bl_at(args, (size_t)rank)};
        ck_assert_int_eq(pthread_create(&threads[rank], NULL, play, &players[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        pthread_join(threads[rank], NULL);
        results[rank] = value_hold(players[rank].result);
        bl_drop(players[rank].result);
    }
    pthread_barrier_destroy(&barrier);
}

static void assert_same_on_shards(bl_value f, bl_value xs, int64_t dim) {
    bl_value expected = BL_CALL(f, xs), results[RANKS];
    bl_value layouts[] = {BL_TUPLE(2, 0, 1), BL_TUPLE(0, 3, 0)};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        bl_value shards = bl_split_with_sizes(xs, layouts[i], dim);
        on_ranks(f,
                 BL_TUPLE(BL_TUPLE(bl_at(shards, 0)), BL_TUPLE(bl_at(shards, 1)),
                          BL_TUPLE(bl_at(shards, 2))),
                 results);
        assert_close(bl_cat(bl_tuple(RANKS, results), dim), expected);
    }
}

static bl_value run_pushed_along_itself(bl_value f, bl_value args) {
    return bl_at(BL_CALL(bl_jvp(f), args, ARG(0)), 1);
}

TEST_ROUNDS(an_axis_spans_unequal_and_empty_shards, KINDS) {
    bl_value one = bl_fn(example_loss, &_i), xs = RANDOM(N, N, 2),
             outside = bl_grad(summed(over_i(one)));
    assert_same_on_shards(bl_compile(over_i(one)), xs, 0);
    assert_same_on_shards(over_i(bl_grad(one)), xs, 0);
    assert_same_on_shards(outside, xs, 0);
    assert_same_on_shards(function_with_state(run_pushed_along_itself, outside), xs, 0);
    assert_same_on_shards(bl_vmap(outside), RANDOM(2, N, N, 2), 1);
    /* Without a vmap, each rank is an example. */
    bl_value results[RANKS], rows = bl_unbind(xs);
    on_ranks(bl_grad(one),
             BL_TUPLE(BL_TUPLE(bl_at(rows, 0)), BL_TUPLE(bl_at(rows, 1)), BL_TUPLE(bl_at(rows, 2))),
             results);
    assert_close(bl_stack(bl_tuple(RANKS, results)), BL_CALL(outside, xs));
}

FUNCTION(fails_on_request) {
    bl_value sum = bl_axis_sum(ARG(0), "i");
    if (bl_as_int(ARG(1)) == 1)
        return bl_error("asked to fail");
    return bl_as_int(ARG(1)) == 2 ? sum : bl_axis_sum(bl_axis_sum(sum, "i"), "i");
}

static const char *broken_gather(void *context, const void *own, void *all, const size_t *sizes) {
    (void)context, (void)own, (void)all, (void)sizes;
    return "no link";
}

TEST(a_failure_on_one_rank_reaches_all) {
    bl_value x = RANDOM(2), fine = BL_TUPLE(x, 0), results[RANKS];
    bl_value odd[] = {BL_TUPLE(x, 1), BL_TUPLE(x, 2), BL_TUPLE(RANDOM(3), 0),
                      BL_TUPLE(f32("[1, 2]"), 0), x};
    const char *texts[] = {"asked to fail", "rank 2 has finished", "out of step", "float32",
                           "a tuple"};
    for (size_t i = 0; i < COUNT_OF(odd); i++) {
        on_ranks(FN(fails_on_request), BL_TUPLE(fine, fine, odd[i]), results);
        for (int rank = 0; rank < RANKS; rank++)
            assert_fails(results[rank], texts[i]);
    }
    bl_transport broken = {sizeof broken, 0, 2, NULL, broken_gather};
    assert_fails(bl_apply_across(&broken, "i", FN(fails_on_request), fine), "no link");
    assert_fails(bl_apply_across(NULL, "i", FN(fails_on_request), fine), "the transport needs");
    broken.rank = 2;
    assert_fails(bl_apply_across(&broken, "i", FN(fails_on_request), fine), "no rank 2 among 2");
}

TEST(a_clipped_loss_cannot_see_other_ranks) {
    bl_value args = BL_TUPLE(f64("1"), f64("[1]")), results[RANKS];
    on_ranks(bl_clipped_grad(FN(largest), 1, .axis_name = "i"), BL_TUPLE(args, args, args),
             results);
    assert_fails(results[0], "no enclosing vmap");
}
