/* Whether a statistic is cheaper from a gradient's factors, or from the gradient. */
#ifndef FACTORS_COSTS_H
#define FACTORS_COSTS_H

#include <stdbool.h>

/* Costs are counted in multiply-adds within a matrix product. One in double precision, in a small
 * product, costs DOUBLE_COST; an element that is written and read back twice costs ELEMENT_COST. */
enum { DOUBLE_COST = 3, ELEMENT_COST = 48 };

typedef struct factor_sizes {
    double rows, columns;      /* of the gradient */
    double positions, lookups; /* in its products, and among its looked-up rows */
} factor_sizes;

/* For one example and one parameter. */
typedef struct cost {
    double factored;
    double elements; /* that the work on the factors holds meanwhile */
    double formed;   /* for each element of the gradient, once that is there */
} cost;

typedef struct factor_costs {
    /* `width` is the number of the statistic's results for an example. */
    cost (*of)(factor_sizes sizes, double width);
    /* It goes over each parameter once. So a gradient that it does form can wait as factors until
     * its turn, and the next one then takes its memory. */
    bool forms_in_turn;
} factor_costs;

static inline double factor_elements(factor_sizes s) {
    return s.positions * (s.rows + s.columns) + s.lookups * s.columns;
}

static inline bool prefers_factors(const factor_costs *costs, factor_sizes s, double width) {
    cost c = costs->of(s, width);
    return c.factored < s.rows * s.columns * (s.positions + ELEMENT_COST + c.formed);
}

/* Whether a recipe should end at the factors. */
static inline bool keeps_factors(const factor_costs *costs, factor_sizes s) {
    return costs->forms_in_turn ? factor_elements(s) < s.rows * s.columns
                                : prefers_factors(costs, s, 1);
}

static inline double working_elements(const factor_costs *costs, factor_sizes s, double width) {
    return prefers_factors(costs, s, width) ? costs->of(s, width).elements : s.rows * s.columns;
}

#endif
