/* Regions: nodes of a graph that become one lane program.
 *
 * A region has up to three *axes*: large dims, such as a batch, along which its nodes do not mix
 * elements. Each of its values is a scalar for each of the elements at one point of those axes.
 * An axis may lie anywhere in a value, also folded into a dim with others. So a value has only the
 * distance, in its row-major elements, from one point of each axis to the next.
 *
 * A rule lays a *space* of loops over its node, reads the operands as arrays of scalars with an
 * item for each point of the space apart from the axes, and writes such an array to each result.
 */
#ifndef COMPILE_LANES_REGION_H
#define COMPILE_LANES_REGION_H

#include "compile/lanes/code.h"
#include "compile/lower.h"

typedef struct lane_value {
    scalar *scalars;            /* NULL for a value from outside the region */
    int64_t strides[LANE_AXES]; /* 0 where it is the same all along an axis */
} lane_value;

typedef struct region {
    const graph *g;
    const graph_node *node; /* the one at hand */
    const struct lane_rule *rule;
    draft code;
    bool has_axes;
    lane_value *values; /* by id */
} region;

enum { MOST_LIBRARY_CALLS = 8192 };

typedef struct lane_rule {
    /* Gives false to decline. It may have added instructions by then, which nothing will use. */
    bool (*run)(region *r);
    const char *text;   /* a kind's setting */
    bool moves;         /* it only rearranges its first argument, which steps do for nothing */
    bool checks;        /* it has no result, and may fail */
    bool calls_library; /* its function is not vectorised, so it is for few elements only */
} lane_rule;

typedef struct lane_entry {
    const char *op;
    lane_rule rule;
} lane_entry;

#define LANE_RULES(table) REGISTER_RULES(RULES_LANES, table)

/* An op's own rule, or for one that maps compute by a formula, the rule that does that; or NULL. */
const lane_rule *lane_rule_of(const op_record *op);

typedef struct lane_space {
    strided shape;
    int64_t sizes[STEP_RANK], count; /* apart from the axes */
    struct {
        int dim;        /* -1 where it lacks the axis */
        int64_t stride; /* in that dim's positions */
    } axes[LANE_AXES];
} lane_space;

/* A ref as an operand, to be viewed with the functions of lower.h. */
strided lane_operand(const region *r, bl_value ref);
strided lane_argument(const region *r, int index);
strided lane_result(const region *r, size_t index);

/* Finds the axes in the loops of `shape`, from operands that are broadcast to it. The dims whose
 * bits are set in `whole` must hold none. */
bool lane_space_over(region *r, lane_space *space, const strided *shape, unsigned whole, int count,
                     const strided *operands);

/* A row-major array in scratch memory, or NULL to decline. */
scalar *lane_read(region *r, const lane_space *space, strided x);

/* Several writes may each cover a part of a result, or go over one another. */
bool lane_write(region *r, const lane_space *space, strided result, const scalar *scalars);

/* Whether a result is needed by anything. */
bool lane_result_is_used(const region *r, size_t index);

/* A formula (expression.h) on scalars. */
scalar lane_formula(region *r, const char *text, const scalar *terms);
#define LANE(r, text, ...) lane_formula(r, text, (const scalar[]){__VA_ARGS__})

/* Whether the region can hold a tensor's dtype. */
bool lane_has_real(const region *r, bl_value ref);

/* For partition.c: stores a value of the region in a tensor with dense strides. False if it cannot.
 */
bool lane_store(region *r, const graph_value *value);

/* partition.c: replaces the regions that are quicker so with nodes that run their programs. Returns
 * none or an error, after which the graph can only be freed. */
bl_value find_lane_regions(graph *g, const kernels *set);

#endif
