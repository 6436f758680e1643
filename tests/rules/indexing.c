/* Rules for indexing, masks and embeddings. */
#include "tests/support/support.h"

static bl_value mapped(bl_value f, bl_value args) {
    return bl_apply(bl_vmap(f), args);
}

FUNCTION(one_hot) {
    return bl_one_hot(ARG(0), 3);
}

FUNCTION(pick_label) {
    return bl_sum(bl_mul(ARG(0), bl_one_hot(ARG(1), 3)));
}

FUNCTION(pick_next_label) {
    return pick_label(BL_TUPLE(ARG(0), bl_add(ARG(1), bl_argmax(bl_zeros_like(ARG(0))))), NULL);
}

TEST(one_hot_refuses_a_bad_label_in_any_example) {
    assert_fails(mapped(FN(one_hot), BL_TUPLE(i64("[5, 0]"))), "Class values");
    assert_fails(mapped(FN(one_hot), BL_TUPLE(i64("[0, 5]"))), "label is out of range");
    assert_fails(mapped(FN(one_hot), BL_TUPLE(i64("[0, -1]"))), "label is out of range");
}

TEST_ROUNDS(one_hot_works_under_grad, 2) {
    bl_value f = bl_grad(_i ? FN(pick_next_label) : FN(pick_label)),
             x = f32("[[1, 2, 3], [4, 5, 6]]");
    assert_close(mapped(f, BL_TUPLE(x, i64("[2, 0]"))), f32("[[0, 0, 1], [1, 0, 0]]"));
    assert_fails(mapped(f, BL_TUPLE(x, i64("[2, 3]"))), "label is out of range");
}

FUNCTION(put_nine) {
    return bl_index_put(ARG(0), BL_TUPLE(ARG(1)), f32("9"));
}

FUNCTION(select_by_mask) {
    return bl_masked_select(ARG(0), ARG(1));
}

TEST(masks_may_differ_where_the_shape_does_not) {
    bl_value x = f32("[[0, 1, 2], [3, 4, 5]]");
    bl_value uneven = bools("[[true, false, true], [false, true, false]]");
    bl_value even = bools("[[true, false, true], [false, true, true]]");
    bl_value even_on_average = bools("[[true, true, true], [false, true, false]]");
    assert_close(mapped(FN(put_nine), BL_TUPLE(x, uneven)), f32("[[9, 1, 9], [3, 9, 5]]"));
    assert_close(mapped(FN(select_by_mask), BL_TUPLE(x, even)), f32("[[0, 2], [4, 5]]"));
    assert_fails(mapped(FN(select_by_mask), BL_TUPLE(x, uneven)), "different numbers");
    assert_fails(mapped(FN(select_by_mask), BL_TUPLE(x, even_on_average)), "different numbers");
}

enum { INDEX_USES = 12 };

/* One of the ways to index the rows of a [3, 2] table with two indices. */
static bl_value use_index(bl_value args, void *which) {
    bl_value x = ARG(0), i = ARG(1), rows = bl_slice(bl_cos(x), 0, 1);
    bl_value spread = bl_expand(bl_unsqueeze(i, 1), BL_TUPLE(2, 2));
    switch (*(const int *)which) {
    case 0:
        return bl_index(x, BL_TUPLE(i));
    case 1:
        return bl_index_put(x, BL_TUPLE(i), rows, bl_bool(true));
    case 2:
        return bl_index_select(x, 0, i);
    case 3:
        return bl_index_add(x, 0, i, rows);
    case 4:
        return bl_index_copy(x, 0, i, rows);
    case 5:
        return bl_index_fill(x, 0, i, bl_sum(rows));
    case 6:
        return bl_gather(x, 0, spread);
    case 7:
        return bl_scatter_add(x, 0, spread, rows);
    case 8:
        return bl_take(bl_select(x, 1, 0), i);
    case 9:
        return bl_embedding(x, i, 1, bl_bool(true));
    case 10:
        return bl_at(bl_embedding_bag(x, i, i64("[0]")), 0);
    default:
        return bl_at(bl_embedding_bag_padding_idx(x, i, i64("[0, 1]"), bl_bool(true), 1,
                                                  bl_bool(false), BL_NONE, bl_bool(false), 1),
                     0);
    }
}

TEST_ROUNDS(an_index_out_of_range_never_reaches_a_neighbour, INDEX_USES) {
    bl_value f = bl_vmap(bl_fn(use_index, &_i)), x = RANDOM(3, 3, 2);
    assert_ok(bl_apply(f, BL_TUPLE(x, i64("[[0, 1], [2, 0], [1, 2]]"))));
    assert_fails(bl_apply(f, BL_TUPLE(x, i64("[[0, 1], [3, 0], [1, 2]]"))), "out of");
    assert_fails(bl_apply(f, BL_TUPLE(x, i64("[[0, 1], [-4, 0], [1, 2]]"))), "out of");
}

static bl_value looped(bl_value args, void *f_and_dims) {
    bl_value pair = *(const bl_value *)f_and_dims;
    return loop(bl_at(pair, 0), bl_at(pair, 1), args);
}

static bl_value summed(bl_value args, void *f) {
    return bl_sum(bl_sin(bl_apply(*(const bl_value *)f, args)));
}

TEST_ROUNDS(indexing_composes_with_vmap_and_grad, INDEX_USES) {
    bl_value f = bl_fn(use_index, &_i), indices = i64("[[0, 1], [2, 0], [1, 2]]");
    for (int choice = 0; choice < 3; choice++) {
        bl_value in_dims =
            BL_TUPLE(choice == 0 ? BL_NONE : bl_int(0), choice == 1 ? BL_NONE : bl_int(0));
        bl_value x = choice == 0 ? RANDOM(3, 2) : RANDOM(3, 3, 2);
        bl_value i = choice == 1 ? bl_select(indices, 0, 1) : indices, args = BL_TUPLE(x, i);
        bl_value pair = BL_TUPLE(f, in_dims), slow = bl_fn(looped, &pair);
        bl_value fast = bl_vmap(f, .in_dims = in_dims);
        assert_matches_loop(bl_grad(bl_fn(summed, &f)), in_dims, args);
        assert_close(bl_apply(bl_grad(bl_fn(summed, &fast)), args),
                     bl_apply(bl_grad(bl_fn(summed, &slow)), args));
        assert_matches_loop(fast, BL_TUPLE(0, BL_NONE),
                            BL_TUPLE(bl_stack(BL_TUPLE(x, bl_exp(x))), i));
        assert_matches_loop(fast, BL_TUPLE(BL_NONE, 0),
                            BL_TUPLE(x, bl_stack(BL_TUPLE(i, bl_rsub(i, 2)))));
    }
}

FUNCTION(embed_with_padding) {
    return bl_embedding(ARG(0), ARG(1), 0);
}

FUNCTION(embed_by_frequency) {
    return bl_embedding(ARG(0), ARG(1), -1, bl_bool(true));
}

static bl_value total(bl_value args, void *f) {
    return bl_sum(bl_apply(*(const bl_value *)f, args));
}

TEST(embedding_options_hold_per_example) {
    bl_value ids = i64("[[0, 1, 1], [0, 1, 2]]"), padded = bl_vmap(FN(embed_with_padding));
    assert_close(
        bl_apply(bl_grad(bl_fn(total, &padded)), BL_TUPLE(bl_ones(BL_TUPLE(2, 3, 1)), ids)),
        f32("[[[0], [2], [0]], [[0], [1], [1]]]"));
    bl_value scaled = bl_vmap(FN(embed_by_frequency), .in_dims = BL_TUPLE(BL_NONE, 0));
    assert_close(bl_apply(bl_grad(bl_fn(total, &scaled)), BL_TUPLE(bl_ones(BL_TUPLE(3, 1)), ids)),
                 f32("[[2], [2], [1]]"));
}

FUNCTION(bags) {
    return bl_at(bl_embedding_bag(f32("[[1], [2]]"), i64("[0, 1, 1]"), ARG(0)), 0);
}

FUNCTION(fill_from_two) {
    return bl_masked_scatter(f32("[0, 0, 0]"), ARG(0), f32("[1, 2]"));
}

FUNCTION(repeat_each) {
    return bl_repeat_interleave_Tensor(ARG(0));
}

TEST(bad_values_in_a_later_example_are_errors) {
    assert_fails(mapped(FN(bags), BL_TUPLE(i64("[[0, 1], [0, 4], [0, 2]]"))), "offsets");
    assert_fails(mapped(FN(bags), BL_TUPLE(i64("[[0, 1], [1, 2]]"))), "first offset");
    assert_fails(
        mapped(FN(fill_from_two), BL_TUPLE(bools("[[true, false, true], [true, true, true]]"))),
        "more elements");
    assert_fails(mapped(FN(repeat_each), BL_TUPLE(i64("[[1, 1], [1, 2], [0, 1]]"))), "same sum");
}
