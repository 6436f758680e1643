/* Programs over lanes: straight-line code in which each register holds one number for each example
 * of a tile. A bool or a small integer is held as a number of the program's type. */
#ifndef COMPILE_KERNELS_LANES_H
#define COMPILE_KERNELS_LANES_H

#include "compile/kernels/kernels.h"

/* The lanes are the points of a grid with this many axes, of which the last varies fastest. */
enum { LANE_AXES = 3 };

/* A register is a whole number of blocks. */
enum { LANE_BLOCK_BYTES = 256, MOST_LANE_BLOCKS = 8, UNIFORM_BYTES = 64 };

/* These follow the opcodes of maps. */
enum {
    OP_SIN = OP_WHERE + 1,
    OP_COS,
    OP_EXPM1,
    OP_FLOOR,
    OP_ASIN,
    OP_ACOS,
    OP_SPLAT, /* of a uniform register */
    OP_STORE,
    OP_CHECK, /* the run fails unless it is zero */
    OP_ATAN2,
    OP_POW,
    OP_MULTIPLY_ADD,      /* a * b + c */
    OP_MULTIPLY_SUBTRACT, /* a * b - c */
    OP_SUBTRACT_PRODUCT   /* c - a * b */
};

static inline int lane_arity(int op) {
    return op <= OP_WHERE ? arity_of((opcode)op) : op < OP_ATAN2 ? 1 : op < OP_MULTIPLY_ADD ? 2 : 3;
}

/* A load has its access in `from[0]`, a store in `to`, and a constant its position in `from[0]`. */
typedef struct lane_instruction {
    int32_t op, to, from[3];
} lane_instruction;

typedef enum lane_element { LANE_REAL, LANE_BOOL, LANE_INT32, LANE_INT64 } lane_element;

/* One number for each lane, in memory. */
typedef struct lane_access {
    char *data;
    int64_t strides[LANE_AXES]; /* in elements */
    lane_element element;       /* integers are only stored */
} lane_access;

typedef struct lane_code {
    bool is_double;
    int64_t axes[LANE_AXES];
    int blocks; /* in a register */
    /* The instructions come in three parts. The first computes what all lanes agree on, once, in
     * *uniform* registers of one vector. The second runs once for each worker, and the third for
     * each tile. */
    const lane_instruction *instructions;
    size_t uniform_end, setup_end, length, uniform_count, register_count;
    const double *constants;
} lane_code;

/* For a program that stores over what it loads, and runs again on that. */
typedef struct lane_repeats {
    size_t mask; /* the store that says whether a lane goes on */
    int64_t count;
} lane_repeats;

typedef struct lane_run {
    const lane_code *code;
    const lane_access *accesses;
    char *uniforms,
        *registers; /* aligned to 64 bytes; there is a set of the latter for each worker */
    int64_t tile_count, tiles_at_a_time;
    const lane_repeats *repeats; /* or NULL */
    _Atomic int64_t next_tile;
    _Atomic bool failed, is_unfinished;
} lane_run;

static inline int64_t lanes_in_tile(const lane_code *code) {
    return (int64_t)code->blocks * LANE_BLOCK_BYTES / (code->is_double ? 8 : 4);
}

#endif
