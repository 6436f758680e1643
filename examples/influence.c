/* Finds a held-out digit that the model gets wrong, and draws the training digits that most
 * influence that mistake.
 *
 * A training example's influence is g' F^-1 h, where g is its gradient, h that of the mistake's
 * loss, and F the Fisher matrix, of which this takes the diagonal. Training on an example with a
 * negative influence raises that loss. */
#include "digits.h"

#include <stdio.h>

enum { HELD_OUT = 297, SHOWN = 5 };

static const double DAMPING = 1e-3;

/* Of (a part of h, the sum of its squares over `count` examples): one direction, F^-1 h. */
static bl_value precondition(bl_value pair, void *count) {
    bl_value fisher = bl_div(bl_at(pair, 1), *(int64_t *)count);
    return bl_unsqueeze(bl_div(bl_at(pair, 0), bl_add(fisher, DAMPING)), 0);
}

/* The influence of each of the `images` on the loss of one `image`. */
static bl_value influences(bl_value params, bl_value images, bl_value labels, bl_value image,
                           bl_value label) {
    int64_t count = bl_size(labels, 0);
    bl_value loss = bl_fn(digits_loss, NULL);
    bl_value squares = BL_CALL(bl_grad_squares(loss), params, images, labels);
    bl_value gradient = BL_CALL(bl_grad(loss), params, image, label);
    bl_value direction = bl_tree_map(bl_fn(precondition, &count), BL_TUPLE(gradient, squares));
    return bl_div(bl_flatten(BL_CALL(bl_grad_dots(loss), params, direction, images, labels)),
                  count);
}

static void show(const char *title, bl_value images, bl_value labels, bl_value scores, bool high) {
    bl_value top = bl_at(bl_topk(scores, SHOWN, 0, high), 1);
    printf("\n%s\n\n", title);
    digits_draw(bl_index_select(images, 0, top));
    digits_caption("label", bl_take(labels, top));
    digits_caption("by", bl_take(scores, top));
}

static bl_value run(const char *path) {
    bl_seed(0);
    bl_value data = digits_load(path);
    bl_value images = bl_slice(bl_at(data, 0), 0, HELD_OUT),
             unseen = bl_narrow(bl_at(data, 0), 0, 0, HELD_OUT);
    bl_value labels = bl_slice(bl_at(data, 1), 0, HELD_OUT),
             truth = bl_narrow(bl_at(data, 1), 0, 0, HELD_OUT);
    puts("Training...");
    bl_value params = digits_train(images, labels), guesses = digits_predict(params, unseen);
    bl_value wrong = bl_flatten(bl_nonzero(bl_ne(guesses, truth)));
    if (bl_failed(wrong) || bl_numel(wrong) == 0)
        return bl_failed(wrong) ? wrong : bl_error("the model makes no mistake to explain");
    printf("The model gets %d of %d held-out digits wrong. This is the first:\n\n",
           (int)bl_numel(wrong), HELD_OUT);
    bl_value first = bl_narrow(wrong, 0, 0, 1), image = bl_index_select(unseen, 0, first);
    digits_draw(image);
    digits_caption("label", bl_take(truth, first));
    digits_caption("predicted", bl_take(guesses, first));

    bl_value scores = influences(params, images, labels, bl_squeeze(image, 0),
                                 bl_squeeze(bl_take(truth, first), 0));
    if (bl_failed(scores))
        return scores;
    show("The training digits that push hardest towards the mistake:", images, labels, scores,
         false);
    show("Those that pull hardest towards the right label:", images, labels, scores, true);
    return BL_NONE;
}

int main(int argc, char **argv) {
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, run(argc > 1 ? argv[1] : "examples/data/digits.safetensors"));
    if (bl_failed(result))
        fprintf(stderr, "influence: %s\n", bl_message(result));
    return bl_failed(result);
}
