/* The catalog of ops, read from the linked libtorch. Records are never freed. */
#ifndef OPS_CATALOG_H
#define OPS_CATALOG_H

#include "ops/facts.h"

#include <stdatomic.h>

enum { OP_MAX_ARGS = 64 };

typedef struct op_param {
    const char *name;
    shim_type type;      /* of the items, for a list */
    bool list;           /* passed as a tuple */
    bool optional;       /* may be none */
    bool optional_items; /* Tensor?[] */
    bool written;        /* the op writes to it */
    bool aliased;        /* it shares memory with a result or an argument */
    bool keyword_only;
    int fixed_length;       /* the 2 of int[2]; otherwise 0 */
    bl_value default_value; /* BL_DEFAULT if there is none */
} op_param;

/* How an op follows from another one, its `base`. */
typedef enum op_form {
    FORM_OWN,           /* it has no base */
    FORM_IN_PLACE,      /* add_.Tensor, from add.Tensor */
    FORM_IN_PLACE_VIEW, /* t_, from t */
    FORM_OUT,           /* add.out, from add.Tensor */
    FORM_VIEW_COPY,     /* t_copy, from t */
    FORM_FOREACH        /* _foreach_add.List, from add.Tensor */
} op_form;

/* The tables of the registry. An op has at most one entry in each of the first RULE_TABLES. */
typedef enum rule_table {
    RULES_BATCHING,
    RULES_DERIVATIVE,
    RULES_ONNX,
    RULES_COMPOSITE,
    RULES_LOWERING,
    RULES_LANES,
    RULES_FACTORS,
    RULE_TABLES,
    OP_FACTS = RULE_TABLES,
    PARAMETER_FACTS
} rule_table;

typedef struct op_record {
    const char *name;        /* "add.Tensor", "relu", "mylib::scale" */
    const char *stem;        /* "add" */
    const char *schema;      /* as libtorch prints it */
    uint64_t id, stem_id;    /* the bits of bl_op("add.Tensor") and of bl_op("add") */
    shim_op *handle;         /* NULL once a custom op is unloaded */
    shim_op *retired_handle; /* what it was until then; another thread may still be using it */
    unsigned traits;         /* shim_trait bits: tags and kernels */
    bool builtin;            /* in the aten namespace */
    int param_count, result_count;
    op_param *params, *results;
    uint64_t tensor_params;  /* a bit for each parameter that holds tensors */
    uint64_t written_params; /* and for each that the op writes to */
    bool is_view;            /* by its schema, a result may alias the first argument */
    bool is_foreach;         /* it takes lists, item by item, even if it has no base */
    op_facts facts;
    uint64_t draw_switches; /* a bit for each parameter that can turn its draws off */
    op_form form;
    const struct op_record *base;
    struct op_record *_Atomic next_overload;
    const void *_Atomic rules[RULE_TABLES];
    atomic_bool warned_of_loop;
} op_record;

/* Whether an op has any of these op_fact flags. */
static inline bool op_is(const op_record *op, unsigned facts) {
    return (op->facts.flags & facts) != 0;
}

/* ATen's ops, in libtorch's order of registration. */
size_t catalog_size(void);
const op_record *catalog_at(size_t index);

/* The overload with exactly this name ("add.Tensor"; "sum" is the default overload), or NULL. */
const op_record *op_named(const char *name);

/* The first overload of a name without its overload part, or NULL. */
const op_record *op_overloads(const char *stem);

/* The known op name that is closest to `name`. */
const char *op_nearest_name(const char *name);

/* The position of a parameter, or -1. */
int op_param_index(const op_record *op, const char *name);

/* The same for a parameter that the op must have: with -1, an error is noted in the scope. */
int op_required_param(const op_record *op, const char *name);

/* Whether libtorch defines the op by other ops (CompositeImplicitAutograd). */
bool op_is_composite(const op_record *op);

/* The function value of one overload. */
static inline bl_value op_function(const op_record *op) {
    return (bl_value){op->id};
}

/* The number of parameters before the out= ones, and where `base` has the `index`th of them. */
int op_input_count(const op_record *op);
int op_base_param(const op_record *op, const op_record *base, int index);

/* Goes through the tensors among an op's arguments, those in lists too:
 *     for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) use(walk.tensor); */
typedef struct tensor_walk {
    bl_value tensor;
    int param;
    const bl_value *args, *items;
    uint64_t params_left;
    size_t items_left;
} tensor_walk;

static inline tensor_walk walk_tensors(const op_record *op, const bl_value *args) {
    return (tensor_walk){.args = args, .params_left = op->tensor_params};
}

static inline bool next_tensor(tensor_walk *walk) {
    for (;;) {
        if (walk->items_left > 0) {
            walk->items_left--;
            walk->tensor = *walk->items++;
        } else if (walk->params_left) {
            walk->param = __builtin_ctzll(walk->params_left);
            walk->params_left &= walk->params_left - 1;
            walk->tensor = walk->args[walk->param];
        } else {
            return false;
        }
        if (is_tensor(walk->tensor))
            return true;
        if (is_tuple(walk->tensor)) {
            walk->items = items_of(walk->tensor);
            walk->items_left = item_count(walk->tensor);
        }
    }
}

/* For start-up. */
bl_value catalog_load(void);
void find_form(op_record *op);

/* For the dispatcher: the record behind a function value (the first overload, with `*exact` false,
 * if it names them all) and the one behind libtorch's own handle. NULL if there is none. */
const op_record *op_of_function(bl_value f, bool *exact);
const op_record *op_of_handle(const shim_op *handle);
void op_forget(const shim_op *handle);

/* How many known ops have been removed so far, as when one is defined again. */
size_t forgotten_op_count(void);

#endif
