/* Recording functions into graphs, extending those, and interpreting them. */
#include "graph/graph.h"
#include "tests/support/support.h"

static const graph *recorded(bl_value f, bl_value args) {
    bl_value object = graph_record(f, args, NULL);
    assert_ok(object);
    return graph_of(object);
}

static bool lists(const graph *g, const char *part) {
    return strstr(bl_as_string(graph_text(g)), part) != NULL;
}

FUNCTION(small_loss) {
    bl_exp(ARG(1));
    return bl_sum(bl_tanh(bl_linear(ARG(1), ARG(0))));
}

TEST(a_graph_has_no_composite_and_no_dead_op) {
    bl_value f = bl_vmap(bl_grad(FN(small_loss)), .in_dims = BL_TUPLE(BL_NONE, 0),
                         .fallback = BL_FALLBACK_ALLOW);
    const graph *g = recorded(f, BL_TUPLE(RANDOM(2, 3), RANDOM(4, 3)));
    bl_value others = BL_TUPLE(RANDOM(2, 3), RANDOM(4, 3));
    assert_close(graph_run(g, others), bl_apply(f, others));
    ck_assert(lists(g, "tanh_backward") && !lists(g, "linear") && !lists(g, "exp("));
}

FUNCTION(writes_through_views) {
    bl_value whole = bl_t(bl_mul(ARG(0), 2)), row = bl_select(whole, 0, -1);
    bl_add_(bl_at(bl_split(whole, 1, 1), 1), 10);
    bl_mul_(bl_diagonal(whole), bl_slice(row, 0, 0, 3));
    bl_neg_(bl_as_strided(whole, BL_TUPLE(2), BL_TUPLE(5), 1));
    bl_zero_(bl_select(bl_unsqueeze_(bl_alias(whole), 0), 1, 1));
    bl_sub_(bl_select(ARG(0), 1, 0), row);
    return BL_TUPLE(whole, row);
}

TEST(writes_become_functional_and_are_undone) {
    bl_value x = RANDOM(3, 4), before = bl_clone(x);
    const graph *g = recorded(FN(writes_through_views), BL_TUPLE(x));
    assert_close(x, before);
    for (size_t i = 0; i < g->node_count; i++)
        ck_assert(!g->nodes[i]->op->written_params);
    assert_close(graph_run(g, BL_TUPLE(x)), BL_CALL(FN(writes_through_views), before));
    assert_close(x, before);
}

static bl_value square_norms(graph *g, void *unused) {
    (void)unused;
    bl_value before = graph_producer(g, g->outputs)->args[0];
    return bl_einsum("ij,ij->i", BL_TUPLE(before, before));
}

TEST(a_graph_can_be_extended) {
    graph *g = graph_of(graph_record(bl_op("tanh"), BL_TUPLE(RANDOM(2, 2)), NULL));
    assert_ok(graph_set_outputs(g, graph_extend(g, square_norms, NULL)));
    assert_close(graph_run(g, BL_TUPLE(f64("[[1, 2], [3, 4]]"))), f64("[5, 25]"));
    ck_assert(!lists(g, "tanh"));
}

FUNCTION(reads_memory) {
    return bl_float(*(double *)bl_data_ptr(ARG(0)));
}

TEST(a_raw_read_is_an_obstacle) {
    ck_assert(!is_none(recorded(FN(reads_memory), BL_TUPLE(RANDOM(2)))->obstacle));
}

FUNCTION(negate_first) {
    return bl_neg(ARG(0));
}

TEST(a_compiled_function_that_is_its_own_argument_is_released) {
    bl_value f = bl_compile(FN(negate_first));
    assert_close(BL_CALL(f, f32("[1]"), f), f32("[-1]"));
}

static size_t calls_of(const graph *g, const char *name) {
    size_t count = 0;
    for (size_t i = 0; i < g->node_count; i++)
        count += g->nodes[i]->op == op_named(name);
    return count;
}

static graph *simplified(bl_value f, bl_value args) {
    graph *g = graph_of(graph_record(f, args, NULL));
    assert_ok(graph_simplify(g));
    assert_close(graph_run(g, args), bl_apply(f, args));
    return g;
}

FUNCTION(repeats_itself) {
    bl_value x = bl_at(args, 0), same = bl_t(bl_view(bl_t(x), BL_TUPLE(3, 3)));
    bl_value rows = bl_mul(bl_exp(bl_select(x, 0, 0)), bl_exp(bl_select(x, 0, 1)));
    bl_value twice = bl_mul(bl_sin(bl_add(x, 2)), bl_sin(bl_add(same, 2)));
    return BL_TUPLE(bl_add(twice, bl_sin(bl_add(bl_t(x), 2))), rows, bl_add(x, 3));
}

TEST(equal_nodes_are_merged_through_views) {
    const graph *g = simplified(FN(repeats_itself), BL_TUPLE(RANDOM(3, 3)));
    ck_assert_uint_eq(calls_of(g, "sin"), 2);
    ck_assert_uint_eq(calls_of(g, "exp"), 2);
}

FUNCTION(uses_a_table) {
    bl_value table = bl_cos(bl_mul(bl_arange(3, BL_FLOAT32), bl_ones(3)));
    return BL_TUPLE(bl_mul(bl_at(args, 0), table), bl_mul(bl_at(args, 0), bl_exp(table)));
}

TEST(constants_are_folded) {
    const graph *g = simplified(FN(uses_a_table), BL_TUPLE(RANDOM(3)));
    ck_assert_uint_eq(g->node_count, 2);
}

FUNCTION(gives_twins) {
    bl_value x = bl_at(args, 0), constant = bl_cos(bl_arange(3, BL_FLOAT32));
    return BL_TUPLE(bl_exp(x), bl_t(bl_exp(x)), constant, bl_add(x, constant));
}

TEST(results_keep_memory_of_their_own) {
    bl_value args = BL_TUPLE(RANDOM(3, 3));
    const graph *g = simplified(FN(gives_twins), args);
    ck_assert_uint_eq(calls_of(g, "exp"), 1);
    bl_value first = graph_run(g, args), expected = bl_apply(FN(gives_twins), args);
    bl_zero_(bl_at(first, 0));
    bl_zero_(bl_at(first, 2));
    assert_close(bl_at(first, 1), bl_at(expected, 1));
    assert_close(graph_run(g, args), expected);
}

FUNCTION(draws_twice) {
    return bl_sub(bl_rand_like(bl_at(args, 0)), bl_rand_like(bl_at(args, 0)));
}

TEST(draws_are_not_merged) {
    graph *g = graph_of(graph_record(FN(draws_twice), BL_TUPLE(RANDOM(3)), NULL));
    assert_ok(graph_simplify(g));
    ck_assert_uint_eq(calls_of(g, "rand_like"), 2);
}
