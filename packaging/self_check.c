/* A short check of what a new libtorch can break without any error. A build against a version that
 * is not in torch-versions.txt stops unless it passes. */
#include "value/value.h"

#include <batchlift/batchlift.h>
#include <math.h>
#include <stdio.h>

enum { EXAMPLES = 3, WIDTH = 2, COUNT = EXAMPLES * WIDTH };

/* Each of these is the sum of x^3 in its values, or in its derivative alone. */

static bl_value cube(bl_value args, void *unused) {
    (void)unused;
    bl_value x = bl_at(args, 0);
    return bl_sum(bl_mul(bl_square(x), x));
}

static bl_value cube_by_data(bl_value args, void *unused) {
    (void)unused;
    bl_value x = bl_at(args, 0);
    return bl_sum(bl_mul(bl_mul(bl_square(bl_data(x)), 3), x));
}

static bl_value cube_by_views(bl_value args, void *unused) {
    (void)unused;
    bl_value x = bl_at(args, 0), whole = bl_zeros(BL_TUPLE(2, WIDTH), BL_FLOAT64);
    bl_value row = bl_select(whole, 0, 1);
    bl_copy_(row, x);
    bl_mul_(bl_select(bl_t(whole), 1, 1), bl_square(x));
    return bl_sum(whole);
}

static double slope_of_cube(double x) {
    return 3 * x * x;
}

static double curvature_of_cube(double x) {
    return 6 * x;
}

static bl_value summed(bl_value f, bl_value args) {
    return bl_sum(bl_apply(f, args));
}

static bl_value sum_of(bl_value f) {
    return function_with_state(summed, f);
}

/* Calls `f` on two batches, since a compiled function replays only from its second call on. */
static bl_value compare(bl_value f, double (*expected)(double x)) {
    for (int call = 1; call <= 2; call++) {
        double xs[COUNT], found[COUNT];
        for (int i = 0; i < COUNT; i++)
            xs[i] = 0.5 * i - call;
        bl_value batch = bl_tensor(BL_FLOAT64, BL_TUPLE(EXAMPLES, WIDTH), xs);
        TRY(bl_read(BL_CALL(f, batch), BL_FLOAT64, found, COUNT));
        for (int i = 0; i < COUNT; i++) {
            double right = expected(xs[i]);
            if (!(fabs(found[i] - right) < 1e-9))
                return fail("it gives %g, not %g", found[i], right);
        }
    }
    return BL_NONE;
}

static bl_value check_function(const char *name, bl_callback callback, bool twice) {
    bl_value f = bl_fn(callback, NULL);
    const struct {
        const char *name;
        bl_value transformed;
        bool second;
    } checks[] = {
        {"vmap(grad)", bl_vmap(bl_grad(f))},
        {"vmap(jacfwd)", bl_vmap(bl_jacfwd(f))},
        {"grad(vmap)", bl_grad(sum_of(bl_vmap(f)))},
        {"compile(vmap(grad))", bl_compile(bl_vmap(bl_grad(f)))},
        {"vmap(grad(grad))", bl_vmap(bl_grad(sum_of(bl_grad(f)))), true},
        {"vmap(jacfwd(grad))", bl_vmap(bl_jacfwd(sum_of(bl_grad(f)))), true},
    };
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        if (checks[i].second && !twice)
            continue;
        bl_value outcome =
            compare(checks[i].transformed, checks[i].second ? curvature_of_cube : slope_of_cube);
        if (bl_failed(outcome))
            return fail_within(outcome, "%s of %s", checks[i].name, name);
    }
    return BL_NONE;
}

static bl_value check_all(void) {
    TRY(check_function("a cube", cube, true));
    TRY(check_function("a product with .data", cube_by_data, false));
    return check_function("writes through views", cube_by_views, true);
}

int main(int argc, char **argv) {
    const char *version = argc > 1 ? argv[1] : "";
    bl_scope scope = bl_enter();
    bl_value outcome = bl_leave(scope, check_all());
    if (bl_failed(outcome)) {
        fprintf(stderr,
                "Batchlift's self-check failed with libtorch %s: %s\n"
                "Use one of the versions in docs/installing.md.\n",
                version, bl_message(outcome));
        return 1;
    }
    printf("The self-check passed with libtorch %s.\n", version);
    return 0;
}
