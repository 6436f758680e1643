/* Makes a model from an archive.
 *
 * Damage ends the reading with an error. What is sound but not supported is only noted, and the
 * reading goes on with none in its place, so that one error can list it all.
 */
#ifndef MODEL_READER_H
#define MODEL_READER_H

#include "model/archive.h"
#include "model/model.h"

typedef struct reader {
    const archive *file;
    model *m;
    json_t *lacking; /* an object whose keys are the notes */
    json_t *loaded;  /* from a weight's entry, or its description, to the bits of its tensor */
    int depth;       /* of the graph that is being read */
} reader;

/* Notes something that the model needs. Gives none, unless memory runs out. */
bl_value note_lack(reader *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The value of an Argument that is a constant. BL_DEFAULT if it is of another kind. */
bl_value read_constant(reader *r, const char *kind, const json_t *content);

bl_value read_dtype(reader *r, const json_t *code);

bl_value read_graph(reader *r, const json_t *json, model_graph *graph);

/* The parameter, buffer or constant of this name. Tied ones are the same tensor. */
typedef struct weight_index {
    json_t *weights, *constants;
} weight_index;

bl_value read_weight_index(const reader *r, weight_index *index);
bl_value read_weight(reader *r, const weight_index *index, const char *name);

/* The trees of a ModuleCallSignature, with none for each leaf. The inputs are a tuple, in which the
 * keyword arguments come last. The array `paths` gets each leaf's keys, joined by underscores. */
bl_value read_input_tree(reader *r, const json_t *call, json_t *paths);
bl_value read_output_tree(reader *r, const json_t *call);

/* Fills in all of the model but its graph, which must have been read. */
bl_value read_signature(reader *r);

#endif
