/* Orthogonal polynomials, which libtorch takes for constants, and zeta and the incomplete gammas.
 */
#include "kinds.h"

#include "../common.h"

#include <string.h>

enum { MAX_DEGREE = 10000 };

/* p[k+1] = (slope * x + offset) * p[k] - carry * p[k-1] */
typedef struct step {
    double slope, offset, carry;
} step;

static bl_value largest(void *degrees) {
    bl_value all = *(bl_value *)degrees;
    return bl_float(bl_numel(all) > 0 ? bl_as_float(bl_max(all)) : 0);
}

/* Runs the recurrence from p[0] = 1, each element up to its own degree. */
static bl_value polynomial(const op_call *c, step (*step_at)(double k)) {
    bl_value x = cast(arg(c, "x"), plain_result(c, 0));
    x = strstr(c->op->name, "shifted") ? bl_sub(bl_mul(x, 2), 1) : x;
    bl_value degrees = is_tensor(arg(c, "n")) ? constant(c, "n") : bl_full_like(x, arg(c, "n"));
    bl_value all = is_tensor(arg(c, "n")) ? unwrap_fully(degrees) : BL_NONE;
    double top = is_tensor(all) ? bl_as_float(run_unseen(largest, &all)) : arg_float(c, "n");
    if (!(top <= MAX_DEGREE)) {
        return fail("a polynomial is differentiated up to degree %d", MAX_DEGREE);
    }
    if (is_tensor(all))
        TRY(require_as_recorded(bl_le(degrees, top), "a degree exceeds the recorded ones"));
    bl_value current = bl_ones_like(plain_result(c, 0));
    bl_value previous = bl_zeros_like(current);
    for (int k = 0; k + 1 <= top; k++) {
        step s = step_at(k);
        bl_value next =
            bl_sub(bl_mul(bl_add(bl_mul(x, s.slope), s.offset), current), previous, s.carry);
        previous = current;
        current = bl_where(bl_ge(degrees, k + 1), next, current);
    }
    return bl_masked_fill(current, bl_le(degrees, -1), 0);
}

static step first_kind(double k) {
    return (step){k == 0 ? 1 : 2, 0, 1};
}

static step second_kind(double k) {
    (void)k;
    return (step){2, 0, 1};
}

static step third_kind(double k) {
    return (step){2, k == 0 ? -1 : 0, 1};
}

static step fourth_kind(double k) {
    return (step){2, k == 0 ? 1 : 0, 1};
}

static step physicists(double k) {
    return (step){2, 0, 2 * k};
}

static step probabilists(double k) {
    return (step){1, 0, k};
}

static step laguerre(double k) {
    return (step){-1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1)};
}

static step legendre(double k) {
    return (step){(2 * k + 1) / (k + 1), 0, k / (k + 1)};
}

/* A family is known by the letters that end its ops' names. */
static bl_value by_recurrence(op_call *c) {
    static const struct {
        const char *letters;
        step (*step_at)(double k);
    } families[] = {{"_t", first_kind},  {"_u", second_kind}, {"_v", third_kind},
                    {"_w", fourth_kind}, {"_h", physicists},  {"_he", probabilists},
                    {"_l", laguerre},    {"_p", legendre}};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(strrchr(c->op->stem, '_'), families[i].letters) == 0) {
            return polynomial(c, families[i].step_at);
        }
    }
    return fail("%s has no known recurrence", c->op->name);
}

/* Euler-Maclaurin: the first terms of the sum of (q + k)^-s, and an expansion of the rest. */
static bl_value zeta_series(bl_value s, bl_value q) {
    enum { TERMS = 10 };
    /* Bernoulli's B(2j) / (2j)! */
    static const double weights[] = {1.0 / 12,       -1.0 / 720,     1.0 / 30240,
                                     -1.0 / 1209600, 1.0 / 47900160, -691.0 / 1307674368000};
    bl_value minus_s = bl_neg(s), end = bl_add(q, (int)TERMS), last = bl_pow(end, minus_s);
    bl_value sum = bl_mul(last, bl_add(bl_div(end, bl_sub(s, 1)), 0.5));
    bl_value term = bl_div(bl_mul(last, s), end);
    for (size_t j = 0; j < COUNT_OF(weights); j++) {
        sum = bl_add(sum, term, weights[j]);
        term = bl_mul(bl_mul(term, bl_div(bl_add(s, 2 * j + 1), end)),
                      bl_div(bl_add(s, 2 * j + 2), end));
    }
    for (int k = 0; k < TERMS; k++) {
        sum = bl_add(sum, bl_pow(bl_add(q, k), minus_s));
    }
    return sum;
}

/* libtorch has no derivative by the exponent. This adds a zero that has it, for s > 1 and q > 0;
 * elsewhere zeta is not defined for all s nearby. */
static bl_value zeta_by_exponent(op_call *c) {
    bl_value fixed = constant(c, "self"), value = bl_special_zeta(fixed, arg(c, "other"));
    bl_value zero = bl_zeros_like(value), q = bl_add(zero, arg(c, "other"));
    bl_value smooth = bl_logical_and(bl_isfinite(value), bl_gt(q, 0));
    q = bl_where(smooth, q, 1);
    return bl_add(value, bl_sub(zeta_series(bl_where(smooth, bl_add(zero, arg(c, "self")), 2), q),
                                zeta_series(bl_where(smooth, bl_add(zero, fixed), 2), q)));
}

static bool zeta_needs_rule(const op_call *c) {
    return is_tracked(c, "self") || in_forward_mode(c);
}

static bl_value derive_zeta(op_call *c) {
    return is_tracked(c, "self") ? derive_by_definition(c) : derive_by_transposing(c);
}

static bool by_x(const op_call *c) {
    return is_tracked(c, "x");
}

/* clang-format off */
#define POLYNOMIAL(name) \
    {name, DEFINED(by_x, by_recurrence)}, {name ".n_scalar", DEFINED(by_x, by_recurrence)}
/* clang-format on */

static const derivative_entry table[] = {
    POLYNOMIAL("special_chebyshev_polynomial_t"),
    POLYNOMIAL("special_chebyshev_polynomial_u"),
    POLYNOMIAL("special_chebyshev_polynomial_v"),
    POLYNOMIAL("special_chebyshev_polynomial_w"),
    POLYNOMIAL("special_shifted_chebyshev_polynomial_t"),
    POLYNOMIAL("special_shifted_chebyshev_polynomial_u"),
    POLYNOMIAL("special_shifted_chebyshev_polynomial_v"),
    POLYNOMIAL("special_shifted_chebyshev_polynomial_w"),
    POLYNOMIAL("special_hermite_polynomial_h"),
    POLYNOMIAL("special_hermite_polynomial_he"),
    POLYNOMIAL("special_laguerre_polynomial_l"),
    POLYNOMIAL("special_legendre_polynomial_p"),
    {"igamma", TRANSPOSED},
    {"igammac", TRANSPOSED},
    {"special_zeta", {zeta_needs_rule, derive_zeta, zeta_by_exponent, NULL}},
    {"special_zeta.other_scalar", DEFINED(always, zeta_by_exponent)},
    {"special_zeta.self_scalar", TRANSPOSED},
};
DERIVATIVE_RULES(table);
