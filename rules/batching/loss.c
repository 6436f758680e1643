/* Losses. Each rule takes the batch's loss unreduced, then reduces it example by example. */
#include "kinds.h"

enum { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM };

/* Switches the call's reduction off, and gives the one it had. */
static int64_t take_reduction(batch_call *c) {
    int64_t reduction = arg_int(c, "reduction");
    set_arg(c, "reduction", bl_int(REDUCE_NONE));
    return reduction;
}

/* `count` terms for each example, in any shape -> [B], or [B, count] with no reduction. */
static bl_value reduce(const batch_call *c, bl_value terms, int64_t count, int64_t reduction) {
    if (count == 1)
        return reshaped(terms, &(dims){1, {c->size}});
    if (reduction == REDUCE_NONE)
        return terms;
    terms = reshaped(terms, &(dims){2, {c->size, count}});
    return reduction == REDUCE_MEAN ? bl_mean_dim(terms, 1) : bl_sum_dim_IntList(terms, 1);
}

/* Elementwise losses ------------------------------------------------------------------------- */

static bl_value elementwise_loss(batch_call *c) {
    int64_t reduction = take_reduction(c);
    dims shape = broadcast_arguments(c);
    bl_value terms = forward(c);
    if (reduction != REDUCE_NONE)
        terms = reduce(c, terms, dims_product(&shape, 1, shape.count), reduction);
    return fit(c, terms);
}

static bl_value elementwise_loss_backward(batch_call *c) {
    if (!is_floating(arg(c, "self")) && !is_complex(arg(c, "self")))
        return DECLINE; /* the kernels round the mean's factor to an integer */
    int64_t count = bl_numel(example(c, "self"));
    if (take_reduction(c) == REDUCE_MEAN && count > 1)
        set_arg(c, "grad_output", bl_div_Tensor(arg(c, "grad_output"), count));
    return batch_same_shape(c);
}

/* binary_cross_entropy ignores dims of size 1 when it pairs elements, which broadcasting does not.
 */
static bl_value binary_cross_entropy(batch_call *c) {
    if (!bl_same(bl_shape(example(c, "self")), bl_shape(example(c, "target"))))
        return DECLINE;
    return takes(c, "grad_output") ? elementwise_loss_backward(c) : elementwise_loss(c);
}

/* Losses over rows of class scores: self is [N, C, ...], or [C] for a single row -------------- */

static bool has_rows(const batch_call *c) {
    return example_rank(c, "self") > 1;
}

/* [B*N, ...]: the shape of the unreduced loss of the whole batch. */
static dims term_shape(const batch_call *c) {
    if (!has_rows(c))
        return (dims){1, {c->size}};
    dims shape = sizes_of(example(c, "self"));
    dims_remove(&shape, 1);
    shape.at[0] *= c->size;
    return shape;
}

static int64_t terms_per_example(const batch_call *c) {
    dims shape = term_shape(c);
    return dims_product(&shape, 0, shape.count) / c->size;
}

/* An argument with a value for each class, as [B*N, C, ...]. */
static void fold_scores(batch_call *c, const char *name) {
    set_arg(c, name, has_rows(c) ? fold_batch(batched(c, name), 0) : batched_flat(c, name));
}

/* Folds the scores and the labels, one for each term of the loss. */
static void fold_labelled(batch_call *c) {
    dims shape = term_shape(c);
    fold_scores(c, "self");
    set_arg(c, "target", reshaped(batched(c, "target"), &shape));
}

/* The weight of each term's class, from folded labels. Labels out of range, which the kernel either
 * ignores or rejects, get some weight of their own example. */
static bl_value weight_of_terms(const batch_call *c) {
    dims shape = term_shape(c);
    bl_value weight = batched_flat(c, "weight");
    bl_value labels = bl_reshape(arg(c, "target"), BL_TUPLE(c->size, terms_per_example(c)));
    labels = bl_clamp_default(cast(labels, BL_INT64), 0, bl_size(weight, 1) - 1);
    return reshaped(bl_gather(weight, 1, labels), &shape);
}

/* The kernels take one set of class weights, so the examples' own scale `terms` instead. */
static bl_value take_mapped_weight(batch_call *c) {
    if (!takes(c, "weight") || !is_mapped(c, "weight"))
        return BL_NONE;
    bl_value weights = weight_of_terms(c);
    set_arg(c, "weight", BL_NONE);
    return weights;
}

static bl_value scaled(bl_value terms, bl_value weights) {
    return is_none(weights) ? terms : bl_mul_Tensor(terms, weights);
}

/* Sets grad_output to the gradient of each term, from `grad`: [B, 1], or [B, terms]. */
static void spread_gradient(batch_call *c, bl_value grad) {
    dims shape = term_shape(c);
    int64_t count = terms_per_example(c);
    if (bl_size(grad, 1) != count)
        grad = bl_expand(grad, BL_TUPLE(c->size, count));
    set_arg(c, "grad_output", scaled(reshaped(grad, &shape), take_mapped_weight(c)));
}

/* The weight of each term in the mean, 0 if it is ignored. */
static bl_value counted_weights(const batch_call *c) {
    bl_value counted = bl_ne_Scalar(cast(arg(c, "target"), BL_INT64), arg(c, "ignore_index"));
    if (!has_arg(c, "weight"))
        return cast(counted, bl_dtype_of(arg(c, "self")));
    return bl_where_ScalarOther(counted, weight_of_terms(c), 0);
}

static bl_value nll_loss(batch_call *c) {
    int64_t reduction = take_reduction(c), count = terms_per_example(c);
    fold_labelled(c);
    bl_value counted = counted_weights(c);
    bool weighs = !is_none(take_mapped_weight(c));
    bl_value terms = scaled(bl_at(forward(c), 0), weighs ? counted : BL_NONE);
    if (reduction == REDUCE_NONE && has_rows(c))
        return fit(c, BL_TUPLE(terms, bl_new_zeros(counted, BL_TUPLE(c->size))));
    bl_value total = reduce(c, counted, count, REDUCE_SUM);
    bl_value loss = reduce(c, terms, count, REDUCE_SUM);
    return BL_TUPLE(reduction == REDUCE_MEAN ? bl_div_Tensor(loss, total) : loss, total);
}

static bl_value nll_loss_backward(batch_call *c) {
    bl_value grad = batched_flat(c, "grad_output"), total = batched_flat(c, "total_weight");
    if (take_reduction(c) == REDUCE_MEAN) /* by 0 if all are ignored, but then it is not read */
        grad = bl_div_Tensor(grad, total);
    fold_labelled(c);
    spread_gradient(c, grad);
    /* Without a reduction the backward kernels write wherever a label points; these check it. */
    TRY(forward_to(c, example_rank(c, "self") > 2 ? "nll_loss2d_forward" : "nll_loss_forward"));
    if (is_mapped(c, "total_weight")) /* unused without a reduction, but checked for its shape */
        set_arg(c, "total_weight", bl_select_int(total, 0, 0));
    return fit(c, forward(c));
}

/* The gradient of a loss that is the plain mean or sum of its rows, as spread_gradient takes it. */
static bl_value margin_gradient(batch_call *c) {
    bl_value grad = batched_flat(c, "grad_output");
    return take_reduction(c) == REDUCE_MEAN ? bl_div_Tensor(grad, terms_per_example(c)) : grad;
}

static bl_value multi_margin_loss(batch_call *c) {
    int64_t reduction = take_reduction(c);
    fold_labelled(c);
    bl_value weights = take_mapped_weight(c);
    return fit(c, reduce(c, scaled(forward(c), weights), terms_per_example(c), reduction));
}

static bl_value multi_margin_loss_backward(batch_call *c) {
    fold_labelled(c);
    spread_gradient(c, margin_gradient(c));
    return fit(c, forward(c));
}

static bl_value multilabel_margin_loss(batch_call *c) {
    int64_t reduction = take_reduction(c);
    fold_scores(c, "self");
    fold_scores(c, "target");
    bl_value results = forward(c);
    bl_value loss = reduce(c, bl_at(results, 0), terms_per_example(c), reduction);
    return fit(c, BL_TUPLE(loss, bl_at(results, 1)));
}

static bl_value multilabel_margin_loss_backward(batch_call *c) {
    fold_scores(c, "self");
    fold_scores(c, "target");
    fold_scores(c, "is_target");
    spread_gradient(c, margin_gradient(c));
    return fit(c, forward(c));
}

/* Connectionist temporal classification: log_probs is [T, N, C] ------------------------------- */

/* The lengths of all sequences of the batch, from a tensor or a list. */
static bl_value fold_lengths(const batch_call *c, const char *name) {
    bl_value lengths = arg(c, name);
    if (!is_tuple(lengths))
        return bl_flatten_using_ints(batched(c, name));
    size_t count = item_count(lengths), total = count * (size_t)c->size;
    bl_value *items = scratch(total + 1, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < total; i++)
        items[i] = items_of(lengths)[i % count];
    return bl_tuple(total, items);
}

static bl_value fold_sequences(batch_call *c) {
    if (example_rank(c, "targets") == 1 && is_mapped(c, "target_lengths")) {
        /* Concatenated targets: a wrong length would shift those of the examples that follow. */
        bl_value total = bl_sum_dim_IntList(batched_flat(c, "target_lengths"), 1);
        TRY(require_all(bl_eq_Scalar(total, bl_numel(example(c, "targets"))),
                        "ctc_loss: the target lengths must add up to the size of targets"));
    }
    set_arg(c, "log_probs", fold_batch(batched(c, "log_probs"), 1));
    set_arg(c, "targets", fold_batch(batched(c, "targets"), 0));
    set_arg(c, "input_lengths", fold_lengths(c, "input_lengths"));
    set_arg(c, "target_lengths", fold_lengths(c, "target_lengths"));
    return BL_NONE;
}

/* The second result, a workspace for the backward pass, is as wide as the longest target, so has no
 * common shape when the examples have their own target lengths. It is then cut to that of the first
 * example, and the backward rule works it out again. */
static bl_value ctc_loss(batch_call *c) {
    TRY(fold_sequences(c));
    bl_value results = forward(c);
    bl_value width = bl_at(expected_shape(c, 1), 2);
    return fit(c, BL_TUPLE(bl_at(results, 0), bl_slice(bl_at(results, 1), 2, 0, width)));
}

static bl_value ctc_loss_backward(batch_call *c) {
    static const char *const per_sequence[] = {"grad", "neg_log_likelihood", "log_alpha"};
    TRY(fold_sequences(c));
    for (size_t i = 0; i < COUNT_OF(per_sequence); i++)
        set_arg(c, per_sequence[i], fold_batch(batched(c, per_sequence[i]), 0));
    if (is_mapped(c, "target_lengths"))
        set_arg(c, "log_alpha", bl_at(forward_to(c, "_ctc_loss.Tensor"), 1));
    return split_batch(c, forward(c), 1);
}

static const batching_entry table[] = {
    {"mse_loss", CUSTOM(elementwise_loss)},
    {"mse_loss_backward", CUSTOM(elementwise_loss_backward)},
    {"smooth_l1_loss", CUSTOM(elementwise_loss)},
    {"smooth_l1_loss_backward", CUSTOM(elementwise_loss_backward)},
    {"huber_loss", CUSTOM(elementwise_loss)},
    {"huber_loss_backward", CUSTOM(elementwise_loss_backward)},
    {"soft_margin_loss", CUSTOM(elementwise_loss)},
    {"soft_margin_loss_backward", CUSTOM(elementwise_loss_backward)},
    {"binary_cross_entropy", CUSTOM(binary_cross_entropy)},
    {"binary_cross_entropy_backward", CUSTOM(binary_cross_entropy)},
    {"binary_cross_entropy_with_logits", CUSTOM(elementwise_loss)},

    {"nll_loss_forward", CUSTOM(nll_loss)},
    {"nll_loss_backward", CUSTOM(nll_loss_backward)},
    {"nll_loss2d_forward", CUSTOM(nll_loss)},
    {"nll_loss2d_backward", CUSTOM(nll_loss_backward)},
    {"multi_margin_loss", CUSTOM(multi_margin_loss)},
    {"multi_margin_loss_backward", CUSTOM(multi_margin_loss_backward)},
    {"multilabel_margin_loss_forward", CUSTOM(multilabel_margin_loss)},
    {"multilabel_margin_loss_backward", CUSTOM(multilabel_margin_loss_backward)},

    {"_ctc_loss", CUSTOM(ctc_loss)},
    {"_ctc_loss.Tensor", CUSTOM(ctc_loss)},
    {"_ctc_loss_backward", CUSTOM(ctc_loss_backward)},
    {"_ctc_loss_backward.Tensor", CUSTOM(ctc_loss_backward)},
};
BATCHING_RULES(table);
