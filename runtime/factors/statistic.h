/* Statistics of per-example gradients, and the driver that they share.
 *
 * The driver reads the arguments (driver.c), sorts the examples by shape and by their path through
 * the loss (ways.c), and takes those a chunk at a time (chunks.c) to get their pieces (examples.c).
 * A statistic supplies its cost, and its work on a chunk's pieces.
 */
#ifndef FACTORS_STATISTIC_H
#define FACTORS_STATISTIC_H

#include "factors/pieces.h"
#include "factors/tally.h"

#include <batchlift/clipping.h>

/* What a transformed function was made with. An object owns it. */
typedef struct request {
    const struct statistic *kind;
    bl_clip_options options;
    bl_value loss, axis_name;
    bl_value group_loss; /* none unless by_group */
    bl_value setting;    /* the statistic's own, such as max_norm */
} request;

typedef struct batch {
    bl_value request, cache;
    bl_value args, params; /* the loss's arguments, and the leaves of the first */
    bl_value in_dims;      /* a prefix of `args` that holds 0 and none */
    bl_value group_ids;    /* or none */
    int64_t size;
    bl_value operands;        /* what the statistic takes besides, such as directions */
    double width;             /* for its cost */
    bool is_deferred;         /* the tally gets a `deferred` for each way, and nothing runs */
    bl_value *obstacle;       /* none, or retained: why this call has given a recipe up */
    const struct batch *next; /* a second batch, or NULL */
} batch;

typedef struct chunk {
    const request *asked;
    bl_value params, operands;
    bl_value pieces; /* a batch of them for each parameter */
    int64_t size;
    bool is_careful; /* false where a result with outliers will be thrown away */
} chunk;

typedef struct chunk_result {
    bl_value each;          /* a tree with a row for each example, or none */
    bl_value sums;          /* a tuple like `params` in at least the summing dtypes, or none */
    bl_value outlier_count; /* a float32, of a chunk that is not careful */
    bl_value aux, outputs;  /* these are the driver's to set; see by_products */
} chunk_result;

typedef struct statistic {
    const char *name;
    factor_costs costs;
    bool has_sums;     /* its first result adds up over ranks */
    bool has_outliers; /* a chunk first runs without care for them */
    bool is_pairwise;  /* it takes a loss with several outputs, and is always deferred */
    /* Fills in the batch from a call's arguments, by read_batch. Returns none or an error. */
    bl_value (*read)(batch *b, bl_value args);
    bl_value (*reduce)(const chunk *c); /* gives a chunk_result */
    /* From the batch's tally, the tuple of the results and then aux. */
    bl_value (*finish)(const batch *b, tally found);
} statistic;

/* driver.c ------------------------------------------------------------------------------------- */

bl_value statistic_function(const statistic *kind, bl_value loss, bl_value setting,
                            const bl_clip_options *options);
const request *request_of(bl_value object);

/* Takes the tuple of the parameters, the group ids if there are any, and the loss's other
 * arguments. Returns none or an error. */
bl_value read_batch(batch *b, bl_value args);

bl_value tally_batch(const batch *b);

/* A tally's sums as the user gets them: a tree like the parameters. */
bl_value finished_sums(const batch *b, bl_value sums);

/* The `finish` of a statistic that has only rows. */
bl_value finish_rows(const batch *b, tally found);

/* The arguments for some examples, which must agree in shape. */
bl_value take_examples(const batch *b, const int64_t *numbers, int64_t count);

/* The tally of a batch that is not empty, as examples (ways.c) or as groups (by_group.c). */
bl_value tally_examples(const batch *b);
bl_value tally_groups(const batch *b);

/* The loss of a group, as tally_groups calls it. */
bl_value group_loss_of(bl_value loss, const bl_clip_options *options);

/* explain.c: the text of bl_plan_of, for a deferred batch. */
bl_value explain(const batch *b);

#endif
