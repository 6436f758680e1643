/* What is true of an op beyond its schema and its tags. rules/facts.c and rules/views.c say which
 * op has which fact, and each op's record has its own. */
#ifndef OPS_FACTS_H
#define OPS_FACTS_H

#include "value/value.h"

struct op_record;

typedef enum op_fact {
    /* Values and derivatives. */
    UNINITIALISED = 1 << 0,  /* the elements of its result mean nothing */
    IGNORES_VALUES = 1 << 1, /* only its arguments' shapes and dtypes decide its result */
    READS_METADATA = 1 << 2, /* it answers a question about tensors, but not about their elements */
    DETACHES = 1 << 3,       /* its result has no derivative */
    ADOPTS_FRESH = 1 << 4,   /* it is how a host hands over a tensor that it has just filled */
    CHECKS_INDICES = 1 << 5, /* it fails on a bad index, so a function may call it for that alone */
    GIVES_SIZES = 1 << 6,    /* the numbers among its results follow from its arguments' shapes */
    REPEATS_DRAWS = 1 << 7,  /* it is tagged as random, but draws from a seed that it is given */
    SKIPS_UNWANTED = 1 << 8, /* it leaves out the results that its `output_mask` does not ask for */
    STAYS_WHOLE = 1 << 9,    /* a composite whose kernel drops its checks on wrappers */
    /* Writes. */
    KEEPS_OUTLINE = 1 << 10,   /* its result always has the shape and dtype of its first argument */
    TAKES_OUT_DTYPE = 1 << 11, /* it computes in the dtype of its out= tensor, unless given one */
    ADDS_TO_OUT = 1 << 12,     /* it reads its out= tensor */
    REBINDS = 1 << 13,         /* it gives its first argument other memory or another shape */
    RESIZES = 1 << 14,         /* and keeps the memory, unless the tensor grows */
    /* Views. */
    SAME_VIEW = 1 << 15,        /* its result is its first argument */
    COUNTS_IN_MEMORY = 1 << 16, /* it takes strides, which count in the first argument's memory */
    RESHAPES = 1 << 17,         /* in a graph, where strides mean nothing, it stands for reshape */
    COPIES = 1 << 18, /* its result is new memory with the elements of its first argument */
    /* Effects. */
    TOUCHES_FILES = 1 << 19 /* it reads or writes one, so no saved model may call it */
} op_fact;

/* A call to add to a graph: an overload's name, or NULL for none, and a tuple of arguments. */
typedef struct named_call {
    const char *op;
    bl_value args;
} named_call;

/* One of the results of a view op. `source` stands for args[0]. */
typedef struct view_call {
    const struct op_record *op;
    const bl_value *args;
    bl_value source, result;
    size_t index;
} view_call;

/* Each function is optional, and takes bound arguments. */
typedef struct op_facts {
    unsigned flags;
    /* A bit for each parameter that this call writes to, although the schema does not say so. */
    uint64_t (*hidden_writes)(const struct op_record *op, const bl_value *args);
    /* For an op tagged as having a shape that depends on values: whether this call does. */
    bool (*shape_varies)(const struct op_record *op, const bl_value *args);
    /* The one number that fills the result. */
    bl_value (*filler)(const struct op_record *op, const bl_value *args);
    /* The same view, as one of the few ops that graphs have for views. */
    named_call (*canonical_view)(const view_call *view);
    /* What gives `source` with the part that the view shows replaced by `result`. */
    named_call (*inverse_view)(const view_call *view);
} op_facts;

/* `op` is an overload, or "stem.*" for all of a stem's, where the stem may have wildcards. The
 * facts of all entries that match an op add up. */
typedef struct fact_entry {
    const char *op;
    op_facts facts;
} fact_entry;

/* A fact of every op, custom ones too, that has a parameter of this name. */
typedef struct parameter_entry {
    const char *parameter;
    unsigned flags;
    bool switches_draws; /* the op draws nothing when the argument is false or zero */
} parameter_entry;

/* A bit for each parameter that a call writes to. */
uint64_t op_writes(const struct op_record *op, const bl_value *bound);

/* Whether a call draws random numbers: dropout outside training, for one, does not. */
bool op_draws(const struct op_record *op, const bl_value *bound);

/* Whether the shape of a call's result depends on the elements of its arguments. */
bool op_shape_varies(const struct op_record *op, const bl_value *bound);

/* For the catalog and the registry. */
void facts_add(struct op_record *op, const op_facts *more);
void facts_add_parameter(struct op_record *op, const parameter_entry *entry);

#endif
