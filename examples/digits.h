/* The handwritten digits and a small CNN for them, shared by the examples. */
#ifndef EXAMPLES_DIGITS_H
#define EXAMPLES_DIGITS_H

#include <batchlift/batchlift.h>

enum { DIGIT_SIDE = 8 };

/* (images, labels): float32 [N, 1, 8, 8] from 0 to 1, and int64 [N]. */
bl_value digits_load(const char *path);

/* A dict of freshly drawn weights. */
bl_value digits_new_params(void);

/* The model, written for one example: (params, image) gives ten logits. */
bl_value digits_logits(bl_value args, void *context);

/* (params, image, label) gives the cross-entropy. */
bl_value digits_loss(bl_value args, void *context);

/* The most likely digit for each of `images`. */
bl_value digits_predict(bl_value params, bl_value images);

/* The share of `predictions` that equal their labels. */
double digits_accuracy(bl_value predictions, bl_value labels);

/* Subtracts `rate` times `gradient` from `params`, in place. Returns none or an error. */
bl_value digits_descend(bl_value params, bl_value gradient, double rate);

/* Weights trained by plain SGD. */
bl_value digits_train(bl_value images, bl_value labels);

/* Prints images side by side, and a line with a name and a number under each. */
void digits_draw(bl_value images);
void digits_caption(const char *name, bl_value numbers);

#endif
