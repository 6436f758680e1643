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

typedef enum home {
    HOME_ARENA, /* a part of the memory that a run allocates for its temporaries */
    HOME_BLOCK, /* a temporary of one stage, which each thread has for the block that it is on */
    HOME_OWN,   /* a new tensor, which the caller gets */
    HOME_CALL,  /* what one of libtorch's ops returned */
    HOME_INPUT,
    HOME_HELD /* a capture or a constant */
} home;

typedef struct buffer {
    home home;
    int dtype;
    int64_t count;
    size_t place;    /* bytes into the arena, or the position among the arguments' leaves */
    bl_value tensor; /* HOME_HELD */
    bool layered;    /* later writes go over earlier ones */
    bool kept;       /* it is needed after the last step */
    int shaper;      /* HOME_OWN: 1 + the output that is the whole of it, or 0 */
    int writers, readers;
    int first, last; /* the first step that writes it, and the last that touches it */
} buffer;

/* A STEP_CALL: a node's tensor arguments, wrapped numbers aside, then its tensor results. */
struct call_site {
    graph_node *node;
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
    bl_value interpreted; /* instead of all that: a graph that steps cannot express */
    bl_value cuda_graph;  /* none, or what runs that graph on a GPU (cuda_graph.h) */
    bool draws;           /* a run that fails cannot be taken back */
    bool failed;          /* memory ran out while it was made */
} plan;

/* Building. After a failure these do nothing, and give tensors that are harmless to pass on. */

int add_buffer(plan *p, home where, int dtype, int64_t count);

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

/* Operand `index` of `reader` is in a buffer that operand `key` of `source` covers once. Splits the
 * reader's loops as needed, and gives each operand of the source over them. False if it cannot. */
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
