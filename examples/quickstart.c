/* Trains a small CNN on handwritten digits, takes every example's gradient in one call, and draws
 * the digits whose gradients are largest: those that the model finds hardest. */
#include "digits.h"

#include <math.h>
#include <stdio.h>
#include <time.h>

enum { SHOWN = 5 };

static double now_ms(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* Shares the parameters, and maps over the images and labels. */
static bl_value for_each_example(bl_value f) {
    return bl_vmap(f, .in_dims = BL_TUPLE(BL_NONE, 0, 0));
}

/* A tree of gradients with `batch_dims` leading dims, as one vector per example. */
static bl_value flattened(bl_value gradients, int batch_dims) {
    bl_value leaves = bl_tree_leaves(gradients), all = bl_flatten(bl_at(leaves, 0), batch_dims);
    for (size_t i = 1; i < bl_len(leaves); i++)
        all = bl_cat(BL_TUPLE(all, bl_flatten(bl_at(leaves, i), batch_dims)), -1);
    return all;
}

/* Takes the same gradients one example at a time, and returns the largest difference. */
static double compare_with_loop(bl_value gradient, bl_value args, bl_value rows, double *loop_ms) {
    double largest = 0;
    for (int64_t i = 0; i < bl_size(rows, 0); i++) {
        bl_scope scope = bl_enter();
        bl_value image = bl_select(bl_at(args, 1), 0, i), label = bl_select(bl_at(args, 2), 0, i);
        double start = now_ms();
        bl_value one = BL_CALL(gradient, bl_at(args, 0), image, label);
        *loop_ms += now_ms() - start;
        double gap = bl_as_float(bl_dist(flattened(one, 0), bl_select(rows, 0, i), INFINITY));
        largest = gap > largest || isnan(gap) ? gap : largest;
        bl_leave(scope, BL_NONE);
    }
    return largest;
}

static void draw(bl_value images, bl_value labels, bl_value predictions, bl_value norms) {
    bl_value top = bl_at(bl_topk(norms, SHOWN), 1);
    digits_draw(bl_index_select(images, 0, top));
    digits_caption("label", bl_take(labels, top));
    digits_caption("predicted", bl_take(predictions, top));
    digits_caption("norm", bl_take(norms, top));
}

static bl_value run(const char *path) {
    bl_seed(0);
    bl_value data = digits_load(path), images = bl_at(data, 0), labels = bl_at(data, 1);
    bl_value params = digits_train(images, labels), predictions = digits_predict(params, images);
    if (bl_failed(predictions))
        return predictions;
    printf("Trained a CNN on %d digits; it gets %.1f%% of them right.\n\n", (int)bl_numel(labels),
           100 * digits_accuracy(predictions, labels));

    bl_value gradient = bl_grad(bl_fn(digits_loss, NULL)), args = BL_TUPLE(params, images, labels);
    bl_value rows = flattened(bl_apply(for_each_example(gradient), args), 1); /* [N, weights] */
    if (bl_failed(rows))
        return rows;
    puts("The digits with the largest gradients:\n");
    draw(images, labels, predictions, bl_linalg_vector_norm(rows, 2, 1));

    double start = now_ms(), loop_ms = 0;
    bl_apply(for_each_example(gradient), args);
    double vmap_ms = now_ms() - start, gap = compare_with_loop(gradient, args, rows, &loop_ms);
    printf("\nEvery example's gradient, %d numbers each:\n", (int)bl_size(rows, 1));
    printf("  vmap(grad)          %7.1f ms\n", vmap_ms);
    printf("  a loop over grad    %7.1f ms, %.1f times as long\n", loop_ms, loop_ms / vmap_ms);
    printf("  largest difference  %10.1e\n", gap);
    return BL_NONE;
}

int main(int argc, char **argv) {
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, run(argc > 1 ? argv[1] : "examples/data/digits.safetensors"));
    if (bl_failed(result))
        fprintf(stderr, "quickstart: %s\n", bl_message(result));
    return bl_failed(result);
}
