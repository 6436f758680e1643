/* Saved models, from the files in tests/models. tests/python/test_models.py has their features. */
#include "tests/support/support.h"

#include <pthread.h>
#include <stdlib.h>

static const char *const archives[] = {TEST_MODELS "/torch-2.9.pt2", TEST_MODELS "/torch-2.16.pt2"};

/* (parameters, x) */
FUNCTION(tied) {
    bl_value weight = bl_get(ARG(0), "first.weight");
    bl_value hidden = bl_tanh(bl_linear(ARG(1), weight, bl_get(ARG(0), "first.bias")));
    return bl_mul(bl_linear(hidden, weight), f32("[1, 2, 3]"));
}

/* (parameters, x, more, count) */
FUNCTION(features) {
    bl_value y = tied(args, NULL);
    y = bl_where(bl_gt(bl_sum(y), 0), bl_sin(y), bl_cos(y));
    y = bl_mul(bl_mul(y, bl_square(ARG(1))), ARG(3));
    return bl_add(y, bl_sum(bl_detach(bl_get(ARG(2), "rows"))));
}

static bl_value output_y(bl_value f, bl_value args) {
    return bl_get(bl_apply(f, args), "y");
}

static bl_value jacobians(bl_value f) {
    return bl_vmap(bl_jacrev(f, .argnums = BL_TUPLE(1, 2)),
                   .in_dims = BL_TUPLE(BL_NONE, 0, BL_NONE, BL_NONE));
}

TEST_ROUNDS(archives_of_old_and_new_versions_load, COUNT_OF(archives)) {
    bl_value model = bl_load_exported_model(archives[_i]), parameters = bl_at(model, 1);
    assert_ok(model);
    bl_value batch =
        BL_TUPLE(parameters, bl_randn(BL_TUPLE(4, 3)), BL_DICT("rows", bl_randn(9)), 2);
    bl_value outputs = bl_apply(bl_at(model, 0), batch);
    assert_close(bl_get(outputs, "y"), features(batch, NULL));
    ck_assert(bl_same(bl_get(outputs, "sizes"), BL_TUPLE(8, BL_NONE)));

    bl_value examples =
        BL_TUPLE(parameters, bl_randn(BL_TUPLE(16, 3)), BL_DICT("rows", bl_randn(3)), 2);
    bl_value compiled = bl_compile(jacobians(function_with_state(output_y, bl_at(model, 0))));
    for (int call = 0; call < 3; call++)
        assert_close(bl_apply(compiled, examples), bl_apply(jacobians(FN(features)), examples));
    ck_assert_ptr_null(strstr(bl_as_string(bl_plan_of(compiled, examples)), "eagerly"));
    assert_fails(bl_apply(bl_at(model, 0), examples), "which is 33 here");
}

TEST(an_archive_of_pickles_is_refused_by_its_version) {
    assert_fails(bl_load_model(TEST_MODELS "/torch-2.8.pt2"), "torch 2.8.0");
    assert_fails(bl_load_model(NULL), "without a path");
}

TEST(torchscript_loads_unless_it_is_refused) {
    bl_value model = bl_load_model(TEST_MODELS "/script.pt");
    assert_ok(model);
    bl_value args = BL_TUPLE(bl_at(model, 1), bl_randn(BL_TUPLE(5, 3)));
    bl_value in_dims = BL_TUPLE(BL_NONE, 0);
    assert_close(bl_apply(bl_vmap(bl_jacrev(bl_at(model, 0)), .in_dims = in_dims), args),
                 bl_apply(bl_vmap(bl_jacrev(FN(tied)), .in_dims = in_dims), args));
    assert_fails(BL_CALL(bl_at(model, 0), bl_at(model, 1), bl_at(model, 0)), "takes no function");
    assert_fails(bl_load_exported_model(TEST_MODELS "/script.pt"), "it is TorchScript");
}

static bl_value first_example(bl_value parameters) {
    return BL_TUPLE(parameters, f32("[1, -2, 3]"), BL_DICT("rows", bl_ones(3)), 2);
}

/* The model is gone when this returns. */
FUNCTION(load_and_run) {
    bl_value model = bl_load_model(archives[0]);
    return output_y(bl_at(model, 0), first_example(bl_at(model, 1)));
}

FUNCTION(scaled_by_model) {
    return bl_mul(ARG(0), load_and_run(args, NULL));
}

TEST(a_model_may_be_loaded_inside_a_transform) {
    assert_matches_loop(bl_jacfwd(FN(scaled_by_model)), bl_int(0), BL_TUPLE(bl_randn(2)));
}

static void *run_often(void *model) {
    bl_value f = bl_at(*(bl_value *)model, 0), args = first_example(bl_at(*(bl_value *)model, 1));
    for (int i = 0; i < 20; i++)
        if (difference(output_y(f, args), features(args, NULL), 1e-5))
            return model;
    return NULL;
}

TEST(threads_share_a_model) {
    bl_value model = bl_load_model(archives[1]);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, run_often, &model), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *failed;
        ck_assert(pthread_join(threads[i], &failed) == 0 && !failed);
    }
}

TEST(a_failed_allocation_gives_an_error_or_the_right_result) {
    bl_value expected = BL_CALL(FN(load_and_run), 0);
    for (size_t nth = 1, left = 0; left == 0; nth += getenv("BATCHLIFT_FUZZ") ? 1 : 17) {
        bl_scope outer = bl_enter(), scope = bl_enter();
        memory_fail_at(nth);
        bl_value found = BL_CALL(FN(load_and_run), 0);
        left = memory_fail_at(0);
        found = bl_leave(scope, found);
        if (bl_failed(found))
            ck_assert_msg(strstr(bl_message(found), "out of memory"), "%s", bl_message(found));
        else
            assert_close(found, expected);
        bl_leave(outer, BL_NONE);
    }
}
