/* Recipes: how to get each parameter's share of a statistic from one example's recorded gradient.
 *
 * Many gradients, read row-major as a matrix [rows, columns], are sums of *terms* left^T @ right,
 * whose *factors* are [T, rows] and [T, columns] for T positions. Statistics
 * follow from the factors, which for a small T are far smaller than the gradient.
 */
#ifndef FACTORS_RECIPE_H
#define FACTORS_RECIPE_H

#include "factors/costs.h"
#include "graph/trust.h"

enum { MOST_SPATIAL_DIMS = 3 };

/* What a term's two operands in the graph are. */
typedef enum term_kind {
    TERM_PRODUCT,     /* [stack, rows, T / stack] and [stack, T / stack, columns], in any shapes */
    TERM_CONVOLUTION, /* [N, rows, positions...], and the images over which the kernel slides */
    TERM_LOOKUP /* T row numbers, which stand for a one-hot left factor, and the right factor */
} term_kind;

typedef struct term {
    term_kind kind;
    bool flipped; /* the gradient has the transpose of the operands' product */
    double scale;
    int64_t rows, columns, positions; /* as the gradient has them */
    int64_t stack;
    int64_t skipped_row; /* of a lookup, or -1 */
    struct {
        int64_t size, stride, padding, dilation;
    } kernel[MOST_SPATIAL_DIMS];
} term;

typedef enum gradient_method {
    AS_RECORDED, /* the graph forms the gradient */
    MULTIPLIED,  /* one product of all the terms' factors forms it */
    FACTORED     /* the statistic gets the factors; without terms, it is zero */
} gradient_method;

typedef struct gradient_recipe {
    gradient_method method;
    const char *obstacle; /* the op at which the search for terms ended, or NULL */
    size_t term_count;
    term *terms;
} gradient_recipe;

typedef struct recipe {
    /* A graph's object. It gives (a tuple, aux). For each parameter, the tuple has the gradient, or
     * else a tuple with two operands for each term. */
    bl_value recorded;
    graph_trust trust;
    size_t forgotten_ops; /* see forgotten_op_count */
    bool draws;
    double example_bytes; /* roughly the most memory that one example needs at a time */
    double captured_bytes;
    size_t op_count; /* of those that depend on the example, views aside */
    size_t count;
    gradient_recipe gradients[];
} recipe;

/* An object that owns the recipe for `gradient`, which gives (the gradient by its first argument,
 * aux), on `args`. Those are plain tensors for one example, or an error that says why there is
 * none. Leaves the arguments and the random generators as it found them. It may be called while
 * compile records, which sees none of its ops. `trust` is that of the recipe before, or NULL if
 * this one will serve a single call. */
bl_value recipe_new(bl_value gradient, bl_value args, bl_value in_dims, const factor_costs *costs,
                    const graph_trust *trust);

/* NULL for any other value. */
recipe *recipe_of(bl_value object);

/* Whether it may serve another call: it is not provisional, and its ops and the outlines of its
 * captures are what they were. */
bool recipe_is_current(const recipe *self);

/* Fills in the zeroed `found` for the ref `gradient`. Gives what the graph must output for it. */
bl_value find_terms(const graph *g, bl_value gradient, const factor_costs *costs,
                    gradient_recipe *found);

/* All zero if the terms do not agree on the matrix. */
factor_sizes sizes_of_terms(const gradient_recipe *found);

#endif
