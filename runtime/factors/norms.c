#include "factors/norms.h"

#include <batchlift/ops.h>
#include <float.h>
#include <math.h>

/* libtorch's norm adds its squares in turn, so its error grows with their number. */
enum { LONGEST_RUN = 1024 };

/* The terms of a clipped gradient may be this many times as large as max_norm. They meet the other
 * examples' terms before they cancel, so the sum's rounding error grows with them. */
enum { MOST_CANCELLATION = 256 };

/* A norm of 0 cannot be told from one that underflowed, and is too common to make an outlier. So
 * slack is ignored up to this many times the least number whose square is normal: 1e-10 in float32.
 */
static const double IGNORED_SLACK = 0x1p30;

static bool is_double(bl_value tensor) {
    return dtype_size(tensor) / (1 + is_complex(tensor)) == sizeof(double);
}

static size_t count_doubles(bl_value params) {
    size_t count = 0;
    for (size_t i = 0; i < item_count(params); i++)
        count += is_double(items_of(params)[i]);
    return count;
}

/* Of the least precise of the summing dtypes. */
typedef struct precision {
    double epsilon, least_root; /* squares underflow below the latter */
} precision;

static precision precision_of(bl_value params) {
    return count_doubles(params) == item_count(params) ? (precision){DBL_EPSILON, sqrt(DBL_MIN)}
                                                       : (precision){FLT_EPSILON, sqrtf(FLT_MIN)};
}

bl_value norm_of(bl_value x) {
    x = cast(x, summing_dtype(x));
    int64_t count = bl_numel(x), rest = count % LONGEST_RUN;
    if (count <= LONGEST_RUN)
        return bl_linalg_vector_norm(x);
    x = bl_flatten(x);
    bl_value runs = bl_reshape(bl_narrow(x, 0, 0, count - rest), BL_TUPLE(-1, LONGEST_RUN));
    bl_value norms = bl_linalg_vector_norm(runs, 2, 1);
    if (rest == 0)
        return norm_of(norms);
    bl_value last = bl_linalg_vector_norm(bl_narrow(x, 0, count - rest, rest));
    return norm_of(bl_cat(BL_TUPLE(norms, bl_unsqueeze(last, 0))));
}

/* One example's measures ----------------------------------------------------------------------- */

/* Those of a piece. */
typedef struct piece_measures {
    bl_value norm, uncancelled;
    bl_value factors; /* at least half the sum of the norms of its factors' rows, or none */
} piece_measures;

/* The square of the norm is the sum of the inner products of all pairs of positions' outer
 * products, (l . l')(r . r'). That sum can cancel, and loses twice the digits that the gradient
 * does. So it is taken in double precision, and raised by a bound on its rounding error. */
static bl_value measure_by_gram(factored f) {
    bl_value left = cast(f.left, BL_FLOAT64), right = cast(f.right, BL_FLOAT64);
    bl_value lefts = bl_mm(left, bl_t(left)), rights = bl_mm(right, bl_t(right));
    bl_value pairs = bl_mul(lefts, rights);
    bl_value square = bl_sum(bl_sum(pairs, 1)), uncancelled = bl_sum(bl_sqrt(bl_diagonal(pairs)));
    int64_t roundings = bl_size(left, 1) + bl_size(right, 1) + 2 * bl_size(left, 0);
    if (!is_none(f.rows)) {
        bl_value rows = f.rows, values = cast(f.values, BL_FLOAT64);
        bl_value crossed = bl_mul(bl_index_select(left, 1, rows), bl_mm(right, bl_t(values)));
        bl_value looked_up = norm_of(bl_linalg_vector_norm(values, 2, 1));
        square = bl_add(bl_add(square, bl_sum(bl_sum(crossed, 1)), 2), bl_square(looked_up));
        uncancelled = bl_add(uncancelled, looked_up);
        roundings += 2 * bl_size(rows, 0);
    }
    return PACK(piece_measures,
                bl_sqrt(bl_add(square, bl_square(uncancelled), (double)roundings * DBL_EPSILON)),
                uncancelled, bl_sum(bl_sqrt(bl_add(bl_diagonal(lefts), bl_diagonal(rights)))));
}

static bl_value measure_piece(bl_value piece) {
    factored f = UNPACK(factored, piece);
    if (!is_tuple(piece) || is_none(f.left))
        return PACK(piece_measures, norm_of(is_tuple(piece) ? f.values : piece), BL_NONE, BL_NONE);
    if (!is_none(f.rows) || bl_size(f.left, 0) > 1)
        return measure_by_gram(f);
    bl_value left = norm_of(f.left), right = norm_of(f.right);
    return PACK(piece_measures, bl_mul(left, right), BL_NONE, bl_add(left, right));
}

/* The tensors among `count` values, stacked in `dtype`; or none. Overwrites the values. */
static bl_value stack_present(size_t count, bl_value *values, bl_value dtype) {
    size_t present = 0;
    for (size_t i = 0; i < count; i++)
        if (!is_none(values[i]))
            values[present++] = cast(values[i], dtype);
    return present ? bl_stack(bl_tuple(present, values)) : BL_NONE;
}

/* Underflow takes at most least_root^2 from each square, and so least_root * sqrt(n) from a norm of
 * n elements. In a factor, that loss is multiplied by the other factor's norm. */
bl_value measure_pieces(bl_value pieces, bl_value params) {
    TRY(pieces);
    size_t count = item_count(pieces);
    bl_value dtype = norm_dtype(params), *parts = scratch(3 * count, sizeof *parts);
    if (!parts)
        return OUT_OF_MEMORY;
    double elements = (double)count, widest = 0;
    for (size_t i = 0; i < count; i++) {
        bl_value piece = items_of(pieces)[i];
        piece_measures of = {BL_NONE, BL_NONE, BL_NONE};
        if (!is_none(piece)) {
            bl_scope scope = bl_enter();
            of = UNPACK(piece_measures, bl_leave(scope, measure_piece(piece)));
        }
        parts[i] = of.norm, parts[count + i] = of.uncancelled, parts[2 * count + i] = of.factors;
        factored f = UNPACK(factored, piece);
        if (!is_tuple(piece)) {
            elements += is_none(piece) ? 0 : (double)bl_numel(piece);
            continue;
        }
        elements += is_none(f.rows) ? 0 : (double)bl_numel(f.values);
        if (is_none(f.left))
            continue;
        elements += pow((double)bl_size(f.left, 0), 2);
        widest = fmax(widest, fmax((double)bl_size(f.left, 1), (double)bl_size(f.right, 1)));
    }
    bl_value norms = stack_present(count, parts, dtype);
    bl_value uncancelled = stack_present(count, parts + count, dtype);
    bl_value factors = stack_present(count, parts + 2 * count, dtype);
    bl_value norm =
        is_none(norms) ? bl_new_zeros(bl_at(params, 0), BL_EMPTY, dtype) : norm_of(norms);
    double loss = 2 * precision_of(params).least_root;
    bl_value slack = is_none(factors) ? bl_full_like(norm, loss * sqrt(elements))
                                      : bl_add(bl_mul(bl_sum(factors), loss * sqrt(widest)),
                                               loss * sqrt(elements));
    return PACK(measures, norm, slack, is_none(uncancelled) ? BL_NONE : norm_of(uncancelled));
}

/* A batch's weights ---------------------------------------------------------------------------- */

/* Each comparison is false for a NaN. */
weighing weigh(measures found, bl_value params, bl_value max_norm) {
    precision p = precision_of(params);
    bl_value ignored = bl_clamp_max(bl_mul(max_norm, p.epsilon), IGNORED_SLACK * p.least_root);
    bl_value bound = bl_add(found.norm, found.slack);
    bl_value exact = bl_le(found.slack, bl_maximum(bl_mul(found.norm, p.epsilon), ignored));
    if (!is_none(found.uncancelled)) {
        bl_value least = bl_div(found.uncancelled, MOST_CANCELLATION);
        exact = bl_logical_and(
            exact, bl_le(least, bl_maximum(found.norm, bl_clamp_max(max_norm, FLT_MAX))));
        bound = bl_maximum(bound, least);
    }
    bl_value excess = bl_clamp_min(bl_div(bound, max_norm), 1);
    /* With a smaller weight, a weighted factor could lose to underflow more than slack allows for.
     */
    bl_value usable = bl_le(excess, 1 / p.least_root);
    return (weighing){bl_where(exact, found.norm, bound),
                      bl_reciprocal(bl_where(usable, excess, 1)), usable,
                      bl_logical_and(exact, usable)};
}
