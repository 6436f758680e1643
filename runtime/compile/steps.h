/* What a graph is lowered to: steps that read and write buffers through strides.
 *
 * A step is a loop nest. Each operand has a stride for each loop, so views cost nothing, and one
 * operation, follow_operand(), serves for fusing steps and for removing copies. All writes to a
 * buffer come before all reads of it.
 */
#ifndef COMPILE_STEPS_H
#define COMPILE_STEPS_H

#include "compile/kernels/kernels.h"
#include "graph/graph.h"

/* A tensor in a buffer, counted in elements. */
typedef struct strided {
    int buffer, rank;
    int64_t offset, sizes[STEP_RANK], strides[STEP_RANK];
    float number; /* what a formula takes it for, if `buffer` is NUMBER */
} strided;

enum { NUMBER = -1 };

typedef enum storage {
    IN_ARENA,  /* a part of the memory that a run allocates for its temporaries */
    IN_BLOCK,  /* a temporary of one stage, which each thread has for the block that it is on */
    IN_OUTPUT, /* a new tensor, which the caller gets */
    IN_CALL_RESULT, /* what one of libtorch's ops returned */
    IN_INPUT,
    IN_HELD /* a capture or a constant */
} storage;

typedef struct buffer {
    storage storage;
    int dtype;
    int64_t count;
    size_t place;    /* bytes into the arena, or the position among the arguments' leaves */
    bl_value tensor; /* IN_HELD */
    bool layered;    /* later writes go over earlier ones */
    bool kept;       /* it is needed after the last step */
    int output; /* if one output covers all of it, which one: it is allocated in that shape. Else
                   -1. */
    int writers, readers;
    int first, last; /* the first step that writes it, and the last that touches it */
} buffer;

/* A STEP_CALL: a node's tensor arguments, wrapped numbers aside, then its tensor results. */
struct call_site {
    graph_node *node;
    /* NULL, or an op to call instead of the node's, with the arguments of the same names. Its
     * results are dropped. It writes to the caller's tensors, or checks that such a write works. */
    const op_record *instead;
    const op_record *in_place; /* NULL, or the same op writing to its first argument */
    int argument_count, result_count;
    strided tensors[];
};

typedef struct plan {
    const kernels *kernels;
    buffer *buffers;
    step **steps;
    size_t buffer_count, step_count;
    size_t arena_bytes, block_bytes; /* each worker has its blocks after the arena */
    int workers;
    bl_value result_like; /* the result's tree, and its leaves */
    bl_value result_leaves;
    strided *outputs; /* one for each of those leaves */
    strided *writes;  /* pairs: what to overwrite, and with what */
    size_t write_count;
    bl_value interpreted;  /* instead of all that: a graph that steps cannot express */
    bl_value why_unrolled; /* as in its graph */
    bool uses_blas;
    bool draws;  /* a run that fails cannot be taken back */
    bool failed; /* memory ran out while it was made */
} plan;

/* Building. After a failure these do nothing, and give tensors that are harmless to pass on. */

int add_buffer(plan *p, storage where, int dtype, int64_t count);

/* A row-major tensor in a new buffer of the arena. */
strided add_tensor(plan *p, int dtype, int rank, const int64_t *sizes);

/* A step whose loops are the dims of `shape`, with no operand yet. */
step step_over(step_kind kind, const strided *shape);

/* Adds `tensor`, broadcast from the right, as an operand. Gives its position. */
int add_operand(step *s, const strided *tensor);

/* The position of an equal instruction, or else of a new one; -1 if the program is full. */
int add_instruction(step *s, instruction wanted);

/* Makes instruction `result` the last, and drops what it does not need. */
void finish_program(step *s, int result);

/* Appends a step that reads past the copies behind its inputs. */
void add_step(plan *p, step *s);

/* The same for a step that writes the whole of new buffers. They may be laid out to suit it, with
 * the tensors that it was given as copies, which go away if all their readers can see past them. */
void add_defining_step(plan *p, step *s);

void add_copy(plan *p, const strided *to, const strided *from);

/* `tensor` as it lies behind any copies, if strides can say that. */
strided behind_copies(const plan *p, const strided *tensor);

/* Sets a key for each loop: the step's result should lie with the largest outermost. */
void choose_layout(const plan *p, step *s, int64_t *keys);

/* Loops. */

int64_t step_size(const step *s);
int64_t operand_extent(const step *s, int index); /* its elements, not counting repeats */

bool is_copy(const plan *p, const step *s);
bool is_plain_map(const step *s); /* one that does not reduce */

/* Orders the loops by `keys`, largest first, and merges or drops those that it can. */
void tidy_loops(step *s, const int64_t *keys);

/* clang-format off */
/* Rewrites `source` over the loops of `reader`, so that the reader can do the source's work itself.
 * Operand `index` of the reader must be in a buffer that operand `key` of the source covers once.
 * `followed` gets each of the source's operands, with strides over the reader's loops, which are
 * split where one runs across several of the source's. False if strides cannot say it.
 *
 * For y = exp(x.T).flatten() + 1, with x of shape [3, 2]:
 *
 *   source     for i < 2, j < 3:   t[3i + j] = exp(x[i + 2j])
 *   reader     for k < 6:          y[k] = t[k] + 1
 *   split      for j < 3, i < 2:   y[3i + j] = t[3i + j] + 1
 *   followed                       x has the strides (2, 1) over (j, i)
 *   fused                          y[3i + j] = exp(x[i + 2j]) + 1
 */
/* clang-format on */
bool follow_operand(step *reader, int index, const step *source, int key, operand *followed);

/* Computes operand `index` of the map `reader` within it, as the map `source` does, if it can. */
bool absorb_map(step *reader, int index, const step *source);

/* Passes, in their order. */

/* False if steps cannot express the graph. */
bool lower_graph(plan *p, const graph *g);
void optimise_steps(plan *p);
void find_stages(plan *p);
void schedule_steps(plan *p);
void place_buffers(plan *p);

/* Recounts each buffer's readers, writers, first and last step. */
void count_accesses(plan *p);

/* Goes through the buffers that a step touches: buffer_at gives -1 at the end. */
int buffer_at(const step *s, int index, bool *written);

size_t buffer_bytes(const buffer *b);
size_t arena_size(const plan *p); /* with the workers' blocks */
void free_step(step *s);

/* The plan that an object from plan_new owns. */
const plan *plan_of(bl_value object);

#endif
