/* Custom rules, captured tensors, and the checker. */
#include "tests/support/programs.h"

/* w * x^2, whose rules claim three times the true slope in x. */
FUNCTION(parabola) {
    return bl_mul(ARG(0), bl_square(ARG(1)));
}

static bl_value slope_in_x(bl_value inputs) {
    return bl_mul(bl_mul(bl_at(inputs, 0), bl_at(inputs, 1)), 6);
}

FUNCTION(steep_vjp) {
    return BL_TUPLE(bl_mul(ARG(2), bl_square(bl_at(ARG(0), 1))),
                    bl_mul(ARG(2), slope_in_x(ARG(0))));
}

FUNCTION(steep_jvp) {
    return bl_add(bl_mul(bl_at(ARG(2), 0), bl_square(bl_at(ARG(0), 1))),
                  bl_mul(bl_at(ARG(2), 1), slope_in_x(ARG(0))));
}

FUNCTION(counted_batch_rule) {
    ++*(int *)context;
    return parabola(ARG(0), NULL);
}

static bl_value run_summed(bl_value f, bl_value args) {
    return bl_sum(bl_apply(f, args));
}

TEST_ROUNDS(derivative_rules_hold_under_every_transform, 6) {
    int batch_calls = 0;
    bl_value f = bl_custom(FN(parabola), .vjp = _i % 3 != 0 ? FN(steep_vjp) : BL_NONE,
                           .jvp = _i % 3 != 1 ? FN(steep_jvp) : BL_NONE,
                           .vmap = _i < 3 ? BL_NONE : bl_fn(counted_batch_rule, &batch_calls));
    bl_value w = f64("2"), x = f64("5"), xs = f64("[1, 5]"), in_dims = BL_TUPLE(BL_NONE, 0);
    bl_value by_x = bl_int(1), both = BL_TUPLE(0, 1), batched_f = bl_vmap(f, .in_dims = in_dims);
    assert_close(BL_CALL(f, w, x), f64("50"));
    assert_close(BL_CALL(bl_grad(f, .argnums = both), w, x), BL_TUPLE(f64("25"), f64("60")));
    assert_close(BL_CALL(bl_jacfwd(f, .argnums = both), w, x), BL_TUPLE(f64("25"), f64("60")));
    assert_close(BL_CALL(bl_hessian(f, .argnums = by_x), w, x), f64("12"));
    assert_close(BL_CALL(bl_grad(bl_jacfwd(f, .argnums = by_x)), w, x), f64("30"));
    ck_assert_int_eq(batch_calls, 0);
    assert_close(BL_CALL(bl_vmap(bl_grad(f, .argnums = by_x), .in_dims = in_dims), w, xs),
                 f64("[12, 60]"));
    assert_close(
        BL_CALL(bl_grad(function_with_state(run_summed, batched_f), .argnums = both), w, xs),
        BL_TUPLE(f64("26"), f64("[12, 60]")));
    assert_close(BL_CALL(bl_jacfwd(batched_f, .argnums = by_x), w, xs), f64("[[12, 0], [0, 60]]"));
    ck_assert_int_eq(batch_calls, _i < 3 ? 0 : 3);
}

TEST(a_batching_rule_alone_keeps_the_true_derivative) {
    int batch_calls = 0;
    bl_value f = bl_custom(FN(parabola), .vmap = bl_fn(counted_batch_rule, &batch_calls));
    bl_value args = BL_TUPLE(f64("[2, 3]"), f64("[1, 5]"));
    assert_close(bl_apply(bl_vmap(bl_grad(f, .argnums = bl_int(1))), args), f64("[4, 30]"));
    assert_close(bl_apply(bl_vmap(bl_jacfwd(f, .argnums = bl_int(1))), args), f64("[4, 30]"));
    ck_assert_int_eq(batch_calls, 2);
}

TEST(the_host_s_autograd_uses_the_vjp_rule) {
    bl_value x = bl_requires_grad_(f64("5"));
    bl_value y = BL_CALL(bl_custom(FN(parabola), .vjp = FN(steep_vjp)), f64("2"), x);
    shim_tensor *input = tensor_of(x), *output = tensor_of(y), *seed = tensor_of(f64("1")), *found;
    shim_graph *graph = shim_graph_new(1, &input, 1, &output);
    ck_assert(shim_graph_pull(graph, &seed, false, &found));
    shim_graph_free(graph);
    assert_close(tensor_adopt(found), f64("60"));
}

FUNCTION(scalar_zero) {
    return f64("0");
}

TEST(a_bad_rule_is_an_error) {
    bl_value args = BL_TUPLE(f64("[2, 3]"), f64("[1, 5]")), wrong = FN(scalar_zero);
    assert_fails(bl_apply(bl_jacrev(bl_custom(FN(parabola), .vjp = wrong)), args),
                 "the vjp rule's result[0]");
    assert_fails(bl_apply(bl_jacfwd(bl_custom(FN(parabola), .jvp = wrong)), args),
                 "the jvp rule's result");
    assert_fails(bl_apply(bl_vmap(bl_custom(FN(parabola), .vmap = wrong)), args), "batch of 2");
    assert_fails(bl_custom(FN(parabola), .vjp = args), "must be a function");
}

FUNCTION(mixing_rule) {
    ck_assert(bl_same(ARG(1), BL_TUPLE(0)));
    return bl_flip(bl_erf(bl_at(ARG(0), 0)), 0);
}

FUNCTION(erf_inside) {
    return bl_exp(bl_erf(bl_sin(ARG(0))));
}

TEST(the_checker_names_a_registered_rule_that_is_wrong) {
    bl_value args = BL_TUPLE(RANDOM(3, 2));
    assert_ok(bl_register_batching_rule("erf", FN(mixing_rule)));
    assert_fails(bl_check(FN(erf_inside), args),
                 "The first op that differs is erf(self: float64[2] per example)");
    assert_ok(bl_register_batching_rule("erf", FN(scalar_zero)));
    assert_fails(bl_apply(bl_vmap(FN(erf_inside)), args), "one example gives (float64, (2,))");
    assert_ok(bl_register_batching_rule("erf", BL_NONE));
    assert_ok(bl_check(FN(erf_inside), args));
    assert_fails(bl_register_batching_rule("mylib::nothing", BL_NONE), "unknown op");
    assert_fails(bl_register_batching_rule("add", BL_NONE), "no default overload");
}

FUNCTION(stopped_halfway) {
    return bl_mul(bl_sin(ARG(0)), bl_stop_gradient(bl_exp(ARG(0))));
}

FUNCTION(keep_count) {
    return bl_add(ARG(0), ++*(int *)context);
}

TEST(the_checker_names_a_wrong_derivative) {
    bl_value args = BL_TUPLE(f32("[2, 3]"), f32("[1, 5]"));
    bl_value steep = bl_custom(FN(parabola), .vjp = FN(steep_vjp));
    int count = 0;
    assert_fails(bl_check(steep, args), "differs is a function with custom rules");
    assert_ok(bl_check(steep, args, .argnums = bl_int(0)));
    assert_ok(bl_check(steep, args, .argnums = BL_NONE));
    assert_fails(bl_check(FN(stopped_halfway), args), "differs is detach(");
    assert_fails(bl_check(bl_fn(keep_count, &count), args), "state that the function keeps");
}

TEST_ROUNDS(the_checker_passes_right_programs, 6) {
    bl_value dtype = _i % 2 ? BL_FLOAT32 : BL_FLOAT64;
    assert_ok(bl_check(random_program((uint64_t)_i),
                       BL_TUPLE(cast(RANDOM(3, 3), dtype), cast(RANDOM(4, 2, 3), dtype)),
                       .in_dims = BL_TUPLE(BL_NONE, 0)));
}

/* The state is (a function of (w, x), w). */
static bl_value run_model(bl_value state, bl_value args) {
    return BL_CALL(bl_at(state, 0), bl_at(state, 1), ARG(0));
}

TEST_ROUNDS(captured_tensors_are_differentiated_and_mapped, 4) {
    bl_value w = bl_requires_grad_(RANDOM(3, 3)), xs = RANDOM(4, 2, 3), ws = RANDOM(4, 3, 3);
    bl_value loss = random_loss((uint64_t)_i), shared_w = BL_TUPLE(BL_NONE, 0);
    bl_value f = bl_substitute(function_with_state(run_model, BL_TUPLE(loss, w)), w);
    assert_close(BL_CALL(bl_vmap(bl_grad(f), .in_dims = shared_w), w, xs),
                 loop(bl_grad(loss), shared_w, BL_TUPLE(w, xs)));
    assert_close(BL_CALL(bl_vmap(f), ws, xs), loop(loss, BL_DEFAULT, BL_TUPLE(ws, xs)));
    assert_fails(BL_CALL(f, RANDOM(3), xs), "float64[3] where float64[3, 3] is needed");
    assert_fails(bl_substitute(loss, BL_TUPLE(w, w)), "listed twice");
}

TEST(custom_rules_work_on_captured_tensors_passed_as_arguments) {
    bl_value w = f64("2"), steep = bl_custom(FN(parabola), .vjp = FN(steep_vjp));
    bl_value f = bl_substitute(function_with_state(run_model, BL_TUPLE(steep, w)), w);
    assert_close(BL_CALL(bl_grad(f, .argnums = BL_TUPLE(0, 1)), w, f64("5")),
                 BL_TUPLE(f64("25"), f64("60")));
    bl_value inside =
        bl_custom(function_with_state(run_model, BL_TUPLE(FN(parabola), w)), .vjp = bl_op("neg"));
    assert_fails(BL_CALL(bl_grad(bl_substitute(inside, w), .argnums = BL_TUPLE(0, 1)), w, f64("5")),
                 "escaped");
}

/* The state is (f, the position of the argument to overwrite, or none for the result). */
static bl_value run_and_overwrite(bl_value state, bl_value args) {
    bl_value copies = bl_tree_map(bl_op("clone"), BL_TUPLE(args)),
             y = bl_apply(bl_at(state, 0), copies);
    bl_mul_(is_none(bl_at(state, 1)) ? y : bl_at(copies, (size_t)bl_as_int(bl_at(state, 1))), 2);
    return bl_sum(y);
}

static bl_value gradient_after_overwriting(bl_value f, bl_value position, bl_value args) {
    return bl_apply(bl_grad(function_with_state(run_and_overwrite, BL_TUPLE(f, position))), args);
}

TEST(a_rule_never_sees_an_overwritten_tensor) {
    bl_value steep = bl_custom(FN(parabola), .vjp = FN(steep_vjp)),
             args = BL_TUPLE(f64("2"), f64("5"));
    assert_fails(gradient_after_overwriting(steep, bl_int(1), args), "modified by an inplace");
    assert_close(gradient_after_overwriting(steep, BL_NONE, args), f64("50"));
    args = BL_TUPLE(f64("[1, 2]"), f64("[[3, 4]]"));
    assert_fails(gradient_after_overwriting(bl_op("linear"), bl_int(1), args),
                 "modified by an inplace");
    assert_close(gradient_after_overwriting(bl_op("linear"), bl_int(0), args), f64("[3, 4]"));
}
