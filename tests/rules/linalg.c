#include "tests/support/support.h"

FUNCTION(product_viewed_flat) {
    return bl_view(bl_matmul(ARG(0), ARG(1)), BL_TUPLE(-1));
}

TEST_ROUNDS(products_can_be_viewed_as_in_the_loop, 3) {
    bl_value shared_left[] = {RANDOM(2, 3), RANDOM(4, 2, 3), RANDOM(2, 1)};
    bl_value mapped_right[] = {RANDOM(5, 3, 4), RANDOM(5, 4, 3, 2), bl_mT(RANDOM(5, 4, 1))};
    assert_matches_loop(FN(product_viewed_flat), BL_TUPLE(BL_NONE, 0),
                        BL_TUPLE(shared_left[_i], mapped_right[_i]));
}

FUNCTION(addmm_without_self) {
    return bl_addmm(ARG(0), ARG(1), ARG(2), 0);
}

TEST(a_beta_of_zero_ignores_nan) {
    bl_value nans = bl_div(f64("[[[0]], [[0]]]"), 0);
    bl_value f = bl_vmap(FN(addmm_without_self), .in_dims = BL_TUPLE(0, BL_NONE, BL_NONE));
    assert_close(BL_CALL(f, nans, f64("[[1, 2]]"), f64("[[3], [4]]")), f64("[[[11]], [[11]]]"));
}

TEST(the_batch_is_no_missing_matrix_dim) {
    assert_fails(BL_CALL(bl_vmap(bl_op("linalg_inv")), RANDOM(3, 3)), "at least 2 dimensions");
    assert_fails(BL_CALL(bl_vmap(bl_op("mm")), RANDOM(3, 3), RANDOM(3, 3)), "matrix");
}

TEST(a_later_example_that_cannot_be_factorised_is_an_error) {
    bl_value matrices = f64("[[[2, 0], [0, 2]], [[1, 1], [1, 1]]]");
    assert_fails(BL_CALL(bl_vmap(bl_op("linalg_inv")), matrices), "singular");
    assert_fails(BL_CALL(bl_vmap(bl_op("linalg_solve")), matrices, RANDOM(2, 2)), "singular");
    assert_fails(BL_CALL(bl_vmap(bl_op("linalg_cholesky")), matrices), "positive-definite");
}

TEST_ROUNDS(solve_tells_vectors_from_matrices_by_one_example, 3) {
    /* With a batch as large as the matrices, the stacked shapes fit either reading. */
    bl_value dims[] = {BL_TUPLE(0, BL_NONE), BL_TUPLE(BL_NONE, 0), BL_TUPLE(0, 0)};
    bl_value systems = _i == 1 ? RANDOM(3, 3) : RANDOM(3, 3, 3);
    assert_matches_loop(bl_op("linalg_solve"), dims[_i], BL_TUPLE(systems, RANDOM(3, 3)));
}

FUNCTION(residuals) {
    return bl_at(bl_linalg_lstsq(ARG(0), ARG(1), BL_NONE, "gelsd"), 1);
}

TEST(least_squares_residuals_need_agreement_on_rank) {
    bl_value sides = f64("[[1, 3], [1, 3]]");
    assert_close(BL_CALL(bl_vmap(FN(residuals)), f64("[[[1], [1]], [[1], [0]]]"), sides),
                 f64("[[2], [9]]"));
    assert_fails(BL_CALL(bl_vmap(FN(residuals)), f64("[[[1], [1]], [[0], [0]]]"), sides),
                 "full rank");
}

FUNCTION(weighted_covariance) {
    return bl_cov(ARG(0), 1, ARG(1));
}

FUNCTION(inverse_stft) {
    return bl_istft(ARG(0), 4, 2, 4, ARG(1));
}

TEST(checks_on_values_cover_later_examples) {
    assert_fails(BL_CALL(bl_vmap(FN(weighted_covariance)), RANDOM(2, 2), i64("[[1, 2], [3, -1]]")),
                 "negative");
    bl_value spectra = bl_randn(BL_TUPLE(2, 3, 4), BL_COMPLEX128);
    assert_fails(BL_CALL(bl_vmap(FN(inverse_stft)), spectra, f64("[[1, 1, 1, 1], [0, 1, 0, 1]]")),
                 "envelope");
}
