/* Assertions, and ops that answer with a number for the host. */
#include "kinds.h"

#include "vmap/batch_level.h"

static bl_value item(batch_call *c) {
    if (c->level->fallback == BL_FALLBACK_ERROR)
        return fail("%s", HOST_READ_MESSAGE);
    return bl_item(batch_agree(c, arg(c, "self")));
}

static bl_value true_throughout(batch_call *c, bl_value flags) {
    return bl_is_nonzero(
        batch_agree(c, bl_all_dim(bl_flatten_using_ints(bl_unsqueeze(flags, 1), 1), 1)));
}

static bl_value equal(batch_call *c) {
    if (!bl_same(bl_shape(example(c, "self")), bl_shape(example(c, "other"))))
        return bl_bool(false);
    return true_throughout(c, bl_eq_Tensor(batched(c, "self"), batched(c, "other")));
}

static bl_value allclose(batch_call *c) {
    align_ranks(c);
    return true_throughout(c, forward_to(c, "isclose"));
}

static bl_value is_nonzero(batch_call *c) {
    return true_throughout(c, arg(c, "self"));
}

/* libtorch's checks read these results with item(), which needs one value for the whole batch. So
 * the answer that lets a check pass is shared, when all examples give it. */
static bl_value check_flags(batch_call *c) {
    bl_value whole = forward(c);
    TRY(whole);
    bool is_plain = bl_rank(unwrap_fully(whole)) == 0; /* not mapped by an outer vmap */
    if (!is_plain || bl_as_int(whole) != c->rule->numbers[0])
        return batch_full_reduction(c);
    share_result(c, 0);
    return whole;
}

static bl_value assert_async(batch_call *c) {
    set_arg(c, "self", bl_all_default(arg(c, "self")));
    if (takes(c, "dep_token") && !is_mapped(c, "dep_token"))
        share_result(c, 0);
    return forward(c);
}

static const batching_entry table[] = {
    {"item", CUSTOM(item)},
    {"_local_scalar_dense", CUSTOM(item)},
    {"equal", CUSTOM(equal)},
    {"allclose", CUSTOM(allclose)},
    {"is_nonzero", CUSTOM(is_nonzero)},
    {"_is_all_true", {.run = check_flags, .names = {"all.dims"}, .numbers = {true}}},
    {"_is_any_true", {.run = check_flags, .names = {"any.dims"}, .numbers = {false}}},
    {"_assert_async", CUSTOM(assert_async)},
    {"_assert_async.msg", CUSTOM(assert_async)},
    {"_functional_assert_async.msg", CUSTOM(assert_async)},
    {"_assert_tensor_metadata", DECOMPOSED},
};
BATCHING_RULES(table);
