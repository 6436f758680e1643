/* bl_load_model: tells the two kinds of file apart, and loads either. */
#include "dispatch/dispatch.h"
#include "model/reader.h"
#include "model/script.h"
#include "value/text.h"

#include <batchlift/model.h>

enum { MOST_LISTED = 1000 };

static bl_value fail_lacking(json_t *lacking) {
    text list = {0};
    size_t count = 0;
    for (void *at = json_object_iter(lacking); at; at = json_object_iter_next(lacking, at))
        if (count++ < MOST_LISTED)
            text_add(&list, "\n  %s", json_object_iter_key(at));
    if (count > MOST_LISTED)
        text_add(&list, "\n  and %zu more", count - MOST_LISTED);
    return fail("the model needs what Batchlift or its libtorch lacks:%s",
                bl_as_string(text_finish(&list)));
}

static bl_value load_exported(const archive *file) {
    model *m = memory_new(1, sizeof *m);
    bl_value f = m ? bl_closure(model_call, m, model_free) : OUT_OF_MEMORY;
    TRY(f);
    reader r = {file, m, until_scope_closes(json_object()), until_scope_closes(json_object())};
    if (!r.lacking || !r.loaded)
        return OUT_OF_MEMORY;
    TRY(read_graph(&r, member(file->program, "graph_module/graph"), &m->graph));
    TRY(read_signature(&r));
    return json_object_size(r.lacking) ? fail_lacking(r.lacking) : BL_TUPLE(f, m->parameters);
}

typedef struct request {
    const char *path;
    bool takes_torchscript;
} request;

static bl_value load_file(void *context) {
    const request *asked = context;
    archive file;
    TRY(archive_open(asked->path, &file));
    if (!file.is_torchscript)
        return load_exported(&file);
    return asked->takes_torchscript
               ? load_script(asked->path)
               : fail("it is TorchScript, which is code, and no exported model");
}

static bl_value load(request asked) {
    TRY(runtime_start());
    if (!asked.path)
        return fail("cannot load a model without a path");
    bl_scope scope = bl_enter();
    bl_value loaded = run_unseen(load_file, &asked);
    return bl_leave(scope,
                    bl_failed(loaded) ? fail_within(loaded, "cannot load %s", asked.path) : loaded);
}

bl_value bl_load_model(const char *path) {
    return load((request){path, true});
}

bl_value bl_load_exported_model(const char *path) {
    return load((request){path, false});
}
