/* Times the tangents of export.py's model beside those of the same network typed in C. */
#include <batchlift/batchlift.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { POINTS = 10000, ROUNDS = 301 };

static bl_value typed_law(bl_value args, void *unused) {
    (void)unused;
    bl_value p = bl_at(args, 0), strain = bl_at(args, 1);
    bl_value elastic = bl_linear(strain, bl_get(p, "elastic.weight")), x = strain;
    x = bl_tanh(bl_linear(x, bl_get(p, "correction.0.weight"), bl_get(p, "correction.0.bias")));
    x = bl_tanh(bl_linear(x, bl_get(p, "correction.2.weight"), bl_get(p, "correction.2.bias")));
    x = bl_linear(x, bl_get(p, "correction.4.weight"), bl_get(p, "correction.4.bias"));
    return bl_add(elastic, x);
}

static double milliseconds(bl_value f, bl_value args) {
    struct timespec start, end;
    bl_scope scope = bl_enter();
    clock_gettime(CLOCK_MONOTONIC, &start);
    bl_apply(f, args);
    clock_gettime(CLOCK_MONOTONIC, &end);
    bl_leave(scope, BL_NONE);
    return (double)(end.tv_sec - start.tv_sec) * 1e3 + (double)(end.tv_nsec - start.tv_nsec) / 1e6;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The two take turns, so that both see the same machine. Returns none or an error. */
static bl_value compare(const char *name, bl_value loaded, bl_value typed, bl_value args) {
    bl_value agree = bl_allclose(bl_apply(loaded, args), bl_apply(typed, args), 0.0, 1e-12);
    if (bl_failed(agree) || !bl_as_int(agree))
        return bl_failed(agree) ? agree : bl_error("the two give different tangents");
    double times[2][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int turn = 0, which = round % 2; turn < 2; turn++, which = !which)
            times[which][round] = milliseconds(which ? typed : loaded, args);
    for (int which = 0; which < 2; which++)
        qsort(times[which], ROUNDS, sizeof(double), by_size);
    double ours = times[0][ROUNDS / 2], theirs = times[1][ROUNDS / 2];
    printf("| %s | %.2f | %.2f | %.2f |\n", name, ours, theirs, ours / theirs);
    return BL_NONE;
}

static bl_value tangents(bl_value law) {
    return bl_vmap(bl_jacfwd(law, .argnums = bl_int(1)), .in_dims = BL_TUPLE(BL_NONE, 0));
}

int main(void) {
    bl_value model = bl_load_model("material.pt2");
    bl_value loaded = tangents(bl_at(model, 0)), typed = tangents(bl_fn(typed_law, NULL));
    bl_value args = BL_TUPLE(bl_at(model, 1), bl_randn(BL_TUPLE(POINTS, 6), BL_FLOAT64));
    puts("| | Loaded, ms | Typed in C, ms | Ratio |\n|---|---:|---:|---:|");
    bl_value status = compare("Eager", loaded, typed, args);
    if (!bl_failed(status))
        status = compare("Compiled", bl_compile(loaded), bl_compile(typed), args);
    if (bl_failed(status))
        fprintf(stderr, "%s\n", bl_message(status));
    return bl_failed(status);
}
