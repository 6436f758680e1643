/* A lane program while it is built: instructions that each name their result by their position. */
#ifndef COMPILE_LANES_CODE_H
#define COMPILE_LANES_CODE_H

#include "compile/kernels/lanes.h"
#include "graph/graph.h"

/* The number of an instruction, which stands for one element of a tensor in each lane. */
typedef int32_t scalar;

/* One element of a tensor for each lane. */
typedef struct lane_place {
    const graph_value *value;
    int64_t offset, strides[LANE_AXES];
} lane_place;

typedef struct draft_instruction {
    int32_t op;
    scalar from[3];
    bool is_uniform; /* it is the same in all lanes */
    union {
        double constant;
        size_t place; /* of a load or a store, in `places` */
    };
} draft_instruction;

/* Zero at first, but for its type and axes. After memory runs out it is `failed`, and takes no
 * more. */
typedef struct draft {
    bool is_double, failed;
    int64_t axes[LANE_AXES];
    draft_instruction *instructions;
    lane_place *places;
    size_t length, place_count;
    scalar *table; /* a hash set of the instructions, each plus 1 */
    size_t table_room;
} draft;

/* These give an equal instruction if there is one, and simplify what they can. */
scalar draft_constant(draft *d, double value);
scalar draft_load(draft *d, const lane_place *place);
scalar draft_apply(draft *d, int op, scalar a, scalar b, scalar c);

void draft_store(draft *d, const lane_place *place, scalar value);
void draft_check(draft *d, scalar failure);
void draft_free(draft *d);

/* A finished program. Its tensors are its inputs, followed by its outputs. */
typedef struct lane_program {
    lane_code code;
    const kernels *kernels;
    struct lane_port {
        size_t tensor;
        int64_t offset, strides[LANE_AXES];
        bool is_packed; /* many rows of lanes read it, so it is first copied to lie together */
    } *ports;
    struct lane_tensor {
        bl_value ref,
            strides; /* retained: a tensor of its outline, and how the ports take it to lie */
    } *tensors;
    size_t port_count, input_count, tensor_count;
    double nanoseconds; /* an estimate, for all lanes on one thread */
} lane_program;

/* allocate.c: an object that owns the program for what the draft stores. `outputs` is the tuple of
 * the refs that it stores to. The program's inputs are refs of `g`. */
bl_value lane_program_new(const draft *d, const graph *g, bl_value outputs, const kernels *set);
lane_program *lane_program_of(bl_value object);

/* run.c: the function from the tuple of its inputs to that of its outputs. */
bl_value lane_function(bl_value program);
const lane_program *lane_program_in(bl_value function);

/* Runs it up to `count` times on each tile, while the output at `mask` is true there. The outputs
 * go to `targets`, which may be among the inputs. Gives whether the mask is still true anywhere. */
bl_value lane_repeat(const lane_program *p, bl_value inputs, bl_value targets, size_t mask,
                     int64_t count);

#endif
