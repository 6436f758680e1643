/* Exports each workload's per-example gradients to a folder, for tests/python/test_export.py.
 * Beside each model go other inputs than those it was recorded with, and the function's results for
 * them. */
#include "workloads.h"

#include <stdio.h>

enum { BATCH = 3 };

static bl_value export_workload(const workload *w, const char *folder) {
    char model[4096], tensors[4096];
    snprintf(model, sizeof model, "%s/%s.onnx", folder, w->name);
    snprintf(tensors, sizeof tensors, "%s/%s.safetensors", folder, w->name);
    bl_value f = bl_vmap(bl_grad(bl_fn(w->loss, NULL)), .in_dims = WORKLOAD_IN_DIMS);
    bl_export_onnx(model, f, w->draw(BATCH), .input_names = BL_TUPLE("params", "x", "y"),
                   .output_names = BL_TUPLE("grads"));
    bl_value args = w->draw(BATCH);
    return bl_save_safetensors(tensors, BL_DICT("params", bl_at(args, 0), "x", bl_at(args, 1), "y",
                                                bl_at(args, 2), "grads", bl_apply(f, args)));
}

int main(int argc, char **argv) {
    for (int i = 0; argc == 2 && i < WORKLOAD_COUNT; i++) {
        bl_scope scope = bl_enter();
        bl_value result = bl_leave(scope, export_workload(&workloads[i], argv[1]));
        if (bl_failed(result)) {
            fprintf(stderr, "%s: %s\n", workloads[i].name, bl_message(result));
            return 1;
        }
    }
    return argc == 2 ? 0 : 2;
}
