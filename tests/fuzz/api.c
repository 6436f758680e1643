/* Random sequences of public calls, most of them nearly right. Whatever they do, nothing may crash
 * or leak, and the library must work afterwards.
 *
 * Every result goes into a pool from which later arguments are picked. Callbacks make random calls
 * too, so the pool has stale handles, errors, and tensors that escaped from their transform. */
#include "tests/coverage/support.h"
#include "tests/fuzz/fuzz.h"

#include "dispatch/probe.h"

#include <math.h>

enum { POOL = 48, SCOPES = 8, STEPS = 80, MOST_DEPTH = 4 };

static struct {
    uint64_t *state;
    bl_value pool[POOL], kept[STEPS];
    bl_scope scopes[SCOPES];
    size_t kept_count;
    int steps_left, depth, owed_releases, transformed_calls;
} run;

static unsigned below(unsigned bound) {
    return random_below(run.state, bound);
}
#define ANY(array) ONE_OF(run.state, array)

static int64_t integer(void) {
    static const int64_t odd[] = {-4, -3, 5, 64, 65, INT64_MAX, INT64_MIN, -((int64_t)1 << 32)};
    return below(12) ? (int64_t)below(5) - 1 : ANY(odd);
}

static const char *text(void) {
    static const char *const texts[] = {"i", "i", "i", "j", "", "cpu", "mean", "%n", "\xff", NULL};
    return ANY(texts);
}

static void count_release(void *unused) {
    (void)unused;
    run.owed_releases--;
}

static bl_value pick(bl_kind kind);
static bl_value step(void);

static bl_value some(bl_kind kind) {
    bl_value items[3];
    size_t count = below(8) ? 1 + below(2) : below(4);
    for (size_t i = 0; i < count; i++)
        items[i] = pick(kind);
    return bl_tuple(count, items);
}

/* Returns one of its own results, or something that a transform or a rule may want. */
FUNCTION(wander) {
    bl_value result = item_count(args) ? ARG(0) : BL_NONE;
    for (size_t i = 0; i < item_count(args); i++)
        run.pool[below(POOL)] = ARG(i);
    if (run.depth == MOST_DEPTH)
        return result;
    run.depth++;
    for (unsigned n = below(4); n > 0 && run.steps_left > 0; n--) {
        bl_value made = step();
        result = is_tensor(made) && is_tensor(result) ? bl_mul(bl_sum(made), result) : result;
    }
    run.depth--;
    switch (below(8)) {
    case 0:
        return pick(BL_KIND_TUPLE);
    case 1:
        return BL_TUPLE(result, result);
    case 2:
        return result;
    default:
        return bl_sum(result);
    }
}

static bl_value fresh_tensor(void) {
    const bl_value dtypes[] = {BL_INT64, BL_BOOL, BL_FLOAT64, BL_FLOAT16, BL_COMPLEX64, BL_UINT8};
    bl_value sizes[3];
    size_t rank = below(4);
    for (size_t i = 0; i < rank; i++)
        sizes[i] = bl_int(below(6) ? 2 : below(4));
    bl_value shape = bl_tuple(rank, sizes), ones = bl_ones(shape);
    return cast(rank ? bl_cumsum(ones, 0) : ones, below(4) ? BL_FLOAT32 : ANY(dtypes));
}

/* clang-format off */
static const char *const op_names[] = {
    "add", "add_", "add.out", "mul", "mul_", "div", "pow", "sin", "exp_", "relu_", "where", "gt",
    "clamp", "sum", "mean", "amax", "argmax", "prod", "cumsum", "softmax", "logsumexp", "sort", "topk",
    "matmul", "linear", "dot", "addmm", "linalg_det", "linalg_vector_norm", "view", "reshape", "t",
    "t_", "transpose", "permute", "squeeze", "squeeze_", "unsqueeze_", "expand", "select", "slice",
    "narrow", "diagonal", "unbind", "split", "flip", "roll", "unfold", "detach", "detach_", "clone",
    "conj", "cat", "stack", "gather", "scatter", "index", "index_put_", "index_select", "index_add_",
    "masked_fill_", "masked_select", "nonzero", "copy_", "fill_", "zero_", "resize_", "resize_as_",
    "zeros_like", "rand_like", "normal_", "dropout", "item", "equal", "to", "to_sparse", "embedding",
    "layer_norm", "mse_loss", "cross_entropy_loss", "conv1d", "constant_pad_nd", "tril",
    "requires_grad_", "_foreach_add_", "_foreach_mul", "no_such_op", "add.", ".", "", NULL};
/* clang-format on */

static bl_value fresh(bl_kind kind) {
    static const double reals[] = {0, 0.5, -1, 2, 1e300, INFINITY, NAN};
    switch (kind) {
    case BL_KIND_BOOL:
        return bl_bool(below(2));
    case BL_KIND_INT:
        return bl_int(integer());
    case BL_KIND_FLOAT:
        return bl_float(ANY(reals));
    case BL_KIND_COMPLEX:
        return bl_complex_number(1, ANY(reals));
    case BL_KIND_STRING:
        return bl_string(text());
    case BL_KIND_DTYPE:
        return BL_DTYPE_(below(50));
    case BL_KIND_TENSOR:
        return fresh_tensor();
    case BL_KIND_TUPLE:
        return some(BL_KIND_TENSOR);
    case BL_KIND_DICT:
        return BL_DICT(text(), pick(BL_KIND_TENSOR), "dim", pick(BL_KIND_INT));
    case BL_KIND_FUNCTION:
        if (below(6) == 0)
            return bl_op(ANY(op_names));
        run.owed_releases++;
        return bl_closure(below(50) ? wander : NULL, NULL, count_release);
    case BL_KIND_ERROR: /* bits that were never a handle */
        return (bl_value){(uint64_t)below(65536) << below(48) | below(8)};
    default:
        return BL_NONE;
    }
}

/* Mostly a value of this kind. */
static bl_value pick(bl_kind kind) {
    if (below(24) == 0)
        return below(2) ? ANY(run.pool) : fresh((bl_kind)below(BL_KIND_OPAQUE + 1));
    for (unsigned start = below(POOL), i = 0, looks = below(4) ? POOL : 0; i < looks; i++)
        if (bl_kind_of(run.pool[(start + i) % POOL]) == kind)
            return run.pool[(start + i) % POOL];
    return fresh(kind);
}

#define TENSOR pick(BL_KIND_TENSOR)
#define TUPLE pick(BL_KIND_TUPLE)
#define FUNC pick(BL_KIND_FUNCTION)
#define ANYTHING pick((bl_kind)below(BL_KIND_OPAQUE))
#define TREE (below(2) ? TENSOR : below(2) ? TUPLE : pick(BL_KIND_DICT))
#define RARELY(value) (below(5) ? BL_DEFAULT : (value))
#define POSITIONS RARELY(below(2) ? pick(BL_KIND_INT) : some(below(3) ? BL_KIND_INT : BL_KIND_NONE))
#define RARE_INTEGER (below(5) ? 0 : integer())

static bl_value argument_for(const op_param *param) {
    static const bl_kind kinds[SHIM_LIST] = {
        [SHIM_TENSOR] = BL_KIND_TENSOR, [SHIM_BOOL] = BL_KIND_BOOL,
        [SHIM_INT] = BL_KIND_INT,       [SHIM_FLOAT] = BL_KIND_FLOAT,
        [SHIM_SCALAR] = BL_KIND_FLOAT,  [SHIM_STRING] = BL_KIND_STRING,
        [SHIM_DTYPE] = BL_KIND_DTYPE};
    if (!is_default(param->default_value) && below(4))
        return BL_DEFAULT;
    if (param->written && param->keyword_only && below(64)) /* libtorch warns about any other */
        return bl_zeros(0);
    bl_kind kind = kinds[param->type] ? kinds[param->type] : BL_KIND_NONE;
    return param->list ? some(kind) : pick(kind);
}

static bl_value call_op(void) {
    bl_value f = bl_op(ANY(op_names)), args[OP_MAX_ARGS];
    bool exact;
    const op_record *op = op_of_function(f, &exact);
    if (!op || below(16) == 0)
        return bl_apply_keywords(f, TUPLE, RARELY(pick(BL_KIND_DICT)));
    while (!exact && op->next_overload && below(2))
        op = op->next_overload;
    for (int i = 0; i < op->param_count; i++)
        args[i] = argument_for(&op->params[i]);
    /* When libtorch cannot allocate a size, it leaves the tensor with that size and no memory. */
    if (strcmp(op->name, "resize_") == 0)
        args[1] = bl_shape(TENSOR);
    return bl_call(below(2) ? f : op_function(op), (size_t)op->param_count, args);
}

static bl_value statistic(bl_value f) {
    static bl_value (*const plain[])(bl_value, const bl_clip_options *) = {
        bl_grad_norms_with, bl_grad_gram_with, bl_grad_dots_with, bl_grad_squares_with};
    bl_clip_options options = {sizeof options,          RARE_INTEGER,         below(4),
                               .in_dims = RARELY(TREE), .has_aux = !below(6), .by_group = !below(6),
                               .two_batches = !below(9)};
    switch (below(6)) {
    case 0:
        return bl_clipped_grad_with(f, bl_as_float(fresh(BL_KIND_FLOAT)), &options);
    case 1:
        return bl_clipped_grad_tree_with(f, TREE, &options);
    case 2:
        return bl_grad_projections_with(f, below(5), RARE_INTEGER, &options);
    default:
        return plain[below(4)](f, &options);
    }
}

static bl_value transform(bl_value f) {
    static bl_value (*const derivatives[])(bl_value, const bl_grad_options *) = {
        bl_grad_with, bl_grad_with, bl_grad_and_value_with, bl_vjp_with, bl_jvp_with, bl_hvp_with};
    static bl_value (*const jacobians[])(bl_value, const bl_jacobian_options *) = {
        bl_jacrev_with, bl_jacfwd_with, bl_hessian_with};
    switch (below(15)) {
    case 0:
    case 1:
    case 2:
        return ANY(derivatives)(f,
                                &(bl_grad_options){below(30) ? sizeof(bl_grad_options) : below(9),
                                                   POSITIONS, below(8) == 0});
    case 3:
        return ANY(jacobians)(f, &(bl_jacobian_options){sizeof(bl_jacobian_options), POSITIONS,
                                                        below(8) == 0, RARE_INTEGER, below(3)});
    case 4:
    case 5:
        return bl_compile(f, .cache_size = RARE_INTEGER);
    case 6:
        return bl_custom(f, .vjp = RARELY(FUNC), .jvp = RARELY(FUNC), .vmap = RARELY(FUNC));
    case 7:
        return below(2) ? bl_report(f) : bl_substitute(f, TREE);
    case 8:
        return statistic(f);
    default:
        return bl_vmap(f, .in_dims = POSITIONS, .out_dims = POSITIONS, .chunk_size = RARE_INTEGER,
                       .randomness = below(30) ? below(3) : 7, .axis_name = text(),
                       .fallback = below(30) ? BL_FALLBACK_ALLOW : below(6));
    }
}

static bl_value call_function(void) {
    bl_value f = FUNC, args = TUPLE;
    for (unsigned n = below(3); n > 0; n--)
        f = run.pool[below(POOL)] = transform(f);
    if (below(32) == 0)
        args = tuple_append(args, f);
    if (below(8) == 0) /* as jvp takes them */
        args = BL_TUPLE(args, bl_at(args, 0));
    bl_value result = bl_apply(f, args);
    run.transformed_calls += !bl_failed(result);
    return below(4) ? result : bl_apply(f, args);
}

static bl_value call_collective(void) {
    static bl_value (*const plain[])(bl_value, const char *) = {
        bl_axis_sum, bl_axis_mean, bl_axis_max, bl_all_gather, bl_all_to_all, bl_reduce_scatter};
    switch (below(6)) {
    case 0:
        return below(2) ? bl_axis_size(text()) : bl_axis_index(text());
    case 1:
        return bl_axis_permute(TREE, text(), BL_TUPLE(some(BL_KIND_INT)));
    case 2:
        return bl_axis_broadcast(TREE, text(), integer());
    default:
        return ANY(plain)(TREE, text());
    }
}

FUNCTION(is_small) {
    wander(args, context);
    return bl_lt(bl_sum(ARG(0)), 5);
}

static bl_value call_control_flow(void) {
    switch (below(4)) {
    case 0:
        return bl_cond(below(4) ? bl_gt(bl_sum(TENSOR), 3) : ANYTHING, FUNC, FUNC, TUPLE);
    case 1:
        return bl_switch(below(2) ? TENSOR : pick(BL_KIND_INT), some(BL_KIND_FUNCTION), TUPLE);
    case 2:
        return bl_while_loop_bounded(below(4) ? FN(is_small) : FUNC, FUNC, TREE, (int)below(5) - 1);
    default:
        return bl_scan(FUNC, TREE, TREE, .length = RARELY(pick(BL_KIND_INT)),
                       .steps = RARELY(ANYTHING), .reverse = below(2));
    }
}

static bl_value change_ownership(void) {
    switch (below(8)) {
    case 0:
    case 1:
        ANY(run.scopes) = bl_enter();
        return BL_NONE;
    case 2:
        return (below(4) ? bl_leave : bl_carry)(below(8) ? ANY(run.scopes) : (bl_scope){0},
                                                ANY(run.pool));
    case 3:
    case 4:
        bl_drop(below(2) ? ANY(run.pool) : run.kept[below((unsigned)run.kept_count + 1) % STEPS]);
        return BL_NONE;
    default:
        return run.kept[run.kept_count++] = bl_keep(ANY(run.pool));
    }
}

static bl_value call_other(void) {
    static bl_value (*const of_one_value[])(bl_value) = {
        bl_repr,          bl_shape,       bl_dtype_of, bl_device_of, bl_tree_leaves,
        bl_stop_gradient, bl_stack_trees, bl_cbrt,     bl_popcount,  bl_count_leading_zeros};
    static double elements[64][64][2];
    bl_value x = below(2) ? TREE : ANYTHING;
    switch (below(14)) {
    case 0:
        return BL_TUPLE(bl_as_int(x), bl_as_float(x), bl_as_string(x), bl_len(x), bl_same(x, TREE));
    case 1:
        return BL_TUPLE(bl_rank(x), bl_size(x, integer()), bl_numel(x), bl_data_ptr(x) != NULL);
    case 2:
        return below(2) ? bl_at(x, (size_t)integer()) : bl_key_at(x, (size_t)integer());
    case 3:
        return below(2) ? bl_get(x, text()) : bl_dtype(text());
    case 4:
        return bl_read(x, pick(BL_KIND_DTYPE), below(8) ? elements : NULL, 1U << below(4));
    case 5:
        run.owed_releases++;
        return bl_clone(bl_tensor_over(pick(BL_KIND_DTYPE), BL_TUPLE(below(4), (int)below(4) - 1),
                                       RARELY(BL_TUPLE(below(3), (int)below(4) - 1)),
                                       below(8) ? elements : NULL, count_release, NULL));
    case 6:
        return bl_tree_map(FUNC, below(2) ? BL_TUPLE(x, x) : TUPLE);
    case 7:
        return below(2) ? bl_plan_of(FUNC, TUPLE) : bl_check(FUNC, TUPLE, .argnums = POSITIONS);
    case 8:
        return bl_register_batching_rule(below(4) ? "sin" : "%n", below(2) ? FUNC : BL_NONE);
    case 9:
        return below(2)
                   ? bl_save_safetensors(temporary_path("saved"), x)
                   : bl_export_onnx(temporary_path("saved"), FUNC, TUPLE, .opset = RARE_INTEGER,
                                    .input_names = RARELY(some(BL_KIND_STRING)));
    case 10:
        return bl_reduce_precision(x, integer(), integer());
    default:
        return ANY(of_one_value)(x);
    }
}

static bl_value step(void) {
    static bl_value (*const actions[])(void) = {call_op,           call_op,       call_op,
                                                call_op,           call_op,       call_function,
                                                call_function,     call_function, call_collective,
                                                call_control_flow, call_other,    change_ownership};
    run.steps_left--;
    bl_value result = ANY(actions)();
    ck_assert(bl_failed(result) == (*bl_message(result) != '\0'));
    /* Large tensors would only make later steps slow. */
    return is_tensor(result) && bl_numel(result) > 64 ? BL_NONE : (run.pool[below(POOL)] = result);
}

FUNCTION(sum_of_sines) {
    return bl_sum(bl_sin(ARG(0)));
}

static bool make_calls(uint64_t *state) {
    memset(&run, 0, sizeof run);
    run.state = state;
    bl_seed(0);
    probe_forget();
    size_t values_before = value_live_count();
    bl_scope outer = bl_enter(), scope = bl_enter();
    for (run.steps_left = STEPS; run.steps_left > 0;)
        step();
    bl_register_batching_rule("sin", BL_NONE);
    for (size_t i = 0; i < run.kept_count; i++)
        bl_drop(run.kept[i]);
    bl_leave(scope, BL_NONE);
    bl_leave(outer, BL_NONE);
    probe_forget();
    ck_assert_uint_eq(value_live_count(), values_before);
    ck_assert_int_eq(run.owed_releases, 0);
    bl_value xs = RANDOM(2, 3);
    assert_close(BL_CALL(bl_vmap(bl_grad(FN(sum_of_sines))), xs), bl_cos(xs));
    return run.transformed_calls > 0;
}

TEST(random_calls_leave_the_library_working) {
    enum { CASES = 200 };
    size_t reached_a_function = fuzz(CASES, make_calls);
    ck_assert(fuzzing_at_length() || reached_a_function > CASES / 2);
}
