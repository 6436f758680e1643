/* Small factorisations and solves, unrolled. Each lane picks its own pivots, by `where`. */
#include "kinds.h"

#include <string.h>

enum { LARGEST_ORDER = 8 };

typedef struct matrix {
    int64_t order;
    scalar at[LARGEST_ORDER][LARGEST_ORDER];
} matrix;

/* P A = L U, with L's diagonal of ones left out. */
typedef struct factors {
    matrix lu;
    scalar swaps[LARGEST_ORDER]
                [LARGEST_ORDER]; /* [k][i]: whether step k exchanged row i with row k */
    scalar sign,
        info; /* of the permutation; and the first pivot that is zero, counted from 1, or 0 */
} factors;

static void swap_if(region *r, scalar condition, scalar *a, scalar *b) {
    scalar first = *a;
    *a = LANE(r, "where(a, b, c)", condition, *b, first);
    *b = LANE(r, "where(a, b, c)", condition, first, *b);
}

static void choose_pivot(region *r, factors *f, int64_t k) {
    int64_t n = f->lu.order;
    scalar best = LANE(r, "abs(a)", f->lu.at[k][k]), row = lane_number(r, (double)k);
    for (int64_t i = k + 1; i < n; i++) {
        row = LANE(r, "where(a < abs(b), c, d)", best, f->lu.at[i][k], lane_number(r, (double)i),
                   row);
        best = LANE(r, "where(a < abs(b), abs(b), a)", best, f->lu.at[i][k]);
    }
    for (int64_t i = k + 1; i < n; i++) {
        f->swaps[k][i] = LANE(r, "a == b", row, lane_number(r, (double)i));
        f->sign = LANE(r, "where(a, -b, b)", f->swaps[k][i], f->sign);
        for (int64_t j = 0; j < n; j++)
            swap_if(r, f->swaps[k][i], &f->lu.at[k][j], &f->lu.at[i][j]);
    }
}

static factors factorised(region *r, const matrix *a) {
    factors f = {*a, .sign = lane_number(r, 1), .info = lane_number(r, 0)};
    for (int64_t k = 0; k < a->order; k++) {
        choose_pivot(r, &f, k);
        f.info = LANE(r, "where((a == 0) * (b == 0), c, b)", f.lu.at[k][k], f.info,
                      lane_number(r, (double)k + 1));
        for (int64_t i = k + 1; i < a->order; i++) {
            f.lu.at[i][k] = LANE(r, "a / where(b == 0, 1, b)", f.lu.at[i][k], f.lu.at[k][k]);
            for (int64_t j = k + 1; j < a->order; j++)
                f.lu.at[i][j] = LANE(r, "a - b * c", f.lu.at[i][j], f.lu.at[i][k], f.lu.at[k][j]);
        }
    }
    return f;
}

static void substitute(region *r, const matrix *a, bool is_upper, bool is_unit, scalar *x) {
    for (int64_t step = 0, n = a->order; step < n; step++) {
        int64_t i = is_upper ? n - 1 - step : step;
        for (int64_t j = is_upper ? i + 1 : 0; j < (is_upper ? n : i); j++)
            x[i] = LANE(r, "a - b * c", x[i], a->at[i][j], x[j]);
        x[i] = is_unit ? x[i] : LANE(r, "a / b", x[i], a->at[i][i]);
    }
}

static void solve_by(region *r, const factors *f, scalar *x) {
    for (int64_t k = 0; k < f->lu.order; k++)
        for (int64_t i = k + 1; i < f->lu.order; i++)
            swap_if(r, f->swaps[k][i], &x[k], &x[i]);
    substitute(r, &f->lu, false, true, x);
    substitute(r, &f->lu, true, false, x);
}

/* Problems: a space [..., rows, columns], with a matrix for each point of the leading dims.
 * --------- */

typedef struct problems {
    lane_space space;
    int64_t order;
    const scalar *matrices;
    scalar *results[2]; /* room for arrays of the space */
} problems;

/* `vectors` is NULL, or has a row of the same length for each problem. */
static bool lay_out(region *r, problems *job, strided matrices, const strided *vectors) {
    strided shape = vectors ? *vectors : matrices, operands[] = {matrices, shape};
    job->order = matrices.sizes[matrices.rank - 1];
    for (int d = 0; d < matrices.rank; d++)
        if (matrices.sizes[d] > 1)
            shape.sizes[shape.rank - matrices.rank + d] = matrices.sizes[d];
    bool checks = takes(r->node, "check_errors") && arg_int(r->node, "check_errors");
    if (checks || !is_all_real(r) || job->order > LARGEST_ORDER ||
        !lane_space_over(r, &job->space, &shape, 3U << (shape.rank - 2), 2, operands))
        return false;
    for (size_t i = 0; i < COUNT_OF(job->results); i++)
        if (!(job->results[i] = new_scalars(job->space.count)))
            return false;
    job->matrices = lane_read(r, &job->space, matrices);
    return job->matrices;
}

static matrix matrix_at(const problems *job, int64_t first) {
    matrix a = {job->order};
    for (int64_t i = 0; i < a.order; i++)
        memcpy(a.at[i], job->matrices + first + i * a.order, (size_t)a.order * sizeof(scalar));
    return a;
}

/* Sets a result that is one number for each problem. */
static void set_number(problems *job, size_t result, int64_t first, scalar value) {
    for (int64_t i = 0; i < job->order * job->order; i++)
        job->results[result][first + i] = value;
}

static bool write_numbers(region *r, const problems *job, size_t result, size_t index,
                          int missing_dims) {
    strided x = lane_result(r, index);
    for (int d = 0; d < missing_dims; d++)
        x = view_unsqueezed(x, x.rank);
    return !lane_result_is_used(r, index) || lane_write(r, &job->space, x, job->results[result]);
}

/* libtorch's factors are of the matrix or of its transpose, by its layout and version. */
static bool needs_factors(const region *r, size_t first) {
    return lane_result_is_used(r, first) || lane_result_is_used(r, first + 1);
}

/* [..., N, K] -> [..., K, 1, N]: a problem for each column. */
static strided by_column(strided x, bool is_left) {
    return view_unsqueezed(is_left ? view_transposed(x, x.rank - 2, x.rank - 1) : x, x.rank - 1);
}

typedef struct linear_systems {
    problems job;
    strided solutions;
} linear_systems;

/* Leaves the right-hand sides in the first row of each problem's first result. */
static bool lay_out_systems(region *r, linear_systems *all, strided a, strided b, bool is_vector) {
    bool is_left = arg_int(r->node, "left");
    strided x = lane_result(r, 0);
    if (is_vector && !is_left)
        return false;
    b = is_vector ? view_unsqueezed(b, b.rank) : b;
    x = is_vector ? view_unsqueezed(x, x.rank) : x;
    strided sides = by_column(view_expanded(b, &x), is_left);
    all->solutions = by_column(x, is_left);
    a = view_unsqueezed(is_left ? a : view_transposed(a, a.rank - 2, a.rank - 1), a.rank - 2);
    return lay_out(r, &all->job, a, &sides) &&
           (all->job.results[0] = lane_read(r, &all->job.space, sides));
}

static void repeat_first_row(problems *job, int64_t first) {
    for (int64_t i = job->order; i < job->order * job->order; i++)
        job->results[0][first + i] = job->results[0][first + i - job->order];
}

static bool solve(region *r) {
    strided a = lane_argument(r, 0), b = lane_argument(r, 1);
    bool is_vector =
        b.rank == 1 ||
        (b.rank == a.rank - 1 && memcmp(a.sizes, b.sizes, (size_t)b.rank * sizeof *b.sizes) == 0);
    linear_systems all;
    problems *job = &all.job;
    if (needs_factors(r, 1) || !lay_out_systems(r, &all, a, b, is_vector))
        return false;
    for (int64_t first = 0; first < job->space.count; first += job->order * job->order) {
        matrix own = matrix_at(job, first);
        factors f = factorised(r, &own);
        solve_by(r, &f, job->results[0] + first);
        repeat_first_row(job, first);
        set_number(job, 1, first, f.info);
    }
    return lane_write(r, &job->space, all.solutions, job->results[0]) &&
           write_numbers(r, job, 1, 3, 3);
}

static bool solve_triangular(region *r) {
    linear_systems all;
    problems *job = &all.job;
    if (!lay_out_systems(r, &all, lane_argument(r, 0), lane_argument(r, 1), false))
        return false;
    for (int64_t first = 0; first < job->space.count; first += job->order * job->order) {
        matrix own = matrix_at(job, first);
        substitute(r, &own, arg_int(r->node, "upper") == arg_int(r->node, "left"),
                   arg_int(r->node, "unitriangular"), job->results[0] + first);
        repeat_first_row(job, first);
    }
    return lane_write(r, &job->space, all.solutions, job->results[0]);
}

static bool inverse(region *r) {
    problems job;
    if (!lay_out(r, &job, lane_argument(r, 0), NULL))
        return false;
    for (int64_t first = 0, n = job.order; first < job.space.count; first += n * n) {
        matrix own = matrix_at(&job, first);
        factors f = factorised(r, &own);
        for (int64_t i = 0; i < n * n; i++)
            job.results[0][first + i] = lane_number(r, i % (n + 1) == 0);
        for (int64_t column = 0; column < n; column++)
            solve_by(r, &f, job.results[0] + first + column * n);
        set_number(&job, 1, first, f.info);
    }
    strided result = lane_result(r, 0);
    return lane_write(r, &job.space, view_transposed(result, result.rank - 2, result.rank - 1),
                      job.results[0]) &&
           write_numbers(r, &job, 1, 1, 2);
}

/* With the rule's text, the sign and the logarithm. */
static bool determinant(region *r) {
    bool is_logarithm = r->rule->text;
    problems job;
    if (needs_factors(r, 1 + is_logarithm) || !lay_out(r, &job, lane_argument(r, 0), NULL))
        return false;
    for (int64_t first = 0; first < job.space.count; first += job.order * job.order) {
        matrix own = matrix_at(&job, first);
        factors f = factorised(r, &own);
        scalar product = f.sign, logarithm = lane_number(r, 0);
        for (int64_t k = 0; k < job.order; k++) {
            product =
                LANE(r, is_logarithm ? "a * ((0 < b) - (b < 0))" : "a * b", product, f.lu.at[k][k]);
            logarithm = LANE(r, "a + log(abs(b))", logarithm, f.lu.at[k][k]);
        }
        set_number(&job, 0, first, product);
        set_number(&job, 1, first, logarithm);
    }
    return write_numbers(r, &job, 0, 0, 2) && (!is_logarithm || write_numbers(r, &job, 1, 1, 2));
}

/* What LAPACK leaves of a matrix that is not positive definite is not specified. */
static bool cholesky(region *r) {
    strided a = lane_argument(r, 0), result = lane_result(r, 0);
    if (arg_int(r->node, "upper")) {
        a = view_transposed(a, a.rank - 2, a.rank - 1);
        result = view_transposed(result, a.rank - 2, a.rank - 1);
    }
    problems job;
    if (!lay_out(r, &job, a, NULL))
        return false;
    for (int64_t first = 0, n = job.order; first < job.space.count; first += n * n) {
        scalar *lower = job.results[0] + first, info = lane_number(r, 0);
        for (int64_t i = 0; i < n; i++) {
            for (int64_t j = 0; j < n; j++) {
                scalar rest = job.matrices[first + i * n + j];
                for (int64_t k = 0; j <= i && k < j; k++)
                    rest = LANE(r, "a - b * c", rest, lower[i * n + k], lower[j * n + k]);
                if (j == i)
                    info = LANE(r, "where((b == 0) * ((0 < a) == 0), c, b)", rest, info,
                                lane_number(r, (double)i + 1));
                lower[i * n + j] = j > i    ? lane_number(r, 0)
                                   : j == i ? LANE(r, "sqrt(a)", rest)
                                            : LANE(r, "a / b", rest, lower[j * n + j]);
            }
        }
        set_number(&job, 1, first, info);
    }
    return lane_write(r, &job.space, result, job.results[0]) && write_numbers(r, &job, 1, 1, 2);
}

static bool check_errors(region *r) {
    strided info = lane_argument(r, 0);
    lane_space space;
    const scalar *scalars =
        lane_space_over(r, &space, &info, 0, 1, &info) ? lane_read(r, &space, info) : NULL;
    for (int64_t i = 0; scalars && i < space.count; i++)
        draft_check(&r->code, scalars[i]);
    return scalars;
}

/* clang-format off */
static const lane_entry table[] = {
    {"_linalg_solve_ex",        {solve}},
    {"linalg_solve_triangular", {solve_triangular}},
    {"linalg_inv_ex",           {inverse}},
    {"_linalg_det",             {determinant}},
    {"_linalg_slogdet",         {determinant, "logarithm"}},
    {"linalg_cholesky_ex",      {cholesky}},
    {"_linalg_check_errors",    {check_errors, .checks = true}},
};
/* clang-format on */
LANE_RULES(table);
