/* Samples: small calls of ops, as docs/internals/samples.md describes them. Failures are error
 * values. */
#ifndef COVERAGE_TRACKERS_SAMPLES_H
#define COVERAGE_TRACKERS_SAMPLES_H

#include "ops/catalog.h"

#include <jansson.h>

enum { MAX_SAMPLE_TENSORS = 64 };

typedef struct sample {
    const op_record *op;
    const op_record *written_for; /* `op`, or the base that it has the sample from */
    const json_t *spec;
    const char *where; /* such as "views.json #12" */
} sample;

/* Reads each .json file in `folder`, in place of the samples read before. Returns the names of the
 * ops in them that this libtorch lacks, as a tuple. */
bl_value samples_load(const char *folder);

/* Fills in an op's `index`th sample; false if there is none. A sample from a base need not suit the
 * op, as when an in-place form cannot hold the result: calling the op then fails. */
bool sample_at(const op_record *op, size_t index, sample *found);

/* One example's arguments, as a tuple for bl_apply(op_function(s->op), ...). The same number always
 * gives the same example, in tensors of its own. */
bl_value sample_draw(const sample *s, int example);

/* For derivatives, a draw comes in two steps and in double precision. The first gives the tensors
 * that are drawn at random, and a bit in `constant` for each that the sample holds constant. The
 * second computes the arguments from such tensors by ordinary ops, so may run in a transform. */
bl_value sample_sources(const sample *s, int example, uint64_t *constant);
bl_value sample_from_sources(const sample *s, bl_value sources);

/* Whether a list of names in the sample, such as that of "shared", has the op's `param`th. */
bool sample_lists(const sample *s, const json_t *names, int param);

/* Whether only the op's own backward kernel can read the result at this position. */
bool sample_is_workspace(const sample *s, size_t result);

/* Whether a parameter is an `out=` one. */
static inline bool is_out_param(const op_param *param) {
    return param->written && param->keyword_only;
}

#endif
