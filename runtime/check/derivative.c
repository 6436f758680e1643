/* The checker: derivatives against finite differences. */
#include "autodiff/derivative.h"
#include "autodiff/arguments.h"
#include "check/check.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <math.h>

/* `f` as a function of the tuple of its varied leaves. */
typedef struct partial {
    bl_value f, args, is_varied; /* a bool for each leaf */
} partial;

static bl_value run_varied(bl_value state, bl_value call) {
    partial p = UNPACK(partial, state);
    bl_value leaves = bl_tree_leaves(p.args), varied = bl_at(call, 0);
    bl_value *items = scratch(item_count(leaves), sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0, next = 0; i < item_count(leaves); i++) {
        bl_value leaf =
            bl_as_int(bl_at(p.is_varied, i)) ? bl_at(varied, next++) : items_of(leaves)[i];
        items[i] = is_tensor(leaf) ? bl_clone(leaf) : leaf; /* f may write to it */
    }
    bl_value results =
        bl_tree_leaves(bl_apply(p.f, tree_unflatten(p.args, with_items(leaves, items))));
    bl_value kept = BL_EMPTY;
    for (size_t i = 0; i < item_count(results); i++)
        kept = is_differentiable(items_of(results)[i]) ? tuple_append(kept, items_of(results)[i])
                                                       : kept;
    return bl_failed(results) ? results : kept;
}

static bl_value varied_point(bl_value args, bl_value varied) {
    bl_value leaves = bl_tree_leaves(args), at = BL_EMPTY;
    for (size_t i = 0; i < item_count(leaves); i++)
        at = bl_as_int(bl_at(varied, i)) ? tuple_append(at, items_of(leaves)[i]) : at;
    return at;
}

/* An irregular direction that leaves the random generators alone. */
static bl_value direction(bl_value like, void *phase) {
    *(double *)phase += 1.3;
    bl_value steps = bl_arange_default(bl_numel(like), BL_FLOAT64, BL_NONE, bl_device_of(like));
    bl_value angles = bl_add(bl_mul(bl_mul(steps, steps), 0.7548776662), *(double *)phase);
    bl_value wave = is_complex(like) ? bl_polar(bl_ones_like(angles), angles) : bl_sin(angles);
    return cast(bl_view(wave, bl_shape(like)), like);
}

static bl_value moved(bl_value pair, void *step) {
    return bl_add(bl_at(pair, 0), bl_at(pair, 1), *(double *)step);
}

static bl_value slope(bl_value pair, void *step) {
    return bl_div(bl_sub(bl_at(pair, 0), bl_at(pair, 1)), 2 * *(double *)step);
}

static bl_value central_difference(bl_value g, bl_value at, bl_value along, double step) {
    double back = -step;
    bl_value ahead = BL_CALL(g, bl_tree_map(bl_fn(moved, &step), BL_TUPLE(at, along)));
    bl_value behind = BL_CALL(g, bl_tree_map(bl_fn(moved, &back), BL_TUPLE(at, along)));
    return bl_tree_map(bl_fn(slope, &step), BL_TUPLE(ahead, behind));
}

/* The real inner product of two tuples; `*scale` gains the magnitudes of its terms. */
static double inner_product(bl_value a, bl_value b, double *scale) {
    double total = 0;
    for (size_t i = 0; i < item_count(a); i++) {
        bl_value terms = bl_mul(cast(bl_at(a, i), BL_COMPLEX128), bl_conj(bl_at(b, i)));
        total += bl_as_float(bl_sum(bl_real(terms)));
        *scale += bl_as_float(bl_linalg_vector_norm(terms));
    }
    return total;
}

static bool all_double(bl_value leaves) {
    for (size_t i = 0; i < item_count(leaves); i++)
        if (dtype_size(items_of(leaves)[i]) < (is_complex(items_of(leaves)[i]) ? 16U : 8U))
            return false;
    return true;
}

/* None, or a string that says which mode differs from finite differences, and how. */
static bl_value compare_modes(bl_value f, bl_value args, bl_value varied, double tolerance) {
    bl_value g = function_with_state(run_varied, PACK(partial, f, args, varied));
    bl_value at = varied_point(args, varied);
    bl_value recorded = BL_CALL(bl_vjp(g), at);
    TRY(recorded);
    bool precise = all_double(at) && all_double(bl_at(recorded, 0));
    tolerance = fmax(tolerance, precise ? 1e-5 : 3e-2);
    double phase = 0, scale = tolerance;
    bl_value along = tree_map(at, direction, &phase);
    bl_value expected = central_difference(g, at, along, precise ? 1e-6 : 2e-3);
    bl_value cotangent = tree_map(expected, direction, &phase);
    bl_value gradient = BL_CALL(bl_at(recorded, 1), cotangent);
    TRY(gradient);
    double actual = inner_product(gradient, along, &scale);
    double wanted = inner_product(cotangent, expected, &scale);
    if (!(fabs(actual - wanted) <= tolerance * scale))
        return format_string("reverse mode gives a slope of %.6g instead of %.6g", actual, wanted);
    bl_value how =
        compare_trees(bl_at(BL_CALL(bl_jvp(g), BL_TUPLE(at), along), 1), expected, tolerance);
    return is_none(how) || bl_failed(how) ? how
                                          : format_string("forward mode's %s", bl_as_string(how));
}

/* A level just inside a vjp, which checks each call on tracked tensors by itself. */
typedef struct finder_level {
    level base;
    struct search {
        bl_value f, args, varied;
        double tolerance;
        bl_value culprit; /* a retained string */
    } *search;
} finder_level;

static bl_value is_tracked(bl_value leaf, void *tracker) {
    return bl_bool(derivative_tracks(tracker, leaf));
}

static bl_value compare_alone(void *context) {
    const struct search *call = context;
    return compare_modes(call->f, bl_stop_gradient(plain_tensors(call->args)), call->varied,
                         call->tolerance);
}

/* None, unless this is the first call that differs. */
static bl_value try_call(finder_level *self, bl_value f, bl_value args) {
    bl_value varied = bl_tree_leaves(tree_map(args, is_tracked, self->base.parent));
    bool tracked = false;
    for (size_t i = 0; i < item_count(varied); i++)
        tracked |= bl_as_int(items_of(varied)[i]) != 0;
    if (!tracked || !is_none(self->search->culprit))
        return BL_NONE;
    bl_value how =
        run_unseen(compare_alone, &(struct search){f, args, varied, self->search->tolerance});
    return bl_failed(how) ? BL_NONE : how;
}

static void accuse(finder_level *self, const char *call, bl_value how) {
    self->search->culprit = value_retain(format_string("%s, where %s", call, bl_as_string(how)));
}

static void see_function(level *base, bl_value f, bl_value args) {
    bl_value how = try_call((finder_level *)base, f, args);
    if (!is_none(how))
        accuse((finder_level *)base,
               bl_as_string(
                   format_string("a function with custom rules, called on %s", describe(args))),
               how);
}

static bl_value see_op(level *base, const op_record *op, const bl_value *args) {
    bl_value how = op_draws(op, args) || op_is(op, UNINITIALISED)
                       ? BL_NONE
                       : try_call((finder_level *)base, op_function(op),
                                  bl_tuple((size_t)op->param_count, args));
    if (!is_none(how))
        accuse((finder_level *)base, describe_call(op, args), how);
    return dispatch_below(base, op, args);
}

static const level_type finder_type = {
    .name = "check", .run = see_op, .see_function = see_function};

static bl_value run_searching(bl_value call, void *context) {
    struct search *search = context;
    level *base;
    TRY(level_open(&finder_type, sizeof(finder_level), &base));
    ((finder_level *)base)->search = search;
    bl_value result = bl_apply(search->f, call);
    level_close(base);
    return result;
}

static bl_value widened(bl_value leaf, void *unused) {
    (void)unused;
    return is_differentiable(leaf) ? cast(leaf, is_complex(leaf) ? BL_COMPLEX128 : BL_FLOAT64)
                                   : leaf;
}

static bl_value is_varied(bl_value leaf, bl_value selected, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return bl_bool(bl_as_int(selected) && is_differentiable(leaf));
}

static bl_value varied_leaves(bl_value args, bl_value argnums) {
    bl_value positions = bl_tree_leaves(argnums), selected = BL_EMPTY;
    for (int64_t i = 0, count = (int64_t)item_count(args); i < count; i++) {
        bool named = is_default(argnums);
        for (size_t k = 0; !named && k < item_count(positions); k++)
            named = wrap_dim(bl_as_int(items_of(positions)[k]), count) == i;
        selected = tuple_append(selected, bl_bool(named));
    }
    return bl_tree_leaves(tree_map_prefix(args, selected, "argnums", is_varied, NULL));
}

bl_value check_derivatives(bl_value f, bl_value args, bl_value argnums, double tolerance) {
    if (!is_default(argnums)) {
        bl_value state = write_spec("check", f, argnums, false);
        TRY(state);
        derivative_spec spec = read_spec(state);
        TRY(select_arguments(&spec, args));
    }
    bl_value wide = tree_map(args, widened, NULL);
    bl_scope scope = bl_enter();
    args = bl_failed(bl_leave(scope, bl_apply(f, detached_copies(wide)))) ? args : wide;
    bl_value varied = varied_leaves(args, argnums), how = compare_modes(f, args, varied, tolerance);
    if (is_none(how) || bl_failed(how))
        return how;
    struct search search = {f, .tolerance = tolerance, .culprit = BL_NONE};
    bl_value at = varied_point(args, varied);
    BL_CALL(bl_vjp(function_with_state(run_varied,
                                       PACK(partial, bl_fn(run_searching, &search), args, varied))),
            at);
    bl_value error =
        is_none(search.culprit)
            ? fail("check: the derivative differs from finite differences: %s. No single op "
                   "differs, so look for values that are read on the host or made under no_grad",
                   bl_as_string(how))
            : fail("check: the derivative differs from finite differences: %s. The first op that "
                   "differs is %s",
                   bl_as_string(how), bl_as_string(search.culprit));
    value_release(search.culprit);
    return error;
}
