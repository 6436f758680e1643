/* A rule that asks for an argument which its op lacks makes the call fail, in every table. */
#include "tests/coverage/support.h"

#include "graph/graph.h"
#include "rules/derivatives/kinds.h"

#include "onnx/rule.h"
#include "vmap/batching.h"

#define COMPLAINT "the argument `slef`, which tanh does not have"

enum { WAYS_TO_ASK = 11 };
static int way;

static bl_value asking(batch_call *c) {
    switch (way) {
    case 0:
        arg(c, "slef");
        break;
    case 1:
        (void)has_arg(c, "slef");
        break;
    case 2:
        arg_int(c, "slef");
        break;
    case 3:
        arg_float(c, "slef");
        break;
    case 4:
        set_arg(c, "slef", BL_NONE);
        break;
    case 5:
        is_mapped(c, "slef");
        break;
    case 6:
        item_is_mapped(c, "slef", 0);
        break;
    case 7:
        example(c, "slef");
        break;
    case 8:
        example_rank(c, "slef");
        break;
    case 9:
        batched(c, "slef");
        break;
    default:
        writable(c, "slef");
    }
    return forward(c);
}

static bl_value asking_first(batch_call *c) {
    ck_assert(takes(c, "self") && is_given(c, "self"));
    ck_assert(!takes(c, "slef") && !is_given(c, "slef"));
    return forward(c);
}

/* Calls `f` while `entry` serves tanh. */
static bl_value call_with(rule_table table, const void *entry, bl_value f, bl_value args) {
    assert_ok(runtime_start());
    const void *original = registry_set(table, op_named("tanh"), entry);
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, bl_apply(f, args));
    registry_set(table, op_named("tanh"), original);
    return result;
}

static bl_value mapped_with(const batching_entry *entry) {
    return call_with(RULES_BATCHING, entry, bl_vmap(bl_op("tanh")), BL_TUPLE(f32("[0, 0]")));
}

TEST_ROUNDS(in_a_batching_rule, WAYS_TO_ASK) {
    static const batching_entry entry = {"tanh", CUSTOM(asking)};
    way = _i;
    assert_fails(mapped_with(&entry), COMPLAINT);
}

TEST(a_rule_may_ask_whether_its_op_has_an_argument) {
    static const batching_entry entry = {"tanh", CUSTOM(asking_first)};
    assert_close(mapped_with(&entry), f32("[0, 0]"));
}

static bool if_tracked(const op_call *c) {
    return is_tracked(c, "slef");
}

static bl_value its_tangent(op_call *c) {
    tangent(c, "slef");
    return tangent(c, "self");
}

TEST_ROUNDS(in_a_derivative_rule, 2) {
    static const derivative_entry entries[] = {{"tanh", TANGENT(if_tracked, its_tangent)},
                                               {"tanh", TANGENT(always, its_tangent)}};
    bl_value args = BL_TUPLE(BL_TUPLE(f32("0")), f32("1"));
    assert_fails(call_with(RULES_DERIVATIVE, &entries[_i], bl_jvp(bl_op("tanh")), args), COMPLAINT);
}

static bl_value translating(op_call *c) {
    return has_arg(c, "slef") ? DECLINE : arg(c, "self");
}

FUNCTION(exported) {
    return bl_export_onnx_with(temporary_path("tanh.onnx"), bl_op("tanh"), args, NULL);
}

TEST_ROUNDS(in_a_translation, 2) {
    static const onnx_entry entries[] = {{"tanh", {.emit = translating}},
                                         {"tanh", {.define = translating}}};
    assert_fails(call_with(RULES_ONNX, &entries[_i], FN(exported), BL_TUPLE(RANDOM(2))), COMPLAINT);
}

TEST(of_a_recorded_node) {
    assert_ok(runtime_start());
    graph_node node = {.op = op_named("tanh")};
    ck_assert(takes(&node, "self") && !takes(&node, "slef"));
    assert_fails(arg(&node, "slef"), COMPLAINT);
}
