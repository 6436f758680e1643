/* A saved model's file: which kind it is, and the JSON in it. torch/_export/serde/schema.py in
 * PyTorch defines that. All that is read here lasts until the innermost scope closes. */
#ifndef MODEL_ARCHIVE_H
#define MODEL_ARCHIVE_H

#include "model/zip.h"

#include <jansson.h>

typedef struct archive {
    zip_reader *zip;
    bool is_torchscript; /* then nothing below is set */
    const char *folder;  /* that holds all entries, with its slash */
    const char *model_name;
    json_t *program; /* an ExportedProgram */
} archive;

/* Returns none, or an error for a file of another kind or a version that is not read. */
bl_value archive_open(const char *path, archive *file);

/* Leaves `*json` NULL if the archive's folder has no such entry. */
bl_value archive_read_json(const archive *file, const char *entry, json_t **json);

/* Takes over a reference, and gives `json`, or NULL if memory has run out. */
json_t *until_scope_closes(json_t *json);

/* Parses JSON that is stored as a string. NULL if it is none. */
json_t *parse_embedded(const json_t *string);

/* The value at a path of keys such as "graph_module/graph", or NULL. */
json_t *member(const json_t *json, const char *path);

/* The string there, or "". */
const char *text_at(const json_t *json, const char *path);

/* The schema's unions are objects with one key. Gives that, or "", and sets `*content`. */
const char *variant_of(const json_t *json, json_t **content);

/* A node whose op has an effect, such as a check, may be wrapped in one that also takes and gives a
 * token. Tokens only keep such nodes in order. Gives the target inside, and sets `*is_wrapped`. */
const char *node_target(const json_t *node, bool *is_wrapped);

/* The catalog's name for a node's target, such as "add.Tensor". None if it is no op. */
bl_value target_op_name(const char *target);

/* "the archive is damaged: <what>". */
bl_value fail_damaged(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
