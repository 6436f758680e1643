#include "digits.h"

#include <stdio.h>
#include <string.h>

#include <math.h>

bl_value digits_load(const char *path) {
    bl_value file = bl_load_safetensors(path);
    bl_value images = bl_div(bl_unsqueeze(bl_get(file, "images"), 1), 16.0);
    return BL_TUPLE(images, bl_to_dtype(bl_get(file, "labels"), BL_INT64));
}

static bl_value draw(bl_value shape, int fan_in) {
    return bl_mul(bl_randn(shape), sqrt(2.0 / fan_in));
}

bl_value digits_new_params(void) {
    bl_value w1 = draw(BL_TUPLE(8, 1, 3, 3), 9), b1 = bl_zeros(BL_TUPLE(8));
    bl_value w2 = draw(BL_TUPLE(16, 8, 3, 3), 72), b2 = bl_zeros(BL_TUPLE(16));
    bl_value w3 = draw(BL_TUPLE(10, 64), 64), b3 = bl_zeros(BL_TUPLE(10));
    return BL_DICT("w1", w1, "b1", b1, "w2", w2, "b2", b2, "w3", w3, "b3", b3);
}

bl_value digits_logits(bl_value args, void *context) {
    (void)context;
    bl_value p = bl_at(args, 0), h = bl_at(args, 1);             /* [1, 8, 8] */
    h = bl_relu(bl_conv2d(h, bl_get(p, "w1"), bl_get(p, "b1"))); /* [8, 6, 6] */
    h = bl_relu(bl_conv2d(h, bl_get(p, "w2"), bl_get(p, "b2"))); /* [16, 4, 4] */
    return bl_linear(bl_flatten(bl_avg_pool2d(h, 2)), bl_get(p, "w3"), bl_get(p, "b3"));
}

bl_value digits_loss(bl_value args, void *context) {
    return bl_cross_entropy_loss(digits_logits(args, context), bl_at(args, 2));
}

bl_value digits_predict(bl_value params, bl_value images) {
    bl_value logits = bl_vmap(bl_fn(digits_logits, NULL), .in_dims = BL_TUPLE(BL_NONE, 0));
    return bl_argmax(BL_CALL(logits, params, images), 1);
}

double digits_accuracy(bl_value predictions, bl_value labels) {
    return bl_as_float(bl_sum(bl_eq(predictions, labels))) / (double)bl_numel(labels);
}

static bl_value descend(bl_value pair, void *rate) {
    return bl_sub_(bl_at(pair, 0), bl_at(pair, 1), *(double *)rate);
}

bl_value digits_descend(bl_value params, bl_value gradient, double rate) {
    bl_value result = bl_tree_map(bl_fn(descend, &rate), BL_TUPLE(params, gradient));
    return bl_failed(result) ? result : BL_NONE;
}

static bl_value mean_loss(bl_value args, void *context) {
    return bl_mean(
        bl_apply(bl_vmap(bl_fn(digits_loss, context), .in_dims = BL_TUPLE(BL_NONE, 0, 0)), args));
}

bl_value digits_train(bl_value images, bl_value labels) {
    enum { STEPS = 800, BATCH = 64 };
    bl_value params = digits_new_params(), gradient = bl_grad(bl_fn(mean_loss, NULL));
    bl_value status = BL_NONE;
    for (int step = 0; step < STEPS && !bl_failed(status); step++) {
        bl_scope scope = bl_enter(); /* frees the step's tensors */
        bl_value picks = bl_randint(bl_size(labels, 0), BL_TUPLE(BATCH));
        bl_value x = bl_index_select(images, 0, picks), y = bl_index_select(labels, 0, picks);
        double rate = 0.3 * (STEPS - step) / STEPS;
        status = bl_leave(scope, digits_descend(params, BL_CALL(gradient, params, x, y), rate));
    }
    return bl_failed(status) ? status : params;
}

void digits_draw(bl_value images) {
    static const char shades[] = " .:-=+*#%@";
    for (int row = 0; row < DIGIT_SIDE; row++, puts("")) {
        for (int64_t i = 0; i < bl_size(images, 0); i++) {
            float ink[DIGIT_SIDE] = {0};
            bl_read(bl_select(bl_select(images, 0, i), 1, row), BL_FLOAT32, ink, DIGIT_SIDE);
            for (int column = 0; column < 2 * DIGIT_SIDE; column++)
                putchar(shades[(int)(9 * (ink[column / 2] < 1 ? ink[column / 2] : 1) + 0.5)]);
        }
    }
}

void digits_caption(const char *name, bl_value numbers) {
    for (int64_t i = 0; i < bl_numel(numbers); i++)
        printf("  %s %-*.3g", name, 2 * DIGIT_SIDE - 3 - (int)strlen(name),
               bl_as_float(bl_select(numbers, 0, i)));
    puts("");
}
