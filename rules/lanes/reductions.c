/* Reductions over small dims, and small products. */
#include "kinds.h"

#include <math.h>

/* The BLAS is quicker for a product with more terms than this, for each lane. */
enum { LARGEST_PRODUCT = 512 };

/* A space whose last dim, or dims, are combined: `length` scalars in a row give one of the result.
 */
typedef struct reduction {
    lane_space space;
    strided x, result;
    int64_t length;
} reduction;

static bool lay_out(region *r, reduction *job, bl_value listed_dims) {
    strided x = lane_argument(r, 0), result = lane_result(r, 0);
    dims listed = dims_of(listed_dims);
    unsigned over = listed.count ? 0 : ~0U;
    for (int i = 0; i < listed.count; i++)
        over |= 1U << wrap_dim(listed.at[i], x.rank);
    int64_t order[STEP_RANK];
    int kept = 0;
    for (int d = 0; d < x.rank; d++)
        if (!(over >> d & 1))
            order[kept++] = d;
    for (int d = 0, next = kept; d < x.rank; d++)
        if (over >> d & 1)
            order[next++] = d;
    job->x = view_permuted(x, order);
    job->length = count_of(&x) / count_of(&result);
    job->result = (strided){result.buffer, x.rank};
    int64_t stride = 1;
    for (int d = x.rank; d-- > 0; stride *= job->result.sizes[d]) {
        job->result.sizes[d] = d < kept ? job->x.sizes[d] : 1;
        job->result.strides[d] = stride;
    }
    return lane_space_over(r, &job->space, &job->x, ~0U << kept, 1, &job->x);
}

/* Long runs go by halves, which keeps the rounding error of a sum small. */
static scalar combined(region *r, const char *formula, const scalar *scalars, int64_t count) {
    if (count == 1)
        return scalars[0];
    int64_t first = count > 16 ? count / 2 : count - 1;
    scalar left = combined(r, formula, scalars, first);
    return LANE(r, formula, left, combined(r, formula, scalars + first, count - first));
}

static bl_value listed_dims(const region *r) {
    return takes(r->node, "dim") ? arg(r->node, "dim") : BL_NONE;
}

/* In `after`, b is the number of elements combined. */
static bool reduce(region *r, const char *before, const char *combine, const char *after) {
    reduction job;
    scalar *scalars = lay_out(r, &job, listed_dims(r)) ? lane_read(r, &job.space, job.x) : NULL;
    for (scalar *row = scalars; scalars && row < scalars + job.space.count; row += job.length) {
        for (int64_t i = 0; i < job.length; i++)
            row[i] = LANE(r, before, row[i]);
        scalar total = LANE(r, after, combined(r, combine, row, job.length),
                            lane_number(r, (double)job.length));
        for (int64_t i = 0; i < job.length; i++)
            row[i] = total;
    }
    return scalars && lane_write(r, &job.space, job.result, scalars);
}

static bool real_reduction(region *r) {
    return is_all_real(r) && reduce(r, "a", r->rule->text, "a");
}

static bool sum(region *r) {
    bool counts =
        is_bool(r->node->args[0]) && dtype_code(lane_result_ref(r, 0)) == dtype_code(BL_INT64);
    return (counts || is_all_real(r)) && reduce(r, "a", "a + b", "a");
}

static bool mean(region *r) {
    return is_all_real(r) && reduce(r, "a", "a + b", "a / b");
}

/* With an empty list of dims, these reduce none. */
static bool truth(region *r) {
    bl_value listed = listed_dims(r);
    return is_bool(lane_result_ref(r, 0)) &&
           reduce(r, is_bool(r->node->args[0]) ? "a" : "a != 0", r->rule->text, "a") &&
           (!is_tuple(listed) || item_count(listed) > 0);
}

static bool norm(region *r) {
    double order = bl_as_float(arg(r->node, "ord"));
    if (!is_all_real(r) || bl_numel(r->node->args[0]) == bl_numel(lane_result_ref(r, 0)))
        return false;
    return order == 2   ? reduce(r, "a * a", "a + b", "sqrt(a)")
           : order == 1 ? reduce(r, "abs(a)", "a + b", "a")
                        : order == INFINITY && reduce(r, "abs(a)", "max(a, b)", "a");
}

/* The rule's text says whether a beats b. The first NaN beats all. */
static bool position_of_best(region *r) {
    reduction job;
    scalar *scalars = lane_has_real(r, r->node->args[0]) && lay_out(r, &job, listed_dims(r))
                          ? lane_read(r, &job.space, job.x)
                          : NULL;
    for (scalar *row = scalars; scalars && row < scalars + job.space.count; row += job.length) {
        scalar best = row[0], position = lane_number(r, 0);
        for (int64_t i = 1; i < job.length; i++) {
            scalar beats = LANE(r, "max(c, (a != a) * (b == b))", row[i], best,
                                LANE(r, r->rule->text, row[i], best));
            best = LANE(r, "where(a, b, c)", beats, row[i], best);
            position = LANE(r, "where(a, b, c)", beats, lane_number(r, (double)i), position);
        }
        for (int64_t i = 0; i < job.length; i++)
            row[i] = position;
    }
    return scalars && lane_write(r, &job.space, job.result, scalars);
}

/* Products ------------------------------------------------------------------------------------- */

/* The last two tensors are the factors. A third before them is added, unless its factor is 0. */
static bool product(region *r) {
    bool adds = r->node->op->param_count > 2;
    strided a = lane_argument(r, adds), b = lane_argument(r, adds + 1), result = lane_result(r, 0);
    strided addend = view_expanded(lane_argument(r, 0), adds ? &result : &a);
    if (b.rank == 1) {
        b = view_unsqueezed(b, 1);
        result = view_unsqueezed(result, result.rank);
        addend = view_unsqueezed(addend, addend.rank);
    }
    if (a.rank == 1) {
        a = view_unsqueezed(a, 0);
        result = view_unsqueezed(result, 0);
    }
    int rank = a.rank; /* the loops are [..., rows, columns, terms] */
    int64_t depth = a.sizes[rank - 1];
    a = view_unsqueezed(a, rank - 1);
    b = view_unsqueezed(view_transposed(b, rank - 2, rank - 1), rank - 2);
    strided shape = result = view_unsqueezed(result, rank);
    shape.sizes[rank] = depth;
    double beta = adds ? bl_as_float(arg(r->node, "beta")) : 0,
           alpha = adds ? bl_as_float(arg(r->node, "alpha")) : 1;
    lane_space space;
    if (!is_all_real(r) || alpha == 0 ||
        !lane_space_over(r, &space, &shape, 1U << rank, 2, (strided[]){a, b}) ||
        space.count > LARGEST_PRODUCT)
        return false;
    scalar *left = lane_read(r, &space, a), *right = lane_read(r, &space, b);
    const scalar *added = beta == 0 ? left : lane_read(r, &space, view_unsqueezed(addend, rank));
    if (!left || !right || !added)
        return false;
    for (int64_t k = 0; k < space.count; k += depth) {
        scalar total = lane_number(r, 0);
        for (int64_t i = k; i < k + depth; i++)
            total = LANE(r, "a + b * c", total, left[i], right[i]);
        total = LANE(r, beta == 0 ? "c * a" : "c * a + d * b", total, added[k],
                     lane_number(r, alpha), lane_number(r, beta));
        for (int64_t i = k; i < k + depth; i++)
            right[i] = total;
    }
    return lane_write(r, &space, result, right);
}

static bool cross(region *r) {
    strided result = lane_result(r, 0);
    int dim = (int)wrap_dim(arg_int(r->node, "dim"), result.rank), last = result.rank - 1;
    strided factors[] = {view_transposed(lane_argument(r, 0), dim, last),
                         view_transposed(lane_argument(r, 1), dim, last)};
    result = view_transposed(result, dim, last);
    lane_space space;
    if (!is_all_real(r) || !lane_space_over(r, &space, &result, 1U << last, 2, factors))
        return false;
    const scalar *a = lane_read(r, &space, factors[0]), *b = lane_read(r, &space, factors[1]);
    scalar *scalars = a && b ? new_scalars(space.count) : NULL;
    for (int64_t k = 0; scalars && k < space.count; k++) {
        int64_t i = k - k % 3 + (k + 1) % 3, j = k - k % 3 + (k + 2) % 3;
        scalars[k] = LANE(r, "a * b - c * d", a[i], b[j], a[j], b[i]);
    }
    return lane_write(r, &space, result, scalars);
}

/* clang-format off */
static const lane_entry table[] = {
    {"sum",                {sum}},
    {"sum.dim_IntList",    {sum}},
    {"mean",               {mean}},
    {"mean.dim",           {mean}},
    {"prod.dim_int",       {real_reduction, "a * b"}},
    {"amax",               {real_reduction, "max(a, b)"}},
    {"amin",               {real_reduction, "min(a, b)"}},
    {"any.dim",            {truth, "max(a, b)"}},
    {"any.dims",           {truth, "max(a, b)"}},
    {"all.dim",            {truth, "a * b"}},
    {"all.dims",           {truth, "a * b"}},
    {"argmax",             {position_of_best, "b < a"}},
    {"argmin",             {position_of_best, "a < b"}},
    {"linalg_vector_norm", {norm}},
    {"dot",                {product}},
    {"mv",                 {product}},
    {"mm",                 {product}},
    {"bmm",                {product}},
    {"addmv",              {product}},
    {"addmm",              {product}},
    {"baddbmm",            {product}},
    {"linalg_cross",       {cross}},
};
/* clang-format on */
LANE_RULES(table);
