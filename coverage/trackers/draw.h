/* Turns the values in a sample into tensors and the rest. Only the files behind samples.h use it.
 */
#ifndef COVERAGE_TRACKERS_DRAW_H
#define COVERAGE_TRACKERS_DRAW_H

#include "coverage/trackers/samples.h"

enum { MAX_SAMPLE_NAMES = 96, MAX_SAMPLE_DEPTH = 24, MAX_SAMPLE_ELEMENTS = 1 << 20 };

/* One example in the making. Zero all but the first four members. */
typedef struct drawing {
    const json_t *spec;
    int example;
    bool for_derivatives; /* in double precision, from sources (see sample_sources) */
    bl_value given;       /* the sources to use; none to draw them */

    size_t tensors_drawn, source_count;
    bl_value sources[MAX_SAMPLE_TENSORS];
    uint64_t constant_sources;
    bool in_shared, in_constant; /* what the name being evaluated is listed as */
    int depth;
    size_t known_count;
    struct {
        const char *name;
        bl_value value;
    } known[MAX_SAMPLE_NAMES];
} drawing;

/* The value of an argument or a `let`. It is made once, until `known_count` is set back to 0. */
bl_value draw_named(drawing *d, const char *name);

bool has_name(const json_t *names, const char *name);

/* The parameter of `base` that the `index`th of `op`, a form of it, stands for; or -1. */
int corresponding_param(const op_record *op, int index, const op_record *base);

#endif
