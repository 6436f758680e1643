/* Ops that draw random numbers.
 *
 * Under BL_RANDOMNESS_DIFFERENT an op draws once for the whole batch. Under BL_RANDOMNESS_SAME it
 * draws what one example would, and all examples use that: the result is the loop's, had the
 * generator been put back before each example. */
#include "indices.h"

static bool draws_once(const batch_call *c) {
    return c->randomness == BL_RANDOMNESS_SAME;
}

static bl_value refuse_to_share(void) {
    return fail("the op's arguments decide how much it draws, so examples whose arguments differ "
                "cannot get the same draws; use the randomness \"different\"");
}

/* An uninitialised tensor like one example of an argument, shared by all. The batch may be empty.
 */
static bl_value blank_example(const batch_call *c, const char *name) {
    bl_value one = example(c, name);
    dims order = stored_order(one, BL_NONE), sizes = sizes_of(one),
         stored = {.count = 1, .at = {1}};
    for (int i = 1; i < order.count; i++)
        dims_append(&stored, sizes.at[order.at[i] - 1]);
    bl_value blank = bl_empty_memory_format(dims_value(&stored), bl_dtype_of(one), BL_DEFAULT,
                                            bl_device_of(one));
    return bl_select(unpermute(blank, &order), 0, 0);
}

static bl_value generator_of(const batch_call *c) {
    return takes(c, "generator") ? arg(c, "generator") : BL_NONE;
}

/* Numbers in 0..1, from the op's generator. */
static bl_value draw_uniform(const batch_call *c, bl_value shape, bl_value dtype, bl_value like) {
    return bl_rand_generator(shape, generator_of(c), dtype, BL_DEFAULT, bl_device_of(like));
}

static bl_value draw_for_each(batch_call *c) {
    broadcast_arguments(c);
    return forward(c);
}

/* rand, randn and the like, which take no tensor. */
static bl_value new_sample(batch_call *c) {
    if (draws_once(c))
        return expand_batch(c, forward(c));
    set_arg(c, "size", with_batch(c, arg(c, "size")));
    return forward(c);
}

/* randint_like with a bound for each example. The remainder's bias is below high / 2^63. */
static bl_value integers_below(batch_call *c) {
    bl_value high = cast(arg(c, "high"), BL_INT64), largest = bl_sub(high, 1);
    if (draws_once(c))
        return refuse_to_share();
    if (example_rank(c, "high") != 0)
        return DECLINE;
    bl_value dtype = has_arg(c, "dtype") ? arg(c, "dtype") : bl_dtype_of(arg(c, "self"));
    bl_value fits =
        is_floating(dtype) ? bl_ge(largest, 0) : bl_eq(cast(bl_abs(largest), dtype), largest);
    TRY(require_all(fits, "high must be positive, and within the range of the dtype"));
    bl_value blank = bl_empty_like(batched(c, "self"), BL_INT64, BL_DEFAULT, arg(c, "device"));
    bl_value bits = bl_random_to(blank, INT64_MAX, generator_of(c));
    return cast(bl_remainder(bits, pad_rank(high, example_rank(c, "self"))), dtype);
}

/* The op takes only the shape and dtype of `self`, or overwrites it. */
static bl_value sample_like(batch_call *c) {
    if (takes(c, "high") && is_mapped(c, "high"))
        return integers_below(c);
    bl_value self = batched(c, "self");
    if (!draws_once(c)) {
        if (takes(c, "memory_format"))
            return batch_like(c);
        set_arg(c, "self", self);
        return forward(c);
    }
    set_arg(c, "self", blank_example(c, "self"));
    return is_in_place(c) ? bl_copy_(self, forward(c)) : expand_batch(c, forward(c));
}

static bl_value randperm(batch_call *c) {
    bl_value one = forward(c); /* checks that the dtype holds n */
    TRY(one);
    if (draws_once(c))
        return expand_batch(c, one);
    bl_value keys = draw_uniform(c, with_batch(c, bl_shape(one)), BL_FLOAT64, one);
    return cast(bl_argsort(keys, 1), bl_dtype_of(one));
}

/* The probabilities are `p`, or else `self`. */
static bl_value bernoulli(batch_call *c) {
    const char *name = takes(c, "p") ? "p" : "self";
    bl_value self = batched(c, "self"), shape = bl_shape(example(c, "self"));
    int64_t rank = example_rank(c, "self");
    if (example_rank(c, name) > rank || !is_floating(arg(c, name)))
        return fail("the probabilities must be floating point, and broadcast to %s",
                    describe(example(c, "self")));
    bl_value p = bl_expand(bl_detach(broadcastable(c, name, rank)), bl_shape(self));
    if (!draws_once(c)) {
        set_arg(c, "self", self);
        set_arg(c, name, p);
        return forward(c);
    }
    TRY(require_all(bl_logical_and(bl_ge(p, 0), bl_le(p, 1)), "a probability is outside 0..1"));
    bl_value precision = dtype_size(p) == sizeof(double) ? BL_FLOAT64 : BL_FLOAT32;
    bl_value hits = bl_lt(draw_uniform(c, shape, precision, self), p);
    return is_in_place(c) ? bl_copy_(self, hits) : cast(hits, bl_dtype_of(self));
}

/* `mean` and `std` are tensors or numbers. As in libtorch, the result's derivative is zero. */
static bl_value normal(batch_call *c) {
    if (!draws_once(c))
        return draw_for_each(c);
    bl_value mean = example(c, "mean"), std = example(c, "std");
    bl_value like = is_tensor(mean) ? mean : std, shape = bl_shape(like);
    if (is_tensor(mean) && is_tensor(std))
        shape = bl_shape(bl_at(
            bl_broadcast_tensors(BL_TUPLE(blank_example(c, "mean"), blank_example(c, "std"))), 0));
    int64_t rank = (int64_t)item_count(shape);
    bl_value result =
        bl_normal_float_float(0, is_tensor(std) ? bl_float(1) : std, shape, arg(c, "generator"),
                              bl_dtype_of(like), BL_DEFAULT, bl_device_of(like));
    if (is_tensor(std)) {
        TRY(require_all(bl_ge(arg(c, "std"), 0), "a standard deviation is negative"));
        result = bl_mul(result, bl_detach(broadcastable(c, "std", rank)));
    }
    result = bl_add(result, is_tensor(mean) ? bl_detach(broadcastable(c, "mean", rank)) : mean);
    return cast(result, bl_dtype_of(like));
}

/* Samplers that draw until they accept. */
static bl_value by_rejection(batch_call *c) {
    return draws_once(c) ? refuse_to_share() : draw_for_each(c);
}

static bl_value dirichlet(batch_call *c) {
    if (draws_once(c) || example_rank(c, "self") > 0)
        return by_rejection(c);
    set_arg(c, "self", bl_unsqueeze(batched(c, "self"), 1));
    return bl_squeeze_dim(forward(c), 1);
}

/* What libtorch's multinomial does with its random numbers, for [B, ..., categories]. */
static bl_value multinomial_of_one_draw(batch_call *c, bl_value weights, dims sizes) {
    int64_t samples = arg_int(c, "num_samples");
    bl_value totals = bl_sum(weights, BL_TUPLE(-1), bl_bool(true));
    TRY(require_all(
        bl_logical_and(bl_ge(weights, 0), bl_logical_and(bl_isfinite(weights), bl_gt(totals, 0))),
        "the weights of each distribution must be finite, not negative, and not all zero"));
    if (samples == 1 || !arg_int(c, "replacement")) {
        bl_value times = bl_exponential(blank_example(c, "self"), 1, arg(c, "generator"));
        bl_value scores = bl_div(weights, times);
        return samples == 1 ? bl_argmax(scores, -1, bl_bool(true))
                            : bl_at(bl_topk(scores, samples), 1);
    }
    bl_value bounds = bl_contiguous(bl_cumsum(weights, -1));
    bounds = cast(bl_div(bounds, bl_slice(bounds, -1, -1)), BL_FLOAT64);
    bl_value points = expand_batch(c, draw_uniform(c, dims_value(&sizes), BL_FLOAT64, weights));
    return bl_searchsorted(bounds, bl_contiguous(points));
}

static bl_value multinomial(batch_call *c) {
    bl_value weights = bl_detach(batched(c, "self"));
    dims sizes = sizes_of(example(c, "self"));
    if (sizes.count != 1 && sizes.count != 2)
        return fail("the weights must have 1 or 2 dims, not %d", sizes.count);
    if (arg_int(c, "num_samples") <= 0 || !is_floating(weights) || bl_size(weights, -1) == 0)
        return fail("num_samples must be positive, and the weights floating point and not empty");
    sizes.at[sizes.count - 1] = arg_int(c, "num_samples");
    bl_value shape = with_batch(c, dims_value(&sizes));
    if (c->size == 0)
        return bl_new_empty(weights, shape, BL_INT64);
    if (draws_once(c))
        return multinomial_of_one_draw(c, weights, sizes);
    set_arg(c, "self", bl_flatten(weights, 0, -2));
    return bl_reshape(forward(c), shape);
}

static bl_value native_dropout(batch_call *c) {
    const char *name = c->op->params[0].name;
    bl_value input = batched(c, name);
    if (!draws_once(c) || (is_given(c, "train") && !arg_int(c, "train")))
        return draw_for_each(c);
    set_arg(c, name, bl_ones_like(blank_example(c, name)));
    bl_value drawn = forward(c);
    return BL_TUPLE(bl_mul(input, bl_at(drawn, 0)), expand_batch(c, bl_at(drawn, 1)));
}

/* A slope for each element. libtorch draws for those that are not positive, one after another. */
static bl_value draw_slopes(const batch_call *c, bl_value leaking, double lower, double upper) {
    int64_t count = bl_numel(example(c, "self"));
    bl_value shape = draws_once(c) ? BL_TUPLE(count) : bl_shape(leaking);
    bl_value slopes =
        bl_add(bl_mul(draw_uniform(c, shape, BL_FLOAT64, leaking), upper - lower), lower);
    if (!draws_once(c))
        return slopes;
    bl_value turns = bl_cumsum(bl_reshape(leaking, BL_TUPLE(c->size, count)), 1);
    return bl_reshape(bl_take(slopes, bl_sub(turns, 1)), bl_shape(leaking));
}

static bl_value rrelu_with_noise(batch_call *c) {
    bl_value self = batched(c, "self");
    double lower = arg_float(c, "lower"), upper = arg_float(c, "upper");
    if (!arg_int(c, "training"))
        return is_in_place(c) ? bl_leaky_relu_(self, (lower + upper) / 2)
                              : bl_leaky_relu(self, (lower + upper) / 2);
    if (!bl_same(bl_shape(self), bl_shape(arg(c, "noise"))) || lower > upper || !is_floating(self))
        return fail(
            "the input must be floating point with noise of its shape, and lower at most upper");
    bl_value leaking = bl_le(self, 0);
    bl_value slopes = cast(draw_slopes(c, leaking, lower, upper), bl_dtype_of(self));
    slopes = bl_where(leaking, slopes, 1);
    TRY(bl_copy_(arg(c, "noise"), slopes));
    return is_in_place(c) ? bl_mul_(self, slopes) : bl_mul(self, slopes);
}

static bl_value rrelu_with_noise_out(batch_call *c) {
    bl_value result = forward_to(c, "rrelu_with_noise");
    return bl_copy_(bl_resize_as_(arg(c, "out"), result), result);
}

/* Counter-based generators: the key is an argument, so nothing is drawn. ----------------------- */

static bl_value key_split(batch_call *c) {
    return bl_transpose(forward(c), 0, 1);
}

static bl_value key_fold_in(batch_call *c) {
    return is_mapped(c, "data") ? DECLINE : forward(c);
}

/* A key is [2], or has a dim more than `self`; its trailing dims of size 1 share one stream. */
static bl_value keyed_sample(batch_call *c) {
    set_arg(c, "key", pad_rank(batched(c, "key"), example_rank(c, "self") + 1));
    set_arg(c, "self", batched(c, "self"));
    return forward(c);
}

#define SAMPLE_LIKE CUSTOM_OR_IN_PLACE(sample_like)

static const batching_entry table[] = {
    {"rand", CUSTOM(new_sample)},
    {"rand.generator", CUSTOM(new_sample)},
    {"randn", CUSTOM(new_sample)},
    {"randn.generator", CUSTOM(new_sample)},
    {"randint", CUSTOM(new_sample)},
    {"randint.generator", CUSTOM(new_sample)},
    {"randint.low", CUSTOM(new_sample)},
    {"randint.low_generator", CUSTOM(new_sample)},
    {"normal.float_float", CUSTOM(new_sample)},
    {"randperm", CUSTOM(randperm)},
    {"randperm.generator", CUSTOM(randperm)},
    {"rand_like", SAMPLE_LIKE},
    {"rand_like.generator", SAMPLE_LIKE},
    {"randn_like", SAMPLE_LIKE},
    {"randn_like.generator", SAMPLE_LIKE},
    {"randint_like", SAMPLE_LIKE},
    {"randint_like.generator", SAMPLE_LIKE},
    {"randint_like.low_dtype", SAMPLE_LIKE},
    {"randint_like.low_generator_dtype", SAMPLE_LIKE},
    {"randint_like.Tensor", SAMPLE_LIKE},
    {"randint_like.Tensor_generator", SAMPLE_LIKE},
    {"random", SAMPLE_LIKE},
    {"random.from", SAMPLE_LIKE},
    {"random.to", SAMPLE_LIKE},
    {"uniform", SAMPLE_LIKE},
    {"cauchy", SAMPLE_LIKE},
    {"exponential", SAMPLE_LIKE},
    {"geometric", SAMPLE_LIKE},
    {"log_normal", SAMPLE_LIKE},
    {"normal_functional", SAMPLE_LIKE},
    {"normal_", SAMPLE_LIKE},
    {"bernoulli.p", SAMPLE_LIKE},
    {"bernoulli_.float", SAMPLE_LIKE},
    {"bernoulli", CUSTOM(bernoulli)},
    {"bernoulli.Tensor", CUSTOM_OR_IN_PLACE(bernoulli)},
    {"normal.Tensor_float", CUSTOM(normal)},
    {"normal.float_Tensor", CUSTOM(normal)},
    {"normal.Tensor_Tensor", CUSTOM(normal)},
    {"poisson", CUSTOM(by_rejection)},
    {"binomial", CUSTOM(by_rejection)},
    {"_standard_gamma", CUSTOM(by_rejection)},
    {"_standard_gamma_grad", SAME_SHAPE},
    {"_sample_dirichlet", CUSTOM(dirichlet)},
    {"_dirichlet_grad", SAME_SHAPE},
    {"multinomial", CUSTOM(multinomial)},
    {"native_dropout", CUSTOM(native_dropout)},
    {"_fused_dropout", CUSTOM(native_dropout)},
    {"native_dropout_backward", SAME_SHAPE},
    {"rrelu_with_noise", CUSTOM(rrelu_with_noise)},
    {"rrelu_with_noise_", CUSTOM(rrelu_with_noise)},
    {"rrelu_with_noise.out", DEFINED_AS(rrelu_with_noise_out)},
    {"rrelu_with_noise_functional", DECOMPOSED},
    {"_philox_key_split", CUSTOM(key_split)},
    {"_philox_key_fold_in", OVER_LEADING},
    {"_philox_key_fold_in.Tensor", CUSTOM(key_fold_in)},
    {"_philox_uniform", CUSTOM_OR_IN_PLACE(keyed_sample)},
    {"_philox_randint", CUSTOM_OR_IN_PLACE(keyed_sample)},
    {"_philox_normal", CUSTOM_OR_IN_PLACE(keyed_sample)},
};
BATCHING_RULES(table);
