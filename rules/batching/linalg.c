/* Decompositions, solvers and functions of matrices. libtorch's take stacks of matrices already. */
#include "kinds.h"

#include "vmap/batch_level.h"

#include <string.h>

/* How many trailing dims of an argument belong to one problem. */
static int64_t problem_rank(const batch_call *c, const char *name) {
    for (int i = 1; i < 3; i++) {
        if (c->rule->names[i] &&
            op_param_index(c->op, c->rule->names[i]) == op_param_index(c->op, name)) {
            return c->rule->numbers[0];
        }
    }
    return 2;
}

/* The batch as one more stack dim. Some kernels factorise the transpose of a contiguous matrix,
 * which their derivatives rely on, so a stack is contiguous if its examples are. */
static bl_value stacked(const batch_call *c, const char *name) {
    bool keep_layout = takes(c, "A") && meta_of(example(c, name)).contiguous;
    return keep_layout ? bl_contiguous(batched(c, name)) : batched(c, name);
}

static bl_value over_matrices(batch_call *c) {
    for (int i = 0; i < c->op->param_count; i++) {
        if (is_tensor(c->args[i])) {
            c->args[i] = stacked(c, c->op->params[i].name);
        }
    }
    return fit(c, forward(c));
}

/* The kernel views all stack dims as one, which fails if the batch lies between them in memory. */
static bl_value matrix_exp(batch_call *c) {
    set_arg(c, "self", bl_contiguous(arg(c, "self")));
    return over_matrices(c);
}

/* A solver that broadcasts steps through the matrices by the stride of dim -3, even if that dim has
 * size 1 and so any stride. A column-major copy, which it would need anyway, has the right one. */
static bl_value with_matrix_stride(bl_value x) {
    dims strides = strides_of(x);
    bool misleading = strides.count > 3 && bl_size(x, -3) == 1 &&
                      strides.at[strides.count - 3] != bl_size(x, -2) * bl_size(x, -1);
    return misleading ? bl_mT(bl_clone(bl_mT(x), "contiguous_format")) : x;
}

/* The same as over_matrices, where the arguments' own stack dims broadcast against each other. */
static bl_value over_broadcast_matrices(batch_call *c) {
    int64_t stack_rank = 0;
    for (int i = 0; i < c->op->param_count; i++) {
        if (is_tensor(c->args[i])) {
            const char *name = c->op->params[i].name;
            int64_t own = bl_rank(c->args[i]) - is_mapped(c, name) - problem_rank(c, name);
            stack_rank = own > stack_rank ? own : stack_rank;
        }
    }
    for (int i = 0; i < c->op->param_count; i++) {
        if (is_tensor(c->args[i])) {
            const char *name = c->op->params[i].name;
            c->args[i] = pad_rank(stacked(c, name), stack_rank + problem_rank(c, name));
            if (problem_rank(c, name) == 2 && strcmp(name, "A") != 0) {
                c->args[i] = with_matrix_stride(c->args[i]);
            }
        }
    }
    return fit(c, forward(c));
}

/* One shared system with every example's right-hand sides next to each other, so that it is
 * factorised once. Results after the first describe the system. */
static bl_value solve_shared(batch_call *c, const char *sides) {
    int64_t rank = bl_rank(arg(c, sides)) - 1;
    for (int i = 0; i < c->op->param_count; i++) {
        if (is_tensor(c->given[i]) && bl_rank(c->given[i]) > rank) {
            rank = bl_rank(c->given[i]);
        }
    }
    int64_t dim = takes(c, "left") && !arg_int(c, "left") ? rank - 2 : rank - 1;
    set_arg(c, sides, fold_batch(pad_rank(arg(c, sides), rank), dim));
    bl_value results = forward(c);
    TRY(results);
    bl_value folded = is_tuple(results) ? bl_at(results, 0) : results;
    bl_value solution =
        bl_reshape(split_batch(c, folded, dim), with_batch(c, expected_shape(c, 0)));
    if (!is_tuple(results)) {
        return solution;
    }
    bl_value items[OP_MAX_ARGS] = {solution};
    for (size_t i = 1; i < item_count(results); i++) {
        items[i] = items_of(results)[i];
        share_result(c, i);
    }
    return with_items(results, items);
}

static bl_value solver(batch_call *c) {
    const char *sides = c->rule->names[0];
    bool system_shared = c->mapped == UINT64_C(1) << op_param_index(c->op, sides);
    return system_shared ? solve_shared(c, sides) : over_broadcast_matrices(c);
}

/* Whether B holds vectors is decided by one example's shapes. With the batch it becomes a stack of
 * matrices of A's rank, which libtorch cannot take for anything else. */
static bl_value solve(batch_call *c) {
    dims rows = sizes_of(example(c, "A"));
    dims_remove(&rows, rows.count - 1);
    if (example_rank(c, "B") == 1 || bl_same(dims_value(&rows), bl_shape(example(c, "B")))) {
        set_arg(c, "B", bl_unsqueeze(arg(c, "B"), -1));
    }
    return solver(c);
}

/* Residuals exist only if all matrices have full rank, so the examples must agree on that. */
static bl_value lstsq(batch_call *c) {
    set_arg(c, "self", batched(c, "self"));
    set_arg(c, "b", batched(c, "b"));
    bl_value results = forward(c);
    TRY(results);
    bl_value items[4];
    for (size_t i = 0; i < COUNT_OF(items); i++) {
        bl_value result = bl_at(results, i);
        bool left_out = bl_rank(result) == 1 && bl_numel(result) == 0;
        items[i] = left_out ? expand_batch(c, result) : result;
    }
    int64_t columns = bl_size(arg(c, "self"), -1);
    bool by_svd = bl_numel(items[3]) > 0;
    if (by_svd && bl_size(arg(c, "self"), -2) > columns && bl_numel(items[1]) == 0) {
        bl_value deficient = bl_reshape(bl_lt(items[2], columns), BL_TUPLE(c->size, -1));
        TRY(require_all(bl_any(deficient, 1),
                        "the shape of the residuals differs between examples, as only "
                        "some have full rank: use the driver gelsy, which gives none"));
    }
    return with_items(results, items);
}

static bl_value check_errors(batch_call *c) {
    set_arg(c, "is_matrix", bl_bool(false));
    return forward(c);
}

/* libtorch's own definition reads the weights on the host. */
static bl_value cov(batch_call *c) {
    bl_value counts = arg(c, "fweights");
    bl_value reliabilities = arg(c, "aweights");
    if (!varies_by_example(counts) && !varies_by_example(reliabilities)) {
        return DECLINE;
    }
    bl_value weights = BL_NONE;
    if (!is_none(counts)) {
        TRY(require_all(bl_ge(counts, 0), "cov(): fweights cannot be negative"));
        weights = counts;
    }
    if (!is_none(reliabilities)) {
        TRY(require_all(bl_ge(reliabilities, 0), "cov(): aweights cannot be negative"));
        weights = is_none(counts) ? reliabilities : bl_mul(counts, reliabilities);
    }
    bl_value total = bl_sum(weights);
    TRY(require_all(bl_ne(total, 0), "cov(): weights sum to zero, can't be normalized"));
    bl_value x = bl_atleast_2d(arg(c, "self"));
    bl_value mean = bl_div(bl_sum(bl_mul(x, weights), BL_TUPLE(1), bl_bool(true)), total);
    bl_value centred = bl_sub(x, mean);
    bl_value lost = arg(c, "correction");
    if (!is_none(reliabilities)) {
        lost = bl_div(bl_mul(bl_sum(bl_mul(weights, reliabilities)), lost), total);
    }
    bl_value scatter = bl_mm(centred, bl_mH(bl_mul(centred, weights)));
    return bl_squeeze(bl_div(scatter, bl_clamp_min(bl_sub(total, lost), 0)));
}

/* clang-format off */
#define OVER_MATRICES CUSTOM(over_matrices)
/* The named arguments have one number for each matrix. */
#define OVER_MATRICES_AND_NUMBERS(...) {.run = over_broadcast_matrices, .names = {NULL, __VA_ARGS__}}
/* Linear in the matrix `sides`. `vector` has a vector for each matrix, if it is not NULL. */
#define SOLVER(sides, vector) {.run = solver, .names = {sides, vector}, .numbers = {1}}
/* clang-format on */

static const batching_entry table[] = {
    {"linalg_cholesky_ex", OVER_MATRICES},
    {"cholesky", OVER_MATRICES},
    {"cholesky_inverse", OVER_MATRICES},
    {"linalg_inv_ex", OVER_MATRICES},
    {"linalg_lu", OVER_MATRICES},
    {"linalg_lu_factor_ex", OVER_MATRICES},
    {"lu_unpack", OVER_MATRICES},
    {"linalg_ldl_factor_ex", OVER_MATRICES},
    {"linalg_qr", OVER_MATRICES},
    {"geqrf", OVER_MATRICES},
    {"linalg_householder_product", OVER_MATRICES},
    {"linalg_polar", OVER_MATRICES},
    {"linalg_eig", OVER_MATRICES},
    {"_linalg_eigvals", OVER_MATRICES},
    {"_linalg_eigh", OVER_MATRICES},
    {"_linalg_svd", OVER_MATRICES},
    {"_linalg_det", OVER_MATRICES},
    {"_linalg_slogdet", OVER_MATRICES},
    {"linalg_matrix_exp", CUSTOM(matrix_exp)},
    {"linalg_matrix_sqrth", OVER_MATRICES},
    {"_cholesky_solve_helper", OVER_MATRICES},
    {"linalg_pinv.atol_rtol_tensor", OVER_MATRICES_AND_NUMBERS("atol", "rtol")},
    {"cholesky_solve", SOLVER("self", NULL)},
    {"triangular_solve", SOLVER("self", NULL)},
    {"linalg_solve_triangular", SOLVER("B", NULL)},
    {"linalg_lu_solve", SOLVER("B", "pivots")},
    {"linalg_ldl_solve", SOLVER("B", "pivots")},
    {"ormqr", SOLVER("input3", "input2")},
    {"_linalg_solve_ex", {.run = solve, .names = {"B"}}},
    {"linalg_lstsq", CUSTOM(lstsq)},
    {"linalg_cross", ALONG_DIM("dim")},
    {"_linalg_check_errors", CUSTOM(check_errors)},
    {"cov", DEFINED_AS(cov)},
};
BATCHING_RULES(table);
