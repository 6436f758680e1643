/* Tries an op on one example, to learn whether the loop accepts the call and what it gives.
 * Answers are remembered by shapes, strides, dtypes and options, so this is rarely paid for. */
#ifndef DISPATCH_PROBE_H
#define DISPATCH_PROBE_H

#include "ops/catalog.h"
#include "value/tensor.h"

/* One tensor among the results. */
typedef struct outline {
    bl_value dtype;
    char device[24];
    bool aliases_argument, contiguous;
    int rank;
    int64_t sizes[];
} outline;

/* The op's results with an outline for each tensor, as a tree and flat. */
typedef struct probe_answer {
    bl_value results, leaves;
} probe_answer;

/* Gives the loop's error, or a packed probe_answer.
 * `args` are the bound arguments at any level. With `afresh`, what is remembered is not used. */
bl_value probe(const op_record *op, const bl_value *args, bool afresh);

/* NULL for a leaf that is no tensor. */
const outline *outline_of(bl_value leaf);
const outline *outline_at(bl_value probed, size_t index);
dims outline_sizes(const outline *tensor);

/* Forgets all answers, and frees their memory. */
void probe_forget(void);

#endif
