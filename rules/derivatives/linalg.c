/* Products and solvers. The formulas of det, slogdet and solve take their saved LU factors for
 * constants, so beyond the first order these ops go through a differentiable factorisation. */
#include "kinds.h"

#include <math.h>
#include <string.h>

/* The diagonal of U, whose product is the determinant up to the sign of the row swaps. */
static bl_value pivots_of(bl_value factors) {
    return bl_diagonal(bl_at(factors, 0), 0, -2, -1);
}

static bl_value swap_sign(bl_value factors) {
    bl_value rows = bl_at(factors, 1);
    bl_value swaps = bl_sum(bl_ne(rows, bl_cumsum(bl_ones_like(rows), -1)), BL_TUPLE(-1));
    return bl_rsub(bl_remainder(swaps, 2), 1, 2);
}

static bl_value det_of(bl_value matrices) {
    bl_value factors = bl_linalg_lu_factor_ex(matrices);
    return bl_mul(bl_prod(pivots_of(factors), -1), swap_sign(factors));
}

/* Up to 3 x 3, by Leibniz's formula. */
static bl_value small_det(bl_value matrices) {
    if (bl_size(matrices, -1) < 2) {
        return bl_prod(bl_flatten(matrices, -2), -1);
    }
    bl_value rows = bl_unbind(matrices, -2), first = bl_at(rows, 0), second = bl_at(rows, 1);
    if (item_count(rows) == 3) {
        return bl_sum(bl_mul(first, bl_linalg_cross(second, bl_at(rows, 2))), BL_TUPLE(-1));
    }
    bl_value terms = bl_unbind(bl_mul(first, bl_flip(second, BL_TUPLE(-1))), -1);
    return bl_sub(bl_at(terms, 0), bl_at(terms, 1));
}

/* What adds `size` to the singular value at `place`, if that is much smaller; else zeros. */
static bl_value lift_of(bl_value svd, int64_t place, bl_value size) {
    bl_value regular = bl_gt(bl_select(bl_at(svd, 1), -1, place), bl_mul(size, 1e-3));
    bl_value left = bl_mul(bl_select(bl_at(svd, 0), -1, place),
                           bl_unsqueeze(bl_masked_fill(size, regular, 0), -1));
    return bl_mul(bl_unsqueeze(left, -1), bl_unsqueeze(bl_select(bl_at(svd, 2), -2, place), -2));
}

/* The factors of a singular matrix have no derivative. But a determinant is affine in an update of
 * rank one, so it is the mean of four in which the two smallest singular values are moved up and
 * down. That leaves NaN where the rank falls short by three or more. */
static bl_value det_by_factors(op_call *c) {
    bl_value matrices = arg(c, "A");
    if (bl_size(matrices, -1) <= 3) {
        return small_det(matrices);
    }
    bl_value svd = bl_linalg_svd(bl_nan_to_num(constant(c, "A"), 0, 0, 0));
    bl_value size = bl_select(bl_at(svd, 1), -1, -3);
    bl_value last = lift_of(svd, -1, size), next = lift_of(svd, -2, size);
    bl_value half = bl_stack(BL_TUPLE(bl_add(last, next), bl_sub(last, next)));
    return bl_mean(det_of(bl_add(matrices, bl_cat(BL_TUPLE(half, bl_neg(half))))), BL_TUPLE(0));
}

static bl_value det_with_own_value(op_call *c) {
    bl_value det = det_by_factors(c);
    return bl_where(bl_isfinite(det), bl_add(plain_result(c, 0), variation(det)),
                    plain_result(c, 0));
}

/* libtorch's tangent at a singular matrix is zero, while its gradient there is right. */
static bl_value det(op_call *c) {
    return when_nested(c) ? derive_by_definition(c) : derive_by_transposing(c);
}

static bl_value slogdet(op_call *c) {
    bl_value factors = bl_linalg_lu_factor_ex(arg(c, "A"));
    bl_value pivots = pivots_of(factors);
    return BL_TUPLE(bl_mul(bl_prod(bl_sgn(pivots), -1), swap_sign(factors)),
                    bl_sum(bl_log(bl_abs(pivots)), BL_TUPLE(-1)));
}

static bl_value solve(op_call *c) {
    bl_value factors = bl_linalg_lu_factor_ex(arg(c, "A"));
    bool vectors = bl_rank(plain_result(c, 0)) < bl_rank(arg(c, "A"));
    bl_value sides = vectors ? bl_unsqueeze(arg(c, "B"), -1) : arg(c, "B");
    return bl_linalg_lu_solve(bl_at(factors, 0), bl_at(factors, 1), sides, arg(c, "left"));
}

static bl_value eigenvalues(op_call *c) {
    return bl_at(bl_linalg_eig(arg(c, "self")), 0);
}

/* The derivative of a decomposition's values needs its vectors. */
static bool leaves_out_vectors(const op_call *c) {
    if (takes(c, "mode")) {
        return strcmp(bl_as_string(arg(c, "mode")), "r") == 0;
    }
    return !arg_int(c, "compute_uv");
}

static bl_value with_vectors(op_call *c) {
    if (takes(c, "mode")) {
        set_arg(c, "mode", bl_string("reduced"));
    } else {
        set_arg(c, "compute_uv", bl_bool(true));
        set_arg(c, "full_matrices", bl_bool(false));
    }
    return BL_TUPLE(BL_NONE, bl_at(forward(c), 1));
}

/* The forward formula of eigenvectors divides by each eigenvalue's gap to itself, and overwrites
 * the result. Its own backward would give NaN. */
static bool in_nested_forward_mode(const op_call *c) {
    return in_forward_mode(c) && when_nested(c);
}

static bool eigh_needs_help(const op_call *c) {
    return !arg_int(c, "compute_v") || in_nested_forward_mode(c);
}

static bl_value eigh(op_call *c) {
    if (arg_int(c, "compute_v")) {
        return derive_by_transposing(c);
    }
    set_arg(c, "compute_v", bl_bool(true));
    bl_value results = forward(c);
    return BL_TUPLE(bl_at(results, 0), bl_new_empty(bl_at(results, 1), BL_TUPLE(0)));
}

static bool needs_inverse(const op_call *c) {
    return has_arg(c, "p") && !(is_number(arg(c, "p")) && fabs(arg_float(c, "p")) == 2);
}

/* This composite and the next overwrite results that their backward needs. */
static bl_value condition_number(op_call *c) {
    bl_value inverse = bl_at(bl_linalg_inv_ex(arg(c, "self")), 0);
    bl_value product = bl_mul(bl_linalg_matrix_norm(arg(c, "self"), arg(c, "p")),
                              bl_linalg_matrix_norm(inverse, arg(c, "p")));
    return bl_where(bl_isfinite(plain_result(c, 0)), product, plain_result(c, 0));
}

static bl_value vander(op_call *c) {
    int64_t count = bl_size(plain_result(c, 0), 1);
    bl_value powers = bl_slice(bl_linalg_vander(arg(c, "x"), count > 2 ? count : 2), 1, 0, count);
    return arg_int(c, "increasing") ? powers : bl_flip(powers, BL_TUPLE(1));
}

static bl_value cholesky_solve(op_call *c) {
    return bl_cholesky_solve(arg(c, "self"), arg(c, "A"), arg(c, "upper"));
}

static bl_value addmm_activation(op_call *c) {
    bl_value sum = forward_to(c, "addmm");
    return arg_int(c, "use_gelu") ? bl_gelu(sum) : bl_relu(sum);
}

/* cov's kernel branches on what the weights sum to. */
static bool weights_vary(const op_call *c) {
    return varies_by_example(arg(c, "fweights")) || varies_by_example(arg(c, "aweights"));
}

/* libtorch takes five recorded steps for a dense layer on one vector, which is what an example
 * usually is. Their overhead is most of a small model's time. */
static bool is_layer_on_vector(const op_call *c) {
    bl_value input = arg(c, "input"), bias = arg(c, "bias");
    return !beyond_plain_reverse(c) && is_floating(input) && bl_rank(input) == 1 &&
           meta_of(arg(c, "weight")).rank == 2 && meta_of(arg(c, "weight")).dense &&
           (is_none(bias) || (bl_rank(bias) == 1 && dtype_code(bias) == dtype_code(input)));
}

static bl_value layer_forward(void *call) {
    const op_call *c = call;
    return BL_TUPLE(BL_TUPLE(forward(c)), BL_TUPLE(arg(c, "input"), arg(c, "weight")));
}

static bl_value layer_pullback(bl_value saved, bl_value args) {
    bl_value cotangent = bl_at(bl_at(args, 0), 0);
    const bl_value *needed = items_of(bl_at(args, 1));
    if (is_none(cotangent)) {
        return BL_TUPLE(BL_NONE, BL_NONE, BL_NONE);
    }
    return BL_TUPLE(bl_as_int(needed[0]) ? bl_linear(cotangent, bl_t(bl_at(saved, 1))) : BL_NONE,
                    bl_as_int(needed[1]) ? bl_outer(cotangent, bl_at(saved, 0)) : BL_NONE,
                    cotangent);
}

static bl_value layer_on_vector(op_call *c) {
    return with_pullback(c, 3, layer_forward, layer_pullback);
}

/* libtorch's forward formulas want a tangent for a sparse factor, which is always a constant here.
 */
static bool has_sparse_factor(const op_call *c) {
    const bl_value *factors = c->op->param_count > 2 ? c->args + 1 : c->args;
    return in_forward_mode(c) && !(meta_of(factors[0]).dense && meta_of(factors[1]).dense) &&
           (factors == c->args || meta_of(c->args[0]).dense);
}

/* The op is linear in its dense arguments together. */
static bl_value product_of_tangents(op_call *c) {
    for (int i = 0; i < c->op->param_count; i++) {
        if (is_tensor(c->args[i]) && meta_of(c->args[i]).dense) {
            bl_value own = tangent(c, c->op->params[i].name);
            c->args[i] = is_none(own) || meta_of(own).zero ? bl_zeros_like(c->args[i]) : own;
        }
    }
    return forward(c);
}

static const derivative_entry table[] = {
    {"mm", TANGENT(has_sparse_factor, product_of_tangents)},
    {"mv", TANGENT(has_sparse_factor, product_of_tangents)},
    {"bmm", TANGENT(has_sparse_factor, product_of_tangents)},
    {"addmm", TANGENT(has_sparse_factor, product_of_tangents)},
    {"addmv", TANGENT(has_sparse_factor, product_of_tangents)},
    {"_sparse_addmm", TANGENT(has_sparse_factor, product_of_tangents)},
    {"linear", REPLACED(is_layer_on_vector, layer_on_vector)},
    {"cov", DEFINED_AS_BATCHED(weights_vary)},
    {"_linalg_det", {beyond_plain_reverse, det, det_with_own_value, NULL}},
    {"_linalg_slogdet", DEFINED(when_nested, slogdet)},
    {"_linalg_solve_ex", DEFINED(when_nested, solve)},
    {"_linalg_eigvals", DEFINED(always, eigenvalues)},
    {"_cholesky_solve_helper", DEFINED(always, cholesky_solve)},
    {"_addmm_activation", DEFINED(always, addmm_activation)},
    {"_compute_linear_combination", DEFINED_AS_BATCHED(always)},
    {"_linalg_svd", DEFINED(leaves_out_vectors, with_vectors)},
    {"linalg_qr", DEFINED(leaves_out_vectors, with_vectors)},
    {"_linalg_eigh", REPLACED(eigh_needs_help, eigh)},
    {"linalg_eig", TRANSPOSED_IF(in_nested_forward_mode)},
    {"linalg_householder_product", TRANSPOSED_IF(in_nested_forward_mode)},
    {"linalg_cond", DEFINED(needs_inverse, condition_number)},
    {"linalg_cond.p_str", DEFINED(needs_inverse, condition_number)},
    {"vander", DEFINED(always, vander)},
    {"cholesky", TRANSPOSED},
    {"cholesky_inverse", TRANSPOSED},
    {"triangular_solve", TRANSPOSED},
    {"ormqr", TRANSPOSED},
    {"_grouped_mm", TRANSPOSED},
};
DERIVATIVE_RULES(table);
