/* The kernels that plans run, and the steps that describe their work. The files here are compiled
 * once for each instruction set, and know nothing of libtorch. */
#ifndef COMPILE_KERNELS_KERNELS_H
#define COMPILE_KERNELS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { STEP_RANK = 12, STEP_OPERANDS = 10, PROGRAM_LENGTH = 40 };

/* A map works on this many elements at a time; a product on this many rows and terms. */
enum { TILE = 512, PRODUCT_ROWS = 384, PRODUCT_DEPTH = 256 };

typedef enum step_kind {
    STEP_MAP,      /* operand 0 = program(the others), combined over loops where its stride is 0 */
    STEP_PRODUCT,  /* operand 0 = the sum of operand 1 * operand 2 over those loops */
    STEP_MAX_POOL, /* operands 0 and 1 = the maxima of operand 2, and their positions */
    STEP_UNPOOL,   /* operand 0 = the sums of operand 1 at the positions in operand 2 */
    STEP_CALL      /* one of libtorch's ops */
} step_kind;

/* Maps compute in float32. An operand of one byte is a bool, 0 or 1, and one of two a bfloat16. */
typedef enum opcode {
    OP_LOAD,
    OP_CONSTANT,
    OP_NEGATE,
    OP_ABS,
    OP_TO_BFLOAT16, /* rounds */
    OP_SQRT,
    OP_EXP,
    OP_LOG,
    OP_TANH,
    OP_ERF,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_MAX,
    OP_MIN,
    OP_LESS,
    OP_AT_MOST,
    OP_EQUAL,
    OP_UNEQUAL,
    OP_WHERE
} opcode;

static inline int arity_of(opcode op) {
    return op < OP_NEGATE ? 0 : op < OP_ADD ? 1 : op < OP_WHERE ? 2 : 3;
}

typedef struct instruction {
    uint8_t op;
    uint8_t from[3]; /* earlier instructions; for a load, the operand */
    uint8_t slot;    /* the tile that holds its result */
    float constant;
} instruction;

typedef struct operand {
    int buffer;
    int width; /* bytes in an element */
    int64_t offset, strides[STEP_RANK];
    int64_t block_stride; /* in a stage, from one block to the next */
} operand;

/* A pooling step's first loops, which stay as they are. */
enum { OUT_ROW, OUT_COLUMN, IN_ROW, IN_COLUMN, POOLING_LOOPS };

/* A scheduled product has its loops in this order. */
enum { BATCH_LOOPS, ROW_LOOPS, COLUMN_LOOPS, SUM_LOOPS, LOOP_CLASSES };

typedef struct step {
    step_kind kind;
    int rank, fixed_rank;
    int64_t sizes[STEP_RANK];
    int operand_count, written_count;

    int length; /* the last instruction gives the result */
    instruction program[PROGRAM_LENGTH];
    opcode combine;   /* OP_ADD, OP_MAX or OP_MIN */
    bool accumulates; /* a product adds to operand 0, which may overlap itself */
    struct {
        int64_t size, stride, padding, dilation;
    } window[2];
    struct call_site *call;

    /* In a stage, the step covers one of its blocks, and `tail` a last one that is smaller. */
    int stage_end;
    int64_t blocks;
    struct step *tail;

    /* The schedule. A map's last two loops are the rows and columns of its tiles. */
    int64_t items, tile_rows, tile_columns;
    int class_ends[LOOP_CLASSES], slot_count;
    bool threaded;
    bool streams; /* its result is too large to stay in cache */
    bool outer;   /* a map that multiplies operand 1, a column, by operand 2, a row */
    bool moves;   /* a map that copies elements that are no floats */

    operand operands[STEP_OPERANDS];
} step;

typedef struct step_run {
    const step *step;
    char *data[STEP_OPERANDS]; /* each operand's first element */
} step_run;

/* Does items [begin, end) of a step_run. Different items may run at the same time. */
typedef void (*kernel)(int64_t begin, int64_t end, void *run);

typedef struct kernels {
    const char *name;
    int lanes, panel; /* floats in a vector, and the columns that a product does at a time */
    kernel run[STEP_CALL];
    kernel run_lanes[2]; /* in float32 and float64: item -1 is a lane_run's uniform part, and the
                            others its workers */
    kernel run_product_double;
} kernels;

/* The sets that this processor can run, the best first; NULL past the last. */
const kernels *kernels_at(int index);

#endif
