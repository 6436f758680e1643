/* Lists the ops that a torch.export archive calls. */
#include "coverage/command/selection.h"

#include "model/archive.h"

#include <string.h>

/* `found` is an object, which holds each name once. */
static void add_ops(const json_t *graph, json_t *found) {
    const json_t *nodes = member(graph, "nodes");
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const json_t *node = json_array_get(nodes, i), *inputs = member(node, "inputs");
        bl_value name = target_op_name(node_target(node, &(bool){false}));
        if (bl_kind_of(name) == BL_KIND_STRING)
            json_object_set_new(found, bl_as_string(name), json_true());
        for (size_t k = 0; k < json_array_size(inputs); k++)
            add_ops(member(json_array_get(inputs, k), "arg/as_graph/graph"), found);
    }
}

bl_value read_model_ops(const char *path, json_t *names) {
    archive file;
    TRY(archive_open(path, &file));
    if (file.is_torchscript)
        return fail("it is TorchScript; only a torch.export archive lists its ops");
    json_t *found = until_scope_closes(json_object());
    add_ops(member(file.program, "graph_module/graph"), found);
    if (json_object_size(found) == 0 || json_object_size(found) > MAX_LISTED_NAMES)
        return fail("it must call from 1 to %d different ops", MAX_LISTED_NAMES);
    for (void *at = json_object_iter(found); at; at = json_object_iter_next(found, at)) {
        if (strlen(json_object_iter_key(at)) > MAX_NAME_LENGTH)
            return fail("an op's name has over %d bytes", MAX_NAME_LENGTH);
        json_array_append_new(names, json_string(json_object_iter_key(at)));
    }
    return BL_NONE;
}
