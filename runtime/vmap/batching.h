/* What a batching rule is, and what it works with.
 *
 * A rule runs one level below its vmap. A mapped argument has the batch as dim 0, and so must each
 * tensor that the rule returns. Around the rule, the dispatcher does what all rules would repeat:
 *
 * - It first runs the op on one example (once per combination of shapes, dtypes and options). So a
 *   rule only sees calls whose shapes, dims and dtypes the loop accepts, and can ask what the
 *   results look like. What depends on the values, such as an index in range, is the rule's to
 * check.
 * - It answers an empty batch itself, views aside, and checks the rule's shapes and dtypes.
 * - It copies a result that wrongly aliases an argument or repeats one example's memory.
 * - It makes written arguments mapped, and returns them as the results.
 * - It moves a mapped 0-dim CPU tensor to the device of the other arguments.
 *
 * A call that draws random numbers is not tried on an example. It reaches its rule even with an
 * empty batch, or with no mapped argument under BL_RANDOMNESS_DIFFERENT, and never under
 * BL_RANDOMNESS_ERROR.
 */
#ifndef VMAP_BATCHING_H
#define VMAP_BATCHING_H

#include "dispatch/dispatch.h"
#include "ops/registry.h"
#include "value/tensor.h"

#include <batchlift/transforms.h>

typedef struct batch_call batch_call;

typedef struct batching_rule {
    bl_value (*run)(batch_call *c);
    const char *names[4]; /* a kind's settings: mostly parameter names */
    int numbers[2];
    bool per_example; /* runs at the vmap's own level, on one example's shapes */
    bool in_place;    /* also serves the op's in-place form, with c->op set to that */
    bool decomposed;  /* libtorch's CompositeExplicitAutograd kernel is made of other ops: run it */
    bool looped;      /* libtorch's composite kernel reads raw data: skip it */
    bool claims_written; /* calls writable() itself, also for what the schema says is written */
    bool lays_out;       /* like a view, it is about strides, so it also runs for an empty batch */
    const char *refusal;
} batching_rule;

typedef struct batching_entry {
    const char *op;
    batching_rule rule;
} batching_entry;

/* clang-format off */
#define CUSTOM(function) {.run = (function)}
/* The op written in terms of others, as for one example: arg() gives the example's tensors. */
#define DEFINED_AS(function) {.run = (function), .per_example = true}
#define DECOMPOSED {.decomposed = true}
#define LOOPED {.looped = true}
#define REFUSED(reason) {.refusal = (reason)}
/* clang-format on */
#define BATCHING_RULES(table) REGISTER_RULES(RULES_BATCHING, table)

struct batch_call {
    const op_record *op;
    const batching_rule *rule;
    struct batch_level *level;
    int64_t size; /* of the batch */
    bl_randomness randomness;
    const bl_value *given; /* the arguments as one example sees them */
    uint64_t mapped;       /* a bit for each argument that is, or holds, a mapped tensor */
    uint64_t shared_results;
    bl_value expected; /* see probe.h; none for a call that draws random numbers */
    bl_value args[OP_MAX_ARGS];
};

/* Arguments are read and set by name, with arg() and its kin (ops/call.h). */
bool is_mapped(const batch_call *c, const char *name);
bool item_is_mapped(const batch_call *c, const char *name, size_t index);

/* An argument as the caller gave it, for its per-example shape: bl_size(example(c, "self"), 0). */
bl_value example(const batch_call *c, const char *name);
int64_t example_rank(const batch_call *c, const char *name);

/* A tensor argument, or each in a list, with the batch in front: a shared one is expanded to it
 * without a copy. None stays none. */
bl_value batched(const batch_call *c, const char *name);

/* libtorch lets a 0-dim CPU tensor meet tensors on another device, but not once it has dims. If the
 * argument `given` is such a one, moves `x`, which stands for it, to that device. */
bl_value scalar_to_device(const batch_call *c, bl_value given, bl_value x);

/* Makes an argument mapped that the op writes to although its schema does not say so. Gives it,
 * or the error for writing to a tensor that all examples share. */
bl_value writable(batch_call *c, const char *name);

/* One example's `index`th result, counting through lists. None for an undefined tensor. */
bl_value expected_shape(const batch_call *c, size_t index);
bl_value expected_dtype(const batch_call *c, size_t index);

/* Reshapes each result to [B, expected shape] and casts it to the expected dtype. One that the op
 * leaves undefined is dropped, and one with no elements is made afresh, so it may be passed as
 * none. */
bl_value fit(const batch_call *c, bl_value results);

/* The one value that all examples have in `values`, for the rule to read on the host. If they
 * differ, the batch is split (split.h), or under BL_FALLBACK_ERROR it is an error. */
bl_value batch_agree(batch_call *c, bl_value values);

/* The op "mul" or "bmm" on two tensors with the batch as dim 0, which gives `sizes`. A large result
 * may wait to be computed: see dispatch/deferred.h. */
bl_value batch_product(const batch_call *c, const char *op, bl_value left, bl_value right,
                       bl_value sizes);

/* Says that the `index`th result has no batch dim, being the same for all examples. */
void share_result(batch_call *c, size_t index);

bl_value expand_batch(const batch_call *c, bl_value x);   /* [...] -> [B, ...], no copy */
bl_value with_batch(const batch_call *c, bl_value shape); /* (m, n) -> (B, m, n) */
bl_value pad_rank(bl_value x, int64_t rank);              /* [B, n] -> [B, 1, n] for rank 2 */
bl_value fold_batch(bl_value x, int64_t dim);             /* [B, m, n] -> [m, B*n] for dim 1 */
bl_value split_batch(const batch_call *c, bl_value x, int64_t dim); /* the inverse */

/* How a call ran. */
typedef enum batch_way { WAY_RULE, WAY_DERIVED, WAY_COMPOSITE, WAY_LOOP, WAY_REFUSED } batch_way;

/* The step that the dispatcher tries first for an op. */
batch_way batch_way_of(const op_record *op);

/* The entry that serves an op: its own, or its base's if that takes the in-place form. */
const batching_rule *batch_rule_of(const op_record *op);

/* Runs the batching rule of `call`'s op on plain arguments, if that rule is a definition. */
bl_value run_batching_definition(const op_call *call);

/* Sees each call with a mapped argument on this thread, at the level that the call came to.
 * `around` calls `proceed`, which also says how the call ran, and returns the call's result. */
typedef struct batch_observer {
    bl_value (*around)(struct batch_observer *self, batch_call *c,
                       bl_value (*proceed)(batch_call *c, batch_way *way));
    /* Optional: is told that `read` has split a batch, after a run of that many seconds. */
    void (*split)(struct batch_observer *self, const char *read, size_t group_count,
                  double seconds);
    bool tests_rules; /* so an op that fails on the batch is not tried on each example */
} batch_observer;

/* Sets this thread's observer, or none with NULL, and returns the previous one. */
batch_observer *batch_observe(batch_observer *observer);

#endif
